//! What a user asks of a target.

use std::sync::Arc;

use tensorferry_quant::Imatrix;
use tensorferry_remap::Inputs;
use tensorferry_store::text::list;
use tensorferry_store::{Allowed, DType, Error, Model, Result, Tensor, Workers};

use crate::MetadataEdit;

/// What is asked of one output. The fields are those of `tensorferry::ConvertOptions`, resolved.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Request {
    /// The dtype or quantisation, as [`Target::dtype`](crate::Target::dtype) spells it.
    pub dtype: Option<String>,
    /// Whether the same model is written in other dtypes too, into the same folder.
    pub has_several_dtypes: bool,
    /// What the user calls the model.
    pub name: Option<String>,
    /// The name of the output's format.
    pub format: String,
    /// Whether the output is a folder, and so has room for a config and a tokenizer.
    pub is_folder: bool,
    /// Whether the weights are split into files of a bounded size.
    pub is_sharded: bool,
    /// How many neighbouring integers share a scale.
    pub group_size: Option<usize>,
    /// The importance matrix.
    pub imatrix: Option<Arc<ImatrixFile>>,
    /// Patterns of output tensors, each with the name of their type.
    pub tensor_types: Vec<(String, String)>,
    /// A model whose tensors' types are to be copied.
    pub types_from: Option<Arc<Model>>,
    /// The most bytes that the output may have.
    pub target_size: Option<u64>,
    /// The block types that a GGUF may have for that, where its runtime lacks some of ggml's.
    pub fitting_types: Option<&'static [DType]>,
    /// Whether the vision or audio projector is wanted, and not the language model.
    pub mmproj: bool,
    /// Whether the projector is [another output](crate::Target::outputs) of this conversion.
    pub has_projector: bool,
    /// The model as the recipes get it, if its target has [kept it](crate::Target::outputs).
    pub source: Option<Arc<Model>>,
    /// Whether the target is to choose a recipe, and so may go by its runtime's conventions.
    pub chooses_recipe: bool,
    /// Whether the user asked for no recipe at all.
    pub keeps_names: bool,
    /// Values for a recipe's variables.
    pub set: Vec<(String, String)>,
    /// Changes to the output's metadata, in order.
    pub metadata: Vec<MetadataEdit>,
    /// How much an adapter weighs.
    pub lora_scale: f64,
    /// Lets a cast turn finite values infinite.
    pub allow_overflow: bool,
    /// The flaws that the output may have.
    pub allowed: Allowed,
    /// The threads for what has to be read while planning.
    pub workers: Workers,
}

/// An importance matrix, and where it is from.
#[derive(Debug)]
pub struct ImatrixFile {
    /// Its path or address.
    pub path: String,
    /// Its content.
    pub entries: Imatrix,
}

impl Request {
    /// `model` as a recipe's input, with what the request says to recipes but for its variables.
    pub fn inputs<'a>(&self, model: &'a Model) -> Inputs<'a> {
        let inputs = Inputs::new(model)
            .model_name(self.name.as_deref())
            .allow_incomplete(self.allowed.incomplete)
            .allow_inexact(self.allowed.inexact);
        match &self.dtype {
            Some(dtype) => inputs.dtype(dtype),
            None => inputs,
        }
    }

    /// `model`, unless it has a flaw that is not allowed.
    pub fn accept(&self, model: Model) -> Result<Model> {
        self.allowed.check(&model.notices).map_err(|error| error.in_file(model.path()))?;
        Ok(model)
    }

    /// `tensor` as `dtype`.
    pub fn cast(&self, tensor: &Tensor, dtype: DType) -> Result<Tensor> {
        if self.allow_overflow { tensor.cast_allowing_overflow(dtype) } else { tensor.cast(dtype) }
    }

    /// The first option that is given of those that only a quantiser understands.
    pub fn quantiser_option(&self) -> Option<&'static str> {
        let options = [
            ("`options.group_size`", self.group_size.is_some()),
            ("`options.imatrix`", self.imatrix.is_some()),
            ("`options.tensor_types`", !self.tensor_types.is_empty()),
            ("`options.types_from`", self.types_from.is_some()),
            ("`options.target_size`", self.target_size.is_some()),
        ];
        let (name, _) = options.into_iter().find(|(_, is_given)| *is_given)?;
        Some(name)
    }

    /// Whether some tensors are to be other than plain floats.
    pub fn quantises(&self) -> bool {
        let is_float = |name: &str| name.parse().is_ok_and(DType::is_plain_float);
        let mut types = self.dtype.iter().chain(self.tensor_types.iter().map(|(_, it)| it));
        self.target_size.is_some()
            || self.types_from.is_some()
            || !types.all(|name| is_float(&name.to_ascii_lowercase()))
    }

    /// For a runtime whose models have one dtype each: fails if several are asked for.
    pub fn refuse_several_dtypes(&self) -> Result<()> {
        if self.has_several_dtypes {
            let message = "several dtypes at once are for GGUF, GGML and ComfyUI";
            return Err(Error::unsupported(message).with_help("convert once for each"));
        }
        Ok(())
    }

    /// Fails unless the output is a folder, which `runtime` needs.
    pub fn require_folder(&self, runtime: &str) -> Result<()> {
        if self.is_folder {
            return Ok(());
        }
        let error =
            Error::invalid(format!("{runtime} loads a folder, with a config beside the weights"));
        Err(error.with_help("end the output in /"))
    }

    /// Fails if a group size is asked for that is not one of `sizes`, or that no type would use.
    pub fn check_group_size(&self, sizes: &[usize]) -> Result<()> {
        let Some(size) = self.group_size else { return Ok(()) };
        let mut types = self.dtype.iter().chain(self.tensor_types.iter().map(|(_, it)| it));
        let has_integers = types.any(|name| name.to_ascii_lowercase().starts_with("int"));
        if sizes.is_empty() || !(has_integers || self.target_size.is_some()) {
            let error =
                Error::invalid("`options.group_size` is for the integer types of MLX and vLLM");
            return Err(error.with_help("leave it out: other types have their own blocks"));
        }
        if !sizes.contains(&size) {
            let sizes = list(sizes.iter().map(ToString::to_string));
            let error =
                Error::unsupported(format!("the runtime has no kernel for groups of {size}"));
            return Err(error.with_help(format!("it takes {sizes}")));
        }
        Ok(())
    }

    /// For a runtime that has no projectors: fails if one is asked for.
    pub fn refuse_projector(&self) -> Result<()> {
        if self.mmproj {
            let error = Error::invalid("a projector is a GGUF file");
            return Err(error.with_help("end the output in .gguf"));
        }
        Ok(())
    }
}

//! Finishing a model for a runtime that keeps codes and scales as tensors of their own.
//!
//! The recipe has marked the weights that the runtime can take quantised. A [`Packer`] groups
//! those into [`Layer`]s, and each layer takes its encoding from the first of these that has one:
//!
//! 1. the user's patterns;
//! 2. the runtime's own rule for that layer, such as 8 bits for a router;
//! 3. the [fit](crate::fit) to a size, or else the dtype that was asked for, if its shape allows.
//!
//! Every other tensor stays plain.

mod job;

use std::collections::HashMap;

use tensorferry_quant::Importance;
use tensorferry_store::{DType, Error, Model, Result, Tensor};

use self::job::Job;
use crate::fit::Estimate;
use crate::{Encoding, Quantisation, Request, SizeOf};

/// The recipes' mark for a weight that may be quantised.
pub const LINEAR: &str = "linear";
/// Their mark for one that stays as it is in spite of that.
pub const PLAIN: &str = "plain";
/// Their mark for one that deserves more bits than the rest.
pub const SENSITIVE: &str = "sensitive";

/// The floats that a layer can be left in.
pub const FLOATS: [DType; 3] = [DType::F16, DType::BF16, DType::F32];

/// Weights that must have one encoding.
#[derive(Clone, Debug, Default)]
pub struct Layer {
    /// Their names, in sets that the runtime fuses into one matrix.
    pub matrices: Vec<Vec<String>>,
    /// What the runtime's own tools give it, whatever the rest have.
    pub usual: Option<Quantisation>,
}

impl Layer {
    /// A weight that stands alone.
    pub fn of(name: &str) -> Self {
        Self { matrices: vec![vec![name.to_owned()]], usual: None }
    }

    /// The names of all its weights.
    pub fn weights(&self) -> impl Iterator<Item = &str> {
        self.matrices.iter().flatten().map(String::as_str)
    }
}

/// One weight to pack.
#[derive(Clone, Copy, Debug)]
pub struct Weight<'a> {
    /// Its name, less the `weight` at the end.
    pub module: &'a str,
    /// Its values.
    pub values: &'a Tensor,
    /// How much each of its columns matters.
    pub importance: Option<&'a Importance>,
    /// The largest magnitude in the matrix that the runtime fuses it into.
    pub peak: &'a Tensor,
}

/// What one runtime knows of quantised layers.
pub trait Packer {
    /// Its quantisations, with the request's group size.
    fn quantisations(&self) -> Vec<Quantisation>;

    /// Those that a size is fitted with, smallest first.
    fn for_fitting(&self) -> Vec<Quantisation>;

    /// What it gives a matrix of `shape` for which `wanted` is asked, if it has a kernel for that.
    fn fitting(&self, wanted: Quantisation, shape: &[usize]) -> Option<Quantisation>;

    /// The dtype of the tensors that stay plain, if they must all have one.
    fn plain_dtype(&self) -> Option<DType> {
        None
    }

    /// The layers that these weights make, which are those that are marked.
    fn layers(&self, _model: &Model, weights: &[&str]) -> Result<Vec<Layer>> {
        Ok(weights.iter().map(|name| Layer::of(name)).collect())
    }

    /// What is known of each weight's importance and sensitivity.
    fn estimates(&self, model: &Model, weights: &[&str]) -> Result<HashMap<String, Estimate>>;

    /// The tensors that store a weight.
    fn pack(&self, weight: Weight<'_>, how: Quantisation) -> Result<Vec<(String, Tensor)>>;

    /// Says in the config of `packed` how it is quantised. `plain` is the model before packing.
    fn describe(
        &self,
        packed: &mut Model,
        plain: &Model,
        layers: &[(&Layer, Quantisation)],
    ) -> Result<()>;
}

/// The 16-bit float that suits `model`: `f16` if most of it is that, and else `bf16`.
pub fn half_of(model: &Model) -> DType {
    let mut lead = 0i128;
    for (name, tensor) in &model.tensors {
        let is_f16 = model.dtype_of(name) == Some(DType::F16);
        lead += i128::from(tensor.element_count()) * if is_f16 { 1 } else { -1 };
    }
    if lead > 0 { DType::F16 } else { DType::BF16 }
}

/// The weights that the recipe allows to be quantised.
pub fn marked(model: &Model) -> Vec<&str> {
    let mut names = Vec::new();
    for (name, tensor) in &model.tensors {
        let is_matrix = tensor.shape().len() > 1 && tensor.element_count() > 0;
        let is_marked = model.has_mark(name, LINEAR) && !model.has_mark(name, PLAIN);
        let is_free = tensor.dtype().is_real() && model.fixed_dtype(name).is_none();
        if is_matrix && is_marked && is_free && name.ends_with("weight") {
            names.push(name);
        }
    }
    names
}

/// The refusal to quantise a model in which no weight is [`marked`].
pub fn unmarked(model: &Model) -> Error {
    Error::unsupported("no recipe says which of its weights the runtime can take quantised")
        .in_file(model.path())
        .with_help("end your recipes with `auto`, or list the weights under `[marks]`, as `linear`")
}

/// The model with each layer packed, and each other tensor in its last dtype.
pub fn finish(
    model: Model,
    request: &Request,
    size_of: SizeOf<'_>,
    packer: &dyn Packer,
) -> Result<Model> {
    if request.types_from.is_some() {
        let error =
            Error::unsupported("`options.types_from` copies ggml's types, which only a GGUF has");
        return Err(error.with_help("use `options.tensor_types`"));
    }
    let mut notices = Vec::new();
    let wanted = request.dtype.as_deref().map(|name| parse(packer, name)).transpose()?;
    let weights = marked(&model);
    if weights.is_empty() && request.quantises() {
        return Err(unmarked(&model));
    }
    let layers = packer.layers(&model, &weights)?;
    let mut job = Job::new(&model, request, packer, &layers, wanted);
    let mut chosen = job.follow_patterns(&mut notices)?;
    for (layer, chosen) in layers.iter().zip(&mut chosen) {
        *chosen = chosen.or_else(|| job.usual(layer));
    }
    if request.target_size.is_some() || job::are_searched(&chosen) {
        job.estimates = packer.estimates(&model, &weights)?;
    }
    if let Some(size) = request.target_size {
        job.fit(size, size_of, &mut chosen, &mut notices)?;
    }
    notices.extend(job.notices(&chosen)?);
    let mut packed = job.pack(&chosen)?;
    packed.notices.extend(notices);
    Ok(packed)
}

fn parse(packer: &dyn Packer, name: &str) -> Result<Encoding> {
    let mut known = FLOATS.map(Encoding::DType).to_vec();
    known.extend(packer.quantisations().into_iter().map(Encoding::Scaled));
    known.iter().copied().find(|it| it.to_string() == name).ok_or_else(|| {
        let names: Vec<_> = known.iter().map(ToString::to_string).collect();
        Error::invalid(format!("`{name}` is not a type that a tensor of this output can have"))
            .with_help(format!("use one of {}", names.join(", ")))
    })
}

//! Writing a model for one runtime.
//!
//! A file format says where bytes lie. A runtime wants more: its own names and layouts, only the
//! types that it has kernels for, and its own keys in the config. A [`Target`] knows all that for one
//! runtime, so that the rest of a conversion need not know which it is writing for.
//!
//! A conversion asks its target three things, in this order, and each only once:
//!
//! 1. to [dequantise](Target::dequantize) what the runtime cannot take as it is stored;
//! 2. for the [recipe](Target::recipe) from transformers' layout to the runtime's;
//! 3. to [finish](Target::finish) the recipe's output, which is where every type is chosen.
//!
//! The other modules are what the targets have in common.

#![forbid(unsafe_code)]

pub mod adapters;
mod allocate;
pub mod card;
mod encoding;
pub mod fit;
mod metadata;
pub mod packing;
pub mod recipes;
mod request;
mod sample;
mod tensor_types;
mod transformers;

use std::fmt::Debug;

use tensorferry_remap::Recipe;
use tensorferry_steps as steps;
use tensorferry_store::{Model, Result, TensorMap};

pub use self::encoding::{Encoding, Quantisation};
pub use self::metadata::{KeyTypes, MetadataEdit};
pub use self::request::{ImatrixFile, Request};
pub use self::sample::Sample;
pub use self::tensor_types::tensor_types;
pub use self::transformers::Transformers;

/// The size of all the files that some tensors would become.
pub type SizeOf<'a> = &'a dyn Fn(&TensorMap) -> Result<u64>;

/// A base's conversion as far as [`Target::finish`], which an adapter has to follow.
pub type Remap<'a> = &'a dyn Fn(Model) -> Result<Model>;

/// A runtime that a model can be written for.
pub trait Target: Debug + Send + Sync {
    /// The runtime's name.
    fn name(&self) -> &'static str;

    /// The name of the format that it reads by default.
    fn format(&self) -> &'static str;

    /// Whether it reads files of the format with this name.
    fn reads(&self, format: &str) -> bool {
        format == self.format()
    }

    /// The one of its formats that can hold `dtype`, unless all can.
    fn format_for(&self, _dtype: &str) -> Option<&'static str> {
        None
    }

    /// The schemes that it runs as they are published, by their [methods](steps::quantisation_method).
    fn schemes(&self) -> &'static [&'static str] {
        &[]
    }

    /// The names of the dtypes and quantisations that it has.
    fn dtypes(&self) -> Vec<&'static str>;

    /// Its own name for a dtype, which is in lower case but may be spelt another way.
    fn dtype(&self, name: &str) -> Option<&'static str> {
        self.dtypes().into_iter().find(|known| *known == name)
    }

    /// The dtype that a file's name ends in, as `Q4_K_M` in `model-Q4_K_M`, and what is before it.
    fn split_off_dtype<'a>(&self, stem: &'a str) -> Option<(&'a str, &'static str)> {
        let (before, last) = stem.rsplit_once(['-', '.'])?;
        Some((before, self.dtype(&last.to_ascii_lowercase())?))
    }

    /// Whether `model` is of this dtype or quantisation already, so that a copy of it would be too.
    fn has_dtype(&self, model: &Model, dtype: &str) -> bool {
        model.main_dtype().is_none_or(|main| main.name() == dtype)
    }

    /// What it makes of a new metadata key.
    fn key_types(&self) -> KeyTypes {
        KeyTypes::Text
    }

    /// Whether the request makes sense only for this runtime, so that it need not be named.
    fn is_implied_by(&self, _request: &Request) -> bool {
        false
    }

    /// Whether `model` is of a kind that only this runtime reads from `format`.
    fn claims(&self, _model: &Model, _format: &str) -> bool {
        false
    }

    /// The one model that it takes of a pipeline, unless it takes them all.
    fn component<'a>(&self, _pipeline: &'a Model) -> Result<Option<&'a Model>> {
        Ok(None)
    }

    /// Refuses a request that the runtime has no answer to, whatever the model.
    fn check(&self, request: &Request) -> Result<()>;

    /// Whether `model` has this runtime's layout, and not that of transformers.
    fn has_layout_of(&self, _model: &Model) -> bool {
        false
    }

    /// Whether `model` needs no recipe, though it may have some runtime's layout.
    fn takes_as_it_is(&self, _model: &Model) -> bool {
        false
    }

    /// Whether a model in its layout is given that of transformers in an output that names no
    /// runtime, which is a folder or else a lone file.
    fn is_reversed_for(&self, is_folder: bool) -> bool {
        is_folder
    }

    /// Whether it needs to know the model's architecture, and so starts from transformers' layout.
    fn needs_architecture(&self) -> bool {
        false
    }

    /// The model without the packed weights that [`finish`](Self::finish) would take for numbers.
    fn dequantize(&self, model: Model, request: &Request) -> Result<Model>;

    /// A request for each output that `request` makes of `model`, such as a projector beside the
    /// language model. Each has a recipe of its own, and is finished apart.
    fn outputs(&self, _model: &Model, request: Request) -> Vec<Request> {
        vec![request]
    }

    /// The built-in recipe that gives `model` the runtime's layout, if it needs one.
    fn recipe(&self, _model: &mut Model, _request: &Request) -> Result<Option<Recipe>> {
        Ok(None)
    }

    /// The recipe that takes a model that [has its layout](Self::has_layout_of) to transformers'.
    fn reverse_recipe(&self, _model: &Model, _request: &Request) -> Result<Option<Recipe>> {
        Ok(None)
    }

    /// A model that [has its layout](Self::has_layout_of), as `recipe` expects to find it.
    fn prepare_for(&self, _recipe: &Recipe, model: Model) -> Result<Model> {
        Ok(model)
    }

    /// A model that [has its layout](Self::has_layout_of), without the factors that the runtime
    /// keeps beside its weights. Nothing can be added to a weight before it has its whole value.
    fn multiply_scales_in(&self, model: Model) -> Result<Model> {
        Ok(model)
    }

    /// Whether it applies adapters as it runs, so that one need not be merged.
    fn has_adapters(&self) -> bool {
        false
    }

    /// `adapter` as the runtime loads it beside `base`, if it [has adapters](Self::has_adapters).
    fn adapter(
        &self,
        adapter: &steps::Adapter,
        _base: &Model,
        _remap: Remap<'_>,
        _request: &Request,
    ) -> Result<Model> {
        Ok(adapter.source.clone())
    }

    /// The model as it is to be written: each tensor in its last type, with the metadata, the config
    /// and the file name that go with those.
    fn finish(&self, model: Model, request: &Request, size_of: SizeOf<'_>) -> Result<Model>;
}

/// Applies `dequantize` if a quantiser has packed the model's weights.
pub fn dequantize_with(
    mut model: Model,
    dequantize: impl FnOnce(Model) -> Result<Model>,
) -> Result<Model> {
    // The config beside a lone file may be another model's, and one that is damaged matters only
    // if there are codes to explain.
    let is_in_doubt = !model.files.is_own_folder() || model.config().is_err();
    if is_in_doubt && !steps::may_have_codes(&model) {
        return Ok(model);
    }
    if steps::quantisation(&model)?.is_some() {
        return dequantize(model);
    }
    let flaw = steps::unexplained_codes(&model);
    model.notices.extend(flaw);
    Ok(model)
}

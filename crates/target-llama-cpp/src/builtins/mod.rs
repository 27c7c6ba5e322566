//! The standard built-ins: what the built-in recipes need and cannot say as data.

pub(crate) mod card;

mod layers;
mod mxfp4;
mod native_tokenizer;
mod rope;
mod rope_settings;
mod sentence_transformers;
mod settings;
mod speech;
mod stop_tokens;
mod tokenizer;

use tensorferry_quant::{ENCODABLE, Mix, needs_imatrix};
use tensorferry_remap::Builtins;
use tensorferry_store::{Model, Result};
use tensorferry_target::{Request, Target};

use crate::LlamaCpp;

/// The tokenizers, rope factors and quantised types that the built-in recipes call for in
/// [`Recipe::apply`](tensorferry_remap::Recipe::apply). More can be added to the set.
pub fn builtins() -> Builtins {
    let functions = Builtins::new()
        .with_function("model-card", card::model_card)
        .with_function("mel-filters", speech::mel_filters)
        .with_function("byte-tokens", speech::byte_tokens)
        .with_function("native-tokenizer", native_tokenizer::convert)
        .with_function("llama3-rope-factors", rope::factors)
        .with_function("llama3-rope-settings", rope::settings)
        .with_function("rope-settings", rope_settings::read)
        .with_function("rope-scaling", rope_settings::scaling)
        .with_function("sentence-transformers", sentence_transformers::read)
        .with_function("sentence-transformers-files", sentence_transformers::write)
        .with_function("sliding-layers", layers::sliding)
        .with_function("per-layer-config", layers::per_layer)
        .with_function("stop-tokens", stop_tokens::stop_tokens)
        .with_operation("mxfp4", mxfp4::repack);
    let dtypes = ENCODABLE.iter().copied().filter(|&dtype| !needs_imatrix(dtype));
    tokenizer::with_tokenizers(functions).with_dtypes(dtypes).with_quantiser(quantise)
}

fn quantise(model: Model, mix: &str) -> Result<Model> {
    let mut request = Request::default();
    request.dtype = Some(mix.parse::<Mix>()?.name().to_owned());
    // Only a target size asks how large the file would be.
    LlamaCpp.finish(model, &request, &|_| Ok(0))
}

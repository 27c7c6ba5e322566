//! What a single file is called in an output folder.

use std::path::Path;

use tensorferry_store::Model;
use tensorferry_target::{Request, Target};

use crate::ComfyUi;
use crate::family::WEIGHTS;

const SEPARATORS: [char; 3] = ['-', '_', '.'];
/// What diffusers calls every denoiser, and so says nothing of this one.
const GENERAL_NAMES: [&str; 4] = ["transformer", "unet", "model", WEIGHTS];
/// What publishers end a name in to tell of its types, besides our own names for those.
const OTHER_ENDINGS: [&str; 7] = ["fp16", "fp32", "e4m3fn", "e5m2", "scaled", "mixed", "fp8mixed"];

/// The dtype that `stem` ends in, as `fp8` in `flux1-dev_fp8`, and what is before it.
pub(crate) fn split_off_dtype(stem: &str) -> Option<(&str, &'static str)> {
    // The first separator that fits is taken, since `q4_k_m` has some of its own.
    stem.match_indices(SEPARATORS).find_map(|(at, _)| {
        Some((&stem[..at], ComfyUi.dtype(&stem[at + 1..].to_ascii_lowercase())?))
    })
}

/// The input's name, with the output's dtype in place of its own: `flux1-dev-Q8_0.gguf`.
pub(crate) fn file_name(model: &Model, request: &Request) -> String {
    let mut stem = model.name.as_str();
    while let Some(shorter) = without_ending(stem) {
        stem = shorter;
    }
    if stem.is_empty() || GENERAL_NAMES.contains(&stem.split('.').next().unwrap_or(stem)) {
        // A built-in recipe has its family's name, and a user's has a path.
        let recipe = model.recipes.last().and_then(|name| Path::new(name).file_stem()?.to_str());
        stem = recipe.unwrap_or("model");
    }
    let stem = request.name.as_deref().unwrap_or(stem);
    match (request.dtype.as_deref(), request.format.as_str()) {
        (Some(dtype), "gguf") => format!("{stem}-{}.gguf", dtype.to_uppercase()),
        (Some(dtype), extension) => format!("{stem}-{dtype}.{extension}"),
        (None, extension) => format!("{stem}.{extension}"),
    }
}

fn without_ending(stem: &str) -> Option<&str> {
    if let Some((before, _)) = split_off_dtype(stem) {
        return Some(before);
    }
    let (before, last) = stem.rsplit_once(SEPARATORS)?;
    OTHER_ENDINGS.contains(&last.to_ascii_lowercase().as_str()).then_some(before)
}

//! Every automatic recipe, on a model of seeded values, there and back.
//!
//! Each file in `tests/recipes` outlines a tiny model that transformers built. The interop tests
//! run those models in llama.cpp, and `tests/interop/architectures.py` writes the files.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::thread;

use serde::Deserialize;
use serde_json::{Value as Json, json};
use tensorferry::{DType, Model, Recipe, Report, Tensor, TensorMap, TensorStore};

use crate::{Scratch, repository, values};

#[derive(Deserialize, Default)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Outline {
    config: Json,
    /// Shapes by name. That of a tensor in a sub-folder begins with the folder's and a slash.
    tensors: BTreeMap<String, Vec<usize>>,
    /// Of the tensors that are not f32.
    dtypes: BTreeMap<String, String>,
    files: BTreeMap<String, Json>,
    /// The tokenizer's added tokens, which some recipes look for.
    tokens: Vec<String>,
    /// Words of the error, if there is no way back.
    refused: Option<String>,
    mmproj: bool,
}

impl Outline {
    pub(crate) fn read(file: &Path) -> Self {
        serde_json::from_slice(&std::fs::read(file).unwrap()).unwrap()
    }

    /// Writes the model into the folder `model`.
    pub(crate) fn write(&self, scratch: &Scratch) {
        scratch.write("model/config.json", self.config.to_string());
        for (name, content) in &self.files {
            scratch.write(&format!("model/{name}"), content.to_string());
        }
        self.write_tokenizer(scratch);

        let mut folders: BTreeMap<&str, TensorMap> = BTreeMap::new();
        for (seed, (path, shape)) in (1..).zip(&self.tensors) {
            let (folder, name) = path.rsplit_once('/').unwrap_or((".", path));
            let dtype = self.dtypes.get(path).map_or(DType::F32, |name| name.parse().unwrap());
            folders.entry(folder).or_default().insert(name, seeded(seed, dtype, shape)).unwrap();
        }
        for (folder, tensors) in folders {
            scratch.save(&tensors, &format!("model/{folder}/model.safetensors"));
        }
    }

    /// The sample's, with the outline's tokens added.
    fn write_tokenizer(&self, scratch: &Scratch) {
        for name in ["tokenizer.json", "tokenizer_config.json"] {
            let sample = std::fs::read(repository("samples/tiny-llama").join(name)).unwrap();
            scratch.write(&format!("model/{name}"), sample);
        }
        let mut tokenizer = scratch.json("model/tokenizer.json");
        let known = tokenizer["model"]["vocab"].as_object().unwrap().clone();
        let new = self.tokens.iter().filter(|token| !known.contains_key(*token));
        for (id, content) in (known.len()..).zip(new) {
            let mut token = tokenizer["added_tokens"][0].clone();
            (token["id"], token["content"]) = (json!(id), json!(content));
            tokenizer["added_tokens"].as_array_mut().unwrap().push(token);
        }
        scratch.write("model/tokenizer.json", tokenizer.to_string());
    }
}

fn seeded(seed: u32, dtype: DType, shape: &[usize]) -> Tensor {
    let mut state = seed.wrapping_mul(0x9e37_79b9);
    let mut next = move |_| {
        state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        (state >> 24) as u8
    };
    let count: usize = shape.iter().product();
    if dtype == DType::U8 {
        // These are packed values, or their exponents, which must not overflow.
        let bytes: Vec<u8> = (0..count).map(|index| 112 + next(index) % 16).collect();
        return Tensor::from_vec(bytes, shape).unwrap();
    }
    let floats: Vec<f32> = (0..count).map(|index| f32::from(next(index)) / 128.0 - 0.99).collect();
    Tensor::from_vec(floats, shape).unwrap().cast(dtype).unwrap()
}

/// A tensor's name without what a multimodal model or a head puts before it.
fn bare(name: &str) -> &str {
    let prefixes = ["model.", "language_model.", "text_model.", "transformer."];
    match prefixes.iter().find_map(|prefix| name.strip_prefix(prefix)) {
        Some(rest) => bare(rest),
        None => name,
    }
}

/// Whether each tensor of `found` is in `wanted`, but for rounding.
fn is_among(found: &Model, wanted: &Model) -> bool {
    let originals: BTreeMap<&str, &str> = wanted.names().map(|name| (bare(name), name)).collect();
    let is_close = |(a, b): (&f32, &f32)| a == b || (a - b).abs() <= 1e-4 * b.abs().max(1.0);
    found.names().all(|name| {
        originals.get(bare(name)).is_some_and(|original| {
            found.tensor(name).unwrap().shape() == wanted.tensor(original).unwrap().shape()
                && values(found, name).iter().zip(&values(wanted, original)).all(is_close)
        })
    })
}

/// Returns the report of the way there.
fn there_and_back(file: &Path) -> Report {
    let outline = Outline::read(file);
    let scratch = Scratch::new();
    outline.write(&scratch);
    let report = scratch.convert("model", "first.gguf", |options| options.mmproj = outline.mmproj);
    let report = report.unwrap();
    if outline.mmproj {
        return report;
    }

    let back = scratch.convert("first.gguf", "back/", |_| {});
    if let Some(words) = &outline.refused {
        let error = back.unwrap_err();
        assert!(error.message().contains(words), "{error}");
        return report;
    }
    back.unwrap();
    if !is_among(&scratch.open("back"), &scratch.open("model")) {
        // Some came back in another form, as fused experts and rotated pairs may. They must give the same file.
        scratch.convert("back", "second.gguf", |_| {}).unwrap();
        assert!(is_among(&scratch.open("first.gguf"), &scratch.open("second.gguf")));
    }
    report
}

#[test]
fn each_outlined_model_goes_there_and_back() {
    let folder = repository("crates/tensorferry/tests/recipes").read_dir().unwrap();
    let files: Vec<PathBuf> = folder.map(|entry| entry.unwrap().path()).collect();
    let (mut run, mut failed) = (BTreeSet::new(), Vec::new());
    // A thread for each model puts the file's name on a panic, and lets the others go on.
    for batch in files.chunks(4) {
        let start = |file: &PathBuf| {
            let (name, file) = (file.file_name().unwrap().display().to_string(), file.clone());
            thread::Builder::new().name(name).spawn(move || there_and_back(&file)).unwrap()
        };
        let threads: Vec<_> = batch.iter().map(start).collect();
        for (file, thread) in batch.iter().zip(threads) {
            match thread.join() {
                Ok(report) => run.extend(report.recipe),
                Err(_) => failed.push(file.file_name()),
            }
        }
    }
    assert!(failed.is_empty(), "{failed:?}");

    let is_for_llama_cpp =
        |recipe: &Recipe| recipe.is_automatic() && recipe.format() == Some("gguf");
    let recipes = Recipe::built_in_names().map(|name| Recipe::built_in(name).unwrap());
    let mut names: Vec<_> = recipes.filter(is_for_llama_cpp).map(|r| r.name().to_owned()).collect();
    // PaliGemma's gives two files, and has its test among the vision-language models'.
    names.retain(|name| !run.contains(name) && name != "paligemma");
    assert!(names.is_empty(), "no outline runs {names:?}");
}

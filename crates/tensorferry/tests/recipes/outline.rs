//! A tiny model's config and shapes, from which a folder of seeded values is made.
//!
//! Each JSON file here outlines a model that transformers built. The interop tests run those models
//! in llama.cpp, and `tests/interop/architectures.py` writes the files.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::{Value as Json, json};
use tensorferry::{DType, Tensor, TensorMap};

pub(crate) fn folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/recipes")
}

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
    /// Words of the error, if the reverse conversion is refused.
    pub(crate) refused: Option<String>,
    pub(crate) mmproj: bool,
    /// Whether it converts only with `allow_inexact`.
    pub(crate) inexact: bool,
}

impl Outline {
    pub(crate) fn named(name: &str) -> Self {
        serde_json::from_slice(&fs::read(folder().join(format!("{name}.json"))).unwrap()).unwrap()
    }

    /// Writes the model into a new folder.
    pub(crate) fn write(&self, model: &Path) {
        write_json(&model.join("config.json"), &self.config);
        for (name, content) in &self.files {
            write_json(&model.join(name), content);
        }
        self.write_tokenizer(model);

        let mut folders: BTreeMap<&str, TensorMap> = BTreeMap::new();
        for (seed, (path, shape)) in (1..).zip(&self.tensors) {
            let (folder, name) = path.rsplit_once('/').unwrap_or((".", path));
            let dtype = self.dtypes.get(path).map_or(DType::F32, |name| name.parse().unwrap());
            folders.entry(folder).or_default().insert(name, seeded(seed, dtype, shape)).unwrap();
        }
        for (folder, tensors) in folders {
            tensorferry::save(&tensors, model.join(folder).join("model.safetensors")).unwrap();
        }
    }

    /// The sample's, with the outline's tokens added.
    fn write_tokenizer(&self, model: &Path) {
        let sample = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../samples/tiny-llama");
        let settings = "tokenizer_config.json";
        fs::copy(sample.join(settings), model.join(settings)).unwrap();
        let mut tokenizer: Json =
            serde_json::from_slice(&fs::read(sample.join("tokenizer.json")).unwrap()).unwrap();
        let known = tokenizer["model"]["vocab"].as_object().unwrap().clone();
        let new = self.tokens.iter().filter(|token| !known.contains_key(*token));
        for (id, content) in (known.len()..).zip(new) {
            let mut token = tokenizer["added_tokens"][0].clone();
            (token["id"], token["content"]) = (json!(id), json!(content));
            tokenizer["added_tokens"].as_array_mut().unwrap().push(token);
        }
        write_json(&model.join("tokenizer.json"), &tokenizer);
    }
}

fn write_json(file: &Path, content: &Json) {
    fs::create_dir_all(file.parent().unwrap()).unwrap();
    fs::write(file, content.to_string()).unwrap();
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
    if dtype == DType::I64 {
        let indexes: Vec<i64> = (0..count).map(|index| next(index).into()).collect();
        return Tensor::from_vec(indexes, shape).unwrap();
    }
    let floats: Vec<f32> = (0..count).map(|index| f32::from(next(index)) / 128.0 - 0.99).collect();
    Tensor::from_vec(floats, shape).unwrap().cast(dtype).unwrap()
}

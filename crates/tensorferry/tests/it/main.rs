//! Across the crates, through the front door.

mod adapters;
mod builtins;
mod chains;
mod companions;
mod compare;
mod damage;
mod diffusion;
mod fine_tunes;
mod flaws;
mod folders;
mod gguf_bases;
mod inspect;
mod llama;
mod loras;
mod mlx;
mod ollama;
mod pairs;
mod parts;
mod ports;
mod publishing;
mod released;
mod shards;
mod torchtitan;
mod training;
mod typing;
mod values;
mod verify;
mod vllm;
mod whisper;

use std::path::{Path, PathBuf};

use tensorferry::{
    ConvertOptions, Model, RecipeChoice, Report, Result, Tensor, TensorMap, TensorStore, Writer,
};

fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(path)
}

/// FNV-1a, folded. The standard library's hash may change, and `released` has digests on record.
fn hash(bytes: &[u8]) -> u64 {
    let step = |hash: u64, byte: &u8| (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3);
    let hash = bytes.iter().fold(0xcbf2_9ce4_8422_2325, step);
    hash ^ hash >> 32
}

/// Values that look random and depend only on the name.
fn random(name: &str, shape: &[usize]) -> Tensor {
    let seed = hash(name.as_bytes());
    let value = |index: usize| {
        let bytes = [(index as u64).to_le_bytes(), seed.to_le_bytes()];
        (hash(bytes.as_flattened()) % 2047) as f32 / 1024.0 - 1.0
    };
    Tensor::from_vec((0..shape.iter().product()).map(value).collect(), shape).unwrap()
}

/// A model from lines of `name extent…`, in which `#` stands for each layer's number.
fn model(layers: usize, lines: &str) -> TensorMap {
    let mut model = TensorMap::new();
    for line in lines.split([',', '\n']).map(str::trim).filter(|line| !line.is_empty()) {
        let (name, shape) = line.split_once(' ').unwrap_or((line, ""));
        let shape: Vec<usize> =
            shape.split_whitespace().map(|extent| extent.parse().unwrap()).collect();
        for layer in 0..if name.contains('#') { layers } else { 1 } {
            let name = name.replace('#', &layer.to_string());
            model.insert(&name, random(&name, &shape)).unwrap();
        }
    }
    model
}

fn values(store: &dyn TensorStore, name: &str) -> Vec<f32> {
    store.tensor(name).unwrap().to_vec().unwrap()
}

fn says(report: &Report, words: &str) -> bool {
    report.notices.iter().any(|notice| notice.message.contains(words))
}

fn has_code(report: &Report, code: &str) -> bool {
    report.notices.iter().any(|notice| notice.code() == code)
}

fn positions(bytes: &[u8], wanted: &[u8]) -> Vec<usize> {
    (0..bytes.len()).filter(|&at| bytes[at..].starts_with(wanted)).collect()
}

/// A folder to work in.
struct Scratch(tempfile::TempDir);

impl Scratch {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        std::fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        std::fs::write(self.path(name), content).unwrap();
    }

    fn json(&self, name: &str) -> serde_json::Value {
        serde_json::from_slice(&std::fs::read(self.path(name)).unwrap()).unwrap()
    }

    fn list(&self, folder: &str) -> Vec<String> {
        let mut names: Vec<_> = self
            .path(folder)
            .read_dir()
            .unwrap()
            .map(|entry| entry.unwrap().file_name().into_string().unwrap())
            .collect();
        names.sort();
        names
    }

    /// Copies a folder of the repository.
    fn copy(&self, from: &str, to: &str) {
        for entry in repository(from).read_dir().unwrap().map(Result::unwrap) {
            self.write(
                &format!("{to}/{}", entry.file_name().display()),
                std::fs::read(entry.path()).unwrap(),
            );
        }
    }

    fn save(&self, store: &TensorMap, name: &str) {
        tensorferry::save(store, self.path(name)).unwrap();
    }

    fn open(&self, name: &str) -> Model {
        tensorferry::open(self.path(name)).unwrap()
    }

    /// Converts, overwriting, with the options that `edit` leaves.
    fn convert(
        &self,
        input: &str,
        output: &str,
        edit: impl FnOnce(&mut ConvertOptions),
    ) -> Result<Report> {
        let mut options = ConvertOptions::default();
        options.writer = Writer::new().overwrite(true);
        edit(&mut options);
        tensorferry::convert(self.path(input), self.path(output), &options)
    }

    /// The message with which converting `input` to one file is refused.
    #[track_caller]
    fn refusal(&self, input: &str) -> String {
        self.convert(input, "refused.safetensors", |_| ()).expect_err(input).to_string()
    }

    /// Changes a file's bytes.
    fn edit(&self, name: &str, edit: impl FnOnce(&mut Vec<u8>)) {
        let mut bytes = std::fs::read(self.path(name)).unwrap();
        edit(&mut bytes);
        self.write(name, bytes);
    }

    /// Sets a built-in recipe, and gives it the files that are named after its inputs.
    fn recipe<'a>(
        &'a self,
        name: &'a str,
        with: &'a [(&str, &str)],
    ) -> impl FnOnce(&mut ConvertOptions) + 'a {
        move |options| {
            options.recipe = RecipeChoice::from_name(name).unwrap();
            options.with =
                with.iter().map(|(input, path)| ((*input).to_owned(), self.path(path))).collect();
        }
    }
}

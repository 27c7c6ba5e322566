use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use serde_json::Value as Json;
use tensorferry_vocab::store::{Folder, MemorySource, Metadata, Source, Value};
use tensorferry_vocab::{Options, Result, Vocab};

/// A folder in memory.
#[derive(Clone, Debug, Default)]
pub(crate) struct Files(pub(crate) BTreeMap<String, Vec<u8>>);

impl Folder for Files {
    fn name(&self) -> &str {
        "model"
    }

    fn list(&self, under: &str) -> Result<Vec<String>> {
        let split = self.0.keys().map(|path| path.rsplit_once('/').unwrap_or(("", path)));
        Ok(split.filter(|(folder, _)| *folder == under).map(|(_, name)| name.to_owned()).collect())
    }

    fn open(&self, path: &str) -> Result<Option<Arc<dyn Source>>> {
        Ok(self.0.get(path).map(|bytes| Arc::new(MemorySource::new(path, bytes.clone())) as _))
    }
}

impl Files {
    pub(crate) fn new(files: impl IntoIterator<Item = (String, Vec<u8>)>) -> Self {
        Self(files.into_iter().collect())
    }

    pub(crate) fn fixture(name: &str) -> Self {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name);
        let entries = folder.read_dir().unwrap().map(Result::unwrap);
        Self::new(entries.map(|file| {
            (file.file_name().into_string().unwrap(), std::fs::read(file.path()).unwrap())
        }))
    }

    pub(crate) fn with(mut self, name: &str, content: impl ToString) -> Self {
        self.0.insert(name.to_owned(), content.to_string().into_bytes());
        self
    }

    pub(crate) fn config(self, config: Json) -> Self {
        self.with("tokenizer_config.json", config)
    }

    pub(crate) fn without(mut self, name: &str) -> Self {
        self.0.remove(name).unwrap();
        self
    }

    pub(crate) fn json(&self, name: &str) -> Json {
        serde_json::from_slice(&self.0[name]).unwrap()
    }

    /// Changes `tokenizer.json`.
    pub(crate) fn edit(self, change: impl FnOnce(&mut Json)) -> Self {
        let mut json = self.json("tokenizer.json");
        change(&mut json);
        self.with("tokenizer.json", json)
    }

    pub(crate) fn try_read(&self, set: impl FnOnce(&mut Options)) -> Result<Outcome> {
        let mut options = Options::default();
        set(&mut options);
        let vocab = Vocab::read(self, &options)?;
        let notices = vocab.notices().iter().map(|notice| format!("{notice}\n")).collect();
        Ok(Outcome { notices, metadata: vocab.into_metadata() })
    }

    pub(crate) fn read(&self) -> Outcome {
        self.try_read(|_| {}).unwrap()
    }

    pub(crate) fn error(&self) -> String {
        self.try_read(|_| {}).unwrap_err().to_string()
    }
}

#[derive(Debug)]
pub(crate) struct Outcome {
    pub(crate) metadata: Metadata,
    pub(crate) notices: String,
}

impl Outcome {
    /// The values of `tokenizer.ggml.*` keys, with spaces between, and `-` for one that is absent.
    pub(crate) fn show(&self, keys: &str) -> String {
        let show = |key| {
            self.metadata.get(&format!("tokenizer.ggml.{key}")).map_or("-".into(), Value::to_string)
        };
        keys.split(' ').map(show).collect::<Vec<_>>().join(" ")
    }

    pub(crate) fn list(&self, key: &str) -> Vec<String> {
        let items =
            self.metadata.get(&format!("tokenizer.ggml.{key}")).unwrap().as_array().unwrap();
        items.iter().map(|item| item.to_string()).collect()
    }

    /// A token's text and type.
    pub(crate) fn token(&self, id: usize) -> String {
        format!("{}:{}", self.list("tokens")[id], self.list("token_type")[id])
    }

    pub(crate) fn export(&self) -> Result<Files> {
        Vocab::from_metadata(&self.metadata)?.export().map(|exported| Files::new(exported.files))
    }
}

#[track_caller]
pub(crate) fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "`{part}` is not in: {text}");
}

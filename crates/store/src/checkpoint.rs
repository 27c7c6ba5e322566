//! What every format's reader takes and gives.

use std::ops::Range;
use std::sync::Arc;

use crate::{
    Error, Limits, Metadata, Notice, PlainValues, Result, Source, Tensor, TensorMap, TensorStore,
};

/// How to read a checkpoint.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ReadOptions {
    /// Bounds on what the file may ask for.
    pub limits: Limits,
    /// The sub-tree of a nested checkpoint, such as `ema.shadow`; `.` is all of it. By default, the first
    /// of `state_dict`, `model_state_dict`, `model` and `module` that holds tensors, else all of it.
    pub root: Option<String>,
}

impl ReadOptions {
    /// Sets [`limits`](Self::limits).
    #[must_use]
    pub fn with_limits(mut self, limits: Limits) -> Self {
        self.limits = limits;
        self
    }

    /// Sets [`root`](Self::root).
    #[must_use]
    pub fn with_root(mut self, root: impl Into<String>) -> Self {
        self.root = Some(root.into());
        self
    }

    /// For the reader of a format without nesting: fails if a sub-tree was asked for.
    #[doc(hidden)]
    pub fn require_no_root(&self) -> Result<()> {
        match self.root.as_deref() {
            None | Some(".") => Ok(()),
            Some(root) => Err(Error::invalid(format!(
                "the file is not nested, so it has no key `{root}`"
            ))
            .with_help(format!(
                "to take the tensors with that prefix, use `options.filter.include = '{root}.*'`"
            ))),
        }
    }
}

/// An opened file or folder: its lazy tensors, and what the reader learnt on the way.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Checkpoint {
    /// The format: `safetensors`, `torch`, `paddle`, `gguf`, `ggml`, `npz`, `npy` or `onnx`.
    pub format: &'static str,
    /// Which kind of that format, for people: `zip`, `version 3, big-endian`. May be empty.
    pub variant: String,
    /// The tensors and the metadata.
    pub tensors: TensorMap,
    /// What the user should know, such as what was left outside the root.
    pub notices: Vec<Notice>,
    /// The key that the tensors were found under, if they were not at the top.
    pub root: Option<String>,
    /// The keys of a nested checkpoint, to choose a root from.
    pub outline: Vec<Outline>,
    /// The Python callables that a pickle names. None was called.
    pub callables: Vec<Callable>,
    /// The checksums that the file holds. Each is checked as its bytes are read.
    pub checksums: Vec<Checksum>,
    /// What a pickle holds beside its tensors, such as `hyper_parameters`.
    pub values: PlainValues,
}

impl Checkpoint {
    /// A checkpoint with nothing to report yet.
    pub fn new(format: &'static str, variant: impl Into<String>, tensors: TensorMap) -> Self {
        Self {
            format,
            variant: variant.into(),
            tensors,
            notices: Vec::new(),
            root: None,
            outline: Vec::new(),
            callables: Vec::new(),
            checksums: Vec::new(),
            values: PlainValues::default(),
        }
    }
}

impl TensorStore for Checkpoint {
    fn metadata(&self) -> &Metadata {
        self.tensors.metadata()
    }

    fn names(&self) -> Box<dyn Iterator<Item = &str> + '_> {
        self.tensors.names()
    }

    fn get(&self, name: &str) -> Option<Tensor> {
        self.tensors.get(name)
    }
}

/// One key of a nested checkpoint.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Outline {
    /// The dotted path, as [`ReadOptions::root`] takes it.
    pub path: String,
    /// What is there, in a few words: `12`, `dict of 2`, `argparse.Namespace`.
    pub summary: String,
    /// How many tensors are under it.
    pub tensors: usize,
}

impl Outline {
    /// An entry from its parts.
    pub fn new(path: impl Into<String>, summary: impl Into<String>, tensors: usize) -> Self {
        Self { path: path.into(), summary: summary.into(), tensors }
    }
}

/// A Python class or function that a pickle names.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Callable {
    /// `module.name`.
    pub name: String,
    /// Whether it is an ordinary part of a checkpoint. Python's `pickle.load` would run it either way.
    pub ordinary: bool,
}

impl Callable {
    /// An entry from its parts.
    pub fn new(name: impl Into<String>, ordinary: bool) -> Self {
        Self { name: name.into(), ordinary }
    }
}

/// A part of a file that has a stated CRC-32.
#[derive(Clone, Debug)]
pub struct Checksum {
    source: Arc<dyn Source>,
    range: Range<u64>,
}

impl Checksum {
    /// `source` is one that fails once all of `range` has been read, if that is damaged.
    #[doc(hidden)]
    pub fn new(source: Arc<dyn Source>, range: Range<u64>) -> Self {
        Self { source, range }
    }

    /// Reads the bytes, and fails if they do not match.
    pub fn verify(&self) -> Result<()> {
        const STEP: u64 = 1 << 18;
        if self.source.checked_range().is_some() {
            return self.source.check(self.range.clone());
        }
        for start in self.range.clone().step_by(STEP as usize) {
            let mut buffer = crate::scratch::take(STEP.min(self.range.end - start) as usize);
            self.source.read_at(start, &mut buffer)?;
        }
        Ok(())
    }
}

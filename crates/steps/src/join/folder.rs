//! The folder of the ranks' files, and what is learnt from reading them.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use tensorferry_store::{
    Callable, Checkpoint, Checksum, Error, Folder, Limit, Limits, Plain, PlainFile, ReadOptions,
    Result, Source, Tensor, text,
};

use super::config::Config;
use super::{Readers, wrappers};

/// The threads that read where each read may wait for a server.
pub(super) const SIDE_BY_SIDE: usize = 16;

pub(super) struct RankFiles<'a> {
    pub(super) folder: &'a dyn Folder,
    pub(super) options: &'a ReadOptions,
    /// The files' names, sorted.
    pub(super) names: Vec<String>,
    /// The sub-folder with its slash, or nothing.
    prefix: String,
    pub(super) readers: Readers,
    opened: HashMap<String, Arc<dyn Source>>,
    callables: BTreeMap<String, Callable>,
    checksums: Vec<Checksum>,
}

impl<'a> RankFiles<'a> {
    pub(super) fn new(
        folder: &'a dyn Folder,
        under: &str,
        options: &'a ReadOptions,
        readers: Readers,
    ) -> Result<Self> {
        let mut names = folder.list(under)?;
        // macOS leaves one of these beside each file that it copies to a foreign disk.
        names.retain(|name| !name.starts_with("._"));
        Ok(Self {
            folder,
            options,
            names,
            prefix: if under.is_empty() { String::new() } else { format!("{under}/") },
            readers,
            opened: HashMap::new(),
            callables: BTreeMap::new(),
            checksums: Vec::new(),
        })
    }

    /// What errors call the folder.
    pub(super) fn name(&self) -> String {
        let top = self.folder.name().trim_end_matches('/');
        format!("{top}/{}", self.prefix).trim_end_matches('/').to_owned()
    }

    /// What errors call one of its files.
    pub(super) fn path_of(&self, name: &str) -> String {
        format!("{}/{name}", self.name())
    }

    pub(super) fn limits(&self) -> &'a Limits {
        &self.options.limits
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.names.binary_search_by(|known| known.as_str().cmp(name)).is_ok()
    }

    /// Fails, naming those that are absent, unless the files of ranks `0..count` are all there.
    pub(super) fn require_ranks(
        &self,
        count: usize,
        name_of: impl Fn(usize) -> String,
    ) -> Result<Vec<String>> {
        // A damaged count can be anything, and a message shows only the first few names.
        let looked_at = count.min(self.names.len() + 1024);
        let names: Vec<String> = (0..looked_at).map(name_of).collect();
        let absent: Vec<usize> = (0..looked_at).filter(|&rank| !self.has(&names[rank])).collect();
        if let [first, rest @ ..] = &absent[..] {
            let files = text::list(absent.iter().map(|&rank| &names[rank]));
            let who = if rest.is_empty() { "is missing" } else { "and others are missing" };
            return Err(missing(format!("rank {first} of {count} {who}: there is no {files}")));
        }
        self.will_open(&names);
        Ok(names)
    }

    pub(super) fn will_open(&self, names: &[String]) {
        let paths: Vec<String> =
            names.iter().map(|name| format!("{}{name}", self.prefix)).collect();
        self.folder.will_open(&Vec::from_iter(paths.iter().map(String::as_str)));
    }

    pub(super) fn open(&mut self, name: &str) -> Result<Arc<dyn Source>> {
        if let Some(source) = self.opened.get(name) {
            return Ok(source.clone());
        }
        let source = self.folder.require(&format!("{}{name}", self.prefix))?;
        self.opened.insert(name.to_owned(), source.clone());
        Ok(source)
    }

    /// Reads a whole file, and gives its tree to `take`, whose errors will name that file.
    pub(super) fn read<T>(
        &mut self,
        name: &str,
        take: impl FnOnce(&Plain) -> Result<T>,
    ) -> Result<T> {
        let source = self.open(name)?;
        let file = (self.readers.plain)(source.clone(), 0..source.size(), self.limits())?;
        take(&self.take_tree(file)).map_err(|error| error.in_file(source.name()))
    }

    /// Reads a file that is a checkpoint by itself.
    pub(super) fn read_checkpoint(&mut self, name: &str) -> Result<Checkpoint> {
        (self.readers.checkpoint)(self.open(name)?, self.options)
    }

    /// The same for a format without nesting, in which the root is for the caller to choose.
    pub(super) fn read_flat_checkpoint(&mut self, name: &str) -> Result<Checkpoint> {
        let options = ReadOptions::default().with_limits(self.limits().clone());
        (self.readers.checkpoint)(self.open(name)?, &options)
    }

    /// The file's tree. What else its reader learnt is kept for the joined model.
    pub(super) fn take_tree(&mut self, file: PlainFile) -> Plain {
        self.checksums.extend(file.checksums);
        self.add_callables(file.callables);
        file.tree
    }

    pub(super) fn add_callables(&mut self, callables: Vec<Callable>) {
        for callable in callables {
            self.callables.insert(callable.name.clone(), callable);
        }
    }

    /// Checks the joined model against the limits, and adds what the files' reader learnt.
    pub(super) fn finish(self, mut checkpoint: Checkpoint) -> Result<Checkpoint> {
        let stored = self.opened.values().map(|source| source.size()).sum();
        let mut joined = 0u64;
        for (_, tensor) in &checkpoint.tensors {
            if tensor.check_readable().is_ok() {
                joined = joined.saturating_add(tensor.byte_len());
            }
        }
        self.limits().check(Limit::Tensors, checkpoint.tensors.len() as u64)?;
        self.limits().check_growth(Limit::Expansion, stored, joined)?;
        if checkpoint.tensors.is_empty() {
            return Err(Error::not_found("the checkpoint holds no tensors"));
        }
        wrappers::unwrap_names(&mut checkpoint)?;
        let config = Config::read(self.folder, self.limits());
        checkpoint.notices.extend(config.lost_layer(&checkpoint.tensors));
        checkpoint.callables.extend(self.callables.into_values());
        checkpoint.checksums.extend(self.checksums);
        Ok(checkpoint)
    }
}

/// The error for a file that the whole cannot do without.
pub(super) fn missing(message: String) -> Error {
    Error::not_found(message)
        .with_help("copy every rank's files into the folder; each machine may have only its own")
}

/// The error for files that are each sound, and do not make a whole.
pub(super) fn mismatch(message: impl Into<String>) -> Error {
    Error::malformed(message)
        .with_help("the folder may mix the files of several runs or steps, or lack some")
}

/// The error for a value that is absent, or is not what the convention has there.
pub(super) fn damaged(key: &str) -> Error {
    Error::malformed(format!("its `{key}` is missing or damaged"))
}

/// The tensor that the convention has under `key`.
pub(super) fn tensor(value: Option<&Plain>, key: &str) -> Result<Tensor> {
    match value {
        Some(Plain::Tensor(tensor) | Plain::Array(tensor)) => Ok(tensor.clone()),
        Some(Plain::Unread(reason)) => Err(Error::malformed(&**reason).in_tensor(key)),
        _ => Err(damaged(key)),
    }
}

/// The shape that `parent` has under `key`.
pub(super) fn sizes(parent: &Plain, key: &str) -> Result<Vec<usize>> {
    parent.get(key).and_then(Plain::as_sizes).ok_or_else(|| damaged(key))
}

/// The number that `digits` is, with no sign or space.
pub(super) fn number(digits: &str) -> Option<usize> {
    if digits.bytes().all(|digit| digit.is_ascii_digit()) { digits.parse().ok() } else { None }
}

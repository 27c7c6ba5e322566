//! Finding the storage that a value in the pickle stands for, in whichever container it is.

use std::collections::HashMap;
use std::sync::Arc;

use tensorferry_archive::Extent;
use tensorferry_pickle::Node;
use tensorferry_store::{Error, Limits, Result, Tensor};

use crate::archive::Archive;
use crate::legacy::Legacy;
use crate::storage::{Storage, StorageId};

/// Where the storages that persistent ids name are.
pub(crate) enum Container {
    Archive(Archive),
    /// After the pickle, by their keys.
    Flat(HashMap<String, Extent>),
}

pub(crate) struct Storages<'a> {
    pub(crate) container: &'a Container,
    limits: &'a Limits,
    /// Storages that are files inside the pickle, by their source's address and their offset.
    embedded: HashMap<(usize, u64), Option<Storage>>,
}

impl<'a> Storages<'a> {
    pub(crate) fn new(container: &'a Container, limits: &'a Limits) -> Self {
        Self { container, limits, embedded: HashMap::new() }
    }

    /// A view of a storage, with its bytes swapped if the file is big-endian.
    pub(crate) fn in_byte_order(&self, tensor: Tensor) -> Result<Tensor> {
        match self.container {
            Container::Archive(archive) if archive.big_endian => tensor.swap_bytes(),
            _ => Ok(tensor),
        }
    }

    /// The storage, if `node` is one.
    pub(crate) fn storage(&mut self, node: Node<'a>) -> Result<Option<Storage>> {
        if node.callable() == Some("torch.storage._load_from_bytes")
            && let Some(bytes) = node.arg(0)
        {
            return self.embedded_storage(bytes).map(Some);
        }
        let Some(id) = StorageId::of(node)? else { return Ok(None) };
        let extent = match self.container {
            Container::Archive(archive) => archive.record(&format!("data/{}", id.key)),
            Container::Flat(extents) => extents.get(id.key),
        };
        let Some(extent) = extent else {
            let message = format!("the storage `{}` is missing from the file", id.key);
            return Err(Error::malformed(message));
        };
        id.bind(extent.clone()).map(Some)
    }

    /// `pickle.dump` spells a storage as a whole file of the non-zip format.
    fn embedded_storage(&mut self, bytes: Node<'a>) -> Result<Storage> {
        let damaged = || Error::malformed("a storage inside the pickle is damaged");
        let (source, range) = bytes.as_bytes()?.ok_or_else(damaged)?;
        let key = (Arc::as_ptr(&source).addr(), range.start);
        if !self.embedded.contains_key(&key) {
            // A failure is remembered too, or each reference to it would be a new attempt.
            self.embedded.insert(key, None);
            let file = Extent { source, start: range.start, len: range.end - range.start };
            self.embedded.insert(key, Legacy::open(&file, self.limits)?.into_storage()?);
        }
        self.embedded[&key].clone().ok_or_else(damaged)
    }
}

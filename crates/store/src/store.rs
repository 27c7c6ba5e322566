//! The trait that every format reads into and writes from, and its in-memory implementation.

use std::sync::Arc;

use indexmap::IndexMap;
use indexmap::map::Entry;

use crate::text::closest;
use crate::{Error, Metadata, Model, Result, Tensor};

/// Named tensors and their metadata. No method does I/O.
pub trait TensorStore: Send + Sync {
    /// The metadata.
    fn metadata(&self) -> &Metadata;

    /// Each tensor's name, once, in the file's order.
    fn names(&self) -> Box<dyn Iterator<Item = &str> + '_>;

    /// A handle on the tensor called `name`.
    fn get(&self, name: &str) -> Option<Tensor>;

    /// Like [`get`](Self::get), with an error that names the tensor and searches for the one that was meant.
    /// Conversions call this one, so a store in which making a handle can fail should override it with its
    /// own error.
    fn tensor(&self, name: &str) -> Result<Tensor> {
        if let Some(tensor) = self.get(name) {
            return Ok(tensor);
        }
        let error = Error::not_found("there is no tensor of that name").in_tensor(name);
        match closest(name, self.names().filter(|other| *other != name)) {
            Some(near) => Err(error.with_help(format!("did you mean `{near}`?"))),
            None => Err(error),
        }
    }

    /// Every name with its tensor, in order. Fails if a listed name has no tensor.
    fn entries(&self) -> Result<Vec<(&str, Tensor)>> {
        self.names().map(|name| Ok((name, self.tensor(name)?))).collect()
    }

    /// The [`Model`] that it is, if it is one. So whatever takes any store finds a model's config.
    fn as_model(&self) -> Option<&Model> {
        None
    }
}

macro_rules! forward {
    ($($pointer:ty),*) => {$(
        impl<S: TensorStore + ?Sized> TensorStore for $pointer {
            fn metadata(&self) -> &Metadata {
                S::metadata(self)
            }

            fn names(&self) -> Box<dyn Iterator<Item = &str> + '_> {
                S::names(self)
            }

            fn get(&self, name: &str) -> Option<Tensor> {
                S::get(self, name)
            }

            fn tensor(&self, name: &str) -> Result<Tensor> {
                S::tensor(self, name)
            }

            fn as_model(&self) -> Option<&Model> {
                S::as_model(self)
            }
        }
    )*};
}

forward!(&S, Box<S>, Arc<S>);

/// A [`TensorStore`] that is an ordered map. Its tensors may be in memory or lazy.
#[derive(Clone, Debug, Default)]
pub struct TensorMap {
    /// Shared between clones until one is changed, since a model may have a million tensors.
    tensors: Arc<IndexMap<String, Tensor>>,
    metadata: Metadata,
}

impl TensorMap {
    /// An empty store.
    pub fn new() -> Self {
        Self::default()
    }

    /// The handles and metadata of any store, to edit. No data is copied.
    pub fn from_store(store: &dyn TensorStore) -> Result<Self> {
        let mut map = Self { tensors: Arc::default(), metadata: store.metadata().clone() };
        store.names().try_for_each(|name| map.insert(name, store.tensor(name)?))?;
        Ok(map)
    }

    /// Appends a tensor. A name that is taken is an error, so that no tensor is lost unseen.
    pub fn insert(&mut self, name: impl Into<String>, tensor: Tensor) -> Result<()> {
        match self.tensors_mut().entry(name.into()) {
            Entry::Occupied(taken) => {
                Err(Error::malformed("duplicate name: two tensors have it").in_tensor(taken.key()))
            }
            Entry::Vacant(free) => {
                free.insert(tensor);
                Ok(())
            }
        }
    }

    /// Replaces a tensor in its place, or appends it.
    pub fn set(&mut self, name: &str, tensor: Tensor) {
        self.tensors_mut().insert(name.to_owned(), tensor);
    }

    /// Removes a tensor, keeping the order of the others.
    pub fn remove(&mut self, name: &str) -> Option<Tensor> {
        self.tensors_mut().shift_remove(name)
    }

    /// Keeps only the tensors for which `keep` is true.
    pub fn retain(&mut self, mut keep: impl FnMut(&str, &Tensor) -> bool) {
        self.tensors_mut().retain(|name, tensor| keep(name, tensor));
    }

    /// The names and tensors, in order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &Tensor)> {
        self.tensors.iter().map(|(name, tensor)| (name.as_str(), tensor))
    }

    /// The names and tensors, in order, to replace the tensors in place.
    pub fn iter_mut(&mut self) -> impl ExactSizeIterator<Item = (&str, &mut Tensor)> {
        self.tensors_mut().iter_mut().map(|(name, tensor)| (name.as_str(), tensor))
    }

    /// The number of tensors.
    pub fn len(&self) -> usize {
        self.tensors.len()
    }

    /// Whether there are no tensors.
    pub fn is_empty(&self) -> bool {
        self.tensors.is_empty()
    }

    /// The metadata, to edit.
    pub fn metadata_mut(&mut self) -> &mut Metadata {
        &mut self.metadata
    }

    fn tensors_mut(&mut self) -> &mut IndexMap<String, Tensor> {
        Arc::make_mut(&mut self.tensors)
    }
}

impl TensorStore for TensorMap {
    fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    fn names(&self) -> Box<dyn Iterator<Item = &str> + '_> {
        Box::new(self.tensors.keys().map(String::as_str))
    }

    fn get(&self, name: &str) -> Option<Tensor> {
        self.tensors.get(name).cloned()
    }
}

impl<'a> IntoIterator for &'a TensorMap {
    type Item = (&'a str, &'a Tensor);
    type IntoIter = Box<dyn ExactSizeIterator<Item = Self::Item> + Send + Sync + 'a>;

    fn into_iter(self) -> Self::IntoIter {
        Box::new(self.iter())
    }
}

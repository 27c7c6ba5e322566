//! Storages: the flat arrays that tensors are views of.

use tensorferry_archive::Extent;
use tensorferry_pickle::Node;
use tensorferry_store::{DType, Error, Result, Tensor};

use crate::dtype;

/// What a persistent id says of a storage.
pub(crate) struct StorageId<'a> {
    pub(crate) key: &'a str,
    pub(crate) dtype: DType,
    pub(crate) elements: u64,
    /// The first element and the length of the part that is meant, in files from before torch 0.4.1.
    part: Option<(u64, u64)>,
}

impl<'a> StorageId<'a> {
    /// `None` if `node` does not stand for a storage.
    pub(crate) fn of(node: Node<'a>) -> Result<Option<Self>> {
        match node.persistent_id() {
            Some(id) => Self::parse(id),
            None => Ok(None),
        }
    }

    /// `None` if `id` is not that of a storage.
    pub(crate) fn parse(id: Node<'a>) -> Result<Option<Self>> {
        if id.item(0).and_then(Node::as_str) != Some("storage") {
            return Ok(None);
        }
        let class = id.item(1).and_then(Node::as_global).unwrap_or("?");
        let dtype = dtype::from_storage_class(class).ok_or_else(|| {
            Error::unsupported(format!("the storage class `{class}` is not known"))
        })?;
        let parsed = || {
            let part = match id.item(5).filter(|view| view.is_tuple()) {
                Some(view) => Some((view.item(1)?.as_int()?, view.item(2)?.as_int()?)),
                None => None,
            };
            Some(Self { key: id.item(2)?.as_str()?, dtype, elements: id.item(4)?.as_int()?, part })
        };
        parsed().map(Some).ok_or_else(|| Error::malformed("a storage's description is damaged"))
    }

    /// Saturates, so that it is beyond any file.
    pub(crate) fn byte_len(&self) -> u64 {
        self.elements.saturating_mul(self.dtype.block_bytes() as u64)
    }

    /// The storage, given the bytes that the file has for it.
    pub(crate) fn bind(&self, mut extent: Extent) -> Result<Storage> {
        let (key, width) = (self.key, self.dtype.block_bytes() as u64);
        if self.byte_len() > extent.len {
            let (needed, found) = (self.byte_len(), extent.len);
            return Err(Error::malformed(format!(
                "the storage `{key}` needs {needed} bytes, but has {found}"
            )));
        }
        let (first, len) = self.part.unwrap_or((0, self.elements));
        if first.saturating_add(len) > self.elements {
            return Err(Error::malformed(format!("a view reaches beyond the storage `{key}`")));
        }
        (extent.start, extent.len) = (extent.start + first * width, len * width);
        Ok(Storage { extent, dtype: self.dtype })
    }
}

#[derive(Clone)]
pub(crate) struct Storage {
    extent: Extent,
    pub(crate) dtype: DType,
}

impl Storage {
    /// All of it, as a vector.
    pub(crate) fn flat(&self) -> Result<Tensor> {
        let len = usize::try_from(self.extent.len / self.dtype.block_bytes() as u64)
            .unwrap_or(usize::MAX);
        self.view(self.dtype, 0, vec![len], vec![1])
    }

    /// `offset`, `shape` and `strides` count what torch calls the elements of `dtype`.
    pub(crate) fn view(
        &self,
        dtype: DType,
        offset: u64,
        mut shape: Vec<usize>,
        mut strides: Vec<usize>,
    ) -> Result<Tensor> {
        let width = dtype.block_bytes() as u64;
        let reach = |(&extent, &stride): (&usize, &usize)| {
            (extent as u64 - 1).saturating_mul(stride as u64)
        };
        let mut start = self.extent.start;
        if !shape.contains(&0) {
            let last = shape.iter().zip(&strides).map(reach).fold(offset, u64::saturating_add);
            let elements = self.extent.len / width;
            if last >= elements {
                return Err(Error::malformed(format!(
                    "the view reaches beyond its storage: to element {last}, \
                     where there are {elements}"
                )));
            }
            start += offset * width;
        }
        if dtype.block_len() > 1 {
            if shape.is_empty() {
                (shape, strides) = (vec![1], vec![1]);
            }
            if let Some(last) = shape.last_mut() {
                *last = last.saturating_mul(dtype.block_len());
            }
        }
        Tensor::from_strided(self.extent.source.clone(), start, dtype, &shape, &strides)
    }
}

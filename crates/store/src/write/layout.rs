//! The plan of one file: every byte's place, known before any tensor is read.

use std::path::Path;
use std::sync::Arc;

use crate::{DType, Error, FileSet, Notice, Result, Source, Tensor, Writer};

/// A file that is yet to be written: literal bytes and lazy tensors, each at a known offset.
///
/// A format's encoder builds one by appending, and the [`Writer`] carries it out.
#[derive(Clone, Debug, Default)]
pub struct Layout {
    pub(super) literals: Vec<(u64, Vec<u8>)>,
    pub(super) tensors: Vec<Placed>,
    size: u64,
    notices: Vec<Notice>,
    pub(super) is_private: bool,
}

#[derive(Clone, Debug)]
pub(super) struct Placed {
    pub(super) offset: u64,
    pub(super) name: Option<Box<str>>,
    pub(super) tensor: Tensor,
    /// Where the CRC-32 of the tensor's bytes goes.
    pub(super) crc_offsets: Vec<u64>,
    /// The CRC-32 of what the checksum covers in front of the tensor.
    pub(super) crc_before: u32,
}

impl Layout {
    /// An empty file.
    pub fn new() -> Self {
        Self::default()
    }

    /// A file of these bytes.
    pub fn from_bytes(bytes: impl Into<Vec<u8>>) -> Self {
        let bytes = bytes.into();
        Self { size: bytes.len() as u64, literals: vec![(0, bytes)], ..Self::default() }
    }

    /// A copy of `source`.
    pub fn from_source(source: Arc<dyn Source>) -> Result<Self> {
        let size = source.size();
        let len = usize::try_from(size)
            .map_err(|_| Error::unsupported("the file is too large to address"))?;
        let tensor = Tensor::from_source(source, 0, DType::U8, &[len])?;
        let tensors =
            vec![Placed { offset: 0, name: None, tensor, crc_offsets: Vec::new(), crc_before: 0 }];
        Ok(Self { tensors, size, ..Self::default() })
    }

    /// Whether only its owner may read the file, as when it is the copy of such a one.
    pub fn set_private(&mut self, is_private: bool) {
        self.is_private = is_private;
    }

    /// The file's size so far, which is the offset of whatever is appended next.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// Whether it is a file of weights, rather than a config or the like.
    pub(super) fn has_named_tensors(&self) -> bool {
        self.tensors.iter().any(|placed| placed.name.is_some())
    }

    /// Appends literal bytes.
    pub fn push_bytes(&mut self, bytes: &[u8]) {
        match self.literals.last_mut() {
            Some((offset, last)) if *offset + last.len() as u64 == self.size => {
                last.extend_from_slice(bytes)
            }
            _ => self.literals.push((self.size, bytes.to_vec())),
        }
        self.size += bytes.len() as u64;
    }

    /// Appends zeros up to the next multiple of `alignment`.
    pub fn pad_to(&mut self, alignment: u32) {
        self.size = self.size.next_multiple_of(alignment.max(1).into());
    }

    /// Appends a tensor's row-major bytes, and returns its number for [`patch_crc32`](Self::patch_crc32).
    /// Errors call it `name`. Fails if it is unreadable.
    pub fn push_tensor(&mut self, name: &str, tensor: Tensor) -> Result<usize> {
        tensor.check_readable().map_err(|error| error.in_tensor(name))?;
        let offset = self.size;
        self.size = (offset.checked_add(tensor.byte_len()).filter(|&size| size < 1 << 62))
            .ok_or_else(|| {
                Error::unsupported("the output would be too large to address").in_tensor(name)
            })?;
        self.tensors.push(Placed {
            offset,
            name: Some(name.into()),
            tensor,
            crc_offsets: Vec::new(),
            crc_before: 0,
        });
        Ok(self.tensors.len() - 1)
    }

    /// Has the writer put the little-endian CRC-32 of a tensor's bytes over four literal bytes at `offset`.
    ///
    /// # Panics
    /// If `tensor` is not a number that [`push_tensor`](Self::push_tensor) gave.
    pub fn patch_crc32(&mut self, tensor: usize, offset: u64) {
        self.tensors[tensor].crc_offsets.push(offset);
    }

    /// Makes a tensor's CRC-32 that of `prefix` and then its bytes.
    #[doc(hidden)]
    pub fn start_crc32_with(&mut self, tensor: usize, prefix: &[u8]) {
        self.tensors[tensor].crc_before = crc32fast::hash(prefix);
    }

    /// Records something that the format could not hold, or holds differently.
    pub fn push_notice(&mut self, notice: Notice) {
        self.notices.push(notice);
    }

    /// What the encoder wants the user to know.
    pub fn notices(&self) -> &[Notice] {
        &self.notices
    }

    /// Writes the file with a default [`Writer`], replacing one that exists, and returns the notices.
    pub fn save(mut self, path: impl AsRef<Path>) -> Result<Vec<Notice>> {
        let notices = std::mem::take(&mut self.notices);
        let mut files = FileSet::new();
        files.push(path.as_ref(), self);
        Writer::new().overwrite(true).write(&files)?;
        Ok(notices)
    }

    /// The whole file, in memory.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let mut file = crate::tensor::zeroed(self.size)?;
        let range = |offset: u64, len: u64| offset as usize..(offset + len) as usize;
        for (offset, bytes) in &self.literals {
            file[range(*offset, bytes.len() as u64)].copy_from_slice(bytes);
        }
        for placed in &self.tensors {
            let bytes = &mut file[range(placed.offset, placed.tensor.byte_len())];
            placed.tensor.read_bytes_into(bytes).map_err(|error| placed.blame(error))?;
            let mut crc = crc32fast::Hasher::new_with_initial(placed.crc_before);
            crc.update(bytes);
            let crc = crc.finalize().to_le_bytes();
            placed
                .crc_offsets
                .iter()
                .for_each(|&offset| file[range(offset, 4)].copy_from_slice(&crc));
        }
        Ok(file)
    }
}

impl Placed {
    pub(super) fn blame(&self, error: Error) -> Error {
        match &self.name {
            Some(name) => error.in_tensor(name),
            None => error,
        }
    }
}

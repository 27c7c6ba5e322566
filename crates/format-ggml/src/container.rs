//! The three containers: their magic numbers, versions and padding.

use tensorferry_store::{Result, Source};

/// The edition of ggml's block layouts that is still in use (`GGML_QNT_VERSION`).
pub(crate) const CURRENT_BLOCKS: u32 = 2;
/// An unversioned file adds its block edition, times this, to its file type.
pub(crate) const BLOCKS_FACTOR: u32 = 1000;

/// The wrapping of a file, which its first four bytes name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Container {
    /// No version and no padding.
    Ggml,
    /// Version 1, without padding.
    Ggmf,
    /// Tensor data is aligned to 32 bytes. Versions 1 to 3 are read, and 3 is written.
    Ggjt,
}

impl Container {
    pub(crate) fn of(source: &dyn Source) -> Result<Option<Self>> {
        let mut magic = [0; 4];
        source.read_at(0, &mut magic)?;
        Ok([Self::Ggml, Self::Ggmf, Self::Ggjt]
            .into_iter()
            .find(|container| container.magic() == magic))
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Ggml => "ggml",
            Self::Ggmf => "ggmf",
            Self::Ggjt => "ggjt",
        }
    }

    /// The name is stored as a little-endian number, so it reads backwards.
    pub(crate) fn magic(self) -> [u8; 4] {
        std::array::from_fn(|index| self.name().as_bytes()[3 - index])
    }

    pub(crate) fn latest_version(self) -> Option<u32> {
        match self {
            Self::Ggml => None,
            Self::Ggmf => Some(1),
            Self::Ggjt => Some(3),
        }
    }

    pub(crate) fn alignment(self) -> u32 {
        if self == Self::Ggjt { 32 } else { 1 }
    }
}

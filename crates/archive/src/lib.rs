//! Zip archives of tensors, as torch and numpy write them.
//!
//! This crate is what `tensorferry-torch` and `tensorferry-npz` share; to open a file, use one of
//! those. Its own API may change in any release.
//!
//! ```
//! use std::sync::Arc;
//! use tensorferry_archive::{Extent, ZipLayout, read_directory};
//! use tensorferry_store::{Limits, MemorySource, Source};
//!
//! let mut zip = ZipLayout::default();
//! zip.push_bytes("version", b"3\n")?;
//! let file: Arc<dyn Source> = Arc::new(MemorySource::new("example", zip.finish().to_bytes()?));
//!
//! let limits = Limits::default();
//! let entries = read_directory(&Extent::whole(&file), &limits)?;
//! assert_eq!(entries[0].content()?.read(&limits)?, b"3\n");
//! # Ok::<(), tensorferry_store::Error>(())
//! ```
//!
//! The `zip` package finds and parses the directory. Two things are done here instead, after
//! PKWARE's APPNOTE.TXT, and `tests/zip_package.rs` shows why:
//!
//! - An entry becomes an [`Extent`], which threads read at any offset. The package gives a stream,
//!   and reads the header in front of an entry to do so, which on a server is a request a tensor.
//! - [`ZipLayout`] places every byte before any tensor is read. The package's writer must be given
//!   each entry's bytes before it can begin the next.

#![forbid(unsafe_code)]

mod deferred;
mod directory;
mod entry;
mod extent;
mod write;

pub use deferred::{Locate, Room, behind_headers};
pub use directory::read_directory;
pub use entry::{Entry, first_name};
pub use extent::Extent;
pub use write::ZipLayout;

const LOCAL_HEADER: &[u8; 4] = b"PK\x03\x04";
const CENTRAL_HEADER: &[u8; 4] = b"PK\x01\x02";
const END_64: &[u8; 4] = b"PK\x06\x06";
/// The fixed part, which the entry's name and extra fields follow.
const LOCAL_HEADER_LEN: u64 = 30;

/// Whether a file that begins with `head` is a zip archive, or one that is cut inside its signature.
pub fn is_zip(head: &[u8]) -> bool {
    matches!(head, [b'P', b'K', 3, 4, ..] | [b'P', b'K', 3] | [b'P', b'K'])
}

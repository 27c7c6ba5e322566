//! As much of the zip format as torch uses, after PKWARE's APPNOTE.TXT.
//!
//! General zip libraries do not fit: the reader must see duplicate and overlapping entries and leave local
//! headers unread, and the writer must place every byte before any tensor is read.

mod read;
mod write;

pub(crate) use read::{Entry, read_directory};
pub(crate) use write::ZipWriter;

const LOCAL_HEADER: &[u8; 4] = b"PK\x03\x04";
const CENTRAL_HEADER: &[u8; 4] = b"PK\x01\x02";
const END: &[u8; 4] = b"PK\x05\x06";
const END_64: &[u8; 4] = b"PK\x06\x06";
const END_64_LOCATOR: &[u8; 4] = b"PK\x06\x07";

const LOCAL_HEADER_LEN: usize = 30;
/// The id of the extra field with the numbers that are too large for their places.
const ZIP64_FIELD: u64 = 1;
/// What stands in such a number's place.
const IN_ZIP64_FIELD: u64 = u32::MAX as u64;

//! Finding an entry's bytes, and unpacking them.

use std::fmt::Display;
use std::io::{self, Read};
use std::sync::Arc;

use byteorder::{ByteOrder, LittleEndian};
use flate2::bufread::DeflateDecoder;
use tensorferry_store::{Checksum, Error, Result, Source, StreamSource};
use zip::CompressionMethod;

use crate::{Extent, LOCAL_HEADER, LOCAL_HEADER_LEN, Room};

/// One file in an archive.
#[derive(Debug)]
pub struct Entry {
    /// The path, as the archive spells it.
    pub name: String,
    /// The size when unpacked.
    pub len: u64,
    pub(crate) packed: Extent,
    pub(crate) crc32: u32,
    pub(crate) method: CompressionMethod,
    pub(crate) encrypted: bool,
}

impl Entry {
    /// The unpacked bytes.
    pub fn content(&self) -> Result<Extent> {
        self.check_method()?;
        let packed = self.packed.clone();
        if self.method == CompressionMethod::STORE {
            return Ok(packed);
        }
        let source = StreamSource::new(self.packed.source.name(), self.len, move || {
            packed.source.will_read(packed.range());
            Ok(inflate(&packed))
        });
        let source = source.packed_in(self.packed.source.clone(), self.packed.range());
        Ok(Extent { source: Arc::new(source), start: 0, len: self.len })
    }

    /// The unpacked bytes as a stream, for reading the first few without unpacking the rest.
    pub fn stream(&self) -> Result<Box<dyn Read>> {
        self.check_method()?;
        if self.method == CompressionMethod::STORE {
            return Ok(Box::new(self.packed.reader()));
        }
        Ok(inflate(&self.packed))
    }

    /// Whether it is compressed.
    pub fn is_deflated(&self) -> bool {
        self.method == CompressionMethod::DEFLATE
    }

    /// The stated checksum of its [`content`](Self::content), which errors call `label`.
    pub fn checksum(&self, label: String, content: &Extent) -> Option<Checksum> {
        // With its checksums turned off, torch writes zeros.
        if self.crc32 == 0 {
            return None;
        }
        Some(Checksum::crc32(label, content.source.clone(), content.range(), self.crc32))
    }

    fn check_method(&self) -> Result<()> {
        let name = &self.name;
        let refuse = |how: &str| {
            Error::unsupported(format!("`{name}` in the zip archive is {how}"))
                .with_help("unzip it, and zip the folder again with `zip -0 -r`")
        };
        if self.encrypted {
            return Err(refuse("encrypted"));
        }
        if ![CompressionMethod::STORE, CompressionMethod::DEFLATE].contains(&self.method) {
            return Err(refuse("packed by a method other than deflate"));
        }
        if self.method == CompressionMethod::STORE && self.len != self.packed.len {
            return Err(damaged(format_args!("`{name}` has two sizes")));
        }
        Ok(())
    }
}

pub(crate) fn damaged(cause: impl Display) -> Error {
    Error::malformed(format!("the zip archive is damaged: {cause}"))
        .with_help("fetch the file again")
}

/// The name of the first entry, if `file` begins as an archive does. The rest may be lost.
pub fn first_name(file: &Arc<dyn Source>) -> Result<Option<String>> {
    let mut header = [0; LOCAL_HEADER_LEN as usize];
    if file.size() < LOCAL_HEADER_LEN {
        return Ok(None);
    }
    file.read_at(0, &mut header)?;
    let len = LittleEndian::read_u16(&header[26..]);
    if !header.starts_with(LOCAL_HEADER) || file.size() < LOCAL_HEADER_LEN + u64::from(len) {
        return Ok(None);
    }
    let mut name = vec![0; len.into()];
    file.read_at(LOCAL_HEADER_LEN, &mut name)?;
    Ok(Some(String::from_utf8_lossy(&name).into()))
}

/// Reads the local header at the start of `room`, and returns the offset after it.
pub(crate) fn skip_local_header(file: &dyn Source, _: usize, room: &Room) -> Result<u64> {
    let (mut header, at) = ([0; LOCAL_HEADER_LEN as usize], room.range.start);
    file.read_at(at, &mut header)?;
    if !header.starts_with(LOCAL_HEADER) {
        return Err(damaged(format_args!(
            "an entry is not where the directory says, at byte {at}"
        )));
    }
    let name_len = u64::from(LittleEndian::read_u16(&header[26..]));
    let extra_len = u64::from(LittleEndian::read_u16(&header[28..]));
    let start = at + LOCAL_HEADER_LEN + name_len + extra_len;
    if start + room.len > room.range.end {
        return Err(overlaps(at));
    }
    Ok(start)
}

pub(crate) fn overlaps(at: u64) -> Error {
    damaged(format_args!("the entry at byte {at} overlaps what follows it"))
}

fn inflate(packed: &Extent) -> Box<dyn Read> {
    Box::new(Inflater(DeflateDecoder::new(packed.reader())))
}

/// Reports a bad stream as damage to the file, not as a failure of the system.
struct Inflater<R>(R);

impl<R: Read> Read for Inflater<R> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        self.0.read(out).map_err(|error| error.downcast::<Error>().unwrap_or_else(damaged).into())
    }
}

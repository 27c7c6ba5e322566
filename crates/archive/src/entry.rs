//! Finding an entry's bytes, and unpacking them.

use std::fmt::Display;
use std::io::{self, Read};
use std::ops::Range;
use std::sync::Arc;

use byteorder::{ByteOrder, LittleEndian};
use flate2::bufread::DeflateDecoder;
use tensorferry_store::{Checksum, Error, Result, Source, StreamSource};
use zip::CompressionMethod;

use crate::{Extent, LOCAL_HEADER, LOCAL_HEADER_LEN};

/// One file in an archive.
#[derive(Debug)]
pub struct Entry {
    /// The path, with `/` between its parts.
    pub name: String,
    /// The size when unpacked.
    pub len: u64,
    pub(crate) packed_len: u64,
    pub(crate) crc32: u32,
    pub(crate) method: CompressionMethod,
    pub(crate) encrypted: bool,
    /// From its local header to whatever comes next in the file.
    pub(crate) room: Range<u64>,
}

impl Entry {
    /// The unpacked bytes. `file` is the source that the directory was read from.
    pub fn content(&self, file: &Arc<dyn Source>) -> Result<Extent> {
        let packed = self.packed(file)?;
        if self.method == CompressionMethod::STORE {
            return Ok(packed);
        }
        let source = StreamSource::new(file.name(), self.len, move || {
            packed.source.will_read(packed.range());
            Ok(inflate(&packed))
        });
        Ok(Extent { source: Arc::new(source), start: 0, len: self.len })
    }

    /// The unpacked bytes as a stream, for reading the first few without unpacking the rest.
    pub fn stream(&self, file: &Arc<dyn Source>) -> Result<Box<dyn Read>> {
        let packed = self.packed(file)?;
        if self.method == CompressionMethod::STORE {
            return Ok(Box::new(packed.reader()));
        }
        Ok(inflate(&packed))
    }

    /// The stated checksum of its [`content`](Self::content), which errors call `label`.
    pub fn checksum(&self, label: String, content: &Extent) -> Option<Checksum> {
        // With its checksums turned off, torch writes zeros.
        if self.crc32 == 0 {
            return None;
        }
        Some(Checksum::crc32(label, content.source.clone(), content.range(), self.crc32))
    }

    fn packed(&self, file: &Arc<dyn Source>) -> Result<Extent> {
        self.check_method()?;
        let (name, room, len) = (self.name.clone(), self.room.clone(), self.packed_len);
        Extent::behind_header(file, room.clone(), len, move |file| {
            let mut header = [0; LOCAL_HEADER_LEN as usize];
            file.read_at(room.start, &mut header)?;
            if !header.starts_with(LOCAL_HEADER) {
                return Err(damaged(format_args!("`{name}` is not where the directory says")));
            }
            let name_len = u64::from(LittleEndian::read_u16(&header[26..]));
            let extra_len = u64::from(LittleEndian::read_u16(&header[28..]));
            let start = room.start + LOCAL_HEADER_LEN + name_len + extra_len;
            if start + len > room.end {
                return Err(overlaps(&name));
            }
            Ok(start)
        })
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
        if self.method == CompressionMethod::STORE && self.len != self.packed_len {
            return Err(damaged(format_args!("`{name}` has two sizes")));
        }
        Ok(())
    }
}

pub(crate) fn damaged(cause: impl Display) -> Error {
    Error::malformed(format!("the zip archive is damaged: {cause}"))
        .with_help("fetch the file again")
}

pub(crate) fn overlaps(name: &str) -> Error {
    damaged(format_args!("`{name}` overlaps what follows it"))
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

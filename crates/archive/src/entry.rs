//! Finding an entry's bytes, and unpacking them.

use std::fmt::Display;
use std::io::{self, Read};
use std::sync::Arc;

use byteorder::{ByteOrder, LittleEndian};
use flate2::CrcReader;
use flate2::bufread::DeflateDecoder;
use tensorferry_store::{CheckedSource, Checksum, Error, Result, Source, StreamSource};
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
    /// The unpacked bytes. The read that completes them fails if their CRC is wrong.
    pub fn content(&self) -> Result<Extent> {
        self.check_method()?;
        let mut packed = self.packed.clone();
        if self.method == CompressionMethod::STORE {
            if let Some(crc) = self.stated_crc() {
                let range = packed.range();
                packed.source = Arc::new(CheckedSource::new(packed.source, range, crc, &self.name));
            }
            return Ok(packed);
        }
        let stated = self.stated_crc().map(|crc| (crc, self.name.clone()));
        let source = StreamSource::new(self.packed.source.name(), self.len, move || {
            packed.source.will_read(packed.range());
            Ok(inflate(&packed, stated.clone()))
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
        Ok(inflate(&self.packed, None))
    }

    /// Whether it is compressed.
    pub fn is_deflated(&self) -> bool {
        self.method == CompressionMethod::DEFLATE
    }

    /// The checksum of its [`content`](Self::content), if it states one.
    pub fn checksum(&self, content: &Extent) -> Option<Checksum> {
        self.stated_crc()?;
        Some(Checksum::new(content.source.clone(), content.range()))
    }

    fn stated_crc(&self) -> Option<u32> {
        // With its checksums turned off, torch writes zeros.
        Some(self.crc32).filter(|&crc| crc != 0)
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

/// Reads the local header at the start of `room`, and returns the offset after it. `name` is the
/// one that the directory has.
pub(crate) fn skip_local_header(file: &dyn Source, room: &Room, name: &[u8]) -> Result<u64> {
    let at = room.range.start;
    let len = (LOCAL_HEADER_LEN + name.len() as u64).min(room.range.end - at);
    let mut header = vec![0; len as usize];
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
    // No CRC covers a name. One of another length is the same name in another encoding.
    let own_name = &header[LOCAL_HEADER_LEN as usize..];
    let is_same = |(a, b): (&u8, &u8)| a == b || [a, b].iter().all(|it| b"/\\".contains(it));
    if name_len == name.len() as u64 && !name.iter().zip(own_name).all(is_same) {
        let [listed, own] = [name, own_name].map(String::from_utf8_lossy);
        return Err(damaged(format_args!("its directory calls `{own}` `{listed}`")));
    }
    Ok(start)
}

pub(crate) fn overlaps(at: u64) -> Error {
    damaged(format_args!("the entry at byte {at} overlaps what follows it"))
}

fn inflate(packed: &Extent, stated: Option<(u32, String)>) -> Box<dyn Read> {
    Box::new(Inflater { stream: CrcReader::new(DeflateDecoder::new(packed.reader())), stated })
}

/// Reports a bad stream as damage to the file, not as a failure of the system.
struct Inflater<R> {
    stream: CrcReader<R>,
    /// The CRC to compare at the end, and the entry's name.
    stated: Option<(u32, String)>,
}

impl<R: Read> Read for Inflater<R> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let as_damage = |error: io::Error| error.downcast::<Error>().unwrap_or_else(damaged);
        let len = self.stream.read(out).map_err(as_damage)?;
        let is_at_end = len == 0 && !out.is_empty();
        match &self.stated {
            Some((crc, name)) if is_at_end && *crc != self.stream.crc().sum() => {
                Err(CheckedSource::mismatch(name).into())
            }
            _ => Ok(len),
        }
    }
}

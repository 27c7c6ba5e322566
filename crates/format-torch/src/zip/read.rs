//! Reading the central directory, and finding an entry's bytes.

use std::io::{self, Read};
use std::ops::Range;
use std::sync::Arc;

use flate2::bufread::DeflateDecoder;
use tensorferry_store::{Error, Limits, Result, Source, SourceReader, StreamSource};

use super::*;
use crate::extent::Extent;

const CENTRAL_HEADER_LEN: usize = 46;
const END_LEN: usize = 22;
const END_64_LEN: u64 = 56;
const LOCATOR_LEN: usize = 20;
const STORED: u16 = 0;
const DEFLATED: u16 = 8;

pub(crate) struct Entry {
    pub(crate) name: String,
    pub(crate) len: u64,
    pub(crate) packed_len: u64,
    pub(crate) crc32: u32,
    method: u16,
    encrypted: bool,
    /// From its local header to whatever comes next in the file.
    room: Range<u64>,
}

/// The little-endian number of `width` bytes at `offset`, which the caller knows to be there.
fn field(record: &[u8], offset: usize, width: usize) -> u64 {
    record[offset..offset + width]
        .iter()
        .rev()
        .fold(0, |number, &byte| number << 8 | u64::from(byte))
}

fn damaged(cause: impl std::fmt::Display) -> Error {
    Error::malformed(format!("the zip archive is damaged: {cause}"))
        .with_help("fetch the file again")
}

/// The entries in the order of the file. None overlaps another.
pub(crate) fn read_directory(file: &Arc<dyn Source>, limits: &Limits) -> Result<Vec<Entry>> {
    let place = find_directory(&**file)?;
    let directory = file.read_vec(place.start, place.end - place.start, limits)?;
    let (mut rest, mut entries) = (&directory[..], Vec::new());
    while !rest.is_empty() {
        entries.push(
            next_entry(&mut rest).ok_or_else(|| damaged("its central directory makes no sense"))?,
        );
    }
    entries.sort_by_key(|entry| entry.room.start);
    let mut next = place.start;
    for entry in entries.iter_mut().rev() {
        if entry.room.start.saturating_add(LOCAL_HEADER_LEN as u64).saturating_add(entry.packed_len)
            > next
        {
            return Err(overlaps(&entry.name));
        }
        (entry.room.end, next) = (next, entry.room.start);
    }
    Ok(entries)
}

fn overlaps(name: &str) -> Error {
    damaged(format_args!("`{name}` overlaps what follows it"))
}

fn find_directory(file: &dyn Source) -> Result<Range<u64>> {
    // The end record is last, unless a comment of up to 64 KiB follows it.
    for wanted in [128, 128 + (1 << 16)] {
        let start = file.size().saturating_sub(wanted);
        let tail = file.read_vec(start, file.size() - start, &Limits::default())?;
        let is_end = |&at: &usize| {
            tail[at..].starts_with(END)
                && at + END_LEN + field(&tail, at + 20, 2) as usize <= tail.len()
        };
        let first = if start == 0 { 0 } else { LOCATOR_LEN };
        // Tensor data can look like an end record, but then it has no directory just in front of it.
        for at in (first..(tail.len() + 1).saturating_sub(END_LEN)).rev().filter(is_end).take(8) {
            let (mut end, mut len, mut offset) =
                (start + at as u64, field(&tail, at + 12, 4), field(&tail, at + 16, 4));
            if let Some(locator) =
                tail[..at].last_chunk::<LOCATOR_LEN>().filter(|it| it.starts_with(END_64_LOCATOR))
                && field(locator, 8, 8).saturating_add(END_64_LEN) <= end
                && let record =
                    file.read_vec(field(locator, 8, 8), END_64_LEN, &Limits::default())?
                && record.starts_with(END_64)
            {
                (end, len, offset) =
                    (field(locator, 8, 8), field(&record, 40, 8), field(&record, 48, 8));
            }
            if offset.checked_add(len) == Some(end) {
                return Ok(offset..end);
            }
        }
    }
    Err(Error::truncated("the zip archive's central directory is missing from its end"))
}

fn next_entry(rest: &mut &[u8]) -> Option<Entry> {
    let header =
        rest.split_off(..CENTRAL_HEADER_LEN).filter(|header| header.starts_with(CENTRAL_HEADER))?;
    let name = rest.split_off(..field(header, 28, 2) as usize)?;
    let mut extra = rest.split_off(..field(header, 30, 2) as usize)?;
    let _comment = rest.split_off(..field(header, 32, 2) as usize)?;

    let mut wide: &[u8] = &[];
    while let Some(head) = extra.split_off(..4)
        && let Some(body) = extra.split_off(..field(head, 2, 2) as usize)
    {
        wide = if field(head, 0, 2) == ZIP64_FIELD { body } else { wide };
    }
    let mut number = |offset| match field(header, offset, 4) {
        IN_ZIP64_FIELD => Some(field(wide.split_off(..8)?, 0, 8)),
        narrow => Some(narrow),
    };
    let (len, packed_len, start) = (number(24)?, number(20)?, number(42)?);
    Some(Entry {
        // Some Windows tools put backslashes between folders.
        name: String::from_utf8_lossy(name).replace('\\', "/"),
        len,
        packed_len,
        crc32: field(header, 16, 4) as u32,
        method: field(header, 10, 2) as u16,
        encrypted: header[8] & 1 != 0,
        room: start..start,
    })
}

impl Entry {
    /// The unpacked bytes.
    pub(crate) fn content(&self, file: &Arc<dyn Source>) -> Result<Extent> {
        let name = &self.name;
        if self.encrypted || ![STORED, DEFLATED].contains(&self.method) {
            let how = if self.encrypted {
                "encrypted".into()
            } else {
                format!("packed by method {}", self.method)
            };
            return Err(Error::unsupported(format!("`{name}` in the zip archive is {how}"))
                .with_help("unzip it, and zip the folder again with `zip -0 -r`"));
        }
        if self.method == STORED && self.len != self.packed_len {
            return Err(damaged(format_args!("`{name}` has two sizes")));
        }
        let (name, room, packed_len) = (name.clone(), self.room.clone(), self.packed_len);
        let packed = Extent::behind_header(file, packed_len, move |file| {
            let mut header = [0; LOCAL_HEADER_LEN];
            file.read_at(room.start, &mut header)?;
            if !header.starts_with(LOCAL_HEADER) {
                return Err(damaged(format_args!("`{name}` is not where the directory says")));
            }
            let start = room.start
                + LOCAL_HEADER_LEN as u64
                + field(&header, 26, 2)
                + field(&header, 28, 2);
            if start + packed_len <= room.end { Ok(start) } else { Err(overlaps(&name)) }
        })?;
        if self.method == STORED {
            return Ok(packed);
        }
        let source = StreamSource::new(file.name(), self.len, move || {
            packed.source.will_read(packed.range());
            let reader = SourceReader::new(packed.source.clone(), packed.start).take(packed.len);
            Ok(Box::new(Inflater(DeflateDecoder::new(reader))))
        });
        Ok(Extent { source: Arc::new(source), start: 0, len: self.len })
    }
}

/// Reports a bad stream as damage to the file, not as a failure of the system.
struct Inflater<R>(R);

impl<R: Read> Read for Inflater<R> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        self.0.read(out).map_err(|error| error.downcast::<Error>().unwrap_or_else(damaged).into())
    }
}

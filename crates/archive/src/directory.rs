//! Reading the central directory, and checking that what it says is possible.

use std::io::{self, BufRead, Read, Seek, SeekFrom};
use std::sync::Arc;

use byteorder::{ByteOrder, LittleEndian};
use tensorferry_store::{Error, Limit, Limits, Result, Source, SourceReader};
use zip::ZipArchive;
use zip::read::{ArchiveOffset, Config, ZipArchiveMetadata};

use crate::entry::{damaged, overlaps, skip_local_header};
use crate::{CENTRAL_HEADER, END_64, Entry, Extent, LOCAL_HEADER_LEN, Room, behind_headers};

/// Where the zip64 end record states the size of the directory.
const DIRECTORY_SIZE_FIELD: u64 = 40;
/// A longer read is a search for the end record, which may begin anywhere.
const LONGEST_RECORD: usize = 64;

/// The entries of the archive that fills `archive`, in the order of the file.
///
/// Of a remote file, only the directory is read. No entry overlaps another or has its name, and together they are
/// within [`Limit::Inflation`]. Folders and the files that macOS adds are left out.
pub fn read_directory(archive: &Extent, limits: &Limits) -> Result<Vec<Entry>> {
    let (listed, directory_start) = parse_directory(archive, limits)?;
    let mut order = Vec::with_capacity(listed.len());
    for index in 0..listed.len() {
        let found = listed.entry(index).map_err(damaged)?;
        let start = archive.start.saturating_add(found.header_start());
        order.push((start, found.compressed_size(), index));
    }
    order.sort_unstable();

    let mut rooms = Vec::with_capacity(order.len());
    for (position, &(start, len, _)) in order.iter().enumerate() {
        let end = order.get(position + 1).map_or(directory_start, |next| next.0);
        if start.saturating_add(LOCAL_HEADER_LEN).saturating_add(len) > end.min(directory_start) {
            return Err(overlaps(start));
        }
        rooms.push(Room { range: start..end, len });
    }

    let mut names: Vec<Box<[u8]>> = Vec::with_capacity(order.len());
    for &(.., index) in &order {
        names.push(listed.entry(index).map_err(damaged)?.name_raw().into());
    }
    let locate = move |file: &dyn Source, position: usize, room: &Room| {
        skip_local_header(file, room, &names[position])
    };
    let extents = behind_headers(&archive.source, rooms, locate)?;
    let (mut entries, mut unpacked) = (Vec::with_capacity(extents.len()), 0u64);
    for (packed, (.., index)) in extents.into_iter().zip(order) {
        let found = listed.entry(index).map_err(damaged)?;
        let name = String::from_utf8_lossy(found.name_raw()).into_owned();
        if name.ends_with(['/', '\\']) || name.starts_with("__MACOSX/") {
            continue;
        }
        unpacked = unpacked.saturating_add(found.size());
        entries.push(Entry {
            name,
            len: found.size(),
            packed,
            crc32: found.crc32(),
            method: found.compression(),
            encrypted: found.encrypted(),
        });
    }
    let packed = entries.iter().map(|entry| entry.packed.len).sum();
    limits.check_growth(Limit::Inflation, packed, unpacked)?;
    Ok(entries)
}

/// The directory, and its offset in the source.
fn parse_directory(archive: &Extent, limits: &Limits) -> Result<(Arc<ZipArchiveMetadata>, u64)> {
    let mut guard =
        Guard { reader: archive.reader(), archive, limits, found_directory: false, failure: None };
    // Left to guess the offset, the package would take an archive inside a cut file for the file.
    let config = Config { archive_offset: ArchiveOffset::Known(0) };
    let opened = ZipArchive::with_config(config, &mut guard);
    let opened = opened.map(|zip| (zip.metadata(), zip.central_directory_start()));
    let (listed, directory_start) = match (opened, guard.failure) {
        (_, Some(failure)) => return Err(failure),
        (Ok(opened), None) => opened,
        (Err(_), None) if guard.found_directory => {
            return Err(damaged("its central directory makes no sense"));
        }
        (Err(_), None) => {
            let detail = "the zip archive's central directory is missing from its end";
            return Err(Error::truncated(detail));
        }
    };
    if listed.is_empty() && archive.len > LONGEST_RECORD as u64 {
        return Err(damaged("its central directory lists nothing"));
    }
    if listed.has_duplicate_names() {
        return Err(Error::malformed("duplicate name: two files in the zip archive have one"));
    }
    // The package stops at the stated number of entries, so a wrong one would hide the rest.
    let mut signature = Vec::new();
    guard.reader.take(4).read_to_end(&mut signature)?;
    if signature == CENTRAL_HEADER {
        return Err(damaged("its central directory has more entries than it states"));
    }
    Ok((listed, archive.start + directory_start.min(archive.len)))
}

/// The reader that the package is given, which holds it to the limits that it does not know of.
struct Guard<'a> {
    reader: SourceReader,
    archive: &'a Extent,
    limits: &'a Limits,
    found_directory: bool,
    /// Kept here because the package tries another end record after an error, and forgets it.
    failure: Option<Error>,
}

impl Guard<'_> {
    /// Looks at the `len` bytes that the package is about to read.
    fn check_next(&mut self, len: usize) -> Result<()> {
        let (position, remaining) = (self.reader.position(), self.reader.remaining());
        self.limits.check(Limit::HeaderBytes, remaining)?;
        if len > LONGEST_RECORD {
            return Ok(());
        }
        let (source, next) = (&self.archive.source, self.reader.fill_buf()?);
        if !self.found_directory && next.starts_with(CENTRAL_HEADER) {
            self.found_directory = true;
            source.will_read(self.archive.start + position..self.archive.range().end);
        }
        // The package allocates for the directory that this record states, before it reads any.
        if next.starts_with(END_64) && remaining >= DIRECTORY_SIZE_FIELD + 8 {
            let mut size = [0; 8];
            source.read_at(self.archive.start + position + DIRECTORY_SIZE_FIELD, &mut size)?;
            self.limits.check(Limit::HeaderBytes, LittleEndian::read_u64(&size))?;
        }
        Ok(())
    }
}

impl Read for Guard<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        if self.failure.is_none() {
            self.failure = self.check_next(out.len()).err();
        }
        match self.failure {
            None => self.reader.read(out),
            Some(_) => Err(io::ErrorKind::Other.into()),
        }
    }
}

impl Seek for Guard<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.reader.seek(to)
    }
}

//! Laying out an archive of stored entries, with nothing in it that differs between runs.

use tensorferry_store::{Error, Layout, Result, Tensor};

use crate::{CENTRAL_HEADER, END_64, LOCAL_HEADER, LOCAL_HEADER_LEN};

const END: &[u8; 4] = b"PK\x05\x06";
const END_64_LOCATOR: &[u8; 4] = b"PK\x06\x07";
/// The id of the extra field with the numbers that are too large for their places.
const ZIP64_FIELD: u64 = 1;
/// What stands in such a number's place.
const IN_ZIP64_FIELD: u64 = u32::MAX as u64;
/// The flag without which readers take a name for code page 437.
const UTF8_NAME: u64 = 1 << 11;
/// Where each entry's bytes start, so that torch can map them.
const ALIGNMENT: u64 = 64;
/// The id of the extra field that torch pads with.
const PADDING_FIELD: u64 = u16::from_le_bytes(*b"FB") as u64;
/// The versions of the format without and with zip64.
const VERSIONS: [u64; 2] = [20, 45];
/// 1 January 1980, the earliest that the format has.
const DATE: u64 = 0x21;

/// A zip archive that is yet to be written.
#[derive(Debug, Default)]
pub struct ZipLayout {
    layout: Layout,
    directory: Vec<u8>,
    entries: u64,
    /// Each tensor's number in the layout, and where its CRC goes in the directory.
    crc_places: Vec<(usize, u64)>,
}

/// Appends little-endian numbers, each with its width in bytes.
fn put(record: &mut Vec<u8>, fields: &[(u64, usize)]) {
    for &(number, width) in fields {
        record.extend(&number.to_le_bytes()[..width]);
    }
}

/// The extra field for those of `numbers` that need it.
fn zip64_field(numbers: &[u64]) -> Vec<u8> {
    let wide: Vec<_> = numbers
        .iter()
        .filter(|&&number| number >= IN_ZIP64_FIELD)
        .map(|&number| (number, 8))
        .collect();
    let mut field = Vec::new();
    if !wide.is_empty() {
        put(&mut field, &[(ZIP64_FIELD, 2), (8 * wide.len() as u64, 2)]);
        put(&mut field, &wide);
    }
    field
}

impl ZipLayout {
    /// Appends an entry of these bytes.
    pub fn push_bytes(&mut self, path: &str, bytes: &[u8]) -> Result<()> {
        self.push_headers(path, bytes.len() as u64, crc32fast::hash(bytes))?;
        self.layout.push_bytes(bytes);
        Ok(())
    }

    /// Appends an entry of `prefix` and then a tensor's bytes. Errors call the tensor `name`.
    pub fn push_tensor(
        &mut self,
        path: &str,
        prefix: &[u8],
        name: &str,
        tensor: Tensor,
    ) -> Result<()> {
        let (local_crc, central_crc) = (self.layout.size() + 14, self.directory.len() as u64 + 16);
        let len = tensor.byte_len().saturating_add(prefix.len() as u64);
        self.push_headers(path, len, 0).map_err(|error| error.in_tensor(name))?;
        self.layout.push_bytes(prefix);
        let number = self.layout.push_tensor(name, tensor)?;
        self.layout.start_crc32_with(number, prefix);
        self.layout.patch_crc32(number, local_crc);
        self.crc_places.push((number, central_crc));
        Ok(())
    }

    fn push_headers(&mut self, path: &str, len: u64, crc32: u32) -> Result<()> {
        if path.len() > usize::from(u16::MAX) {
            return Err(Error::unsupported("a name in a zip archive must be shorter than 64 KiB"));
        }
        let flags = if path.is_ascii() { 0 } else { UTF8_NAME };
        let offset = self.layout.size();
        let version = VERSIONS[usize::from(len.max(offset) >= IN_ZIP64_FIELD)];
        let common = |record: &mut Vec<u8>, extra_len: usize| {
            // No compression and no time of day.
            put(record, &[(version, 2), (flags, 2), (0, 4), (DATE, 2), (crc32.into(), 4)]);
            put(record, &[(len.min(IN_ZIP64_FIELD), 4); 2]);
            put(record, &[(path.len() as u64, 2), (extra_len as u64, 2)]);
        };

        let mut extra = zip64_field(&[len, len]);
        let unpadded = offset + LOCAL_HEADER_LEN + (path.len() + extra.len() + 4) as u64;
        let padding = unpadded.next_multiple_of(ALIGNMENT) - unpadded;
        put(&mut extra, &[(PADDING_FIELD, 2), (padding, 2)]);
        extra.resize(extra.len() + padding as usize, 0);
        let mut local = LOCAL_HEADER.to_vec();
        common(&mut local, extra.len());
        self.layout.push_bytes(&[&local, path.as_bytes(), &extra].concat());

        let extra = zip64_field(&[len, len, offset]);
        self.directory.extend(CENTRAL_HEADER);
        put(&mut self.directory, &[(version, 2)]);
        common(&mut self.directory, extra.len());
        // No comment, the first disk, and no attributes.
        put(&mut self.directory, &[(0, 2), (0, 2), (0, 6), (offset.min(IN_ZIP64_FIELD), 4)]);
        self.directory.extend(path.as_bytes().iter().chain(&extra));
        self.entries += 1;
        Ok(())
    }

    /// Appends the directory.
    pub fn finish(self) -> Layout {
        let Self { mut layout, directory, entries, crc_places } = self;
        let (offset, len) = (layout.size(), directory.len() as u64);
        for (tensor, place) in crc_places {
            layout.patch_crc32(tensor, offset + place);
        }
        layout.push_bytes(&directory);
        layout.push_bytes(&end_records(entries, offset, len));
        layout
    }
}

/// What follows a directory of `len` bytes at `offset`. Like torch's, it has the zip64 records
/// however small the archive is.
fn end_records(entries: u64, offset: u64, len: u64) -> Vec<u8> {
    let mut tail = END_64.to_vec();
    put(&mut tail, &[(44, 8), (VERSIONS[1], 2), (VERSIONS[1], 2), (0, 8)]);
    put(&mut tail, &[(entries, 8), (entries, 8), (len, 8), (offset, 8)]);
    tail.extend(END_64_LOCATOR);
    put(&mut tail, &[(0, 4), (offset + len, 8), (1, 4)]);
    tail.extend(END);
    let entries = entries.min(u16::MAX.into());
    put(&mut tail, &[(0, 4), (entries, 2), (entries, 2)]);
    put(&mut tail, &[(len.min(IN_ZIP64_FIELD), 4), (offset.min(IN_ZIP64_FIELD), 4), (0, 2)]);
    tail
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use tensorferry_store::{Limits, Source};

    use super::*;
    use crate::{Extent, read_directory};

    /// Zeros, and then `tail`.
    struct Sparse {
        zeros: u64,
        tail: Vec<u8>,
    }

    impl Source for Sparse {
        fn name(&self) -> &str {
            "sparse"
        }

        fn size(&self) -> u64 {
            self.zeros + self.tail.len() as u64
        }

        fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
            for (at, byte) in (offset..).zip(buffer) {
                *byte = at.checked_sub(self.zeros).map_or(0, |at| self.tail[at as usize]);
            }
            Ok(())
        }
    }

    #[test]
    fn sizes_and_offsets_can_exceed_4_gib() -> Result<()> {
        for len in [IN_ZIP64_FIELD - 1, IN_ZIP64_FIELD, 5 << 30] {
            let mut zip = ZipLayout::default();
            zip.push_tensor("big", b"", "big", Tensor::full(0u8, &[len as usize])?)?;
            zip.push_bytes("after", b"abc")?;
            let zeros = zip.layout.size();
            let tail =
                [zip.directory.clone(), end_records(2, zeros, zip.directory.len() as u64)].concat();
            let entries = read_directory(
                &Extent::whole(&(Arc::new(Sparse { zeros, tail }) as _)),
                &Limits::default(),
            )?;
            let found: Vec<_> =
                entries.iter().map(|entry| (&*entry.name, entry.len, entry.packed.len)).collect();
            assert_eq!(found, [("big", len, len), ("after", 3, 3)]);
        }
        Ok(())
    }
}

//! Where the `zip` package serves, and why it does not serve everywhere.

use std::io::{Cursor, Read, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use tensorferry_archive::{Extent, ZipLayout, read_directory};
use tensorferry_store::{
    DType, ErrorKind, Limit, Limits, MemorySource, Result, Source, SourceReader, Tensor,
};
use zip::write::SimpleFileOptions;
use zip::{ZipArchive, ZipWriter};

const ENTRIES: usize = 100;
const ENTRY_LEN: usize = 4096;

/// Like a file on a server: no handle, no slice, and each read counts.
struct Remote {
    bytes: MemorySource,
    reads: AtomicUsize,
}

impl Remote {
    fn new(bytes: Vec<u8>) -> Arc<Self> {
        Arc::new(Self { bytes: MemorySource::new("remote", bytes), reads: 0.into() })
    }

    /// The reads since this was last asked.
    fn reads(&self) -> usize {
        self.reads.swap(0, Ordering::Relaxed)
    }
}

impl Source for Remote {
    fn name(&self) -> &str {
        self.bytes.name()
    }

    fn size(&self) -> u64 {
        self.bytes.size()
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.reads.fetch_add(1, Ordering::Relaxed);
        self.bytes.read_at(offset, buffer)
    }
}

fn archive() -> Result<Vec<u8>> {
    let mut zip = ZipLayout::default();
    for number in 0..ENTRIES {
        zip.push_tensor(
            &format!("größe/{number}"),
            b"",
            "w",
            Tensor::full(number as u8, &[ENTRY_LEN])?,
        )?;
    }
    zip.finish().to_bytes()
}

fn whole(bytes: Vec<u8>) -> Extent {
    Extent::whole(&(Remote::new(bytes) as _))
}

#[test]
fn the_package_reads_what_is_laid_out_here() -> Result<()> {
    let mut zip = ZipArchive::new(Cursor::new(archive()?)).unwrap();
    for number in 0..ENTRIES {
        // Reading to the end checks the CRC.
        let mut bytes = Vec::new();
        zip.by_name(&format!("größe/{number}")).unwrap().read_to_end(&mut bytes)?;
        assert_eq!(bytes, [number as u8; ENTRY_LEN]);
    }
    Ok(())
}

#[test]
fn the_package_takes_a_read_to_locate_each_entry_and_extents_take_none() -> Result<()> {
    let remote = Remote::new(archive()?);
    let file: Arc<dyn Source> = remote.clone();
    for entry in read_directory(&Extent::whole(&file), &Limits::default())? {
        assert_eq!(entry.content()?.len, ENTRY_LEN as u64);
    }
    assert!(remote.reads() < 10);

    let mut zip = ZipArchive::new(SourceReader::new(file, 0)).unwrap();
    for number in 0..ENTRIES {
        assert!(zip.by_index_raw(number).unwrap().data_start().is_some());
    }
    assert!(remote.reads() >= ENTRIES);
    Ok(())
}

#[test]
fn the_package_needs_the_data_to_place_an_entry_and_a_layout_does_not() -> Result<()> {
    let remote = Remote::new(vec![7; ENTRY_LEN]);
    let mut layout = ZipLayout::default();
    layout.push_tensor(
        "w",
        b"",
        "w",
        Tensor::from_source(remote.clone(), 0, DType::U8, &[ENTRY_LEN])?,
    )?;
    assert!(layout.finish().size() > ENTRY_LEN as u64);
    assert_eq!(remote.reads(), 0);

    // The package has no call that leaves room: an entry is as long as what was written to it.
    let mut writer = ZipWriter::new(Cursor::new(Vec::new()));
    writer.start_file("w", SimpleFileOptions::default()).unwrap();
    writer.start_file("next", SimpleFileOptions::default()).unwrap();
    writer.write_all(&[7; ENTRY_LEN])?;
    let written = whole(writer.finish().unwrap().into_inner());
    let lens: Vec<u64> =
        read_directory(&written, &Limits::default())?.iter().map(|entry| entry.len).collect();
    assert_eq!(lens, [0, ENTRY_LEN as u64]);
    Ok(())
}

#[test]
fn the_package_believes_the_number_of_entries_so_it_is_checked() -> Result<()> {
    let mut bytes = archive()?;
    let end = bytes.len() - 22;
    for count in [end + 8, end + 10] {
        bytes[count] -= 1;
    }
    assert_eq!(ZipArchive::new(Cursor::new(&bytes)).unwrap().len(), ENTRIES - 1);
    let error = read_directory(&whole(bytes), &Limits::default()).unwrap_err();
    assert!(error.message().contains("more entries than it states"), "{error}");
    Ok(())
}

#[test]
fn a_directory_past_the_limit_is_refused() -> Result<()> {
    let limits = Limits::default().with(Limit::HeaderBytes, 1000);
    assert_eq!(read_directory(&whole(archive()?), &limits).unwrap_err().kind(), ErrorKind::Limit);

    // A size that is only stated, in the zip64 end record, is refused before anything is allocated.
    let mut bytes = archive()?;
    let (end, end_64) = (bytes.len() - 22, bytes.len() - 98);
    bytes[end + 8..end + 20].fill(0xff);
    bytes[end_64 + 44] = 1;
    let error = read_directory(&whole(bytes), &Limits::default()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Limit);
    Ok(())
}

#[test]
fn an_archive_can_be_a_part_of_a_file() -> Result<()> {
    let inner = archive()?;
    let len = inner.len() as u64;
    let file = whole([&inner[..], &inner, &inner].concat()).source;
    let middle = Extent { source: file.clone(), start: len, len };
    let entries = read_directory(&middle, &Limits::default())?;
    assert_eq!(entries[3].content()?.read(&Limits::default())?, [3; ENTRY_LEN]);
    Ok(())
}

//! A CRC is checked whatever the order of the reads, and no byte is read for it twice.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tensorferry_store::{
    CheckedSource, DType, FileSet, Layout, MemorySource, Result, Source, Tensor, Writer,
};

/// Like a file, and counts the bytes that are read.
struct Counted {
    bytes: MemorySource,
    read: AtomicU64,
}

impl Source for Counted {
    fn name(&self) -> &str {
        self.bytes.name()
    }

    fn size(&self) -> u64 {
        self.bytes.size()
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.read.fetch_add(buffer.len() as u64, Ordering::Relaxed);
        self.bytes.read_at(offset, buffer)
    }
}

/// `len` checked bytes at offset 8, of which the one at `damaged` has changed since.
fn record(len: usize, damaged: Option<usize>) -> (Arc<Counted>, Arc<dyn Source>) {
    let mut bytes: Vec<u8> = (0..len + 16).map(|index| (index % 61) as u8).collect();
    let crc = crc32fast::hash(&bytes[8..8 + len]);
    if let Some(at) = damaged {
        bytes[8 + at] ^= 1;
    }
    let file = Arc::new(Counted { bytes: MemorySource::new("file", bytes), read: 0.into() });
    (file.clone(), Arc::new(CheckedSource::new(file, 8..8 + len as u64, crc, "record")))
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(25),
        failure_persistence: None,
        ..Default::default()
    })]

    #[test]
    fn the_read_that_completes_damaged_bytes_fails(
        reads in prop::collection::vec((0..100usize, 1..30usize), 0..40),
        damaged in prop::option::of(0..100usize),
    ) {
        let ((_, source), mut seen) = (record(100, damaged), [false; 100]);
        for (start, len) in reads {
            let end = (start + len).min(100);
            seen[start..end].fill(true);
            let read = source.read_at(8 + start as u64, &mut vec![0; end - start]);
            prop_assert_eq!(read.is_err(), damaged.is_some() && !seen.contains(&false));
        }
        prop_assert_eq!(source.check(8..108).is_err(), damaged.is_some());
    }
}

const SIDE: usize = 1024;
const LEN: usize = SIDE * SIDE * 4;

type Views = fn(Tensor) -> Result<Vec<Tensor>>;

/// Writes some views of a matrix, and gives the number of bytes that were read.
fn write(views: Views, damaged: Option<usize>) -> Result<u64> {
    let (file, source) = record(LEN, damaged);
    let (mut layout, folder) = (Layout::new(), tempfile::tempdir()?);
    for view in views(Tensor::from_source(source, 8, DType::F32, &[SIDE, SIDE])?)? {
        layout.push_tensor("view", view)?;
    }
    let mut files = FileSet::new();
    files.push(folder.path().join("out"), layout);
    let written = Writer::new().threads(1).write(&files);
    assert_eq!(folder.path().read_dir()?.count(), usize::from(written.is_ok()));
    written.map(|()| file.read.load(Ordering::Relaxed))
}

#[test]
fn whatever_is_written_of_a_record_all_of_it_is_checked_and_read_once() -> Result<()> {
    fn rows(matrix: &Tensor, rows: Range<usize>) -> Result<Tensor> {
        matrix.slice(0, rows)
    }
    let once: [Views; 6] = [
        |matrix| Ok(vec![matrix]),
        |matrix| Ok(vec![matrix.cast(DType::F64)?]),
        |matrix| Ok(vec![matrix.permute(&[1, 0])?]),
        |matrix| Ok(vec![rows(&matrix, 500..510)?]),
        |matrix| (0..SIDE).step_by(4).map(|row| rows(&matrix, row..row + 1)).collect(),
        |matrix| Ok(vec![matrix.slice(1, 0..512)?, matrix.slice(1, 512..SIDE)?]),
    ];
    for (number, views) in once.into_iter().enumerate() {
        assert_eq!(write(views, None)?, LEN as u64, "views {number}");
        for at in [0, LEN / 2 + 4096, LEN - 4] {
            let error = write(views, Some(at)).unwrap_err();
            assert!(error.message().contains("CRC") && error.file() == Some("file"), "{error}");
        }
    }
    // The gaps between these columns are too short for a read each.
    let columns: Views = |matrix| Ok(vec![matrix.cast(DType::F64)?.slice(1, 0..8)?]);
    assert!(write(columns, None)? < LEN as u64 * 11 / 10);
    assert!(write(columns, Some(LEN - 4)).is_err());
    Ok(())
}

#[test]
fn of_the_runs_that_share_a_record_one_reads_the_rest() -> Result<()> {
    let (file, source) = record(LEN, Some(LEN - 4));
    let matrix = Tensor::from_source(source, 8, DType::F32, &[SIDE, SIDE])?;
    let (mut first, mut second, folder) = (Layout::new(), Layout::new(), tempfile::tempdir()?);
    first.push_tensor("first", matrix.slice(0, 0..1)?)?;
    second.push_tensor("second", matrix.slice(0, 1..2)?)?;

    let (mut first_run, mut second_run) = (FileSet::new(), FileSet::new());
    second_run.leave_checks_to(&first);
    second_run.push(folder.path().join("second"), second);
    Writer::new().write(&second_run)?;
    assert_eq!(file.read.load(Ordering::Relaxed), 4 * SIDE as u64);
    first_run.push(folder.path().join("first"), first);
    assert!(Writer::new().write(&first_run).is_err());
    Ok(())
}

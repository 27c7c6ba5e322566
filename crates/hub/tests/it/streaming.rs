use std::io::Read;

use tensorferry_hub::store::{DType, FileSet, Layout, SourceReader, Tensor, Writer};

use crate::server::Server;
use crate::{content, open};

const MIB: usize = 1 << 20;

fn assert_no_byte_twice(server: &Server) {
    let mut ranges = server.ranges();
    ranges.sort_by_key(|range| range.start);
    assert!(ranges.windows(2).all(|pair| pair[0].end <= pair[1].start), "{ranges:?}");
}

#[test]
fn reading_headers_fetches_little() {
    let content = content(20 * MIB);
    let server = Server::plain(&content);
    let hub = server.hub();
    let source = open(&hub).unwrap();
    for offset in (0..content.len() - 100).step_by(100_000) {
        let mut record = [0; 100];
        SourceReader::new(source.clone(), offset as u64).read_exact(&mut record).unwrap();
        assert_eq!(record, content[offset..][..100]);
    }
    assert!(hub.transferred() < 300_000, "{}", hub.transferred());
}

#[test]
fn a_long_header_takes_few_requests() {
    let content = content(8 * MIB);
    let server = Server::plain(&content);
    let (source, mut line) = (open(&server.hub()).unwrap(), [0; 1000]);
    for offset in (0..2_000_000).step_by(1000) {
        source.read_at(offset as u64, &mut line).unwrap();
        assert_eq!(line, content[offset..][..1000]);
    }
    let ranges = server.ranges();
    assert!(ranges.len() < 12 && ranges.iter().all(|range| range.end < 2_600_000), "{ranges:?}");
}

#[test]
fn threads_that_write_tensors_out_of_order_fetch_each_byte_once() {
    let content = content(72 * MIB);
    let server = Server::plain(&content);
    let source = open(&server.hub()).unwrap();
    let ranges = [10 * MIB + 1..70 * MIB, 7..900, 5 * MIB..10 * MIB + 1, 900..MIB];
    let mut layout = Layout::new();
    for range in &ranges {
        let tensor =
            Tensor::from_source(source.clone(), range.start as u64, DType::U8, &[range.len()]);
        layout.push_tensor("t", tensor.unwrap()).unwrap();
    }
    let (folder, mut files) = (tempfile::tempdir().unwrap(), FileSet::new());
    files.push(folder.path().join("out"), layout);
    Writer::new().threads(8).write(&files).unwrap();

    let expected = ranges.map(|range| &content[range]).concat();
    assert!(std::fs::read(folder.path().join("out")).unwrap() == expected);
    assert_no_byte_twice(&server);
    assert_eq!(server.ranges().len(), 4 + 3);
    assert_eq!(server.ranges().iter().map(|range| range.len()).sum::<usize>(), expected.len());
}

#[test]
fn reading_across_rows_fetches_each_byte_once() {
    const ROW: usize = 16 << 10;
    let content = content(48 * MIB);
    let server = Server::plain(&content);
    let source = open(&server.hub()).unwrap();
    std::thread::scope(|scope| {
        for half in content.chunks(24 * MIB).enumerate() {
            let source = &source;
            scope.spawn(move || {
                let mut cell = [0; 1024];
                for column in (0..ROW).step_by(cell.len()) {
                    source.will_read(0..source.size());
                    for at in (column..half.1.len()).step_by(ROW) {
                        source.read_at((half.0 * 24 * MIB + at) as u64, &mut cell).unwrap();
                        assert!(cell == half.1[at..][..1024]);
                    }
                }
            });
        }
    });
    assert_no_byte_twice(&server);
    assert_eq!(server.ranges().len(), 3);
}

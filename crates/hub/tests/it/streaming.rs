use std::io::Read;

use tensorferry_hub::Folder;
use tensorferry_hub::store::{DType, FileSet, Layout, SourceReader, Tensor, Writer};

use crate::server::{Gate, Server, model};
use crate::{MIB, content, open, plan, read, repo};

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
    assert!(ranges.len() < 12 && ranges.iter().all(|range| range.end < 4_000_000), "{ranges:?}");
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
    assert!(server.ranges().len() <= 12, "{:?}", server.ranges());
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
    // The second thread's first read looks like a sample's, which leaves a gap to be filled.
    assert!(server.ranges().len() <= 9, "{:?}", server.ranges());
}

#[test]
fn a_plan_is_fetched_on_several_connections_and_across_files() {
    let files = ["a", "b", "c"].map(|name| (name.to_owned(), content(9 * MIB)));
    let (answer, gate) = (model(&files), Gate::default());
    let server = Server::new(move |request, _| match request.range() {
        Some(_) => gate.pass(6, answer(request)),
        None => answer(request),
    });
    let repo = repo(&server.hub()).unwrap();
    let sources = files.each_ref().map(|(name, _)| repo.open(name).unwrap().unwrap());
    for source in &sources {
        plan(&**source, [(0, 9 * MIB)]);
    }
    assert_eq!(server.ranges(), []);
    for source in &sources {
        assert!(read(&**source, 0..9 * MIB).unwrap() == files[0].1);
        source.confirm().unwrap();
    }
    assert_eq!(server.ranges().len(), 6);
}

#[test]
fn neighbours_share_a_request_and_what_is_not_planned_is_not_fetched() {
    let content = content(8 * MIB);
    let answer = model(&[("model.bin".to_owned(), content.clone())]);
    let server = Server::new(move |request, _| answer(request));
    let source = open(&server.hub()).unwrap();
    let small = (0..1000).map(|n| (MIB + n * 1000, MIB + n * 1000 + 900));
    let ranges: Vec<_> = small.chain([(5 * MIB, 6 * MIB)]).collect();
    // A wrapper passes its part of the plan on alone.
    for &range in &ranges {
        plan(&*source, [range]);
    }
    for (start, end) in ranges {
        assert!(read(&*source, start..end).unwrap() == content[start..end]);
    }
    source.confirm().unwrap();
    let mut asked = server.ranges();
    asked.sort_by_key(|range| range.start);
    assert_eq!(asked, [MIB..MIB + 999_900, 5 * MIB..6 * MIB]);
}

#[test]
fn small_tensors_read_in_order_without_a_plan_share_requests() {
    let content = content(4 * MIB);
    let server = Server::plain(&content);
    let source = open(&server.hub()).unwrap();
    for start in (0..content.len()).step_by(4096) {
        let tensor = Tensor::from_source(source.clone(), start as u64, DType::U8, &[4096]);
        assert!(tensor.unwrap().to_vec::<u8>().unwrap() == content[start..][..4096]);
    }
    assert_no_byte_twice(&server);
    assert!(server.ranges().len() < 12, "{:?}", server.ranges());
}

#[test]
fn the_headers_of_shards_are_fetched_side_by_side() {
    const HEADER: usize = 70_000;
    let shard = [&(HEADER as u64).to_le_bytes()[..], b"{", &content(MIB)].concat();
    let files: Vec<_> = (0..8).map(|number| (number.to_string(), shard.clone())).collect();
    let (answer, gate) = (model(&files), Gate::default());
    let server = Server::new(move |request, _| match &*request.method {
        "HEAD" => gate.pass(8, answer(request)),
        _ => answer(request),
    });
    let hub = server.hub();
    let (repo, names) = (repo(&hub).unwrap(), Vec::from_iter(files.iter().map(|it| &*it.0)));
    repo.will_open(&names);
    let requests = server.requests().len();
    for name in names {
        let header = read(&*repo.open(name).unwrap().unwrap(), 0..8 + HEADER).unwrap();
        assert!(header == shard[..8 + HEADER]);
    }
    assert_eq!(server.requests().len(), requests);
    assert!(hub.transferred() < 9 * HEADER as u64);
}

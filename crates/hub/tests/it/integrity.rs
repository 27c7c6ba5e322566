use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use tensorferry_hub::Folder;

use crate::server::{Request, Server, model};
use crate::{MIB, content, open, plan, read, read_all, repo};

/// A Hub with two files of `content`, which flips the bit at `offset` of `model.bin` whenever
/// `is_bad` is set.
fn corrupting(content: &[u8], offset: usize, is_bad: Arc<AtomicBool>) -> Server {
    let answer = model(&["model.bin", "next"].map(|name| (name.to_owned(), content.to_vec())));
    Server::new(move |request, _| {
        let mut answer = answer(request);
        if let Some(range) = request.range()
            && range.contains(&offset)
            && request.path.ends_with("model.bin")
            && is_bad.load(SeqCst)
        {
            answer.body[offset - range.start] ^= 1;
        }
        answer
    })
}

fn assert_corrupt<T>(result: tensorferry_hub::Result<T>) {
    let error = result.map(drop).unwrap_err().to_string();
    assert!(error.starts_with("hf://org/name/model.bin: the download is corrupt"), "{error}");
}

#[test]
fn a_file_is_checked_in_whatever_order_it_was_read_and_with_small_parts_left_out() {
    let content = content(4 * MIB);
    let orders: [&[(usize, usize)]; 3] = [
        &[(0, 4 * MIB)],
        &[(2 * MIB, 4 * MIB), (0, 2 * MIB)],
        &[(100_000, 2 * MIB), (2 * MIB + 100, 4 * MIB - 100)],
    ];
    for ranges in orders {
        for (is_planned, is_bad) in [(true, true), (true, false), (false, true), (false, false)] {
            let server = corrupting(&content, 3 * MIB, Arc::new(is_bad.into()));
            let source = open(&server.hub()).unwrap();
            if is_planned {
                plan(&*source, ranges.iter().copied());
            }
            let read = |&(start, end): &(usize, usize)| read(&*source, start..end).map(drop);
            let result = ranges.iter().try_for_each(read).and_then(|()| source.confirm());
            if is_bad {
                assert_corrupt(result);
            } else {
                result.unwrap();
                assert_eq!(server.ranges().iter().map(|it| it.len()).sum::<usize>(), 4 * MIB);
            }
        }
    }
}

#[test]
fn a_tokenizer_that_is_read_at_once_needs_no_confirming() {
    for len in [100, 3 * MIB] {
        assert_corrupt(read_all(&corrupting(&content(len), 7, Arc::new(true.into())).hub()));
    }
}

#[test]
fn a_corrupt_shard_stops_the_rest_of_the_plan() {
    let server = corrupting(&content(MIB), 7, Arc::new(true.into()));
    let repo = repo(&server.hub()).unwrap();
    let [first, next] = ["model.bin", "next"].map(|name| repo.open(name).unwrap().unwrap());
    plan(&*first, [(0, MIB)]);
    plan(&*next, [(0, MIB)]);
    assert_corrupt(read(&*first, 0..MIB));
    assert_corrupt(read(&*next, 0..100));
    plan(&*next, [(0, MIB)]);
    read(&*next, 0..MIB).unwrap();
}

#[test]
fn bytes_that_are_read_again_are_kept_or_must_come_the_same() {
    // More than is kept of what has been read.
    let content = content(68 * MIB);
    let is_bad = Arc::new(AtomicBool::new(false));
    let server = corrupting(&content, 7, is_bad.clone());
    for keeps in [false, true] {
        is_bad.store(false, SeqCst);
        let source = open(&server.hub().keep_downloads(keeps)).unwrap();
        plan(&*source, [(0, content.len())]);
        read(&*source, 0..content.len()).unwrap();
        source.confirm().unwrap();
        is_bad.store(true, SeqCst);
        let requests = server.requests().len();
        let again = read(&*source, 0..100);
        if keeps {
            assert_eq!((&again.unwrap()[..], server.requests().len()), (&content[..100], requests));
        } else {
            assert_corrupt(again);
        }
    }
}

#[test]
fn a_server_that_ignores_ranges_is_checked_too() {
    for is_bad in [false, true] {
        let answer = model(&[("model.bin".to_owned(), content(MIB + 100))]);
        let server = Server::new(move |request, _| {
            let mut answer = answer(&Request { headers: Default::default(), ..request.clone() });
            if is_bad && request.range().is_some() {
                answer.body[7] ^= 1;
            }
            answer
        });
        let source = open(&server.hub()).unwrap();
        read(&*source, 0..MIB).unwrap();
        if is_bad { assert_corrupt(source.confirm()) } else { source.confirm().unwrap() }
    }
}

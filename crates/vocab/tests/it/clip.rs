use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;
use tensorferry_vocab::store::{ErrorKind, Limit, Limits, MemorySource};
use tensorferry_vocab::{Result, Vocab};

use crate::support::{Outcome, assert_has};

const MERGES: &str = "#version: 0.2\nt h\nth e</w>";

fn read(bytes: impl Into<Vec<u8>>, limits: &Limits) -> Result<Outcome> {
    let vocab = Vocab::read_clip_merges(&MemorySource::new("merges", bytes.into()), limits)?;
    Ok(Outcome { metadata: vocab.into_metadata(), notices: String::new() })
}

fn gzip(text: &str) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn tokens_are_bytes_then_word_ends_then_merges() {
    for bytes in [MERGES.into(), gzip(MERGES), gzip(&format!("{MERGES}\n"))] {
        let read = read(bytes, &Limits::default()).unwrap();
        let tokens = read.list("tokens");
        assert_eq!([0, 187, 188, 255, 256].map(|id| &tokens[id]), ["!", "ÿ", "Ā", "Ń", "!</w>"]);
        assert_eq!(tokens[512..], ["th", "the</w>", "<start_of_text>", "<end_of_text>"]);
        assert_eq!(read.list("merges"), ["t h", "th e</w>"]);
    }
}

#[test]
fn only_the_first_merges_are_used() {
    let read = read("a b\n".repeat(50_000), &Limits::default()).unwrap();
    assert_eq!((read.list("tokens").len(), read.list("merges").len()), (49_408, 48_894));
}

#[test]
fn bad_files_are_refused() {
    let (whole, limits) = (gzip(MERGES), Limits::default());
    for len in 0..whole.len() {
        assert_eq!(read(&whole[..len], &limits).unwrap_err().file(), Some("merges"));
    }
    assert_has(&read("header\na b\nc\nd e", &limits).unwrap_err().to_string(), "line 3");
    let limits = limits.with(Limit::HeaderBytes, 1000);
    assert_eq!(read(gzip(&"a b\n".repeat(1000)), &limits).unwrap_err().kind(), ErrorKind::Limit);
}

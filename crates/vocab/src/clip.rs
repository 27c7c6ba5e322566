//! OpenAI CLIP's vocabulary, which follows from its merges alone.

use std::io::{self, Read};

use flate2::read::MultiGzDecoder;

use crate::store::{Limit, Limits, Metadata, Source, text};
use crate::{Error, Result, alphabet, keys};

/// CLIP uses only this many of the file's 262,144 merges.
const MERGES_USED: usize = 48_894;

pub(crate) fn read(source: &dyn Source, limits: &Limits) -> Result<Metadata> {
    let mut bytes = source.read_vec(0, source.size(), limits)?;
    text::refuse_lfs_pointer(&bytes)?;
    if bytes.starts_with(&[0x1f, 0x8b]) {
        bytes = inflate(&bytes, limits)?;
    }
    let text = text::decode(bytes)?;

    let mut tokens = Vec::new();
    for end in ["", "</w>"] {
        tokens.extend(alphabet::characters().map(|byte| format!("{byte}{end}")));
    }
    let mut merges = Vec::new();
    // The first line is a header.
    for (line, number) in text.trim_end().lines().zip(1..).skip(1).take(MERGES_USED) {
        let mut halves = line.split_whitespace();
        let (Some(left), Some(right), None) = (halves.next(), halves.next(), halves.next()) else {
            return Err(not_merges(&format!("line {number} is not a merge of two tokens")));
        };
        tokens.push([left, right].concat());
        merges.push([left, right].join(" "));
    }
    if merges.is_empty() {
        return Err(not_merges("it holds no merges"));
    }
    tokens.extend(["<start_of_text>", "<end_of_text>"].map(String::from));
    Ok([(keys::TOKENS, tokens), (keys::MERGES, merges)].into_iter().collect())
}

fn not_merges(cause: &str) -> Error {
    Error::malformed(cause).with_help("CLIP's merges are in `bpe_simple_vocab_16e6.txt.gz`")
}

fn inflate(gzip: &[u8], limits: &Limits) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let mut decoder =
        MultiGzDecoder::new(gzip).take(limits.get(Limit::HeaderBytes).saturating_add(1));
    decoder.read_to_end(&mut bytes).map_err(|error| match error.kind() {
        io::ErrorKind::UnexpectedEof => Error::truncated("its gzip stream stops early"),
        _ => Error::malformed(format!("its gzip stream is damaged: {error}"))
            .with_help("fetch the file again"),
    })?;
    limits.check(Limit::HeaderBytes, bytes.len() as u64)?;
    Ok(bytes)
}

//! The tokens of a byte-level BPE as the bytes that they stand for, for programs that only decode.

use std::collections::HashMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;

use crate::store::{Limits, Source, json, text};
use crate::{Error, Result, alphabet, tokens};

type Ids = HashMap<String, usize>;

#[derive(Deserialize)]
#[serde(untagged, expecting = "it is neither a vocab.json nor a BPE's tokenizer.json")]
enum Json {
    Tokenizer { model: TokenizerModel },
    Vocab(Ids),
}

#[derive(Deserialize)]
struct TokenizerModel {
    vocab: Ids,
}

/// Each id's bytes, from a `vocab.json`, a `tokenizer.json` or a tiktoken file. Added tokens are
/// not among them.
#[doc(hidden)]
pub fn read_token_bytes(source: &dyn Source, limits: &Limits) -> Result<Vec<Vec<u8>>> {
    read(source, limits).map_err(|error| error.in_file(source.name()))
}

fn read(source: &dyn Source, limits: &Limits) -> Result<Vec<Vec<u8>>> {
    let bytes = source.read_vec(0, source.size(), limits)?;
    text::refuse_lfs_pointer(&bytes)?;
    let text = text::decode(bytes)?;
    let mut tokens =
        if text.trim_start().starts_with('{') { from_json(&text)? } else { from_ranks(&text)? };
    tokens::check_len(tokens.len(), limits)?;
    tokens.sort_unstable();
    if let Some(id) = (0..tokens.len()).find(|&id| tokens[id].0 != id) {
        return Err(Error::malformed(format!("it has no token, or several, with the id {id}")));
    }
    Ok(tokens.into_iter().map(|(_, bytes)| bytes).collect())
}

fn from_json(text: &str) -> Result<Vec<(usize, Vec<u8>)>> {
    let (Json::Vocab(ids) | Json::Tokenizer { model: TokenizerModel { vocab: ids } }) =
        json::parse(text)?;
    let mut tokens = Vec::new();
    for (spelling, id) in ids {
        let Some(bytes) = alphabet::bytes(&spelling) else {
            return Err(Error::unsupported("its tokens are not those of a byte-level BPE"));
        };
        tokens.push((id, bytes));
    }
    Ok(tokens)
}

fn from_ranks(text: &str) -> Result<Vec<(usize, Vec<u8>)>> {
    let parse = |line: &str| {
        let (encoded, rank) = line.split_once(' ')?;
        // That is how Whisper's file spells its empty token.
        let encoded = if encoded == "=" { "" } else { encoded };
        Some((rank.trim().parse().ok()?, BASE64_STANDARD.decode(encoded).ok()?))
    };
    let mut tokens = Vec::new();
    for (line, number) in text.lines().zip(1..).filter(|(line, _)| !line.is_empty()) {
        let Some(token) = parse(line) else {
            return Err(Error::malformed(format!("line {number} is not a token and its rank"))
                .with_help("give a vocab.json, a tokenizer.json or a tiktoken file"));
        };
        tokens.push(token);
    }
    Ok(tokens)
}

//! The `model` of `tokenizer.json`: the tokens, with their merges or scores.

use std::cmp::Reverse;
use std::collections::HashSet;

use serde::{Serialize, Serializer};

use super::{Algorithm, Export, per_token, strings};
use crate::pre::Pre;
use crate::store::{Limit, Limits};
use crate::tokens::{self, CONTINUES, Type};
use crate::{Error, Result, keys};

/// SentencePiece makes no piece longer than 512 characters.
const LONGEST_PIECE: usize = 512 * 4;

/// Added tokens are in its `vocab` too, since `tokenizers` renumbers those that follow a gap.
#[derive(Serialize)]
#[serde(tag = "type")]
pub(super) enum Model<'a> {
    #[serde(rename = "BPE")]
    Bpe {
        unk_token: Option<&'a str>,
        fuse_unk: bool,
        byte_fallback: bool,
        ignore_merges: bool,
        #[serde(serialize_with = "with_ids")]
        vocab: &'a [String],
        merges: Vec<(&'a str, &'a str)>,
    },
    Unigram {
        unk_id: Option<usize>,
        byte_fallback: bool,
        vocab: Vec<(&'a str, f64)>,
    },
    WordPiece {
        unk_token: &'a str,
        continuing_subword_prefix: &'static str,
        max_input_chars_per_word: usize,
        #[serde(serialize_with = "with_ids")]
        vocab: &'a [String],
    },
}

fn with_ids<S: Serializer>(tokens: &&[String], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(tokens.iter().zip(0usize..))
}

impl<'a> Export<'a> {
    pub(super) fn model(&self) -> Result<Model<'_>> {
        let unknown = self.special(keys::UNKNOWN);
        let bpe = |merges, pre: Option<&Pre>| Model::Bpe {
            unk_token: unknown.filter(|_| pre.is_none()).map(|(_, text)| text),
            fuse_unk: pre.is_none(),
            byte_fallback: pre.is_none(),
            ignore_merges: pre.is_some_and(|pre| pre.ignore_merges),
            vocab: &self.tokens,
            merges,
        };
        Ok(match self.algorithm {
            Algorithm::ByteLevel(pre) => bpe(self.listed_merges()?, Some(pre)),
            Algorithm::SentencePiece => bpe(self.merges_from_scores()?, None),
            Algorithm::Unigram => Model::Unigram {
                unk_id: unknown.map(|(id, _)| id),
                byte_fallback: self.types.contains(&Type::Byte),
                vocab: self.scored_tokens()?,
            },
            Algorithm::WordPiece => Model::WordPiece {
                unk_token: unknown.ok_or_else(|| keys::missing(keys::UNKNOWN))?.1,
                continuing_subword_prefix: CONTINUES,
                max_input_chars_per_word: 100,
                vocab: &self.tokens,
            },
        })
    }

    /// `tokenizers` scores an unknown character by the lowest score, so only real pieces may keep theirs.
    fn scored_tokens(&self) -> Result<Vec<(&str, f64)>> {
        let kept = |(score, ty): (f64, &Type)| {
            if matches!(ty, Type::Normal | Type::Byte) { score } else { 0.0 }
        };
        let scores = self.scores()?.into_iter().zip(&self.types).map(kept);
        Ok(self.tokens.iter().map(String::as_str).zip(scores).collect())
    }

    fn scores(&self) -> Result<Vec<f64>> {
        per_token(self.metadata, keys::SCORES, self.types.len(), |value| value.as_f64())
    }

    fn listed_merges(&self) -> Result<Vec<(&'a str, &'a str)>> {
        let split = |merge: &'a String| {
            tokens::split_merge(merge).ok_or_else(|| {
                Error::malformed(format!("`{merge}` in `{}` is not two tokens", keys::MERGES))
            })
        };
        strings(self.metadata, keys::MERGES)?.iter().map(split).collect()
    }

    /// Every way to make a piece from two others, best score first.
    fn merges_from_scores(&self) -> Result<Vec<(&str, &str)>> {
        let scores = self.scores()?;
        let is_piece = |id: &usize| {
            matches!(self.types[*id], Type::Normal | Type::UserDefined)
                && self.tokens[*id].len() <= LONGEST_PIECE
        };
        let ids = || (0..self.tokens.len()).filter(is_piece);
        let pieces: HashSet<&str> = ids().map(|id| self.tokens[id].as_str()).collect();
        let (mut merges, mut bytes, limits) = (Vec::new(), 0, Limits::default());
        for id in ids() {
            let text = &self.tokens[id];
            for (left, right) in text.char_indices().skip(1).map(|(at, _)| text.split_at(at)) {
                if pieces.contains(left) && pieces.contains(right) {
                    merges.push((id, left.len()));
                    bytes += text.len() as u64;
                }
            }
            limits.check(Limit::HeaderBytes, bytes)?;
        }
        // Among equal scores SentencePiece takes the leftmost pair, so a run of spaces grows from its left.
        let longest_left = |&(id, at): &(usize, usize)| Reverse((at, self.tokens[id].len()));
        merges.sort_by(|a, b| {
            scores[b.0].total_cmp(&scores[a.0]).then_with(|| longest_left(a).cmp(&longest_left(b)))
        });
        Ok(merges.into_iter().map(|(id, at)| self.tokens[id].split_at(at)).collect())
    }
}

//! The `model` of `tokenizer.json`: the tokens, with their merges or scores.

use std::cmp::Reverse;
use std::collections::HashSet;

use serde::{Serialize, Serializer};

use super::table::{per_token, strings};
use super::{Algorithm, Export};
use crate::store::{Limit, Limits, Notice, text};
use crate::tokens::{self, CONTINUES, Type};
use crate::{Error, Result, keys};

/// SentencePiece makes no piece longer than 512 characters.
const LONGEST_PIECE: usize = 512 * 4;

pub(super) enum Merges<'a> {
    /// Split only as they are written, since a pair takes four times the memory.
    Listed(Vec<&'a String>),
    Derived(Vec<(&'a str, &'a str)>),
}

impl Serialize for Merges<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Listed(merges) => {
                serializer.collect_seq(merges.iter().filter_map(|merge| tokens::split_merge(merge)))
            }
            Self::Derived(pairs) => pairs.serialize(serializer),
        }
    }
}

/// Added tokens are in its `vocab` too, since `tokenizers` renumbers those that follow a gap.
#[derive(Serialize)]
#[serde(tag = "type")]
pub(super) enum TokenizerModel<'a> {
    #[serde(rename = "BPE")]
    Bpe {
        unk_token: Option<&'a str>,
        fuse_unk: bool,
        byte_fallback: bool,
        ignore_merges: bool,
        #[serde(serialize_with = "with_ids")]
        vocab: &'a [String],
        merges: Merges<'a>,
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

fn with_ids<S: Serializer>(texts: &&[String], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(texts.iter().zip(0usize..))
}

impl Export<'_> {
    pub(super) fn model(&self, notices: &mut Vec<Notice>) -> Result<TokenizerModel<'_>> {
        let unknown = self.token(keys::UNKNOWN);
        let vocab = &self.table.texts;
        let with_byte_fallback = |merges| TokenizerModel::Bpe {
            unk_token: unknown.map(|(_, text)| text),
            fuse_unk: true,
            byte_fallback: true,
            ignore_merges: false,
            vocab,
            merges,
        };
        Ok(match self.algorithm {
            Algorithm::ByteLevel(pre) => TokenizerModel::Bpe {
                unk_token: None,
                fuse_unk: false,
                byte_fallback: false,
                ignore_merges: self.flag(keys::ORIGINAL_IGNORE_MERGES).unwrap_or(pre.ignore_merges),
                vocab,
                merges: self.listed_merges(notices)?,
            },
            Algorithm::SentencePiece => with_byte_fallback(self.sentencepiece_merges(notices)?),
            Algorithm::Gemma4 => with_byte_fallback(self.listed_merges(notices)?),
            Algorithm::Unigram => TokenizerModel::Unigram {
                unk_id: unknown.map(|(id, _)| id),
                byte_fallback: self.table.types.contains(&Type::Byte),
                vocab: self.scored_tokens()?,
            },
            Algorithm::WordPiece => TokenizerModel::WordPiece {
                unk_token: unknown.ok_or_else(|| keys::missing(keys::UNKNOWN))?.1,
                continuing_subword_prefix: CONTINUES,
                max_input_chars_per_word: 100,
                vocab,
            },
        })
    }

    fn scores(&self) -> Result<Vec<f64>> {
        per_token(self.metadata, keys::SCORES, self.table.types.len(), |value| value.as_f64())
    }

    /// `tokenizers` scores an unknown character by the lowest score, so only real pieces may keep
    /// theirs.
    fn scored_tokens(&self) -> Result<Vec<(&str, f64)>> {
        let scores = self.scores()?;
        let mut scored = Vec::with_capacity(scores.len());
        for (id, text, ty) in self.table.iter() {
            let is_piece = matches!(ty, Type::Normal | Type::Byte);
            scored.push((text, if is_piece { scores[id] } else { 0.0 }));
        }
        Ok(scored)
    }

    /// The file's merges. `tokenizers` refuses one that has or makes something that is no token.
    fn listed_merges(&self, notices: &mut Vec<Notice>) -> Result<Merges<'_>> {
        let known: HashSet<&str> = self.table.iter().map(|(_, text, _)| text).collect();
        let listed = strings(self.metadata, keys::MERGES)?;
        let mut merges = Vec::with_capacity(listed.len());
        let mut left_out = Vec::new();
        let mut joined = String::new();
        for merge in listed {
            let Some((left, right)) = tokens::split_merge(merge) else {
                let cause = format!("`{merge}` in `{}` is not two tokens", keys::MERGES);
                return Err(Error::malformed(cause));
            };
            joined.clear();
            joined.extend([left, right]);
            if [left, right, &joined].iter().all(|text| known.contains(text)) {
                merges.push(merge);
            } else {
                left_out.push(merge);
            }
        }
        if !left_out.is_empty() {
            let names = text::list(left_out);
            let cause = format!("merges of tokens that the file lacks are left out: {names}");
            notices.push(Notice::warning(cause).with_code("merges-left-out"));
        }
        Ok(Merges::Listed(merges))
    }

    /// A converter that has only `tokenizer.json` may give every piece the same score, or none. The
    /// order of joining is then only in the list of merges, if it wrote one.
    fn sentencepiece_merges(&self, notices: &mut Vec<Notice>) -> Result<Merges<'_>> {
        let has_merges = strings(self.metadata, keys::MERGES).is_ok_and(|list| !list.is_empty());
        if has_merges && self.metadata.get(keys::SCORES).is_none() {
            return self.listed_merges(notices);
        }
        let scores = self.scores()?;
        if self.are_flat(&scores) {
            if has_merges {
                return self.listed_merges(notices);
            }
            let cause = "every piece has the same score and the file has no merges, so text may \
                         get other ids than from the original tokenizer; `options.set = writes_tokenizer=false` \
                         leaves the tokenizer out";
            notices.push(Notice::inexact(cause).with_code("scores-flat"));
        }
        self.merges_from_scores(&scores)
    }

    fn are_flat(&self, scores: &[f64]) -> bool {
        let merged = self.table.iter().filter(|&(_, text, ty)| tokens::is_merged(text, ty));
        let distinct: HashSet<u64> = merged.map(|(id, _, _)| scores[id].to_bits()).collect();
        distinct.len() == 1
    }

    /// Every way to make a piece from two others, best score first.
    fn merges_from_scores(&self, scores: &[f64]) -> Result<Merges<'_>> {
        let pieces = || {
            self.table.iter().filter(|&(_, text, ty)| {
                matches!(ty, Type::Normal | Type::UserDefined) && text.len() <= LONGEST_PIECE
            })
        };
        let known: HashSet<&str> = pieces().map(|(_, text, _)| text).collect();
        let limits = Limits::default();
        let mut bytes = 0;
        let mut ways = Vec::new();
        for (id, text, _) in pieces() {
            for (left, right) in tokens::splits(text) {
                if known.contains(left) && known.contains(right) {
                    ways.push((scores[id], left, right));
                    bytes += text.len() as u64;
                }
            }
            limits.check(Limit::HeaderBytes, bytes)?;
        }
        // Among equal scores SentencePiece takes the leftmost pair, so a run of spaces grows from
        // its left.
        let longest_left = |left: &str, right: &str| Reverse((left.len(), right.len()));
        ways.sort_by(|a, b| {
            b.0.total_cmp(&a.0).then(longest_left(a.1, a.2).cmp(&longest_left(b.1, b.2)))
        });
        Ok(Merges::Derived(ways.into_iter().map(|(_, left, right)| (left, right)).collect()))
    }
}

//! From GGUF's metadata to the files that transformers and `tokenizers` load.

use std::cmp::Reverse;
use std::collections::HashSet;

use serde::{Serialize, Serializer};
use serde_json::{Value as Json, json};

use crate::pre::{self, Pre};
use crate::read::base::TOKENIZER_JSON;
use crate::read::config::TOKENIZER_CONFIG;
use crate::store::{Array, Limit, Limits, Metadata, Value};
use crate::tokens::{self, SPACE, Type};
use crate::{Error, Kind, Result, keys};

/// SentencePiece makes no piece longer than 512 characters.
const LONGEST_PIECE: usize = 512 * 4;

#[derive(Serialize)]
struct File<'a> {
    version: &'static str,
    added_tokens: Vec<Json>,
    normalizer: Json,
    pre_tokenizer: Json,
    post_processor: Json,
    decoder: Json,
    model: Model<'a>,
}

#[derive(Serialize)]
struct Model<'a> {
    r#type: &'static str,
    unk_token: Option<&'a str>,
    fuse_unk: bool,
    byte_fallback: bool,
    ignore_merges: bool,
    /// Added tokens are here too, since `tokenizers` renumbers those that follow a gap.
    #[serde(serialize_with = "with_ids")]
    vocab: &'a [String],
    merges: Vec<(&'a str, &'a str)>,
}

fn with_ids<S: Serializer>(tokens: &&[String], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(tokens.iter().zip(0usize..))
}

struct Export<'a> {
    metadata: &'a Metadata,
    /// Without the padding at the end.
    tokens: &'a [String],
    types: Vec<Type>,
    /// `None` for SentencePiece.
    pre: Option<&'static Pre>,
}

pub(crate) fn to_files(metadata: &Metadata) -> Result<Vec<(String, Vec<u8>)>> {
    let export = Export::new(metadata)?;
    let tokenizer = serde_json::to_vec(&export.tokenizer()?).map_err(json_error)?;
    Ok(vec![
        (TOKENIZER_JSON.to_owned(), tokenizer),
        (TOKENIZER_CONFIG.to_owned(), to_json(&export.config())?),
    ])
}

impl<'a> Export<'a> {
    fn new(metadata: &'a Metadata) -> Result<Self> {
        let string = |key| metadata.get(key).and_then(Value::as_str);
        let model = string(keys::MODEL).ok_or_else(|| keys::missing(keys::MODEL))?;
        let pre = if model == Kind::Bpe.model() {
            let name = string(keys::PRE).unwrap_or("default");
            Some(Pre::named(name).ok_or_else(|| {
                Error::unsupported(format!("it is unknown how the pre-tokenizer `{name}` splits text"))
                    .with_help(format!(
                        "take the tokenizer's files from the original model, or set `{}` to its name",
                        keys::PRE
                    ))
            })?)
        } else if model == Kind::SentencePiece.model() {
            None
        } else {
            return Err(Error::unsupported(format!(
                "a `{model}` tokenizer cannot be written as tokenizer.json"
            ))
            .with_help("take the tokenizer's files from the original model"));
        };

        let all = strings(metadata, keys::TOKENS)?;
        let number = |value: Value| value.as_integer().and_then(Type::from_number);
        let types = match metadata.get(keys::TYPES) {
            Some(_) => {
                per_token(metadata, keys::TYPES, all.len(), |value| number(value).or(Some(Type::Normal)))?
            }
            None => vec![Type::Normal; all.len()],
        };
        let len = (0..all.len()).rfind(|&id| !tokens::is_padding(&all[id], id)).map_or(0, |last| last + 1);
        let mut seen = HashSet::with_capacity(len);
        if let Some(token) = all[..len].iter().find(|&token| !seen.insert(token)) {
            return Err(Error::malformed(format!("`{}` has the token `{token}` twice", keys::TOKENS)));
        }
        Ok(Self { metadata, tokens: &all[..len], types, pre })
    }

    fn flag(&self, key: &str) -> Option<bool> {
        self.metadata.get(key)?.as_bool()
    }

    /// The id and text of a special token. Old SentencePiece files leave out the customary ids.
    fn special(&self, key: &str) -> Option<(usize, &'a str)> {
        let customary =
            [keys::UNKNOWN, keys::BOS, keys::EOS].iter().position(|&k| k == key && self.pre.is_none());
        let id = self.metadata.get(key).map_or(customary, Value::as_integer)?;
        Some((id, self.tokens.get(id)?))
    }

    /// The tokens that a text gets before and after it.
    fn frame(&self) -> [Option<(usize, &'a str)>; 2] {
        let add_bos = self.flag(keys::ADD_BOS).unwrap_or(self.pre.is_none_or(|pre| pre.add_bos));
        let add_eos = self.flag(keys::ADD_EOS).unwrap_or(false);
        [self.special(keys::BOS).filter(|_| add_bos), self.special(keys::EOS).filter(|_| add_eos)]
    }

    fn tokenizer(&self) -> Result<File<'a>> {
        let ([normalizer, pre_tokenizer, decoder], merges) = match self.pre {
            Some(pre) => (self.byte_level_stages(pre), self.listed_merges()?),
            None => (self.sentencepiece_stages(), self.merges_from_scores()?),
        };
        let model = Model {
            r#type: "BPE",
            unk_token: self.special(keys::UNKNOWN).filter(|_| self.pre.is_none()).map(|(_, text)| text),
            fuse_unk: self.pre.is_none(),
            byte_fallback: self.pre.is_none(),
            ignore_merges: self.pre.is_some_and(|pre| pre.ignore_merges),
            vocab: self.tokens,
            merges,
        };
        let (added_tokens, post_processor) = (self.added_tokens(), self.post_processor());
        Ok(File { version: "1.0", added_tokens, normalizer, pre_tokenizer, post_processor, decoder, model })
    }

    fn added_tokens(&self) -> Vec<Json> {
        let added = |(id, (text, &ty)): (usize, (&String, _))| {
            let is_added = matches!(ty, Type::Unknown | Type::Control | Type::UserDefined);
            (is_added && !text.is_empty() && !tokens::is_padding(text, id)).then(|| {
                let mut token = added_token(text, ty != Type::UserDefined);
                token["id"] = id.into();
                token
            })
        };
        self.tokens.iter().zip(&self.types).enumerate().filter_map(added).collect()
    }

    fn post_processor(&self) -> Json {
        let frame = self.frame();
        let framed = |sequence: &str, type_id: u8| {
            let [bos, eos] = frame
                .map(|end| end.map(|(_, text)| json!({"SpecialToken": {"id": text, "type_id": type_id}})));
            [bos, Some(json!({"Sequence": {"id": sequence, "type_id": type_id}})), eos].into_iter().flatten()
        };
        let entry = |(id, text): (usize, &'a str)| (text, json!({"id": text, "ids": [id], "tokens": [text]}));
        json!({
            "type": "TemplateProcessing",
            "single": Json::from_iter(framed("A", 0)),
            "pair": Json::from_iter(framed("A", 0).chain(framed("B", 1))),
            "special_tokens": Json::from_iter(frame.into_iter().flatten().map(entry)),
        })
    }

    /// The normalizer, pre-tokenizer and decoder.
    fn byte_level_stages(&self, pre: &Pre) -> [Json; 3] {
        let normalizer = self.flag(keys::NFC).unwrap_or(pre.nfc).then(|| json!({"type": "NFC"}));
        [normalizer.into(), json!({"type": "Sequence", "pretokenizers": pre.steps()}), pre::byte_level(true)]
    }

    /// The normalizer, pre-tokenizer and decoder.
    fn sentencepiece_stages(&self) -> [Json; 3] {
        let replace = |from, to| json!({"type": "Replace", "pattern": {"String": from}, "content": to});
        let mut normalizers = vec![replace(" ", SPACE)];
        let mut decoders =
            vec![replace(SPACE, " "), json!({"type": "ByteFallback"}), json!({"type": "Fuse"})];
        let mut pre_tokenizer = Json::Null;
        if self.space_prefix() {
            decoders.push(json!({"type": "Strip", "content": " ", "start": 1, "stop": 0}));
            match self.prepend_scheme() {
                Some(scheme) => {
                    pre_tokenizer = json!({
                        "type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme, "split": false,
                    });
                    normalizers.clear();
                }
                None => normalizers.insert(0, json!({"type": "Prepend", "prepend": SPACE})),
            }
        }
        let normalizer = json!({"type": "Sequence", "normalizers": normalizers});
        [normalizer, pre_tokenizer, json!({"type": "Sequence", "decoders": decoders})]
    }

    fn space_prefix(&self) -> bool {
        self.pre.is_none() && self.flag(keys::ADD_SPACE_PREFIX).unwrap_or(true)
    }

    fn prepend_scheme(&self) -> Option<&'a str> {
        self.metadata
            .get(keys::PREPEND_SCHEME)?
            .as_str()
            .filter(|scheme| ["first", "always"].contains(scheme))
    }

    fn listed_merges(&self) -> Result<Vec<(&'a str, &'a str)>> {
        let split = |merge: &'a String| {
            tokens::split_merge(merge)
                .ok_or_else(|| Error::malformed(format!("`{merge}` in `{}` is not two tokens", keys::MERGES)))
        };
        strings(self.metadata, keys::MERGES)?.iter().map(split).collect()
    }

    /// Every way to make a piece from two others, best score first.
    fn merges_from_scores(&self) -> Result<Vec<(&'a str, &'a str)>> {
        let scores = per_token(self.metadata, keys::SCORES, self.types.len(), |value| value.as_f64())?;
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

    fn config(&self) -> Json {
        let [bos, eos] = self.frame();
        // This class takes `tokenizer.json` as it is, where a model's own class would rebuild it.
        let mut config = json!({
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_input_names": ["input_ids", "attention_mask"],
            "add_bos_token": bos.is_some(),
            "add_eos_token": eos.is_some(),
            "add_prefix_space": self.space_prefix(),
            "clean_up_tokenization_spaces": self.flag(keys::CLEAN_SPACES).unwrap_or(false),
        });
        for (role, key) in keys::ROLES {
            if let Some((_, text)) = self.special(key) {
                config[role] = text.into();
            }
        }
        let template = |(key, value): (&'a str, &'a Value)| {
            let name = key.strip_prefix(keys::CHAT_TEMPLATE)?;
            Some((if name.is_empty() { "default" } else { name.strip_prefix('.')? }, value.as_str()?))
        };
        match self.metadata.iter().filter_map(template).collect::<Vec<_>>()[..] {
            [] => {}
            [("default", text)] => config["chat_template"] = text.into(),
            ref named => {
                config["chat_template"] =
                    named.iter().map(|(name, text)| json!({"name": name, "template": text})).collect();
            }
        }
        config
    }
}

fn strings<'a>(metadata: &'a Metadata, key: &str) -> Result<&'a [String]> {
    match metadata.get(key).ok_or_else(|| keys::missing(key))? {
        Value::Array(Array::String(items)) => Ok(items),
        Value::Array(Array::Bytes(_)) => {
            Err(Error::unsupported(format!("`{key}` is not UTF-8, which JSON needs")))
        }
        other => Err(keys::wrong_type(key, other, "[string]")),
    }
}

/// A list of numbers that has one for each of `len` tokens.
fn per_token<T>(
    metadata: &Metadata,
    key: &str,
    len: usize,
    number: impl Fn(Value) -> Option<T>,
) -> Result<Vec<T>> {
    let value = metadata.get(key).ok_or_else(|| keys::missing(key))?;
    let numbers: Option<Vec<T>> = value.as_array().and_then(|items| items.iter().map(number).collect());
    match numbers.ok_or_else(|| keys::wrong_type(key, value, "a list of numbers"))? {
        numbers if numbers.len() == len => Ok(numbers),
        numbers => Err(Error::malformed(format!("`{key}` has {} items for {len} tokens", numbers.len()))),
    }
}

/// An added token that is matched in the text as it was written.
pub(crate) fn added_token(text: &str, special: bool) -> Json {
    json!({
        "content": text, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        "special": special,
    })
}

/// A JSON file for people to read.
pub(crate) fn to_json(content: &impl Serialize) -> Result<Vec<u8>> {
    let mut bytes = serde_json::to_vec_pretty(content).map_err(json_error)?;
    bytes.push(b'\n');
    Ok(bytes)
}

pub(crate) fn json_error(error: serde_json::Error) -> Error {
    Error::unsupported(format!("the tokenizer cannot be written as JSON: {error}"))
}

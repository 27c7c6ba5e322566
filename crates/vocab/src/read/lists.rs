//! The plain lists of older tokenizers: `vocab.json` with `merges.txt`, and `vocab.txt`.
//!
//! They hold tokens and nothing else, and unrelated algorithms use the same names. Only the
//! tokenizer's class tells how they are meant.

use std::collections::{HashMap, HashSet};

use super::base::{Base, Habits};
use super::config::Configs;
use super::tokenizer_json::Entries;
use crate::pre::Pre;
use crate::store::{Folder, Notice, json};
use crate::tokens::{self, Token};
use crate::{Error, Kind, Options, Result};

/// The classes whose `vocab.txt` is for another algorithm, or for words that another program finds.
const NOT_WORDPIECE: &[&str] =
    &["phobert", "bertweet", "bertjapanese", "gptneoxjapanese", "cpmant", "esm", "roformer"];

/// The classes that are BERT's tokenizer under another name.
pub(super) const BERT_CLASSES: &[&str] = &[
    "bert",
    "convbert",
    "distilbert",
    "dpr",
    "electra",
    "funnel",
    "layoutlm",
    "lxmert",
    "mobilebert",
    "mpnet",
    "nomicbert",
    "splinter",
    "squeezebert",
];

pub(super) fn read_vocab_and_merges(
    folder: &dyn Folder,
    configs: &Configs,
    options: &Options,
) -> Result<Option<Base>> {
    let Some(source) = folder.open("vocab.json")? else { return Ok(None) };
    let entries: Entries = json::read(&*source, &options.limits)?;
    let tokens = entries.to_tokens(&options.limits).map_err(|e| e.in_file(source.name()))?;
    let mut base = Base::new(Kind::Bpe, &*source, tokens);
    if configs.class_is(&["roberta", "bart"]) {
        base.habits = Habits { pre: Pre::named("gpt-2"), ..Habits::FAIRSEQ };
    } else if configs.class_is(&["qwen"]) {
        base.habits.pre = Pre::named("qwen2");
    } else if configs.class_is(&["gpt"]) || configs.class().is_empty() {
        base.habits.pre = Pre::named("gpt-2");
    }

    let source = folder.require("merges.txt")?;
    let known: HashSet<&str> = base.tokens.iter().map(|token| token.text.as_str()).collect();
    for (line, number) in source.read_text(&options.limits)?.lines().zip(1..) {
        if line.is_empty() || number == 1 && line.starts_with("#version") {
            continue;
        }
        match tokens::split_merge(line) {
            Some((left, right)) if known.contains(&*[left, right].concat()) => {
                base.merges.push(left);
                base.merges.push(right);
            }
            _ => {
                return Err(Error::malformed(format!(
                    "line {number} is not a merge that makes a token of vocab.json"
                ))
                .in_file(source.name())
                .with_help("fetch both files again"));
            }
        }
    }
    Ok(Some(base))
}

pub(super) fn read_vocab_txt(
    folder: &dyn Folder,
    configs: &Configs,
    options: &Options,
) -> Result<Option<Base>> {
    let Some(source) = folder.open("vocab.txt")? else { return Ok(None) };
    let in_file = |error: Error| error.in_file(source.name());
    let text = source.read_text(&options.limits)?;
    tokens::check_len(text.lines().count(), &options.limits).map_err(in_file)?;
    check_is_wordpiece(&text, configs).map_err(in_file)?;

    // A token that is listed twice has its last id.
    let ids: HashMap<&str, usize> = text.lines().zip(0..).collect();
    let mut base = Base::new(Kind::WordPiece, &*source, Vec::new());
    for (id, line) in text.lines().enumerate() {
        let token = if ids[line] == id { Token::normal(line, 0.0) } else { Token::padding(id) };
        base.tokens.push(token);
    }
    if let Some(class) = configs.tokenizer_class()
        && !configs.class_is(BERT_CLASSES)
        && !configs.is_generic()
    {
        let cause = format!("vocab.txt is read as BERT's WordPiece, which `{class}` may not be");
        base.notices.push(Notice::inexact(cause).with_code("tokenizer-class-unknown"));
    }
    Ok(Some(base))
}

fn check_is_wordpiece(text: &str, configs: &Configs) -> Result<()> {
    let cause = if configs.class_is(NOT_WORDPIECE) {
        let class = configs.tokenizer_class().unwrap_or(configs.model_type());
        format!("it is for `{class}`, which is not BERT's WordPiece")
    } else if let Some(splitter) = configs.tokenizer["word_tokenizer_type"].as_str()
        && splitter != "basic"
    {
        format!("it is for words that `{splitter}` finds, as in BertJapaneseTokenizer")
    } else if !text.is_empty() && text.lines().all(ends_with_count) {
        "each line has a count, so it is a fastBPE dictionary like PhoBERT's".to_owned()
    } else {
        return Ok(());
    };
    Err(Error::unsupported(format!("{cause}, and llama.cpp has no such tokenizer"))
        .with_help("convert the model to safetensors, and run it with transformers"))
}

fn ends_with_count(line: &str) -> bool {
    line.rsplit_once(' ').is_some_and(|(_, count)| count.parse::<u64>().is_ok())
}

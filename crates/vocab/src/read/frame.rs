//! The tokens that a tokenizer puts around every text, and between the texts of a pair.
//!
//! `tokenizer.json` says that in its post-processor, with any tokens. GGUF has only flags that add
//! the BOS, the EOS and the separator, so those keys must name the tokens that a text really gets.

use serde_json::Value;

use super::Reader;
use super::config::token_id;
use crate::{Error, Kind, Result, keys};

/// The classes that frame a text even if `tokenizer.json` does not.
const FRAMING_CLASSES: &[&str] = &["llamatok", "gemmatok", "berttok", "t5tok"];

#[derive(Debug, Default)]
struct Frame {
    before: Vec<usize>,
    after: Vec<usize>,
    /// What parts a pair, if that is known.
    between: Option<Vec<usize>>,
}

impl Frame {
    fn add(&mut self, processor: &Value) {
        // `BertProcessing` and `RobertaProcessing` have a name and an id for each end.
        self.before.extend(token_id(&processor["cls"][1]));
        if let Some(separator) = token_id(&processor["sep"][1]) {
            self.after.push(separator);
            let count = if processor["type"] == "RobertaProcessing" { 2 } else { 1 };
            self.between.get_or_insert(vec![separator; count]);
        }
        // `TemplateProcessing` has templates.
        let mut single = runs(processor, "single").into_iter();
        self.before.extend(single.next().unwrap_or_default());
        self.after.extend(single.flatten());
        if self.between.is_none() {
            self.between = runs(processor, "pair").into_iter().nth(1);
        }
    }
}

/// The ids of a template, cut at each place where a text goes.
fn runs(processor: &Value, template: &str) -> Vec<Vec<usize>> {
    let mut runs = Vec::new();
    let mut run = Vec::new();
    for piece in processor[template].as_array().into_iter().flatten() {
        let Some(name) = piece["SpecialToken"]["id"].as_str() else {
            runs.push(std::mem::take(&mut run));
            continue;
        };
        // Three ids are enough to tell that llama.cpp cannot follow.
        let ids = processor["special_tokens"][name]["ids"].as_array();
        run.extend(ids.into_iter().flatten().take(3).filter_map(token_id));
    }
    runs.push(run);
    runs
}

impl Reader<'_> {
    pub(super) fn describe_frame(&mut self) -> Result<()> {
        let frame = self.frame();
        if frame.before.len() > 1 || frame.after.len() > 1 {
            let cause = "the tokenizer puts several tokens at one end of a text, but llama.cpp puts \
                         only one";
            // GLM-4's template begins each chat with its two.
            if frame.before.iter().chain(&frame.after).all(|&id| self.is_in_chats(id)) {
                self.warn("frame-too-long", format!("{cause}; the chat template has them all"));
            } else {
                self.inexact("frame-too-long", cause);
            }
        }
        let (first, last) = (frame.before.first().copied(), frame.after.last().copied());
        if let Some(id) = first.max(last)
            && id >= self.base.tokens.len()
        {
            let cause = format!("every text gets the token {id}, which the model lacks");
            return Err(Error::invalid(cause)
                .with_help("check that the tokenizer's files belong to this model"));
        }

        if let Some(id) = first {
            self.set_id(keys::BOS, id);
        }
        if let Some(id) = last {
            self.replace_eos(id);
        }
        self.set_flag(keys::ADD_BOS, "add_bos_token", first.is_some());
        self.set_flag(keys::ADD_EOS, "add_eos_token", last.is_some());
        if last.is_some() {
            self.describe_pair(frame.between);
        }
        Ok(())
    }

    fn frame(&self) -> Frame {
        let mut frame = Frame::default();
        match &self.base.json {
            Some(json) if !json.post_processors().is_empty() => {
                for processor in json.post_processors() {
                    frame.add(processor);
                }
            }
            _ => {
                let habits = self.base.habits;
                let by_habit = self.base.json.is_none() || self.configs.class_is(FRAMING_CLASSES);
                if self.configs.flag("add_bos_token").unwrap_or(by_habit && habits.adds_bos) {
                    frame.before.extend(self.id(keys::BOS));
                }
                if self.configs.flag("add_eos_token").unwrap_or(by_habit && habits.adds_eos) {
                    frame.after.extend(self.id(keys::EOS));
                }
                if habits.doubles_eos {
                    frame.between = Some(frame.after.repeat(2));
                }
            }
        }
        frame
    }

    fn replace_eos(&mut self, id: usize) {
        // Generation must still stop at the token that it replaces.
        if let Some(old) = self.id(keys::EOS)
            && old != id
        {
            self.set_id(keys::END_OF_TURN, old);
        }
        self.set_id(keys::EOS, id);
        if self.base.kind == Kind::WordPiece {
            self.set_id(keys::SEPARATOR, id);
        }
    }

    fn set_flag(&mut self, key: &str, setting: &str, adds: bool) {
        self.metadata.insert(key, adds);
        if let Some(configured) = self.configs.flag(setting)
            && configured != adds
        {
            let cause = format!(
                "`{key}` is {adds}, as the tokenizer behaves, though its config says {configured}"
            );
            self.warn("tokenizer-files-disagree", cause);
        }
    }

    /// llama.cpp joins a reranker's query and document by the EOS, and then by the separator if it
    /// is told to. For WordPiece it is, unless the file says otherwise.
    fn describe_pair(&mut self, between: Option<Vec<usize>>) {
        if between.is_none() && self.base.kind != Kind::WordPiece {
            return;
        }
        match between.unwrap_or_default()[..] {
            [_, separator, ..] if separator < self.base.tokens.len() => {
                self.metadata.insert(keys::ADD_SEPARATOR, true);
                self.set_id(keys::SEPARATOR, separator);
            }
            _ => {
                self.metadata.insert(keys::ADD_SEPARATOR, false);
            }
        }
    }
}

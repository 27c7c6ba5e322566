//! The algorithms that come from SentencePiece, which mark each space with `▁`: its BPE, its
//! unigram model, and Gemma 4's BPE, which llama.cpp runs by merges in place of scores.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;

use super::Reader;
use super::tokenizer_json::literals;
use crate::tokens::{self, SPACE, Type};
use crate::{Error, Result, keys};

impl Reader<'_> {
    pub(super) fn describe_sentencepiece(&mut self) {
        let has_prefix = self.describe_space_prefix();
        if has_prefix
            && let Some(scheme) = self.prepend_scheme()
            && scheme != "never"
            && !self.base.steps().into_iter().any(doubles_first_space)
        {
            self.metadata.insert(keys::PREPEND_SCHEME, scheme);
            self.note(
                "space-prefix-differs",
                "llama.cpp puts a space before a text, and after each special token, even where \
                 this tokenizer's Metaspace step does not",
            );
        }
        self.check_steps(only_marks_spaces);
        if let (Some(spec), None) = (&self.base.spec, &self.base.json)
            && (spec.remove_extra_whitespaces || !spec.charsmap.is_empty())
        {
            self.inexact(
                "tokenizer-step-lost",
                "llama.cpp does not normalise text as this model does, so some text gets other ids",
            );
        }
        self.check_byte_fallback();
        if !self.options.is_plain() {
            self.adapt_user_defined(has_prefix);
        }
    }

    /// llama.cpp cuts user-defined pieces out of the raw text, and goes on with each remainder as
    /// with a new text. SentencePiece finds them after it has marked the spaces.
    fn adapt_user_defined(&mut self, has_prefix: bool) {
        for id in 0..self.base.tokens.len() {
            if self.base.tokens[id].ty != Type::UserDefined {
                continue;
            }
            if !has_prefix {
                self.base.tokens[id].text = self.base.tokens[id].text.replace(SPACE, " ");
            } else if !self.is_listed(id) {
                // llama.cpp would put a space after it.
                self.base.tokens[id].ty = Type::Normal;
            }
        }
    }

    pub(super) fn describe_gemma4(&mut self) -> Result<()> {
        self.check_merges()?;
        self.check_steps(only_marks_spaces);
        self.check_byte_fallback();
        if self.has_space_prefix() {
            let cause = "llama.cpp puts no space before a text, so its first word gets other ids";
            self.inexact("prefix-space-lost", cause);
        }
        if self.metadata.get(keys::ADD_BOS) == Some(&false.into()) {
            let cause =
                "llama.cpp begins every text of Gemma 4 with a BOS, as this tokenizer does not";
            self.note("bos-always-added", cause);
        }
        for token in &mut self.base.tokens {
            if token.ty != Type::Normal && tokens::GEMMA4_SHOWN.contains(&token.text.as_str()) {
                token.ty = Type::UserDefined;
            }
        }
        self.metadata.insert(keys::PRE, "gemma4");
        self.metadata.insert(keys::ADD_SPACE_PREFIX, false);
        Ok(())
    }

    pub(super) fn describe_unigram(&mut self) -> Result<()> {
        self.describe_space_prefix();
        self.check_steps(|name, step| {
            ["Precompiled", "Strip"].contains(&name)
                || only_marks_spaces(name, step)
                || collapses_spaces(step)
                || step["pattern"]["Regex"] == r"\A +| +\z"
        });
        let (collapses, charsmap) = match &mut self.base.spec {
            Some(spec) => (spec.remove_extra_whitespaces, std::mem::take(&mut spec.charsmap)),
            None => (self.base.steps().into_iter().any(collapses_spaces), self.charsmap()?),
        };
        self.metadata.insert(keys::REMOVE_EXTRA_WHITESPACES, collapses);
        if !charsmap.is_empty() {
            self.metadata.insert(keys::CHARSMAP, charsmap);
        }
        Ok(())
    }

    /// SentencePiece's table for normalising text, as `tokenizer.json` has it.
    fn charsmap(&self) -> Result<Vec<u8>> {
        let Some(step) = self.base.step("Precompiled") else { return Ok(Vec::new()) };
        BASE64_STANDARD
            .decode(step["precompiled_charsmap"].as_str().unwrap_or_default())
            .map_err(|_| Error::malformed("`precompiled_charsmap` is not base64"))
    }

    fn check_byte_fallback(&mut self) {
        if self.base.tokens.iter().filter(|token| token.ty == Type::Byte).count() < 256 {
            self.warn(
                "no-byte-fallback",
                "the tokenizer has no byte fallback, so llama.cpp fails on characters that it \
                 lacks",
            );
        }
    }

    fn describe_space_prefix(&mut self) -> bool {
        let has_prefix = self.has_space_prefix();
        self.metadata.insert(keys::ADD_SPACE_PREFIX, has_prefix);
        has_prefix
    }

    /// Whether a space is put before a text.
    fn has_space_prefix(&self) -> bool {
        // transformers' Llama class rebuilds its pre-tokenizer from the config.
        let follows_config = self.base.json.is_none() || self.configs.class_is(&["llamatok"]);
        if follows_config && let Some(configured) = self.configs.flag("add_prefix_space") {
            return configured;
        }
        if self.base.json.is_none() {
            return self.base.spec.as_ref().is_some_and(|spec| spec.add_dummy_prefix);
        }
        self.base.step("Prepend").is_some()
            || matches!(self.prepend_scheme(), Some("always" | "first"))
    }

    /// When a `Metaspace` step puts a space before a text: `always`, `first` or `never`.
    fn prepend_scheme(&self) -> Option<&'static str> {
        let metaspace = self.base.step("Metaspace")?;
        if metaspace["add_prefix_space"] == false || metaspace["prepend_scheme"] == "never" {
            Some("never")
        } else if metaspace["prepend_scheme"] == "first" {
            Some("first")
        } else {
            Some("always")
        }
    }
}

/// Whether a step of `tokenizer.json` does only what SentencePiece does to every text.
fn only_marks_spaces(name: &str, step: &Value) -> bool {
    match name {
        "Prepend" | "Metaspace" => true,
        "Replace" => step["pattern"]["String"] == " " || doubles_first_space(step),
        // transformers 5 sets user-defined pieces apart by a regex that lists them.
        "Split" => step["pattern"]["String"] == " " || literals(step).is_some(),
        _ => false,
    }
}

/// `Metaspace` adds no space where there is one. transformers 5 makes up for that with this step,
/// and the two together do as SentencePiece and llama.cpp do.
fn doubles_first_space(step: &Value) -> bool {
    step["pattern"]["Regex"] == r"\A▁" && step["content"] == "▁▁"
}

fn collapses_spaces(step: &Value) -> bool {
    step["pattern"]["Regex"] == " {2,}" || step["type"] == "WhitespaceSplit"
}

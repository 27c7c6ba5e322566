//! Byte-level BPE, as in GPT-2.
//!
//! GGUF does not hold the regexes that split a text into words. It holds a name, for which
//! llama.cpp has the regexes in its source. So the job here is to find the name of a pre-tokenizer
//! that does the same, and to say where even that one falls short.

use std::collections::HashMap;

use serde_json::Value;

use super::Reader;
use crate::pre::Pre;
use crate::store::{Notice, text};
use crate::tokens::{Strings, Token, Type};
use crate::{Error, Result, alphabet, keys};

/// The models for which transformers corrects the regex, by their type.
const MISTRAL_TYPES: &[&str] = &["mistral", "ministral", "pixtral", "voxtral"];
/// The classes that set `add_prefix_space` from the config, whatever `tokenizer.json` says.
const GPT2_CLASSES: &[&str] = &["gpt2tok", "gptneoxtok", "robertatok", "barttok", "codegentok"];

impl Reader<'_> {
    pub(super) fn describe_byte_level(&mut self) -> Result<()> {
        self.check_merges()?;
        self.restore_spelled_tokens();

        let name = match &self.options.pre {
            Some(name) => name,
            None => self.identify()?.name(),
        };
        let pre = Pre::named(name);
        match pre {
            Some(pre) => self.check_whole_words(name, pre),
            None => self.warn(
                "pre-tokenizer-unknown",
                format!("`{name}` is no pre-tokenizer known here; check that llama.cpp has it"),
            ),
        }
        let lost = ["NFD", "NFKC", "NFKD", "Lowercase", "Replace", "Strip"];
        self.check_steps(|name, _| !lost.contains(&name));
        self.check_prefix_space();

        let nfc = match self.base.json {
            Some(_) => self.base.step("NFC").is_some(),
            None => pre.is_some_and(|pre| pre.nfc),
        };
        self.metadata.insert(keys::PRE, name);
        self.metadata.insert(keys::NFC, nfc);
        self.metadata.insert(keys::ADD_SPACE_PREFIX, false);
        Ok(())
    }

    pub(super) fn check_merges(&mut self) -> Result<()> {
        if let Some(json) = &self.base.json {
            let affixes = [&json.model.continuing_subword_prefix, &json.model.end_of_word_suffix];
            if let Some(affix) = affixes.into_iter().flatten().find(|affix| !affix.is_empty()) {
                let cause = format!("llama.cpp has no BPE that marks words with `{affix}`");
                return Err(Error::unsupported(cause));
            }
        }
        let merges = self.base.merges.pairs().len();
        if merges == 0 {
            return Err(Error::unsupported(
                "the tokenizer has no merges, and llama.cpp needs them",
            ));
        }

        // Only the tokens that it fails to make show that `merges.txt` was cut at the end of a
        // line. RoBERTa's vocabulary, for one, has a few fillers that no merge makes.
        const FILLERS: usize = 16;
        let needed = self.base.tokens.iter().filter(|token| token.is_merged()).count();
        if self.base.json.is_none() && !self.base.has_ranks && needed > merges + FILLERS {
            let cause = format!(
                "merges.txt has only {merges} merges for {needed} tokens, so it may be cut short"
            );
            self.base.notices.push(Notice::incomplete(cause).with_code("merges-cut-short"));
        }
        Ok(())
    }

    /// Some tokenizers list an ordinary token as an added one, as Falcon3 does with `Ċ`, the line
    /// feed. transformers still reaches it by merging and decodes it as bytes. llama.cpp would
    /// print an added token as it is spelled, or hide it.
    fn restore_spelled_tokens(&mut self) {
        let mut restored = Vec::new();
        for added in &self.added {
            let Some(token) = self.base.tokens.get_mut(added.id) else { continue };
            let Some(text) = alphabet::read(&token.text) else { continue };
            // Without whitespace it may be a plain word, such as the Latvian `ā`.
            if text.contains([' ', '\t', '\n', '\r']) {
                token.ty = Type::Normal;
                restored.push(added.id);
            }
        }
        if !restored.is_empty() {
            let names = self.names(&restored);
            let cause = format!("added tokens that spell whitespace become ordinary ones: {names}");
            self.note("added-tokens-ordinary", cause);
        }
    }

    fn identify(&mut self) -> Result<&'static Pre> {
        let Some(json) = &self.base.json else {
            let cause = match self.configs.tokenizer_class() {
                Some(class) => {
                    format!("without tokenizer.json, it is unknown how `{class}` splits text")
                }
                None => "without tokenizer.json, it is unknown how this model splits text".into(),
            };
            return self.base.habits.pre.ok_or_else(|| unknown_pre_tokenizer(cause));
        };
        let normalizers = json.normalizers();
        let names = normalizers.iter().map(|step| step["type"].as_str().unwrap_or("untyped"));
        let names = text::list(names.filter(|&name| name != "NFC"));
        if !names.is_empty() {
            let cause = format!("no known pre-tokenizer has the normalizer {names}");
            return Err(unknown_pre_tokenizer(cause));
        }

        let steps = json.pre_tokenizers();
        let Some(pre) = Pre::identify(&steps, self.ignores_merges()) else {
            let whole = Value::from_iter(steps.into_iter().cloned()).to_string();
            let shown: String = whole.chars().take(600).collect();
            let cause = format!("the pre-tokenizer is not a known one: {shown}");
            return Err(unknown_pre_tokenizer(cause));
        };
        if self.has_mistaken_regex(pre) {
            self.note(
                "mistral-regex-corrected",
                "tokenizer.json has Llama 3's regex by mistake, so the file gets Mistral's own, \
                 as with transformers' `fix_mistral_regex=True`",
            );
            return Ok(Pre::tekken());
        }
        if pre.joins_digits && self.base.tokens.iter().any(has_digit_in_company) {
            let cause = "llama.cpp does not set each digit apart, so some numbers get other ids";
            self.inexact("tokenizer-step-lost", cause);
        }
        Ok(pre)
    }

    /// Mistral Small 3 and its fine-tunes were published with the default regex of transformers'
    /// converter, which is Llama 3's. The model was trained with tekken's.
    fn has_mistaken_regex(&self, pre: &Pre) -> bool {
        let has_tekken_tokens = self.base.id("<s>").is_some();
        let is_mistral = self.configs.type_is(MISTRAL_TYPES) && has_tekken_tokens;
        pre.splits_as_llama3()
            && (is_mistral || self.configs.flag("fix_mistral_regex") == Some(true))
    }

    /// Whether a word that is a token is taken whole, as tiktoken does, without merging.
    fn ignores_merges(&self) -> bool {
        match &self.base.json {
            Some(json) => json.model.ignore_merges == Some(true),
            None => self.base.has_ranks,
        }
    }

    /// The name also fixes `ignore_merges`, which matters only for tokens that merging misses.
    fn check_whole_words(&mut self, name: &str, pre: &Pre) {
        let ignores_merges = self.ignores_merges();
        if ignores_merges == pre.ignore_merges {
            return;
        }
        self.metadata.insert(keys::ORIGINAL_IGNORE_MERGES, ignores_merges);
        let missed = missed_by_merging(&self.base.tokens, &self.base.merges);
        if !missed.is_empty() {
            let names = self.names(&missed);
            let cause = format!(
                "llama.cpp's `{name}` differs in `ignore_merges`, so these words may get other \
                 ids: {names}"
            );
            self.warn("ignore-merges-differs", cause);
        }
    }

    fn check_prefix_space(&mut self) {
        let has_prefix = match self.base.step("ByteLevel") {
            Some(step) if !self.configs.class_is(GPT2_CLASSES) => step["add_prefix_space"] == true,
            _ => self.configs.flag("add_prefix_space") == Some(true),
        };
        if has_prefix {
            self.metadata.insert(keys::ORIGINAL_PREFIX_SPACE, true);
            self.inexact(
                "prefix-space-lost",
                "llama.cpp does not follow `add_prefix_space`, so a text's first word gets other \
                 ids unless you put a space before it",
            );
        }
    }
}

fn unknown_pre_tokenizer(cause: String) -> Error {
    Error::unsupported(cause).with_help(
        "if llama.cpp has a pre-tokenizer that does the same, name it with `options.set = pre=NAME`; \
         the names, such as gpt-2, llama-bpe and qwen2, are in its src/llama-vocab.cpp",
    )
}

fn has_digit_in_company(token: &Token) -> bool {
    token.is_merged() && token.text.contains(|c: char| c.is_ascii_digit())
}

/// The tokens that the merges do not make from the token's own characters.
fn missed_by_merging(tokens: &[Token], merges: &Strings) -> Vec<usize> {
    // Merging takes time as the square of the length, and longer tokens are runs of one character.
    const LONGEST_WORD: usize = 64;
    let mut ranks = HashMap::with_capacity(merges.pairs().len());
    for (rank, pair) in merges.pairs().enumerate() {
        ranks.entry(pair).or_insert(rank);
    }
    let mut missed = Vec::new();
    for (id, token) in tokens.iter().enumerate() {
        let text = token.text.as_str();
        if !token.is_merged() || text.len() > LONGEST_WORD {
            continue;
        }
        // Where each part begins, and where the last one ends.
        let mut cuts: Vec<usize> = text.char_indices().map(|(at, _)| at).collect();
        cuts.push(text.len());
        loop {
            let ranked = cuts.windows(3).enumerate().filter_map(|(index, at)| {
                Some((ranks.get(&(&text[at[0]..at[1]], &text[at[1]..at[2]]))?, index))
            });
            let Some((_, best)) = ranked.min() else { break };
            cuts.remove(best + 1);
        }
        if cuts.len() > 2 {
            missed.push(id);
        }
    }
    missed
}

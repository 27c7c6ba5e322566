//! What each algorithm needs said about the way it normalises and splits text.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;

use super::Reader;
use super::tokenizer_json::{Added, TokenizerJson, step};
use crate::pre::Pre;
use crate::store::{Notice, text};
use crate::tokens::{CONTINUES, SPACE, Token, Type};
use crate::{Error, Result, keys};

/// The types of those `steps` that `is_followed` rejects, if there are any.
fn unfollowed(steps: &[&Value], is_followed: impl Fn(&str, &Value) -> bool) -> Option<String> {
    let named = steps.iter().map(|step| (step["type"].as_str().unwrap_or("untyped"), step));
    let names =
        text::list(named.filter(|(name, step)| !is_followed(name, step)).map(|(name, _)| name));
    (!names.is_empty()).then_some(names)
}

fn unknown_pre_tokenizer(cause: String) -> Error {
    Error::unsupported(cause).with_help(
        "if llama.cpp has a pre-tokenizer that does the same, name it with `--set pre=NAME`; \
         the names, such as gpt-2, llama-bpe and qwen2, are in its src/llama-vocab.cpp",
    )
}

/// When a `Metaspace` step puts a space before a text: `always`, `first` or `never`.
fn prepend_scheme(json: &TokenizerJson) -> Option<&'static str> {
    let metaspace = step(&json.pre_tokenizers(), "Metaspace")?;
    if metaspace["add_prefix_space"] == false {
        return Some("never");
    }
    Some(
        ["first", "never"]
            .into_iter()
            .find(|&name| metaspace["prepend_scheme"] == name)
            .unwrap_or("always"),
    )
}

impl Reader<'_> {
    fn normalizers(&self) -> Vec<&Value> {
        self.base.json.as_ref().map(TokenizerJson::normalizers).unwrap_or_default()
    }

    /// Warns of normalizers and pre-tokenizers that llama.cpp will not apply.
    fn check_steps(&mut self, is_followed: impl Fn(&str, &Value) -> bool) {
        let Some(json) = &self.base.json else { return };
        if let Some(names) =
            unfollowed(&[json.normalizers(), json.pre_tokenizers()].concat(), is_followed)
        {
            self.warn(format!(
                "llama.cpp does not apply the tokenizer's {names}, so some text gets other ids"
            ));
        }
    }

    pub(super) fn byte_level_bpe(&mut self) -> Result<()> {
        let model = self.base.json.as_ref().map(|json| &json.model);
        let affixes =
            model.map(|model| [&model.continuing_subword_prefix, &model.end_of_word_suffix]);
        if let Some(affix) = affixes.into_iter().flatten().flatten().find(|affix| !affix.is_empty())
        {
            return Err(Error::unsupported(format!(
                "llama.cpp has no BPE that marks words with `{affix}`"
            )));
        }
        if self.base.merges.len() == 0 {
            return Err(Error::unsupported(
                "the tokenizer has no merges, and llama.cpp needs them",
            ));
        }
        let ignore_merges = model.map(|model| model.ignore_merges == Some(true));
        self.check_merges_txt();
        let name = match &self.options.pre {
            Some(name) => name,
            None => self.identify(ignore_merges == Some(true))?.name(),
        };
        let pre = Pre::named(name);
        match pre {
            None => self.warn(format!(
                "`{name}` is no pre-tokenizer known here; check that llama.cpp has it"
            )),
            Some(pre) if ignore_merges == Some(!pre.ignore_merges) => self.warn(format!(
                "llama.cpp's `{name}` differs in `ignore_merges`, so rare words may get other ids"
            )),
            Some(_) => {}
        }
        self.check_steps(|name, _| {
            !["NFD", "NFKC", "NFKD", "Lowercase", "Replace", "Strip"].contains(&name)
        });
        let nfc = match self.base.json {
            Some(_) => step(&self.normalizers(), "NFC").is_some(),
            None => pre.is_some_and(|pre| pre.nfc),
        };
        self.metadata.insert(keys::PRE, name);
        self.metadata.insert(keys::NFC, nfc);
        self.metadata.insert(keys::ADD_SPACE_PREFIX, false);
        Ok(())
    }

    /// Only the tokens that it fails to make show that `merges.txt` was cut at the end of a line.
    fn check_merges_txt(&mut self) {
        // RoBERTa's vocabulary, for one, has a few fillers that no merge makes.
        const FILLERS: usize = 16;
        let needs_merge =
            |token: &&Token| token.ty == Type::Normal && token.text.chars().nth(1).is_some();
        let (needed, merges) =
            (self.base.tokens.iter().filter(needs_merge).count(), self.base.merges.pairs().len());
        if self.base.json.is_none() && needed > merges + FILLERS {
            self.warn(format!(
                "merges.txt has only {merges} merges for {needed} tokens, so it may be cut short"
            ));
        }
    }

    fn identify(&self, ignore_merges: bool) -> Result<&'static Pre> {
        let Some(json) = &self.base.json else {
            // transformers reads `vocab.json` and `merges.txt` in the way of the tokenizer's class.
            let class = self.configs.class();
            let is_gpt2 =
                class.is_empty() || ["gpt", "roberta", "bart"].iter().any(|c| class.starts_with(c));
            let name =
                if class.starts_with("qwen") { Some("qwen2") } else { is_gpt2.then_some("gpt-2") };
            return name.and_then(Pre::named).ok_or_else(|| {
                unknown_pre_tokenizer(format!(
                    "without tokenizer.json, it is unknown how `{class}` splits text"
                ))
            });
        };
        if let Some(names) = unfollowed(&json.normalizers(), |name, _| name == "NFC") {
            return Err(unknown_pre_tokenizer(format!(
                "no known pre-tokenizer has the normalizer {names}"
            )));
        }
        let steps = json.pre_tokenizers();
        Pre::identify(&steps, ignore_merges).ok_or_else(|| {
            let shown: String = Value::from_iter(steps.iter().copied().cloned())
                .to_string()
                .chars()
                .take(600)
                .collect();
            unknown_pre_tokenizer(format!("the pre-tokenizer is not a known one: {shown}"))
        })
    }

    /// Whether a space is put before a text.
    fn space_prefix(&mut self) -> bool {
        let configured = self.configs.flag("add_prefix_space");
        let prefix = match &self.base.json {
            // transformers' Llama class rebuilds its pre-tokenizer from the config.
            Some(json) => configured
                .filter(|_| self.configs.class().starts_with("llamatok"))
                .unwrap_or_else(|| {
                    step(&json.normalizers(), "Prepend").is_some()
                        || prepend_scheme(json).is_some_and(|scheme| scheme != "never")
                }),
            None => configured
                .unwrap_or(self.base.spec.as_ref().is_some_and(|spec| spec.add_dummy_prefix)),
        };
        self.metadata.insert(keys::ADD_SPACE_PREFIX, prefix);
        prefix
    }

    pub(super) fn sentencepiece(&mut self, added: &[Added], plain: bool) {
        let prefix = self.space_prefix();
        if let Some(scheme) =
            self.base.json.as_ref().and_then(prepend_scheme).filter(|&s| prefix && s != "never")
        {
            self.metadata.insert(keys::PREPEND_SCHEME, scheme);
            let note = "llama.cpp puts a space before a text, and after each special token, even where this \
                        tokenizer's Metaspace step does not";
            self.base.notices.push(Notice::note(note));
        }
        self.check_steps(|name, step| match name {
            "Replace" | "Split" => step["pattern"]["String"] == " ",
            _ => ["Prepend", "Metaspace"].contains(&name),
        });
        let spec = self.base.spec.as_ref().filter(|_| self.base.json.is_none());
        if spec.is_some_and(|spec| spec.remove_extra_whitespaces || !spec.charsmap.is_empty()) {
            self.warn(
                "llama.cpp does not normalise text as this model does, so some text gets other ids",
            );
        }
        if self.base.tokens.iter().filter(|token| token.ty == Type::Byte).count() < 256 {
            self.warn("the tokenizer has no byte fallback, so llama.cpp fails on characters that it lacks");
        }

        for (id, token) in self.base.tokens.iter_mut().enumerate().filter(|_| !plain) {
            if token.ty == Type::UserDefined && !prefix {
                // llama.cpp looks for these in the text before it marks the spaces.
                token.text = token.text.replace(SPACE, " ");
            } else if token.ty == Type::UserDefined
                && added.binary_search_by_key(&id, |token| token.id).is_err()
            {
                // llama.cpp would put a space after it, and SentencePiece does not.
                token.ty = Type::Normal;
            }
        }
    }

    pub(super) fn unigram(&mut self) -> Result<()> {
        self.space_prefix();
        let collapses =
            |step: &Value| step["pattern"]["Regex"] == " {2,}" || step["type"] == "WhitespaceSplit";
        self.check_steps(|name, step| {
            collapses(step) || ["Precompiled", "Metaspace", "Strip"].contains(&name)
        });
        let (remove_extra_whitespaces, charsmap) = match (&mut self.base.spec, &self.base.json) {
            (Some(spec), _) => (spec.remove_extra_whitespaces, std::mem::take(&mut spec.charsmap)),
            (None, json) => {
                let steps: Vec<_> = json
                    .iter()
                    .flat_map(|j| [j.normalizers(), j.pre_tokenizers()])
                    .flatten()
                    .collect();
                let encoded = step(&steps, "Precompiled")
                    .and_then(|step| step["precompiled_charsmap"].as_str());
                let charsmap = BASE64_STANDARD.decode(encoded.unwrap_or_default());
                let charsmap = charsmap
                    .map_err(|_| Error::malformed("`precompiled_charsmap` is not base64"))?;
                (steps.into_iter().any(collapses), charsmap)
            }
        };
        self.metadata.insert(keys::REMOVE_EXTRA_WHITESPACES, remove_extra_whitespaces);
        if !charsmap.is_empty() {
            self.metadata.insert(keys::CHARSMAP, charsmap);
        }
        Ok(())
    }

    pub(super) fn wordpiece(&mut self) {
        let followed = ["BertNormalizer", "BertPreTokenizer", "Lowercase", "NFD", "StripAccents"];
        self.check_steps(|name, _| followed.contains(&name));
        let steps = self.normalizers();
        let (lowercase, strip_accents) = match step(&steps, "BertNormalizer") {
            Some(bert) => (bert["lowercase"] != false, bert["strip_accents"].as_bool()),
            None if self.base.json.is_some() => {
                (step(&steps, "Lowercase").is_some(), Some(step(&steps, "StripAccents").is_some()))
            }
            None => (
                self.configs.flag("do_lower_case").unwrap_or(true),
                self.configs.flag("strip_accents"),
            ),
        };
        self.metadata.insert(keys::LOWERCASE, lowercase);
        self.metadata.insert(keys::STRIP_ACCENTS, strip_accents.unwrap_or(lowercase));
        if !lowercase {
            let note = format!(
                "the tokenizer is cased, which takes a llama.cpp that reads `{}`",
                keys::LOWERCASE
            );
            self.base.notices.push(Notice::note(note));
        }

        // WordPiece marks the pieces that go on with a word; llama.cpp marks those that begin one.
        let model = self.base.json.as_ref().map(|json| &json.model);
        let mark =
            model.and_then(|model| model.continuing_subword_prefix.as_deref()).unwrap_or(CONTINUES);
        for token in self
            .base
            .tokens
            .iter_mut()
            .filter(|token| matches!(token.ty, Type::Normal | Type::UserDefined))
        {
            // The original looks for an added token in the normalised text.
            if lowercase && token.ty == Type::UserDefined {
                token.text = token.text.to_lowercase();
            }
            token.text = token
                .text
                .strip_prefix(mark)
                .map_or_else(|| [SPACE, &token.text].concat(), String::from);
        }
    }
}

//! Tokens added to a model's own, which four different files can list.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::base::Base;
use super::config::Configs;
use super::tokenizer_json::Added;
use crate::store::Limits;
use crate::tokens::{self, SPACE, Token, Type};
use crate::{Kind, Options, Result};

/// The score that llama.cpp's converter gives an added token.
const SCORE: f32 = -1000.0;

/// Puts the added tokens in `base`, and returns those that the files list, sorted by id.
pub(crate) fn apply(base: &mut Base, configs: &Configs, options: &Options) -> Result<Vec<Added>> {
    let own = base.tokens.len();
    let named = configs.all_special();
    let is_named: HashSet<&str> = named.iter().copied().collect();
    let mut added = listed(base, configs);
    if !added.iter().any(|token| token.content.starts_with("<extra_id_")) {
        added.extend(sentinels(base, configs, &options.limits)?);
    }
    added.sort_by_key(|token| token.id);

    let keeps_types = options.is_plain() || base.kind == Kind::Unigram;
    for Added { id, content, special, .. } in &added {
        tokens::pad(&mut base.tokens, id.saturating_add(1), &options.limits)?;
        let token = &mut base.tokens[*id];
        let is_piece = token.text == *content;
        if is_piece && (token.ty == Type::Byte || keeps_types && token.ty != Type::Normal) {
            continue;
        }
        // transformers 5 names Gemma's runs of whitespace as special tokens when it saves them.
        // llama.cpp would not print those.
        let is_blank = content.replace(SPACE, "").trim().is_empty();
        let is_called_special = *special || is_named.contains(content.as_str());
        let is_special = is_called_special && !is_blank || looks_special(content);
        let may_control = *id < own || !options.is_plain();
        let ty = if is_special && may_control { Type::Control } else { Type::UserDefined };
        // Text has spaces where such a piece has marks, so only its score leads to it.
        let needs_score = is_piece && !is_special && content.contains(SPACE);
        let score = if needs_score { token.score } else { SCORE };
        *token = Token { text: content.clone(), score, ty };
    }
    add_named(base, &named);
    Ok(added)
}

/// transformers adds the special tokens that the configs name and no file lists.
fn add_named(base: &mut Base, named: &[&str]) {
    let mut ids = tokens::find_all(&base.tokens, named);
    for &text in named {
        let id = *ids.entry(text).or_insert(base.tokens.len());
        if id == base.tokens.len() {
            base.tokens.push(Token { text: text.to_owned(), score: SCORE, ty: Type::Control });
        } else if base.json.is_none() && base.tokens[id].ty == Type::Normal {
            base.tokens[id].ty = Type::Control;
        }
    }
}

/// Where files disagree about an id or a token, `tokenizer.json` wins and `added_tokens.json`
/// loses.
fn listed(base: &Base, configs: &Configs) -> Vec<Added> {
    let mut all = Vec::new();
    if let Some(json) = &base.json {
        all.extend_from_slice(&json.added_tokens);
    }
    all.extend_from_slice(&configs.decoder);
    for (content, &id) in &configs.added_tokens {
        all.push(Added { id, content: content.clone(), ..Added::default() });
    }

    let mut by_id = BTreeMap::<usize, Added>::new();
    let mut ids = HashMap::new();
    for token in all {
        if let Some(first) = ids.get(&token.content).and_then(|id| by_id.get_mut(id)) {
            first.special |= token.special;
        } else if !token.content.is_empty() && !by_id.contains_key(&token.id) {
            ids.insert(token.content.clone(), token.id);
            by_id.insert(token.id, token);
        }
    }
    by_id.into_values().collect()
}

/// T5's `<extra_id_N>`, which its tokenizer appends to the SentencePiece model, last first.
fn sentinels(base: &Base, configs: &Configs, limits: &Limits) -> Result<Vec<Added>> {
    let has_them = || base.tokens.iter().any(|token| token.text.ends_with("<extra_id_0>"));
    if base.kind != Kind::Unigram || base.json.is_some() || has_them() {
        return Ok(Vec::new());
    }
    let default = if configs.class_is(&["t5"]) { 100 } else { 0 };
    let count = configs.tokenizer["extra_ids"].as_u64().unwrap_or(default) as usize;
    tokens::check_len(count, limits)?;
    let mut sentinels = Vec::new();
    for (number, id) in (0..count).rev().zip(base.tokens.len()..) {
        let content = format!("<extra_id_{number}>");
        sentinels.push(Added { id, content, special: true, ..Added::default() });
    }
    Ok(sentinels)
}

/// Many models leave `special` off their control tokens; llama.cpp's converter knows them by these
/// shapes.
fn looks_special(text: &str) -> bool {
    let brackets = [("<|", "|>"), ("<｜", "｜>"), ("<unused", ">")];
    brackets.iter().any(|(open, close)| text.starts_with(open) && text.ends_with(close))
        || ["<pad>", "<mask>", "<2mass>", "[@BOS@]"].contains(&text)
}

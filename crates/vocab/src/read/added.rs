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
    let (plain, limits) = (options.is_plain(), &options.limits);
    let own = base.tokens.len();
    let special = configs.all_special();
    let is_special: HashSet<&str> = special.iter().copied().collect();
    let mut added = listed(base, configs);
    if added.iter().all(|token| !token.content.starts_with("<extra_id_")) {
        added.extend(sentinels(base, configs, limits)?);
    }

    let keeps_types = plain || base.kind == Kind::Unigram;
    added.sort_by_key(|token| token.id);
    for Added { id, content, special, .. } in &added {
        tokens::pad(&mut base.tokens, id.saturating_add(1), limits)?;
        let token = &mut base.tokens[*id];
        let is_piece = token.text == *content;
        if is_piece && (token.ty == Type::Byte || keeps_types && token.ty != Type::Normal) {
            continue;
        }
        let controls = *special || is_special.contains(content.as_str()) || looks_special(content);
        let ty = if controls && !(plain && *id >= own) { Type::Control } else { Type::UserDefined };
        // Text has spaces where such a piece has marks, so only its score leads to it.
        let score =
            if is_piece && !controls && content.contains(SPACE) { token.score } else { SCORE };
        *token = Token { text: content.clone(), score, ty };
    }

    // transformers adds the special tokens that are named but listed nowhere.
    let mut ids = tokens::find_all(&base.tokens, &special);
    for text in special {
        let id = *ids.entry(text).or_insert_with(|| {
            base.tokens.push(Token { text: text.to_owned(), score: SCORE, ty: Type::Control });
            base.tokens.len() - 1
        });
        if base.json.is_none() && base.tokens[id].ty == Type::Normal {
            base.tokens[id].ty = Type::Control;
        }
    }
    Ok(added)
}

/// Where files disagree about an id or a token, `tokenizer.json` wins and `added_tokens.json` loses.
fn listed(base: &Base, configs: &Configs) -> Vec<Added> {
    let bare =
        |(content, &id): (&String, _)| Added { id, content: content.clone(), ..Added::default() };
    let detailed = base.json.iter().flat_map(|json| &json.added_tokens).chain(&configs.decoder);
    let (mut by_id, mut ids) = (BTreeMap::<usize, Added>::new(), HashMap::new());
    for token in detailed.cloned().chain(configs.added_tokens.iter().map(bare)) {
        if let Some(first) = ids.get(&token.content).and_then(|id| by_id.get_mut(id)) {
            first.special |= token.special;
        } else if !token.content.is_empty() && !by_id.contains_key(&token.id) {
            ids.insert(token.content.clone(), token.id);
            by_id.insert(token.id, token);
        }
    }
    by_id.into_values().collect()
}

/// T5's `<extra_id_N>`, which its tokenizer appends to the SentencePiece model in descending order.
fn sentinels(base: &Base, configs: &Configs, limits: &Limits) -> Result<Vec<Added>> {
    let has_them = || base.tokens.iter().any(|token| token.text.ends_with("<extra_id_0>"));
    if base.kind != Kind::Unigram || base.json.is_some() || has_them() {
        return Ok(Vec::new());
    }
    let default = if configs.class_is(&["t5"]) { 100 } else { 0 };
    let count = configs.tokenizer["extra_ids"].as_u64().map_or(default, |count| count as usize);
    tokens::check_len(count, limits)?;
    let sentinel = |(n, id)| Added {
        id,
        content: format!("<extra_id_{n}>"),
        special: true,
        ..Added::default()
    };
    Ok((0..count).rev().zip(base.tokens.len()..).map(sentinel).collect())
}

/// Many models leave `special` off their control tokens; llama.cpp's converter knows them by these shapes.
fn looks_special(text: &str) -> bool {
    let brackets = [("<|", "|>"), ("<｜", "｜>"), ("<unused", ">")];
    brackets.iter().any(|(open, close)| text.starts_with(open) && text.ends_with(close))
        || ["<pad>", "<mask>", "<2mass>", "[@BOS@]"].contains(&text)
}

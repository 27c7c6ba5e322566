//! The tokens at which generation stops.
//!
//! A model's configs can list any number. llama.cpp stops at the EOS, at the tokens of three more
//! keys, and at some that it knows by their text. The whole list is kept too, for reverse conversion.

use std::collections::HashSet;

use super::Reader;
use crate::keys;
use crate::stops::{self, END_OF_TEXT, END_OF_TURN};

/// CodeLlama ends an infill with this, which no config lists and llama.cpp does not know.
const END_OF_INFILL: &str = "▁<EOT>";

impl Reader<'_> {
    pub(super) fn describe_stops(&mut self) {
        let tokens = &self.base.tokens;
        let eos = self.id(keys::EOS);
        let mut all = self.configs.stop_ids();
        all.extend(eos);
        all.extend(self.id(keys::END_OF_TURN));
        let mut seen = HashSet::new();
        all.retain(|&id| id < tokens.len() && seen.insert(id));

        let known = stops::by_name(tokens.iter().map(|token| (&token.text, token.ty)));
        let has_text = |id: usize, texts: &[&str]| texts.contains(&tokens[id].text.as_str());
        let mut turn = self.id(keys::END_OF_TURN);
        if turn.is_none() {
            turn = all.iter().copied().find(|&id| has_text(id, &END_OF_TURN));
        }
        if turn.is_none() {
            turn = self.base.id(self.configs.named("eot_token").unwrap_or(END_OF_INFILL));
        }

        // Those that llama.cpp would not know get the free keys first.
        let mut rest = all.clone();
        rest.retain(|&id| Some(id) != eos && Some(id) != turn && !has_text(id, &END_OF_TEXT));
        rest.sort_by_key(|id| (known.contains(id), *id));
        let mut rest = rest.into_iter();
        if let Some(id) = turn.or_else(|| rest.next()) {
            self.metadata.insert(keys::END_OF_TURN, id as u32);
        }
        if let Some(id) = rest.next() {
            self.metadata.insert(keys::END_OF_MESSAGE, id as u32);
        }
        let mut unknown = rest.filter(|id| !known.contains(id));
        if let Some(id) = unknown.next() {
            self.metadata.insert(keys::SPARE_STOP, id as u32);
        }
        let lost: Vec<usize> = unknown.collect();
        if !lost.is_empty() {
            let names = self.names(&lost);
            let cause = format!(
                "llama.cpp has no key left for the stop tokens {names}, and would write on past them"
            );
            self.inexact("stop-tokens-lost", cause);
        }

        // Without the list, reverse conversion takes every token at which llama.cpp stops.
        let stops_elsewhere = known.iter().chain(&turn).any(|&id| Some(id) != eos);
        if all.len() > 1 || all.len() == 1 && stops_elsewhere {
            let ids: Vec<i32> = all.into_iter().map(|id| id as i32).collect();
            self.metadata.insert(keys::STOPS, ids);
        }
    }
}

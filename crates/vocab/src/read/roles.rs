//! Which token has each role: beginning, ending, separating, padding, masking, and the unknown.

use super::Reader;
use crate::tokens::Type;
use crate::{Kind, keys};

impl Reader<'_> {
    pub(super) fn describe_roles(&mut self) {
        for (role, key) in keys::ROLES {
            if let Some(id) = self.id_for(role) {
                self.set_id(key, id);
            }
        }
    }

    /// The id that a key has been given so far.
    pub(super) fn id(&self, key: &str) -> Option<usize> {
        self.metadata.get(key)?.as_integer()
    }

    pub(super) fn set_id(&mut self, key: &str, id: usize) {
        self.metadata.insert(key, id as u32);
        // Bare lists of tokens have no types. An ordinary token can have a role too, such as `!`.
        let has_types = self.base.json.is_some() || self.base.spec.is_some();
        let token = &mut self.base.tokens[id];
        let is_bracketed = token.text.len() > 2 && token.text.starts_with(['<', '[']);
        if !has_types && is_bracketed && token.ty == Type::Normal {
            token.ty = Type::Control;
        }
    }

    /// The tokenizer's configs name a token, the model's configs number one, or custom decides.
    fn id_for(&self, role: &str) -> Option<usize> {
        // llama.cpp frames a WordPiece text with its BOS and EOS, which BERT calls CLS and SEP.
        let role = match (self.base.kind, role) {
            (Kind::WordPiece, "bos_token") => "cls_token",
            (Kind::WordPiece, "eos_token") => "sep_token",
            _ => role,
        };
        if let Some(text) = self.configs.named(role)
            && let Some(id) = self.base.id(text)
        {
            return Some(id);
        }
        let mut candidates = self.configs.ids(role);
        candidates.extend(self.customary_id(role));
        candidates.into_iter().find(|&id| id < self.base.tokens.len())
    }

    fn customary_id(&self, role: &str) -> Option<usize> {
        let base = &self.base;
        if let Some((_, text)) = base.habits.roles.iter().find(|(known, _)| *known == role) {
            return base.id(text);
        }
        if role == "unk_token" {
            return self.customary_unknown();
        }
        match (base.kind, &base.spec, role) {
            (Kind::WordPiece, _, _) => {
                let name = role.trim_end_matches("_token").to_uppercase();
                base.id(&format!("[{name}]"))
            }
            (Kind::Bpe, _, "bos_token" | "eos_token") => base.id("<|endoftext|>"),
            (_, Some(spec), "bos_token") => spec.bos,
            (_, Some(spec), "eos_token") => spec.eos,
            (_, Some(spec), "pad_token") => spec.pad,
            (_, None, "bos_token") => self.first_of(&["<bos>", "<s>"]),
            (_, None, "eos_token") => self.first_of(&["<eos>", "</s>"]),
            _ => None,
        }
    }

    fn customary_unknown(&self) -> Option<usize> {
        let tokens = &self.base.tokens;
        if let Some(id) = tokens.iter().position(|token| token.ty == Type::Unknown) {
            return Some(id);
        }
        if let Some(json) = &self.base.json
            && let Some(id) = json.unknown_id(tokens)
        {
            return Some(id);
        }
        // Bytes can spell any text.
        if self.base.kind == Kind::Bpe { None } else { self.first_of(&["[UNK]", "<unk>"]) }
    }

    fn first_of(&self, texts: &[&str]) -> Option<usize> {
        texts.iter().find_map(|text| self.base.id(text))
    }
}

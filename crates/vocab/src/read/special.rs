//! Which tokens begin, end, separate and pad a text, and which of them the tokenizer adds by itself.

use serde_json::Value;

use super::Reader;
use super::config::token_id;
use crate::store::{Notice, text};
use crate::tokens::{self, Type};
use crate::{Error, Kind, Result, keys};

/// Tokens that end a turn of a chat.
const END_OF_TURN: [&str; 4] = ["<|eot_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>"];
/// Tokens at which llama.cpp stops without being told to.
const KNOWN_STOPS: [&str; 2] = ["<|endoftext|>", "<|end_of_text|>"];

/// The ids that a post-processor puts before and after a text.
#[derive(Debug, Default)]
struct Frame {
    before: Vec<usize>,
    after: Vec<usize>,
}

impl Frame {
    fn new(processors: &[&Value]) -> Self {
        let mut frame = Self::default();
        for processor in processors {
            // `BertProcessing` and `RobertaProcessing`.
            frame.before.extend(token_id(&processor["cls"][1]));
            frame.after.extend(token_id(&processor["sep"][1]));
            // `TemplateProcessing`. Three ids are enough to tell that llama.cpp cannot follow.
            let mut side = &mut frame.before;
            for piece in processor["single"].as_array().into_iter().flatten() {
                let Some(name) = piece["SpecialToken"]["id"].as_str() else {
                    side = &mut frame.after;
                    continue;
                };
                let ids = processor["special_tokens"][name]["ids"].as_array();
                side.extend(ids.into_iter().flatten().take(3).filter_map(token_id));
            }
        }
        frame
    }
}

/// The ids that a post-processor puts between the texts of a pair, if it says.
fn between_pair(processor: &Value) -> Option<Vec<usize>> {
    if let Some(separator) = token_id(&processor["sep"][1]) {
        return Some(vec![separator; if processor["type"] == "RobertaProcessing" { 2 } else { 1 }]);
    }
    let after_first = processor["pair"]
        .as_array()?
        .iter()
        .skip_while(|piece| piece["Sequence"].is_null())
        .skip(1);
    let names = after_first.map_while(|piece| piece["SpecialToken"]["id"].as_str());
    Some(names.filter_map(|name| token_id(&processor["special_tokens"][name]["ids"][0])).collect())
}

impl Reader<'_> {
    pub(super) fn special_tokens(&mut self) -> Result<()> {
        for (role, key) in keys::ROLES {
            if let Some(id) = self.id_of(role) {
                self.set_id(key, id);
            }
        }
        self.frame()?;
        self.pair();
        self.stop_tokens();
        Ok(())
    }

    fn set_id(&mut self, key: &str, id: usize) {
        self.metadata.insert(key, id as u32);
        let token = &mut self.base.tokens[id];
        // Bare lists of tokens have no types. An ordinary token can have a role too, such as `!`.
        let is_bracketed = token.text.len() > 2 && token.text.starts_with(['<', '[']);
        if is_bracketed
            && token.ty == Type::Normal
            && self.base.json.is_none()
            && self.base.spec.is_none()
        {
            token.ty = Type::Control;
        }
    }

    fn id(&self, key: &str) -> Option<usize> {
        self.metadata.get(key)?.as_integer()
    }

    fn id_of(&self, role: &str) -> Option<usize> {
        let tokens = &self.base.tokens;
        // llama.cpp frames a WordPiece text with its BOS and EOS, which BERT calls CLS and SEP.
        let role = match (self.base.kind, role) {
            (Kind::WordPiece, "bos_token") => "cls_token",
            (Kind::WordPiece, "eos_token") => "sep_token",
            _ => role,
        };
        let named = self.configs.named(role).and_then(|text| tokens::find(tokens, text));
        let mut numbered = self.configs.ids(role).filter(|&id| id < tokens.len());
        named
            .or_else(|| numbered.next())
            .or_else(|| self.customary_id(role).filter(|&id| id < tokens.len()))
    }

    /// The token for a role that no config fills.
    fn customary_id(&self, role: &str) -> Option<usize> {
        let (tokens, spec) = (&self.base.tokens, self.base.spec.as_ref());
        let model = self.base.json.as_ref().map(|json| &json.model);
        let first_of = |texts: &[&str]| texts.iter().find_map(|text| tokens::find(tokens, text));
        match (self.base.kind, role) {
            (_, "unk_token") => (tokens.iter().position(|token| token.ty == Type::Unknown))
                .or_else(|| model?.unk_id)
                .or_else(|| first_of(&[model?.unk_token.as_deref()?]))
                .or_else(|| first_of(&["[UNK]", "<unk>"]).filter(|_| self.base.kind != Kind::Bpe)),
            (Kind::WordPiece, _) => {
                first_of(&[&format!("[{}]", role.strip_suffix("_token")?.to_uppercase())])
            }
            (Kind::Bpe, "bos_token" | "eos_token") => first_of(&["<|endoftext|>"]),
            (Kind::Bpe, _) => None,
            (_, "bos_token") => spec.map_or_else(|| first_of(&["<bos>", "<s>"]), |spec| spec.bos),
            (_, "eos_token") => spec.map_or_else(|| first_of(&["<eos>", "</s>"]), |spec| spec.eos),
            (_, "pad_token") => spec?.pad,
            _ => None,
        }
    }

    /// Says whether a text gets a BOS and an EOS, and makes them the tokens that it really gets.
    fn frame(&mut self) -> Result<()> {
        let processors =
            self.base.json.as_ref().map(|json| json.post_processors()).unwrap_or_default();
        let Frame { before, after } =
            if processors.is_empty() { self.frame_from_configs() } else { Frame::new(&processors) };
        if before.len() > 1 || after.len() > 1 {
            self.warn("the tokenizer puts several tokens at one end of a text, but llama.cpp puts only one");
        }
        let (first, last) = (before.first().copied(), after.last().copied());
        if let Some(id) = first.max(last).filter(|&id| id >= self.base.tokens.len()) {
            return Err(Error::invalid(format!(
                "every text gets the token {id}, which the model lacks"
            ))
            .with_help("check that the tokenizer's files belong to this model"));
        }
        first.into_iter().for_each(|id| self.set_id(keys::BOS, id));
        if let Some(id) = last {
            // Generation must still stop at the token that it replaces.
            if let Some(old) = self.id(keys::EOS).filter(|&old| old != id) {
                self.set_id(keys::END_OF_TURN, old);
            }
            self.set_id(keys::EOS, id);
            if self.base.kind == Kind::WordPiece {
                self.set_id(keys::SEPARATOR, id);
            }
        }
        for (flag, key, id) in
            [("add_bos_token", keys::ADD_BOS, first), ("add_eos_token", keys::ADD_EOS, last)]
        {
            let adds = id.is_some();
            self.metadata.insert(key, adds);
            if self.configs.flag(flag) == Some(!adds) {
                self.warn(format!(
                    "`{key}` is {adds}, as the tokenizer behaves, though its config says {}",
                    !adds
                ));
            }
        }
        Ok(())
    }

    /// llama.cpp joins a reranker's query and document by the EOS, and then by the separator if told to.
    fn pair(&mut self) {
        if self.metadata.get(keys::ADD_EOS) != Some(&true.into()) {
            return;
        }
        let processors =
            self.base.json.as_ref().map(|json| json.post_processors()).unwrap_or_default();
        let between = match processors.into_iter().find_map(between_pair) {
            Some(between) => between,
            None if self.base.kind == Kind::WordPiece => Vec::from_iter(self.id(keys::SEPARATOR)),
            None => return,
        };
        let separator = between.get(1).filter(|&&id| id < self.base.tokens.len());
        self.metadata.insert(keys::ADD_SEPARATOR, separator.is_some());
        if let Some(&id) = separator {
            self.set_id(keys::SEPARATOR, id);
        }
    }

    /// Without a post-processor, the config and then the tokenizer's class decide.
    fn frame_from_configs(&self) -> Frame {
        let class = self.configs.class();
        let is_one_of = |names: &[&str]| names.iter().any(|name| class.starts_with(name));
        let by_class =
            self.base.json.is_none() || is_one_of(&["llamatok", "gemmatok", "berttok", "t5tok"]);
        let (bos, eos) = match self.base.kind {
            _ if !by_class => (false, false),
            Kind::Bpe => (is_one_of(&["roberta", "bart"]), is_one_of(&["roberta", "bart"])),
            Kind::SentencePiece | Kind::SentencePiecePlain => (true, false),
            Kind::Unigram => (false, true),
            Kind::WordPiece => (true, true),
        };
        let side = |flag, default, key| {
            self.id(key).filter(|_| self.configs.flag(flag).unwrap_or(default))
        };
        Frame {
            before: Vec::from_iter(side("add_bos_token", bos, keys::BOS)),
            after: Vec::from_iter(side("add_eos_token", eos, keys::EOS)),
        }
    }

    /// A model can have any number of EOS tokens. GGUF has two more keys for them.
    fn stop_tokens(&mut self) {
        let tokens = &self.base.tokens;
        let eos = self.id(keys::EOS);
        let mut stops: Vec<_> =
            self.configs.ids("eos_token").chain(eos).filter(|&id| id < tokens.len()).collect();
        stops.sort_unstable();
        stops.dedup();
        let has_text = |id: usize, texts: &[&str]| texts.contains(&tokens[id].text.as_str());
        let mut turn = self
            .id(keys::END_OF_TURN)
            .or(stops.iter().copied().find(|&id| has_text(id, &END_OF_TURN)));
        stops.retain(|&id| Some(id) != eos && Some(id) != turn && !has_text(id, &KNOWN_STOPS));

        let mut stops = stops.into_iter();
        turn = turn.or_else(|| stops.next());
        for (key, id) in [(keys::END_OF_TURN, turn), (keys::END_OF_MESSAGE, stops.next())] {
            self.metadata.extend(id.map(|id| (key, id as u32)));
        }
        if stops.len() > 0 {
            let rest = text::list(stops.map(|id| &tokens[id].text));
            self.base
                .notices
                .push(Notice::warning(format!("GGUF has no key left for the stop tokens {rest}")));
        }
    }
}

//! The tokens at which llama.cpp stops generating because of their text, whatever the keys say.

use crate::tokens::Type;

/// Those that end a turn of a chat.
pub(crate) const END_OF_TURN: [&str; 7] = [
    "<|eot_id|>",
    "<|eot|>",
    "<|ifm|im_end|>",
    "<|im_end|>",
    "<|end|>",
    "<end_of_turn>",
    "<turn|>",
];

/// Those that end a document.
pub(crate) const END_OF_TEXT: [&str; 2] = ["<|endoftext|>", "<|end_of_text|>"];

const OTHERS: [&str; 14] = [
    "</s>",
    "<eos>",
    "<|eom_id|>",
    "<|return|>",
    "<|call|>",
    "<|calls|>",
    "<|flush|>",
    "<|tool_response>",
    "<EOT>",
    "[EOT]",
    "[EOS]",
    "[e~[",
    "<end_of_utterance>",
    "<｜end▁of▁sentence｜>",
];

fn is_stop(text: &str, ty: Type) -> bool {
    // Qwen has `</s>` as a normal token and Gemma as a user-defined one, where it is a tag of HTML.
    if ty == Type::Normal || ty == Type::UserDefined && text == "</s>" {
        return false;
    }
    END_OF_TURN.contains(&text) || END_OF_TEXT.contains(&text) || OTHERS.contains(&text)
}

/// Whether llama.cpp stops at a control token with this text, though no key names it.
pub fn is_known_stop(text: &str) -> bool {
    is_stop(text, Type::Control)
}

/// The ids of the stop tokens in a vocabulary.
pub(crate) fn by_name<'a>(tokens: impl Iterator<Item = (&'a String, Type)>) -> Vec<usize> {
    let mut stops = Vec::new();
    for (id, (text, ty)) in tokens.enumerate() {
        if is_stop(text, ty) {
            stops.push((id, text));
        }
    }
    // In the chats of gpt-oss and Solar, `<|end|>` only parts the thinking from the answer.
    if stops.iter().any(|&(_, text)| text == "<|call|>" || text == "<|calls|>") {
        stops.retain(|&(_, text)| text != "<|end|>");
    }
    stops.into_iter().map(|(id, _)| id).collect()
}

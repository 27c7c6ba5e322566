//! The tokens at which llama.cpp stops generating because of their text, whatever the keys say.

/// Those that end a turn of a chat.
pub(crate) const END_OF_TURN: [&str; 5] =
    ["<|eot_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<turn|>"];

/// Those that end a document.
pub(crate) const END_OF_TEXT: [&str; 2] = ["<|endoftext|>", "<|end_of_text|>"];

const OTHERS: [&str; 13] = [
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
    "<end_of_utterance>",
    "<｜end▁of▁sentence｜>",
];

/// The ids of those of `tokens` at which llama.cpp stops.
pub(crate) fn by_name<'a>(tokens: impl Iterator<Item = (usize, &'a str)>) -> Vec<usize> {
    let is_stop =
        |text| [&END_OF_TURN[..], &END_OF_TEXT, &OTHERS].iter().any(|l| l.contains(&text));
    let mut stops: Vec<_> = tokens.filter(|&(_, text)| is_stop(text)).collect();
    // In the chats of gpt-oss and Solar, `<|end|>` only parts the thinking from the answer.
    if stops.iter().any(|&(_, text)| text == "<|call|>" || text == "<|calls|>") {
        stops.retain(|&(_, text)| text != "<|end|>");
    }
    stops.into_iter().map(|(id, _)| id).collect()
}

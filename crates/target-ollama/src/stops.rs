//! The texts at which Ollama is to end a reply.

use tensorferry_store::Notice;
use tensorferry_store::text::printable;

use crate::chat::AfterReply;
use crate::modelfile::can_hold;
use crate::tokens::Tokens;

/// The GGUF's stop tokens, and what the chat template ends a reply with.
pub(crate) fn of(
    tokens: &Tokens<'_>,
    after_reply: Option<&AfterReply>,
    notices: &mut Vec<Notice>,
) -> Vec<String> {
    let by_id = tokens.stops();
    let mut stops: Vec<String> = Vec::new();
    // Those that a Modelfile cannot spell still stop a reply by their ids.
    for stop in by_id.iter().filter(|stop| !stop.is_empty() && can_hold(stop)) {
        if !stops.iter().any(|known| known == stop) {
            stops.push((*stop).to_owned());
        }
    }
    let Some(AfterReply { at_end, before_user }) = after_reply else { return stops };

    let special = tokens.first_special_in(at_end).or_else(|| tokens.first_special_in(before_user));
    // Plain text must be there whole: a part of it, such as a full stop, would cut replies short.
    let end = special.map_or(before_user.trim_end(), |token| token.text);
    if end.is_empty() || by_id.contains(&end) {
        return stops;
    }
    if !can_hold(end) {
        let message = format!(
            "the chat template ends a reply with `{}`, which a Modelfile cannot spell, so Ollama \
             would write on past it",
            printable(end)
        );
        notices.push(Notice::inexact(message).with_code("ollama-stop"));
        return stops;
    }
    if let Some(token) = special
        && token.is_control
        && !tensorferry_vocab::is_known_stop(token.text)
    {
        let message = format!(
            "the chat template ends a reply with the special token `{}`, which is not among the \
             model's stop tokens, and newer versions of Ollama match only visible text; pass \
             `options.metadata = tokenizer.ggml.eot_token_id={}`",
            printable(end),
            token.id
        );
        notices.push(Notice::warning(message).with_code("ollama-hidden-stop"));
    }
    stops.push(end.to_owned());
    stops
}

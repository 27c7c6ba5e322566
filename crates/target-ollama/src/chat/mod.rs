//! From a model's chat template, in Jinja, to Ollama's, in Go.
//!
//! The template's source is not translated: it is run. Nearly every one writes the messages in order,
//! with a text between two of them that depends only on their roles. So [`probe`] renders short
//! conversations of marker words, and reads those texts off into a [`Format`]. For ChatML:
//!
//! | From | To | Text |
//! |---|---|---|
//! | The start | User | `<\|im_start\|>user\n`, after the default system prompt if there is one |
//! | User | Assistant | `<\|im_end\|>\n<\|im_start\|>assistant\n` |
//! | Assistant | User | `<\|im_end\|>\n<\|im_start\|>user\n` |
//! | User | The end | `<\|im_end\|>\n<\|im_start\|>assistant\n` |
//!
//! That is a guess until [`check`] has found that both give the same prompts for other conversations.
//! [`go`] then writes the table as a template.

mod check;
mod date;
mod format;
mod go;
mod jinja;
mod probe;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use tensorferry_store::Notice;

pub(crate) use self::format::Format;
use self::format::Place::{Assistant, End, LaterSystem, Start, System, User};
use self::format::{Content, Joint, Place};
use self::jinja::{Failure, Jinja};

/// What parts two messages that become one, in Ollama and in most templates.
const PARAGRAPH: &str = "\n\n";

/// A chat template, as far as Ollama can follow it.
pub(crate) struct Chat {
    pub(crate) format: Format,
    pub(crate) after_reply: AfterReply,
    /// What it cannot follow.
    pub(crate) notices: Vec<Notice>,
}

/// The text that the model has learnt to write after a reply.
pub(crate) struct AfterReply {
    /// Where the conversation ends with it.
    pub(crate) at_end: String,
    /// Where the user speaks again, as far as the user's words.
    pub(crate) before_user: String,
}

/// The template `source`, or why there is no format that gives its prompts for ordinary conversations.
pub(crate) fn translate(
    source: &str,
    tokens: &BTreeMap<String, Option<String>>,
) -> Result<Chat, String> {
    follow(source, tokens).map_err(|failure| match failure {
        Failure::Refused(words) => format!("it refuses a plain conversation, with `{words}`"),
        Failure::Other(cause) => cause,
    })
}

fn follow(source: &str, tokens: &BTreeMap<String, Option<String>>) -> Result<Chat, Failure> {
    let mut jinja = Jinja::new(source, tokens)?;
    probe::choose_content_form(&mut jinja);
    let (mut format, mut notices) = (Format::default(), Vec::new());
    probe::read_joints(&jinja, &mut format, &[User])?;
    probe::read_joints(&jinja, &mut format, &[User, Assistant, User])?;
    check::dialogues(&jinja, &format, &[])?;

    add_system(&jinja, &mut format, &mut notices)?;
    add_unusual_orders(&jinja, &mut format, &mut notices);
    notices.extend(check::not_carried(&jinja, &format));

    let at_end = probe::after_last_reply(&jinja).unwrap_or_default();
    let before_user = format.joint(Assistant, User).text;
    Ok(Chat { format, after_reply: AfterReply { at_end, before_user }, notices })
}

/// Adds the joints around a system prompt.
fn add_system(
    jinja: &Jinja,
    format: &mut Format,
    notices: &mut Vec<Notice>,
) -> Result<(), Failure> {
    match probe::read_system(jinja, format) {
        Ok(()) => check::dialogues(jinja, format, &[System]),
        Err(Failure::Refused(_)) => {
            // Ollama has no way to refuse one, and to drop it would hide the user's words.
            let first = format.joint(Start, User);
            format.set(Start, System, first.clone());
            format.set(System, User, Joint { text: PARAGRAPH.to_owned(), ..first });
            let message = "the chat template takes no system prompt; given one, Ollama will put it \
                           before the user's first message";
            notices.push(Notice::note(message).with_code("ollama-no-system"));
            Ok(())
        }
        Err(failure) => Err(failure),
    }
}

/// Adds the joints of conversations that many templates refuse. Ollama needs a prompt for them all:
/// a long chat whose first messages it has cut may begin with the assistant.
fn add_unusual_orders(jinja: &Jinja, format: &mut Format, notices: &mut Vec<Notice>) {
    const ORDERS: [(&str, &[&[Place]]); 2] = [
        ("the assistant speaks first", &[&[Assistant, User], &[System, Assistant, User]]),
        (
            "a system message comes later",
            &[
                &[User, Assistant, LaterSystem, User],
                &[User, LaterSystem, Assistant, User],
                &[User, LaterSystem],
            ],
        ),
    ];
    for (what, orders) in ORDERS {
        let mut differs = false;
        for order in orders {
            let mut read = format.clone();
            let outcome = probe::read_joints(jinja, &mut read, order)
                .and_then(|()| check::order(jinja, &read, order));
            match outcome {
                Ok(()) => *format = read,
                Err(Failure::Refused(_)) => {}
                Err(Failure::Other(_)) => differs = true,
            }
        }
        if differs {
            let message = format!("where {what}, Ollama's prompt will not be the chat template's");
            notices.push(Notice::warning(message).with_code("ollama-unusual-order"));
        }
    }
    // The only system prompt of a conversation that has nothing else. No prompt is wrong for that.
    let _ = probe::read_joints(jinja, format, &[System]);
    add_stand_ins(format);
}

/// Fills in the joints that the template has none for. A later system message passes for the user's,
/// and an empty message of the user's goes where one is missing.
fn add_stand_ins(format: &mut Format) {
    for to in [Assistant, End] {
        let after_user = format.joint(User, to);
        for from in [Start, System] {
            let text = format.joint(from, User).text + &after_user.text;
            format.set_if_missing(from, to, Joint { text, ..after_user.clone() });
        }
        format.set_if_missing(LaterSystem, to, after_user);
    }
    let before_user = Joint { content: Content::Whole, ..format.joint(Assistant, User) };
    format.set_if_missing(Assistant, LaterSystem, before_user);
}

//! Reading a format off the prompts for conversations of marker words.

use super::format::Place::{Assistant, End, Start, System, User};
use super::format::{Content, Format, Joint, Message, Place};
use super::jinja::{Failure, Jinja, Purpose};

/// The content of a probe's message: a word that no template has.
fn marker(index: usize) -> String {
    format!("Qzv{index}vzQ")
}

fn markers(order: &[Place]) -> Vec<Message> {
    order.iter().enumerate().map(|(index, place)| (*place, marker(index))).collect()
}

/// Gives the template its contents as lists of parts, if it writes those and not plain ones.
pub(super) fn choose_content_form(jinja: &mut Jinja) {
    let writes_content = |jinja: &Jinja| {
        let prompt = jinja.render(&markers(&[User]), Purpose::Probe);
        prompt.is_ok_and(|prompt| prompt.contains(&marker(0)))
    };
    if !writes_content(jinja) {
        jinja.takes_parts = true;
        jinja.takes_parts = writes_content(jinja);
    }
}

/// Adds the joints of a conversation in this `order` that `format` lacks.
pub(super) fn read_joints(
    jinja: &Jinja,
    format: &mut Format,
    order: &[Place],
) -> Result<(), Failure> {
    let messages = markers(order);
    let prompt = jinja.render(&messages, Purpose::Probe)?;
    let (mut rest, mut last, mut joints) = (prompt.as_str(), Start, Vec::new());
    for (index, (place, marker)) in messages.iter().enumerate() {
        let Some((text, after)) = rest.split_once(marker) else {
            let cause = "it does not write every message as it is, and in order";
            return Err(Failure::Other(cause.to_owned()));
        };
        let content = content_of(jinja, &messages, index, &prompt)?;
        joints.push((last, *place, Joint { text: text.to_owned(), content }));
        (rest, last) = (after, *place);
    }
    joints.push((last, End, Joint { text: rest.to_owned(), content: Content::Nothing }));
    for (from, to, joint) in joints {
        format.set_if_missing(from, to, joint);
    }
    Ok(())
}

/// Adds the joints around a system prompt, which a template may also move or ignore.
pub(super) fn read_system(jinja: &Jinja, format: &mut Format) -> Result<(), Failure> {
    let prompt = jinja.render(&markers(&[System, User, Assistant, User]), Purpose::Probe)?;
    let after_system = prompt.split_once(&marker(0)).map(|(_, after)| after);
    if after_system.is_some_and(|after| after.contains(&marker(1))) {
        return read_joints(jinja, format, &[System, User]);
    }
    if let Some((between, _)) = after_system.and_then(|after| after.split_once(&marker(3))) {
        format.after_moved_system = Some(between.to_owned());
    }
    let first = format.joint(Start, User);
    format.set(System, User, Joint { text: String::new(), content: first.content });
    format.set(Start, System, Joint { content: Content::Nothing, ..first });
    Ok(())
}

/// The text after a reply that ends a conversation, as in training.
pub(super) fn after_last_reply(jinja: &Jinja) -> Option<String> {
    let prompt = jinja.render(&markers(&[User, Assistant]), Purpose::ProbeOfEnd).ok()?;
    Some(prompt.split_once(&marker(1))?.1.to_owned())
}

/// What the template does with white space around one of the `messages` that gave `prompt`.
fn content_of(
    jinja: &Jinja,
    messages: &[Message],
    index: usize,
    prompt: &str,
) -> Result<Content, Failure> {
    let padded = format!("\n \t{}\t \n", marker(index));
    let mut messages = messages.to_vec();
    messages[index].1.clone_from(&padded);
    let found = jinja.render(&messages, Purpose::Probe)?;
    let ways = [Content::Whole, Content::Trimmed, Content::TrimmedAtStart, Content::TrimmedAtEnd];
    let way = ways.into_iter().find(|way| prompt.replace(&marker(index), way.of(&padded)) == found);
    way.ok_or_else(|| Failure::Other("it changes the white space in a message".to_owned()))
}

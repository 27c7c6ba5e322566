//! Checking a format against its template, on conversations that it was not read from.

use tensorferry_store::Notice;

use super::date;
use super::format::Place::{Assistant, User};
use super::format::{Format, Message, Place};
use super::jinja::{Failure, Jinja, Purpose};

/// Contents that a template might change, or treat in a way of their own.
const CONTENTS: [&str; 5] = [
    "What is 2 + 2?",
    "  Two lines,\nthen a gap.\n\n\tAnd an indent.\n",
    "Ça va, 日本語 🦙",
    "\n\nShe said \"<b>it's</b> {{ x }} & 100%\"\r\n\\ ",
    "a",
];

/// The most times that the user speaks in a check.
const MOST_TURNS: usize = 6;

/// Fails unless both agree on dialogues of every length that begin with `opening`.
pub(super) fn dialogues(jinja: &Jinja, format: &Format, opening: &[Place]) -> Result<(), Failure> {
    let mut places = [opening, &[User]].concat();
    for _ in 0..MOST_TURNS {
        in_every_wording(jinja, format, &places)?;
        places.extend([Assistant, User]);
    }
    Ok(())
}

/// Fails unless both agree on conversations in this order, and on longer ones that begin so.
pub(super) fn order(jinja: &Jinja, format: &Format, places: &[Place]) -> Result<(), Failure> {
    in_every_wording(jinja, format, places)?;
    if places.ends_with(&[User]) {
        in_every_wording(jinja, format, &[places, &[Assistant, User]].concat())?;
    }
    Ok(())
}

/// A warning for what the template does beyond plain text.
pub(super) fn not_carried(jinja: &Jinja, format: &Format) -> Option<Notice> {
    let reads = |names: &[&str]| jinja.variables.iter().any(|it| names.contains(&it.as_str()));
    let thoughtful = [(User, "Why?"), (Assistant, "<think>\nHm.\n</think>\n\nSo."), (User, "Oh.")];
    let thoughtful = thoughtful.map(|(place, text)| (place, text.to_owned()));
    let mut features = Vec::new();
    if reads(&["tools"]) {
        features.push("tools");
    }
    if reads(&["enable_thinking", "thinking", "reasoning_effort"])
        || compare(jinja, format, &thoughtful).is_err()
    {
        features.push("thinking");
    }
    if features.is_empty() {
        return None;
    }
    let message = format!(
        "the Modelfile's template is for plain conversations, and lacks what the chat template does \
         for {}",
        features.join(" and ")
    );
    Some(Notice::warning(message).with_code("ollama-plain-chats"))
}

/// Gives each message each of the contents in turn.
fn in_every_wording(jinja: &Jinja, format: &Format, places: &[Place]) -> Result<(), Failure> {
    for first in 0..CONTENTS.len() {
        let contents = CONTENTS.iter().cycle().skip(first).map(|text| (*text).to_owned());
        compare(jinja, format, &Vec::from_iter(places.iter().copied().zip(contents)))?;
    }
    Ok(())
}

fn compare(jinja: &Jinja, format: &Format, messages: &[Message]) -> Result<(), Failure> {
    let expected = jinja.render(messages, Purpose::Check)?;
    let found = date::with_example(&format.render(messages));
    if found == expected {
        return Ok(());
    }
    let same = expected.chars().zip(found.chars()).take_while(|(a, b)| a == b).count();
    let excerpt =
        |text: &str| String::from_iter(text.chars().skip(same.saturating_sub(15)).take(45));
    Err(Failure::Other(format!(
        "what it writes between messages depends on more than their roles, as where it has {:?} and \
         not {:?}",
        excerpt(&expected),
        excerpt(&found)
    )))
}

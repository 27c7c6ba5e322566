//! A chat format as a table: the text between two messages, by their roles.

use std::collections::BTreeMap;

use super::PARAGRAPH;

/// A message's role, or one end of the conversation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Place {
    Start,
    /// A system message that is the first message.
    System,
    User,
    Assistant,
    /// Any other system message.
    LaterSystem,
    /// Where the model begins to write.
    End,
}

/// A message, by its role and its content.
pub(super) type Message = (Place, String);

/// How much of a message's content a template writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Content {
    Whole,
    Trimmed,
    TrimmedAtStart,
    TrimmedAtEnd,
    Nothing,
}

impl Content {
    /// That much of `text`.
    pub(super) fn of(self, text: &str) -> &str {
        match self {
            Self::Whole => text,
            Self::Trimmed => text.trim_ascii(),
            Self::TrimmedAtStart => text.trim_ascii_start(),
            Self::TrimmedAtEnd => text.trim_ascii_end(),
            Self::Nothing => "",
        }
    }
}

/// What is written for a message: a text, and then its content.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Joint {
    /// It may have [placeholders](super::date) for today's date.
    pub(super) text: String,
    pub(super) content: Content,
}

/// How a conversation becomes a prompt.
#[derive(Clone, Debug, Default)]
pub(crate) struct Format {
    /// By the place before, and the message's own.
    pub(super) joints: BTreeMap<(Place, Place), Joint>,
    /// Where the system prompt is put off until the user's last message, as Mistral's is: the text
    /// between the two.
    pub(super) after_moved_system: Option<String>,
}

impl Format {
    /// The joint between two places. Where there is none, the message continues the one before.
    pub(super) fn joint(&self, from: Place, to: Place) -> Joint {
        let text = if to == Place::End { "" } else { PARAGRAPH };
        let continuation = Joint { text: text.to_owned(), content: Content::Whole };
        self.joints.get(&(from, to)).cloned().unwrap_or(continuation)
    }

    pub(super) fn set(&mut self, from: Place, to: Place, joint: Joint) {
        self.joints.insert((from, to), joint);
    }

    pub(super) fn set_if_missing(&mut self, from: Place, to: Place, joint: Joint) {
        self.joints.entry((from, to)).or_insert(joint);
    }

    /// The prompt, as [the Go template](Self::to_go) makes it but for the date.
    pub(super) fn render(&self, messages: &[Message]) -> String {
        let (mut prompt, mut last) = (String::new(), Place::Start);
        for (index, (place, content)) in messages.iter().enumerate() {
            let joint = self.joint(last, *place);
            prompt += &joint.text;
            if let (Some(between), [(Place::System, system), ..]) =
                (&self.after_moved_system, messages)
                && *place == Place::User
                && index + 1 == messages.len()
            {
                prompt += system;
                prompt += between;
            }
            prompt += joint.content.of(content);
            last = *place;
        }
        prompt + &self.joint(last, Place::End).text
    }

    /// Takes `text` off the start of every prompt, and says so, if every prompt starts with it.
    pub(crate) fn remove_opening(&mut self, text: &str) -> bool {
        let mut openings = Vec::new();
        for ((from, _), joint) in &mut self.joints {
            if *from == Place::Start {
                openings.push(&mut joint.text);
            }
        }
        if !openings.iter().all(|opening| opening.starts_with(text)) {
            return false;
        }
        for opening in openings {
            opening.replace_range(..text.len(), "");
        }
        true
    }
}

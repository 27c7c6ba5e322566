//! What a user is told, and which of it stops a conversion.
//!
//! A reader, a step or a target does not know what the user accepts, and does not have to. It gives a
//! notice with a [`Flaw`], and whatever is about to write the model [checks](Allowed::check) for those.

use std::borrow::Cow;
use std::fmt;

use crate::text::printable;
use crate::{Error, Result};

/// How much a [`Notice`] matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum NoticeKind {
    /// Expected, but not to be done silently.
    Note,
    /// The result may not be what the user wants. One that is known to be wrong has a [`Flaw`] too.
    Warning,
}

/// Something that the user should be told. Libraries return these and never print.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Notice {
    /// How much it matters.
    pub kind: NoticeKind,
    /// One line, in lower case and without a full stop.
    pub message: String,
    code: Cow<'static, str>,
    flaw: Option<Flaw>,
}

/// Why a model is not to be written unless the user insists.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Flaw {
    /// It lacks something: one rank's tensors, the rest of a cut file, a part of an adapter.
    Incomplete,
    /// Its runtime is known to compute it wrongly on ordinary input, or its weights are ruined.
    Inexact,
}

/// The flaws that a user accepts. By default none, so that what is written is the right model.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Allowed {
    /// [`Flaw::Incomplete`].
    pub incomplete: bool,
    /// [`Flaw::Inexact`].
    pub inexact: bool,
}

impl Allowed {
    /// Fails on the first of `notices` that tells of a flaw that is not allowed.
    pub fn check(self, notices: &[Notice]) -> Result<()> {
        for notice in notices {
            let help = match notice.flaw {
                Some(Flaw::Incomplete) if !self.incomplete => {
                    "`options.allow_incomplete` writes what there is, which is not the whole model"
                }
                Some(Flaw::Inexact) if !self.inexact => {
                    "`options.allow_inexact` writes it all the same, though it will give other results"
                }
                _ => continue,
            };
            return Err(Error::unsupported(&notice.message).with_help(help));
        }
        Ok(())
    }
}

impl Notice {
    /// A warning that the model lacks something. Whatever writes it refuses, unless that is [`Allowed`].
    pub fn incomplete(message: impl Into<String>) -> Self {
        Self { flaw: Some(Flaw::Incomplete), ..Self::warning(message) }
    }

    /// A warning that the output will not compute what the input does. Whatever writes it refuses,
    /// unless that is [`Allowed`].
    pub fn inexact(message: impl Into<String>) -> Self {
        Self { flaw: Some(Flaw::Inexact), ..Self::warning(message) }
    }

    /// The flaw that it tells of, if it is one that stops a conversion.
    pub fn flaw(&self) -> Option<Flaw> {
        self.flaw
    }
    /// A [`NoticeKind::Note`].
    pub fn note(message: impl Into<String>) -> Self {
        Self { kind: NoticeKind::Note, message: message.into(), code: "other".into(), flaw: None }
    }

    /// A [`NoticeKind::Warning`].
    pub fn warning(message: impl Into<String>) -> Self {
        Self {
            kind: NoticeKind::Warning,
            message: message.into(),
            code: "other".into(),
            flaw: None,
        }
    }

    /// Sets the [`code`](Self::code).
    #[must_use]
    pub fn with_code(mut self, code: impl Into<Cow<'static, str>>) -> Self {
        self.code = code.into();
        self
    }

    /// What it is about, such as `untied`. The message may be reworded in a later release, and
    /// the code will not be, so programs should match this. It is `other` if none was set.
    pub fn code(&self) -> &str {
        &self.code
    }
}

/// The message, safe to print.
impl fmt::Display for Notice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&printable(&self.message))
    }
}

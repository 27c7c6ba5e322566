//! The one error type of every tensorferry crate.

use std::{fmt, io};

use crate::text::printable;

/// A result whose error is an [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What kind of thing went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The operating system or the network failed.
    Io,
    /// A file, tensor or key is not there.
    NotFound,
    /// The file ends before its content does.
    Truncated,
    /// The file breaks its format's rules.
    Malformed,
    /// The input is sound, but cannot be read or held by the output.
    Unsupported,
    /// The input is past one of the [`Limits`](crate::Limits).
    Limit,
    /// The request is wrong: an argument, a shape or a recipe.
    Invalid,
    /// A tensor's values do not fit the dtype that was asked for.
    OutOfRange,
    /// The output exists and replacing it was not allowed.
    Exists,
    /// The caller cancelled the work.
    Cancelled,
}

impl ErrorKind {
    /// Its name in JSON, such as `not-found`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Io => "io",
            Self::NotFound => "not-found",
            Self::Truncated => "truncated",
            Self::Malformed => "malformed",
            Self::Unsupported => "unsupported",
            Self::Limit => "limit",
            Self::Invalid => "invalid",
            Self::OutOfRange => "out-of-range",
            Self::Exists => "exists",
            Self::Cancelled => "cancelled",
        }
    }
}

/// An error that names the file, the tensor, the cause and the way out, as far as they are known.
#[derive(thiserror::Error)]
#[error(transparent)]
pub struct Error(Box<Details>);

#[derive(Debug, thiserror::Error)]
struct Details {
    kind: ErrorKind,
    message: String,
    file: Option<String>,
    tensor: Option<String>,
    help: Option<String>,
    source: Option<Box<dyn std::error::Error + Send + Sync>>,
}

impl Error {
    /// An error with its cause, written in lower case and without a full stop.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Box::new(Details {
            kind,
            message: message.into(),
            file: None,
            tensor: None,
            help: None,
            source: None,
        }))
    }

    /// An [`ErrorKind::Malformed`].
    pub fn malformed(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Malformed, message)
    }

    /// An [`ErrorKind::Unsupported`].
    pub fn unsupported(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Unsupported, message)
    }

    /// An [`ErrorKind::Invalid`].
    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    /// An [`ErrorKind::NotFound`].
    pub fn not_found(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::NotFound, message)
    }

    /// An [`ErrorKind::Truncated`]; `detail` says where the file ends, or what is missing.
    pub fn truncated(detail: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Truncated, format!("the file is truncated: {detail}"))
            .with_help("the download or copy was probably cut short; fetch the file again")
    }

    /// Names the file, unless one is named already.
    #[must_use]
    pub fn in_file(mut self, file: impl fmt::Display) -> Self {
        self.0.file.get_or_insert_with(|| file.to_string());
        self
    }

    /// Names the tensor, unless one is named already.
    #[must_use]
    pub fn in_tensor(mut self, name: &str) -> Self {
        self.0.tensor.get_or_insert_with(|| name.to_owned());
        self
    }

    /// Says what to do about it.
    #[must_use]
    pub fn with_help(mut self, help: impl Into<String>) -> Self {
        self.0.help = Some(help.into());
        self
    }

    /// Keeps the error that led to this one, for [`source`](std::error::Error::source).
    #[must_use]
    pub fn with_source(mut self, source: impl std::error::Error + Send + Sync + 'static) -> Self {
        self.0.source = Some(Box::new(source));
        self
    }

    /// Puts its cause and its help in other words.
    #[must_use]
    pub fn reworded(mut self, reword: impl Fn(&str) -> String) -> Self {
        self.0.message = reword(&self.0.message);
        self.0.help = self.0.help.as_deref().map(reword);
        self
    }

    /// What kind of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The cause alone.
    pub fn message(&self) -> &str {
        &self.0.message
    }

    /// The file concerned.
    pub fn file(&self) -> Option<&str> {
        self.0.file.as_deref()
    }

    /// The tensor concerned.
    pub fn tensor(&self) -> Option<&str> {
        self.0.tensor.as_deref()
    }

    /// The way out. It names an option by its place in `tensorferry::ConvertOptions`, as in
    /// `options.dtype = f16` or `options.writer.overwrite`.
    pub fn help(&self) -> Option<&str> {
        self.0.help.as_deref()
    }
}

/// Safe to print: control characters that came from a file are escaped.
impl fmt::Display for Details {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lines = |text: &str| text.lines().map(printable).collect::<Vec<_>>().join("\n  ");
        if let Some(file) = &self.file {
            write!(f, "{}: ", printable(file))?;
        }
        if let Some(tensor) = &self.tensor {
            write!(f, "tensor `{}`: ", printable(tensor))?;
        }
        f.write_str(&lines(&self.message))?;
        if let Some(help) = &self.help {
            write!(f, "\n  help: {}", lines(help))?;
        }
        Ok(())
    }
}

// `fn main() -> Result<()>` prints this, so it reads as the message does.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind())
    }
}

/// Unwraps an [`Error`] that travelled through [`io::Read`].
impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        error.downcast::<Self>().unwrap_or_else(|error| {
            match error.kind() {
                io::ErrorKind::UnexpectedEof => Self::truncated("it ends earlier than its content"),
                io::ErrorKind::NotFound => Self::not_found("no such file or folder"),
                io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
                    Self::new(ErrorKind::Io, error.to_string())
                        .with_help("free some space, or write to another disk")
                }
                _ => Self::new(ErrorKind::Io, error.to_string()),
            }
            .with_source(error)
        })
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::other(error)
    }
}

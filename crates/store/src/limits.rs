//! Bounds on what a file from a stranger may make a reader do.

use std::str::FromStr;

use crate::{Error, ErrorKind, Result};

/// One of the [`Limits`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Limit {
    /// Bytes of header, names, metadata or text that one file or recipe may put in memory. 256 MiB.
    HeaderBytes,
    /// Tensors in one checkpoint. 2,000,000.
    Tensors,
    /// Levels of nesting in a pickle, a metadata array or a recipe. 100.
    Depth,
    /// Values that a pickle may build and memoize. 16,000,000.
    PickleValues,
    /// Values visited while following a pickle's shared references. 32,000,000.
    References,
    /// Bytes by which stride-0 views, repeated views and fills may exceed 64 times their source. 1 GiB.
    Expansion,
    /// Bytes by which compressed data may exceed 64 times its compressed size. 1 GiB.
    Inflation,
    /// Steps that one recipe expression or name pattern may take. 1,000,000.
    Expression,
}

/// Name and default, in the order of [`Limit::ALL`].
const TABLE: [(&str, u64); 8] = [
    ("header-bytes", 256 << 20),
    ("tensors", 2_000_000),
    ("depth", 100),
    ("pickle-values", 16_000_000),
    ("references", 32_000_000),
    ("expansion", 1 << 30),
    ("inflation", 1 << 30),
    ("expression", 1_000_000),
];

impl Limit {
    /// Every limit.
    pub const ALL: &[Self] = &[
        Self::HeaderBytes,
        Self::Tensors,
        Self::Depth,
        Self::PickleValues,
        Self::References,
        Self::Expansion,
        Self::Inflation,
        Self::Expression,
    ];

    /// The name that errors and `--limit` use.
    pub fn name(self) -> &'static str {
        TABLE[self as usize].0
    }
}

impl FromStr for Limit {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::ALL.iter().copied().find(|limit| limit.name() == name).ok_or_else(|| {
            Error::invalid(format!("there is no limit `{name}`"))
                .with_help(format!("the limits are {}", TABLE.map(|row| row.0).join(", ")))
        })
    }
}

/// The value of each [`Limit`]. The defaults are well above real models.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Limits([u64; TABLE.len()]);

impl Default for Limits {
    fn default() -> Self {
        Self(TABLE.map(|row| row.1))
    }
}

impl Limits {
    /// The value of `limit`.
    pub fn get(&self, limit: Limit) -> u64 {
        self.0[limit as usize]
    }

    /// Changes one limit.
    #[must_use]
    pub fn with(mut self, limit: Limit, value: u64) -> Self {
        self.0[limit as usize] = value;
        self
    }

    /// Fails, naming the limit, if `amount` is past it.
    pub fn check(&self, limit: Limit, amount: u64) -> Result<()> {
        let (name, most) = (limit.name(), self.get(limit));
        if amount <= most {
            return Ok(());
        }
        Err(Error::new(ErrorKind::Limit, format!("{amount} exceeds the `{name}` limit of {most}"))
            .with_help(format!(
                "if you trust the file, raise it with `options.opener.limits = {name}=N`"
            )))
    }

    /// Checks [`Limit::Expansion`] or [`Limit::Inflation`] for `stored` bytes that become `produced` bytes.
    #[doc(hidden)]
    pub fn check_growth(&self, limit: Limit, stored: u64, produced: u64) -> Result<()> {
        self.check(limit, produced.saturating_sub(stored.saturating_mul(64)))
    }
}

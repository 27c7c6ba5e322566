//! `hf://` addresses.

use std::fmt;
use std::str::FromStr;

use tensorferry_store::{Error, Folder, Result};

/// A model on the Hub, or a file or folder in one: `hf://org/name[@revision][/path]`.
///
/// A revision is a branch, a tag or a commit. A slash in it is written `%2F`, except in `refs/pr/N` and
/// `refs/convert/NAME`.
///
/// ```
/// let address: tensorferry_hub::Address = "hf://org/name@refs/pr/3/unet/model.bin".parse()?;
/// assert_eq!(address.path(), Some("unet/model.bin"));
/// # Ok::<(), tensorferry_hub::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Address {
    /// `org/name`.
    pub(crate) repo: String,
    revision: Option<String>,
    path: Option<String>,
}

impl Address {
    /// The file or sub-folder that follows the model's name, if one does.
    pub fn path(&self) -> Option<&str> {
        self.path.as_deref()
    }

    pub(crate) fn revision(&self) -> &str {
        self.revision.as_deref().unwrap_or("main")
    }

    /// The address without its path.
    pub(crate) fn top(&self) -> Self {
        Self { path: None, ..self.clone() }
    }
}

impl FromStr for Address {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        parse(text).map_err(|problem| {
            Error::invalid(problem)
                .in_file(text)
                .with_help("write it as `hf://org/name[@revision][/path]`")
        })
    }
}

fn parse(text: &str) -> Result<Address, &'static str> {
    let rest = text.strip_prefix("hf://").ok_or("the address does not begin with `hf://`")?;
    let (org, rest) =
        rest.trim_end_matches('/').split_once('/').ok_or("it lacks the owner or the name")?;
    if ["datasets", "spaces"].contains(&org) {
        return Err("only models can be read, not data sets or Spaces");
    }
    let (name, rest) = rest.split_at(rest.find(['@', '/']).unwrap_or(rest.len()));
    let is_name = |name: &str| {
        name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
            && name.bytes().any(|byte| byte != b'.')
    };
    if !is_name(org) || !is_name(name) {
        return Err("an owner or a name is made of letters, digits, `-`, `_` and `.`");
    }

    let (revision, rest) = match rest.strip_prefix('@') {
        Some(rest) => {
            let slashes = if rest.starts_with("refs/pr/") || rest.starts_with("refs/convert/") {
                2
            } else {
                0
            };
            let end = rest.match_indices('/').nth(slashes).map_or(rest.len(), |(at, _)| at);
            (Some(rest[..end].replace("%2F", "/").replace("%2f", "/")), &rest[end..])
        }
        None => (None, rest),
    };
    let path = rest.strip_prefix('/').map(str::to_owned);
    // Both become paths in the cache.
    if revision.iter().chain(&path).any(|part| <dyn Folder>::check_path(part).is_err()) {
        return Err("the revision or the path is empty, or leads outside the model");
    }
    Ok(Address { repo: format!("{org}/{name}"), revision, path })
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "hf://{}", self.repo)?;
        if let Some(revision) = &self.revision {
            write!(f, "@{}", revision.replace('/', "%2F"))?;
        }
        self.path.iter().try_for_each(|path| write!(f, "/{path}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn splits_the_revision_from_the_path() {
        let cases = [
            ("hf://a/b.c/", "main", None),
            ("hf://a/b/x/y@z é.bin", "main", Some("x/y@z é.bin")),
            ("hf://a/b@v1.0/x", "v1.0", Some("x")),
            ("hf://a/b@refs/pr/12", "refs/pr/12", None),
            ("hf://a/b@refs/pr/12/x/y", "refs/pr/12", Some("x/y")),
            ("hf://a/b@team%2Ffix/x", "team/fix", Some("x")),
        ];
        for (text, revision, path) in cases {
            let address: Address = text.parse().unwrap();
            assert_eq!((address.revision(), address.path()), (revision, path));
            assert_eq!(address.to_string().parse::<Address>().unwrap(), address);
        }
    }

    #[test]
    fn refuses_what_names_no_model_or_leaves_it() {
        let rests =
            ["", "gpt2", "a//b", "../b", "a/b?x", "a/b@", "a/b@..%2Fx", "a/b/../c", "datasets/a/b"];
        for rest in rests {
            assert!(format!("hf://{rest}").parse::<Address>().is_err(), "{rest}");
        }
        assert!("a/b".parse::<Address>().is_err());
    }
}

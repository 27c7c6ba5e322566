//! Addresses of models: `hf://`, and the URLs of their pages.

use std::fmt;
use std::str::FromStr;

use percent_encoding::percent_decode_str;
use tensorferry_store::{Error, Folder, Result};

/// The Hub's own hosts. Whichever of them an address names, requests go to the endpoint.
const HOSTS: [&str; 3] = ["huggingface.co", "www.huggingface.co", "hf.co"];
/// The pages that show a file or a folder, as in `org/name/blob/main/config.json`.
const VIEWS: [&str; 5] = ["tree", "blob", "resolve", "raw", "blame"];
/// What else lives on the Hub.
const OTHER_KINDS: [&str; 7] =
    ["datasets", "spaces", "kernels", "buckets", "papers", "collections", "docs"];

/// A model on the Hub, or a file or folder in one: `hf://[models/]org/name[@revision][/path]`, or
/// the URL of its page on huggingface.co.
///
/// A revision is a branch, a tag or a commit. A slash in it is written `%2F`, except in `refs/pr/N`
/// and `refs/convert/NAME`.
///
/// ```
/// # use tensorferry_hub::Address;
/// let address: Address = "hf://org/name@refs/pr/3/unet/model.bin".parse()?;
/// assert_eq!(address.path(), Some("unet/model.bin"));
///
/// let pasted: Address = "https://huggingface.co/org/name/tree/v2/unet".parse()?;
/// assert_eq!(pasted.to_string(), "hf://org/name@v2/unet");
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
    /// The model's name, without its owner.
    pub fn name(&self) -> &str {
        self.repo.rsplit('/').next().unwrap_or_default()
    }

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

    /// Parses `text`, which may be a URL at `endpoint` as well as at the Hub's own hosts.
    pub(crate) fn parse(text: &str, endpoint: Option<&str>) -> Result<Self> {
        let parsed = match text.strip_prefix("hf://") {
            Some(rest) => parse_hf(rest),
            None => parse_url(text, endpoint),
        };
        parsed.map_err(|problem| {
            Error::invalid(problem)
                .in_file(text)
                .with_help("write it as `hf://org/name[@revision][/path]`")
        })
    }
}

impl FromStr for Address {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::parse(text, None)
    }
}

type Problem = &'static str;

/// Parses what follows `hf://`.
fn parse_hf(text: &str) -> Result<Address, Problem> {
    let (repo, rest) = split_repo(text)?;
    match rest.strip_prefix('@') {
        Some(rest) => {
            let (revision, path) = split_revision(rest);
            checked(repo, Some(decode(revision)?), path.to_owned())
        }
        None => checked(repo, None, rest.strip_prefix('/').unwrap_or(rest).to_owned()),
    }
}

fn parse_url(text: &str, endpoint: Option<&str>) -> Result<Address, Problem> {
    let url = without_scheme(text).split(['?', '#']).next().unwrap_or_default();
    let after = |site: &str| {
        let (start, rest) = url.split_at_checked(site.len())?;
        rest.strip_prefix('/').filter(|_| start.eq_ignore_ascii_case(site))
    };
    let endpoint = endpoint.map(|url| without_scheme(url).trim_end_matches('/'));
    let page = endpoint.into_iter().chain(HOSTS).find_map(after);
    let page = page.ok_or("it is not a model's address on huggingface.co or at `HF_ENDPOINT`")?;

    let (repo, rest) = split_repo(page)?;
    let rest = rest.trim_start_matches('/');
    let (view, rest) = rest.split_once('/').unwrap_or((rest, ""));
    if !view.is_empty() && !VIEWS.contains(&view) {
        return Err("the page is not that of a model, or of a file or folder in one");
    }
    if rest.is_empty() {
        return checked(repo, None, String::new());
    }
    let (revision, path) = split_revision(rest);
    checked(repo, Some(decode(revision)?), decode(path)?)
}

fn without_scheme(url: &str) -> &str {
    match url.split_once("://") {
        Some((scheme, rest)) if ["http", "https"].contains(&&*scheme.to_lowercase()) => rest,
        _ => url,
    }
}

/// Splits `[models/]org/name` from the start.
fn split_repo(text: &str) -> Result<(String, &str), Problem> {
    let text = text.strip_prefix("models/").unwrap_or(text).trim_end_matches('/');
    let (org, rest) = text.split_once('/').ok_or("it lacks the owner or the name")?;
    if OTHER_KINDS.contains(&org) {
        return Err("only models can be read, not data sets, Spaces or the like");
    }
    let (name, rest) = rest.split_at(rest.find(['@', '/']).unwrap_or(rest.len()));
    let is_name = |name: &str| {
        name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
            && name.bytes().any(|byte| byte != b'.')
    };
    if !is_name(org) || !is_name(name) {
        return Err("an owner or a name is made of letters, digits, `-`, `_` and `.`");
    }
    Ok((format!("{org}/{name}"), rest))
}

/// Splits `revision[/path]`.
fn split_revision(text: &str) -> (&str, &str) {
    let is_special = text.starts_with("refs/pr/") || text.starts_with("refs/convert/");
    match text.match_indices('/').nth(if is_special { 2 } else { 0 }) {
        Some((at, _)) => (&text[..at], &text[at + 1..]),
        None => (text, ""),
    }
}

fn decode(text: &str) -> Result<String, Problem> {
    match percent_decode_str(text).decode_utf8() {
        Ok(text) => Ok(text.into_owned()),
        Err(_) => Err("its percent signs do not stand for UTF-8"),
    }
}

fn checked(repo: String, revision: Option<String>, path: String) -> Result<Address, Problem> {
    let path = Some(path).filter(|path| !path.is_empty());
    // Both become paths in the cache.
    if revision.iter().chain(&path).any(|part| <dyn Folder>::check_path(part).is_err()) {
        return Err("the revision or the path is empty, or leads outside the model");
    }
    Ok(Address { repo, revision, path })
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "hf://{}", self.repo)?;
        if let Some(revision) = &self.revision {
            write!(f, "@{}", revision.replace('%', "%25").replace('/', "%2F"))?;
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
            ("hf://a/b@50%25/x%20y", "50%", Some("x%20y")),
            ("hf://models/a/b", "main", None),
            ("hf://models/a/b@v1/x", "v1", Some("x")),
            ("https://huggingface.co/a/b?library=transformers#use", "main", None),
            ("huggingface.co/a/b/tree", "main", None),
            ("HTTPS://HF.co/models/a/b/tree/v1/", "v1", None),
            ("https://huggingface.co/a/b/tree/refs%2Fpr%2F3/x", "refs/pr/3", Some("x")),
            ("https://huggingface.co/a/b/blob/refs/pr/3/x/y", "refs/pr/3", Some("x/y")),
            ("https://hf.co/a/b/resolve/main/%C3%A9%20x?download=true", "main", Some("é x")),
        ];
        for (text, revision, path) in cases {
            let address: Address = text.parse().unwrap();
            assert_eq!(address.repo.get(..3), Some("a/b"));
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
        let others = [
            "a/b",
            "hf://models/a",
            "https://huggingface.co/a",
            "https://huggingface.co/a/b/discussions/3",
            "https://huggingface.co/a/b/blob/main/%2E%2E/c",
            "https://huggingface.co/spaces/a/b",
            "https://huggingface.co.test/a/b",
        ];
        for text in others {
            assert!(text.parse::<Address>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_mirrors_pages_are_addresses_too() {
        let address = Address::parse("http://m.test/hf/a/b/tree/v1", Some("https://m.test/hf/"));
        assert_eq!(address.unwrap().to_string(), "hf://a/b@v1");
    }
}

//! Asking the Hub which commit a revision stands for, and which files that has.
//!
//! As in huggingface_hub, the files come from the commit's tree, page by page. The model's
//! description names them too, but may leave some out, so it serves only where a mirror has no
//! trees.

use std::collections::BTreeSet;

use serde::Deserialize;
use tensorferry_store::{Error, ErrorKind, Result, json};

use crate::Address;
use crate::cache::is_hash;
use crate::http::{Client, Fault, url};

/// The Hub puts a thousand entries on a page.
const MOST_PAGES: usize = 1000;

pub(crate) struct Listing {
    pub(crate) commit: String,
    pub(crate) paths: BTreeSet<String>,
}

/// The answer to `/api/models/{repo}/revision/{revision}`.
#[derive(Deserialize)]
struct Description {
    sha: String,
    siblings: Option<Vec<Sibling>>,
}

#[derive(Deserialize)]
struct Sibling {
    rfilename: String,
}

/// An entry in the answer to `/api/models/{repo}/tree/{commit}`.
#[derive(Deserialize)]
struct Entry {
    r#type: String,
    path: String,
}

impl Listing {
    pub(crate) fn fetch(client: &Client, address: &Address) -> Result<Self> {
        let (repo, revision) = (&address.repo, url::escape(address.revision()));
        let page = client.page(&client.url(&format!("api/models/{repo}/revision/{revision}"))?)?;
        let Description { sha: commit, siblings } = match json::parse::<Description>(&page.text) {
            Ok(description) if is_hash(&description.sha) => description,
            _ => return Err(not_a_model()),
        };
        let paths = match (tree(client, repo, &commit)?, siblings) {
            (Some(paths), _) => paths,
            (None, Some(siblings)) => siblings.into_iter().map(|file| file.rfilename).collect(),
            (None, None) => return Err(not_a_model()),
        };
        Ok(Self { commit, paths })
    }
}

/// The paths of all the files, or `None` if the server has no trees.
fn tree(client: &Client, repo: &str, commit: &str) -> Result<Option<BTreeSet<String>>> {
    let mut url = client.url(&format!("api/models/{repo}/tree/{commit}?recursive=true"))?;
    let mut paths = BTreeSet::new();
    for number in 0..MOST_PAGES {
        let page = match client.page(&url) {
            Err(Fault::Refused(_)) if number == 0 => return Ok(None),
            page => page?,
        };
        let entries = match json::parse::<Vec<Entry>>(&page.text) {
            Ok(entries) => entries,
            Err(_) if number == 0 => return Ok(None),
            Err(_) => return Err(not_a_model()),
        };
        paths.extend(entries.into_iter().filter(|it| it.r#type == "file").map(|file| file.path));
        match page.next {
            Some(next) => url = next,
            None => return Ok(Some(paths)),
        }
    }
    Err(Error::new(ErrorKind::Limit, format!("its list of files has over {MOST_PAGES} pages"))
        .with_help("download the files that you need, and read them from disk"))
}

fn not_a_model() -> Error {
    Error::malformed("the server's answer does not describe a model")
        .with_help("check `HF_ENDPOINT`, and whether a proxy or a login page is in the way")
}

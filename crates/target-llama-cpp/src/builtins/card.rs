//! The built-in `model-card`: what the YAML at the top of a model's `README.md` says of it, under
//! GGUF's `general.` keys. The fields are those of the Hugging Face Hub.

use indexmap::IndexSet;
use serde_json::Value as Json;
use serde_saphyr::DuplicateKeyPolicy;
use tensorferry_remap::{Built, Call};

use tensorferry_store::{Error, Metadata, Notice, Result};

const FILE: &str = "README.md";

/// Each key of GGUF's with the card's fields for it.
const TEXTS: [(&str, &[&str]); 4] = [
    ("general.author", &["model_creator", "author"]),
    ("general.license", &["license"]),
    ("general.license.name", &["license_name"]),
    ("general.license.link", &["license_link"]),
];
const LISTS: [(&str, &[&str]); 2] = [
    ("general.tags", &["tags", "pipeline_tag"]),
    ("general.languages", &["language", "languages"]),
];
/// Likewise, for lists of the Hub's repositories, with the address that those are under.
const REPOSITORIES: [(&str, &str, &str); 2] = [
    ("general.base_model", "base_model", "https://huggingface.co"),
    ("general.dataset", "datasets", "https://huggingface.co/datasets"),
];

pub(super) fn model_card(call: &Call<'_>) -> Result<Built> {
    let mut built = Built::default();
    let Some(folder) = &call.input.folder else { return Ok(built) };
    let Some(file) = folder.open(FILE)? else { return Ok(built) };
    match file.read_text(call.limits).and_then(|text| front_matter(&text)) {
        Ok(card) => {
            describe(&card, &mut built.metadata);
            if let Some(name) = words(&card, &["model_name"]).pop() {
                built.values.insert("name", last_part(&name));
            }
        }
        // The model is none the worse for it.
        Err(error) => {
            let (file, cause) = (file.name(), error.message());
            let message = format!("left out the licence and tags that {file} may state: {cause}");
            built.notices.push(Notice::warning(message).with_code("model-card-unreadable"));
        }
    }
    Ok(built)
}

/// The YAML between the first two lines of `---`, if the page begins with one.
fn front_matter(page: &str) -> Result<Json> {
    let is_fence = |line: &&str| line.trim_end() == "---";
    let page = page.replace("\r\n", "\n");
    let mut lines = page.trim_start().split(['\n', '\r']).peekable();
    if !lines.next().is_some_and(|first| is_fence(&first)) {
        return Ok(Json::Null);
    }
    // Some tools put a fence before a card that has one.
    while lines.next_if(is_fence).is_some() {}
    // The blank line stands for the fence, so that an error has the page's line number.
    let yaml: Vec<&str> = [""].into_iter().chain(lines.take_while(|l| !is_fence(l))).collect();
    let options = serde_saphyr::options! {
        // `no` is Norwegian.
        strict_booleans: true,
        duplicate_keys: DuplicateKeyPolicy::LastWins,
        with_snippet: false,
    };
    serde_saphyr::from_str_with_options(&yaml.join("\n"), options)
        .map_err(|error| Error::malformed(format!("its YAML is damaged: {error}")))
}

fn describe(card: &Json, metadata: &mut Metadata) {
    for (key, fields) in TEXTS {
        let words = words(card, fields);
        if !words.is_empty() {
            metadata.insert(key, words.join(", "));
        }
    }
    for (key, fields) in LISTS {
        let words = words(card, fields);
        if !words.is_empty() {
            metadata.insert(key, words);
        }
    }
    for (key, field, site) in REPOSITORIES {
        let ids = words(card, &[field]);
        if !ids.is_empty() {
            metadata.insert(format!("{key}.count"), ids.len() as u32);
        }
        for (index, id) in ids.iter().enumerate() {
            describe_repository(&format!("{key}.{index}"), id, site, metadata);
        }
    }
}

fn describe_repository(key: &str, id: &str, site: &str, metadata: &mut Metadata) {
    // An address may be signed in its query, or have a password before its host.
    let id = id.split(['?', '#']).next().unwrap_or(id).trim_end_matches('/');
    metadata.insert(format!("{key}.name"), last_part(id));
    if id.starts_with("https://") && !id.contains('@') {
        metadata.insert(format!("{key}.repo_url"), id);
    } else if let [owner, _] = id.split('/').collect::<Vec<_>>()[..]
        && owner.starts_with(char::is_alphanumeric)
        && !id.contains([':', '\\'])
    {
        metadata.insert(format!("{key}.organization"), owner);
        metadata.insert(format!("{key}.repo_url"), format!("{site}/{id}"));
    }
}

/// A trainer writes the local path that it was given, of which only the end is for others to see.
fn last_part(path: &str) -> &str {
    path.rsplit(['/', '\\']).find(|part| !part.is_empty()).unwrap_or(path)
}

/// The values of these fields, once each. A field may hold one or a list.
fn words(card: &Json, fields: &[&str]) -> Vec<String> {
    let mut words = IndexSet::new();
    for field in fields {
        let values = match &card[field] {
            Json::Array(values) => values.as_slice(),
            value => std::slice::from_ref(value),
        };
        for value in values {
            match value {
                Json::String(text) if !text.is_empty() => words.insert(text.clone()),
                Json::Number(_) | Json::Bool(_) => words.insert(value.to_string()),
                _ => continue,
            };
        }
    }
    words.into_iter().collect()
}

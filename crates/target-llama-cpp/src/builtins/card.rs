//! The built-in `model-card`: what the YAML at the top of a model's `README.md` says of it, under
//! GGUF's `general.` keys. The fields are those of the Hugging Face Hub.

use tensorferry_remap::{Built, Call};
use tensorferry_store::{Metadata, Notice, Result};
use tensorferry_target::card::{self, Card, last_part};

/// How the `general.` keys begin that hold for whatever is made from a model, or tell how to run it.
const INHERITED: [&str; 8] = [
    "architecture",
    "type",
    "license",
    "file_type",
    "quantization_version",
    "alignment",
    "size_label",
    "sampling",
];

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
const REPOSITORIES: [(&str, &[&str], &str); 2] = [
    ("general.base_model", &["base_model", card::LOCAL_BASE], "https://huggingface.co"),
    ("general.dataset", &["datasets"], "https://huggingface.co/datasets"),
];

pub(super) fn model_card(call: &Call<'_>) -> Result<Built> {
    let mut built = Built::default();
    let Some(folder) = &call.input.folder else { return Ok(built) };
    match Card::read(&**folder, call.limits) {
        Ok(card) => {
            describe(&card, &mut built.metadata);
            if let Some(name) = card.words(&["model_name"]).pop() {
                built.values.insert("name", last_part(&name));
            }
        }
        // The model is none the worse for it.
        Err(error) => {
            let (file, cause) = (error.file().unwrap_or(card::FILE), error.message());
            let message = format!("left out the licence and tags that {file} may state: {cause}");
            built.notices.push(Notice::warning(message).with_code("model-card-unreadable"));
        }
    }
    Ok(built)
}

/// Has a GGUF's keys say what `card` does, and no longer what they did of another model.
pub fn restate(metadata: &mut Metadata, card: &Card) {
    if metadata.get(crate::ARCHITECTURE).is_none() {
        return;
    }
    let keys: Vec<String> = metadata.iter().map(|(key, _)| key.to_owned()).collect();
    for key in keys {
        if key
            .strip_prefix("general.")
            .is_some_and(|rest| !INHERITED.iter().any(|it| rest.starts_with(it)))
        {
            metadata.remove(&key);
        }
    }
    if let Some(name) = card.words(&["model_name"]).pop() {
        metadata.insert("general.name", name);
    }
    describe(card, metadata);
}

fn describe(card: &Card, metadata: &mut Metadata) {
    for (key, fields) in TEXTS {
        let words = card.words(fields);
        if !words.is_empty() {
            metadata.insert(key, words.join(", "));
        }
    }
    for (key, fields) in LISTS {
        let words = card.words(fields);
        if !words.is_empty() {
            metadata.insert(key, words);
        }
    }
    for (key, fields, site) in REPOSITORIES {
        let ids = card.words(fields);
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

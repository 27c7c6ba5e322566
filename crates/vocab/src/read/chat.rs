//! Chat templates, from each place where transformers has kept them.

use std::collections::BTreeMap;

use serde_json::Value;

use super::config::{self, Configs};
use crate::store::{Folder, Limits, Metadata};
use crate::{Error, Result, keys};

pub(crate) const JINJA: &str = "chat_template.jinja";
pub(crate) const JSON: &str = "chat_template.json";
pub(crate) const NAMED_FOLDER: &str = "additional_chat_templates";

pub(crate) fn read(folder: &dyn Folder, configs: &Configs, limits: &Limits) -> Result<Metadata> {
    let mut templates = from_files(folder, limits)?;
    if templates.is_empty() {
        let json = config::read_object(folder, JSON, limits)?;
        let (file, value) = match &json["chat_template"] {
            Value::Null => (config::TOKENIZER_CONFIG, &configs.tokenizer["chat_template"]),
            value => (JSON, value),
        };
        templates = from_value(value).ok_or_else(|| {
            Error::malformed("`chat_template` is neither a template nor a list of named ones")
                .in_file(format_args!("{}/{file}", folder.name()))
        })?;
    }

    let mut metadata = Metadata::new();
    if let Some(template) = templates.remove("default") {
        metadata.insert(keys::CHAT_TEMPLATE, template);
    }
    let mut names = Vec::new();
    for (name, template) in templates {
        let name = name.replace(|c: char| !c.is_ascii_alphanumeric(), "_");
        if metadata.insert(format!("{}.{name}", keys::CHAT_TEMPLATE), template).is_some() {
            return Err(Error::unsupported(format!(
                "two chat templates would be `{name}` in GGUF"
            ))
            .with_help("give them names that differ in a letter or digit"));
        }
        names.push(name);
    }
    if !names.is_empty() {
        metadata.insert(keys::CHAT_TEMPLATE_NAMES, names);
    }
    Ok(metadata)
}

fn from_files(folder: &dyn Folder, limits: &Limits) -> Result<BTreeMap<String, String>> {
    let files = folder.list(NAMED_FOLDER)?;
    let named = files
        .iter()
        .filter_map(|file| Some((file.strip_suffix(".jinja")?, format!("{NAMED_FOLDER}/{file}"))));
    let mut templates = BTreeMap::new();
    for (name, path) in named.chain([("default", JINJA.to_owned())]) {
        if let Some(source) = folder.open(&path)? {
            // Python reads text with universal newlines.
            let text = source.read_text(limits)?.replace("\r\n", "\n").replace('\r', "\n");
            templates.insert(name.to_owned(), text);
        }
    }
    Ok(templates)
}

fn from_value(value: &Value) -> Option<BTreeMap<String, String>> {
    let entry =
        |name: &str, template: &Value| Some((name.to_owned(), template.as_str()?.to_owned()));
    match value {
        Value::Null => Some(BTreeMap::new()),
        Value::Array(list) => {
            list.iter().map(|item| entry(item["name"].as_str()?, &item["template"])).collect()
        }
        Value::Object(map) => map.iter().map(|(name, template)| entry(name, template)).collect(),
        template => Some([entry("default", template)?].into()),
    }
}

//! Model cards: a `README.md` whose YAML says what a model is, in the Hugging Face Hub's fields.

use std::path::Path;

use indexmap::IndexSet;
use serde_json::Value as Json;
use serde_saphyr::DuplicateKeyPolicy;
use tensorferry_store::text::{printable, printable_json};
use tensorferry_store::{Error, Folder, Limits, Result};

/// The card's file.
pub const FILE: &str = "README.md";
/// The fields that state the terms of use, which whatever is made from a model inherits.
pub const LICENCE: [&str; 3] = ["license", "license_name", "license_link"];
/// Our field for a base that has no known address, since the Hub refuses such a `base_model`.
pub const LOCAL_BASE: &str = "base_model_name";

/// Our field for the title of the card that the base has, or that its own base has.
pub const BASE_TITLE: &str = "base_model_title";

/// A card's fields.
#[derive(Clone, Debug, Default)]
pub struct Card {
    fields: Json,
    title: Option<String>,
}

/// A model that another was made from.
#[derive(Clone, Debug)]
pub struct Parent {
    /// Its `org/name` on the Hub, if that is known.
    pub id: Option<String>,
    /// What it is called otherwise.
    pub name: String,
}

impl Parent {
    /// What a card's text calls it.
    pub fn markdown(&self) -> String {
        escaped(self.id.as_deref().unwrap_or(&self.name))
    }
}

impl Card {
    /// The card in `folder`, which has no fields if there is none.
    pub fn read(folder: &dyn Folder, limits: &Limits) -> Result<Self> {
        let Some(file) = folder.open(FILE)? else { return Ok(Self::default()) };
        let in_file = |error: Error| error.in_file(file.name());
        let page = file.read_text(limits).map_err(in_file)?;
        let title = page
            .split(['\n', '\r'])
            .find_map(|line| line.strip_prefix("# "))
            .map(|it| it.trim().to_owned());
        Ok(Self { fields: front_matter(&page).map_err(in_file)?, title })
    }

    /// The title of the earliest card in its line of descent.
    pub fn first_title(&self) -> Option<String> {
        self.words(&[BASE_TITLE]).pop().or(self.title.clone())
    }

    /// Gives a field these values, unless there are none.
    pub fn set(&mut self, field: &str, mut values: Vec<String>) {
        let is_list = ["tags", "language", "datasets"].contains(&field);
        match values.len() {
            0 => {}
            1 if !is_list => self.fields[field] = values.remove(0).into(),
            _ => self.fields[field] = values.into(),
        }
    }

    /// Names the models that this one was made from, by their ids on the Hub or else by their names.
    pub fn set_parents(&mut self, parents: &[Parent], relation: &str) {
        let ids: Vec<String> = parents.iter().filter_map(|it| it.id.clone()).collect();
        if !ids.is_empty() {
            self.set("base_model", ids);
            self.set("base_model_relation", vec![relation.to_owned()]);
        }
        let local = parents.iter().filter(|it| it.id.is_none());
        self.set(LOCAL_BASE, local.map(|it| it.name.clone()).collect());
    }

    /// The page with these fields, `body` after them, and the line that [`may_replace`] looks for.
    pub fn page(&self, body: &str) -> String {
        let mut page = "---\n".to_owned();
        for (field, value) in self.fields.as_object().into_iter().flatten() {
            // JSON is YAML too, and its quotes keep any text from being read as more.
            page += &format!("{field}: {}\n", printable_json(&value.to_string()));
        }
        page += &format!("---\n\n{body}\n");
        let seal = seal(&page);
        page + &seal
    }

    /// The values of these fields, once each. A field may hold one or a list.
    pub fn words(&self, fields: &[&str]) -> Vec<String> {
        let mut words = IndexSet::new();
        for field in fields {
            let values = match &self.fields[field] {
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
}

/// Whether a card can be written at `path` with nobody's work lost: nothing is there, or a
/// [page](Card::page) as we wrote it.
pub fn may_replace(path: &Path) -> bool {
    let is_sealed = |page: String| {
        let (text, last_line) = page.split_at(page.rfind("<!--").unwrap_or(0));
        last_line == seal(text)
    };
    !path.exists() || std::fs::read_to_string(path).is_ok_and(is_sealed)
}

fn seal(text: &str) -> String {
    let checksum = crc32fast::hash(text.as_bytes());
    format!("<!-- tensorferry may replace this card until it is edited: {checksum:08x} -->\n")
}

/// `text` as Markdown that shows just that.
pub fn escaped(text: &str) -> String {
    let mut markdown = String::new();
    for character in printable(text).chars() {
        if "\\`*_[]<>|&~#!$".contains(character) {
            markdown.push('\\');
        }
        markdown.push(character);
    }
    markdown
}

/// The `org/name` of a model on the Hub, if `path` is its address or a place in the Hub's cache.
pub fn hub_id(path: &str) -> Option<String> {
    let is_word = |word: &str| {
        let is_plain = |it: char| it.is_ascii_alphanumeric() || "-_.".contains(it);
        word.starts_with(|it: char| it.is_ascii_alphanumeric()) && word.chars().all(is_plain)
    };
    let cached = path.split(['/', '\\']).find_map(|folder| folder.strip_prefix("models--"));
    let (owner, name) =
        match (cached, path.strip_prefix("hf://").or(path.strip_prefix("https://huggingface.co/")))
        {
            (Some(folder), _) => folder.split_once("--")?,
            (None, Some(address)) => {
                let (owner, rest) = address.split_once('/')?;
                (owner, rest.split(['/', '@']).next()?)
            }
            (None, None) => return None,
        };
    Some(format!("{owner}/{name}")).filter(|_| is_word(owner) && is_word(name))
}

/// A trainer writes the local path that it was given, of which only the end is for others to see.
pub fn last_part(path: &str) -> &str {
    path.rsplit(['/', '\\']).find(|part| !part.is_empty()).unwrap_or(path)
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

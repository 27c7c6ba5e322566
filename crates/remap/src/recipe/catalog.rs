//! The recipes that are built in.

use std::collections::HashSet;
use std::sync::{Arc, OnceLock};

use tensorferry_store::text::nearest;
use tensorferry_store::{Error, Result};

use super::table::{Content, Document, Node};

/// Each one's name and text, sorted by name.
pub(super) const CATALOG: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/catalog.rs"));

/// The tree of the built-in recipe called `name`, without its parents and parts.
pub(super) fn tree(name: &str) -> Result<Arc<Node>> {
    // Most recipes have the same parents, so each is parsed once.
    static TREES: [OnceLock<Arc<Node>>; CATALOG.len()] = [const { OnceLock::new() }; CATALOG.len()];

    let Some(index) = CATALOG.iter().position(|(known, _)| *known == name) else {
        return Err(unknown(name));
    };
    if let Some(tree) = TREES[index].get() {
        return Ok(tree.clone());
    }
    let text = CATALOG[index].1.to_owned();
    let mut tree = Node::parse(&Arc::new(Document {
        name: name.to_owned(),
        text,
        path: None,
        built_in: true,
    }))?;
    let mut private = HashSet::new();
    find_private_names(&tree, &mut private);
    qualify(&mut tree, &private, &format!("_{}", name.replace(['-', '.'], "_")));
    Ok(TREES[index].get_or_init(|| Arc::new(tree)).clone())
}

/// There are too many recipes to list, so the error names the likeliest.
fn unknown(name: &str) -> Error {
    let error = Error::not_found(format!("there is no built-in recipe `{name}`"));
    let names = CATALOG.iter().map(|(known, _)| *known);
    match nearest(&name.to_lowercase(), names, 3)[..] {
        [first, second, third] => {
            error.with_help(format!("did you mean `{first}`, `{second}` or `{third}`?"))
        }
        _ => error,
    }
}

/// The names of the recipes that contain `text`, and of their descendants.
pub(super) fn containing(text: String) -> Vec<&'static str> {
    let (mut found, mut sought) = (Vec::new(), vec![text]);
    while let Some(text) = sought.pop() {
        for (name, recipe) in CATALOG.iter() {
            if !found.contains(name) && recipe.contains(&text) {
                found.push(*name);
                sought.push(format!("extends = \"{name}\""));
            }
        }
    }
    found
}

/// A variable that begins with `_` belongs to its file.
fn find_private_names(node: &Node, found: &mut HashSet<String>) {
    for entry in node.entries().unwrap_or_default() {
        if ["vars", "keys", "builtins"].contains(&entry.key.as_str()) {
            let declared = entry.value.entries().unwrap_or_default().iter();
            found
                .extend(declared.map(|name| name.key.clone()).filter(|name| name.starts_with('_')));
        } else {
            find_private_names(&entry.value, found);
        }
    }
}

/// Puts `prefix` before every use of a private name, so that no other file can meet it by chance.
fn qualify(node: &mut Node, private: &HashSet<String>, prefix: &str) {
    match &mut node.content {
        Content::Scalar(_) => {}
        Content::Text(text) => *text = qualified(text, private, prefix),
        Content::List(items) => items.iter_mut().for_each(|item| qualify(item, private, prefix)),
        Content::Table(entries) => {
            for entry in entries {
                entry.key = qualified(&entry.key, private, prefix);
                qualify(&mut entry.value, private, prefix);
            }
        }
    }
}

fn qualified(text: &str, private: &HashSet<String>, prefix: &str) -> String {
    let is_mark = |c: char| !crate::expr::is_word(c);
    let mut result = String::with_capacity(text.len());
    for piece in text.split_inclusive(is_mark) {
        let word = piece.trim_end_matches(is_mark);
        // After these it is a key of a table, or part of a tensor's name, as in `{m}_proj`.
        if private.contains(word) && !result.ends_with(['.', '}', '\'', '*']) {
            result += prefix;
        }
        result += piece;
    }
    result
}

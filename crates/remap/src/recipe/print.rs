//! Writing an expanded recipe as TOML.

use tensorferry_store::text::printable;

use super::builder::{Setting, key};
use super::layers::Expanded;
use super::table::{Content, Entry, Node};
use super::unused;
use crate::expr::Val;

/// A recipe that does the same, and has neither `extends` nor `use`.
pub(super) fn expanded(about: &str, recipe: &Expanded) -> String {
    let mut recipe = recipe.clone();
    if !recipe.outputs.is_empty() {
        // Each output has the rest already.
        recipe.top.retain(|key| ["to", "inputs"].contains(&key));
    }
    unused::prune(&mut recipe);

    let mut text = format!("format = 1\nabout = {}\n", Setting::from(about).0);
    section(&mut text, "", &recipe.top.entries());
    for (name, output) in &recipe.outputs {
        let mut entries = output.entries();
        entries.retain(|entry| !["inputs", "projector"].contains(&entry.key.as_str()));
        text += &format!("\n[outputs.{}]\n", key(name));
        section(&mut text, &format!("outputs.{}.", key(name)), &entries);
    }
    let reverse = recipe.reverse.entries();
    if !reverse.is_empty() {
        text += "\n[reverse]\n";
        section(&mut text, "reverse.", &reverse);
    }
    text
}

/// Plain values go first, since TOML would put them into the table that is above them.
fn section(text: &mut String, path: &str, entries: &[Entry]) {
    let has_header = |entry: &&Entry| match &entry.value.content {
        Content::Table(_) => true,
        _ => ["check", "cast", "group"].contains(&entry.key.as_str()),
    };
    for entry in entries.iter().filter(|entry| !has_header(entry)) {
        line(text, entry);
    }
    for entry in entries.iter().filter(has_header) {
        let path = format!("{path}{}", key(&entry.key));
        if let Content::Table(entries) = &entry.value.content {
            *text += &format!("\n[{path}]\n");
            entries.iter().for_each(|entry| line(text, entry));
            continue;
        }
        for item in entry.value.items().iter().filter(|item| !is_empty_group(item)) {
            let origin = printable(&item.place.document().name);
            *text += &format!("\n[[{path}]] # from {origin}\n");
            section(text, &format!("{path}."), item.entries().unwrap_or_default());
        }
    }
}

fn is_empty_group(item: &Node) -> bool {
    item.child("tensors").is_some_and(|rules| rules.entries().is_ok_and(<[Entry]>::is_empty))
}

fn line(text: &mut String, entry: &Entry) {
    *text += &format!("{} = {}\n", key(&entry.key), inline(&entry.value).0);
}

fn inline(node: &Node) -> Setting {
    match &node.content {
        Content::Text(text) => text.as_str().into(),
        Content::Scalar(Val::Float(number)) => (*number).into(),
        Content::Scalar(value) => Setting(value.to_string()),
        Content::List(items) => items.iter().map(inline).collect::<Vec<_>>().into(),
        Content::Table(entries) => {
            Setting::table(entries.iter().map(|entry| (&entry.key, inline(&entry.value))))
        }
    }
}

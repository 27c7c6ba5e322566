//! Variables that nothing reads. A user's own is usually misspelt, and gets a warning. An inherited
//! one is there for other recipes, and is left out of the expanded text.
//!
//! A variable counts as read if its name is a word in any of the recipe's text. That is generous,
//! but finds the names in patterns and in `rearrange` without parsing them again.

use std::collections::HashSet;
use std::sync::Arc;

use tensorferry_store::{Notice, Result};

use super::Recipe;
use super::layers::{Expanded, Layer};
use super::table::Entry;

/// Internal variables by which the built-in recipes of release 74849c2 added to a reversed config.
const CONFIG_TABLES: [&str; 4] = ["extra_config", "model_config", "decoder_config", "rope_config"];

impl Recipe {
    /// Fails if it expects a parent to read one of [`CONFIG_TABLES`], as a copy of such a recipe
    /// does. A warning is not enough there: the config would describe another model.
    pub(super) fn check_config_tables(&self) -> Result<()> {
        let Some(expanded) = &self.expanded else { return Ok(()) };
        let is_table = |entry: &Entry| CONFIG_TABLES.contains(&entry.key.as_str());
        if !expanded.inherits() || !expanded.reverse.table("vars").iter().any(is_table) {
            return Ok(());
        }
        let Some(table) = unread(expanded).into_iter().find(|entry| is_table(entry)) else {
            return Ok(());
        };
        let message = format!("nothing reads `{}`, so the config would lack its keys", table.key);
        Err(table.key_place.error(message, "make each an entry of `[keys]`, with a `back`"))
    }

    /// A warning for each unread variable of its own file.
    pub(crate) fn unused_variables(&self) -> Vec<Notice> {
        let Some(expanded) = self.expanded.as_ref().filter(|_| !self.document.built_in) else {
            return Vec::new();
        };
        let mut notices = Vec::new();
        for variable in unread(expanded) {
            if Arc::ptr_eq(variable.key_place.document(), &self.document) {
                let (place, name) = (variable.key_place.location(), &variable.key);
                let message = format!("{place}: nothing uses the variable `{name}`");
                notices.push(Notice::warning(message).with_code("unused-variable"));
            }
        }
        notices
    }
}

/// Removes the unread variables, then those that only they read, and so on.
pub(super) fn prune(recipe: &mut Expanded) {
    // Each round reads the whole recipe, and only a contrived one has a longer chain.
    for _ in 0..32 {
        let names: HashSet<String> = unread(recipe).iter().map(|entry| entry.key.clone()).collect();
        if names.is_empty() {
            return;
        }
        recipe.top.remove_variables(&names);
        recipe.reverse.remove_variables(&names);
        for (_, output) in &mut recipe.outputs {
            output.remove_variables(&names);
        }
    }
}

fn unread(recipe: &Expanded) -> Vec<&Entry> {
    let outputs = recipe.outputs.iter().map(|(_, output)| output);
    let layers: Vec<&Layer> = [&recipe.top, &recipe.reverse].into_iter().chain(outputs).collect();
    let mut words = HashSet::from(["config"]);
    let mut stored = HashSet::new();
    for layer in &layers {
        for entry in layer.iter() {
            if ["needs", "offers"].contains(&entry.key.as_str()) {
                words.extend(layer.table(&entry.key).iter().map(|name| name.key.as_str()));
            } else {
                entry.value.collect_words(&mut words);
            }
        }
        for key in layer.table("keys") {
            words.insert(&key.key);
            stored.insert(format!("stored_{}", key.key));
        }
    }
    let variables = layers.into_iter().flat_map(|layer| layer.table("vars"));
    variables
        .filter(|var| !words.contains(var.key.as_str()) && !stored.contains(&var.key))
        .collect()
}

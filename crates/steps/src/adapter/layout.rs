//! Merging an adapter into a base that has another layout, as peft's into a GGUF. The *plain* layout
//! is the adapter's, which is mostly that of transformers.
//!
//! Converting the base back and forth would lose whatever in it no recipe writes, and requantise it.
//! So the base stays as it is, and the two conversions only show what is to change in it:
//!
//! 1. The reverse recipe gives the *plain* model, which the adapter fits.
//! 2. The forward recipe converts that twice: as it is, and with the adapter merged.
//! 3. Only the tensors, keys and files that differ between those two are carried into the base.
//!
//! Where the adapter is nothing but products, they [follow](mod@super::follow) the recipe and are
//! added to the base's own tensors, which then do not go through either recipe.

use std::collections::{HashMap, HashSet};

use tensorferry_store::text::folded_list;
use tensorferry_store::{Error, ErrorKind, Folder, Model, Result, TensorStore};

use super::compare::are_near;
use super::merge::dtype_after;
use super::{Adapter, Factors, Layer, Order, Pair, follow};

/// How far a tensor may be from the base's after both recipes, as a share of its length.
const ROUNDING: f64 = 1e-2;

/// The conversions between a runtime's layout and that of transformers.
pub trait Recipes {
    /// `base` in transformers' layout, with its config.
    fn reverse(&self, base: &Model, scope: Scope) -> Result<Model>;

    /// `plain` in the runtime's layout, at full precision. Flaws are to be notices, and no errors.
    fn forward(&self, plain: &Model, scope: Scope) -> Result<Model>;
}

/// How much of a model is wanted from a conversion. A tokenizer is slow to convert, and not all can be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// Only its tensors need be right.
    Tensors,
    /// Its metadata and files too.
    Whole,
}

impl Adapter {
    /// Like [`merge_into`](Self::merge_into), for a base that has a runtime's layout. Whatever the
    /// adapter does not change keeps its bytes.
    pub fn merge_through(&self, base: Model, recipes: &dyn Recipes, scale: f64) -> Result<Model> {
        // A whole tensor may change a size, or bring a head.
        let changes_metadata = self.has_tokenizer()? || !self.wholes.is_empty();
        let scope = if changes_metadata { Scope::Whole } else { Scope::Tensors };
        let plain = recipes.reverse(&base, scope)?;
        let again = recipes.forward(&plain, scope)?;
        let recipes = &WithNamesOf::new(&base, &again, recipes);
        let before = recipes.rename(again)?;
        let after = recipes.forward(&self.merge_into(plain.clone(), scale)?, scope)?;

        let is_changed = |name: &&str| before.trace(&[name]) != after.trace(&[name]);
        let changed: Vec<&str> = after.names().filter(is_changed).collect();
        check_round_trip(&base, &before, &changed)?;
        let mut merged = match self.followed(&plain, recipes)? {
            Some(followed) => followed.merge_into(base.clone(), scale)?,
            None => with_tensors(base.clone(), &before, &after, &changed),
        };
        carry_descriptions(&mut merged, &before, &after)?;

        let known: HashSet<_> = before.notices.iter().collect();
        let new = after.notices.iter().filter(|notice| !known.contains(notice));
        merged.notices = base.notices.iter().chain(new).cloned().collect();
        Ok(merged)
    }

    /// The same adapter in the runtime's layout, if it is products that can follow the recipe.
    fn followed(&self, plain: &Model, recipes: &dyn Recipes) -> Result<Option<Self>> {
        let convert = |probe| recipes.forward(&probe, Scope::Tensors);
        let products = self.within(plain)?.products(plain);
        let all = match products.and_then(|all| follow(plain, &all, convert, |_| 1.0)) {
            Ok(all) => all,
            Err(error) if error.kind() == ErrorKind::Unsupported => return Ok(None),
            Err(error) => return Err(error),
        };
        let mut followed = Self::new(self.source.successor());
        (followed.runtime, followed.keeps_tie) = (self.runtime, self.keeps_tie);
        for Factors { tensor, left, right, sources, .. } in all {
            let layer = Layer::Tensor(Order::OutputsFirst);
            followed.pairs.push(Pair::new(tensor, layer, [right, left], 1.0, sources));
        }
        Ok(Some(followed))
    }
}

/// Recipes whose way back ends in the base's own names. Otherwise the language model of a multimodal
/// one would come back under those that it has alone.
struct WithNamesOf<'a> {
    recipes: &'a dyn Recipes,
    names: HashMap<String, String>,
}

impl<'a> WithNamesOf<'a> {
    /// `again` is `base` after both recipes.
    fn new(base: &Model, again: &Model, recipes: &'a dyn Recipes) -> Self {
        let mut lost = HashMap::new();
        for name in base.names().filter(|name| again.get(name).is_none()) {
            lost.insert(base.trace(&[name]).sources, name);
        }
        let mut names = HashMap::new();
        for name in again.names().filter(|name| base.get(name).is_none()) {
            let mut sources = again.trace(&[name]).sources;
            // A tensor that was cut up and joined again has its source once for each piece.
            sources.dedup();
            let is_whole = |own: &&str| {
                base.get(own).zip(again.get(name)).is_some_and(|(a, b)| a.shape() == b.shape())
            };
            if let Some(own) = lost.remove(&sources).filter(is_whole) {
                names.insert(name.to_owned(), own.to_owned());
            }
        }
        Self { recipes, names }
    }

    fn rename(&self, mut model: Model) -> Result<Model> {
        let old = model.take_tensors();
        for (name, tensor) in &old.tensors {
            let own = self.names.get(name).map_or(name, String::as_str);
            model.insert_from(own, tensor, &old, name)?;
        }
        Ok(model)
    }
}

impl Recipes for WithNamesOf<'_> {
    fn reverse(&self, base: &Model, scope: Scope) -> Result<Model> {
        self.recipes.reverse(base, scope)
    }

    fn forward(&self, plain: &Model, scope: Scope) -> Result<Model> {
        self.rename(self.recipes.forward(plain, scope)?)
    }
}

/// Fails unless the two recipes give back the base's own tensors, of those that are to change. Another
/// converter may have split or fused them otherwise.
fn check_round_trip(base: &Model, before: &Model, changed: &[&str]) -> Result<()> {
    let mut others = Vec::new();
    for name in changed {
        match (base.get(name), before.get(name)) {
            (None, None) => {}
            (Some(own), Some(again)) if are_near(&own, &again, ROUNDING)? => {}
            _ => others.push(name),
        }
    }
    if others.is_empty() {
        return Ok(());
    }
    let message = format!("it does not have {} as the recipe writes them", folded_list(others));
    Err(Error::unsupported(message).in_file(base.path()).with_help(
        "convert the base to the layout that the adapter was trained on, and merge it into that",
    ))
}

/// `base` with the `changed` tensors of `after`, and without those that only `before` has.
fn with_tensors(mut base: Model, before: &Model, after: &Model, changed: &[&str]) -> Model {
    base.tensors.retain(|name, _| before.get(name).is_none() || after.get(name).is_some());
    let changed: HashSet<_> = changed.iter().collect();
    for ((name, tensor), usual) in after.tensors.iter().zip(after.dtypes(std::iter::repeat(None))) {
        if changed.contains(&name) {
            let dtype = base.dtype_of(name).and_then(dtype_after).unwrap_or(usual);
            base.set(name, tensor.clone(), dtype);
            base.set_origin(name, after.trace(&[name]));
        }
    }
    base
}

/// Gives `base` the keys and the files that differ between `before` and `after`.
fn carry_descriptions(base: &mut Model, before: &Model, after: &Model) -> Result<()> {
    let metadata = base.tensors.metadata_mut();
    for (key, _) in before.metadata().iter().filter(|(key, _)| after.metadata().get(key).is_none())
    {
        metadata.remove(key);
    }
    for (key, value) in after.metadata() {
        if before.metadata().get(key) != Some(value) {
            metadata.insert(key, value.clone());
        }
    }

    let content = |model: &Model, path: &str| match model.files.open(path)? {
        Some(file) => file.read_vec(0, file.size(), &model.limits).map(Some),
        None => Ok(None),
    };
    for path in before.files.replaced().chain(after.files.replaced()) {
        match content(after, path)? {
            new if new == content(before, path)? => {}
            Some(new) => base.files.write(path, new),
            None => base.files.remove(path),
        }
    }
    Ok(())
}

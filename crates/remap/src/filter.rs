//! Choosing and renaming tensors without a recipe.

use std::collections::HashMap;

use tensorferry_store::text::{closest, count, folded_list};
use tensorferry_store::{Error, Model, Notice, Result, TensorStore};

use crate::pattern::{Bindings, Pattern, shown};

const WHOLE_NAMES: &str = "patterns match whole names, so use `*` for the rest";

/// Includes, excludes and renames, in the recipes' pattern language.
///
/// Includes and excludes see the original names. The renames then apply in turn, each to the last one's result.
///
/// ```
/// # use tensorferry_remap::NameFilter;
/// let filter = NameFilter::new().exclude("*.num_batches_tracked")?.rename("module.*", "*")?;
/// # Ok::<(), tensorferry_remap::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct NameFilter {
    includes: Vec<Pattern>,
    excludes: Vec<Pattern>,
    renames: Vec<(Pattern, Pattern)>,
}

impl NameFilter {
    /// A filter that changes nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Keeps only the tensors that match this pattern or another included one.
    pub fn include(mut self, pattern: &str) -> Result<Self> {
        self.includes.push(Pattern::parse(pattern)?);
        Ok(self)
    }

    /// Leaves out the tensors that match.
    pub fn exclude(mut self, pattern: &str) -> Result<Self> {
        self.excludes.push(Pattern::parse(pattern)?);
        Ok(self)
    }

    /// Renames the tensors that match `from`.
    pub fn rename(mut self, from: &str, to: &str) -> Result<Self> {
        let (source, target) = (Pattern::parse(from)?, Pattern::parse(to)?);
        if let Some((unbound, _)) = target.captures().find(|(name, _)| !source.has_capture(name)) {
            return Err(Error::invalid(format!(
                "`{to}` uses `{}`, which `{from}` does not capture",
                shown(unbound)
            )));
        }
        self.renames.push((source, target));
        Ok(self)
    }

    /// Whether it has no pattern, and so changes nothing.
    pub fn is_empty(&self) -> bool {
        self.includes.is_empty() && self.excludes.is_empty() && self.renames.is_empty()
    }

    /// The filtered model, with notices of what was left out and of each pattern that matched nothing. Two
    /// tensors given one name is an error, and so is leaving out all of them.
    pub fn apply(&self, mut model: Model) -> Result<Model> {
        if !self.is_empty() {
            let old = model.take_tensors();
            self.move_tensors(&old, &mut model).map_err(|error| error.in_file(old.path()))?;
        }
        Ok(model)
    }

    fn move_tensors(&self, old: &Model, kept: &mut Model) -> Result<()> {
        let sources = self
            .includes
            .iter()
            .chain(&self.excludes)
            .chain(self.renames.iter().map(|(from, _)| from));
        let mut patterns: Vec<(&Pattern, bool)> = sources.map(|pattern| (pattern, false)).collect();
        let (first_exclude, first_rename) =
            (self.includes.len(), self.includes.len() + self.excludes.len());
        let mut try_match = |index: usize, name: &str| -> Result<Option<Bindings>> {
            let found = patterns[index].0.matches(name, &old.limits)?;
            patterns[index].1 |= found.is_some();
            Ok(found)
        };

        let (mut left_out, mut old_names) = (Vec::new(), HashMap::new());
        for (name, tensor) in &old.tensors {
            let mut any = |mut indexes: std::ops::Range<usize>| {
                indexes.try_fold(false, |seen, index| {
                    Ok::<_, Error>(try_match(index, name)?.is_some() | seen)
                })
            };
            let (included, excluded) = (any(0..first_exclude)?, any(first_exclude..first_rename)?);
            if excluded || !included && !self.includes.is_empty() {
                left_out.push(name);
                continue;
            }
            let mut new = name.to_owned();
            for (index, (_, to)) in self.renames.iter().enumerate() {
                new = try_match(first_rename + index, &new)?
                    .map_or(new, |bindings| to.fill(&bindings));
            }
            if !self.renames.is_empty()
                && let Some(other) = old_names.insert(new.clone(), name)
            {
                return Err(Error::invalid(format!(
                    "`{other}` and `{name}` would both be named `{new}`"
                ))
                .with_help("narrow the rename, or exclude one of them"));
            }
            kept.insert_from(&new, tensor, old, name)?;
        }

        let unmatched = patterns.iter().filter(|(_, matched)| !matched);
        let mut unmatched = unmatched.map(|(pattern, _)| pattern.fill(&Bindings::new()));
        if kept.tensors.is_empty() && !left_out.is_empty() {
            let help = unmatched.next().map_or(WHOLE_NAMES.to_owned(), |it| advice(&it, old));
            return Err(Error::invalid(format!("no tensor is left of {}", folded_list(left_out)))
                .with_help(help));
        }
        for pattern in unmatched {
            let message = format!("`{pattern}` matches no tensor; {}", advice(&pattern, old));
            kept.notify(Notice::warning(message).with_code("pattern-unmatched"));
        }
        if !left_out.is_empty() {
            let (number, names) = (count(left_out.len(), "tensor"), folded_list(left_out));
            let message = format!("left out {number}, as asked: {names}");
            kept.notify(Notice::note(message).with_code("filtered"));
        }
        Ok(())
    }
}

/// What to say of a pattern that matches none of the model's tensors.
fn advice(pattern: &str, model: &Model) -> String {
    match closest(pattern, model.names().filter(|name| *name != pattern)) {
        Some(near) => format!("{WHOLE_NAMES}; did you mean `{near}`?"),
        None => WHOLE_NAMES.to_owned(),
    }
}

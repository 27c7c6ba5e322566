//! Applying all of a section's rules, to make the tensors of one output.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use indexmap::{IndexMap, IndexSet};
use tensorferry_store::text::{count, folded_list};
use tensorferry_store::{Error, ErrorKind, Limit, Notice, Result};

use super::matcher::{self, Instance, Matched};
use super::naming::{self, Naming};
use super::operations::Pipeline;
use super::renames::Renames;
use super::scope::Scope;
use super::{OutputTensor, Run, captures, qualified, template};
use crate::inputs::MAIN;
use crate::recipe::rule::Rule;
use crate::suggest;

/// The output's tensors, as far as they can be made. What is lacking is added to the run's gaps.
pub(super) fn make<'a>(scope: &Scope<'a>, run: &mut Run<'a>) -> Result<Vec<OutputTensor>> {
    check_ranges(scope)?;
    let (mut rules, renames) = (rules_in_force(scope)?, Renames::new(scope)?);
    let missing_before = run.gaps.missing.len();
    let mut merged = Merged::default();
    // The main input wins, and the others rank in the order in which the recipe declares them.
    for input in [MAIN].into_iter().chain(scope.recipe.inputs().map(|spec| spec.name.as_str())) {
        let reads_it = |rule: &&Matched| rule.naming.rule.input == input;
        if !rules.iter().any(|rule| reads_it(&rule)) {
            continue;
        }
        let taken = matcher::distribute(&mut rules, input, &renames, scope)?;
        run.taken.entry(input.to_owned()).or_default().extend(taken);
        let mut made = Vec::new();
        for rule in rules.iter().filter(reads_it) {
            run_rule(rule, scope, run, &mut made)?;
        }
        made.sort_by_key(|(position, _)| *position);
        merged.kept.reserve(made.len());
        for (_, mut tensor) in made {
            tensor.name = renames.target(tensor.name, scope)?;
            merged.add(input, tensor, scope, run)?;
        }
    }
    run.gaps.missing.extend(matcher::unmatched(&rules, scope)?);
    for name in &mut run.gaps.missing[missing_before..] {
        *name = renames.missing(name, scope)?;
    }

    let tensors = merged.finish(&mut run.notices);
    if let Some(template) = &scope.section.template
        && let Some(model) = scope.inputs.store(&template.input)
    {
        return template::conform(tensors, template, model, scope, run);
    }
    Ok(tensors)
}

/// A range whose name is mistyped would silently check nothing.
fn check_ranges(scope: &Scope<'_>) -> Result<()> {
    let inverted = scope.recipe.inverted.iter().flatten();
    let rules = scope.section.rules.iter().chain(&scope.section.renames).chain(inverted);
    let captures: IndexSet<String> = rules.flat_map(naming::written_captures).collect();
    for (name, count) in &scope.section.ranges {
        // A recipe may remove the rules that an inherited range was for.
        let is_inherited = count.place.document().name != scope.recipe.name();
        if !captures.contains(name) && !is_inherited {
            let help = suggest(name, captures.iter().map(String::as_str));
            return Err(count.place.error(format!("no rule has the capture `{{{name}}}`"), help));
        }
    }
    Ok(())
}

fn rules_in_force(scope: &Scope<'_>) -> Result<Vec<Matched>> {
    let mut rules = Vec::new();
    for rule in scope.recipe.inverted.iter().flatten() {
        if is_in_force(rule, scope)? {
            rules.extend(rule.inverse()?);
        }
    }
    for rule in &scope.section.rules {
        if is_in_force(rule, scope)? {
            rules.push(rule.clone());
        }
    }
    rules.into_iter().map(|rule| Matched::new(Naming::new(rule, scope)?, scope)).collect()
}

fn is_in_force(rule: &Rule, scope: &Scope<'_>) -> Result<bool> {
    let declared = || scope.recipe.inputs().map(|spec| spec.name.as_str());
    if rule.input != MAIN && !declared().any(|name| name == rule.input) {
        let message = format!("the recipe has no input `{}`", rule.input);
        return Err(rule.place.error(message, suggest(&rule.input, declared())));
    }
    Ok(scope.inputs.get(&rule.input).is_some() && Naming::may_apply(rule, scope)?)
}

/// Adds the rule's outputs, each with its place in the order, to `made`.
fn run_rule(
    matched: &Matched,
    scope: &Scope<'_>,
    run: &mut Run<'_>,
    made: &mut Vec<(usize, OutputTensor)>,
) -> Result<()> {
    let (naming, rule) = (&matched.naming, &matched.naming.rule);
    run.dropped.extend(matched.dropped.iter().map(|name| qualified(&rule.input, name)));
    if naming.to.is_empty() || matched.instances.is_empty() {
        return Ok(());
    }

    // Usually the operations read no capture, and one pipeline serves every instance.
    let captures = scope.undefined_among(rule.names_in_operations())?;
    let mut pipelines = HashMap::new();
    for (bindings, instance) in &matched.instances {
        let pipeline = match pipelines.entry(captures::only(bindings, &captures)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                let pipeline = scope.with_captures(new.key(), || Pipeline::new(naming, scope));
                let pipeline = pipeline.map_err(|error| rule.place.blame(error))?;
                run.notices.extend(pipeline.guess_of_sizes());
                new.insert(pipeline)
            }
        };
        let sources = || instance.sources.values().map(|(name, _)| qualified(&rule.input, name));
        if !scope.recipe.outputs.is_empty() {
            run.used.extend(sources());
        }
        let lacking = matched.lacking(bindings, scope)?;
        if !lacking.is_empty() {
            run.gaps.missing.extend(lacking);
            run.gaps.stranded.extend(sources());
            continue;
        }

        let first = instance.sources.values().next().map_or("constant", |(name, _)| name);
        match pipeline.run(bindings, instance, &mut run.notices) {
            Ok(outputs) => {
                made.extend(outputs.into_iter().map(|output| (instance.position, output)))
            }
            Err(error) if error.kind() == ErrorKind::Invalid && error.file().is_none() => {
                let name = qualified(&rule.input, error.tensor().unwrap_or(first));
                scope.count_memory(error.message().len())?;
                run.gaps.stranded.extend(sources().filter(|source| *source != name));
                run.gaps.misshapen.push((name, error.message().to_owned()));
            }
            Err(error) => {
                let input = scope.inputs.get(&rule.input).unwrap_or(&scope.inputs.main);
                return Err(with_way_out(error, instance, scope)
                    .in_tensor(first)
                    .in_file(&input.name));
            }
        }
        scope.inputs.limits.check(Limit::Tensors, (made.len() + run.gaps.missing.len()) as u64)?;
    }
    Ok(())
}

/// An operation that would break up quantised blocks works once a dtype is asked for.
fn with_way_out(error: Error, instance: &Instance, scope: &Scope<'_>) -> Error {
    let is_quantised = instance.sources.values().any(|(_, tensor)| tensor.dtype().is_quantised());
    if is_quantised && error.kind() == ErrorKind::Unsupported && scope.inputs.dtype.is_none() {
        return error
            .with_help("dequantise the model with `options.dtype = f16`, `options.dtype = bf16` or `options.dtype = f32`");
    }
    error
}

/// The tensors of all inputs, which are added from the highest precedence down.
#[derive(Default)]
struct Merged<'a> {
    /// By name, with the input that each came from.
    kept: IndexMap<String, (&'a str, OutputTensor)>,
    overridden: Vec<String>,
}

impl<'a> Merged<'a> {
    fn add(
        &mut self,
        input: &'a str,
        new: OutputTensor,
        scope: &Scope<'_>,
        run: &mut Run<'_>,
    ) -> Result<()> {
        if let Some((old_input, old)) = self.kept.get(&new.name) {
            let (first, second) = (old.origin.sources.join(", "), new.origin.sources.join(", "));
            if *old_input == input {
                let message =
                    format!("`{first}` and `{second}` would both be named `{}`", new.name);
                return Err(Error::invalid(message)
                    .in_file(scope.recipe.name())
                    .with_help("give them different names, or drop one"));
            }
            let (old_shape, new_shape) = (old.tensor.shape(), new.tensor.shape());
            if old_shape == new_shape {
                self.overridden.push(second);
                return Ok(());
            }
            let problem = format!("it is {old_shape:?}, but `{second}` makes it {new_shape:?}");
            run.gaps.misshapen.push((first, problem));
        }
        self.kept.insert(new.name.clone(), (input, new));
        Ok(())
    }

    fn finish(self, notices: &mut Vec<Notice>) -> Vec<OutputTensor> {
        if !self.overridden.is_empty() {
            let (number, names) =
                (count(self.overridden.len(), "tensor"), folded_list(self.overridden));
            let message = format!("an input of higher precedence replaces {number}: {names}");
            notices.push(Notice::note(message).with_code("overridden"));
        }
        self.kept.into_values().map(|(_, tensor)| tensor).collect()
    }
}

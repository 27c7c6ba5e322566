//! Running a recipe: from inputs to a checked plan.

mod dtypes;
mod gaps;
mod matcher;
mod operations;
mod scope;
mod surroundings;
mod template;

use std::cell::Cell;
use std::collections::HashSet;

use indexmap::IndexMap;
use tensorferry_store::text::{count, folded_list};
use tensorferry_store::{DType, Error, ErrorKind, Folder, Limit, Notice, Result, Tensor};

use self::gaps::Gaps;
use self::matcher::{Active, Instance};
use self::operations::Pipeline;
use self::scope::Scope;
use crate::inputs::MAIN;
use crate::pattern::{Bindings, Pattern};
use crate::recipe::rule::Slot;
use crate::small_map::SmallMap;
use crate::{Builtins, Inputs, Origin, Output, Plan, Recipe, suggest};

/// An output tensor before the dtype policy.
struct Made {
    name: String,
    tensor: Tensor,
    origin: Origin,
    /// Its sources' dtype, which arithmetic may have widened.
    natural: DType,
    /// The dtype that the recipe insists on.
    fixed: Option<DType>,
}

/// What the outputs of one run have in common.
#[derive(Default)]
struct Run<'a> {
    gaps: Gaps,
    notices: Vec<Notice>,
    /// For each input that has rules, the tensors that some rule took.
    taken: IndexMap<String, HashSet<&'a str>>,
    dropped: Vec<(String, String)>,
    used: HashSet<(String, String)>,
}

pub(crate) fn detects(recipe: &Recipe, inputs: &Inputs<'_>) -> Result<bool> {
    let (detect, held) = (&recipe.base.detect, Cell::new(0));
    Ok(detect.is_some()
        && Scope::new(recipe, &recipe.base, inputs, &Builtins::new(), &held).holds(detect)?)
}

pub(crate) fn apply(recipe: &Recipe, inputs: &Inputs<'_>, builtins: &Builtins) -> Result<Plan> {
    let sections = if recipe.outputs.is_empty() {
        std::slice::from_ref(&recipe.base)
    } else {
        &recipe.outputs
    };
    check_request(
        recipe,
        inputs,
        sections.iter().flat_map(|section| section.vars.keys().map(String::as_str)).collect(),
    )?;

    let held = Cell::new(0);
    let mut run = Run::default();
    run.taken.insert(MAIN.to_owned(), HashSet::new());
    let mut drafts = Vec::new();
    for section in sections {
        let scope = Scope::new(recipe, section, inputs, builtins, &held);
        if scope.holds(&section.when)? {
            surroundings::run_checks(&scope, &mut run.notices)?;
            drafts.push((make_tensors(&scope, &mut run)?, scope));
        }
    }
    let Run { mut gaps, mut notices, taken, mut dropped, used } = run;
    for (input, taken) in &taken {
        let unused = inputs
            .store(input)
            .into_iter()
            .flat_map(|store| store.names())
            .filter(|name| !taken.contains(name));
        gaps.unused.extend(unused.map(|name| qualified(input, name)));
    }
    notices.extend(gaps.into_warnings(
        &inputs.main.name,
        recipe.name(),
        inputs.allow_incomplete,
    )?);
    let mut seen = HashSet::new();
    dropped.retain(|source| !used.contains(source) && seen.insert(source.clone()));
    let dropped: Vec<String> = dropped.iter().map(|(input, name)| qualified(input, name)).collect();
    if !dropped.is_empty() {
        let names = folded_list(&dropped);
        notices.push(Notice::note(format!(
            "the recipe drops {}: {names}",
            count(dropped.len(), "tensor")
        )));
    }

    let outputs = drafts
        .into_iter()
        .map(|(made, scope)| finish(made, &scope, &mut notices))
        .collect::<Result<Vec<_>>>()?;
    if outputs.is_empty() {
        return Err(
            Error::invalid("no output's `when` holds for this input").in_file(recipe.name())
        );
    }
    let mut said = HashSet::new();
    notices.retain(|notice| said.insert(notice.clone()));
    Ok(Plan { outputs, dropped, notices })
}

fn check_request(
    recipe: &Recipe,
    inputs: &Inputs<'_>,
    vars: indexmap::IndexSet<&str>,
) -> Result<()> {
    let wrong = |message: String, help: String| {
        Err(Error::invalid(message).in_file(recipe.name()).with_help(help))
    };
    let declared = || recipe.all_inputs().map(|spec| spec.name.as_str());
    if let Some(name) = inputs.further.keys().find(|name| !declared().any(|known| known == *name)) {
        return wrong(format!("the recipe takes no input `{name}`"), suggest(name, declared()));
    }
    if let Some(spec) =
        recipe.inputs().find(|spec| !spec.optional && inputs.get(&spec.name).is_none())
    {
        return wrong(
            format!("the recipe needs `{}`: {}", spec.name, spec.about),
            format!("pass `--with {}=PATH`", spec.name),
        );
    }
    if let Some(name) = inputs.settings.keys().find(|name| !vars.contains(name.as_str())) {
        return wrong(format!("the recipe has no variable `{name}`"), suggest(name, vars));
    }
    Ok(())
}

fn qualified(input: &str, name: &str) -> String {
    if input == MAIN { name.to_owned() } else { format!("{input}:{name}") }
}

fn matches_any(patterns: &[Pattern], name: &str, scope: &Scope<'_>) -> Result<bool> {
    patterns.iter().try_fold(false, |found, pattern| {
        Ok(found || pattern.matches(name, &scope.inputs.limits)?.is_some())
    })
}

/// A range whose name is mistyped would silently check nothing.
fn check_ranges(scope: &Scope<'_>) -> Result<()> {
    let rules = scope.section.rules.iter().chain(scope.recipe.inverted.iter().flatten());
    let names = rules.flat_map(|rule| rule.from.iter().chain(&rule.to)).filter_map(Slot::name);
    let literals =
        names.flat_map(|text| &text.pieces).flat_map(|(literal, _)| literal.split('{').skip(1));
    let captures: indexmap::IndexSet<&str> = literals
        .filter_map(|rest| rest.split(['}', ':']).next())
        .filter(|name| !name.is_empty())
        .collect();
    match scope.section.ranges.iter().find(|(name, _)| !captures.contains(name.as_str())) {
        Some((name, count)) => Err(count
            .place
            .error(format!("no rule has the capture `{{{name}}}`"), suggest(name, captures))),
        None => Ok(()),
    }
}

fn active_rules(scope: &Scope<'_>) -> Result<Vec<Active>> {
    check_ranges(scope)?;
    let own = scope.section.rules.iter().map(|rule| (rule, false));
    let mut active = Vec::new();
    for (rule, inverts) in
        scope.recipe.inverted.iter().flatten().map(|rule| (rule, true)).chain(own)
    {
        let declared = || scope.recipe.inputs().map(|spec| spec.name.as_str());
        if rule.input != MAIN && !declared().any(|name| name == rule.input) {
            return Err(rule.place.error(
                format!("the recipe has no input `{}`", rule.input),
                suggest(&rule.input, declared()),
            ));
        }
        if scope.inputs.get(&rule.input).is_some() && scope.holds(&rule.when)? {
            let rule = if inverts { rule.inverse()? } else { Some(rule.clone()) };
            active.extend(rule.map(|rule| Active::new(rule, scope)).transpose()?);
        }
    }
    Ok(active)
}

fn make_tensors<'a>(scope: &Scope<'a>, run: &mut Run<'a>) -> Result<Vec<Made>> {
    let mut rules = active_rules(scope)?;
    // The main input wins over the others, and those rank in the order in which the recipe declares them.
    let precedence = [MAIN].into_iter().chain(scope.recipe.inputs().map(|spec| spec.name.as_str()));
    let (mut kept, mut overridden) = (IndexMap::<String, (&str, Made)>::new(), Vec::new());
    for input in precedence {
        if !rules.iter().any(|active| active.rule.input == input) {
            continue;
        }
        run.taken
            .entry(input.to_owned())
            .or_default()
            .extend(matcher::distribute(&mut rules, input, scope)?);
        let mut made = Vec::new();
        for active in rules.iter().filter(|active| active.rule.input == input) {
            run_rule(active, scope, run, &mut made)?;
        }
        made.sort_by_key(|(position, _)| *position);
        for (_, made) in made {
            let Some((winner_input, winner)) = kept.get(&made.name) else {
                kept.insert(made.name.clone(), (input, made));
                continue;
            };
            let [first, second] = [winner, &made].map(|made| made.origin.sources.join(", "));
            if *winner_input == input {
                return Err(Error::invalid(format!(
                    "`{first}` and `{second}` would both be named `{}`",
                    made.name
                ))
                .in_file(scope.recipe.name())
                .with_help("give them different names, or drop one"));
            }
            if winner.tensor.shape() == made.tensor.shape() {
                overridden.push(second);
            } else {
                let problem = format!(
                    "it is {:?}, but `{second}` makes it {:?}",
                    winner.tensor.shape(),
                    made.tensor.shape()
                );
                run.gaps.misshapen.push((first, problem));
                kept.insert(made.name.clone(), (input, made));
            }
        }
    }
    run.gaps.missing.extend(matcher::unmatched(&rules, scope)?);
    if !overridden.is_empty() {
        let (number, names) = (count(overridden.len(), "tensor"), folded_list(overridden));
        run.notices.push(Notice::note(format!(
            "an input of higher precedence replaces {number}: {names}"
        )));
    }

    let made = kept.into_values().map(|(_, made)| made).collect();
    match scope
        .section
        .template
        .as_ref()
        .and_then(|template| Some((template, scope.inputs.store(&template.input)?)))
    {
        Some((template, model)) => template::conform(made, template, model, scope, run),
        None => Ok(made),
    }
}

/// Adds the rule's outputs, each with its place in the order, to `made`.
fn run_rule(
    active: &Active,
    scope: &Scope<'_>,
    run: &mut Run<'_>,
    made: &mut Vec<(usize, Made)>,
) -> Result<()> {
    let of_input = |name: &String| (active.rule.input.clone(), name.clone());
    if active.to.is_empty() {
        run.dropped.extend(active.dropped.iter().map(of_input));
        return Ok(());
    }
    if !scope.recipe.outputs.is_empty() {
        let sources = active.instances.values().flat_map(|instance| instance.sources.values());
        run.used.extend(sources.map(|(name, _)| of_input(name)));
    }
    let constant = active
        .from
        .is_empty()
        .then(|| (Bindings::new(), Instance { position: usize::MAX, sources: SmallMap::new() }));
    if active.instances.is_empty() && constant.is_none() {
        return Ok(());
    }
    let pipeline = Pipeline::new(active, scope)?;
    for (bindings, instance) in active
        .instances
        .iter()
        .chain(constant.iter().map(|(bindings, instance)| (bindings, instance)))
    {
        let lacking = active.lacking(bindings, Some(instance), scope)?;
        let sources =
            instance.sources.values().map(|(name, _)| qualified(&active.rule.input, name));
        if !lacking.is_empty() {
            run.gaps.missing.extend(lacking);
            run.gaps.stranded.extend(sources);
            continue;
        }
        let first = instance.sources.values().next().map_or("constant", |(name, _)| name);
        match pipeline.run(bindings, instance, &mut run.notices) {
            Ok(outputs) => {
                made.extend(outputs.into_iter().map(|output| (instance.position, output)))
            }
            Err(error) if error.kind() == ErrorKind::Invalid => {
                let name = qualified(&active.rule.input, error.tensor().unwrap_or(first));
                scope.hold(error.message().len())?;
                run.gaps.stranded.extend(sources.filter(|source| *source != name));
                run.gaps.misshapen.push((name, error.message().to_owned()));
            }
            Err(error)
                if instance.sources.values().any(|(_, tensor)| tensor.dtype().is_quantised()) =>
            {
                let help =
                    "dequantise the model with `--dtype f16`, `--dtype bf16` or `--dtype f32`";
                let breaks_blocks =
                    error.kind() == ErrorKind::Unsupported && scope.inputs.dtype.is_none();
                let error = if breaks_blocks { error.with_help(help) } else { error };
                return Err(error.in_tensor(first).in_file(&scope.inputs.main.name));
            }
            Err(error) => return Err(error.in_tensor(first)),
        }
        scope.inputs.limits.check(Limit::Tensors, (made.len() + run.gaps.missing.len()) as u64)?;
    }
    Ok(())
}

fn finish(made: Vec<Made>, scope: &Scope<'_>, notices: &mut Vec<Notice>) -> Result<Output> {
    let section = scope.section;
    let surroundings::Surroundings { metadata, files } = surroundings::gather(scope, notices)?;
    let dtype = dtypes::requested(scope)?;
    let (tensors, origins) = dtypes::apply(made, metadata, dtype.as_deref(), scope, notices)?;
    let file = section.file.as_ref().map(|text| {
        let name = scope.text(text)?;
        if name.contains('/') || <dyn Folder>::check_path(&name).is_err() {
            return Err(text.place.error(
                format!("`{name}` is not a plain file name"),
                "leave the folder to the command line",
            ));
        }
        Ok(name)
    });
    let template =
        section.template.as_ref().filter(|template| scope.inputs.store(&template.input).is_some());
    Ok(Output {
        tensors,
        origins,
        file: file.transpose()?,
        format: section.to.map(str::to_owned),
        dtype,
        wrap: template.and_then(|template| scope.inputs.get(&template.input)?.root.clone()),
        files,
        carry: section.carry.clone().unwrap_or(Some(MAIN.to_owned())),
        compare_with: template
            .filter(|template| template.compare)
            .map(|template| template.input.clone()),
    })
}

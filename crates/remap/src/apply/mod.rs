//! Running a recipe: from inputs to a checked plan.
//!
//! For each output, the checks run first, then `tensors` applies the rules and notes every gap. The
//! gaps of all outputs are reported together. Only then come the metadata, which may have to read a
//! tokenizer, and the dtypes, which a quantisation mix chooses from the finished output.

mod captures;
mod dtypes;
mod gaps;
mod matcher;
mod naming;
mod operations;
mod queries;
mod renames;
mod scope;
mod surroundings;
mod template;
mod tensors;
mod transforms;

use std::cell::Cell;
use std::collections::HashSet;

use indexmap::{IndexMap, IndexSet};
use tensorferry_store::text::{count, folded_list};
use tensorferry_store::{DType, Error, Folder, Notice, Result, Tensor, TensorMap};

use self::gaps::Gaps;
use self::scope::Scope;
use crate::expr::Val;
use crate::inputs::MAIN;
use crate::pattern::Pattern;
use crate::recipe::section::Section;
use crate::{Builtins, Inputs, Origin, Output, Plan, Recipe, suggest};

/// An output tensor before the dtype policy.
struct OutputTensor {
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
    /// What some output drops, by its [`qualified`] name.
    dropped: IndexSet<String>,
    /// What some output uses, where there are several.
    used: HashSet<String>,
}

impl Recipe {
    /// Whether it recognises the inputs as its kind of model.
    pub fn detects(&self, inputs: &Inputs<'_>) -> Result<bool> {
        Ok(self.confidence(inputs)? > 0.0)
    }

    /// The value of its `detect`: 0 or 1 for a flag. Of several recipes, the surest is chosen.
    #[doc(hidden)]
    pub fn confidence(&self, inputs: &Inputs<'_>) -> Result<f64> {
        let level = |value: &Val| match value.as_f64() {
            Ok(number) => Ok(number.abs()),
            Err(_) => Ok(f64::from(value.is_true())),
        };
        let detect = self.base.detect.as_ref();
        Ok(self.ask(inputs, |scope| scope.eval_optional(detect, level))?.unwrap_or(0.0))
    }

    /// The sub-folders whose weights it wants among the main input's, as `folder/name`.
    #[doc(hidden)]
    pub fn sub_folders(&self, inputs: &Inputs<'_>, builtins: &Builtins) -> Result<Vec<String>> {
        if self.inverted.is_some() {
            return Ok(Vec::new());
        }
        sub_folders(&Scope::new(self, &self.base, inputs, builtins, &Cell::new(0)))
    }

    fn ask<T>(&self, inputs: &Inputs<'_>, ask: impl FnOnce(&Scope<'_>) -> T) -> T {
        ask(&Scope::new(self, &self.base, inputs, &Builtins::new(), &Cell::new(0)))
    }

    /// Plans the conversion from headers alone, and checks that it is complete: every source tensor
    /// is used or dropped by a rule, and every wanted one is there with the right shape. Otherwise
    /// one error lists them all.
    pub fn apply(&self, inputs: &Inputs<'_>, builtins: &Builtins) -> Result<Plan> {
        let sections = self.sections();
        self.check_request(inputs, sections)?;

        let memory = Cell::new(0);
        let mut run = Run { notices: self.unused_variables(), ..Run::default() };
        run.taken.insert(MAIN.to_owned(), HashSet::new());
        let mut drafts = Vec::new();
        for section in sections {
            let scope = Scope::new(self, section, inputs, builtins, &memory);
            if scope.holds(&section.when)? {
                surroundings::run_checks(&scope, &mut run.notices)?;
                drafts.push((tensors::make(&scope, &mut run)?, scope));
            }
        }
        let (dropped, mut notices) = run.conclude(self, inputs)?;

        let mut outputs = Vec::new();
        for (tensors, scope) in drafts {
            outputs.extend(finish(tensors, &scope, &mut notices)?);
        }
        if outputs.is_empty() {
            let error = Error::invalid("no output's `when` holds for this input");
            return Err(error.in_file(self.name()));
        }
        let notices = IndexSet::<Notice>::from_iter(notices).into_iter().collect();
        Ok(Plan { outputs, dropped, notices })
    }

    fn check_request(&self, inputs: &Inputs<'_>, sections: &[Section]) -> Result<()> {
        let wrong = |message: String, help: String| {
            Err(Error::invalid(message).in_file(self.name()).with_help(help))
        };
        if self.is_part() {
            let help = format!("write a recipe with `use = [\"{}\"]`", self.name());
            return wrong("this is only a part of a recipe".to_owned(), help);
        }
        let declared: Vec<&str> = self.all_inputs().map(|spec| spec.name.as_str()).collect();
        if let Some(name) = inputs.further.keys().find(|name| !declared.contains(&name.as_str())) {
            return wrong(format!("the recipe takes no input `{name}`"), suggest(name, declared));
        }
        if let Some(spec) = self.inputs().find(|s| !s.optional && inputs.get(&s.name).is_none()) {
            let help = format!("pass `--with {}=PATH`", spec.name);
            return wrong(format!("the recipe needs `{}`: {}", spec.name, spec.about), help);
        }
        if let Some(name) = inputs.settings.keys().find(|name| !self.has_variable(name)) {
            let public = sections.iter().flat_map(|section| self.public_variables(section));
            let help = suggest(name, public.collect::<IndexSet<_>>());
            return wrong(format!("the recipe has no variable `{name}`"), help);
        }
        Ok(())
    }
}

impl Run<'_> {
    /// Fails if there are gaps, and else gives the dropped tensors and all the notices.
    fn conclude(
        mut self,
        recipe: &Recipe,
        inputs: &Inputs<'_>,
    ) -> Result<(Vec<String>, Vec<Notice>)> {
        for (input, taken) in &self.taken {
            let names = inputs.store(input).into_iter().flat_map(|store| store.names());
            let unused = names.filter(|name| !taken.contains(name));
            self.gaps.unused.extend(unused.map(|name| qualified(input, name)));
        }
        let (input, tolerated) = (&inputs.main.name, inputs.allow_incomplete);
        self.notices.extend(self.gaps.into_warnings(input, recipe.name(), tolerated)?);

        self.dropped.retain(|name| !self.used.contains(name));
        if !self.dropped.is_empty() {
            let (number, names) = (count(self.dropped.len(), "tensor"), folded_list(&self.dropped));
            let message = format!("the recipe drops {number}: {names}");
            self.notices.push(Notice::note(message).with_code("dropped"));
        }
        Ok((self.dropped.into_iter().collect(), self.notices))
    }
}

/// A tensor's name, after its input's if that is a further one.
fn qualified(input: &str, name: &str) -> String {
    if input == MAIN { name.to_owned() } else { format!("{input}:{name}") }
}

fn matches_any(patterns: &[Pattern], name: &str, scope: &Scope<'_>) -> Result<bool> {
    for pattern in patterns {
        if pattern.matches(name, &scope.inputs.limits)?.is_some() {
            return Ok(true);
        }
    }
    Ok(false)
}

fn sub_folders(scope: &Scope<'_>) -> Result<Vec<String>> {
    let paths = |list: &Val| {
        let mut paths = Vec::new();
        for path in list.as_list()? {
            <dyn Folder>::check_path(path.as_text()?)?;
            paths.push(path.to_string());
        }
        Ok(paths)
    };
    Ok(scope.eval_optional(scope.section.sub_folders.as_ref(), paths)?.unwrap_or_default())
}

/// The section's output, and after it one for each sub-folder that it has tensors for.
fn finish(
    made: Vec<OutputTensor>,
    scope: &Scope<'_>,
    notices: &mut Vec<Notice>,
) -> Result<Vec<Output>> {
    let section = scope.section;
    let surroundings::Surroundings { metadata, files } = surroundings::gather(scope, notices)?;
    let dtype = dtypes::requested(scope)?;
    let (tensors, origins) = dtypes::apply(made, metadata, dtype.as_deref(), scope, notices)?;
    let template = section.template.as_ref().filter(|t| scope.inputs.store(&t.input).is_some());
    let wrap = match (&section.wrap, template) {
        (Some(key), _) => Some(scope.text(key)?),
        (None, Some(template)) => scope.inputs.get(&template.input).and_then(|t| t.root.clone()),
        (None, None) => None,
    };
    let mut main = Output {
        tensors,
        origins,
        file: file_name(scope)?,
        folder: None,
        format: section.to.map(str::to_owned),
        dtype,
        wrap,
        files,
        carry: section.carry.clone().unwrap_or(Some(MAIN.to_owned())),
        compare_with: template.filter(|t| t.compare).map(|template| template.input.clone()),
    };

    let mut outputs = Vec::new();
    for folder in sub_folders(scope)? {
        outputs.extend(split_off(&mut main, folder)?);
    }
    outputs.insert(0, main);
    Ok(outputs)
}

fn file_name(scope: &Scope<'_>) -> Result<Option<String>> {
    let Some(text) = &scope.section.file else { return Ok(None) };
    let name = scope.text(text)?;
    if name.contains('/') || <dyn Folder>::check_path(&name).is_err() {
        let message = format!("`{name}` is not a plain file name");
        return Err(text.place.error(message, "leave the folder to the command line"));
    }
    Ok(Some(name))
}

/// Moves the tensors called `folder/name` into an output of their own, if there are any.
fn split_off(main: &mut Output, folder: String) -> Result<Option<Output>> {
    let prefix = format!("{folder}/");
    let (mut tensors, mut origins, mut kept) = (TensorMap::new(), Vec::new(), Vec::new());
    for ((name, tensor), origin) in main.tensors.iter().zip(std::mem::take(&mut main.origins)) {
        let Some(name) = name.strip_prefix(&prefix) else {
            kept.push(origin);
            continue;
        };
        tensors.insert(name, tensor.clone())?;
        origins.push(origin);
    }
    main.origins = kept;
    main.tensors.retain(|name, _| !name.starts_with(&prefix));
    if tensors.is_empty() {
        return Ok(None);
    }
    Ok(Some(Output {
        tensors,
        origins,
        file: None,
        folder: Some(folder),
        format: main.format.clone(),
        dtype: main.dtype.clone(),
        wrap: None,
        files: Vec::new(),
        carry: None,
        compare_with: None,
    }))
}

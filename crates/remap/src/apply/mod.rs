//! Running a recipe: from inputs to a checked plan.
//!
//! For each output, the checks run first, then `tensors` applies the rules and notes every gap. The
//! gaps of all outputs are reported together. Only then come the metadata, which may have to read a
//! tokenizer, and the files.
//!
//! Nothing is cast here. Each tensor stays as exact as the rules left it, and the model that comes
//! out says which dtype it belongs in, and whether the recipe insists on one.

mod blame;
mod captures;
mod checks;
mod dtypes;
mod gaps;
mod matcher;
mod metadata;
mod naming;
mod operations;
mod output;
mod queries;
mod renames;
mod scope;
mod shift;
mod template;
mod tensors;
mod transforms;

use std::cell::Cell;
use std::collections::HashSet;

use indexmap::{IndexMap, IndexSet};
use tensorferry_store::text::{count, folded_list};
use tensorferry_store::{DType, Error, Folder, Notice, Origin, Result, Tensor};

use self::gaps::Gaps;
use self::scope::Scope;
use crate::expr::Val;
use crate::inputs::MAIN;
use crate::pattern::Pattern;
use crate::recipe::section::Section;
use crate::{Builtins, Inputs, Plan, Recipe, suggest};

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

    /// Whether its `variable` is true for the inputs, if it has one of that name.
    #[doc(hidden)]
    pub fn flag(&self, variable: &str, inputs: &Inputs<'_>) -> Result<Option<bool>> {
        let expr = self.base.vars.get(variable);
        self.ask(inputs, |scope| scope.eval_optional(expr, |value| Ok(value.is_true())))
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

    /// Like [`run`](Self::run), and rounds each tensor to the dtype that it is to be written in.
    pub fn apply(&self, inputs: &Inputs<'_>, builtins: &Builtins) -> Result<Plan> {
        let mut plan = self.run(inputs, builtins)?;
        let rounded =
            plan.outputs.into_iter().map(|output| dtypes::round(output, inputs, builtins));
        plan.outputs = rounded.collect::<Result<_>>()?;
        Ok(plan)
    }

    /// Plans the conversion from headers alone, and checks that it is complete: every source tensor
    /// is used or dropped by a rule, and every wanted one is there with the right shape. Otherwise
    /// one error lists them all.
    ///
    /// The outputs are at full precision, and can go into further steps and recipes.
    pub fn run(&self, inputs: &Inputs<'_>, builtins: &Builtins) -> Result<Plan> {
        self.plan(inputs, builtins).map_err(|error| blame::on_config(error, inputs.main.model()))
    }

    /// The tensors that it wants, and that the inputs lack or have in another shape. Unlike
    /// [`run`](Self::run), this does not mind what else they have.
    pub fn lacking(&self, inputs: &Inputs<'_>, builtins: &Builtins) -> Result<Vec<String>> {
        let (memory, mut run) = (Cell::new(0), Run::default());
        for section in self.sections() {
            let scope = Scope::new(self, section, inputs, builtins, &memory);
            if scope.holds(&section.when)? {
                checks::run(&scope, &mut run.notices)?;
                tensors::make(&scope, &mut run)?;
            }
        }
        let misshapen = run.gaps.misshapen.into_iter().map(|(name, _)| name);
        Ok(run.gaps.missing.into_iter().chain(misshapen).collect())
    }

    fn plan(&self, inputs: &Inputs<'_>, builtins: &Builtins) -> Result<Plan> {
        let sections = self.sections();
        self.check_request(inputs, sections)?;

        let memory = Cell::new(0);
        let mut run = Run { notices: self.unused_variables(), ..Run::default() };
        run.taken.insert(MAIN.to_owned(), HashSet::new());
        let mut drafts = Vec::new();
        for section in sections {
            let scope = Scope::new(self, section, inputs, builtins, &memory);
            if scope.holds(&section.when)? {
                checks::run(&scope, &mut run.notices)?;
                drafts.push((tensors::make(&scope, &mut run)?, scope));
            }
        }
        let (dropped, mut notices) = run.conclude(self, inputs)?;

        let mut outputs = Vec::new();
        for (tensors, scope) in drafts {
            outputs.extend(output::assemble(tensors, &scope, &mut notices)?);
        }
        if outputs.is_empty() {
            let error = Error::invalid("no output's `when` holds for this input");
            return Err(error.in_file(self.name()));
        }
        let notices = Vec::from_iter(IndexSet::<Notice>::from_iter(notices));
        inputs.allowed.check(&notices).map_err(|error| error.in_file(&inputs.main.name))?;
        for output in &mut outputs {
            output.notices.extend_from_slice(&notices);
            output.dropped.extend_from_slice(&dropped);
            output.recipes.push(self.name().to_owned());
        }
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
            let help = format!("pass `options.with = {}=PATH`", spec.name);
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
        let (input, tolerated) = (&inputs.main.name, inputs.allowed.incomplete);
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

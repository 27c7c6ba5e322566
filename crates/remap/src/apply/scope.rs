//! The names that one output's expressions see.
//!
//! A variable is computed when it is first used, and is then remembered. It may read a capture such
//! as `i`, and then has a value for each layer: a rule binds its captures while its expressions are
//! evaluated, and a variable is remembered under the values of those that it depends on.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeSet, HashMap, HashSet};
use std::rc::Rc;

use serde_json::Value as Json;
use tensorferry_store::{Error, Limit, Metadata, Result, json};

use crate::expr::{self, Context, Val};
use crate::inputs::MAIN;
use crate::pattern::{Bindings, Pattern, escape};
use crate::recipe::section::{BuiltinCall, Section};
use crate::recipe::{Expr, Text};
use crate::{Built, Builtins, Call, InputKind, Inputs, Recipe, suggest};

const GIVEN_NAMES: [&str; 4] = [MAIN, "metadata", "options", "checkpoint"];

pub(super) struct Scope<'a> {
    pub(super) recipe: &'a Recipe,
    pub(super) section: &'a Section,
    pub(super) inputs: &'a Inputs<'a>,
    pub(super) builtins: &'a Builtins,
    /// `None` while the name is being computed.
    known: RefCell<HashMap<String, Option<Val>>>,
    built: RefCell<HashMap<String, Built>>,
    /// The captures and loop variables that have a value now, innermost last.
    bound: RefCell<Vec<(String, Val)>>,
    /// For each variable, the names that it reads, directly or not, and that nothing defines.
    undefined: RefCell<HashMap<String, Rc<BTreeSet<String>>>>,
    depth: Cell<u64>,
    steps: Cell<u64>,
    /// Bytes of values and names made so far, for all outputs.
    memory: &'a Cell<u64>,
}

impl<'a> Scope<'a> {
    pub(super) fn new(
        recipe: &'a Recipe,
        section: &'a Section,
        inputs: &'a Inputs<'a>,
        builtins: &'a Builtins,
        memory: &'a Cell<u64>,
    ) -> Self {
        let (known, built, bound, undefined, depth, steps) = Default::default();
        Self {
            recipe,
            section,
            inputs,
            builtins,
            known,
            built,
            bound,
            undefined,
            depth,
            steps,
            memory,
        }
    }

    /// Counts memory against the whole run's limit: each expression is bounded, but a recipe has
    /// many.
    pub(super) fn count_memory(&self, bytes: usize) -> Result<()> {
        self.memory.update(|so_far| so_far.saturating_add(bytes as u64));
        self.inputs.limits.check(Limit::HeaderBytes, self.memory.get())
    }

    fn count_values(&self, weight: u64) -> Result<()> {
        let values = usize::try_from(weight).unwrap_or(usize::MAX);
        self.count_memory(values.saturating_mul(size_of::<Val>()))
    }

    /// Evaluates and converts; a failure of either is shown at the expression's line.
    pub(super) fn eval_as<T>(
        &self,
        expr: &Expr,
        convert: impl FnOnce(&Val) -> Result<T>,
    ) -> Result<T> {
        if self.depth.get() == 0 {
            self.steps.set(0);
        }
        let evaluate = || {
            let value = expr::evaluate(&expr.ast, self)?;
            // Variables are remembered, so a chain of them can nest deeper than any one expression.
            self.inputs.limits.check(Limit::Depth, value.depth())?;
            self.count_values(value.weight())?;
            convert(&value)
        };
        evaluate().map_err(|error| expr.place.blame(error))
    }

    /// Like [`eval_as`](Self::eval_as), for a key that may have been left out.
    pub(super) fn eval_optional<T>(
        &self,
        expr: Option<&Expr>,
        convert: impl FnOnce(&Val) -> Result<T>,
    ) -> Result<Option<T>> {
        match expr {
            Some(expr) => self.eval_as(expr, convert).map(Some),
            None => Ok(None),
        }
    }

    /// Like [`eval_as`](Self::eval_as), for a value that may be null or missing.
    pub(super) fn eval_nullable<T>(
        &self,
        expr: &Expr,
        convert: impl FnOnce(&Val) -> Result<T>,
    ) -> Result<Option<T>> {
        self.eval_as(
            expr,
            |value| if value.is_null() { Ok(None) } else { convert(value).map(Some) },
        )
    }

    pub(super) fn eval(&self, expr: &Expr) -> Result<Val> {
        self.eval_as(expr, |value| Ok(value.clone()))
    }

    /// Whether all the conditions hold.
    pub(super) fn holds<'e>(&self, conditions: impl IntoIterator<Item = &'e Expr>) -> Result<bool> {
        for condition in conditions {
            if !self.eval(condition)?.is_true() {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Runs `work` with the captures as variables: a number if one is digits, and else text.
    pub(super) fn with_captures<T>(&self, captures: &Bindings, work: impl FnOnce() -> T) -> T {
        let value = |text: &String| text.parse().map_or_else(|_| Val::text(text), Val::Int);
        let bound = captures.keys().cloned().zip(captures.values().map(value));
        let outer = self.bound.replace(bound.filter(|(name, _)| !self.defines(name)).collect());
        let result = work();
        self.bound.replace(outer);
        result
    }

    /// Those of `names`, and of the names that they read in turn, that can only be captures.
    pub(super) fn undefined_among<'n>(&self, names: Vec<&'n str>) -> Result<BTreeSet<String>>
    where
        'a: 'n,
    {
        let (mut waiting, mut seen, mut undefined) = (names, HashSet::new(), BTreeSet::new());
        while let Some(name) = waiting.pop() {
            self.count_memory(size_of::<&str>())?;
            if !seen.insert(name) || self.inputs.settings.contains_key(name) {
                continue;
            }
            if let Some(variable) = self.section.vars.get(name) {
                variable.ast.collect_names(&mut waiting);
            } else if !self.defines(name) {
                undefined.insert(name.to_owned());
            }
        }
        Ok(undefined)
    }

    fn defines(&self, name: &str) -> bool {
        self.section.vars.contains_key(name)
            || self.section.builtins.contains_key(name)
            || GIVEN_NAMES.contains(&name)
            || self.recipe.all_inputs().any(|spec| spec.name == name)
    }

    /// The bound names that the variable `name` depends on.
    fn bound_for(&self, name: &str) -> Result<Vec<(String, Val)>> {
        if self.bound.borrow().is_empty() {
            return Ok(Vec::new());
        }
        if !self.undefined.borrow().contains_key(name) {
            let undefined = Rc::new(self.undefined_among(vec![name])?);
            self.undefined.borrow_mut().insert(name.to_owned(), undefined);
        }
        let undefined = self.undefined.borrow()[name].clone();
        let mut bound = self.bound.borrow().clone();
        bound.retain(|(capture, _)| undefined.contains(capture));
        Ok(bound)
    }

    pub(super) fn text(&self, text: &Text) -> Result<String> {
        self.render(text, |expr| self.piece(expr))
    }

    pub(super) fn pattern(&self, text: &Text) -> Result<Pattern> {
        let rendered = self.render(text, |expr| Ok(escape(&self.piece(expr)?)))?;
        Pattern::parse(&rendered).map_err(|error| text.place.blame(error))
    }

    /// The text with what `piece` gives for each of its expressions.
    pub(super) fn render(
        &self,
        text: &Text,
        mut piece: impl FnMut(&Expr) -> Result<String>,
    ) -> Result<String> {
        let mut rendered = String::new();
        for (literal, expr) in &text.pieces {
            rendered += literal;
            if let Some(expr) = expr {
                rendered += &piece(expr)?;
            }
        }
        Ok(rendered)
    }

    /// The value of a `${…}`.
    pub(super) fn piece(&self, expr: &Expr) -> Result<String> {
        self.eval_as(expr, |value| match value {
            Val::Null | Val::Missing(_) => Err(value.is_not("text or a number")),
            // A config may write 27 as 27.0.
            Val::Float(x) => Ok(x.to_string()),
            _ => Ok(value.to_string()),
        })
    }

    /// Runs the section's built-in called `name`, unless that has happened, and takes what it made.
    pub(super) fn take_built(&self, name: &str) -> Result<Option<Built>> {
        self.lookup(name)?;
        Ok(self.built.borrow_mut().remove(name))
    }

    pub(super) fn has_read(&self, name: &str) -> bool {
        self.known.borrow().contains_key(name)
    }

    fn compute(&self, name: &str) -> Result<Val> {
        let (section, inputs) = (self.section, self.inputs);
        if let Some(value) = inputs.settings.get(name) {
            return self.setting(name, value);
        }
        let spec = self.recipe.all_inputs().find(|spec| spec.name == name);
        if let Some(input) = inputs.get(name) {
            return match (&input.file, spec.map(|spec| spec.kind)) {
                (Some(file), Some(InputKind::Json)) => {
                    Ok(json::read_tree(&**file, &inputs.limits)?.into())
                }
                _ => Ok(Val::text(&input.name)),
            };
        }
        if let Some(expr) = section.vars.get(name) {
            return self.eval(expr);
        }
        if let Some(call) = section.builtins.get(name) {
            return self.run(name, call);
        }
        match name {
            _ if spec.is_some() && name != "config" => {
                Ok(Val::missing(format!("options.with = {name}")))
            }
            "config" => self.json_file("config.json", MAIN),
            "metadata" => Ok(inputs.main.store.map_or(Val::Null, |store| store.metadata().into())),
            "checkpoint" => match inputs.main.model() {
                Some(model) => Ok(model.checkpoint().values.to_json(&inputs.limits)?.into()),
                None => Ok(Val::missing(name)),
            },
            "options" => Ok(Val::map([
                ("name".to_owned(), inputs.model_name.as_deref().map_or(Val::Null, Val::text)),
                ("dtype".to_owned(), inputs.dtype.as_deref().map_or(Val::Null, Val::text)),
                ("reverse".to_owned(), Val::Bool(self.recipe.inverted.is_some())),
            ])),
            _ => Err(self.not_defined(name)),
        }
    }

    fn not_defined(&self, name: &str) -> Error {
        if let Some(error) = self.recipe.unmet_need(name) {
            return error;
        }
        let mut names = self.recipe.public_variables(self.section);
        let builtins = self.section.builtins.iter();
        let own = builtins.filter(|(_, call)| !call.place.document().built_in);
        names.extend(own.map(|(name, _)| name.as_str()));
        names.extend(self.recipe.all_inputs().map(|spec| spec.name.as_str()));
        names.extend(GIVEN_NAMES);
        let help = if self.section.ranges.contains_key(name) {
            format!("it is a capture, so outside a rule write `[… for {name} in range(…)]`")
        } else {
            format!("{} (plain text goes in single quotes: \"'{name}'\")", suggest(name, names))
        };
        Error::invalid(format!("`{name}` is not defined")).with_help(help)
    }

    /// Text in place of a flag or a number would count as true, or fail far from its cause.
    fn setting(&self, name: &str, text: &str) -> Result<Val> {
        let json = match text {
            "True" | "False" => text.to_lowercase(),
            "None" => "null".to_owned(),
            _ => text.to_owned(),
        };
        let value = serde_json::from_str::<Json>(&json).map_or_else(|_| Val::text(text), Val::from);
        let default = || self.section.vars.get(name).and_then(|expr| self.eval(expr).ok());
        if matches!(value, Val::Text(_))
            && let Some(default @ (Val::Bool(_) | Val::Int(_) | Val::Float(_))) = default()
        {
            return Err(Error::invalid(format!(
                "`options.set = {name}={text}`: the variable takes a value like {default}, not text"
            )));
        }
        Ok(value)
    }

    fn run(&self, name: &str, call: &BuiltinCall) -> Result<Val> {
        let Some(input) = self.inputs.get(&call.input) else { return Ok(Val::Null) };
        if !self.holds(&call.when)? {
            return Ok(Val::Null);
        }
        let Some(function) = self.builtins.functions.get(&call.function) else {
            if call.optional {
                return Ok(Val::Null);
            }
            let help = suggest(&call.function, self.builtins.functions.keys().map(String::as_str));
            return Err(call
                .place
                .error(format!("there is no built-in `{}`", call.function), help));
        };
        let (mut args, mut json) = (Metadata::new(), serde_json::Map::new());
        for (key, expr) in &call.args {
            self.eval_nullable(expr, |value| {
                match value {
                    Val::Map(_) => drop(json.insert(key.clone(), value.to_json())),
                    _ => drop(args.insert(key, value.to_value()?)),
                }
                Ok(())
            })?;
        }
        let built = function(&Call { input, args, json, limits: &self.inputs.limits })
            .map_err(|error| call.place.blame(error))?;
        let plain = built.values.iter().map(|(key, value)| (key.to_owned(), Val::from(value)));
        let nested = built.json.iter().map(|(key, json)| (key.clone(), Val::from(json.clone())));
        let values = Val::map(plain.chain(nested));
        self.count_values(values.weight() + Val::from(&built.metadata).weight())?;
        self.count_memory(built.files.iter().map(|(_, bytes)| bytes.len()).sum())?;
        self.built.borrow_mut().insert(name.to_owned(), built);
        Ok(values)
    }
}

impl Context for Scope<'_> {
    fn lookup(&self, name: &str) -> Result<Val> {
        if let Some((_, value)) = self.bound.borrow().iter().rfind(|(bound, _)| bound == name) {
            return Ok(value.clone());
        }
        let bound = self.bound_for(name)?;
        let mut key = name.to_owned();
        for (capture, value) in &bound {
            key += &format!(" {capture}={}", value.to_json());
        }
        if let Some(state) = self.known.borrow().get(&key) {
            let circular = || Error::invalid(format!("`{name}` is defined by way of itself"));
            return state.clone().ok_or_else(circular);
        }

        self.count_memory(key.len())?;
        self.known.borrow_mut().insert(key.clone(), None);
        let outer = self.bound.replace(bound);
        let computed = self.compute(name);
        self.bound.replace(outer);
        match &computed {
            Ok(value) => self.known.borrow_mut().insert(key, Some(value.clone())),
            Err(_) => self.known.borrow_mut().remove(&key),
        };
        computed
    }

    fn call(&self, function: &str, args: &[Val]) -> Result<Val> {
        self.query(function, args)
    }

    fn bind(&self, name: &str, value: Val, step: &dyn Fn() -> Result<Val>) -> Result<Val> {
        self.bound.borrow_mut().push((name.to_owned(), value));
        let result = step();
        self.bound.borrow_mut().pop();
        result
    }

    fn descend(&self, step: &dyn Fn() -> Result<Val>) -> Result<Val> {
        self.charge(1)?;
        self.inputs.limits.check(Limit::Depth, self.depth.get() + 1)?;
        self.depth.update(|depth| depth + 1);
        let value = step();
        self.depth.update(|depth| depth - 1);
        value
    }

    fn charge(&self, steps: u64) -> Result<()> {
        self.steps.update(|so_far| so_far.saturating_add(steps));
        self.inputs.limits.check(Limit::Expression, self.steps.get())?;
        self.count_values(steps)
    }
}

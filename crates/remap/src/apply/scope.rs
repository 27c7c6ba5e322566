//! The names and functions that one output's expressions see. Each name is computed once, when first used.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;

use serde_json::Value as Json;
use tensorferry_store::{Error, Limit, Metadata, Result, TensorStore, json};

use crate::expr::{self, Context, Val};
use crate::inputs::MAIN;
use crate::pattern::{Bindings, Pattern, escape};
use crate::recipe::section::{BuiltinCall, Section};
use crate::recipe::{Expr, Text};
use crate::{Built, Builtins, Call, InputKind, Inputs, Recipe, suggest};

const GIVEN_NAMES: [&str; 3] = [MAIN, "metadata", "options"];
const FUNCTIONS: &str = "the functions are len(x), int(x), str(x), lower(x), log(x), min(a, b), max(a, b), find(list, x), cycle(list, n), \
    numbered(x), tied(a, b), and \
                         has(pattern), count(pattern), shape(name), dtype(name), values(name) and json(path), which take an input's name too";

pub(super) struct Scope<'a> {
    pub(super) recipe: &'a Recipe,
    pub(super) section: &'a Section,
    pub(super) inputs: &'a Inputs<'a>,
    pub(super) builtins: &'a Builtins,
    /// `None` while the name is being computed.
    known: RefCell<HashMap<String, Option<Val>>>,
    built: RefCell<HashMap<String, Built>>,
    depth: Cell<u64>,
    steps: Cell<u64>,
    /// Bytes of values and names made so far, for all outputs.
    held: &'a Cell<u64>,
}

impl<'a> Scope<'a> {
    pub(super) fn new(
        recipe: &'a Recipe,
        section: &'a Section,
        inputs: &'a Inputs<'a>,
        builtins: &'a Builtins,
        held: &'a Cell<u64>,
    ) -> Self {
        let (known, built, depth, steps) = Default::default();
        Self { recipe, section, inputs, builtins, known, built, depth, steps, held }
    }

    /// Counts memory against the whole run's limit: each expression is bounded, but a recipe has many.
    pub(super) fn hold(&self, bytes: usize) -> Result<()> {
        self.held.update(|so_far| so_far.saturating_add(bytes as u64));
        self.inputs.limits.check(Limit::HeaderBytes, self.held.get())
    }

    fn hold_values(&self, weight: u64) -> Result<()> {
        self.hold(usize::try_from(weight).unwrap_or(usize::MAX).saturating_mul(size_of::<Val>()))
    }

    /// [`Pattern::fill`], counted as held.
    pub(super) fn fill(&self, pattern: &Pattern, bindings: &Bindings) -> Result<String> {
        let name = pattern.fill(bindings);
        self.hold(name.len()).map(|()| name)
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
        expr::evaluate(&expr.ast, self)
            .and_then(|value| {
                // Variables are remembered, so a chain of them can nest deeper than any one expression.
                self.inputs.limits.check(Limit::Depth, value.depth())?;
                self.hold_values(value.weight())?;
                convert(&value)
            })
            .map_err(|error| expr.place.blame(error))
    }

    pub(super) fn eval(&self, expr: &Expr) -> Result<Val> {
        self.eval_as(expr, |value| Ok(value.clone()))
    }

    /// Whether all the conditions hold.
    pub(super) fn holds<'e>(&self, conditions: impl IntoIterator<Item = &'e Expr>) -> Result<bool> {
        conditions
            .into_iter()
            .try_fold(true, |so_far, condition| Ok(so_far && self.eval(condition)?.is_true()))
    }

    pub(super) fn text(&self, text: &Text) -> Result<String> {
        self.render(text, str::to_owned)
    }

    pub(super) fn pattern(&self, text: &Text) -> Result<Pattern> {
        Pattern::parse(&self.render(text, escape)?).map_err(|error| text.place.blame(error))
    }

    fn render(&self, text: &Text, quote: fn(&str) -> String) -> Result<String> {
        let mut rendered = String::new();
        for (literal, expr) in &text.pieces {
            rendered += literal;
            if let Some(expr) = expr {
                rendered += &self.eval_as(expr, |value| match value {
                    Val::Null(_) => Err(value.is_not("text or a number")),
                    // A config may write 27 as 27.0.
                    Val::Float(x) => Ok(x.to_string()),
                    _ => Ok(quote(&value.to_string())),
                })?;
            }
        }
        Ok(rendered)
    }

    /// Runs the section's built-in called `name`, if that has not happened yet, and takes what it made.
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
            "config" => self.json_file("config.json", MAIN),
            "metadata" => Ok(inputs.main.store.map_or(Val::NULL, |store| store.metadata().into())),
            "options" => Ok(Val::map([
                ("dtype".to_owned(), inputs.dtype.as_deref().map_or(Val::NULL, Val::text)),
                ("reverse".to_owned(), Val::Bool(self.recipe.inverted.is_some())),
            ])),
            _ if spec.is_some() => Ok(Val::Null(Some(format!("--with {name}").into()))),
            _ => {
                let declared =
                    section.vars.keys().chain(section.builtins.keys()).map(String::as_str);
                let names = declared
                    .chain(self.recipe.all_inputs().map(|spec| spec.name.as_str()))
                    .chain(GIVEN_NAMES);
                let help = format!(
                    "{} (plain text goes in single quotes: \"'{name}'\")",
                    suggest(name, names)
                );
                Err(Error::invalid(format!("`{name}` is not defined")).with_help(help))
            }
        }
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
                "the variable takes a value like {default}, not text"
            ))
            .in_file(format!("--set {name}={text}")));
        }
        Ok(value)
    }

    fn run(&self, name: &str, call: &BuiltinCall) -> Result<Val> {
        let Some(input) = self.inputs.get(&call.input) else { return Ok(Val::NULL) };
        if !self.holds(&call.when)? {
            return Ok(Val::NULL);
        }
        let function = self.builtins.functions.get(&call.function).ok_or_else(|| {
            let known = self.builtins.functions.keys().map(String::as_str);
            call.place.error(
                format!("there is no built-in `{}`", call.function),
                suggest(&call.function, known),
            )
        })?;
        let mut args = Metadata::new();
        for (key, expr) in &call.args {
            let value = self
                .eval_as(expr, |value| (!value.is_null()).then(|| value.to_value()).transpose())?;
            args.extend(value.map(|value| (key, value)));
        }
        let built = function(&Call { input, args, limits: &self.inputs.limits })
            .map_err(|error| call.place.blame(error))?;
        let values = Val::from(&built.values);
        self.hold_values(values.weight() + Val::from(&built.metadata).weight())?;
        self.hold(built.files.iter().map(|(_, bytes)| bytes.len()).sum())?;
        self.built.borrow_mut().insert(name.to_owned(), built);
        Ok(values)
    }

    fn json_file(&self, path: &str, input: &str) -> Result<Val> {
        let folder = self.inputs.get(input).and_then(|input| input.folder.as_ref());
        match folder.map(|folder| folder.open(path)).transpose()?.flatten() {
            Some(file) => Ok(json::read_tree(&*file, &self.inputs.limits)?.into()),
            None => Ok(Val::Null(Some(path.into()))),
        }
    }

    /// The tensors that match, counted as far as `most`.
    fn count(&self, store: Option<&dyn TensorStore>, pattern: &str, most: usize) -> Result<usize> {
        let pattern = Pattern::parse(pattern)?;
        let names = store.iter().flat_map(|store| store.names());
        let matches =
            names.filter_map(|name| pattern.matches(name, &self.inputs.limits).transpose());
        matches.take(most).try_fold(0, |count, found| found.map(|_| count + 1))
    }
}

impl Context for Scope<'_> {
    fn lookup(&self, name: &str) -> Result<Val> {
        if let Some(state) = self.known.borrow().get(name) {
            return state
                .clone()
                .ok_or_else(|| Error::invalid(format!("`{name}` is defined by way of itself")));
        }
        self.known.borrow_mut().insert(name.to_owned(), None);
        let value =
            self.compute(name).inspect_err(|_| drop(self.known.borrow_mut().remove(name)))?;
        self.known.borrow_mut().insert(name.to_owned(), Some(value.clone()));
        Ok(value)
    }

    fn call(&self, function: &str, args: &[Val]) -> Result<Val> {
        let unknown = || {
            Error::invalid(format!("there is no function `{function}` for these arguments"))
                .with_help(FUNCTIONS)
        };
        let (name, second) = match args {
            _ if !["has", "count", "shape", "dtype", "values", "json", "tied"]
                .contains(&function) =>
            {
                return Err(unknown());
            }
            [name] => (name.as_text()?, None),
            [name, second] => (name.as_text()?, Some(second.as_text()?)),
            _ => return Err(unknown()),
        };
        let input = second.filter(|_| function != "tied").unwrap_or(MAIN);
        let store = self.inputs.store(input);
        let get = |name: &str| store.and_then(|store| store.get(name));
        Ok(match (function, get(name)) {
            ("json", _) => self.json_file(name, input)?,
            ("count", _) => Val::Int(self.count(store, name, usize::MAX)? as i64),
            ("has", _) => Val::Bool(self.count(store, name, 1)? > 0),
            ("tied", tensor) => Val::Bool(
                tensor.zip(second.and_then(get)).is_some_and(|(a, b)| a.identity() == b.identity()),
            ),
            ("shape" | "dtype" | "values", None) => Val::Null(Some(name.into())),
            ("shape", Some(tensor)) => {
                Val::List(tensor.shape().iter().map(|&extent| Val::Int(extent as i64)).collect())
            }
            ("dtype", Some(tensor)) => Val::text(tensor.dtype().name()),
            ("values", Some(tensor)) => {
                self.charge(tensor.element_count())?;
                Val::List(
                    tensor
                        .cast(tensorferry_store::DType::F64)?
                        .to_vec()?
                        .into_iter()
                        .map(Val::Float)
                        .collect(),
                )
            }
            _ => return Err(unknown()),
        })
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
        self.hold_values(steps)
    }
}

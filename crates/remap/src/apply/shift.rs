//! A `${…}` that only adds to a capture, as in `${i + 1}`.
//!
//! The capture can be worked out from a name without a range, so a recipe with one runs both ways on
//! a model of any depth.

use tensorferry_store::Result;

use super::captures::PerCapture;
use super::scope::Scope;
use crate::expr::Ast;
use crate::pattern::Bindings;

pub(super) struct Shift {
    pub(super) capture: String,
    /// What is added to it.
    pub(super) by: i64,
}

impl Shift {
    /// The shift that `computed` is, if it is one.
    pub(super) fn of(computed: &PerCapture<String>, scope: &Scope<'_>) -> Result<Option<Self>> {
        let [capture] = Vec::from_iter(&computed.captures)[..] else { return Ok(None) };
        if !only_adds_to(capture, computed.ast(), scope)? {
            return Ok(None);
        }
        let zero = Bindings::new().with(capture.clone(), "0".to_owned());
        let at_zero = computed.get(&zero, scope, |expr| scope.piece(expr))?;
        Ok(at_zero.parse().ok().map(|by| Self { capture: capture.clone(), by }))
    }

    /// The value of the capture for which a name has `shown`, if there is one.
    pub(super) fn undo(&self, shown: &str) -> Option<String> {
        // A sum is never written as `01`.
        let sum = shown.parse::<i64>().ok().filter(|sum| sum.to_string() == shown)?;
        let value = sum.checked_sub(self.by).filter(|value| *value >= 0)?;
        Some(value.to_string())
    }
}

/// Whether `ast` is `capture`, plus or minus things that read no capture.
fn only_adds_to(capture: &str, ast: &Ast, scope: &Scope<'_>) -> Result<bool> {
    let is_constant = |ast: &Ast| -> Result<bool> {
        let mut names = Vec::new();
        ast.collect_names(&mut names);
        Ok(scope.undefined_among(names)?.is_empty())
    };
    match ast {
        Ast::Name(name) => Ok(name == capture),
        Ast::Binary("+" | "-", terms) if is_constant(&terms[1])? => {
            only_adds_to(capture, &terms[0], scope)
        }
        Ast::Binary("+", terms) if is_constant(&terms[0])? => {
            only_adds_to(capture, &terms[1], scope)
        }
        _ => Ok(false),
    }
}

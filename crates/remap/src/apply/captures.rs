//! Expressions that read a rule's captures, and the numbers that a capture may be.
//!
//! A model has many tensors and few values of `i`, so each result is remembered under the captures
//! that the expression reads. One that reads none is evaluated once.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};
use std::rc::Rc;

use tensorferry_store::Result;

use super::scope::Scope;
use crate::expr::{Ast, Val};
use crate::pattern::{Bindings, Kind};
use crate::recipe::Expr;

/// An expression, with its value for each combination so far of the captures that it reads.
pub(super) struct PerCapture<T> {
    expr: Expr,
    pub(super) captures: BTreeSet<String>,
    known: RefCell<HashMap<Bindings, T>>,
}

impl<T: Clone> PerCapture<T> {
    pub(super) fn new(expr: &Expr, scope: &Scope<'_>) -> Result<Self> {
        let mut names = Vec::new();
        expr.ast.collect_names(&mut names);
        let captures = scope.undefined_among(names)?;
        Ok(Self { expr: expr.clone(), captures, known: RefCell::default() })
    }

    pub(super) fn ast(&self) -> &Ast {
        &self.expr.ast
    }

    /// Whether `bindings` have all that it reads of `captures`.
    pub(super) fn is_settled(&self, bindings: &Bindings, captures: &HashMap<String, Kind>) -> bool {
        self.captures
            .iter()
            .all(|name| bindings.get(name).is_some() || !captures.contains_key(name))
    }

    pub(super) fn get(
        &self,
        bindings: &Bindings,
        scope: &Scope<'_>,
        evaluate: impl FnOnce(&Expr) -> Result<T>,
    ) -> Result<T> {
        let read = only(bindings, &self.captures);
        if let Some(value) = self.known.borrow().get(&read) {
            return Ok(value.clone());
        }
        let value = scope.with_captures(&read, || evaluate(&self.expr))?;
        self.known.borrow_mut().insert(read, value.clone());
        Ok(value)
    }
}

impl PerCapture<bool> {
    pub(super) fn holds(&self, bindings: &Bindings, scope: &Scope<'_>) -> Result<bool> {
        self.get(bindings, scope, |expr| scope.holds([expr]))
    }
}

/// The bindings of `names` alone.
pub(super) fn only(bindings: &Bindings, names: &BTreeSet<String>) -> Bindings {
    names.iter().filter_map(|name| Some((name.clone(), bindings.get(name)?.clone()))).collect()
}

/// The numbers that a capture may be.
#[derive(Clone)]
pub(super) enum Numbers {
    Any,
    Below(usize),
    Listed(Rc<[usize]>),
}

impl Numbers {
    pub(super) fn from_value(value: &Val) -> Result<Self> {
        match value {
            Val::Null => Ok(Self::Any),
            Val::List(items) => {
                items.iter().map(Val::as_int).collect::<Result<_>>().map(Self::Listed)
            }
            _ => value.as_int().map(Self::Below),
        }
    }

    pub(super) fn contains(&self, digits: &str) -> bool {
        let number = digits.parse().unwrap_or(usize::MAX);
        match self {
            Self::Any => true,
            Self::Below(count) => number < *count,
            Self::Listed(numbers) => numbers.contains(&number),
        }
    }
}

//! The named pieces of Rust that a recipe may call for what cannot be data.

use std::fmt;
use std::sync::Arc;

use indexmap::IndexMap;
use tensorferry_store::{
    DType, DTypeChoice, Limits, Metadata, Notice, Result, Tensor, TensorStore,
};

use crate::Input;

type Function = dyn Fn(&Call<'_>) -> Result<Built> + Send + Sync;
type Operation = dyn Fn(&Tensor) -> Result<Tensor> + Send + Sync;
type Mix = dyn Fn(&dyn TensorStore) -> Result<DTypeChoice> + Send + Sync;

/// A set of built-ins. The `tensorferry` crate has the standard one, which the built-in recipes need.
#[derive(Clone, Default)]
pub struct Builtins {
    pub(crate) functions: IndexMap<String, Arc<Function>>,
    pub(crate) operations: IndexMap<String, Arc<Operation>>,
    pub(crate) dtypes: Vec<DType>,
    pub(crate) mixes: IndexMap<String, Arc<Mix>>,
}

impl Builtins {
    /// The empty set.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a function that a recipe's `[builtins]` can call by `name`.
    #[must_use]
    pub fn with_function(
        mut self,
        name: impl Into<String>,
        function: impl Fn(&Call<'_>) -> Result<Built> + Send + Sync + 'static,
    ) -> Self {
        self.functions.insert(name.into(), Arc::new(function));
        self
    }

    /// Adds an operation on a tensor, which a rule's `call` can name.
    #[must_use]
    pub fn with_operation(
        mut self,
        name: impl Into<String>,
        operation: impl Fn(&Tensor) -> Result<Tensor> + Send + Sync + 'static,
    ) -> Self {
        self.operations.insert(name.into(), Arc::new(operation));
        self
    }

    /// Adds quantised dtypes, which a recipe's casts can name.
    #[must_use]
    pub fn with_dtypes(mut self, dtypes: impl IntoIterator<Item = DType>) -> Self {
        self.dtypes.extend(dtypes);
        self
    }

    /// Adds a quantisation mix, which [`Inputs::dtype`](crate::Inputs::dtype) can name. `choose` is given
    /// the finished output.
    #[must_use]
    pub fn with_mix(
        mut self,
        name: impl Into<String>,
        choose: impl Fn(&dyn TensorStore) -> Result<DTypeChoice> + Send + Sync + 'static,
    ) -> Self {
        self.mixes.insert(name.into(), Arc::new(choose));
        self
    }
}

impl fmt::Debug for Builtins {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.functions.keys().chain(self.mixes.keys())).finish()
    }
}

/// What a built-in function is given.
#[derive(Debug)]
#[non_exhaustive]
pub struct Call<'a> {
    /// The input that the recipe points it at.
    pub input: &'a Input<'a>,
    /// Its arguments: `i64`, `f64`, `bool`, strings, or arrays of one of those. A null one is absent.
    pub args: Metadata,
    /// Those of its arguments that are tables.
    pub json: serde_json::Map<String, serde_json::Value>,
    /// The limits of this run.
    pub limits: &'a Limits,
}

/// What a built-in function gives.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Built {
    /// Values for the recipe's expressions, as `name.key`.
    pub values: Metadata,
    /// More such values, which may be tables, or lists of anything.
    pub json: serde_json::Map<String, serde_json::Value>,
    /// Metadata for the output. The recipe's own keys win.
    pub metadata: Metadata,
    /// Files to write beside the output, by name.
    pub files: Vec<(String, Vec<u8>)>,
    /// What the user should know.
    pub notices: Vec<Notice>,
}

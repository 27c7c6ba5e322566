//! The named pieces of Rust that a recipe may call for what cannot be data.

use std::fmt;
use std::sync::Arc;

use indexmap::IndexMap;
use tensorferry_store::{DType, Limits, Metadata, Model, Notice, Result, Tensor};

use crate::Input;

type Function = dyn Fn(&Call<'_>) -> Result<Built> + Send + Sync;
type Operation = dyn Fn(&Tensor) -> Result<Tensor> + Send + Sync;

type Quantiser = dyn Fn(Model, &str) -> Result<Model> + Send + Sync;

/// A set of built-ins. The `tensorferry` crate has the standard one, which the built-in recipes need.
#[derive(Clone, Default)]
pub struct Builtins {
    pub(crate) functions: IndexMap<String, Arc<Function>>,
    pub(crate) operations: IndexMap<String, Arc<Operation>>,
    pub(crate) dtypes: Vec<DType>,
    pub(crate) quantiser: Option<Arc<Quantiser>>,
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

    /// Sets what [`Recipe::apply`](crate::Recipe::apply) does with an output whose dtype, such as
    /// `q4_k_m`, is not a floating one.
    #[must_use]
    pub fn with_quantiser(
        mut self,
        quantise: impl Fn(Model, &str) -> Result<Model> + Send + Sync + 'static,
    ) -> Self {
        self.quantiser = Some(Arc::new(quantise));
        self
    }
}

impl fmt::Debug for Builtins {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.functions.keys()).finish()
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

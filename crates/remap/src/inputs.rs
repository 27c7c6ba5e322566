//! What a recipe is run on.

use std::fmt;
use std::sync::Arc;

use indexmap::IndexMap;
use tensorferry_store::{Allowed, DType, Folder, Limits, Model, Source, Tensor, TensorStore};

/// The name by which a recipe knows its main input.
pub(crate) const MAIN: &str = "input";

/// One thing that a recipe reads: weights, the folder around them, or a single file.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct Input<'a> {
    /// What to call it, such as the model's name.
    pub name: String,
    /// Its tensors.
    pub store: Option<&'a dyn TensorStore>,

    /// The folder with its config and tokenizer.
    pub folder: Option<Arc<dyn Folder>>,
    /// The file, if it is one that is not weights.
    pub file: Option<Arc<dyn Source>>,
}

impl<'a> Input<'a> {
    /// An input with nothing in it yet.
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), ..Self::default() }
    }

    /// Sets [`store`](Self::store). A [`Model`] brings its name and its files along.
    #[must_use]
    pub fn with_store(mut self, store: &'a dyn TensorStore) -> Self {
        self.store = Some(store);
        if let Some(model) = store.as_model() {
            self.name.clone_from(&model.name);
            if !model.files.is_none() {
                self.folder = Some(Arc::new(model.files.clone()));
            }
        }
        self
    }

    /// Sets [`folder`](Self::folder).
    #[must_use]
    pub fn with_folder(mut self, folder: Arc<dyn Folder>) -> Self {
        self.folder = Some(folder);
        self
    }

    /// Sets [`file`](Self::file).
    #[must_use]
    pub fn with_file(mut self, file: Arc<dyn Source>) -> Self {
        self.file = Some(file);
        self
    }

    /// What an error calls it.
    pub(crate) fn path(&self) -> &str {
        self.model().map_or(&self.name, Model::path)
    }

    pub(crate) fn model(&self) -> Option<&'a Model> {
        self.store?.as_model()
    }
}

impl<'a, S: TensorStore> From<&'a S> for Input<'a> {
    fn from(store: &'a S) -> Self {
        Self::new("model").with_store(store)
    }
}

impl<'a> From<&'a dyn TensorStore> for Input<'a> {
    fn from(store: &'a dyn TensorStore) -> Self {
        Self::new("model").with_store(store)
    }
}

impl fmt::Debug for Input<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Input")
            .field("name", &self.name)
            .field("folder", &self.folder)
            .finish_non_exhaustive()
    }
}

/// The inputs and settings of one run of a recipe.
#[derive(Clone, Debug)]
pub struct Inputs<'a> {
    pub(crate) main: Input<'a>,
    pub(crate) further: IndexMap<String, Input<'a>>,
    pub(crate) settings: IndexMap<String, String>,
    pub(crate) dtype: Option<String>,
    pub(crate) allowed: Allowed,
    pub(crate) allow_overflow: bool,
    pub(crate) only_tensors: bool,
    pub(crate) model_name: Option<String>,
    pub(crate) limits: Limits,
}

impl<'a> Inputs<'a> {
    /// The main input alone: a reference to a [`Model`] or any other store, or an [`Input`].
    pub fn new(main: impl Into<Input<'a>>) -> Self {
        let main = main.into();
        Self {
            limits: main.model().map(|model| model.limits.clone()).unwrap_or_default(),
            main,
            further: IndexMap::new(),
            settings: IndexMap::new(),
            dtype: None,
            allowed: Allowed::default(),
            allow_overflow: false,
            only_tensors: false,
            model_name: None,
        }
    }

    /// Gives one of the recipe's further [`inputs`](crate::Recipe::inputs).
    #[must_use]
    pub fn with(mut self, name: impl Into<String>, input: impl Into<Input<'a>>) -> Self {
        self.further.insert(name.into(), input.into());
        self
    }

    /// Overrides one of the recipe's variables. `value` is JSON, or else plain text.
    #[must_use]
    pub fn set(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.settings.insert(name.into(), value.into());
        self
    }

    /// The dtype that is asked for, which the recipe can read. [`Recipe::apply`](crate::Recipe::apply)
    /// gives it to the floating and quantised tensors that the recipe does not fix. It is `f16`,
    /// `bf16`, `f32`, `f64`, or one that the [`Builtins`](crate::Builtins) can quantise to.
    #[must_use]
    pub fn dtype(mut self, name: impl Into<String>) -> Self {
        self.dtype = Some(name.into());
        self
    }

    /// Makes missing and mis-shaped tensors warnings, and leaves them out.
    #[must_use]
    pub fn allow_incomplete(mut self, allow: bool) -> Self {
        self.allowed.incomplete = allow;
        self
    }

    /// Makes it a warning that the output's runtime will compute something else than the input's.
    #[must_use]
    pub fn allow_inexact(mut self, allow: bool) -> Self {
        self.allowed.inexact = allow;
        self
    }

    /// Lets a cast turn finite values infinite.
    #[must_use]
    pub fn allow_overflow(mut self, allow: bool) -> Self {
        self.allow_overflow = allow;
        self
    }

    /// Says what the user calls the model, which a recipe reads as `options.name`.
    #[must_use]
    pub fn model_name(mut self, name: Option<&str>) -> Self {
        self.model_name = name.map(str::to_owned);
        self
    }

    /// Leaves out the metadata and the files that the recipe would make, and so reads no tokenizer.
    #[must_use]
    pub fn only_tensors(mut self, only: bool) -> Self {
        self.only_tensors = only;
        self
    }

    /// Sets the limits on expressions and on the files that the recipe reads.
    #[must_use]
    pub fn limits(mut self, limits: Limits) -> Self {
        self.limits = limits;
        self
    }

    pub(crate) fn get(&self, name: &str) -> Option<&Input<'a>> {
        if name == MAIN { Some(&self.main) } else { self.further.get(name) }
    }

    pub(crate) fn store(&self, name: &str) -> Option<&'a dyn TensorStore> {
        self.get(name)?.store
    }

    /// The dtype that `tensor`, which is called `name` in `input`, had before any arithmetic.
    pub(crate) fn dtype_of(&self, input: &str, name: &str, tensor: &Tensor) -> DType {
        let model = self.get(input).and_then(Input::model);
        model.and_then(|model| model.dtype_of(name)).unwrap_or(tensor.dtype())
    }
}

//! What an adapter does, in terms that belong to no library.
//!
//! A dialect's reader makes one of these from the adapter alone. It resolves all that its library
//! keeps in a config or in names, so each pair has its own scale and its axes in one order.

use tensorferry_store::{Metadata, Model, Result, Tensor};

/// What an adapter does to its base.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Adapter {
    /// What it was read from, for its path, its notices and its tokenizer.
    pub source: Model,
    /// The products to add.
    pub pairs: Vec<Pair>,
    /// The other changes to add.
    pub differences: Vec<Difference>,
    /// The tensors to replace, before the products are added.
    pub wholes: Vec<Whole>,
    /// The rows to replace, after the whole tensors and before the products.
    pub token_rows: Vec<TokenRows>,
    /// Whether a change to a tied embedding or head is one to both. Otherwise it unties them.
    pub keeps_tie: bool,
    /// The class of the model that was trained, which matters if the adapter brings a head.
    pub class: Option<Class>,
    /// The alpha that it states, if it has just one. It is part of each pair's scale already.
    pub alpha: Option<f64>,
    /// The runtime whose names and layouts it has, unless they are those of transformers.
    pub runtime: Option<&'static str>,
    /// Whether its names are `MODEL/LAYER`, for the models of an image or video pipeline, and have yet
    /// to be looked up there and [renamed](Self::renamed).
    pub is_for_pipeline: bool,
    /// What its base's metadata must say.
    pub expects: Metadata,
}

impl Adapter {
    /// An adapter that does nothing yet.
    pub fn new(source: Model) -> Self {
        Self {
            source,
            pairs: Vec::new(),
            differences: Vec::new(),
            wholes: Vec::new(),
            token_rows: Vec::new(),
            keeps_tie: false,
            class: None,
            alpha: None,
            runtime: None,
            is_for_pipeline: false,
            expects: Metadata::new(),
        }
    }

    /// The names of the layers and tensors that it changes.
    pub fn targets(&self) -> impl Iterator<Item = &str> {
        let pairs = self.pairs.iter().map(|pair| pair.name.as_str());
        let differences = self.differences.iter().map(|it| it.name.as_str());
        let wholes = self.wholes.iter().map(|whole| whole.name.as_str());
        let rows = self.token_rows.iter().map(|rows| rows.module.as_str());
        pairs.chain(differences).chain(wholes).chain(rows)
    }

    /// What it has for those of its [targets](Self::targets) that are `wanted`.
    pub fn only(&self, wanted: impl Fn(&str) -> bool) -> Self {
        let mut kept = self.clone();
        kept.pairs.retain(|pair| wanted(&pair.name));
        kept.differences.retain(|difference| wanted(&difference.name));
        kept.wholes.retain(|whole| wanted(&whole.name));
        kept.token_rows.retain(|rows| wanted(&rows.module));
        kept
    }

    /// What it has for those of its [targets](Self::targets) whose tensor `find` names in a base.
    pub fn renamed(&self, find: impl Fn(&str) -> Option<String>) -> Self {
        let rename = |name: &mut String, ending: &str| {
            let found = find(name).unwrap_or_default();
            *name = found.strip_suffix(ending).unwrap_or(&found).to_owned();
        };
        let mut kept = self.only(|name| find(name).is_some());
        kept.is_for_pipeline = false;
        for pair in &mut kept.pairs {
            let names_a_tensor = matches!(pair.layer, Layer::Tensor(_));
            rename(&mut pair.name, if names_a_tensor { "" } else { ".weight" });
        }
        kept.differences.iter_mut().for_each(|it| rename(&mut it.name, ""));
        kept.wholes.iter_mut().for_each(|it| rename(&mut it.name, ""));
        kept.token_rows.iter_mut().for_each(|it| rename(&mut it.module, ".weight"));
        kept
    }
}

/// `scale * values`, to add to a tensor.
#[derive(Clone, Debug)]
pub struct Difference {
    /// The base's name for the tensor.
    pub name: String,
    /// In its shape, or with the axes after the first as one.
    pub values: Tensor,
    /// What they are multiplied by.
    pub scale: f64,
    /// The adapter's tensors that they come from.
    pub sources: Vec<String>,
}

/// The two matrices for one layer, whose outputs gain `scale * b @ a` times its inputs.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Pair {
    /// The layer's name, without `.weight`. For a [`Layer::Tensor`], the tensor's whole name.
    pub name: String,
    /// What kind of layer that is.
    pub layer: Layer,
    /// `[rank, inputs]`. A convolution's has the kernel's axes after those, and a stack's has its
    /// experts before them.
    pub a: Tensor,
    /// `[outputs, rank]`, with further axes as in `a`. Those of a kernel are 1.
    pub b: Tensor,
    /// What the product is multiplied by.
    pub scale: f64,
    /// What the layer's bias gains, also times `scale`.
    pub bias: Option<Tensor>,
    /// For DoRA: the length that each output's weights are given, after the sum.
    pub magnitudes: Option<Tensor>,
    /// The names of all these in the adapter's file.
    pub sources: Vec<String>,
}

impl Pair {
    /// A pair with no bias or magnitudes.
    pub fn new(
        name: impl Into<String>,
        layer: Layer,
        [a, b]: [Tensor; 2],
        scale: f64,
        sources: Vec<String>,
    ) -> Self {
        Self { name: name.into(), layer, a, b, scale, bias: None, magnitudes: None, sources }
    }

    /// Adds the product of `other`, for the same linear layer. Its rank goes beside this one's.
    pub fn join(&mut self, other: Self) -> Result<()> {
        let ups = [self.b.affine(self.scale, 0.0)?, other.b.affine(other.scale, 0.0)?];
        self.b = Tensor::concat(&ups, 1)?;
        self.a = Tensor::concat(&[self.a.clone(), other.a], 0)?;
        self.scale = 1.0;
        self.sources.extend(other.sources);
        Ok(())
    }
}

/// How a [`Pair`] lies on its base's weight.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Layer {
    /// A linear layer or a convolution. The base's shapes tell if it stores its inputs first.
    Linear {
        /// What to take for that in a base that has no config and gives no sign.
        inputs_first: bool,
    },
    /// A table with a row for each input.
    Embedding,
    /// A matrix, or a stack of experts, which the base may have as a tensor for each. The order is
    /// that of a square one's axes.
    Tensor(Order),
}

/// Whether a matrix's rows are a [`Pair`]'s outputs or its inputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Order {
    /// Its outputs.
    OutputsFirst,
    /// Its inputs.
    InputsFirst,
    /// Whichever the model's class declares of its experts.
    Declared,
    /// The other one.
    Opposite,
}

/// A tensor that takes the place of the base's.
#[derive(Clone, Debug)]
pub struct Whole {
    /// The base's name for it.
    pub name: String,
    /// Its values.
    pub tensor: Tensor,
    /// Whether it was trained as a copy, and so apart from any tensor that it was tied to.
    pub is_copy: bool,
    /// Its name in the adapter's file.
    pub source: String,
}

impl Whole {
    /// Whether it may be of a head for a new task, which is the one thing that a base need not have.
    pub(super) fn is_head(&self) -> bool {
        self.is_copy && !self.name.split('.').any(|part| part.parse::<usize>().is_ok())
    }
}

/// Rows that take the place of some tokens' rows. A tied head takes the embedding's, unless it has
/// its own.
#[derive(Clone, Debug)]
pub struct TokenRows {
    /// The embedding or the head, without `.weight`.
    pub module: String,
    /// The token of each row.
    pub tokens: Vec<usize>,
    /// `[tokens, width]`.
    pub rows: Tensor,
    /// Their name in the adapter's file.
    pub source: String,
}

/// One of transformers' model classes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Class {
    /// By its whole name.
    Named(String),
    /// The one of the base's family whose name ends so, as in `ForSequenceClassification`.
    Ending(&'static str),
}

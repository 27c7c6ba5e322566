//! What a conversion will do, or did.

use serde::Serialize;

use crate::{DType, Format, Notice};

/// The plan of a conversion, and once it is written, its result.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// The input's path or address.
    pub input: String,
    /// The recipe that was run.
    pub recipe: Option<String>,
    /// Whether the files have been written.
    pub written: bool,
    /// The checkpoints.
    pub outputs: Vec<PlannedOutput>,
    /// The source tensors that the recipe drops. Those of a further input are written `input:name`.
    pub dropped: Vec<String>,
    /// Every file: weights, shards, indexes, configs and tokenizers.
    pub files: Vec<PlannedFile>,
    /// The distance from the recipe's reference, once written.
    pub distance: Option<Distance>,
    /// Everything that was left out, changed or could not be held.
    pub notices: Vec<Notice>,
}

impl Report {
    /// The tensors of all outputs.
    pub fn tensor_count(&self) -> usize {
        self.outputs.iter().map(|output| output.tensors.len()).sum()
    }

    /// The size of all files.
    pub fn bytes(&self) -> u64 {
        self.files.iter().map(|file| file.bytes).fold(0, u64::saturating_add)
    }
}

/// One checkpoint of a [`Report`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct PlannedOutput {
    /// The file to open it by: the index or the first part, if it is in several.
    pub path: String,
    /// Its format.
    pub format: Format,
    /// The dtype or mix that was asked for, or else the dtype of most of its values.
    pub dtype: Option<String>,
    /// How many values it has, counted before they are packed.
    pub values: u64,
    /// The size of its files.
    pub bytes: u64,
    /// How far it is from the unquantised model, once it has been measured.
    pub divergence: Option<Divergence>,
    /// Its tensors.
    pub tensors: Vec<PlannedTensor>,
    /// Whether llama.cpp can run it on a text.
    #[serde(skip)]
    pub(super) is_language_model: bool,
}

/// How far a file's predictions are from those of the unquantised model.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Divergence {
    /// The name of the text that both read.
    pub text: String,
    /// The mean Kullback-Leibler divergence for a token, in nats.
    pub mean_kld: f64,
    /// The share of tokens for which both have the same likeliest next one.
    pub same_top_token: f64,
}

impl PlannedOutput {
    /// The mean size of its tensors' values, unless it has none.
    pub fn bits_per_weight(&self) -> Option<f64> {
        let bits: f64 = self.tensors.iter().map(|tensor| 8.0 * tensor.bytes as f64).sum();
        (self.values > 0).then(|| bits / self.values as f64)
    }
}

/// One tensor of a [`PlannedOutput`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct PlannedTensor {
    /// Its name.
    pub name: String,
    /// Its dtype.
    pub dtype: DType,
    /// Its row-major shape.
    pub shape: Vec<usize>,
    /// Its size.
    pub bytes: u64,
    /// The tensors that it is made from. Those of a further input are written `input:name`.
    pub sources: Vec<String>,
    /// What is done to them, in words.
    pub steps: Vec<String>,
}

/// One file of a [`Report`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct PlannedFile {
    /// Its path.
    pub path: String,
    /// Its size.
    pub bytes: u64,
    /// Whether a file was at that path when the conversion was planned.
    pub replaces: bool,
}

/// How far an output is from a reference, as in a [`Diff`](crate::Diff).
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Distance {
    /// The name of the recipe's input that is the reference.
    pub reference: String,
    /// The sum of the L2 norms of the tensors' differences.
    pub total_l2: f64,
    /// That over the number of elements compared.
    pub average_l2: f64,
}

//! What a recipe gives.

use tensorferry_store::{Notice, TensorMap};

/// The checked result of a recipe. No tensor has been converted yet.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Plan {
    /// The checkpoints to write: at least one.
    pub outputs: Vec<Output>,
    /// The source tensors that a rule drops. Those of a further input are written `input:name`.
    pub dropped: Vec<String>,
    /// What was dropped, overridden or missing.
    pub notices: Vec<Notice>,
}

/// One checkpoint of a [`Plan`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Output {
    /// The lazy tensors and the metadata.
    pub tensors: TensorMap,
    /// Where each tensor comes from, in the same order.
    pub origins: Vec<Origin>,
    /// The file's name, where the recipe gives one. It has no folder part.
    pub file: Option<String>,
    /// The sub-folder of the output that it belongs in, if it is not the model itself.
    pub folder: Option<String>,
    /// The format that the recipe is for, if it is for one.
    pub format: Option<String>,
    /// The dtype or mix that was applied.
    pub dtype: Option<String>,
    /// The key to put the tensors under.
    pub wrap: Option<String>,
    /// Files to write beside it, by name.
    pub files: Vec<(String, Vec<u8>)>,
    /// The input whose config and tokenizer files belong beside it; `input` is the main one.
    pub carry: Option<String>,
    /// The input whose distance from it is worth reporting.
    pub compare_with: Option<String>,
}

/// Where an output tensor comes from.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Origin {
    /// The source tensors. Those of a further input are written `input:name`.
    pub sources: Vec<String>,
    /// What is done to them, in words.
    pub steps: Vec<String>,
    /// Whether the recipe fixes its dtype, whatever dtype is asked for.
    #[doc(hidden)]
    pub has_fixed_dtype: bool,
}

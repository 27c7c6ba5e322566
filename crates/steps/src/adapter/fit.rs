//! From an adapter's pairs to changes of the base's tensors, as those lie in the file.

use tensorferry_store::{Result, Tensor, TensorStore};

use super::config::Config;
use super::contents::{Contents, Pair};
use super::experts;
use super::names::{Names, misfit};
use crate::arithmetic::transposed;
use tensorferry_store::Model;

/// The names of transformers' `Conv1D` layers, which are linear layers with their inputs first.
const CONV1D_MODULES: [&str; 4] = ["c_attn", "q_attn", "c_proj", "c_fc"];
/// The models in which modules of those names are such layers.
const CONV1D_MODELS: [&str; 4] = ["gpt2", "openai-gpt", "imagegpt", "decision_transformer"];

/// `scale * left @ right`, to add to one matrix of a base.
#[derive(Clone, Debug)]
pub struct Change {
    /// The base's tensor. A convolution's axes after the first count as one.
    pub tensor: String,
    /// Which of its matrices, if it is a stack of experts.
    pub expert: Option<usize>,
    /// A row for each row of the matrix.
    pub left: Tensor,
    /// A column for each column of the matrix.
    pub right: Tensor,
    /// From the adapter's alpha and rank.
    pub scale: f64,
    /// The adapter's tensors that it comes from.
    pub sources: Vec<String>,
    /// For DoRA: the axis of the matrix's outputs, and the length that each must then be given.
    pub(super) magnitudes: Option<(usize, Tensor)>,
    /// What to add, also times `scale`, to which bias.
    pub(super) bias: Option<(String, Tensor)>,
}

impl Change {
    /// `scale * b @ a`, for the matrix `tensor`.
    pub(super) fn new(tensor: &str, pair: &Pair, [b, a]: [Tensor; 2], scale: f64) -> Self {
        let (tensor, sources) = (tensor.to_owned(), pair.sources.clone());
        Self {
            tensor,
            expert: None,
            left: b,
            right: a,
            scale,
            sources,
            magnitudes: None,
            bias: None,
        }
    }

    /// The same change for a matrix that is stored with its inputs first.
    pub(super) fn transposed(self) -> Result<Self> {
        Ok(Self {
            left: transposed(&self.right)?,
            right: transposed(&self.left)?,
            magnitudes: self.magnitudes.map(|(axis, lengths)| (1 - axis, lengths)),
            ..self
        })
    }
}

/// The changes that the adapter's pairs make. Those of one stack of experts follow each other.
pub(super) fn changes(
    base: &Model,
    names: &Names,
    config: &Config,
    contents: &Contents,
) -> Result<Vec<Change>> {
    let mut changes = Vec::new();
    for pair in &contents.pairs {
        let named = |error: tensorferry_store::Error| error.in_tensor(&pair.sources[0]);
        match experts::parameter_of(pair, config).map_err(named)? {
            Some(name) => {
                changes.extend(experts::changes(base, names, config, pair, &name).map_err(named)?);
            }
            None => changes.push(change_of_layer(base, names, config, pair).map_err(named)?),
        }
    }
    Ok(changes)
}

fn change_of_layer(base: &Model, names: &Names, config: &Config, pair: &Pair) -> Result<Change> {
    let module = &pair.module;
    // torch's MultiheadAttention has its q, k and v in one parameter.
    let name = match names.find(&format!("{module}.in_proj_weight"))? {
        Some(name) => name,
        None => names.require(&format!("{module}.weight"))?,
    };
    let weight = base.tensors.tensor(name)?;
    let (a, b, shape) = (pair.a.shape(), pair.b.shape(), weight.shape());
    let unfit = || misfit(format!("{b:?} times {a:?} cannot be added to `{name}`, of {shape:?}"));

    // A convolution's A has the kernel's shape, and its B is 1 by 1.
    let ([rank, inputs @ ..], [outputs, b_rank, ones @ ..]) = (a, b) else { return Err(unfit()) };
    if rank != b_rank || inputs.is_empty() || ones.iter().any(|&extent| extent != 1) {
        return Err(unfit());
    }
    let factors =
        [pair.b.reshape(&[*outputs, *rank])?, pair.a.reshape(&[*rank, inputs.iter().product()])?];
    // A matrix that `target_parameters` names is known to the patterns by its own name.
    let key = match config.parameters_of(module)[..] {
        [parameter] => format!("{module}.{parameter}"),
        _ => module.clone(),
    };
    let mut change = Change::new(name, pair, factors, config.scale(&key, *rank)?);
    change.magnitudes = pair.magnitudes.clone().map(|lengths| (0, lengths));
    if let Some(bias) = &pair.bias {
        change.bias = Some((names.require(&format!("{module}.bias"))?.to_owned(), bias.clone()));
    }

    if pair.is_embedding || has_inputs_first(module, &names.model_type, config) {
        if shape == [inputs, &[*outputs]].concat() && inputs.len() == 1 {
            return change.transposed();
        }
        if pair.is_embedding {
            return Err(unfit());
        }
    }
    if shape == [&[*outputs], inputs].concat() { Ok(change) } else { Err(unfit()) }
}

/// peft goes by each layer's class, and its one `fan_in_fan_out` is that of the last layer it saw.
fn has_inputs_first(module: &str, model_type: &str, config: &Config) -> bool {
    if model_type.is_empty() {
        return config.inputs_first;
    }
    let last = module.rsplit('.').next().unwrap_or(module);
    CONV1D_MODULES.contains(&last) && (config.inputs_first || CONV1D_MODELS.contains(&model_type))
}

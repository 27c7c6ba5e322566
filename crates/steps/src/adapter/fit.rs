//! From an adapter's pairs to changes of the base's tensors, as those lie in the file.

use std::cell::OnceCell;
use std::collections::HashSet;

use indexmap::IndexMap;
use indexmap::map::Entry;
use tensorferry_store::text::folded_list;
use tensorferry_store::{DType, Error, Model, Notice, Result, Tensor, TensorStore};

use super::compare::is_zero_product;
use super::names::{Names, misfit};
use super::{Adapter, Layer, Pair, experts};
use crate::arithmetic::transposed;

/// What transformers calls its `Conv1D` layers, which are linear layers with their inputs first.
const CONV1D_MODULES: [&str; 4] = ["c_attn", "q_attn", "c_proj", "c_fc"];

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
    /// What their product is multiplied by.
    pub scale: f64,
    /// The adapter's tensors that it comes from.
    pub sources: Vec<String>,
    /// For DoRA: the axis of the matrix's outputs, and the length that each must then be given.
    pub(super) magnitudes: Option<(usize, Tensor)>,
    /// What to add, also times `scale`, to which bias.
    pub(super) bias: Option<(String, Tensor)>,
}

impl Change {
    /// The pair's scale times `b @ a`, for the matrix `tensor`.
    pub(super) fn new(tensor: &str, pair: &Pair, [b, a]: [Tensor; 2]) -> Self {
        Self {
            tensor: tensor.to_owned(),
            expert: None,
            left: b,
            right: a,
            scale: pair.scale,
            sources: pair.sources.clone(),
            magnitudes: None,
            bias: None,
        }
    }

    /// Whether it adds nothing, as in a layer that the training never reached.
    pub fn is_zero(&self) -> Result<bool> {
        is_zero_product([&self.left, &self.right])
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

    /// Adds the product of `other`, whose rank goes beside this one's.
    fn join(&mut self, other: Self) -> Result<()> {
        let lefts = [self.left.affine(self.scale, 0.0)?, other.left.affine(other.scale, 0.0)?];
        self.left = Tensor::concat(&lefts, 1)?;
        self.right = Tensor::concat(&[self.right.clone(), other.right], 0)?;
        self.scale = 1.0;
        self.sources.extend(other.sources);
        Ok(())
    }
}

/// `adapter` without what it has for whole sections that the base lacks, as the GGUF of a vision
/// model lacks the tower. If any of that was trained, the result has a flaw that says so.
pub(super) fn within(adapter: &Adapter, names: &Names) -> Result<Adapter> {
    let mut kept = adapter.clone();
    let sections = OnceCell::new();
    let is_outside = |name: &str| {
        // Most names are found as they are, which is far quicker.
        let is_found = names.has(name) || names.has(&format!("{name}.weight"));
        !is_found && !sections.get_or_init(|| names.sections()).contains(&*names.section(name))
    };
    // An adapter for another model altogether is to fail on its first name.
    if adapter.targets().all(is_outside) {
        return Ok(kept);
    }
    let mut lost = Vec::new();
    for pair in kept.pairs.extract_if(.., |pair| is_outside(&pair.name)) {
        if !is_zero_product([&pair.b, &pair.a])? {
            lost.push(pair.name);
        }
    }
    let wholes = kept.wholes.extract_if(.., |whole| !whole.is_head() && is_outside(&whole.name));
    lost.extend(wholes.map(|whole| whole.name));
    if !lost.is_empty() {
        let message = format!("it also changes a part that the base lacks: {}", folded_list(lost));
        kept.source.notify(Notice::incomplete(message).with_code("adapter-part-left-out"));
    }
    Ok(kept)
}

/// The changes that the pairs make. Those of one stack of experts follow each other.
pub(super) fn changes(base: &Model, names: &Names, pairs: &[Pair]) -> Result<Vec<Change>> {
    let fitter = Fitter { base, names, turned: turned_modules(base) };
    let shown = experts::shown_inputs_first(base, names, pairs);
    let mut changes = IndexMap::new();
    for pair in pairs {
        let mut add = || {
            let share = fitter.share_of_fused(pair)?;
            let is_share = share.is_some();
            let own = match (share, pair.layer) {
                (Some(change), _) => vec![change],
                (None, Layer::Tensor(order)) => experts::changes(base, names, pair, order, shown)?,
                (None, _) => vec![fitter.change_of_layer(pair)?],
            };
            for change in own {
                match changes.entry((change.tensor.clone(), change.expert)) {
                    Entry::Vacant(free) => drop(free.insert(change)),
                    Entry::Occupied(mut taken) if is_share => taken.get_mut().join(change)?,
                    Entry::Occupied(_) => {
                        return Err(misfit(format!("two of its layers are `{}`", change.tensor)));
                    }
                }
            }
            Ok(())
        };
        add().map_err(|error| error.in_tensor(pair.sources.first().unwrap_or(&pair.name)))?;
    }
    Ok(changes.into_values().collect())
}

struct Fitter<'a> {
    base: &'a Model,
    names: &'a Names,
    /// From [`turned_modules`].
    turned: HashSet<&'a str>,
}

impl Fitter<'_> {
    fn change_of_layer(&self, pair: &Pair) -> Result<Change> {
        let module = &pair.name;
        let (name, is_attention) = match self.names.require(&format!("{module}.weight")) {
            Ok(name) => (name, false),
            // torch's MultiheadAttention has its q, k and v in one parameter.
            Err(error) => {
                (self.names.find(&format!("{module}.in_proj_weight"))?.ok_or(error)?, true)
            }
        };
        let weight = self.base.tensor(name)?;
        let (a, b, shape) = (pair.a.shape(), pair.b.shape(), weight.shape());
        let unfit =
            || misfit(format!("{b:?} times {a:?} cannot be added to `{name}`, of {shape:?}"));

        // A convolution's A has the kernel's shape, and its B is 1 by 1.
        let ([rank, inputs @ ..], [outputs, b_rank, ones @ ..]) = (a, b) else {
            return Err(unfit());
        };
        if rank != b_rank || inputs.is_empty() || ones.iter().any(|&extent| extent != 1) {
            return Err(unfit());
        }
        let b = pair.b.reshape(&[*outputs, *rank])?;
        let mut change =
            Change::new(name, pair, [b, pair.a.reshape(&[*rank, inputs.iter().product()])?]);
        change.magnitudes = pair.magnitudes.clone().map(|lengths| (0, lengths));
        if let Some(bias) = &pair.bias {
            let own = if is_attention { "in_proj_bias" } else { "bias" };
            let name = self.names.require(&format!("{module}.{own}"))?;
            change.bias = Some((name.to_owned(), bias.clone()));
        }

        if self.has_inputs_first(pair) {
            if shape == [inputs, &[*outputs]].concat() && inputs.len() == 1 {
                return change.transposed();
            }
            if pair.layer == Layer::Embedding {
                return Err(unfit());
            }
        }
        if shape == [&[*outputs], inputs].concat() { Ok(change) } else { Err(unfit()) }
    }

    fn has_inputs_first(&self, pair: &Pair) -> bool {
        let Layer::Linear { inputs_first } = pair.layer else { return true };
        let last = pair.name.rsplit('.').next().unwrap_or_default();
        if !self.turned.is_empty() {
            return self.turned.contains(last) || CONV1D_MODULES.contains(&last);
        }
        inputs_first && self.names.model_type.name.is_empty()
    }

    /// The change for a layer that the base's file has fused with others, if `pair` is for one.
    fn share_of_fused(&self, pair: &Pair) -> Result<Option<Change>> {
        for (fused, layers) in &self.names.model_type.fused {
            for (index, layer) in layers.iter().enumerate() {
                let Some(start) = pair.name.strip_suffix(layer) else { continue };
                let name = format!("{start}{fused}");
                if self.names.find(&format!("{name}.weight"))?.is_none() {
                    continue;
                }
                if pair.magnitudes.is_some() || pair.bias.is_some() {
                    let message = format!("only a product can be added to a part of `{name}`");
                    return Err(Error::unsupported(message));
                }
                let mut shares = vec![Tensor::zeros(DType::F32, pair.b.shape())?; layers.len()];
                shares[index] = pair.b.cast(DType::F32)?;
                let whole = Pair { name, b: Tensor::concat(&shares, 0)?, ..pair.clone() };
                return self.change_of_layer(&whole).map(Some);
            }
        }
        Ok(None)
    }
}

/// The last parts of the names of layers that are seen to have their inputs first: a bias is as
/// long as the outputs, and theirs is as long as a row. A square layer goes by its namesakes.
fn turned_modules(base: &Model) -> HashSet<&str> {
    let mut turned = HashSet::new();
    for (name, bias) in &base.tensors {
        if let Some(module) = name.strip_suffix(".bias")
            && let Some(weight) = base.get(&format!("{module}.weight"))
            && let [rows, columns] = *weight.shape()
            && rows != columns
            && bias.shape() == [columns]
        {
            turned.extend(module.rsplit('.').next());
        }
    }
    turned
}

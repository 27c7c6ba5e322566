//! Fitting a pair to a tensor that it names itself: a matrix, or a stack of experts.
//!
//! The model had a stack as one parameter, such as `gate_up_proj`, but its file may have a tensor
//! for each expert's gate and another for its up projection.

use tensorferry_store::{Model, Result, Tensor, TensorStore};

use super::fit::Change;
use super::names::{Names, misfit};
use super::{Layer, Order, Pair};
use crate::arithmetic::matrix_shape;

/// Whether the stacks' rows are their pairs' inputs, if one that is not square shows it. That is
/// surer than what is known of the model's class.
pub(super) fn shown_inputs_first(base: &Model, names: &Names, pairs: &[Pair]) -> Option<bool> {
    for pair in pairs.iter().filter(|pair| matches!(pair.layer, Layer::Tensor(_))) {
        if let ([_, _, inputs], [_, outputs, _]) = (pair.a.shape(), pair.b.shape())
            && inputs != outputs
        {
            // A misfit is reported when the pair's turn comes.
            return Some(Stack::find(base, names, &pair.name).ok()?.shape[1] == *inputs);
        }
    }
    None
}

/// The change for each expert. `shown` is from [`shown_inputs_first`].
pub(super) fn changes(
    base: &Model,
    names: &Names,
    pair: &Pair,
    order: Order,
    shown: Option<bool>,
) -> Result<Vec<Change>> {
    let stack = Stack::find(base, names, &pair.name)?;
    let [experts, rows, columns] = stack.shape;
    let unfit = || {
        let (a, b, name, shape) = (pair.a.shape(), pair.b.shape(), &pair.name, stack.shape);
        misfit(format!("{b:?} and {a:?} are not for `{name}`, of {shape:?}"))
    };
    let (Some([a_experts, rank, inputs]), Some([b_experts, outputs, b_rank])) =
        (as_stack(&pair.a), as_stack(&pair.b))
    else {
        return Err(unfit());
    };
    let declared = names.model_type.experts_inputs_first;
    let inputs_first = match order {
        Order::OutputsFirst => false,
        _ if rows != columns => rows == inputs,
        Order::InputsFirst => true,
        Order::Declared => shown.unwrap_or(declared),
        Order::Opposite => shown.unwrap_or(!declared),
    };
    let shape = if inputs_first { [inputs, outputs] } else { [outputs, inputs] };
    if shape != [rows, columns] || [a_experts, b_experts, rank] != [experts, experts, b_rank] {
        return Err(unfit());
    }

    let a = pair.a.reshape(&[experts, rank, inputs])?;
    let b = pair.b.reshape(&[experts, outputs, rank])?;
    let mut changes = Vec::new();
    for expert in 0..experts {
        let b = b.slice(0, expert..expert + 1)?.reshape(&[outputs, rank])?;
        let a = a.slice(0, expert..expert + 1)?.reshape(&[rank, inputs])?;
        let mut change = Change::new(&pair.name, pair, [b, a]);
        if inputs_first {
            change = change.transposed()?;
        }
        stack.place(change, expert, &mut changes)?;
    }
    Ok(changes)
}

/// A tensor's experts, rows and columns. A matrix is a stack of one.
fn as_stack(tensor: &Tensor) -> Option<[usize; 3]> {
    match *tensor.shape() {
        [rows, columns] => Some([1, rows, columns]),
        [experts, rows, columns] => Some([experts, rows, columns]),
        _ => None,
    }
}

/// A parameter of experts, as the base's file has it.
struct Stack {
    /// Experts, rows and columns.
    shape: [usize; 3],
    storage: Storage,
}

enum Storage {
    /// One tensor, which has no axis of experts if it is a plain matrix.
    Whole { name: String, is_stacked: bool },
    /// For each expert, the tensors that its rows are in, with the number of rows in each.
    Apart(Vec<Vec<(String, usize)>>),
}

impl Stack {
    fn find(base: &Model, names: &Names, parameter: &str) -> Result<Self> {
        if let Some(name) = names.find(parameter)? {
            let tensor = base.tensor(name)?;
            let shape =
                as_stack(&tensor).ok_or_else(|| misfit(format!("`{name}` is no matrix")))?;
            let is_stacked = tensor.shape().len() == 3;
            let storage = Storage::Whole { name: name.to_owned(), is_stacked };
            return Ok(Self { shape, storage });
        }

        let (module, last) = parameter.rsplit_once('.').unwrap_or(("", parameter));
        let pieces = if last == "gate_up_proj" { &["gate_proj", "up_proj"][..] } else { &[last] };
        let name_of = |expert: usize, piece: &str| format!("{module}.{expert}.{piece}.weight");
        let (mut experts, mut shape) = (Vec::new(), [0; 3]);
        while names.find(&name_of(experts.len(), pieces[0]))?.is_some() {
            let mut stored = Vec::new();
            for piece in pieces {
                let name = names.require(&name_of(experts.len(), piece))?;
                let [rows, columns] = matrix_shape(&base.tensor(name)?)?;
                stored.push((name.to_owned(), rows));
                shape[2] = columns;
            }
            shape[1] = stored.iter().fold(0, |sum, (_, rows)| rows.saturating_add(sum));
            experts.push(stored);
        }
        if experts.is_empty() {
            return Err(misfit(format!("the base has no `{parameter}`")));
        }
        shape[0] = experts.len();
        Ok(Self { shape, storage: Storage::Apart(experts) })
    }

    /// Addresses one expert's change to the tensors that it falls in.
    fn place(&self, change: Change, expert: usize, changes: &mut Vec<Change>) -> Result<()> {
        match &self.storage {
            Storage::Whole { name, is_stacked } => {
                let expert = if *is_stacked { Some(expert) } else { None };
                changes.push(Change { tensor: name.clone(), expert, ..change });
            }
            Storage::Apart(experts) => {
                let mut start = 0;
                for (name, rows) in &experts[expert] {
                    let left = change.left.slice(0, start..rows.saturating_add(start))?;
                    changes.push(Change { tensor: name.clone(), left, ..change.clone() });
                    start += rows;
                }
            }
        }
        Ok(())
    }
}

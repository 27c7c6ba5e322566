//! `target_parameters`: one pair of matrices for a whole stack of experts.
//!
//! A is `[experts * rank, inputs]`, one expert after another. B is `[outputs, rank * experts]`, with
//! the experts interleaved. The model had the stack as one parameter, such as `gate_up_proj`, but
//! its file may have a tensor for each expert's gate and another for its up projection.

use tensorferry_store::{Error, Result, Tensor, TensorStore};

use super::config::Config;
use super::contents::Pair;
use super::fit::Change;
use super::names::{Names, misfit};
use crate::arithmetic::matrix_shape;
use tensorferry_store::Model;

/// The order in which experts declare their parameters, and so in which peft wraps them.
const DECLARED: [&str; 4] = ["gate_up_proj", "gate_proj", "up_proj", "down_proj"];

/// The models whose experts say that they have their inputs first.
const INPUTS_FIRST: [&str; 4] = ["gpt_oss", "aria", "ergo", "openai_privacy_filter"];

/// The name of the stack that `pair` is for, unless it is for an ordinary layer's weight.
///
/// Its name does not say. The first parameter's wrapper is the innermost, which shows as one more
/// `base_layer` for each later parameter.
pub(super) fn parameter_of(pair: &Pair, config: &Config) -> Result<Option<String>> {
    let mut parameters = config.parameters_of(&pair.module);
    let place = |parameter: &&str| DECLARED.iter().position(|known| known == parameter);
    // A bare `down_proj` among the targets says nothing of a module that is not the experts.
    if !pair.module.ends_with("experts") {
        parameters.retain(|parameter| place(parameter).is_none());
    }
    if parameters.is_empty() {
        return Ok(None);
    }
    let is_ordered = parameters.len() == 1 || parameters.iter().all(|p| place(p).is_some());
    parameters.sort_by_key(place);
    match parameters.iter().rev().nth(pair.depth) {
        Some(parameter) if is_ordered => Ok(Some(format!("{}.{parameter}", pair.module))),
        _ => Err(Error::unsupported(format!(
            "it is not known which of the `target_parameters` {parameters:?} it is for"
        ))),
    }
}

/// The change for each expert of the stack `parameter`.
pub(super) fn changes(
    base: &Model,
    names: &Names,
    config: &Config,
    pair: &Pair,
    parameter: &str,
) -> Result<Vec<Change>> {
    let stack = Stack::find(base, names, parameter)?;
    let ([a_rows, inputs], [outputs, b_columns]) = (matrix_shape(&pair.a)?, matrix_shape(&pair.b)?);
    let [experts, rows, columns] = stack.shape;
    let fits = [rows, columns] == [outputs, inputs] || [rows, columns] == [inputs, outputs];
    if !fits || a_rows != b_columns || !a_rows.is_multiple_of(experts) {
        let (a, b, shape) = (pair.a.shape(), pair.b.shape(), stack.shape);
        return Err(misfit(format!("{b:?} and {a:?} are not for `{parameter}`, of {shape:?}")));
    }
    let rank = a_rows / experts;
    let scale = config.scale(parameter, rank)?;
    let inputs_first = if rows == columns {
        experts > 1 && had_inputs_first(names, config)
    } else {
        rows == inputs
    };

    let b = pair.b.reshape(&[outputs, rank, experts])?;
    let mut changes = Vec::new();
    for expert in 0..experts {
        let b = b.slice(2, expert..expert + 1)?.reshape(&[outputs, rank])?;
        let a = pair.a.slice(0, expert * rank..(expert + 1) * rank)?;
        let mut change = Change::new(parameter, pair, [b, a], scale);
        if inputs_first {
            change = change.transposed()?;
        }
        stack.place(change, expert, &mut changes)?;
    }
    Ok(changes)
}

/// Whether peft took a stack's rows for its inputs, which the shape of square experts does not
/// tell. At first it always did, and 0.19.0 had the test the wrong way round.
fn had_inputs_first(names: &Names, config: &Config) -> bool {
    let declared = INPUTS_FIRST.contains(&names.model_type.as_str());
    match &config.release()[..] {
        [0, 19, 0] => !declared,
        release if release < &[0, 19][..] => true,
        _ => declared,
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
        let tensor = |name: &str| -> Result<Tensor> { base.tensors.tensor(name) };
        if let Some(name) = names.find(parameter)? {
            let (shape, is_stacked) = match *tensor(name)?.shape() {
                [experts, rows, columns] => ([experts, rows, columns], true),
                _ => matrix_shape(&tensor(name)?)
                    .map(|[rows, columns]| ([1, rows, columns], false))?,
            };
            return Ok(Self {
                shape,
                storage: Storage::Whole { name: name.to_owned(), is_stacked },
            });
        }

        let (module, last) = parameter.rsplit_once('.').unwrap_or(("", parameter));
        let pieces = if last == "gate_up_proj" { &["gate_proj", "up_proj"][..] } else { &[last] };
        let name_of = |expert: usize, piece: &str| format!("{module}.{expert}.{piece}.weight");
        let (mut experts, mut shape) = (Vec::new(), [0; 3]);
        while names.find(&name_of(experts.len(), pieces[0]))?.is_some() {
            let mut stored = Vec::new();
            for piece in pieces {
                let name = names.require(&name_of(experts.len(), piece))?;
                let [rows, columns] = matrix_shape(&tensor(name)?)?;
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

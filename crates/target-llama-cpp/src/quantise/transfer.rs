//! What is known under llama.cpp's names, for a model that is being written for another runtime.
//!
//! An importance matrix has llama.cpp's names and its order of columns, and the rules for
//! sensitivities go by its names too. So the model is converted to GGUF, lazily and three times: with
//! ones in place of each weight, with the weight's number, and with each value's column. A place in
//! the result then tells which weight it came from, and from which column of it.

use std::collections::HashMap;
use std::sync::Arc;

use tensorferry_quant::Importance;
use tensorferry_remap::Recipe;
use tensorferry_store::{
    DType, Error, MemorySource, Model, Result, Tensor, TensorMap, TensorStore,
};
use tensorferry_target::fit::Estimate;
use tensorferry_target::{Remap, Request};

use super::matrix::Weights;
use super::{head, sensitivity};
use crate::recipes;

/// The first weight's number. In a tensor that no weight went into, each number seems to be 1.
const FIRST: usize = 2;

/// What is known of those `weights` of `model` that llama.cpp has too, by the request's importance
/// matrix or else by the norms before them. `reverse` gives the model transformers' layout.
pub fn estimates(
    model: &Model,
    weights: &[&str],
    reverse: Remap<'_>,
    request: &Request,
) -> Result<HashMap<String, Estimate>> {
    let probed = match (Probed::new(model, weights, reverse), &request.imatrix) {
        (Ok(probed), _) => probed,
        // All that is lost is a guess.
        (Err(_), None) => return Ok(HashMap::new()),
        (Err(error), Some(matrix)) => {
            let message =
                format!("it has llama.cpp's names for the tensors, but {}", error.message());
            return Err(Error::unsupported(message)
                .in_file(&matrix.path)
                .with_help("leave out `options.imatrix`"));
        }
    };
    let (mut gguf, mut parts) = (probed.ones.clone(), HashMap::new());
    for (name, tensor) in gguf.iter_mut() {
        let found = probed.parts(name, weights.len())?;
        // The head's sensitivity goes by its values.
        if let [(number, None)] = found[..]
            && model.tensor(weights[number])?.shape() == tensor.shape()
        {
            *tensor = model.tensor(weights[number])?;
        }
        if !found.is_empty() {
            parts.insert(name.to_owned(), found);
        }
    }

    let known = Weights::with_head(request, &gguf)?;
    let matrices = || gguf.iter().filter(|(name, _)| parts.contains_key(*name));
    let mut theirs = sensitivity::estimates(&gguf, matrices(), &known)?;
    let mut ours = HashMap::<String, Estimate>::new();
    for (name, tensor) in matrices() {
        let Some(Estimate { mut importance, sensitivity, is_head }) = theirs.remove(name) else {
            continue;
        };
        if !importance.is_measured()
            && let Some(energies) = head::input_of(&gguf, name)?
        {
            importance = Importance::estimated(&*energies, energies.len());
        }
        let Some(columns) = probed.columns(name)? else { continue };
        if !columns.is_sorted() {
            importance = importance.moved(&columns);
        }
        for &(number, expert) in &parts[name] {
            let weight = model.tensor(weights[number])?;
            let importance = match expert {
                Some(expert) if weight.shape().len() == 2 => importance.of_expert(expert),
                _ => importance.clone(),
            };
            let share = (weight.element_count() as f64 / tensor.element_count() as f64).min(1.0);
            if importance.check(weight.shape()).is_ok() {
                let new = Estimate { importance, sensitivity: 0.0, is_head };
                ours.entry(weights[number].to_owned()).or_insert(new).sensitivity +=
                    share * sensitivity;
            }
        }
    }
    Ok(ours)
}

/// The model as a GGUF, with each kind of answer in place of its weights.
struct Probed {
    ones: TensorMap,
    numbers: TensorMap,
    columns: TensorMap,
}

impl Probed {
    fn new(model: &Model, weights: &[&str], reverse: Remap<'_>) -> Result<Self> {
        let mut request = Request::default();
        (request.allowed.incomplete, request.allowed.inexact) = (true, true);
        let numbers: HashMap<&str, usize> = weights.iter().copied().zip(FIRST..).collect();
        // There are many weights, and few shapes.
        let mut columns = HashMap::new();
        for name in weights {
            let shape = model.tensor(name)?.shape().to_vec();
            if !columns.contains_key(&shape) {
                columns.insert(shape.clone(), column_numbers(&shape)?);
            }
        }
        let mut recipe: Option<Recipe> = None;
        let mut ask = |answer: &dyn Fn(usize, &[usize]) -> Result<Tensor>| {
            let mut probe = model.clone();
            for (name, tensor) in probe.tensors.iter_mut() {
                if let Some(&number) = numbers.get(name) {
                    *tensor = answer(number, tensor.shape())?;
                } else if tensor.shape().len() > 1 && tensor.dtype().is_real() {
                    *tensor = Tensor::zeros(DType::F32, tensor.shape())?;
                }
            }
            let probe = reverse(probe)?;
            let recipe = match &recipe {
                Some(recipe) => recipe,
                None => recipe.insert(recipes::for_config(&probe, &request)?),
            };
            let inputs = request.inputs(&probe).only_tensors(true);
            Ok::<_, Error>(recipe.run(&inputs, &crate::builtins())?.into_model()?.tensors)
        };
        Ok(Self {
            ones: ask(&|_, shape| Tensor::full(1f32, shape))?,
            numbers: ask(&|number, shape| Tensor::full(number as f32, shape))?,
            columns: ask(&|_, shape| Ok(columns[shape].clone()))?,
        })
    }

    /// The weights that went into a tensor, each with the first matrix that it made in a stack.
    fn parts(&self, name: &str, weights: usize) -> Result<Vec<(usize, Option<usize>)>> {
        // A stack may fuse two weights, and a matrix any number.
        let (regions, is_stack) = match *self.ones.tensor(name)?.shape() {
            [rows @ (1..), (1..)] => (vec![vec![0..rows, 0..1]], false),
            [stack, rows @ (1..), (1..)] => {
                ([0, rows - 1].map(|row| vec![0..stack, row..row + 1, 0..1]).to_vec(), true)
            }
            _ => return Ok(Vec::new()),
        };
        let mut parts = indexmap::IndexMap::new();
        for region in regions {
            for (at, number) in self.answers(&self.numbers, name, &region)?.into_iter().enumerate()
            {
                if let Some(number) = number.filter(|it| (FIRST..FIRST + weights).contains(it)) {
                    parts.entry(number - FIRST).or_insert(Some(at).filter(|_| is_stack));
                }
            }
        }
        Ok(parts.into_iter().collect())
    }

    /// The column that each of a tensor's came from, if they are those of its weights in some order.
    fn columns(&self, name: &str) -> Result<Option<Vec<usize>>> {
        let shape = self.ones.tensor(name)?.shape().to_vec();
        let mut region = vec![0..1; shape.len() - 1];
        region.push(0..shape[shape.len() - 1]);
        let columns: Option<Vec<_>> =
            self.answers(&self.columns, name, &region)?.into_iter().collect();
        let mut sorted = columns.clone().unwrap_or_default();
        sorted.sort_unstable();
        Ok(columns.filter(|all| sorted.into_iter().eq(0..all.len())))
    }

    /// A recipe may have multiplied the answers, and then did so to the ones too.
    fn answers(
        &self,
        all: &TensorMap,
        name: &str,
        region: &[std::ops::Range<usize>],
    ) -> Result<Vec<Option<usize>>> {
        let read = |all: &TensorMap| all.tensor(name)?.cast(DType::F32)?.read_region::<f32>(region);
        let (answers, factors) = (read(all)?, read(&self.ones)?);
        let whole = |(answer, factor): (&f32, &f32)| {
            let number = answer / factor;
            Some(number.round() as usize).filter(|&it| (it as f32 - number).abs() < 0.125)
        };
        Ok(answers.iter().zip(factors.iter()).map(whole).collect())
    }
}

/// A tensor in which each value is the number of its column. It holds one row.
fn column_numbers(shape: &[usize]) -> Result<Tensor> {
    let mut strides = vec![0; shape.len() - 1];
    strides.push(1);
    let row: Vec<u8> =
        (0..shape[shape.len() - 1]).flat_map(|it| (it as f32).to_le_bytes()).collect();
    Tensor::from_strided(
        Arc::new(MemorySource::new("columns", row)),
        0,
        DType::F32,
        shape,
        &strides,
    )
}

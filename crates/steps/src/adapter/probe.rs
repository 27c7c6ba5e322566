//! Learning where a conversion puts each value of a matrix, by converting matrices that tell.
//!
//! The conversion is planned four times. In place of each changed matrix it is given ones, the
//! change's number, each value's row, and each value's column, and zeros in place of the others.
//! Any place in its output then says where it came from, and by what it was multiplied. All of
//! these tensors are lazy, and only a few of their rows and columns are ever computed.

use std::collections::HashMap;
use std::ops::Range;

use tensorferry_store::{DType, Error, Model, Operation, Result, Tensor, TensorStore, Tile};

use super::Change;

/// How far from a whole number a probe's answer may be, after a factor has rounded it.
const SLACK: f64 = 0.125;

/// The number of the first change. It is not 1, so a value that a change has any part in differs
/// between the first two probes.
const FIRST: usize = 2;

/// Where one value of a converted matrix came from.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Cell {
    /// The index of its matrix's change.
    pub(super) change: usize,
    pub(super) row: u32,
    pub(super) column: u32,
    pub(super) factor: f32,
}

/// One output tensor, as each of the [`QUESTIONS`] gives it.
pub(super) struct Probed([Tensor; 4]);

/// The tensors that `convert` makes from `base`, by name.
pub(super) fn probe(
    base: &Model,
    changes: &[Change],
    mut convert: impl FnMut(Model) -> Result<Model>,
) -> Result<Vec<(String, Probed)>> {
    let mut firsts = HashMap::new();
    for (index, change) in changes.iter().enumerate() {
        let first = *firsts.entry(change.tensor.as_str()).or_insert(index);
        let axes = base.tensor(&change.tensor)?.shape().len();
        let problem = match change.expert {
            None if axes != 2 => "it is no matrix",
            expert if index != first + expert.unwrap_or(0) => "the adapter changes it twice",
            _ => continue,
        };
        return Err(Error::unsupported(problem).in_tensor(&change.tensor));
    }

    let ask = |question: Question| {
        let mut probe = base.clone();
        for (name, tensor) in probe.tensors.iter_mut() {
            if let Some(&first) = firsts.get(name) {
                let operation = Answer { question, first: FIRST + first };
                *tensor = Tensor::computed(DType::F32, tensor.shape(), Vec::new(), operation)?;
            } else if tensor.shape().len() > 1 && tensor.dtype().is_float() {
                *tensor = Tensor::zeros(DType::F32, tensor.shape())?;
            }
        }
        convert(probe).map(|converted| converted.tensors)
    };
    let [factors, numbers, rows, columns] = QUESTIONS.map(ask);
    let (numbers, rows, columns) = (numbers?, rows?, columns?);
    let mut probed = Vec::new();
    for (name, factors) in &factors? {
        let answers =
            [factors.clone(), numbers.tensor(name)?, rows.tensor(name)?, columns.tensor(name)?];
        probed.push((name.to_owned(), Probed(answers)));
    }
    Ok(probed)
}

impl Probed {
    pub(super) fn shape(&self) -> &[usize] {
        self.0[0].shape()
    }

    /// The origin of each value in a region, or `None` where no changed matrix has a part.
    pub(super) fn cells(&self, region: &[Range<usize>]) -> Result<Vec<Option<Cell>>> {
        let [factors, numbers, rows, columns] =
            self.0.each_ref().map(|answer| answer.read_region::<f32>(region));
        let (numbers, rows, columns) = (numbers?, rows?, columns?);
        let mut cells = Vec::new();
        for (at, &factor) in factors?.iter().enumerate() {
            // A recipe may make something of zeros, as `exp` does, but then it does so each time.
            if factor == 0.0 || factor.to_bits() == numbers[at].to_bits() {
                cells.push(None);
                continue;
            }
            let whole = |answer: f32| {
                let number = f64::from(answer) / f64::from(factor);
                let nearest = (number + 0.5) as u32;
                if (number - f64::from(nearest)).abs() < SLACK { Ok(nearest) } else { Err(lost()) }
            };
            let (row, column) = (whole(rows[at])?, whole(columns[at])?);
            let change = (whole(numbers[at])? as usize).checked_sub(FIRST).ok_or_else(lost)?;
            cells.push(Some(Cell { change, row, column, factor }));
        }
        Ok(cells)
    }
}

/// The error for a conversion that does more than move and scale rows and columns.
pub(super) fn lost() -> Error {
    Error::unsupported("the recipe changes it in a way that two thin matrices cannot follow")
}

#[derive(Clone, Copy)]
enum Question {
    Factor,
    Change,
    Row,
    Column,
}

const QUESTIONS: [Question; 4] =
    [Question::Factor, Question::Change, Question::Row, Question::Column];

/// A matrix, or a stack of them, whose values answer a question about their own place.
struct Answer {
    question: Question,
    /// The number of the first matrix's change.
    first: usize,
}

impl Operation for Answer {
    fn fill(&self, _: &[Tensor], tile: Tile<'_>) -> Result<()> {
        let [stack @ .., rows, columns] = tile.region else { return Err(lost()) };
        let first = self.first + stack.first().map_or(0, |matrices| matrices.start);
        tile.fill_as(|values: &mut [f32]| {
            for (index, row) in values.chunks_exact_mut(columns.len()).enumerate() {
                match self.question {
                    Question::Factor => row.fill(1.0),
                    Question::Change => row.fill((first + index / rows.len()) as f32),
                    Question::Row => row.fill((rows.start + index % rows.len()) as f32),
                    Question::Column => {
                        for (value, column) in row.iter_mut().zip(columns.clone()) {
                            *value = column as f32;
                        }
                    }
                }
            }
            Ok(())
        })
    }
}

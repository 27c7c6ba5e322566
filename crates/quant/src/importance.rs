//! How much each column of a weight matters.

use std::hash::{DefaultHasher, Hasher};
use std::ops::Range;
use std::sync::Arc;

use tensorferry_store::{Error, Result};

/// The least that a column counts, beside the most important of its matrix. A column that the
/// calibration text never used may yet matter for another.
const FLOOR: f32 = 1e-7;

/// How much an error counts in each column of a matrix, or of each matrix in a stack of experts.
#[derive(Clone, Debug)]
pub struct Importance {
    /// Shared with the importance matrix, which for a model with many experts is large.
    energies: Arc<[f32]>,
    /// The part of those that is this tensor's.
    own: Range<usize>,
    columns: usize,
    is_measured: bool,
}

impl Importance {
    /// `energies` has the mean square of the input to each column, for one matrix after another.
    pub fn new(energies: impl Into<Arc<[f32]>>, columns: usize) -> Self {
        let energies = energies.into();
        Self { own: 0..energies.len(), energies, columns, is_measured: true }
    }

    /// Like [`new`](Self::new), for energies that are a guess from the weights alone.
    pub fn estimated(energies: impl Into<Arc<[f32]>>, columns: usize) -> Self {
        Self { is_measured: false, ..Self::new(energies, columns) }
    }

    /// For a matrix of which nothing is known.
    pub fn alike(columns: usize) -> Self {
        Self::estimated(vec![1.0; columns], columns)
    }

    /// Whether it comes from running the model.
    pub fn is_measured(&self) -> bool {
        self.is_measured
    }

    /// That of the `index`th matrix of the stack alone.
    #[must_use]
    pub fn of_expert(&self, index: usize) -> Self {
        let start = self.own.start + index * self.columns % self.own.len().max(1);
        Self { own: start..self.own.end.min(start + self.columns), ..self.clone() }
    }

    /// For the same matrices with their columns moved, each to its one of `places`.
    #[must_use]
    pub fn moved(&self, places: &[usize]) -> Self {
        let old = &self.energies[self.own.clone()];
        let mut new = vec![0.0; old.len()];
        for (old, new) in old.chunks(self.columns.max(1)).zip(new.chunks_mut(self.columns.max(1))) {
            for (&energy, &place) in old.iter().zip(places) {
                if let Some(moved) = new.get_mut(place) {
                    *moved = energy;
                }
            }
        }
        Self { is_measured: self.is_measured, ..Self::new(new, self.columns) }
    }

    /// A weight of at most 1, and never 0, for each column of the `index`th matrix. One set of
    /// energies may serve a whole stack, and one that is all zeros has columns that count alike.
    pub fn of_matrix(&self, index: usize) -> Vec<f32> {
        let energies = &self.energies[self.of_expert(index).own];
        let largest = energies.iter().copied().fold(0.0, f32::max);
        let weight = |energy: &f32| {
            let share = energy / largest;
            if share.is_finite() { share.max(FLOOR) } else { 1.0 }
        };
        energies.iter().map(weight).collect()
    }

    /// Fails unless this is for a tensor of `shape`.
    pub fn check(&self, shape: &[usize]) -> Result<()> {
        if let [stack @ .., _, columns] = shape
            && *columns == self.columns
            && [*columns, stack.iter().product::<usize>() * columns].contains(&self.own.len())
        {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "{} importances do not fit the shape {shape:?}",
            self.own.len()
        )))
    }

    pub(crate) fn digest(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        for energy in &self.energies[self.own.clone()] {
            hasher.write_u32(energy.to_bits());
        }
        hasher.finish()
    }
}

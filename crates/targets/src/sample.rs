//! How much noise an encoding would add to a tensor, measured on a few of its rows.

use tensorferry_quant::Importance;
use tensorferry_store::{Result, Tensor};

use crate::Encoding;

/// How many runs of rows are taken, spread evenly, so that a fused tensor shows all its parts.
const RUNS: usize = 12;
/// The values that a run should have at least.
const RUN_VALUES: usize = 2048;

/// Some neighbouring rows, in memory.
#[derive(Debug)]
struct Run {
    values: Vec<f32>,
    rows: Tensor,
    importance: Importance,
    /// What each column counts for in the measure.
    weights: Vec<f32>,
}

/// A few rows of a tensor.
#[derive(Debug)]
pub struct Sample(Vec<Run>);

impl Sample {
    /// With `tempered`, the largest hundredth of the importances are cut down to the next. In a
    /// layer those come from a few tokens, such as the first, and would hide what the rest suffer.
    pub fn take(tensor: &Tensor, importance: &Importance, tempered: bool) -> Result<Self> {
        let &[ref stack @ .., height, width] = tensor.shape() else { return Ok(Self(Vec::new())) };
        let rows_in_run = RUN_VALUES.div_ceil(width).min(height);
        let runs_in_matrix = height / rows_in_run;
        let all_runs = stack.iter().product::<usize>() * runs_in_matrix;
        let count = RUNS.min(all_runs);

        let mut runs = Vec::new();
        for run in (0..count).map(|at| (2 * at + 1) * all_runs / (2 * count)) {
            let (matrix, first) = (run / runs_in_matrix, run % runs_in_matrix * rows_in_run);
            let mut region = vec![0..width, first..first + rows_in_run];
            let mut rest = matrix;
            for extent in stack.iter().rev() {
                region.push(rest % extent..rest % extent + 1);
                rest /= extent;
            }
            region.reverse();

            let values = tensor.read_region::<f32>(&region)?.to_vec();
            let rows = Tensor::from_vec(values.clone(), &[rows_in_run, width])?;
            let mut weights = importance.of_matrix(matrix);
            let importance = importance.of_expert(matrix);
            if tempered {
                temper(&mut weights);
            }
            runs.push(Run { values, rows, importance, weights });
        }
        Ok(Self(runs))
    }

    /// The mean over the rows of the sum of each value's square times its column's energy.
    pub fn output_variance(&self, energies: &[f32]) -> f64 {
        let (mut sum, mut rows) = (0.0, 0.0);
        for row in self.0.iter().flat_map(|run| run.values.chunks(energies.len())) {
            sum += weighted_squares(row.iter().copied(), energies);
            rows += 1.0;
        }
        sum / rows
    }

    /// The noise in the tensor's output, as a share of its signal, if it had this encoding. That
    /// takes account of the importances if it `is_weighted`.
    pub fn noise(&self, encoding: Encoding, is_weighted: bool) -> Result<f64> {
        let (mut noise, mut signal) = (0.0, 0.0);
        for run in &self.0 {
            let decoded =
                encoding.round_trip(&run.rows, Some(&run.importance).filter(|_| is_weighted))?;
            let misses = decoded.iter().zip(&run.values).map(|(decoded, value)| decoded - value);
            // Each expert has importances of its own, which only this makes comparable.
            let total: f64 = run.weights.iter().copied().map(f64::from).sum();
            noise += weighted_squares(misses, &run.weights) / total;
            signal += weighted_squares(run.values.iter().copied(), &run.weights) / total;
        }
        if signal == 0.0 {
            return Ok(0.0);
        }
        // What a coarse type turns into noise is also missing from the signal.
        Ok(noise / (signal - noise).max(0.1 * signal))
    }
}

fn temper(weights: &mut [f32]) {
    let mut sorted = weights.to_vec();
    let (_, &mut most, _) = sorted.select_nth_unstable_by(weights.len() * 99 / 100, f32::total_cmp);
    for weight in weights {
        *weight = weight.min(most);
    }
}

fn weighted_squares(values: impl Iterator<Item = f32>, weights: &[f32]) -> f64 {
    let mut sum = 0.0;
    for (value, &weight) in values.zip(weights.iter().cycle()) {
        sum += f64::from(weight) * f64::from(value) * f64::from(value);
    }
    sum
}

//! How much noise each type would add to a tensor, measured on a few of its rows.

use tensorferry_quant::{Importance, TQ1_0, TQ2_0, encode_weighted};
use tensorferry_store::{DType, Notice, Result, Tensor, TensorMap};

/// How many runs of rows are taken, spread evenly, so that a fused tensor shows all its parts.
const RUNS: usize = 12;
/// The values that a run should have at least.
const RUN_VALUES: usize = 2048;

/// Some neighbouring rows, in memory.
struct Run {
    values: Vec<f32>,
    rows: Tensor,
    importance: Importance,
    /// What each column counts for in the measure.
    weights: Vec<f32>,
}

/// A few rows of a tensor.
pub(super) struct Sample(Vec<Run>);

impl Sample {
    /// With `tempered`, the largest hundredth of the importances are cut down to the next. In a
    /// layer those come from a few tokens, such as the first, and would hide what the rest suffer.
    pub(super) fn take(tensor: &Tensor, importance: &Importance, tempered: bool) -> Result<Self> {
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
            let importance = Importance::new(&*weights, width);
            if tempered {
                temper(&mut weights);
            }
            runs.push(Run { values, rows, importance, weights });
        }
        Ok(Self(runs))
    }

    /// The mean over the rows of the sum of each value's square times its column's energy.
    pub(super) fn output_variance(&self, energies: &[f32]) -> f64 {
        let (mut sum, mut rows) = (0.0, 0.0);
        for row in self.0.iter().flat_map(|run| run.values.chunks(energies.len())) {
            sum += weighted_squares(row.iter().copied(), energies);
            rows += 1.0;
        }
        sum / rows
    }

    /// The noise in the tensor's output, as a share of its signal, if it were `dtype`.
    pub(super) fn noise(&self, dtype: DType, has_matrix: bool) -> Result<f64> {
        let (mut noise, mut signal) = (0.0, 0.0);
        for run in &self.0 {
            let encoded = if has_matrix {
                encode_weighted(&run.rows, dtype, &run.importance)?
            } else {
                run.rows.cast(dtype)?
            };
            let decoded = encoded.to_vec::<f32>()?;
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

/// The flaw of giving a ternary type to weights that have more than three values.
pub(super) fn not_ternary(tensors: &TensorMap, dtypes: &[DType]) -> Result<Option<Notice>> {
    /// Ternary weights have only the noise of their scale's rounding, and Gaussian ones over a half.
    const MOST_NOISE: f64 = 0.01;
    for ((name, tensor), &dtype) in tensors.iter().zip(dtypes) {
        if ![TQ1_0, TQ2_0].contains(&dtype)
            || dtype == tensor.dtype()
            || tensor.element_count() == 0
        {
            continue;
        }
        let alike = Importance::alike(tensor.shape().last().copied().unwrap_or(1));
        if Sample::take(tensor, &alike, false)?.noise(dtype, false)? > MOST_NOISE {
            let message = format!(
                "{dtype} is for ternary models, and would turn most of `{name}` to zero; \
                 iq2_xxs is as small, and is for any model"
            );
            return Ok(Some(Notice::inexact(message).with_code("not-ternary")));
        }
    }
    Ok(None)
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

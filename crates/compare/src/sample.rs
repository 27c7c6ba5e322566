//! A few hundred values that stand for a tensor, so that many guesses cost little.

use super::measure::{Measure, Tolerance};
use crate::numbers::real;
use tensorferry_store::{Result, Tensor};

/// A tensor of up to this many values is its own sample.
const SMALL: u64 = 1024;

pub(super) struct Sample(Vec<f64>);

impl Sample {
    /// Two small boxes: one at the start, and one past the middle, where different head counts
    /// disagree. `None` if the dtype cannot be decoded.
    pub(super) fn of(tensor: &Tensor) -> Result<Option<Self>> {
        let Some(tensor) = real(tensor) else { return Ok(None) };
        if tensor.element_count() <= SMALL {
            return Ok(Some(Self(tensor.to_vec()?)));
        }
        let (mut values, lens) = (Vec::new(), box_shape(tensor.shape()));
        for eighths in [0, 5] {
            let mut region = Vec::new();
            for (extent, len) in tensor.shape().iter().zip(&lens) {
                let start = (extent - len) / 8 * eighths;
                region.push(start..start + len);
            }
            values.extend(tensor.region(&region)?.to_vec::<f64>()?);
        }
        Ok(Some(Self(values)))
    }

    pub(super) fn len(&self) -> u64 {
        self.0.len() as u64
    }

    /// The [`Measure::mismatch`] of `self * scale + offset` against `wanted`.
    pub(super) fn mismatch(&self, scale: f64, offset: f64, wanted: &Self) -> f64 {
        let mut offered: Vec<f64> = self.0.iter().map(|x| x * scale + offset).collect();
        let mut measure = Measure::default();
        measure.add(&mut offered, &mut wanted.0.clone(), Tolerance::default());
        measure.mismatch()
    }

    /// Scales and offsets that may turn `self` into `wanted`: an offset alone, a scale alone, and
    /// both. They are fitted by least squares and then rounded, as people's constants are round.
    pub(super) fn scales_and_offsets(&self, wanted: &Self) -> Vec<(f64, f64)> {
        let (mean_x, mean_y) = (self.mean(), wanted.mean());
        let (mut xx, mut xy, mut yy) = (0.0, 0.0, 0.0);
        for (x, y) in self.0.iter().zip(&wanted.0) {
            let (x, y) = (x - mean_x, y - mean_y);
            (xx, xy, yy) = (xx + x * x, xy + x * y, yy + y * y);
        }
        let mut guesses = Vec::new();
        // No line fits values that hardly correlate, and most guesses end here.
        if xy * xy < 0.9 * xx * yy {
            return guesses;
        }
        for decimals in [2, 7] {
            let round = |value: f64| format!("{value:.decimals$e}").parse().unwrap_or(value);
            let scale = round(xy / xx);
            guesses.push((1.0, round(mean_y - mean_x)));
            guesses.push((scale, 0.0));
            guesses.push((scale, round(mean_y - scale * mean_x)));
        }
        guesses.retain(|(scale, offset)| scale.is_normal() && offset.is_finite());
        guesses
    }

    fn mean(&self) -> f64 {
        self.0.iter().sum::<f64>() / self.0.len() as f64
    }
}

/// A box of about 256 values that spans several axes, so that it shows a permutation of them.
fn box_shape(shape: &[usize]) -> Vec<usize> {
    let (mut lens, mut budget) = (vec![1; shape.len()], 256);
    for axis in (0..shape.len()).rev() {
        let most = if axis == 0 { budget } else { budget.min(16) };
        lens[axis] = shape[axis].clamp(1, most);
        // Only the first few axes are sure of two indexes, or the box would double with each axis.
        budget = (budget / lens[axis]).max(if axis < 4 { 2 } else { 1 });
    }
    lens
}

#[cfg(test)]
mod tests {
    use super::*;
    use tensorferry_store::DType;

    #[test]
    fn a_sample_is_small_at_any_rank() {
        let tensor = Tensor::zeros(DType::U8, &[2; 20]).unwrap();
        assert_eq!(Sample::of(&tensor).unwrap().unwrap().len(), 4096);
    }
}

//! One pass over a result's tensor and its source, and what can be told from it.
//!
//! The size of the error finds what is grossly wrong. But a fine-tune moves a weight by less than
//! 4-bit codes do, so two finer tests follow, neither of which needs to know the scales:
//!
//! - Rounding keeps order. If of two neighbours under one scale the smaller has the larger code,
//!   then what was rounded was not the source. Such a pair is an *inversion*.
//! - The result should have all of each adapter's [`Change`].

use multiversion::multiversion;
use tensorferry_store::{DType, Region, Result, Tensor, Workers};

use super::Pair;
use super::adapters::Change;
use super::precision::Allowance;
use crate::measure::{Measure, Tolerance, tiles};

/// The values that are judged together: as many as ggml's largest block.
const SEGMENT: usize = 256;
/// No type has fewer values to a scale.
const GROUP: usize = 16;
/// How many tiles of each tensor the adapter's change is measured in.
const CHANGE_TILES: usize = 8;
/// An inversion or two may come from another program's arithmetic.
const MOST_INVERSIONS: u64 = 3;
/// The error that no type explains. One bit for each value leaves about 0.6.
const RUINED: f64 = 0.9;

/// Sums over a tensor.
#[derive(Default)]
pub(super) struct Pass {
    values: u64,
    source_squares: f64,
    error_squares: f64,
    error_times_source: f64,
    peak: f32,
    /// The largest root mean square of a segment's error.
    worst_error: f32,
    /// Whether some segment has more error than its type explains.
    exceeds: bool,
    is_not_finite: bool,
    inversions: u64,
    /// For each adapter.
    pub(super) changes: Vec<Change>,
}

/// Sums over a segment, in lanes.
#[derive(Clone, Copy, Default)]
struct Segment {
    source_squares: [f32; GROUP],
    error_squares: [f32; GROUP],
    error_times_source: [f32; GROUP],
    /// Of the error that is left when a float's rounding is taken off.
    excess_squares: [f32; GROUP],
    peak: [f32; GROUP],
}

impl Pass {
    pub(super) fn over(pair: &Pair<'_>, workers: &Workers) -> Result<Self> {
        let mut pass =
            Self { changes: vec![Change::default(); pair.unmerged.len()], ..Self::default() };
        let (expected, found) = (&pair.expected, &pair.found);
        let fits_f32 = |tensor: &Tensor| tensor.dtype().is_real() && tensor.dtype() != DType::F64;
        if !fits_f32(found) || !expected.dtype().is_real() {
            let relative = if found.dtype() == expected.dtype() {
                0.0
            } else {
                pair.allowance.computed.into()
            };
            let measure =
                Measure::of(found, expected, Tolerance { absolute: 0.0, relative }, workers)?;
            pass.exceeds = measure.is_none_or(|measure| measure.exceeds);
            (pass.source_squares, pass.error_squares) =
                (1.0, measure.map_or(1.0, |it| it.relative_error().powi(2)));
            return Ok(pass);
        }
        // A fused tensor may have changed in one part only, so the tiles are taken from all over it.
        let regions: Vec<Region> = tiles(expected, found).collect();
        let stride = regions.len().div_ceil(CHANGE_TILES).max(1);
        for (index, region) in regions.iter().enumerate() {
            workers.check_cancelled()?;
            let read = |tensor: &Tensor| {
                tensor.cast_allowing_overflow(DType::F32)?.read_region::<f32>(region)
            };
            let (mut source, mut result) = (read(expected)?, read(found)?);
            let is_aligned =
                region.last().is_some_and(|it| it.start % GROUP == 0 && it.len() % GROUP == 0);
            for (source, result) in source.chunks_mut(SEGMENT).zip(result.chunks_mut(SEGMENT)) {
                pass.add(source, result, &pair.allowance, is_aligned);
            }
            for (unmerged, change) in pair.unmerged.iter().zip(&mut pass.changes) {
                if let Some(unmerged) = unmerged.as_ref().filter(|_| index % stride == 0) {
                    change.measure(&read(unmerged)?, &source, &result);
                }
            }
        }
        Ok(pass)
    }

    fn add(
        &mut self,
        source: &mut [f32],
        result: &mut [f32],
        allowance: &Allowance,
        is_aligned: bool,
    ) {
        let total = |lanes: [f32; GROUP]| lanes.iter().sum::<f32>();
        let mut sums = sum(source, result, allowance);
        if !(total(sums.source_squares) + total(sums.error_squares)).is_finite() {
            // A mask's huge values, and NaN that the source has too, are no fault.
            for (x, y) in source.iter_mut().zip(&mut *result) {
                if x == y
                    || (x.is_nan() && y.is_nan())
                    || (*x - *y).abs() < allowance.relative * x.abs()
                {
                    (*x, *y) = (0.0, 0.0);
                }
            }
            sums = sum(source, result, allowance);
            if !(total(sums.source_squares) + total(sums.error_squares)).is_finite() {
                self.is_not_finite = true;
                return;
            }
        }
        let root_mean = |lanes| (total(lanes) / source.len() as f32).sqrt();
        let (size, peak) =
            (root_mean(sums.source_squares), sums.peak.into_iter().fold(0.0, f32::max));
        self.values += source.len() as u64;
        self.source_squares += f64::from(total(sums.source_squares));
        self.error_squares += f64::from(total(sums.error_squares));
        self.error_times_source += f64::from(total(sums.error_times_source));
        (self.peak, self.worst_error) =
            (self.peak.max(peak), self.worst_error.max(root_mean(sums.error_squares)));

        let slack = allowance.computed * size;
        match allowance.bits {
            None => self.exceeds |= root_mean(sums.excess_squares) > slack,
            // A scale in f16 has a step of its own, which each of 128 codes may multiply.
            Some(bits) if allowance.has_blocks => {
                self.exceeds |= root_mean(sums.error_squares) > step(peak, bits) + slack + 1e-5
            }
            Some(_) => {}
        }
        if allowance.bits.is_some() && allowance.is_nearest && is_aligned {
            self.inversions += inversions(source, result, allowance.computed, slack);
        }
    }

    /// The norm of the error over that of the source.
    pub(super) fn relative_error(&self) -> f64 {
        if self.error_squares == 0.0 {
            0.0
        } else {
            (self.error_squares / self.source_squares.max(f64::MIN_POSITIVE)).sqrt()
        }
    }

    /// What is wrong with the tensor, if anything is.
    pub(super) fn fault(&self, allowance: &Allowance) -> Option<String> {
        let (name, error) = (&allowance.name, self.relative_error());
        if self.is_not_finite {
            return Some("it has NaN or Inf where the source has not".to_owned());
        }
        let gain = self.error_times_source / self.source_squares;
        let is_scaled = gain * gain > 0.75 * error * error && self.values >= GROUP as u64;
        let is_wrong = match allowance.bits {
            None => self.exceeds,
            Some(bits) => {
                let is_ruined = error > RUINED && self.peak > 1e-4;
                let exceeds = self.exceeds || self.worst_error > step(self.peak, bits) + 1e-5;
                exceeds
                    || is_ruined
                    || (is_scaled && gain.abs() > f64::from(step(0.5, bits)) && self.peak > 1e-4)
            }
        };
        if is_wrong && is_scaled {
            return Some(format!("it is the source's times {:.3}", 1.0 + gain));
        }
        if is_wrong {
            return Some(format!("it has more error than {name} explains"));
        }
        if self.inversions > MOST_INVERSIONS {
            return Some(format!(
                "its {name} codes were rounded from other values, such as a fine-tune's or a quantised copy's"
            ));
        }
        None
    }
}

/// The step between integers of `bits` bits that reach to `peak`. Rounding leaves 0.3 of it.
fn step(peak: f32, bits: i32) -> f32 {
    peak * 2f32.powi(1 - bits)
}

#[multiversion(targets("x86_64+avx2"))]
fn sum(source: &[f32], result: &[f32], allowance: &Allowance) -> Segment {
    let ((sources, source_rest), (results, result_rest)) =
        (source.as_chunks::<GROUP>(), result.as_chunks::<GROUP>());
    let padded = |rest: &[f32]| std::array::from_fn(|lane| rest.get(lane).copied().unwrap_or(0.0));
    let mut sums = Segment::default();
    for (source, result) in sources.iter().zip(results) {
        sums.add(source, result, allowance);
    }
    if !source_rest.is_empty() {
        sums.add(&padded(source_rest), &padded(result_rest), allowance);
    }
    sums
}

impl Segment {
    #[inline(always)]
    fn add(&mut self, source: &[f32; GROUP], result: &[f32; GROUP], allowance: &Allowance) {
        // Unlike `max`, this is one instruction. NaN shows in the sums of squares.
        let larger = |a: f32, b: f32| if a > b { a } else { b };
        for lane in 0..GROUP {
            let (value, error) = (source[lane], result[lane] - source[lane]);
            let excess =
                larger(error.abs() - allowance.relative * value.abs() - allowance.absolute, 0.0);
            self.source_squares[lane] += value * value;
            self.error_squares[lane] += error * error;
            self.error_times_source[lane] += error * value;
            self.excess_squares[lane] += excess * excess;
            self.peak[lane] = larger(value.abs(), self.peak[lane]);
        }
    }
}

/// The neighbours within a group whose order is reversed, though they are further apart than
/// `share` of their size and `slack`.
#[multiversion(targets("x86_64+avx2"))]
fn inversions(source: &[f32], result: &[f32], share: f32, slack: f32) -> u64 {
    let mut counts = [0u32; GROUP / 2];
    for (source, result) in source.as_chunks::<GROUP>().0.iter().zip(result.as_chunks::<GROUP>().0)
    {
        for (lane, count) in counts.iter_mut().enumerate() {
            let other = lane + GROUP / 2;
            let (gap, rounded) = (source[other] - source[lane], result[other] - result[lane]);
            let is_clear = gap.abs() > share * (source[other].abs() + source[lane].abs()) + slack;
            *count += u32::from(is_clear & (gap * rounded < 0.0));
        }
    }
    counts.into_iter().map(u64::from).sum()
}

/// The name of the one of `others` whose source the result of `pair` is.
pub(super) fn origin_among<'a>(pair: &Pair<'_>, others: &[&Pair<'a>]) -> Result<Option<&'a str>> {
    let Some(region) = pair.found.regions(16 * SEGMENT).next() else { return Ok(None) };
    let read =
        |tensor: &Tensor| tensor.cast_allowing_overflow(DType::F32)?.read_region::<f32>(&region);
    for other in others.iter().filter(|other| other.expected.shape() == pair.found.shape()) {
        if other.name == pair.name
            || !pair.found.dtype().is_real()
            || !other.expected.dtype().is_real()
        {
            continue;
        }
        let sums = sum(&read(&other.expected)?, &read(&pair.found)?, &pair.allowance);
        // Norms are all near one, and so near each other.
        let limit = if pair.allowance.bits.is_some() { 0.25 } else { 1e-4 };
        if sums.error_squares.iter().sum::<f32>() < limit * sums.source_squares.iter().sum::<f32>()
        {
            return Ok(Some(other.name));
        }
    }
    Ok(None)
}

//! The few questions about values on which a merge turns. Each reads no further than its answer.

use tensorferry_store::{DType, Result, Tensor};

/// How many values are compared at a time.
const AT_ONCE: usize = 1 << 16;

/// Whether two tensors have the same values, in whatever dtypes.
pub(super) fn are_equal(one: &Tensor, other: &Tensor) -> Result<bool> {
    if one.identity() == other.identity() {
        return Ok(true);
    }
    if !are_comparable(one, other) {
        return Ok(false);
    }
    let (one, other) = (one.cast(DType::F32)?, other.cast(DType::F32)?);
    for region in one.regions(AT_ONCE) {
        if *one.read_region::<f32>(&region)? != *other.read_region::<f32>(&region)? {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Whether `saved` is `original` as a trainer may have loaded it: as it is, or in half precision.
pub(super) fn is_untrained(saved: &Tensor, original: &Tensor) -> Result<bool> {
    if !are_comparable(saved, original) {
        return Ok(false);
    }
    for dtype in [DType::F32, DType::F16, DType::BF16] {
        if are_equal(saved, &original.cast_allowing_overflow(dtype)?)? {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Whether the first rows of two tensors differ by at most this `share` of their length.
pub(super) fn are_near(one: &Tensor, other: &Tensor, share: f64) -> Result<bool> {
    if !are_comparable(one, other) {
        return Ok(false);
    }
    let (one, other) = (one.cast(DType::F32)?, other.cast(DType::F32)?);
    let Some(region) = one.regions(AT_ONCE).next() else { return Ok(true) };
    let (mut length, mut distance) = (0.0, 0.0);
    for (&a, &b) in
        one.read_region::<f32>(&region)?.iter().zip(&*other.read_region::<f32>(&region)?)
    {
        length += f64::from(a).powi(2);
        distance += f64::from(a - b).powi(2);
    }
    Ok(distance <= share * share * length)
}

/// Whether the product of two factors is zero because one of them is, as before any training.
pub(super) fn is_zero_product(factors: [&Tensor; 2]) -> Result<bool> {
    for factor in factors {
        if are_equal(factor, &Tensor::zeros(DType::F32, factor.shape())?)? {
            return Ok(true);
        }
    }
    Ok(false)
}

fn are_comparable(one: &Tensor, other: &Tensor) -> bool {
    one.shape() == other.shape() && one.dtype().is_real() && other.dtype().is_real()
}

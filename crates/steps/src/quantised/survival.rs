//! How much of a change to a quantised model is left when it is quantised again.
//!
//! A fine-tune often moves a weight by much less than the step between two codes. If the new codes
//! stand for the same numbers as the old, rounding then moves it straight back. So the result is
//! measured: the change that the new codes make, projected on the change that was wanted, is the
//! share that *survives*.

use tensorferry_store::text::count;
use tensorferry_store::{DType, Model, Notice, Result, Tensor, TensorStore};

use crate::adapter::has_product;

/// Below this share of the change, the result is nearer to the base than to the fine-tune.
const LEAST_SURVIVAL: f64 = 0.5;
/// How many of the changed weights are measured, and how many values of each.
const SAMPLED_WEIGHTS: usize = 32;
const SAMPLED_VALUES: usize = 1 << 16;

/// One weight, with its codes decoded.
#[derive(Debug)]
pub struct Requantised<'a> {
    /// Its name in the changed model.
    pub name: &'a str,
    /// As the base has it.
    pub old: Tensor,
    /// As it is to be written.
    pub new: Tensor,
}

/// Says how much survives in `weights` of the change that gave the model `exact`. Little is a flaw.
pub fn survival(exact: &Model, mut weights: Vec<Requantised<'_>>) -> Result<Option<Notice>> {
    // A few retrained rows of an embedding would outweigh all of an adapter's products.
    if weights.iter().any(|weight| has_product(exact, weight.name)) {
        weights.retain(|weight| has_product(exact, weight.name));
    }
    let mut sums = Sums::default();
    for weight in weights.iter().step_by(weights.len().div_ceil(SAMPLED_WEIGHTS).max(1)) {
        let added = sums.add(&weight.old, &exact.tensor(weight.name)?, &weight.new);
        added.map_err(|error| error.in_tensor(weight.name))?;
    }
    Ok(sums.notice(weights.len()))
}

#[derive(Default)]
struct Sums {
    /// The wanted change times itself.
    wanted: f64,
    /// The wanted change times the one that was made.
    made: f64,
    /// How far chance may have moved that, squared.
    variance: f64,
}

impl Sums {
    fn add(&mut self, old: &Tensor, exact: &Tensor, new: &Tensor) -> Result<()> {
        // A fused weight may have changed in one part only, so the regions are spread over it.
        let regions: Vec<_> = old.regions(SAMPLED_VALUES / 8).collect();
        for region in regions.iter().step_by(regions.len().div_ceil(8).max(1)) {
            let read = |tensor: &Tensor| tensor.cast(DType::F32)?.read_region::<f32>(region);
            let (old, exact, new) = (read(old)?, read(exact)?, read(new)?);
            for ((&old, &exact), &new) in old.iter().zip(exact.iter()).zip(new.iter()) {
                let wanted = f64::from(exact - old);
                self.wanted += wanted * wanted;
                self.made += wanted * f64::from(new - old);
                self.variance += (wanted * f64::from(new - exact)).powi(2);
            }
        }
        Ok(())
    }

    fn notice(&self, weights: usize) -> Option<Notice> {
        if self.wanted == 0.0 {
            return None;
        }
        let (share, weights) = (self.made / self.wanted, count(weights, "weight"));
        let percent = (100.0 * share).clamp(0.0, 100.0).round();
        // Codes for other numbers add noise, which may hide the change from a sample but keeps it.
        let is_clear = self.wanted - self.made > 5.0 * self.variance.sqrt();
        if share >= LEAST_SURVIVAL {
            let message = format!("quantised {weights} again; {percent}% of the change survives");
            return Some(Notice::note(message).with_code("change-survives"));
        }
        if !is_clear {
            let message = format!(
                "quantised {weights} again, with far more noise than the change that they had"
            );
            return Some(Notice::warning(message).with_code("change-under-noise"));
        }
        let message = format!(
            "only {percent}% of the change to {weights} survives rounding to the base's codes; merge \
             into the unquantised base and quantise that, or pass `options.dtype = bf16`"
        );
        Some(Notice::inexact(message).with_code("change-lost"))
    }
}

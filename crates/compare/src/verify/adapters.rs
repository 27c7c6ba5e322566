//! How much of each adapter's change a result has.
//!
//! Rounding knows nothing of an adapter. So the result's distance from the model without it,
//! projected on its change, is the share of that change which the result has.

use std::ops::Range;

use half::bf16;
use tensorferry_store::Notice;

use super::values::Pass;
use super::{Fault, Pair, Sides};

/// How far a right result's share may be from 1, beyond what its rounding explains.
const SLACK: f64 = 0.15;
/// Below this share of what a merge in bf16 keeps, no rounding excuses it.
const LEAST_SHARE: f64 = 0.5;
/// Below this share, it is as good as left out.
const LEFT_OUT: f64 = 0.1;

/// Sums over the values that an adapter changes.
#[derive(Clone, Copy, Default)]
pub(super) struct Change {
    squares: f64,
    /// The error times the change.
    product: f64,
    /// What rounding's noise would give the square of that.
    variance: f64,
    /// Like `product`, for the error of a merge in bf16. That loses a part of a small change.
    product_in_bf16: f64,
    /// The squares of the errors, and of the values that they are in.
    noise: f64,
    signal: f64,
}

/// One for each adapter of which the result clearly has too little or too much.
pub(super) fn faults(
    sides: Sides<'_>,
    pairs: &[Pair<'_>],
    passes: &[Pass],
    notices: &mut Vec<Notice>,
) -> Vec<Fault> {
    let mut faults = Vec::new();
    for (index, (name, _)) in sides.unmerged.iter().enumerate() {
        let (mut added, mut replaced) = (Change::default(), Change::default());
        for (pair, pass) in pairs.iter().zip(passes) {
            let sums = if pair.has_product { &mut added } else { &mut replaced };
            sums.add(&pass.changes[index]);
        }
        // A few retrained rows of an embedding would outweigh all of the products.
        let change = if added.squares > 0.0 { added } else { replaced };
        let name = match sides.unmerged.len() {
            1 => "the adapter".to_owned(),
            _ => format!("the adapter {name}"),
        };
        let Some(share) = change.share() else { continue };
        let has = format!("the result has {:.0}% of its change", (100.0 * share).round() + 0.0);
        if !change.explained(sides.source_has_codes).contains(&share) {
            let cause = match share < LEFT_OUT {
                true => "it was left out",
                false => "it was merged at another scale, or rounded away",
            };
            faults.push(Fault::new(name, format!("{has}: {cause}")));
        } else if share < LEAST_SHARE {
            let message = format!(
                "{name} is so slight that {has}, as any merge in bf16 does; one in f32 keeps it"
            );
            notices.push(Notice::warning(message).with_code("adapter-rounded"));
        }
    }
    faults
}

impl Change {
    pub(super) fn measure(&mut self, unmerged: &[f32], source: &[f32], result: &[f32]) {
        for ((&unmerged, &source), &result) in unmerged.iter().zip(source).zip(result) {
            let (change, error) = (f64::from(source - unmerged), f64::from(result - source));
            if (change * error).is_finite() {
                self.squares += change * change;
                self.product += change * error;
                self.variance += (change * error).powi(2);
                self.product_in_bf16 +=
                    change * f64::from(bf16::from_f32(source).to_f32() - source);
                self.noise += error * error;
                self.signal += f64::from(source).powi(2);
            }
        }
    }

    fn add(&mut self, other: &Self) {
        self.squares += other.squares;
        self.product += other.product;
        self.variance += other.variance;
        self.product_in_bf16 += other.product_in_bf16;
        self.noise += other.noise;
        self.signal += other.signal;
    }

    /// The share that the result has, unless chance could explain its distance from 1.
    fn share(&self) -> Option<f64> {
        let is_clear = self.product.abs() > 5.0 * self.variance.sqrt();
        Some(1.0 + self.product / self.squares).filter(|_| is_clear)
    }

    /// The shares that a right result may have.
    fn explained(&self, source_has_codes: bool) -> Range<f64> {
        let in_bf16 = (1.0 + self.product_in_bf16 / self.squares).min(1.0);
        // The fewer its bits, the more a type shrinks all that it holds.
        let shrunk = 1.0 - SLACK - 2.0 * self.noise / self.signal;
        let least = if source_has_codes { LEAST_SHARE } else { shrunk.max(LEAST_SHARE) };
        (least * in_bf16).max(LEFT_OUT)..1.0 + SLACK
    }
}

//! A few figures of a tensor that no movement of its elements changes.

use std::collections::HashMap;

use tensorferry_store::Workers;

use crate::entry::Entry;
use crate::numbers::{Summary, map_in_source_order};
use tensorferry_store::Result;

#[derive(Clone, Copy, Debug)]
pub(super) struct Fingerprint {
    pub(super) elements: u64,
    pub(super) deviation: f64,
    mean: f64,
    min: f64,
    max: f64,
}

impl Fingerprint {
    pub(super) fn of_all(entries: &[&Entry<'_>], workers: &Workers) -> Result<Vec<Self>> {
        let read = |entry: &&Entry<'_>| {
            let summary = Summary::of(&entry.tensor, workers);
            let summary = summary.map_err(|error| error.in_tensor(entry.name.text))?;
            Ok(Self {
                elements: entry.tensor.element_count(),
                deviation: summary.deviation(),
                mean: summary.mean(),
                min: summary.min,
                max: summary.max,
            })
        };
        map_in_source_order(entries, |entry| [&entry.tensor], workers, read)
    }

    /// Whether it has at most one finite value.
    pub(super) fn is_constant(&self) -> bool {
        self.min >= self.max
    }

    /// How far it is from `wanted`, in deviations. An offset hardly counts.
    pub(super) fn distance(&self, wanted: &Self) -> f64 {
        let shift = self.mean - wanted.mean;
        let spread = 4.0 * (self.deviation - wanted.deviation).abs()
            + (self.max - wanted.max - shift).abs()
            + (self.min - wanted.min - shift).abs();
        let scale = wanted.deviation.max(f64::MIN_POSITIVE);
        spread / scale + (shift.abs() / scale).min(0.05)
    }

    /// Whether the two could be the same values, but for rounding.
    pub(super) fn resembles(&self, wanted: &Self) -> bool {
        if self.elements != wanted.elements {
            return false;
        }
        if !wanted.is_constant() {
            return self.distance(wanted) < 0.5;
        }
        let is_near = |value: f64| (value - wanted.min).abs() <= 0.01 * wanted.min.abs();
        let has_no_values = self.min > self.max;
        has_no_values || (is_near(self.min) && is_near(self.max))
    }
}

/// For each fingerprint, whether another is the same.
pub(super) fn twins(prints: &[Fingerprint]) -> Vec<bool> {
    // As f32, because a sum's last bits depend on the order of its terms.
    let key = |print: &Fingerprint| {
        (print.elements, [print.deviation, print.min, print.max].map(|x| (x as f32).to_bits()))
    };
    let mut counts: HashMap<_, usize> = HashMap::new();
    for print in prints {
        *counts.entry(key(print)).or_default() += 1;
    }
    prints.iter().map(|print| counts[&key(print)] > 1).collect()
}

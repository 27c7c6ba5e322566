//! One choice from each of many lists, for the least loss within a budget of bytes.
//!
//! This is a knapsack problem. Starting from the smallest choices and always taking the upgrade
//! that saves the most loss for each byte is nearly the best that can be done, as long as each
//! upgrade is small beside the budget. An embedding can be half of a model, though, so each choice
//! for the largest list is tried in turn.

use std::collections::BinaryHeap;

/// One way to store a tensor.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Offer {
    /// Its size.
    pub(crate) bytes: u64,
    /// The harm that it does the model.
    pub(crate) loss: f64,
}

/// The index of the offer to take from each list. The lists are not empty, and each has its
/// smallest offer first. Those are taken if nothing fits.
pub(crate) fn allocate(lists: &[Vec<Offer>], budget: u64) -> Vec<usize> {
    let mut best = (f64::INFINITY, vec![0; lists.len()]);
    let Some(largest) = (0..lists.len()).max_by_key(|&list| lists[list][0].bytes) else {
        return Vec::new();
    };
    for offer in 0..lists[largest].len() {
        let mut taken = vec![0; lists.len()];
        taken[largest] = offer;
        let bytes = lists.iter().zip(&taken).map(|(list, &at)| list[at].bytes).sum();
        let Some(spare) = budget.checked_sub(bytes) else { continue };
        upgrade(lists, &mut taken, largest, spare);
        let loss = lists.iter().zip(&taken).map(|(list, &at)| list[at].loss).sum();
        if loss < best.0 {
            best = (loss, taken);
        }
    }
    best.1
}

/// Spends `spare` bytes on all the lists but `fixed`.
fn upgrade(lists: &[Vec<Offer>], taken: &mut [usize], fixed: usize, mut spare: u64) {
    let mut queue = BinaryHeap::new();
    for list in (0..lists.len()).filter(|&list| list != fixed) {
        queue.extend(best_upgrade(lists, list, taken[list], spare));
    }
    while let Some(Upgrade { list, offer, bytes, .. }) = queue.pop() {
        // It may have fitted only when it was queued.
        if bytes <= spare {
            spare -= bytes;
            taken[list] = offer;
        }
        queue.extend(best_upgrade(lists, list, taken[list], spare));
    }
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Upgrade {
    /// The bits of the loss saved for each byte, which for positive numbers are in their order.
    worth: u64,
    list: usize,
    offer: usize,
    bytes: u64,
}

fn best_upgrade(lists: &[Vec<Offer>], list: usize, from: usize, spare: u64) -> Option<Upgrade> {
    let old = lists[list][from];
    let mut best = None;
    for (offer, new) in lists[list].iter().enumerate() {
        let Some(bytes) = new.bytes.checked_sub(old.bytes) else { continue };
        if bytes <= spare && new.loss < old.loss {
            let worth = ((old.loss - new.loss) / bytes as f64).to_bits();
            best = best.max(Some(Upgrade { worth, list, offer, bytes }));
        }
    }
    best
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each further bit for each weight leaves a quarter of the loss.
    fn list(weights: u64, sensitivity: f64) -> Vec<Offer> {
        let offer =
            |bits| Offer { bytes: weights * bits, loss: sensitivity / (1 << (2 * bits)) as f64 };
        (1..=6).map(offer).collect()
    }

    #[test]
    fn comes_close_to_the_best_of_all_choices() {
        let lists = [list(40, 9.0), list(3, 1.0), list(5, 0.2), list(7, 4.0)];
        let totals = |taken: &[usize]| {
            let offers = lists.iter().zip(taken).map(|(list, &at)| list[at]);
            offers.fold((0, 0.0), |(bytes, loss), offer| (bytes + offer.bytes, loss + offer.loss))
        };
        let all: Vec<_> =
            (0..6 * 6 * 6 * 6).map(|n| totals(&[n % 6, n / 6 % 6, n / 36 % 6, n / 216])).collect();
        for budget in 55..340 {
            let fitting = all.iter().filter(|(bytes, _)| *bytes <= budget);
            let least = fitting.map(|&(_, loss)| loss).fold(f64::INFINITY, f64::min);
            let (bytes, loss) = totals(&allocate(&lists, budget));
            assert!(bytes <= budget && loss <= 1.15 * least, "{budget}: {loss} against {least}");
        }
        assert_eq!(allocate(&lists, 54), [0; 4]);
    }
}

//! Finding where each tensor of B comes from in A, by its values.
//!
//! One read of both models gives each tensor a [`fingerprint`]. Three searches follow, each for
//! what the last has left:
//!
//! 1. [`whole`]: a tensor of A with as many elements and a like fingerprint.
//! 2. [`pieces`]: a piece of a larger tensor, on either side.
//! 3. [`equal`]: tensors that their values cannot tell apart, such as a new model's norms, go where
//!    their neighbours went.

mod equal;
mod fingerprint;
mod pieces;
mod rounds;
mod whole;

use std::collections::HashSet;

use tensorferry_store::Workers;

use self::fingerprint::Fingerprint;
use super::entry::Entry;
use super::relation::{Extent, Fit};
use tensorferry_store::Result;

/// One tensor of B, or a piece of it, from one of A, or a piece of that.
#[derive(Clone, Debug)]
pub(super) struct Link {
    /// The tensor's place in A.
    pub(super) a: usize,
    /// The tensor's place in B.
    pub(super) b: usize,
    pub(super) fit: Fit,
    pub(super) evidence: Evidence,
}

/// Why a link goes to this tensor of A and not to another.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Evidence {
    /// No other has these values.
    Values,
    /// Others have them too, but this one is in the layer that the neighbours come from.
    Layer,
    /// Others have them too, and this one has the likeliest name.
    Name,
}

/// What the searches share.
struct Matcher<'a> {
    a: &'a [Entry<'a>],
    b: &'a [Entry<'a>],
    prints_a: Vec<Fingerprint>,
    /// Only the tensors that are looked for have one.
    prints_b: Vec<Option<Fingerprint>>,
    /// For each tensor of A, whether another seems to have the same values.
    has_twin: Vec<bool>,
    workers: &'a Workers,
}

/// The links that explain the tensors of B that `known` does not, in B's order.
pub(super) fn link<'a>(
    a: &'a [Entry<'a>],
    b: &'a [Entry<'a>],
    known: &[Link],
    workers: &'a Workers,
) -> Result<Vec<Link>> {
    let explained: HashSet<usize> = known.iter().map(|link| link.b).collect();
    let wanted: Vec<usize> = (0..b.len()).filter(|b| !explained.contains(b)).collect();
    if a.is_empty() || wanted.is_empty() {
        return Ok(Vec::new());
    }
    let matcher = Matcher::new(a, b, &wanted, workers)?;

    let mut varied = wanted.clone();
    varied.retain(|&b| matcher.prints_b[b].is_some_and(|print| !print.is_constant()));
    let mut links = whole::search(&matcher, &varied)?;
    let pieces = pieces::search(&matcher, &varied, &links)?;
    let doubtful: Vec<Link> = links.extract_if(.., |link| matcher.has_twin[link.a]).collect();
    links.extend(pieces);
    let settled = equal::settle(&matcher, &wanted, known.iter().chain(&links), doubtful)?;
    links.extend(settled);
    links.sort_by_key(|link| link.b);
    Ok(links)
}

impl<'a> Matcher<'a> {
    fn new(
        a: &'a [Entry<'a>],
        b: &'a [Entry<'a>],
        wanted: &[usize],
        workers: &'a Workers,
    ) -> Result<Self> {
        let all: Vec<&Entry<'_>> = a.iter().chain(wanted.iter().map(|&index| &b[index])).collect();
        let mut prints_a = Fingerprint::of_all(&all, workers)?;
        let mut prints_b = vec![None; b.len()];
        for (&index, print) in wanted.iter().zip(prints_a.split_off(a.len())) {
            prints_b[index] = Some(print);
        }
        let has_twin = fingerprint::twins(&prints_a);
        Ok(Self { a, b, prints_a, prints_b, has_twin, workers })
    }

    /// The link between two tensors over `extent`, if some relation holds there.
    fn try_link(&self, a: usize, b: usize, extent: Extent) -> Result<Option<Link>> {
        let fit = Fit::find(&self.a[a].tensor, &self.b[b].tensor, extent, self.workers)?;
        Ok(fit.map(|fit| self.link(a, b, fit)))
    }

    fn link(&self, a: usize, b: usize, fit: Fit) -> Link {
        let evidence = if self.has_twin[a] { Evidence::Name } else { Evidence::Values };
        Link { a, b, fit, evidence }
    }
}

/// The `most` items with the highest scores, best first. Of equal ones, the earlier wins.
fn best(
    items: impl IntoIterator<Item = usize>,
    most: usize,
    score: impl Fn(usize) -> f64,
) -> Vec<usize> {
    let mut best: Vec<(f64, usize)> = Vec::new();
    for item in items {
        let score = score(item);
        let rank = best.partition_point(|&(other, _)| other >= score || score.is_nan());
        if rank < most {
            best.insert(rank, (score, item));
            best.truncate(most);
        }
    }
    best.into_iter().map(|(_, item)| item).collect()
}

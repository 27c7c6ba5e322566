//! Looking for each tensor of B among those of A that have as many elements.

use std::collections::HashMap;

use super::fingerprint::Fingerprint;
use super::rounds::{self, Record};
use super::{Link, Matcher, best};
use crate::relation::{Extent, Fit, Guess, Relation};
use tensorferry_store::Result;

/// Fingerprints that are compared, on each side of the one with the nearest deviation.
const WINDOW: usize = 1024;
/// Names that are compared.
const NAMES: usize = 512;
/// Candidates that are sampled, by fingerprint and again by name.
const SAMPLED: usize = 16;
/// Guesses that are read in full.
const CONFIRMED: usize = 3;
/// A sample's mismatch at which no other candidate is worth trying.
const EXACT: f64 = 1e-3;

/// A link for each of the `wanted` tensors of B that is a whole tensor of A.
pub(super) fn search(matcher: &Matcher<'_>, wanted: &[usize]) -> Result<Vec<Link>> {
    let search = Search::new(matcher);
    rounds::search_all(matcher.b, wanted, matcher.workers, |b, record| search.find(b, record))
}

struct Search<'a> {
    matcher: &'a Matcher<'a>,
    /// A's tensors by their number of elements, sorted by deviation.
    by_size: HashMap<u64, Vec<usize>>,
    /// A's tensors by their number of elements and their layer.
    by_layer: HashMap<(u64, Option<&'a str>), Vec<usize>>,
}

impl<'a> Search<'a> {
    fn new(matcher: &'a Matcher<'a>) -> Self {
        let mut search = Self { matcher, by_size: HashMap::new(), by_layer: HashMap::new() };
        let prints = &matcher.prints_a;
        for (a, entry) in matcher.a.iter().enumerate() {
            let size = prints[a].elements;
            search.by_size.entry(size).or_default().push(a);
            search.by_layer.entry((size, entry.name.layer())).or_default().push(a);
        }
        for class in search.by_size.values_mut() {
            class.sort_by(|&x, &y| prints[x].deviation.total_cmp(&prints[y].deviation));
        }
        search
    }

    fn find(&self, b: usize, record: &Record) -> Result<Option<Link>> {
        let Matcher { prints_a, prints_b, workers, .. } = self.matcher;
        let Some(print) = &prints_b[b] else { return Ok(None) };
        // The nearest fingerprint is always tried, so that no plain copy is ever missed.
        let sampled = if record.is_hopeless() { 1 } else { SAMPLED };
        let window = self.window(print).iter().copied();
        let nearest = best(window, sampled, |a| -prints_a[a].distance(print));
        let Some(&first) = nearest.first() else { return Ok(None) };

        let mut guesses = self.guess(&nearest, b)?;
        if guesses.is_empty() && !record.is_hopeless() {
            // A scale or a coarse quantisation can move a fingerprint far.
            guesses = self.guess(&self.likeliest_names(b, print), b)?;
        }
        let target = &self.matcher.b[b].tensor;
        let (mut source, mut fit) = (first, None);
        for (a, guess) in guesses.into_iter().take(CONFIRMED) {
            fit = guess.relation.confirm(&self.matcher.a[a].tensor, target, workers)?;
            if fit.is_some() {
                source = a;
                break;
            }
        }
        let fit = Fit::or_reordered(fit, &self.matcher.a[source].tensor, target, workers)?;
        Ok(fit.map(|fit| self.matcher.link(source, b, fit)))
    }

    /// The tensors of A with the same size and the nearest deviations.
    fn window(&self, print: &Fingerprint) -> &[usize] {
        let Some(class) = self.by_size.get(&print.elements) else { return &[] };
        let at = class.partition_point(|&a| self.matcher.prints_a[a].deviation < print.deviation);
        &class[at.saturating_sub(WINDOW)..class.len().min(at + WINDOW)]
    }

    fn likeliest_names(&self, b: usize, print: &Fingerprint) -> Vec<usize> {
        let (a, name) = (self.matcher.a, &self.matcher.b[b].name);
        let in_layer = self.by_layer.get(&(print.elements, name.layer())).into_iter().flatten();
        let elsewhere = self.window(print).iter().filter(|&&at| a[at].name.layer() != name.layer());
        let candidates = in_layer.chain(elsewhere).take(NAMES).copied();
        best(candidates, SAMPLED, |at| a[at].name.likeness(name))
    }

    /// The candidates whose samples fit, best first.
    fn guess(&self, candidates: &[usize], b: usize) -> Result<Vec<(usize, Guess)>> {
        let mut guesses = Vec::new();
        for &a in candidates {
            self.matcher.workers.check_cancelled()?;
            let (from, to) = (&self.matcher.a[a].tensor, &self.matcher.b[b].tensor);
            let Some(guess) = Relation::guess(from, to, Extent::Whole)? else { continue };
            let is_exact = guess.mismatch < EXACT;
            guesses.push((a, guess));
            if is_exact {
                break;
            }
        }
        guesses.sort_by(|(_, x), (_, y)| x.mismatch.total_cmp(&y.mismatch));
        Ok(guesses)
    }
}

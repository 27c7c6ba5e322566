//! Settling the tensors that their values cannot tell apart.
//!
//! A new model's norms are all ones and its biases all zeros, so any of them would reproduce B.
//! The wrong one would still spoil a fine-tune, or pass for a renumbering. Each is therefore looked
//! for close to where its neighbours came from, and then ever further away:
//!
//! 1. in the module that its own module's weight came from;
//! 2. in the layer that the nearest name in its layer came from, innermost first;
//! 3. under its own numbers;
//! 4. anywhere, if nothing else in its layer is known.

use std::collections::{BTreeMap, HashMap, HashSet};

use indexmap::IndexMap;

use super::{Evidence, Link, Matcher};
use crate::entry::Name;
use crate::relation::{Extent, Relation};
use tensorferry_store::Result;

/// Tensors of B that compete at once, and the candidates that each of them gets.
const BATCH: usize = 64;
/// Fingerprints that are looked through for those.
const SCANNED: usize = 4096;

/// Links for those of the `wanted` tensors of B that are not `settled`. `doubtful` links go to one
/// of several equal tensors, and stand where no better one is found.
pub(super) fn settle<'l>(
    matcher: &Matcher<'_>,
    wanted: &[usize],
    settled: impl Iterator<Item = &'l Link>,
    doubtful: Vec<Link>,
) -> Result<Vec<Link>> {
    let mut state = Settling::new(matcher);
    for link in settled {
        state.record(link.clone());
    }
    let already = state.links.len();

    // A varied tensor that no search has found has no equal in A.
    let has_equal: HashSet<usize> = doubtful.iter().map(|link| link.b).collect();
    let is_ambiguous = |b: &usize| {
        has_equal.contains(b) || matcher.prints_b[*b].is_some_and(|print| print.is_constant())
    };
    // Weights go first, since a bias follows its weight.
    let (mut weights, mut others): (Vec<usize>, Vec<usize>) =
        wanted.iter().partition(|&&b| matcher.b[b].name.text.ends_with("weight"));
    weights.retain(is_ambiguous);
    state.follow_neighbours(&weights)?;
    for &b in &others {
        state.follow_weight(b)?;
    }
    others.retain(is_ambiguous);
    state.follow_neighbours(&others)?;

    for link in doubtful {
        if state.is_open(link.b) {
            state.record(link);
        }
    }
    Ok(state.links.split_off(already))
}

/// A tensor of B that is still to be settled.
#[derive(Clone, Copy)]
struct Seeker<'a> {
    b: usize,
    /// The tensor of A that the nearest name in B comes from.
    anchor: Option<&'a Name<'a>>,
    /// Whether that nearest name is in its layer.
    is_anchored_in_layer: bool,
}

struct Settling<'a> {
    matcher: &'a Matcher<'a>,
    a_by_name: HashMap<&'a str, usize>,
    /// A's tensors under each of their [`Name::scopes`].
    a_by_scope: HashMap<&'a str, Vec<usize>>,
    a_by_numbers: HashMap<&'a [&'a str], Vec<usize>>,
    links: Vec<Link>,
    /// Places in `links`, by the name in B.
    links_by_name: BTreeMap<&'a str, Vec<usize>>,
    /// For each tensor of A, whether a link has it.
    used: Vec<bool>,
}

impl<'a> Settling<'a> {
    fn new(matcher: &'a Matcher<'a>) -> Self {
        let mut state = Self {
            matcher,
            a_by_name: HashMap::new(),
            a_by_scope: HashMap::new(),
            a_by_numbers: HashMap::new(),
            links: Vec::new(),
            links_by_name: BTreeMap::new(),
            used: vec![false; matcher.a.len()],
        };
        for (a, entry) in matcher.a.iter().enumerate() {
            state.a_by_name.insert(entry.name.text, a);
            state.a_by_numbers.entry(&entry.name.numbers).or_default().push(a);
            for scope in entry.name.scopes() {
                state.a_by_scope.entry(scope).or_default().push(a);
            }
        }
        state
    }

    fn record(&mut self, link: Link) {
        let name = self.matcher.b[link.b].name.text;
        self.links_by_name.entry(name).or_default().push(self.links.len());
        self.used[link.a] = true;
        self.links.push(link);
    }

    fn is_open(&self, b: usize) -> bool {
        !self.links_by_name.contains_key(self.matcher.b[b].name.text)
    }

    /// Links `b` as its module's weight is linked: to the same modules, pieces and movements.
    fn follow_weight(&mut self, b: usize) -> Result<()> {
        let Matcher { a: in_a, b: in_b, workers, .. } = self.matcher;
        let Some((module, parameter)) = in_b[b].name.text.rsplit_once('.') else { return Ok(()) };
        let of_weight = match self.links_by_name.get(&*format!("{module}.weight")) {
            Some(links) if self.is_open(b) => links,
            _ => return Ok(()),
        };
        let mut found = Vec::new();
        for &index in of_weight {
            let weight = &self.links[index];
            let Some((source, _)) = in_a[weight.a].name.text.rsplit_once('.') else {
                return Ok(());
            };
            let Some(&a) = self.a_by_name.get(&*format!("{source}.{parameter}")) else {
                return Ok(());
            };
            let mut extent = weight.fit.relation.extent.clone();
            if let Extent::Split(piece) | Extent::Fused(piece) = &mut extent {
                piece.axis = 0;
            }
            let movement = weight.fit.relation.movement.for_bias();
            let relation = Relation { extent, movement, ..Relation::IDENTITY };
            let Some(fit) = relation.confirm(&in_a[a].tensor, &in_b[b].tensor, workers)? else {
                return Ok(());
            };
            found.push(Link { a, b, fit, evidence: weight.evidence });
        }
        for link in found {
            self.record(link);
        }
        Ok(())
    }

    fn follow_neighbours(&mut self, wanted: &[usize]) -> Result<()> {
        let open = wanted.iter().filter(|&&b| self.is_open(b));
        let (anchored, adrift): (Vec<_>, Vec<_>) =
            open.map(|&b| self.seeker(b)).partition(|seeker| seeker.is_anchored_in_layer);

        // Every tensor gets its turn in its own block before any looks into the one around it.
        for level in 0.. {
            let mut by_scope: IndexMap<&str, Vec<Seeker<'a>>> = IndexMap::new();
            for seeker in &anchored {
                if let Some(anchor) = seeker.anchor
                    && let Some(scope) = anchor.scopes().into_iter().nth_back(level)
                {
                    by_scope.entry(scope).or_default().push(*seeker);
                }
            }
            if by_scope.is_empty() {
                break;
            }
            let evidence = if level == 0 { Evidence::Layer } else { Evidence::Name };
            for (scope, seekers) in by_scope {
                self.assign(&seekers, self.a_by_scope[scope].clone(), evidence)?;
            }
        }

        let mut by_numbers: IndexMap<&[&str], Vec<Seeker<'a>>> = IndexMap::new();
        for seeker in anchored.iter().chain(&adrift) {
            by_numbers.entry(&self.matcher.b[seeker.b].name.numbers).or_default().push(*seeker);
        }
        for (numbers, seekers) in by_numbers {
            let pool = self.a_by_numbers.get(numbers).cloned().unwrap_or_default();
            self.assign(&seekers, pool, Evidence::Name)?;
        }
        self.assign(&adrift, (0..self.matcher.a.len()).collect(), Evidence::Name)
    }

    fn seeker(&self, b: usize) -> Seeker<'a> {
        let Matcher { a: in_a, b: in_b, .. } = self.matcher;
        let name = &in_b[b].name;
        let before = self.links_by_name.range(..name.text).next_back();
        let after = self.links_by_name.range(name.text..).next();
        let neighbours = after.into_iter().chain(before).map(|(_, links)| &self.links[links[0]]);
        let Some(nearest) = neighbours.max_by_key(|link| in_b[link.b].name.common_parts(name))
        else {
            return Seeker { b, anchor: None, is_anchored_in_layer: false };
        };
        let anchor = &in_a[nearest.a].name;
        let shares_layer = name.scopes().first() == in_b[nearest.b].name.scopes().first();
        let is_anchored_in_layer =
            shares_layer && name.layer().is_some() && anchor.layer().is_some();
        Seeker { b, anchor: Some(anchor), is_anchored_in_layer }
    }

    /// Gives the seekers unused tensors of `pool` that have their values, the likeliest pairs first.
    fn assign(
        &mut self,
        seekers: &[Seeker<'a>],
        mut pool: Vec<usize>,
        evidence: Evidence,
    ) -> Result<()> {
        let matcher = self.matcher;
        let open: Vec<_> = seekers.iter().filter(|seeker| self.is_open(seeker.b)).collect();
        for batch in open.chunks(BATCH) {
            matcher.workers.check_cancelled()?;
            pool.retain(|&a| !self.used[a]);
            let mut offers = Vec::new();
            for seeker in batch {
                let Some(print) = &matcher.prints_b[seeker.b] else { continue };
                let scanned = pool.iter().take(SCANNED);
                for &a in scanned.filter(|&&a| matcher.prints_a[a].resembles(print)).take(BATCH) {
                    offers.push((self.score(a, seeker), a, seeker.b));
                }
            }
            offers.sort_by(|(x, ..), (y, ..)| y.total_cmp(x));
            for (_, a, b) in offers {
                if !self.used[a]
                    && self.is_open(b)
                    && let Some(mut link) = matcher.try_link(a, b, Extent::Whole)?
                {
                    // A tensor of ones may be the only one in A, and still not B's origin.
                    let print = &matcher.prints_a[a];
                    if matcher.has_twin[a] || (print.is_constant() && print.elements > 1) {
                        link.evidence = evidence;
                    }
                    self.record(link);
                }
            }
        }
        Ok(())
    }

    /// How likely `a` is to be what the seeker came from, by names and shapes alone.
    fn score(&self, a: usize, seeker: &Seeker<'_>) -> f64 {
        let (a, b) = (&self.matcher.a[a], &self.matcher.b[seeker.b]);
        let same_parameter = a.name.text.rsplit('.').next() == b.name.text.rsplit('.').next();
        let mut score = a.name.likeness(&b.name)
            + 0.5 * f64::from(same_parameter)
            + f64::from(a.tensor.shape() == b.tensor.shape());
        if let Some(anchor) = seeker.anchor {
            // The words settle a tie, as between the `bn1` and the `bn2` beside a `conv1`.
            score += 0.3 * a.name.common_parts(anchor) as f64;
            score += 0.1 * a.name.likeness_of_words(anchor);
        }
        score
    }
}

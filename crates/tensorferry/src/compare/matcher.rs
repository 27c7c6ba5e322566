//! Finding where each tensor of B comes from in A, by its values.
//!
//! Fingerprints that do not depend on order rank the candidates, a sample picks the relation, and a full read
//! confirms it. Tensors whose values cannot tell them apart are settled last, by their neighbours' names.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::relation::{Extent, Fit, Movement, Piece, Relation};
use crate::numbers::{Summary, parallel_map};
use crate::{Result, Tensor};

/// Candidates of one size whose fingerprints are compared, on each side of the nearest deviation.
const WINDOW: usize = 256;
/// Candidates that are tried, by fingerprint and by name.
const TRIED: usize = 16;
/// Larger tensors that are searched for a piece.
const SEARCHED: usize = 6;

pub(super) type Named<'a> = (&'a str, Tensor);

/// One tensor of B, or a piece of it, from one of A, or a piece of that.
#[derive(Clone, Debug)]
pub(super) struct Link {
    pub(super) a: usize,
    pub(super) b: usize,
    pub(super) fit: Fit,
    /// Whether other tensors fit as well, so that names had to decide.
    pub(super) by_name: bool,
}

struct Side<'a> {
    tensors: &'a [Named<'a>],
    prints: Vec<Summary>,
}

impl<'a> Side<'a> {
    fn new(tensors: &'a [Named<'a>]) -> Result<Self> {
        let prints = parallel_map(tensors, |(name, tensor)| {
            Summary::of(tensor).map_err(|error| error.in_tensor(name))
        })?;
        Ok(Self { tensors, prints })
    }

    fn name(&self, index: usize) -> &'a str {
        self.tensors[index].0
    }

    fn tensor(&self, index: usize) -> &Tensor {
        &self.tensors[index].1
    }
}

struct Matcher<'a> {
    a: Side<'a>,
    b: Side<'a>,
    /// A's tensors by their number of elements, sorted by deviation.
    by_size: HashMap<u64, Vec<usize>>,
    links: Vec<Link>,
}

/// The links that explain B's tensors, in B's order.
pub(super) fn link<'a>(a: &'a [Named<'a>], b: &'a [Named<'a>]) -> Result<Vec<Link>> {
    if a.is_empty() || b.is_empty() {
        return Ok(Vec::new());
    }
    let (a, b) = (Side::new(a)?, Side::new(b)?);
    let mut by_size: HashMap<u64, Vec<usize>> = HashMap::new();
    (0..a.tensors.len())
        .for_each(|index| by_size.entry(a.tensor(index).element_count()).or_default().push(index));
    by_size.values_mut().for_each(|class| {
        class.sort_by(|x, y| a.prints[*x].deviation().total_cmp(&a.prints[*y].deviation()))
    });
    let mut matcher = Matcher { a, b, by_size, links: Vec::new() };

    let varied: Vec<usize> =
        (0..matcher.b.tensors.len()).filter(|&b| !matcher.b.prints[b].is_constant()).collect();
    let found = parallel_map(&varied, |&b| matcher.by_values(b))?;
    let tied: HashSet<usize> =
        found.iter().flatten().filter(|link| link.by_name).map(|link| link.b).collect();
    matcher.links.extend(found.into_iter().flatten().filter(|link| !link.by_name));
    matcher.find_pieces(&tied)?;
    matcher.settle_by_names()?;
    matcher.links.sort_by_key(|link| link.b);
    Ok(matcher.links)
}

/// The numbered parts of a name.
pub(super) fn numbers(name: &str) -> impl Iterator<Item = &str> {
    name.split('.').filter(|part| is_number(part))
}

pub(super) fn is_number(part: &str) -> bool {
    !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_digit())
}

/// How alike two names are: the layer's number counts most, and then the words.
fn likeness(x: &str, y: &str) -> f64 {
    let same_layer = numbers(x).next() == numbers(y).next();
    let words = |name: &str| name.to_lowercase().replace(['.', '_'], " ");
    2.0 * f64::from(same_layer) + f64::from(x == y) + strsim::sorensen_dice(&words(x), &words(y))
}

fn common_prefix(x: &str, y: &str) -> usize {
    x.split('.').zip(y.split('.')).take_while(|(x, y)| x == y).count()
}

fn best_by<T>(
    items: impl IntoIterator<Item = T>,
    most: usize,
    score: impl Fn(&T) -> f64,
) -> Vec<T> {
    let mut scored: Vec<(f64, T)> = items.into_iter().map(|item| (score(&item), item)).collect();
    scored.sort_by(|x, y| y.0.total_cmp(&x.0));
    scored.into_iter().take(most).map(|(_, item)| item).collect()
}

/// The distance between fingerprints. It hardly depends on an offset.
fn distance(x: &Summary, y: &Summary) -> f64 {
    let features = |print: &Summary| {
        [4.0 * print.deviation(), print.max - print.mean(), print.mean() - print.min]
    };
    let spread: f64 = features(x).iter().zip(features(y)).map(|(x, y)| (x - y).abs()).sum();
    let scale = y.deviation().max(f64::MIN_POSITIVE);
    spread / scale + ((x.mean() - y.mean()).abs() / scale).min(0.05)
}

impl Matcher<'_> {
    fn same_size(&self, b: usize) -> &[usize] {
        let class =
            self.by_size.get(&self.b.tensor(b).element_count()).map_or(&[][..], Vec::as_slice);
        let at =
            class.partition_point(|&a| self.a.prints[a].deviation() < self.b.prints[b].deviation());
        &class[at.saturating_sub(WINDOW)..class.len().min(at + 8 * WINDOW)]
    }

    fn try_pair(&self, a: usize, b: usize, extent: Extent) -> Result<Option<Fit>> {
        let (a, b) = (self.a.tensor(a), self.b.tensor(b));
        Relation::guess(a, b, extent)?.map_or(Ok(None), |(relation, _)| relation.confirm(a, b))
    }

    /// The whole tensor of A that fits best. It is marked `by_name` if another has the same fingerprint.
    fn by_values(&self, b: usize) -> Result<Option<Link>> {
        let class = self.same_size(b);
        let mut candidates = best_by(class.iter().copied(), TRIED, |&a| {
            -distance(&self.a.prints[a], &self.b.prints[b])
        });
        let mut guesses = Vec::new();
        let mut tried = 0;
        while let Some(&a) = candidates.get(tried) {
            let guess = Relation::guess(self.a.tensor(a), self.b.tensor(b), Extent::Whole)?;
            let exact = guess.as_ref().is_some_and(|(_, mismatch)| *mismatch < 1e-3);
            guesses.extend(guess.map(|(relation, mismatch)| (a, relation, mismatch)));
            tried += 1;
            if exact {
                break;
            }
            if tried == TRIED && guesses.is_empty() {
                // A scale or a coarse quantisation can move a fingerprint far.
                candidates.extend(best_by(class.iter().copied(), TRIED, |&a| {
                    likeness(self.a.name(a), self.b.name(b))
                }));
            }
        }
        for (a, relation, _) in best_by(guesses, 3, |(.., mismatch)| -mismatch) {
            if let Some(fit) = relation.confirm(self.a.tensor(a), self.b.tensor(b))? {
                let by_name = class.iter().any(|&other| {
                    other != a && distance(&self.a.prints[other], &self.a.prints[a]) < 1e-9
                });
                return Ok(Some(Link { a, b, fit, by_name }));
            }
        }
        Ok(None)
    }

    /// Looks for the leftovers of each side inside the larger leftovers of the other.
    fn find_pieces(&mut self, tied: &HashSet<usize>) -> Result<()> {
        for split in [true, false] {
            let (linked_a, linked_b): (HashSet<usize>, HashSet<usize>) =
                self.links.iter().map(|link| (link.a, link.b)).unzip();
            let open_a = (0..self.a.tensors.len())
                .filter(|a| !linked_a.contains(a) && !self.a.prints[*a].is_constant());
            let open_b = (0..self.b.tensors.len()).filter(|b| {
                !linked_b.contains(b) && !tied.contains(b) && !self.b.prints[*b].is_constant()
            });
            let (open_a, open_b): (Vec<usize>, Vec<usize>) = (open_a.collect(), open_b.collect());
            let ((small, parts), (large, wholes)) = if split {
                ((&self.b, &open_b), (&self.a, &open_a))
            } else {
                ((&self.a, &open_a), (&self.b, &open_b))
            };
            let mut by_layer: HashMap<Option<&str>, Vec<usize>> = HashMap::new();
            wholes.iter().for_each(|&whole| {
                by_layer.entry(numbers(large.name(whole)).next()).or_default().push(whole)
            });

            // For each kind of tensor: the failures so far, and the place that worked last.
            let mut history: HashMap<String, (usize, usize)> = HashMap::new();
            let mut found = Vec::new();
            for &part in parts {
                let kind: Vec<&str> =
                    small.name(part).split('.').filter(|word| !is_number(word)).collect();
                let (failures, last) = history.entry(kind.join(".")).or_default();
                if *failures >= 2 {
                    continue;
                }
                let places = |whole: usize| {
                    Piece::candidates(large.tensor(whole).shape(), small.tensor(part).shape())
                };
                let nearby = by_layer
                    .get(&numbers(small.name(part)).next())
                    .into_iter()
                    .flatten()
                    .take(WINDOW);
                let pool: indexmap::IndexSet<usize> =
                    nearby.chain(wholes.iter().take(WINDOW)).copied().collect();
                let holders = pool.into_iter().filter(|&whole| !places(whole).is_empty());
                let before = found.len();
                'search: for whole in best_by(holders, SEARCHED, |&whole| {
                    likeness(large.name(whole), small.name(part))
                }) {
                    let places = places(whole);
                    for at in (0..places.len()).map(|step| (*last + step) % places.len()) {
                        let piece = places[at].clone();
                        let (a, b, extent) = if split {
                            (whole, part, Extent::Split(piece))
                        } else {
                            (part, whole, Extent::Fused(piece))
                        };
                        if let Some(fit) = self.try_pair(a, b, extent)? {
                            found.push(Link { a, b, fit, by_name: false });
                            *last = at;
                            break 'search;
                        }
                    }
                }
                *failures = if found.len() == before { *failures + 1 } else { 0 };
            }
            self.links.extend(found);
        }
        Ok(())
    }

    fn settle_by_names(&mut self) -> Result<()> {
        let a_by_name: HashMap<&str, usize> =
            self.a.tensors.iter().enumerate().map(|(a, (name, _))| (*name, a)).collect();
        let mut settled: BTreeMap<&str, Vec<Link>> = BTreeMap::new();
        self.links
            .iter()
            .for_each(|link| settled.entry(self.b.name(link.b)).or_default().push(link.clone()));
        let mut used: HashSet<usize> = self.links.iter().map(|link| link.a).collect();
        // Weights first, since a bias follows its weight.
        let mut open: Vec<usize> =
            (0..self.b.tensors.len()).filter(|&b| !settled.contains_key(self.b.name(b))).collect();
        open.sort_by_key(|&b| !self.b.name(b).ends_with("weight"));
        for b in open {
            let name = self.b.name(b);
            let sibling = name
                .rsplit_once('.')
                .and_then(|(stem, last)| Some((settled.get(&*format!("{stem}.weight"))?, last)));
            let mut links = match sibling {
                Some((links, last)) => self.like_sibling(b, links, last, &a_by_name)?,
                None => Vec::new(),
            };
            if links.is_empty() {
                let neighbours = settled
                    .range(..name)
                    .next_back()
                    .into_iter()
                    .chain(settled.range(name..).next());
                let nearest =
                    neighbours.max_by_key(|(neighbour, _)| common_prefix(neighbour, name));
                let anchor = nearest.map_or("", |(_, links)| self.a.name(links[0].a));
                links.extend(self.near(b, anchor, &used)?);
            }
            if !links.is_empty() {
                used.extend(links.iter().map(|link| link.a));
                self.links.extend(links.iter().cloned());
                settled.insert(name, links);
            }
        }
        Ok(())
    }

    /// Links `b` as its module's weight is linked: to the same module, piece and permutation.
    fn like_sibling(
        &self,
        b: usize,
        siblings: &[Link],
        last: &str,
        a_by_name: &HashMap<&str, usize>,
    ) -> Result<Vec<Link>> {
        let mut links = Vec::new();
        for sibling in siblings {
            let stem = self.a.name(sibling.a).rsplit_once('.').map_or("", |(stem, _)| stem);
            let Some(&a) = a_by_name.get(&*format!("{stem}.{last}")) else { return Ok(Vec::new()) };
            let mut relation =
                Relation { extent: sibling.fit.relation.extent.clone(), ..Relation::IDENTITY };
            if let Extent::Split(piece) | Extent::Fused(piece) = &mut relation.extent {
                piece.axis = 0;
            }
            if let Movement::Rope { .. } | Movement::Thirds { .. } = sibling.fit.relation.movement {
                relation.movement = sibling.fit.relation.movement.clone();
            }
            let Some(fit) = relation.confirm(self.a.tensor(a), self.b.tensor(b))? else {
                return Ok(Vec::new());
            };
            links.push(Link { a, b, fit, by_name: false });
        }
        Ok(links)
    }

    /// Of the tensors with `b`'s values, the one whose name is most like its own and like `anchor`.
    fn near(&self, b: usize, anchor: &str, used: &HashSet<usize>) -> Result<Option<Link>> {
        let (name, print) = (self.b.name(b), &self.b.prints[b]);
        let alike = |a: &usize| match self.a.prints[*a] {
            other if print.is_constant() => {
                other.is_constant()
                    && ((other.min - print.min).abs() <= 0.01 * print.min.abs()
                        || other.finite == 0)
            }
            other => distance(&other, print) < 0.5,
        };
        let equal: Vec<usize> = self.same_size(b).iter().copied().filter(alike).collect();
        let score = |&a: &usize| {
            let (other, same_shape) =
                (self.a.name(a), self.a.tensor(a).shape() == self.b.tensor(b).shape());
            let same_end = other.rsplit('.').next() == name.rsplit('.').next();
            likeness(other, name)
                + 0.3 * common_prefix(other, anchor) as f64
                + 1.5 * f64::from(!used.contains(&a))
                + 0.5 * f64::from(same_end)
                + f64::from(same_shape)
        };
        for a in best_by(equal.iter().copied(), TRIED, score) {
            if let Some(fit) = self.try_pair(a, b, Extent::Whole)? {
                return Ok(Some(Link { a, b, fit, by_name: equal.len() > 1 }));
            }
        }
        Ok(None)
    }
}

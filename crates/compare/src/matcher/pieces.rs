//! Looking for the leftovers of each side inside the larger leftovers of the other.
//!
//! A fingerprint says nothing of a piece, so names choose where to look and samples decide. Once
//! one tensor of a kind has been found, the others are looked for in the like place first. That is
//! what makes tens of thousands of experts quick.

use std::collections::{HashMap, HashSet};

use super::rounds::{self, Record};
use super::{Link, Matcher, best};
use crate::entry::{Entry, Name};
use crate::movement::Piece;
use crate::relation::Extent;
use tensorferry_store::Result;

/// Larger tensors that are considered in the part's layer, and again in the whole model.
const CONSIDERED: usize = 256;
/// Those of them that are searched.
const SEARCHED: usize = 6;

/// Links for the `wanted` tensors of B that were split from a tensor of A or fused from several.
/// The tensors that `links` have are left alone.
pub(super) fn search(matcher: &Matcher<'_>, wanted: &[usize], links: &[Link]) -> Result<Vec<Link>> {
    let mut open_a: Vec<usize> = (0..matcher.a.len()).collect();
    open_a.retain(|&a| !matcher.prints_a[a].is_constant());
    let mut open_b = wanted.to_vec();

    remove_linked(&mut open_a, &mut open_b, links);
    let mut found = Search::new(matcher, Direction::Split, &open_a).find_all(&open_b)?;
    remove_linked(&mut open_a, &mut open_b, &found);
    found.extend(Search::new(matcher, Direction::Fuse, &open_b).find_all(&open_a)?);
    Ok(found)
}

fn remove_linked(open_a: &mut Vec<usize>, open_b: &mut Vec<usize>, links: &[Link]) {
    let (a, b): (HashSet<usize>, HashSet<usize>) =
        links.iter().map(|link| (link.a, link.b)).unzip();
    open_a.retain(|index| !a.contains(index));
    open_b.retain(|index| !b.contains(index));
}

#[derive(Clone, Copy)]
enum Direction {
    /// B has the parts.
    Split,
    /// A has the parts.
    Fuse,
}

struct Search<'a> {
    matcher: &'a Matcher<'a>,
    direction: Direction,
    /// All the tensors of the side that has the parts.
    parts: &'a [Entry<'a>],
    /// All the tensors of the other side.
    wholes: &'a [Entry<'a>],
    /// Those of `wholes` that may be searched.
    open: &'a [usize],
    open_by_layer: HashMap<Option<&'a str>, Vec<usize>>,
}

impl<'a> Search<'a> {
    fn new(matcher: &'a Matcher<'a>, direction: Direction, open: &'a [usize]) -> Self {
        let (parts, wholes) = match direction {
            Direction::Split => (matcher.b, matcher.a),
            Direction::Fuse => (matcher.a, matcher.b),
        };
        let mut open_by_layer: HashMap<_, Vec<usize>> = HashMap::new();
        for &whole in open {
            open_by_layer.entry(wholes[whole].name.layer()).or_default().push(whole);
        }
        Self { matcher, direction, parts, wholes, open, open_by_layer }
    }

    fn find_all(&self, parts: &[usize]) -> Result<Vec<Link>> {
        if self.open.is_empty() {
            return Ok(Vec::new());
        }
        let find = |part, record: &Record| {
            if record.is_hopeless() {
                return Ok(None);
            }
            if let Some(precedent) = &record.last_found
                && let Some(link) = self.find_like(part, precedent)?
            {
                return Ok(Some(link));
            }
            self.find_anywhere(part)
        };
        rounds::search_all(self.parts, parts, self.matcher.workers, find)
    }

    /// Looks where `precedent` was found, but in the part's own layer.
    fn find_like(&self, part: usize, precedent: &Link) -> Result<Option<Link>> {
        let Some(piece) = precedent.fit.relation.extent.piece() else { return Ok(None) };
        let (earlier_part, earlier_whole) = match self.direction {
            Direction::Split => (&self.parts[precedent.b].name, &self.wholes[precedent.a].name),
            Direction::Fuse => (&self.parts[precedent.a].name, &self.wholes[precedent.b].name),
        };
        let name = &self.parts[part].name;
        let pieces = if piece.unstacked { named_places(name) } else { vec![piece.clone()] };
        let layer = moved_layer(name, earlier_part, earlier_whole);
        let Some(in_layer) = self.open_by_layer.get(&layer.as_deref()) else { return Ok(None) };
        let alike = |whole: &usize| self.wholes[*whole].name.outline == earlier_whole.outline;
        let candidates = in_layer.iter().copied().filter(alike).take(CONSIDERED);
        let shared_numbers = |whole: usize| {
            let numbers = self.wholes[whole].name.numbers.iter().zip(&name.numbers);
            numbers.filter(|(x, y)| x == y).count() as f64
        };
        self.try_places(part, &best(candidates, SEARCHED, shared_numbers), |_| pieces.clone())
    }

    /// Looks at every place in the larger tensors with the likeliest names.
    fn find_anywhere(&self, part: usize) -> Result<Option<Link>> {
        let Entry { name, tensor } = &self.parts[part];
        let places = |whole: usize| {
            let mut places = Piece::candidates(self.wholes[whole].tensor.shape(), tensor.shape());
            // Equal experts would all be found at the first index.
            let named = named_places(name);
            places
                .sort_by_key(|place| named.iter().position(|at| at == place).unwrap_or(usize::MAX));
            places
        };
        let holds = |whole: &usize| {
            !Piece::candidates(self.wholes[*whole].tensor.shape(), tensor.shape()).is_empty()
        };
        let in_layer = self.open_by_layer.get(&name.layer()).into_iter().flatten();
        let mut holders: Vec<usize> = in_layer.copied().filter(holds).take(CONSIDERED).collect();
        let elsewhere = |whole: &usize| self.wholes[*whole].name.layer() != name.layer();
        holders.extend(self.open.iter().copied().take(CONSIDERED).filter(elsewhere).filter(holds));
        let likeliest = best(holders, SEARCHED, |whole| self.wholes[whole].name.likeness(name));
        self.try_places(part, &likeliest, places)
    }

    fn try_places(
        &self,
        part: usize,
        wholes: &[usize],
        places: impl Fn(usize) -> Vec<Piece>,
    ) -> Result<Option<Link>> {
        for &whole in wholes {
            for piece in places(whole) {
                let link = match self.direction {
                    Direction::Split => self.matcher.try_link(whole, part, Extent::Split(piece))?,
                    Direction::Fuse => self.matcher.try_link(part, whole, Extent::Fused(piece))?,
                };
                if link.is_some() {
                    return Ok(link);
                }
            }
        }
        Ok(None)
    }
}

/// The places in a stack that a name's numbers suggest. An expert's comes after its layer's.
fn named_places(name: &Name<'_>) -> Vec<Piece> {
    let indexes = name.numbers.iter().rev().filter_map(|number| number.parse().ok());
    indexes.map(Piece::of_stack).collect()
}

/// The layer that is to `name` as `to` is to `from`.
fn moved_layer(name: &Name<'_>, from: &Name<'_>, to: &Name<'_>) -> Option<String> {
    if from.layer() == to.layer() {
        return name.layer().map(str::to_owned);
    }
    let layer = |name: &Name<'_>| name.layer()?.parse::<u32>().ok().map(i64::from);
    Some((layer(name)? + layer(to)? - layer(from)?).to_string())
}

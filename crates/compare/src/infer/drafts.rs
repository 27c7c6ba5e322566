//! From links between tensors to a rule for each tensor of one layer.

use std::collections::HashSet;
use std::ops::Range;

use indexmap::IndexMap;
use tensorferry_store::Workers;

use super::operation::{Operation, STACKED};
use crate::entry::{Entry, Name};
use crate::matcher::Link;
use crate::movement::{Movement, Piece};
use crate::numbers::Summary;
use crate::relation::{Extent, Relation};
use tensorferry_store::{DType, Result, Tensor};

/// A rule for particular tensors. A name that is `None` stands for a stretch of zeros, and a stack's
/// name has [`STACKED`] for one of its numbers.
#[derive(Clone, Debug)]
pub(super) struct Draft<'a> {
    pub(super) from: Vec<Option<Name<'a>>>,
    pub(super) to: Vec<Option<Name<'a>>>,
    pub(super) operations: Vec<Operation>,
    /// How many tensors of A it takes.
    pub(super) sources: usize,
}

impl<'a> Draft<'a> {
    pub(super) fn names(&self) -> impl Iterator<Item = &Name<'a>> {
        self.from.iter().chain(&self.to).flatten()
    }
}

pub(super) struct Drafter<'a> {
    pub(super) a: &'a [Entry<'a>],
    pub(super) b: &'a [Entry<'a>],
    pub(super) workers: &'a Workers,
}

/// The tensor of which several links each have a piece, or the one that a link makes whole.
#[derive(PartialEq, Eq, Hash)]
enum Subject {
    InA(usize),
    InB(usize),
}

impl<'a> Drafter<'a> {
    /// A draft for every tensor of A, and the names of those that are dropped. `cast` gives the
    /// dtype to insist on for a link's tensor of B.
    pub(super) fn drafts(
        &self,
        links: &[Link],
        cast: impl Fn(&Link) -> Option<DType>,
    ) -> Result<(Vec<Draft<'a>>, Vec<String>)> {
        let mut sets: IndexMap<Subject, Vec<&Link>> = IndexMap::new();
        for link in links {
            let subject = match link.fit.relation.extent {
                Extent::Split(_) => Subject::InA(link.a),
                Extent::Whole | Extent::Fused(_) => Subject::InB(link.b),
            };
            sets.entry(subject).or_default().push(link);
        }

        let (mut drafts, mut owned) = (Vec::new(), HashSet::new());
        let mut add = |mut draft: Draft<'a>, links: &[&Link]| {
            draft.operations.extend(cast(links[0]).map(Operation::Cast));
            if links.iter().any(|link| owned.contains(&link.a)) {
                draft.operations.push(Operation::Copy);
            } else {
                owned.extend(links.iter().map(|link| link.a));
            }
            drafts.push(draft);
        };
        for mut set in sets.into_values() {
            set.sort_by_key(|link| link.fit.relation.extent.piece().map(|piece| piece.range.start));
            if let Some(draft) = self.for_pieces(&set)? {
                add(draft, &set);
                continue;
            }
            for link in set {
                if let Some(draft) = self.for_link(link) {
                    add(draft, &[link]);
                }
            }
        }

        let mut dropped = Vec::new();
        for (index, entry) in self.a.iter().enumerate() {
            if !owned.contains(&index) {
                let operations = vec![Operation::Drop, Operation::Optional];
                let from = vec![Some(entry.name.clone())];
                drafts.push(Draft { from, to: Vec::new(), operations, sources: 1 });
                dropped.push(entry.name.text.to_owned());
            }
        }
        Ok((drafts, dropped))
    }

    /// A rule for one link. A tensor of B that is only partly known has none.
    fn for_link(&self, link: &Link) -> Option<Draft<'a>> {
        let (source, target) = (&self.a[link.a], &self.b[link.b]);
        let mut relation = link.fit.relation.clone();
        let mut operations = Vec::new();
        match &relation.extent {
            Extent::Whole => {}
            Extent::Fused(_) => return None,
            Extent::Split(piece) => {
                // Fixed bounds would silently cut a larger tensor short.
                operations.push(Operation::Shape(source.tensor.shape().to_vec()));
                operations.push(Operation::slice(piece));
                if piece.unstacked {
                    if relation.movement != Movement::None {
                        return None;
                    }
                    relation.movement = Movement::Reshape(target.tensor.shape().to_vec());
                }
            }
        }
        operations.extend(Operation::of_relation(&relation));
        let (from, to) = (vec![Some(source.name.clone())], vec![Some(target.name.clone())]);
        Some(Draft { from, to, operations, sources: 1 })
    }

    /// One rule that splits or fuses, if the pieces lie side by side and fill their tensor.
    fn for_pieces(&self, set: &[&Link]) -> Result<Option<Draft<'a>>> {
        let splits = matches!(set[0].fit.relation.extent, Extent::Split(_));
        let whole = if splits { &self.a[set[0].a] } else { &self.b[set[0].b] };
        let Some(first) = set[0].fit.relation.extent.piece() else { return Ok(None) };
        let Some(parts) = self.lay_out(set, &whole.tensor, first)? else { return Ok(None) };

        let rule =
            if first.unstacked { stack(&parts, splits) } else { Some(join(&parts, first, splits)) };
        let Some((names, operations)) = rule else { return Ok(None) };
        let whole = vec![Some(whole.name.clone())];
        Ok(Some(if splits {
            Draft { from: whole, to: names, operations, sources: 1 }
        } else {
            Draft { from: names, to: whole, operations, sources: set.len() }
        }))
    }

    /// The parts of `whole` in order; `None` if they overlap, or leave out more than zeros.
    fn lay_out(
        &self,
        set: &[&Link],
        whole: &Tensor,
        first: &Piece,
    ) -> Result<Option<Vec<Part<'a>>>> {
        let (mut parts, mut end) = (Vec::new(), 0);
        for link in set {
            let relation = &link.fit.relation;
            let (entry, piece) = match &relation.extent {
                Extent::Whole => return Ok(None),
                Extent::Split(piece) => (&self.b[link.b], piece),
                Extent::Fused(piece) => (&self.a[link.a], piece),
            };
            let is_alike = (piece.axis, piece.unstacked) == (first.axis, first.unstacked);
            if !is_alike || piece.range.start < end {
                return Ok(None);
            }
            parts.push(Part::zeros(end..piece.range.start));
            let (name, range) = (Some(entry.name.clone()), piece.range.clone());
            parts.push(Part { name, range, relation: relation.clone() });
            end = piece.range.end;
        }
        parts.push(Part::zeros(end..whole.shape()[first.axis]));
        parts.retain(|part| !part.range.is_empty());

        for gap in parts.iter().filter(|part| part.name.is_none()) {
            let Ok(values) = whole.cast(DType::F64) else { return Ok(None) };
            let summary = Summary::of(&values.slice(first.axis, gap.range.clone())?, self.workers)?;
            if (summary.min, summary.max) != (0.0, 0.0) {
                return Ok(None);
            }
        }
        Ok(Some(parts))
    }
}

/// A range of a fused tensor, and the tensor that it is on the other side, if it is not zeros.
struct Part<'a> {
    name: Option<Name<'a>>,
    range: Range<usize>,
    relation: Relation,
}

impl Part<'_> {
    fn zeros(range: Range<usize>) -> Self {
        Self { name: None, range, relation: Relation::IDENTITY }
    }
}

/// The parts' side of a rule, and its operations.
type PartsRule<'a> = (Vec<Option<Name<'a>>>, Vec<Operation>);

/// A `concat`, or if it `splits`, a `split`.
fn join<'a>(parts: &[Part<'a>], first: &Piece, splits: bool) -> PartsRule<'a> {
    let each: Vec<_> = parts.iter().map(|part| Operation::of_relation(&part.relation)).collect();
    let mut named = parts.iter().zip(&each).filter(|(part, _)| part.name.is_some());
    let all_transposed = named.all(|(_, operations)| *operations == [Operation::Transpose]);

    let (mut operations, mut axis) = (Vec::new(), first.axis);
    if all_transposed {
        // A rule joins before it transposes, and splits after.
        operations.push(Operation::Transpose);
        axis = 1 - axis;
    }
    operations.push(if splits { Operation::Split(axis) } else { Operation::Concat(axis) });
    let sizes: Vec<usize> = parts.iter().map(|part| part.range.len()).collect();
    if sizes.iter().any(|&size| size != sizes[0]) {
        operations.push(Operation::Sizes(sizes));
    }
    if !all_transposed && each.iter().any(|operations| !operations.is_empty()) {
        operations.push(Operation::Parts(each));
    }
    (parts.iter().map(|part| part.name.clone()).collect(), operations)
}

/// A `stack`, or if it `splits`, an `unstack`. All parts must be treated alike, and numbered.
fn stack<'a>(parts: &[Part<'a>], splits: bool) -> Option<PartsRule<'a>> {
    let relation = &parts[0].relation;
    let mut operations = Operation::of_relation(relation);
    // Other movements name the first axis, which is the stack's.
    let suits_a_stack = relation.movement == Movement::None || relation.movement.is_transpose();
    let is_alike = |part: &Part<'_>| Operation::of_relation(&part.relation) == operations;
    if !suits_a_stack || !parts.iter().all(is_alike) {
        return None;
    }
    operations.push(if splits { Operation::Unstack } else { Operation::Stack });

    let first = parts[0].name.as_ref()?;
    let counts_the_parts = |&at: &usize| {
        parts.iter().enumerate().all(|(index, part)| {
            let index = index.to_string();
            let mut wanted: Vec<&str> = first.numbers.clone();
            wanted[at] = &index;
            let fits = |name: &Name<'_>| name.outline == first.outline && name.numbers == wanted;
            part.name.as_ref().is_some_and(fits)
        })
    };
    let mut pattern = first.clone();
    pattern.numbers[(0..first.numbers.len()).rfind(counts_the_parts)?] = STACKED;
    Some((vec![Some(pattern)], operations))
}

//! Saying in words how each tensor of B was made from A's.

use std::collections::{HashMap, HashSet};

use indexmap::IndexMap;
use serde::Serialize;
use tensorferry_store::Workers;
use tensorferry_store::text::{count, folded_list};

use super::entry::{Entry, Name};
use super::matcher::{self, Evidence, Link};
use super::measure::Measure;
use super::movement::{Movement, Piece};
use super::relation::{Extent, Fit, Relation};
use tensorferry_store::{DType, Notice, Result, Tensor};

/// Where a tensor of B comes from.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Finding {
    /// The tensor of A.
    pub a: String,
    /// The tensor of B.
    pub b: String,
    /// What was done to it, such as `renamed`, `transposed` and `rope-permuted, 9 heads`.
    pub causes: Vec<String>,
    /// The L2 norm of the error that those leave, over that of the tensor. Rounding to B's
    /// dtype leaves none.
    pub relative_error: f64,
}

/// A tensor of A and the tensor of B with its name, by their places.
pub(super) struct Namesakes {
    pub(super) a: usize,
    pub(super) b: usize,
    pub(super) measure: Option<Measure>,
    pub(super) same: bool,
}

/// Tries each differing tensor against its namesake, and then looks for the rest all over A.
pub(super) fn explain(
    a: &[Entry<'_>],
    b: &[Entry<'_>],
    namesakes: &[Namesakes],
    workers: &Workers,
    notices: &mut Vec<Notice>,
) -> Result<Vec<Finding>> {
    let fits = workers.map(namesakes, |pair| {
        let (from, to) = (&a[pair.a], &b[pair.b]);
        fit_namesakes(&from.tensor, &to.tensor, pair, workers)
            .map_err(|error| error.in_tensor(to.name.text))
    })?;
    let (mut findings, mut known) = (Vec::new(), Vec::new());
    for (pair, fit) in namesakes.iter().zip(fits) {
        let Some(fit) = fit else { continue };
        if !pair.same {
            findings.push(finding(&a[pair.a], &b[pair.b], &fit, None));
        }
        known.push(Link { a: pair.a, b: pair.b, fit, evidence: Evidence::Values });
    }

    let links = matcher::link(a, b, &known, workers)?;
    for (link, renumbering) in links.iter().zip(renumberings(&links, a, b)) {
        findings.push(finding(&a[link.a], &b[link.b], &link.fit, renumbering));
    }
    notices.extend(partly_explained(&links, a, b));
    findings.retain(|finding| !finding.causes.is_empty());
    Ok(findings)
}

fn fit_namesakes(
    a: &Tensor,
    b: &Tensor,
    pair: &Namesakes,
    workers: &Workers,
) -> Result<Option<Fit>> {
    if let (true, Some(measure)) = (pair.same, pair.measure) {
        return Ok(Some(Fit { relation: Relation::IDENTITY, measure, has_other_values: false }));
    }
    let relation = match Relation::guess(a, b, Extent::Whole)? {
        Some(guess) => guess.relation,
        None => Relation::IDENTITY,
    };
    let nothing_is_rounded = a.dtype() == b.dtype() || b.dtype().is_quantised();
    let fit = match pair.measure {
        // A second read would measure the same.
        Some(measure) if relation == Relation::IDENTITY && nothing_is_rounded => {
            relation.judge(measure, a.dtype(), b.dtype())
        }
        _ => relation.confirm(a, b, workers)?,
    };
    Fit::or_reordered(fit, a, b, workers)
}

/// Warnings of the tensors whose explained pieces do not add up to the whole.
fn partly_explained(links: &[Link], a: &[Entry<'_>], b: &[Entry<'_>]) -> Vec<Notice> {
    let mut wholes: IndexMap<(&str, &str), (&Tensor, Vec<&Piece>)> = IndexMap::new();
    for link in links {
        let (side, whole, piece) = match &link.fit.relation.extent {
            Extent::Whole => continue,
            Extent::Split(piece) => ("A", &a[link.a], piece),
            Extent::Fused(piece) => ("B", &b[link.b], piece),
        };
        let (_, pieces) = wholes.entry((side, whole.name.text)).or_insert((&whole.tensor, vec![]));
        pieces.push(piece);
    }
    let mut gaps: IndexMap<String, Vec<&str>> = IndexMap::new();
    for ((side, name), (whole, mut pieces)) in wholes {
        let axis = pieces[0].axis;
        pieces.retain(|piece| piece.axis == axis);
        pieces.sort_by_key(|piece| piece.range.start);
        let mut ranges: Vec<_> = pieces.iter().map(|piece| piece.range.clone()).collect();
        ranges.push(whole.shape()[axis]..whole.shape()[axis]);
        let mut end = 0;
        for range in ranges {
            if range.start > end {
                let gap = format!("{:?} of axis {axis} in {side}'s", end..range.start);
                gaps.entry(gap).or_default().push(name);
            }
            end = end.max(range.end);
        }
    }
    let mut notices = Vec::new();
    for (gap, names) in gaps {
        let message = format!("nothing accounts for {gap} {}", folded_list(names));
        notices.push(Notice::warning(message).with_code("partly-explained"));
    }
    notices
}

/// For each link, how far B's layer numbers are from A's, if they differ. Misordered layers differ
/// in nothing else.
fn renumberings(links: &[Link], a: &[Entry<'_>], b: &[Entry<'_>]) -> Vec<Option<String>> {
    let mut families: HashMap<_, Vec<usize>> = HashMap::new();
    for (index, link) in links.iter().enumerate() {
        // Which of several equal tensors a name picked says nothing about what was done.
        if link.evidence != Evidence::Name {
            let outlines = (&a[link.a].name.outline, &b[link.b].name.outline);
            families.entry(outlines).or_default().push(index);
        }
    }
    let mut renumberings = vec![None; links.len()];
    for ((outline_a, outline_b), members) in families {
        let shifts_of = |index: usize, skipped: usize| {
            shifts(&a[links[index].a].name, &b[links[index].b].name, skipped)
        };
        // Where one side has more numbers, the layer's is the one that follows the other side's.
        let irregularity = |&skipped: &usize| {
            members.iter().map(|&index| shifts_of(index, skipped)).collect::<HashSet<_>>().len()
        };
        let surplus = outline_a.len().abs_diff(outline_b.len());
        let skipped = (0..=surplus).min_by_key(irregularity).unwrap_or(0);
        for index in members {
            let moved = shifts_of(index, skipped).into_iter().filter(|&shift| shift != 0);
            let moved: Vec<String> = moved.map(|shift| format!("{shift:+}")).collect();
            if !moved.is_empty() {
                renumberings[index] = Some(format!("renumbered by {}", moved.join(" and ")));
            }
        }
    }
    renumberings
}

/// B's numbers less A's. Of names with unequally many, only one pair is sure to mean the same: the
/// first, once `skipped` of the longer list are passed over.
fn shifts(a: &Name<'_>, b: &Name<'_>, skipped: usize) -> Vec<i64> {
    let (mut a, mut b) = (&a.numbers[..], &b.numbers[..]);
    if a.is_empty() || b.is_empty() {
        return Vec::new();
    } else if a.len() > b.len() {
        a = &a[skipped..=skipped];
    } else if b.len() > a.len() {
        b = &b[skipped..=skipped];
    }
    let mut shifts = Vec::new();
    for (a, b) in a.iter().zip(b) {
        if let (Ok(a), Ok(b)) = (a.parse::<u32>(), b.parse::<u32>()) {
            shifts.push(i64::from(b) - i64::from(a));
        }
    }
    shifts
}

fn finding(a: &Entry<'_>, b: &Entry<'_>, fit: &Fit, renumbering: Option<String>) -> Finding {
    let Relation { extent, movement, scale, offset } = &fit.relation;
    let mut causes = Vec::new();
    causes.extend(describe_extent(extent, &a.name, &b.name));
    causes.extend(renumbering);
    causes.extend(describe_movement(movement));
    if *scale != 1.0 {
        causes.push(format!("scaled by {scale}"));
    }
    if *offset != 0.0 {
        causes.push(format!("offset by {offset}"));
    }
    causes.extend(describe_cast(a.tensor.dtype(), b.tensor.dtype()));
    if fit.has_other_values && !causes.is_empty() {
        causes.push("and other values".to_owned());
    }
    Finding {
        a: a.name.text.to_owned(),
        b: b.name.text.to_owned(),
        causes,
        relative_error: fit.measure.relative_error(),
    }
}

fn describe_extent(extent: &Extent, a: &Name<'_>, b: &Name<'_>) -> Option<String> {
    Some(match extent {
        Extent::Whole if a.text == b.text => return None,
        Extent::Whole => "renamed".to_owned(),
        Extent::Split(piece) if piece.unstacked => describe_stacking("unstacked", piece, b, a),
        Extent::Fused(piece) if piece.unstacked => describe_stacking("stacked", piece, a, b),
        Extent::Split(piece) => format!("split, {:?} of axis {}", piece.range, piece.axis),
        Extent::Fused(piece) => format!("fused, at {:?} of axis {}", piece.range, piece.axis),
    })
}

/// `verb`, with the place in the stack unless that is the number which only the part's name has.
fn describe_stacking(verb: &str, piece: &Piece, part: &Name<'_>, whole: &Name<'_>) -> String {
    let mut own = part.numbers.clone();
    for shared in &whole.numbers {
        if let Some(at) = own.iter().position(|number| number == shared) {
            own.remove(at);
        }
    }
    let place = piece.range.start.to_string();
    if own.contains(&&*place) { verb.to_owned() } else { format!("{verb}, at index {place}") }
}

fn describe_movement(movement: &Movement) -> Option<String> {
    Some(match movement {
        Movement::None => return None,
        Movement::Reshape(shape) => format!("reshaped to {shape:?}"),
        Movement::Permute(_) if movement.is_transpose() => "transposed".to_owned(),
        Movement::Permute(order) => format!("transposed, axes {order:?}"),
        Movement::Rope { heads, undo } => {
            let back = if *undo { " back" } else { "" };
            format!("rope-permuted{back}, {}", count(*heads, "head"))
        }
        Movement::GatherQkv { heads, undo } => {
            let verb = if *undo { "dealt out to" } else { "gathered from" };
            format!("q, k and v {verb} each of {}", count(*heads, "head"))
        }
        Movement::Reorder(reorder) => {
            let mut words = format!("reordered, {:?} of axis {}", reorder.parts, reorder.axis);
            if reorder.groups > 1 {
                words += &format!(" in each of {} groups", reorder.groups);
            }
            words
        }
    })
}

fn describe_cast(a: DType, b: DType) -> Option<String> {
    let verb = match (a.is_quantised(), b.is_quantised()) {
        _ if a == b => return None,
        (_, true) => "quantised",
        (true, false) => "dequantised",
        (false, false) => "cast",
    };
    Some(format!("{verb} {a} to {b}"))
}

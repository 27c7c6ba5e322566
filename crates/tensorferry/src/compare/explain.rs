//! Saying in words how each tensor of B was made from A's.

use std::collections::HashSet;

use indexmap::IndexMap;
use serde::Serialize;
use tensorferry_store::text::{count, folded_list};

use super::diff::Pair;
use super::matcher::{self, Link, Named, numbers};
use super::measure::Measure;
use super::relation::{Extent, Fit, Movement, Piece, Relation};
use crate::numbers::parallel_map;
use crate::{DType, Notice, Result};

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
    /// The L2 norm of the error that those leave, over that of the tensor. Rounding to B's dtype leaves none.
    pub relative_error: f64,
}

/// Tries each differing tensor against its namesake, and then looks for the rest all over A.
pub(super) fn explain(
    a: &[Named<'_>],
    b: &[Named<'_>],
    differing: &[(&Pair<'_>, Option<Measure>)],
    only_in_b: &[String],
    notices: &mut Vec<Notice>,
) -> Result<Vec<Finding>> {
    let fits = parallel_map(differing, |((_, a, b), measure)| {
        match (Relation::guess(a, b, Extent::Whole)?, measure) {
            // Nothing is rounded in these cases, so the first measure stands.
            (Some((relation, _)), &Some(measure))
                if relation == Relation::IDENTITY
                    && (a.dtype() == b.dtype() || b.dtype().is_quantised()) =>
            {
                Ok(Some(Fit { relation, measure }))
            }
            (Some((relation, _)), _) => relation.confirm(a, b),
            (None, _) => Relation::IDENTITY.confirm(a, b),
        }
    })?;
    let (mut findings, mut open) =
        (Vec::new(), only_in_b.iter().map(String::as_str).collect::<HashSet<_>>());
    for (((name, a, b), _), fit) in differing.iter().zip(fits) {
        match fit {
            Some(fit) => findings.push(finding(&(name, a.clone()), &(name, b.clone()), &fit)),
            None => open.extend([*name]),
        }
    }
    let open: Vec<Named<'_>> = b.iter().filter(|(name, _)| open.contains(name)).cloned().collect();
    let links = matcher::link(a, &open)?;
    findings.extend(links.iter().map(|link| finding(&a[link.a], &open[link.b], &link.fit)));
    notices.extend(partly_explained(&links, a, &open));
    findings.retain(|finding| !finding.causes.is_empty());
    Ok(findings)
}

/// Warnings of the tensors whose explained pieces do not add up to the whole.
fn partly_explained(links: &[Link], a: &[Named<'_>], b: &[Named<'_>]) -> Vec<Notice> {
    let mut pieces: IndexMap<(&str, usize), Vec<&Piece>> = IndexMap::new();
    for link in links {
        match &link.fit.relation.extent {
            Extent::Whole => {}
            Extent::Split(piece) => pieces.entry(("A", link.a)).or_default().push(piece),
            Extent::Fused(piece) => pieces.entry(("B", link.b)).or_default().push(piece),
        }
    }
    let mut gaps: IndexMap<String, Vec<&str>> = IndexMap::new();
    for ((side, index), mut pieces) in pieces {
        let ((name, whole), axis) =
            (if side == "A" { &a[index] } else { &b[index] }, pieces[0].axis);
        pieces.retain(|piece| piece.axis == axis);
        pieces.sort_by_key(|piece| piece.range.start);
        let (mut end, extent) = (0, whole.shape()[axis]);
        for range in
            pieces.iter().map(|piece| piece.range.clone()).chain(std::iter::once(extent..extent))
        {
            if range.start > end {
                let gap = format!("{:?} of axis {axis} in {side}'s", end..range.start);
                gaps.entry(gap).or_default().push(name);
            }
            end = end.max(range.end);
        }
    }
    let warning = |(gap, names)| {
        Notice::warning(format!("nothing accounts for {gap} {}", folded_list::<&str>(names)))
    };
    gaps.into_iter().map(warning).collect()
}

/// How far B's layer numbers are from A's, if they differ. Misordered layers differ in nothing else.
fn renumbering(a: &str, b: &str) -> Option<String> {
    let [a, b] =
        [a, b].map(|name| numbers(name).filter_map(|n| n.parse().ok()).collect::<Vec<u32>>());
    // Where one name has more numbers than the other, only the first are sure to mean the same.
    let comparable = if a.len() == b.len() { a.len() } else { 1 };
    let shifts = a.into_iter().zip(b).take(comparable).map(|(a, b)| i64::from(b) - i64::from(a));
    let shifts: Vec<String> =
        shifts.filter(|shift| *shift != 0).map(|shift| format!("{shift:+}")).collect();
    (!shifts.is_empty()).then(|| format!("renumbered by {}", shifts.join(" and ")))
}

/// `verb`, with the place in the stack unless that is the number which only the part's name has.
fn stacking(verb: &str, piece: &Piece, part: &str, whole: &str) -> String {
    let mut own: Vec<&str> = numbers(part).collect();
    for shared in numbers(whole) {
        if let Some(at) = own.iter().position(|number| *number == shared) {
            own.remove(at);
        }
    }
    let place = piece.range.start.to_string();
    if own.contains(&&*place) { verb.to_owned() } else { format!("{verb}, at index {place}") }
}

fn finding((name_a, a): &Named<'_>, (name_b, b): &Named<'_>, fit: &Fit) -> Finding {
    let Relation { extent, movement, scale, offset } = &fit.relation;
    let extent = match extent {
        Extent::Whole => (name_a != name_b).then(|| "renamed".to_owned()),
        Extent::Split(piece) if piece.unstacked => {
            Some(stacking("unstacked", piece, name_b, name_a))
        }
        Extent::Fused(piece) if piece.unstacked => Some(stacking("stacked", piece, name_a, name_b)),
        Extent::Split(piece) => Some(format!("split, {:?} of axis {}", piece.range, piece.axis)),
        Extent::Fused(piece) => Some(format!("fused, at {:?} of axis {}", piece.range, piece.axis)),
    };
    let movement = match movement {
        Movement::None => None,
        Movement::Reshape(shape) => Some(format!("reshaped to {shape:?}")),
        Movement::Permute(order) if order.len() == 2 => Some("transposed".to_owned()),
        Movement::Permute(order) => Some(format!("transposed, axes {order:?}")),
        Movement::Thirds { heads, undo: false } => {
            Some(format!("q, k and v gathered from each of {}", count(*heads, "head")))
        }
        Movement::Thirds { heads, undo: true } => {
            Some(format!("q, k and v dealt out to each of {}", count(*heads, "head")))
        }
        Movement::Rope { heads, undo } => Some(format!(
            "rope-permuted{}, {}",
            if *undo { " back" } else { "" },
            count(*heads, "head")
        )),
    };
    let verb = match (a.dtype().is_quantised(), b.dtype().is_quantised()) {
        (_, true) => "quantised",
        (true, false) => "dequantised",
        _ => "cast",
    };
    let unexplained =
        fit.measure.relative_error() > rounding_error(a.dtype()).max(rounding_error(b.dtype()));
    let mut causes = vec![
        extent,
        renumbering(name_a, name_b),
        movement,
        (*scale != 1.0).then(|| format!("scaled by {scale}")),
        (*offset != 0.0).then(|| format!("offset by {offset}")),
        (a.dtype() != b.dtype()).then(|| format!("{verb} {} to {}", a.dtype(), b.dtype())),
    ];
    if unexplained && causes.iter().any(Option::is_some) {
        causes.push(Some("and other values".to_owned()));
    }
    Finding {
        a: (*name_a).to_owned(),
        b: (*name_b).to_owned(),
        causes: causes.into_iter().flatten().collect(),
        relative_error: fit.measure.relative_error(),
    }
}

/// The most relative error that storing ordinary weights in `dtype` leaves: about twice the usual.
fn rounding_error(dtype: DType) -> f64 {
    match dtype {
        DType::Block(_) => {
            5.0 / (8.0 * dtype.block_bytes() as f64 / dtype.block_len() as f64).exp2()
        }
        DType::F16 => 1e-3,
        DType::BF16 => 4e-3,
        DType::F32 => 1e-7,
        _ if dtype.is_float() && dtype.block_bytes() == 1 => 0.1,
        _ => 0.0,
    }
}

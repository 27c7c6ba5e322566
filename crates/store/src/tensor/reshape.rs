//! Reshaping: folded into strides where that is possible, and read piece by piece where it is not.

use std::ops::Range;

use super::regions::{Region, extents, row_major, runs, unravel, volume};
use super::stored::Stored;
use super::{Tensor, gather};
use crate::{Result, scratch};

/// Adjacent axes of the old and of the new shape that hold the same elements.
struct Group {
    old: Range<usize>,
    new: Range<usize>,
}

/// The smallest groups of two shapes with the same, non-zero number of elements.
fn groups(old: &[usize], new: &[usize]) -> Vec<Group> {
    let (mut groups, mut i, mut j) = (Vec::new(), 0, 0);
    while i < old.len() || j < new.len() {
        let (first_i, first_j, mut old_len, mut new_len) = (i, j, 1, 1);
        while (i, j) == (first_i, first_j) || old_len != new_len {
            if i < old.len() && (old_len < new_len || old_len == new_len && new.get(j) != Some(&1))
            {
                old_len *= old[i];
                i += 1;
            } else {
                new_len *= new[j];
                j += 1;
            }
        }
        groups.push(Group { old: first_i..i, new: first_j..j });
    }
    groups
}

/// The same bytes under new extents, if strides can say that.
pub(super) fn fold(stored: &Stored, old: &[usize], new: &[usize]) -> Option<Stored> {
    let mut strides = vec![0; new.len()];
    if !new.contains(&0) {
        for group in groups(old, new) {
            let axes: Vec<usize> = group.old.filter(|&axis| old[axis] > 1).collect();
            if axes
                .windows(2)
                .any(|w| Some(stored.strides[w[0]]) != stored.strides[w[1]].checked_mul(old[w[1]]))
            {
                return None;
            }
            let innermost = axes.last().map_or(0, |&axis| stored.strides[axis]);
            strides[group.new.clone()].copy_from_slice(&row_major(&new[group.new], innermost));
        }
    }
    Some(Stored { strides: strides.into(), ..stored.clone() })
}

/// The axis of `reshaped` that most nearly follows `axis` of `input`.
pub(super) fn moved_axis(input: &Tensor, reshaped: &Tensor, axis: usize) -> Option<usize> {
    if input.element_count() == 0 {
        return None;
    }
    let new = reshaped.units();
    let mut group =
        groups(&input.units(), &new).into_iter().find(|group| group.old.contains(&axis))?;
    group.new.rfind(|&axis| new[axis] > 1)
}

/// Covers the row-major positions `run` of an array of `extents` with the fewest boxes, in order.
fn boxes(run: Range<usize>, extents: &[usize], found: &mut Vec<Region>) {
    let strides = row_major(extents, 1);
    let mut at = run.start;
    while at < run.end {
        let index = unravel(at, extents);
        let mut region: Region = index.iter().map(|&i| i..i + 1).collect();
        let fits =
            |&axis: &usize| at.is_multiple_of(strides[axis]) && strides[axis] <= run.end - at;
        if let Some(axis) = (0..extents.len()).find(fits) {
            region[axis].end = extents[axis].min(index[axis] + (run.end - at) / strides[axis]);
            (axis + 1..extents.len()).for_each(|inner| region[inner] = 0..extents[inner]);
        }
        at += volume(&region);
        found.push(region);
    }
}

/// Reads `region` of `input` as if it had the extents `new`.
pub(super) fn read(
    input: &Tensor,
    new: &[usize],
    region: &[Range<usize>],
    output: &mut [u8],
) -> Result<()> {
    let (old, unit) = (input.units(), input.dtype().block_bytes());
    // With one axis for each group, the output is an array in which each choice of one box from every
    // group is a box too.
    let (mut choices, mut output_extents) = (Vec::new(), Vec::new());
    for group in groups(&old, new) {
        let mut found = Vec::new();
        runs(&region[group.new.clone()], &new[group.new.clone()])
            .for_each(|run| boxes(run, &old[group.old.clone()], &mut found));
        let placed = found.into_iter().scan(0, |place, piece| {
            let start = std::mem::replace(place, *place + volume(&piece));
            Some((start..*place, piece))
        });
        choices.push(placed.collect::<Vec<_>>());
        output_extents.push(volume(&region[group.new]));
    }
    let counts: Vec<usize> = choices.iter().map(Vec::len).collect();
    (0..counts.iter().product()).try_for_each(|choice| {
        let (mut place, mut piece) = (Region::new(), Region::new());
        for (options, chosen) in choices.iter().zip(unravel(choice, &counts)) {
            place.push(options[chosen].0.clone());
            piece.extend_from_slice(&options[chosen].1);
        }
        fill_box(output, &output_extents, &place, unit, |buffer| input.read_units(&piece, buffer))
    })
}

/// Has `fill` produce the box `place` of `output`, an array of `output_extents`: in place if it is one run.
pub(super) fn fill_box(
    output: &mut [u8],
    output_extents: &[usize],
    place: &[Range<usize>],
    unit: usize,
    fill: impl FnOnce(&mut [u8]) -> Result<()>,
) -> Result<()> {
    let Some(first) = runs(place, output_extents).next() else { return Ok(()) };
    let output = &mut output[first.start * unit..];
    if first.len() == volume(place) {
        return fill(&mut output[..first.len() * unit]);
    }
    let mut buffer = scratch::take(volume(place) * unit);
    fill(&mut buffer)?;
    let lens = extents(place);
    gather::copy(
        &buffer,
        output,
        gather::axes(&lens, &row_major(&lens, unit), &row_major(output_extents, unit)),
        unit,
    );
    Ok(())
}

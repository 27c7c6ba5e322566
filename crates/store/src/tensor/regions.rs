//! Boxes of indexes, and the arithmetic between them and row-major positions.

use std::ops::Range;

/// A box in a tensor: a range of indexes for each axis.
pub type Region = Vec<Range<usize>>;

/// The region that is all of an array.
pub(crate) fn whole(extents: &[usize]) -> Region {
    extents.iter().map(|&extent| 0..extent).collect()
}

/// The shape of a region.
pub(super) fn extents(region: &[Range<usize>]) -> Vec<usize> {
    region.iter().map(Range::len).collect()
}

/// The number of indexes in a region.
pub(crate) fn volume(region: &[Range<usize>]) -> usize {
    region.iter().map(Range::len).product()
}

/// The strides of a dense array whose last axis has the stride `innermost`.
pub(super) fn row_major(extents: &[usize], innermost: usize) -> Vec<usize> {
    let mut strides = vec![innermost; extents.len()];
    for axis in (1..extents.len()).rev() {
        strides[axis - 1] = strides[axis] * extents[axis];
    }
    strides
}

/// The index that has this row-major position.
pub(super) fn unravel(mut position: usize, extents: &[usize]) -> Vec<usize> {
    let mut index = vec![0; extents.len()];
    for axis in (0..extents.len()).rev() {
        index[axis] = position % extents[axis];
        position /= extents[axis];
    }
    index
}

/// The row-major positions that `region` covers in an array of `shape`, in the longest runs.
pub(crate) fn runs(
    region: &[Range<usize>],
    shape: &[usize],
) -> impl Iterator<Item = Range<usize>> + use<> {
    let strides = row_major(shape, 1);
    // A run spans the innermost axis that is not covered whole, and all the axes inside that.
    let is_partial = |&axis: &usize| region[axis].len() != shape[axis];
    let run_axis = (0..region.len()).rfind(is_partial).unwrap_or(0);
    let run_len = volume(&region[run_axis..]);
    let outer = extents(&region[..run_axis]);
    let first: usize =
        region.iter().zip(&strides).map(|(range, stride)| range.start * stride).sum();

    (0..outer.iter().product()).map(move |mut number: usize| {
        let mut start = first;
        for axis in (0..outer.len()).rev() {
            start += number % outer[axis] * strides[axis];
            number /= outer[axis];
        }
        start..start + run_len
    })
}

//! Evaluating the graph: any region into a caller's buffer.

use std::ops::Range;

use super::computed::Tile;
use super::regions::{Region, extents, row_major, volume, whole};
use super::reshape::{self, fill_box};
use super::{Node, Tensor, gather, zeroed};
use crate::element::swap_if_big_endian;
use crate::{Buffer, DType, Element, Error, Result, Scalar, Source, scratch};

/// Elements that one step of a whole-tensor read handles, which bounds its intermediate buffers.
const STEP: usize = 1 << 20;

impl Tensor {
    /// All the values, in row-major order. A floating type reads any floating or quantised tensor,
    /// as [`cast`](Self::cast) converts it. An integer type and `bool` read only their own dtype.
    pub fn to_vec<T: Scalar>(&self) -> Result<Vec<T>> {
        self.check_readable()?;
        let tensor = self.readable_as(T::STORED_AS)?;
        let mut values = zeroed::<T::Stored>(self.element_count())?;
        tensor.read_bytes_into(bytemuck::cast_slice_mut(&mut values))?;
        swap_if_big_endian(&mut values);
        Ok(T::load(values))
    }

    /// Like [`to_vec`](Self::to_vec), into a buffer of exactly
    /// [`element_count`](Self::element_count) values.
    pub fn read_into<T: Element>(&self, values: &mut [T]) -> Result<()> {
        self.readable_as(T::DTYPE)?.read_bytes_into(bytemuck::cast_slice_mut(values))?;
        swap_if_big_endian(values);
        Ok(())
    }

    /// Like [`to_vec`](Self::to_vec) for one region, in memory that the thread reuses.
    pub fn read_region<T: Element>(&self, region: &[Range<usize>]) -> Result<Buffer<T>> {
        let tensor = self.readable_as(T::DTYPE)?;
        tensor.check_region(region)?;
        let mut values = Buffer::new(volume(region));
        tensor.read_units(region, bytemuck::cast_slice_mut(&mut values))?;
        swap_if_big_endian(&mut values);
        Ok(values)
    }

    /// The bytes of one region, which is counted in elements and holds whole blocks.
    pub fn read_region_bytes(&self, region: &[Range<usize>]) -> Result<Buffer<u8>> {
        self.check_region(region)?;
        let units = self.in_units(region);
        let mut bytes = Buffer::new(volume(&units) * self.dtype().block_bytes());
        self.read_units(&units, &mut bytes)?;
        Ok(bytes)
    }

    fn check_region(&self, region: &[Range<usize>]) -> Result<()> {
        let fits = |(axis, range): (usize, &Range<usize>)| {
            let unit = self.unit_len(axis);
            range.start <= range.end
                && range.end <= self.shape()[axis]
                && range.start.is_multiple_of(unit)
                && range.end.is_multiple_of(unit)
        };
        if region.len() == self.shape().len() && region.iter().enumerate().all(fits) {
            return Ok(());
        }
        Err(Error::invalid(format!("{region:?} is not a region of {self:?}")))
    }

    fn readable_as(&self, dtype: DType) -> Result<Self> {
        let converts = dtype.is_float() && !self.dtype().is_integer();
        if converts || self.dtype() == dtype {
            return self.cast(dtype);
        }
        Err(Error::invalid(format!("{} values cannot be read as {dtype}", self.dtype())).with_help(
            "read them as their own type, or `cast` them to a floating one and read that",
        ))
    }

    /// The little-endian, row-major bytes, in the tensor's own dtype.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        self.check_readable()?;
        let mut bytes = zeroed(self.byte_len())?;
        self.read_bytes_into(&mut bytes)?;
        Ok(bytes)
    }

    /// Like [`to_bytes`](Self::to_bytes), into a buffer of exactly [`byte_len`](Self::byte_len) bytes.
    pub fn read_bytes_into(&self, bytes: &mut [u8]) -> Result<()> {
        self.check_readable()?;
        if bytes.len() as u64 != self.byte_len() {
            let (given, needed) = (bytes.len(), self.byte_len());
            return Err(Error::invalid(format!(
                "the buffer has {given} bytes, but the tensor has {needed}"
            )));
        }
        let (units, unit) = (self.units(), self.dtype().block_bytes());
        self.tiles(STEP / self.dtype().block_len()).try_for_each(|tile| {
            fill_box(bytes, &units, &tile, unit, |buffer| self.read_units(&tile, buffer))
        })
    }

    /// Borrows the bytes, if they lie in memory or in a mapped file exactly as [`to_bytes`](Self::to_bytes)
    /// would give them.
    pub fn as_bytes(&self) -> Option<&[u8]> {
        let (source, range) = self.verbatim(&whole(&self.units()))?;
        source.as_bytes()?.get(range.start as usize..range.end as usize)
    }

    /// Like [`as_bytes`](Self::as_bytes), if the dtype is `T`'s and the data is aligned for it.
    pub fn as_slice<T: Element>(&self) -> Option<&[T]> {
        let native = self.dtype() == T::DTYPE && cfg!(target_endian = "little");
        bytemuck::try_cast_slice(self.as_bytes().filter(|_| native)?).ok()
    }

    /// The bytes of a source that `region` is an unchanged copy of, if it is one.
    pub(crate) fn verbatim(&self, region: &[Range<usize>]) -> Option<(&dyn Source, Range<u64>)> {
        match &self.0.node {
            Node::Stored(stored) => {
                let range = stored.verbatim(region, self.dtype().block_bytes())?;
                Some((&*stored.source, range))
            }
            Node::Slice { input, axis, start } => input.verbatim(&shifted(region, *axis, *start)),
            Node::Bitcast { input }
                if input.dtype().block_bytes() == self.dtype().block_bytes() =>
            {
                input.verbatim(region)
            }
            Node::Concat { parts, axis, index } => {
                match &overlaps(parts, &index.ends, *axis, region).collect::<Vec<_>>()[..] {
                    [(part, piece, _)] => part.verbatim(piece),
                    _ => None,
                }
            }
            _ => None,
        }
    }

    /// Reads `region`, which is inside the tensor, into `output`, which has its size.
    pub(crate) fn read_units(&self, region: &[Range<usize>], output: &mut [u8]) -> Result<()> {
        if output.is_empty() {
            return Ok(());
        }
        let unit = self.dtype().block_bytes();
        match &self.0.node {
            Node::Unreadable(_) => self.check_readable(),
            Node::Stored(stored) => {
                stored.source.will_read(stored.range(&self.units(), unit));
                stored.read(region, unit, output)
            }
            Node::Slice { input, axis, start } => {
                input.read_units(&shifted(region, *axis, *start), output)
            }
            Node::Reshape { input } => reshape::read(input, &self.units(), region, output),
            Node::Concat { parts, axis, index } => overlaps(parts, &index.ends, *axis, region)
                .try_for_each(|(part, piece, at)| {
                    let lens = extents(region);
                    let mut place = whole(&lens);
                    place[*axis] = at..at + piece[*axis].len();
                    fill_box(output, &lens, &place, unit, |buffer| part.read_units(&piece, buffer))
                }),
            Node::Permute { input, axes } => {
                let mut original = region.to_vec();
                axes.iter().zip(region).for_each(|(&axis, range)| original[axis] = range.clone());
                let mut buffer = scratch::take(output.len());
                input.read_units(&original, &mut buffer)?;
                let (strides, lens) = (row_major(&extents(&original), unit), extents(region));
                let from: Vec<usize> = axes.iter().map(|&axis| strides[axis]).collect();
                gather::copy(
                    &buffer,
                    output,
                    gather::axes(&lens, &from, &row_major(&lens, unit)),
                    unit,
                );
                Ok(())
            }
            Node::Bitcast { input } => {
                // Along the last axis, each unit of the input is this many of ours.
                let parts = input.dtype().block_bytes() / unit;
                let grain = |axis| if axis + 1 == region.len() { parts } else { 1 };
                self.read_widened(region, grain, output, |region, output| {
                    let mut region = region.to_vec();
                    if let Some(last) = region.last_mut() {
                        *last = last.start / parts..last.end / parts;
                    }
                    input.read_units(&region, output)
                })
            }
            Node::Computed(computed) => {
                let grain = |axis| computed.operation.grain(axis).div_ceil(self.unit_len(axis));
                self.read_widened(region, grain, output, |region, bytes| {
                    let tile = Tile { region: &self.in_elements(region), bytes };
                    computed.operation.fill(&computed.inputs, tile)
                })
            }
        }
    }

    /// Reads `region` by way of `fill`, which can only make regions that are in step with `grain`.
    fn read_widened(
        &self,
        region: &[Range<usize>],
        grain: impl Fn(usize) -> usize,
        output: &mut [u8],
        fill: impl FnOnce(&[Range<usize>], &mut [u8]) -> Result<()>,
    ) -> Result<()> {
        let mut wide = region.to_vec();
        for (axis, (range, extent)) in wide.iter_mut().zip(self.units()).enumerate() {
            let step = grain(axis).max(1);
            *range = range.start / step * step..range.end.next_multiple_of(step).min(extent);
        }
        if wide == region {
            return fill(region, output);
        }

        let unit = self.dtype().block_bytes();
        let mut buffer = scratch::take(volume(&wide) * unit);
        fill(&wide, &mut buffer)?;
        let (strides, lens) = (row_major(&extents(&wide), unit), extents(region));
        let skipped: usize =
            (0..region.len()).map(|a| (region[a].start - wide[a].start) * strides[a]).sum();
        let axes = gather::axes(&lens, &strides, &row_major(&lens, unit));
        gather::copy(&buffer[skipped..], output, axes, unit);
        Ok(())
    }
}

fn shifted(region: &[Range<usize>], axis: usize, by: usize) -> Region {
    let mut region = region.to_vec();
    region[axis] = region[axis].start + by..region[axis].end + by;
    region
}

/// Each part that `region` of a concatenation touches, the region of it, and how far into `region` that is.
fn overlaps<'a>(
    parts: &'a [Tensor],
    ends: &[usize],
    axis: usize,
    region: &[Range<usize>],
) -> impl Iterator<Item = (&'a Tensor, Region, usize)> {
    let wanted = region[axis].clone();
    let first = ends.partition_point(|&end| end <= wanted.start);
    let count = ends[first..].partition_point(|&end| end < wanted.end) + 1;
    parts[first..].iter().zip(&ends[first..]).take(count).filter_map(move |(part, &end)| {
        let start = end - part.shape()[axis] / part.unit_len(axis);
        let (low, high) = (wanted.start.max(start), wanted.end.min(end));
        (low < high).then(|| {
            let mut piece = region.to_vec();
            piece[axis] = low - start..high - start;
            (part, piece, low - wanted.start)
        })
    })
}

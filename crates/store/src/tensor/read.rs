//! Evaluating the graph: any region into a caller's buffer.

use std::ops::Range;

use super::compute::Kernel;
use super::regions::{Region, extents, row_major, volume, whole};
use super::reshape::{self, fill_box};
use super::{Node, Tensor, gather, zeroed};
use crate::{DType, Element, Error, Result, Source, scratch};

/// Elements that one step of a whole-tensor read handles, which bounds its intermediate buffers.
const STEP: usize = 1 << 20;

impl Tensor {
    /// All the values, in row-major order. `f32` and `f64` read any floating or quantised tensor; an integer
    /// type reads only its own dtype.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        self.check_readable()?;
        let mut values = zeroed(self.element_count())?;
        self.read_into(&mut values)?;
        Ok(values)
    }

    /// Like [`to_vec`](Self::to_vec), into a buffer of exactly [`element_count`](Self::element_count) values.
    pub fn read_into<T: Element>(&self, values: &mut [T]) -> Result<()> {
        let converts = T::DTYPE.is_float() && !self.dtype().is_integer();
        if !converts && self.dtype() != T::DTYPE {
            return Err(Error::invalid(format!(
                "{} values cannot be read as {}",
                self.dtype(),
                T::DTYPE
            ))
            .with_help(
                "read them as their own type, or `cast` them to a floating one and read that",
            ));
        }
        self.cast(T::DTYPE)?.read_bytes_into(bytemuck::cast_slice_mut(values))?;
        if cfg!(target_endian = "big") {
            values.iter_mut().for_each(|value| *value = value.little_endian());
        }
        Ok(())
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
            Node::Map { input, kernel: Kernel::Bitcast }
                if input.dtype().block_bytes() == self.dtype().block_bytes() =>
            {
                input.verbatim(region)
            }
            Node::Concat { parts, axis } => {
                match &overlaps(parts, *axis, region).collect::<Vec<_>>()[..] {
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
                stored
                    .source
                    .will_read(stored.offset..stored.offset + stored.span(&self.units(), unit));
                stored.read(region, unit, output)
            }
            Node::Slice { input, axis, start } => {
                input.read_units(&shifted(region, *axis, *start), output)
            }
            Node::Reshape { input } => reshape::read(input, &self.units(), region, output),
            Node::Concat { parts, axis } => {
                overlaps(parts, *axis, region).try_for_each(|(part, piece, at)| {
                    let lens = extents(region);
                    let mut place = whole(&lens);
                    place[*axis] = at..at + piece[*axis].len();
                    fill_box(output, &lens, &place, unit, |buffer| part.read_units(&piece, buffer))
                })
            }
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
            Node::Map { input, kernel } => self.read_mapped(input, *kernel, region, output),
        }
    }

    fn read_mapped(
        &self,
        input: &Self,
        kernel: Kernel,
        region: &[Range<usize>],
        output: &mut [u8],
    ) -> Result<()> {
        let (from, to): (DType, DType) = (input.dtype(), self.dtype());
        // Along the last axis, each `taken` units of input make `made` units of output.
        let (taken, made) = match kernel {
            Kernel::Cast(_) => (to.block_len(), from.block_len()),
            _ => (1, from.block_bytes() / to.block_bytes()),
        };
        let (mut wanted, mut covering) = (region.to_vec(), region.to_vec());
        if let Some(last) = region.len().checked_sub(1) {
            let (first, end) = (region[last].start / made, region[last].end.div_ceil(made));
            (wanted[last], covering[last]) = (first * taken..end * taken, first * made..end * made);
            if covering != region {
                // The region cuts through a block, so the whole blocks are made and then cropped.
                let unit = to.block_bytes();
                let mut blocks = scratch::take(volume(&covering) * unit);
                self.read_mapped(input, kernel, &covering, &mut blocks)?;
                let (lens, skipped) = (extents(region), region[last].start - covering[last].start);
                let axes = gather::axes(
                    &lens,
                    &row_major(&extents(&covering), unit),
                    &row_major(&lens, unit),
                );
                gather::copy(&blocks[skipped * unit..], output, axes, unit);
                return Ok(());
            }
        }
        if let Kernel::Cast(cast) = kernel {
            let mut buffer = scratch::take(volume(&wanted) * from.block_bytes());
            input.read_units(&wanted, &mut buffer)?;
            return cast.run(&buffer, output);
        }
        input.read_units(&wanted, output)?;
        kernel.run_in_place(to, output);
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
    axis: usize,
    region: &[Range<usize>],
) -> impl Iterator<Item = (&'a Tensor, Region, usize)> {
    let (wanted, is_last) = (region[axis].clone(), axis + 1 == region.len());
    let mut end = 0;
    parts.iter().filter_map(move |part| {
        let start = end;
        end += part.shape()[axis] / if is_last { part.dtype().block_len() } else { 1 };
        let (low, high) = (wanted.start.max(start), wanted.end.min(end));
        (low < high).then(|| {
            let mut piece = region.to_vec();
            piece[axis] = low - start..high - start;
            (part, piece, low - wanted.start)
        })
    })
}

//! Codes of a byte each, to codes of a few bits each along the last axis.

use fearless_simd::{Level, dispatch};
use tensorferry_store::{DType, Operation, Result, Tensor, Tile};

use super::unpack::{GROUP, Packing};

impl Packing {
    /// `codes` in elements of `dtype`. Each row's last element is filled up with zeros.
    pub(crate) fn pack(self, codes: &Tensor, dtype: DType) -> Result<Tensor> {
        let mut shape = codes.shape().to_vec();
        let element_bits = 8 * dtype.block_bytes();
        let len = shape.pop().unwrap_or(1);
        let operation = Pack { packing: self, element_bits, last_axis: shape.len() };
        shape.push((len * self.bits).div_ceil(element_bits));
        Tensor::computed(dtype, &shape, vec![codes.bitcast(DType::U8)?], operation)
    }

    fn pack_row(self, codes: &[u8], bytes: &mut [u8]) {
        // With a constant width, the loop is vectorised.
        dispatch!(Level::new(), _simd => match self.bits {
            _ if self.places != Self::IN_ORDER => pack_groups(4, codes, bytes, |it| self.placed(it)),
            4 => pack_groups(4, codes, bytes, |group| squeezed(4, group)),
            8 => pack_groups(8, codes, bytes, u64::from_le_bytes),
            bits => pack_groups(bits, codes, bytes, |group| squeezed(bits, group)),
        });
    }

    #[inline(always)]
    fn placed(self, group: [u8; GROUP]) -> u64 {
        let mut word = 0;
        for (code, place) in group.into_iter().zip(self.places) {
            word |= u64::from(code) << (usize::from(place) * self.bits);
        }
        word
    }
}

/// Closes the gaps between neighbours, then between pairs, and then between the two halves.
#[inline(always)]
fn squeezed(bits: usize, group: [u8; GROUP]) -> u64 {
    const LOW_HALVES: [u64; 3] = [0x00ff_00ff_00ff_00ff, 0x0000_ffff_0000_ffff, 0xffff_ffff];
    let mut word = u64::from_le_bytes(group);
    for (round, low) in LOW_HALVES.into_iter().enumerate() {
        word = (word & low) | ((word & !low) >> ((8 - bits) << round));
    }
    word
}

#[inline(always)]
fn pack_groups(bits: usize, codes: &[u8], bytes: &mut [u8], word: impl Fn([u8; GROUP]) -> u64) {
    let (groups, rest) = codes.as_chunks();
    let (whole, last) = bytes.split_at_mut(groups.len() * bits);
    for (&group, bytes) in groups.iter().zip(whole.chunks_exact_mut(bits)) {
        bytes.copy_from_slice(&word(group).to_le_bytes()[..bits]);
    }
    let mut group = [0; GROUP];
    group[..rest.len()].copy_from_slice(rest);
    let mut left = word(group).to_le_bytes().into_iter();
    last.fill_with(|| left.next().unwrap_or(0));
}

struct Pack {
    packing: Packing,
    element_bits: usize,
    last_axis: usize,
}

impl Operation for Pack {
    fn fill(&self, inputs: &[Tensor], tile: Tile<'_>) -> Result<()> {
        let (elements, len) = (&tile.region[self.last_axis], inputs[0].shape()[self.last_axis]);
        let code_at = |element: usize| len.min(element * self.element_bits / self.packing.bits);
        let mut region = tile.region.to_vec();
        region[self.last_axis] = code_at(elements.start)..code_at(elements.end);
        let codes = inputs[0].read_region::<u8>(&region)?;

        let rows = tile.bytes.chunks_exact_mut(elements.len() * self.element_bits / 8);
        for (codes, bytes) in codes.chunks_exact(region[self.last_axis].len()).zip(rows) {
            self.packing.pack_row(codes, bytes);
        }
        Ok(())
    }

    /// So many elements hold a whole number of groups.
    fn grain(&self, axis: usize) -> usize {
        if axis == self.last_axis { self.packing.bits } else { 1 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unpacking_gives_the_codes_back() -> Result<()> {
        let shuffled = Packing::nibbles([0, 4, 1, 5, 2, 6, 3, 7]);
        for packing in (2..=8).map(Packing::dense).chain([Ok(shuffled)]) {
            let packing = packing?;
            for (dtype, len) in [(DType::I32, 96), (DType::I32, 45), (DType::U8, 40)] {
                let code = |n: usize| (((n * 2_654_435_761) >> 9) % (1 << packing.bits)) as u8;
                let codes = Tensor::from_vec((0..3 * len).map(code).collect(), &[3, len])?;
                let packed = packing.pack(&codes, dtype)?;
                let unpacked = packing.integers(&packed, len, 0)?;
                assert_eq!(unpacked.to_vec::<f32>()?, codes.cast(DType::F32)?.to_vec::<f32>()?);

                let whole = Tensor::from_bytes(packed.to_bytes()?, dtype, packed.shape())?;
                assert_eq!(packed.slice(1, 1..3)?.to_bytes()?, whole.slice(1, 1..3)?.to_bytes()?);
            }
        }
        Ok(())
    }
}

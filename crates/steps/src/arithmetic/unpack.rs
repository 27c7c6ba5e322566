//! Codes of a few bits each, packed along the last axis, to the values that they stand for.

use tensorferry_store::{DType, Error, Operation, Result, Tensor, Tile};

/// Eight codes of any width fill whole bytes, so they are unpacked together.
pub(super) const GROUP: usize = 8;

/// How codes lie in a row of bytes, which is read as one long little-endian number.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Packing {
    pub(super) bits: usize,
    /// Where each of eight codes is, counted in codes from the lowest bit.
    pub(super) places: [u8; GROUP],
}

impl Packing {
    pub(super) const IN_ORDER: [u8; GROUP] = [0, 1, 2, 3, 4, 5, 6, 7];
    /// One code after another from the lowest bit up, across the ends of bytes and words.
    pub(crate) fn dense(bits: usize) -> Result<Self> {
        if !(1..=8).contains(&bits) {
            return Err(Error::unsupported(format!("codes of {bits} bits are not supported")));
        }
        Ok(Self { bits, places: Self::IN_ORDER })
    }

    /// Codes of four bits, with the place of each of eight in their 32 bits.
    pub(crate) const fn nibbles(places: [u8; GROUP]) -> Self {
        Self { bits: 4, places }
    }

    /// The first `len` codes of each row, as the whole numbers `code + offset`.
    pub(crate) fn integers(self, packed: &Tensor, len: usize, offset: i16) -> Result<Tensor> {
        self.unpacked(packed, len, None, offset)
    }

    /// The first `len` codes of each row, each replaced by its entry in `table`.
    pub(crate) fn look_up(self, packed: &Tensor, len: usize, table: &Tensor) -> Result<Tensor> {
        if table.shape() != [1 << self.bits] {
            let (shape, bits) = (table.shape(), self.bits);
            return Err(Error::malformed(format!("{shape:?} is no table for {bits}-bit codes")));
        }
        self.unpacked(packed, len, Some(table.cast(DType::F32)?), 0)
    }

    fn unpacked(
        self,
        packed: &Tensor,
        len: usize,
        table: Option<Tensor>,
        offset: i16,
    ) -> Result<Tensor> {
        let bytes = packed.bitcast(DType::U8)?;
        let mut shape = bytes.shape().to_vec();
        // A row is padded to a whole element of the packed tensor, and no further.
        let element = packed.dtype().block_bytes();
        let needed = len.saturating_mul(self.bits).div_ceil(8 * element) * element;
        if shape.pop() != Some(needed) {
            let (dtype, shape, bits) = (packed.dtype(), packed.shape(), self.bits);
            return Err(Error::malformed(format!(
                "{dtype} {shape:?} does not hold rows of {len} codes of {bits} bits"
            )));
        }
        let operation = Unpack { packing: self, last_axis: shape.len(), offset };
        shape.push(len);
        Tensor::computed(DType::F32, &shape, [bytes].into_iter().chain(table).collect(), operation)
    }

    fn unpack_row(self, bytes: &[u8], table: &[f32; 256], values: &mut [f32]) {
        // With a constant width, a group's bytes are loaded at once.
        match self.bits {
            4 => self.unpack_groups(4, bytes, table, values),
            8 => self.unpack_groups(8, bytes, table, values),
            bits => self.unpack_groups(bits, bytes, table, values),
        }
    }

    #[inline(always)]
    fn unpack_groups(self, bits: usize, bytes: &[u8], table: &[f32; 256], values: &mut [f32]) {
        let shifts = self.places.map(|place| usize::from(place) * bits);
        let mask = u8::MAX >> (8 - bits);
        let unpack = |bytes: &[u8], values: &mut [f32]| {
            let mut word = [0; 8];
            word[..bytes.len()].copy_from_slice(bytes);
            let word = u64::from_le_bytes(word);
            for (value, shift) in values.iter_mut().zip(shifts) {
                *value = table[usize::from((word >> shift) as u8 & mask)];
            }
        };

        let (groups, rest) = values.as_chunks_mut::<GROUP>();
        for (bytes, group) in bytes.chunks_exact(bits).zip(&mut *groups) {
            unpack(bytes, group);
        }
        unpack(&bytes[groups.len() * bits..], rest);
    }
}

/// Its inputs are the bytes and, unless the values are whole numbers, a table of them. A table for
/// each of a large model's weights would take tens of megabytes.
struct Unpack {
    packing: Packing,
    last_axis: usize,
    /// What is added to each code, where there is no table.
    offset: i16,
}

impl Operation for Unpack {
    fn fill(&self, inputs: &[Tensor], tile: Tile<'_>) -> Result<()> {
        let (packed, bits) = (&inputs[0], self.packing.bits);
        let mut table: [f32; 256] =
            std::array::from_fn(|code| code as f32 + f32::from(self.offset));
        if let Some(given) = inputs.get(1) {
            given.read_into(&mut table[..1 << bits])?;
        }

        let columns = &tile.region[self.last_axis];
        let end = (columns.end.div_ceil(GROUP) * bits).min(packed.shape()[self.last_axis]);
        let mut region = tile.region.to_vec();
        region[self.last_axis] = columns.start / GROUP * bits..end;
        let bytes = packed.read_region::<u8>(&region)?;

        tile.fill_as(|values: &mut [f32]| {
            let rows = values.chunks_exact_mut(columns.len());
            for (bytes, row) in bytes.chunks_exact(region[self.last_axis].len()).zip(rows) {
                self.packing.unpack_row(bytes, &table, row);
            }
            Ok(())
        })
    }

    fn grain(&self, axis: usize) -> usize {
        if axis == self.last_axis { GROUP } else { 1 }
    }
}

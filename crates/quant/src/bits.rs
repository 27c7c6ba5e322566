//! How ggml packs small integers.
//!
//! A level is cut into planes, such as its low four bits and its fifth. A plane is stored in runs of bytes:
//! the lowest field of each byte in a run holds the first levels, the next field the next levels, and so on.

use fearless_simd::{prelude::*, u8x16};

/// `BITS` bits of each level from bit `FROM` up, in runs of `RUN` bytes.
pub(crate) struct Plane<const FROM: u32, const BITS: usize, const RUN: usize>;

impl<const FROM: u32, const BITS: usize, const RUN: usize> Plane<FROM, BITS, RUN> {
    const FIELDS: usize = 8 / BITS;
    const MASK: u8 = (1 << BITS) - 1;

    /// The byte and the bit at which level `at` has its field.
    #[inline(always)]
    const fn place(at: usize) -> (usize, u32) {
        (at / RUN / Self::FIELDS * RUN + at % RUN, (at / RUN % Self::FIELDS * BITS) as u32)
    }

    /// `levels` with this plane, from the start of `bytes`, added.
    #[inline(always)]
    pub(crate) fn add<S: Simd, const N: usize>(
        simd: S,
        bytes: &[u8],
        mut levels: [u8; N],
    ) -> [u8; N] {
        if RUN < 16 {
            for (at, level) in levels.iter_mut().enumerate() {
                let (byte, bit) = Self::place(at);
                *level |= (bytes[byte] >> bit & Self::MASK) << FROM;
            }
            return levels;
        }
        for (at, levels) in levels.as_chunks_mut().0.iter_mut().enumerate() {
            let (byte, bit) = Self::place(16 * at);
            let fields = u8x16::from_slice(simd, &bytes[byte..byte + 16]) >> bit & Self::MASK;
            *levels = (u8x16::load_array(simd, *levels) | fields << FROM).to_array();
        }
        levels
    }

    /// `N` levels that have only this plane.
    #[inline(always)]
    pub(crate) fn read<S: Simd, const N: usize>(simd: S, bytes: &[u8]) -> [u8; N] {
        Self::add(simd, bytes, [0; N])
    }

    /// Adds this plane of `levels` to the start of `bytes`, for a caller with no instruction set.
    #[inline(always)]
    pub(crate) fn pack(levels: &[u8], bytes: &mut [u8]) {
        let runs = levels.as_chunks::<RUN>().0.chunks_exact(Self::FIELDS);
        for (runs, bytes) in runs.zip(bytes.as_chunks_mut::<RUN>().0) {
            for (field, levels) in runs.iter().enumerate() {
                for (byte, level) in bytes.iter_mut().zip(levels) {
                    *byte |= (level >> FROM & Self::MASK) << (field * BITS);
                }
            }
        }
    }

    /// Writes this plane of `levels` at the start of `bytes`.
    #[inline(always)]
    pub(crate) fn write<S: Simd, const N: usize>(simd: S, levels: &[u8; N], bytes: &mut [u8]) {
        let bytes = &mut bytes[..N / Self::FIELDS];
        bytes.fill(0);
        if RUN < 16 {
            for (at, level) in levels.iter().enumerate() {
                let (byte, bit) = Self::place(at);
                bytes[byte] |= (level >> FROM & Self::MASK) << bit;
            }
            return;
        }
        for (at, &levels) in levels.as_chunks().0.iter().enumerate() {
            let (byte, bit) = Self::place(16 * at);
            let (fields, bytes) =
                (u8x16::load_array(simd, levels) >> FROM & Self::MASK, &mut bytes[byte..byte + 16]);
            (u8x16::from_slice(simd, bytes) | fields << bit).store_slice(bytes);
        }
    }
}

/// A one in each byte of a word.
pub(crate) const ONES: u64 = u64::MAX / 255;

/// Each bit of `byte` as a byte of its own, the lowest first.
#[inline(always)]
pub(crate) fn spread(byte: u8) -> u64 {
    (((u64::from(byte) * ONES) & 0x8040_2010_0804_0201) + 0x7f * ONES) >> 7 & ONES
}

/// The inverse of [`spread`], for the lowest bit of each byte.
#[inline(always)]
pub(crate) fn gather(word: u64) -> u8 {
    ((word & ONES).wrapping_mul(0x0102_0408_1020_4080) >> 56) as u8
}

/// The `index`th little-endian 16-bit word.
#[inline(always)]
pub(crate) fn word16(bytes: &[u8], index: usize) -> u16 {
    u16::from_le_bytes(bytes.as_chunks().0[index])
}

/// The `index`th little-endian 32-bit word.
#[inline(always)]
pub(crate) fn word32(bytes: &[u8], index: usize) -> u32 {
    u32::from_le_bytes(bytes.as_chunks().0[index])
}

const LOW_2: u32 = 0x0303_0303;
const LOW_4: u32 = 0x0f0f_0f0f;
const LOW_6: u32 = 0x3f3f_3f3f;

/// The eight 6-bit scales and eight minimums of Q4_K and Q5_K, from 12 bytes. The first four of each have a
/// byte to themselves, and lend its top two bits to the last four, whose low bits share the last bytes.
#[inline(always)]
pub(crate) fn read_six_bit_pairs(bytes: &[u8]) -> [[u8; 8]; 2] {
    [0, 1].map(|which| {
        let own = word32(bytes, which);
        let last = word32(bytes, 2) >> (4 * which) & LOW_4 | (own >> 6 & LOW_2) << 4;
        (u64::from(own & LOW_6) | u64::from(last) << 32).to_le_bytes()
    })
}

/// The inverse of [`read_six_bit_pairs`].
#[inline(always)]
pub(crate) fn write_six_bit_pairs(scales: &[u8; 8], minimums: &[u8; 8], bytes: &mut [u8]) {
    let own = |values: &[u8; 8]| word32(values, 0) | (word32(values, 1) >> 4 & LOW_2) << 6;
    let shared = word32(scales, 1) & LOW_4 | (word32(minimums, 1) & LOW_4) << 4;
    bytes[..12]
        .copy_from_slice([own(scales), own(minimums), shared].map(u32::to_le_bytes).as_flattened());
}

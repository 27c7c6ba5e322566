//! Lays out what a search chose as each type's bytes, which start as zeros.
//!
//! Each function is the inverse of the decoder of the same name.

use std::sync::LazyLock;

use super::batch::Block;
use super::lattice::Grid;
use crate::bits::{Plane, gather, write_six_bit_pairs};
use crate::decode::{NON_LINEAR, grids};

pub(super) static IQ1: LazyLock<Grid> = LazyLock::new(|| Grid::new(&grids::IQ1, 8, 8));
pub(super) static IQ2_XXS: LazyLock<Grid> = LazyLock::new(|| Grid::new(&grids::IQ2_XXS, 8, 0));
pub(super) static IQ2_XS: LazyLock<Grid> = LazyLock::new(|| Grid::new(&grids::IQ2_XS, 8, 0));
pub(super) static IQ2_S: LazyLock<Grid> = LazyLock::new(|| Grid::new(&grids::IQ2_S, 8, 0));
pub(super) static IQ3_XXS: LazyLock<Grid> = LazyLock::new(|| Grid::new(&grids::IQ3_XXS, 4, 0));
pub(super) static IQ3_S: LazyLock<Grid> = LazyLock::new(|| Grid::new(&grids::IQ3_S, 4, 0));

type Nibbles = Plane<0, 4, 16>;
/// Two neighbouring 4-bit scales in each byte.
type Pairs = Plane<0, 4, 1>;

const SIGN: u16 = 1 << 15;

pub(super) fn q4_0(block: &Block<'_>, bytes: &mut [u8]) {
    put16(bytes, block.unit);
    Nibbles::pack(&raised::<32>(block.levels, 8), &mut bytes[2..]);
}

pub(super) fn q5_0(block: &Block<'_>, bytes: &mut [u8]) {
    let levels = raised::<32>(block.levels, 16);
    put16(bytes, block.unit);
    Plane::<4, 1, 1>::pack(&levels, &mut bytes[2..]);
    Nibbles::pack(&levels, &mut bytes[6..]);
}

pub(super) fn q4_1(block: &Block<'_>, bytes: &mut [u8]) {
    put16(bytes, block.unit);
    // These two types add their minimum, where the K-quants subtract it.
    put16(&mut bytes[2..], block.minimum_unit ^ SIGN);
    Nibbles::pack(block.levels, &mut bytes[4..]);
}

pub(super) fn q5_1(block: &Block<'_>, bytes: &mut [u8]) {
    put16(bytes, block.unit);
    put16(&mut bytes[2..], block.minimum_unit ^ SIGN);
    Plane::<4, 1, 1>::pack(block.levels, &mut bytes[4..]);
    Nibbles::pack(block.levels, &mut bytes[8..]);
}

pub(super) fn q2_k(block: &Block<'_>, bytes: &mut [u8]) {
    for (at, byte) in bytes[..16].iter_mut().enumerate() {
        *byte = block.steps[at] | block.minimum_steps[at] << 4;
    }
    Plane::<0, 2, 32>::pack(block.levels, &mut bytes[16..]);
    put16(&mut bytes[80..], block.unit);
    put16(&mut bytes[82..], block.minimum_unit);
}

pub(super) fn q3_k(block: &Block<'_>, bytes: &mut [u8]) {
    let (levels, steps) = (raised::<256>(block.levels, 4), raised::<16>(block.steps, 32));
    Plane::<2, 1, 32>::pack(&levels, bytes);
    Plane::<0, 2, 32>::pack(&levels, &mut bytes[32..]);
    Plane::<0, 4, 8>::pack(&steps, &mut bytes[96..]);
    Plane::<4, 2, 4>::pack(&steps, &mut bytes[104..]);
    put16(&mut bytes[108..], block.unit);
}

pub(super) fn q4_k(block: &Block<'_>, bytes: &mut [u8]) {
    six_bit_scales(block, bytes);
    Plane::<0, 4, 32>::pack(block.levels, &mut bytes[16..]);
}

pub(super) fn q5_k(block: &Block<'_>, bytes: &mut [u8]) {
    six_bit_scales(block, bytes);
    Plane::<4, 1, 32>::pack(block.levels, &mut bytes[16..]);
    Plane::<0, 4, 32>::pack(block.levels, &mut bytes[48..]);
}

fn six_bit_scales(block: &Block<'_>, bytes: &mut [u8]) {
    put16(bytes, block.unit);
    put16(&mut bytes[2..], block.minimum_unit);
    write_six_bit_pairs(&raised(block.steps, 0), &raised(block.minimum_steps, 0), &mut bytes[4..]);
}

pub(super) fn q6_k(block: &Block<'_>, bytes: &mut [u8]) {
    let levels = raised::<256>(block.levels, 32);
    Plane::<0, 4, 64>::pack(&levels, bytes);
    Plane::<4, 2, 32>::pack(&levels, &mut bytes[128..]);
    bytes[192..208].copy_from_slice(block.steps);
    put16(&mut bytes[208..], block.unit);
}

pub(super) fn iq4_nl(block: &Block<'_>, bytes: &mut [u8]) {
    put16(bytes, block.unit);
    Nibbles::pack(&non_linear_codes::<32>(block.levels), &mut bytes[2..]);
}

pub(super) fn iq4_xs(block: &Block<'_>, bytes: &mut [u8]) {
    let steps = raised::<8>(block.steps, 32);
    put16(bytes, block.unit);
    Plane::<4, 2, 1>::pack(&steps, &mut bytes[2..]);
    Pairs::pack(&steps, &mut bytes[4..]);
    Nibbles::pack(&non_linear_codes::<256>(block.levels), &mut bytes[8..]);
}

pub(super) fn iq2_xxs(block: &Block<'_>, bytes: &mut [u8]) {
    let indices = indices::<8, 32>(&IQ2_XXS, block.levels);
    put16(bytes, block.unit);
    for (group, bytes) in bytes[2..].chunks_mut(8).enumerate() {
        for at in 0..4 {
            bytes[at] = indices[4 * group + at] as u8;
        }
        bytes[4..].copy_from_slice(&signs_and_scale(block, group));
    }
}

pub(super) fn iq2_xs(block: &Block<'_>, bytes: &mut [u8]) {
    put16(bytes, block.unit);
    for (at, index) in indices::<8, 32>(&IQ2_XS, block.levels).into_iter().enumerate() {
        put16(&mut bytes[2 + 2 * at..], index | u16::from(signs(block, at) & 127) << 9);
    }
    Pairs::pack(block.steps, &mut bytes[66..]);
}

pub(super) fn iq2_s(block: &Block<'_>, bytes: &mut [u8]) {
    put16(bytes, block.unit);
    for (at, index) in indices::<8, 32>(&IQ2_S, block.levels).into_iter().enumerate() {
        let [low, high] = index.to_le_bytes();
        bytes[2 + at] = low;
        bytes[34 + at] = signs(block, at);
        bytes[66 + at / 4] |= high << (at % 4 * 2);
    }
    Pairs::pack(block.steps, &mut bytes[74..]);
}

pub(super) fn iq3_xxs(block: &Block<'_>, bytes: &mut [u8]) {
    put16(bytes, block.unit);
    for (at, index) in indices::<4, 64>(&IQ3_XXS, block.levels).into_iter().enumerate() {
        bytes[2 + at] = index as u8;
    }
    for (group, word) in bytes[66..].chunks_mut(4).enumerate() {
        word.copy_from_slice(&signs_and_scale(block, group));
    }
}

pub(super) fn iq3_s(block: &Block<'_>, bytes: &mut [u8]) {
    put16(bytes, block.unit);
    for (at, index) in indices::<4, 64>(&IQ3_S, block.levels).into_iter().enumerate() {
        let [low, high] = index.to_le_bytes();
        bytes[2 + at] = low;
        bytes[66 + at / 8] |= high << (at % 8);
    }
    for at in 0..32 {
        bytes[74 + at] = signs(block, at);
    }
    Pairs::pack(block.steps, &mut bytes[106..]);
}

pub(super) fn iq1_s(block: &Block<'_>, bytes: &mut [u8]) {
    put16(bytes, block.unit);
    for (group, &steps) in block.steps.iter().enumerate() {
        let mut word = u16::from(steps) << 12;
        for part in 0..4 {
            let (index, is_down) = nudged_point(block, 4 * group + part);
            bytes[2 + 4 * group + part] = index as u8;
            word |= index >> 8 << (3 * part) | u16::from(is_down) << 15;
        }
        put16(&mut bytes[34 + 2 * group..], word);
    }
}

pub(super) fn iq1_m(block: &Block<'_>, bytes: &mut [u8]) {
    for at in 0..32 {
        let (index, is_down) = nudged_point(block, at);
        let [low, high] = index.to_le_bytes();
        bytes[at] = low;
        bytes[32 + at / 2] |= (high | u8::from(is_down) << 3) << (at % 2 * 4);
    }
    for (quarter, steps) in block.steps.chunks(4).enumerate() {
        let mut word = block.unit >> (4 * quarter) << 12;
        for (at, &step) in steps.iter().enumerate() {
            word |= u16::from(step) << (3 * at);
        }
        put16(&mut bytes[48 + 2 * quarter..], word);
    }
}

fn put16(bytes: &mut [u8], word: u16) {
    bytes[..2].copy_from_slice(&word.to_le_bytes());
}

/// The first `N` of some signed numbers, counted from `-zero`.
fn raised<const N: usize>(numbers: &[u8], zero: u8) -> [u8; N] {
    let mut raised = [0; N];
    for (raised, number) in raised.iter_mut().zip(&numbers[..N]) {
        *raised = number.wrapping_add(zero);
    }
    raised
}

/// The place of each level in IQ4's table.
fn non_linear_codes<const N: usize>(levels: &[u8]) -> [u8; N] {
    let mut codes = [0; N];
    for entry in NON_LINEAR {
        for (code, level) in codes.iter_mut().zip(&levels[..N]) {
            *code += u8::from(level.cast_signed() > entry);
        }
    }
    codes
}

/// The index in `grid` of the magnitudes of each `LEN` levels.
fn indices<const LEN: usize, const N: usize>(grid: &Grid, levels: &[u8]) -> [u16; N] {
    let mut indices = [0; N];
    for (index, point) in indices.iter_mut().zip(levels.as_chunks::<LEN>().0) {
        *index = grid.index(&point.map(|level| level.cast_signed().unsigned_abs()));
    }
    indices
}

/// A bit for each of the `at`th eight levels that is negative.
fn signs(block: &Block<'_>, at: usize) -> u8 {
    gather(u64::from_le_bytes(block.levels.as_chunks().0[at]) >> 7)
}

/// The word that ends a sub-block of IQ2_XXS or IQ3_XXS: four times seven signs, then the scale.
fn signs_and_scale(block: &Block<'_>, group: usize) -> [u8; 4] {
    let mut word = u32::from(block.steps[group]) << 28;
    for part in 0..4 {
        word |= u32::from(signs(block, 4 * group + part) & 127) << (7 * part);
    }
    word.to_le_bytes()
}

/// The index of the `at`th eight levels of IQ1, and whether they were nudged down. A level is -8, 0
/// or 8, and one more or less.
fn nudged_point(block: &Block<'_>, at: usize) -> (u16, bool) {
    let levels = block.levels.as_chunks::<8>().0[at];
    let is_down = levels[0] % 8 == 7;
    (IQ1.index(&raised::<8>(&levels, if is_down { 9 } else { 7 })), is_down)
}

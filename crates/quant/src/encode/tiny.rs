//! The types for models that were trained to fit them: the ternary ones, and 4-bit floats.

use crate::bits::Plane;
use crate::half;

pub(crate) fn tq1_0(values: &[f32], bytes: &mut [u8]) -> bool {
    let mut fits = true;
    for (values, block) in values.as_chunks().0.iter().zip(bytes.as_chunks_mut::<54>().0) {
        let (digits, scale) = ternary(values);
        pack_digits::<32>(&digits[..160], &mut block[..32]);
        pack_digits::<16>(&digits[160..240], &mut block[32..48]);
        pack_digits::<4>(&digits[240..], &mut block[48..52]);
        block[52..].copy_from_slice(&half::narrow(scale).to_le_bytes());
        fits &= half::holds(scale);
    }
    fits
}

pub(crate) fn tq2_0(values: &[f32], bytes: &mut [u8]) -> bool {
    let mut fits = true;
    for (values, block) in values.as_chunks().0.iter().zip(bytes.as_chunks_mut::<66>().0) {
        let (digits, scale) = ternary(values);
        block.fill(0);
        Plane::<0, 2, 32>::pack(&digits, block);
        block[64..].copy_from_slice(&half::narrow(scale).to_le_bytes());
        fits &= half::holds(scale);
    }
    fits
}

pub(crate) fn mxfp4(values: &[f32], bytes: &mut [u8]) -> bool {
    /// Half way between each two magnitudes of a 4-bit float.
    const BORDERS: [f32; 7] = [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0];

    for (values, block) in values.as_chunks::<32>().0.iter().zip(bytes.as_chunks_mut::<17>().0) {
        // The largest value is scaled to between 4 and 8.
        let exponent = (largest_magnitude(values).to_bits() >> 23).saturating_sub(2);
        let stretch = f32::from_bits((254 - exponent) << 23);
        let mut codes = [0; 32];
        for (code, &value) in codes.iter_mut().zip(values) {
            for border in BORDERS {
                *code += u8::from(value.abs() * stretch > border);
            }
            *code |= u8::from(value < 0.0 && *code > 0) << 3;
        }
        block.fill(0);
        block[0] = exponent as u8;
        Plane::<0, 4, 16>::pack(&codes, &mut block[1..]);
    }
    true
}

fn largest_magnitude(values: &[f32]) -> f32 {
    // As integers, magnitudes are in the same order, and the compiler may compare many at once.
    f32::from_bits(values.iter().map(|value| value.abs().to_bits()).fold(0, u32::max))
}

/// Each value as 0, 1 or 2 for minus the scale, zero or the scale; and that scale.
fn ternary(values: &[f32; 256]) -> ([u8; 256], f32) {
    let scale = largest_magnitude(values);
    let stretch = if scale > 0.0 { 1.0 / scale } else { 0.0 };
    let mut digits = [0; 256];
    for (digit, value) in digits.iter_mut().zip(values) {
        *digit = 1 + u8::from(value * stretch >= 0.5) - u8::from(value * stretch <= -0.5);
    }
    (digits, scale)
}

/// Makes each byte a fraction of 256 with up to five digits in base three, rounded up.
fn pack_digits<const RUN: usize>(digits: &[u8], bytes: &mut [u8]) {
    let mut numbers = [0u16; RUN];
    for (row, worth) in digits.as_chunks::<RUN>().0.iter().zip([81, 27, 9, 3, 1]) {
        for (number, &digit) in numbers.iter_mut().zip(row) {
            *number += worth * u16::from(digit);
        }
    }
    for (byte, number) in bytes.iter_mut().zip(numbers) {
        *byte = (number * 256).div_ceil(243) as u8;
    }
}

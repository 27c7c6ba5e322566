//! Loops over the floating formats. The 16-bit conversions are the `half` crate's, except that x86
//! processors do whole slices of `f16` by their own instructions, to the same bits.

use std::sync::LazyLock;

use half::f16;
use multiversion::multiversion;

use crate::DType;

const SIGN: u32 = 1 << 31;

/// Applies `f` to each element, compiled for each instruction set and chosen at run time.
#[multiversion(targets("x86_64+avx512f+avx512bw+avx512vl", "x86_64+avx2"))]
pub(super) fn convert<A: Copy, B, F: Fn(A) -> B>(input: &[A], output: &mut [B], f: F) {
    for (to, &from) in output.iter_mut().zip(input) {
        *to = f(from);
    }
}

/// Whether the bits of any magnitude are in `low..high`.
#[multiversion(targets("x86_64+avx512f+avx512bw+avx512vl", "x86_64+avx2"))]
pub(super) fn any_between(values: &[f32], low: u32, high: u32) -> bool {
    values.iter().fold(u32::MAX, |least, x| least.min((x.to_bits() & !SIGN).wrapping_sub(low)))
        < high - low
}

pub(super) fn f32_to_f16_slice(input: &[f32], output: &mut [[u8; 2]]) {
    #[cfg(target_arch = "x86_64")]
    let (input, output) = super::x86::f32_to_f16(input, output);
    convert(input, output, |x| f16::from_f32(x).to_le_bytes());
}

pub(super) fn f16_to_f32_slice(input: &[[u8; 2]], output: &mut [f32]) {
    #[cfg(target_arch = "x86_64")]
    let (input, output) = super::x86::f16_to_f32(input, output);
    convert(input, output, |bytes| f16::from_le_bytes(bytes).to_f32());
}

/// Rounds towards zero and marks an inexact result in the last bit, so that a second rounding is right.
#[inline(always)]
pub(super) fn f64_to_f32_odd(x: f64) -> f32 {
    let nearest = x as f32;
    if !nearest.is_finite() || f64::from(nearest) == x {
        return nearest;
    }
    f32::from_bits((nearest.to_bits() - u32::from(f64::from(nearest).abs() > x.abs())) | 1)
}

/// The value of every byte of an 8-bit float, as the Open Compute Project's specifications define them.
pub(super) fn fp8_table(dtype: DType) -> &'static [f32; 256] {
    const TYPES: [DType; 5] =
        [DType::F8E4M3, DType::F8E5M2, DType::F8E4M3Fnuz, DType::F8E5M2Fnuz, DType::F8E8M0];
    static TABLES: LazyLock<[[f32; 256]; 5]> = LazyLock::new(|| {
        TYPES.map(|dtype| std::array::from_fn(|byte| fp8_to_f32(dtype, byte as u8)))
    });
    &TABLES[TYPES.iter().position(|&known| known == dtype).unwrap_or_default()]
}

/// The usual 8-bit float, by arithmetic that vectorises as a look in the table does not.
#[inline(always)]
pub(super) fn e4m3_to_f32(byte: u8) -> f32 {
    let (sign, code) = (u32::from(byte & 0x80) << 24, i32::from(byte & 0x7f));
    let magnitude = match code {
        0..8 => (code as f32 / 512.0).to_bits(),
        0x7f => return f32::NAN,
        // The exponent's bias goes from 7 to 127.
        _ => (code as u32 + (120 << 3)) << 20,
    };
    f32::from_bits(sign | magnitude)
}

fn fp8_to_f32(dtype: DType, byte: u8) -> f32 {
    let (mantissa_bits, bias) = match (dtype, byte) {
        (DType::F8E5M2, _) => return f16::from_bits(u16::from(byte) << 8).to_f32(),
        (DType::F8E8M0, 0xff)
        | (DType::F8E4M3, 0x7f | 0xff)
        | (DType::F8E4M3Fnuz | DType::F8E5M2Fnuz, 0x80) => {
            return f32::NAN;
        }
        (DType::F8E8M0, _) => return 2f64.powi(i32::from(byte) - 127) as f32,
        (DType::F8E4M3, _) => (3, 7),
        (DType::F8E4M3Fnuz, _) => (3, 8),
        _ => (2, 16),
    };
    let (exponent, mantissa) =
        (i32::from(byte & 0x7f) >> mantissa_bits, byte & ((1 << mantissa_bits) - 1));
    let significand = mantissa + (u8::from(exponent > 0) << mantissa_bits);
    let magnitude = f32::from(significand) * 2f32.powi(exponent.max(1) - bias - mantissa_bits);
    if byte & 0x80 == 0 { magnitude } else { -magnitude }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_f16_widens_alike_on_both_paths_and_as_in_half() {
        let halves: Vec<[u8; 2]> = (0..=u16::MAX).map(u16::to_le_bytes).collect();
        let mut dispatched = vec![0.0; halves.len()];
        f16_to_f32_slice(&halves, &mut dispatched);
        for (bits, fast) in (0..=u16::MAX).zip(dispatched) {
            assert_eq!(fast.to_bits(), f16::from_bits(bits).to_f32_const().to_bits());
            assert_eq!(fast.to_bits(), f16::from_bits(bits).to_f32().to_bits());
        }
    }

    #[test]
    fn narrowing_is_alike_on_both_paths_and_as_in_half_around_every_tie() {
        let values: Vec<f32> = (0..1u32 << 20)
            .flat_map(|high| [0, 1, 0xfff].map(|low| f32::from_bits(high << 12 | low)))
            .collect();
        let mut dispatched = vec![[0; 2]; values.len()];
        f32_to_f16_slice(&values, &mut dispatched);
        for (x, fast) in values.into_iter().zip(dispatched) {
            assert_eq!(f16::from_f32_const(x).to_le_bytes(), fast);
            assert_eq!(f16::from_f32(x).to_le_bytes(), fast);
        }
    }

    #[test]
    fn f64_is_rounded_once() {
        let just_above_a_tie = 1.0 + 2f64.powi(-11) + 2f64.powi(-40);
        assert_eq!(f16::from_f32(f64_to_f32_odd(just_above_a_tie)).to_bits(), 0x3c01);
        let just_below_a_tie = 1.0 + 3.0 * 2f64.powi(-11) - 2f64.powi(-40);
        assert_eq!(f16::from_f32(f64_to_f32_odd(just_below_a_tie)).to_bits(), 0x3c01);
    }

    #[test]
    fn e4m3_by_arithmetic_is_the_table() {
        for (byte, value) in (0..=u8::MAX).zip(fp8_table(DType::F8E4M3)) {
            assert_eq!(e4m3_to_f32(byte).to_bits(), value.to_bits(), "{byte}");
        }
    }

    #[test]
    fn fp8_types_have_their_stated_extremes() {
        for (dtype, byte, largest, smallest) in [
            (DType::F8E4M3, 0x7e, 448.0, -9),
            (DType::F8E5M2, 0x7b, 57344.0, -16),
            (DType::F8E4M3Fnuz, 0x7f, 240.0, -10),
            (DType::F8E5M2Fnuz, 0x7f, 57344.0, -17),
            (DType::F8E8M0, 0xfe, 2f32.powi(127), -126),
        ] {
            assert_eq!(
                (fp8_table(dtype)[byte], fp8_table(dtype)[1]),
                (largest, 2f32.powi(smallest)),
                "{dtype}"
            );
        }
    }
}

//! Rounding to the numbers that a code or a scale can be.
//!
//! Adding a large power of two to a float pushes its low bits out, and so rounds it to nearest even.
//! With that power taken from the float's own exponent, this gives any narrower float.

use fearless_simd::{i32x16, prelude::*};
use tensorferry_store::DType;

use super::{Codes, Format, Offset, Scale};
use crate::encode::lanes::{Lanes, splat};

const EXPONENT: i32 = 0xff << 23;
/// Adding this to a float rounds it to an integer.
const ROUNDER: f32 = 12_582_912.0;
/// No scale is smaller, so that no loader divides by zero.
const LEAST_SCALE: f32 = 1e-30;

/// A binary float with fewer bits than `f32`.
#[derive(Clone, Copy)]
pub(super) struct Minifloat {
    mantissa_bits: i32,
    /// The least normal number.
    least_normal: f32,
    pub(super) largest: f32,
}

impl Minifloat {
    pub(super) const E4M3: Self =
        Self { mantissa_bits: 3, least_normal: 1.0 / 64.0, largest: 448.0 };
    const E2M1: Self = Self { mantissa_bits: 1, least_normal: 1.0, largest: 6.0 };
    const F16: Self = Self { mantissa_bits: 10, least_normal: 1.0 / 16384.0, largest: 65504.0 };
    // Beyond these bounds the search's squares would overflow, and no weight is there.
    const BF16: Self = Self { mantissa_bits: 7, least_normal: LEAST_SCALE, largest: 1e15 };
    const F32: Self = Self { mantissa_bits: 22, ..Self::BF16 };

    /// The power of two that rounds each magnitude when it is added.
    #[inline(always)]
    fn rounder<S: Simd>(self, magnitudes: Lanes<S>) -> Lanes<S> {
        let exponents = magnitudes.max(self.least_normal).bitcast::<i32x16<S>>() & EXPONENT;
        (exponents + ((23 - self.mantissa_bits) << 23)).bitcast()
    }

    /// The nearest numbers, or the largest.
    #[inline(always)]
    pub(super) fn round<S: Simd>(self, values: Lanes<S>) -> Lanes<S> {
        let magnitudes = values.abs().min(self.largest);
        let rounder = self.rounder(magnitudes);
        (magnitudes + rounder - rounder).copysign(values)
    }

    /// The bits of the nearest numbers, with the sign in `sign_bit`.
    #[inline(always)]
    pub(super) fn encode<S: Simd>(self, values: Lanes<S>, sign_bit: i32) -> i32x16<S> {
        let magnitudes = values.abs().min(self.largest);
        let rounder = self.rounder(magnitudes).bitcast::<i32x16<S>>();
        // The count of steps includes the leading one, which carries into the exponent.
        let steps = (magnitudes + rounder.bitcast::<Lanes<S>>()).bitcast::<i32x16<S>>() - rounder;
        let least = self.least_normal.to_bits().cast_signed() + ((23 - self.mantissa_bits) << 23);
        let exponents = (rounder - least) >> (23 - self.mantissa_bits).cast_unsigned();
        (steps + exponents) | ((values.bitcast::<i32x16<S>>() >> 31) & sign_bit)
    }

    fn least(self) -> f32 {
        self.least_normal / (1 << self.mantissa_bits) as f32
    }
}

/// The numbers that a format's codes, scales and offsets can be.
#[derive(Clone, Copy)]
pub(super) struct Grid {
    pub(super) format: Format,
    /// The least and the greatest code's value.
    pub(super) bottom: f32,
    pub(super) top: f32,
    /// The codes' type, unless they are integers.
    pub(super) floats: Option<Minifloat>,
    scales: Minifloat,
    /// What a stored scale is multiplied by.
    pub(super) unit: f32,
}

impl Grid {
    pub(super) fn new(format: Format, unit: f32) -> Self {
        let floats = match format.codes {
            Codes::Fp8 => Some(Minifloat::E4M3),
            Codes::Fp4 => Some(Minifloat::E2M1),
            Codes::Integer(_) | Codes::I8 => None,
        };
        let levels = (1 << format.bits()) as f32;
        let (bottom, top) = match (floats, format.offset) {
            (Some(floats), _) => (-floats.largest, floats.largest),
            (None, Offset::None) => (-levels / 2.0, levels / 2.0 - 1.0),
            (None, _) => (0.0, levels - 1.0),
        };
        let scales = match format.scale {
            Scale::Float(DType::F16) => Minifloat::F16,
            Scale::Float(DType::BF16) | Scale::PowerOfTwo => Minifloat::BF16,
            Scale::Float(_) => Minifloat::F32,
            Scale::Fp8 => Minifloat::E4M3,
        };
        Self { format, bottom, top, floats, scales, unit }
    }

    /// The largest magnitude that the format can hold.
    pub(super) fn range(self) -> f32 {
        let codes = if self.format.offset == Offset::Bias { 1.0 } else { self.top };
        codes * self.scales.largest * self.unit
    }

    /// The values of the codes that are nearest to `steps`.
    #[inline(always)]
    pub(super) fn round<S: Simd>(self, steps: Lanes<S>) -> Lanes<S> {
        match self.floats {
            Some(floats) => floats.round(steps),
            None => self.round_to_integers(steps),
        }
    }

    #[inline(always)]
    pub(super) fn round_to_integers<S: Simd>(self, steps: Lanes<S>) -> Lanes<S> {
        steps.max(self.bottom).min(self.top) + ROUNDER - ROUNDER
    }

    /// The bytes of the codes that are nearest to `steps`.
    #[inline(always)]
    pub(super) fn encode<S: Simd>(self, steps: Lanes<S>) -> i32x16<S> {
        let integers = |zero: f32| {
            let shifted = steps.max(self.bottom).min(self.top) + (ROUNDER + zero);
            shifted.bitcast::<i32x16<S>>() & 0xff
        };
        match self.format.codes {
            Codes::Fp8 => Minifloat::E4M3.encode(steps, 0x80),
            Codes::Fp4 => Minifloat::E2M1.encode(steps, 0x08),
            Codes::Integer(_) => integers(-self.bottom),
            Codes::I8 => integers(0.0),
        }
    }

    /// The scale and offset with which the codes just reach from `low` to `high`.
    #[inline(always)]
    pub(super) fn spanning<S: Simd>(self, low: Lanes<S>, high: Lanes<S>) -> (Lanes<S>, Lanes<S>) {
        let zero = splat(low.simd, 0.0);
        match self.format.offset {
            Offset::Bias => ((high - low) / self.top, low),
            Offset::ZeroPoint => ((high.max(0.0) - low.min(0.0)) / self.top, low.min(0.0)),
            Offset::None => {
                // Half a step beyond the last integer is no further from it than any value may be.
                let slack = if self.floats.is_none() { 0.5 } else { 0.0 };
                ((high / (self.top + slack)).max(low / (self.bottom - slack)), zero)
            }
        }
    }

    /// The nearest scale and offset that can be stored. A power of two is rounded up, as the one
    /// below would clip.
    #[inline(always)]
    pub(super) fn storable<S: Simd>(
        self,
        (scale, offset): (Lanes<S>, Lanes<S>),
    ) -> (Lanes<S>, Lanes<S>) {
        let in_units = (scale / self.unit).max(self.scales.least().max(LEAST_SCALE));
        let stored = match self.format.scale {
            Scale::PowerOfTwo => {
                ((in_units.bitcast::<i32x16<S>>() + ((1 << 23) - 1)) & EXPONENT).bitcast()
            }
            _ => self.scales.round(in_units),
        };
        let scale = stored * self.unit;
        match self.format.offset {
            Offset::None => (scale, splat(scale.simd, 0.0)),
            // Adding zero makes a negative zero positive, on which processors' minimums differ.
            Offset::Bias => (scale, self.scales.round(offset) + 0.0),
            Offset::ZeroPoint => (scale, -scale * self.round_to_integers(-offset / scale).max(1.0)),
        }
    }
}

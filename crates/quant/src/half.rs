//! The f16 scales of a block, one at a time and without branches.

/// The little-endian f16 at the start of `bytes`.
#[inline(always)]
pub(crate) fn read(bytes: &[u8]) -> f32 {
    widen(u16::from_le_bytes([bytes[0], bytes[1]]))
}

#[inline(always)]
pub(crate) fn widen(half: u16) -> f32 {
    let magnitude = u32::from(half & 0x7fff) << 13;
    let bits = match magnitude >> 23 {
        // A subnormal is read as if it had a leading one, which is then taken away.
        0 => (f32::from_bits(magnitude + SMALLEST_NORMAL) - f32::from_bits(SMALLEST_NORMAL))
            .to_bits(),
        31 => magnitude | EXPONENT,
        _ => magnitude + SMALLEST_NORMAL - (1 << 23),
    };
    f32::from_bits(bits | u32::from(half >> 15) << 31)
}

/// Rounds to nearest even. NaN becomes infinite.
#[inline(always)]
pub(crate) fn narrow(value: f32) -> u16 {
    let magnitude = value.abs().to_bits().min(65536f32.to_bits());
    let power = (magnitude & EXPONENT).max(SMALLEST_NORMAL);
    // This number's last place is worth the f16's, so adding it rounds, and leaves the significand there.
    let anchor = power + (13 << 23);
    let significand = (f32::from_bits(magnitude) + f32::from_bits(anchor)).to_bits() - anchor;
    ((((power - SMALLEST_NORMAL) >> 13) + significand) | value.to_bits() >> 31 << 15) as u16
}

/// Whether `value` is finite as an f16.
#[inline(always)]
pub(crate) fn holds(value: f32) -> bool {
    value.abs() < 65520.0
}

/// The nearest f16, or else `value` itself if that is not finite.
#[inline(always)]
pub(crate) fn round(value: f32) -> f32 {
    if holds(value) { widen(narrow(value)) } else { value }
}

const EXPONENT: u32 = 0xff << 23;
/// 2⁻¹⁴, as an f32's bits.
const SMALLEST_NORMAL: u32 = (127 - 14) << 23;

#[cfg(test)]
mod tests {
    use ::half::f16;

    use super::*;

    #[test]
    fn every_value_and_every_tie_converts_as_in_the_half_crate() {
        for bits in 0..=u16::MAX {
            let value = f16::from_bits(bits).to_f32();
            if value.is_nan() {
                assert!(widen(bits).is_nan());
                continue;
            }
            assert_eq!(widen(bits).to_bits(), value.to_bits());
            let tie = value.midpoint(widen(bits + 1).clamp(-65536.0, 65536.0));
            for x in
                [value, tie.next_down(), tie, tie.next_up()].into_iter().filter(|x| !x.is_nan())
            {
                assert_eq!(narrow(x), f16::from_f32(x).to_bits(), "{x}");
                assert_eq!(holds(x), f16::from_f32(x).is_finite(), "{x}");
            }
        }
    }
}

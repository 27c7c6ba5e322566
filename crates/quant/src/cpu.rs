//! The choice of instruction set.

use fearless_simd::Level;

/// The best that this processor has.
#[cfg(not(test))]
pub(crate) fn level() -> Level {
    Level::new()
}

#[cfg(test)]
pub(crate) use tests::level;

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use tensorferry_store::{DType, Tensor};

    use super::Level;
    use crate::scaled::{Block, Codes, Format, Offset, Scale, quantise};
    use crate::{ENCODABLE, Importance, encode_weighted};

    thread_local!(static LEVEL: Cell<Level> = Cell::new(Level::new()));

    pub(crate) fn level() -> Level {
        LEVEL.get()
    }

    fn supported() -> Vec<Level> {
        let best = Level::new();
        #[cfg(any(target_arch = "x86", target_arch = "x86_64"))]
        let between = [best.as_sse4_2().map(Level::Sse4_2), best.as_avx2().map(Level::Avx2)];
        #[cfg(not(any(target_arch = "x86", target_arch = "x86_64")))]
        let between = [None];
        between.into_iter().flatten().chain([best]).collect()
    }

    /// Holds every instruction set to the baseline's result.
    fn assert_alike<T: PartialEq>(what: impl std::fmt::Display, run: impl Fn() -> T) {
        LEVEL.set(Level::baseline());
        let expected = run();
        for level in supported() {
            LEVEL.set(level);
            assert!(run() == expected, "{what} differs on {level:?}");
        }
    }

    /// Three super-blocks, each of its own magnitude, with many ties and zeros.
    fn weights() -> impl Strategy<Value = Vec<f32>> {
        let value =
            prop_oneof![-1f32..1.0, (-8i8..=8).prop_map(|n| f32::from(n) / 8.0), Just(-0.0)];
        let block = (vec(value, 256), prop_oneof![-12..4, -140..24]).prop_map(|(values, power)| {
            values.iter().map(|x| x * (power as f32).exp2()).collect::<Vec<_>>()
        });
        vec(block, 3).prop_map(|blocks| blocks.concat())
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 2,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn every_instruction_set_searches_alike(values in weights(), powers in vec(-30i8..0, 256)) {
            let tensor = Tensor::from_vec(values, &[3, 256]).unwrap();
            let energies: Vec<_> = powers.iter().map(|&power| f32::from(power).exp2()).collect();
            let importance = Importance::new(energies, 256);
            for &dtype in ENCODABLE {
                let encoded = encode_weighted(&tensor, dtype, &importance).unwrap();
                assert_alike(dtype, || encoded.to_bytes().unwrap());
            }
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 16,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn every_instruction_set_encodes_alike(values in weights()) {
            let tensor = Tensor::from_vec(values, &[3, 256]).unwrap();
            for &dtype in ENCODABLE.iter().filter(|dtype| !dtype.name().starts_with("iq")) {
                let bytes = tensor.cast(dtype).unwrap().bitcast(DType::U8).unwrap();
                assert_alike(dtype, || bytes.to_vec::<u8>().ok());
            }
        }

        #[test]
        fn every_instruction_set_scales_alike(values in weights(), powers in vec(-20i8..0, 256)) {
            let tensor = Tensor::from_vec(values, &[3, 256]).unwrap();
            let energies: Vec<_> = powers.iter().map(|&power| f32::from(power).exp2()).collect();
            let importance = Importance::new(energies, 256);
            let integers = |offset| Format { codes: Codes::Integer(4), block: Block::Group(64), scale: Scale::Float(DType::BF16), offset };
            let floats = [Format::NVFP4, Format::MXFP4, Format::MXFP8, Format::fp8(Block::Row, DType::F32)];
            for format in [Offset::None, Offset::Bias, Offset::ZeroPoint].map(integers).into_iter().chain(floats) {
                assert_alike(format_args!("{format:?}"), || {
                    let all = quantise(&tensor, format, Some(&importance), None).unwrap();
                    let parts = [all.codes, all.scales].into_iter().chain(all.offsets);
                    parts.map(|part| part.to_bytes().ok()).collect::<Vec<_>>()
                });
            }
        }

        #[test]
        fn every_instruction_set_decodes_any_bytes_alike(bytes in vec(any::<u8>(), 3 * 292)) {
            for dtype in (0..64).filter_map(crate::from_ggml_type).filter(|dtype| dtype.is_quantised()) {
                let blocks = bytes[..3 * dtype.block_bytes()].to_vec();
                let tensor = Tensor::from_bytes(blocks, dtype, &[3 * dtype.block_len()]).unwrap();
                let bits = |x: f32| (!x.is_nan()).then_some(x.to_bits());
                assert_alike(dtype, || Some(tensor.to_vec().ok()?.into_iter().map(bits).collect::<Vec<_>>()));
            }
        }
    }
}

//! f16 conversion by the F16C instructions. Each function returns the elements that it left undone: the
//! last few, or all of them on a processor without F16C.
#![allow(unsafe_code, reason = "calling code for an instruction set that was detected at run time")]

use std::arch::x86_64::{_MM_FROUND_TO_NEAREST_INT, _mm256_cvtph_ps, _mm256_cvtps_ph};

use bytemuck::cast;

fn detected() -> bool {
    is_x86_feature_detected!("avx") && is_x86_feature_detected!("f16c")
}

pub(super) fn f32_to_f16<'a>(
    input: &'a [f32],
    output: &'a mut [[u8; 2]],
) -> (&'a [f32], &'a mut [[u8; 2]]) {
    #[target_feature(enable = "avx,f16c")]
    fn narrow(input: &[[f32; 8]], output: &mut [[[u8; 2]; 8]]) {
        for (to, &from) in output.iter_mut().zip(input) {
            *to = cast(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(cast(from)));
        }
    }

    if !detected() {
        return (input, output);
    }
    let (input, output) = (input.as_chunks(), output.as_chunks_mut());
    // SAFETY: AVX and F16C were detected above.
    unsafe { narrow(input.0, output.0) };
    (input.1, output.1)
}

pub(super) fn f16_to_f32<'a>(
    input: &'a [[u8; 2]],
    output: &'a mut [f32],
) -> (&'a [[u8; 2]], &'a mut [f32]) {
    #[target_feature(enable = "avx,f16c")]
    fn widen(input: &[[[u8; 2]; 8]], output: &mut [[f32; 8]]) {
        for (to, &from) in output.iter_mut().zip(input) {
            *to = cast(_mm256_cvtph_ps(cast(from)));
        }
    }

    if !detected() {
        return (input, output);
    }
    let (input, output) = (input.as_chunks(), output.as_chunks_mut());
    // SAFETY: AVX and F16C were detected above.
    unsafe { widen(input.0, output.0) };
    (input.1, output.1)
}

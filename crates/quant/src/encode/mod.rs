//! Encoders, which give the bits that llama-quantize gives without an importance matrix.
//!
//! Those bits depend on the rounding of every sum, so no sum may be reordered and no multiplication fused
//! with an addition. The work is therefore spread across blocks, never along one: sixteen blocks are
//! encoded at once, each in a SIMD lane of its own.
//!
//! The searches for the K-quants' scales are Iwan Kawrakow's.

mod affine;
mod centred;
mod k_quants;
pub(crate) mod lanes;
mod small;
mod tiny;

pub(crate) use self::{k_quants::*, small::*, tiny::*};
pub(crate) use crate::weighted::{iq3_s, iq4_nl, iq4_xs};

/// Defines each encoder of whole blocks from the body that encodes one batch of them, compiled for each
/// instruction set. The last batch is padded with zeros, for which `$blocks` has no room.
macro_rules! encoders {
    ($(fn $name:ident($simd:ident, $values:ident: [f32; $len:literal],
        $blocks:ident: [[u8; $bytes:literal]; $count:literal]) -> bool $body:block)*) => {$(
        pub(crate) fn $name(values: &[f32], bytes: &mut [u8]) -> bool {
            let batches = values.chunks($len).zip(bytes.as_chunks_mut::<$bytes>().0.chunks_mut($count));
            fearless_simd::dispatch!(crate::cpu::level(), $simd => {
                let mut fits = true;
                for (values, $blocks) in batches {
                    let $values = match values.first_chunk::<$len>() {
                        Some(whole) => whole,
                        None => &super::padded(values),
                    };
                    fits &= $body;
                }
                fits
            })
        }
    )*};
}
use encoders;

fn padded<const N: usize>(values: &[f32]) -> [f32; N] {
    let mut batch = [0.0; N];
    batch[..values.len()].copy_from_slice(values);
    batch
}

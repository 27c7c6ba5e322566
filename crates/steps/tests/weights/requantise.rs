//! Changed weights, stored as their base has them.

use serde_json::json;
use tensorferry_quant::scaled::Format;
use tensorferry_steps::schemes::{comfyui, mlx};
use tensorferry_steps::{dequantize, keeping_scheme};
use tensorferry_store::DType::*;
use tensorferry_store::{Flaw, Model, Result, Tensor, TensorStore};

use crate::quantised::samples;
use crate::{assert_refused, flaws, floats, model, noise, values};

/// The samples that can be written, and the schemes that there is a packer for.
fn bases() -> Vec<Model> {
    let weight = noise(F32, &[32, 256]);
    let with = |config, tensors: Result<Vec<(String, Tensor)>>| {
        let tensors = tensors.unwrap();
        let mut named: Vec<_> = tensors.iter().map(|(name, it)| (&**name, it.clone())).collect();
        named.push(("norm.weight", noise(F32, &[64])));
        model(config, &named)
    };
    let mut bases = samples();
    bases.retain(|it| it.get("a.weight.absmax").is_none());
    for format in [mlx::affine(3, 32, BF16), Format::MXFP4, Format::NVFP4] {
        bases.push(with(
            json!({"quantization": mlx::settings(format)}),
            mlx::pack("a.", &weight, format, None),
        ));
    }
    for (format, rotated) in [
        (comfyui::FP8, None),
        (comfyui::INT8, Some(64)),
        (Format::NVFP4, None),
        (Format::MXFP8, None),
    ] {
        bases.push(with(json!({}), comfyui::pack("a.", &weight, format, rotated, None)));
    }
    bases
}

/// `base` with its first weight as `change` makes it from the old one.
fn changed(base: &Model, change: impl Fn(&Tensor) -> Tensor) -> Result<Model> {
    keeping_scheme(base, |mut plain| {
        let name = plain.names().next().unwrap().to_owned();
        plain.set(&name, change(&plain.tensor(&name)?), BF16);
        Ok(plain)
    })
}

#[test]
fn a_changed_weight_is_stored_as_it_was() {
    for base in bases() {
        let new = |old: &Tensor| noise(F32, old.shape()).affine(0.5, 0.1).unwrap();
        let result = changed(&base, new).unwrap();
        let config = base.config().unwrap();
        assert_eq!(result.config().unwrap(), config);
        let forms = |it: &Model| {
            Vec::from_iter(
                it.tensors
                    .iter()
                    .map(|(name, it)| (name.to_owned(), it.dtype(), it.shape().to_vec())),
            )
        };
        assert_eq!(forms(&result), forms(&base));
        assert_eq!(
            result.tensor("norm.weight").unwrap().identity(),
            base.tensor("norm.weight").unwrap().identity()
        );

        let plain = dequantize(result).unwrap();
        let (name, tensor) = plain.tensors.iter().next().unwrap();
        let (found, wanted) = (values(&plain, name), new(tensor).to_vec::<f32>().unwrap());
        let worst = found.iter().zip(wanted).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max);
        assert!(worst < 0.16, "{config:?}: off by {worst}");
    }
}

#[test]
fn a_change_that_rounding_undoes_is_a_flaw() {
    let base = bases().into_iter().find(|it| it.get("a.biases").is_some()).unwrap();
    for (size, expected) in [(0.002, &[(Flaw::Inexact, "change-lost")][..]), (0.5, &[])] {
        let nudge = |old: &Tensor| {
            let wave = |at: usize| size * ((at * at * at) as f32).cos();
            let values = old
                .to_vec::<f32>()
                .unwrap()
                .into_iter()
                .enumerate()
                .map(|(at, it)| it + wave(at % 250));
            floats(&values.collect::<Vec<_>>(), old.shape())
        };
        assert_eq!(flaws(&changed(&base, nudge).unwrap()), expected);
    }
}

#[test]
fn what_cannot_be_stored_again_is_refused() {
    let four_bit = samples().into_iter().find(|it| it.get("a.weight.absmax").is_some()).unwrap();
    assert_refused(changed(&four_bit, |old| noise(F32, old.shape())), "bitsandbytes");
    assert_refused(changed(&bases()[2], |_| noise(F32, &[24, 12])), "shape has changed");
}

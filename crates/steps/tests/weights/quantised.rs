use serde_json::json;
use tensorferry_steps::{dequantize, dequantize_keeping_codes, quantisation};
use tensorferry_store::DType::*;
use tensorferry_store::{DType, Folder, Model, Tensor, TensorStore};

use crate::{assert_refused, floats, model, model_with, names, noise, values};

fn quantised(settings: serde_json::Value, tensors: &[(&str, Tensor)]) -> Model {
    let plain = [("norm.weight", noise(F32, &[64]))];
    model(json!({"quantization_config": settings}), &[tensors, &plain].concat())
}

fn bytes(bytes: &[u8], dtype: DType, shape: &[usize]) -> Tensor {
    Tensor::from_bytes(bytes.to_vec(), dtype, shape).unwrap()
}

fn words(words: &[u32], shape: &[usize]) -> Tensor {
    Tensor::from_vec(words.iter().map(|word| word.cast_signed()).collect(), shape).unwrap()
}

/// A model of each scheme, with shapes that no block divides where the scheme allows that.
pub(crate) fn samples() -> Vec<Model> {
    let state = br#"{"blocksize": 8, "shape": [5, 7], "nested_blocksize": 2, "nested_offset": 1}"#;
    let ints = json!({"num_bits": 3, "strategy": "group", "group_size": 5, "symmetric": false});
    let groups = Tensor::from_vec((0..32).map(|at| at % 2).collect::<Vec<i32>>(), &[32]).unwrap();
    vec![
        quantised(
            json!({"quant_method": "fp8", "weight_block_size": [4, 3]}),
            &[("a", noise(F8E4M3, &[2, 9, 11])), ("a_scale_inv", noise(F32, &[2, 3, 4]))],
        ),
        quantised(
            json!({"quant_method": "gptq", "bits": 3, "group_size": 16, "desc_act": true}),
            &[
                ("a.qweight", noise(I32, &[3, 32])),
                ("a.qzeros", noise(I32, &[2, 3])),
                ("a.scales", noise(F16, &[2, 32])),
                ("a.g_idx", groups),
            ],
        ),
        quantised(
            json!({"quant_method": "awq", "group_size": 4}),
            &[
                ("a.qweight", noise(I32, &[12, 2])),
                ("a.qzeros", noise(I32, &[3, 2])),
                ("a.scales", noise(F16, &[3, 16])),
            ],
        ),
        quantised(
            json!({"quant_method": "compressed-tensors", "config_groups": {"g": {"weights": ints}}}),
            &[
                ("a.weight_packed", noise(I32, &[13, 2])),
                ("a.weight_shape", Tensor::from_vec(vec![13i64, 19], &[2]).unwrap()),
                ("a.weight_scale", noise(BF16, &[13, 4])),
                ("a.weight_zero_point", noise(I32, &[2, 4])),
            ],
        ),
        quantised(
            json!({"quant_method": "bitsandbytes"}),
            &[
                ("a.weight", noise(U8, &[18, 1])),
                ("a.weight.absmax", noise(U8, &[5])),
                ("a.weight.quant_map", noise(F32, &[16])),
                ("a.weight.nested_absmax", noise(F32, &[3])),
                ("a.weight.nested_quant_map", noise(F32, &[256])),
                ("a.weight.quant_state.bitsandbytes__nf4", bytes(state, U8, &[state.len()])),
            ],
        ),
        quantised(
            json!({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}),
            &[
                ("a.weight", noise(U8, &[3, 16])),
                ("a.weight_scale", noise(F8E4M3, &[3, 2])),
                ("a.weight_scale_2", noise(F32, &[])),
                ("a.pre_quant_scale", noise(F32, &[32]).affine(0.25, 1.0).unwrap()),
            ],
        ),
        quantised(
            json!({"quant_method": "mxfp4"}),
            &[("a_blocks", noise(U8, &[2, 3, 2, 16])), ("a_scales", noise(U8, &[2, 3, 2]))],
        ),
    ]
}

/// 1.0 as E4M3.
const ONE: u8 = 0x38;

#[test]
fn a_block_has_the_configs_size_and_the_last_is_short() {
    let packed = quantised(
        json!({"quant_method": "fp8", "weight_block_size": [1, 3]}),
        &[
            ("a.weight", bytes(&[ONE; 4], F8E4M3, &[1, 4])),
            ("a.weight_scale_inv", floats(&[2.0, 5.0], &[1, 2])),
            ("a.input_scale", floats(&[9.0], &[])),
        ],
    );
    assert_eq!(quantisation(&packed).unwrap().unwrap(), "fp8");
    let plain = dequantize(packed).unwrap();
    assert_eq!(values(&plain, "a.weight"), [2.0, 2.0, 2.0, 5.0]);
    assert_eq!(names(&plain), ["a.weight", "norm.weight"]);
    assert_eq!(plain.config().unwrap().unwrap(), &json!({}));
    assert_eq!(plain.trace(&["a.weight"]).sources, ["a.weight", "a.weight_scale_inv"]);
    assert!(plain.notices.iter().any(|notice| notice.message.contains("a.input_scale")));
}

#[test]
fn fp8_without_a_config_is_quantised_only_if_it_has_scales() {
    let codes = ("a.weight", bytes(&[ONE; 4], F8E4M3, &[2, 2]));
    assert_eq!(quantisation(&model(json!({}), std::slice::from_ref(&codes))).unwrap(), None);
    let scaled = model(json!({}), &[codes, ("a.weight_scale", floats(&[2.0, 3.0], &[2]))]);
    assert_eq!(values(&dequantize(scaled).unwrap(), "a.weight"), [2.0, 2.0, 3.0, 3.0]);
}

#[test]
fn a_zero_point_of_nought_gives_back_what_it_borrowed_in_gptqs_first_format() {
    let zeros = 0x7654_3210_u32;
    for (format, stored) in [("gptq", zeros - 0x1111_1111), ("gptq_v2", zeros)] {
        let packed = model_with(
            "quantize_config.json",
            &json!({"bits": 4, "group_size": -1, "checkpoint_format": format}),
            &[
                ("a.qweight", words(&[0; 8], &[1, 8])),
                ("a.qzeros", words(&[stored], &[1, 1])),
                ("a.scales", floats(&[-1.0; 8], &[1, 8])),
            ],
        );
        let plain = dequantize(packed).unwrap();
        let first_column: Vec<_> = values(&plain, "a.weight").into_iter().step_by(8).collect();
        assert_eq!(first_column, [0.0, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0]);
        assert!(plain.files.list("").unwrap().is_empty());
    }
}

#[test]
fn awq_has_its_even_outputs_first() {
    let packed = quantised(
        json!({"quant_method": "awq", "version": "GEMM", "group_size": 1}),
        &[
            ("a.qweight", words(&[0x7531_6420], &[1, 1])),
            ("a.qzeros", words(&[0], &[1, 1])),
            ("a.scales", floats(&[1.0; 8], &[1, 8])),
        ],
    );
    let weight = values(&dequantize(packed).unwrap(), "a.weight");
    assert_eq!(weight, [0.0, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0]);
}

#[test]
fn any_lost_tensor_is_an_error() {
    for sample in samples() {
        for lost in names(&sample) {
            if lost != "norm.weight" && lost != "a.pre_quant_scale" {
                let mut damaged = sample.clone();
                damaged.tensors.remove(lost);
                assert!(dequantize(damaged.clone()).is_err(), "{lost}");
                assert!(dequantize_keeping_codes(damaged, true).is_err(), "{lost}");
            }
        }
    }
}

#[test]
fn unknown_schemes_and_settings_are_refused_by_name() {
    let rotated = json!({"config_groups": {"u": {"apply": [{"location": "input"}]}}});
    for (settings, cause) in [
        (json!({"quant_method": "hqq"}), "`hqq`"),
        (json!({"quant_method": "gptq", "checkpoint_format": "marlin"}), "marlin"),
        (json!({"quant_method": "gptq", "bits": 5}), "`bits` = 5"),
        (json!({"quant_method": "awq", "version": "gemv_fast"}), "gemv_fast"),
        (json!({"quant_method": "modelopt", "quant_algo": "NVFP4_SVD"}), "NVFP4_SVD"),
        (json!({"quant_method": "compressed-tensors", "format": "marlin-24"}), "marlin-24"),
        (json!({"quant_method": "compressed-tensors", "transform_config": rotated}), "`location`"),
    ] {
        assert_refused(dequantize(quantised(settings, &[])), cause);
    }
}

#[test]
fn mxfp4_can_stay_packed() {
    let packed = samples().pop().unwrap();
    let kept = dequantize_keeping_codes(packed.clone(), true).unwrap();
    assert_eq!(names(&kept), names(&packed));
    assert_eq!(quantisation(&kept).unwrap(), None);
    assert_eq!(dequantize(packed).unwrap().tensors.tensor("a").unwrap().shape(), [2, 64, 3]);
}

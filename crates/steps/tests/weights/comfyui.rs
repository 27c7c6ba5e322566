//! ComfyUI's markers, and layers whose values can be worked out by hand.

use serde_json::{Value as Json, json};
use tensorferry_quant::scaled::Format;
use tensorferry_steps::schemes::comfyui::{self, PREFIXES};
use tensorferry_steps::{dequantize, quantisation};
use tensorferry_store::DType::*;
use tensorferry_store::{DType, Flaw, Model, Tensor, TensorStore};

use crate::{assert_refused, flaws, floats, model, names, noise, values};

const HEADER: &str = "_quantization_metadata";

fn bytes(bytes: &[u8], dtype: DType, shape: &[usize]) -> Tensor {
    Tensor::from_bytes(bytes.to_vec(), dtype, shape).unwrap()
}

fn text(text: &str) -> Tensor {
    bytes(text.as_bytes(), U8, &[text.len()])
}

/// The layer `a`, of one row, with a scale of 2.
fn layer(marker: Json, codes: &[u8], dtype: DType) -> Model {
    let tensors = [
        ("a.weight", bytes(codes, dtype, &[1, codes.len()])),
        ("a.weight_scale", floats(&[2.0], &[])),
        ("a.comfy_quant", text(&marker.to_string())),
    ];
    model(json!({}), &tensors)
}

fn int8(mut marker: Json) -> Model {
    marker["format"] = json!("int8_tensorwise");
    layer(marker, &[1, 0, 0, 0], I8)
}

#[test]
fn convrot_is_read_at_either_level_and_only_where_comfyui_has_it() {
    let rotation = json!({"convrot": true, "convrot_groupsize": 4});
    for marker in [rotation.clone(), json!({"params": rotation})] {
        assert_eq!(values(&dequantize(int8(marker)).unwrap(), "a.weight"), [1.0, 1.0, 1.0, -1.0]);
    }
    let plain = dequantize(int8(json!({"convrot": false, "convrot_groupsize": 4}))).unwrap();
    assert_eq!(values(&plain, "a.weight"), [2.0, 0.0, 0.0, 0.0]);

    assert_refused(dequantize(int8(json!({"convrot": 1}))), "`convrot` = 1");
    let size = json!({"convrot": true, "convrot_groupsize": "4"});
    assert_refused(dequantize(int8(size)), "`convrot_groupsize`");
    let fp8 = json!({"format": "float8_e4m3fn", "convrot": true});
    assert_refused(dequantize(layer(fp8, &[0; 4], F8E4M3)), "`convrot` = true");
}

#[test]
fn four_bit_integers_are_signed_with_the_low_nibble_first() {
    let marker = json!({"format": "convrot_w4a4", "convrot_groupsize": 4, "linear_dtype": "int8"});
    // The codes are -1, 2, 0 and 0.
    let plain = dequantize(layer(marker, &[0x2f, 0], I8)).unwrap();
    assert_eq!(values(&plain, "a.weight"), [1.0, 1.0, -3.0, 3.0]);
    assert_eq!(flaws(&plain), []);
}

#[test]
fn what_a_marker_says_is_known_or_refused_by_name() {
    for format in ["asym_w4a8_int8", "w6a8_int8", "awq_w4a16"] {
        assert_refused(dequantize(layer(json!({"format": format}), &[0; 4], I8)), format);
    }
    assert_refused(dequantize(layer(json!({"per_row": true}), &[0; 4], I8)), "no `format`");
    assert_refused(dequantize(layer(json!({"format": "nvfp4"}), &[0; 4], I8)), "marked as nvfp4");

    let plain = dequantize(int8(json!({"params": {"shuffle": 3}}))).unwrap();
    assert_eq!(flaws(&plain), [(Flaw::Inexact, "unknown-settings")]);
    assert!(plain.notices.iter().any(|notice| notice.message.contains("shuffle")));
}

#[test]
fn the_header_wins_under_any_prefix_and_is_then_removed() {
    for prefix in PREFIXES {
        let name = |last: &str| format!("{prefix}a.{last}");
        let [weight, scale, marker] = ["weight", "weight_scale", "comfy_quant"].map(name);
        let tensors = [
            (&*weight, bytes(&[3], I8, &[1, 1])),
            (&*scale, floats(&[2.0], &[])),
            (&*marker, text(r#"{"format": "nvfp4"}"#)),
        ];
        let mut packed = model(json!({}), &tensors);
        let header = json!({"layers": {"a": {"format": "int8_tensorwise"}}});
        packed.tensors.metadata_mut().insert(HEADER, header.to_string());
        let plain = dequantize(packed).unwrap();
        assert_eq!((names(&plain), values(&plain, &weight)), (vec![&*weight], vec![6.0]));
        assert!(plain.metadata().is_empty());
    }
}

#[test]
fn a_damaged_record_is_refused() {
    for (header, cause) in [("{", "not JSON"), ("[]", "no `layers`")] {
        let mut packed = int8(json!({}));
        packed.tensors.metadata_mut().insert(HEADER, header);
        assert_refused(dequantize(packed), cause);
    }
}

#[test]
fn the_older_form_scales_any_float_and_casts_the_rest() {
    // This is 2 in FP8.
    let two = || bytes(&[0x40], F8E4M3, &[1, 1]);
    let tensors = [
        ("scaled_fp8", bytes(&[0, 0], F8E4M3, &[2])),
        ("a.weight", two()),
        ("a.scale_weight", floats(&[3.0], &[])),
        ("a.scale_input", floats(&[1.0], &[])),
        ("b.weight", floats(&[2.0], &[1, 1])),
        ("b.scale_weight", floats(&[5.0], &[])),
        ("c.scale_shift_table", two()),
    ];
    let plain = dequantize(model(json!({}), &tensors)).unwrap();
    assert_eq!(names(&plain), ["a.weight", "b.weight", "c.scale_shift_table"]);
    let all: Vec<f32> = names(&plain).iter().flat_map(|name| values(&plain, name)).collect();
    assert_eq!(all, [6.0, 10.0, 2.0]);
}

#[test]
fn each_format_comes_back_within_its_error() {
    let weight = noise(F32, &[160, 256]);
    let original: Vec<f32> = weight.to_vec().unwrap();
    for (format, rotated, named, most_error) in [
        (comfyui::FP8, None, "float8_e4m3fn", 0.04),
        (comfyui::INT8, None, "int8_tensorwise", 0.005),
        (comfyui::INT8, Some(256), "int8_tensorwise with convrot", 0.03),
        (Format::MXFP8, None, "mxfp8", 0.04),
        (Format::NVFP4, None, "nvfp4", 0.2),
    ] {
        let tensors = comfyui::pack("a.", &weight, format, rotated, None).unwrap();
        let tensors: Vec<_> = tensors.iter().map(|(name, it)| (&**name, it.clone())).collect();
        let packed = model(json!({}), &tensors);
        assert_eq!(quantisation(&packed).unwrap(), Some(format!("comfyui ({named})")));
        let marker = packed.tensor("a.comfy_quant").unwrap().to_bytes().unwrap();
        let marker: Json = serde_json::from_slice(&marker).unwrap();
        assert_eq!(marker["full_precision_matrix_mult"] == true, format == comfyui::FP8);

        let plain = dequantize(packed).unwrap();
        assert_eq!((names(&plain), flaws(&plain)), (vec!["a.weight"], vec![]));
        let errors = values(&plain, "a.weight").into_iter().zip(&original).map(|(a, b)| a - b);
        let worst = errors.map(f32::abs).fold(0.0, f32::max);
        assert!(worst < most_error, "{named}: {worst}");
    }
}

//! NVIDIA's Model Optimizer: FP8, NVFP4, int8, int4 and the microscaling formats.
//!
//! The codes are always `weight`, and one model may mix formats. The dtypes of the codes and of
//! `weight_scale` tell which format a layer has.

use serde_json::Value as Json;
use tensorferry_quant::scaled::{Format, quantise};
use tensorferry_store::{DType, Result, Tensor};

use super::requantise::cannot;

use super::{Named, Parts, Scheme, fp8, mxfp4, positive, require_one_of};
use crate::arithmetic::{Packing, Scales, matrix_shape, transposed};

pub(super) const SCHEME: Scheme = Scheme {
    methods: &["modelopt", "modelopt_fp4", "modelopt_fp8"],
    check,
    decode,
    encode,
    endings: &["weight_scale", "weight_scale_2", "pre_quant_scale", "svdquant_lora_a"],
};

const ALGORITHMS: [&str; 16] = [
    "FP8",
    "NVFP4",
    "MXFP8",
    "MXFP4",
    "W8A16",
    "W4A16_AWQ",
    "W4A8_AWQ",
    "FP8_PB_WO",
    "FP8_PER_CHANNEL_PER_TOKEN",
    "NVFP4_AWQ",
    "W4A16_NVFP4",
    "W4A8_NVFP4_FP8",
    "W4A16_MXFP4",
    "W4A8_MXFP4_FP8",
    "W8A8_SQ_PER_CHANNEL",
    "MIXED_PRECISION",
];

fn check(settings: &Json) -> Result<()> {
    for (_, layer) in settings["quantized_layers"].as_object().into_iter().flatten() {
        require_one_of(layer, "quant_algo", &ALGORITHMS)?;
    }
    require_one_of(settings, "quant_algo", &ALGORITHMS)
}

fn decode(parts: &mut Parts<'_>, settings: &Json) -> Result<Option<Named>> {
    let (name, codes) = (parts.name, parts.tensor);
    let Some(module) = parts.module_of("weight") else {
        // Stacked experts have no `.weight`.
        if fp8::is_fp8(codes.dtype())
            && let Some(scale) = parts.optional(name, "_weight_scale")
            && scale.element_count() == 1
        {
            return Ok(Some((name.to_owned(), fp8::scaled(codes, &scale, &[])?)));
        }
        return Ok(None);
    };
    if !super::holds_codes(name, codes) {
        return Ok(None);
    }

    let scales = parts.required(module, "weight_scale")?;
    let mut values = match (codes.dtype(), scales.dtype(), scales.shape()) {
        (DType::U8, DType::F8E4M3, _) => {
            // NVFP4's second scale multiplies.
            let global = parts.required(module, "weight_scale_2")?;
            let scales = Scales::broadcast(&global, scales.shape())?.apply(&scales)?;
            let group_size = positive(&settings["group_size"]).unwrap_or(16);
            fp8::scaled(&mxfp4::fp4_values(codes)?, &scales, &[[1, group_size], [1, 16], [1, 32]])?
        }
        (DType::U8, DType::U8 | DType::F8E8M0, _) => {
            fp8::scaled(&mxfp4::fp4_values(codes)?, &scales, &[[1, 32]])?
        }
        (DType::U8, ..) => {
            // With 8-bit activations, this scales the way from int4 to FP8 and back, and cancels.
            parts.optional(module, "weight_scale_2");
            decode_int4(codes, scales)?
        }
        (_, _, &[rows, 1, columns, 1]) => {
            fp8::scaled(codes, &scales.reshape(&[rows, columns])?, &[])?
        }
        _ => fp8::scaled(codes, &scales, &[])?,
    };
    // AWQ and SmoothQuant multiply the layer's input by this.
    if let Some(smoothing) = parts.optional(module, "pre_quant_scale") {
        values = fp8::times_columns(&values, &smoothing)?;
    }
    Ok(Some((name.to_owned(), values)))
}

fn encode(parts: &mut Parts<'_>, _: &Json, values: &Tensor) -> Result<Vec<Named>> {
    let (name, dtype) = (parts.name, parts.tensor.dtype());
    let Some(module) = parts.module_of("weight") else {
        return Err(cannot("its experts share one scale"));
    };
    let mut values = values.clone();
    if let Some(smoothing) = parts.optional(module, "pre_quant_scale") {
        values = fp8::times_columns(&values, &fp8::reciprocal(&smoothing)?)?;
    }
    let old = parts.required(module, "weight_scale")?;
    let new = match (dtype, old.dtype(), old.shape()) {
        (DType::U8, DType::F8E4M3, _) => {
            // Layers that the runtime fuses share this, so it has to stay.
            let global = parts.required(module, "weight_scale_2")?;
            let mut new = quantise(&values, Format::NVFP4, None, Some(&global))?;
            new.codes = Packing::dense(4)?.pack(&new.codes, DType::U8)?;
            new
        }
        (DType::U8, DType::U8 | DType::F8E8M0, _) => {
            fp8::quantise_like(&values, DType::F4, &old, &[[1, 32]])?
        }
        (DType::U8, ..) => return Err(cannot("ModelOpt's int4 is only read")),
        (_, _, &[rows, 1, columns, 1]) => {
            fp8::quantise_like(&values, dtype, &old.reshape(&[rows, columns])?, &[])?
        }
        _ => fp8::quantise_like(&values, dtype, &old, &[])?,
    };
    Ok(vec![(name.to_owned(), new.codes), (format!("{module}weight_scale"), new.scales)])
}

/// A byte has the codes of two neighbouring rows, in two's complement. Groups divide a row evenly.
fn decode_int4(packed: &Tensor, scales: Tensor) -> Result<Tensor> {
    let ([_, columns], [rows, groups]) = (matrix_shape(packed)?, matrix_shape(&scales)?);
    let table = Tensor::from_vec((0..8i8).chain(-8..0).map(f32::from).collect(), &[16])?;
    let codes = transposed(&Packing::dense(4)?.look_up(&transposed(packed)?, rows, &table)?)?;
    Scales::new(scales, &[1, columns / groups.max(1)]).apply(&codes)
}

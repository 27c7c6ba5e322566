//! What would be a wrong or partial model is either made right or refused.

use serde_json::json;
use tensorferry::quant::{Q8_0, TQ2_0};
use tensorferry::{ConvertOptions, DType, Format, Opener, Recipe, RecipeChoice, Tensor, TensorMap};

use crate::adapters::base_and_adapter;
use crate::{Scratch, model, values};

fn dtype(name: &str) -> impl Fn(&mut ConvertOptions) + '_ {
    move |options| options.dtype = Some(name.into())
}

/// Codes that are all 2, beside a tensor of 4s called `scale`.
fn fp8(scale: &str) -> TensorMap {
    let mut tensors = TensorMap::new();
    tensors
        .insert("fc.weight", Tensor::from_bytes([0x40; 4], DType::F8E4M3, &[2, 2]).unwrap())
        .unwrap();
    tensors.insert(scale, Tensor::full(4f32, &[2]).unwrap()).unwrap();
    tensors
}

#[test]
fn gptqmodels_fp8_scale_divides() {
    let scratch = Scratch::new();
    scratch.save(&fp8("fc.weight_scale_inv"), "in/model.safetensors");
    for (semantics, weight) in [(json!(null), 8.0), (json!("inverse"), 0.5)] {
        let settings = json!({"quant_method": "fp8", "weight_scale_semantics": semantics});
        scratch.write("in/config.json", json!({"quantization_config": settings}).to_string());
        scratch.convert("in", "out.safetensors", dtype("f32")).unwrap();
        assert_eq!(values(&scratch.open("out.safetensors"), "fc.weight"), [weight; 4]);
    }
    scratch.write("in/config.json", "{\"quantization_");
    let error = scratch.convert("in", "out.safetensors", dtype("f32")).unwrap_err();
    assert!(error.file().unwrap().ends_with("config.json"), "{error}");
}

#[test]
fn codes_are_not_cast_without_their_scales() {
    let scratch = Scratch::new();
    scratch.save(&fp8("fc.dequant_scale"), "in.safetensors");
    scratch.convert("in.safetensors", "copy.pt", |_| {}).unwrap();
    for edit in [&dtype("bf16") as &dyn Fn(&mut _), &|options: &mut ConvertOptions| {
        options.dequantize = true
    }] {
        let error = scratch.convert("in.safetensors", "out.pt", edit).unwrap_err();
        assert!(error.help().unwrap().contains("allow_inexact"), "{error}");
    }
    let insisting = |options: &mut ConvertOptions| {
        (options.dtype, options.allow_inexact) = (Some("f32".into()), true)
    };
    scratch.convert("in.safetensors", "out.pt", insisting).unwrap();
}

#[test]
fn every_checkpoint_of_a_mean_gives_the_same_root() {
    let scratch = Scratch::new();
    for (name, ema) in [("a.pt", 1f32), ("b.pt", 3.0)] {
        let mut tensors = TensorMap::new();
        tensors.insert("w", Tensor::full(ema, &[2]).unwrap()).unwrap();
        scratch.save(&tensors, "flat.pt");
        scratch.convert("flat.pt", name, |options| options.wrap = Some("ema".into())).unwrap();
    }
    scratch
        .convert("flat.pt", "raw.pt", |options| options.wrap = Some("state_dict".into()))
        .unwrap();
    let mean_with = |other: &str| {
        scratch.convert("a.pt", "mean.safetensors", |options| {
            (options.opener, options.average) =
                (Opener::new().with_root("ema"), vec![scratch.path(other)]);
        })
    };
    for other in ["b.pt", "flat.pt"] {
        mean_with(other).unwrap();
        assert_eq!(values(&scratch.open("mean.safetensors"), "w"), [2.0; 2]);
    }
    assert!(mean_with("raw.pt").unwrap_err().message().contains("ema"));
}

#[test]
fn a_file_is_what_its_name_says() {
    let scratch = base_and_adapter();
    scratch.convert("base", "m-Q8_0.gguf", |_| {}).unwrap();
    assert_eq!(scratch.open("m-Q8_0.gguf").main_dtype(), Some(Q8_0));
    // A copy keeps its own mix.
    let edit = |options: &mut ConvertOptions| {
        options.dtype = Some("q8_0".into());
        options.tensor_types = vec![("token_embd.weight".into(), "f16".into())];
    };
    scratch.convert("base", "own.gguf", edit).unwrap();
    scratch.convert("own.gguf", "copy.q8_0.gguf", |_| {}).unwrap();
    assert_eq!(scratch.open("copy.q8_0.gguf").dtype_of("token_embd.weight"), Some(DType::F16));

    let error =
        scratch.convert("base", "m.safetensors", |it| it.format = Some(Format::Gguf)).unwrap_err();
    assert!(error.message().contains("the name says safetensors"), "{error}");
}

#[test]
fn a_gguf_that_nothing_could_run_has_to_be_asked_for() {
    let scratch = base_and_adapter();
    let refusal = |input| scratch.convert(input, "m.gguf", |_| {}).unwrap_err().to_string();
    assert!(refusal("base/model.safetensors").contains("give its folder"));
    std::fs::remove_file(scratch.path("base/config.json")).unwrap();
    assert!(refusal("base").contains("no config.json"));
    scratch.convert("base", "m.gguf", |options| options.recipe = RecipeChoice::None).unwrap();
}

#[test]
fn ternary_types_are_for_ternary_weights() {
    let scratch = Scratch::new();
    let mut tensors = model(1, "w 4 256");
    scratch.save(&tensors, "any.safetensors");
    let error = scratch.convert("any.safetensors", "m.gguf", dtype("tq2_0")).unwrap_err();
    assert!(error.message().contains("ternary"), "{error}");

    let ternary = values(&tensors, "w").into_iter().map(|value| value.round() * 0.3).collect();
    tensors.set("w", Tensor::from_vec::<f32>(ternary, &[4, 256]).unwrap());
    scratch.save(&tensors, "ternary.safetensors");
    scratch.convert("ternary.safetensors", "m.gguf", dtype("tq2_0")).unwrap();
    assert_eq!(scratch.open("m.gguf").main_dtype(), Some(TQ2_0));
}

#[test]
fn a_size_passes_over_the_types_that_cannot_hold_a_tensor() {
    let scratch = Scratch::new();
    let mut tensors = TensorMap::new();
    let huge = Vec::from_iter((0..2048).map(|at| if at % 256 == 0 { 4e6f32 } else { 0.0 }));
    tensors.insert("w", Tensor::from_vec(huge, &[8, 256]).unwrap()).unwrap();
    scratch.save(&tensors, "in.safetensors");
    scratch
        .convert("in.safetensors", "m.gguf", |options| options.target_size = Some(9000))
        .unwrap();
    assert!((values(&scratch.open("m.gguf"), "w")[0] / 4e6 - 1.0).abs() < 0.01);
}

#[test]
fn a_matrix_that_counted_nothing_is_none() {
    let scratch = base_and_adapter();
    let mut matrix = TensorMap::new();
    matrix.insert("blk.0.attn_q.weight.in_sum2", Tensor::full(0f32, &[1, 32]).unwrap()).unwrap();
    matrix.insert("blk.0.attn_q.weight.counts", Tensor::full(0f32, &[1, 1]).unwrap()).unwrap();
    scratch.save(&matrix, "imatrix.gguf");
    let error = scratch.convert("base", "m.gguf", |options| {
        (options.dtype, options.imatrix) =
            (Some("q4_0".into()), Some(scratch.path("imatrix.gguf")));
    });
    assert!(error.unwrap_err().message().contains("counts are zero"));
}

#[test]
fn a_part_refuses_to_join_shards_of_another_model() {
    for output in ["out/", "out/m.gguf"] {
        let scratch = base_and_adapter();
        let part = |part, lora_scale| {
            scratch.convert("base", output, |options| {
                (options.max_shard_size, options.part) = (Some(12_000), Some((part, 2)));
                (options.lora, options.lora_scale) = (vec![scratch.path("adapter")], lora_scale);
            })
        };
        part(1, 1.0).unwrap();
        let written = scratch.list("out");
        assert!(part(2, 0.5).unwrap_err().message().contains("other options"));
        assert_eq!(scratch.list("out"), written);
        part(2, 1.0).unwrap();
    }
}

#[test]
fn a_recipes_check_can_be_overruled_by_its_own_flag_alone() {
    let scratch = base_and_adapter();
    let recipe: Recipe =
        "format = 1\ntensors.'*' = {}\ncheck = [{ that = false, inexact = 'no such kernel' }]"
            .parse()
            .unwrap();
    let convert = |incomplete, inexact| {
        scratch.convert("base", "m.pt", |options| {
            options.recipe = recipe.clone().into();
            (options.allow_incomplete, options.allow_inexact) = (incomplete, inexact);
        })
    };
    assert_eq!(convert(true, false).unwrap_err().message(), "no such kernel");
    assert!(crate::says(&convert(false, true).unwrap(), "no such kernel"));
}

#[test]
fn what_llama_cpp_cannot_load_is_not_written() {
    let scratch = Scratch::new();
    scratch.copy("samples/tiny-llama", "in");
    let wide = scratch.convert("in", "m.gguf", dtype("f64")).unwrap_err();
    assert!(wide.message().contains("cannot compute in f64"), "{wide}");
    let split =
        scratch.convert("in", "m.gguf", |it| (it.mmproj, it.max_shard_size) = (true, Some(1000)));
    assert!(split.unwrap_err().message().contains("a projector that is split"));
}

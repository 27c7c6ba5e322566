//! Adapters that are not peft's: those of image and video models, and mlx-lm's.

use serde_json::json;
use tensorferry::targets::Mlx;
use tensorferry::{ConvertOptions, Report, Result, Tensor, TensorMap, TensorStore};

use crate::adapters::base_and_adapter;
use crate::diffusion::{assert_refused, flux2};
use crate::{Scratch, model, values};

/// A layer of 128 by 128, and kohya's name for it.
const LAYER: &str = "double_blocks.0.img_attn.proj";
const KOHYA: &str = "lora_unet_double_blocks_0_img_attn_proj";

/// An adapter from lines of `ending extent…`, for the layer called `stem`.
fn adapter(stem: &str, lines: &str, alpha: Option<f32>) -> TensorMap {
    let mut adapter = TensorMap::new();
    for (ending, tensor) in &model(1, lines) {
        adapter.insert(format!("{stem}.{ending}"), tensor.clone()).unwrap();
    }
    if let Some(alpha) = alpha {
        adapter.insert(format!("{stem}.alpha"), Tensor::full(alpha, &[]).unwrap()).unwrap();
    }
    adapter
}

fn merge(scratch: &Scratch, adapter: &TensorMap) -> Result<Report> {
    scratch.save(&flux2(), "base.safetensors");
    scratch.save(adapter, "style.safetensors");
    scratch.convert("base.safetensors", "merged.safetensors", |options| {
        options.lora = vec![scratch.path("style.safetensors")];
        options.dtype = Some("f32".into());
    })
}

/// Checks that `adapter` adds `change(row, column)` to the layer, and leaves the others.
#[track_caller]
fn assert_adds(adapter: &TensorMap, change: impl Fn(usize, usize) -> f32) {
    let (scratch, base, changed) = (Scratch::new(), flux2(), format!("{LAYER}.weight"));
    merge(&scratch, adapter).unwrap();
    let merged = scratch.open("merged.safetensors");
    for name in base.names().filter(|&name| name != changed) {
        assert_eq!(values(&merged, name), values(&base, name), "{name}");
    }
    let pairs = values(&base, &changed).into_iter().zip(values(&merged, &changed));
    for (at, (before, after)) in pairs.enumerate() {
        assert!((before + change(at / 128, at % 128) - after).abs() < 1e-5, "at {at}");
    }
}

#[test]
fn each_trainers_names_reach_the_same_layer() {
    let (kohyas, pefts) = (
        "lora_down.weight 2 128, lora_up.weight 128 2",
        "lora_A.weight 2 128, lora_B.weight 128 2",
    );
    for (stem, lines, alpha, scale) in [
        (KOHYA, kohyas, Some(1.0), 0.5),
        (&format!("diffusion_model.{LAYER}"), kohyas, Some(6.0), 3.0),
        (&format!("diffusion_model.{LAYER}"), pefts, None, 1.0),
        (&format!("base_model.model.{LAYER}"), pefts, None, 1.0),
        ("transformer.transformer_blocks.0.attn.to_out.0", pefts, None, 1.0),
    ] {
        let lora = adapter(stem, lines, alpha);
        let names: Vec<_> = lora.names().collect();
        let (down, up) = (values(&lora, names[0]), values(&lora, names[1]));
        assert_adds(&lora, |row, column| {
            scale * (up[2 * row] * down[column] + up[2 * row + 1] * down[128 + column])
        });
    }
}

#[test]
fn lokr_adds_a_kronecker_product_whose_alpha_counts_only_with_a_rank() {
    let whole = adapter(KOHYA, "lokr_w1 4 8, lokr_w2 32 16", Some(1e10));
    let [outer, inner] = ["w1", "w2"].map(|it| values(&whole, &format!("{KOHYA}.lokr_{it}")));
    let outer_at = |row: usize, column: usize| outer[row / 32 * 8 + column / 16];
    assert_adds(&whole, |row, column| outer_at(row, column) * inner[row % 32 * 16 + column % 16]);

    let factored = adapter(KOHYA, "lokr_w1 4 8, lokr_w2_a 32 1, lokr_w2_b 1 16", Some(0.5));
    let [a, b] = ["a", "b"].map(|it| values(&factored, &format!("{KOHYA}.lokr_w2_{it}")));
    assert_adds(&factored, |row, column| {
        0.5 * outer_at(row, column) * a[row % 32] * b[column % 16]
    });
}

#[test]
fn a_config_among_loras_belongs_to_pefts_file_alone() {
    let lora = adapter(LAYER, "lora_A.weight 2 128, lora_B.weight 128 2", None);
    let [alone, among] = [Scratch::new(), Scratch::new()];
    among.write("adapter_config.json", r#"{"peft_type": "LORA", "r": 2, "lora_alpha": 8}"#);
    among.save(&lora, "adapter_model.safetensors");
    let [alone, among] = [alone, among].map(|scratch| {
        merge(&scratch, &lora).unwrap();
        values(&scratch.open("merged.safetensors"), &format!("{LAYER}.weight"))
    });
    assert_eq!(among, alone);
}

#[test]
fn each_of_two_denoisers_takes_its_own_half() {
    let (scratch, layer) = (Scratch::new(), "transformer_blocks.0.attn.to_out.0");
    let mut both = adapter(&format!("transformer.{layer}"), "diff 128 128", None);
    let second = format!("transformer_2.{layer}.diff");
    both.insert(&second, crate::random("second", &[128, 128])).unwrap();
    scratch.save(&both, "both.safetensors");
    scratch.save(&flux2(), "base.safetensors");
    for folder in ["transformer", "transformer_2"] {
        let to_diffusers = |options: &mut ConvertOptions| {
            options.target = tensorferry::targets::named("diffusers")
        };
        scratch.convert("base.safetensors", &format!("{folder}/"), to_diffusers).unwrap();
        scratch
            .convert(folder, "out/", |it| {
                (it.lora, it.dtype) = (vec![scratch.path("both.safetensors")], Some("f32".into()))
            })
            .unwrap();
        let [old, new] =
            [folder, "out"].map(|it| values(&scratch.open(it), &format!("{layer}.weight")));
        let change = values(&both, &format!("{folder}.{layer}.diff"));
        assert!((0..old.len()).all(|at| (old[at] + change[at] - new[at]).abs() < 1e-5), "{folder}");
    }
}

#[test]
fn no_dialects_factors_are_averaged() {
    for lines in ["lokr_w1 4 8, lokr_w2 32 16", "lora.down.weight 2 128, lora.up.weight 128 2"] {
        let (scratch, mut lora) = (Scratch::new(), adapter(KOHYA, lines, None));
        scratch.save(&lora, "a.safetensors");
        for (_, tensor) in lora.iter_mut() {
            *tensor = tensor.affine(-1.0, 0.0).unwrap();
        }
        scratch.save(&lora, "b.safetensors");
        let edit =
            |options: &mut ConvertOptions| options.average = vec![scratch.path("b.safetensors")];
        assert_refused(
            scratch.convert("a.safetensors", "mean.safetensors", edit),
            &["their products"],
        );
    }
}

#[test]
fn a_plain_difference_is_added() {
    let lora = adapter(KOHYA, "diff 128 128", None);
    let difference = values(&lora, &format!("{KOHYA}.diff"));
    assert_adds(&lora, |row, column| difference[128 * row + column]);
}

#[test]
fn what_cannot_be_merged_whole_is_refused_by_name() {
    let pair = "lora_down.weight 2 128, lora_up.weight 128 2";
    for (stem, lines, cause) in [
        (KOHYA, "hada_w1_a 128 2, hada_w1_b 2 128", "hada_w1"),
        (KOHYA, &format!("{pair}, dora_scale 128 1"), "dora_scale"),
        (KOHYA, "lora_down.weight 2 128", "one of its two"),
        (KOHYA, "lokr_w1 4 8", "lokr_w2"),
        (KOHYA, "lora_down.weight 2 64, lora_up.weight 128 2", "64"),
        ("lora_unet_double_blocks_7_img_attn_proj", pair, "double_blocks_7"),
        ("lora_te1_text_model_encoder_layers_0_mlp_fc1", pair, "text_encoder"),
    ] {
        let scratch = Scratch::new();
        assert_refused(merge(&scratch, &adapter(stem, lines, None)), &[cause]);
        assert!(!scratch.path("merged.safetensors").exists());
    }
}

#[test]
fn mlx_lms_adapter_has_its_matrices_transposed_and_its_scale_whole() {
    let (scratch, layer) = (base_and_adapter(), "model.layers.1.self_attn.k_proj");
    let lora = adapter(layer, "lora_a 32 2, lora_b 2 16", None);
    scratch.write("mac/adapter_config.json", {
        let settings = json!({"rank": 2, "scale": 20.0, "dropout": 0.0});
        json!({"fine_tune_type": "lora", "num_layers": 1, "lora_parameters": settings}).to_string()
    });
    scratch.save(&lora, "mac/adapters.safetensors");
    let after = values(&merged(&scratch, "mac"), &format!("{layer}.weight"));
    let before = values(&scratch.open("base"), &format!("{layer}.weight"));
    let [a, b] = ["a", "b"].map(|side| values(&lora, &format!("{layer}.lora_{side}")));
    for (at, (before, after)) in before.into_iter().zip(after).enumerate() {
        let (row, column) = (at / 32, at % 32);
        let product = a[2 * column] * b[row] + a[2 * column + 1] * b[16 + row];
        assert!((before + 20.0 * product - after).abs() < 1e-4, "at {at}");
    }
}

#[test]
fn pefts_adapter_does_the_same_once_it_is_mlx_lms() {
    let scratch = base_and_adapter();
    let written = scratch.convert("adapter", "mac/", |options| {
        options.base = Some(scratch.path("base"));
        options.target = Some(&Mlx);
    });
    written.unwrap();
    assert_eq!(scratch.list("mac"), ["adapter_config.json", "adapters.safetensors"]);
    let (expected, found) = (merged(&scratch, "adapter"), merged(&scratch, "mac"));
    for name in expected.names() {
        let mut pairs = values(&expected, name).into_iter().zip(values(&found, name));
        assert!(pairs.all(|(expected, found)| (expected - found).abs() < 1e-5), "{name}");
    }
}

#[test]
fn either_adapter_merges_into_a_quantised_base_of_mlxs() {
    let scratch = base_and_adapter();
    let to_mlx = |options: &mut ConvertOptions| {
        options.base = Some(scratch.path("base"));
        options.target = Some(&Mlx);
    };
    scratch.convert("adapter", "mac/", to_mlx).unwrap();
    let expected = values(&merged(&scratch, "adapter"), "model.layers.0.self_attn.q_proj.weight");
    let quantise = |options: &mut ConvertOptions| {
        options.target = Some(&Mlx);
        options.dtype = Some("mxfp8".into());
    };
    scratch.convert("base", "packed/", quantise).unwrap();
    std::fs::rename(scratch.path("base"), scratch.path("plain")).unwrap();
    std::fs::rename(scratch.path("packed"), scratch.path("base")).unwrap();
    for adapter in ["adapter", "mac"] {
        let found = values(&merged(&scratch, adapter), "model.layers.0.self_attn.q_proj.weight");
        assert!(
            expected.iter().zip(found).all(|(expected, found)| (expected - found).abs() < 0.05)
        );
    }
}

fn merged(scratch: &Scratch, adapter: &str) -> tensorferry::Model {
    let output = format!("{adapter}-merged/");
    let report = scratch.convert("base", &output, |options| {
        (options.lora, options.dtype) = (vec![scratch.path(adapter)], Some("f32".into()));
    });
    report.unwrap();
    scratch.open(&output)
}

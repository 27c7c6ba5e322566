//! Adapters for llama.cpp, and quantised models in `inspect` and `diff`.

use serde_json::json;
use tensorferry::{
    ConvertOptions, DType, DiffOptions, InspectOptions, Report, Result, Tensor, TensorMap,
    TensorStore,
};

use crate::{Scratch, has_code, model, values};

/// The sample as `base`, and an `adapter` on its q and k, whose rows the recipe permutes.
pub(crate) fn base_and_adapter() -> Scratch {
    let scratch = Scratch::new();
    scratch.copy("samples/tiny-llama", "base");
    let config = json!({"peft_type": "LORA", "r": 2, "lora_alpha": 3, "use_rslora": true});
    scratch.write("adapter/adapter_config.json", config.to_string());
    let pairs = "q_proj.lora_A.weight 2 32, q_proj.lora_B.weight 32 2, \
                 k_proj.lora_A.weight 2 32, k_proj.lora_B.weight 16 2";
    let lines: Vec<_> = pairs
        .split(", ")
        .map(|pair| format!("base_model.model.model.layers.#.self_attn.{pair}"))
        .collect();
    scratch.save(&model(2, &lines.join(",")), "adapter/adapter_model.safetensors");
    scratch
}

fn write_adapter(scratch: &Scratch, edit: impl FnOnce(&mut ConvertOptions)) -> Result<Report> {
    scratch.convert("adapter", "adapter.gguf", |options| {
        options.base = Some(scratch.path("base"));
        edit(options);
    })
}

#[test]
fn a_gguf_adapter_adds_what_the_merge_does() {
    let scratch = base_and_adapter();
    let report = write_adapter(&scratch, |options| options.lora_scale = 0.5).unwrap();
    assert_eq!((report.recipe.as_deref(), report.tensor_count()), (Some("llama"), 8));
    scratch.convert("base", "base.gguf", |options| options.dtype = Some("f32".into())).unwrap();
    let merge = |options: &mut ConvertOptions| {
        (options.lora, options.lora_scale) = (vec![scratch.path("adapter")], 0.5);
        options.dtype = Some("f32".into());
    };
    scratch.convert("base", "merged.gguf", merge).unwrap();

    let [adapter, base, merged] =
        ["adapter.gguf", "base.gguf", "merged.gguf"].map(|name| scratch.open(name));
    let scale = adapter.metadata().get("adapter.lora.alpha").unwrap().as_f64().unwrap() / 2.0;
    for name in ["blk.0.attn_q.weight", "blk.1.attn_k.weight"] {
        let [a, b] = ["a", "b"].map(|side| values(&adapter, &format!("{name}.lora_{side}")));
        let sums = values(&base, name).into_iter().zip(values(&merged, name));
        for (at, (before, after)) in sums.enumerate() {
            let (row, column) = (at / 32, at % 32);
            let product = b[2 * row] * a[column] + b[2 * row + 1] * a[32 + column];
            assert!((before + scale as f32 * product - after).abs() < 1e-5, "{name} at {at}");
        }
    }
}

#[test]
fn a_merge_is_rounded_once_to_the_dtype_asked_for() {
    let scratch = base_and_adapter();
    scratch.convert("base", "wide/", |options| options.dtype = Some("f32".into())).unwrap();
    let [from_narrow, from_wide] = ["base", "wide"].map(|base| {
        let merge = |options: &mut ConvertOptions| {
            (options.lora, options.dtype) = (vec![scratch.path("adapter")], Some("f16".into()));
        };
        scratch.convert(base, "merged.safetensors", merge).unwrap();
        std::fs::read(scratch.path("merged.safetensors")).unwrap()
    });
    assert!(from_narrow == from_wide);
}

#[test]
fn what_means_nothing_for_a_gguf_adapter_is_refused() {
    let scratch = base_and_adapter();
    let refusal = |edit: &dyn Fn(&mut ConvertOptions)| {
        write_adapter(&scratch, edit).unwrap_err().message().to_owned()
    };
    assert!(refusal(&|options| options.dtype = Some("q4_0".into())).contains("f32, f16 or bf16"));
    assert!(
        refusal(&|options| options.max_shard_size = Some(99)).contains("options.max_shard_size")
    );
    assert_eq!(scratch.list(""), ["adapter", "base"]);
}

#[test]
fn the_base_of_a_gguf_adapter_may_be_a_gguf() {
    let scratch = base_and_adapter();
    scratch.convert("base", "base.gguf", |_| ()).unwrap();
    let [from_folder, from_gguf] = ["base", "base.gguf"].map(|base| {
        write_adapter(&scratch, |options| options.base = Some(scratch.path(base))).unwrap();
        std::fs::read(scratch.path("adapter.gguf")).unwrap()
    });
    assert!(from_folder == from_gguf);
}

/// Adds tensors to the adapter, from lines as `model` takes them.
pub(crate) fn add_to_adapter(scratch: &Scratch, lines: &str) {
    let mut tensors = scratch.open("adapter").tensors;
    for (name, tensor) in &model(2, lines) {
        tensors.set(&format!("base_model.model.{name}"), tensor.clone());
    }
    scratch.save(&tensors, "adapter/adapter_model.safetensors");
}

pub(crate) fn edit_json(scratch: &Scratch, name: &str, edit: impl FnOnce(&mut serde_json::Value)) {
    let mut json = scratch.json(name);
    edit(&mut json);
    scratch.write(name, json.to_string());
}

#[test]
fn a_gguf_adapter_without_its_tower_is_incomplete_if_that_was_trained() {
    let scratch = base_and_adapter();
    let mut base = scratch.open("base").tensors;
    base.insert("visual.fc.weight", Tensor::full(1f32, &[4, 4]).unwrap()).unwrap();
    scratch.save(&base, "base/model.safetensors");
    add_to_adapter(&scratch, "visual.fc.lora_A.weight 2 4, visual.fc.lora_B.weight 4 2");
    assert!(write_adapter(&scratch, |_| ()).unwrap_err().message().contains("visual.fc.weight"));
    let report = write_adapter(&scratch, |options| options.allow_incomplete = true).unwrap();
    assert_eq!(report.dropped.len(), 2);

    let mut untrained = scratch.open("adapter").tensors;
    untrained.set("base_model.model.visual.fc.lora_B.weight", Tensor::full(0f32, &[4, 2]).unwrap());
    scratch.save(&untrained, "adapter/adapter_model.safetensors");
    assert_eq!(write_adapter(&scratch, |_| ()).unwrap().tensor_count(), 8);
}

#[test]
fn a_pair_that_llama_cpp_would_abort_on_is_left_out_only_if_that_is_allowed() {
    let scratch = base_and_adapter();
    // Without a class that has a head, the embedding is not tied to one.
    edit_json(&scratch, "base/config.json", |config| {
        config["architectures"] = json!(["LlamaModel"])
    });
    let rows = &scratch.json("base/config.json")["vocab_size"];
    let embedding = "model.embed_tokens.lora_embedding";
    add_to_adapter(&scratch, &format!("{embedding}_A 2 {rows}, {embedding}_B 32 2"));
    let error = write_adapter(&scratch, |_| ()).unwrap_err();
    assert!(error.message().contains("cannot apply an adapter to token_embd.weight"), "{error}");
    let report = write_adapter(&scratch, |options| options.allow_incomplete = true).unwrap();
    assert_eq!((report.tensor_count(), report.dropped.len()), (8, 2));
}

#[test]
fn a_gguf_adapter_is_incomplete_without_a_template_of_its_own() {
    let scratch = base_and_adapter();
    for name in ["tokenizer.json", "tokenizer_config.json"] {
        scratch
            .write(&format!("adapter/{name}"), scratch.json(&format!("base/{name}")).to_string());
    }
    assert_eq!(write_adapter(&scratch, |_| ()).unwrap().notices, []);
    scratch.write("adapter/chat_template.jinja", "new");
    let error = write_adapter(&scratch, |_| ()).unwrap_err();
    assert!(error.message().contains("another tokenizer.chat_template"), "{error}");
}

#[test]
fn an_adapter_in_a_models_folder_is_merged_or_left_as_the_user_says() {
    let scratch = base_and_adapter();
    let merge = |input, output, adapter: &str| {
        scratch.convert(input, output, |options| options.lora = vec![scratch.path(adapter)])
    };
    merge("base", "wanted/", "adapter").unwrap();
    assert!(merge("base", "adapter/", "adapter").unwrap_err().message().contains("once more"));
    assert!(merge("base", "adapter/model.safetensors", "adapter").is_err());

    for name in scratch.list("adapter") {
        std::fs::copy(scratch.path("adapter").join(&name), scratch.path("base").join(&name))
            .unwrap();
    }
    let error = scratch.convert("base", "out/", |_| ()).unwrap_err();
    assert!(
        ["`options.lora = ", "`options.allow_incomplete`"]
            .iter()
            .all(|it| error.message().contains(it))
    );
    scratch.convert("base", "bare/", |options| options.allow_incomplete = true).unwrap();
    let q = |folder| values(&scratch.open(folder), "model.layers.0.self_attn.q_proj.weight");
    assert!(q("bare") == q("base") && q("bare") != q("wanted"));
    for adapter in ["base", "base/adapter_model.safetensors", "adapter"] {
        merge("base", "out/", adapter).unwrap();
        assert_eq!(q("out"), q("wanted"));
        assert_eq!(scratch.list("out"), scratch.list("wanted"));
        // Only a merged model has a card.
        assert_eq!(scratch.list("bare"), scratch.list("wanted")[1..]);
    }
    edit_json(&scratch, "adapter/adapter_config.json", |config| config["lora_alpha"] = json!(5));
    assert!(
        merge("base", "out/", "adapter").unwrap_err().message().contains("also has an adapter")
    );
}

#[test]
fn weights_that_were_trained_whole_beside_an_adapter_are_part_of_it() {
    let scratch = base_and_adapter();
    let norm = model(1, "base_model.model.model.norm.weight 32");
    scratch.save(&norm, "norm.pt");
    std::fs::rename(scratch.path("norm.pt"), scratch.path("adapter/non_lora_trainables.bin"))
        .unwrap();
    let merge = |adapter: &str| {
        scratch.convert("base", "out/", |options| {
            (options.lora, options.dtype) = (vec![scratch.path(adapter)], Some("f32".into()));
        })
    };
    assert!(has_code(&merge("adapter").unwrap(), "adapter-merged"));
    let trained = values(&norm, "base_model.model.model.norm.weight");
    assert_eq!(values(&scratch.open("out"), "model.norm.weight"), trained);
    let error = merge("adapter/adapter_model.safetensors").unwrap_err();
    assert!(error.message().contains("non_lora_trainables.bin"), "{error}");

    let rename = |from, to| std::fs::rename(scratch.path(from), scratch.path(to)).unwrap();
    rename("adapter/non_lora_trainables.bin", "adapter/norms.pt");
    assert!(merge("adapter").unwrap_err().message().contains("norms.pt"));
    merge("adapter/adapter_model.safetensors").unwrap();
    rename("adapter/norms.pt", "adapter/optimizer.pt");
    merge("adapter").unwrap();
}

#[test]
fn a_quantised_model_is_named_and_compared_by_its_weights() {
    let scratch = Scratch::new();
    // In E4M3 these codes are 1, 2, 4 and -1.
    let codes = Tensor::from_bytes(vec![0x38u8, 0x40, 0x48, 0xb8], DType::F8E4M3, &[2, 2]).unwrap();
    let weight = Tensor::from_vec(vec![0.5f32, 1.02, 2.0, -0.5], &[2, 2]).unwrap();
    let (mut plain, mut packed) = (TensorMap::new(), TensorMap::new());
    packed.insert("up.weight", codes).unwrap();
    packed.insert("up.weight_scale", Tensor::from_vec(vec![0.5f32], &[]).unwrap()).unwrap();
    plain.insert("up.weight", weight).unwrap();
    scratch.save(&plain, "plain.safetensors");
    let config = json!({"quantization_config": {"quant_method": "fp8"}});
    scratch.write("packed/config.json", config.to_string());
    scratch.save(&packed, "packed/model.safetensors");

    let (plain, packed) = (scratch.open("plain.safetensors"), scratch.open("packed"));
    let scheme =
        |model| tensorferry::inspect(model, &InspectOptions::default()).unwrap().quantisation;
    assert_eq!((scheme(&plain), scheme(&packed)), (None, Some("fp8".to_owned())));

    let mut options = DiffOptions::default();
    assert!(!tensorferry::diff(&plain, &packed, &options).unwrap().same);
    options.atol = Some(0.04);
    assert!(tensorferry::diff(&plain, &packed, &options).unwrap().same);
    assert_eq!(tensorferry::diff(&packed, &packed, &options).unwrap().tensors.len(), 2);
}

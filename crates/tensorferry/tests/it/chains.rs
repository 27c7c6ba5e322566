//! One lazy model through steps and recipes, with or without a file at the end.

use serde_json::json;
use tensorferry::{
    ConvertOptions, DType, Inputs, Recipe, RecipeChoice, Tensor, TensorStore, steps, targets,
};

use crate::adapters::base_and_adapter;
use crate::{Scratch, values};

const V: &str = "model.layers.0.self_attn.v_proj";

/// The adapter's base, with one layer in 8-bit GPTQ. Each of its weights is (131 - 128) / 4.
fn gptq_base_and_adapter() -> Scratch {
    let scratch = base_and_adapter();
    let mut tensors = scratch.open("base").tensors;
    tensors.remove(&format!("{V}.weight"));
    let words =
        |byte: u8, shape: &[usize]| Tensor::full(i32::from_le_bytes([byte; 4]), shape).unwrap();
    tensors.insert(format!("{V}.qweight"), words(131, &[8, 16])).unwrap();
    tensors.insert(format!("{V}.qzeros"), words(127, &[1, 4])).unwrap();
    tensors.insert(format!("{V}.scales"), Tensor::full(0.25f32, &[1, 16]).unwrap()).unwrap();
    scratch.save(&tensors, "base/model.safetensors");
    let mut config = scratch.json("base/config.json");
    config["quantization_config"] = json!({"quant_method": "gptq", "bits": 8, "group_size": 32});
    scratch.write("base/config.json", config.to_string());
    scratch
}

fn chain(recipes: &[&str]) -> RecipeChoice {
    let choice = |text: &&str| match text.parse::<Recipe>() {
        Ok(recipe) => recipe.into(),
        Err(_) => RecipeChoice::from_name(text).unwrap(),
    };
    RecipeChoice::Chain(recipes.iter().map(choice).collect())
}

#[test]
fn a_quantised_model_is_merged_and_remapped_without_a_file() {
    let scratch = gptq_base_and_adapter();
    let merged = steps::merge_adapter(scratch.open("base"), &scratch.open("adapter"), 1.0).unwrap();
    assert!(merged.config().unwrap().unwrap().get("quantization_config").is_none());
    assert_eq!(values(&merged, &format!("{V}.weight")), [0.75; 16 * 32]);

    let recipe = Recipe::built_in("llama").unwrap();
    let plan = recipe.run(&Inputs::new(&merged), &tensorferry::builtins()).unwrap();
    let model = plan.into_model().unwrap();
    let q = "blk.0.attn_q.weight";
    assert_eq!(model.tensor(q).unwrap().dtype(), DType::F32);
    assert_eq!(model.dtype_of(q), Some(DType::BF16));
    assert_eq!(model.trace(&[q]).sources.len(), 3);
    assert_eq!(scratch.list(""), ["adapter", "base"]);

    // The options name the same steps, and a file has the same values, rounded once.
    let edit = |options: &mut ConvertOptions| {
        options.lora = vec![scratch.path("adapter")];
        options.target = Some(&targets::LlamaCpp);
    };
    let mut options = ConvertOptions::default();
    edit(&mut options);
    let transformed = tensorferry::transform(&scratch.open("base"), &options).unwrap();
    assert_eq!(values(&transformed, q), values(&model, q));
    scratch.convert("base", "direct.gguf", edit).unwrap();
    tensorferry::save(&model, scratch.path("saved.gguf")).unwrap();
    let rounded = model.rounded(None).unwrap();
    for file in ["direct.gguf", "saved.gguf"] {
        assert_eq!(values(&scratch.open(file), q), values(&rounded, q));
    }
}

#[test]
fn a_renamed_tensor_is_still_written_in_its_own_dtype() {
    let scratch = gptq_base_and_adapter();
    let report = scratch.convert("base", "out.safetensors", |options| {
        options.dequantize = true;
        options.filter = tensorferry::NameFilter::new().rename("model.*", "*").unwrap();
    });
    let tensors = &report.unwrap().outputs[0].tensors;
    let v = tensors.iter().find(|it| it.name == "layers.0.self_attn.v_proj.weight").unwrap();
    assert_eq!((v.dtype, v.sources.len()), (DType::BF16, 3));
}

#[test]
fn recipes_chain_and_each_takes_its_own_variables() {
    const WRAP: &str = "format = 1\nvars.prefix = \"'a'\"\ntensors.'*' = '${prefix}.*'";
    const UNWRAP: &str = "format = 1\ntensors.'net.*' = '*'";
    let scratch = base_and_adapter();
    let set =
        |pairs: &[(&str, &str)]| pairs.iter().map(|&(a, b)| (a.to_owned(), b.to_owned())).collect();
    let convert = |output: &str, recipes: &[&str], pairs: &[(&str, &str)]| {
        scratch.convert("base", output, |options| {
            (options.recipe, options.set) = (chain(recipes), set(pairs))
        })
    };
    convert("direct.gguf", &["auto"], &[("context", "64")]).unwrap();
    convert("chained.gguf", &[WRAP, UNWRAP, "auto"], &[("prefix", "net"), ("context", "64")])
        .unwrap();
    let bytes = |name| std::fs::read(scratch.path(name)).unwrap();
    assert!(bytes("direct.gguf") == bytes("chained.gguf"));

    let error = convert("x.gguf", &[WRAP, UNWRAP, "auto"], &[("prefix", "net"), ("contxt", "64")]);
    assert!(error.unwrap_err().message().contains("no variable `contxt`"));
    assert!(
        convert("x.gguf", &["auto", WRAP], &[]).unwrap_err().message().contains("only the last")
    );
}

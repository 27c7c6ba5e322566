//! `inspect`.

use serde_json::{Value as Json, json};
use tensorferry::{
    Array, DType, ErrorKind, InspectOptions, Inspection, Model, NameFilter, Result, Tensor,
    TensorMap,
};

use crate::adapters::base_and_adapter;
use crate::{Scratch, model};

fn inspect(store: &TensorMap, edit: impl FnOnce(&mut InspectOptions)) -> Result<Inspection> {
    let mut options = InspectOptions::default();
    edit(&mut options);
    tensorferry::inspect(&Model::from_store("model", store)?, &options)
}

#[test]
fn the_totals_are_of_the_chosen_tensors() {
    let filter = NameFilter::new().include("*.w").unwrap().exclude("l.0.*").unwrap();
    let found =
        inspect(&model(3, "l.#.w 4 2, l.#.b 4"), |options| options.filter = filter).unwrap();
    assert!(found.tensors.iter().map(|tensor| &tensor.name).eq(["l.1.w", "l.2.w"]));
    assert_eq!((found.parameters, found.bytes), (16, 64));
}

#[test]
fn first_values_are_exact_and_in_row_major_order() {
    fn tensor<T: tensorferry::store::Element>(values: Vec<T>, shape: &[usize]) -> Tensor {
        Tensor::from_vec(values, shape).unwrap()
    }
    let square = tensor(vec![0.1f32, 2.0, 3.0, 4.0], &[2, 2]);
    let blocks = tensor((0..64).map(|n| (127 - n) as f32).collect(), &[2, 32]);
    let cases: [(Tensor, Array); 7] = [
        (square.permute(&[1, 0]).unwrap(), vec![0.1f32, 3.0, 2.0].into()),
        (tensor(vec![i64::MAX - 1], &[]), vec![i64::MAX - 1].into()),
        (tensor(vec![-3i8, 4], &[2]), vec![-3i64, 4].into()),
        (tensor(vec![0u8, 1], &[2]).bitcast(DType::Bool).unwrap(), vec![false, true].into()),
        (tensor(vec![0.1f64], &[1]), vec![0.1f64].into()),
        (tensor(Vec::<f32>::new(), &[0, 3]), Vec::<f32>::new().into()),
        (blocks.cast(tensorferry::quant::Q8_0).unwrap(), vec![127f32, 126.0, 125.0].into()),
    ];
    for (tensor, expected) in cases {
        let mut store = TensorMap::new();
        store.insert("t", tensor).unwrap();
        let found = inspect(&store, |options| options.values = 3).unwrap();
        assert_eq!(found.tensors[0].values, Some(expected));
    }
}

#[test]
fn one_key_is_kept_or_the_nearest_are_named() {
    let mut store = model(1, "w 2");
    store.metadata_mut().extend([("general.name", "x"), ("tokenizer.chat_template", "y")]);
    let with_key = |key: &str| inspect(&store, |options| options.key = Some(key.to_owned()));
    let found = with_key("general.name").unwrap();
    assert!(found.metadata.iter().map(|(key, _)| key).eq(["general.name"]));
    let error = with_key("chat_template").unwrap_err();
    assert_eq!(error.kind(), ErrorKind::NotFound);
    assert!(error.to_string().contains("are tokenizer.chat_template, general.name"), "{error}");
}

fn described(scratch: &Scratch, path: &str) -> Json {
    json!(tensorferry::inspect(&scratch.open(path), &InspectOptions::default()).unwrap())
}

#[test]
fn a_folder_tells_its_architecture_context_tokenizer_and_targets() {
    let scratch = base_and_adapter();
    let expected = json!({
        "architecture": "llama", "class": "LlamaForCausalLM", "context": 2048,
        "tokenizer": {"kind": "bpe", "tokens": 272, "chat_template": false},
        "targets": ["transformers", "mlx", "vllm", "llama.cpp", "ollama"], "projector": false,
    });
    let found = described(&scratch, "base");
    assert_eq!((&found["model"], &found["adapter"]), (&expected, &Json::Null));
    assert_eq!(described(&scratch, "base/model.safetensors")["model"], Json::Null);

    let config = json!({"model_type": "novel", "text_config": {"n_positions": 77}});
    scratch.write("base/config.json", config.to_string());
    let found = &described(&scratch, "base")["model"];
    assert_eq!((&found["context"], &found["targets"]), (&json!(77), &json!(["transformers"])));
}

#[test]
fn damaged_files_beside_the_weights_are_noted_and_do_not_stop_it() {
    let scratch = base_and_adapter();
    for file in ["config.json", "tokenizer.json"] {
        scratch.copy("samples/tiny-llama", "base");
        scratch.write(&format!("base/{file}"), "{");
        let found = described(&scratch, "base");
        assert_eq!(found["notices"][0]["code"], "not-described", "{file}");
        assert_eq!(found["tensors"].as_array().unwrap().len(), 20);
    }
}

#[test]
fn an_adapter_tells_its_rank_and_base_in_each_dialect() {
    let scratch = base_and_adapter();
    let mut config = scratch.json("adapter/adapter_config.json");
    config["base_model_name_or_path"] = json!("org/base");
    scratch.write("adapter/adapter_config.json", config.to_string());
    let expected = json!({"ranks": [2], "alpha": 3.0, "base": "org/base"});
    assert_eq!(described(&scratch, "adapter")["adapter"], expected);

    let base = Some(scratch.path("base"));
    scratch.convert("adapter", "adapter.gguf", |options| options.base = base).unwrap();
    let found = &described(&scratch, "adapter.gguf")["adapter"];
    assert_eq!(found["ranks"], json!([2]));
    assert!(found["base"].as_str().unwrap().ends_with("base"), "{found}");

    config["peft_type"] = json!("LOHA");
    scratch.write("adapter/adapter_config.json", config.to_string());
    let found = described(&scratch, "adapter");
    assert_eq!(found["adapter"], json!({"ranks": [], "alpha": null, "base": "org/base"}));
    assert_eq!(found["notices"][0]["code"], "not-described");
}

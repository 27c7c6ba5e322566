//! The input is a recipe. It is run on a one-layer Llama, and in reverse on what it made of that.
#![no_main]

use std::sync::{Arc, LazyLock};

use tensorferry::remap::{Builtins, Input, InputKind, Inputs, Plan, Recipe};
use tensorferry_fuzz::{MemoryFolder, limits, ok, read_tensors, source};
use tensorferry_store::{DType, Folder, Result, Tensor, TensorMap};

const CONFIG: &[u8] = br#"{
    "model_type": "llama", "vocab_size": 512, "hidden_size": 32, "intermediate_size": 8,
    "num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2, "tie_word_embeddings": true,
    "rope_scaling": {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 8192}
}"#;
const TOKENIZER: &[u8] = include_bytes!("../../crates/vocab/tests/fixtures/llama/tokenizer.model");
const MERGES: &[u8] = include_bytes!("../seeds/merges.txt");

const WEIGHTS: [(&str, &[usize]); 11] = [
    ("embed_tokens", &[512, 32]),
    ("norm", &[32]),
    ("layers.0.input_layernorm", &[32]),
    ("layers.0.post_attention_layernorm", &[32]),
    ("layers.0.self_attn.q_proj", &[32, 32]),
    ("layers.0.self_attn.k_proj", &[16, 32]),
    ("layers.0.self_attn.v_proj", &[16, 32]),
    ("layers.0.self_attn.o_proj", &[32, 32]),
    ("layers.0.mlp.gate_proj", &[8, 32]),
    ("layers.0.mlp.up_proj", &[8, 32]),
    ("layers.0.mlp.down_proj", &[32, 8]),
];

static MODEL: LazyLock<TensorMap> = LazyLock::new(|| model().expect("the model is well formed"));
static BUILTINS: LazyLock<Builtins> = LazyLock::new(tensorferry::builtins);

libfuzzer_sys::fuzz_target!(|text: &str| {
    let Some(recipe) = ok(text.parse::<Recipe>()) else { return };
    let plan = run(&recipe, &MODEL);
    if let Some(reversed) = ok(recipe.reverse()) {
        run(&reversed, plan.as_ref().map_or(&MODEL, |plan| &plan.outputs[0].tensors));
    }
});

fn model() -> Result<TensorMap> {
    let mut model = TensorMap::new();
    for (name, shape) in WEIGHTS {
        let values =
            (0..shape.iter().product()).map(|index: usize| (index % 61) as f32 - 30.0).collect();
        model.insert(
            format!("model.{name}.weight"),
            Tensor::from_vec(values, shape)?.cast(DType::F16)?,
        )?;
    }
    Ok(model)
}

fn run(recipe: &Recipe, store: &TensorMap) -> Option<Plan> {
    let folder: Arc<dyn Folder> =
        Arc::new(MemoryFolder::new([("config.json", CONFIG), ("tokenizer.model", TOKENIZER)]));
    let model = Input::from(store).with_folder(folder);
    let mut inputs = Inputs::new(model.clone()).limits(limits());
    for spec in recipe.inputs().filter(|spec| spec.name != "config") {
        let input = match spec.kind {
            InputKind::Model => model.clone(),
            InputKind::Json => Input::new("json").with_file(source(CONFIG)),
            _ => Input::new("file").with_file(source(MERGES)),
        };
        inputs = inputs.with(&spec.name, input);
    }

    ok(recipe.detects(&inputs));
    // Few recipes fit this model exactly; the second try takes the others further.
    let plan = ok(recipe.apply(&inputs, &BUILTINS))
        .or_else(|| ok(recipe.apply(&inputs.allow_incomplete(true).dtype("q8_0"), &BUILTINS)))?;
    plan.outputs.iter().for_each(|output| read_tensors(&output.tensors));
    Some(plan)
}

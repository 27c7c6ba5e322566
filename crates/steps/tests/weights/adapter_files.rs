//! What an adapter does to its base's config, tokenizer and templates.

use serde_json::{Value as Json, json};
use tensorferry_steps::merge_adapter;
use tensorferry_store::DType::F32;
use tensorferry_store::{Flaw, Folder, Model};

use crate::adapters::{adapter, language_model, pair, pair_and};
use crate::{flaws, names, noise};

type Files<'a> = &'a [(&'a str, Json)];

fn with_files(mut model: Model, files: Files<'_>) -> Model {
    for (path, content) in files {
        model.files.write(path, content.as_str().map_or(content.to_string(), str::to_owned));
    }
    model
}

fn merged(config: Json, base: Files<'_>, trained: Files<'_>) -> Model {
    let base = with_files(language_model(config, &[]), base);
    merge_adapter(base, &with_files(adapter(json!({}), &pair()), trained), 1.0).unwrap()
}

fn text(model: &Model, path: &str) -> Option<String> {
    Some(model.files.open(path).unwrap()?.read_text(&model.limits).unwrap())
}

fn tokenizer(eos: &str, pad: &str) -> [(&'static str, Json); 2] {
    let tokens = ["<end>", "<pad>", "<turn>", "<new>"];
    let count = if [eos, pad].contains(&"<new>") { 4 } else { 3 };
    let added: Vec<_> = (0..count).map(|id| json!({"id": id, "content": tokens[id]})).collect();
    [
        ("tokenizer.json", json!({"added_tokens": added})),
        ("tokenizer_config.json", json!({"eos_token": eos, "pad_token": {"content": pad}})),
    ]
}

#[test]
fn generation_stops_at_the_adapters_end_token_too() {
    let trained = tokenizer("<turn>", "<pad>");
    let stale = ("special_tokens_map.json", json!({"eos_token": "<end>"}));
    let generation = ("generation_config.json", json!({"eos_token_id": 0}));
    let model = merged(json!({"eos_token_id": 0}), &[generation, stale], &trained);
    let generation = model.json("generation_config.json").unwrap().unwrap();
    assert_eq!(generation, json!({"eos_token_id": [2, 0], "pad_token_id": 1}));
    let config = model.config().unwrap().unwrap();
    assert_eq!([&config["eos_token_id"], &config["pad_token_id"]], [2, 1]);

    let nested = merged(json!({"text_config": {"eos_token_id": 0}}), &[], &trained);
    assert_eq!(nested.config().unwrap().unwrap()["text_config"]["eos_token_id"], json!([2, 0]));
}

#[test]
fn a_new_token_needs_a_row_unless_it_only_pads() {
    let old = tokenizer("<end>", "<pad>");
    let ends = merged(json!({}), &old, &tokenizer("<new>", "<pad>"));
    assert_eq!(flaws(&ends), [(Flaw::Incomplete, "adapter-tokens-without-rows")]);
    let pads = merged(json!({}), &old, &tokenizer("<end>", "<new>"));
    assert_eq!((flaws(&pads), pads.config().unwrap().unwrap().get("pad_token_id")), (vec![], None));
}

#[test]
fn no_template_of_the_base_hides_the_adapters_and_none_is_lost() {
    let (default, tools) = ("chat_template.jinja", "additional_chat_templates/tools.jinja");
    let (rag, processors) = ("additional_chat_templates/rag.jinja", "chat_template.json");
    let file = |path, text: &str| (path, json!(text));
    let inline = |text: &str| ("tokenizer_config.json", json!({"chat_template": text}));
    let silent = ("tokenizer_config.json", json!({}));
    let processor = ("processor_config.json", json!({}));
    let named = [file(default, "old"), file(tools, "old"), file(rag, "old")];
    let legacy = [inline("old"), file(processors, "images")];
    let cases: [(Files<'_>, Files<'_>, _); 7] = [
        (&named, &[file(default, "new"), file(tools, "new")], "new new - -"),
        (&named, &[inline("new")], "new - - -"),
        (&named, std::slice::from_ref(&silent), "old old old -"),
        (&legacy, &[inline("old")], "- - - images"),
        (&legacy, &[inline("new")], "new - - images"),
        (&legacy, &[file(default, "new"), processor], "new - - -"),
        (&legacy, &[file(default, "new"), file(tools, "new")], "new new - -"),
    ];
    for (base, trained, expected) in cases {
        let model = merged(json!({}), base, trained);
        let found =
            [default, tools, rag, processors].map(|it| text(&model, it).unwrap_or("-".into()));
        assert_eq!(found.join(" "), expected);
    }
    let model = merged(json!({}), &legacy, &[silent]);
    assert_eq!(model.json("tokenizer_config.json").unwrap().unwrap()["chat_template"], "old");
}

#[test]
fn the_config_names_a_new_heads_class_and_labels() {
    let classify = |config: Json, settings: Json, files: Files<'_>| {
        let base = language_model(config, &[("lm_head.weight", noise(F32, &[3, 2]))]);
        let adapter = adapter(settings, &pair_and(&[("score.weight", noise(F32, &[2, 2]))]));
        merge_adapter(base, &with_files(adapter, files), 1.0).unwrap()
    };
    let noted = json!({"base_model_class": "YForZ", "parent_library": "transformers.models.y"});
    let task = |task: &str| json!({"task_type": task});
    let of_class = |class: &str| json!({"architectures": [class]});
    for (config, settings, class) in [
        (json!({}), task("SEQ_CLS"), "XForSequenceClassification"),
        (of_class("GPT2LMHeadModel"), task("TOKEN_CLS"), "GPT2ForTokenClassification"),
        (of_class("RoFormerForMaskedLM"), task("SEQ_CLS"), "RoFormerForSequenceClassification"),
        (
            json!({"model_type": "gemma3_text"}),
            task("SEQ_CLS"),
            "Gemma3TextForSequenceClassification",
        ),
        (json!({}), json!({"auto_mapping": noted, "modules_to_save": ["score"]}), "YForZ"),
    ] {
        let model = classify(config, settings, &[]);
        assert_eq!(names(&model), ["model.fc.weight", "model.embed_tokens.weight", "score.weight"]);
        let config = model.config().unwrap().unwrap();
        assert_eq!(config["architectures"], json!([class]));
        assert_eq!(config["label2id"], json!({"LABEL_0": 0, "LABEL_1": 1}));
    }

    let labels = json!({"0": "bad", "1": "good"});
    let model =
        classify(json!({}), task("SEQ_CLS"), &[("config.json", json!({"id2label": labels}))]);
    assert_eq!(model.config().unwrap().unwrap()["id2label"], labels);
    let unknown = classify(json!({}), json!({"modules_to_save": ["score"]}), &[]);
    assert_eq!(flaws(&unknown), [(Flaw::Incomplete, "adapter-new-head")]);
}

use serde_json::json;
use tensorferry_vocab::add_special_tokens;
use tensorferry_vocab::store::Limits;

use crate::support::Files;

fn extend(files: &Files) -> (Files, usize) {
    let extended = add_special_tokens(
        files,
        &["<image>", "</s>", "<answer>"],
        Some("<PAD>"),
        &Limits::default(),
    )
    .unwrap();
    (Files::new(extended.files), extended.size)
}

#[test]
fn new_tokens_get_the_next_ids_once() {
    let both = Files::fixture("llama");
    for original in
        [both.clone().without("tokenizer.json"), both.clone().without("tokenizer.model"), both]
    {
        let (files, len) = extend(&original);
        assert_eq!(len, 313);
        assert_eq!(
            files.json("added_tokens.json"),
            json!({"<image>": 310, "<answer>": 311, "<PAD>": 312})
        );
        assert_eq!(files.0.get("tokenizer.model"), original.0.get("tokenizer.model"));
        let read = files.read();
        assert_eq!([read.token(310), read.show("padding_token_id")], ["<image>:3", "312"]);

        let (again, len) = extend(&files);
        assert_eq!((again.0, len), (files.0, 313));
    }
}

#[test]
fn every_list_of_added_tokens_is_extended() {
    let config = json!({
        "pad_token": "<unk>", "added_tokens_decoder": {}, "additional_special_tokens": ["<old>"],
    });
    let original = Files::fixture("llama").config(config).with("chat_template.jinja", "{{ text }}");
    let (files, len) = extend(&original);
    assert_eq!(len, 313);
    let (config, json) = (files.json("tokenizer_config.json"), files.json("tokenizer.json"));
    assert_eq!(config["pad_token"], "<unk>");
    assert_eq!(config["added_tokens_decoder"]["311"]["content"], "<image>");
    assert_eq!(
        config["additional_special_tokens"],
        json!(["<old>", "<image>", "</s>", "<answer>"])
    );
    let last = json["added_tokens"].as_array().unwrap().last().unwrap();
    assert_eq!(
        json!([last["id"], last["content"], last["special"]]),
        json!([312, "<answer>", true])
    );
    assert_eq!(json["model"], original.json("tokenizer.json")["model"]);
    assert_eq!(files.0["chat_template.jinja"], b"{{ text }}");
}

#[test]
fn the_ids_are_those_of_the_tokens_and_of_an_added_pad_token() {
    let ids = |files: &Files| {
        let tokens = ["<image>", "</s>"];
        add_special_tokens(files, &tokens, Some("<PAD>"), &Limits::default()).unwrap().ids
    };
    assert_eq!(ids(&Files::fixture("llama")), [310, 2, 311]);
    assert_eq!(ids(&Files::fixture("llama").config(json!({"pad_token": "<unk>"}))), [310, 2]);
}

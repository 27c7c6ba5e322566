use serde_json::{Value as Json, json};
use tensorferry_vocab::Vocab;

use crate::support::{Files, assert_has};

/// The byte-level fixture with `tokens` added from the id 287 on.
fn with_added(tokens: &[&str]) -> Files {
    Files::fixture("gpt2")
        .with("added_tokens.json", Json::from_iter(tokens.iter().copied().zip(287..)))
}

fn with_leading(files: Files, ids: &[u32]) -> Files {
    let template = json!({
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": "start"}}, {"Sequence": {"id": "A"}}],
        "special_tokens": {"start": {"ids": ids}},
    });
    files.edit(|json| {
        json["post_processor"] =
            json!({"type": "Sequence", "processors": [{"type": "ByteLevel"}, template]})
    })
}

#[test]
fn the_post_processor_outranks_the_config() {
    let files =
        with_added(&["<a>", "<b>"]).config(json!({"bos_token": "<a>", "add_bos_token": false}));
    let read = with_leading(files.clone(), &[288]).read();
    assert_eq!(read.show("bos_token_id add_bos_token add_eos_token"), "288 true false");
    assert_has(&read.notices, "though its config says false");
    assert_has(&with_leading(files.clone(), &[287, 288]).read().notices, "several tokens");
    assert_has(&with_leading(files, &[999]).error(), "the token 999");
}

#[test]
fn without_a_post_processor_the_config_and_class_decide() {
    let files = Files::fixture("llama").edit(|json| json["post_processor"] = Json::Null);
    let adds = |config| files.clone().config(config).read().show("add_bos_token add_eos_token");
    assert_eq!(adds(json!({"tokenizer_class": "PreTrainedTokenizerFast"})), "false false");
    assert_eq!(adds(json!({"tokenizer_class": "GemmaTokenizer"})), "true false");
    assert_eq!(adds(json!({"add_eos_token": true})), "false true");
}

#[test]
fn names_outrank_numbers() {
    let files = with_added(&["<a>", "<b>"])
        .with("special_tokens_map.json", json!({"eos_token": {"content": "<a>"}}))
        .with(
            "config.json",
            json!({"eos_token_id": 0, "pad_token_id": -1, "text_config": {"bos_token_id": 288}}),
        );
    assert_eq!(files.read().show("eos_token_id bos_token_id padding_token_id"), "287 288 -");
}

#[test]
fn an_ordinary_token_with_a_role_stays_ordinary() {
    let files = Files::fixture("gpt2")
        .without("tokenizer.json")
        .with("config.json", json!({"pad_token_id": 1}));
    assert_eq!(files.read().token(1), "!:1");
}

#[test]
fn further_stop_tokens_end_a_turn_or_a_message() {
    let files = with_added(&["<|assistant|>", "<|end|>", "<third>", "<fourth>"]);
    let stopping = |ids: &[u32]| {
        files.clone().with("generation_config.json", json!({"eos_token_id": ids})).read()
    };
    assert_eq!(
        stopping(&[0, 287, 288]).show("eos_token_id eot_token_id eom_token_id"),
        "0 288 287"
    );
    assert_eq!(stopping(&[288, 0]).show("eos_token_id eot_token_id eom_token_id"), "288 288 -");
    assert_has(&stopping(&[0, 287, 288, 289, 290]).notices, "stop tokens <fourth>");
}

#[test]
fn chat_templates_are_found_wherever_they_are_kept() {
    let templates = |files: &Files| {
        let metadata = files.read().metadata;
        ["", ".tool_use", "s"].map(|end| {
            metadata
                .get(&format!("tokenizer.chat_template{end}"))
                .map(ToString::to_string)
                .unwrap_or_default()
        })
    };
    let list = json!([{"name": "default", "template": "a"}, {"name": "tool-use", "template": "b"}]);
    let files = Files::fixture("gpt2").config(json!({"chat_template": list}));
    assert_eq!(templates(&files), ["a", "b", "[tool_use]"]);
    let files = files.with("chat_template.json", json!({"chat_template": "c"}));
    assert_eq!(templates(&files), ["c", "", ""]);
    let files = files
        .with("chat_template.jinja", "d\r\n")
        .with("additional_chat_templates/tool_use.jinja", "e");
    assert_eq!(templates(&files), ["d\n", "e", "[tool_use]"]);
    assert_eq!(templates(&files.read().export().unwrap()), templates(&files));
}

#[test]
fn a_pair_is_joined_as_the_post_processor_joins_it() {
    let joined = |files: Files| files.read().show("add_eos_token add_sep_token");
    assert_eq!(joined(Files::fixture("bert")), "true false");
    assert_eq!(joined(Files::fixture("bert").without("tokenizer.json")), "true false");

    let (start, end) =
        (json!({"SpecialToken": {"id": "<a>"}}), json!({"SpecialToken": {"id": "<b>"}}));
    let (a, b) = (json!({"Sequence": {"id": "A"}}), json!({"Sequence": {"id": "B"}}));
    let template = json!({
        "type": "TemplateProcessing",
        "single": [start, a, end],
        "pair": [start, a, end, end, b, end],
        "special_tokens": {"<a>": {"ids": [287]}, "<b>": {"ids": [288]}},
    });
    let roberta = json!({"type": "RobertaProcessing", "cls": ["<a>", 287], "sep": ["<b>", 288]});
    for processor in [template, roberta] {
        let read =
            with_added(&["<a>", "<b>"]).edit(|json| json["post_processor"] = processor).read();
        assert_eq!(read.show("add_eos_token add_sep_token seperator_token_id"), "true true 288");
    }
}

#[test]
fn the_whole_list_of_stop_tokens_comes_back() {
    let files = with_added(&["<|end_of_text|>", "<|eom_id|>", "<|eot_id|>"]);
    let back =
        |files: Files| Vocab::from_metadata(&files.read().metadata).unwrap().config_ids().eos;
    let chat = files
        .clone()
        .config(json!({"eos_token": "<|eot_id|>"}))
        .with("generation_config.json", json!({"eos_token_id": [287, 288, 289]}));
    assert_eq!(back(chat), [287, 288, 289]);
    assert_eq!(back(files.config(json!({"eos_token": "<|end_of_text|>"}))), [287]);
}

#[test]
fn another_tools_file_stops_where_llama_cpp_does() {
    let stops = |tokens: &[&str]| {
        let mut metadata = with_added(tokens).read().metadata;
        metadata.remove("tokenizer.ggml.eos_token_ids");
        Vocab::from_metadata(&metadata).unwrap().config_ids().eos
    };
    assert_eq!(stops(&["</s>", "<end_of_turn>", "<|end|>"]), [0, 288, 289]);
    assert_eq!(stops(&["<|return|>", "<|end|>", "<|call|>"]), [0, 287, 289]);
}

#[test]
fn an_id_without_a_token_yields_to_the_default() {
    let mut metadata = Files::fixture("llama").read().metadata;
    for role in ["bos", "eos", "padding"] {
        metadata.insert(format!("tokenizer.ggml.{role}_token_id"), 310u32);
    }
    let ids = Vocab::from_metadata(&metadata).unwrap().config_ids();
    assert_eq!((ids.bos, ids.eos, ids.pad), (Some(1), vec![2], None));
}

#[test]
fn codellama_stops_at_the_end_of_an_infill() {
    let files = Files::fixture("llama").with("added_tokens.json", json!({"▁<EOT>": 310}));
    assert_eq!(files.read().show("eos_token_id eot_token_id"), "2 310");
}

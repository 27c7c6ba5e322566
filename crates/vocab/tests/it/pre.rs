use serde_json::{Value, json};

use crate::support::{Files, assert_has};

const LLAMA3: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*",
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
);

fn split(regex: &str) -> Value {
    json!({"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated", "invert": false})
}

fn splitting(step: Value, use_regex: bool, ignore_merges: bool) -> Files {
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "use_regex": use_regex});
    Files::fixture("gpt2").edit(|json| {
        json["pre_tokenizer"] = json!({"type": "Sequence", "pretokenizers": [step, bytes]});
        json["model"]["ignore_merges"] = ignore_merges.into();
    })
}

#[test]
fn the_structure_gives_the_name() {
    let mut inverted = split(LLAMA3);
    (inverted["behavior"], inverted["invert"]) = ("Removed".into(), true.into());
    for (files, name) in [
        (splitting(split(LLAMA3), false, true), "llama-bpe"),
        (splitting(split(&LLAMA3.replace(r"\r\n", "\r\n")), false, true), "llama-bpe"),
        (splitting(inverted, false, false), "dbrx"),
        (splitting(split(&LLAMA3.replace("{1,3}", "")), false, false), "qwen2"),
        (splitting(json!({"type": "Digits", "individual_digits": true}), true, false), "smollm"),
        (splitting(split(r"\p{N}"), true, false), "smollm"),
    ] {
        let read = files.read();
        assert_eq!((read.show("pre").as_str(), read.notices.as_str()), (name, ""));
    }
}

#[test]
fn a_name_survives_the_way_back() {
    let names = "gpt-2 smollm llama-bpe dbrx qwen2 qwen35 tekken gpt-4o tiny_aya seed-coder \
                 minicpm5 bailingmoe exaone-moe bloom viking falcon deepseek-v3 deepseek-coder \
                 deepseek-llm jais-2 kimi-k2 afmoe";
    for name in names.split(' ') {
        let mut named =
            Files::fixture("gpt2").try_read(|options| options.pre = Some(name.into())).unwrap();
        named.metadata.remove("tokenizer.original.ignore_merges");
        assert_eq!(named.export().unwrap().read().show("pre"), name);
    }
}

#[test]
fn an_unknown_structure_must_be_named() {
    for files in [
        splitting(split(r"\w+"), false, false),
        splitting(split(LLAMA3), true, true),
        Files::fixture("gpt2").edit(|json| json["normalizer"] = json!({"type": "Lowercase"})),
        splitting(split(LLAMA3), false, true).edit(|json| {
            json["pre_tokenizer"]["pretokenizers"][1]["add_prefix_space"] = true.into()
        }),
        Files::fixture("gpt2")
            .without("tokenizer.json")
            .config(json!({"tokenizer_class": "CLIPTokenizer"})),
    ] {
        assert_has(&files.error(), "options.set = pre=NAME");
        assert_eq!(
            files.try_read(|options| options.pre = Some("qwen2".into())).unwrap().show("pre"),
            "qwen2"
        );
    }
}

#[test]
fn doubts_about_the_name_are_noticed() {
    let misspelt =
        Files::fixture("gpt2").try_read(|options| options.pre = Some("gpt2".into())).unwrap();
    assert_has(&misspelt.notices, "check that llama.cpp has it");
}

#[test]
fn ignore_merges_matters_only_for_tokens_that_merging_misses() {
    let files = splitting(split(r"\p{N}"), true, true);
    assert_eq!(files.read().notices, "");
    let read = files.edit(|json| json["model"]["vocab"]["Ġquay"] = 287.into()).read();
    assert_has(&read.notices, "`ignore_merges`, so these words may get other ids: Ġquay");
    assert_eq!(read.export().unwrap().json("tokenizer.json")["model"]["ignore_merges"], true);
}

#[test]
fn a_prefix_space_is_noticed_and_comes_back() {
    let in_json =
        Files::fixture("gpt2").edit(|json| json["pre_tokenizer"]["add_prefix_space"] = true.into());
    let config = |on| json!({"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": on});
    let in_config = Files::fixture("gpt2").config(config(true));
    for files in [in_json.clone(), in_config.clone().without("tokenizer.json"), in_config] {
        let read = files.read();
        assert_has(&read.notices, "add_prefix_space");
        let json = read.export().unwrap().json("tokenizer.json");
        assert_eq!(json["pre_tokenizer"]["pretokenizers"][0]["add_prefix_space"], true);
    }
    assert_eq!(in_json.config(config(false)).read().notices, "");
}

#[test]
fn only_a_mistral_has_llama_3s_regex_corrected() {
    let llama3 = splitting(split(LLAMA3), false, true);
    let of_type =
        |files: &Files, name| files.clone().with("config.json", json!({"model_type": name}));
    let with_bos = llama3.clone().with("added_tokens.json", json!({"<s>": 287}));
    let corrected = of_type(&with_bos, "mistral3").read();
    assert_eq!(corrected.show("pre"), "tekken");
    assert_has(&corrected.notices, "fix_mistral_regex");
    assert_eq!(of_type(&with_bos, "llama").read().show("pre"), "llama-bpe");
    assert_eq!(of_type(&llama3, "mistral").read().show("pre"), "llama-bpe");
    assert_eq!(llama3.config(json!({"fix_mistral_regex": true})).read().show("pre"), "tekken");
}

#[test]
fn falcon3_splits_as_falcon_does_unless_a_token_joins_digits() {
    let steps = json!([
        {"type": "Punctuation", "behavior": "Contiguous"},
        {"type": "ByteLevel", "add_prefix_space": false, "use_regex": true},
        {"type": "Digits", "individual_digits": true},
    ]);
    let files = Files::fixture("gpt2")
        .edit(|json| json["pre_tokenizer"] = json!({"type": "Sequence", "pretokenizers": steps}));
    let read = files.read();
    assert_eq!((read.show("pre").as_str(), read.notices.as_str()), ("falcon", ""));
    let joined = files.edit(|json| json["model"]["vocab"]["42"] = 287.into());
    assert_has(&joined.read().notices, "each digit");
}

#[test]
fn bare_merges_split_as_their_class_does() {
    let files = Files::fixture("gpt2")
        .without("tokenizer.json")
        .with("config.json", json!({"model_type": "qwen3"}));
    assert_eq!(files.read().show("pre normalizer.nfc"), "qwen2 true");
}

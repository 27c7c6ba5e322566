use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};
use tensorferry_vocab::store::{ErrorKind, Limits, Value as Meta};
use tensorferry_vocab::{Vocab, add_special_tokens};

use crate::support::{Files, assert_has};

#[test]
fn a_file_cut_anywhere_is_truncated() {
    for (fixture, name) in [("t5", "spiece.model"), ("bert", "tokenizer.json")] {
        let whole = &Files::fixture(fixture).0[name];
        for len in 0..whole.len() {
            let error = Files::new([(name.to_owned(), whole[..len].to_vec())])
                .try_read(|_| {})
                .unwrap_err();
            assert_eq!(
                (error.kind(), error.file()),
                (ErrorKind::Truncated, Some(name)),
                "{len}: {error}"
            );
        }
    }
}

#[test]
fn merges_cut_at_a_line_are_noticed() {
    let files = Files::fixture("gpt2").without("tokenizer.json");
    let start = str::from_utf8(&files.0["merges.txt"])
        .unwrap()
        .lines()
        .take(5)
        .collect::<Vec<_>>()
        .join("\n");
    assert_has(&files.with("merges.txt", start).read().notices, "cut short");
}

#[test]
fn each_fault_is_named() {
    let (empty, gpt2) = (Files::default, || Files::fixture("gpt2"));
    for (files, cause) in [
        (empty(), "model: there is no tokenizer"),
        (empty().with("vocab.txt", ""), "vocab.txt: it holds no tokens"),
        (
            empty().with("tokenizer.model", "version https://git-lfs.github.com/spec/v1"),
            "git lfs pull",
        ),
        (empty().with("tokenizer.model", "<html>"), "not a SentencePiece model"),
        (
            empty().with("tokenizer.model", "IQ== 0\nIg== 2\n"),
            "line 2 is not a token with the rank 1",
        ),
        (empty().with("sentencepiece.bpe.model", ""), "how this tokenizer numbers the pieces"),
        (gpt2().without("tokenizer.json").without("merges.txt"), "`merges.txt` is missing"),
        (gpt2().without("tokenizer.json").with("merges.txt", "x y"), "merges.txt: line 1"),
        (gpt2().edit(|json| json["model"]["type"] = "WordLevel".into()), "`WordLevel`"),
        (gpt2().edit(|json| json["model"]["vocab"]["twin"] = 1.into()), "both have the id 1"),
        (gpt2().edit(|json| json["model"]["merges"][0] = json!(["a"])), "a merge of two tokens"),
        (gpt2().edit(|json| json["model"]["end_of_word_suffix"] = "</w>".into()), "`</w>`"),
        (gpt2().config(json!({"chat_template": 1})), "tokenizer_config.json: `chat_template`"),
        (gpt2().config(json!({"added_tokens_decoder": {"x": {}}})), "tokenizer_config.json: `x`"),
    ] {
        assert_has(&files.error(), cause);
    }
}

#[test]
fn a_huge_id_allocates_nothing() {
    for result in [
        Files::fixture("gpt2")
            .edit(|json| json["model"]["vocab"]["far"] = u32::MAX.into())
            .try_read(|_| {}),
        Files::fixture("gpt2")
            .with("added_tokens.json", json!({"far": usize::MAX}))
            .try_read(|_| {}),
        Files::fixture("t5")
            .without("tokenizer.json")
            .config(json!({"extra_ids": u32::MAX}))
            .try_read(|_| {}),
        Files::fixture("bert").try_read(|options| options.size = Some(usize::MAX)),
    ] {
        assert_eq!(result.unwrap_err().kind(), ErrorKind::Limit);
    }
}

/// The pointer of each part of `json`, leaving out most of a long list.
fn pointers(json: &Value, at: String) -> Vec<String> {
    let children: Vec<(String, &Value)> = match json {
        Value::Array(items) => {
            items.iter().enumerate().map(|(index, item)| (index.to_string(), item)).collect()
        }
        Value::Object(map) => {
            map.iter().map(|(key, item)| (key.replace('/', "~1"), item)).collect()
        }
        _ => Vec::new(),
    };
    let below = children
        .into_iter()
        .take(10)
        .flat_map(|(key, child)| pointers(child, format!("{at}/{key}")));
    below.chain([at.clone()]).collect()
}

/// Every outcome is a whole vocabulary or an error that names a file.
fn check(files: &Files) {
    match files.try_read(|_| {}) {
        Ok(read) => {
            assert_eq!(read.list("tokens").len(), read.list("token_type").len());
            let _ = read.export();
            let _ = add_special_tokens(files, &["<image>"], Some("<PAD>"), &Limits::default());
        }
        Err(error) => assert!(error.file().is_some(), "{error}"),
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    })]

    #[test]
    fn any_value_may_stand_anywhere(
        fixture in select(&["gpt2", "llama", "t5", "bert"][..]),
        place: Index,
        value in select(json!([null, true, -1, 999, "", [], {}]).as_array().unwrap().clone()),
    ) {
        check(&Files::fixture(fixture).edit(|json| {
            let pointer = place.get(&pointers(json, String::new())).clone();
            *json.pointer_mut(&pointer).unwrap() = value;
        }));
    }

    #[test]
    fn any_key_of_a_gguf_may_have_any_value(
        fixture in select(&["gpt2", "llama", "t5", "bert"][..]),
        place: Index,
        value in select(vec![
            true.into(), 999u32.into(), (-1i32).into(), "gemma4".into(), "bert".into(),
            vec![-1i32, 999].into(), vec![String::new()].into(), Meta::from(Vec::<f32>::new()),
        ]),
    ) {
        let mut metadata = Files::fixture(fixture).read().metadata;
        let mut keys: Vec<String> = metadata.iter().map(|(key, _)| key.to_owned()).collect();
        keys.push("tokenizer.ggml.eos_token_ids".to_owned());
        metadata.insert(place.get(&keys), value);
        if let Ok(vocab) = Vocab::from_metadata(&metadata) {
            let ids = vocab.config_ids();
            let mut all = ids.eos.iter().chain(&ids.bos).chain(&ids.pad);
            prop_assert!(all.all(|&id| id < vocab.len()));
            let _ = vocab.export();
        }
    }

    #[test]
    fn any_byte_of_a_model_may_change(place: Index, byte: u8) {
        let mut files = Files::fixture("llama").without("tokenizer.json");
        *place.get_mut(files.0.get_mut("tokenizer.model").unwrap()) = byte;
        check(&files);
    }
}

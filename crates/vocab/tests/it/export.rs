use serde_json::json;
use tensorferry_vocab::Vocab;
use tensorferry_vocab::store::{Metadata, Value};

use crate::support::{Files, assert_has};

#[test]
fn byte_level_bpe_comes_back_without_its_padding() {
    let original = Files::fixture("gpt2");
    let files = original.try_read(|options| options.size = Some(300)).unwrap().export().unwrap();
    let (before, after) = (original.json("tokenizer.json"), files.json("tokenizer.json"));
    for part in ["/model/vocab", "/model/merges", "/added_tokens"] {
        assert_eq!(after.pointer(part).unwrap(), before.pointer(part).unwrap(), "{part}");
    }
    assert_eq!(files.json("tokenizer_config.json")["eos_token"], "<|endoftext|>");
}

#[test]
fn a_gap_keeps_the_ids_after_it() {
    let read = Files::fixture("gpt2").with("added_tokens.json", json!({"<think>": 290})).read();
    let files = read.export().unwrap();
    assert_eq!(files.json("tokenizer.json")["model"]["vocab"]["<think>"], 290);
    assert_eq!(files.read().list("token_type"), read.list("token_type"));
}

#[test]
fn sentencepiece_gets_the_merges_that_transformers_derives() {
    let original = Files::fixture("llama");
    let files = original.clone().without("tokenizer.json").read().export().unwrap();
    let joined = |files: &Files| {
        let merges: Vec<[String; 2]> =
            serde_json::from_value(files.json("tokenizer.json")["model"]["merges"].take()).unwrap();
        merges
            .iter()
            .map(|halves| halves.concat())
            .filter(|piece| piece != "▁▁")
            .collect::<Vec<_>>()
    };
    assert_eq!(joined(&files), joined(&original));
    let json = files.json("tokenizer.json");
    assert_eq!(json["model"]["vocab"], original.json("tokenizer.json")["model"]["vocab"]);
    assert_eq!(json["normalizer"]["normalizers"][0]["type"], "Prepend");
    assert_eq!(json["post_processor"]["special_tokens"]["<s>"]["ids"], json!([1]));
}

#[test]
fn a_metaspace_step_comes_back() {
    let original = Files::fixture("llama");
    let files = original.read().export().unwrap();
    assert_eq!(
        files.json("tokenizer.json")["pre_tokenizer"],
        original.json("tokenizer.json")["pre_tokenizer"]
    );
}

#[test]
fn a_unigram_model_comes_back_as_it_went() {
    let read = Files::fixture("t5").read();
    let again = read.export().unwrap().read();
    for key in ["tokens", "token_type", "precompiled_charsmap"] {
        let key = format!("tokenizer.ggml.{key}");
        assert_eq!(again.metadata.get(&key).unwrap(), read.metadata.get(&key).unwrap(), "{key}");
    }
    assert_eq!(again.list("scores")[3..], read.list("scores")[3..]);
    let settings =
        "add_eos_token eos_token_id unknown_token_id add_space_prefix remove_extra_whitespaces";
    assert_eq!(again.show(settings), read.show(settings));
}

#[test]
fn wordpiece_gets_its_own_spelling_back() {
    let original = Files::fixture("bert");
    let (before, after) =
        (original.json("tokenizer.json"), original.read().export().unwrap().json("tokenizer.json"));
    for part in ["/model", "/pre_tokenizer"] {
        assert_eq!(after.pointer(part).unwrap(), before.pointer(part).unwrap(), "{part}");
    }
}

#[test]
fn the_unknown_token_is_found_by_its_type_before_its_customary_id() {
    let mut read = Files::fixture("t5").read();
    let mut types = vec![1i32; read.list("tokens").len()];
    types[3] = 2;
    read.metadata.insert("tokenizer.ggml.token_type", types);
    read.metadata.remove("tokenizer.ggml.unknown_token_id");
    assert_eq!(read.export().unwrap().json("tokenizer.json")["model"]["unk_id"], 3);
}

#[test]
fn only_tokenizer_keys_are_taken() {
    let expected = Files::fixture("bert").read().metadata;
    let mut metadata = expected.clone();
    metadata.insert("general.name", "ferry");
    assert_eq!(Vocab::from_metadata(&metadata).unwrap().into_metadata(), expected);
    assert_has(
        &Vocab::from_metadata(&Metadata::new()).unwrap_err().to_string(),
        "no `tokenizer.ggml.tokens`",
    );
}

#[test]
fn metadata_that_makes_no_tokenizer_is_refused() {
    for (fixture, key, value, cause) in [
        ("gpt2", "pre", Value::from("default"), "pre-tokenizer `default`"),
        ("gpt2", "model", "rwkv".into(), "a `rwkv` tokenizer"),
        ("gpt2", "merges", vec!["abc".to_owned()].into(), "not two tokens"),
        ("gpt2", "tokens", 7u32.into(), "must be [string]"),
        ("gpt2", "tokens", vec!["a".to_owned(); 287].into(), "`a` twice"),
        ("gpt2", "tokens", vec![vec![0xffu8]].into(), "not UTF-8"),
        ("gpt2", "token_type", vec![1i32].into(), "1 items for 287 tokens"),
        ("llama", "scores", vec![0f32].into(), "1 items for 310 tokens"),
    ] {
        let mut read = Files::fixture(fixture).read();
        read.metadata.insert(format!("tokenizer.ggml.{key}"), value);
        assert_has(&read.export().unwrap_err().to_string(), cause);
    }
}

fn notices(metadata: &Metadata) -> Vec<String> {
    let exported = Vocab::from_metadata(metadata).unwrap().export().unwrap();
    exported.notices.iter().map(|notice| notice.code().to_owned()).collect()
}

#[test]
fn flat_scores_yield_to_listed_merges() {
    let mut read = Files::fixture("llama").read();
    assert!(notices(&read.metadata).is_empty());
    read.metadata.insert("tokenizer.ggml.scores", vec![-1000f32; 310]);
    assert_eq!(notices(&read.metadata), ["scores-flat"]);
    let merges = Files::fixture("llama").json("tokenizer.json")["model"]["merges"].take();
    let pairs: Vec<[String; 2]> = serde_json::from_value(merges.clone()).unwrap();
    let listed: Vec<String> = pairs.iter().map(|pair| pair.join(" ")).collect();
    read.metadata.insert("tokenizer.ggml.merges", listed);
    assert_eq!(read.export().unwrap().json("tokenizer.json")["model"]["merges"], merges);
}

#[test]
fn a_file_that_names_no_pre_tokenizer_gets_gpt2s_only_if_its_tokens_fit() {
    let mut old = Files::fixture("gpt2").read();
    old.metadata.remove("tokenizer.ggml.pre");
    assert_eq!(notices(&old.metadata), ["pre-tokenizer-assumed"]);

    let mut later =
        Files::fixture("gpt2").edit(|json| json["model"]["vocab"][".Ċ"] = 287.into()).read();
    later.metadata.remove("tokenizer.ggml.pre");
    assert_has(&later.export().unwrap_err().to_string(), "pre-tokenizer `default`");
}

#[test]
fn a_decoded_line_feed_is_spelled_again() {
    let mut read = Files::fixture("gpt2").read();
    let tokens: Vec<String> =
        read.list("tokens").iter().map(|text| text.replace('Ċ', "\n")).collect();
    read.metadata.insert("tokenizer.ggml.tokens", tokens);
    let vocab = |files: Files| files.json("tokenizer.json")["model"]["vocab"].take();
    assert_eq!(vocab(read.export().unwrap()), vocab(Files::fixture("gpt2")));
}

#[test]
fn a_merge_of_what_is_no_token_is_left_out() {
    let mut read = Files::fixture("gpt2").read();
    read.metadata.insert("tokenizer.ggml.merges", vec!["t h".to_owned(), "q q".to_owned()]);
    assert_eq!(notices(&read.metadata), ["merges-left-out"]);
    assert_eq!(
        read.export().unwrap().json("tokenizer.json")["model"]["merges"],
        json!([["t", "h"]])
    );
}

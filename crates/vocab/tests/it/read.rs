use serde_json::json;
use tensorferry_vocab::store::Value;
use tensorferry_vocab::{Kind, Options, Vocab, find_tokens};

use crate::support::{Files, assert_has};

fn llama_model() -> Files {
    Files::fixture("llama").without("tokenizer.json")
}

#[test]
fn byte_level_bpe_is_the_same_from_either_set_of_files() {
    let read = Files::fixture("gpt2").read();
    assert_eq!(
        read.show("model pre bos_token_id eos_token_id add_bos_token scores"),
        "gpt2 gpt-2 0 0 false -"
    );
    assert_eq!([read.token(0), read.token(1)], ["<|endoftext|>:3", "!:1"]);
    assert_eq!(read.list("merges").len(), 30);
    assert_eq!(Files::fixture("gpt2").without("tokenizer.json").read().metadata, read.metadata);
}

#[test]
fn merges_may_be_strings_or_pairs() {
    for merges in [json!(["t h", "Ġ th"]), json!([["t", "h"], ["Ġ", "th"]])] {
        let files = Files::fixture("gpt2").edit(|json| json["model"]["merges"] = merges);
        assert_eq!(files.read().list("merges"), ["t h", "Ġ th"]);
    }
}

#[test]
fn keys_have_the_types_that_llama_cpp_wants() {
    let metadata = Files::fixture("t5").read().metadata;
    let types =
        ["tokens", "scores", "token_type", "eos_token_id", "add_eos_token", "precompiled_charsmap"]
            .map(|key| {
                metadata.get(&format!("tokenizer.ggml.{key}")).map(Value::type_name).unwrap()
            });
    assert_eq!(types, ["[string]", "[f32]", "[i32]", "u32", "bool", "[u8]"]);
}

#[test]
fn a_sentencepiece_model_stands_alone() {
    let read = llama_model().read();
    assert_eq!(
        read.show("model pre unknown_token_id bos_token_id eos_token_id"),
        "llama default 0 1 2"
    );
    assert_eq!(read.show("add_bos_token add_eos_token add_space_prefix"), "true false true");
    assert_eq!([0, 1, 3, 5].map(|id| read.token(id)), ["<unk>:2", "<s>:3", "<turn>:1", "<0x00>:6"]);
    assert_eq!(read.notices, "");
}

#[test]
fn without_a_space_prefix_user_defined_pieces_are_matched_in_the_raw_text() {
    let read = llama_model().config(json!({"add_prefix_space": false})).read();
    assert_eq!([read.token(3), read.token(4)], ["<turn>:4", "  :4"]);
}

#[test]
fn scores_from_merges_rank_the_pieces_as_the_model_does() {
    let ranking = |files: Files| {
        let read = files.read();
        let (tokens, scores) = (read.list("tokens"), read.list("scores"));
        let mut ids: Vec<_> =
            (261..310).rev().filter(|&id| tokens[id].chars().count() > 1).collect();
        ids.sort_by_key(|&id| -scores[id].parse::<f32>().unwrap() as i64);
        ids
    };
    let expected = ranking(llama_model());
    assert!(expected.len() > 20);
    assert_eq!(ranking(Files::fixture("llama").without("tokenizer.model")), expected);
}

#[test]
fn a_stale_sentencepiece_model_yields_to_tokenizer_json() {
    let read =
        Files::fixture("llama").edit(|json| json["model"]["vocab"]["▁new"] = 310.into()).read();
    assert_eq!(read.token(310), "▁new:1");
    assert_has(&read.notices, "tokenizer.model differs");
}

#[test]
fn added_tokens_come_from_both_files_and_gaps_are_padded() {
    let decoder =
        json!({"310": {"content": "<image>", "special": true}, "313": {"content": "<|tool|>"}});
    let files = llama_model()
        .with("added_tokens.json", json!({"<image>": 310, "word": 311}))
        .config(json!({"added_tokens_decoder": decoder, "pad_token": "<filler>"}));
    let read = files.read();
    let expected = ["<image>:3", "word:4", "[PAD312]:5", "<|tool|>:3", "<filler>:3"];
    assert_eq!([310, 311, 312, 313, 314].map(|id| read.token(id)), expected);

    let plain =
        files.try_read(|options| options.kind = "sentencepiece-plain".parse().ok()).unwrap();
    assert_eq!([4, 310, 312].map(|id| plain.token(id)), ["▁▁:4", "<image>:4", "[PAD312]:2"]);
}

#[test]
fn t5_keeps_its_sentinels_whichever_files_there_are() {
    let both = Files::fixture("t5").config(json!({"extra_ids": 3}));
    let expected =
        both.read().metadata.get("tokenizer.ggml.precompiled_charsmap").cloned().unwrap();
    for files in
        [both.clone().without("spiece.model"), both.clone().without("tokenizer.json"), both]
    {
        let read = files.read();
        assert_eq!([read.token(32), read.token(34)], ["<extra_id_2>:3", "<extra_id_0>:3"]);
        assert_eq!(read.show("model eos_token_id unknown_token_id add_eos_token"), "t5 1 2 true");
        assert_eq!(read.show("add_space_prefix remove_extra_whitespaces"), "true true");
        assert_eq!(read.metadata.get("tokenizer.ggml.precompiled_charsmap"), Some(&expected));
    }
}

#[test]
fn wordpiece_marks_the_starts_of_words() {
    let read = Files::fixture("bert").read();
    assert_eq!([2, 6, 7].map(|id| read.token(id)), ["[CLS]:3", "▁ferry:1", "man:1"]);
    assert_eq!(read.show("bos_token_id eos_token_id seperator_token_id mask_token_id"), "2 3 3 4");
    assert_eq!(read.show("normalizer.lowercase add_bos_token add_eos_token"), "true true true");
    assert_eq!(Files::fixture("bert").without("tokenizer.json").read().metadata, read.metadata);
}

#[test]
fn cased_wordpiece_stays_cased() {
    let json = Files::fixture("bert").edit(|json| json["normalizer"]["lowercase"] = false.into());
    let list =
        Files::fixture("bert").without("tokenizer.json").config(json!({"do_lower_case": false}));
    for read in [json.read(), list.read()] {
        assert_eq!(read.show("normalizer.lowercase normalizer.strip_accents"), "false false");
    }
}

#[test]
fn no_token_is_written_twice() {
    let read = llama_model().with("added_tokens.json", json!({"<s>": 310})).read();
    assert_eq!(read.token(310), "[PAD310]:5");
    assert_has(&read.notices, "keep only the first: <s>");
    assert_eq!(
        Files::default().with("vocab.txt", "a\nb\na\n").read().list("tokens"),
        ["[PAD0]", "▁b", "▁a"]
    );
}

#[test]
fn the_size_pads_but_never_cuts_a_token_of_the_model() {
    let sized = |files: &Files, size| files.try_read(|options| options.size = Some(size));
    let llama = llama_model().with("added_tokens.json", json!({"<image>": 310}));
    assert_eq!(sized(&llama, 320).unwrap().token(319), "[PAD319]:5");
    assert_has(&sized(&llama, 310).unwrap().notices, "left out: <image>");
    assert_has(&sized(&llama, 309).unwrap_err().to_string(), "the embedding has 309 rows");

    let gpt2 = Files::fixture("gpt2").with("added_tokens.json", json!({"<image>": 287}));
    assert_has(&sized(&gpt2, 287).unwrap_err().to_string(), "none for <image>");
}

#[test]
fn the_kind_chooses_among_files_and_is_checked() {
    let mut files = Files::fixture("gpt2");
    files.0.extend(llama_model().0);
    let of_kind = |kind| files.try_read(|options| options.kind = Some(kind));
    assert_eq!(files.read().show("model"), "gpt2");
    assert_eq!(of_kind(Kind::SentencePiece).unwrap().show("model"), "llama");
    assert_has(&of_kind(Kind::Unigram).unwrap_err().to_string(), "is bpe, but unigram is wanted");
    assert_has(&"spm".parse::<Kind>().unwrap_err().to_string(), "the kinds are bpe, sentencepiece");
}

#[test]
fn byte_order_marks_and_nan_are_tolerated() {
    let mut files =
        Files::fixture("gpt2").with("config.json", "\u{feff}{\"x\": NaN, \"pad_token_id\": 0}");
    let text = format!("\u{feff}{}", files.json("tokenizer.json"));
    files
        .0
        .insert("tokenizer.json".into(), text.encode_utf16().flat_map(u16::to_le_bytes).collect());
    assert_eq!(files.read().show("pre padding_token_id"), "gpt-2 0");
}

#[test]
fn tokens_are_found_as_their_own_files_spell_them() {
    let files = Files::fixture("bert").with("added_tokens.json", json!({"[IMG]": 9}));
    let mut options = Options::default();
    options.find = ["[IMG]", "##man", "ferry"].map(String::from).into();
    assert_eq!(Vocab::read(&files, &options).unwrap().found(), [9, 7, 6]);
    assert_eq!(find_tokens(&files, &options).unwrap(), [9, 7, 6]);
    options.find.push("quay".into());
    assert_has(&find_tokens(&files, &options).unwrap_err().to_string(), "no token `quay`");
}

#[test]
fn gemma_4_keeps_its_merges_and_shows_its_tool_tokens() {
    let original = Files::fixture("llama")
        .config(json!({"additional_special_tokens": ["<|turn>", "<|tool_call>"]}))
        .with("config.json", json!({"model_type": "gemma4_text"}));
    let read = original.read();
    assert_eq!(read.show("model scores add_space_prefix"), "gemma4 - false");
    assert_eq!([5, 310, 311].map(|id| read.token(id)), ["<0x00>:6", "<|turn>:3", "<|tool_call>:4"]);
    let back = read.export().unwrap().json("tokenizer.json");
    assert_eq!(back["model"]["merges"], original.json("tokenizer.json")["model"]["merges"]);
    assert_eq!(back["added_tokens"].as_array().unwrap().last().unwrap()["special"], true);
}

#[test]
fn an_added_token_that_spells_whitespace_is_ordinary() {
    let files = Files::fixture("gpt2");
    let id = |text: &str| files.json("tokenizer.json")["model"]["vocab"][text].as_u64().unwrap();
    let (line_feed, letter) = (id("Ċ"), id("ā"));
    let read = files.clone().with("added_tokens.json", json!({"Ċ": line_feed, "ā": letter})).read();
    assert_eq!([line_feed, letter].map(|id| read.token(id as usize)), ["Ċ:1", "ā:4"]);
}

#[test]
fn fairseq_shifts_the_pieces() {
    let pieces = Files::fixture("t5").without("tokenizer.json").read().list("tokens");
    let model = Files::fixture("t5").0["spiece.model"].clone();
    let read = Files::new([("sentencepiece.bpe.model".to_owned(), model)])
        .with("config.json", json!({"model_type": "xlm-roberta"}))
        .read();
    let tokens = read.list("tokens");
    assert_eq!(tokens[..4], ["<s>", "<pad>", "</s>", "<unk>"]);
    assert_eq!(tokens[4..], [&pieces[3..], &["<mask>".to_owned()]].concat());
    assert_eq!(read.show("bos_token_id eos_token_id unknown_token_id padding_token_id"), "0 2 3 1");
    assert_eq!(read.show("add_bos_token add_eos_token add_sep_token"), "true true true");
}

#[test]
fn a_vocab_txt_of_another_algorithm_is_refused() {
    let list = Files::fixture("bert").without("tokenizer.json");
    let of_class = |class| list.clone().config(json!({"tokenizer_class": class}));
    for class in ["PhobertTokenizer", "BertweetTokenizer", "BertJapaneseTokenizer"] {
        assert_has(&of_class(class).error(), class);
    }
    assert_has(&list.clone().config(json!({"word_tokenizer_type": "mecab"})).error(), "`mecab`");
    assert_has(&Files::default().with("vocab.txt", "x@@ 9\nin 8\n").error(), "fastBPE");
    assert_has(&of_class("FerryTokenizer").read().notices, "`FerryTokenizer` may not be");
    assert_eq!(of_class("DistilBertTokenizerFast").read().notices, "");
}

#[test]
fn berts_class_follows_its_config_and_the_generic_one_does_not() {
    let read = |class| {
        let config = json!({
            "tokenizer_class": class, "do_lower_case": false, "tokenize_chinese_chars": false,
        });
        Files::fixture("bert").config(config).read()
    };
    assert_eq!(read("PreTrainedTokenizerFast").show("normalizer.lowercase"), "true");
    let bert = read("BertTokenizer");
    assert_eq!(bert.show("normalizer.lowercase normalizer.strip_accents"), "false false");
    assert_has(&bert.notices, "tokenize_chinese_chars");
    let back = bert.export().unwrap().json("tokenizer.json");
    assert_eq!(back["normalizer"]["handle_chinese_chars"], false);
}

#[test]
fn an_added_wordpiece_of_several_words_has_no_mark() {
    let added = json!({"Ro-Ro": 9, "car deck": 10, "渡船": 11, "quay": 12});
    let read = Files::fixture("bert").with("added_tokens.json", added).read();
    assert_eq!(read.list("tokens")[9..], ["ro-ro", "car deck", "渡船", "▁quay"]);
}

#[test]
fn the_steps_that_transformers_5_writes_for_sentencepiece_are_followed() {
    let saved = |regex: &str| {
        Files::fixture("llama").without("tokenizer.model").edit(|json| {
            json["normalizer"] = json!({"type": "Sequence", "normalizers": [
                {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
                {"type": "Replace", "pattern": {"Regex": r"\A▁"}, "content": "▁▁"},
            ]});
            json["pre_tokenizer"] = json!({"type": "Sequence", "pretokenizers": [
                {"type": "Metaspace", "prepend_scheme": "always", "split": false},
                {"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated"},
            ]});
        })
    };
    assert_eq!(saved(r"<turn>|a\.b").read().notices, "");
    assert_has(&saved(r"\d+").read().notices, "does not apply the tokenizer's Split");
}

#[test]
fn whitespace_is_never_a_control_token() {
    let config = json!({"add_prefix_space": false, "extra_special_tokens": ["▁▁", "\n"]});
    let files = llama_model().with("added_tokens.json", json!({"▁▁": 4, "\n": 310}));
    let read = files.config(config).read();
    assert_eq!([4, 310].map(|id| read.token(id)), ["  :4", "\n:4"]);
}

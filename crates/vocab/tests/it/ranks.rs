use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use tensorferry_vocab::store::ErrorKind;

use crate::support::{Files, assert_has};

const RANKS: [&str; 7] = ["a", "b", " ", "ab", " a", " ab", "bbb"];
const TEKKEN: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
);

fn tiktoken(tokens: &[&str]) -> String {
    let line = |(rank, token)| format!("{} {rank}\n", BASE64_STANDARD.encode(token));
    tokens.iter().enumerate().map(line).collect()
}

fn tekken(change: impl FnOnce(&mut Value)) -> Files {
    let entry = |(rank, token)| json!({"rank": rank, "token_bytes": BASE64_STANDARD.encode(token)});
    let mut json = json!({
        "config": {"pattern": TEKKEN, "default_vocab_size": 28, "default_num_special_tokens": 22},
        "vocab": Value::from_iter(RANKS.iter().enumerate().map(entry)),
    });
    change(&mut json);
    Files::default().with("tekken.json", json)
}

#[test]
fn ranks_give_every_way_to_make_a_token() {
    let clean = tiktoken(&RANKS);
    let from_windows = format!("\u{feff}{}\r\n", clean.replace('\n', "\r\n"));
    for text in [clean, from_windows] {
        let read = Files::default().with("tokenizer.model", text).read();
        assert_eq!(read.list("merges"), ["a b", "Ġ a", "Ġ ab", "Ġa b"]);
        assert_eq!(
            [5, 7, 16].map(|id| read.token(id)),
            ["Ġab:1", "<|begin_of_text|>:3", "<|eot_id|>:3"]
        );
        assert_eq!(read.show("pre bos_token_id eos_token_id add_bos_token"), "llama-bpe 7 8 true");
        assert_eq!(read.list("tokens").len(), RANKS.len() + 256);
    }
}

#[test]
fn the_class_says_how_a_tiktoken_file_is_meant() {
    let files = Files::default().with("qwen.tiktoken", tiktoken(&RANKS));
    let qwen = files.clone().config(json!({"tokenizer_class": "QWenTokenizer"}));
    let read = qwen.try_read(|options| options.size = Some(11)).unwrap();
    assert_eq!(read.show("pre eos_token_id add_bos_token"), "qwen2 7 false");
    assert_eq!(read.list("tokens")[9..], ["<|im_end|>", "<|extra_0|>"]);

    let decoder = json!({"7": {"content": "[BOS]", "special": true}});
    let kimi = json!({"tokenizer_class": "TikTokenTokenizer", "added_tokens_decoder": decoder});
    let read = files.clone().config(kimi).read();
    assert_eq!((read.show("pre").as_str(), read.token(7).as_str()), ("kimi-k2", "[BOS]:3"));

    let unknown = files.config(json!({"tokenizer_class": "FerryTokenizer"}));
    assert_has(&unknown.error(), "how `FerryTokenizer` splits text");
}

#[test]
fn tekken_puts_its_special_tokens_first_and_drops_the_spare_ranks() {
    let read = tekken(|_| {}).read();
    assert_eq!([12, 21, 22].map(|id| read.token(id)), ["[IMG_BREAK]:3", "<SPECIAL_21>:3", "a:1"]);
    assert_eq!(read.list("tokens").last().unwrap(), "Ġab");
    assert_eq!(read.show("pre bos_token_id padding_token_id add_bos_token"), "tekken 1 11 true");

    let listed = json!([{"rank": 1, "token_str": "<s>"}, {"rank": 0, "token_str": "<unk>"}]);
    let read = tekken(|json| json["special_tokens"] = listed).read();
    assert_eq!(read.list("tokens")[..3], ["<unk>", "<s>", "<SPECIAL_2>"]);
}

#[test]
fn damaged_ranks_are_refused() {
    for (pointer, value, cause) in [
        ("/config/default_vocab_size", json!(30), "the counts"),
        ("/config/default_num_special_tokens", json!(3), "the counts"),
        ("/config/pattern", json!(r"\w+"), "options.set = pre=NAME"),
        ("/vocab/2/rank", json!(3), "no token with the rank 2"),
        ("/vocab/2/token_bytes", json!("?"), "no token with the rank 2"),
    ] {
        assert_has(&tekken(|json| *json.pointer_mut(pointer).unwrap() = value).error(), cause);
    }
    let huge = tekken(|json| json["config"]["default_vocab_size"] = usize::MAX.into());
    let long = Files::default().with("tiktoken.model", tiktoken(&[&"a".repeat(1 << 20)]));
    for files in [huge, long] {
        assert_eq!(files.try_read(|_| {}).unwrap_err().kind(), ErrorKind::Limit);
    }
}

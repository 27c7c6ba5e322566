//! The pre-tokenizers that llama.cpp has names for, each as its model's `tokenizer.json` states it.

use super::Step::{Bytes, Digit, Digits, Lead, Punctuation, Split, WordsAsBytes};
use super::{Pre, Step};

/// What `ByteLevel` splits by when it has `use_regex`.
pub(super) const GPT2: &str =
    r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";

/// A variation on tiktoken's `cl100k_base`.
macro_rules! cl100k {
    ($word:literal, $number:literal, $symbols:literal) => {
        concat!(
            r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?",
            $word,
            "|",
            $number,
            "| ?",
            $symbols,
            r"|\s*[\r\n]+|\s+(?!\S)|\s+"
        )
    };
}

/// A variation on tiktoken's `o200k_base`.
macro_rules! o200k {
    ($suffix:literal, $number:literal) => {
        concat!(
            r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
            $suffix,
            r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
            $suffix,
            "|",
            $number,
            r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
        )
    };
}

pub(super) const LLAMA3: &str = cl100k!(r"\p{L}+", r"\p{N}{1,3}", r"[^\s\p{L}\p{N}]+[\r\n]*");
const QWEN2: &str = cl100k!(r"\p{L}+", r"\p{N}", r"[^\s\p{L}\p{N}]+[\r\n]*");
const QWEN35: &str = cl100k!(r"[\p{L}\p{M}]+", r"\p{N}", r"[^\s\p{L}\p{M}\p{N}]+[\r\n]*");
const SEED_CODER: &str = cl100k!(r"\p{L}+", r"\p{N}{1}", r"[^\s\p{L}\p{N}\r\n]+");
const MINICPM5: &str = cl100k!(r"\p{L}+", r"\p{N}+", r"[^\s\p{L}\p{N}]+[\r\n]*");
const TEKKEN: &str = o200k!("", r"\p{N}");
const GPT4O: &str = o200k!("(?i:'s|'t|'re|'ve|'m|'ll|'d)?", r"\p{N}{1,3}");
const TEKKEN_THOUSANDS: &str = o200k!("", r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}");
const YOUTU: &str = o200k!("(?i:'s|'t|'re|'ve|'m|'ll|'d)?", r"\p{N}");
const FLINT: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
);
const JAIS2: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*",
    r"|\s*[\r\n]+|\s{512}(?!\S)|\s{256}(?!\S)|\s{128}(?!\S)|\s{64}(?!\S)|\s{32}(?!\S)",
    r"|\s{16}(?!\S)|\s{8}(?!\S)|\s{4}(?!\S)|\s{1,2}(?!\S)|\s{1}"
);
const KIMI: &str = concat!(
    r"[\p{Han}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*",
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+",
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
);
// AFMoE groups digits in threes from the right, in three steps.
const LONG_NUMBERS: &str = r"\p{Nd}{1,510}(?=(?>\p{Nd}{510})*(?:\P{Nd}|$))|\G\p{Nd}{510}";
const LEADING_DIGITS: &str = r"\A\p{Nd}{1,2}(?=\p{Nd}{3}+\z)";
const THOUSANDS: &str = r"\A\p{Nd}{3}|\G\p{Nd}{3}";
const ASIAN_SCRIPTS: &str = concat!(
    r"(?:[\u4E00-\u9FFF\u3040-\u309F\u30A0-\u30FF\u3400-\u4DBF\uf900-\uFAFF\uFF65-\uFF9F",
    r"\u2F00-\u2FDF]+|[\u0E00-\u0E7F]+|[\u0E80-\u0EFF]+|[\u1780-\u17FF]+",
    r"|[\u1000-\u109F\uAA60-\uAA7F\uA9E0-\uA9FF]+|[\uAC00-\uD7AF\u1100-\u11FF]+)"
);
const BAILING: &str = concat!(
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}",
    r"| ?[^\s\p{L}\p{N}]++[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+"
);
const EXAONE_MOE: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?(?:\p{L}\p{M}*(?: \p{L}\p{M}*)*)+|\p{N}",
    r"| ?[^\s\p{L}\p{N}]+[\r\n/]?|\s*[\r\n]|\s+(?!\S)|\s+"
);
const DEEPSEEK_V3: &str = concat!(
    r##"[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"##,
    r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
);

// These are escaped because an editor that normalises Unicode would change them.
const BLOOM: &str = " ?[^(\\s|[.,!?\u{2026}\u{3002}\u{ff0c}\u{3001}\u{964}\u{6d4}\u{60c}])]+";
const HAN_AND_KANA: &str = "[\u{4e00}-\u{9fa5}\u{3040}-\u{309f}\u{30a0}-\u{30ff}]+";
const YOUTU_SCRIPTS: &str = "\
    [\u{ac00}-\u{d7a3}\u{3131}-\u{318e}]+|[\u{ff01}\u{2026}\u{201c}\u{201d}\u{2018}\u{2019}\u{2014}\
    \u{ff1a}\u{ff1b}\u{ff0c}\u{3001}-\u{303f}\u{fe30}-\u{fe4f}]+|[\u{3105}-\u{312f}]+\
    |[\u{4e00}-\u{9fa5}\u{3040}-\u{309f}\u{30a0}-\u{30ff}]+";
const DEEPSEEK_CJK: &str = "[\u{4e00}-\u{9fa5}\u{800}-\u{4e00}\u{ac00}-\u{d7ff}]+";
const DEEPSEEK_PUNCTUATION: &str =
    "\\s?[!-/:-~\u{ff01}-\u{ff0f}\u{ff1a}-\u{ff5e}\u{2018}-\u{201f}\u{3000}-\u{3002}]+";
const DEEPSEEK_LETTERS: &str = "\
    \\s?[A-Za-z\u{b5}\u{c0}-\u{d6}\u{d8}-\u{f6}\u{f8}-\u{1ba}\u{1bc}-\u{1bf}\u{1c4}-\u{293}\
    \u{295}-\u{2af}\u{370}-\u{373}\u{376}\u{377}\u{37b}-\u{37d}\u{37f}\u{386}\u{388}-\u{38a}\
    \u{38c}\u{38e}-\u{3a1}\u{3a3}-\u{3f5}\u{3f7}-\u{481}\u{48a}-\u{52f}\u{531}-\u{556}\
    \u{10a0}-\u{10c5}\u{13a0}-\u{13f5}\u{13f8}-\u{13fd}\u{1c90}-\u{1cba}\u{1cbd}-\u{1cbf}\
    \u{1d00}-\u{1d2b}\u{1d6b}-\u{1d77}\u{1d79}-\u{1d9a}\u{1e00}-\u{1f15}\u{1f18}-\u{1f1d}\
    \u{1f20}-\u{1f45}\u{1f48}-\u{1f4d}\u{1f50}-\u{1f57}\u{1f59}\u{1f5b}\u{1f5d}\u{1f5f}-\u{1f7d}\
    \u{1f80}-\u{1fb4}\u{1fb6}-\u{1fbc}\u{1fbe}\u{1fc2}-\u{1fc4}\u{1fc6}-\u{1fcc}\u{1fd0}-\u{1fd3}\
    \u{1fd6}-\u{1fdb}\u{1fe0}-\u{1fec}\u{1ff2}-\u{1ff4}\u{1ff6}-\u{1ffc}\u{2102}\u{2107}\
    \u{210a}-\u{2113}\u{2115}\u{2119}-\u{211d}\u{2124}\u{2126}\u{2128}\u{212a}-\u{212d}\
    \u{212f}-\u{2134}\u{2139}\u{213c}-\u{213f}\u{2145}-\u{2149}\u{214e}\u{2183}\u{2184}\
    \u{2c00}-\u{2c7b}\u{2c7e}-\u{2ce4}\u{2ceb}-\u{2cee}\u{2cf2}\u{2cf3}\u{a640}-\u{a66d}\
    \u{a680}-\u{a69b}\u{a722}-\u{a76f}\u{a771}-\u{a787}\u{a78b}-\u{a78e}\u{ab70}-\u{abbf}\
    \u{fb00}-\u{fb06}\u{fb13}-\u{fb17}\u{ff21}-\u{ff3a}\u{ff41}-\u{ff5a}\u{10400}-\u{1044f}\
    \u{104b0}-\u{104d3}\u{104d8}-\u{104fb}\u{10c80}-\u{10cb2}\u{10cc0}-\u{10cf2}\
    \u{118a0}-\u{118df}\u{1e900}-\u{1e943}]+";

/// The first step only saves time, so a file may lack it.
const AFMOE: &[Step] = &[
    Digits,
    Split(LONG_NUMBERS),
    Split(LEADING_DIGITS),
    Split(THOUSANDS),
    Split(ASIAN_SCRIPTS),
    Split(DEEPSEEK_V3),
    Bytes,
];

pub(super) const TEKKEN_ROW: Pre =
    Pre::new("tekken pixtral", &[Split(TEKKEN), Bytes]).ignoring_merges().adding_bos();

/// Of rows that split alike, the first whose `ignore_merges` fits is the one identified.
pub(super) const KNOWN: &[Pre] = &[
    Pre::new(
        "gpt-2 phi-2 mpt olmo jais trillion granite-docling exaone4 gigachat mellum modern-bert \
         roberta-bpe a.x-4.0 jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code",
        &[WordsAsBytes],
    ),
    Pre::new(
        "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2",
        &[Digit, WordsAsBytes],
    ),
    Pre::new(
        "llama-bpe llama3 llama-v3 falcon-h1 midm-2.0 lfm2 jina-v5-nano",
        &[Split(LLAMA3), Bytes],
    )
    .ignoring_merges()
    .adding_bos(),
    Pre::new("glm4 glm5", &[Split(LLAMA3), Bytes]).ignoring_merges(),
    Pre::new("dbrx smaug-bpe chatglm-bpe", &[Split(LLAMA3), Bytes]),
    Pre::new("qwen2 deepseek-r1-qwen f2llmv2", &[Split(QWEN2), Bytes]).with_nfc(),
    Pre::new("stablelm2 hunyuan solar-open megrez kormo grok-2", &[Split(QWEN2), Bytes]),
    Pre::new("qwen35", &[Split(QWEN35), Bytes]).with_nfc(),
    TEKKEN_ROW,
    Pre::new("tekken-num3", &[Split(TEKKEN_THOUSANDS), Bytes]).ignoring_merges().adding_bos(),
    Pre::new("laguna", &[Lead(r"(?:\r?\n)+(?!\r?\n)"), Split(QWEN2), Bytes]),
    Pre::new("youtu", &[Split(YOUTU_SCRIPTS), Split(YOUTU), Bytes]).ignoring_merges(),
    Pre::new("flint", &[Split(r"\p{N}{1,3}"), Split(HAN_AND_KANA), Split(FLINT), Bytes]),
    Pre::new("jais-2", &[Split(JAIS2), Bytes]),
    Pre::new("kimi-k2", &[Split(KIMI), Bytes]),
    Pre::new("gpt-4o llama4 kanana2 minimax-m2 inkling2", &[Split(GPT4O), Bytes]),
    Pre::new("tiny_aya cohere2moe", &[Split(r"\d{1,3}(?=(?:\d{3})*\b)"), Split(GPT4O), Bytes]),
    Pre::new("seed-coder", &[Split(SEED_CODER), Bytes]),
    Pre::new("minicpm5", &[Split(r"\p{N}{1,3}"), Split(MINICPM5), Bytes]).ignoring_merges(),
    Pre::new("bailingmoe bailingmoe2 llada-moe", &[Split(BAILING), Bytes]),
    Pre::new("exaone-moe", &[Split(EXAONE_MOE), Bytes]),
    Pre::new("bloom poro-chat gpt3-finnish", &[Split(BLOOM), Bytes]),
    Pre::new("viking", &[Split(BLOOM), Digit, Bytes]),
    Pre::new("falcon", &[Punctuation, WordsAsBytes, Digits, Split("[0-9][0-9][0-9]")]),
    // Falcon3. llama.cpp's own `falcon3` splits as Llama 3 does, which gives other ids.
    Pre::new("falcon falcon3", &[Punctuation, WordsAsBytes, Digit]).joining_digits(),
    Pre::new("falcon", &[Punctuation, WordsAsBytes, Digits, Split("[0-9]")]).joining_digits(),
    Pre::new("afmoe", AFMOE),
    Pre::new("afmoe", AFMOE.split_at(1).1),
    Pre::new(
        "deepseek-v3 hunyuan-dense joyai-llm hy_v4",
        &[Split(r"\p{N}{1,3}"), Split(HAN_AND_KANA), Split(DEEPSEEK_V3), Bytes],
    ),
    Pre::new(
        "deepseek-coder",
        &[
            Split(r"[\r\n]"),
            Split(r"\s?\p{L}+"),
            Split(r"\s?\p{P}+"),
            Split(DEEPSEEK_CJK),
            Digit,
            Bytes,
        ],
    ),
    Pre::new(
        "deepseek-llm",
        &[
            Split(r"[\r\n]"),
            Split(DEEPSEEK_LETTERS),
            Split(DEEPSEEK_PUNCTUATION),
            Split(r"\s+$"),
            Split(DEEPSEEK_CJK),
            Digit,
            Bytes,
        ],
    ),
];

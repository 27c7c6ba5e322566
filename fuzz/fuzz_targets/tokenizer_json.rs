//! The input is a `tokenizer.json`. After a zero byte each, the files that go with it may follow.
#![no_main]

use tensorferry_fuzz::{MemoryFolder, vocabulary};

const FILES: [&str; 6] = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "config.json",
    "generation_config.json",
];

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    vocabulary(&MemoryFolder::new(FILES.into_iter().zip(data.split(|&byte| byte == 0))), None);
});

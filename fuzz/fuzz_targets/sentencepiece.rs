#![no_main]

use tensorferry_fuzz::{MemoryFolder, vocabulary};
use tensorferry_vocab::Kind;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    vocabulary(&MemoryFolder::new([("tokenizer.model", data)]), Some(Kind::SentencePiecePlain));
});

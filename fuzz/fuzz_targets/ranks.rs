//! The input is a `tekken.json` if it opens with a brace, and else a tiktoken file.
#![no_main]

use tensorferry_fuzz::{MemoryFolder, limits, ok, source, vocabulary};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let name = if data.starts_with(b"{") { "tekken.json" } else { "tiktoken.model" };
    vocabulary(&MemoryFolder::new([(name, data)]), None);
    ok(tensorferry_vocab::read_token_bytes(&*source(data), &limits()));
});

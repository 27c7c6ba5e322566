#![no_main]

use tensorferry_npz::{layout, read, sniff};

libfuzzer_sys::fuzz_target!(|data: &[u8]| tensorferry_fuzz::checkpoint(data, sniff, read, layout));

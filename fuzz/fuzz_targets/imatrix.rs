#![no_main]

use tensorferry_fuzz::{limits, ok, source};
use tensorferry_quant::Imatrix;
use tensorferry_store::ReadOptions;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    ok(Imatrix::from_dat(source(data), &limits()));
    let options = ReadOptions::default().with_limits(limits());
    if let Some(file) = ok(tensorferry_gguf::read(source(data), &options)) {
        ok(Imatrix::from_store(&file, &limits()));
    }
});

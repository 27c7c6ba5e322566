//! A quantised model's config and tensors, bitsandbytes' state and ComfyUI's markers among them.
#![no_main]

use tensorferry_fuzz::{ok, read_tensors, steps};
use tensorferry_steps::{dequantize, quantisation};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let model = steps::model("config.json", text);
    ok(quantisation(&model));
    if let Some(plain) = ok(dequantize(model)) {
        read_tensors(&plain.tensors);
    }
});

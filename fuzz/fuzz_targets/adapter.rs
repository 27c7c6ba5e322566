//! An adapter's config and tensors, then an empty line, and then its base's.
#![no_main]

use tensorferry_fuzz::{ok, read_tensors, steps};
use tensorferry_steps::{Adapter, adapter_alone, is_adapter, merge_adapter, merge_wrapped};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let (adapter, base) = text.split_once("\n\n").unwrap_or((text, "{}"));
    let adapter = steps::model("adapter_config.json", adapter);
    let base = steps::model("config.json", base);
    ok(is_adapter(&adapter));
    ok::<()>(Err(adapter_alone(&adapter)));
    ok(Adapter::read(&adapter).and_then(|adapter| adapter.products(&base)));
    if let Some(merged) = ok(merge_wrapped(adapter.clone())) {
        read_tensors(&merged);
    }
    if let Some(merged) = ok(merge_adapter(base, &adapter, 1.0)) {
        read_tensors(&merged);
    }
});

#![no_main]

use tensorferry_fuzz::{checkpoint, limits, ok, source, without_checksums};
use tensorferry_store::ReadOptions;
use tensorferry_torch::{layout, layout_like, read, sniff};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    checkpoint(data, sniff, read, layout);
    let data = &without_checksums(data);
    checkpoint(data, sniff, read, layout);
    if let Some(file) = ok(read(source(data), &ReadOptions::default().with_limits(limits()))) {
        for keep_values in [false, true] {
            ok(layout_like(&file, None, &file, keep_values));
        }
    }
});

#![no_main]

use tensorferry_fuzz::{MemoryFolder, limits, ok, read_tensors, source};
use tensorferry_onnx::{ReadOptions, read, sniff};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let (file, options) = (source(data), ReadOptions::default().with_limits(limits()));
    ok(sniff(&file));
    // The name that the seed with external data gives.
    let folder = MemoryFolder::new([("external.data", data)]);
    for options in [options.clone(), options.with_root(".")] {
        if let Some(model) = ok(read(file.clone(), Some((&folder, "model.onnx")), &options)) {
            read_tensors(&model);
        }
    }
});

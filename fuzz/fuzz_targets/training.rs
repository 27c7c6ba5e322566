//! The first line is the path of a file among the trainers' fixtures, and the rest replaces it.
#![no_main]

use std::sync::Arc;

use tensorferry_fuzz::{limits, ok, read_tensors, source, without_checksums};
use tensorferry_steps::join;
use tensorferry_store::Files;
use tensorferry_store::{Folder, LocalFolder, ReadOptions};
use tensorferry_torch::{read, read_plain, read_tables};

const FIXTURES: &str =
    concat!(env!("CARGO_MANIFEST_DIR"), "/../crates/tensorferry/tests/fixtures/training");

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let mut parts = data.splitn(2, |&byte| byte == b'\n');
    let (Some(path), Some(content)) = (parts.next(), parts.next()) else { return };
    let path = String::from_utf8_lossy(path);
    let Some((folder, file)) = path.split_once('/') else { return };
    if <dyn Folder>::check_path(&path).is_err() {
        return;
    }
    let mut files = Files::new(Arc::new(LocalFolder::new(format!("{FIXTURES}/{folder}"))));
    files.replace(file, source(&without_checksums(content)));

    let options = ReadOptions::default().with_limits(limits());
    let checkpoint = |file, options: &_| match tensorferry_safetensors::sniff(&file)? {
        true => tensorferry_safetensors::read(file, options),
        false => read(file, options),
    };
    let readers = join::Readers { plain: read_plain, tables: read_tables, checkpoint };
    for open in [join::open, join::open_nested] {
        if let Some(Some(model)) = ok(open(&files, &options, readers)) {
            read_tensors(&model);
        }
    }
});

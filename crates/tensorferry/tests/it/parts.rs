//! One conversion, shared out over several runs.

use std::fs;

use tensorferry::{Report, Result};

use crate::Scratch;

/// In a folder: the folder itself, and a GGUF.
const OUTPUTS: [&str; 2] = ["", "m.gguf"];

fn with_sample() -> Scratch {
    let scratch = Scratch::new();
    scratch.copy("samples/tiny-llama", "in");
    for folder in ["single", "parts"] {
        fs::create_dir(scratch.path(folder)).unwrap();
    }
    scratch
}

fn convert(scratch: &Scratch, output: &str, part: Option<(usize, usize)>) -> Result<Report> {
    scratch.convert("in", output, |options| {
        (options.max_shard_size, options.part) = (Some(12_000), part);
    })
}

fn contents(scratch: &Scratch, folder: &str) -> Vec<(Vec<u8>, String)> {
    let read = |name: String| (fs::read(scratch.path(folder).join(&name)).unwrap(), name);
    scratch.list(folder).into_iter().map(read).collect()
}

#[test]
fn parts_run_at_once_equal_one_run() {
    for name in OUTPUTS {
        // Of twenty parts, some have no shard.
        for count in [3, 20] {
            let (scratch, output) = (&with_sample(), &format!("parts/{name}"));
            convert(scratch, &format!("single/{name}"), None).unwrap();
            std::thread::scope(|scope| {
                for part in 1..=count {
                    scope.spawn(move || convert(scratch, output, Some((part, count))).unwrap());
                }
            });
            assert!(scratch.list("single").len() > 3);
            assert!(contents(scratch, "single") == contents(scratch, "parts"), "{count} {name}");
        }
    }
}

#[test]
fn a_set_is_refused_until_its_last_part_has_run() {
    for name in OUTPUTS {
        for last in 1..=3 {
            let (scratch, output) = (with_sample(), format!("parts/{name}"));
            convert(&scratch, &format!("single/{name}"), None).unwrap();
            let first = if name.is_empty() { "" } else { &scratch.list("single")[0] };
            let path = scratch.path("parts").join(first);

            for part in (1..=3).filter(|&part| part != last) {
                convert(&scratch, &output, Some((part, 3))).unwrap();
            }
            assert!(tensorferry::open(&path).is_err(), "{name} without part {last}");
            convert(&scratch, &output, Some((last, 3))).unwrap();
            // Running a part again leaves the others' files.
            convert(&scratch, &output, Some((1, 3))).unwrap();
            assert!(contents(&scratch, "single") == contents(&scratch, "parts"));
            tensorferry::open(&path).unwrap();
        }
    }
}

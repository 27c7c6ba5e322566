//! `--part`: several runs that together write one output.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs;
use std::process::Stdio;

use crate::Workspace;

fn contents(workspace: &Workspace, folder: &str) -> BTreeMap<OsString, Vec<u8>> {
    let entries = workspace.path(folder).read_dir().unwrap().map(Result::unwrap);
    entries.map(|entry| (entry.file_name(), fs::read(entry.path()).unwrap())).collect()
}

#[test]
fn three_parts_at_once_are_one_run_and_two_are_refused() {
    for output in ["", "m.gguf"] {
        let workspace = Workspace::new();
        let convert = |folder: &str, more: &str| {
            format!("convert samples/tiny-llama {folder}/{output} --max-shard-size 12KB -q {more}")
        };
        assert_eq!(workspace.run(&convert("whole", "")).status, Some(0));
        let start = |part| {
            let mut command = workspace.command(&convert("parts", &format!("--part {part}/3")));
            command.stderr(Stdio::null()).spawn().unwrap()
        };
        for mut run in [3, 1, 2].map(start) {
            assert!(run.wait().unwrap().success());
        }
        let whole = contents(&workspace, "whole");
        assert!(whole.len() > 3 && contents(&workspace, "parts") == whole);

        for missing in 1..=3 {
            let folder = format!("without-{missing}");
            for part in (1..=3).filter(|part| *part != missing) {
                workspace.run(&convert(&folder, &format!("--part {part}/3")));
            }
            let run = workspace.run(&format!("inspect {folder}"));
            assert!(run.status == Some(2) && run.err.contains("-of-"), "{output}: {}", run.err);
        }
    }
}

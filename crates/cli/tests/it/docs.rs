//! The manual's `console` blocks are run, and must show what is really printed.
//!
//! A `toml` block after a line that ends in `` `NAME.toml`: `` is saved under that name first. With
//! `BLESS=1`, the pages are rewritten to match.

use std::fs;

use crate::{Workspace, repository};

/// Times differ from run to run.
fn timeless(page: &str) -> String {
    page.lines()
        .map(|line| {
            line.rsplit_once(") in ")
                .filter(|_| line.starts_with("Wrote "))
                .map_or(line, |(start, _)| start)
        })
        .collect::<Vec<_>>()
        .join("\n")
}

/// The page as it should be, and the number of commands in it.
fn replay(page: &str) -> (String, usize) {
    let (workspace, mut commands) = (Workspace::new(), 0);
    let mut pieces: Vec<String> = page.split("```").map(str::to_owned).collect();
    for at in (1..pieces.len()).step_by(2) {
        let file =
            pieces[at - 1].trim_end().strip_suffix("`:").and_then(|text| text.rsplit('`').next());
        if let (Some(toml), Some(name)) = (pieces[at].strip_prefix("toml\n"), file) {
            fs::write(workspace.path(name), toml).unwrap();
        } else if let Some(transcript) = pieces[at].strip_prefix("console\n") {
            let run = |line: &str| {
                format!("$ {line}\n{}", workspace.shell(&format!("exec 2>&1; {line}")).out)
            };
            let outputs: Vec<String> =
                transcript.lines().filter_map(|line| line.strip_prefix("$ ")).map(run).collect();
            commands += outputs.len();
            pieces[at] = format!("console\n{}", outputs.concat());
        }
    }
    (pieces.join("```"), commands)
}

#[test]
fn the_manual_shows_real_output() {
    let mut commands = 0;
    for path in repository("docs")
        .read_dir()
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .chain([repository("README.md")])
    {
        let written = fs::read_to_string(&path).unwrap();
        let (real, count) = replay(&written);
        commands += count;
        if std::env::var_os("BLESS").is_some() && timeless(&written) != timeless(&real) {
            fs::write(&path, real).unwrap();
        } else {
            let [written, real] = [written, real].map(|text| timeless(&text) + "\n(the end)");
            for (written, real) in written.lines().zip(real.lines()) {
                assert_eq!(written, real, "{} is out of date; BLESS=1 rewrites it", path.display());
            }
        }
    }
    assert!(commands >= 10);
}

#[test]
#[ignore = "`.ci/compatibility` gives it the release's pages"]
fn the_released_manual_has_no_command_that_now_fails() {
    let folder = std::path::PathBuf::from(std::env::var_os("RELEASED_MANUAL").unwrap());
    let pages = folder.join("docs").read_dir().unwrap().map(|entry| entry.unwrap().path());
    let errors = |page: &str| page.lines().filter(|line| line.starts_with("error:")).count();
    let mut commands = 0;
    for path in pages.chain([folder.join("README.md")]) {
        let written = fs::read_to_string(&path).unwrap();
        let (real, count) = replay(&written);
        assert_eq!(errors(&real), errors(&written), "{}\n{real}", path.display());
        commands += count;
    }
    assert!(commands >= 10);
}

#[test]
fn the_readmes_first_command_converts_the_sample() {
    let readme = fs::read_to_string(repository("README.md")).unwrap();
    let args =
        readme.lines().find_map(|line| line.strip_prefix("cargo run --release -- ")).unwrap();
    let workspace = Workspace::new();
    assert_eq!((workspace.run(args).status, workspace.files().len()), (Some(0), 1));
}

#[test]
fn the_manual_has_every_flag() {
    let pages = ["docs/command-line.md", "docs/comparing.md"];
    let manual = pages.map(|page| fs::read_to_string(repository(page)).unwrap()).concat();
    let workspace = Workspace::new();
    for command in ["convert", "inspect", "diff", "infer"] {
        let help = workspace.run(&format!("{command} --help")).out;
        let flags = help
            .split([' ', '\n', ',', ';'])
            .filter(|word| word.starts_with("--") && *word != "--help");
        assert_eq!(flags.filter(|flag| !manual.contains(flag)).collect::<Vec<_>>(), [""; 0]);
    }
}

//! The `recipes` command.

use std::fs;

use crate::Workspace;

#[test]
fn a_parent_shows_what_it_needs_and_is_refused_without_it() {
    let workspace = Workspace::new();
    let shown = workspace.run("recipes gguf-llama-like").out;
    assert!(shown.contains("# It needs, under [vars]:\n#   arch  llama.cpp's name"), "{shown}");
    assert!(shown.contains("#   has_gate ") && !shown.contains("may_have_biases"), "{shown}");

    fs::write(workspace.path("r.toml"), "format = 1\nextends = 'gguf-llama-like'").unwrap();
    let run = workspace.run("convert samples/tiny-llama m.gguf --recipe r.toml");
    assert_eq!(run.status, Some(2));
    assert!(run.err.contains("`arch`, for gguf-model: llama.cpp's name"), "{}", run.err);
}

#[test]
fn a_file_expands_to_a_recipe_that_gives_the_same_and_no_warning() {
    let workspace = Workspace::new();
    let write = |name: &str, text: &str| fs::write(workspace.path(name), text).unwrap();
    write("base.toml", "format = 1\nextends = 'llama'\nvars.context = 77");
    write("mine.toml", "format = 1\nextends = 'base.toml'\nmetadata.'general.license' = 'mit'");
    let shown = workspace.run("recipes mine.toml").out;
    assert!(shown.starts_with("format = 1\nextends = 'base.toml'"), "{shown}");
    assert!(shown.contains("#   context "), "{shown}");
    write("shown.toml", &shown);
    write("flat.toml", &workspace.run("recipes mine.toml --expanded").out);

    let files = ["mine", "shown", "flat"].map(|name| {
        let run =
            workspace.run(&format!("convert samples/tiny-llama {name}.gguf --recipe {name}.toml"));
        assert!(run.status == Some(0) && !run.err.contains("warning"), "{}", run.err);
        fs::read(workspace.path(&format!("{name}.gguf"))).unwrap()
    });
    assert!(files[0] == files[1] && files[0] == files[2]);
}

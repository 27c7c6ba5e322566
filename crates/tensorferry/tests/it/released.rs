//! What users stored with release 3709770 goes on working.
//!
//! `tests/released` has that release's recipes, as `tensorferry recipes NAME` printed them, and in
//! `digests.txt`, a digest of the tensors that its binary made with each. A saved copy, which now
//! extends today's parents, must give those tensors, and so must today's recipe of that name.
//!
//! With `RELEASED_BINARY` naming that binary, the digests are checked against it too, and what it
//! wrote is read with today's readers.

use std::path::{Path, PathBuf};
use std::process::Command;

use tensorferry::{Recipe, TensorStore};

#[path = "../recipes/outline.rs"]
mod outline;

use self::outline::Outline;
use crate::{Scratch, hash, repository};

const FOR_LLAMA_CPP: &str = "bert distilbert gemma gemma2 gemma3 gpt2 llama mistral mixtral phi3 \
                             qwen2 qwen3 qwen3-moe roberta t5";

fn released(file: &str) -> PathBuf {
    repository("crates/tensorferry/tests/released").join(file)
}

/// Of the names, dtypes, shapes and bytes of the tensors in a folder's files, in any order.
fn digest(folder: &Path) -> String {
    let mut sum = 0u64;
    for file in folder.read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        let extension = file.extension().unwrap_or_default();
        if !["bin", "gguf", "pdparams", "pt", "safetensors"].iter().any(|known| extension == *known)
        {
            continue;
        }
        for (name, tensor) in tensorferry::open(&file).unwrap().entries().unwrap() {
            let described = format!("{name} {} {:?}", tensor.dtype(), tensor.shape());
            sum = sum
                .wrapping_add(hash(&[described.into_bytes(), tensor.to_bytes().unwrap()].concat()));
        }
    }
    format!("{sum:016x}")
}

/// Holds one conversion of `input` to the release. `case` is the recipe's name, and perhaps a
/// colon and more.
pub(crate) fn check(scratch: &Scratch, case: &str, input: &str, with: &[(&str, &str)]) {
    let name = case.split(':').next().unwrap();
    let digests = std::fs::read_to_string(released("digests.txt")).unwrap();
    let assert_released = |folder: &str| {
        let line = format!("{case} {}", digest(&scratch.path(folder)));
        assert!(digests.lines().any(|known| known == line), "{folder} gives `{line}`");
    };

    if let Some(binary) = std::env::var_os("RELEASED_BINARY") {
        let mut command = Command::new(binary);
        command.args(["convert", input, "by-the-release/", "--recipe", name, "--quiet"]);
        command.args(with.iter().map(|(input, path)| format!("--with={input}={path}")));
        assert!(command.current_dir(scratch.path("")).status().unwrap().success());
        assert_released("by-the-release");
    }
    let saved = released(&format!("{name}.toml"));
    for (recipe, folder) in [(saved.to_str().unwrap(), "by-the-saved/"), (name, "by-todays/")] {
        scratch.convert(input, folder, scratch.recipe(recipe, with)).unwrap();
        assert_released(folder);
    }
}

#[test]
fn the_recipes_for_llama_cpp_give_the_same_tensors_there_and_back() {
    for name in FOR_LLAMA_CPP.split_whitespace() {
        let scratch = Scratch::new();
        Outline::named(name).write(&scratch.path("model"));
        check(&scratch, name, "model", &[]);
        // Its way back is BERT's.
        if name == "roberta" {
            continue;
        }

        let saved = released(&format!("{name}.toml"));
        let back = |recipe: &str, folder: &str| {
            let reversed = |options: &mut _| {
                scratch.recipe(recipe, &[])(options);
                options.reverse = true;
            };
            scratch.convert("by-the-saved/model.gguf", folder, reversed).unwrap();
            digest(&scratch.path(folder))
        };
        assert_eq!(back(saved.to_str().unwrap(), "saved-back/"), back(name, "back/"), "{name}");
    }
}

#[test]
fn every_recipe_still_parses_and_keeps_its_name_and_inputs() {
    let mut count = 0;
    for file in released("").read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        let Some(name) = file.file_name().unwrap().to_str().unwrap().strip_suffix(".toml") else {
            continue;
        };
        let (saved, todays) = (Recipe::open(&file).unwrap(), Recipe::built_in(name).unwrap());
        for input in saved.inputs() {
            assert!(todays.inputs().any(|known| known.name == input.name), "{name}");
        }
        count += 1;
    }
    assert_eq!(count, 24);
}

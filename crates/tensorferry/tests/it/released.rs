//! What users stored with release 74849c2 goes on working.
//!
//! | In `tests/released` | What it is |
//! |---|---|
//! | `manual` | The recipes of that release's manual, the two that it says to start from, and others that use only what it shows. `reference.toml` has the keys and functions that no other has |
//! | `expanded` | What its `recipes NAME --expanded` printed, for recipes that between them call every built-in |
//! | `files` | What it wrote, in each format |
//! | `digests.txt` | What it made with each recipe, and what is in each file |
//!
//! None of that is ever edited. With `RELEASED_BINARY` naming that release's binary, it runs the
//! recipes instead of today's library, which checks the digests, or shows those of a new case.

#[path = "../recipes/digest.rs"]
mod digest;
mod inputs;
#[path = "../recipes/outline.rs"]
mod outline;

use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value as Json, json};

use self::outline::Outline;
use crate::{Scratch, repository};

fn released(file: &str) -> PathBuf {
    repository("crates/tensorferry/tests/released").join(file)
}

/// Fails unless a file, or the files of a folder, hold what `digests.txt` says under `case`.
fn assert_pinned(case: &str, path: &Path) {
    let mut line = format!("{case} {}", digest::of_tensors(&digest::tensors(path)));
    if path.is_file() {
        line += &format!(" {}", digest::of_metadata(path));
    } else {
        for file in digest::files(path).iter().filter(|file| digest::is_checkpoint(file)) {
            line += &format!(" {file}={}", digest::of_metadata(&path.join(file)));
        }
        line += &format!(" json={}", digest::of_json(path, |_| true));
    }
    let pinned = std::fs::read_to_string(released("digests.txt")).unwrap();
    assert!(pinned.lines().any(|known| known == line), "it gives `{line}`");
}

/// One recipe, and a folder with its inputs. The main one is called `model`.
struct Case<'a> {
    recipe: &'a str,
    scratch: Scratch,
    with: &'a [(&'a str, &'a str)],
}

impl<'a> Case<'a> {
    fn new(recipe: &'a str, write_inputs: impl FnOnce(&Scratch)) -> Self {
        let scratch = Scratch::new();
        write_inputs(&scratch);
        Self { recipe, scratch, with: &[] }
    }

    fn on_outline(recipe: &'a str, outline: &str) -> Self {
        Self::new(recipe, |scratch| Outline::named(outline).write(&scratch.path("model")))
    }

    /// Sets keys of the model's config. Null removes one.
    fn config(self, edits: Json) -> Self {
        let mut config = self.scratch.json("model/config.json");
        for (key, value) in edits.as_object().unwrap() {
            match value {
                Json::Null => config.as_object_mut().unwrap().remove(key),
                _ => config.as_object_mut().unwrap().insert(key.clone(), value.clone()),
            };
        }
        self.scratch.write("model/config.json", config.to_string());
        self
    }

    fn with(self, with: &'a [(&'a str, &'a str)]) -> Self {
        Self { with, ..self }
    }

    fn forward(self) -> Self {
        self.convert("model", "out/", false);
        assert_pinned(self.recipe, &self.scratch.path("out"));
        self
    }

    fn both_ways(self) {
        let case = self.forward();
        let files = digest::files(&case.scratch.path("out"));
        let file = files.iter().find(|file| digest::is_checkpoint(file)).unwrap();
        case.convert(&format!("out/{file}"), "back/", true);
        assert_pinned(&format!("{}:reverse", case.recipe), &case.scratch.path("back"));
    }

    fn convert(&self, input: &str, output: &str, reverse: bool) {
        let recipe = released(&format!("{}.toml", self.recipe));
        let Some(binary) = std::env::var_os("RELEASED_BINARY") else {
            let converted = self.scratch.convert(input, output, |options| {
                self.scratch.recipe(recipe.to_str().unwrap(), self.with)(options);
                options.reverse = reverse;
                // The changelog's upgrade step for a projector whose folder has no preprocessor.
                options.allow_inexact = self.recipe.contains("mmproj");
            });
            converted.unwrap_or_else(|error| panic!("{}: {error}", self.recipe));
            return;
        };
        let mut command = Command::new(binary);
        command.args(["convert", input, output, "--quiet", "--recipe"]).arg(recipe);
        command.args(self.with.iter().map(|(input, path)| format!("--with={input}={path}")));
        if reverse {
            command.arg("--reverse");
        }
        let status = command.current_dir(self.scratch.path("")).status().unwrap();
        assert!(status.success(), "{}", self.recipe);
    }
}

#[test]
fn the_manuals_own_recipes_give_the_same_files() {
    let sample = |scratch: &Scratch| scratch.copy("samples/tiny-llama", "model");
    Case::new("manual/port", inputs::checkpoint).both_ways();
    Case::new("manual/my-llama", sample).both_ways();
    Case::on_outline("manual/my-granite", "granite").both_ways();
    Case::on_outline("manual/llama", "llama").both_ways();
    Case::on_outline("manual/mmproj-smolvlm", "mmproj-smolvlm").forward();
    Case::new("manual/reference", sample).forward();
}

#[test]
fn recipes_made_from_the_guides_table_give_the_same_files() {
    for (recipe, outline) in [
        ("manual/experts", "qwen3-moe"),
        ("manual/no-gate", "nemotron"),
        ("manual/sliding", "olmo3"),
        ("manual/llama3-rope", "apertus"),
        ("manual/mrope", "qwen2-vl"),
    ] {
        Case::on_outline(recipe, outline).both_ways();
    }
    Case::on_outline("manual/gpt-like", "gpt-neox").forward();

    let factors: Vec<f64> = (1..=8).map(f64::from).collect();
    let rope = json!({"long_factor": factors, "short_factor": factors, "type": "su"});
    Case::on_outline("manual/longrope", "mistral")
        .config(json!({"rope_scaling": rope, "original_max_position_embeddings": 64}))
        .forward();
}

#[test]
fn a_table_of_defaults_gives_the_same_files() {
    let omitted = json!({
        "max_position_embeddings": null, "rms_norm_eps": null,
        "rope_parameters": null, "partial_rotary_factor": null, "tie_word_embeddings": null,
    });
    let sample = |scratch: &Scratch| scratch.copy("samples/tiny-llama", "model");
    Case::new("manual/defaults", sample).config(omitted.clone()).both_ways();
    Case::on_outline("manual/whole-table", "glm").config(omitted).both_ways();
}

#[test]
fn expanded_recipes_for_llama_cpp_give_the_same_files() {
    Case::on_outline("expanded/apertus", "apertus").both_ways();
    Case::on_outline("expanded/embeddinggemma", "embeddinggemma-dense").both_ways();
    Case::on_outline("expanded/gemma4", "gemma4-moe").both_ways();
    Case::on_outline("expanded/gpt-oss", "gpt-oss-mxfp4").both_ways();
    Case::on_outline("expanded/mmproj-mistral3", "mmproj-mistral3").forward();
}

#[test]
fn expanded_ports_give_the_same_files() {
    Case::new("expanded/whisper", inputs::whisper).forward();
    Case::new("expanded/meta", inputs::meta).forward();
    Case::new("expanded/blip2", inputs::blip2).with(&[("template", "like.pdparams")]).forward();
    Case::new("expanded/eva02-clip", inputs::eva02_clip)
        .with(&[("config", "config.json"), ("merges", "merges.txt")])
        .forward();
    Case::new("expanded/otter", inputs::otter)
        .with(&[("config", "config.json"), ("llama", "llama"), ("clip", "clip")])
        .forward();
}

#[test]
fn its_files_open_whole() {
    let mut count = 0;
    for entry in released("files").read_dir().unwrap().map(Result::unwrap) {
        assert_pinned(&format!("files/{}", entry.file_name().display()), &entry.path());
        count += 1;
    }
    assert_eq!(count, 9);
    // The index leads to the same tensors as the shards hold.
    let shards = tensorferry::open(released("files/shards")).unwrap();
    let sample = tensorferry::open(repository("samples/checkpoint.pt")).unwrap();
    assert_eq!(
        digest::of_tensors(&digest::named(&shards)),
        digest::of_tensors(&digest::named(&sample))
    );
}

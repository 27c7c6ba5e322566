//! Every automatic recipe, on a model of seeded values, to GGUF and in reverse.
//!
//! Each outline `NAME.json` is a test called `NAME`:
//!
//! ```sh
//! cargo test -p tensorferry --test recipes -- --exact qwen3-moe
//! ```
//!
//! The reverse conversion must give the model back. That cannot catch a mistake which the reverse
//! undoes, such as a wrong permutation, so `NAME.digests` also pins what each direction wrote when
//! the interop tests last found it right. `BLESS=1` writes the digests of a new outline. It never
//! changes one that is there: to accept a change, delete the file first.

mod digest;
mod mlx;
mod outline;
mod round_trip;

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use libtest_mimic::{Arguments, Failed, Trial};
use tensorferry::{ConvertOptions, Recipe, convert};

use self::outline::Outline;

fn main() -> ExitCode {
    let mut tests = Vec::new();
    for name in names_ending_in(".json") {
        tests.push(Trial::test(name.clone(), move || check_outline(&name)));
    }
    tests.push(Trial::test("every_automatic_recipe_has_an_outline", check_coverage));
    for (name, pinned) in mlx::pinned() {
        tests.push(Trial::test(format!("mlx-{name}"), move || mlx::check(&name, &pinned)));
    }
    tests.push(Trial::test("every_mlx_recipe_has_an_outline", mlx::check_coverage));
    let mut arguments = Arguments::from_args();
    if is_blessing() {
        // The last test reads what the others write.
        arguments.test_threads = Some(1);
    }
    libtest_mimic::run(&arguments, tests).exit_code()
}

fn is_blessing() -> bool {
    std::env::var_os("BLESS").is_some()
}

fn names_ending_in(extension: &str) -> BTreeSet<String> {
    let files = digest::files(&outline::folder());
    files.iter().filter_map(|file| file.strip_suffix(extension)).map(str::to_owned).collect()
}

fn options_for(outline: &Outline) -> ConvertOptions {
    let mut options = ConvertOptions::default();
    options.mmproj = outline.mmproj;
    // A projector's outline has no preprocessor, so its colours are the family's usual ones.
    options.allow_inexact = outline.inexact || outline.mmproj;
    options
}

fn check_outline(name: &str) -> Result<(), Failed> {
    let (outline, scratch) = (Outline::named(name), tempfile::tempdir()?);
    let [model, gguf, back] = ["model", "first.gguf", "back/"].map(|x| scratch.path().join(x));
    outline.write(&model);
    let forward = convert(&model, &gguf, &options_for(&outline))?;
    let mut lines = vec![
        format!("recipe {}", forward.recipe.as_deref().unwrap_or("none")),
        format!("tensors {}", digest::of_tensors(&digest::tensors(&gguf))),
        format!("metadata {}", digest::of_metadata(&gguf)),
    ];

    // A projector has no reverse conversion.
    if !outline.mmproj {
        match (convert(&gguf, &back, &ConvertOptions::default()), &outline.refused) {
            (Err(error), Some(words)) if error.message().contains(words) => {}
            (Err(error), _) => return Err(error.into()),
            (Ok(_), Some(words)) => return Err(format!("not refused for `{words}`").into()),
            (Ok(reverse), None) => {
                let options = options_for(&outline);
                round_trip::check([&model, &gguf, &back], &options, &forward, &reverse)?;
                let tensors = digest::of_tensors(&digest::tensors(&back));
                lines.push(format!("reverse-tensors {tensors}"));
                let configs = digest::of_json(&back, |name| !name.contains("token"));
                lines.push(format!("reverse-config {configs}"));
            }
        }
    }
    check_pinned(&pinned_file(name), &(lines.join("\n") + "\n"))
}

fn pinned_file(name: &str) -> PathBuf {
    outline::folder().join(format!("{name}.digests"))
}

fn check_pinned(file: &Path, found: &str) -> Result<(), Failed> {
    if !file.exists() {
        if !is_blessing() {
            return Err(format!("there is no {}; BLESS=1 writes it", file.display()).into());
        }
        fs::write(file, found)?;
    }
    let pinned = fs::read_to_string(file)?;
    if pinned != found {
        return Err(format!("{} has\n{pinned}but now it is\n{found}", file.display()).into());
    }
    Ok(())
}

/// Each outline's own test holds it to the recipe that its digests name.
fn check_coverage() -> Result<(), Failed> {
    let (outlines, pinned) = (names_ending_in(".json"), names_ending_in(".digests"));
    if let Some(stray) = pinned.difference(&outlines).next() {
        return Err(format!("{stray}.digests has no outline").into());
    }
    // PaliGemma's gives two files, and has its test among the vision-language models'.
    let mut covered = BTreeSet::from(["paligemma".to_owned()]);
    for name in &pinned {
        let digests = fs::read_to_string(pinned_file(name))?;
        let recipes = digests.lines().filter_map(|line| line.strip_prefix("recipe "));
        covered.extend(recipes.map(str::to_owned));
    }
    for name in Recipe::built_in_names() {
        let recipe = Recipe::built_in(name)?;
        if recipe.is_automatic() && recipe.format() == Some("gguf") && !covered.contains(name) {
            return Err(format!("no outline with digests runs `{name}`").into());
        }
    }
    Ok(())
}

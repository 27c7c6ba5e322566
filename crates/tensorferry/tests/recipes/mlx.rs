//! The same outlines, to MLX and in reverse.
//!
//! `mlx.txt` has a line for each outline that mlx-lm can run: its name, its recipe, and the digests
//! of what each direction wrote. `BLESS=1` adds those that are not there, and changes none that is.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use libtest_mimic::Failed;
use tensorferry::targets::Mlx;
use tensorferry::{ConvertOptions, ErrorKind, Recipe, convert};

use crate::outline::{self, Outline};
use crate::{digest, round_trip};

fn pinned_file() -> PathBuf {
    outline::folder().join("mlx.txt")
}

/// The rest of each line, by its outline's name.
pub(crate) fn pinned() -> BTreeMap<String, String> {
    let text = fs::read_to_string(pinned_file()).unwrap();
    let lines = text.lines().filter_map(|line| line.split_once(' '));
    lines.map(|(name, rest)| (name.to_owned(), rest.to_owned())).collect()
}

pub(crate) fn check(name: &str, pinned: &str) -> Result<(), Failed> {
    match line_of(name)? {
        Some(found) if found == pinned => Ok(()),
        found => Err(format!("mlx.txt has\n{pinned}\nbut now it is\n{found:?}").into()),
    }
}

/// What the outline's line should be, unless it is refused.
fn line_of(name: &str) -> Result<Option<String>, Failed> {
    let scratch = tempfile::tempdir()?;
    let [model, mlx, back, again] =
        ["model", "mlx/", "back/", "again/"].map(|x| scratch.path().join(x));
    Outline::named(name).write(&model);
    let mut options = ConvertOptions::default();
    // A setting that mlx-lm ignores does not change where the tensors go.
    options.target = Some(&Mlx);
    options.allow_inexact = true;
    let forward = match convert(&model, &mlx, &options) {
        Err(error) if error.kind() == ErrorKind::Unsupported => return Ok(None),
        forward => forward?,
    };
    convert(&mlx, &back, &ConvertOptions::default())?;
    convert(&back, &again, &options)?;

    // The prefixes may differ, as a multimodal model comes back as its language model.
    let [first, second] = [&mlx, &again].map(|folder| {
        let tensors = digest::tensors(folder).into_iter();
        BTreeMap::from_iter(tensors.map(|(name, it)| (round_trip::bare(&name).to_owned(), it)))
    });
    for (name, tensor) in &first {
        if !second.get(name).is_some_and(|twin| round_trip::is_close(twin, tensor)) {
            return Err(format!("converted again, the model has another `{name}`").into());
        }
    }

    let mut words = vec![forward.recipe.unwrap_or_default()];
    for folder in [&mlx, &back] {
        words.push(digest::of_tensors(&digest::tensors(folder)));
        words.push(digest::of_json(folder, |name| name == "config.json"));
    }
    Ok(Some(words.join(" ")))
}

/// Each line's own test holds its outline to the recipe that it names.
pub(crate) fn check_coverage() -> Result<(), Failed> {
    let mut lines = pinned();
    if crate::is_blessing() {
        for name in crate::names_ending_in(".json") {
            if !lines.contains_key(&name) && !Outline::named(&name).mmproj {
                let line = line_of(&name).map_err(|error| format!("{name}: {error:?}"))?;
                lines.extend(line.map(|line| (name, line)));
            }
        }
        let text: Vec<_> = lines.iter().map(|(name, rest)| format!("{name} {rest}\n")).collect();
        fs::write(pinned_file(), text.concat())?;
    }
    for name in Recipe::built_in_names() {
        let recipe = Recipe::built_in(name)?;
        let is_run = lines.values().any(|line| line.split(' ').next() == Some(name));
        if recipe.is_automatic() && recipe.format() == Some("mlx") && !is_run {
            return Err(format!("no outline in mlx.txt runs `{name}`").into());
        }
    }
    Ok(())
}

//! Recipes that extend and use other files.

use std::fs;

use tempfile::TempDir;
use tensorferry_remap::store::Result;
use tensorferry_remap::{Builtins, Inputs, Recipe};

use crate::{model, names, recipe, values};

/// A folder of recipes, each given without its first line.
fn folder(files: &[(&str, &str)]) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    for (name, body) in files {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, format!("format = 1\n{body}")).unwrap();
    }
    folder
}

/// Opens the first.
fn open(files: &[(&str, &str)]) -> Result<Recipe> {
    Recipe::open(folder(files).path().join(files[0].0))
}

const FAMILY: &[(&str, &str)] = &[
    ("mine/child.toml", "extends = '../base.toml'\nuse = 'more/b.toml'\nvars.factor = 3"),
    ("base.toml", "needs.factor = 'How much'\nvars.spare = 1\ntensors.a = { scale = 'factor' }"),
    ("mine/more/b.toml", "part = true\nuse = ['c.toml', './c.toml']\ntensors.b = 'B'"),
    ("mine/more/c.toml", "part = true\n[[check]]\nthat = false\nnote = 'once'\n[tensors]\nc = 'C'"),
];

#[test]
fn each_path_is_relative_to_the_file_that_it_is_in() {
    let source = model(&[("b", &[1]), ("c", &[1]), ("a", &[1])]);
    let layered = open(FAMILY).unwrap();
    let text = layered.expanded_text();
    assert_eq!(text.matches("once").count(), 1, "{text}");
    // The expanded text stands without the files, which are gone by now.
    for recipe in [layered, text.parse().unwrap()] {
        let plan = recipe.apply(&Inputs::new(&source), &Builtins::new()).unwrap();
        assert_eq!(names(&plan.outputs[0].tensors), ["B", "C", "a"]);
        assert_eq!(values(&plan.outputs[0].tensors, "a"), [6.0]);
        assert_eq!(plan.notices.len(), 1, "{:?}", plan.notices);
    }
}

#[test]
fn an_output_can_extend_a_file() {
    let outputs = "outputs.one = { file = 'one.pt', extends = 'base.toml' }";
    let recipe = open(&[("all.toml", outputs), ("base.toml", "tensors.a = 'A'")]).unwrap();
    let plan = recipe.apply(&Inputs::new(&model(&[("a", &[1])])), &Builtins::new()).unwrap();
    assert_eq!(names(&plan.outputs[0].tensors), ["A"]);
}

#[test]
fn a_cycle_is_refused_however_it_is_spelt() {
    let cycles: [&[(&str, &str)]; 4] = [
        &[("a.toml", "extends = 'a.toml'")],
        &[("a.toml", "extends = 'x/b.toml'"), ("x/b.toml", "extends = '../x/../a.toml'")],
        &[("a.toml", "use = 'b.toml'"), ("b.toml", "part = true\nuse = './b.toml'")],
        &[("a.toml", "outputs.x = { file = 'x.pt', extends = 'a.toml' }")],
    ];
    for files in cycles {
        let error = open(files).unwrap_err();
        assert!(error.message().starts_with("the recipes form a cycle"), "{error}");
    }
}

/// Opens the first of `count` files, whose bodies `body` gives from their numbers.
fn numbered(count: usize, body: impl Fn(usize) -> String) -> Result<Recipe> {
    let files: Vec<_> = (0..count).map(|n| (format!("{n}.toml"), body(n))).collect();
    open(&files.iter().map(|(name, body)| (name.as_str(), body.as_str())).collect::<Vec<_>>())
}

#[test]
fn depth_and_breadth_are_limited() {
    let chain = |count| {
        numbered(count, |n| match n + 1 < count {
            true => format!("extends = '{}.toml'", n + 1),
            false => String::new(),
        })
    };
    chain(32).unwrap();
    assert!(chain(33).unwrap_err().message().contains("more than 32 recipes deep"));

    let fan = |count| {
        let parts: Vec<String> = (1..=count).map(|n| format!("{n}.toml")).collect();
        numbered(
            count + 1,
            |n| if n == 0 { format!("use = {parts:?}") } else { "part = true".into() },
        )
    };
    fan(64).unwrap();
    assert!(fan(65).unwrap_err().message().contains("at most 64 files"));
}

#[test]
fn outputs_that_extend_recipes_with_outputs_do_not_multiply() {
    let recipe = numbered(20, |n| {
        let parent = if n < 19 { format!("extends = '{}.toml'", n + 1) } else { String::new() };
        (0..8).map(|k| format!("[outputs.o{k}]\nfile = 'f{k}.pt'\n{parent}\n")).collect()
    });
    assert_eq!(recipe.unwrap().expanded_text().matches("file =").count(), 8);
}

#[test]
fn a_wrong_path_is_shown_at_its_line_and_a_mistake_in_its_own_file() {
    for (line, place, words) in [
        ("extends = 'gone.toml'", "a.toml:2", "relative to this recipe's folder"),
        ("extends = 'b.json'", "a.toml:2", "a relative path to a .toml file"),
        ("extends = '/b.toml'", "a.toml:2", "a relative path to a .toml file"),
        ("use = 'b.toml'", "a.toml:2", "give it `part = true`"),
        ("extends = 'b.toml'", "b.toml:2", "did you mean `transpose`"),
        ("use = 'c.toml'", "c.toml:3", "a part has no parent"),
    ] {
        let b = ("b.toml", "tensors.w = { transpos = true }");
        let c = ("c.toml", "part = true\nextends = 'llama'");
        let error = open(&[("a.toml", line), b, c]).unwrap_err();
        assert!(error.file().unwrap().ends_with(place), "{error}");
        assert!(error.to_string().contains(words), "{error}");
    }
}

#[test]
fn another_kind_of_toml_file_is_refused_unseen() {
    let folder = folder(&[("a.toml", "extends = 'other.toml'")]);
    fs::write(folder.path().join("other.toml"), "word = 'hush'").unwrap();
    let error = Recipe::open(folder.path().join("a.toml")).unwrap_err().to_string();
    assert!(error.contains("is not a recipe") && !error.contains("hush"), "{error}");
}

#[test]
fn a_recipe_that_is_only_text_reads_no_file() {
    let error = recipe("extends = 'Cargo.toml'").unwrap_err();
    assert!(error.message().contains("not read from a file"), "{error}");
}

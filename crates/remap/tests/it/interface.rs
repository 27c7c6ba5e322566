//! What recipes need and offer, and the page that lists it.

use std::fs;
use std::path::Path;

use tensorferry_remap::{Inputs, Recipe, Variable};

use crate::{model, plan, recipe};

fn names<'a>(variables: impl Iterator<Item = &'a Variable>) -> Vec<&'a str> {
    variables.map(|variable| variable.name.as_str()).collect()
}

#[test]
fn a_need_that_is_met_is_offered() {
    let parent = Recipe::built_in("gguf-llama-like").unwrap();
    assert_eq!(names(parent.needs()), ["arch", "model_type", "class"]);
    let llama = Recipe::built_in("llama").unwrap();
    assert_eq!(llama.needs().count(), 0);
    assert!(names(llama.offers()).contains(&"arch"));
}

#[test]
fn a_removed_variable_is_not_offered() {
    let shorn = recipe("extends = 'llama'\nkeys.context = false").unwrap();
    assert!(!names(shorn.offers()).contains(&"context") && !shorn.has_variable("context"));
}

#[test]
fn one_error_names_all_the_missing_needs_with_their_descriptions() {
    let body = "needs = { a = 'The first', b = 'The second', c = 'The third' }
        vars.b = 1
        metadata.sum = { u32 = 'a + b + c' }";
    let error = plan(body, &Inputs::new(&model(&[]))).unwrap_err();
    let rows: Vec<&str> = error.message().lines().skip(1).collect();
    assert_eq!(rows, ["`a`, for recipe: The first", "`c`, for recipe: The third"]);
    assert_eq!(error.help(), Some("define each under `[vars]`"));
}

#[test]
fn the_reverse_conversions_needs_wait_for_it() {
    let body = "reverse.needs.kind = 'Its kind'\nreverse.metadata.kind = '${kind}'";
    let source = model(&[]);
    plan(body, &Inputs::new(&source)).unwrap();
    let reversed = recipe(body).unwrap().reverse().unwrap();
    let error = reversed.apply(&Inputs::new(&source), &Default::default()).unwrap_err();
    assert_eq!(error.help(), Some("define each under `[reverse.vars]`"));
}

#[test]
fn a_part_without_what_it_builds_on_says_so() {
    let source = model(&[]);
    for (body, words, help) in [
        ("use = 'gguf-qk-norms'", "builds on `gguf-decoder`", "extend `gguf-decoder`"),
        ("extends = 'gguf-decoder'\nuse = 'gguf-rope-pairs'", "`gguf-llama-like`", "extend"),
    ] {
        let error = plan(body, &Inputs::new(&source)).unwrap_err();
        assert!(error.message().contains(words) && error.help().unwrap().contains(help), "{error}");
    }
    let body = "extends = 'gguf-decoder'\nuse = 'gguf-gated-shared-expert'\ncheck = [{ \
        name = 'dense-layer', that = 'expert_ffn' }]";
    let error = plan(body, &Inputs::new(&source)).unwrap_err();
    assert_eq!(error.help(), Some("put `gguf-experts` before it in `use`"));
}

#[test]
fn suggestions_have_the_offered_variables_and_the_users_own() {
    let source = model(&[]);
    let help = |name: &str| {
        let inputs = Inputs::new(&source).set(name, "1");
        let error = plan("extends = 'llama'\nvars.my_size = 1", &inputs).unwrap_err();
        error.help().unwrap().to_owned()
    };
    assert_eq!(help("contxt"), "did you mean `context`?");
    assert_eq!(help("my_sise"), "did you mean `my_size`?");
    let listed = help("may_have_biasses");
    assert!(listed.contains("has_gate") && !listed.contains("may_have"), "{listed}");
}

#[test]
fn has_variable_says_what_can_be_set() {
    let (llama, source) = (Recipe::built_in("llama").unwrap(), model(&[]));
    let (reversed, several) = (llama.reverse().unwrap(), Recipe::built_in("paligemma").unwrap());
    for (recipe, name, has) in [
        (&llama, "context", true),
        (&llama, "may_have_biases", true),
        (&llama, "rope_factor", false),
        (&llama, "tokenizer", false),
        (&llama, "writes_tokenizer", false),
        (&reversed, "writes_tokenizer", true),
        (&several, "head_dim", true),
    ] {
        let result = recipe.apply(&Inputs::new(&source).set(name, "1"), &Default::default());
        let is_refused = result.unwrap_err().message().contains("has no variable");
        assert_eq!((recipe.has_variable(name), is_refused), (has, !has), "{name}");
    }
}

/// The built-in recipe's section of the page: what its own file declares.
fn section(recipe: &Recipe) -> String {
    let mut text = format!("### {}\n\n{}", recipe.name(), recipe.about());
    let own: toml::Table = recipe.text().parse().unwrap();
    for (key, words) in [("extends", "Extends"), ("builds_on", "Builds on"), ("use", "Uses")] {
        let Some(value) = own.get(key) else { continue };
        let items = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
        let names = items.iter().map(|name| format!("`{}`", name.as_str().unwrap()));
        text += &format!(" {words} {}.", names.collect::<Vec<_>>().join(", "));
    }
    let needs = recipe.needs().map(|variable| ("Needs", variable));
    let mut rows = String::new();
    for (role, variable) in needs.chain(recipe.offers().map(|variable| ("Offers", variable))) {
        if variable.declared_in == recipe.name() {
            let direction = if variable.is_reverse { ", in reverse" } else { "" };
            rows += &format!("| `{}` | {role}{direction} | {} |\n", variable.name, variable.about);
        }
    }
    if rows.is_empty() {
        return text + "\n";
    }
    format!("{text}\n\n| Variable | Role | Meaning |\n|---|---|---|\n{rows}")
}

#[test]
fn the_page_of_parts_is_true() {
    let (mut parents, mut parts, mut others) = (Vec::new(), Vec::new(), Vec::new());
    for recipe in Recipe::built_in_names().map(|name| Recipe::built_in(name).unwrap()) {
        if recipe.is_part() {
            parts.push(section(&recipe));
        } else if recipe.needs().next().is_some() {
            parents.push(section(&recipe));
        } else if recipe.offers().any(|variable| variable.declared_in == recipe.name()) {
            others.push(section(&recipe));
        }
    }
    let [parents, parts, others] = [parents, parts, others].map(|sections| sections.join("\n"));
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs/recipe-parts.md");
    let page = fs::read_to_string(&path).unwrap();
    let (introduction, _) = page.split_once("## Parents\n").unwrap();
    let real = format!(
        "{introduction}## Parents\n\n{parents}\n## Parts\n\n{parts}\n\
         ## Recipes with variables of their own\n\n{others}"
    );
    if std::env::var_os("BLESS").is_some() {
        fs::write(&path, &real).unwrap();
    } else {
        assert!(page == real, "docs/recipe-parts.md is out of date; BLESS=1 rewrites it");
    }
}

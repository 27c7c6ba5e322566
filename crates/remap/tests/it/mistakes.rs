//! A mistake in a recipe is shown at its line, with the fix.

use tensorferry_remap::{Inputs, Recipe};

use crate::{model, plan, recipe, run};

#[test]
fn a_mistyped_key_is_underlined() {
    let error = recipe("[tensors]\n\"é\" = { transpos = true }").unwrap_err();
    let expected = "recipe:3: unknown key `transpos`\n  | \"é\" = { transpos = true }\n  |         ^^^^^^^^\n  help: did you mean `transpose`?";
    assert_eq!(error.to_string(), expected);
}

#[test]
fn each_common_mistake_has_its_own_advice() {
    for (body, advice) in [
        ("[tensors]\nfc.weight = 'w'", "whole name in quotes"),
        ("[tensors]\nw = { to = ['a', 'b'] }", "add `split = 0`"),
        ("[tensors]\n'l.{i' = 'w'", "unclosed"),
        ("[tensors]\nw = 'w.{i}'", "same captures"),
        ("[tensors]\nw = { rearrange = 'a b -> a' }", "same axes"),
        ("[tensors]\nw = { cast = 'f17' }", "did you mean `f16`"),
        ("[ranges]\nlayer = 2\n[tensors]\n'l.{i}' = {}", "choose from i"),
        ("[metadata]\ncount = 3", "needs a type"),
        ("\nextends = 'lama'", "did you mean `llama`"),
        ("[tensors]\nw = ", "not valid TOML"),
    ] {
        let error = plan(body, &Inputs::new(&model(&[]))).unwrap_err().to_string();
        assert!(error.starts_with("recipe:3") && error.contains(advice), "{error}");
    }
}

#[test]
fn the_format_must_be_stated_and_known() {
    assert!("".parse::<Recipe>().unwrap_err().help().unwrap().contains("format = 1"));
    assert!(
        "format = 2\nnovelty = 1"
            .parse::<Recipe>()
            .unwrap_err()
            .help()
            .unwrap()
            .contains("upgrade")
    );
}

#[test]
fn inputs_and_settings_must_be_the_recipes_own() {
    let (body, empty) = ("vars.heads = 1\ninputs.base = { kind = 'model' }", model(&[]));
    let help = |inputs: Inputs<'_>| plan(body, &inputs).unwrap_err().help().unwrap().to_owned();
    assert_eq!(help(Inputs::new(&empty)), "pass `options.with = base=PATH`");
    let flag = |value| {
        plan(
            "vars.on = true\ncheck = { that = 'on', note = 'off' }",
            &Inputs::new(&empty).set("on", value),
        )
    };
    assert_eq!(flag("False").unwrap().notices[0].message, "off");
    assert!(flag("no").unwrap_err().message().starts_with("`options.set = on=no`"));
    assert_eq!(help(Inputs::new(&empty).with("bass", &empty)), "did you mean `base`?");
    assert_eq!(
        help(Inputs::new(&empty).with("base", &empty).set("head", "2")),
        "did you mean `heads`?"
    );
}

#[test]
fn a_recipe_cannot_name_a_file_outside_the_output() {
    for body in ["file = '../x'", "files.'/etc/x' = { json = 1 }"] {
        assert!(plan(body, &Inputs::new(&model(&[]))).is_err(), "{body}");
    }
}

#[test]
fn every_built_in_recipe_parses_and_says_what_it_is_for() {
    let folders = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/recipes")).unwrap();
    let files = folders.flat_map(|folder| std::fs::read_dir(folder.unwrap().path()).unwrap());
    assert_eq!(Recipe::built_in_names().count(), files.count());
    assert!(Recipe::built_in_names().is_sorted());
    assert!(
        Recipe::built_in_names().all(|name| !Recipe::built_in(name).unwrap().about().is_empty())
    );
}

#[test]
fn a_setting_that_would_do_nothing_is_a_mistake() {
    for (body, cause) in [
        ("a = { sizes = [1, 3] }", "`sizes` is for"),
        ("a = { from = ['a', 0], concat = 0, sizes = [4, 1, 1] }", "one number for each part"),
        ("a = {}\n[[cast]]\nfrom = 'float32'\nto = 'f16'", "`float32` is not a dtype"),
        ("a = {}\n[[check]]\nthat = false\nerror = ''\nnote = ''", "both `error` and `note`"),
        ("a = {}\n[metadata]\nx = { u8 = 1, f32 = 1 }", "both `u8` and `f32`"),
    ] {
        let error = run(&format!("[tensors]\n{body}"), &model(&[("a", &[4])])).unwrap_err();
        assert!(error.message().contains(cause), "{error}");
    }
}

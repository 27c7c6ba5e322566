//! `[keys]`, which ties a config's keys to metadata keys in both directions.

use serde_json::{Value as Json, json};
use tensorferry_remap::store::{Result, TensorMap, TensorStore, Value};
use tensorferry_remap::{Builtins, Inputs};

use crate::{model, recipe, run};

const KEYS: &str = "
keys_in = 'text'
vars = { config = 0, text = 'config.text' }
reverse.files.'config.json' = { json = 'keys' }

[keys]
layers = { config = ['depth', 'n_layer'], u32 = 'm.layers' }
eps = { config = 'norm.eps', default = 0.5, f32 = 'm.eps' }
window = { config = 'window', default = 8, nullable = true, u32 = 'm.window' }
bias = { config = 'bias', default = false, back = 'stored_layers > 1' }
experts = { config = 'experts', default = 0, u32 = 'm.experts', when = 'experts' }
";

fn there(text: Json) -> Result<TensorMap> {
    let source = model(&[]);
    let inputs = Inputs::new(&source).set("config", json!({ "text": text }).to_string());
    Ok(recipe(KEYS)?.apply(&inputs, &Builtins::new())?.outputs.remove(0).tensors)
}

fn back(stored: &TensorMap) -> Result<Json> {
    let plan = recipe(KEYS)?.reverse()?.apply(&Inputs::new(stored), &Builtins::new())?;
    Ok(plan.outputs[0].config()?.unwrap().clone())
}

#[test]
fn a_config_goes_into_metadata_and_comes_back() {
    let config =
        json!({"depth": 2, "norm": {"eps": 0.25}, "window": 4, "bias": true, "experts": 3});
    let stored = there(config.clone()).unwrap();
    assert_eq!(stored.metadata().get("m.layers"), Some(&Value::U32(2)));
    assert_eq!(stored.metadata().get("m.eps"), Some(&Value::F32(0.25)));
    assert_eq!(back(&stored).unwrap(), config);
}

#[test]
fn defaults_fill_gaps_and_the_first_spelling_is_written() {
    let config = back(&there(json!({"n_layer": 1})).unwrap()).unwrap();
    assert_eq!(config, json!({"depth": 1, "norm": {"eps": 0.5}, "window": 8, "bias": false}));
}

#[test]
fn null_is_the_default_unless_the_key_is_nullable() {
    let stored = there(json!({"depth": 1, "norm": {"eps": null}, "window": null})).unwrap();
    assert_eq!(stored.metadata().get("m.eps"), Some(&Value::F32(0.5)));
    assert_eq!(stored.metadata().get("m.window"), None);
    assert_eq!(back(&stored).unwrap().get("window"), Some(&Json::Null));
}

#[test]
fn first_comes_before_the_config_and_the_default() {
    for (config, size) in [("{ a = 1, b = 2 }", 1), ("{ b = 2 }", 2), ("{}", 3)] {
        let entry = "{ first = 'config.a', config = 'b', default = 3, u32 = 'size' }";
        let stored = run(&format!("vars.config = {config}\nkeys.size = {entry}"), &model(&[]));
        assert_eq!(stored.unwrap().metadata().get("size"), Some(&Value::U32(size)));
    }
}

#[test]
fn an_entry_that_is_not_written_leaves_no_table_behind() {
    let body = "keys.a = { config = 'x.a', back = 1, written = false }
        keys.b = { config = 'b', back = 'stored_a + 1' }
        reverse.files.'config.json' = { json = 'keys' }";
    let (reversed, stored) = (recipe(body).unwrap().reverse().unwrap(), model(&[]));
    let plan = reversed.apply(&Inputs::new(&stored), &Builtins::new()).unwrap();
    let config: Json = plan.outputs[0].config().unwrap().unwrap().clone();
    assert_eq!(config, json!({"b": 2}));
}

#[test]
fn a_missing_key_is_named_in_either_direction() {
    let error = there(json!({})).unwrap_err().to_string();
    assert!(error.contains("depth` is missing"), "{error}");
    let error = back(&model(&[])).unwrap_err().to_string();
    assert!(error.contains("m.layers") && error.contains("missing"), "{error}");
}

#[test]
fn a_malformed_entry_is_shown_at_its_line() {
    for (entry, words) in [
        ("{ u32 = 'm.a' }", "config"),
        ("{ config = [] }", "1 to 16 keys"),
        ("{ config = 'a', u32 = 'm.a', f32 = 'm.a' }", "f32"),
        ("{ config = 'a', defalt = 1 }", "did you mean `default`"),
    ] {
        let error = recipe(&format!("keys.a = {entry}")).unwrap_err().to_string();
        let message = error.lines().filter(|line| !line.starts_with("  |")).collect::<String>();
        assert!(error.starts_with("recipe:2") && message.contains(words), "{error}");
    }
}

//! Parents, parts and amendments, tried on the built-in recipe for Llama.

use tensorferry_remap::store::{Result, TensorMap, TensorStore, Value};
use tensorferry_remap::{Built, Builtins, Inputs, Plan, Recipe};

use crate::{model, names, recipe, values};

const LLAMA: &str = "extends = 'llama'
vars.config = { model_type = \"'llama'\", vocab_size = 3, hidden_size = 4, intermediate_size = 2, \
num_hidden_layers = 1, num_attention_heads = 1, tie_word_embeddings = true }
";

fn llama(more: &[(&str, &[usize])]) -> TensorMap {
    let usual: &[(&str, &[usize])] = &[
        ("model.norm.weight", &[4]),
        ("model.embed_tokens.weight", &[3, 4]),
        ("model.layers.0.input_layernorm.weight", &[4]),
        ("model.layers.0.post_attention_layernorm.weight", &[4]),
        ("model.layers.0.self_attn.q_proj.weight", &[4, 4]),
        ("model.layers.0.self_attn.k_proj.weight", &[4, 4]),
        ("model.layers.0.self_attn.v_proj.weight", &[4, 4]),
        ("model.layers.0.self_attn.o_proj.weight", &[4, 4]),
        ("model.layers.0.mlp.gate_proj.weight", &[2, 4]),
        ("model.layers.0.mlp.up_proj.weight", &[2, 4]),
        ("model.layers.0.mlp.down_proj.weight", &[4, 2]),
    ];
    model(&[usual, more].concat())
}

fn extended(body: &str, source: &TensorMap) -> Result<Plan> {
    apply(&recipe(&format!("{LLAMA}{body}"))?, source)
}

/// The real built-ins are in another crate, and a plain Llama wants nothing of these.
fn apply(recipe: &Recipe, source: &TensorMap) -> Result<Plan> {
    let mut builtins = Builtins::new();
    for name in ["tokenizer", "rope-settings", "sentence-transformers"] {
        builtins = builtins.with_function(name, |_| Ok(Built::default()));
    }
    recipe.apply(&Inputs::new(source), &builtins)
}

fn output(body: &str) -> TensorMap {
    extended(body, &llama(&[])).unwrap().outputs.remove(0).tensors
}

#[test]
fn a_part_adds_its_rules_once() {
    let norms: &[(&str, &[usize])] = &[
        ("model.layers.0.self_attn.q_norm.weight", &[4]),
        ("model.layers.0.self_attn.k_norm.weight", &[4]),
    ];
    assert!(extended("", &llama(norms)).unwrap_err().to_string().contains("used by no rule"));
    let planned = extended("use = ['gguf-qk-norms', 'gguf-qk-norms']", &llama(norms)).unwrap();
    assert!(names(&planned.outputs[0].tensors).contains(&"blk.0.attn_k_norm.weight"));
}

#[test]
fn a_part_that_the_parent_has_does_not_undo_the_parents_changes() {
    // gguf-rope has a list of rope types, to which Llama adds one.
    let body = "use = ['gguf-rope']\nmetadata.kinds = { string = 'rope_types[-1]' }";
    assert_eq!(output(body).metadata().get("kinds").unwrap().as_str(), Some("llama3"));
}

#[test]
fn an_amended_rule_keeps_what_is_not_restated() {
    let body = "tensors.'${body}norm.weight' = { amend = true, scale = 2 }";
    assert_eq!(values(&output(body), "output_norm.weight"), [0.0, 2.0, 4.0, 6.0]);
    let error = extended(&format!("vars.width = 5\n{body}"), &llama(&[])).unwrap_err();
    assert!(
        error.to_string().contains("model.norm.weight: it is [4], but should be [5]"),
        "{error}"
    );
}

#[test]
fn a_rule_is_known_by_its_whole_source_whatever_the_grouping() {
    let body = "tensors.'${body}layers.{i}.mlp.down_proj.weight' = { amend = true, drop = true }";
    assert!(!names(&output(body)).contains(&"blk.0.ffn_down.weight"));
}

#[test]
fn false_removes_a_rule() {
    let error = extended("tensors.'${body}norm.weight' = false", &llama(&[])).unwrap_err();
    assert!(error.to_string().contains("used by no rule:\n    model.norm.weight"), "{error}");
}

#[test]
fn a_named_check_is_amended_and_an_unnamed_one_added() {
    let relu = "vars.activation = \"'relu'\"\n";
    assert!(extended(relu, &llama(&[])).unwrap_err().message().contains("the config has relu"));
    let body = format!(
        "{relu}check = [{{ name = 'activation', warning = 'milder' }}, \
        {{ that = false, note = 'more' }}]"
    );
    let notices = extended(&body, &llama(&[])).unwrap().notices;
    for message in ["milder", "more"] {
        assert!(notices.iter().any(|notice| notice.message == message), "{notices:?}");
    }
}

#[test]
fn inherited_metadata_can_be_dropped() {
    assert!(output("").metadata().get("llama.vocab_size").is_some());
    let body = "metadata.'${arch}.vocab_size' = { drop = true }";
    assert!(output(body).metadata().get("llama.vocab_size").is_none());
}

#[test]
fn an_inherited_key_is_amended_or_removed() {
    let context = |body: &str| output(body).metadata().get("llama.context_length").cloned();
    assert_eq!(context(""), Some(Value::U32(2048)));
    assert_eq!(context("keys.context = { default = 7 }"), Some(Value::U32(7)));
    assert_eq!(context("vars.context = 9"), Some(Value::U32(9)));
    assert_eq!(context("keys.context = false"), None);
}

#[test]
fn a_built_in_recipe_gives_its_defaults_in_keys() {
    for name in Recipe::built_in_names() {
        let own: toml::Table = Recipe::built_in(name).unwrap().text().parse().unwrap();
        let is_for_llama_cpp = own.contains_key("extends") || own.contains_key("part");
        let Some(vars) = own.get("vars").filter(|_| is_for_llama_cpp) else { continue };
        for (variable, value) in vars.as_table().unwrap() {
            let words: Vec<&str> = value.as_str().unwrap_or_default().split(' ').collect();
            // Another spelling is no default, and neither is a look into a nested table.
            let is_key =
                |word: &str| word.strip_prefix("text.").is_some_and(|it| !it.contains('.'));
            let is_a_default = matches!(words[..], [key, "??", other] if is_key(key) && !other.starts_with("text."));
            assert!(variable != "defaults" && !is_a_default, "{name}: {variable}");
        }
    }
}

#[test]
fn keys_for_the_config_that_no_parent_reads_are_refused() {
    let body = "extends = 'llama'\nreverse.vars.extra_config = { size = 1 }";
    let error = recipe(body).unwrap().reverse().unwrap_err();
    assert!(
        error.file() == Some("recipe:3") && error.help().unwrap().contains("[keys]"),
        "{error}"
    );
    recipe(&format!("{body}\nreverse.vars.config = 'extra_config'")).unwrap().reverse().unwrap();
}

#[test]
fn a_parents_private_variable_cannot_be_met_by_chance() {
    let body = "vars._is_causal = false\nmetadata.mine = { bool = '_is_causal' }";
    let tensors = output(body);
    assert_eq!(tensors.metadata().get("mine"), Some(&Value::Bool(false)));
    assert_eq!(tensors.metadata().get("llama.attention.causal"), None);
}

#[test]
fn what_cannot_be_layered_is_shown_at_its_line() {
    for (line, words) in [
        ("use = ['qwen2']", "not a part"),
        ("use = ['gguf-biasses']", "did you mean `gguf-biases`"),
        ("builds_on = 'llama'", "is for a part"),
        ("tensors.nothing = { amend = true }", "nothing with this key is inherited"),
        ("tensors.nothing = false", "--expanded"),
        ("keys.nothing = false", "nothing with this key is inherited"),
    ] {
        let error = recipe(&format!("extends = 'llama'\n{line}")).unwrap_err().to_string();
        assert!(error.starts_with("recipe:3") && error.contains(words), "{error}");
    }
}

#[test]
fn the_expanded_text_runs_as_the_recipe_does() {
    let source = llama(&[]);
    let text = recipe(LLAMA).unwrap().expanded_text();
    assert!(!text.contains("\nextends"), "{text}");
    let flat = apply(&text.parse().unwrap(), &source).unwrap();
    assert_eq!(flat.notices, []);
    let (flat, layered) = (&flat.outputs[0].tensors, output(""));
    assert_eq!((names(flat), flat.metadata()), (names(&layered), layered.metadata()));
    for name in layered.names() {
        assert_eq!(values(flat, name), values(&layered, name), "{name}");
    }
}

#[test]
fn every_built_in_recipe_expands_to_one_that_stands_alone() {
    for name in Recipe::built_in_names() {
        let recipe = Recipe::built_in(name).unwrap();
        if !recipe.is_part() {
            let flat: Result<Recipe> = recipe.expanded_text().parse();
            assert_eq!(flat.unwrap().format(), recipe.format(), "{name}");
        }
    }
}

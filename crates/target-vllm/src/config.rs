//! The `quantization_config`, which tells a loader each layer's scheme.
//!
//! The commonest scheme is for the class `Linear`, and every other layer has to be named: in
//! `ignore` if it is plain, and else in its own group. But a loader matches *its own* names, and
//! transformers, vLLM and the file may each wrap a model differently. So layers are named by regular
//! expressions that allow any prefix, and say no more than tells them from the rest.

use std::collections::{BTreeSet, HashMap, HashSet};

use indexmap::IndexMap;
use serde_json::{Value as Json, json};
use tensorferry_quant::scaled::Format;
use tensorferry_steps::schemes::compressed;
use tensorferry_store::{Model, Notice, Result};
use tensorferry_target::Quantisation;
use tensorferry_target::packing::Layer;

use crate::layers::experts_of;

/// A loader makes this layer even where the file has none, as it is tied to the embedding.
const HEAD: &str = "lm_head";

/// Writes the config for `layers`, which are some of those of `plain`.
pub(crate) fn describe(
    packed: &mut Model,
    plain: &Model,
    layers: &[(&Layer, Quantisation)],
) -> Result<()> {
    let mut schemes = HashMap::new();
    for (layer, how) in layers {
        schemes.extend(layer.weights().map(|name| (name, *how)));
    }
    let mut modules = IndexMap::<Option<Format>, Vec<&str>>::from([(None, vec![HEAD])]);
    let mut of_experts = BTreeSet::new();
    for (name, _) in plain.tensors.iter().filter(|(_, tensor)| tensor.shape().len() == 2) {
        let how = schemes.get(name);
        if let Some(module) = name.strip_suffix(".weight") {
            modules.entry(how.map(|it| it.format)).or_default().push(module);
        }
        if experts_of(name).is_some() {
            of_experts.insert(how.map_or("floats", |it| it.name));
        }
    }
    modules.sort_by_cached_key(|format, names| (format.is_none(), usize::MAX - names.len()));

    let (mut groups, mut ignore) = (serde_json::Map::new(), vec![HEAD.to_owned()]);
    for (index, (format, names)) in modules.iter().enumerate() {
        let others = modules.iter().filter(|(other, _)| other.is_some() && *other != format);
        let patterns = || patterns(names, others.flat_map(|(_, names)| names).copied());
        let Some(format) = format else {
            ignore.extend(patterns());
            continue;
        };
        let mut group = compressed::group(*format);
        group["targets"] = if index == 0 { json!(["Linear"]) } else { patterns().into() };
        groups.insert(format!("group_{index}"), group);
    }
    let formats: HashSet<_> = groups.values().map(|group| group["format"].clone()).collect();
    let settings = json!({
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": if formats.len() == 1 { formats.into_iter().next() } else { Some("mixed-precision".into()) },
        "config_groups": groups,
        "ignore": ignore,
    });
    packed.notices.extend(misread_by_transformers(&of_experts));
    packed.edit_config(|config| {
        if let Json::Object(config) = config {
            config.insert("quantization_config".to_owned(), settings);
        }
    })
}

/// Patterns that match each of `modules` under any prefix, and none of `others`.
fn patterns<'a>(modules: &[&str], others: impl Iterator<Item = &'a str>) -> Vec<String> {
    let is_number = |part: &str| part.bytes().all(|byte| byte.is_ascii_digit());
    let taken: HashSet<&str> = others.flat_map(|module| module.split('.')).collect();
    // What comes before and after a layer's number, with those numbers.
    let mut found = IndexMap::<(String, String), Vec<&str>>::new();
    for module in modules {
        // vLLM asks for a block of experts under names of its own.
        let parts: Vec<_> = experts_of(module).unwrap_or(module).split('.').collect();
        if let Some(own) = parts.iter().find(|part| !is_number(part) && !taken.contains(*part)) {
            found.entry((escaped(&[own]), String::new())).or_default();
        } else if let Some(at @ 1..) = parts.iter().position(|part| is_number(part)) {
            let around = (escaped(&parts[at - 1..at]), escaped(&parts[at + 1..]));
            let numbers = found.entry(around).or_default();
            if !numbers.contains(&parts[at]) {
                numbers.push(parts[at]);
            }
        } else {
            found.entry((escaped(&parts), String::new())).or_default();
        }
    }
    let pattern = |((before, after), numbers): ((String, String), Vec<&str>)| {
        let mut parts = vec![before, format!("({})", numbers.join("|")), after];
        parts.retain(|part| !part.is_empty() && part != "()");
        format!(r"re:(.*\.)?{}(\..*)?$", parts.join(r"\."))
    };
    found.into_iter().map(pattern).collect()
}

/// A regular expression for these parts of a name.
fn escaped(parts: &[&str]) -> String {
    let mut text = String::new();
    for character in parts.join(".").chars() {
        if character.is_ascii_punctuation() && character != '_' {
            text.push('\\');
        }
        text.push(character);
    }
    text
}

fn misread_by_transformers(of_experts: &BTreeSet<&str>) -> Option<Notice> {
    let fault = if of_experts.contains("nvfp4") {
        "loads routed experts in nvfp4 without their global scale, and so computes them wrongly"
            .to_owned()
    } else {
        let name =
            ["fp8_block", "mxfp8", "floats"].into_iter().find(|it| of_experts.contains(it))?;
        format!("cannot load a quantised model whose routed experts are in {name}")
    };
    let message = format!("this folder is for vLLM: transformers 5.27 {fault}");
    Some(Notice::warning(message).with_code("transformers-misreads-experts"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_say_no_more_than_tells_layers_apart() {
        let quantised =
            ["lm.model.layers.0.mlp.up_proj", "lm.model.layers.1.mlp.experts.0.up_proj"];
        let plain = [
            "tower.layers.0.mlp.up_proj",
            "lm.model.layers.0.mlp.gate",
            "lm.model.layers.2.mlp.up_proj",
            "lm.model.layers.3.mlp.up_proj",
            "lm.model.layers.4.mlp.experts.0.up_proj",
            "lm.model.layers.4.mlp.experts.1.up_proj",
        ];
        let expected =
            ["tower", "gate", r"layers\.(2|3)\.mlp\.up_proj", r"layers\.(4)\.mlp\.experts"];
        let expected = expected.map(|middle| format!(r"re:(.*\.)?{middle}(\..*)?$"));
        assert_eq!(patterns(&plain, quantised.into_iter()), expected);
    }
}

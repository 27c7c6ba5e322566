//! The `quantization_config`, which tells a loader each layer's scheme.
//!
//! One scheme is for the class `Linear`, and every other layer has to be named, by
//! [patterns](crate::patterns): in `ignore` if it is plain, and else in its own group.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};

use indexmap::{IndexMap, IndexSet};
use serde_json::{Value as Json, json};
use tensorferry_quant::scaled::Format;
use tensorferry_steps::schemes::compressed;
use tensorferry_store::{Model, Notice, Result, TensorStore};
use tensorferry_target::Quantisation;
use tensorferry_target::packing::{LINEAR, Layer, PLAIN};

use crate::modules::{EXPERTS, experts_of};
use crate::patterns;

/// A loader makes this layer even where the file has none, as it is tied to the embedding.
const HEAD: &str = "lm_head";
/// Every name without a digit. That is heads under other names too, and the modules to which vLLM
/// gives no name at all.
const OUTSIDE_LAYERS: &str = r"re:\D*$";
/// More prediction layers than any model has.
const MOST_PREDICTION_LAYERS: u64 = 16;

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
    let mut modules = IndexMap::<Option<Format>, IndexSet<&str>>::new();
    for (name, tensor) in plain.tensors.iter().filter(|(_, tensor)| tensor.shape().len() > 1) {
        let is_matrix = tensor.shape().len() == 2;
        let module = experts_of(name).or(name.strip_suffix(".weight").filter(|_| is_matrix));
        modules.entry(schemes.get(name).map(|it| it.format)).or_default().extend(module);
    }
    let unquantised = modules.shift_remove(&None).unwrap_or_default();
    let mut by_format = Vec::new();
    for (format, names) in modules {
        by_format.extend(format.map(|format| (format, Vec::from_iter(names))));
    }
    // transformers takes the experts' scheme from the first group that could be theirs.
    by_format.sort_by_cached_key(|(_, names)| Reverse((blocks(names).len(), names.len())));

    let groups = groups(&by_format);
    let formats: HashSet<_> = groups.values().map(|group| group["format"].clone()).collect();
    let quantised: Vec<_> = by_format.into_iter().flat_map(|(_, names)| names).collect();
    let mut ignore = ignore(Vec::from_iter(unquantised), &quantised);
    ignore.extend(prediction_layers(packed, &quantised)?);
    let settings = json!({
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": if formats.len() == 1 { formats.into_iter().next() } else { Some("mixed-precision".into()) },
        "config_groups": groups,
        "ignore": IndexSet::<String>::from_iter(ignore).into_iter().collect::<Json>(),
    });

    // transformers has no prediction layers, so their experts do not count.
    let may_be_quantised = |name| packed.has_mark(name, LINEAR) && !packed.has_mark(name, PLAIN);
    let experts = plain.names().filter(|name| experts_of(name).is_some() && may_be_quantised(name));
    let of_experts = experts.map(|name| schemes.get(name).copied()).collect();
    packed.notices.extend(misread_by_transformers(of_experts));
    packed.edit_config(|config| {
        if let Json::Object(config) = config {
            config.insert("quantization_config".to_owned(), settings);
        }
    })
}

/// Those of `modules` that are blocks of experts.
fn blocks<'a>(modules: &[&'a str]) -> Vec<&'a str> {
    modules.iter().copied().filter(|name| name.rsplit('.').next() == Some(EXPERTS)).collect()
}

fn groups(by_format: &[(Format, Vec<&str>)]) -> serde_json::Map<String, Json> {
    let mut groups = serde_json::Map::new();
    for (index, (format, names)) in by_format.iter().enumerate() {
        let others = by_format.iter().filter(|(other, _)| other != format);
        let others: Vec<_> = others.flat_map(|(_, names)| names).copied().collect();
        let targets = match index {
            0 if others.is_empty() => vec!["Linear".to_owned()],
            0 => [vec!["Linear".to_owned()], patterns::telling_apart(&blocks(names), &others)]
                .concat(),
            _ => patterns::telling_apart(names, &others),
        };
        let mut group = compressed::group(*format);
        group["targets"] = targets.into();
        groups.insert(format!("group_{index}"), group);
    }
    groups
}

fn ignore(mut plain: Vec<&str>, quantised: &[&str]) -> Vec<String> {
    let has_digit = |name: &&str| name.bytes().any(|byte| byte.is_ascii_digit());
    let mut ignore = Vec::from_iter((!quantised.contains(&HEAD)).then(|| HEAD.to_owned()));
    if quantised.iter().all(has_digit) {
        ignore.push(OUTSIDE_LAYERS.to_owned());
        plain.retain(has_digit);
    }
    ignore.extend(patterns::telling_apart(&plain, quantised));
    ignore
}

/// vLLM may number the layers that predict further tokens on from the last, where the file does not.
fn prediction_layers(model: &Model, quantised: &[&str]) -> Result<Option<String>> {
    let config = model.config()?.unwrap_or_default();
    let (Some(first), Some(count @ 1..=MOST_PREDICTION_LAYERS)) =
        (config["num_hidden_layers"].as_u64(), config["num_nextn_predict_layers"].as_u64())
    else {
        return Ok(None);
    };
    let numbers: Vec<_> = (first..first.saturating_add(count)).map(|it| it.to_string()).collect();
    let is_in_one = |name: &&str| numbers.iter().any(|it| name.contains(&format!("layers.{it}.")));
    Ok(Some(patterns::of_layers(&numbers)).filter(|_| !quantised.iter().any(is_in_one)))
}

/// A warning, if transformers would not read routed experts that have these schemes.
fn misread_by_transformers(of_experts: Vec<Option<Quantisation>>) -> Option<Notice> {
    let first = *of_experts.first()?;
    let fault = match first.map(|it| it.name) {
        _ if of_experts.iter().any(|other| *other != first) => {
            "reads all routed experts as one type, and these have several".to_owned()
        }
        Some("nvfp4") => {
            "loads routed experts in nvfp4 without their global scale, and so computes them wrongly"
                .to_owned()
        }
        Some(name @ ("fp8_block" | "mxfp8")) => format!("cannot load routed experts in {name}"),
        None => "cannot load a quantised model whose routed experts are plain".to_owned(),
        Some(_) => return None,
    };
    let message = format!("this folder is for vLLM: transformers 5.27 {fault}");
    Some(Notice::warning(message).with_code("transformers-misreads-experts"))
}

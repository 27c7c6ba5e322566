//! A model's settings for rotary positions, between transformers' config and llama.cpp's metadata.
//!
//! transformers 4 writes `rope_theta`, and a table `rope_scaling` whose kind is under `rope_type` or
//! `type`. transformers 5 writes one table, `rope_parameters`, and in a model with sliding layers,
//! a table within that for each kind of layer. [`read`] gives all of these one form.
//!
//! The two sides disagree on YaRN's factor for the attention. A config's `attention_factor` replaces
//! YaRN's own, `1 + 0.1 ln(factor)`, and llama.cpp multiplies its `attn_factor` by that. So does the
//! ratio that `mscale` and `mscale_all_dim` give, where there is no `attention_factor`.

use serde_json::{Map, Value as Json, json};
use tensorferry_remap::{Built, Call};
use tensorferry_store::{Error, Result, Value};

use super::settings::{first_of, is_true, stored, table};

/// The built-in `rope-settings`.
pub(super) fn read(call: &Call<'_>) -> Result<Built> {
    if let Some(value) = call.args.get("settings") {
        return Err(Error::invalid(format!("the config's rope settings are {value}, not a table")));
    }
    let (config, settings) = (table(call, "config"), table(call, "settings"));
    let rope = first_of(&[&settings["full_attention"], settings]);
    let plain = json!("default");
    let kind = first_of(&[&rope["rope_type"], &rope["type"], &plain]);
    let theta = first_of(&[&rope["rope_theta"], &config["rope_parameters"]["rope_theta"]]);
    let original = "original_max_position_embeddings";
    let original = first_of(&[&config[original], &rope[original]]);
    let is = |key: &str, usual: f64| rope[key].is_null() || rope[key].as_f64() == Some(usual);
    let truncates = rope["truncate"].is_null() || is_true(&rope["truncate"]);
    let has_usual_ramp = is("beta_fast", 32.0) && is("beta_slow", 1.0) && truncates;

    let mut values = rope.as_object().cloned().unwrap_or_default();
    values.insert("rope_type".into(), kind.clone());
    values.insert("rope_theta".into(), theta.clone());
    values.insert("original_context".into(), original.clone());
    values.insert("has_usual_ramp".into(), has_usual_ramp.into());
    let mut attn_factor = Json::Null;
    if kind == "yarn" && is_true(&rope["attention_factor"]) {
        let stated = number(&rope["attention_factor"], "attention_factor")?;
        attn_factor = json!(stated / yarn_factor(&rope["factor"])?);
    }
    values.insert("attn_factor".into(), attn_factor);
    if kind == "yarn" && is_true(&rope["mscale"]) && is_true(&rope["mscale_all_dim"]) {
        let own = yarn_factor(&rope["factor"])?;
        let with = |key| Ok::<_, Error>(1.0 + (own - 1.0) * number(&rope[key], key)?);
        let ratio = with("mscale")? / with("mscale_all_dim")?;
        values.insert("mscale_factor".into(), json!(ratio / own));
    }

    let mut built = Built::default();
    built.json = values;
    Ok(built)
}

/// The built-in `rope-scaling`, which makes a config's `rope_scaling` of a GGUF's metadata.
pub(super) fn scaling(call: &Call<'_>) -> Result<Built> {
    let Some(arch) = call.args.get("arch").and_then(Value::as_str) else {
        return Err(Error::invalid("`rope-scaling` needs `arch`, llama.cpp's name for the model"));
    };
    let key = |name: &str| stored(call, &format!("{arch}.rope.{name}"));
    // `scale_linear` is llama.cpp's older key, and to it, a factor without a type is linear.
    let factors = [key("scaling.factor"), key("scale_linear")];
    let factor = factors.into_iter().find(is_true).unwrap_or(json!(1));
    let kind = match key("scaling.type") {
        Json::Null if factor.as_f64() == Some(1.0) => json!("none"),
        Json::Null => json!("linear"),
        kind => kind,
    };
    let attn_factor = key("scaling.attn_factor");

    let mut built = Built::default();
    built.json.insert("attn_factor".into(), attn_factor.clone());
    if kind == "none" {
        return Ok(built);
    }
    let original = if kind == "yarn" { key("scaling.original_context_length") } else { Json::Null };
    let attention_factor = match is_true(&attn_factor) {
        true => json!(number(&attn_factor, "attn_factor")? * yarn_factor(&factor)?),
        false => key("scaling.yarn_attn_factor"),
    };
    let mut scaling = Map::new();
    for (name, value) in [
        ("rope_type", kind),
        ("factor", factor),
        ("original_max_position_embeddings", original),
        ("attention_factor", attention_factor),
        ("beta_fast", key("scaling.yarn_beta_fast")),
        ("beta_slow", key("scaling.yarn_beta_slow")),
        ("truncate", key("scaling.yarn_truncate")),
        ("mscale", stored(call, "transformers.rope.mscale")),
        ("mscale_all_dim", stored(call, "transformers.rope.mscale_all_dim")),
    ] {
        if !value.is_null() {
            scaling.insert(name.to_owned(), value);
        }
    }
    built.json.insert("scaling".into(), scaling.into());
    Ok(built)
}

/// What YaRN multiplies the attention by, if it is left to itself.
fn yarn_factor(factor: &Json) -> Result<f64> {
    let own = 1.0 + 0.1 * number(factor, "factor")?.ln();
    if !own.is_normal() {
        return Err(Error::invalid(format!("the rope's `factor` is {factor}, which is too small")));
    }
    Ok(own)
}

fn number(value: &Json, name: &str) -> Result<f64> {
    value
        .as_f64()
        .ok_or_else(|| Error::invalid(format!("the rope's `{name}` is {value}, not a number")))
}

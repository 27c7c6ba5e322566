//! What a config says of a model whose layers are not all alike.

use serde_json::{Value as Json, json};
use tensorferry_remap::{Built, Call};
use tensorferry_store::{Error, Limit, Result, Value};

use super::settings::table;

fn count(call: &Call<'_>, name: &str) -> Result<usize> {
    let count = call.args.get(name).and_then(Value::as_integer::<usize>);
    let count = count.ok_or_else(|| Error::invalid(format!("`{name}` should be a count")))?;
    call.limits.check(Limit::Expression, count as u64)?;
    Ok(count)
}

/// The built-in `sliding-layers`. Most models have full attention in the last layer of each period. A
/// config may instead list each layer's type, or spell one period in letters, such as `LLLG`.
pub(super) fn sliding(call: &Call<'_>) -> Result<Built> {
    let (layers, usual) = (count(call, "layers")?, count(call, "usual_period")?);
    let types = call.args.get("types").and_then(Value::as_array);
    let types = types.map(|types| Vec::from_iter(types.iter().map(|kind| kind.to_string())));
    let period = match (&types, call.args.get("pattern")) {
        (Some(types), _) => match types.iter().position(|kind| kind == "full_attention") {
            Some(first) => first + 1,
            // Any period longer than the model will do.
            None => usual.max(layers + 1),
        },
        (None, Some(Value::String(letters))) if letters.contains('G') => letters.chars().count(),
        (None, Some(_)) => count(call, "pattern")?,
        (None, None) => usual,
    };
    if period == 0 {
        return Err(Error::invalid("the config's sliding_window_pattern is 0"));
    }
    let type_of =
        |n: usize| if n.is_multiple_of(period) { "full_attention" } else { "sliding_attention" };
    let is_periodic = types.is_none_or(|types| types.into_iter().eq((1..=layers).map(type_of)));

    let mut built = Built::default();
    built.values.insert("period", period as u64);
    built.values.insert("is_periodic", is_periodic);
    Ok(built)
}

/// The built-in `per-layer-config`. transformers 5 keeps the settings in which a layer differs in a
/// table, under the layer's number padded with zeros. This gives a list, with null for the others.
pub(super) fn per_layer(call: &Call<'_>) -> Result<Built> {
    let mut layers = vec![Json::Null; count(call, "layers")?];
    let Json::Object(overrides) = table(call, "overrides") else {
        return Err(Error::invalid("the config's per_layer_config should be a table"));
    };
    for (number, settings) in overrides {
        if let Some(layer) = number.parse().ok().and_then(|number: usize| layers.get_mut(number)) {
            layer.clone_from(settings);
        }
    }
    let mut built = Built::default();
    built.json.insert("layers".into(), json!(layers));
    Ok(built)
}

//! Which tensors each mix gives more bits than its base type. The choices are llama.cpp's.

use tensorferry_store::{DType, Metadata, Value};

use super::Kind::*;
use super::Mix;
use super::names::{Role, is_experts};
use crate::types::*;

/// The hyperparameters that the rules ask about. One that is missing counts as zero.
pub(super) struct Traits {
    pub(super) layers: u64,
    pub(super) experts: u64,
    /// Four or more query heads share each value head, so more bits for the values cost little.
    small_values: bool,
    /// One of the models that llama.cpp calls 70B.
    is_70b: bool,
    is_falcon: bool,
    has_imatrix: bool,
}

impl Traits {
    pub(super) fn new(metadata: &Metadata, has_imatrix: bool) -> Self {
        let architecture = architecture(metadata);
        // Of a number that differs by layer, the first layer's counts.
        let number = |key: &str| {
            let number: Option<u32> = match metadata.get(&format!("{architecture}.{key}"))? {
                Value::Array(by_layer) => by_layer.get(0)?.as_integer(),
                value => value.as_integer(),
            };
            number.map(u64::from)
        };
        let layers = number("block_count").unwrap_or(0);
        let heads = number("attention.head_count").unwrap_or(0);
        let value_heads = number("attention.head_count_kv").unwrap_or(heads);
        Self {
            layers,
            experts: number("expert_count").unwrap_or(0),
            small_values: heads.checked_div(value_heads).is_some_and(|sharing| sharing >= 4),
            is_70b: match (architecture, layers) {
                ("llama" | "llama-embed", 80) => heads != value_heads,
                ("qwen2" | "deci" | "olmo", 80) | ("jais2", 68) => true,
                _ => false,
            },
            is_falcon: architecture == "falcon",
            has_imatrix,
        }
    }
}

pub(super) fn architecture(metadata: &Metadata) -> &str {
    metadata.get("general.architecture").and_then(Value::as_str).unwrap_or_default()
}

/// A tensor's place among those of its role.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub(super) index: u64,
    pub(super) of: u64,
}

impl Place {
    fn in_first(self, fraction: u64) -> bool {
        self.index < self.of / fraction
    }

    fn in_outer_eighths(self) -> bool {
        self.in_first(8) || self.index >= 7 * self.of / 8
    }

    /// The first eighth, the last eighth, and every third in between.
    fn is_favoured(self) -> bool {
        self.in_outer_eighths() || (self.index - self.of / 8) % 3 == 2
    }
}

/// Whether this is one of the IQ1 and IQ2 mixes, which have rules of their own.
pub(super) fn is_lowest(mix: Mix) -> bool {
    matches!(mix.0, Iq1Small | Iq1Medium | Iq2Xxs | Iq2Xs | Iq2Small | Iq2Medium)
}

/// The type for a tensor, before any fallback.
pub(super) fn wanted(
    mix: Mix,
    model: &Traits,
    name: &str,
    role: Role,
    place: Place,
    shape: &[usize],
) -> DType {
    if mix.0 == Mxfp4Moe {
        return if is_experts(name) { MXFP4 } else { Q8_0 };
    }
    match role {
        Role::Output => output(mix, model, shape),
        Role::Embedding => embedding(mix),
        _ if is_lowest(mix) => lowest(mix, model, role, place),
        Role::Value | Role::Key if model.experts == 8 => Q8_0,
        Role::Value => match value(mix, model, place) {
            dtype if model.is_70b && [Q3_K, Q4_K].contains(&dtype) => Q5_K,
            dtype => dtype,
        },
        Role::Key | Role::Query if mix.0 == Iq3Xs => IQ3_XXS,
        Role::Key | Role::Query if mix.0 == Iq3Xxs => IQ2_S,
        Role::AttentionOutput => attention_output(mix, model),
        Role::Down => down(mix, model, place),
        Role::Gate | Role::Up if mix.0 == Iq3Xs && !place.in_outer_eighths() => IQ3_XXS,
        _ => mix.base(),
    }
}

fn output(mix: Mix, model: &Traits, shape: &[usize]) -> DType {
    let is_whole = shape.last().is_some_and(|row| row.is_multiple_of(mix.base().block_len()));
    if model.is_falcon || mix.0 == Q80 || !is_whole {
        Q8_0
    } else if is_lowest(mix) || mix.0 == Iq3Xxs {
        Q5_K
    } else {
        Q6_K
    }
}

fn embedding(mix: Mix) -> DType {
    match mix.0 {
        Iq1Small | Iq1Medium | Iq2Xxs | Iq2Xs => Q2_K,
        Iq2Small | Iq2Medium | Iq3Xxs => IQ3_S,
        Tq1 | Tq2 => Q4_K,
        _ => mix.base(),
    }
}

fn lowest(mix: Mix, model: &Traits, role: Role, place: Place) -> DType {
    let raised = if matches!(mix.0, Iq2Small | Iq2Medium) { IQ3_S } else { Q2_K };
    match (role, mix.0) {
        (Role::Value, _) if model.small_values || model.experts >= 4 => Q4_K,
        (Role::Value, _) => raised,
        (Role::Key, _) if model.experts == 8 => Q4_K,
        (Role::Down, _) if place.in_first(8) => raised,
        (Role::AttentionOutput, _) if model.experts == 8 => Q5_K,
        (Role::AttentionOutput, Iq1Small | Iq1Medium) => IQ2_XXS,
        (Role::AttentionOutput, Iq2Small | Iq2Medium) => IQ3_S,
        _ => mix.base(),
    }
}

fn value(mix: Mix, model: &Traits, place: Place) -> DType {
    match mix.0 {
        Q2 | Q2Small | Iq3Xxs | Iq3Xs | Iq3Small if model.small_values => Q4_K,
        Iq4Xs | Iq4Nl if model.small_values => Q5_K,
        Q2 => Q3_K,
        Q3Medium if place.index < 2 => Q5_K,
        Q3Medium | Iq3Medium => Q4_K,
        Q3Large => Q5_K,
        Q4Small if place.index < 4 => Q5_K,
        Q4Medium | Q5Medium if place.is_favoured() => Q6_K,
        _ => mix.base(),
    }
}

fn attention_output(mix: Mix, model: &Traits) -> DType {
    if model.is_falcon {
        return if mix.0 == Q3Large { Q4_K } else { mix.base() };
    }
    if model.experts == 8 {
        return match mix.0 {
            Q2 | Q3Small | Q3Medium | Q4Small | Q4Medium => Q5_K,
            Iq3Xxs | Iq3Xs | Iq3Small | Iq3Medium | Iq4Xs | Iq4Nl => Q5_K,
            _ => mix.base(),
        };
    }
    match mix.0 {
        Q2 => Q3_K,
        Iq3Xxs => IQ3_S,
        Q3Medium | Iq3Medium => Q4_K,
        Q3Large => Q5_K,
        _ => mix.base(),
    }
}

fn down(mix: Mix, model: &Traits, place: Place) -> DType {
    let is_early = place.in_first(8);
    match mix.0 {
        Q2 => Q3_K,
        Q2Small | Iq3Medium if is_early => Q4_K,
        Iq3Medium if model.experts == 8 && place.is_favoured() => Q4_K,
        Q3Medium if place.in_first(16) => Q5_K,
        Q3Medium if !model.is_falcon || place.is_favoured() => Q4_K,
        Q3Large if model.is_falcon => Q4_K,
        Q3Large => Q5_K,
        Q4Small if is_early && !model.is_falcon => Q5_K,
        Q4Medium if model.is_falcon && !place.in_first(16) && place.is_favoured() => Q5_K,
        Q4Medium | Q5Medium if place.is_favoured() => Q6_K,
        Iq4Xs | Iq4Nl if is_early && !model.has_imatrix => Q5_K,
        Q40 if is_early && model.has_imatrix => Q4_1,
        Q50 if is_early && model.has_imatrix => Q5_1,
        _ => mix.base(),
    }
}

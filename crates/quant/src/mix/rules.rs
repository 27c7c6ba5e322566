//! Which tensors each mix gives more bits than its base type. The choices are llama.cpp's.

use tensorferry_store::{DType, Metadata, Value};

use super::Kind::*;
use super::Mix;
use super::names::Role;
use crate::{Q3_K, Q4_K, Q5_K, Q6_K, Q8_0};

/// The hyperparameters that the rules ask about. One that is missing counts as zero.
pub(super) struct Model {
    pub(super) layers: u64,
    pub(super) experts: u64,
    /// Four or more query heads share each value head, so that more bits for the values cost little.
    small_values: bool,
    /// One of the models that llama.cpp calls 70B.
    is_70b: bool,
    is_falcon: bool,
    /// A vision or audio tower, for llama.cpp's `--mmproj`.
    pub(super) is_projector: bool,
}

impl Model {
    pub(super) fn new(metadata: &Metadata) -> Self {
        let architecture =
            metadata.get("general.architecture").and_then(Value::as_str).unwrap_or_default();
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
            is_projector: architecture == "clip",
        }
    }
}

/// A tensor's place among those of its role.
#[derive(Clone, Copy, Default)]
pub(super) struct Place {
    pub(super) index: u64,
    pub(super) of: u64,
}

impl Place {
    fn in_first(self, fraction: u64) -> bool {
        self.index < self.of / fraction
    }

    /// The first eighth, the last eighth, and every third in between.
    fn is_favoured(self) -> bool {
        self.in_first(8) || self.index >= 7 * self.of / 8 || (self.index - self.of / 8) % 3 == 2
    }
}

/// The type for a tensor whose rows have `row` values, before any fallback.
pub(super) fn wanted(mix: Mix, model: &Model, role: Role, place: Place, row: usize) -> DType {
    let base = mix.base();
    let raised = match role {
        Role::Output
            if model.is_falcon || base == Q8_0 || !row.is_multiple_of(base.block_len()) =>
        {
            Some(Q8_0)
        }
        Role::Output => Some(Q6_K),
        Role::Value | Role::Key if model.experts == 8 => Some(Q8_0),
        Role::Value => match value(mix, model, place) {
            raised if model.is_70b && [Q3_K, Q4_K].contains(&raised.unwrap_or(base)) => Some(Q5_K),
            raised => raised,
        },
        Role::AttentionOutput => attention_output(mix, model),
        Role::Down => down(mix, model, place),
        Role::Key | Role::Embedding | Role::Other => None,
    };
    raised.unwrap_or(base)
}

fn value(mix: Mix, model: &Model, place: Place) -> Option<DType> {
    match mix.0 {
        Q2 => Some(if model.small_values { Q4_K } else { Q3_K }),
        Q3Medium => Some(if place.index < 2 { Q5_K } else { Q4_K }),
        Q3Large => Some(Q5_K),
        Q4Small if place.index < 4 => Some(Q5_K),
        Q4Medium | Q5Medium if place.is_favoured() => Some(Q6_K),
        _ => None,
    }
}

fn attention_output(mix: Mix, model: &Model) -> Option<DType> {
    match mix.0 {
        _ if model.is_falcon => (mix.0 == Q3Large).then_some(Q4_K),
        Q2 | Q3Small | Q3Medium | Q4Small | Q4Medium if model.experts == 8 => Some(Q5_K),
        Q2 => Some(Q3_K),
        Q3Medium => Some(Q4_K),
        Q3Large if model.experts != 8 => Some(Q5_K),
        _ => None,
    }
}

fn down(mix: Mix, model: &Model, place: Place) -> Option<DType> {
    match (mix.0, model.is_falcon) {
        (Q2, _) => Some(Q3_K),
        (Q3Medium, _) if place.in_first(16) => Some(Q5_K),
        (Q3Medium, true) => place.is_favoured().then_some(Q4_K),
        (Q3Medium, false) | (Q3Large, true) => Some(Q4_K),
        (Q3Large, false) => Some(Q5_K),
        (Q4Small, false) if place.in_first(8) => Some(Q5_K),
        (Q4Medium, true) if !place.in_first(16) => place.is_favoured().then_some(Q5_K),
        (Q4Medium | Q5Medium, _) if place.is_favoured() => Some(Q6_K),
        _ => None,
    }
}

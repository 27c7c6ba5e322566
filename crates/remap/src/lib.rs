//! Store to store: renames, splits, fuses, permutes and casts tensors by a [`Recipe`], and proves that the
//! result is complete. The output is lazy tensors again, and nothing is written. A recipe reads the
//! input's config, and the values of a tensor only where it asks for them or has to check them.
//!
//! ```
//! use tensorferry_remap::store::{Tensor, TensorMap, TensorStore};
//! use tensorferry_remap::{Builtins, Inputs, Recipe};
//!
//! let recipe: Recipe = r#"
//!     format = 1
//!     [tensors]
//!     "blocks.{i}.qkv" = { split = 0, to = ["h.{i}.q", "h.{i}.k", "h.{i}.v"] }
//! "#.parse()?;
//!
//! let mut model = TensorMap::new();
//! model.insert("blocks.0.qkv", Tensor::from_vec(vec![1.0f32, 2.0, 3.0], &[3])?)?;
//!
//! let plan = recipe.apply(&Inputs::new(&model), &Builtins::new())?;
//! assert_eq!(plan.outputs[0].tensors.tensor("h.0.k")?.to_vec::<f32>()?, [2.0]);
//! # Ok::<(), tensorferry_remap::Error>(())
//! ```
//!
//! The engine knows no model. Those that tensorferry knows are TOML files: see [`Recipe::built_in`].
#![forbid(unsafe_code)]

mod apply;
mod builtins;
mod expr;
mod filter;
mod function;
mod inputs;
mod pattern;
mod plan;
mod rearrange;
mod recipe;
mod small_map;

pub use builtins::{Built, Builtins, Call};
pub use filter::NameFilter;
pub use inputs::{Input, Inputs};
pub use pattern::escape;
pub use plan::Plan;
pub use recipe::{InputKind, InputSpec, Recipe, RecipeBuilder, RuleBuilder, Setting, Variable};
pub use tensorferry_store as store;
use tensorferry_store::text::closest;
pub use tensorferry_store::{Error, Result};

/// The help for a `word` that is none of the `known` ones.
#[doc(hidden)]
pub fn suggest<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    let known: Vec<&str> = known.into_iter().collect();
    match closest(word, known.iter().copied()) {
        Some(near) => format!("did you mean `{near}`?"),
        None if known.is_empty() => "there are none".to_owned(),
        None => format!("choose from {}", known.join(", ")),
    }
}

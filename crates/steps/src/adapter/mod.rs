//! Low-rank adapters: reading them, merging them, and taking them through a conversion.
//!
//! An adapter has two thin matrices for each weight that it changes, whose product is added to that
//! weight. It may also have whole tensors that replace the base's, and a tokenizer. It goes through
//! three stages, and only the first knows which library saved it:
//!
//! 1. One of the `dialects` reads it into an [`Adapter`], and refuses what it does not know.
//! 2. `fit` finds the base's tensor for each pair of matrices, and turns the pair to match it.
//! 3. `merge` puts the sums in the base. Or `products` hands the pairs on as they are, and
//!    [`follow()`] takes them through a recipe: to be written as an adapter for a runtime, or to
//!    be merged into a base that has a runtime's `layout`.

mod compare;
mod description;
mod dialects;
mod experts;
mod factors;
mod fit;
mod follow;
mod head;
mod known;
mod layout;
mod merge;
mod names;
mod probe;
mod products;
mod settings;
mod tokenizer;
mod vocabulary;

pub use self::description::{Adapter, Class, Difference, Layer, Order, Pair, TokenRows, Whole};
pub(crate) use self::dialects::is_factor;
pub use self::dialects::peft::{
    adapter_alone, adapter_beside, is_adapter, merge_wrapped, unmerged_adapter,
};
pub use self::dialects::{diffusion, mlx};
pub use self::factors::Factors;
pub use self::fit::Change;
pub use self::follow::follow;
pub use self::layout::{Recipes, Scope};
pub use self::merge::{has_product, merge_adapter};

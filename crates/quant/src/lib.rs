//! Decode and encode ggml's quantised block types, bit for bit.

mod endian;
mod mix;
mod types;

pub use endian::from_big_endian;
pub use mix::Mix;
pub use tensorferry_store as store;
pub use types::*;

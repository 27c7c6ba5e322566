//! Runs the Rust in the manual, as a program that depends on tensorferry would.

#[cfg(doctest)]
#[doc = include_str!("../../../docs/rust.md")]
struct Guide;

#[cfg(all(doctest, feature = "released"))]
#[doc = include_str!("../released/programs.md")]
struct Released;

//! The crate through its public API, on the tokenizers that `fixtures/make.py` trains.

mod bad_input;
mod clip;
mod export;
mod extend;
mod pre;
mod ranks;
mod read;
mod special;
mod support;

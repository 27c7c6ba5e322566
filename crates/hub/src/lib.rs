//! Models on the Hugging Face Hub as a [`Folder`] of byte sources, read by range requests.
//!
//! ```no_run
//! use tensorferry_hub::{Address, Folder, Hub};
//!
//! let hub = Hub::from_env();
//! let repo = hub.repo(&"hf://openai-community/gpt2".parse::<Address>()?)?;
//! println!("{:?} at {}", repo.list("")?, repo.commit());
//!
//! // Any format's `read` takes this source, and fetches the header alone.
//! let weights = repo.open("model.safetensors")?.expect("it is listed");
//! let mut header_len = [0; 8];
//! weights.read_at(0, &mut header_len)?;
//! assert!(hub.transferred() < 1_000_000);
//! # Ok::<(), tensorferry_hub::Error>(())
//! ```
//!
//! A file that is already in the Hugging Face cache is read from there. Nothing is added to that cache.
//!
//! Inside a range that [`Source::will_read`](store::Source::will_read) has announced, as reading a tensor
//! does, bytes are fetched ahead in large, parallel requests. Elsewhere little more is fetched than is read.
//! Fetched bytes wait in one nameless file in the temporary folder (`TMPDIR`), which stays at about 100 MiB
//! or less while tensors are read in order. It grows to hold a tensor that is read across its rows, but never
//! past 256 MiB plus twice the largest tensor. Only a server that ignores ranges has its files kept whole.
//!
//! Dropped connections are resumed, and server errors and rate limits are waited out. The token goes only to
//! the endpoint's own scheme, host and port, wherever that redirects.

#![forbid(unsafe_code)]

mod address;
mod cache;
mod client;
mod download;
mod fault;
mod hub;
mod remote;
mod repo;
mod resolver;
mod settings;
mod spool;
mod url;
mod whole;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use address::Address;
pub use hub::Hub;
pub use repo::Repo;
pub use tensorferry_store as store;
pub use tensorferry_store::{Error, Folder, Result};

/// No update under these locks can be left half done, so a panic elsewhere need not spread.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

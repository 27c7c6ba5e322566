//! Models on the Hugging Face Hub as a [`Folder`] of byte sources, read by range requests.
//!
//! ```no_run
//! use tensorferry_hub::{Address, Folder, Hub};
//!
//! let hub = Hub::from_env().on_notice(|notice| eprintln!("{notice}"));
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
//! A file that is already in the Hugging Face cache is read from there. Nothing is added to that
//! cache.
//!
//! Ranges announced by [`Source::plan_reads`](store::Source::plan_reads) or
//! [`Source::will_read`](store::Source::will_read) are fetched ahead of the reader, in large
//! requests on several connections. Elsewhere little more is fetched than is read. Fetched bytes
//! wait in one nameless file in the temporary folder (`TMPDIR`), of at most 600 MiB plus twice the
//! largest tensor. Only under [`Hub::keep_downloads`], or from a server that ignores ranges, is
//! everything kept.
//!
//! [`Source::confirm`](store::Source::confirm) checks a file that was read whole against the Hub's
//! SHA-256. Dropped connections are resumed, and outages and rate limits are waited out. The token
//! goes only to the endpoint's own scheme, host and port, wherever that redirects.

#![forbid(unsafe_code)]

mod address;
mod cache;
mod fetch;
mod http;
mod hub;
mod listing;
mod repo;
mod settings;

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

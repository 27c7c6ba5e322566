//! The public API, against a server on loopback.

mod faults;
mod repos;
mod server;
mod streaming;

use std::sync::Arc;

use tensorferry_hub::store::{Limits, Source};
use tensorferry_hub::{Folder, Hub, Repo, Result};

/// Bytes in which no stretch looks like another.
fn content(len: usize) -> Vec<u8> {
    let page: Vec<u8> = (0..4096u32).map(|n| (n.wrapping_mul(2_654_435_761) >> 24) as u8).collect();
    let mut bytes = page.repeat(len.div_ceil(page.len()));
    for (index, line) in bytes.chunks_mut(256).enumerate() {
        line[..4].copy_from_slice(&(index as u32).to_le_bytes());
    }
    bytes.truncate(len);
    bytes
}

fn repo(hub: &Hub) -> Result<Repo> {
    hub.repo(&"hf://org/name".parse()?)
}

fn open(hub: &Hub) -> Result<Arc<dyn Source>> {
    Ok(repo(hub)?.open("model.bin")?.unwrap())
}

fn read_all(hub: &Hub) -> Result<Vec<u8>> {
    let source = open(hub)?;
    source.read_vec(0, source.size(), &Limits::default())
}

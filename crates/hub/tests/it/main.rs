//! The public API, against a server on loopback.

mod faults;
mod integrity;
mod repos;
mod server;
mod streaming;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use tensorferry_hub::store::{Limits, Source};
use tensorferry_hub::{Folder, Hub, Repo, Result};

use crate::server::Server;

const MIB: usize = 1 << 20;

impl Server {
    fn hub(&self) -> Hub {
        Hub::new().with_endpoint(&self.url).with_backoff(Duration::from_micros(50))
    }
}

/// The Hub, and a function that gives its notices so far, each after its code.
fn listened(hub: Hub) -> (Hub, impl Fn() -> Vec<String>) {
    let notices = Arc::new(Mutex::new(Vec::new()));
    let heard = notices.clone();
    let hub = hub.on_notice(move |it| heard.lock().unwrap().push(format!("{}: {it}", it.code())));
    (hub, move || notices.lock().unwrap().clone())
}

/// Reads `range` front to back, a piece at a time.
fn read(source: &dyn Source, range: std::ops::Range<usize>) -> Result<Vec<u8>> {
    let mut bytes = vec![0; range.len()];
    for (index, part) in bytes.chunks_mut(MIB).enumerate() {
        source.read_at((range.start + index * MIB) as u64, part)?;
    }
    Ok(bytes)
}

fn plan(source: &dyn Source, ranges: impl IntoIterator<Item = (usize, usize)>) {
    let ranges = ranges.into_iter().map(|(start, end)| start as u64..end as u64);
    source.plan_reads(&Vec::from_iter(ranges));
}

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

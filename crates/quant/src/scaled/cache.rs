//! The scales of the bands that were searched last.

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use tensorferry_store::Result;

use super::kernels::Band;

/// The most scales that are kept, in all. The writer's tile of them is a quarter of this.
const MOST_SCALES: usize = 1 << 20;
/// What a band counts for at least, for the room that its entry takes.
const LEAST_SCALES: usize = 32;

/// A weight's number, and a band's within it.
type Key = (u64, usize);
/// Locked while the band is searched, so that another thread waits and does not search too.
type Slot = Arc<Mutex<Option<Arc<Band>>>>;

#[derive(Default)]
struct Cache {
    slots: HashMap<Key, Slot>,
    /// Oldest first, each with its number of scales.
    order: VecDeque<(Key, usize)>,
    scales: usize,
}

static CACHE: LazyLock<Mutex<Cache>> = LazyLock::new(Mutex::default);

/// A number that no other weight has.
pub(super) fn new_weight() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// The band, which has about this many `scales`, from the cache or else from `search`.
pub(super) fn get(
    key: Key,
    scales: usize,
    search: impl FnOnce() -> Result<Band>,
) -> Result<Arc<Band>> {
    let slot =
        CACHE.lock().unwrap_or_else(PoisonError::into_inner).slot(key, scales.max(LEAST_SCALES));
    let mut band = slot.lock().unwrap_or_else(PoisonError::into_inner);
    match &*band {
        Some(known) => Ok(known.clone()),
        None => Ok(band.insert(Arc::new(search()?)).clone()),
    }
}

impl Cache {
    fn slot(&mut self, key: Key, scales: usize) -> Slot {
        if let Some(slot) = self.slots.get(&key) {
            return slot.clone();
        }
        self.scales += scales;
        while self.scales > MOST_SCALES
            && let Some((old, scales)) = self.order.pop_front()
        {
            self.slots.remove(&old);
            self.scales -= scales;
        }
        self.order.push_back((key, scales));
        self.slots.entry(key).or_default().clone()
    }
}

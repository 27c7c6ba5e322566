//! Searching for many tensors at once, while learning from the earlier ones of their kind.
//!
//! A failing search costs far more than one that succeeds, and what fails in a few layers nearly
//! always fails in all. So each search is told how its kind has fared. That is updated only
//! between rounds, so the result does not depend on the threads.

use std::collections::{HashMap, HashSet};

use tensorferry_store::Workers;

use super::Link;
use crate::entry::Entry;
use tensorferry_store::Result;

/// The most searches in a round.
const ROUND: usize = 256;
/// The failures in a row after which a kind is given up.
const PATIENCE: usize = 4;

/// How the searches for one kind of tensor have gone.
#[derive(Default)]
pub(super) struct Record {
    /// Since the last success.
    failures: usize,
    pub(super) last_found: Option<Link>,
}

impl Record {
    pub(super) fn is_hopeless(&self) -> bool {
        self.failures >= PATIENCE
    }

    fn is_in_doubt(&self) -> bool {
        !self.is_hopeless() && (self.failures > 0 || self.last_found.is_none())
    }
}

/// Calls `search` for each of the `wanted` among `entries`, and gives what it found.
pub(super) fn search_all(
    entries: &[Entry<'_>],
    wanted: &[usize],
    workers: &Workers,
    search: impl Fn(usize, &Record) -> Result<Option<Link>> + Sync,
) -> Result<Vec<Link>> {
    let mut records: HashMap<String, Record> = HashMap::new();
    let mut links = Vec::new();
    let mut waiting = wanted.iter().map(|&index| (index, entries[index].name.kind())).peekable();
    while waiting.peek().is_some() {
        let (mut round, mut on_trial) = (Vec::new(), HashSet::new());
        while let Some((_, kind)) = waiting.peek() {
            // A kind that may fail gets one search in a round.
            let is_in_doubt = records.entry(kind.clone()).or_default().is_in_doubt();
            if round.len() == ROUND || (is_in_doubt && !on_trial.insert(kind.clone())) {
                break;
            }
            round.extend(waiting.next());
        }
        let results = workers.map(&round, |(index, kind)| search(*index, &records[kind]))?;
        for ((_, kind), result) in round.into_iter().zip(results) {
            let record = records.entry(kind).or_default();
            match result {
                Some(link) => {
                    *record = Record { failures: 0, last_found: Some(link.clone()) };
                    links.push(link);
                }
                None => record.failures += 1,
            }
        }
    }
    Ok(links)
}

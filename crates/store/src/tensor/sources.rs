//! Which bytes of which sources some tensors are made from.
//!
//! A plan knows all its reads before it makes any. Telling the sources lets a remote one fetch
//! ahead and skip what is not wanted. Asking them afterwards catches a file that changed meanwhile.

use std::ops::Range;
use std::sync::Arc;

use indexmap::IndexMap;

use super::{Node, Tensor};
use crate::{Result, Source};

type SharedSource = Arc<dyn Source>;

/// The reads that some tensors need, by source.
#[doc(hidden)]
#[derive(Debug)]
pub struct Reads {
    /// By the source's address, in the order of reading, with sorted ranges that do not touch.
    sources: IndexMap<usize, (SharedSource, Vec<Range<u64>>)>,
}

impl Reads {
    /// The reads of all of each tensor.
    pub fn of<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> Self {
        let mut sources = IndexMap::new();
        for tensor in tensors {
            tensor.visit_stored(&mut |source, range| {
                let (_, ranges): &mut (_, Vec<_>) =
                    sources.entry(address(source)).or_insert_with(|| (source.clone(), Vec::new()));
                ranges.push(range);
            });
        }
        for (_, ranges) in sources.values_mut() {
            merge(ranges);
        }
        // Shards are numbered, so their names have the order in which the model was saved.
        sources.sort_by(|_, (a, _), _, (b, _)| a.name().cmp(b.name()));
        Self { sources }
    }

    /// Tells each source what will be read from it.
    pub fn announce(&self) {
        for (source, ranges) in self.sources.values() {
            source.plan_reads(ranges);
        }
    }

    /// Fails unless every source stands by the bytes that it gave.
    pub fn confirm(&self) -> Result<()> {
        self.sources.values().try_for_each(|(source, _)| source.confirm())
    }

    /// A key that sorts tensors so that each source is read from front to back.
    pub fn position(&self, tensor: &Tensor) -> (usize, u64) {
        let mut leaf = tensor;
        while let Some(input) = leaf.inputs().first() {
            leaf = input;
        }
        let Node::Stored(stored) = &leaf.0.node else { return (0, 0) };
        (self.sources.get_index_of(&address(&stored.source)).unwrap_or(0), stored.offset)
    }
}

/// Fails unless the tensors' sources stand by the bytes that they gave.
#[doc(hidden)]
pub fn confirm_reads<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> Result<()> {
    Reads::of(tensors).confirm()
}

impl Tensor {
    fn visit_stored(&self, visit: &mut dyn FnMut(&SharedSource, Range<u64>)) {
        if let Node::Stored(stored) = &self.0.node {
            visit(&stored.source, stored.range(&self.units(), self.dtype().block_bytes()));
        }
        for input in self.inputs() {
            input.visit_stored(visit);
        }
    }
}

fn address(source: &SharedSource) -> usize {
    Arc::as_ptr(source).addr()
}

/// Sorts the ranges, drops the empty ones, and joins those that touch.
fn merge(ranges: &mut Vec<Range<u64>>) {
    ranges.retain(|range| !range.is_empty());
    ranges.sort_by_key(|range| range.start);
    ranges.dedup_by(|next, kept| {
        let touches = next.start <= kept.end;
        if touches {
            kept.end = kept.end.max(next.end);
        }
        touches
    });
    ranges.shrink_to_fit();
}

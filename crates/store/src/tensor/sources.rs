//! Which bytes of which sources some tensors are made from.
//!
//! A plan knows all its reads before it makes any. Telling the sources lets a remote one fetch
//! ahead and skip what is not wanted. Asking them afterwards catches a file that changed meanwhile.
//!
//! A checksum may cover more than the tensors want of a source: a slice's neighbours, or the padding
//! of a trainer's flat buffer. For what is to be written, those bytes are part of the plan too.

use std::ops::Range;
use std::sync::Arc;

use indexmap::IndexMap;

use super::{Node, Tensor};
use crate::{Result, Source};

type SharedSource = Arc<dyn Source>;

/// Bytes in one [`Check`], between two looks at the cancel flag.
const CHECK_BYTES: u64 = 4 << 20;

/// The reads that some tensors need, by source.
#[doc(hidden)]
#[derive(Debug)]
pub struct Reads {
    /// By the source's address, in the order of reading.
    sources: IndexMap<usize, Wanted>,
}

/// What is wanted of one source. The ranges of each list are sorted, and do not touch.
#[derive(Debug)]
struct Wanted {
    source: SharedSource,
    ranges: Vec<Range<u64>>,
    /// If its checksum is to be checked, those of them that the tensors may leave unread.
    unread: Option<Vec<Range<u64>>>,
}

/// Bytes to be read for the sake of a checksum, unless they have been by then.
pub(crate) struct Check<'a> {
    /// Its end as a [position](Reads::position), which puts it after the tensors that lie in it.
    pub(crate) position: (usize, u64),
    source: &'a dyn Source,
    range: Range<u64>,
}

impl Check<'_> {
    pub(crate) fn run(self) -> Result<()> {
        self.source.check(self.range)
    }
}

impl Reads {
    /// The reads of all of each tensor.
    pub fn of<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> Self {
        Self::gather(tensors, |_, _| true)
    }

    /// Like [`of`](Self::of), with all that the checksums of those bytes cover, except for the
    /// checksums that another run has to check for the tensors `elsewhere`.
    pub(crate) fn with_checks<'a>(
        tensors: impl IntoIterator<Item = &'a Tensor>,
        elsewhere: &[Tensor],
    ) -> Self {
        let elsewhere = Self::of(elsewhere).sources;
        let checked_range = |source: &SharedSource| {
            source.checked_range().filter(|_| !elsewhere.contains_key(&address(source)))
        };
        // A view with gaps does not read all of its range.
        let mut reads =
            Self::gather(tensors, |source, has_gaps| !has_gaps || checked_range(source).is_none());
        for wanted in reads.sources.values_mut() {
            if let Some(checked) = checked_range(&wanted.source) {
                wanted.unread = Some(gaps(&wanted.ranges, &checked));
                wanted.ranges = vec![checked];
            }
        }
        reads
    }

    /// Every source is listed. `counts` is asked about each view's range.
    fn gather<'a>(
        tensors: impl IntoIterator<Item = &'a Tensor>,
        counts: impl Fn(&SharedSource, bool) -> bool,
    ) -> Self {
        let mut sources = IndexMap::new();
        for tensor in tensors {
            tensor.visit_stored(&mut |source, range, has_gaps| {
                let wanted = sources.entry(address(source)).or_insert_with(|| Wanted {
                    source: source.clone(),
                    ranges: Vec::with_capacity(1),
                    unread: None,
                });
                if counts(source, has_gaps) {
                    wanted.ranges.push(range);
                }
            });
        }
        for wanted in sources.values_mut() {
            merge(&mut wanted.ranges);
        }
        sources.sort_by(|_, a, _, b| a.place().cmp(&b.place()));
        Self { sources }
    }

    /// Tells each source what will be read from it.
    pub fn announce(&self) {
        for wanted in self.sources.values() {
            wanted.source.plan_reads(&wanted.ranges);
        }
    }

    /// Fails unless every source stands by the bytes that it gave.
    pub fn confirm(&self) -> Result<()> {
        self.sources.values().try_for_each(|wanted| wanted.source.confirm())
    }

    /// The checks of what the tensors are not expected to read, in the order of reading.
    pub(crate) fn checks_of_unread(&self) -> impl Iterator<Item = Check<'_>> + Send {
        self.checks(|wanted| wanted.unread.as_deref().unwrap_or_default())
    }

    /// The checks that leave no checksum open. They read only what has not been read.
    pub(crate) fn final_checks(&self) -> impl Iterator<Item = Check<'_>> + Send {
        self.checks(|wanted| if wanted.unread.is_some() { &wanted.ranges } else { &[] })
    }

    fn checks(
        &self,
        ranges: fn(&Wanted) -> &[Range<u64>],
    ) -> impl Iterator<Item = Check<'_>> + Send {
        self.sources.values().enumerate().flat_map(move |(index, wanted)| {
            let source = &*wanted.source;
            let steps = ranges(wanted).iter().flat_map(steps);
            steps.map(move |range| Check { position: (index, range.end), source, range })
        })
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

impl Wanted {
    /// Shards are numbered, so their names have the order in which the model was saved. The entries
    /// of an archive are each a source, under one name.
    fn place(&self) -> (&str, Option<u64>) {
        (self.source.name(), self.source.checked_range().map(|range| range.start))
    }
}

/// Fails unless the tensors' sources stand by the bytes that they gave.
#[doc(hidden)]
pub fn confirm_reads<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> Result<()> {
    Reads::of(tensors).confirm()
}

impl Tensor {
    /// Gives each view of a source, with its range and whether it leaves gaps in that.
    fn visit_stored(&self, visit: &mut dyn FnMut(&SharedSource, Range<u64>, bool)) {
        if let Node::Stored(stored) = &self.0.node {
            let range = stored.range(&self.units(), self.dtype().block_bytes());
            let has_gaps = self.byte_len() < range.end - range.start;
            visit(&stored.source, range, has_gaps);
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

/// The parts of `whole` that are in none of `ranges`, which are sorted and lie in it.
fn gaps(ranges: &[Range<u64>], whole: &Range<u64>) -> Vec<Range<u64>> {
    let starts = [whole.start].into_iter().chain(ranges.iter().map(|range| range.end));
    let ends = ranges.iter().map(|range| range.start).chain([whole.end]);
    starts.zip(ends).map(|(start, end)| start..end).filter(|gap| !gap.is_empty()).collect()
}

fn steps(range: &Range<u64>) -> impl Iterator<Item = Range<u64>> + use<> {
    let end = range.end;
    range.clone().step_by(CHECK_BYTES as usize).map(move |at| at..end.min(at + CHECK_BYTES))
}

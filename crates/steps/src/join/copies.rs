//! Telling whether several ranks hold copies of one tensor, or each a part of its own.
//!
//! Opening must stay cheap, so only the first and the last few values are compared. Different parts
//! of trained weights differ nearly everywhere.

use tensorferry_store::{Notice, Region, Result, Tensor, TensorMap, TensorStore, Workers, text};

use super::folder::{SIDE_BY_SIDE, mismatch};

/// The values in each sample.
const SAMPLE: usize = 256;
/// The share of a vector's largest value by which its copies may have drifted apart.
const DRIFT: f32 = 0.01;
/// Each rank keeps its own statistics of a batch norm, and torch too saves the first's.
const STATISTICS: [&str; 3] = ["running_mean", "running_var", "num_batches_tracked"];

/// How alike the ranks' copies of a tensor are, from the best to the worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Agreement {
    Equal,
    /// As a norm does that each rank updates for itself. Any copy stands for the others.
    Drifted,
    Different,
}

/// A tensor that was put together. Of a piece that several ranks have, it has the first's.
pub(super) struct Whole {
    pub(super) tensor: Tensor,
    pub(super) agreement: Agreement,
}

impl Whole {
    /// One of which no piece had copies.
    pub(super) fn new(tensor: Tensor) -> Self {
        Self { tensor, agreement: Agreement::Equal }
    }

    fn agreement_as(&self, name: &str) -> Agreement {
        if STATISTICS.iter().any(|end| name.ends_with(end)) {
            return self.agreement.min(Agreement::Drifted);
        }
        self.agreement
    }
}

/// The first of what should be each rank's copy of one tensor.
pub(super) fn first_copy(copies: &[Tensor]) -> Result<Whole> {
    let [first, others @ ..] = copies else { return Err(mismatch("no rank has it")) };
    let mut whole = Whole::new(first.clone());
    for other in others {
        if (other.dtype(), other.shape()) != (first.dtype(), first.shape()) {
            let [first, other] =
                [first, other].map(|it| format!("{} {:?}", it.dtype(), it.shape()));
            return Err(mismatch(format!("it is {first} on one rank and {other} on another")));
        }
        whole.agreement = whole.agreement.max(compare(first, other)?);
    }
    Ok(whole)
}

/// Whether two checkpoints have the same names, types and shapes, and by their samples the same values.
pub fn are_copies(first: &TensorMap, second: &TensorMap) -> Result<bool> {
    let mut pairs = Vec::new();
    for (name, tensor) in first {
        let is_alike =
            |other: &Tensor| (other.dtype(), other.shape()) == (tensor.dtype(), tensor.shape());
        let Some(other) = second.get(name).filter(is_alike) else { return Ok(false) };
        pairs.push((name, [tensor.clone(), other]));
    }
    let agree = |(name, pair): &(&str, [Tensor; 2])| Ok(first_copy(pair)?.agreement_as(name));
    Ok(first.len() == second.len()
        && !Workers::new()
            .threads(SIDE_BY_SIDE)
            .map(&pairs, agree)?
            .contains(&Agreement::Different))
}

/// The two have one dtype and shape.
fn compare(first: &Tensor, other: &Tensor) -> Result<Agreement> {
    let mut agreement = Agreement::Equal;
    if first.check_readable().and(other.check_readable()).is_err() {
        return Ok(agreement);
    }
    for region in samples(first) {
        let (ours, theirs) = (first.region(&region)?, other.region(&region)?);
        if ours.to_bytes()? == theirs.to_bytes()? {
            continue;
        }
        // Experts that began as copies of one matrix stay close for long.
        let may_drift = first.shape().len() < 2 && first.dtype().is_float();
        if !may_drift || !are_close(&ours.to_vec()?, &theirs.to_vec()?) {
            return Ok(Agreement::Different);
        }
        agreement = Agreement::Drifted;
    }
    Ok(agreement)
}

fn samples(tensor: &Tensor) -> Vec<Region> {
    let Some(start) = tensor.regions(SAMPLE).next() else { return Vec::new() };
    let at_end = start.iter().zip(tensor.shape()).map(|(range, &len)| len - range.len()..len);
    let end: Region = at_end.collect();
    if end == start { vec![start] } else { vec![start, end] }
}

fn are_close(first: &[f32], other: &[f32]) -> bool {
    let largest = first.iter().fold(0.0, |most, value| value.abs().max(most));
    first.iter().zip(other).all(|(a, b)| (a - b).abs() <= DRIFT * largest)
}

/// The joined tensors, and the names of those on which the ranks disagree.
#[derive(Default)]
pub(super) struct Joined {
    tensors: TensorMap,
    drifted: Vec<String>,
    different: Vec<String>,
}

impl Joined {
    pub(super) fn insert(&mut self, name: &str, whole: Whole) -> Result<()> {
        match whole.agreement_as(name) {
            Agreement::Equal => {}
            Agreement::Drifted => self.drifted.push(name.to_owned()),
            Agreement::Different => self.different.push(name.to_owned()),
        }
        self.tensors.insert(name, whole.tensor)
    }

    pub(super) fn finish(self) -> (TensorMap, Vec<Notice>) {
        let mut notices = Vec::new();
        if !self.drifted.is_empty() {
            let names = text::folded_list(self.drifted);
            let message = format!("took the first rank's copy of what each rank updates: {names}");
            notices.push(Notice::note(message).with_code("ranks-drifted"));
        }
        if !self.different.is_empty() {
            let message = format!(
                "each rank has other values under these names, and the files do not say how they \
                 belong together, so only the first rank's are read: {}",
                text::folded_list(self.different)
            );
            notices.push(Notice::incomplete(message).with_code("ranks-differ"));
        }
        (self.tensors, notices)
    }
}

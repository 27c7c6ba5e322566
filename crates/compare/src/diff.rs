//! How two models differ, and why.
//!
//! Tensors with one name are measured against each other in one pass. Only the tensors of B that
//! differ, or that A has no name for, are then read again to look for a cause.

use std::collections::HashMap;

use serde::Serialize;
use tensorferry_store::{Workers, confirm_reads};

use super::dequantize::to_compare;
use super::entry::{Entry, entries};
use super::explain::{Finding, Namesakes, explain};
use super::keys::{self, KeyDiff};
use super::measure::{Measure, Tolerance};
use crate::numbers::map_in_source_order;
use tensorferry_store::{DType, Error, Model, Notice, Result, Tensor, TensorMap, TensorStore};

/// The options of [`diff`]. With a tolerance, dtypes and metadata may differ too.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct DiffOptions {
    /// Values count as the same if `|a - b| <= atol + rtol * |b|`.
    pub atol: Option<f64>,
    /// See [`atol`](Self::atol).
    pub rtol: Option<f64>,
    /// The threads that read and compare, and what cancels them.
    pub workers: Workers,
}

/// The differences between two models, A and B.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Diff {
    /// Whether there is no difference that counts.
    pub same: bool,
    /// The sum of the L2 norms of the tensors' differences.
    pub total_l2: f64,
    /// That over the number of elements compared.
    pub average_l2: f64,
    /// The elements of the tensors that have one name and shape on both sides.
    pub elements_compared: u64,
    /// The names that only A has, explained or not.
    pub only_in_a: Vec<String>,
    /// The names that only B has, explained or not.
    pub only_in_b: Vec<String>,
    /// The tensors that both have, worst first.
    pub tensors: Vec<TensorDiff>,
    /// What explains the tensors of B that are not A's of the same name.
    pub findings: Vec<Finding>,
    /// The metadata keys that differ. One that a side lacks counts only within one format.
    pub metadata: Vec<KeyDiff>,
    /// The differences in tokens, merges, special tokens and chat template, if a folder has them.
    pub vocabulary: Vec<KeyDiff>,
    /// What the user should know.
    pub notices: Vec<Notice>,
}

/// A tensor that both sides have. The figures are absent if the shapes differ, and leave out
/// NaN and Inf.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct TensorDiff {
    /// Its name.
    pub name: String,
    /// Whether it counts as the same.
    pub same: bool,
    /// Its dtype in A.
    pub dtype_a: DType,
    /// Its dtype in B.
    pub dtype_b: DType,
    /// Its shape in A.
    pub shape_a: Vec<usize>,
    /// Its shape in B.
    pub shape_b: Vec<usize>,
    /// The L2 norm of the difference.
    pub l2: Option<f64>,
    /// The largest difference.
    pub max_error: Option<f64>,
    /// The cosine of the angle between the two.
    pub cosine: Option<f64>,
    /// The places where a NaN or an infinity on one side is not on the other.
    pub non_finite_mismatches: u64,
}

/// Compares two models in any formats, streaming, and explains what differs.
///
/// A model in FP8, GPTQ or the like is dequantised first, unless the other is packed alike.
pub fn diff(a: &Model, b: &Model, options: &DiffOptions) -> Result<Diff> {
    let tolerance =
        Tolerance { absolute: options.atol.unwrap_or(0.0), relative: options.rtol.unwrap_or(0.0) };
    if !(tolerance.absolute >= 0.0 && tolerance.relative >= 0.0) {
        return Err(Error::invalid("a tolerance cannot be negative"));
    }
    let exact = options.atol.is_none() && options.rtol.is_none();
    let (a, b) = (&to_compare(a, b, "A")?, &to_compare(b, a, "B")?);
    let (in_a, in_b) = (entries(a)?, entries(b)?);

    let places = places_of_namesakes(&in_a, &in_b);
    let pair = |&(a, b): &(usize, usize)| Pair {
        name: in_a[a].name.text,
        a: in_a[a].tensor.clone(),
        b: in_b[b].tensor.clone(),
    };
    let pairs: Vec<Pair<'_>> = places.iter().map(pair).collect();
    let measures = measure_all(&pairs, tolerance, &options.workers)?;
    let totals = Totals::of(&pairs, &measures);
    let (mut tensors, mut namesakes) = (Vec::new(), Vec::new());
    for ((pair, measure), (a, b)) in pairs.iter().zip(measures).zip(places) {
        let tensor = describe(pair, measure, exact);
        namesakes.push(Namesakes { a, b, measure, same: tensor.same });
        tensors.push(tensor);
    }
    tensors.sort_by(|x, y| x.same.cmp(&y.same).then(badness(y).total_cmp(&badness(x))));

    let mut notices = [&a.notices[..], &b.notices].concat();
    let findings = explain(&in_a, &in_b, &namesakes, &options.workers, &mut notices)?;
    confirm_reads(in_a.iter().chain(&in_b).map(|entry| &entry.tensor))?;

    notices.extend(keys::configs(a, b));
    let metadata = keys::metadata(a.metadata(), b.metadata());
    let vocabulary = keys::vocabularies(a, b, &mut notices);
    let counts = |key: &KeyDiff| {
        a.checkpoint().format == b.checkpoint().format || (key.a.is_some() && key.b.is_some())
    };
    let keys_differ = !vocabulary.is_empty() || metadata.iter().any(counts);

    let (only_in_a, only_in_b) = (names_not_in(a, b), names_not_in(b, a));
    let same = only_in_a.is_empty()
        && only_in_b.is_empty()
        && tensors.iter().all(|tensor| tensor.same)
        && !(exact && keys_differ);
    Ok(Diff {
        same,
        total_l2: totals.l2,
        average_l2: totals.average_l2(),
        elements_compared: totals.elements,
        only_in_a,
        only_in_b,
        tensors,
        findings,
        metadata,
        vocabulary,
        notices,
    })
}

/// The total and the average L2 distance over the tensors that both have.
pub fn distance(a: &TensorMap, b: &TensorMap, workers: &Workers) -> Result<(f64, f64)> {
    let mut pairs = Vec::new();
    for (name, a) in a {
        if let Some(b) = b.get(name)
            && b.check_readable().is_ok()
        {
            pairs.push(Pair { name, a: a.clone(), b });
        }
    }
    let totals = Totals::of(&pairs, &measure_all(&pairs, Tolerance::default(), workers)?);
    Ok((totals.l2, totals.average_l2()))
}

/// The two tensors of one name.
struct Pair<'a> {
    name: &'a str,
    a: Tensor,
    b: Tensor,
}

/// Where each name that both have is in `a` and in `b`.
fn places_of_namesakes(a: &[Entry<'_>], b: &[Entry<'_>]) -> Vec<(usize, usize)> {
    let in_b: HashMap<&str, usize> = b.iter().map(|entry| entry.name.text).zip(0..).collect();
    let mut places = Vec::new();
    for (in_a, entry) in a.iter().enumerate() {
        if let Some(&in_b) = in_b.get(entry.name.text) {
            places.push((in_a, in_b));
        }
    }
    places
}

fn names_not_in(model: &Model, other: &Model) -> Vec<String> {
    model.names().filter(|name| other.get(name).is_none()).map(str::to_owned).collect()
}

fn measure_all(
    pairs: &[Pair<'_>],
    tolerance: Tolerance,
    workers: &Workers,
) -> Result<Vec<Option<Measure>>> {
    let measure = |Pair { name, a, b }: &Pair<'_>| {
        if a.shape() != b.shape() {
            return Ok(None);
        }
        Measure::of(a, b, tolerance, workers).map_err(|error| error.in_tensor(name))
    };
    map_in_source_order(pairs, |pair| [&pair.a, &pair.b], workers, measure)
}

/// Sums over the pairs that could be measured.
struct Totals {
    l2: f64,
    elements: u64,
}

impl Totals {
    fn of(pairs: &[Pair<'_>], measures: &[Option<Measure>]) -> Self {
        let mut totals = Self { l2: 0.0, elements: 0 };
        for (pair, measure) in pairs.iter().zip(measures) {
            if let Some(measure) = measure {
                totals.l2 += measure.l2();
                totals.elements += pair.a.element_count();
            }
        }
        totals
    }

    fn average_l2(&self) -> f64 {
        self.l2 / self.elements.max(1) as f64
    }
}

fn describe(Pair { name, a, b }: &Pair<'_>, measure: Option<Measure>, exact: bool) -> TensorDiff {
    let mut tensor = TensorDiff {
        name: (*name).to_owned(),
        same: false,
        dtype_a: a.dtype(),
        dtype_b: b.dtype(),
        shape_a: a.shape().to_vec(),
        shape_b: b.shape().to_vec(),
        l2: None,
        max_error: None,
        cosine: None,
        non_finite_mismatches: 0,
    };
    if let Some(measure) = measure {
        tensor.same = !measure.exceeds && (!exact || a.dtype() == b.dtype());
        tensor.l2 = Some(measure.l2());
        tensor.max_error = Some(measure.max_error);
        tensor.cosine = measure.cosine();
        tensor.non_finite_mismatches = measure.unmatched;
    }
    tensor
}

/// Another shape, or a NaN, is worse than any distance.
fn badness(tensor: &TensorDiff) -> f64 {
    match tensor.l2 {
        Some(l2) if tensor.non_finite_mismatches == 0 => l2,
        _ => f64::INFINITY,
    }
}

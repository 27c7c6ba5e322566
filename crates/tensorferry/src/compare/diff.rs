//! How two models differ, and why.

use serde::Serialize;

use super::explain::{Finding, explain};
use super::keys::{self, KeyDiff};
use super::matcher::Named;
use super::measure::{Measure, Tolerance};
use crate::numbers::parallel_map;
use crate::{DType, Error, Model, Notice, Result, Tensor, TensorMap, TensorStore, report};

/// The options of [`diff`]. With a tolerance, dtypes and metadata may differ too.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct DiffOptions {
    /// Values count as the same if `|a - b| <= atol + rtol * |b|`.
    pub atol: Option<f64>,
    /// See [`atol`](Self::atol).
    pub rtol: Option<f64>,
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
    /// The metadata keys that differ. One that a side lacks counts only between files of one format.
    pub metadata: Vec<KeyDiff>,
    /// The differences in tokens, merges, special tokens and chat template, where a folder has them.
    pub vocabulary: Vec<KeyDiff>,
    /// What the user should know.
    #[serde(serialize_with = "report::notices")]
    pub notices: Vec<Notice>,
}

/// A tensor that both sides have. The figures are absent if the shapes differ, and leave out NaN and Inf.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct TensorDiff {
    /// Its name.
    pub name: String,
    /// Whether it counts as the same.
    pub same: bool,
    /// Its dtype in A.
    #[serde(serialize_with = "report::dtype")]
    pub dtype_a: DType,
    /// Its dtype in B.
    #[serde(serialize_with = "report::dtype")]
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
pub fn diff(a: &Model, b: &Model, options: &DiffOptions) -> Result<Diff> {
    let tolerance =
        Tolerance { absolute: options.atol.unwrap_or(0.0), relative: options.rtol.unwrap_or(0.0) };
    if !(tolerance.absolute >= 0.0 && tolerance.relative >= 0.0) {
        return Err(Error::invalid("a tolerance cannot be negative"));
    }
    let exact = options.atol.or(options.rtol).is_none();
    let (in_a, in_b) = (readable(a)?, readable(b)?);
    let pairs: Vec<Pair<'_>> =
        in_a.iter().filter_map(|(name, x)| Some((*name, x.clone(), b.get(name)?))).collect();
    let measures = measure_all(&pairs, tolerance)?;
    let (total_l2, average_l2, elements_compared) = totals(&pairs, &measures);
    let mut tensors: Vec<TensorDiff> = pairs
        .iter()
        .zip(&measures)
        .map(|(pair, measure)| describe(pair, *measure, exact))
        .collect();

    let only = |side: &[Named<'_>], other: &Model| -> Vec<String> {
        side.iter()
            .filter(|(name, _)| other.get(name).is_none())
            .map(|(name, _)| (*name).to_owned())
            .collect()
    };
    let (only_in_a, only_in_b) = (only(&in_a, b), only(&in_b, a));
    let differing = pairs
        .iter()
        .zip(measures)
        .zip(&tensors)
        .filter(|(_, tensor)| !tensor.same)
        .map(|(pair, _)| pair);
    let mut notices = [&a.checkpoint().notices[..], &b.checkpoint().notices].concat();
    let findings = explain(&in_a, &in_b, &differing.collect::<Vec<_>>(), &only_in_b, &mut notices)?;
    let badness = |tensor: &TensorDiff| {
        tensor.l2.filter(|_| tensor.non_finite_mismatches == 0).unwrap_or(f64::INFINITY)
    };
    tensors.sort_by(|x, y| x.same.cmp(&y.same).then(badness(y).total_cmp(&badness(x))));

    notices.extend(keys::configs(a, b));
    let metadata = keys::metadata(a.metadata(), b.metadata());
    let vocabulary = keys::vocabularies(a, b, &mut notices);
    let one_format = a.format() == b.format();
    let keys_differ = !vocabulary.is_empty()
        || metadata.iter().any(|key| one_format || key.a.is_some() && key.b.is_some());
    let same = only_in_a.is_empty()
        && only_in_b.is_empty()
        && tensors.iter().all(|tensor| tensor.same)
        && !(exact && keys_differ);
    Ok(Diff {
        same,
        total_l2,
        average_l2,
        elements_compared,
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
pub(crate) fn distance(a: &TensorMap, b: &TensorMap) -> Result<(f64, f64)> {
    let shared = a.iter().filter_map(|(name, x)| {
        Some((name, x.clone(), b.get(name).filter(|y| y.check_readable().is_ok())?))
    });
    let pairs: Vec<Pair<'_>> = shared.collect();
    let (total, average, _) = totals(&pairs, &measure_all(&pairs, Tolerance::default())?);
    Ok((total, average))
}

pub(super) type Pair<'a> = (&'a str, Tensor, Tensor);

pub(super) fn readable(model: &Model) -> Result<Vec<Named<'_>>> {
    let entries = model.entries()?;
    let failed = |name: &str, error: Error| {
        error
            .in_tensor(name)
            .in_file(model.path())
            .with_help("convert the file with `--exclude` first")
    };
    entries.iter().try_for_each(|(name, tensor)| {
        tensor.check_readable().map_err(|error| failed(name, error))
    })?;
    Ok(entries)
}

fn measure_all(pairs: &[Pair<'_>], tolerance: Tolerance) -> Result<Vec<Option<Measure>>> {
    parallel_map(pairs, |(name, a, b)| {
        if a.shape() == b.shape() {
            Measure::of(a, b, tolerance).map_err(|error| error.in_tensor(name))
        } else {
            Ok(None)
        }
    })
}

fn totals(pairs: &[Pair<'_>], measures: &[Option<Measure>]) -> (f64, f64, u64) {
    let measured = pairs
        .iter()
        .zip(measures)
        .filter_map(|((_, a, _), measure)| Some((measure.as_ref()?.l2(), a.element_count())));
    let (total, elements) =
        measured.fold((0.0, 0), |(total, elements), (l2, count)| (total + l2, elements + count));
    (total, total / elements.max(1) as f64, elements)
}

fn describe((name, a, b): &Pair<'_>, measure: Option<Measure>, exact: bool) -> TensorDiff {
    TensorDiff {
        name: (*name).to_owned(),
        same: measure.is_some_and(|measure| !measure.exceeds) && (!exact || a.dtype() == b.dtype()),
        dtype_a: a.dtype(),
        dtype_b: b.dtype(),
        shape_a: a.shape().to_vec(),
        shape_b: b.shape().to_vec(),
        l2: measure.map(|measure| measure.l2()),
        max_error: measure.map(|measure| measure.max_error),
        cosine: measure.and_then(|measure| measure.cosine()),
        non_finite_mismatches: measure.map_or(0, |measure| measure.unmatched),
    }
}

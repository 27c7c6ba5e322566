//! What is in a model, and whether it is sound.

use indexmap::IndexMap;
use serde::Serialize;
use tensorferry_store::text::{count, folded_list};
use tensorferry_store::{Callable, Checksum, Outline};

use crate::numbers::{Summary, parallel_map};
use crate::{DType, Format, Metadata, Model, Notice, Result, Tensor, TensorStore, report};

/// How deeply to [`inspect`]. By default only headers are read.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct InspectOptions {
    /// Reads every tensor for its [`Stats`].
    pub stats: bool,
    /// Also checks the file's checksums. A mismatch, or a tensor that cannot be read, is an error.
    pub verify: bool,
}

/// A description of a model.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Inspection {
    /// Its path or address.
    pub path: String,
    /// Its format, unless it was made in memory.
    pub format: Option<Format>,
    /// Which kind of that format, for people.
    pub variant: String,
    /// The key that the tensors are under.
    pub root: Option<String>,
    /// The elements of all tensors. Tied ones count under each name.
    pub parameters: u64,
    /// The bytes of all tensors.
    pub bytes: u64,
    /// The same by dtype, largest first.
    pub dtypes: Vec<DTypeTotal>,
    /// The metadata.
    #[serde(serialize_with = "report::metadata")]
    pub metadata: Metadata,
    /// The tensors, in the file's order.
    pub tensors: Vec<TensorInfo>,
    /// The keys of a nested checkpoint.
    #[serde(serialize_with = "report::outline")]
    pub keys: Vec<Outline>,
    /// The Python callables that a pickle names.
    #[serde(serialize_with = "report::callables")]
    pub callables: Vec<Callable>,
    /// How many checksums matched, if they were checked.
    pub verified_checksums: Option<usize>,
    /// What the user should know.
    #[serde(serialize_with = "report::notices")]
    pub notices: Vec<Notice>,
}

/// The tensors of one dtype.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct DTypeTotal {
    /// The dtype.
    #[serde(serialize_with = "report::dtype")]
    pub dtype: DType,
    /// How many tensors have it.
    pub tensors: usize,
    /// Their elements.
    pub parameters: u64,
    /// Their bytes.
    pub bytes: u64,
}

/// One tensor.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct TensorInfo {
    /// Its name.
    pub name: String,
    /// Its dtype.
    #[serde(serialize_with = "report::dtype")]
    pub dtype: DType,
    /// Its row-major shape.
    pub shape: Vec<usize>,
    /// Its size.
    pub bytes: u64,
    /// Why its values cannot be read, if they cannot.
    pub unreadable: Option<String>,
    /// Its statistics, if they were asked for.
    pub stats: Option<Stats>,
}

/// The values of a tensor. A complex number counts as two.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct Stats {
    /// The least finite value.
    pub min: Option<f64>,
    /// The greatest finite value.
    pub max: Option<f64>,
    /// The mean of the finite values.
    pub mean: Option<f64>,
    /// How many values are NaN.
    pub nan: u64,
    /// How many are infinite.
    pub inf: u64,
}

/// Describes a model.
pub fn inspect(model: &Model, options: &InspectOptions) -> Result<Inspection> {
    let checkpoint = model.checkpoint();
    if options.verify {
        parallel_map(&checkpoint.checksums, Checksum::verify)?;
    }
    let entries = model.entries()?;
    let describe = |(name, tensor): &(&str, Tensor)| {
        describe(name, tensor, options).map_err(|error| error.in_tensor(name).in_file(model.path()))
    };
    let tensors = parallel_map(&entries, describe)?;

    let mut dtypes = IndexMap::new();
    for (_, tensor) in &entries {
        let dtype = tensor.dtype();
        let total = dtypes.entry(dtype).or_insert(DTypeTotal {
            dtype,
            tensors: 0,
            parameters: 0,
            bytes: 0,
        });
        total.tensors += 1;
        total.parameters = total.parameters.saturating_add(tensor.element_count());
        total.bytes = total.bytes.saturating_add(tensor.byte_len());
    }
    dtypes.sort_by(|_, a, _, b| b.bytes.cmp(&a.bytes));

    let mut notices = checkpoint.notices.clone();
    let unsound =
        tensors.iter().filter(|tensor| tensor.stats.is_some_and(|stats| stats.nan + stats.inf > 0));
    let unsound: Vec<&str> = unsound.map(|tensor| tensor.name.as_str()).collect();
    if !unsound.is_empty() {
        notices.push(Notice::warning(format!(
            "NaN or Inf in {}: {}",
            count(unsound.len(), "tensor"),
            folded_list(unsound)
        )));
    }
    Ok(Inspection {
        path: model.path().to_owned(),
        format: model.format(),
        variant: checkpoint.variant.clone(),
        root: checkpoint.root.clone(),
        parameters: dtypes.values().map(|total| total.parameters).fold(0, u64::saturating_add),
        bytes: dtypes.values().map(|total| total.bytes).fold(0, u64::saturating_add),
        dtypes: dtypes.into_values().collect(),
        metadata: model.metadata().clone(),
        tensors,
        keys: checkpoint.outline.clone(),
        callables: checkpoint.callables.clone(),
        verified_checksums: options.verify.then_some(checkpoint.checksums.len()),
        notices,
    })
}

fn describe(name: &str, tensor: &Tensor, options: &InspectOptions) -> Result<TensorInfo> {
    let unreadable = match tensor.check_readable() {
        Err(error) if options.verify => {
            return Err(error.with_help("only tensors with values can be verified"));
        }
        readable => readable.err().map(|error| error.message().to_owned()),
    };
    let summary = ((options.stats || options.verify) && unreadable.is_none())
        .then(|| Summary::of(tensor))
        .transpose()?;
    let stats = summary.map(|summary| {
        let finite = |value: f64| (summary.finite > 0).then_some(value);
        Stats {
            min: finite(summary.min),
            max: finite(summary.max),
            mean: finite(summary.mean()),
            nan: summary.nan,
            inf: summary.infinite,
        }
    });
    Ok(TensorInfo {
        name: name.to_owned(),
        dtype: tensor.dtype(),
        shape: tensor.shape().to_vec(),
        bytes: tensor.byte_len(),
        unreadable,
        stats,
    })
}

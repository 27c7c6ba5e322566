//! What is in a model, and whether it is sound.

use indexmap::IndexMap;
use serde::Serialize;
use tensorferry_store::text::{count, folded_list, list};
use tensorferry_store::{Callable, Checksum, Outline, Workers, confirm_reads};

use crate::numbers::{Summary, map_in_source_order, real};
use crate::{AdapterInfo, Overview};
use tensorferry_remap::NameFilter;
use tensorferry_store::{
    Array, DType, Error, Metadata, Model, Notice, Result, Tensor, TensorStore,
};

/// What to [`inspect`], and how deeply. By default no tensor is read.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct InspectOptions {
    /// Reads every tensor for its [`Stats`].
    pub stats: bool,
    /// Also checks the file's checksums. A mismatch, or a tensor that cannot be read, is an error.
    pub verify: bool,
    /// Chooses the tensors to describe and to count in the totals.
    pub filter: NameFilter,
    /// Reads up to this many of each tensor's first [`values`](TensorInfo::values).
    pub values: usize,
    /// Keeps only this key of the metadata. It is an error if there is none.
    pub key: Option<String>,
    /// The threads that read, and what cancels them.
    pub workers: Workers,
}

/// A description of a model.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Inspection {
    /// Its path or address.
    pub path: String,
    /// Its format, unless it was made in memory.
    pub format: Option<&'static str>,
    /// Which kind of that format, for people.
    pub variant: String,
    /// The family of image or video models that it is of, by the name of its recipe.
    pub family: Option<String>,
    /// The scheme by which its weights are packed, such as `gptq (4-bit)`. GGUF's are dtypes.
    pub quantisation: Option<String>,
    /// What a folder's config and tokenizer say, and what it can be converted to.
    pub model: Option<Overview>,
    /// Its rank and its base, if it is an adapter.
    pub adapter: Option<AdapterInfo>,
    /// The key that the tensors are under.
    pub root: Option<String>,
    /// The elements of all tensors. Tied ones count under each name.
    pub parameters: u64,
    /// The bytes of all tensors.
    pub bytes: u64,
    /// The same by dtype, largest first.
    pub dtypes: Vec<DTypeTotal>,
    /// The metadata.
    pub metadata: Metadata,
    /// The tensors, in the file's order.
    pub tensors: Vec<TensorInfo>,
    /// The keys of a nested checkpoint.
    pub keys: Vec<Outline>,
    /// The Python callables that a pickle names.
    pub callables: Vec<Callable>,
    /// How many checksums matched, if they were checked.
    pub verified_checksums: Option<usize>,
    /// What the user should know.
    pub notices: Vec<Notice>,
}

/// The tensors of one dtype.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct DTypeTotal {
    /// The dtype.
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
    pub dtype: DType,
    /// Its row-major shape.
    pub shape: Vec<usize>,
    /// Its size.
    pub bytes: u64,
    /// Why its values cannot be read, if they cannot.
    pub unreadable: Option<String>,
    /// Its statistics, if they were asked for.
    pub stats: Option<Stats>,
    /// Its first values in row-major order, if they were asked for and can be decoded. Integers
    /// and flags are exact, and a complex number is its two parts.
    pub values: Option<Array>,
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
    let in_file = |error: Error| error.in_file(model.path());
    let metadata = chosen_metadata(model, options.key.as_deref()).map_err(in_file)?;
    let chosen = options.filter.apply(model.clone())?;
    let entries = chosen.entries()?;

    let tensors = describe_all(model, &entries, options)?;
    let mut verified_checksums = None;
    if options.verify {
        options.workers.map(&checkpoint.checksums, Checksum::verify)?;
        verified_checksums = Some(checkpoint.checksums.len());
    }
    if options.stats || options.verify || options.values > 0 {
        confirm_reads(entries.iter().map(|(_, tensor)| tensor))?;
    }

    let mut notices = chosen.notices.clone();
    notices.extend(non_finite_warning(&tensors));
    let dtypes = totals_by_dtype(&entries);
    Ok(Inspection {
        path: model.path().to_owned(),
        format: Some(checkpoint.format).filter(|format| *format != "memory"),
        variant: checkpoint.variant.clone(),
        family: None,
        quantisation: tensorferry_steps::scheme_of_codes(model),
        model: None,
        adapter: None,
        root: checkpoint.root.clone(),
        parameters: dtypes.iter().map(|total| total.parameters).fold(0, u64::saturating_add),
        bytes: dtypes.iter().map(|total| total.bytes).fold(0, u64::saturating_add),
        dtypes,
        metadata,
        tensors,
        keys: checkpoint.outline.clone(),
        callables: checkpoint.callables.clone(),
        verified_checksums,
        notices,
    })
}

fn chosen_metadata(model: &Model, key: Option<&str>) -> Result<Metadata> {
    let metadata = model.metadata();
    let Some(key) = key else { return Ok(metadata.clone()) };
    if let Some(value) = metadata.get(key) {
        return Ok(Metadata::from_iter([(key, value.clone())]));
    }
    let mut keys: Vec<&str> = metadata.iter().map(|(key, _)| key).collect();
    keys.sort_by_cached_key(|other| (-1000.0 * strsim::sorensen_dice(key, other)) as i32);
    let help = if model.files.is_own_folder() && key.starts_with("tokenizer.") {
        "a folder keeps its tokenizer and chat template in files of their own".to_owned()
    } else if keys.is_empty() {
        "it has no metadata at all".to_owned()
    } else {
        format!("its keys, nearest first, are {}", list(keys))
    };
    Err(Error::not_found(format!("there is no metadata key `{key}`")).with_help(help))
}

fn describe_all(
    model: &Model,
    entries: &[(&str, Tensor)],
    options: &InspectOptions,
) -> Result<Vec<TensorInfo>> {
    let describe = |(name, tensor): &(&str, Tensor)| {
        describe(name, tensor, options).map_err(|error| error.in_tensor(name).in_file(model.path()))
    };
    if options.stats || options.verify {
        map_in_source_order(entries, |(_, tensor)| [tensor], &options.workers, describe)
    } else {
        // A remote source must not be told to expect whole tensors.
        options.workers.map(entries, describe)
    }
}

fn describe(name: &str, tensor: &Tensor, options: &InspectOptions) -> Result<TensorInfo> {
    let mut info = TensorInfo {
        name: name.to_owned(),
        dtype: tensor.dtype(),
        shape: tensor.shape().to_vec(),
        bytes: tensor.byte_len(),
        unreadable: None,
        stats: None,
        values: None,
    };
    if let Err(error) = tensor.check_readable() {
        if options.verify {
            return Err(error.with_help("only tensors with values can be verified"));
        }
        info.unreadable = Some(error.message().to_owned());
        return Ok(info);
    }
    if options.stats || options.verify {
        info.stats = Some(stats(&Summary::of(tensor, &options.workers)?));
    }
    if options.values > 0 {
        info.values = first_values(tensor, options.values)?;
    }
    Ok(info)
}

fn stats(summary: &Summary) -> Stats {
    let finite = |value: f64| if summary.finite > 0 { Some(value) } else { None };
    Stats {
        min: finite(summary.min),
        max: finite(summary.max),
        mean: finite(summary.mean()),
        nan: summary.nan,
        inf: summary.infinite,
    }
}

/// Up to `most` values, in a type that holds each exactly and prints it without false digits.
fn first_values(tensor: &Tensor, most: usize) -> Result<Option<Array>> {
    let first = |tensor: &Tensor| {
        let len = tensor.element_count() as usize;
        tensor.reshape(&[len])?.slice(0, 0..len.min(most))
    };
    let Some(numbers) = real(tensor) else { return Ok(None) };
    let numbers = first(&numbers)?;
    let dtype = tensor.dtype();
    Ok(Some(match dtype.complex_part().unwrap_or(dtype) {
        DType::I64 => first(tensor)?.to_vec::<i64>()?.into(),
        DType::U64 => first(tensor)?.to_vec::<u64>()?.into(),
        DType::F64 => numbers.to_vec::<f64>()?.into(),
        DType::Bool => Vec::from_iter(numbers.to_vec::<f64>()?.iter().map(|&x| x != 0.0)).into(),
        _ if dtype.is_integer() => {
            Vec::from_iter(numbers.to_vec::<f64>()?.iter().map(|&x| x as i64)).into()
        }
        _ => numbers.to_vec::<f32>()?.into(),
    }))
}

fn totals_by_dtype(entries: &[(&str, Tensor)]) -> Vec<DTypeTotal> {
    let mut totals = IndexMap::new();
    for (_, tensor) in entries {
        let dtype = tensor.dtype();
        let nothing = DTypeTotal { dtype, tensors: 0, parameters: 0, bytes: 0 };
        let total = totals.entry(dtype).or_insert(nothing);
        total.tensors += 1;
        total.parameters = total.parameters.saturating_add(tensor.element_count());
        total.bytes = total.bytes.saturating_add(tensor.byte_len());
    }
    totals.sort_by(|_, a, _, b| b.bytes.cmp(&a.bytes));
    totals.into_values().collect()
}

fn non_finite_warning(tensors: &[TensorInfo]) -> Option<Notice> {
    let mut names = Vec::new();
    for tensor in tensors {
        if tensor.stats.is_some_and(|stats| stats.nan + stats.inf > 0) {
            names.push(&tensor.name);
        }
    }
    if names.is_empty() {
        return None;
    }
    let message = format!("NaN or Inf in {}: {}", count(names.len(), "tensor"), folded_list(names));
    Some(Notice::warning(message).with_code("non-finite-values"))
}

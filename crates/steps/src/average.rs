//! The mean of several checkpoints of one model, as in a model soup or the end of a training run.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use tensorferry_store::text::folded_list;
use tensorferry_store::{
    Buffer, DType, Element, Error, ErrorKind, Notice, Operation, Result, Tensor, TensorStore, Tile,
};

use crate::adapter::{is_factor, unmerged_adapter};
use crate::{merge_wrapped, unquantised};
use tensorferry_store::Model;

/// How many values of each checkpoint are compared at a time.
const COMPARED_AT_ONCE: usize = 1 << 18;

/// The mean of `models`, with the first one's dtypes, config and files. Quantised ones are
/// dequantised first, and those that peft has wrapped are merged.
///
/// All must have the same names and shapes. Integers have no mean: where they differ, the result
/// has a tensor that can be left out, and that fails with the reason if it is not.
pub fn average(models: Vec<Model>) -> Result<Model> {
    let weights = vec![1.0; models.len()];
    weighted_average(models, &weights)
}

/// Like [`average`], with a weight for each model. The weights are divided by their sum, and one that
/// is negative goes on past the other models.
pub fn weighted_average(models: Vec<Model>, weights: &[f64]) -> Result<Model> {
    let total: f64 = weights.iter().sum();
    if weights.len() != models.len() {
        let message =
            format!("there are {} weights for {} checkpoints", weights.len(), models.len());
        return Err(Error::invalid(message)
            .with_help("give one for the input, and then one for each other"));
    }
    if !(total.is_normal() || models.is_empty()) || total < 0.0 {
        return Err(Error::invalid(format!("the checkpoints' weights add up to {total}"))
            .with_help("their sum must be above zero"));
    }
    let mut plain = Vec::new();
    for model in models {
        plain.push(unquantised(merge_wrapped(model)?)?);
    }
    let Some((first, others)) = plain.split_first() else {
        return Err(Error::invalid("there are no checkpoints to average"));
    };
    let mut result = first.clone();
    for other in others {
        check_alike(first, other).map_err(|error| error.in_file(other.path()))?;
        let mut other = other.clone();
        other.notices.extend(unmerged_adapter(&other)?);
        result.adopt_notices(other.path(), &other);
    }
    result.notices.extend(mean_of_factors(&plain)?);

    // Tensors that are tied in every checkpoint stay tied.
    let mut means = HashMap::new();
    for (name, _) in &first.tensors {
        let tensors = plain.iter().map(|model| model.tensors.tensor(name));
        let tensors = tensors.collect::<Result<Vec<_>>>()?;
        let mean = match means.entry(tensors.iter().map(Tensor::identity).collect::<Vec<_>>()) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                new.insert(mean(&tensors, weights).map_err(|e| e.in_tensor(name))?)
            }
        };
        if mean.dtype().is_real() {
            result.record(name, &[name], format!("mean of {}", plain.len()));
        }
        // A mean of codes is seldom a code.
        let dtype = first.dtype_of(name).filter(|dtype| dtype.is_plain_float());
        result.set(name, mean.clone(), dtype.unwrap_or(mean.dtype()));
    }
    let text = format!("averaged {} checkpoints", plain.len());
    result.notify(Notice::note(text).with_code("averaged"));
    Ok(result)
}

/// The flaw of a mean of adapters. Two with opposite signs in both matrices of each pair are the same
/// adapter, and their mean is zero.
fn mean_of_factors(models: &[Model]) -> Result<Option<Notice>> {
    let mut differing = Vec::new();
    for name in models[0].names().filter(|name| is_factor(name)) {
        let tensors = models.iter().map(|model| model.tensor(name)).collect::<Result<Vec<_>>>()?;
        if !all_equal(&tensors)? {
            differing.push(name);
        }
    }
    if differing.is_empty() {
        return Ok(None);
    }
    let message = format!(
        "the mean of an adapter's matrices does not give the mean of their products: {}; for that, \
         merge each adapter with `options.lora`, at `options.lora_scale = {}`",
        folded_list(differing),
        1.0 / models.len() as f32
    );
    Ok(Some(Notice::inexact(message).with_code("mean-of-adapters")))
}

fn check_alike(first: &Model, other: &Model) -> Result<()> {
    const HELP: &str = "only checkpoints of one model can be averaged; `diff` shows how two differ";
    let unlike = |problem: String| Err(Error::invalid(problem).with_help(HELP));
    let path = first.path();
    let only_in = |one: &Model, other: &Model| -> Vec<String> {
        let names = one.tensors.names();
        names.filter(|name| other.tensors.get(name).is_none()).map(str::to_owned).collect()
    };
    let (missing, extra) = (only_in(first, other), only_in(other, first));
    if !missing.is_empty() {
        return unlike(format!("it lacks {}, which {path} has", folded_list(missing)));
    }
    if !extra.is_empty() {
        return unlike(format!("it has {}, which {path} lacks", folded_list(extra)));
    }
    for (name, ours) in &first.tensors {
        let theirs = other.tensors.tensor(name)?;
        let both_average = ours.dtype().is_real() && theirs.dtype().is_real();
        if ours.shape() != theirs.shape() || !(both_average || ours.dtype() == theirs.dtype()) {
            let [ours, theirs] = [ours, &theirs].map(|t| format!("{} {:?}", t.dtype(), t.shape()));
            return unlike(format!("`{name}` is {theirs} here, and {ours} in {path}"));
        }
    }
    Ok(())
}

fn mean(tensors: &[Tensor], weights: &[f64]) -> Result<Tensor> {
    let (dtype, shape) = (tensors[0].dtype(), tensors[0].shape());
    if let Some(unreadable) = tensors.iter().find(|tensor| tensor.check_readable().is_err()) {
        return Ok(unreadable.clone());
    }
    if !dtype.is_real() {
        if all_equal(tensors)? {
            return Ok(tensors[0].clone());
        }
        let reason = format!(
            "it differs between the checkpoints, and {dtype} values cannot be averaged; \
             `options.filter.exclude` leaves it out"
        );
        return Tensor::unreadable(dtype, shape, reason);
    }
    if dtype == DType::F64 {
        return Tensor::computed(dtype, shape, tensors.to_vec(), Mean(weights.to_vec()));
    }
    let inputs = tensors.iter().map(|tensor| tensor.cast(DType::F32)).collect::<Result<_>>()?;
    Tensor::computed(DType::F32, shape, inputs, Mean(weights.to_vec()))
}

fn all_equal(tensors: &[Tensor]) -> Result<bool> {
    for region in tensors[0].regions(COMPARED_AT_ONCE) {
        let first = tensors[0].read_region_bytes(&region)?;
        for other in &tensors[1..] {
            if *other.read_region_bytes(&region)? != *first {
                return Ok(false);
            }
        }
    }
    Ok(true)
}

/// Sums in `f64`, so that nothing overflows and a weight that was frozen keeps its bits.
struct Mean(Vec<f64>);

impl Operation for Mean {
    fn fill(&self, inputs: &[Tensor], tile: Tile<'_>) -> Result<()> {
        if inputs[0].dtype() == DType::F64 {
            fill_mean(inputs, &self.0, tile, |mean| mean)
        } else {
            fill_mean(inputs, &self.0, tile, |mean| mean as f32)
        }
    }
}

fn fill_mean<T: Element + Into<f64>>(
    inputs: &[Tensor],
    weights: &[f64],
    tile: Tile<'_>,
    round: impl Fn(f64) -> T,
) -> Result<()> {
    let mut sums = Buffer::<f64>::new(tile.bytes.len() / size_of::<T>());
    // Unlike 0.0, this leaves the sign of a zero alone.
    sums.fill(-0.0);
    for (input, weight) in inputs.iter().zip(weights).filter(|(_, weight)| **weight != 0.0) {
        for (sum, &value) in sums.iter_mut().zip(&*input.read_region::<T>(tile.region)?) {
            *sum += weight * value.into();
        }
    }
    // A mask's infinities are in every checkpoint, and those of a run that diverged are not.
    if sums.iter().any(|sum| !sum.is_finite()) {
        for input in inputs {
            let values = input.read_region::<T>(tile.region)?;
            let is_ruined =
                |(sum, &value): (&f64, &T)| !sum.is_finite() && value.into().is_finite();
            if sums.iter().zip(&*values).any(is_ruined) {
                let message =
                    "only some of the checkpoints have NaN or Inf here, and the mean would too";
                let help =
                    "leave out the damaged one; inspecting its statistics counts such values";
                return Err(Error::new(ErrorKind::OutOfRange, message).with_help(help));
            }
        }
    }
    let total: f64 = weights.iter().sum();
    tile.fill_as(|means: &mut [T]| {
        for (mean, sum) in means.iter_mut().zip(&*sums) {
            *mean = round(sum / total);
        }
        Ok(())
    })
}

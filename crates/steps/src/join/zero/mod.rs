//! DeepSpeed's ZeRO, stages 1 to 3, to the result of its own `zero_to_fp32.py`.
//!
//! The weights that were trained are in the optimizer's files, in f32, as flat vectors of which
//! each rank has a slice. The model's file has their names and shapes, in order.
//!
//! - In stages 1 and 2, a group's parameters lie end to end, and the ranks divide the whole.
//! - In stage 3, the ranks divide each parameter, which is padded so that they have equal shares.
//!
//! Frozen parameters, buffers and the names of ties are in the model's file. In stage 3 there is one
//! for each rank, with its share of the frozen parameters.

mod flat;
mod states;

use indexmap::IndexMap;
use tensorferry_store::{Checkpoint, Error, Folder, Limits, Result, Tensor, text};

use self::flat::{Flat, take_shares};
use self::states::{ModelFile, Optimizer, Shapes, by_name, model_parallel};
use super::folder::{RankFiles, mismatch, number, tensor};

const LATEST: &str = "latest";
/// The file with the whole state dict, in the stages before 3.
pub(super) const WHOLE_MODEL: &str = "mp_rank_00_model_states.pt";
const OPTIMIZER_ENDING: &str = "_mp_rank_00_optim_states.pt";
const RANK_MARK: &str = "zero_pp_rank_";

pub(super) fn is_part(name: &str) -> bool {
    let is_states = name.ends_with("model_states.pt") || name.ends_with("_optim_states.pt");
    is_states && (name.contains("mp_rank_") || name.starts_with("layer_"))
}

pub(super) fn is_one_rank(name: &str, siblings: impl Fn() -> Vec<String>) -> bool {
    is_part(name) && (name.contains(RANK_MARK) || siblings().iter().any(|it| is_model_parallel(it)))
}

/// Whether the file shows that the model itself was cut, into layers, experts or tensors.
fn is_model_parallel(name: &str) -> bool {
    let is_first_rank = name.contains("mp_rank_00_");
    is_part(name) && (!is_first_rank || name.starts_with("layer_") || name.starts_with("expp_"))
}

/// The sub-folder of the step to read: the one that `latest` names, or the only one.
pub(super) fn step_folder(folder: &dyn Folder, limits: &Limits) -> Result<Option<String>> {
    let Some(latest) = folder.open(LATEST)? else {
        let mut steps = folder.sub_folders()?;
        steps.retain(|name| name.starts_with("global_step"));
        return Ok(if steps.len() == 1 { steps.pop() } else { None });
    };
    let step = latest.read_text(limits)?.trim().trim_end_matches('/').to_owned();
    let names = folder.list(&step).map_err(|error| error.in_file(latest.name()))?;
    if step.is_empty() || names.is_empty() {
        let message = format!("it names the step `{step}`, whose folder is missing or empty");
        let help = "name the folder of the step that you mean";
        return Err(Error::not_found(message).in_file(latest.name()).with_help(help));
    }
    Ok(Some(step))
}

pub(super) fn join(files: &mut RankFiles<'_>) -> Result<Option<Checkpoint>> {
    if !files.names.iter().any(|name| is_part(name)) {
        return Ok(None);
    }
    if let Some(name) = files.names.iter().find(|name| is_model_parallel(name)) {
        return Err(model_parallel(name));
    }
    let Some(optimizers) = read_optimizers(files)? else { return without_optimizer(files) };
    if let Some(root) = files.options.root.as_deref().filter(|root| ![".", "module"].contains(root))
    {
        return Err(Error::invalid(format!("a joined ZeRO checkpoint has no key `{root}`"))
            .with_help("leave out `options.opener.root`, or name one rank's file"));
    }
    let (ranks, stage) = (optimizers.len(), optimizers[0].stage);
    let model_file = if stage == 3 { rank_model_file(0) } else { WHOLE_MODEL.to_owned() };
    let model = files.read(&model_file, |tree| ModelFile::read(tree, &optimizers[0]))?;
    let parameters = match stage {
        3 => join_stage_3(files, &optimizers, &model)?,
        _ => join_stage_2(&optimizers, &model)?,
    };
    let variant = format!("ZeRO stage {stage}, {}", text::count(ranks, "rank"));
    model.complete(parameters, stage, variant).map(Some)
}

fn rank_model_file(rank: usize) -> String {
    format!("{RANK_MARK}{rank}_{WHOLE_MODEL}")
}

/// Stage 1 stores its weights in the same way.
fn join_stage_2(optimizers: &[Optimizer], model: &ModelFile) -> Result<IndexMap<String, Tensor>> {
    if optimizers.iter().any(|rank| rank.groups.len() != model.groups.len()) {
        return Err(mismatch("the files disagree on the number of parameter groups"));
    }
    let mut tensors = IndexMap::new();
    for (index, group) in model.groups.iter().enumerate() {
        tensors.extend(cut_group(optimizers, index, group)?);
    }
    for (name, _) in &model.frozen {
        tensors.insert(name.clone(), tensor(model.fragments.get(name), name)?);
    }
    Ok(tensors)
}

fn join_stage_3(
    files: &mut RankFiles<'_>,
    optimizers: &[Optimizer],
    model: &ModelFile,
) -> Result<IndexMap<String, Tensor>> {
    let flats = optimizers.iter().map(|rank| Flat::new(&rank.groups)).collect::<Result<_>>()?;
    let mut tensors = take_all(flats, model.groups.iter().flatten())?;
    if model.frozen.is_empty() {
        return Ok(tensors);
    }
    let mut flats = Vec::new();
    for name in files.require_ranks(optimizers.len(), rank_model_file)? {
        flats.push(files.read(&name, |file| {
            let fragments = by_name(file.get("frozen_param_fragments"));
            let shares = model.frozen.iter().map(|(name, _)| tensor(fragments.get(name), name));
            Flat::new(&shares.collect::<Result<Vec<_>>>()?)
        })?);
    }
    tensors.extend(take_all(flats, &model.frozen)?);
    Ok(tensors)
}

/// The parameters of stage 3, which must use up the ranks' vectors.
fn take_all<'a>(
    mut flats: Vec<Flat>,
    shapes: impl IntoIterator<Item = &'a (String, Vec<usize>)>,
) -> Result<IndexMap<String, Tensor>> {
    let mut tensors = IndexMap::new();
    for (name, shape) in shapes {
        let whole = take_shares(&mut flats, shape).map_err(|error| error.in_tensor(name))?;
        tensors.insert(name.clone(), whole);
    }
    for flat in &flats {
        flat.check_used_up(0)?;
    }
    Ok(tensors)
}

/// Stage 0, or a folder from which the large files were deleted to save space.
fn without_optimizer(files: &mut RankFiles<'_>) -> Result<Option<Checkpoint>> {
    if !files.has(WHOLE_MODEL) {
        let ranks = files.names.iter().filter(|name| name.starts_with(RANK_MARK)).count();
        files.require_ranks(ranks, |rank| format!("{RANK_MARK}{rank}{OPTIMIZER_ENDING}"))?;
    }
    Ok(None)
}

fn read_optimizers(files: &mut RankFiles<'_>) -> Result<Option<Vec<Optimizer>>> {
    // The names begin with `bf16_` or with nothing.
    let mut found = Vec::new();
    for name in &files.names {
        if let Some((prefix, rest)) = name.split_once(RANK_MARK)
            && let Some(rank) = rest.strip_suffix(OPTIMIZER_ENDING).and_then(number)
        {
            found.push((rank, prefix.to_owned(), name.clone()));
        }
    }
    let Some((_, prefix, first)) = found.iter().min() else { return Ok(None) };
    let ranks = files.read(first, Optimizer::read)?.ranks;
    let name_of = |rank| format!("{prefix}{RANK_MARK}{rank}{OPTIMIZER_ENDING}");
    let names = files.require_ranks(ranks, name_of)?;
    if let Some((.., extra)) =
        found.iter().find(|(rank, other, _)| *rank >= ranks || other != prefix)
    {
        return Err(mismatch(format!(
            "{extra} is not one of the {ranks} files that {first} is of"
        )));
    }
    let mut optimizers: Vec<Optimizer> = Vec::new();
    for name in &names {
        let rank = files.read(name, Optimizer::read)?;
        if rank.ranks != ranks || optimizers.first().is_some_and(|first| first.stage != rank.stage)
        {
            return Err(mismatch(format!("{name} and {first} differ in stage or in ranks")));
        }
        let first_step = optimizers.first().and_then(|first| first.step);
        if let (Some(expected), Some(step)) = (first_step, rank.step)
            && step != expected
        {
            return Err(mismatch(format!("{name} is of step {step}, and {first} of {expected}")));
        }
        optimizers.push(rank);
    }
    Ok(Some(optimizers))
}

/// The parameters of one group in stage 1 or 2.
fn cut_group(
    optimizers: &[Optimizer],
    index: usize,
    group: &Shapes,
) -> Result<Vec<(String, Tensor)>> {
    let slices = Vec::from_iter(optimizers.iter().map(|rank| rank.groups[index].clone()));
    let mut flat = Flat::new(&slices)?;
    let paddings = match &optimizers[0].paddings {
        Some(paddings) => paddings.get(index).cloned().unwrap_or_default(),
        None => vec![0; group.len()],
    };
    if paddings.len() != group.len() {
        return Err(mismatch("the files disagree on the number of parameters in a group"));
    }
    let mut tensors = Vec::new();
    for ((name, shape), padding) in group.iter().zip(paddings) {
        let whole = flat.take_tensor(shape).map_err(|error| error.in_tensor(name))?;
        tensors.push((name.clone(), whole));
        // The last rank may have saved its slice without the padding at its end.
        flat.skip(padding);
    }
    // The group is padded until each rank has an even number of elements.
    flat.check_used_up(2 * optimizers.len() - 1)?;
    Ok(tensors)
}

//! What DeepSpeed's two kinds of file say, in the versions that there have been.

use std::collections::HashSet;

use indexmap::IndexMap;
use tensorferry_store::{Checkpoint, DType, Error, Notice, Plain, Result, Tensor, TensorMap, text};

use crate::join::folder::{damaged, tensor};

/// Parameters' names and shapes, in the order in which they are stored.
pub(super) type Shapes = Vec<(String, Vec<usize>)>;

/// The error for a model that was cut before ZeRO cut it again. `witness` shows that it was.
pub(super) fn model_parallel(witness: &str) -> Error {
    Error::unsupported(format!(
        "{witness} shows that the model was also cut into layers, experts or tensors, \
         and the files do not say how"
    ))
    .with_help("join it with DeepSpeed's `ds_to_universal.py`, or with the trainer's own script")
}

/// One rank's slices of the weights.
pub(super) struct Optimizer {
    pub(super) stage: u8,
    pub(super) ranks: usize,
    /// How many steps it has taken, if it says.
    pub(super) step: Option<u64>,
    pub(super) groups: Vec<Tensor>,
    /// For each group, the unused elements after each parameter.
    pub(super) paddings: Option<Vec<Vec<usize>>>,
    /// Versions before 0.6 have the shapes here, and not in the model's file.
    shapes: Option<Plain>,
}

impl Optimizer {
    pub(super) fn read(file: &Plain) -> Result<Self> {
        const STATE: &str = "optimizer_state_dict";
        const SLICES: &str = "single_partition_of_fp32_groups";
        let state = file.get(STATE).ok_or_else(|| damaged(STATE))?;
        let (stage, key) = match (state.get(SLICES), state.get("zero_stage").and_then(enum_value)) {
            (None, _) => (3, "fp32_flat_groups"),
            (Some(_), Some(2)) => (2, SLICES),
            (Some(_), _) => (1, SLICES),
        };
        let groups = state.get(key).ok_or_else(|| damaged(key))?.items();
        let groups = groups.iter().map(|group| tensor(Some(group), key)).collect::<Result<_>>()?;

        let count = state.get("partition_count");
        let ranks = count.and_then(|it| it.as_int().or_else(|| it.as_sizes()?.into_iter().max()));
        let ranks = ranks.filter(|&ranks| ranks > 0).ok_or_else(|| damaged("partition_count"))?;

        let mut paddings = None;
        if let Some(stated) = state.get("param_alignment_paddings") {
            let sizes: Option<Vec<_>> = stated.items().iter().map(Plain::as_sizes).collect();
            paddings = Some(sizes.ok_or_else(|| damaged("param_alignment_paddings"))?);
        }
        let (step, shapes) = (step(state)?, file.get("param_shapes").cloned());
        Ok(Self { stage, ranks, step, groups, paddings, shapes })
    }
}

/// The count in the state of the optimizer that ZeRO wraps. Every rank steps each of its flat
/// vectors every time, so the first count is the same on all.
fn step(zero_state: &Plain) -> Result<Option<u64>> {
    let keys = ["optimizer_state_dict", "base_optimizer_state"];
    let Some(inner) = keys.iter().find_map(|key| zero_state.get(key)) else { return Ok(None) };
    let members = |key| inner.get(key).unwrap_or(&Plain::None);
    // torch counts for each parameter, and apex for each group. An elastic checkpoint is a list.
    let of_parameters = members("state").entries().iter().map(|(_, state)| state);
    let mut holders = of_parameters.chain(members("param_groups").items()).chain(inner.items());
    Ok(match holders.find_map(|holder| holder.get("step")) {
        Some(Plain::Tensor(count)) if count.element_count() == 1 => {
            Some(count.cast(DType::F64)?.to_vec::<f64>()?[0] as u64)
        }
        other => other.and_then(Plain::as_int),
    })
}

/// An integer, or the value of an enum of them.
fn enum_value(value: &Plain) -> Option<u8> {
    value.as_int().or_else(|| value.as_object()?.args.first()?.as_int())
}

/// What the first model file says.
pub(super) struct ModelFile {
    pub(super) groups: Vec<Shapes>,
    pub(super) frozen: Shapes,
    pub(super) fragments: IndexMap<String, Plain>,
    /// The state dict. In stage 3 its parameters are empty.
    module: IndexMap<String, Plain>,
    buffers: HashSet<String>,
    /// Each tied name, and the name that has its values.
    ties: Vec<(String, String)>,
}

impl ModelFile {
    pub(super) fn read(file: &Plain, optimizer: &Optimizer) -> Result<Self> {
        for key in ["ds_autoep_layers", "autoep_layers"] {
            if file.get(key).is_some_and(|layers| !layers.items().is_empty()) {
                return Err(model_parallel(&format!("its `{key}`")));
            }
        }
        if file.get("mp_world_size").and_then(Plain::as_int::<u64>) > Some(1) {
            return Err(model_parallel("its `mp_world_size`"));
        }
        let stated = file.get("param_shapes").or(optimizer.shapes.as_ref());
        let stated = stated.ok_or_else(|| damaged("param_shapes"))?;
        // The oldest versions have one dict, and not a list with one for each group.
        let groups =
            if stated.entries().is_empty() { stated.items() } else { std::slice::from_ref(stated) };
        let groups = groups.iter().map(|group| shapes(Some(group))).collect::<Result<_>>()?;

        let shared = file.get("shared_params").unwrap_or(&Plain::None);
        let mut ties = Vec::new();
        for (tied, source) in shared.entries() {
            ties.extend(tied.as_key().zip(source.as_key()));
        }
        for pair in shared.items() {
            if let [tied, source] = pair.items() {
                ties.extend(tied.as_key().zip(source.as_key()));
            }
        }
        let buffers = file.get("buffer_names").map(Plain::items).unwrap_or_default();
        Ok(Self {
            groups,
            frozen: shapes(file.get("frozen_param_shapes"))?,
            fragments: by_name(file.get("frozen_param_fragments")),
            module: by_name(file.get("module")),
            buffers: buffers.iter().filter_map(Plain::as_key).collect(),
            ties,
        })
    }

    /// Adds buffers and ties to the parameters, and puts all in the order of the state dict.
    pub(super) fn complete(
        self,
        mut found: IndexMap<String, Tensor>,
        stage: u8,
        variant: String,
    ) -> Result<Checkpoint> {
        for (name, value) in &self.module {
            if self.buffers.contains(name) {
                // DeepSpeed's script widens every buffer. An integer would not survive that.
                let buffer = tensor(Some(value), name)?;
                let is_narrow = [DType::F16, DType::BF16].contains(&buffer.dtype());
                found.insert(
                    name.clone(),
                    if is_narrow { buffer.cast(DType::F32)? } else { buffer },
                );
            }
        }
        for (tied, source) in self.ties {
            if let Some(source) = found.get(&source).cloned() {
                found.entry(tied).or_insert(source);
            }
        }

        let mut tensors = TensorMap::new();
        let (mut unlisted, mut lost, mut values) = (Vec::new(), Vec::new(), Vec::new());
        for (name, value) in &self.module {
            match (found.get(name), value.as_tensor()) {
                (Some(joined), _) => tensors.insert(name, joined.clone())?,
                (None, Some(stored)) if stage < 3 || stored.element_count() > 0 => {
                    tensors.insert(name, stored.clone())?;
                    unlisted.push(name);
                }
                (None, None) if !matches!(value, Plain::Unread(_)) => values.push(name),
                // Some layers keep an empty tensor in place of a state that they do not have.
                (None, _) if name.ends_with("_extra_state") => values.push(name),
                (None, _) => lost.push(name),
            }
        }
        for (name, joined) in found {
            if !self.module.contains_key(&name) {
                tensors.insert(name, joined)?;
            }
        }

        let mut checkpoint = Checkpoint::new("", variant, tensors);
        if !unlisted.is_empty() {
            let names = text::folded_list(unlisted);
            let message = format!("took from the model's file what the optimizer lacks: {names}");
            checkpoint.notices.push(Notice::note(message).with_code("zero-not-in-optimizer"));
        }
        if !lost.is_empty() {
            let names = text::folded_list(lost);
            let message = format!("its state dict names tensors whose values no file has: {names}");
            checkpoint.notices.push(Notice::incomplete(message).with_code("zero-without-values"));
        }
        if !values.is_empty() {
            let names = text::folded_list(values);
            let notice = Notice::note(format!("left out values that are not tensors: {names}"));
            checkpoint.notices.push(notice.with_code("plain-values-left-out"));
        }
        Ok(checkpoint)
    }
}

pub(super) fn by_name(dict: Option<&Plain>) -> IndexMap<String, Plain> {
    let entries = dict.map(Plain::entries).unwrap_or_default().iter();
    entries.filter_map(|(name, value)| Some((name.as_key()?, value.clone()))).collect()
}

fn shapes(dict: Option<&Plain>) -> Result<Shapes> {
    let mut shapes = Shapes::new();
    for (name, shape) in dict.map(Plain::entries).unwrap_or_default() {
        shapes.push(name.as_key().zip(shape.as_sizes()).ok_or_else(|| damaged("param_shapes"))?);
    }
    Ok(shapes)
}

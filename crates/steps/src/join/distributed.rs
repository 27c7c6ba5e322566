//! Where the values of a pickled `DTensor` or `ShardedTensor` belong in the whole.
//!
//! A `ShardedTensor` states its shards' offsets. A `DTensor` states only a rule for each axis of a
//! mesh of ranks, and its rank's coordinates there. The rules apply one after another, each to what
//! the last left. `Shard` cuts as `torch.chunk` does: into equal parts, rounded up, so the last may
//! be short or empty.

use std::ops::Range;

use tensorferry_store::{Error, Plain, Result, Tensor};

use super::copies::Whole;
use super::folder::{damaged, mismatch, sizes, tensor};
use super::pieces::{Piece, assemble};

/// A rank's part is one block, or one for each rank of a tensor-parallel group.
const MOST_BLOCKS: usize = 4096;

/// The parts of one tensor that have been seen so far.
pub(super) struct Distributed {
    shape: Vec<usize>,
    /// For a `DTensor`, each axis of the mesh with its rule, in the order in which they apply.
    rules: Vec<(usize, Rule)>,
    /// Each rank's coordinates and values, to be placed once the size of the mesh is known.
    locals: Vec<(Vec<usize>, Tensor)>,
    pieces: Vec<Piece>,
    /// How many ranks there must at least be.
    pub(super) world: usize,
}

#[derive(Clone, Copy, PartialEq)]
enum Rule {
    Replicate,
    /// The axis is first cut in `strides` blocks, and a rank has its share of each. That is how
    /// FSDP cuts what tensor parallelism has cut already. For a plain `Shard`, it is 1.
    Shard {
        axis: usize,
        strides: usize,
    },
    /// Each rank has a term of a sum.
    Partial,
}

/// The class's name and the state, if `value` is a distributed tensor.
fn class_and_state(value: &Plain) -> Option<(&str, &Plain)> {
    let call = value.as_object()?;
    let (class, state) = match &call.args[..] {
        [_, Plain::Global(class), _, state] => (class, state),
        // An old `ShardedTensor` is pickled as any other object is.
        _ => (&call.class, &call.state),
    };
    let (_, name) = class.strip_prefix("torch.distributed.")?.rsplit_once('.')?;
    if ["DTensor", "ShardedTensor"].contains(&name) { Some((name, state)) } else { None }
}

pub(super) fn is_distributed(value: &Plain) -> bool {
    class_and_state(value).is_some()
}

impl Distributed {
    /// One rank's part, or `None` if `value` is not a distributed tensor.
    pub(super) fn read(value: &Plain) -> Result<Option<Self>> {
        match class_and_state(value) {
            // The class has slots, so its state is a pair of dicts.
            Some(("DTensor", state)) => {
                Self::dtensor(state.items().get(1).unwrap_or(state)).map(Some)
            }
            Some((_, state)) => Self::sharded_tensor(state).map(Some),
            None => Ok(None),
        }
    }

    fn dtensor(attributes: &Plain) -> Result<Self> {
        let spec = attributes.get("_spec").ok_or_else(|| damaged("_spec"))?;
        let mesh = spec.get("mesh").ok_or_else(|| damaged("mesh"))?;
        let meta = spec.get("tensor_meta").and_then(Plain::as_object);
        let shape = meta.and_then(|meta| meta.args.first()?.as_sizes());
        let shape = shape.ok_or_else(|| damaged("tensor_meta"))?;
        let rules = rules(spec, shape.len())?;

        let mut locals = Vec::new();
        // A rank outside the mesh has no coordinates, and no values.
        if mesh.get("_coordinate_on_dim").is_some() {
            let coordinates = sizes(mesh, "_coordinate_on_dim")?;
            if rules.iter().any(|&(mesh_axis, _)| mesh_axis >= coordinates.len()) {
                return Err(damaged("placements"));
            }
            locals.push((coordinates, tensor(attributes.get("_local_tensor"), "_local_tensor")?));
        }
        let ranks = mesh.get("_flatten_rank_map").or_else(|| mesh.get("_flatten_mesh_list"));
        let last_rank = ranks.and_then(|ranks| ranks.as_sizes()?.into_iter().max()).unwrap_or(0);
        Ok(Self { shape, rules, locals, pieces: Vec::new(), world: last_rank.saturating_add(1) })
    }

    fn sharded_tensor(state: &Plain) -> Result<Self> {
        let [shards, metadata, group, ..] = state.items() else { return Err(damaged("state")) };
        let mut pieces = Vec::new();
        for shard in shards.items() {
            let place = shard.get("metadata").ok_or_else(|| damaged("metadata"))?;
            let offsets = sizes(place, "shard_offsets")?;
            pieces.push(Piece { offsets, tensor: tensor(shard.get("tensor"), "tensor")? });
        }
        let world = group.get("global_world_size").and_then(Plain::as_int).unwrap_or(1);
        let shape = sizes(metadata, "size")?;
        Ok(Self { shape, rules: Vec::new(), locals: Vec::new(), pieces, world })
    }

    /// Adds another rank's part.
    pub(super) fn add(&mut self, other: Self) -> Result<()> {
        if self.shape != other.shape || self.rules != other.rules {
            return Err(mismatch("the ranks disagree on its shape, or on how it is cut"));
        }
        self.locals.extend(other.locals);
        self.pieces.extend(other.pieces);
        Ok(())
    }

    pub(super) fn join(mut self) -> Result<Whole> {
        let locals = self.locals.iter().map(|(_, local)| local);
        let first = locals.chain(self.pieces.iter().map(|piece| &piece.tensor)).next();
        let dtype = first.ok_or_else(|| mismatch("no rank has any of it"))?.dtype();
        if self.rules.iter().any(|(_, rule)| *rule == Rule::Partial) {
            let reason = "its ranks hold terms that were never summed; \
                          call `full_tensor()` on it before saving";
            let tensor = Tensor::unreadable(dtype, &self.shape, reason)?;
            return Ok(Whole::new(tensor));
        }
        // Every version of torch spells the mesh differently, but all have coordinates.
        let mut mesh = Vec::new();
        for (mesh_axis, _) in &self.rules {
            let last = self.locals.iter().map(|(coordinates, _)| coordinates[*mesh_axis]).max();
            mesh.push(last.unwrap_or(0).saturating_add(1));
        }
        for (coordinates, local) in &self.locals {
            let held = self.indexes_at(coordinates, &mesh)?;
            self.pieces.extend(cut_into_blocks(local, &held)?);
        }
        assemble(dtype, &self.shape, self.pieces)
    }

    /// For each axis, the runs of indexes that the rank at `coordinates` holds. `mesh` has the
    /// number of ranks for each rule.
    fn indexes_at(&self, coordinates: &[usize], mesh: &[usize]) -> Result<Vec<Runs>> {
        let mut held = Vec::from_iter(self.shape.iter().map(|&len| Runs::from_iter(Some(0..len))));
        for (&(mesh_axis, rule), &ranks) in self.rules.iter().zip(mesh) {
            let Rule::Shard { axis, strides } = rule else { continue };
            let mut kept = Runs::new();
            for stride in 0..strides {
                let block = chunk(0..total(&held[axis]), strides, stride);
                kept.extend(select(&held[axis], chunk(block, ranks, coordinates[mesh_axis])));
            }
            if kept.len() > MOST_BLOCKS {
                return Err(too_many_blocks());
            }
            held[axis] = kept;
        }
        Ok(held)
    }
}

/// The rules of a `DTensorSpec`, for a tensor of `axes` axes.
fn rules(spec: &Plain, axes: usize) -> Result<Vec<(usize, Rule)>> {
    let placements = spec.get("placements").ok_or_else(|| damaged("placements"))?.items();
    if placements.len() > 16 {
        return Err(damaged("placements"));
    }
    let mut rules = Vec::new();
    for (mesh_axis, placement) in placements.iter().enumerate() {
        rules.push((mesh_axis, rule(placement, axes)?));
    }
    // Strides imply their own order. Otherwise torch may state one that is not left to right.
    if rules.iter().all(|(_, rule)| !matches!(rule, Rule::Shard { strides: 2.., .. })) {
        let entries = spec.get("shard_order").map(Plain::items).unwrap_or_default();
        let mesh_axes =
            entries.iter().filter_map(|entry| entry.as_object()?.args.get(1)?.as_sizes());
        let order: Vec<usize> = mesh_axes.flatten().collect();
        rules.sort_by_key(|(mesh_axis, _)| order.iter().position(|listed| listed == mesh_axis));
    }
    Ok(rules)
}

fn rule(placement: &Plain, axes: usize) -> Result<Rule> {
    let class = &placement.as_object().ok_or_else(|| damaged("placements"))?.class;
    let int = |key| placement.get(key).and_then(Plain::as_int::<isize>).ok_or_else(|| damaged(key));
    let strides = match class.rsplit('.').next().unwrap_or_default() {
        "Replicate" => return Ok(Rule::Replicate),
        name if name.ends_with("Partial") => return Ok(Rule::Partial),
        "Shard" => 1,
        "_StridedShard" => int("split_factor")?,
        _ => {
            return Err(Error::unsupported(format!("its placement `{class}` is not known"))
                .with_help("gather the model in torch, and save its full state dict"));
        }
    };
    let (axis, axes) = (int("dim")?, axes as isize);
    if !(-axes..axes).contains(&axis) || !(1..=MOST_BLOCKS as isize).contains(&strides) {
        return Err(damaged("placements"));
    }
    Ok(Rule::Shard { axis: axis.rem_euclid(axes) as usize, strides: strides as usize })
}

/// Indexes along one axis of the whole, in the order in which a rank stores them.
type Runs = Vec<Range<usize>>;

fn total(runs: &Runs) -> usize {
    runs.iter().map(Range::len).sum()
}

/// Part `index` of `range`, as `torch.chunk` cuts it in `count`.
fn chunk(range: Range<usize>, count: usize, index: usize) -> Range<usize> {
    let step = range.len().div_ceil(count);
    let start = range.start + step.saturating_mul(index).min(range.len());
    start..start + step.min(range.end - start)
}

/// The indexes at `positions`, counting through the runs as if they were one.
fn select(runs: &Runs, positions: Range<usize>) -> Runs {
    let (mut selected, mut before) = (Runs::new(), 0);
    for run in runs {
        let first = positions.start.saturating_sub(before).min(run.len());
        let end = positions.end.saturating_sub(before).min(run.len());
        if first < end {
            selected.push(run.start + first..run.start + end);
        }
        before += run.len();
    }
    selected
}

/// Cuts a rank's values into the blocks that are each in one piece in the whole.
fn cut_into_blocks(local: &Tensor, held: &[Runs]) -> Result<Vec<Piece>> {
    let expected: Vec<usize> = held.iter().map(total).collect();
    if expected.contains(&0) && local.element_count() == 0 {
        return Ok(Vec::new());
    }
    if local.shape() != expected {
        let found = local.shape();
        return Err(mismatch(format!(
            "a rank has {found:?} of it, where {expected:?} is its share"
        )));
    }
    let mut blocks = vec![Piece { offsets: Vec::new(), tensor: local.clone() }];
    for (axis, runs) in held.iter().enumerate() {
        if blocks.len() * runs.len() > MOST_BLOCKS {
            return Err(too_many_blocks());
        }
        for block in std::mem::take(&mut blocks) {
            let mut start = 0;
            for run in runs {
                let offsets = [&block.offsets[..], &[run.start]].concat();
                let tensor = block.tensor.slice(axis, start..start + run.len())?;
                blocks.push(Piece { offsets, tensor });
                start += run.len();
            }
        }
    }
    Ok(blocks)
}

fn too_many_blocks() -> Error {
    Error::unsupported(format!("a rank has it in more than {MOST_BLOCKS} blocks"))
}

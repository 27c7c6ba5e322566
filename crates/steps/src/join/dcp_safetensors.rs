//! `torch.distributed.checkpoint` with its `HuggingFaceStorageWriter`, before consolidation.
//!
//! Each rank writes `shard-RANK-model-PART-of-PARTS.safetensors` for every part of the model of
//! which it has pieces. Both count from 1. The key `DCP_SHARDING_INFO` has each piece's offsets.
//! Nothing has a tensor's whole shape, so that is as far as its pieces reach, and the loss of the
//! last ranks' files shows only beside the other parts or the config.

use std::collections::{BTreeMap, BTreeSet};

use indexmap::IndexMap;
use serde_json::Value as Json;
use tensorferry_store::{Checkpoint, Error, Notice, Result, TensorStore, json, shards, text};

use super::config::Config;
use super::copies::{Joined, Whole};
use super::folder::{RankFiles, damaged, mismatch, missing, number};
use super::pieces::{Piece, assemble};
use super::root::{Path, Root};

const OFFSETS_KEY: &str = "DCP_SHARDING_INFO";

/// What a file's name says. The rank and the part count from 0 here.
#[derive(Clone, Copy)]
struct Place {
    rank: usize,
    part: usize,
    parts: usize,
}

/// What the ranks have of one tensor.
struct Found {
    part: usize,
    pieces: Vec<Piece>,
}

impl Place {
    fn of(name: &str) -> Option<Self> {
        let (whole, part, parts) = shards::parse_part_name(name)?;
        let rank = whole.strip_prefix("shard-")?.strip_suffix("-model.safetensors")?;
        Some(Self { rank: number(rank)?.checked_sub(1)?, part, parts })
    }

    fn name(self) -> String {
        let whole = format!("shard-{:05}-model.safetensors", self.rank + 1);
        shards::part_name(&whole, self.part, self.parts)
    }
}

pub(super) fn is_part(name: &str) -> bool {
    Place::of(name).is_some()
}

pub(super) fn is_one_rank(
    name: &str,
    checkpoint: &Checkpoint,
    siblings: impl Fn() -> Vec<String>,
) -> bool {
    let table = offsets_table(checkpoint).unwrap_or_default();
    let is_displaced =
        |name| offsets_of(&table, name).is_some_and(|it| it.iter().any(|&at| at > 0));
    checkpoint.names().any(is_displaced)
        || is_part(name) && siblings().iter().any(|other| other != name && is_part(other))
}

fn offsets_table(file: &Checkpoint) -> Option<Json> {
    json::parse(file.metadata().get(OFFSETS_KEY)?.as_str()?).ok()
}

fn offsets_of(table: &Json, name: &str) -> Option<Vec<usize>> {
    let offsets = table[name]["saved_offsets"].as_array()?;
    offsets.iter().map(|offset| offset.as_u64()?.try_into().ok()).collect()
}

pub(super) fn join(files: &mut RankFiles<'_>) -> Result<Option<Checkpoint>> {
    let named = |name: &String| Some((name.clone(), Place::of(name)?));
    let (names, places): (Vec<_>, Vec<_>) = files.names.iter().filter_map(named).unzip();
    if names.is_empty() {
        return Ok(None);
    }
    let ranks = require_every_rank_and_part(&places)?;
    files.will_open(&names);

    let (mut found, mut notices) = (IndexMap::<Path, Found>::new(), Vec::new());
    for (name, place) in names.iter().zip(&places) {
        let file = files.read_flat_checkpoint(name)?;
        let table = offsets_table(&file).unwrap_or_default();
        for (key, tensor) in &file.tensors {
            let lacks_place = || damaged(OFFSETS_KEY).in_tensor(key).in_file(files.path_of(name));
            let offsets = offsets_of(&table, key).ok_or_else(lacks_place)?;
            let new = || Found { part: place.part, pieces: Vec::new() };
            let pieces = &mut found.entry(vec![key.to_owned()]).or_insert_with(new).pieces;
            pieces.push(Piece { offsets, tensor: tensor.clone() });
        }
        notices.extend(file.notices);
    }
    notices.extend(short_part(&found, &places, ranks));

    let paths: Vec<&Path> = found.keys().collect();
    let mut root = Root::choose(files.options.root.as_deref(), &paths)?;
    let mut joined = Joined::default();
    for (path, Found { pieces, .. }) in found {
        if let Some(name) = root.take_tensor(&path) {
            joined.insert(&name, join_pieces(pieces).map_err(|error| error.in_tensor(&name))?)?;
        }
    }
    let variant = format!("distributed checkpoint, {}", text::count(ranks, "rank"));
    let mut checkpoint = root.into_checkpoint(variant, joined);
    checkpoint.format = "safetensors";
    notices.extend(Config::read(files.folder, files.limits()).lost_rows(&checkpoint.tensors));
    checkpoint.notices.extend(notices);
    Ok(Some(checkpoint))
}

/// Returns the number of ranks. `places` is not empty.
fn require_every_rank_and_part(places: &[Place]) -> Result<usize> {
    let first = places[0];
    if places.iter().any(|place| place.parts != first.parts) {
        return Err(mismatch("the files' names disagree on the number of parts"));
    }
    let ranks: BTreeSet<usize> = places.iter().map(|place| place.rank).collect();
    let parts: BTreeSet<usize> = places.iter().map(|place| place.part).collect();
    let absent = |place: Place, what: &str| -> Error {
        missing(format!("{what} is missing: there is no file such as {}", place.name()))
    };
    if let Some(rank) = (0..ranks.len()).find(|rank| !ranks.contains(rank)) {
        return Err(absent(Place { rank, ..first }, "a rank"));
    }
    if let Some(part) = (0..first.parts).find(|part| !parts.contains(part)) {
        return Err(absent(Place { part, ..first }, "a part of the model"));
    }
    Ok(ranks.len())
}

/// A rank rightly has no file for a part of which it has no piece. But then that part's tensors
/// are in no fewer pieces than another's.
fn short_part(found: &IndexMap<Path, Found>, places: &[Place], ranks: usize) -> Option<Notice> {
    let mut most_pieces = BTreeMap::new();
    for Found { part, pieces } in found.values() {
        let most = most_pieces.entry(*part).or_insert(0);
        *most = pieces.len().max(*most);
    }
    let usual = *most_pieces.values().max()?;
    let (&part, _) = most_pieces.iter().find(|(_, most)| **most < usual)?;
    let present: BTreeSet<usize> =
        places.iter().filter(|place| place.part == part).map(|place| place.rank).collect();
    let rank = (0..ranks).rfind(|rank| !present.contains(rank))?;
    let message = format!(
        "there is no {}, and the tensors of that part are in fewer pieces than the others",
        Place { rank, part, ..places[0] }.name()
    );
    Some(Notice::incomplete(message).with_code("shards-missing"))
}

/// `pieces` is not empty.
fn join_pieces(pieces: Vec<Piece>) -> Result<Whole> {
    let mut shape = vec![0; pieces[0].tensor.shape().len()];
    for Piece { offsets, tensor } in &pieces {
        for ((extent, offset), len) in shape.iter_mut().zip(offsets).zip(tensor.shape()) {
            *extent = offset.saturating_add(*len).max(*extent);
        }
    }
    assemble(pieces[0].tensor.dtype(), &shape, pieces)
}

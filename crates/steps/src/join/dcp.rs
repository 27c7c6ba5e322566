//! `torch.distributed.checkpoint`.
//!
//! Each `.distcp` file is many files of `torch.save`, one after another, with one chunk of a tensor
//! in each. The hidden `.metadata` has three tables: each tensor's shape and chunks
//! (`state_dict_metadata`), each chunk's file and bytes (`storage_data`), and the keys that were
//! flattened into each name (`planner_data`), which alone tell `{"model": {"a": …}}` from
//! `{"model.a": …}`. Ranks that saved without talking to each other leave a `__N.metadata` each.

use std::collections::{BTreeSet, HashMap};

use indexmap::IndexMap;
use tensorferry_store::{Checkpoint, DType, Error, Plain, Result, Tensor, TensorMap, text};

use super::folder::{RankFiles, damaged, mismatch, missing, number, sizes, tensor};
use super::pieces::{Piece, assemble, differing_copies};
use super::root::{Path, Root};

const METADATA: &str = ".metadata";
const DATA_ENDING: &str = ".distcp";

/// What the tables say of one name.
struct Item {
    path: Path,
    /// `None` for a value that is no tensor.
    shape: Option<Vec<usize>>,
    chunks: Vec<Chunk>,
}

struct Chunk {
    offsets: Vec<usize>,
    shape: Vec<usize>,
    file: String,
    start: u64,
    len: u64,
}

pub(super) fn is_part(name: &str) -> bool {
    name.ends_with(DATA_ENDING)
}

pub(super) fn is_metadata(name: &str) -> bool {
    name == METADATA || metadata_rank(name).is_some()
}

fn metadata_rank(name: &str) -> Option<usize> {
    number(name.strip_prefix("__")?.strip_suffix(METADATA)?)
}

/// The rank in a name such as `__3_0.distcp`.
fn data_rank(name: &str) -> Option<usize> {
    number(name.strip_suffix(DATA_ENDING)?.strip_prefix("__")?.split('_').next()?)
}

pub(super) fn join(files: &mut RankFiles<'_>) -> Result<Option<Checkpoint>> {
    if !files.names.iter().any(|name| is_part(name)) {
        return Ok(None);
    }
    let mut items = IndexMap::new();
    for name in metadata_files(files)? {
        files.read(&name, |metadata| read_tables(metadata, &mut items))?;
    }
    let tensors = items.values().filter(|item| item.shape.is_some());
    let paths: Vec<&Path> = tensors.map(|item| &item.path).collect();
    let mut root = Root::choose(files.options.root.as_deref(), &paths)?;

    let mut taken = Vec::new();
    for item in items.values() {
        let Some(shape) = &item.shape else {
            root.pass_value(&item.path);
            continue;
        };
        if let Some(name) = root.take_tensor(&item.path) {
            taken.push((name, shape, &item.chunks));
        }
    }
    let chunks: Vec<&Chunk> = taken.iter().flat_map(|(.., chunks)| *chunks).collect();
    let file_count = require_data(files, &chunks)?;

    let (mut joined, mut differing) = (TensorMap::new(), Vec::new());
    for (name, shape, chunks) in taken {
        let blame = |error: Error| error.in_tensor(&name);
        let pieces = chunks.iter().map(|chunk| read_chunk(files, chunk));
        let pieces: Vec<Piece> = pieces.collect::<Result<_>>().map_err(blame)?;
        let dtype = pieces.first().map_or(DType::F32, |piece| piece.tensor.dtype());
        let whole = assemble(dtype, shape, pieces).map_err(blame)?;
        if whole.copies_differ {
            differing.push(name.clone());
        }
        joined.insert(name, whole.tensor)?;
    }
    let variant = format!("distributed checkpoint, {}", text::count(file_count, "file"));
    let mut checkpoint = root.into_checkpoint(variant, joined);
    checkpoint.notices.extend(differing_copies(&differing));
    Ok(Some(checkpoint))
}

fn metadata_files(files: &RankFiles<'_>) -> Result<Vec<String>> {
    if files.has(METADATA) {
        return Ok(vec![METADATA.to_owned()]);
    }
    if !files.names.iter().any(|name| is_metadata(name)) {
        let message = "the distributed checkpoint lacks its `.metadata`, which locates the tensors";
        let help = "the file is hidden, so `cp *` skips it; or else the save did not finish";
        return Err(Error::not_found(message).with_help(help));
    }
    let ranks = files.names.iter().filter_map(|name| metadata_rank(name).or(data_rank(name)));
    let count = ranks.max().unwrap_or(0).saturating_add(1);
    files.require_ranks(count, |rank| format!("__{rank}{METADATA}"))
}

/// Adds what one `.metadata` says to `items`.
fn read_tables(metadata: &Plain, items: &mut IndexMap<String, Item>) -> Result<()> {
    let table = |key| metadata.get(key).ok_or_else(|| damaged(key));
    let mut places = HashMap::new();
    for (index, place) in table("storage_data")?.entries() {
        let name = index.get("fqn").and_then(Plain::as_str);
        places.insert((name, index.get("offset").and_then(Plain::as_sizes)), place);
    }
    let mut paths = HashMap::new();
    for (name, keys) in metadata.get("planner_data").map(Plain::entries).unwrap_or_default() {
        let path: Option<Path> = keys.items().iter().map(Plain::as_key).collect();
        paths.insert(name.as_str(), path.filter(|path| !path.is_empty()));
    }

    for (name, description) in table("state_dict_metadata")?.entries() {
        let name = name.as_str().ok_or_else(|| damaged("state_dict_metadata"))?;
        let blame = |error: Error| error.in_tensor(name);
        let is_bytes =
            description.as_object().is_some_and(|it| it.class.ends_with(".BytesStorageMetadata"));
        let shape = if is_bytes { None } else { Some(sizes(description, "size").map_err(blame)?) };
        let path = paths.remove(&Some(name)).flatten().unwrap_or_else(|| vec![name.to_owned()]);
        let item = Item { path, shape: shape.clone(), chunks: Vec::new() };
        let item = items.entry(name.to_owned()).or_insert(item);
        if item.shape != shape {
            return Err(blame(mismatch("the ranks disagree on its shape")));
        }
        for chunk in description.get("chunks").map(Plain::items).unwrap_or_default() {
            let offsets = sizes(chunk, "offsets").map_err(blame)?;
            let shape = sizes(chunk, "sizes").map_err(blame)?;
            // An empty chunk can share its offsets, and so its place in the table, with another.
            if shape.contains(&0) && !item.shape.as_ref().is_some_and(|whole| whole.contains(&0)) {
                continue;
            }
            // A rank's own table can list chunks that it left for another rank to write.
            if let Some(place) = places.get(&(Some(name), Some(offsets.clone()))) {
                item.chunks.push(locate(offsets, shape, place).map_err(blame)?);
            }
        }
    }
    Ok(())
}

fn locate(offsets: Vec<usize>, shape: Vec<usize>, place: &Plain) -> Result<Chunk> {
    if let Some(transforms) = place.get("transform_descriptors")
        && !transforms.items().is_empty()
    {
        let names = text::list(transforms.items().iter().filter_map(Plain::as_str));
        return Err(Error::unsupported(format!("it was saved through an extension: {names}"))
            .with_help("load the checkpoint in torch, and save it again without extensions"));
    }
    let int = |key| place.get(key).and_then(Plain::as_int).ok_or_else(|| damaged(key));
    let file = place.get("relative_path").and_then(Plain::as_str);
    let file = file.ok_or_else(|| damaged("relative_path"))?.to_owned();
    Ok(Chunk { offsets, shape, file, start: int("offset")?, len: int("length")? })
}

/// Checks that the chunks' files are there and can hold them, and returns their number.
fn require_data(files: &mut RankFiles<'_>, chunks: &[&Chunk]) -> Result<usize> {
    let needed: BTreeSet<&String> = chunks.iter().map(|chunk| &chunk.file).collect();
    let absent: Vec<&&String> = needed.iter().filter(|name| !files.has(name)).collect();
    if let Some(first) = absent.first() {
        let who = data_rank(first).map_or("a rank".into(), |rank| format!("rank {rank}"));
        return Err(missing(format!("{who} is missing: there is no {}", text::list(absent))));
    }
    files.will_open(&Vec::from_iter(needed.iter().map(|&name| name.clone())));

    // Chunks that overlap could have one large pickle parsed over and over.
    let mut sorted = chunks.to_vec();
    sorted.sort_by_key(|chunk| (&chunk.file, chunk.start));
    for pair in sorted.windows(2) {
        if pair[0].file == pair[1].file && pair[0].len > pair[1].start - pair[0].start {
            return Err(Error::malformed(format!("two chunks overlap in {}", pair[0].file)));
        }
    }
    Ok(needed.len())
}

fn read_chunk(files: &mut RankFiles<'_>, chunk: &Chunk) -> Result<Piece> {
    let source = files.open(&chunk.file)?;
    let stored = files.read_range(&source, chunk.start..chunk.start.saturating_add(chunk.len))?;
    let tensor: Tensor =
        tensor(Some(&stored), "chunk").map_err(|error| error.in_file(source.name()))?;
    if tensor.shape() != chunk.shape {
        let (found, stated) = (tensor.shape(), &chunk.shape);
        let message = format!("a chunk is {found:?}, where `.metadata` says {stated:?}");
        return Err(mismatch(message).in_file(source.name()));
    }
    Ok(Piece { offsets: chunk.offsets.clone(), tensor })
}

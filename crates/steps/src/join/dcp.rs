//! `torch.distributed.checkpoint`.
//!
//! Each `.distcp` file is many files of `torch.save`, one after another, with one chunk of a tensor
//! in each. The hidden `.metadata` has three tables: each tensor's shape and chunks
//! (`state_dict_metadata`), each chunk's file and bytes (`storage_data`), and the keys that were
//! flattened into each name (`planner_data`), which alone tell `{"model": {"a": …}}` from
//! `{"model.a": …}`. Ranks that saved without talking to each other leave a `__N.metadata` each.
//!
//! The tables have an entry for each rank's chunk of each tensor, the optimizer's too: a third of a
//! million for a 70B model on 160 ranks. So they are taken an entry at a time.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use indexmap::IndexMap;
use tensorferry_store::{
    Checkpoint, DType, Error, Limit, Limits, Plain, Result, Source, Workers, text,
};

use super::copies::Joined;
use super::folder::{RankFiles, SIDE_BY_SIDE, damaged, mismatch, missing, number, sizes, tensor};
use super::pieces::{Piece, assemble};
use super::root::{Path, Root};

const METADATA: &str = ".metadata";
const DATA_ENDING: &str = ".distcp";
const DESCRIPTIONS: &str = "state_dict_metadata";
const PATHS: &str = "planner_data";
const PLACES: &str = "storage_data";
/// The tables grow with the ranks, so they get a pickle's limits once for every so many.
const RANKS_FOR_EACH_LIMIT: usize = 32;
/// The chunks whose headers are read side by side.
const BATCH: usize = 1024;

/// What the tables say of one name.
struct Item {
    path: Path,
    /// `None` for a value that is no tensor.
    shape: Option<Vec<usize>>,
    chunks: Vec<Chunk>,
    /// Those that the tables being read list, sorted by their offsets.
    listed: Vec<Listed>,
}

/// A chunk's offsets, and its shape until it is found a place.
type Listed = (Box<[usize]>, Option<Box<[usize]>>);

struct Chunk {
    offsets: Box<[usize]>,
    shape: Box<[usize]>,
    file: Arc<str>,
    start: u64,
    len: u64,
}

/// What has been read of the tables.
#[derive(Default)]
struct Tables {
    items: IndexMap<String, Item>,
    /// Each data file's name, to be shared among its chunks.
    files: HashSet<Arc<str>>,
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
    let items = read_tables(files)?;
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
    let sources = open_data(files, &chunks)?;
    let mut pieces = read_chunks(files, &chunks, &sources)?.into_iter();

    let mut joined = Joined::default();
    for (name, shape, chunks) in taken {
        let blame = |error: Error| error.in_tensor(&name);
        let own: Result<Vec<Piece>> = pieces.by_ref().take(chunks.len()).collect();
        let own = own.map_err(blame)?;
        let dtype = own.first().map_or(DType::F32, |piece| piece.tensor.dtype());
        joined.insert(&name, assemble(dtype, shape, own).map_err(blame)?)?;
    }
    let variant = format!("distributed checkpoint, {}", text::count(sources.len(), "file"));
    Ok(Some(root.into_checkpoint(variant, joined)))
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

fn read_tables(files: &mut RankFiles<'_>) -> Result<IndexMap<String, Item>> {
    let (mut tables, limits) = (Tables::default(), limits_for_tables(files));
    for name in metadata_files(files)? {
        let source = files.open(&name)?;
        let names = [DESCRIPTIONS, PATHS, PLACES];
        let mut add = |table: &str, key: &Plain, value: &Plain| match table {
            DESCRIPTIONS => tables.add_description(key, value),
            PATHS => tables.add_path(key, value),
            _ => tables.add_place(key, value),
        };
        files.add_callables((files.readers.tables)(source.clone(), &limits, &names, &mut add)?);
        if tables.files.is_empty() && name == METADATA {
            return Err(damaged(PLACES).in_file(source.name()));
        }
        // A rank's own table can list chunks that it left for another rank to write.
        for item in tables.items.values_mut() {
            item.listed = Vec::new();
        }
    }
    Ok(tables.items)
}

fn limits_for_tables(files: &RankFiles<'_>) -> Limits {
    let ranks: HashSet<usize> = files.names.iter().filter_map(|name| data_rank(name)).collect();
    let times = ranks.len().div_ceil(RANKS_FOR_EACH_LIMIT).max(1) as u64;
    let mut limits = files.limits().clone();
    for limit in [Limit::PickleValues, Limit::References] {
        let most = limits.get(limit).saturating_mul(times);
        limits = limits.with(limit, most);
    }
    limits
}

impl Tables {
    fn add_description(&mut self, name: &Plain, description: &Plain) -> Result<()> {
        let name = name.as_str().ok_or_else(|| damaged(DESCRIPTIONS))?;
        let blame = |error: Error| error.in_tensor(name);
        let is_bytes =
            description.as_object().is_some_and(|it| it.class.ends_with(".BytesStorageMetadata"));
        let shape = if is_bytes { None } else { Some(sizes(description, "size").map_err(blame)?) };
        let item = self.items.entry(name.to_owned()).or_insert_with(|| Item {
            path: vec![name.to_owned()],
            shape: shape.clone(),
            chunks: Vec::new(),
            listed: Vec::new(),
        });
        if item.shape != shape {
            return Err(blame(mismatch("the ranks disagree on its shape")));
        }
        let is_empty = shape.is_some_and(|whole| whole.contains(&0));
        for chunk in description.get("chunks").map(Plain::items).unwrap_or_default() {
            let offsets = sizes(chunk, "offsets").map_err(blame)?;
            let shape = sizes(chunk, "sizes").map_err(blame)?;
            // An empty chunk can share its offsets, and so its place in the table, with another.
            if is_empty || !shape.contains(&0) {
                item.listed.push((offsets.into(), Some(shape.into())));
            }
        }
        item.listed.sort();
        item.listed.dedup();
        item.listed.shrink_to_fit();
        Ok(())
    }

    fn add_path(&mut self, name: &Plain, keys: &Plain) -> Result<()> {
        let path: Option<Path> = keys.items().iter().map(Plain::as_key).collect();
        if let Some(item) = name.as_str().and_then(|name| self.items.get_mut(name))
            && let Some(path) = path.filter(|path| !path.is_empty())
        {
            item.path = path;
        }
        Ok(())
    }

    fn add_place(&mut self, index: &Plain, place: &Plain) -> Result<()> {
        let name = index.get("fqn").and_then(Plain::as_str).ok_or_else(|| damaged("fqn"))?;
        let (file, start, len) = locate(place).map_err(|error| error.in_tensor(name))?;
        let file = self.files.get(file).cloned().unwrap_or_else(|| file.into());
        self.files.insert(file.clone());

        let offsets = index.get("offset").and_then(Plain::as_sizes);
        if let (Some(item), Some(offsets)) = (self.items.get_mut(name), offsets)
            && let Ok(at) = item.listed.binary_search_by(|(listed, _)| (**listed).cmp(&offsets))
            && let Some(shape) = item.listed[at].1.take()
        {
            if item.chunks.is_empty() {
                item.chunks.reserve_exact(item.listed.len());
            }
            item.chunks.push(Chunk { offsets: offsets.into(), shape, file, start, len });
        }
        Ok(())
    }
}

/// A chunk's file, and its start and length there.
fn locate(place: &Plain) -> Result<(&str, u64, u64)> {
    if let Some(transforms) = place.get("transform_descriptors")
        && !transforms.items().is_empty()
    {
        let names = text::list(transforms.items().iter().filter_map(Plain::as_str));
        return Err(Error::unsupported(format!("it was saved through an extension: {names}"))
            .with_help("load the checkpoint in torch, and save it again without extensions"));
    }
    let int = |key| place.get(key).and_then(Plain::as_int).ok_or_else(|| damaged(key));
    let file = place.get("relative_path").and_then(Plain::as_str);
    Ok((file.ok_or_else(|| damaged("relative_path"))?, int("offset")?, int("length")?))
}

type Sources<'a> = HashMap<&'a str, Arc<dyn Source>>;

/// Opens the chunks' files, once it is clear that they are there and can hold them.
fn open_data<'a>(files: &mut RankFiles<'_>, chunks: &[&'a Chunk]) -> Result<Sources<'a>> {
    let needed: BTreeSet<&str> = chunks.iter().map(|chunk| &*chunk.file).collect();
    let absent: Vec<&&str> = needed.iter().filter(|name| !files.has(name)).collect();
    if let Some(first) = absent.first() {
        let who = data_rank(first).map_or("a rank".into(), |rank| format!("rank {rank}"));
        return Err(missing(format!("{who} is missing: there is no {}", text::list(absent))));
    }

    // Chunks that overlap could have one large pickle parsed over and over.
    let mut sorted = chunks.to_vec();
    sorted.sort_by_key(|chunk| (&chunk.file, chunk.start));
    for pair in sorted.windows(2) {
        if pair[0].file == pair[1].file && pair[0].len > pair[1].start - pair[0].start {
            return Err(Error::malformed(format!("two chunks overlap in {}", pair[0].file)));
        }
    }
    files.will_open(&Vec::from_iter(needed.iter().map(|&name| name.to_owned())));
    needed.into_iter().map(|name| Ok((name, files.open(name)?))).collect()
}

/// The chunks' pieces, up to the first that is damaged, whose tensor only the caller can name.
fn read_chunks(
    files: &mut RankFiles<'_>,
    chunks: &[&Chunk],
    sources: &Sources<'_>,
) -> Result<Vec<Result<Piece>>> {
    let is_local = sources.values().any(|source| source.as_file().is_some());
    let workers = Workers::new().threads(if is_local { 0 } else { SIDE_BY_SIDE });
    let (read, limits) = (files.readers.plain, files.limits());
    let mut pieces = Vec::with_capacity(chunks.len());
    for batch in chunks.chunks(BATCH) {
        let stored = workers.map(batch, |chunk| {
            let range = chunk.start..chunk.start.saturating_add(chunk.len);
            Ok(read(sources[&*chunk.file].clone(), range, limits))
        })?;
        for (chunk, file) in batch.iter().zip(stored) {
            let piece = file.and_then(|file| piece_of(chunk, &files.take_tree(file)));
            pieces.push(piece.map_err(|error| error.in_file(sources[&*chunk.file].name())));
            if let [.., Err(_)] = pieces[..] {
                return Ok(pieces);
            }
        }
    }
    Ok(pieces)
}

fn piece_of(chunk: &Chunk, stored: &Plain) -> Result<Piece> {
    let tensor = tensor(Some(stored), "chunk")?;
    if *tensor.shape() != *chunk.shape {
        let (found, stated) = (tensor.shape(), &chunk.shape);
        return Err(mismatch(format!("a chunk is {found:?}, where `.metadata` says {stated:?}")));
    }
    Ok(Piece { offsets: chunk.offsets.to_vec(), tensor })
}

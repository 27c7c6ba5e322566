//! Joining the files that a trainer's ranks leave behind into one lazy model.
//!
//! Each convention is a module with a `join` function, which knows the folder by its files' names:
//!
//! | Module | Files | Where a piece belongs is told by |
//! |---|---|---|
//! | `zero` | DeepSpeed's `*_optim_states.pt` | The order and shapes of the parameters |
//! | `dcp` | `torch.distributed.checkpoint`'s `.distcp` | The table in `.metadata` |
//! | `dcp_safetensors` | The same, as `shard-N-model-….safetensors` | Each file's metadata |
//! | `meta` | Meta's `consolidated.NN.pth` | The tensor's name |
//! | `torchtune` | `hf_model_PART_EPOCH.pt` | Nothing: each tensor is whole |
//! | `per_rank` | A state dict from each rank | The `DTensor` or `ShardedTensor` itself |
//!
//! All of them read their files through functions that the caller gives, and build each tensor from
//! slices and concatenations of the stored ones. Sizes are checked to add up, so that a lost or stale
//! file is an error and never a smaller model. Where the files state no sizes, `config` has the
//! model's config do so. `alone` is for a file that was read without the others.

mod alone;
mod config;
mod copies;
mod dcp;
mod dcp_safetensors;
mod distributed;
mod folder;
mod meta;
mod per_rank;
mod pieces;
mod root;
mod torchtune;
mod wrappers;
mod zero;

use std::ops::Range;
use std::sync::Arc;

use tensorferry_store::{
    Callable, Checkpoint, Folder, Limits, Notice, PlainFile, ReadOptions, Result, Source,
    VisitEntry,
};

pub use self::alone::{not_gathered, rank_alone};
pub use self::copies::are_copies;
use self::folder::RankFiles;
pub use self::wrappers::keep_adapter;

/// How the ranks' files are read.
#[derive(Clone, Copy, Debug)]
pub struct Readers {
    /// Reads the pickled file that lies in a range of a source.
    pub plain: ReadPlain,
    /// Visits the entries of the named dicts of a pickled object, one at a time.
    pub tables: ReadTables,
    /// Reads a checkpoint in any format.
    pub checkpoint: fn(Arc<dyn Source>, &ReadOptions) -> Result<Checkpoint>,
}

type ReadPlain = fn(Arc<dyn Source>, Range<u64>, &Limits) -> Result<PlainFile>;
type ReadTables =
    fn(Arc<dyn Source>, &Limits, &[&str], &mut VisitEntry<'_>) -> Result<Vec<Callable>>;
type Join = fn(&mut RankFiles<'_>) -> Result<Option<Checkpoint>>;

const CONVENTIONS: [Join; 6] =
    [zero::join, dcp::join, dcp_safetensors::join, meta::join, torchtune::join, per_rank::join];

/// Where accelerate and torchtitan put a distributed checkpoint, in a trainer's folder.
const NESTED_FOLDERS: [&str; 2] = ["pytorch_model_fsdp_0", "sharded"];

/// The model in the files directly in `folder`, if they are a trainer's shards.
///
/// The checkpoint's `format` is empty if it was made of pickles, for the caller to fill in.
pub fn open(
    folder: &dyn Folder,
    options: &ReadOptions,
    readers: Readers,
) -> Result<Option<Checkpoint>> {
    join(RankFiles::new(folder, "", options, readers)?)
}

/// Like [`open`], if the file `name` stands for all the shards beside it: a distributed checkpoint's
/// table, or the first part of one of torchtune's epochs.
pub fn open_named(
    folder: &dyn Folder,
    name: &str,
    options: &ReadOptions,
    readers: Readers,
) -> Result<Option<Checkpoint>> {
    let epoch = torchtune::epoch_begun_by(name);
    if epoch.is_none() && !dcp::is_metadata(name) {
        return Ok(None);
    }
    let mut files = RankFiles::new(folder, "", options, readers)?;
    if let Some(epoch) = epoch {
        files.names.retain(|name| torchtune::part_and_epoch(name).is_some_and(|it| it.1 == epoch));
    }
    join(files)
}

/// Like [`open`], for a folder in which a trainer keeps its shards one level down.
pub fn open_nested(
    folder: &dyn Folder,
    options: &ReadOptions,
    readers: Readers,
) -> Result<Option<Checkpoint>> {
    let step = zero::step_folder(folder, &options.limits)?;
    for under in step.as_deref().into_iter().chain(NESTED_FOLDERS) {
        if let Some(mut checkpoint) = join(RankFiles::new(folder, under, options, readers)?)? {
            let notice = Notice::note(format!("read the checkpoint in {under}"));
            checkpoint.notices.insert(0, notice.with_code("checkpoint-folder"));
            return Ok(Some(checkpoint));
        }
    }
    Ok(None)
}

/// The path of the one file with all the weights, in a folder that DeepSpeed saved without ZeRO.
pub fn nested_model_file(folder: &dyn Folder, limits: &Limits) -> Result<Option<String>> {
    Ok(zero::step_folder(folder, limits)?.map(|step| format!("{step}/{}", zero::WHOLE_MODEL)))
}

/// Whether a file of this name may be one of a trainer's shards.
pub fn is_shard(name: &str) -> bool {
    zero::is_part(name)
        || dcp::is_part(name)
        || dcp_safetensors::is_part(name)
        || meta::rank_of(name).is_some()
        || torchtune::part_and_epoch(name).is_some()
        || per_rank::is_part(name)
}

fn join(mut files: RankFiles<'_>) -> Result<Option<Checkpoint>> {
    let folder = files.name();
    for convention in CONVENTIONS {
        if let Some(checkpoint) = convention(&mut files).map_err(|error| error.in_file(&folder))? {
            return files.finish(checkpoint).map(Some).map_err(|error| error.in_file(&folder));
        }
    }
    Ok(None)
}

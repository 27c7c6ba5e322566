//! Joining the files that a trainer's ranks leave behind into one lazy model.
//!
//! Each convention is a module with a `join` function, which knows the folder by its files' names:
//!
//! | Module | Files | Where a piece belongs is told by |
//! |---|---|---|
//! | `zero` | DeepSpeed's `*_optim_states.pt` | The order and shapes of the parameters |
//! | `dcp` | `torch.distributed.checkpoint`'s `.distcp` | The table in `.metadata` |
//! | `meta` | Meta's `consolidated.NN.pth` | The tensor's name |
//! | `per_rank` | A state dict from each rank | The `DTensor` or `ShardedTensor` itself |
//!
//! All of them read their files as trees of plain data, through a function that the caller gives,
//! and build each tensor from slices and concatenations of the stored ones. Sizes are checked to
//! add up, so that a lost or stale file is an error and never a smaller model.

mod dcp;
mod distributed;
mod folder;
mod meta;
mod per_rank;
mod pieces;
mod root;
mod zero;

use std::ops::Range;
use std::sync::Arc;

use tensorferry_store::{
    Checkpoint, Folder, Limits, Notice, PlainFile, ReadOptions, Result, Source,
};

use self::folder::RankFiles;

/// Reads the pickled file that lies in a range of a source.
pub type ReadFile = fn(Arc<dyn Source>, Range<u64>, &Limits) -> Result<PlainFile>;

type Join = fn(&mut RankFiles<'_>) -> Result<Option<Checkpoint>>;

const CONVENTIONS: [Join; 4] = [zero::join, dcp::join, meta::join, per_rank::join];

/// Where accelerate puts a distributed checkpoint, in a trainer's folder.
const ACCELERATE_FOLDER: &str = "pytorch_model_fsdp_0";

/// The model in the files directly in `folder`, if they are a trainer's shards.
///
/// The checkpoint's `format` is empty, for the caller to fill in.
pub fn open(
    folder: &dyn Folder,
    options: &ReadOptions,
    read: ReadFile,
) -> Result<Option<Checkpoint>> {
    join(RankFiles::new(folder, "", options, read)?)
}

/// Like [`open`], for a folder in which a trainer keeps its shards one level down.
pub fn open_nested(
    folder: &dyn Folder,
    options: &ReadOptions,
    read: ReadFile,
) -> Result<Option<Checkpoint>> {
    let step = zero::step_folder(folder, &options.limits)?;
    let under = step.as_deref().unwrap_or(ACCELERATE_FOLDER);
    let Some(mut checkpoint) = join(RankFiles::new(folder, under, options, read)?)? else {
        return Ok(None);
    };
    let notice = Notice::note(format!("read the checkpoint in {under}"));
    checkpoint.notices.insert(0, notice.with_code("checkpoint-folder"));
    Ok(Some(checkpoint))
}

/// The path of the one file with all the weights, in a folder that DeepSpeed saved without ZeRO.
pub fn nested_model_file(folder: &dyn Folder, limits: &Limits) -> Result<Option<String>> {
    Ok(zero::step_folder(folder, limits)?.map(|step| format!("{step}/{}", zero::WHOLE_MODEL)))
}

fn join(mut files: RankFiles<'_>) -> Result<Option<Checkpoint>> {
    for convention in CONVENTIONS {
        match convention(&mut files) {
            Ok(None) => {}
            Ok(Some(checkpoint)) => return files.finish(checkpoint).map(Some),
            Err(error) => return Err(error.in_file(files.name())),
        }
    }
    Ok(None)
}

/// Whether a file of this name is the table of its folder's shards, and stands for all of them.
pub fn is_index(name: &str) -> bool {
    dcp::is_metadata(name)
}

/// A warning, if the file `name` in `folder`, which was read alone, is only one rank's.
pub fn rank_alone(
    folder: &dyn Folder,
    name: &str,
    checkpoint: &Checkpoint,
    limits: &Limits,
) -> Option<Notice> {
    const CODE: &str = "rank-alone";
    if checkpoint.notices.iter().any(|notice| notice.code() == CODE) {
        return None;
    }
    // The user named one file, so neighbours that cannot be read are no reason to fail.
    let siblings = || folder.list("").unwrap_or_default();
    let what = if zero::is_one_rank(name, siblings)
        || dcp::is_part(name)
        || meta::is_one_rank(folder, name, checkpoint, limits)
    {
        "holds only one rank's part of the model"
    } else if per_rank::is_one_rank(name, siblings) {
        "is one of several ranks' files, and may hold only a part of the model"
    } else {
        return None;
    };
    let message = format!("{name} {what}; give its folder for the whole model");
    Some(Notice::warning(message).with_code(CODE))
}

//! Saying when a file that was read by itself is only a part of a model.

use tensorferry_steps::join;
use tensorferry_store::{Folder, ReadOptions, shards};

use super::training::READERS;
use crate::{Checkpoint, Format, Notice};

/// Marks the checkpoint as incomplete, if the file `name` in `folder` is one shard or one rank's.
pub(super) fn mark(
    checkpoint: &mut Checkpoint,
    folder: &dyn Folder,
    name: &str,
    options: &ReadOptions,
) {
    if checkpoint.format.parse().is_ok_and(Format::splits_itself) {
        return;
    }
    let notice = join::rank_alone(folder, name, checkpoint, options, READERS).or_else(|| {
        let share = numbered_share(name).or_else(|| indexed_share(folder, name, options))?;
        let message = format!("{name} is only {share}; give the folder that has them all");
        Some(Notice::incomplete(message).with_code("one-shard"))
    });
    checkpoint.notices.extend(notice);
}

/// Publishers pad the numbers to any width, and some count from 0.
fn numbered_share(name: &str) -> Option<String> {
    let is_other = |c: char| !c.is_ascii_digit();
    let (before, after) = name.rsplit_once("-of-")?;
    let part: u64 = before.rsplit(is_other).next()?.parse().ok()?;
    let count: u64 = after.split(is_other).next()?.parse().ok()?;
    let is_whole = count == 0 || (part, count) == (1, 1);
    if is_whole || part > count { None } else { Some(format!("part {part} of {count}")) }
}

/// The user named one file, so an index that cannot be read is no reason to fail.
fn indexed_share(folder: &dyn Folder, name: &str, options: &ReadOptions) -> Option<String> {
    let mut indexes = folder.list("").ok()?;
    indexes.retain(|index| index.ends_with(".index.json"));
    indexes.iter().find_map(|index| {
        let files = shards::files_in_index(&*folder.require(index).ok()?, &options.limits).ok()?;
        if files.len() < 2 || !files.contains(name) {
            return None;
        }
        Some(format!("one of the {} shards in {index}", files.len()))
    })
}

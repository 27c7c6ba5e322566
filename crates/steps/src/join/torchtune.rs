//! torchtune's `hf_model_PART_EPOCH.pt`: a transformers model in several files, with no index.
//!
//! Parts count from 1, and nothing says how many there are. One folder may hold every epoch.

use std::collections::BTreeSet;

use tensorferry_store::{Checkpoint, Error, Result, shards, text};

use super::config::Config;
use super::folder::{RankFiles, number};

pub(super) fn part_and_epoch(name: &str) -> Option<(usize, usize)> {
    let (part, epoch) = name.strip_prefix("hf_model_")?.strip_suffix(".pt")?.split_once('_')?;
    let found = (number(part)?, number(epoch)?);
    Some(found).filter(|&(part, epoch)| part > 0 && name_of(part, epoch) == name)
}

/// The epoch, if `name` is that of its first part.
pub(super) fn epoch_begun_by(name: &str) -> Option<usize> {
    if let (1, epoch) = part_and_epoch(name)? { Some(epoch) } else { None }
}

fn name_of(part: usize, epoch: usize) -> String {
    format!("hf_model_{part:04}_{epoch}.pt")
}

pub(super) fn join(files: &mut RankFiles<'_>) -> Result<Option<Checkpoint>> {
    let found: Vec<_> = files.names.iter().filter_map(|name| part_and_epoch(name)).collect();
    let Some(&(count, epoch)) = found.iter().max() else { return Ok(None) };
    let epochs: BTreeSet<usize> = found.iter().map(|&(_, epoch)| epoch).collect();
    if epochs.len() > 1 {
        let firsts = text::list(epochs.iter().map(|&epoch| name_of(1, epoch)));
        return Err(Error::invalid(format!("the folder has {} epochs", epochs.len()))
            .with_help(format!("name the first part of the one that you mean: {firsts}")));
    }
    let names = files.require_ranks(count, |index| name_of(index + 1, epoch))?;
    let limits = files.limits();
    let mut whole = shards::join(names.iter().map(|name| files.read_checkpoint(name)), limits)?;
    whole.variant = format!("torchtune's epoch {epoch}, {}", text::count(count, "part"));
    whole.notices.extend(Config::read(files.folder, limits).lost_end(&whole.tensors));
    Ok(Some(whole))
}

//! A state dict from each rank, as FSDP, verl and accelerate save them with `torch.save`.
//!
//! The files' names differ only in a number. They are a trainer's shards only if they hold
//! distributed tensors: plain ones do not say whether they are parts, copies, or other epochs.

use std::collections::{BTreeMap, BTreeSet};

use indexmap::IndexMap;
use indexmap::map::Entry;
use tensorferry_store::{Checkpoint, Error, Limits, Plain, Result, Tensor, shards, text};

use super::copies::{Joined, first_copy};
use super::distributed::{Distributed, is_distributed};
use super::folder::{RankFiles, mismatch, number, tensor};
use super::root::{Path, Root, leaves};

const ENDINGS: [&str; 4] = [".pt", ".pth", ".bin", ".ckpt"];
/// Words in the names of what each rank saves beside its weights.
const TRAINING_STATE: [&str; 5] = ["optim", "extra_state", "rng", "scheduler", "dataloader"];
/// The keys under which a trainer says how far it has come.
const PROGRESS: [&str; 5] = ["step", "global_step", "global_steps", "iteration", "epoch"];

/// The text around the rank in a file's name.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Pattern<'a> {
    before: &'a str,
    after: &'a str,
}

/// The files that have one pattern.
#[derive(Default)]
struct Series {
    ranks: BTreeSet<usize>,
    /// The fewest digits that a rank is written with.
    width: usize,
}

/// What the ranks have of one tensor.
enum Parts {
    Copies(Vec<Tensor>),
    Distributed(Distributed),
}

impl<'a> Pattern<'a> {
    /// The pattern and the rank's digits: those after the word `rank`, or else the last.
    fn of(name: &'a str) -> Option<(Self, &'a str)> {
        let is_digit = |c: char| c.is_ascii_digit();
        if !ENDINGS.iter().any(|end| name.ends_with(end)) || shards::parse_part_name(name).is_some()
        {
            return None;
        }
        let start = match name.rsplit_once("rank") {
            Some((_, rest)) => name.len() - rest.trim_start_matches(['_', '-', '.']).len(),
            None => name[..=name.rfind(is_digit)?].trim_end_matches(is_digit).len(),
        };
        let (before, rest) = name.split_at(start);
        let (digits, after) = rest.split_at(rest.find(|c| !is_digit(c))?);
        number(digits)?;
        Some((Self { before, after }, digits))
    }

    fn says_rank(&self) -> bool {
        self.before.contains("rank")
    }

    /// The number of ranks, if the name states it.
    fn world(&self) -> Option<usize> {
        let rest = match self.before.split_once("world_size_") {
            Some((_, rest)) => rest,
            None => self.after.get(1..)?.strip_prefix("of")?.get(1..)?,
        };
        number(rest.split(|c: char| !c.is_ascii_digit()).next()?)
    }
}

pub(super) fn is_part(name: &str) -> bool {
    Pattern::of(name).is_some_and(|(pattern, _)| pattern.says_rank())
}

/// Another rank's file, if `name` is of one of several. Ranks count from 0, unlike an adapter's.
pub(super) fn fellow_of(name: &str, siblings: impl Fn() -> Vec<String>) -> Option<String> {
    let (pattern, _) = Pattern::of(name).filter(|(pattern, _)| pattern.says_rank())?;
    let mut fellows = siblings();
    fellows.retain(|other| Pattern::of(other).is_some_and(|(it, _)| it == pattern));
    let is_first = |other: &String| Pattern::of(other).and_then(|it| number(it.1)) == Some(0);
    if !fellows.iter().any(is_first) {
        return None;
    }
    fellows.into_iter().find(|other| other != name)
}

/// The one series of files that can be the weights.
fn find_series(names: &[String]) -> Option<(Pattern<'_>, Series)> {
    let mut found: BTreeMap<Pattern<'_>, Series> = BTreeMap::new();
    for name in names {
        if let Some((pattern, digits)) = Pattern::of(name)
            && !TRAINING_STATE.iter().any(|word| name.contains(word))
        {
            let series = found.entry(pattern).or_default();
            let is_first = series.ranks.is_empty();
            series.width = if is_first { digits.len() } else { series.width.min(digits.len()) };
            series.ranks.extend(number(digits));
        }
    }
    found.retain(|pattern, series| pattern.says_rank() || series.ranks.contains(&0));
    if found.len() > 1 {
        found.retain(|pattern, _| pattern.before.contains("model"));
    }
    if found.len() == 1 { found.pop_first() } else { None }
}

pub(super) fn join(files: &mut RankFiles<'_>) -> Result<Option<Checkpoint>> {
    let names = files.names.clone();
    let Some((pattern, Series { ranks, width })) = find_series(&names) else { return Ok(None) };
    let (Some(&first), Some(&last)) = (ranks.first(), ranks.last()) else { return Ok(None) };
    let name_of = |rank: usize| format!("{}{rank:0width$}{}", pattern.before, pattern.after);
    let (limits, wanted) = (files.limits(), files.options.root.as_deref());

    let mut root = match files.read(&name_of(first), |tree| choose_root(tree, wanted, limits)) {
        Ok(Some(root)) => root,
        Err(error) if pattern.says_rank() && ranks.len() > 1 => return Err(error),
        // Whatever the file is, the reader of single files knows better what to say.
        _ => return Ok(None),
    };
    let count = last.saturating_add(1);
    if let Some(world) = pattern.world().filter(|&world| world < count) {
        return Err(mismatch(format!("there is a {}, but only {world} ranks", name_of(last))));
    }
    let (mut parts, mut world) = (IndexMap::new(), pattern.world().unwrap_or(count));
    let mut progress = BTreeMap::new();
    for name in files.require_ranks(world, name_of)? {
        let needed = files.read(&name, |tree| {
            check_progress(tree, &mut progress)?;
            gather(tree, &mut root, &mut parts, limits)
        })?;
        world = world.max(needed);
    }
    // When the last ranks are lost, only the tensors may show it.
    files.require_ranks(world, name_of)?;

    let mut joined = Joined::default();
    for (name, parts) in parts {
        let whole = match parts {
            Parts::Copies(copies) => first_copy(&copies),
            Parts::Distributed(distributed) => distributed.join(),
        };
        joined.insert(&name, whole.map_err(|error| error.in_tensor(&name))?)?;
    }
    let variant = format!("distributed tensors, {}", text::count(world, "rank"));
    Ok(Some(root.into_checkpoint(variant, joined)))
}

/// Fails if the file is of another step than those before it, whose counters are in `known`.
fn check_progress(tree: &Plain, known: &mut BTreeMap<&str, i64>) -> Result<()> {
    for key in PROGRESS {
        let Some(own) = tree.get(key).and_then(Plain::as_int) else { continue };
        let first = *known.entry(key).or_insert(own);
        if own != first {
            return Err(mismatch(format!("its `{key}` is {own}, and the first rank's is {first}")));
        }
    }
    Ok(())
}

/// The root, if the file holds distributed tensors.
fn choose_root(tree: &Plain, wanted: Option<&str>, limits: &Limits) -> Result<Option<Root>> {
    let mut found = leaves(tree, limits)?;
    if !found.iter().any(|(_, value)| is_distributed(value)) {
        return Ok(None);
    }
    found.retain(|(_, value)| value.as_tensor().is_some() || is_distributed(value));
    let paths: Vec<&Path> = found.iter().map(|(path, _)| path).collect();
    Root::choose(wanted, &paths).map(Some)
}

/// Adds one rank's tensors to `parts`, and returns how many ranks they show there to be.
fn gather(
    tree: &Plain,
    root: &mut Root,
    parts: &mut IndexMap<String, Parts>,
    limits: &Limits,
) -> Result<usize> {
    let (mut world, mut seen) = (0, BTreeSet::new());
    for (path, value) in leaves(tree, limits)? {
        let is_tensor = matches!(value, Plain::Tensor(_) | Plain::Array(_) | Plain::Unread(_));
        if !is_tensor && !is_distributed(value) {
            root.pass_value(&path);
            continue;
        }
        let Some(name) = root.take_tensor(&path) else { continue };
        let blame = |error: Error| error.in_tensor(&name);
        if !seen.insert(name.clone()) {
            return Err(blame(Error::malformed("duplicate name: two tensors have it")));
        }
        let part = match Distributed::read(value).map_err(blame)? {
            Some(distributed) => {
                world = world.max(distributed.world);
                Parts::Distributed(distributed)
            }
            None => Parts::Copies(vec![tensor(Some(value), &name)?]),
        };
        match parts.entry(name.clone()) {
            Entry::Vacant(first) => _ = first.insert(part),
            Entry::Occupied(mut known) => known.get_mut().add(part).map_err(blame)?,
        }
    }
    Ok(world)
}

impl Parts {
    fn add(&mut self, other: Self) -> Result<()> {
        match (self, other) {
            (Self::Copies(copies), Self::Copies(more)) => copies.extend(more),
            (Self::Distributed(known), Self::Distributed(more)) => known.add(more)?,
            _ => return Err(mismatch("it is distributed on some ranks, and not on others")),
        }
        Ok(())
    }
}

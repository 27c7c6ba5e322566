//! Reading the parts of a split set as one checkpoint.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use tensorferry_store::{
    Checkpoint, Error, Folder, Metadata, Notice, ReadOptions, Result, Source, TensorStore, shards,
    text,
};

use crate::decode::Budget;
use crate::{read, spec};

/// What a part's `split.*` keys say.
#[derive(Clone, Copy, PartialEq)]
struct Part {
    index: usize,
    count: usize,
    /// In the whole set.
    tensors: usize,
}

/// Reads `source`, and the rest of its set if it is a first part whose folder and name are given.
pub(crate) fn read_set(
    source: &Arc<dyn Source>,
    place: Option<(&dyn Folder, &str)>,
    options: &ReadOptions,
) -> Result<Checkpoint> {
    options.require_no_root()?;
    let mut budget = Budget { limits: &options.limits, bytes: 0, tensors: 0 };
    let (mut set, part) = read_part(source, &mut budget)?;
    let Some(first) = part else { return Ok(set) };
    let (folder, whole) = find_set(first, place)?;

    // The count is the file's word, so it must not size an allocation.
    let name = |index| shards::part_name(&whole, index, first.count);
    let names: Vec<String> = (1..first.count).take(1000).map(name).collect();
    folder.will_open(&Vec::from_iter(names.iter().map(String::as_str)));

    let mut ignored = BTreeSet::new();
    for index in 1..first.count {
        let source = folder.require(&name(index))?;
        append(&mut set, &source, Part { index, ..first }, &mut budget, &mut ignored)
            .map_err(|error| error.in_file(source.name()))?;
    }
    if set.tensors.len() != first.tensors {
        let found = text::count(set.tensors.len(), "tensor");
        return Err(mixed(format!("the parts hold {found}, but the set has {}", first.tensors)));
    }
    if !ignored.is_empty() {
        let keys = text::list(ignored);
        set.notices.push(
            Notice::warning(format!("left out metadata that only later parts have: {keys}"))
                .with_code("metadata-left-out"),
        );
    }
    set.variant += &format!(", {} parts", first.count);
    Ok(set)
}

/// The folder to look in, and the name that the set would have as one file.
fn find_set<'a>(
    part: Part,
    place: Option<(&'a dyn Folder, &str)>,
) -> Result<(&'a dyn Folder, String)> {
    let Part { index, count, .. } = part;
    let whole =
        place.and_then(|(_, name)| shards::parse_part_name(name)).filter(|name| name.2 == count);
    let first_name =
        shards::part_name(whole.as_ref().map_or("NAME.gguf", |name| &name.0), 0, count);
    let help = match (place, whole) {
        (Some((folder, _)), Some((whole, 0, _))) if index == 0 => return Ok((folder, whole)),
        _ if index > 0 => format!("open the first part, `{first_name}`, which stands for the set"),
        (Some(_), _) => {
            format!("the other parts are found by name, so call it `{first_name}` again")
        }
        (None, _) => "read it with `open` or `read_in`, which find the other parts".to_owned(),
    };
    Err(Error::invalid(format!("it is only part {} of a model split in {count}", index + 1))
        .with_help(help))
}

fn append(
    set: &mut Checkpoint,
    source: &Arc<dyn Source>,
    expected: Part,
    budget: &mut Budget,
    ignored: &mut BTreeSet<String>,
) -> Result<()> {
    let (file, part) = read_part(source, budget)?;
    if part != Some(expected) {
        let found = part.map_or("a whole model".to_owned(), |part| part.to_string());
        return Err(mixed(format!("it is {found}, where {expected} is needed")));
    }
    for (key, value) in file.metadata().iter() {
        if key != spec::ALIGNMENT && set.metadata().get(key) != Some(value) {
            ignored.insert(key.to_owned());
        }
    }
    file.tensors.iter().try_for_each(|(name, tensor)| set.tensors.insert(name, tensor.clone()))?;
    set.notices.extend(file.notices);
    Ok(())
}

/// Reads one file, and takes its `split.*` keys out of the metadata.
fn read_part(source: &Arc<dyn Source>, budget: &mut Budget) -> Result<(Checkpoint, Option<Part>)> {
    let mut file = read::file(source, budget)?;
    let part = Part::from_metadata(file.metadata())?;
    let mut removed = spec::SPLIT_KEYS.to_vec();
    removed.retain(|key| file.tensors.metadata_mut().remove(key).is_some());
    if part.is_none() && !removed.is_empty() {
        let keys = text::list(removed);
        file.notices.push(
            Notice::note(format!("left out {keys}, since the file is not split"))
                .with_code("split-keys-left-out"),
        );
    }
    Ok((file, part))
}

impl Part {
    fn from_metadata(metadata: &Metadata) -> Result<Option<Self>> {
        let number = |key| {
            let number = metadata.get(key).and_then(|value| value.as_integer::<usize>());
            number.ok_or_else(|| Error::malformed(format!("`{key}` is missing or is not a count")))
        };
        // `llama-gguf-split --merge` leaves the keys behind, with a count of 0.
        if metadata.get(spec::SPLIT_COUNT).is_none() || number(spec::SPLIT_COUNT)? <= 1 {
            return Ok(None);
        }
        let (index, count) = (number(spec::SPLIT_INDEX)?, number(spec::SPLIT_COUNT)?);
        if index >= count {
            return Err(Error::malformed(format!(
                "`{}` is {index} in a set of {count}",
                spec::SPLIT_INDEX
            )));
        }
        Ok(Some(Self { index, count, tensors: number(spec::SPLIT_TENSORS)? }))
    }
}

impl fmt::Display for Part {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "part {} of {} of a set of {}",
            self.index + 1,
            self.count,
            text::count(self.tensors, "tensor")
        )
    }
}

fn mixed(message: String) -> Error {
    Error::malformed(message)
        .with_help("the parts may come from different sets; fetch them all again")
}

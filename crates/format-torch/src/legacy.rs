//! The format from before torch 1.6: five pickles (a magic number, a version, facts about the machine, the
//! object, and the keys of its storages), then each storage after its number of elements.
//!
//! The storages are little-endian whatever the facts say.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use tensorferry_pickle::Pickle;
use tensorferry_store::{Checkpoint, Error, Limits, Notice, ReadOptions, Result, Source, text};

use crate::dialect::{self, Storages};
use crate::extent::Extent;
use crate::storage::{Storage, StorageId};

const MAGIC: i128 = 0x1950_a86a_20f9_469c_fc6c;
const VERSION: i128 = 1001;

/// Whether `head` has the magic number, as any protocol spells it, or is a file cut inside it.
pub(crate) fn has_magic(head: &[u8]) -> bool {
    let binary = [&[0x8a, 10], &MAGIC.to_le_bytes()[..10]].concat();
    let begins = |rest: &[u8], magic: &[u8]| {
        rest.len() > 1 && magic.starts_with(&rest[..rest.len().min(magic.len())])
    };
    match head {
        [0x80, _, 0x95, _, _, _, _, _, _, _, _, rest @ ..] | [0x80, _, rest @ ..] => {
            begins(rest, &binary)
        }
        _ => begins(head, format!("L{MAGIC}").as_bytes()),
    }
}

pub(crate) fn read(file: &Arc<dyn Source>, options: &ReadOptions) -> Result<Checkpoint> {
    let (object, keys) = pickles(file, 0..file.size(), &options.limits)?;
    let (extents, end) = locate_storages(file, &object, &keys, file.size())?;
    let mut checkpoint = dialect::checkpoint(&**file, &object, Storages::ByKey(extents), options)?;
    checkpoint.variant = "non-zip".into();
    if end < file.size() {
        let rest = text::size(file.size() - end);
        checkpoint.notices.push(Notice::warning(format!("ignored {rest} after the last storage")));
    }
    Ok(checkpoint)
}

/// What `pickle.dump` writes. Each storage is inside the pickle; see [`read_storage`].
pub(crate) fn read_plain_pickle(
    file: &Arc<dyn Source>,
    options: &ReadOptions,
) -> Result<Checkpoint> {
    let pickle = Pickle::read(file.clone(), 0..file.size(), &options.limits)?;
    let mut checkpoint =
        dialect::checkpoint(&**file, &pickle, Storages::ByKey(HashMap::new()), options)?;
    checkpoint.variant = "plain pickle".into();
    checkpoint.notices.extend(pickle.trailing_notice());
    Ok(checkpoint)
}

/// The storage that is the object of the file in `range`.
pub(crate) fn read_storage(
    source: &Arc<dyn Source>,
    range: Range<u64>,
    limits: &Limits,
) -> Result<Option<Storage>> {
    let (object, keys) = pickles(source, range.clone(), limits)?;
    let (mut extents, _) = locate_storages(source, &object, &keys, range.end)?;
    let id = object.root().persistent_id().map(StorageId::parse).transpose()?.flatten();
    id.and_then(|id| Some(id.bind(extents.remove(id.key)?))).transpose()
}

/// The pickles of the object and of the keys.
fn pickles(
    source: &Arc<dyn Source>,
    mut range: Range<u64>,
    limits: &Limits,
) -> Result<(Pickle, Pickle)> {
    let mut next = || {
        Pickle::read(source.clone(), range.clone(), limits)
            .inspect(|pickle| range.start = pickle.end())
    };
    if next()?.root().as_int() != Some(MAGIC) {
        return Err(Error::malformed("torch's magic number is wrong"));
    }
    if next()?.root().as_int() != Some(VERSION) {
        return Err(Error::unsupported(format!(
            "the version of torch's non-zip format is not {VERSION}"
        )));
    }
    let _machine = next()?;
    Ok((next()?, next()?))
}

/// Each storage's bytes, and where the last ends. Their sizes are in the object's pickle.
fn locate_storages<'a>(
    source: &Arc<dyn Source>,
    object: &'a Pickle,
    keys: &Pickle,
    end: u64,
) -> Result<(HashMap<&'a str, Extent>, u64)> {
    let mut ids = HashMap::new();
    for id in object.persistent_ids() {
        if let Some(id) = StorageId::parse(id)? {
            ids.entry(id.key).or_insert(id);
        }
    }
    let (mut extents, mut position) = (HashMap::new(), keys.end());
    for key in keys.root().items() {
        let id = (key.as_str().and_then(|key| ids.remove(key))).ok_or_else(|| {
            Error::malformed(format!(
                "the storage {key:?} is listed twice, or nothing refers to it"
            ))
        })?;
        let (header, elements) = (position, id.elements);
        position = id.byte_len().saturating_add(header + 8);
        if position > end {
            return Err(Error::truncated(format_args!(
                "it has {end} bytes, but a storage ends at {position}"
            )));
        }
        let extent = Extent::behind_header(source, id.byte_len(), move |source| {
            let mut count = [0; 8];
            source.read_at(header, &mut count)?;
            match u64::from_le_bytes(count) {
                found if found == elements => Ok(header + 8),
                found => Err(Error::malformed(format!(
                    "a storage of {elements} elements is stored with {found}"
                ))),
            }
        })?;
        extents.insert(id.key, extent);
    }
    Ok((extents, position))
}

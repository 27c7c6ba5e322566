//! The format from before torch 1.6: five pickles (a magic number, a version, facts about the
//! machine, the object, and the keys of its storages), then each storage after its number of
//! elements.
//!
//! The storages are little-endian whatever the facts say.

use std::collections::HashMap;

use tensorferry_archive::{Extent, Room, behind_headers};
use tensorferry_pickle::Pickle;
use tensorferry_store::{Error, Limits, Result, Source};

use crate::storage::{Storage, StorageId};

const MAGIC: i128 = 0x1950_a86a_20f9_469c_fc6c;
const VERSION: i128 = 1001;
/// The bytes in front of each storage.
const COUNT_LEN: u64 = 8;

/// A file of this format.
pub(crate) struct Legacy {
    pub(crate) object: Pickle,
    pub(crate) storages: HashMap<String, Extent>,
    /// Where the last storage ends.
    pub(crate) end: u64,
}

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

impl Legacy {
    /// Reads the pickles, and works out where each storage lies.
    pub(crate) fn open(file: &Extent, limits: &Limits) -> Result<Self> {
        let mut rest = file.range();
        let mut next_pickle = || {
            let pickle = Pickle::read(file.source.clone(), rest.clone(), limits)?;
            rest.start = pickle.end();
            Ok::<_, Error>(pickle)
        };
        if next_pickle()?.root().as_int() != Some(MAGIC) {
            return Err(Error::malformed("torch's magic number is wrong"));
        }
        if next_pickle()?.root().as_int() != Some(VERSION) {
            let message = format!("the version of torch's non-zip format is not {VERSION}");
            return Err(Error::unsupported(message));
        }
        let _machine = next_pickle()?;
        let (object, keys) = (next_pickle()?, next_pickle()?);
        let (storages, end) = locate_storages(file, &object, &keys)?;
        Ok(Self { object, storages, end })
    }

    /// The object, if it is a storage.
    pub(crate) fn into_storage(mut self) -> Result<Option<Storage>> {
        let Some(id) = StorageId::of(self.object.root())? else { return Ok(None) };
        let Some(extent) = self.storages.remove(id.key) else { return Ok(None) };
        id.bind(extent).map(Some)
    }
}

/// Each storage's bytes, and where the last ends. Their sizes are in the object's pickle.
fn locate_storages(
    file: &Extent,
    object: &Pickle,
    keys: &Pickle,
) -> Result<(HashMap<String, Extent>, u64)> {
    let mut ids = HashMap::new();
    for id in object.persistent_ids() {
        if let Some(id) = StorageId::parse(id)? {
            ids.entry(id.key).or_insert(id);
        }
    }
    let (mut position, file_end) = (keys.end(), file.range().end);
    let (mut names, mut rooms, mut counts) = (Vec::new(), Vec::new(), Vec::new());
    for key in keys.root().items() {
        let Some(id) = key.as_str().and_then(|key| ids.remove(key)) else {
            let message = format!("the storage {key:?} is listed twice, or nothing refers to it");
            return Err(Error::malformed(message));
        };
        let header = position;
        position = id.byte_len().saturating_add(header + COUNT_LEN);
        if position > file_end {
            return Err(Error::truncated(format_args!(
                "it has {file_end} bytes, but a storage ends at {position}"
            )));
        }
        names.push(id.key.to_owned());
        rooms.push(Room { range: header..position, len: id.byte_len() });
        counts.push(id.elements);
    }
    let locate = move |source: &dyn Source, index: usize, room: &Room| {
        skip_count(source, room.range.start, counts[index])
    };
    let extents = behind_headers(&file.source, rooms, locate)?;
    Ok((names.into_iter().zip(extents).collect(), position))
}

/// Checks the number of elements at `header`, and returns the offset after it.
fn skip_count(source: &dyn Source, header: u64, elements: u64) -> Result<u64> {
    let mut count = [0; COUNT_LEN as usize];
    source.read_at(header, &mut count)?;
    let found = u64::from_le_bytes(count);
    if found != elements {
        let message = format!("a storage of {elements} elements is stored with {found}");
        return Err(Error::malformed(message));
    }
    Ok(header + COUNT_LEN)
}

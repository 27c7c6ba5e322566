//! The zip format: one folder with the pickle `data.pkl` and a file for each storage under `data/`.

use std::collections::HashMap;

use tensorferry_archive::{Entry, Extent, read_directory};
use tensorferry_pickle::Pickle;
use tensorferry_store::{Checksum, Error, Limits, Result, text};

const PICKLE: &str = "data.pkl";
/// A `torch.package` archive has this, and may have a `data.pkl` of another kind.
const PACKAGE_MARK: &str = "/.data/extern_modules";
/// A larger pickle probably has arrays in it, which opening should not fetch.
const PREFETCHED_PICKLE: u64 = 8 << 20;

/// The files in the archive's folder, which torch calls records.
pub(crate) struct Archive {
    records: HashMap<String, Extent>,
    limits: Limits,
    pub(crate) big_endian: bool,
    pub(crate) storage_checksums: Vec<Checksum>,
    pub(crate) other_checksums: Vec<Checksum>,
    /// The files outside the folder.
    pub(crate) strangers: Vec<String>,
}

impl Archive {
    /// Reads the directory of the archive that fills `file`.
    pub(crate) fn open(file: &Extent, limits: &Limits) -> Result<Self> {
        let mut entries = read_directory(file, limits)?;
        for entry in &mut entries {
            // Some Windows tools put backslashes between folders.
            entry.name = entry.name.replace('\\', "/");
        }
        let folder = find_folder(&entries)?;
        let mut archive = Self {
            records: HashMap::with_capacity(entries.len()),
            limits: limits.clone(),
            big_endian: false,
            storage_checksums: Vec::new(),
            other_checksums: Vec::new(),
            strangers: Vec::new(),
        };
        for entry in &entries {
            let Some(name) = entry.name.strip_prefix(folder) else {
                archive.strangers.push(entry.name.clone());
                continue;
            };
            let content = entry.content()?;
            if name.starts_with("data/") {
                archive.storage_checksums.extend(entry.checksum(&content));
            } else {
                archive.other_checksums.extend(entry.checksum(&content));
            }
            if archive.records.insert(name.into(), content).is_some() {
                let message = format!("duplicate name: the archive has `{}` twice", entry.name);
                return Err(Error::malformed(message));
            }
        }
        archive.big_endian = match archive.read_record("byteorder")?.as_deref() {
            None | Some(b"little") => false,
            Some(b"big") => true,
            Some(_) => {
                let message = "the archive's byte order is neither `little` nor `big`";
                return Err(Error::malformed(message));
            }
        };
        Ok(archive)
    }

    pub(crate) fn record(&self, name: &str) -> Option<&Extent> {
        self.records.get(name)
    }

    pub(crate) fn read_record(&self, name: &str) -> Result<Option<Vec<u8>>> {
        match self.record(name) {
            Some(record) => Ok(Some(record.read(&self.limits)?)),
            None => Ok(None),
        }
    }

    pub(crate) fn read_pickle(&self) -> Result<Pickle> {
        let record = &self.records[PICKLE];
        if record.len <= PREFETCHED_PICKLE {
            record.source.will_read(record.range());
            // A changed stride or key would still parse. A larger one is checked as it is read.
            record.source.check(record.range())?;
        }
        Pickle::read(record.source.clone(), record.range(), &self.limits)
    }

    /// Which kind of archive it is, for people.
    pub(crate) fn variant(&self) -> String {
        let kind = if self.record("constants.pkl").is_some() { "TorchScript" } else { "zip" };
        if self.big_endian { format!("{kind}, big-endian") } else { kind.into() }
    }

    /// The sizes of the tensors that belong to TorchScript code, and have no names.
    pub(crate) fn constants(&self) -> Vec<u64> {
        let constants = self.records.iter().filter(|(name, _)| name.starts_with("constants/"));
        constants.map(|(_, record)| record.len).collect()
    }
}

/// The folder of the outermost `data.pkl`, with its slash. Its name can be anything.
fn find_folder(entries: &[Entry]) -> Result<&str> {
    let mut folders: Vec<&str> =
        entries.iter().filter_map(|entry| entry.name.strip_suffix(PICKLE)).collect();
    folders.retain(|folder| folder.is_empty() || folder.ends_with('/'));
    folders.sort_by_cached_key(|folder| folder.matches('/').count());
    if folders.is_empty() || entries.iter().any(|entry| entry.name.ends_with(PACKAGE_MARK)) {
        return Err(not_a_checkpoint(entries));
    }
    match folders[..] {
        [first, second, ..]
            if first != second && first.matches('/').count() == second.matches('/').count() =>
        {
            Err(Error::unsupported(format!(
                "it is a zip archive of several checkpoints: {}",
                text::list(folders)
            ))
            .with_help("zip each folder on its own"))
        }
        _ => Ok(folders[0]),
    }
}

fn not_a_checkpoint(entries: &[Entry]) -> Error {
    const SAVE_AGAIN: &str = "load it in torch and save its `state_dict()` with `torch.save`";
    let has = |suffix| entries.iter().any(|entry| entry.name.ends_with(suffix));
    let (what, help) = if has(".npy") && entries.iter().all(|entry| entry.name.ends_with(".npy")) {
        ("a numpy .npz archive".into(), "read it with `tensorferry-npz`, or the feature `npz`")
    } else if has("/archive_format") || has("serialized_exported_program.json") {
        ("a torch.export archive".into(), SAVE_AGAIN)
    } else if has(PACKAGE_MARK) {
        ("a torch.package archive".into(), SAVE_AGAIN)
    } else if has("/model.json") && has("/version") {
        ("a TorchScript archive from before torch 1.3".into(), SAVE_AGAIN)
    } else if has("model.weights.h5") {
        ("a Keras model".into(), "export its weights from Keras as safetensors")
    } else {
        let names = text::list(entries.iter().map(|entry| &entry.name));
        (
            format!("a zip archive of other files ({names})"),
            "unzip it, and name the checkpoint or folder inside",
        )
    };
    Error::unsupported(format!("it is {what}, not a file of `torch.save`")).with_help(help)
}

//! The zip format: one folder with the pickle `data.pkl` and a file for each storage under `data/`.

use std::collections::HashMap;
use std::sync::Arc;

use tensorferry_pickle::Pickle;
use tensorferry_store::{
    Checkpoint, Checksum, Error, ErrorKind, Limit, Limits, Notice, ReadOptions, Result, Source,
    text,
};

use crate::dialect::{self, Storages};
use crate::extent::Extent;
use crate::zip::{self, Entry};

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
}

impl Archive {
    pub(crate) fn record(&self, name: &str) -> Option<&Extent> {
        self.records.get(name)
    }

    pub(crate) fn read_record(&self, name: &str) -> Result<Option<Vec<u8>>> {
        self.record(name)
            .map(|record| record.source.read_vec(record.start, record.len, &self.limits))
            .transpose()
    }
}

pub(crate) fn read(file: &Arc<dyn Source>, options: &ReadOptions) -> Result<Checkpoint> {
    let limits = &options.limits;
    let mut entries = zip::read_directory(file, limits)?;
    entries.retain(|entry| !entry.name.ends_with('/') && !entry.name.starts_with("__MACOSX/"));
    let folder = find_folder(&entries)?;
    let total = |size: fn(&Entry) -> u64| entries.iter().map(size).fold(0, u64::saturating_add);
    limits.check_growth(
        Limit::Inflation,
        total(|entry| entry.packed_len),
        total(|entry| entry.len),
    )?;

    let mut archive =
        Archive { records: HashMap::new(), limits: limits.clone(), big_endian: false };
    let (mut checksums, mut strangers) = (Vec::new(), Vec::new());
    for entry in &entries {
        let Some(name) = entry.name.strip_prefix(folder) else {
            strangers.push(&entry.name);
            continue;
        };
        let extent = entry.content(file)?;
        // With its checksums turned off, torch writes zeros.
        if entry.crc32 != 0 {
            let label = format!("the record `{name}`");
            checksums.push(Checksum::crc32(
                label,
                extent.source.clone(),
                extent.range(),
                entry.crc32,
            ));
        }
        if archive.records.insert(name.into(), extent).is_some() {
            return Err(Error::malformed(format!(
                "duplicate name: the archive has `{}` twice",
                entry.name
            )));
        }
    }
    let mut notices = Vec::new();
    if !strangers.is_empty() {
        notices.push(Notice::warning(format!(
            "ignored other files in the archive: {}",
            text::list(strangers)
        )));
    }
    drop(entries);
    archive.big_endian = match archive.read_record("byteorder")?.as_deref() {
        None | Some(b"little") => false,
        Some(b"big") => true,
        Some(_) => {
            return Err(Error::malformed("the archive's byte order is neither `little` nor `big`"));
        }
    };

    let mut checkpoint = read_tensors(&**file, &archive, options)?;
    let kind = if archive.record("constants.pkl").is_some() { "TorchScript" } else { "zip" };
    checkpoint.variant =
        if archive.big_endian { format!("{kind}, big-endian") } else { kind.into() };
    checkpoint.checksums = checksums;
    checkpoint.notices.extend(notices);
    Ok(checkpoint)
}

fn read_tensors(file: &dyn Source, archive: &Archive, options: &ReadOptions) -> Result<Checkpoint> {
    let record = &archive.records[PICKLE];
    if record.len <= PREFETCHED_PICKLE {
        record.source.will_read(record.range());
    }
    let pickle = Pickle::read(record.source.clone(), record.range(), &options.limits)?;
    let constants = archive.records.keys().filter(|name| name.starts_with("constants/")).count();
    match dialect::checkpoint(file, &pickle, Storages::Archive(archive), options) {
        Err(error)
            if constants > 0 && error.kind() == ErrorKind::NotFound && options.root.is_none() =>
        {
            Err(error.with_help(
                "freezing turns weights into nameless constants; save the module unfrozen",
            ))
        }
        Ok(mut checkpoint) if constants > 0 => {
            let count = text::count(constants, "constant tensor");
            checkpoint
                .notices
                .push(Notice::warning(format!("left out {count} of the TorchScript code")));
            Ok(checkpoint)
        }
        other => other,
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
        (
            "a numpy .npz archive".into(),
            "in Python, `pickle.dump(dict(numpy.load(path)), file)` makes a readable file",
        )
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

/// Tells torch's first format from other tar archives, by the members that it begins with.
pub(crate) fn tar_error(file: &dyn Source) -> Error {
    let head = file.read_vec(0, file.size().min(2048), &Limits::default()).unwrap_or_default();
    let members: [&[u8]; 4] = [b"sys_info\0", b"pickle\0", b"tensors\0", b"storages\0"];
    if head.chunks(512).any(|block| members.iter().any(|name| block.starts_with(name))) {
        return Error::unsupported("it is in the tar format of torch 0.1, which is not supported").with_help(
            "load it with `torch.load(path, weights_only=False)`, if you trust it, and save it again",
        );
    }
    Error::unsupported("it is a tar archive, not a file of `torch.save`")
        .with_help("unpack it, and name the checkpoint or folder inside")
}

//! A `.npz` file: a zip archive with a `NAME.npy` for each array.

use std::sync::Arc;

use tensorferry_archive::{Entry, Extent, ZipLayout, first_name, is_zip, read_directory};
use tensorferry_store::{
    Checkpoint, Checksum, Error, Layout, Limit, Limits, Notice, ReadOptions, Result, Source,
    TensorStore, text,
};

use crate::array::{Arrays, header_of, write_notices};
use crate::header::Header;

const ENDING: &str = ".npy";
/// An archive of nothing is only its end record. numpy knows that by its signature, so it must not
/// have the zip64 records in front.
const EMPTY: &[u8; 22] = b"PK\x05\x06\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0";

pub(crate) fn sniff(source: &Arc<dyn Source>) -> Result<bool> {
    Ok(head(source)? == EMPTY || first_name(source)?.is_some_and(|name| name.ends_with(ENDING)))
}

fn head(source: &Arc<dyn Source>) -> Result<Vec<u8>> {
    source.read_vec(0, source.size().min(EMPTY.len() as u64 + 1), &Limits::default())
}

pub(crate) fn read(source: &Arc<dyn Source>, options: &ReadOptions) -> Result<Checkpoint> {
    options.require_no_root()?;
    let head = head(source)?;
    if head.len() < 2 {
        return Err(Error::truncated(format!("it has {} bytes", head.len())));
    }
    if !is_zip(&head) && head != EMPTY {
        return Err(Error::malformed("it is not a numpy file, which is an array or a zip archive"));
    }
    let entries = read_directory(&Extent::whole(source), &options.limits)?;
    options.limits.check(Limit::Tensors, entries.len() as u64)?;

    let (mut arrays, mut checksums, mut strangers) = (Arrays::default(), Vec::new(), Vec::new());
    for entry in &entries {
        let Some(name) = entry.name.strip_suffix(ENDING) else {
            strangers.push(&entry.name);
            continue;
        };
        let checksum = read_array(name, entry, &mut arrays, &options.limits);
        checksums.extend(checksum.map_err(|error| error.in_tensor(name))?);
    }
    let (tensors, mut notices) = arrays.finish();
    if !strangers.is_empty() {
        let names = text::list(strangers);
        if tensors.is_empty() {
            return Err(Error::unsupported(format!("it is a zip archive of other files: {names}")));
        }
        let notice = Notice::warning(format!("ignored other files in the archive: {names}"));
        notices.push(notice.with_code("other-files-in-archive"));
    }
    let variant = if entries.iter().any(Entry::is_deflated) { "deflated" } else { "" };
    let mut checkpoint = Checkpoint::new("npz", variant, tensors);
    checkpoint.notices = notices;
    checkpoint.checksums = checksums;
    Ok(checkpoint)
}

fn read_array(
    name: &str,
    entry: &Entry,
    arrays: &mut Arrays,
    limits: &Limits,
) -> Result<Option<Checksum>> {
    let content = entry.content()?;
    arrays.push(name, Header::read(entry.stream()?, limits)?, &content)?;
    Ok(entry.checksum(&content))
}

pub(crate) fn layout(store: &dyn TensorStore) -> Result<Layout> {
    let (entries, mut zip) = (store.entries()?, ZipLayout::default());
    for (name, tensor) in &entries {
        let blame = |error: Error| error.in_tensor(name);
        if name.contains('\0') {
            let error = Error::unsupported("Python would cut its name short at the zero byte");
            return Err(blame(error.with_help("choose another with `options.filter.rename`")));
        }
        let header = header_of(tensor).map_err(blame)?;
        zip.push_tensor(&format!("{name}{ENDING}"), &header, name, tensor.clone())?;
    }
    let mut layout = if entries.is_empty() { Layout::from_bytes(*EMPTY) } else { zip.finish() };
    for notice in write_notices(store, &entries) {
        layout.push_notice(notice);
    }
    Ok(layout)
}

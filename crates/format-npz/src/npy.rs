//! A `.npy` file: one array, which has no name of its own and is called `tensor`.

use std::path::Path;
use std::sync::Arc;

use tensorferry_archive::Extent;
use tensorferry_store::{
    Checkpoint, Error, Layout, Limits, Notice, ReadOptions, Result, Source, TensorStore, text,
};

use crate::array::{Arrays, header_of, write_notices};
use crate::header::{Header, MAGIC};

const NAME: &str = "tensor";

/// Whether `source` is a `.npy` file, whole or not.
pub fn sniff(source: &Arc<dyn Source>) -> Result<bool> {
    let head = source.read_vec(0, source.size().min(MAGIC.len() as u64), &Limits::default())?;
    Ok(head.len() > 1 && MAGIC.starts_with(&head))
}

/// Reads the dtype and the shape. The tensor reads its data from `source` when asked.
pub fn read(source: Arc<dyn Source>, options: &ReadOptions) -> Result<Checkpoint> {
    let (file, mut arrays) = (Extent::whole(&source), Arrays::default());
    let blame = |error: Error| error.in_file(source.name());
    options.require_no_root().map_err(blame)?;
    let header = Header::read(file.reader(), &options.limits).map_err(blame)?;
    arrays.push(NAME, header, &file).map_err(blame)?;

    let (tensors, notices) = arrays.finish();
    let mut checkpoint = Checkpoint::new("npy", "", tensors);
    checkpoint.notices = notices;
    Ok(checkpoint)
}

/// Plans a file like that of `numpy.save`, for a store of exactly one tensor. Does no I/O.
pub fn layout(store: &dyn TensorStore) -> Result<Layout> {
    let entries = store.entries()?;
    let [(name, tensor)] = &entries[..] else {
        let count = text::count(entries.len(), "tensor");
        return Err(Error::unsupported(format!("a .npy file holds one array, not {count}"))
            .with_help("choose one with `options.filter.include`, or write a .npz file"));
    };
    let mut layout = Layout::from_bytes(header_of(tensor).map_err(|error| error.in_tensor(name))?);
    layout.push_tensor(name, tensor.clone())?;
    for notice in write_notices(store, &entries) {
        layout.push_notice(notice);
    }
    if *name != NAME {
        let message = format!("left out the name `{name}`, which a .npy file cannot hold");
        layout.push_notice(Notice::note(message).with_code("name-left-out"));
    }
    Ok(layout)
}

/// Writes the one tensor of `store` to `path`, whole or not at all, replacing a file that exists.
pub fn save(store: &dyn TensorStore, path: impl AsRef<Path>) -> Result<Vec<Notice>> {
    layout(store)?.save(path)
}

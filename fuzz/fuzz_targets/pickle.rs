#![no_main]

use std::sync::Arc;

use tensorferry_pickle::{Pickle, Pickler};
use tensorferry_store::{Checkpoint, Layout, ReadOptions, Result, Source, TensorStore};

libfuzzer_sys::fuzz_target!(|data: &[u8]| tensorferry_fuzz::checkpoint(
    data,
    Pickle::sniff,
    read,
    layout
));

fn read(file: Arc<dyn Source>, options: &ReadOptions) -> Result<Checkpoint> {
    let size = file.size();
    Pickle::read(file, 0..size, &options.limits)?.checkpoint("pickle", &mut (), size, options)
}

fn layout(store: &dyn TensorStore) -> Result<Layout> {
    let (entries, mut pickler) = (store.entries()?, Pickler::new(4));
    pickler.dict_under(None, |pickler| {
        entries
            .iter()
            .try_fold(pickler, |pickler, (name, tensor)| pickler.str(name)?.array(name, tensor))
    })?;
    Ok(pickler.finish(store.metadata()))
}

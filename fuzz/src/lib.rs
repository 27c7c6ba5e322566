//! What the fuzz targets share. An error is a good answer to bad input; a panic, a hang or a large
//! allocation is a finding.
#![forbid(unsafe_code)]

pub mod steps;

use std::collections::BTreeMap;
use std::hint::black_box;
use std::sync::Arc;

use tensorferry_store::{
    Checkpoint, DType, Folder, Layout, Limit, Limits, MemorySource, ReadOptions, Result, Source,
    Tensor, TensorStore,
};
use tensorferry_vocab::{Kind, Options, Vocab};

/// Elements read from one store, since a few bytes may validly describe a huge tensor.
const STORE_BUDGET: u64 = 1 << 17;
/// Elements in a region: few, so that even small tensors are cut up.
const REGION: usize = 1 << 10;
/// Regions read from one tensor, which leaves some of the budget for the next.
const REGIONS_PER_TENSOR: usize = 8;
/// The largest layout that is also written, to memory.
const LAYOUT_BYTES: u64 = 1 << 18;

/// Limits so low that whatever takes seconds or hundreds of megabytes has escaped them.
pub fn limits() -> Limits {
    Limits::default()
        .with(Limit::HeaderBytes, 1 << 22)
        .with(Limit::Tensors, 2_000)
        .with(Limit::PickleValues, 50_000)
        .with(Limit::References, 50_000)
        .with(Limit::Expansion, 1 << 20)
        .with(Limit::Inflation, 1 << 20)
        .with(Limit::Expression, 10_000)
}

/// `bytes` as a file. Memory and disk are read by different code, so the length picks which it acts as.
pub fn source(bytes: &[u8]) -> Arc<dyn Source> {
    let memory = MemorySource::new("input", bytes.to_vec());
    if bytes.len().is_multiple_of(2) { Arc::new(memory) } else { Arc::new(LikeDisk(memory)) }
}

/// A zip archive with its CRCs turned off, which would stop nearly every change before the parser.
pub fn without_checksums(archive: &[u8]) -> Vec<u8> {
    let mut bytes = archive.to_vec();
    for at in 0..bytes.len().saturating_sub(20) {
        if bytes[at..].starts_with(b"PK\x01\x02") {
            bytes[at + 16..at + 20].fill(0);
        }
    }
    bytes
}

/// A source that does not lend its bytes.
struct LikeDisk(MemorySource);

impl Source for LikeDisk {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn size(&self) -> u64 {
        self.0.size()
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.0.read_at(offset, buffer)
    }
}

/// The value, if there is one. An error is rendered, because that too handles the input's text.
pub fn ok<T>(result: Result<T>) -> Option<T> {
    result.map_err(|error| black_box(error.to_string())).ok()
}

/// Sniffs and opens `data`, checks and reads all that it holds, and lays it out again.
pub fn checkpoint(
    data: &[u8],
    sniff: fn(&Arc<dyn Source>) -> Result<bool>,
    read: fn(Arc<dyn Source>, &ReadOptions) -> Result<Checkpoint>,
    layout: fn(&dyn TensorStore) -> Result<Layout>,
) {
    let (file, options) = (source(data), ReadOptions::default().with_limits(limits()));
    ok(sniff(&file));
    let Some(by_default) = ok(read(file.clone(), &options)) else { return };
    let whole = by_default.root.as_ref().and_then(|_| ok(read(file, &options.with_root("."))));
    for checkpoint in [by_default].into_iter().chain(whole) {
        for checksum in &checkpoint.checksums {
            ok(checksum.verify());
        }
        read_tensors(&checkpoint);
        if let Some(layout) = ok(layout(&checkpoint)).filter(|layout| layout.size() <= LAYOUT_BYTES)
        {
            ok(layout.to_bytes());
        }
    }
}

/// Reads each tensor by regions, as it is and as `f32`, until the budget is spent.
pub fn read_tensors(store: &dyn TensorStore) {
    let mut spent = 0;
    for (_, tensor) in store.entries().expect("every listed name has a tensor") {
        black_box(tensor.identity());
        let as_f32 = tensor.cast(DType::F32).ok().filter(|_| tensor.dtype() != DType::F32);
        for tensor in [tensor].into_iter().chain(as_f32) {
            if spent < STORE_BUDGET {
                spent += read_regions(&tensor);
            }
        }
    }
}

/// Returns the number of elements asked for.
fn read_regions(tensor: &Tensor) -> u64 {
    let read = |region: Vec<_>| {
        let part = tensor.region(&region).expect("a tensor's own regions are inside it");
        ok(part.to_bytes());
        part.element_count()
    };
    tensor.regions(REGION).take(REGIONS_PER_TENSOR).map(read).sum()
}

/// Reads a tokenizer as it is and fitted to an embedding, and takes each to metadata and back to files.
pub fn vocabulary(folder: &MemoryFolder, fitted_kind: Option<Kind>) {
    for (kind, size) in [(None, None), (fitted_kind, Some(320))] {
        let mut options = Options::default();
        (options.kind, options.size, options.limits) = (kind, size, limits());
        let Some(vocab) = ok(Vocab::read(folder, &options)) else { return };
        let vocab = Vocab::from_metadata(&vocab.into_metadata())
            .expect("a vocabulary's metadata has tokens");
        ok(vocab.export());
    }
    ok(tensorferry_vocab::add_special_tokens(
        folder,
        &["<image>", "<s>"],
        Some("<pad>"),
        &limits(),
    ));
}

/// A flat folder in memory.
pub struct MemoryFolder(BTreeMap<&'static str, Arc<dyn Source>>);

impl MemoryFolder {
    /// A folder of these names and contents.
    pub fn new<'a>(files: impl IntoIterator<Item = (&'static str, &'a [u8])>) -> Self {
        Self(files.into_iter().map(|(name, bytes)| (name, source(bytes))).collect())
    }
}

impl Folder for MemoryFolder {
    fn name(&self) -> &str {
        "folder"
    }

    fn list(&self, under: &str) -> Result<Vec<String>> {
        Ok(self.0.keys().filter(|_| under.is_empty()).map(ToString::to_string).collect())
    }

    fn open(&self, path: &str) -> Result<Option<Arc<dyn Source>>> {
        <dyn Folder>::check_path(path)?;
        Ok(self.0.get(path).cloned())
    }
}

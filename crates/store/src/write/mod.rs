//! The one writer, which carries out every format's layouts.
//!
//! A write has three stages, each in a module: `staging` makes every file at its full size under a
//! temporary name, `fill` writes their bytes in the order that `schedule` chooses, and `commit`
//! moves them into place.

mod claim;
mod commit;
mod compare;
mod fill;
mod layout;
mod os;
mod schedule;
mod staging;

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

pub use layout::Layout;

use crate::{Error, Result, Tensor, Workers};

/// Files that belong together, such as a model's shards, index and config.
#[derive(Clone, Debug, Default)]
pub struct FileSet {
    files: Vec<Member>,

    /// Checkpoints whose every old file is stale, however it was sharded.
    versioned: Vec<PathBuf>,
    /// The tensors whose sources' checksums another run checks.
    checked_elsewhere: Vec<Tensor>,
}

#[derive(Clone, Debug)]
struct Member {
    path: PathBuf,
    layout: Layout,
    is_index: bool,
}

impl FileSet {
    /// No files.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a file.
    pub fn push(&mut self, path: impl Into<PathBuf>, layout: Layout) {
        self.files.push(Member { path: path.into(), layout, is_index: false });
    }

    /// Adds a file that makes others look whole: an index, or the first part of a split file. Its old
    /// version is removed before any file is replaced, and the new one appears last.
    pub fn push_index(&mut self, path: impl Into<PathBuf>, layout: Layout) {
        self.files.push(Member { path: path.into(), layout, is_index: true });
    }

    /// Supersedes the checkpoint `whole` in any form: that file, its shards and their index. They are
    /// moved aside before the new files appear, and are removed after. That counts as overwriting.
    pub fn supersede_versions_of(&mut self, whole: impl Into<PathBuf>) {
        self.versioned.push(whole.into());
    }

    /// Says that another run writes `layout`, and checks the checksums of what that is read from. A
    /// trainer's flat buffer has one for all its tensors, and each run would read the whole for it.
    #[doc(hidden)]
    pub fn leave_checks_to(&mut self, layout: &Layout) {
        self.checked_elsewhere.extend(layout.tensors.iter().map(|placed| placed.tensor.clone()));
    }

    /// Each file's path and layout.
    pub fn iter(&self) -> impl Iterator<Item = (&Path, &Layout)> {
        self.files.iter().map(|file| (file.path.as_path(), &file.layout))
    }

    /// The size of all the files.
    pub fn size(&self) -> u64 {
        self.files.iter().map(|file| file.layout.size()).fold(0, u64::saturating_add)
    }
}

/// Writes a [`FileSet`] on several threads and in fixed memory, so that it appears whole or not at all.
///
/// The bytes do not depend on the number of threads.
#[derive(Clone, Default)]
pub struct Writer {
    workers: Workers,
    overwrite: bool,
    sync: bool,
    progress: Option<Arc<dyn Fn(u64, u64) + Send + Sync>>,
}

impl Writer {
    /// A writer that uses every core and overwrites nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the number of threads; 0 is one for each core.
    #[must_use]
    pub fn threads(mut self, threads: usize) -> Self {
        self.workers = self.workers.threads(threads);
        self
    }

    /// Allows replacing files. A replacement is always synced to disk before the old file goes.
    #[must_use]
    pub fn overwrite(mut self, overwrite: bool) -> Self {
        self.overwrite = overwrite;
        self
    }

    /// Syncs new files to disk too.
    #[must_use]
    pub fn sync(mut self, sync: bool) -> Self {
        self.sync = sync;
        self
    }

    /// Stops with [`Cancelled`](crate::ErrorKind::Cancelled), leaving everything as it was, soon after `flag` is set.
    #[must_use]
    pub fn cancel_on(mut self, flag: Arc<AtomicBool>) -> Self {
        self.workers = self.workers.cancel_on(flag);
        self
    }

    /// Calls `report` with the bytes done and the total, often and from any thread. The first call comes
    /// before anything is created.
    #[must_use]
    pub fn on_progress(mut self, report: impl Fn(u64, u64) + Send + Sync + 'static) -> Self {
        self.progress = Some(Arc::new(report));
        self
    }

    /// Sets its threads, which also do the job's other work, such as reading samples.
    #[must_use]
    pub fn with_workers(mut self, workers: Workers) -> Self {
        self.workers = workers;
        self
    }

    /// Whether it may replace files.
    pub fn overwrites(&self) -> bool {
        self.overwrite
    }

    /// Its threads, for other work that belongs to the same job.
    #[doc(hidden)]
    pub fn workers(&self) -> &Workers {
        &self.workers
    }

    /// Writes every file under a temporary name, and then moves them all into place. Missing folders are
    /// created. Too little disk space is reported before anything is written.
    pub fn write(&self, set: &FileSet) -> Result<()> {
        let (done, total) = (AtomicU64::new(0), set.size());
        let advance = |bytes: u64| {
            let done = done.fetch_add(bytes, Ordering::Relaxed) + bytes;
            if let Some(report) = &self.progress {
                report(done, total);
            }
        };
        advance(0);
        self.workers.check_cancelled()?;
        let staging = staging::Staging::begin(set, self.overwrite, self.sync)?;
        fill::fill(&staging.blanks(), &set.checked_elsewhere, &self.workers, &advance)?;
        advance(total - done.load(Ordering::Relaxed));
        staging.finish()?;
        self.workers.check_cancelled()?;
        staging.commit()
    }
}

impl fmt::Debug for Writer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Writer")
            .field("workers", &self.workers)
            .field("overwrite", &self.overwrite)
            .field("sync", &self.sync)
            .finish_non_exhaustive()
    }
}

/// Names `path` in an I/O error.
fn at(path: &Path) -> impl Fn(std::io::Error) -> Error {
    move |error| Error::from(error).in_file(path.display())
}

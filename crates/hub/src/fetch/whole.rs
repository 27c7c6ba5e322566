//! A file from a server that ignores ranges: downloaded once, from its start, as far as reads
//! reach, and kept.

use std::sync::{Arc, Mutex};

use tensorferry_store::Result;

use super::checksum::{Checksum, is_nearly_all};
use super::spool::{PAGE, Spool, Spooled};
use crate::http::{Download, HostedFile};
use crate::lock;

/// The most that is downloaded before other readers get a turn.
const STEP: u64 = 4 << 20;

pub(super) struct WholeFile {
    file: Arc<HostedFile>,
    spool: Arc<Mutex<Spool>>,
    /// Nothing until the first read.
    progress: Mutex<Option<Progress>>,
}

struct Progress {
    /// Nothing after a failure: the next read takes it up again.
    download: Option<Download>,
    checksum: Option<Checksum>,
    bytes: Spooled,
    len: u64,
}

impl WholeFile {
    pub(super) fn new(file: Arc<HostedFile>, spool: Arc<Mutex<Spool>>) -> Self {
        Self { file, spool, progress: Mutex::default() }
    }

    pub(super) fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        let end = offset + buffer.len() as u64;
        loop {
            self.file.client.retrier.check_cancel()?;
            let mut slot = lock(&self.progress);
            let progress = slot.get_or_insert_with(|| Progress {
                download: None,
                checksum: Checksum::of(&self.file),
                bytes: Spooled::new(self.spool.clone()),
                len: 0,
            });
            if progress.len < end {
                self.extend(progress, end.min(progress.len + STEP))?;
                continue;
            }
            if let Some(checksum) = &progress.checksum
                && progress.len == self.file.size
            {
                checksum.verify()?;
                progress.checksum = None;
            }
            return progress.bytes.read_at(offset as usize, buffer);
        }
    }

    /// Checks the file's hash, if it has been downloaded to near its end.
    pub(super) fn confirm(&self) -> Result<()> {
        let size = self.file.size;
        let is_due = lock(&self.progress).as_ref().is_some_and(|progress| {
            progress.checksum.is_some() && is_nearly_all(size, size - progress.len)
        });
        if is_due { self.read_at(size, &mut []) } else { Ok(()) }
    }

    /// Downloads whole pages, up to `end` at least.
    fn extend(&self, progress: &mut Progress, end: u64) -> Result<()> {
        let mut download = match progress.download.take() {
            Some(download) => download,
            None => Download::of_rest(self.file.clone(), progress.len),
        };
        let end = end.next_multiple_of(PAGE as u64).min(self.file.size);
        let mut bytes = vec![0; (end - progress.len) as usize];
        let (download, bytes) = self.file.client.retrier.cancellable(move || {
            download.fill(&mut bytes)?;
            Ok((download, bytes))
        })?;
        for page in bytes.chunks(PAGE) {
            progress.bytes.push(page)?;
            progress.len += page.len() as u64;
            if let Some(checksum) = &mut progress.checksum {
                checksum.update(page);
            }
        }
        progress.download = Some(download);
        Ok(())
    }
}

//! A file from a server that ignores ranges: downloaded once, from its start, as far as reads reach.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom, Write};
use std::sync::Arc;

use tensorferry_store::Result;

use crate::download::{Download, HostedFile};
use crate::spool::{PIECE, disk_error};

/// Nothing until the first read, and again after a failed one.
#[derive(Default)]
pub(crate) struct WholeFile(Option<Progress>);

struct Progress {
    download: Download,
    disk: File,
    len: u64,
}

impl WholeFile {
    pub(crate) fn read(
        &mut self,
        file: &Arc<HostedFile>,
        offset: u64,
        buffer: &mut [u8],
    ) -> Result<()> {
        let mut progress = match self.0.take() {
            Some(progress) => progress,
            None => {
                let disk = tempfile::tempfile().map_err(disk_error)?;
                Progress { download: Download::of_all(file.clone()), disk, len: 0 }
            }
        };
        let Progress { download, disk, len } = &mut progress;
        while *len < offset + buffer.len() as u64 {
            let mut piece = vec![0; (file.size - *len).min(PIECE as u64) as usize];
            download.fill(&mut piece)?;
            disk.seek(SeekFrom::Start(*len))
                .and_then(|_| disk.write_all(&piece))
                .map_err(disk_error)?;
            *len += piece.len() as u64;
        }
        disk.seek(SeekFrom::Start(offset))
            .and_then(|_| disk.read_exact(buffer))
            .map_err(disk_error)?;
        self.0 = Some(progress);
        Ok(())
    }
}

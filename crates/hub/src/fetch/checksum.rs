//! A file's SHA-256, taken front to back and compared with the Hub's.

use ring::digest::{Context, SHA256};
use tensorferry_store::{Error, ErrorKind, Result};

use crate::cache::is_hash;
use crate::http::HostedFile;

pub(super) struct Checksum {
    expected: String,
    context: Context,
}

impl Checksum {
    /// `None` unless the Hub gave a SHA-256, as it does for all but small text files.
    pub(super) fn of(file: &HostedFile) -> Option<Self> {
        let expected = file.etag.as_ref().filter(|etag| etag.len() == 64 && is_hash(etag))?;
        Some(Self { expected: expected.to_ascii_lowercase(), context: Context::new(&SHA256) })
    }

    pub(super) fn update(&mut self, bytes: &[u8]) {
        self.context.update(bytes);
    }

    /// Fails unless the bytes so far are the file that the Hub described.
    pub(super) fn verify(&self) -> Result<()> {
        let digest = self.context.clone().finish();
        let found: String = digest.as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
        if found == self.expected {
            return Ok(());
        }
        Err(corrupt(&format!("its SHA-256 is {found}, but the Hub gives {}", self.expected)))
    }
}

/// Whether a file of which `missing` bytes are not wanted counts as read whole, so that those are
/// fetched too for the sake of its hash. They are padding, or a few tensors that are dropped.
pub(super) fn is_nearly_all(size: u64, missing: u64) -> bool {
    missing <= (size / 32).clamp(64 << 10, 64 << 20)
}

pub(super) fn corrupt(evidence: &str) -> Error {
    Error::new(ErrorKind::Io, format!("the download is corrupt: {evidence}"))
        .with_help("try again; if it recurs, a proxy or a mirror has a damaged copy")
}

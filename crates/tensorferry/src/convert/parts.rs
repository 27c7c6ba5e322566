//! Checking that the runs which share out one conversion are making the same model.
//!
//! Each run plans every shard, and so knows what the others' must hold. It looks at those that exist
//! before it writes, and again afterwards, so the last run to finish has seen them all.

use std::path::PathBuf;

use tensorferry_store::{FileSource, Layout};

use crate::{Error, ErrorKind, Result};

/// The shards that other runs write.
#[derive(Debug, Default)]
pub(super) struct OtherShards(pub(super) Vec<(PathBuf, Layout)>);

impl OtherShards {
    /// Fails if one exists and is not what this run would have written. Those that pass are forgotten.
    pub(super) fn check(&mut self) -> Result<()> {
        for (path, layout) in self.0.extract_if(.., |(path, _)| path.exists()) {
            if !layout.resembles(&FileSource::open(&path)?)? {
                let message = "this shard is of another model, or was made with other options";
                return Err(Error::new(ErrorKind::Exists, message).in_file(path.display()).with_help(
                    "give every part the same input and options, and start from an empty folder",
                ));
            }
        }
        Ok(())
    }
}

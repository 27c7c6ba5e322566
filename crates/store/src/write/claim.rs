//! Telling the temporary files of a run that is alive from those of one that was killed.
//!
//! In each folder that it writes to, a run holds a lock on an empty `.tensorferry-RUN.tmp`, and its
//! files are `.tensorferry-RUN-NAME.tmp`. The system releases the lock however the run ends, so
//! the next run can remove all that belongs to a lock which it can take.
//!
//! A cluster's file system may show a lock only on the machine that holds it, and the parts of one
//! conversion run side by side there. So `RUN` begins with a hash of the machine's name, `NAME` is a
//! hash of the output's, and another machine's run is cleared only by one that writes the same file.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use tempfile::{NamedTempFile, TempPath};

use super::os;
use crate::{Folder, LocalFolder};

const PREFIX: &str = ".tensorferry-";
const ENDING: &str = ".tmp";

/// A run's hold on one folder. It must outlive the files that it makes.
pub(super) struct Claim {
    lock: NamedTempFile,
}

impl Claim {
    /// Clears what killed runs left in `folder`, in which this one will write `outputs`.
    pub(super) fn new(folder: &Path, outputs: &[&Path]) -> io::Result<Self> {
        // Otherwise another run could find the new lock before it is taken.
        let _turn = os::lock_folder(folder);
        let this_machine = format!("{PREFIX}{:08x}", crc32fast::hash(&os::machine_name()));
        clear_dead_runs(folder, &this_machine, outputs);

        let mut builder = tempfile::Builder::new();
        let lock = builder.prefix(&this_machine).suffix(ENDING).make_in(folder, create)?;
        // Where there are no locks, no other run can take it either.
        let _ = lock.as_file().try_lock();
        Ok(Self { lock })
    }

    /// A new, empty file that is to become `output`, with the permissions of an ordinary one.
    pub(super) fn temporary_file(&self, output: &Path) -> io::Result<(File, TempPath)> {
        let path = temporary_path(self.lock.path(), output);
        Ok((create(&path)?, TempPath::try_from_path(path)?))
    }
}

fn create(path: &Path) -> io::Result<File> {
    File::options().write(true).create_new(true).open(path)
}

fn temporary_path(lock: &Path, output: &Path) -> PathBuf {
    let name = crc32fast::hash(output.file_name().unwrap_or_default().as_encoded_bytes());
    let run = lock.file_stem().unwrap_or_default().to_string_lossy();
    lock.with_file_name(format!("{run}-{name:08x}{ENDING}"))
}

/// Nothing depends on this, so whatever cannot be listed or removed stays.
fn clear_dead_runs(folder: &Path, this_machine: &str, outputs: &[&Path]) {
    let mut names = LocalFolder::new(folder).list("").unwrap_or_default();
    names.retain(|name| name.starts_with(PREFIX) && name.ends_with(ENDING));
    for lock_name in names.iter().filter(|name| !name[PREFIX.len()..].contains('-')) {
        let path = folder.join(lock_name);
        let is_written_again = |output: &&Path| temporary_path(&path, output).exists();
        if !lock_name.starts_with(this_machine) && !outputs.iter().any(is_written_again) {
            continue;
        }
        if !os::open_to_write(&path).is_ok_and(|lock| lock.try_lock().is_ok()) {
            continue;
        }
        let run = format!("{}-", lock_name.trim_end_matches(ENDING));
        let mut files = names.iter().filter(|name| name.starts_with(&run));
        // The lock goes last, so that a run that is killed here leaves the rest to the next.
        if files.all(|name| fs::remove_file(folder.join(name)).is_ok()) {
            let _ = fs::remove_file(path);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The files that a run on some other machine leaves when it is killed.
    fn leave_foreign_run(folder: &Path, output: &Path) -> io::Result<()> {
        let lock = folder.join(format!("{PREFIX}elsewhere{ENDING}"));
        create(&lock)?;
        create(&temporary_path(&lock, output)).map(drop)
    }

    #[test]
    fn a_killed_runs_files_go_and_a_living_ones_stay() -> io::Result<()> {
        let scratch = tempfile::tempdir()?;
        let (folder, count) = (scratch.path(), || scratch.path().read_dir().unwrap().count());
        let (first, second) = (folder.join("first"), folder.join("second"));
        let living = Claim::new(folder, &[&first])?;
        let (_, kept) = living.temporary_file(&first)?;

        let killed = Claim::new(folder, &[&first])?;
        killed.temporary_file(&first)?.1.keep()?;
        drop(killed.lock.keep()?);
        assert_eq!(count(), 4);

        drop(Claim::new(folder, &[&second])?);
        assert!(count() == 2 && kept.exists());
        Ok(())
    }

    #[test]
    fn another_machines_files_go_only_when_their_output_is_written_again() -> io::Result<()> {
        let scratch = tempfile::tempdir()?;
        let (folder, count) = (scratch.path(), || scratch.path().read_dir().unwrap().count());
        let (first, second) = (folder.join("first"), folder.join("second"));
        leave_foreign_run(folder, &first)?;
        drop(Claim::new(folder, &[&second])?);
        assert_eq!(count(), 2);
        drop(Claim::new(folder, &[&second, &first])?);
        assert_eq!(count(), 0);
        Ok(())
    }
}

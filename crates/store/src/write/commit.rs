//! Making a set of files appear whole or not at all.

use std::collections::{BTreeSet, HashSet, VecDeque};
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use tempfile::TempPath;

use super::{FileSet, Member, at, os};
use crate::text::size;
use crate::{Error, ErrorKind, Result};

/// Finished files under temporary names. Dropping it removes them and the folders that were made for them.
pub(super) struct Staging<'a> {
    set: &'a FileSet,
    overwrite: bool,
    durable: bool,
    staged: VecDeque<(&'a Member, TempPath)>,
    created_folders: Vec<PathBuf>,
}

impl<'a> Staging<'a> {
    pub(super) fn begin(set: &'a FileSet, overwrite: bool, sync: bool) -> Result<Self> {
        let mut seen = HashSet::new();
        if let Some((twice, _)) = set.iter().find(|(path, _)| !seen.insert(*path)) {
            return Err(Error::invalid("two outputs have this path").in_file(twice.display()));
        }
        let mut replaces = false;
        for path in set.iter().map(|(path, _)| path).chain(set.stale.iter().map(PathBuf::as_path)) {
            let Ok(found) = path.symlink_metadata() else { continue };
            if path.metadata().is_ok_and(|target| !target.is_file())
                || !found.is_file() && !found.is_symlink()
            {
                return Err(
                    Error::invalid("it exists and is not a regular file").in_file(path.display())
                );
            }
            if !overwrite {
                return Err(exists(path));
            }
            replaces = true;
        }
        let mut staging = Self {
            set,
            overwrite,
            durable: sync || replaces,
            staged: VecDeque::new(),
            created_folders: Vec::new(),
        };
        for folder in staging.folders() {
            staging.create_folder(folder)?;
            let inside = set.iter().filter(|(path, _)| folder_of(path) == folder);
            let needed = inside.map(|(_, layout)| layout.size()).fold(0, u64::saturating_add);
            if let Some(free) = os::free_space(folder).filter(|&free| free < needed) {
                let message = format!(
                    "not enough space: {} are needed and {} are free",
                    size(needed),
                    size(free)
                );
                return Err(Error::new(ErrorKind::Io, message)
                    .in_file(folder.display())
                    .with_help("free some space, or write to another disk"));
            }
        }
        Ok(staging)
    }

    fn folders(&self) -> BTreeSet<&'a Path> {
        self.set.iter().map(|(path, _)| folder_of(path)).collect()
    }

    fn create_folder(&mut self, folder: &Path) -> Result<()> {
        let missing =
            folder.ancestors().take_while(|path| !path.as_os_str().is_empty() && !path.exists());
        for path in missing.collect::<Vec<_>>().into_iter().rev() {
            fs::create_dir_all(path).map_err(at(path))?;
            self.created_folders.push(path.to_owned());
        }
        Ok(())
    }

    pub(super) fn stage(
        &mut self,
        member: &'a Member,
        fill: impl FnOnce(&File) -> Result<()>,
    ) -> Result<()> {
        let failed = at(&member.path);
        let (file, temporary) =
            os::temporary_file(folder_of(&member.path)).map_err(&failed)?.into_parts();
        if let Ok(old) = member.path.metadata() {
            // Some file systems have no permissions to keep.
            let _ = file.set_permissions(old.permissions());
        }
        os::allocate(&file, member.layout.size()).map_err(&failed)?;
        fill(&file)?;
        if self.durable {
            file.sync_all().map_err(&failed)?;
        }
        self.staged.push_back((member, temporary));
        Ok(())
    }

    pub(super) fn commit(mut self) -> Result<()> {
        let mut begun = false;
        if let Err(error) = self.move_into_place(&mut begun) {
            return Err(if begun { self.keep_the_rest(error) } else { error });
        }
        if self.durable {
            self.folders().into_iter().for_each(os::sync_folder);
        }
        self.created_folders.clear();
        Ok(())
    }

    /// Sets `begun` once a file has been removed or put in place.
    fn move_into_place(&mut self, begun: &mut bool) -> Result<()> {
        if self.overwrite {
            let indexes =
                self.set.files.iter().filter(|member| member.is_index).map(|member| &member.path);
            for path in indexes.chain(&self.set.stale) {
                match fs::remove_file(path) {
                    Ok(()) => *begun = true,
                    Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                    Err(error) => return Err(at(path)(error)),
                }
            }
        }
        self.staged.make_contiguous().sort_by_key(|(member, _)| member.is_index);
        while let Some((member, temporary)) = self.staged.pop_front() {
            if let Err((temporary, error)) = self.place(temporary, &member.path) {
                self.staged.push_front((member, temporary));
                return Err(error);
            }
            *begun = true;
        }
        Ok(())
    }

    fn place(&self, mut temporary: TempPath, path: &Path) -> Result<(), (TempPath, Error)> {
        if !self.overwrite {
            temporary = match temporary.persist_noclobber(path) {
                Ok(()) => return Ok(()),
                Err(failure) if path.exists() => return Err((failure.path, exists(path))),
                // A file system without hard links may lack the rename that refuses to replace.
                Err(failure) => failure.path,
            };
        }
        if let Err(error) = os::replace(&temporary, path) {
            return Err((temporary, at(path)(error)));
        }
        temporary.disable_cleanup(true);
        Ok(())
    }

    /// The old files may be gone, and may have been the input, so the new ones must not go too.
    fn keep_the_rest(&mut self, error: Error) -> Error {
        let renames = self.staged.iter_mut().map(|(member, temporary)| {
            temporary.disable_cleanup(true);
            format!("{} to {}", temporary.display(), member.path.display())
        });
        let renames = renames.collect::<Vec<_>>().join(", ");
        error.with_help(format!(
            "the new files are whole and have been kept; to finish, rename {renames}"
        ))
    }
}

impl Drop for Staging<'_> {
    fn drop(&mut self) {
        self.staged.clear();
        for folder in self.created_folders.iter().rev() {
            // One that something else has written into since is rightly kept.
            let _ = fs::remove_dir(folder);
        }
    }
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

fn exists(path: &Path) -> Error {
    Error::new(ErrorKind::Exists, "the output already exists")
        .in_file(path.display())
        .with_help("pass `--force` to replace it")
}

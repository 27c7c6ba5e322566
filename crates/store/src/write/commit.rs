//! Swapping finished files for the old ones, so that a mixture never looks whole.
//!
//! One file is replaced by one rename. No system call does that for several, so a set goes in
//! three steps:
//!
//! 1. Every old file is moved into a folder `.tensorferry-*.old`, the one that readers open first.
//! 2. Every new file is moved into place, the weights after the rest, and their index last.
//! 3. The folder of old files is removed.
//!
//! Wherever that is cut short, a reader finds the old model, the new one, or one that lacks a file,
//! and no old file has been lost before the last new one is there. A failure undoes the moves.

use std::fs;
use std::path::{Path, PathBuf};

use indexmap::IndexSet;
use tempfile::TempPath;

use super::{FileSet, Member, at, os};
use crate::shards::whole_name;
use crate::source::is_absence;
use crate::{Error, ErrorKind, Folder, LocalFolder, Result};

/// The files that the set replaces or supersedes, in the order in which they must go. Fails if
/// there are any and that is not allowed.
pub(super) fn old_files(set: &FileSet, overwrite: bool) -> Result<Vec<PathBuf>> {
    let mut members: Vec<&Member> = set.files.iter().collect();
    members.sort_by_key(|member| std::cmp::Reverse(turn(member)));
    // An index goes before its shards, so that what is left never looks whole.
    let indexes = members.iter().filter(|member| member.is_index);
    let mut candidates: IndexSet<PathBuf> = indexes.map(|member| member.path.clone()).collect();
    for whole in &set.versioned {
        candidates.extend(versions_of(whole)?);
    }

    candidates.extend(members.iter().map(|member| member.path.clone()));

    let mut old = Vec::new();
    for path in candidates {
        let found = match path.symlink_metadata() {
            Err(error) if is_absence(&error) => continue,
            found => found.map_err(|error| Error::from(error).in_file(path.display()))?,
        };
        let leads_elsewhere = path.metadata().is_ok_and(|target| !target.is_file());
        if leads_elsewhere || !(found.is_file() || found.is_symlink()) {
            let error = Error::invalid("it exists and is not a regular file");
            return Err(error.in_file(path.display()));
        }
        if !overwrite {
            return Err(exists(&path));
        }
        old.push(path);
    }
    Ok(old)
}

/// The file `whole`, its shards and their index, as far as they exist.
fn versions_of(whole: &Path) -> Result<Vec<PathBuf>> {
    let mut names = LocalFolder::containing(whole).list("")?;
    names.retain(|name| whole.file_name() == Some(whole_name(name).as_ref()));
    names.sort_by_key(|name| !name.ends_with(".index.json"));
    Ok(names.into_iter().map(|name| whole.with_file_name(name)).collect())
}

/// New files appear in the order of this key, and old ones go in the opposite one.
fn turn(member: &Member) -> (bool, bool) {
    (member.is_index, member.layout.has_named_tensors())
}

/// Puts the `new` files in their places. The caller holds the folder's lock.
pub(super) fn swap(
    set: &FileSet,
    mut new: Vec<(&Member, TempPath)>,
    overwrite: bool,
    durable: bool,
) -> Result<()> {
    // Listed again, since another run may have finished while this one was writing.
    let old = old_files(set, overwrite)?;
    new.sort_by_key(|(member, _)| turn(member));
    let sync = || {
        if durable {
            let folders: IndexSet<&Path> = set.iter().map(|(path, _)| folder_of(path)).collect();
            folders.into_iter().for_each(os::sync_folder);
        }
    };
    if let [(member, _)] = &new[..]
        && old.iter().all(|path| *path == member.path)
    {
        let (member, temporary) = new.remove(0);
        place(temporary, &member.path, overwrite)?;
        sync();
        return Ok(());
    }

    let mut moves = Moves::default();
    let moved = moves.set_aside(&old).and_then(|()| moves.bring_in(new));
    if let Err(error) = moved {
        return Err(moves.undo(error));
    }
    // The new names must be on the disk before the old content leaves it.
    sync();
    for folder in moves.folders {
        // The new files are in place, whatever becomes of the old.
        let _ = fs::remove_dir_all(folder);
    }
    Ok(())
}

/// Removes the old files that a killed run had set aside in `folder`, if `set` would have replaced
/// every one of them. The caller has put `set` in place, and still holds the lock.
pub(super) fn clear_superseded(set: &FileSet, folder: &Path) {
    let is_superseded = |name: &String| {
        let is_named = |path: &Path, name: &str| {
            folder_of(path) == folder && path.file_name() == Some(name.as_ref())
        };
        set.iter().any(|(path, _)| is_named(path, name))
            || set.versioned.iter().any(|whole| is_named(whole, &whole_name(name)))
    };
    let listing = LocalFolder::new(folder);
    for aside in listing.sub_folders().unwrap_or_default() {
        if aside.starts_with(".tensorferry-")
            && aside.ends_with(".old")
            && listing.list(&aside).is_ok_and(|names| names.iter().all(is_superseded))
        {
            let _ = fs::remove_dir_all(folder.join(aside));
        }
    }
}

/// What has been done so far, so that it can be undone.
#[derive(Default)]
struct Moves {
    /// The folders that hold the old files: one in each folder that had some.
    folders: Vec<PathBuf>,
    /// Where each old file was, and where it is.
    old: Vec<(PathBuf, PathBuf)>,
    new: Vec<PathBuf>,
}

impl Moves {
    fn set_aside(&mut self, old: &[PathBuf]) -> Result<()> {
        for path in old {
            let aside = self.folder_beside(path)?.join(path.file_name().unwrap_or_default());
            fs::rename(path, &aside).map_err(at(path))?;
            self.old.push((path.clone(), aside));
        }
        Ok(())
    }

    fn folder_beside(&mut self, path: &Path) -> Result<PathBuf> {
        let parent = folder_of(path);
        if let Some(known) = self.folders.iter().find(|folder| folder_of(folder) == parent) {
            return Ok(known.clone());
        }
        let made = os::folder_for_old_files(parent).map_err(at(parent))?;
        self.folders.push(made.clone());
        Ok(made)
    }

    fn bring_in(&mut self, new: Vec<(&Member, TempPath)>) -> Result<()> {
        for (member, temporary) in new {
            place(temporary, &member.path, false)?;
            self.new.push(member.path.clone());
        }
        Ok(())
    }

    /// Goes back through the same states, and so never shows a mixture either.
    fn undo(self, error: Error) -> Error {
        let removed = self.new.iter().rev().try_for_each(fs::remove_file);
        let restore = || self.old.iter().rev().try_for_each(|(was, is)| fs::rename(is, was));
        if removed.and_then(|()| restore()).is_err() && !self.folders.is_empty() {
            let folders = self.folders.iter().map(|folder| folder.display().to_string());
            let folders = crate::text::list(folders);
            return error
                .with_help(format!("the old files are kept; move them back from {folders}"));
        }
        for folder in self.folders {
            let _ = fs::remove_dir(folder);
        }
        error
    }
}

fn place(mut temporary: TempPath, path: &Path, overwrite: bool) -> Result<()> {
    if !overwrite {
        temporary = match temporary.persist_noclobber(path) {
            Ok(()) => return Ok(()),
            Err(_) if path.exists() => return Err(exists(path)),
            // A file system without hard links may lack the rename that refuses to replace.
            Err(failure) => failure.path,
        };
    }
    os::replace(&temporary, path).map_err(at(path))?;
    temporary.disable_cleanup(true);
    Ok(())
}

pub(super) fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

fn exists(path: &Path) -> Error {
    Error::new(ErrorKind::Exists, "the output already exists")
        .in_file(path.display())
        .with_help("pass `options.writer.overwrite` to replace it")
}

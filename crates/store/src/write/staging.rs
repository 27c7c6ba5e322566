//! The files of a set while they are being written: under temporary names, beside their places.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fs;
use std::path::{Path, PathBuf};

use tempfile::TempPath;

use super::claim::Claim;
use super::commit::{self, folder_of};
use super::fill::Blank;
use super::{FileSet, Member, at, os};
use crate::text::size;
use crate::{Error, ErrorKind, Result};

/// Dropping it removes the temporary files, and the folders that were made for them.
pub(super) struct Staging<'a> {
    set: &'a FileSet,
    overwrite: bool,
    durable: bool,
    files: Vec<(&'a Member, TempPath)>,
    claims: BTreeMap<&'a Path, Claim>,
    created_folders: Vec<PathBuf>,
}

impl<'a> Staging<'a> {
    /// Makes every file at its full size, once it is clear that the set may be written.
    pub(super) fn begin(set: &'a FileSet, overwrite: bool, sync: bool) -> Result<Self> {
        let mut seen = HashSet::new();
        if let Some((twice, _)) = set.iter().find(|(path, _)| !seen.insert(*path)) {
            return Err(Error::invalid("two outputs have this path").in_file(twice.display()));
        }
        let replaces = !commit::old_files(set, overwrite)?.is_empty();
        let mut staging = Self {
            set,
            overwrite,
            durable: sync || replaces,
            files: Vec::new(),
            claims: BTreeMap::new(),
            created_folders: Vec::new(),
        };
        for folder in staging.folders() {
            staging.create_folder(folder)?;
            let paths = set.iter().map(|(path, _)| path);
            let outputs: Vec<&Path> = paths.filter(|path| folder_of(path) == folder).collect();
            let claim = Claim::new(folder, &outputs).map_err(at(outputs[0]))?;
            staging.claims.insert(folder, claim);
        }
        // Only now, because what killed runs had left may have been in the way.
        for folder in staging.folders() {
            check_space(set, folder)?;
        }
        for member in &set.files {
            let claim = &staging.claims[folder_of(&member.path)];
            staging.files.push((member, create_blank(member, claim).map_err(at(&member.path))?));
        }
        Ok(staging)
    }

    pub(super) fn blanks(&self) -> Vec<Blank<'_>> {
        let mut blanks = Vec::new();
        for (member, temporary) in &self.files {
            blanks.push(Blank { temporary, path: &member.path, layout: &member.layout });
        }
        blanks
    }

    /// Makes the filled files ready to appear.
    pub(super) fn finish(&self) -> Result<()> {
        for (member, temporary) in &self.files {
            if self.durable {
                let synced = os::open_to_write(temporary).and_then(|file| file.sync_all());
                synced.map_err(at(&member.path))?;
            }
            if let Ok(old) = member.path.metadata()
                && !member.layout.is_private
            {
                // Some file systems have no permissions to keep.
                let _ = fs::set_permissions(temporary, old.permissions());
            }
        }
        Ok(())
    }

    /// Moves the files into place.
    pub(super) fn commit(mut self) -> Result<()> {
        let _lock = self.folders().first().and_then(|top| os::lock_folder(top));
        commit::swap(self.set, std::mem::take(&mut self.files), self.overwrite, self.durable)?;
        self.created_folders.clear();
        if self.overwrite {
            for folder in self.folders() {
                commit::clear_superseded(self.set, folder);
            }
        }
        Ok(())
    }

    /// A folder comes before those in it.
    fn folders(&self) -> BTreeSet<&'a Path> {
        self.set.iter().map(|(path, _)| folder_of(path)).collect()
    }

    fn create_folder(&mut self, folder: &Path) -> Result<()> {
        let is_missing = |path: &&Path| !path.as_os_str().is_empty() && !path.exists();
        let missing: Vec<&Path> = folder.ancestors().take_while(is_missing).collect();
        for path in missing.into_iter().rev() {
            fs::create_dir_all(path).map_err(at(path))?;
            self.created_folders.push(path.to_owned());
        }
        Ok(())
    }
}

impl Drop for Staging<'_> {
    fn drop(&mut self) {
        self.files.clear();
        self.claims.clear();
        for folder in self.created_folders.iter().rev() {
            // One that something else has written into since is rightly kept.
            let _ = fs::remove_dir(folder);
        }
    }
}

fn create_blank(member: &Member, claim: &Claim) -> std::io::Result<TempPath> {
    let (file, temporary) = claim.temporary_file(&member.path)?;
    if member.layout.is_private {
        os::make_private(&file);
    } else if let Ok(old) = member.path.metadata() {
        os::keep_private(&file, &old);
    }
    os::allocate(&file, member.layout.size())?;
    Ok(temporary)
}

fn check_space(set: &FileSet, folder: &Path) -> Result<()> {
    let inside = set.iter().filter(|(path, _)| folder_of(path).starts_with(folder));
    let needed = inside.map(|(_, layout)| layout.size()).fold(0, u64::saturating_add);
    let Some(free) = os::free_space(folder).filter(|&free| free < needed) else { return Ok(()) };
    let message =
        format!("not enough space: {} are needed and {} are free", size(needed), size(free));
    Err(Error::new(ErrorKind::Io, message)
        .in_file(folder.display())
        .with_help("free some space, or write to another disk"))
}

//! The system calls that differ between platforms, each with a portable fallback.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};

#[cfg(unix)]
pub(super) fn write_all_at(file: &File, bytes: &[u8], offset: u64) -> io::Result<()> {
    std::os::unix::fs::FileExt::write_all_at(file, bytes, offset)
}

#[cfg(windows)]
pub(super) fn write_all_at(file: &File, bytes: &[u8], offset: u64) -> io::Result<()> {
    let mut done = 0;
    while done < bytes.len() {
        match std::os::windows::fs::FileExt::seek_write(file, &bytes[done..], offset + done as u64)?
        {
            0 => return Err(io::ErrorKind::WriteZero.into()),
            written => done += written,
        }
    }
    Ok(())
}

/// Has the kernel copy `range` of `from` to `offset` in `to`. On `false` the caller copies it by reading
/// and writing, which also gives the better error if there is one.
#[cfg(target_os = "linux")]
pub(super) fn copy_range(from: &File, mut range: Range<u64>, to: &File, mut offset: u64) -> bool {
    while !range.is_empty() {
        let len = (range.end - range.start) as usize;
        if !matches!(
            rustix::fs::copy_file_range(from, Some(&mut range.start), to, Some(&mut offset), len),
            Ok(1..)
        ) {
            return false;
        }
    }
    true
}

#[cfg(not(target_os = "linux"))]
pub(super) fn copy_range(_from: &File, _range: Range<u64>, _to: &File, _offset: u64) -> bool {
    false
}

/// Gives the file its size, and its blocks where that is possible: writing into them is faster.
pub(super) fn allocate(file: &File, size: u64) -> io::Result<()> {
    #[cfg(target_os = "linux")]
    match rustix::fs::fallocate(file, rustix::fs::FallocateFlags::empty(), 0, size) {
        Ok(()) => return Ok(()),
        // A quota does not show in the disk's free space.
        Err(full @ (rustix::io::Errno::NOSPC | rustix::io::Errno::DQUOT)) => {
            return Err(full.into());
        }
        Err(_) => {}
    }
    file.set_len(size)
}

/// The bytes free for this user on the disk of `folder`, where the platform and the file system say.
#[cfg(unix)]
pub(super) fn free_space(folder: &Path) -> Option<u64> {
    let disk = rustix::fs::statvfs(folder).ok().filter(|disk| disk.f_blocks > 0)?;
    Some(disk.f_bavail.saturating_mul(disk.f_frsize))
}

#[cfg(not(unix))]
pub(super) fn free_space(_folder: &Path) -> Option<u64> {
    None
}

/// Renames `from` over `to`. On some file systems Windows replaces no file that is open, as one is when it is
/// converted onto itself, but does let it be moved aside.
pub(super) fn replace(from: &Path, to: &Path) -> io::Result<()> {
    match fs::rename(from, to) {
        Err(error)
            if cfg!(windows) && error.kind() == io::ErrorKind::PermissionDenied && to.is_file() =>
        {
            let aside = from.with_extension("old.tmp");
            fs::rename(to, &aside)?;
            fs::rename(from, to).inspect_err(|_| drop(fs::rename(&aside, to)))?;
            // The new file is in place, whatever becomes of the old.
            let _ = fs::remove_file(aside);
            Ok(())
        }
        renamed => renamed,
    }
}

/// Makes renames in `folder` durable. Windows and some network file systems cannot, which is no error.
pub(super) fn sync_folder(folder: &Path) {
    let _ = File::open(folder).and_then(|folder| folder.sync_all());
}

#[cfg(unix)]
pub(super) fn machine_name() -> Vec<u8> {
    rustix::system::uname().nodename().to_bytes().to_vec()
}

#[cfg(not(unix))]
pub(super) fn machine_name() -> Vec<u8> {
    std::env::var_os("COMPUTERNAME").unwrap_or_default().into_encoded_bytes()
}

/// A new, empty folder in `folder`, for files that are being replaced.
pub(super) fn folder_for_old_files(folder: &Path) -> io::Result<PathBuf> {
    let made =
        tempfile::Builder::new().prefix(".tensorferry-").suffix(".old").tempdir_in(folder)?;
    // Its path has been made absolute, and the caller compares it with others.
    Ok(folder.join(made.keep().file_name().unwrap_or_default()))
}

pub(super) fn open_to_write(path: &Path) -> io::Result<File> {
    File::options().write(true).open(path)
}

/// Lets nobody read `file` who may not read the `old` one that it will replace.
#[cfg(unix)]
pub(super) fn keep_private(file: &File, old: &fs::Metadata) {
    use std::os::unix::fs::PermissionsExt;

    const OWNER_WRITES: u32 = 0o200;
    // Some file systems have no permissions to keep.
    let _ =
        file.set_permissions(PermissionsExt::from_mode(old.permissions().mode() | OWNER_WRITES));
}

#[cfg(not(unix))]
pub(super) fn keep_private(_file: &File, _old: &fs::Metadata) {}

/// Lets only its owner read and write `file`.
pub(super) fn make_private(file: &File) {
    // Some file systems have no permissions to set.
    #[cfg(unix)]
    let _ = file.set_permissions(std::os::unix::fs::PermissionsExt::from_mode(0o600));
    #[cfg(not(unix))]
    let _ = file;
}

/// Waits until no other run is moving files into `folder`, and keeps those out while the result
/// lives. Windows and some network file systems cannot lock a folder, which is no error.
pub(super) fn lock_folder(folder: &Path) -> Option<File> {
    let folder = File::open(folder).ok()?;
    folder.lock().ok()?;
    Some(folder)
}

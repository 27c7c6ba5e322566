//! Folders of files: on disk, or wherever else a model lives.

use std::fmt;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::text::printable;
use crate::{Error, FileSource, Result, Source};

/// Named files, such as a model's shards, config and tokenizer.
pub trait Folder: Send + Sync {
    /// What errors call it: a path or an address.
    fn name(&self) -> &str;

    /// The names of the files directly in the sub-folder `under` (`""` for the top), sorted. A sub-folder
    /// that does not exist has none.
    fn list(&self, under: &str) -> Result<Vec<String>>;

    /// The names of the folders directly in it, sorted, if that can be told.
    fn sub_folders(&self) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    /// Says that these files are about to be opened and their headers read. A remote folder uses
    /// it to fetch them side by side.
    fn will_open(&self, _paths: &[&str]) {}

    /// Whether `path` is a link to some unrelated file outside the folder, which must not be copied
    /// into an output.
    fn links_outside(&self, _path: &str) -> bool {
        false
    }

    /// Opens a file by its relative path, with `/` between the parts; `None` if there is no such file.
    /// A path that leads out of the folder is an error.
    fn open(&self, path: &str) -> Result<Option<Arc<dyn Source>>>;
}

impl dyn Folder + '_ {
    /// Opens a file that must be there.
    pub fn require(&self, path: &str) -> Result<Arc<dyn Source>> {
        self.open(path)?.ok_or_else(|| {
            Error::not_found(format!("the file `{}` is missing", printable(path)))
                .in_file(self.name())
                .with_help("download it into the same folder")
        })
    }

    /// Fails unless `path` is relative and stays inside a folder, on every platform.
    pub fn check_path(path: &str) -> Result<()> {
        let stays = |part: &str| part != ".." && !part.is_empty();
        if path.split('/').all(stays)
            && !path.contains(|c: char| c == '\\' || c == ':' || c.is_control())
        {
            return Ok(());
        }
        Err(Error::malformed(format!("the path `{}` leads outside its folder", printable(path))))
    }
}

impl fmt::Debug for dyn Folder + '_ {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Folder({:?})", self.name())
    }
}

/// A folder within another.
#[derive(Clone, Debug)]
pub struct SubFolder {
    parent: Arc<dyn Folder>,
    path: String,
    name: String,
}

impl SubFolder {
    /// The folder at `path` in `parent`.
    pub fn new(parent: Arc<dyn Folder>, path: &str) -> Self {
        let name = format!("{}/{path}", parent.name().trim_end_matches('/'));
        Self { parent, path: path.to_owned(), name }
    }

    fn in_parent(&self, path: &str) -> String {
        format!("{}/{path}", self.path).trim_end_matches('/').to_owned()
    }
}

impl Folder for SubFolder {
    fn name(&self) -> &str {
        &self.name
    }

    fn list(&self, under: &str) -> Result<Vec<String>> {
        self.parent.list(&self.in_parent(under))
    }

    fn will_open(&self, paths: &[&str]) {
        let paths: Vec<String> = paths.iter().map(|path| self.in_parent(path)).collect();
        self.parent.will_open(&paths.iter().map(String::as_str).collect::<Vec<_>>());
    }

    fn open(&self, path: &str) -> Result<Option<Arc<dyn Source>>> {
        self.parent.open(&self.in_parent(path))
    }

    fn links_outside(&self, path: &str) -> bool {
        self.parent.links_outside(&self.in_parent(path))
    }
}

/// A [`Folder`] on disk. Symbolic links in it are followed, because a Hugging Face cache is made of them.
#[derive(Clone, Debug)]
pub struct LocalFolder {
    path: PathBuf,
    name: String,
}

impl LocalFolder {
    /// The folder at `path`.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        let path = path.into();
        let name =
            if path.as_os_str().is_empty() { ".".to_owned() } else { path.display().to_string() };
        Self { path, name }
    }

    /// The folder that holds `file`.
    pub fn containing(file: impl AsRef<Path>) -> Self {
        Self::new(file.as_ref().parent().unwrap_or(Path::new("")))
    }

    fn entries(&self, under: &str, folders: bool) -> Result<Vec<String>> {
        let folder = Path::new(".").join(&self.path).join(under);
        let failed = |error| Error::from(error).in_file(&self.name);
        let entries = match folder.read_dir() {
            Err(error) if is_absence(&error) => return Ok(Vec::new()),
            entries => entries.map_err(failed)?,
        };
        let mut names = Vec::new();
        for entry in entries {
            let entry = entry.map_err(failed)?;
            if entry.path().is_dir() == folders {
                names.extend(entry.file_name().into_string());
            }
        }
        names.sort();
        Ok(names)
    }
}

/// Whether the error says that nothing is there. Any other leaves that unknown.
pub(crate) fn is_absence(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory)
}

impl Folder for LocalFolder {
    fn name(&self) -> &str {
        &self.name
    }

    fn list(&self, under: &str) -> Result<Vec<String>> {
        if !under.is_empty() {
            <dyn Folder>::check_path(under)?;
        }
        self.entries(under, false)
    }

    fn sub_folders(&self) -> Result<Vec<String>> {
        self.entries("", true)
    }

    /// People link a tokenizer to their base's, which has the same name, and the Hugging Face cache
    /// links every file to a blob.
    fn links_outside(&self, path: &str) -> bool {
        let (top, path) = (Path::new(".").join(&self.path), self.path.join(path));
        let (Ok(top), Ok(real)) = (top.canonicalize(), path.canonicalize()) else { return false };
        let is_blob = real.parent().is_some_and(|parent| parent.ends_with("blobs"));
        !real.starts_with(top) && real.file_name() != path.file_name() && !is_blob
    }

    fn open(&self, path: &str) -> Result<Option<Arc<dyn Source>>> {
        <dyn Folder>::check_path(path).map_err(|error| error.in_file(&self.name))?;
        let path = self.path.join(path);
        match path.symlink_metadata() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            _ => Ok(Some(Arc::new(FileSource::open(path)?))),
        }
    }
}

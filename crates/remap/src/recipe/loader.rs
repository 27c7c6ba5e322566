//! Finding the recipe that an `extends` or a `use` names: a built-in one, or a file.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tensorferry_store::{Error, FileSource, Limits, Result, Source};

use super::table::{Document, Node};
use super::{catalog, check_format};

/// How many recipes deep `extends` and `use` may lead. The built-in ones take up to 8 of these.
const MAX_DEPTH: usize = 32;
/// How many files one recipe may draw on.
const MAX_FILES: usize = 64;

/// What tells one recipe from another, however it was spelt.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Identity {
    BuiltIn(String),
    File(PathBuf),
}

impl Identity {
    fn of_file(path: &Path) -> Self {
        // If there is no such file, opening it will say so.
        Self::File(path.canonicalize().unwrap_or_else(|_| path.to_owned()))
    }

    /// Of the recipe that `name` names. A built-in one's name has no dot and no slash.
    pub(super) fn named(name: &Node) -> Result<Self> {
        Ok(match path_in(name)? {
            Some(path) => Self::of_file(&path),
            None => Self::BuiltIn(name.string()?),
        })
    }
}

/// Reads each file once, and knows which recipes it is in the middle of.
pub(super) struct Loader {
    trees: HashMap<Identity, Arc<Node>>,
    /// Outermost first, with their names.
    chain: Vec<(Identity, String)>,
}

impl Loader {
    pub(super) fn new(root: &Document) -> Self {
        let mut chain = Vec::new();
        if let Some(path) = &root.path {
            chain.push((Identity::of_file(path), root.name.clone()));
        }
        Self { trees: HashMap::new(), chain }
    }

    /// Runs `work` on the tree of the recipe that `name` names.
    pub(super) fn enter<T>(
        &mut self,
        name: &Node,
        work: impl FnOnce(&mut Self, &Node) -> Result<T>,
    ) -> Result<T> {
        let identity = Identity::named(name)?;
        if let Some(start) = self.chain.iter().position(|(outer, _)| *outer == identity) {
            let mut names: Vec<&str> = self.chain[start..].iter().map(|(_, x)| &**x).collect();
            names.push(names[0]);
            let message = format!("the recipes form a cycle: {}", names.join(" -> "));
            return Err(name.place.error(message, "move what they share into a file of its own"));
        }
        if self.chain.len() == MAX_DEPTH {
            let message = format!("`extends` and `use` lead more than {MAX_DEPTH} recipes deep");
            return Err(name.place.error(message, "merge some of them"));
        }
        let tree = self.tree(name, &identity)?;
        self.chain.push((identity, tree.place.document().name.clone()));
        let result = work(self, &tree);
        self.chain.pop();
        result
    }

    fn tree(&mut self, name: &Node, identity: &Identity) -> Result<Arc<Node>> {
        let Some(path) = path_in(name)? else {
            return catalog::tree(name.text()?).map_err(|error| name.place.blame(error));
        };
        if let Some(tree) = self.trees.get(identity) {
            return Ok(tree.clone());
        }
        if self.trees.len() == MAX_FILES {
            let message = format!("a recipe draws on at most {MAX_FILES} files");
            return Err(name.place.error(message, "merge some of them"));
        }
        let document = read(&path).map_err(|error| {
            let message = format!("cannot read {}: {}", path.display(), error.message());
            let error = Error::new(error.kind(), message);
            name.place.blame(error.with_help("a path here is relative to this recipe's folder"))
        })?;
        let tree = Arc::new(Node::parse(&Arc::new(document))?);
        // Shown at the line that names it, so that no line of some other TOML file is printed.
        if tree.child("format").is_none() {
            let message = format!("{} is not a recipe", path.display());
            return Err(name.place.error(message, "a recipe begins with `format = 1`"));
        }
        check_format(&tree)?;
        self.trees.insert(identity.clone(), tree.clone());
        Ok(tree)
    }
}

pub(super) fn read(path: &Path) -> Result<Document> {
    let source: &dyn Source = &FileSource::open(path)?;
    let (name, text) = (source.name().to_owned(), source.read_text(&Limits::default())?);
    Ok(Document { name, text, path: Some(path.to_owned()), built_in: false })
}

/// The file that `name` names, unless it names a built-in recipe.
fn path_in(name: &Node) -> Result<Option<PathBuf>> {
    let text = name.text()?;
    if !text.contains(['.', '/', '\\']) {
        return Ok(None);
    }
    let Some(own) = &name.place.document().path else {
        let message = "this recipe was not read from a file, so it can name only built-in ones";
        return Err(name.place.error(message, "save it as a file, and open that"));
    };
    let path = Path::new(text);
    if path.has_root() || path.extension().is_none_or(|extension| extension != "toml") {
        let message =
            "this is neither a built-in recipe's name nor a relative path to a .toml file";
        return Err(name.place.error(message, "write it like \"base.toml\" or \"../base.toml\""));
    }
    Ok(Some(own.with_file_name(path)))
}

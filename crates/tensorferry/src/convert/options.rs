//! What a conversion can be asked to do.

use std::path::{Path, PathBuf};

use tensorferry_remap::Builtins;

use super::MetadataEdit;
use crate::{Format, NameFilter, Recipe, Result, Writer};

/// The options of [`convert`](crate::convert) and [`Conversion::plan`](crate::Conversion::plan).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ConvertOptions {
    /// The output's format. By default the recipe's, else the extension's; safetensors for a folder.
    pub format: Option<Format>,
    /// `f32`, `f16`, `bf16`, `f64`, or a quantisation such as `q8_0` or `q4_k_m`. It applies to floating and
    /// quantised tensors, within the recipe's policy.
    pub dtype: Option<String>,
    /// Lets a cast turn finite values infinite.
    pub allow_overflow: bool,
    /// Includes, excludes and renames, which apply before the recipe.
    pub filter: NameFilter,
    /// Which recipe to run.
    pub recipe: RecipeChoice,
    /// Runs the recipe backwards.
    pub reverse: bool,
    /// The recipe's further inputs, by name.
    pub with: Vec<(String, PathBuf)>,
    /// Values for the recipe's variables: JSON, or else plain text.
    pub set: Vec<(String, String)>,
    /// The built-ins that the recipe may call. By default, [`builtins`](crate::builtins()).
    pub builtins: Builtins,
    /// Makes missing and mis-shaped tensors warnings, and leaves them out.
    pub allow_incomplete: bool,
    /// Changes to the output's metadata, in order.
    pub metadata: Vec<MetadataEdit>,
    /// Puts torch or Paddle output under this key.
    pub wrap: Option<String>,
    /// Writes shards with an index, or a split GGUF, of at most this many bytes of tensors each.
    pub max_shard_size: Option<u64>,
    /// Threads, overwriting, syncing, progress and cancellation.
    pub writer: Writer,
}

impl Default for ConvertOptions {
    fn default() -> Self {
        Self {
            format: None,
            dtype: None,
            allow_overflow: false,
            filter: NameFilter::new(),
            recipe: RecipeChoice::Automatic,
            reverse: false,
            with: Vec::new(),
            set: Vec::new(),
            builtins: crate::builtins(),
            allow_incomplete: false,
            metadata: Vec::new(),
            wrap: None,
            max_shard_size: None,
            writer: Writer::new(),
        }
    }
}

/// Which recipe a conversion runs.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub enum RecipeChoice {
    /// A folder with a `config.json` going to GGUF picks its own, and so does the way back. Others have none.
    #[default]
    Automatic,
    /// None: every tensor keeps its name.
    None,
    /// This one.
    Given(Box<Recipe>),
}

impl RecipeChoice {
    /// `none`, a built-in recipe's name, or the path of a recipe's file.
    pub fn from_name(name: impl AsRef<Path>) -> Result<Self> {
        let path = name.as_ref();
        let bare = path.to_str().filter(|name| !name.contains(['/', '\\', '.']));
        match bare {
            Some("none") => Ok(Self::None),
            Some(name)
                if Recipe::built_in_names().any(|known| known == name) || !path.is_file() =>
            {
                let file = path.with_extension("toml");
                Recipe::built_in(name).map(Self::from).map_err(|error| match file.is_file() {
                    true => error.with_help(format!("for the file, write `{}`", file.display())),
                    false => error,
                })
            }
            _ => Recipe::open(path).map(Self::from),
        }
    }
}

impl From<Recipe> for RecipeChoice {
    fn from(recipe: Recipe) -> Self {
        Self::Given(Box::new(recipe))
    }
}

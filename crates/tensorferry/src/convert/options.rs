//! What a conversion can be asked to do.

use std::path::{Path, PathBuf};

use tensorferry_remap::Builtins;

use tensorferry_target::{MetadataEdit, Target};

use crate::{Error, Format, NameFilter, Opener, Recipe, Result, Writer};

/// The options of [`convert`](crate::convert) and [`Conversion::plan`](crate::Conversion::plan).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ConvertOptions {
    /// The output's format. By default the recipe's, else the extension's; safetensors for a folder.
    pub format: Option<Format>,
    /// The runtime to write for: one of [`targets`](crate::targets), or your own. By default, the
    /// format's usual one.
    pub target: Option<&'static dyn Target>,
    /// `f32`, `f16`, `bf16`, `f64`, or a quantisation such as `q8_0` or `q4_k_m`. It applies to floating and
    /// quantised tensors, within the recipe's policy. Several, with commas between, give a GGUF
    /// each in the output folder, from one read of the input. `same` keeps the input's quantisation.
    pub dtype: Option<String>,
    /// How many neighbours share a scale, in the integer types of MLX and vLLM.
    pub group_size: Option<usize>,
    /// Lets a cast turn finite values infinite.
    pub allow_overflow: bool,
    /// llama-imatrix's file, by which quantising weighs each column.
    pub imatrix: Option<PathBuf>,
    /// A text from which llama-imatrix makes that file, which is kept beside the output.
    pub calibrate: Option<PathBuf>,
    /// A text on which llama-perplexity measures each GGUF's divergence from the unquantised model.
    pub measure: Option<PathBuf>,
    /// A GGUF whose tensors' types are copied. Only its header is read.
    pub types_from: Option<PathBuf>,
    /// Patterns of output tensors, each with the type that they get in spite of the mix.
    pub tensor_types: Vec<(String, String)>,
    /// Chooses each tensor's type, for the least loss in weights of at most this many bytes.
    pub target_size: Option<u64>,
    /// Further checkpoints, of which and the input the mean is taken.
    pub average: Vec<PathBuf>,
    /// A weight for the input, and then one for each of those. By default they are equal.
    pub average_weights: Vec<f64>,
    /// Dequantises FP8, GPTQ, AWQ and the like. A `dtype`, an adapter and GGUF output all imply it.
    pub dequantize: bool,
    /// Adapters to merge into the input, in order.
    pub lora: Vec<PathBuf>,
    /// How much the adapters weigh. By default 1.
    pub lora_scale: f64,
    /// A further factor for each of `lora`, or none.
    pub lora_scales: Vec<f64>,
    /// The base model, where the input is an adapter. A GGUF is then an adapter for llama.cpp, and
    /// any other output is the merged model.
    pub base: Option<PathBuf>,
    /// Writes the model's vision or audio projector, and not its language model.
    pub mmproj: bool,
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
    /// Writes a model that lacks something, such as one rank's tensors or some that a recipe wants.
    pub allow_incomplete: bool,
    /// Writes a file that its runtime is known to compute wrongly on ordinary input, or that ruins
    /// the weights.
    pub allow_inexact: bool,
    /// The model's name, in its metadata, its card and the names of its GGUFs.
    pub name: Option<String>,
    /// The command that a model card says the files were made with.
    pub command: Option<String>,
    /// Changes to the output's metadata, in order.
    pub metadata: Vec<MetadataEdit>,
    /// Puts torch or Paddle output under this key.
    pub wrap: Option<String>,
    /// From torch to torch, keeps what the file has beside its weights, such as `hyper_parameters`,
    /// but not an optimizer's state.
    pub keep_values: bool,
    /// Writes shards with an index, or a split GGUF, of at most this many bytes of tensors each.
    pub max_shard_size: Option<u64>,
    /// `(k, n)` writes only the `k`th of `n` shares of the shards, counting from 1. All the shares
    /// together are the bytes of a single run.
    pub part: Option<(usize, usize)>,
    /// Opens the input, and whatever else these options name.
    pub opener: Opener,
    /// Threads, overwriting, syncing, progress and cancellation.
    pub writer: Writer,
}

impl Default for ConvertOptions {
    fn default() -> Self {
        Self {
            format: None,
            target: None,
            dtype: None,
            group_size: None,
            allow_overflow: false,
            imatrix: None,
            calibrate: None,
            measure: None,
            types_from: None,
            tensor_types: Vec::new(),
            target_size: None,
            average: Vec::new(),
            average_weights: Vec::new(),
            dequantize: false,
            lora: Vec::new(),
            lora_scale: 1.0,
            lora_scales: Vec::new(),
            base: None,
            mmproj: false,
            filter: NameFilter::new(),
            recipe: RecipeChoice::Automatic,
            reverse: false,
            with: Vec::new(),
            set: Vec::new(),
            builtins: crate::builtins(),
            allow_incomplete: false,
            allow_inexact: false,
            name: None,
            command: None,
            metadata: Vec::new(),
            wrap: None,
            keep_values: false,
            max_shard_size: None,
            part: None,
            opener: Opener::new(),
            writer: Writer::new(),
        }
    }
}

/// Which recipe a conversion runs.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub enum RecipeChoice {
    /// The built-in ones that take the model to the target's layout, where it needs any.
    #[default]
    Automatic,
    /// None: every tensor keeps its name.
    None,
    /// This one.
    Given(Box<Recipe>),
    /// Each of these in turn. Only the last can be [`Automatic`](Self::Automatic).
    Chain(Vec<RecipeChoice>),
}

impl RecipeChoice {
    /// The recipes that it names, and whether built-in ones are to be chosen after those.
    pub(super) fn flatten(&self) -> Result<(Vec<Recipe>, bool)> {
        let (mut recipes, mut chooses) = (Vec::new(), false);
        match self {
            Self::Automatic => chooses = true,
            Self::None => {}
            Self::Given(recipe) => recipes.push((**recipe).clone()),
            Self::Chain(choices) => {
                for choice in choices {
                    if chooses {
                        return Err(Error::invalid(
                            "only the last recipe of a chain can be `auto`",
                        ));
                    }
                    let (more, then_chooses) = choice.flatten()?;
                    recipes.extend(more);
                    chooses = then_chooses;
                }
            }
        }
        Ok((recipes, chooses))
    }

    /// `auto`, `none`, a built-in recipe's name, or the path of a recipe's file.
    pub fn from_name(name: impl AsRef<Path>) -> Result<Self> {
        let path = name.as_ref();
        let bare = path.to_str().filter(|name| !name.contains(['/', '\\', '.']));
        match bare {
            Some("auto") => Ok(Self::Automatic),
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
            _ if path.exists() => Recipe::open(path).map(Self::from),
            _ => match path.to_str().filter(|name| !name.contains(['/', '\\'])) {
                // A name such as `qwen2.5` has a dot, and is still no file's.
                Some(name) if !name.ends_with(".toml") => Recipe::built_in(name).map(Self::from),
                _ => Recipe::open(path).map(Self::from).map_err(|error| or_built_in(error, path)),
            },
        }
    }
}

/// Adds the way out to the error for a missing file that is called like a built-in recipe.
fn or_built_in(error: Error, path: &Path) -> Error {
    let stem = path.file_stem().unwrap_or_default();
    match Recipe::built_in_names().find(|known| stem == *known) {
        Some(name) => error.with_help(format!("for the built-in recipe, write `{name}`")),
        None => error,
    }
}

impl From<Recipe> for RecipeChoice {
    fn from(recipe: Recipe) -> Self {
        Self::Given(Box::new(recipe))
    }
}

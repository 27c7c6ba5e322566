//! The options, resolved once: parsed into types, and checked against each other.
//!
//! Nothing here looks at the model, so a mistake on the command line is found before any work.

use std::path::Path;
use std::sync::Arc;

use tensorferry_quant::Mix;

use super::destination::Destination;
use super::{ConvertOptions, RecipeChoice};
use crate::quantise::Quantiser;
use crate::{Builtins, Error, Format, Opener, Recipe, Result};

/// What a conversion is to do.
#[derive(Clone)]
pub(super) struct Request<'a> {
    /// For the options that need no resolving.
    pub(super) options: &'a ConvertOptions,
    pub(super) destination: Destination,
    /// One for each version of the model to write. `None` leaves the dtypes to the recipe.
    pub(super) precisions: Vec<Option<Precision>>,
    /// The recipe that the user named, the right way round.
    pub(super) recipe: Option<Recipe>,
    /// Whether a built-in recipe is to be looked for.
    pub(super) is_automatic: bool,
    /// The names of `--set` and `--with` that were for an earlier recipe.
    pub(super) spent: &'static [&'static str],
    /// What has the last word on the dtypes, if more than a mix's name is asked for.
    pub(super) quantiser: Option<Arc<Quantiser>>,
    /// The options' built-ins, whose mixes may be left to the quantiser.
    pub(super) builtins: Builtins,
}

impl<'a> Request<'a> {
    pub(super) fn resolve(
        options: &'a ConvertOptions,
        output: &Path,
        opener: &Opener,
    ) -> Result<Self> {
        let recipe = match &options.recipe {
            RecipeChoice::Given(recipe) if options.reverse => Some(recipe.reverse()?),
            RecipeChoice::Given(recipe) => Some((**recipe).clone()),
            RecipeChoice::Automatic | RecipeChoice::None => None,
        };
        let quantiser = Quantiser::new(options, opener)?;
        let mut builtins = options.builtins.clone();
        if let Some(quantiser) = &quantiser {
            builtins = quantiser.defer_mixes(builtins);
        }
        let request = Self {
            quantiser: quantiser.map(Arc::new),
            builtins,
            options,
            destination: Destination::new(output, options)?,
            precisions: precisions(options.dtype.as_deref())?,
            recipe,
            is_automatic: matches!(options.recipe, RecipeChoice::Automatic),
            spent: &[],
        };
        request.check()?;
        Ok(request)
    }

    /// The format to write, unless a recipe that is yet to be chosen has its own.
    pub(super) fn format(&self) -> Result<Format> {
        self.format_for(self.recipe.as_ref().and_then(Recipe::format))
    }

    /// The format to write, where the recipe is for the one called `of_recipe`.
    pub(super) fn format_for(&self, of_recipe: Option<&str>) -> Result<Format> {
        if let Some(format) = self.options.format {
            return Ok(format);
        }
        if let Some(name) = of_recipe {
            return name.parse();
        }
        let (options, path) = (self.options, &self.destination.path);
        if self.destination.is_folder {
            let is_for_gguf =
                self.has_several_precisions() || options.mmproj || options.target_size.is_some();
            return Ok(if is_for_gguf { Format::Gguf } else { Format::Safetensors });
        }
        Format::from_extension(path).ok_or_else(|| {
            let help = "end it in .safetensors, .pt, .pdparams, .gguf or .ggml, or in / for a \
                        folder, or pass `--to FORMAT`";
            let error = Error::invalid("the name does not say which format to write");
            error.in_file(path.display()).with_help(help)
        })
    }

    /// The file that stands in for the model's `config.json`.
    pub(super) fn config(&self) -> Option<&'a Path> {
        let given = self.options.with.iter().find(|(name, _)| name == "config");
        given.map(|(_, path)| path.as_path())
    }

    pub(super) fn has_several_precisions(&self) -> bool {
        self.precisions.len() > 1
    }

    fn check(&self) -> Result<()> {
        let options = self.options;
        let refuse = |message: &str, help: &str| Err(Error::invalid(message).with_help(help));
        if self.has_several_precisions() && !self.destination.is_folder {
            return refuse("several dtypes make several files", "give a folder, ending in /");
        }
        if options.target_size.is_some() && options.dtype.is_some() {
            let help = "leave out one of them; `--tensor-type` fixes some tensors' types";
            return refuse("`--target-size` and `--dtype` both choose the types", help);
        }
        if options.lora_scale != 1.0 && options.lora.is_empty() && options.base.is_none() {
            return refuse("`--lora-scale` has no adapter to weigh", "name one with `--lora`");
        }
        if options.base.is_some() && !options.lora.is_empty() {
            let help = "give the base as the input, and each adapter with `--lora`";
            return refuse("`--base` is for one adapter, which is the input", help);
        }
        if options.keep_values && options.max_shard_size.is_some() {
            let help = "leave out `--keep-values` or `--max-shard-size`";
            return refuse("shards have no place for values that are not tensors", help);
        }
        if options.mmproj {
            if !self.is_automatic && !self.recipe.as_ref().is_some_and(Recipe::is_projector) {
                let message = "`--mmproj` chooses a projector's recipe, and `--recipe` another";
                return refuse(message, "leave out one of them");
            }
            if self.format()? != Format::Gguf {
                return refuse("a projector is a GGUF file", "end the output in .gguf");
            }
        }
        Ok(())
    }
}

/// A dtype or a quantisation mix.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Precision {
    /// In its usual spelling. It may be a mix that the caller added to the built-ins.
    pub(super) name: String,
    /// llama-quantize's mix of that name.
    pub(super) mix: Option<Mix>,
}

impl Precision {
    pub(super) fn new(typed: &str) -> Self {
        let typed = typed.trim().to_ascii_lowercase();
        let mix = typed.parse::<Mix>().ok();
        let name = match (typed.as_str(), mix) {
            (_, Some(mix)) => mix.name(),
            ("fp16" | "float16" | "half", _) => "f16",
            ("bfloat16", _) => "bf16",
            ("fp32" | "float32" | "float", _) => "f32",
            ("fp64" | "float64" | "double", _) => "f64",
            (other, _) => other,
        };
        Self { name: name.to_owned(), mix }
    }

    /// The precision that a file's name ends in, as `Q4_K_M` in `model-Q4_K_M`, and what is before.
    pub(super) fn split_off(stem: &str) -> Option<(&str, Self)> {
        let (before, last) = stem.rsplit_once(['-', '.'])?;
        let precision = Self::new(last);
        let is_float = ["f16", "bf16", "f32"].contains(&last.to_ascii_lowercase().as_str());
        (is_float || precision.mix.is_some()).then_some((before, precision))
    }
}

fn precisions(typed: Option<&str>) -> Result<Vec<Option<Precision>>> {
    let Some(typed) = typed else { return Ok(vec![None]) };
    let mut precisions = Vec::new();
    for name in typed.split(',') {
        let precision = Some(Precision::new(name));
        if precisions.contains(&precision) {
            return Err(Error::invalid(format!("`--dtype {typed}` has `{}` twice", name.trim())));
        }
        precisions.push(precision);
    }
    Ok(precisions)
}

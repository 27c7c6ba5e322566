//! Converting: from an opened model, through a recipe, to a set of files.

pub(crate) mod audit;
mod choose;
mod companions;
mod destination;
mod inputs;
mod metadata;
mod options;
mod report;

use std::collections::HashSet;
use std::path::Path;

pub use metadata::MetadataEdit;
pub use options::{ConvertOptions, RecipeChoice};
pub use report::{Distance, PlannedFile, PlannedOutput, PlannedTensor, Report};
use tensorferry_remap::{Inputs, Output, RuleBuilder};
use tensorferry_store::text::list;
use tensorferry_store::{Checksum, FileSet, Folder};

use self::destination::{Destination, Weights};
use self::inputs::Further;
use crate::builtins::mix;
use crate::open::folder::library_stem;
use crate::{
    Error, ErrorKind, Format, Model, Notice, Recipe, Result, TensorMap, TensorStore, Writer,
};

/// Converts a file, a folder or an address. An `output` that ends in `/` is a folder. Like the command, and
/// unlike [`save`], it replaces nothing unless the options' [`Writer`] may overwrite.
pub fn convert(
    input: impl AsRef<Path>,
    output: impl AsRef<Path>,
    options: &ConvertOptions,
) -> Result<Report> {
    Conversion::plan(&crate::open(input)?, output, options)?.write()
}

/// Writes any store in the format that the path's extension names, replacing a file that exists.
pub fn save(store: &dyn TensorStore, path: impl AsRef<Path>) -> Result<Report> {
    let options = ConvertOptions {
        recipe: RecipeChoice::None,
        writer: Writer::new().overwrite(true),
        ..ConvertOptions::default()
    };
    Conversion::plan(&Model::from_store("store", store)?, path, &options)?.write()
}

/// A conversion that has been planned from headers and found complete, and is yet to be written.
#[derive(Debug)]
pub struct Conversion {
    files: FileSet,
    writer: Writer,
    report: Report,
    /// The reference's name, the output, and the reference.
    comparison: Option<(String, TensorMap, TensorMap)>,
    /// The input's, where new ones in the output would hide its damage.
    checksums: Vec<Checksum>,
}

impl Conversion {
    /// Works out every output tensor and file. Nothing is written.
    pub fn plan(model: &Model, output: impl AsRef<Path>, options: &ConvertOptions) -> Result<Self> {
        let destination = Destination::new(output.as_ref())?;
        let mut notices = model.checkpoint().notices.clone();
        let (source, filtered) = options
            .filter
            .apply(model, model.limits())
            .map_err(|error| error.in_file(model.path()))?;
        notices.extend(filtered);

        let given = choose::given(options)?;
        let further = inputs::open_further(model, given.as_ref(), options, &mut notices)?;
        let inputs = inputs::gather(model.as_input().with_store(&source), &further, options)
            .limits(model.limits().clone());
        let recipe = match given {
            Some(recipe) => Some(recipe),
            None => choose::automatic(model, &inputs, &destination, options, &mut notices)?,
        };
        let plan = match &recipe {
            Some(recipe) => recipe.apply(&inputs, &options.builtins)?,
            None => without_recipe(
                &source,
                &inputs,
                choose::format(options, None, &destination)?,
                options,
            )?,
        };
        notices.extend(plan.notices);
        if plan.outputs.len() > 1 && !destination.is_folder {
            return Err(Error::invalid(format!("the recipe writes {} files", plan.outputs.len()))
                .in_file(destination.path.display())
                .with_help("give a folder as the output, ending in /"));
        }

        let recipe = recipe.map(|recipe| recipe.name().to_owned());
        let report = Report {
            input: model.path().to_owned(),
            recipe,
            written: false,
            outputs: Vec::new(),
            dropped: plan.dropped,
            files: Vec::new(),
            distance: None,
            notices,
        };
        let mut conversion = Self {
            files: FileSet::new(),
            writer: options.writer.clone(),
            report,
            comparison: None,
            checksums: Vec::new(),
        };
        let context = Context {
            model,
            source: &source,
            further: &further,
            destination: &destination,
            options,
        };
        for output in plan.outputs {
            conversion.add(output, &context)?;
        }
        let files = conversion.files.iter().map(|(path, layout)| PlannedFile {
            path: path.display().to_string(),
            bytes: layout.size(),
            replaces: path.exists(),
        });
        conversion.report.files = files.collect();
        let mut said = HashSet::new();
        conversion.report.notices.retain(|notice| said.insert(notice.clone()));
        Ok(conversion)
    }

    /// The plan.
    pub fn report(&self) -> &Report {
        &self.report
    }

    /// Writes the files, all of them or none.
    pub fn write(mut self) -> Result<Report> {
        self.writer.workers().map(&self.checksums, Checksum::verify)?;
        if let Some((reference, output, tensors)) = self.comparison {
            let (total_l2, average_l2) =
                crate::compare::distance(&output, &tensors, self.writer.workers())?;
            self.report.distance = Some(Distance { reference, total_l2, average_l2 });
        }
        self.writer.write(&self.files).map_err(|error| match error.kind() {
            ErrorKind::Cancelled => error,
            _ => error.in_file(&self.report.input),
        })?;
        self.report.written = true;
        Ok(self.report)
    }

    fn add(&mut self, mut output: Output, context: &Context<'_>) -> Result<()> {
        let Context { model, destination, options, .. } = *context;
        let notices = &mut self.report.notices;
        let format = choose::format(options, output.format.as_deref(), destination)?;
        notices.extend(
            choose::misleading_name(&destination.path, format, options)
                .filter(|_| !destination.is_folder),
        );
        for (name, tensor) in output.tensors.iter() {
            tensor.check_readable().map_err(|error| error.in_tensor(name).in_file(model.path()))?;
        }
        if output.tensors.is_empty() && !context.source.is_empty() && options.allow_incomplete {
            return Err(Error::invalid("no tensor fits the recipe")
                .in_file(model.path())
                .with_help("leave out `--allow-incomplete` to see why"));
        }
        choose::check_format(format, output.dtype.as_deref(), options)?;
        if format == Format::Torch {
            self.checksums.clone_from(&model.checkpoint().checksums);
        }

        let main_dtype = audit::main_dtype(&output.tensors);
        let made_by_recipe = self.report.recipe.is_some()
            && output.tensors.metadata().get("general.file_type").is_none();
        if mix::is_for_llama_cpp(&output.tensors)
            && (output.dtype.is_some() || made_by_recipe && format == Format::Gguf)
        {
            metadata::set_file_type(
                output.tensors.metadata_mut(),
                output.dtype.as_deref(),
                main_dtype,
            );
        }
        for edit in &options.metadata {
            edit.apply(output.tensors.metadata_mut(), format.is_ggml_family(), notices)?;
        }
        notices.extend(audit::untied(&output.tensors, format));
        notices.extend(
            output.dtype.as_deref().and_then(|dtype| audit::unquantised(&output.tensors, dtype)),
        );
        if output.dtype.is_some() {
            notices.extend(
                audit::unscaled_fp8(context.source).or_else(|| audit::packed_by_another(model)),
            );
        }

        let file = match output.file {
            None if self.report.recipe.is_none() && destination.is_folder => {
                context.kept_file_name(format)?
            }
            named => named,
        };
        let wrap = options.wrap.as_deref().or(output.wrap.as_deref()).filter(|_| format.nests());
        let weights = Weights {
            tensors: &output.tensors,
            format,
            file: file.as_deref(),
            wrap,
            max_shard_size: options.max_shard_size,
        };
        let path = destination.add(&weights, &mut self.files, notices)?;
        if destination.is_folder {
            let carried = output.carry.as_deref().and_then(|input| context.folder(input));
            let dtype =
                main_dtype.filter(|_| output.dtype.is_some() || self.report.recipe.is_some());
            let files = companions::gather(carried, output.files, dtype, model.limits(), notices)?;
            notices.extend(companions::leftovers(&destination.path, &files)?);
            for (name, layout) in files {
                if !self.files.iter().any(|(path, _)| path == destination.path.join(&name)) {
                    self.files.push(destination.path.join(name), layout);
                }
            }
        } else if !output.files.is_empty() {
            let names = list(output.files.iter().map(|(name, _)| name));
            notices.push(Notice::note(format!(
                "only the weights are written; an output ending in / also gets {names}"
            )));
        }

        let tensors = output.tensors.iter().zip(output.origins).map(|((name, tensor), origin)| {
            PlannedTensor {
                name: name.to_owned(),
                dtype: tensor.dtype(),
                shape: tensor.shape().to_vec(),
                bytes: tensor.byte_len(),
                sources: origin.sources,
                steps: origin.steps,
            }
        });
        self.report.outputs.push(PlannedOutput {
            path: path.display().to_string(),
            format,
            tensors: tensors.collect(),
        });
        if let Some(name) = output.compare_with
            && let Some((_, Some(reference))) = context.further.get(&name)
        {
            self.comparison = Some((name, output.tensors, reference.tensors.clone()));
        }
        Ok(())
    }
}

/// What every output of one conversion is planned from.
struct Context<'a> {
    model: &'a Model,
    /// The model's tensors after the filter.
    source: &'a TensorMap,
    further: &'a Further,
    destination: &'a Destination,
    options: &'a ConvertOptions,
}

impl Context<'_> {
    fn kept_file_name(&self, format: Format) -> Result<Option<String>> {
        let stem = self.folder("input").map(library_stem).transpose()?.flatten();
        let extension = [(Format::Safetensors, "safetensors"), (Format::Torch, "bin")]
            .into_iter()
            .find(|(known, _)| *known == format);
        Ok(stem.zip(extension).map(|(stem, (_, extension))| format!("{stem}.{extension}")))
    }

    /// The folder to carry files from.
    fn folder(&self, input: &str) -> Option<&dyn Folder> {
        match self.further.get(input) {
            Some((input, _)) => input.folder.as_deref(),
            None => self.model.own_folder().filter(|_| input == "input"),
        }
    }
}

/// Runs the recipe that keeps everything, so that dtypes are chosen in one place.
fn without_recipe(
    source: &TensorMap,
    inputs: &Inputs<'_>,
    format: Format,
    options: &ConvertOptions,
) -> Result<tensorferry_remap::Plan> {
    if options.reverse || !options.with.is_empty() || !options.set.is_empty() {
        return Err(Error::invalid(
            "`--reverse`, `--with` and `--set` are for a recipe, and this conversion has none",
        )
        .with_help("name one with `--recipe`; `tensorferry recipes` lists them"));
    }
    let mut builtins = options.builtins.clone();
    if format.is_ggml_family()
        && mix::is_for_llama_cpp(source)
        && matches!(options.recipe, RecipeChoice::Automatic)
    {
        builtins = mix::with_halves_for_llama_cpp(builtins);
    }
    Recipe::builder().rule(RuleBuilder::new("*").optional()).build()?.apply(inputs, &builtins)
}

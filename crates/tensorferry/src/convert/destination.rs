//! The files that an output becomes: their names, their shards, and the old ones that they supersede.

use std::path::{Path, PathBuf, is_separator};

use tensorferry_store::shards::{self, whole_name};
use tensorferry_store::text::list;
use tensorferry_store::{FileSet, Folder, Layout, LocalFolder};

use tensorferry_target::Target;

use super::draft::Draft;
use super::job::Job;
use crate::format::{Extras, Sharding};
use crate::{Checkpoint, Error, ErrorKind, Format, Model, Result, TensorMap, targets};

/// Where the output goes, and how it is divided.
#[derive(Clone)]
pub(super) struct Destination {
    pub(super) path: PathBuf,
    pub(super) is_folder: bool,
    max_shard_size: Option<u64>,
    share: Option<Share>,
    keep_values: bool,
}

/// The shards that one of several runs writes. They are neighbours, as their sources then are too.
#[derive(Clone, Copy)]
struct Share {
    /// From 0.
    index: usize,
    count: usize,
}

impl Share {
    fn has(self, shard: usize, shards: usize) -> bool {
        self.owner(shard, shards) == self.index
    }

    /// The index of the share that has the shard.
    fn owner(self, shard: usize, shards: usize) -> usize {
        (shard as u128 * self.count as u128 / shards as u128) as usize
    }
}

/// One checkpoint to lay out.
pub(super) struct Weights<'a> {
    pub(super) tensors: &'a TensorMap,
    pub(super) format: Format,
    pub(super) wrap: Option<&'a str>,
    /// What the tensors were made from, of which a format may keep more than them.
    pub(super) source: &'a Checkpoint,
}

fn same_folder(a: &Path, b: &Path) -> bool {
    a.canonicalize().is_ok_and(|a| b.canonicalize().is_ok_and(|b| a == b))
}

impl<'a> Weights<'a> {
    pub(super) fn of(model: &'a Model, format: Format) -> Self {
        let wrap = model.hints.wrap.as_deref().filter(|_| format.row().nests);
        Self { tensors: &model.tensors, format, wrap, source: model.checkpoint() }
    }
}

/// A checkpoint's files.
struct Shards {
    parts: Vec<Layout>,
    /// There is none where the first part serves as one.
    index: Option<Layout>,
}

impl Destination {
    pub(super) fn new(path: &Path, job: &Job<'_>) -> Result<Self> {
        let options = job.options;
        let text = path.to_string_lossy();
        if text.is_empty() || text.contains("://") {
            return Err(Error::invalid(format!("the output `{text}` is not a local path")));
        }
        if text == "-" {
            let message = "weights are written out of order, so they cannot go to standard output";
            return Err(Error::invalid(message).with_help("name a file; `./-` is one called `-`"));
        }
        let share = match options.part {
            None => None,
            Some((part, count)) if part == 0 || part > count => {
                let error = Error::invalid(format!("there is no part {part} of {count}"));
                return Err(error.with_help("count from 1, as in `options.part = 1/4`"));
            }
            Some(_) if options.max_shard_size.is_none() => {
                let error =
                    Error::invalid("`options.part` shares out shards, and this output has none");
                return Err(
                    error.with_help("pass `options.max_shard_size`, the same for every part")
                );
            }
            Some((part, count)) => Some(Share { index: part - 1, count }),
        };
        let is_folder = text.ends_with(is_separator) || path.is_dir();
        if job.request().has_several_dtypes && !is_folder {
            let error = Error::invalid("several dtypes make several files");
            return Err(error.with_help("give a folder, ending in /"));
        }
        Ok(Self {
            path: path.to_owned(),
            is_folder,
            max_shard_size: options.max_shard_size,
            share,
            keep_values: options.keep_values,
        })
    }

    /// The format to write and the runtime to write it for, where a recipe is for `of_recipe`.
    pub(super) fn target(
        &self,
        job: &Job<'_>,
        of_recipe: Option<&str>,
    ) -> Result<(Format, &'static dyn Target)> {
        let format = self.format(job, of_recipe)?;
        let of_recipe = of_recipe.and_then(targets::named).filter(|it| it.reads(format.name()));
        // A copy needs nothing of the runtime that it is for.
        let named = job.options.target.filter(|_| !job.keeps_scheme);
        let target = named.or(of_recipe).unwrap_or(format.row().target);
        target.check(job.request())?;
        Ok((format, target))
    }

    fn format(&self, job: &Job<'_>, of_recipe: Option<&str>) -> Result<Format> {
        if let Some(format) = job.options.format {
            return Ok(format);
        }
        let implied = targets::ALL.iter().find(|it| it.is_implied_by(job.request()));
        let implied = implied.map(|target| target.format().parse()).transpose()?;
        if let Some(target) = job.options.target.or(of_recipe.and_then(targets::named)) {
            let named = match self.file() {
                Some(file) => Format::from_extension(file),
                None => implied.filter(|_| job.options.target.is_none()),
            };
            return match named.filter(|format| target.reads(format.name())) {
                Some(format) => Ok(format),
                None => target.format().parse(),
            };
        }
        if let Some(name) = of_recipe {
            return name.parse();
        }
        if self.is_folder {
            return Ok(implied.unwrap_or(Format::Safetensors));
        }
        Format::for_output(&self.path).ok_or_else(|| {
            let help = "end it in .safetensors, .pt, .pdparams, .gguf or .ggml, or in / for a \
                        folder, or pass `options.format = FORMAT`";
            let error = Error::invalid("the name does not say which format to write");
            error.in_file(self.path.display()).with_help(help)
        })
    }

    /// The dtype that a name such as `model-Q8_0.gguf` promises, unless `model` has that already.
    pub(super) fn promised_dtype(
        &self,
        model: &Model,
        target: &dyn Target,
    ) -> Option<&'static str> {
        let (_, promised) = target.split_off_dtype(self.file()?.file_stem()?.to_str()?)?;
        Some(promised).filter(|promised| !target.has_dtype(model, promised))
    }

    /// Fails if transformers would load other weights from the folder than the file `name`.
    pub(super) fn refuse_rival(&self, model: &Model, name: &str) -> Result<()> {
        let [preferred, new] =
            [Format::Safetensors, Format::Torch].map(|it| it.row().name_in_folder);
        // In its own folder, those are the same model.
        let is_in_place =
            same_folder(Path::new(model.path()), &self.path) && model.recipes.is_empty();
        if !self.is_folder || name != new || is_in_place {
            return Ok(());
        }
        let mut rivals = LocalFolder::new(&self.path).list("")?;
        rivals.retain(|old| whole_name(old) == preferred);
        if rivals.is_empty() {
            return Ok(());
        }
        let message =
            format!("loaders would take the old weights, and not the new: {}", list(rivals));
        let error = Error::new(ErrorKind::Exists, message).in_file(self.path.display());
        Err(error.with_help("remove them, or write to an empty folder"))
    }

    /// The path, if it is a file's.
    pub(super) fn file(&self) -> Option<&Path> {
        if self.is_folder { None } else { Some(&self.path) }
    }

    /// The sub-folder `name`.
    pub(super) fn join(&self, name: &str) -> Self {
        Self { path: self.path.join(name), ..self.clone() }
    }

    /// Whether this run writes what is not a shard: the index, the config and the tokenizer.
    pub(super) fn is_first_share(&self) -> bool {
        self.share.is_none_or(|share| share.index == 0)
    }

    /// The size of all the files that `weights` would become.
    pub(super) fn size_of(&self, weights: &Weights<'_>) -> Result<u64> {
        let Shards { parts, index } = self.lay_out(weights, "")?;
        Ok(parts.iter().chain(&index).map(Layout::size).fold(0, u64::saturating_add))
    }

    /// Adds the checkpoint's files to `draft`, and returns the one to open it by and the size of
    /// them all. In a folder it is called `name`.
    pub(super) fn add(
        &self,
        weights: &Weights<'_>,
        name: &str,
        draft: &mut Draft,
    ) -> Result<(PathBuf, u64)> {
        let (set, notices) = (&mut draft.files, &mut draft.report.notices);
        let whole = if self.is_folder { self.path.join(name) } else { self.path.clone() };
        let file_name = whole.file_name().unwrap_or_default();
        let name = file_name.to_string_lossy();
        let laid_out = self.lay_out(weights, &name);
        let Shards { parts, index } = laid_out.map_err(|error| error.in_file(whole.display()))?;
        notices.extend(parts.iter().flat_map(Layout::notices).cloned());

        let (count, bytes) =
            (parts.len(), parts.iter().map(Layout::size).fold(0, u64::saturating_add));
        if count > 1 && file_name.to_str().is_none() {
            let error = Error::invalid("the name is not UTF-8, so no reader would find its parts");
            return Err(error.in_file(whole.display()).with_help("choose another name"));
        }
        let part_path = |place| match count {
            1 => whole.clone(),
            _ => whole.with_file_name(shards::part_name(&name, place, count)),
        };
        let index_path = whole.with_file_name(format!("{name}.index.json"));
        if self.is_folder || count > 1 || index_path.exists() {
            let mut new: Vec<PathBuf> = (0..count).map(part_path).collect();
            new.extend(index.as_ref().map(|_| index_path.clone()));
            self.replace_older(&whole, &new, set)?;
        }

        let has_index = index.is_some();
        for (place, part) in parts.into_iter().enumerate() {
            if let Some(share) = self.share.filter(|share| !share.has(place, count)) {
                if share.owner(place, count) < share.index {
                    set.leave_checks_to(&part);
                }
                draft.other_shards.0.push((part_path(place), part));
            } else if place == 0 && count > 1 && !has_index {
                set.push_index(part_path(place), part);
            } else {
                set.push(part_path(place), part);
            }
        }
        let Some(index) = index else { return Ok((part_path(0), bytes)) };
        if self.is_first_share() {
            set.push_index(&index_path, index);
        }
        Ok((index_path, bytes))
    }

    /// Supersedes the checkpoint that is at `whole` in any form.
    fn replace_older(&self, whole: &Path, new: &[PathBuf], set: &mut FileSet) -> Result<()> {
        let name = whole.file_name().unwrap_or_default().to_string_lossy();
        let mut existing = LocalFolder::containing(whole).list("")?;
        existing.retain(|old| !new.contains(&whole.with_file_name(old)));
        if self.share.is_none() {
            set.supersede_versions_of(whole);
        } else if let Some(old) = existing.iter().find(|old| whole_name(old) == name) {
            // A part touches only its own files, and a reader might take the old ones.
            let error = Error::invalid("it is of an older version of the output");
            let help = "remove that version's files, or give the parts an empty folder";
            return Err(error.in_file(whole.with_file_name(old).display()).with_help(help));
        }

        Ok(())
    }

    fn lay_out(&self, weights: &Weights<'_>, name: &str) -> Result<Shards> {
        let Weights { tensors, format, wrap, source } = *weights;
        let (codec, extras) =
            (format.codec()?, Extras { wrap, source, keep_values: self.keep_values });
        let layout = |store: &TensorMap| (codec.layout)(store, &extras);
        let Some(max_bytes) = self.max_shard_size else {
            return Ok(Shards { parts: vec![layout(tensors)?], index: None });
        };
        match codec.sharding {
            Sharding::Own(split) => {
                return Ok(Shards { parts: split(tensors, max_bytes)?, index: None });
            }
            Sharding::None => {
                let error = Error::unsupported(format!("a {format} file cannot be split"));
                return Err(error.with_help("leave out `options.max_shard_size`"));
            }
            Sharding::Indexed => {}
        }

        let stores = shards::split(tensors, max_bytes)?;
        let mut index = None;
        if stores.len() > 1 {
            if wrap.is_some() {
                let error = Error::unsupported("shards cannot be under a wrapper key");
                return Err(error.with_help("leave out `options.max_shard_size` or `options.wrap`"));
            }
            let places = 0..stores.len();
            let names: Vec<_> = places.map(|i| shards::part_name(name, i, stores.len())).collect();
            index = Some(shards::index_layout(names.iter().map(String::as_str).zip(&stores))?);
        }
        let parts = stores.iter().map(layout);
        Ok(Shards { parts: parts.collect::<Result<_>>()?, index })
    }
}

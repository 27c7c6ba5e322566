//! From each command's arguments to the library's options, and to its opened inputs.

use tensorferry::{
    ConvertOptions, DiffOptions, InferOptions, InspectOptions, Limits, MetadataEdit, Model,
    NameFilter, Opener, RecipeChoice, Result, Workers, Writer,
};

use crate::args::{self, Convert, Diff, Inspect, Pair, Steps, To, Verify};

impl Steps {
    fn options(&self, opener: Opener) -> Result<ConvertOptions> {
        let mut options = ConvertOptions::default();
        options.opener = at_root(opener, self.root.as_ref());
        options.average.clone_from(&self.average);
        options.average_weights.clone_from(&self.average_weight);
        options.dequantize = self.dequantize;
        options.lora.clone_from(&self.lora);
        match self.lora_scale[..] {
            [for_all] => options.lora_scale = for_all,
            _ => options.lora_scales.clone_from(&self.lora_scale),
        }
        options.base.clone_from(&self.base);

        options.filter = filter(&self.include, &self.exclude)?;
        for (from, to) in &self.rename {
            options.filter = options.filter.rename(from, to)?;
        }

        options.recipe = match &self.recipe[..] {
            [] => RecipeChoice::Automatic,
            [name] => RecipeChoice::from_name(name)?,
            names => RecipeChoice::Chain(
                names.iter().map(RecipeChoice::from_name).collect::<Result<_>>()?,
            ),
        };
        options.reverse = self.reverse;

        options.with = self.with.iter().map(|(name, path)| (name.clone(), path.into())).collect();
        options.set.clone_from(&self.set);
        options.allow_incomplete = self.allow_incomplete;
        options.allow_inexact = self.allow_inexact;
        options.metadata = self.drop_meta.iter().map(MetadataEdit::remove).collect();
        options.metadata.extend_from_slice(&self.meta);
        Ok(options)
    }
}

impl Verify {
    /// The source, the result and the options.
    pub(crate) fn open(&self, opener: Opener) -> Result<(Model, Model, ConvertOptions)> {
        let opener = with_limits(opener, &self.limits);
        let mut options = self.steps.options(opener.clone())?;
        options.writer = Writer::new().threads(self.threads.count());
        Ok((options.opener.open(&self.source)?, opener.open(&self.result)?, options))
    }
}

impl Convert {
    pub(crate) fn options(&self, opener: Opener) -> Result<ConvertOptions> {
        let mut options = self.steps.options(with_limits(opener, &self.limits))?;
        options.mmproj = self.mmproj;

        options.dtype.clone_from(&self.dtype);
        options.allow_overflow = self.allow_overflow;
        options.imatrix.clone_from(&self.imatrix);
        options.tensor_types.clone_from(&self.tensor_type);
        options.calibrate.clone_from(&self.calibrate);
        options.measure.clone_from(&self.measure);
        options.types_from.clone_from(&self.types_from);
        options.name.clone_from(&self.name);
        options.group_size = self.group_size;
        options.target_size = self.target_size;

        match self.to {
            Some(To::Format(format)) => options.format = Some(format),
            Some(To::Runtime(target)) => options.target = Some(target),
            None => {}
        }
        options.wrap.clone_from(&self.wrap);
        options.keep_values = self.keep_values;
        options.max_shard_size = self.max_shard_size;
        options.part = self.part;
        options.writer =
            Writer::new().overwrite(self.force).sync(self.sync).threads(self.threads.count());
        Ok(options)
    }
}

impl Inspect {
    pub(crate) fn open(&self, opener: Opener) -> Result<Model> {
        at_root(with_limits(opener, &self.limits), self.root.as_ref()).open(&self.input)
    }

    pub(crate) fn options(&self) -> Result<InspectOptions> {
        let mut options = InspectOptions::default();
        options.stats = self.stats;
        options.verify = self.verify;
        options.filter = filter(&self.include, &self.exclude)?;
        options.values = self.values;
        options.key.clone_from(&self.key);
        options.workers = Workers::new().threads(self.threads.count());
        Ok(options)
    }
}

impl Diff {
    pub(crate) fn options(&self) -> DiffOptions {
        let mut options = DiffOptions::default();
        options.atol = self.atol;
        options.rtol = self.rtol;
        options.workers = Workers::new().threads(self.pair.threads.count());
        options
    }
}

impl Pair {
    pub(crate) fn open(&self, opener: Opener) -> Result<(Model, Model)> {
        let (opener, root) = (opener.keep_downloads(true), self.root.as_ref());
        let opener = with_limits(opener, &self.limits);
        let a = at_root(opener.clone(), self.root_a.as_ref().or(root)).open(&self.a)?;
        let b = at_root(opener, self.root_b.as_ref().or(root)).open(&self.b)?;
        Ok((a, b))
    }

    pub(crate) fn infer_options(&self) -> InferOptions {
        let mut options = InferOptions::default();
        options.workers = Workers::new().threads(self.threads.count());
        options
    }
}

fn at_root(opener: Opener, root: Option<&String>) -> Opener {
    match root {
        Some(root) => opener.with_root(root),
        None => opener,
    }
}

fn with_limits(opener: Opener, given: &args::Limits) -> Opener {
    let mut limits = Limits::default();
    for &(limit, value) in &given.changes {
        limits = limits.with(limit, value);
    }
    opener.with_limits(limits)
}

fn filter(includes: &[String], excludes: &[String]) -> Result<NameFilter> {
    let mut filter = NameFilter::new();
    for pattern in includes {
        filter = filter.include(pattern)?;
    }
    for pattern in excludes {
        filter = filter.exclude(pattern)?;
    }
    Ok(filter)
}

//! LoRAs for image and video models: finding their layers in a base, merging them, and changing their
//! dialect.
//!
//! Trainers name a layer by either layout, with dots or with underscores, whatever their prefix
//! says. So each name is [looked up](Index): in the base as it is, and then in what the family's
//! recipe makes of it. What is found there reaches the base through the recipe.

use std::collections::{BTreeSet, HashMap};

use tensorferry_remap::{Builtins, Recipe};
use tensorferry_steps::adapter::diffusion::{DENOISER, UNSTATED};
use tensorferry_steps::adapter::{Adapter, Recipes, Scope};
use tensorferry_store::text::{folded_list, list};
use tensorferry_store::{Error, Model, Notice, Result, TensorStore};
use tensorferry_target::{Request, Target};

use crate::family::{self, class_of};
use crate::{ComfyUi, encoders, single_file};

/// What a pipeline calls the folders of its denoisers.
const DENOISERS: [&str; 3] = ["transformer", "unet", SECOND];
const SECOND: &str = "transformer_2";
/// Stands for the model's name in an adapter that has been [shared out](share_out).
const OWN: &str = "own";

/// Whether `adapter` is for an image or video model, or `base` is one.
pub fn is_lora_for(base: &Model, adapter: &Adapter) -> bool {
    adapter.is_for_pipeline || is_denoiser(base)
}

fn is_denoiser(model: &Model) -> bool {
    let is_of_transformers =
        matches!(model.own_config(), Ok(Some(config)) if config["model_type"].is_string());
    ComfyUi.has_layout_of(model) || (class_of(model).is_some() && !is_of_transformers)
}

/// `base`, in either layout, with `adapter` times `scale` merged into it.
pub fn merge_lora(mut base: Model, adapter: &Adapter, scale: f64) -> Result<Model> {
    if tensorferry_steps::scheme_of_codes(&base).is_some() {
        base = ComfyUi.dequantize(base, &Request::default())?;
    }
    let adapter = &for_expert(adapter, &base);
    let (encoders, lost) = encoders::in_checkpoint(adapter, &base)?;
    let Found { own, other } = find(adapter, &base)?;
    base.notices.extend(lost_parts(adapter, lost, "the base has no"));
    if let Some((adapter, layouts)) = other {
        base = adapter.merge_through(base, &layouts, scale)?;
    }
    for adapter in [own, encoders].iter().filter(|it| it.targets().next().is_some()) {
        base = adapter.merge_into(base, scale)?;
    }
    Ok(base)
}

/// `adapter` less what it has for the other of two denoisers, if `base` is the folder of one.
pub(crate) fn for_expert(adapter: &Adapter, base: &Model) -> Adapter {
    let has = |wanted: &str| adapter.targets().any(|name| split(adapter, name).0 == wanted);
    let (own, other) = match &*base.name {
        "transformer" if has(SECOND) && has(UNSTATED) => (UNSTATED, SECOND),
        SECOND if has(SECOND) => (SECOND, UNSTATED),
        _ => return adapter.clone(),
    };
    let mut share = adapter.renamed(|name| match split(adapter, name) {
        (model, layer) if model == own => Some(format!("{OWN}/{layer}")),
        (model, _) => Some(name.to_owned()).filter(|_| model != other),
    });
    share.is_for_pipeline = true;
    share
}

/// What `adapter` has for each model of `pipeline`, by the name of its folder. The pipeline gets a
/// flaw for whatever is for none of them.
pub fn share_out(adapter: &Adapter, pipeline: &mut Model) -> Result<Vec<(String, Adapter)>> {
    let folders: Vec<&str> = pipeline.components.iter().map(|it| it.name.as_str()).collect();
    let denoisers: Vec<&str> = DENOISERS.into_iter().filter(|it| folders.contains(it)).collect();
    let models: BTreeSet<&str> = adapter.targets().map(|name| split(adapter, name).0).collect();
    let (mut shares, mut lost) = (Vec::new(), BTreeSet::new());
    for &model in &models {
        let folder = match (model, &denoisers[..]) {
            (DENOISER | UNSTATED, [only]) => *only,
            (UNSTATED, [first, ..]) if models.contains(SECOND) => *first,
            (DENOISER | UNSTATED, _) => {
                let message = "the adapter does not say which of the pipeline's models it is for";
                let help =
                    format!("give one of the folders in it as the input: {}", list(&folders));
                return Err(Error::invalid(message).in_file(pipeline.path()).with_help(help));
            }
            // kohya numbers T5 as in SD 3, also in Flux, where it is the second.
            ("text_encoder_3", _) if !folders.contains(&model) => "text_encoder_2",
            _ => model,
        };
        if !folders.contains(&folder) {
            lost.insert(model.to_owned());
            continue;
        }
        let mut share = adapter.renamed(|name| match split(adapter, name) {
            (owner, layer) if owner == model => Some(format!("{OWN}/{layer}")),
            _ => None,
        });
        share.is_for_pipeline = true;
        shares.push((folder.to_owned(), share));
    }
    pipeline.notices.extend(lost_parts(adapter, lost, "the pipeline has no"));
    Ok(shares)
}

/// The flaw of an adapter that also changes `models`, for which `lack` says there is no place.
pub(crate) fn lost_parts(
    adapter: &Adapter,
    models: BTreeSet<String>,
    lack: &str,
) -> Option<Notice> {
    let message = format!(
        "{} also changes a text encoder or another model, and {lack} {}; merge it into the whole \
         pipeline",
        adapter.source.path(),
        list(&models),
    );
    (!models.is_empty()).then(|| Notice::incomplete(message).with_code("adapter-part-left-out"))
}

/// The model that one of the adapter's names is in, and its name there.
pub(crate) fn split<'a>(adapter: &Adapter, name: &'a str) -> (&'a str, &'a str) {
    match name.split_once('/') {
        Some(parts) if adapter.is_for_pipeline => parts,
        _ => (DENOISER, name),
    }
}

/// Whether the layers of the adapter's `model` are those of the base itself.
pub(crate) fn is_main(model: &str) -> bool {
    [DENOISER, UNSTATED, OWN].contains(&model)
}

/// What an adapter has for a base's main model, under exact names.
pub(crate) struct Found {
    /// What is for the base as it is.
    pub(crate) own: Adapter,
    /// What is for its other layout, and the way there.
    pub(crate) other: Option<(Adapter, Layouts)>,
}

pub(crate) fn find(adapter: &Adapter, base: &Model) -> Result<Found> {
    let in_adapter = |error: Error| error.in_file(adapter.source.path());
    let (mut layers, mut is_stated) = (Vec::new(), false);
    for (model, layer) in adapter.targets().map(|name| split(adapter, name)) {
        layers.extend(Some(layer).filter(|_| is_main(model)));
        is_stated |= model != UNSTATED;
    }
    if !is_stated && !is_denoiser(base) {
        let error = Error::not_found("there is no adapter_config.json beside its weights");
        return Err(in_adapter(error.with_help("give the folder in which peft saved the adapter")));
    }
    let take = |index: &Index, except: Option<&Index>| {
        adapter.renamed(|name| {
            let (model, layer) = split(adapter, name);
            let is_taken = except.is_some_and(|other| other.get(layer).is_some());
            index.get(layer).filter(|_| is_main(model) && !is_taken).map(str::to_owned)
        })
    };

    let single = family::of_single_file(base);
    let own = Index::new(base, single.as_ref().map_or("", |it| it.prefix));
    let has_all = |index: &Index| layers.iter().all(|layer| index.get(layer).is_some());
    if has_all(&own) {
        return Ok(Found { own: take(&own, None), other: None });
    }
    let layouts = Layouts::of(base)?;
    let other = match &layouts {
        Some(layouts) => Index::new(&layouts.reverse(base, Scope::Tensors)?, ""),
        None => Index::default(),
    };
    let is_unknown = |layer: &&&str| own.get(layer).or(other.get(layer)).is_none();
    let unknown: Vec<&str> = layers.iter().filter(is_unknown).copied().collect();
    let (Some(layouts), []) = (layouts, &unknown[..]) else {
        let message =
            format!("the adapter does not fit its base, which has no {}", folded_list(unknown));
        return Err(in_adapter(
            Error::invalid(message).with_help("give the base that it was trained on"),
        ));
    };
    // A name that both layouts have goes with the rest, where those are of one layout.
    Ok(match has_all(&other) {
        true => {
            Found { own: take(&Index::default(), None), other: Some((take(&other, None), layouts)) }
        }
        false => Found { own: take(&own, None), other: Some((take(&other, Some(&own)), layouts)) },
    })
}

/// A model's tensors, by the names that an adapter may have for them.
#[derive(Default)]
pub(crate) struct Index(HashMap<String, Option<String>>);

impl Index {
    /// Of the tensors whose names begin with `prefix`.
    pub(crate) fn new(model: &Model, prefix: &str) -> Self {
        let mut names = HashMap::new();
        for name in model.names() {
            if let Some(bare) = name.strip_prefix(prefix) {
                let entry = names.entry(Self::key(bare)).and_modify(|it| *it = None);
                entry.or_insert_with(|| Some(name.to_owned()));
            }
        }
        Self(names)
    }

    /// The tensor that is `layer`'s weight, or is itself called so, if just one is.
    pub(crate) fn get(&self, layer: &str) -> Option<&str> {
        self.0.get(&Self::key(layer))?.as_deref()
    }

    /// Flux calls a norm's weight its scale, and transformers 5 saves CLIP without `text_model`.
    fn key(name: &str) -> String {
        let layer = name.strip_suffix(".weight").or(name.strip_suffix(".scale")).unwrap_or(name);
        let key = layer.replace('.', "_");
        key.strip_prefix("text_model_").unwrap_or(&key).to_owned()
    }
}

/// The recipes between a base's layout and the other one.
pub(crate) struct Layouts {
    there: Recipe,
    back: Recipe,
    /// What a single file's names begin with. A folder has none.
    pub(crate) prefix: Option<&'static str>,
}

impl Layouts {
    pub(crate) fn of(base: &Model) -> Result<Option<Self>> {
        if let Some(found) = family::of_single_file(base) {
            let back = Recipe::built_in(found.recipe.name())?;
            return Ok(Some(Self { there: found.recipe, back, prefix: Some(found.prefix) }));
        }
        let Some(there) = family::of_folder(base) else { return Ok(None) };
        Ok(Some(Self { back: there.reverse()?, there, prefix: None }))
    }
}

fn run(recipe: &Recipe, model: &Model) -> Result<Model> {
    // The base is as whole as it is. Its own conversion says so, if it has one.
    let mut request = Request::default();
    (request.allowed.inexact, request.allowed.incomplete) = (true, true);
    let mut inputs = request.inputs(model);
    // A UNet's single file gets a prefix, which an adapter's names are without.
    if recipe.has_variable("prefix") {
        inputs = inputs.set("prefix", "");
    }
    recipe.run(&inputs, &Builtins::new())?.into_model()
}

impl Recipes for Layouts {
    fn reverse(&self, base: &Model, _: Scope) -> Result<Model> {
        match self.prefix {
            Some(prefix) => run(&self.there, &single_file::unwrap(base.clone(), prefix)?),
            None => run(&self.there, base),
        }
    }

    fn forward(&self, other: &Model, _: Scope) -> Result<Model> {
        let model = run(&self.back, other)?;
        match self.prefix {
            Some(prefix) => single_file::with_prefix(model, prefix),
            None => Ok(model),
        }
    }
}

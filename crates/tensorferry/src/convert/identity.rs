//! What a merged model is called, and what it says of itself.
//!
//! It is a new model. Its base is its parent, and it has the base's licence, but none of the base's
//! name, tags or scores. All that is said in a new model card, from which a GGUF's keys are then made
//! like any other's.

use tensorferry_store::Notice;
use tensorferry_store::text::list;
use tensorferry_target::card::{self, Card, Parent, escaped, hub_id};

use crate::{ConvertOptions, Error, Model, Result, TensorStore};

/// The fields of an adapter's card that are true of the merged model too.
const OF_TRAINING: [&str; 3] = ["language", "datasets", "pipeline_tag"];

/// Fails unless `name` can be part of a file's.
pub(super) fn check_name(name: &str) -> Result<()> {
    let is_unsafe = |it: char| it.is_control() || r#"/\:*?"<>|"#.contains(it);
    if name.trim().is_empty()
        || name.starts_with(['.', '-'])
        || name.contains(is_unsafe)
        || name.len() > 200
    {
        let error = Error::invalid(format!("`options.name` names files too, and `{name}` cannot"));
        return Err(error.with_help("give a plain name, such as My-Model-8B, without its owner"));
    }
    Ok(())
}

/// Makes `model`, which is the mean of `checkpoints`, a model of its own. It is called `name`, or else
/// after the first of them.
pub(super) fn of_mean(model: &mut Model, checkpoints: &[Model], name: Option<&str>) {
    let parents: Vec<Parent> = checkpoints.iter().map(as_parent).collect();
    let mut card = inherited_card(model);
    card.set_parents(&parents, "merge");
    let name = name.map_or(format!("{}-mean", model.name), str::to_owned);
    let text = format!("The mean of {}.", list(parents.iter().map(Parent::markdown)));
    restate(model, name, card, &text);
}

/// Makes `model`, into which `adapters` are merged, a model of its own. It has the options' name, or
/// else one after its base and them.
pub(super) fn of_fine_tune(
    model: &mut Model,
    adapters: &[Model],
    options: &ConvertOptions,
) -> Result<()> {
    let (mut base, mut card) = (as_parent(model), inherited_card(model));
    if !options.average.is_empty() {
        base = Parent { id: None, name: model.name.clone() };
    }
    let mut own_name = base.name.replace(['/', '\\'], "-");
    for adapter in adapters {
        base.id = base.id.or(stated_base(adapter, &base.name)?);
        let is_whole_name = adapter.name.to_lowercase().contains(&own_name.to_lowercase());
        own_name = if is_whole_name && adapter.name.len() > own_name.len() {
            adapter.name.clone()
        } else {
            format!("{own_name}-{}", adapter.name)
        };
        let theirs = Card::read(&adapter.files.own(), &adapter.limits).unwrap_or_default();
        for field in OF_TRAINING {
            card.set(field, theirs.words(&[field]));
        }
    }
    let names =
        list(adapters.iter().map(|it| escaped(&hub_id(it.path()).unwrap_or(it.name.clone()))));
    let text = format!("{}, with {names} merged into it.", base.markdown());
    card.set_parents(&[base], "finetune");
    restate(model, options.name.clone().unwrap_or(own_name), card, &text);
    Ok(())
}

fn as_parent(model: &Model) -> Parent {
    let id = hub_id(model.path());
    let name = match (&id, model.metadata().get("general.name")) {
        (None, Some(stated)) => stated.to_string(),
        _ => model.name.clone(),
    };
    Parent { id, name }
}

/// A new card with nothing but the model's terms of use and its title. Some recipes know a model by that.
fn inherited_card(model: &mut Model) -> Card {
    let (old, mut card) = (read_card(model), Card::default());
    for field in card::LICENCE {
        card.set(field, old.words(&[field]));
    }
    card.set(card::BASE_TITLE, Vec::from_iter(old.first_title()));
    card
}

/// Gives `model` this name and this card, in which `text` says what it is.
fn restate(model: &mut Model, name: String, mut card: Card, text: &str) {
    card.set("model_name", vec![name.clone()]);
    if model.files.is_own_folder() {
        model.files.write(card::FILE, card.page(&format!("# {}\n\n{text}\n", escaped(&name))));
    }
    tensorferry_llama_cpp::restate(model.tensors.metadata_mut(), &card);
    model.name = name;
}

fn read_card(model: &mut Model) -> Card {
    Card::read(&model.files.own(), &model.limits).unwrap_or_else(|error| {
        let message =
            format!("left out the licence that the base's card may state: {}", error.message());
        model.notify(Notice::warning(message).with_code("model-card-unreadable"));
        Card::default()
    })
}

/// The id of the base that an adapter says it was trained on, if that has the given base's name.
fn stated_base(adapter: &Model, base: &str) -> Result<Option<String>> {
    let config = adapter.json("adapter_config.json")?.unwrap_or_default();
    let stated = config["base_model_name_or_path"].as_str().unwrap_or_default();
    // A trainer records whatever it was given, which may be a local path.
    let id = hub_id(stated).or_else(|| hub_id(&format!("hf://{stated}")).filter(|id| id == stated));
    Ok(id.filter(|id| card::last_part(id).eq_ignore_ascii_case(base)))
}

//! A head for a new task, such as a classifier's, which the merged model's config has to describe.

use serde_json::{Map, Value as Json, json};
use tensorferry_store::text::folded_list;
use tensorferry_store::{Model, Notice, Result, TensorStore};

use super::known::KNOWN;
use super::names::Names;
use super::{Adapter, Class};

/// What transformers calls the layer that has an output for each label.
const LAST_LAYERS: [&str; 4] = ["score", "classifier", "out_proj", "qa_outputs"];

/// A tensor from the adapter that the base lacks, or has in another shape.
pub(super) struct NewHead {
    pub(super) name: String,
    /// Whether the base lacks it, and so is of another class.
    pub(super) is_added: bool,
}

/// Gives the config the class and the labels that go with `heads`, as saving the trained model would.
pub(super) fn describe(
    model: &mut Model,
    adapter: &Adapter,
    names: &Names,
    heads: &[NewHead],
) -> Result<()> {
    let Some(config) = model.config()?.filter(|_| !heads.is_empty()) else { return Ok(()) };
    let old_class = config["architectures"][0].as_str().map(str::to_owned);
    let class = match (&adapter.class, &old_class) {
        (Some(Class::Named(class)), _) => Some(class.clone()),
        (Some(Class::Ending(ending)), Some(old)) => {
            let family = names.model_type.family.as_deref().unwrap_or(family_of(old));
            Some(format!("{family}{ending}"))
        }
        _ if heads.iter().any(|head| head.is_added) => None,
        _ => old_class.clone(),
    };
    let (Some(class), Some(labels)) = (class, count_labels(model, heads)) else {
        let message = format!(
            "the adapter brings {}, which the base's config does not describe, so loaders would \
             leave it out; give as the base the class that was trained",
            folded_list(heads.iter().map(|head| &head.name))
        );
        model.notify(Notice::incomplete(message).with_code("adapter-new-head"));
        return Ok(());
    };

    if Some(&class) != old_class.as_ref() {
        model.tensors.retain(|name, _| !KNOWN.token_heads.contains(&names.section(name)));
        model.files.remove("generation_config.json");
    }
    // Some trainers save the trained model's config with the adapter, and only that names the labels.
    let trained = adapter.source.json("config.json")?.unwrap_or_default();
    let id2label = match trained["id2label"].as_object() {
        Some(named) if named.len() == labels => named.clone(),
        _ => (0..labels).map(|id| (id.to_string(), format!("LABEL_{id}").into())).collect(),
    };
    model.edit_config(|config| {
        let Json::Object(config) = config else { return };
        for stale in ["num_labels", "_num_labels", "problem_type"] {
            config.shift_remove(stale);
        }
        if trained["problem_type"].is_string() {
            config.insert("problem_type".to_owned(), trained["problem_type"].clone());
        }
        config.insert("architectures".to_owned(), json!([class]));
        config.insert("id2label".to_owned(), id2label.clone().into());
        config.insert("label2id".to_owned(), inverted(&id2label).into());
    })?;
    let message =
        format!("the adapter brings a head, so the model is a {class} with {labels} outputs");
    model.notify(Notice::note(message).with_code("adapter-new-head"));
    Ok(())
}

/// `Llama` of `LlamaForCausalLM`, and `GPT2` of `GPT2LMHeadModel`.
fn family_of(class: &str) -> &str {
    let starts_word = |at: usize| class[at..].starts_with(|next: char| next.is_ascii_uppercase());
    if let Some((at, _)) = class.match_indices("For").find(|(at, _)| starts_word(at + 3)) {
        return &class[..at];
    }
    let endings = ["WithLMHeadModel", "LMHeadModel", "ModelWithLMHead", "Model"];
    endings.iter().find_map(|ending| class.strip_suffix(ending)).unwrap_or(class)
}

fn count_labels(model: &Model, heads: &[NewHead]) -> Option<usize> {
    let is_last = |name: &str| {
        let module = name.strip_suffix(".weight").and_then(|it| it.rsplit('.').next());
        module.is_some_and(|module| LAST_LAYERS.contains(&module))
    };
    let last = heads.iter().find(|head| is_last(&head.name))?;
    match *model.get(&last.name)?.shape() {
        [labels, width] if width > 0 => Some(labels),
        _ => None,
    }
}

fn inverted(id2label: &Map<String, Json>) -> Map<String, Json> {
    let entry = |(id, label): (&String, &Json)| {
        Some((label.as_str()?.to_owned(), id.parse::<u64>().ok()?.into()))
    };
    id2label.iter().filter_map(entry).collect()
}

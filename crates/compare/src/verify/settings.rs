//! The settings that change a model's outputs: its config or metadata, its tokenizer and its template.
//!
//! What both sides state must agree. What only one states may be a default that the other leaves
//! unsaid, and only a recipe knows the defaults. So both sides are also seen through one: a GGUF as
//! a config, and a folder as a GGUF's metadata.

use indexmap::IndexMap;
use serde_json::Value as Json;
use tensorferry_store::text::list;
use tensorferry_store::{Metadata, Model, Notice, NoticeKind, Result, TensorStore, Value};

use super::{Fault, is_head};
use crate::keys::{self, KeyDiff};

/// How the keys begin that only describe a file.
const DESCRIPTIONS: [&str; 6] =
    ["general.", "quantize.", "split.", "transformers.", "comfy.", "ftype"];
/// Parts of a config's paths that make no difference to a model's outputs. The tokenizer has the ids.
const INCIDENTAL: [&str; 17] = [
    "gradient_checkpointing",
    "pretraining_tp",
    "loss_coef",
    "output_router_logits",
    "version",
    "name_or_path",
    "dtype",
    "quantization",
    "dropout",
    "pdrop",
    "initializer_",
    "use_cache",
    "_token_id",
    "auto_map",
    "attn_implementation",
    "tie_word_embeddings",
    "unsloth",
];
/// The tokenizer's keys without which a runtime behaves differently, or fails.
const NEEDED: [&str; 6] =
    ["ggml.model", "ggml.tokens", "ggml.pre", "ggml.eos_token_id", "ggml.merges", "chat_template"];
/// The tokenizer's keys that no text depends on.
const UNUSED: [&str; 4] =
    ["padding_token_id", "unknown_token_id", "mask_token_id", "huggingface.json"];

/// A model converted to the other kind, for its settings alone.
#[derive(Clone, Copy)]
pub struct Views<'a> {
    /// Whether the models keep their settings in their metadata, and not in a config.
    pub are_in_metadata: bool,
    /// Gives a model the other form of its settings.
    pub other_form: &'a dyn Fn(&Model) -> Result<Model>,
}

impl std::fmt::Debug for Views<'_> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Views").finish_non_exhaustive()
    }
}

/// What comparing one form of the settings found.
#[derive(Default)]
struct Outcome {
    compared: usize,
    faults: Vec<Fault>,
    /// The keys that only one side has.
    lone: Vec<KeyDiff>,
}

/// The settings that both models state, with other values, and by which the same tensors compute
/// something else. The vocabulary is one of them.
pub fn conflicting_settings(a: &Model, b: &Model) -> Vec<String> {
    let mut faults = of_configs(&keys::settings(a), &keys::settings(b)).faults;
    if a.metadata().get("general.architecture").is_some() {
        faults.extend(of_metadata(a.metadata(), b.metadata()).faults);
    }
    faults.extend(keys::vocabularies(a, b, &mut Vec::new()).into_iter().map(differs));
    let mut names: Vec<String> = faults.into_iter().map(|fault| fault.name).collect();
    let is_length = |name: &str| {
        ["max_position_embeddings", "max_length", ".context_length"]
            .iter()
            .any(|it| name.ends_with(it))
    };
    names.retain(|name| {
        (name == keys::TOKENS || !name.starts_with("tokenizer.")) && !is_length(name)
    });
    for name in names.iter_mut().filter(|name| *name == keys::TOKENS) {
        "its tokens".clone_into(name);
    }
    names
}

/// Gives the number of settings that were compared.
pub(super) fn compare(
    expected: &Model,
    found: &Model,
    views: Views<'_>,
    faults: &mut Vec<Fault>,
    notices: &mut Vec<Notice>,
) -> usize {
    let has_config = |model: &Model| matches!(model.own_config(), Ok(Some(_)));
    if !(views.are_in_metadata || (has_config(expected) && has_config(found))) {
        if has_config(expected) && found.files.is_own_folder() {
            faults.push(Fault::new("config.json", "it is missing or damaged"));
        } else if has_config(expected) || has_config(found) {
            let message = "only one side has a config, so only the tensors are compared";
            notices.push(Notice::note(message).with_code("settings-not-compared"));
        }
        return 0;
    }
    let in_form = |is_metadata, a: &Model, b: &Model| match is_metadata {
        true => of_metadata(a.metadata(), b.metadata()),
        false => of_configs(&keys::settings(a), &keys::settings(b)),
    };
    let mut own = in_form(views.are_in_metadata, expected, found);
    own.faults.extend(wrong_tie(expected, found));
    // A GGUF has its tokenizer in its metadata, so with no key in doubt it has been seen whole.
    let is_settled =
        views.are_in_metadata && own.lone.iter().all(|it| it.key.starts_with("tokenizer."));
    let mut compared = own.compared;
    if !is_settled {
        match ((views.other_form)(expected), (views.other_form)(found)) {
            (Ok(a), Ok(b)) => {
                let Outcome { compared: more, faults, lone } =
                    in_form(!views.are_in_metadata, &a, &b);
                // Each form would name the same fault, in its own words.
                let is_new =
                    |it: &Fault| own.faults.is_empty() || it.name.starts_with("tokenizer.");
                let new: Vec<_> = faults
                    .into_iter()
                    .chain(lone.into_iter().map(differs))
                    .filter(is_new)
                    .collect();
                own.faults.extend(new);
                // The recipes know what the runtime does not follow.
                let is_doubt = |it: &&Notice| {
                    it.kind == NoticeKind::Warning && it.code().starts_with("check:")
                };
                for doubt in b.notices.iter().filter(is_doubt) {
                    if !views.are_in_metadata
                        && !a.notices.iter().any(|it| it.code() == doubt.code())
                    {
                        own.faults.push(Fault::new("config.json", &doubt.message));
                    }
                }
                own.lone.retain(|it| it.key.starts_with("tokenizer."));
                compared = compared.max(more);
            }
            (Ok(_), Err(error)) if own.faults.is_empty() => {
                own.faults.push(Fault::new(
                    "the settings",
                    format!("unlike the source's, they make no model: {}", error.message()),
                ));
            }
            _ if views.are_in_metadata => {}
            _ if keys::has_tokenizer_files(expected) && !keys::has_tokenizer_files(found) => {
                own.faults.push(Fault::new("the tokenizer", "it is missing"));
            }
            _ => own
                .faults
                .extend(keys::vocabularies(expected, found, notices).into_iter().map(differs)),
        }
    }
    if !own.lone.is_empty() {
        let names = list(own.lone.iter().map(|it| &it.key));
        let message = format!(
            "only one side states these, and the other leaves them to its runtime: {names}"
        );
        notices.push(Notice::warning(message).with_code("settings-unstated"));
    }
    faults.append(&mut own.faults);
    compared
}

/// A tied head may be stored or left out, but the config must say which.
fn wrong_tie(expected: &Model, found: &Model) -> Option<Fault> {
    const KEY: &str = "tie_word_embeddings";
    let ties = |model: &Model| model.own_config().ok()??[KEY].as_bool();
    let has_head = found.names().any(is_head);
    let cause = match (ties(expected), ties(found)?) {
        (Some(true), false) if !has_head => "it is false, and there is no head",
        (Some(false), true) if has_head => "it is true, and the model has a head of its own",
        _ => return None,
    };
    Some(Fault::new(KEY, cause))
}

fn of_metadata(expected: &Metadata, found: &Metadata) -> Outcome {
    let counts = |key: &str| {
        let is_description = DESCRIPTIONS.iter().any(|start| key.starts_with(start));
        (!is_description || key == "general.architecture")
            && !UNUSED.iter().any(|end| key.ends_with(end))
    };
    let compared = expected.iter().filter(|(key, _)| counts(key) && found.get(key).is_some());
    let mut outcome = Outcome { compared: compared.count(), ..Outcome::default() };
    for diff in keys::metadata(expected, found).into_iter().filter(|diff| counts(&diff.key)) {
        let is_needed =
            diff.key.strip_prefix("tokenizer.").is_some_and(|key| NEEDED.contains(&key));
        match (expected.get(&diff.key), found.get(&diff.key)) {
            (Some(a), Some(b)) if are_same_numbers(a, b) => {}
            (Some(_), Some(_)) => outcome.faults.push(differs(diff)),
            // It is about decoding alone, and a folder from a GGUF always states it.
            _ if diff.key.ends_with(".clean_spaces") => {}
            _ if is_needed => outcome.faults.push(differs(diff)),
            _ => outcome.lone.push(diff),
        }
    }
    outcome
}

/// Writers differ in a number's type, and in whether they repeat it for each layer.
fn are_same_numbers(a: &Value, b: &Value) -> bool {
    let numbers = |value: &Value| -> Option<Vec<f64>> {
        match value.as_array() {
            Some(items) => items.iter().map(|item| item.as_f64()).collect(),
            None => Some(vec![value.as_f64()?]),
        }
    };
    let (Some(a), Some(b)) = (numbers(a), numbers(b)) else { return false };
    let (short, long) = if a.len() < b.len() { (a, b) } else { (b, a) };
    (short.len() == 1 || short.len() == long.len())
        && long.iter().zip(short.iter().cycle()).all(|(&x, &y)| are_close(x, y))
}

/// Whole numbers must be equal, and others as equal as `f32` has them.
fn are_close(a: f64, b: f64) -> bool {
    a == b || ((a.fract() != 0.0 || a.abs() > 1e9) && (a - b).abs() <= 1e-6 * a.abs())
}

fn of_configs(expected: &IndexMap<String, Json>, found: &IndexMap<String, Json>) -> Outcome {
    let mut outcome = Outcome::default();
    let only_found = found.keys().filter(|path| !expected.contains_key(*path));
    for path in expected.keys().chain(only_found) {
        if INCIDENTAL.iter().any(|part| path.contains(part)) {
            continue;
        }
        let [a, b] = [expected, found].map(|side| side.get(path).filter(|json| !json.is_null()));
        let diff = keys::of_json(path, a, b);
        match (a, b) {
            (Some(a), Some(b)) => {
                outcome.compared += 1;
                let are_numbers = a.as_f64().zip(b.as_f64());
                // The first LLaMA configs spell their class in capitals.
                let is_same_class = path.ends_with("architectures")
                    && a.to_string().eq_ignore_ascii_case(&b.to_string());
                if a != b && !is_same_class && !are_numbers.is_some_and(|(a, b)| are_close(a, b)) {
                    outcome.faults.push(differs(diff));
                }
            }
            (None, None) => {}
            _ if path.ends_with("architectures") => {}
            _ => outcome.lone.push(diff),
        }
    }
    outcome
}

fn differs(KeyDiff { key, a, b }: KeyDiff) -> Fault {
    let cause = match (a, b) {
        (Some(a), Some(b)) => format!("it is {b}, and should be {a}"),
        (Some(a), None) => format!("it is missing, and should be {a}"),
        (_, b) => format!("it is {}, and the source has none", b.unwrap_or_default()),
    };
    Fault::new(key, cause)
}

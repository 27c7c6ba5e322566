//! `adapter_config.json`.
//!
//! peft gains variants of LoRA with each release, and most have the same tensors but mean something
//! else by them. So a setting is ignored only if it is known not to matter, or is switched off.

use regex_lite::{Regex, RegexBuilder};
use serde_json::Value as Json;
use tensorferry_store::{Error, Limit, Result};

use tensorferry_store::Model;

pub(super) const FILE: &str = "adapter_config.json";

/// The settings that are read here, or whose effect shows in the adapter's tensors.
const APPLIED: [&str; 22] = [
    "alpha_pattern",
    "bias",
    "ensure_weight_tying",
    "exclude_modules",
    "fan_in_fan_out",
    "init_lora_weights",
    "layers_pattern",
    "layers_to_transform",
    "lora_alpha",
    "lora_bias",
    "modules_to_save",
    "modules_to_tie",
    "peft_type",
    "peft_version",
    "r",
    "rank_pattern",
    "target_modules",
    "target_modules_to_tie",
    "target_parameters",
    "trainable_token_indices",
    "use_dora",
    "use_rslora",
];

/// The settings that describe the adapter or its training, and have no part in what it computes.
const IGNORED: [&str; 18] = [
    "astra_config",
    "auto_mapping",
    "base_model_name_or_path",
    "corda_config",
    "eva_config",
    "inference_mode",
    "loftq_config",
    "lora_dropout",
    "lora_dtype",
    "lora_ga_config",
    "lorap_emb_lr",
    "lorap_lr_ratio",
    "megatron_core",
    "merge_weights",
    "qalora_group_size",
    "revision",
    "runtime_config",
    "task_type",
];

/// The initialisations that leave the base as it is. The others subtract the adapter's first value.
const PLAIN_STARTS: [&str; 5] = ["gaussian", "eva", "orthogonal", "mica", "nora"];

/// The bytes that one compiled pattern may take.
const PATTERN_BYTES: usize = 1 << 16;

/// What an adapter's tensors do not say about it.
pub(super) struct Config {
    pub(super) alpha: f64,
    pub(super) is_dora: bool,
    /// Whether weights have their inputs first, as in GPT-2.
    pub(super) inputs_first: bool,
    /// Whether a tied embedding and head were trained as one.
    pub(super) keeps_tie: bool,
    rank: f64,
    is_rank_stabilised: bool,
    ranks: Vec<Pattern>,
    alphas: Vec<Pattern>,
    json: Json,
}

impl Config {
    pub(super) fn read(adapter: &Model) -> Result<Self> {
        let Some(json) = adapter.json(FILE)? else {
            return Err(Error::not_found(format!("there is no {FILE} beside its weights"))
                .with_help("give the folder in which peft saved the adapter"));
        };
        check(&json)?;
        let patterns = |key: &str| {
            let entries = json[key].as_object().into_iter().flatten();
            // Each module is tried against each pattern.
            let tries = entries.clone().count().saturating_mul(adapter.tensors.len());
            adapter.limits.check(Limit::References, tries as u64)?;
            entries.map(|(text, value)| Pattern::new(key, text, value)).collect::<Result<_>>()
        };
        Ok(Self {
            alpha: number("lora_alpha", &json["lora_alpha"])?,
            is_dora: flag(&json, "use_dora")?,
            inputs_first: flag(&json, "fan_in_fan_out")?,
            keeps_tie: flag(&json, "ensure_weight_tying")?,
            rank: number("r", &json["r"])?,
            is_rank_stabilised: flag(&json, "use_rslora")?,
            ranks: patterns("rank_pattern")?,
            alphas: patterns("alpha_pattern")?,
            json,
        })
    }

    /// What the product of the module's matrices is multiplied by. They have the rank `found`.
    pub(super) fn scale(&self, module: &str, found: usize) -> Result<f64> {
        let first_match = |patterns: &[Pattern]| {
            patterns.iter().find(|pattern| pattern.matches(module)).map(|pattern| pattern.value)
        };
        let rank = first_match(&self.ranks).unwrap_or(self.rank);
        if rank != found as f64 || found == 0 {
            let message = format!("its rank is {found}, but {FILE} says {rank}");
            return Err(Error::malformed(message).with_help("the config may be another adapter's"));
        }
        let alpha = first_match(&self.alphas).unwrap_or(self.alpha);
        Ok(if self.is_rank_stabilised { alpha / rank.sqrt() } else { alpha / rank })
    }

    /// Whether the tensor `name` is in a module that was trained as a whole copy.
    pub(super) fn saves(&self, name: &str) -> bool {
        let mut modules = self.names("modules_to_save");
        // Older releases add a classifier's head to the list without saving the list.
        let is_classifier =
            matches!(self.json["task_type"].as_str(), Some("SEQ_CLS" | "TOKEN_CLS"));
        modules.any(|module| name.contains(&format!("{module}.")))
            || (is_classifier && (name.starts_with("score.") || name.starts_with("classifier.")))
    }

    /// The parameters of `module` that `target_parameters` names.
    pub(super) fn parameters_of(&self, module: &str) -> Vec<&str> {
        let mut found = Vec::new();
        for target in self.names("target_parameters") {
            let parameter = target.rsplit('.').next().unwrap_or(target);
            if ends_with_parts(&format!("{module}.{parameter}"), target)
                && !found.contains(&parameter)
            {
                found.push(parameter);
            }
        }
        found
    }

    /// The tokens whose rows of `module` were trained, in the order in which they are saved.
    pub(super) fn tokens_of(&self, module: &str) -> Result<Vec<usize>> {
        let mut setting = &self.json["trainable_token_indices"];
        if let Some(by_module) = setting.as_object()
            && let Some((_, own)) = by_module.iter().find(|(key, _)| module.ends_with(*key))
        {
            setting = own;
        }
        let token = |json: &Json| usize::try_from(json.as_u64()?).ok();
        setting.as_array().and_then(|tokens| tokens.iter().map(token).collect()).ok_or_else(|| {
            Error::malformed(format!("`trainable_token_indices` lists no tokens for `{module}`"))
        })
    }

    /// The numbers of the release of peft that saved it, or none for one too old to say.
    pub(super) fn release(&self) -> Vec<u32> {
        let text = self.json["peft_version"].as_str().unwrap_or_default();
        text.split('.').map_while(|number| number.parse().ok()).collect()
    }

    fn names(&self, key: &str) -> impl Iterator<Item = &str> {
        self.json[key].as_array().into_iter().flatten().filter_map(Json::as_str)
    }
}

fn check(json: &Json) -> Result<()> {
    const WITH_PEFT: &str = "merge it with peft, and convert the result";
    let Some(method) = json["peft_type"].as_str() else {
        return Err(Error::unsupported(format!("{FILE} has no `peft_type`, so it is not peft's")));
    };
    if !method.eq_ignore_ascii_case("lora") {
        let message = format!("the peft method {method} is not supported; LORA is");
        return Err(Error::unsupported(message).with_help(WITH_PEFT));
    }
    for (key, value) in json.as_object().into_iter().flatten() {
        if !APPLIED.contains(&key.as_str()) && !IGNORED.contains(&key.as_str()) && !is_off(value) {
            let message = format!("the setting `{key}` in {FILE} is not supported");
            return Err(Error::unsupported(message).with_help(WITH_PEFT));
        }
    }
    if let Some(start) = json["init_lora_weights"].as_str()
        && !PLAIN_STARTS.iter().any(|plain| plain.eq_ignore_ascii_case(start))
    {
        let message = format!("with `init_lora_weights` = {start}, it is for an altered base");
        return Err(Error::unsupported(message).with_help(
            "save it with peft's `path_initial_model_for_weight_conversion`; or, if this base is \
             the altered one, set `init_lora_weights` to true",
        ));
    }
    Ok(())
}

fn is_off(setting: &Json) -> bool {
    match setting {
        Json::Null | Json::Bool(false) => true,
        Json::Array(items) => items.is_empty(),
        Json::Object(entries) => entries.is_empty(),
        _ => false,
    }
}

fn flag(json: &Json, key: &str) -> Result<bool> {
    match json[key] {
        Json::Null => Ok(false),
        Json::Bool(flag) => Ok(flag),
        _ => Err(Error::malformed(format!("`{key}` in {FILE} is neither true nor false"))),
    }
}

fn number(key: &str, value: &Json) -> Result<f64> {
    value.as_f64().ok_or_else(|| Error::malformed(format!("`{key}` in {FILE} is not a number")))
}

/// Whether `end` is `name`, or its last few parts.
fn ends_with_parts(name: &str, end: &str) -> bool {
    name.strip_suffix(end).is_some_and(|start| start.is_empty() || start.ends_with('.'))
}

/// An entry of `rank_pattern` or `alpha_pattern`, whose key must match a module's last few parts.
struct Pattern {
    regex: Regex,
    value: f64,
}

impl Pattern {
    fn new(setting: &str, key: &str, value: &Json) -> Result<Self> {
        let regex =
            RegexBuilder::new(&format!(r"^(.*\.)?({key})$")).size_limit(PATTERN_BYTES).build();
        let regex = regex.map_err(|error| {
            Error::unsupported(format!("the key `{key}` of `{setting}` cannot be used: {error}"))
                .with_help(format!("write it more plainly in {FILE}"))
        })?;
        Ok(Self { regex, value: number(setting, value)? })
    }

    fn matches(&self, module: &str) -> bool {
        self.regex.is_match(module)
    }
}

//! `adapter_config.json`.
//!
//! peft gains variants of LoRA with each release, and most have the same tensors but mean something
//! else by them. So a setting is ignored only if it is known not to matter, or is switched off.

use serde_json::Value as Json;
use tensorferry_store::text::list;
use tensorferry_store::{Error, Model, Notice, Result};

use super::CONFIG;
use super::patterns::Patterns;
use crate::adapter::Class;

/// The release of peft all of whose settings are in the lists below.
const KNOWN_RELEASE: [u32; 2] = [0, 22];

/// The settings that are read here, or whose effect shows in the adapter's tensors.
const APPLIED: &str = "alpha_pattern auto_mapping bias ensure_weight_tying exclude_modules \
    fan_in_fan_out init_lora_weights init_r layers_pattern layers_to_transform lora_alpha lora_bias \
    modules_to_save modules_to_tie peft_type peft_version r rank_pattern target_modules \
    target_modules_to_tie target_parameters task_type trainable_token_indices use_dora use_rslora";

/// The settings that describe the adapter or its training, and have no part in what it computes.
const IGNORED: &str = "astra_config base_model_name_or_path beta1 beta2 corda_config deltaT \
    eva_config inference_mode loftq_config lora_dropout lora_dtype lora_ga_config lorap_emb_lr \
    lorap_lr_ratio megatron_core merge_weights orth_reg_weight qalora_group_size revision \
    runtime_config target_r tfinal tinit total_step";

/// The settings that switch on a variant which is not a sum of products.
const VARIANTS: &str = "alora_invocation_tokens arrow_config enable_lora kasa_config \
    layer_replication megatron_config monteclora_config use_bdlora use_qalora velora_config";

/// How the keys begin with which trainers note what they did.
const REMARKS: [&str; 2] = ["_", "unsloth_"];

/// The initialisations that leave the base as it is. The others subtract the adapter's first value.
const PLAIN_STARTS: [&str; 5] = ["gaussian", "eva", "orthogonal", "mica", "nora"];

const WITH_PEFT: &str = "merge it with peft, and convert the result";

/// What an adapter's tensors do not say about it.
pub(crate) struct Config {
    pub(super) alpha: f64,
    pub(super) is_dora: bool,
    /// Whether it is AdaLoRA, which prunes each layer's rank as it trains.
    pub(super) is_adaptive: bool,
    /// Whether the last layer that peft wrapped has its inputs first, as in GPT-2.
    pub(super) inputs_first: bool,
    /// Whether a tied embedding and head were trained as one.
    pub(super) keeps_tie: bool,
    /// For AdaLoRA, the rank that it started with.
    rank: f64,
    is_rank_stabilised: bool,
    ranks: Patterns,
    alphas: Patterns,
    json: Json,
}

impl Config {
    pub(crate) fn new(json: Json, adapter: &Model) -> Result<Self> {
        let Some(method) = json["peft_type"].as_str() else {
            let message = format!("{CONFIG} has no `peft_type`, so it is not peft's");
            return Err(Error::unsupported(message));
        };
        let is_adaptive = method.eq_ignore_ascii_case("adalora");
        if !is_adaptive && !method.eq_ignore_ascii_case("lora") {
            let message =
                format!("the peft method `{method}` is not supported; LORA and ADALORA are");
            return Err(Error::unsupported(message).with_help(WITH_PEFT));
        }
        if let Some(key) = VARIANTS.split_whitespace().find(|key| !is_off(&json[key])) {
            let message = format!("the setting `{key}` in {CONFIG} is not supported");
            return Err(Error::unsupported(message).with_help(WITH_PEFT));
        }

        // AdaLoRA's `rank_pattern` lists what it has pruned, which the tensors show.
        let patterns = |key| match is_adaptive {
            true => Ok(Patterns::default()),
            false => Patterns::new(key, &json[key], adapter),
        };
        let rank = if is_adaptive { "init_r" } else { "r" };
        Ok(Self {
            alpha: number("lora_alpha", &json["lora_alpha"])?,
            is_dora: flag(&json, "use_dora")?,
            is_adaptive,
            inputs_first: flag(&json, "fan_in_fan_out")?,
            keeps_tie: flag(&json, "ensure_weight_tying")?,
            rank: number(rank, &json[rank])?,
            is_rank_stabilised: flag(&json, "use_rslora")?,
            ranks: patterns("rank_pattern")?,
            alphas: patterns("alpha_pattern")?,
            json,
        })
    }

    /// Fails if the adapter's initialisation altered the base that it was then trained on.
    pub(crate) fn check_start(&self) -> Result<()> {
        if let Some(start) = self.json["init_lora_weights"].as_str()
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

    /// The flaw of settings that are switched on, and may be a variant of a later peft or of a fork.
    pub(crate) fn unknown_settings(&self) -> Option<Notice> {
        let release = self.release();
        let is_known_release = release.len() > 1 && release[..2] <= KNOWN_RELEASE[..];
        let mut unknown = Vec::new();
        for (key, value) in self.json.as_object().into_iter().flatten() {
            let mut known = APPLIED.split_whitespace().chain(IGNORED.split_whitespace());
            let is_known = known.any(|known| known == key);
            // A known release ignores any other key, unless it was patched to have another variant.
            let is_switch = key.starts_with("use_") || key.ends_with("_config");
            let is_remark = REMARKS.iter().any(|start| key.starts_with(start))
                || (is_known_release && !is_switch);
            if !is_known && !is_remark && !is_off(value) {
                unknown.push(format!("`{key}`"));
            }
        }
        if unknown.is_empty() {
            return None;
        }
        let message = format!(
            "{CONFIG} has {}, which may change what the adapter computes; remove any key that only \
             describes the training, or {WITH_PEFT}",
            list(unknown)
        );
        Some(Notice::inexact(message).with_code("adapter-unknown-setting"))
    }

    /// The rank that the module's matrices should have.
    pub(super) fn rank(&self, module: &str) -> f64 {
        self.ranks.get(module).unwrap_or(self.rank)
    }

    /// What the product of the module's matrices is multiplied by. They have the rank `found`.
    pub(crate) fn scale(&self, module: &str, found: usize) -> Result<f64> {
        let rank = self.rank(module);
        let fits = if self.is_adaptive { found as f64 <= rank } else { found as f64 == rank };
        if !fits || found == 0 {
            let message = format!("its rank is {found}, but {CONFIG} says {rank}");
            return Err(Error::malformed(message).with_help("the config may be another adapter's"));
        }
        let alpha = self.alphas.get(module).unwrap_or(self.alpha);
        if self.is_adaptive {
            return Ok(if alpha > 0.0 { alpha } else { found as f64 } / (rank + 1e-5));
        }
        Ok(if self.is_rank_stabilised { alpha / rank.sqrt() } else { alpha / rank })
    }

    /// The class of the model that was trained. peft notes its name only if it has no task.
    pub(super) fn class(&self) -> Option<Class> {
        match self.json["task_type"].as_str() {
            Some("SEQ_CLS") => Some(Class::Ending("ForSequenceClassification")),
            Some("TOKEN_CLS") => Some(Class::Ending("ForTokenClassification")),
            Some("QUESTION_ANS") => Some(Class::Ending("ForQuestionAnswering")),
            _ => {
                let noted = &self.json["auto_mapping"];
                noted["parent_library"].as_str()?.strip_prefix("transformers.")?;
                Some(Class::Named(noted["base_model_class"].as_str()?.to_owned()))
            }
        }
    }

    /// Whether the tensor `name` is in a module that was trained as a whole copy.
    pub(super) fn saves(&self, name: &str) -> bool {
        // Older releases add a task's head to the list without saving the list.
        let heads = match self.class() {
            Some(Class::Ending(_)) => &["score.", "classifier.", "qa_outputs."][..],
            _ => &[],
        };
        heads.iter().any(|head| name.starts_with(head))
            || self.names("modules_to_save").any(|module| name.contains(&format!("{module}.")))
    }

    /// The parameters of `module` that `target_parameters` names.
    pub(super) fn parameters_of(&self, module: &str) -> Vec<&str> {
        let mut found = Vec::new();
        for target in self.names("target_parameters") {
            let (end, parameter) = target.rsplit_once('.').unwrap_or((module, target));
            if ends_with_parts(module, end) && !found.contains(&parameter) {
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
        _ => Err(Error::malformed(format!("`{key}` in {CONFIG} is neither true nor false"))),
    }
}

pub(super) fn number(key: &str, value: &Json) -> Result<f64> {
    value.as_f64().ok_or_else(|| Error::malformed(format!("`{key}` in {CONFIG} is not a number")))
}

/// Whether `end` is `name`, or its last few parts.
fn ends_with_parts(name: &str, end: &str) -> bool {
    name.strip_suffix(end).is_some_and(|start| start.is_empty() || start.ends_with('.'))
}

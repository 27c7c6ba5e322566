//! LoRA and LoKr for image and video models, as kohya's scripts, LyCORIS, ComfyUI and diffusers save them.
//!
//! They are lone files, and differ in three things: the prefix that says which of a
//! pipeline's models a layer is in, the ending that says what a tensor is, and whether a
//! layer's name has dots or underscores. Underscores cannot be told from the name's own, so the
//! names stay as they are, after `MODEL/`, until they are looked up in a base.

use std::collections::HashMap;

use indexmap::IndexMap;
use serde_json::{Map, Value as Json};
use tensorferry_store::{DType, Error, Folder, Model, Result, Tensor, TensorStore};

use super::peft::{CONFIG, Config};
use crate::adapter::{Adapter, Difference, Layer, Pair};
use crate::arithmetic::{add_product, kronecker};

/// The model of a layer whose name shows that it is in a denoiser.
pub const DENOISER: &str = "denoiser";
/// The model of a layer whose name might as well be a language model's.
pub const UNSTATED: &str = "";

/// The header's key under which diffusers keeps peft's config.
const HEADER: &str = "lora_adapter_metadata";

/// How peft begins the name of an adapter's file.
const PEFTS_FILE: &str = "adapter_model";

/// Each prefix, and the model that it stands for. Text encoders have their names in a pipeline.
const MODELS: [(&str, &str); 20] = [
    ("lora_unet_", DENOISER),
    ("lora_transformer_", DENOISER),
    ("lycoris_", DENOISER),
    ("model.diffusion_model.", DENOISER),
    ("diffusion_model.", DENOISER),
    ("unet.", DENOISER),
    ("transformer.", UNSTATED),
    ("base_model.model.", UNSTATED),
    ("transformer_2.", "transformer_2"),
    ("lora_te_", "text_encoder"),
    ("lora_te1_", "text_encoder"),
    ("text_encoder.", "text_encoder"),
    ("text_encoders.clip_l.transformer.", "text_encoder"),
    ("lora_te2_", "text_encoder_2"),
    ("text_encoder_2.", "text_encoder_2"),
    ("text_encoders.clip_g.transformer.", "text_encoder_2"),
    ("lora_te3_", "text_encoder_3"),
    ("text_encoder_3.", "text_encoder_3"),
    ("text_encoders.t5xxl.transformer.", "text_encoder_3"),
    ("", UNSTATED),
];

/// Each ending, and our name for what such a tensor is.
const ROLES: [(&str, &str); 21] = [
    (".lora_down.weight", "down"),
    (".lora_A.weight", "down"),
    (".lora_A.default.weight", "down"),
    (".lora.down.weight", "down"),
    (".lora_linear_layer.down.weight", "down"),
    (".lora_up.weight", "up"),
    (".lora_B.weight", "up"),
    (".lora_B.default.weight", "up"),
    (".lora.up.weight", "up"),
    (".lora_linear_layer.up.weight", "up"),
    (".lora_B.bias", "bias"),
    (".lora_magnitude_vector", "magnitudes"),
    (".alpha", "alpha"),
    (".diff", "diff"),
    (".diff_b", "diff_b"),
    (".lokr_w1", "w1"),
    (".lokr_w1_a", "w1_a"),
    (".lokr_w1_b", "w1_b"),
    (".lokr_w2", "w2"),
    (".lokr_w2_a", "w2_a"),
    (".lokr_w2_b", "w2_b"),
];

/// Whether each of the model's tensors has a part in such an adapter.
pub(super) fn is_all_of(model: &Model) -> bool {
    !model.tensors.is_empty() && model.names().all(|name| role(name).is_some())
}

/// Whether `model` is meant as such a file, though it may have parts that are unknown.
fn claims(model: &Model) -> Result<bool> {
    // Whole models have tensors called `alpha` too.
    let is_sign = |name: &str| {
        role(name).is_some_and(|(_, role)| role != "alpha") || name.contains(".hada_w")
    };
    if !model.names().any(is_sign) || model.names().any(|name| name.contains(".base_layer.")) {
        return Ok(false);
    }
    let has_pefts_name = model.files.is_own_folder() || model.name.starts_with(PEFTS_FILE);
    let has_config = model.files.open(CONFIG)?.is_some();
    // In peft's own file, its prefix means a config, even if that is lost. fal's trainers keep it too.
    if model.names().any(|name| name.starts_with("base_model.")) {
        return Ok(!has_pefts_name && !has_config);
    }
    // In a folder of LoRAs, a config belongs to the file that peft saved with it.
    let is_anothers =
        !has_pefts_name && model.files.list("")?.iter().any(|name| name.starts_with(PEFTS_FILE));
    let is_stated = model.names().any(|name| model_of(name).1 != UNSTATED);
    Ok(is_stated || model.metadata().get(HEADER).is_some() || !has_config || is_anothers)
}

pub(super) fn read(model: &Model) -> Result<Option<Adapter>> {
    if !claims(model)? {
        return Ok(None);
    }
    let mut layers = IndexMap::<&str, Parts>::new();
    for (name, tensor) in &model.tensors {
        let Some((stem, role)) = role(name) else {
            let error = Error::unsupported("this part of an adapter is not supported");
            return Err(error.in_tensor(name).with_help(
                "LoRA, LoKr and plain differences are; merge any other kind with its trainer",
            ));
        };
        let parts = layers.entry(stem).or_default();
        parts.add(role, tensor).map_err(|error| error.in_tensor(name))?;
        parts.sources.push(name.to_owned());
    }

    let mut adapter = Adapter::new(model.clone());
    (adapter.runtime, adapter.is_for_pipeline) = (Some("comfyui"), true);
    let mut configs = HashMap::new();
    for (stem, parts) in layers {
        let (prefix, owner) = model_of(stem);
        if !configs.contains_key(prefix) {
            let config = config_in_header(model, prefix)?;
            adapter.source.notices.extend(config.as_ref().and_then(Config::unknown_settings));
            configs.insert(prefix, config);
        }
        let source = parts.sources[0].clone();
        let finished = parts.finish(owner, &stem[prefix.len()..], &configs[prefix], &mut adapter);
        finished.map_err(|error| error.in_tensor(&source))?;
    }
    Ok(Some(adapter))
}

fn role(name: &str) -> Option<(&str, &'static str)> {
    ROLES.iter().find_map(|(ending, role)| Some((name.strip_suffix(ending)?, *role)))
}

fn model_of(name: &str) -> (&'static str, &'static str) {
    MODELS.into_iter().find(|(prefix, _)| name.starts_with(prefix)).unwrap_or(("", UNSTATED))
}

/// peft's config for the model whose names, and so whose settings, begin with `prefix`.
fn config_in_header(model: &Model, prefix: &str) -> Result<Option<Config>> {
    let Some(header) = model.metadata().get(HEADER) else { return Ok(None) };
    let all: Map<String, Json> = serde_json::from_str(&header.to_string()).map_err(|error| {
        Error::malformed(format!(
            "the header's `{HEADER}`, which has the scale, is damaged: {error}"
        ))
    })?;
    let has_prefixes = all.keys().any(|key| key.contains('.'));
    let prefix = if has_prefixes { prefix } else { "" };
    let mut own = Map::new();
    for (key, value) in all {
        own.extend(key.strip_prefix(prefix).map(|key| (key.to_owned(), value)));
    }
    if own.is_empty() {
        return Ok(None);
    }
    own.entry("peft_type").or_insert("LORA".into());
    let config = Config::new(own.into(), model)?;
    config.check_start()?;
    Ok(Some(config))
}

/// The tensors of one layer, by their roles.
#[derive(Default)]
struct Parts {
    tensors: IndexMap<&'static str, Tensor>,
    sources: Vec<String>,
}

impl Parts {
    fn add(&mut self, role: &'static str, tensor: &Tensor) -> Result<()> {
        if !tensor.dtype().is_float() && role != "alpha" {
            return Err(Error::malformed(format!("it is {}, not floating", tensor.dtype())));
        }
        if tensor.element_count() == 0 {
            return Err(Error::malformed("it is empty"));
        }
        match self.tensors.insert(role, tensor.cast(DType::F32)?) {
            Some(_) => Err(Error::malformed("the adapter has it twice, under two names")),
            None => Ok(()),
        }
    }

    fn take(&mut self, role: &str) -> Option<Tensor> {
        self.tensors.shift_remove(role)
    }

    /// Adds what they do to `module`, in the model `owner`, to `adapter`.
    fn finish(
        mut self,
        owner: &str,
        module: &str,
        config: &Option<Config>,
        adapter: &mut Adapter,
    ) -> Result<()> {
        let name = format!("{owner}/{module}");
        let alpha = match self.take("alpha") {
            Some(alpha) if alpha.element_count() == 1 => Some(f64::from(alpha.to_vec::<f32>()?[0])),
            Some(_) => return Err(Error::malformed("its alpha is not one number")),
            None => None,
        };
        let sources = self.sources.clone();
        let mut differ = |name: String, values, scale| {
            adapter.differences.push(Difference { name, values, scale, sources: sources.clone() });
        };
        if let Some(values) = self.take("diff") {
            differ(name.clone(), values, 1.0);
        }
        if let Some(values) = self.take("diff_b") {
            differ(format!("{name}.bias"), values, 1.0);
        }
        if self.tensors.keys().any(|role| role.starts_with('w')) {
            let ((outer, outer_rank), (inner, inner_rank)) =
                (self.factor("w1")?, self.factor("w2")?);
            // Beside two whole factors an alpha means nothing, and is often huge.
            let scale = match (alpha, inner_rank.or(outer_rank)) {
                (Some(alpha), Some(rank)) => alpha / rank as f64,
                _ => 1.0,
            };
            differ(name.clone(), kronecker(&outer, &inner)?, scale);
        }

        if self.tensors.is_empty() {
            return Ok(());
        }
        let (Some(down), Some(up)) = (self.take("down"), self.take("up")) else {
            return Err(Error::malformed(format!("`{module}` lacks one of its two matrices")));
        };
        let rank = down.shape().first().copied().unwrap_or(1);
        let scale = match (alpha, config) {
            (Some(alpha), _) => alpha / rank as f64,
            (None, Some(config)) => config.scale(module, rank)?,
            (None, None) => 1.0,
        };
        let layer = Layer::Linear { inputs_first: false };
        let mut pair = Pair::new(name, layer, [down, up], scale, sources);
        (pair.bias, pair.magnitudes) = (self.take("bias"), self.take("magnitudes"));
        adapter.pairs.push(pair);
        match self.tensors.keys().next() {
            Some(role) => Err(Error::malformed(format!("it has `{role}` twice over"))),
            None => Ok(()),
        }
    }

    /// One of LoKr's two factors as a matrix, and its rank if it is stored as a product.
    fn factor(&mut self, role: &str) -> Result<(Tensor, Option<usize>)> {
        if let Some(whole) = self.take(role) {
            return Ok((as_matrix(&whole)?, None));
        }
        let (Some(a), Some(b)) = (self.take(&format!("{role}_a")), self.take(&format!("{role}_b")))
        else {
            return Err(Error::malformed(format!("it lacks `lokr_{role}`")));
        };
        let (a, b) = (as_matrix(&a)?, as_matrix(&b)?);
        if a.shape()[1] != b.shape()[0] {
            let (a, b) = (a.shape(), b.shape());
            return Err(Error::malformed(format!("{a:?} and {b:?} have no product")));
        }
        let zeros = Tensor::zeros(DType::F32, &[a.shape()[0], b.shape()[1]])?;
        Ok((add_product(&zeros, [&a, &b], 1.0, &Default::default())?, Some(b.shape()[0])))
    }
}

/// A convolution's axes after the first count as one.
fn as_matrix(tensor: &Tensor) -> Result<Tensor> {
    match tensor.shape() {
        [rows, rest @ ..] if !rest.is_empty() => tensor.reshape(&[*rows, rest.iter().product()]),
        other => Err(Error::malformed(format!("a matrix was expected, not {other:?}"))),
    }
}

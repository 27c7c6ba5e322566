//! Finding a model's scheme and its settings, and taking them out again.

use serde_json::Value as Json;
use tensorferry_store::{Folder, Result, TensorMap, TensorStore};

use super::{bitsandbytes, comfyui, compressed, fp8};
use tensorferry_store::Model;

/// The keys of `config.json`, and of its `text_config`, that hold the settings.
const KEYS: [&str; 2] = ["quantization_config", "compression_config"];

/// The key that mlx-lm reads. It writes a copy as `quantization_config`.
const MLX_KEY: &str = "quantization";

/// The files in which quantisers keep their settings, each with the scheme that it implies.
const FILES: [(&str, &str); 4] = [
    ("quantize_config.json", "gptq"),
    ("quant_config.json", "awq"),
    ("hf_quant_config.json", "modelopt"),
    ("quantization_config.json", "unnamed"),
];

/// How a model says that it is quantised.
pub(super) struct Settings {
    /// Its `quant_method`, in lower case.
    pub(super) method: String,
    /// All the settings, or null if there are only the tensors to go by.
    pub(super) json: Json,
}

impl Settings {
    /// From ComfyUI's markers, the config, a quantiser's own file, or else the tensors' names.
    pub(super) fn of(model: &Model) -> Result<Option<Self>> {
        // Its tensors have the names of other schemes', and other layouts.
        if let Some(json) =
            comfyui::settings(&model.tensors).map_err(|e| e.in_file(model.path()))?
        {
            return Ok(Some(Self { method: "comfyui".to_owned(), json }));
        }
        if let Some(config) = model.config()? {
            if is_of_mlx(config) {
                return Ok(Some(Self { method: "mlx".to_owned(), json: config[MLX_KEY].clone() }));
            }
            for section in [config, &config["text_config"]] {
                let stated = |json: &&Json| json.as_object().is_some_and(|map| !map.is_empty());
                if let Some(json) = KEYS.iter().map(|key| &section[key]).find(stated) {
                    return Ok(Some(Self::new(json, unnamed_method(json))));
                }
            }
        }
        for (file, method) in FILES {
            if let Some(json) = model.json(file)? {
                return Ok(Some(Self::new(&json, method)));
            }
        }
        let Some(method) = method_by_names(&model.tensors) else { return Ok(None) };
        let json = match method {
            "compressed-tensors" => compressed::nvfp4_settings(),
            _ => Json::Null,
        };
        Ok(Some(Self::new(&json, method)))
    }

    fn new(json: &Json, implied_method: &str) -> Self {
        let method = json["quant_method"].as_str().unwrap_or(implied_method).to_lowercase();
        // ModelOpt has its settings one level down.
        let json = if json["quantization"].is_object() { &json["quantization"] } else { json };
        Self { method, json: json.clone() }
    }

    /// The scheme for people, such as `gptq (4-bit)`.
    pub(super) fn describe(&self) -> String {
        let (method, json) = (&self.method, &self.json);
        let variant = if let Some(mode) = json["mode"].as_str().filter(|mode| *mode != "affine") {
            Some(mode.to_owned())
        } else if let Some(bits) = json["bits"].as_u64() {
            Some(format!("{bits}-bit"))
        } else if json["load_in_8bit"] == true {
            Some("int8".to_owned())
        } else {
            let keys = ["quant_algo", "bnb_4bit_quant_type", "format"];
            keys.iter().find_map(|key| json[key].as_str()).map(str::to_lowercase)
        };
        match variant {
            Some(variant) => format!("{method} ({variant})"),
            None => method.clone(),
        }
    }
}

fn is_of_mlx(config: &Json) -> bool {
    config[MLX_KEY]["group_size"].is_number() && config[MLX_KEY]["bits"].is_number()
}

/// The scheme of settings that have no `quant_method`.
fn unnamed_method(settings: &Json) -> &'static str {
    if settings["load_in_8bit"] == true || settings["load_in_4bit"] == true {
        "bitsandbytes"
    } else if settings["producer"]["name"] == "modelopt" {
        "modelopt"
    } else {
        "unnamed"
    }
}

/// The scheme of a file that has no config beside it, if its tensors say enough.
fn method_by_names(tensors: &TensorMap) -> Option<&'static str> {
    let has = |name: &str| tensors.get(name).is_some();
    for (name, tensor) in tensors {
        if name.ends_with(".weight_global_scale") {
            return Some("compressed-tensors");
        }
        if bitsandbytes::is_state(name) {
            return Some("bitsandbytes");
        }
        if name.ends_with(".weight_scale_2") {
            return Some("modelopt");
        }
        if fp8::is_fp8(tensor.dtype()) && fp8::scale_names(name).iter().any(|scale| has(scale)) {
            return Some("fp8");
        }
    }
    None
}

/// Undoes [`remove`] in `model`, which was made from `base`.
pub(super) fn restore(base: &Model, model: &mut Model) -> Result<()> {
    for file in FILES.map(|(file, _)| file).into_iter().chain(["config.json"]) {
        let is_changed =
            file == "config.json" && model.config()? != without_settings(base)?.config()?;
        if let Some(source) = base.files.open(file)?.filter(|_| !is_changed) {
            model.files.replace(file, source);
        }
    }
    if let Some(header) = base.metadata().get(comfyui::HEADER) {
        model.tensors.metadata_mut().insert(comfyui::HEADER, header.clone());
    }
    let Some(old) = base.config()? else { return Ok(()) };
    model.edit_config(|config| {
        for section in ["", "/text_config"] {
            for key in KEYS.into_iter().chain([MLX_KEY]) {
                let settings = old.pointer(section).and_then(|old| old.get(key));
                if let (Some(settings), Some(Json::Object(new))) =
                    (settings, config.pointer_mut(section))
                {
                    new.insert(key.to_owned(), settings.clone());
                }
            }
        }
    })
}

fn without_settings(model: &Model) -> Result<Model> {
    let mut plain = model.clone();
    remove(&mut plain)?;
    Ok(plain)
}

/// Takes every mention of quantisation out of the model's config and files.
pub(super) fn remove(model: &mut Model) -> Result<()> {
    model.tensors.metadata_mut().remove(comfyui::HEADER);
    // The layout is still MLX's, and the oldest of its files do not say so.
    if model.config()?.is_some_and(is_of_mlx) {
        model.tensors.metadata_mut().insert("format", "mlx");
    }
    model.edit_config(|config| {
        let is_of_mlx = is_of_mlx(config);
        for section in ["", "/text_config"] {
            if let Some(Json::Object(section)) = config.pointer_mut(section) {
                section.retain(|key, _| {
                    !(KEYS.contains(&key.as_str()) || is_of_mlx && key == MLX_KEY)
                });
            }
        }
    })?;
    if !model.files.is_none() {
        for (file, _) in FILES {
            model.files.remove(file);
        }
    }
    Ok(())
}

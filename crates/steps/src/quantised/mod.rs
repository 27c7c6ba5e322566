//! The schemes in which quantised models are published: dequantising, and packing again.
//!
//! Such a model keeps each weight as several tensors: codes, scales, and perhaps zero points and
//! more. Its config names the *scheme*, which says how they combine. A scheme is a file here and a
//! row in [`SCHEMES`]. It is shown each tensor in turn, and where that holds codes, it takes the
//! tensors that belong with them and gives the weight. The same file stores a changed weight again.
//!
//! Codes and scales that are left over afterwards are an error. So a lost scale, or a layout that
//! a scheme does not know, never passes for a plain weight.

mod awq;
mod bitsandbytes;
mod codes;
pub mod comfyui;
pub mod compressed;
mod fp8;
mod gptq;
pub mod mlx;
mod modelopt;
mod mxfp4;
mod parts;
mod requantise;
mod settings;
mod survival;

use std::collections::{HashMap, HashSet};

use serde_json::Value as Json;
use tensorferry_store::text::{count, folded_list, list};
use tensorferry_store::{DType, Error, Folder, Notice, Result, Tensor, TensorMap, TensorStore};

pub use self::codes::Codes;
use self::parts::Parts;
pub use self::requantise::keeping_scheme;
use self::settings::Settings;
pub use self::survival::{Requantised, survival};
use tensorferry_store::Model;

/// A tensor and its name.
type Named = (String, Tensor);

/// One way to store quantised weights.
struct Scheme {
    /// Its `quant_method` in a config, and then others that are read alike.
    methods: &'static [&'static str],
    /// Refuses the settings that `decode` would get wrong.
    check: fn(&Json) -> Result<()>,
    /// If the tensor at hand holds codes, gives their weight, as `f32`.
    decode: fn(&mut Parts<'_>, &Json) -> Result<Option<Named>>,
    /// For codes that `decode` takes, gives those of the weight's tensors that other values change.
    /// They are brought to the old ones' dtypes and shapes afterwards.
    encode: fn(&mut Parts<'_>, &Json, &Tensor) -> Result<Vec<Named>>,
    /// How the names of its codes and scales end.
    endings: &'static [&'static str],
}

const SCHEMES: &[Scheme] = &[
    awq::SCHEME,
    bitsandbytes::SCHEME,
    comfyui::SCHEME,
    compressed::SCHEME,
    fp8::SCHEME,
    gptq::SCHEME,
    mlx::SCHEME,
    modelopt::SCHEME,
    mxfp4::SCHEME,
];

/// The name of the scheme by which the model is quantised, known or not, if it is.
pub fn quantisation(model: &Model) -> Result<Option<String>> {
    Ok(Settings::of(model)?.map(|settings| settings.describe()))
}

/// Like [`quantisation`], without the width or the format: `gptq`, `compressed-tensors` and so on.
pub fn quantisation_method(model: &Model) -> Result<Option<String>> {
    Ok(Settings::of(model)?.map(|settings| settings.method))
}

/// How a quantiser chose its codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rounding {
    /// Each is the nearest to its value, under a scale that its neighbours in the row share.
    Nearest,
    /// Codes make up for each other's errors, or are of rotated or transposed values.
    Joint,
    /// Columns were scaled first, and the tensors before them divided to match.
    Rescaled,
}

/// How the model's codes were chosen, as far as its settings tell.
pub fn rounding(model: &Model) -> Result<Rounding> {
    let Some(Settings { method, json }) = Settings::of(model)? else {
        return Ok(Rounding::Nearest);
    };
    // llm-compressor says what it did only in this file.
    let recipe = match model.files.open("recipe.yaml")? {
        Some(file) => file.read_text(&model.limits)?,
        None => String::new(),
    };
    let said =
        format!("{method} {} {} {recipe}", json["quant_algo"], json["format"]).to_lowercase();
    let says = |words: &[&str]| words.iter().any(|word| said.contains(word));
    if says(&["awq", "smoothquant", "_sq_", "spinquant", "quip"]) {
        return Ok(Rounding::Rescaled);
    }
    let has_order =
        model.names().any(|name| name.ends_with("g_idx") || name.ends_with("pre_quant_scale"));
    if has_order || method == "mxfp4" || says(&["gptq", "autoround", "convrot"]) {
        return Ok(Rounding::Joint);
    }
    Ok(Rounding::Nearest)
}

/// Whether some tensor has a dtype that quantisers keep codes in. If none has, a config beside a
/// lone file that names a scheme is another model's.
pub fn may_have_codes(model: &Model) -> bool {
    // bitsandbytes can type codes as floats, but not its state.
    let may_be_codes = |dtype: DType| {
        !dtype.is_quantised()
            && (matches!(dtype, DType::I32 | DType::U32) || dtype.block_bytes() == 1)
    };
    model.tensors.iter().any(|(_, tensor)| may_be_codes(tensor.dtype()))
}

/// Like [`quantisation`], for a description: the model [must have codes](may_have_codes), and files
/// that cannot be read say nothing.
pub fn scheme_of_codes(model: &Model) -> Option<String> {
    quantisation(model).ok().flatten().filter(|_| may_have_codes(model))
}

/// Whether some weight is quantised in any way: by a scheme, in ggml's blocks or as 8-bit floats.
pub fn has_codes(model: &Model) -> bool {
    let is_coarse = |dtype: DType| dtype.is_real() && !dtype.is_plain_float();
    model.tensors.iter().any(|(_, it)| is_coarse(it.dtype())) || scheme_of_codes(model).is_some()
}

/// The flaw of a model that names no scheme, though some of its tensors look like codes and scales.
pub fn unexplained_codes(model: &Model) -> Option<Notice> {
    let module = |name: &str| name.rsplit_once('.').map_or("", |(module, _)| module).to_owned();
    let is_scale = |name: &&str| name.rsplit('.').next().is_some_and(|last| last.contains("scale"));
    let scaled: HashSet<String> = model.names().filter(is_scale).map(module).collect();
    let mut codes = Vec::new();
    for (name, tensor) in &model.tensors {
        let is_narrow = fp8::is_fp8(tensor.dtype()) || tensor.dtype().is_integer();
        let is_weight = tensor.shape().len() > 1 && !is_scale(&name);
        if is_narrow && is_weight && scaled.contains(&module(name)) {
            codes.push(name);
        }
    }
    if codes.is_empty() {
        return None;
    }
    let message = format!(
        "these are codes with scales beside them, and no config says how the two make a weight, as \
         GPTQ's or AWQ's would; give the model's whole folder: {}",
        folded_list(codes)
    );
    Some(Notice::inexact(message).with_code("unexplained-codes"))
}

/// The model with plain weights, and with a config and files that say so.
pub fn dequantize(mut model: Model) -> Result<Model> {
    let Some(settings) = Settings::of(&model)? else {
        let text = "there is nothing to dequantise: the model names no scheme and has no scales";
        let notice =
            unexplained_codes(&model).unwrap_or(Notice::note(text).with_code("not-quantised"));
        model.notify(notice);
        return Ok(model);
    };
    let decoded = decode(&model.tensors, &settings).map_err(|e| e.in_file(model.path()))?;
    decoded.put_in(&mut model, &settings.describe())?;
    if comfyui::SCHEME.methods.contains(&&*settings.method) {
        model.notices.extend(comfyui::unknown_fields(&settings.json));
    }
    settings::remove(&mut model)?;
    Ok(model)
}

/// Like [`dequantize`], but a model that has no scheme passes without a word.
pub fn unquantised(model: Model) -> Result<Model> {
    if quantisation(&model)?.is_some() { dequantize(model) } else { Ok(model) }
}

/// Like [`dequantize`], for a runtime that has some of the same formats. gpt-oss's MXFP4 experts
/// stay as they are, for its recipe. With `carries`, the other weights carry their [`Codes`].
pub fn dequantize_keeping_codes(mut model: Model, carries: bool) -> Result<Model> {
    let Some(settings) = Settings::of(&model)? else { return dequantize(model) };
    // This reads nothing, and finds a scale that is lost or does not fit.
    let mut decoded = decode(&model.tensors, &settings).map_err(|e| e.in_file(model.path()))?;
    if carries {
        for weight in decoded.weights.values_mut() {
            codes::attach(weight, &model.tensors, &settings)?;
        }
    }
    if !mxfp4::SCHEME.methods.contains(&&*settings.method) {
        decoded.put_in(&mut model, &settings.describe())?;
    }
    settings::remove(&mut model)?;
    Ok(model)
}

/// What a scheme made of a model's tensors.
#[derive(Default)]
struct Decoded {
    /// By the name of their codes.
    weights: HashMap<String, Weight>,
    /// The tensors that stay as they are. In a large model these are far fewer than the others.
    plain: HashSet<String>,
    /// The scales of activations and of the attention cache.
    unneeded: Vec<String>,
}

struct Weight {
    name: String,
    values: Tensor,
    sources: Vec<String>,
}

fn scheme_of(settings: &Settings) -> Result<&'static Scheme> {
    let Some(scheme) = SCHEMES.iter().find(|scheme| scheme.methods.contains(&&*settings.method))
    else {
        let known: Vec<_> = SCHEMES.iter().map(|scheme| scheme.methods[0]).collect();
        let message = format!("the quantisation scheme `{}` is not supported", settings.method);
        return Err(Error::unsupported(message).with_help(format!(
            "dequantise it with the library that made it; the known schemes are {}",
            known.join(", ")
        )));
    };
    (scheme.check)(&settings.json)?;
    Ok(scheme)
}

fn decode(tensors: &TensorMap, settings: &Settings) -> Result<Decoded> {
    let scheme = scheme_of(settings)?;

    let mut decoded = Decoded::default();
    for (name, tensor) in tensors {
        let mut parts = Parts::new(tensors, name, tensor);
        let weight = (scheme.decode)(&mut parts, &settings.json).map_err(|e| e.in_tensor(name))?;
        if let Some((new_name, values)) = weight {
            let sources = parts.into_taken();
            decoded.weights.insert(name.to_owned(), Weight { name: new_name, values, sources });
        }
    }

    let sources = decoded.weights.values().flat_map(|weight| &weight.sources);
    let used: HashSet<&str> = sources.map(String::as_str).collect();
    let mut stray = Vec::new();
    for (name, tensor) in tensors {
        if used.contains(name) || is_marker(name) {
            continue;
        }
        if is_for_activations(name) {
            decoded.unneeded.push(name.to_owned());
        } else if holds_codes(name, tensor) || scheme.endings.iter().any(|e| name.ends_with(e)) {
            stray.push(name);
        } else {
            decoded.plain.insert(name.to_owned());
        }
    }
    if !stray.is_empty() {
        let (method, stray) = (&settings.method, folded_list(stray));
        let message = format!("these codes or scales make no whole {method} weight: {stray}");
        return Err(Error::malformed(message).with_help(parts::INCOMPLETE));
    }
    Ok(decoded)
}

impl Decoded {
    /// The weights by their own names. Each one's first source is its codes.
    fn by_weight(self) -> HashMap<String, Weight> {
        self.weights.into_values().map(|weight| (weight.name.clone(), weight)).collect()
    }
    /// Puts each weight in the place of its codes.
    fn put_in(mut self, model: &mut Model, scheme: &str) -> Result<()> {
        let old = model.take_tensors();
        let dtype = self.plain_dtype(&old.tensors);
        let step = format!("dequantise {scheme}");
        let weights = self.weights.len();
        for (name, tensor) in &old.tensors {
            // Taking it out frees its names, which the model copies.
            if let Some(Weight { name, values, sources }) = self.weights.remove(name) {
                model.tensors.insert(&name, values.clone())?;
                model.set(&name, values, dtype);
                model.record(&name, &sources, &step);
            } else if self.plain.contains(name) {
                model.insert_from(name, tensor, &old, name)?;
            }
        }

        let text = match weights {
            0 => format!("the config says {scheme}, but every weight is plain already"),
            _ => format!("dequantised {} from {scheme}", count(weights, "weight")),
        };
        model.notify(Notice::note(text).with_code("dequantised"));
        if !self.unneeded.is_empty() {
            let names = folded_list(&self.unneeded);
            let text = format!("left out what only quantised arithmetic uses: {names}");
            model.notify(Notice::note(text).with_code("activation-scales"));
        }
        Ok(())
    }

    /// The dtype of the largest tensor that was not quantised, which is usually the embedding.
    fn plain_dtype(&self, tensors: &TensorMap) -> DType {
        let plain = tensors.iter().filter(|(name, tensor)| {
            matches!(tensor.dtype(), DType::F16 | DType::BF16 | DType::F32)
                && self.plain.contains(*name)
        });
        match plain.max_by_key(|(_, tensor)| tensor.element_count()) {
            Some((_, largest)) => largest.dtype(),
            None => DType::BF16,
        }
    }
}

/// Whether a tensor is no use without a scale.
fn holds_codes(name: &str, tensor: &Tensor) -> bool {
    fp8::is_fp8(tensor.dtype()) || (name.ends_with(".weight") && !tensor.dtype().is_float())
}

/// Whether a tensor only says that the model is quantised, as ComfyUI's markers do.
fn is_marker(name: &str) -> bool {
    let last = name.rsplit('.').next().unwrap_or(name);
    last == comfyui::MARKER || last == comfyui::OLD_MARKER
}

/// Whether a tensor says how to quantise a layer's input or output, or the attention cache.
fn is_for_activations(name: &str) -> bool {
    const LAST_PARTS: [&str; 9] = [
        "q_scale",
        "k_scale",
        "v_scale",
        "kv_scale",
        "prob_scale",
        "k_zero_point",
        "v_zero_point",
        "output_scale",
        "output_zero_point",
    ];
    // Stacked experts have these after an underscore, and other layers after a dot.
    const ENDINGS: [&str; 6] = [
        "input_scale",
        "input_scale_ub",
        "input_global_scale",
        "input_zero_point",
        "activation_scale",
        "scale_input",
    ];
    let last = name.rsplit('.').next().unwrap_or(name);
    LAST_PARTS.contains(&last) || ENDINGS.iter().any(|ending| last.ends_with(ending))
}

/// Fails unless the setting `key` is absent or one of `known`, in any case.
fn require_one_of(settings: &Json, key: &str, known: &[&str]) -> Result<()> {
    let found = match &settings[key] {
        Json::Null => return Ok(()),
        Json::String(text) => text.clone(),
        other => other.to_string(),
    };
    if known.iter().any(|known| known.eq_ignore_ascii_case(&found)) {
        return Ok(());
    }
    let mut help = "dequantise it with the library that made it".to_owned();
    if !known.is_empty() {
        help += &format!("; `{key}` may be {}", list(known));
    }
    let message = format!("the quantisation setting `{key}` = {found} is not supported");
    Err(Error::unsupported(message).with_help(help))
}

/// A setting that is a whole number above zero.
fn positive(setting: &Json) -> Option<usize> {
    usize::try_from(setting.as_u64()?).ok().filter(|&number| number > 0)
}

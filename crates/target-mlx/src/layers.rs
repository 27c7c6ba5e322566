//! MLX's quantised layers: which it has kernels for, and how its config tells of them.

use std::collections::HashMap;

use serde_json::Value as Json;
use tensorferry_quant::Importance;
use tensorferry_quant::scaled::Format;
use tensorferry_steps::schemes::mlx::{self, GROUP_SIZES};
use tensorferry_store::{DType, Model, Result, Tensor, TensorStore};
use tensorferry_target::fit::Estimate;
use tensorferry_target::packing::{self, Layer, Packer, Weight};
use tensorferry_target::{Encoding, Quantisation, Request, Sample, Target};

use crate::Mlx;

const USUAL_GROUP_SIZE: usize = 64;

const INTEGERS: [(&str, u8); 6] =
    [("int2", 2), ("int3", 3), ("int4", 4), ("int5", 5), ("int6", 6), ("int8", 8)];
const MXFP4: Quantisation = Quantisation { name: "mxfp4", format: Format::MXFP4 };
const FLOATS: [Quantisation; 3] = [
    MXFP4,
    Quantisation { name: "nvfp4", format: Format::NVFP4 },
    Quantisation { name: "mxfp8", format: Format::MXFP8 },
];

/// The recipes' mark for weights that may have been published in MXFP4.
const MAY_BE_MXFP4: &str = "mxfp4";

/// The names of the quantisations.
pub(crate) fn names() -> impl Iterator<Item = &'static str> {
    INTEGERS.map(|(name, _)| name).into_iter().chain(FLOATS.map(|it| it.name))
}

pub(crate) struct Layers<'a> {
    request: &'a Request,
    /// The dtype of the scales, and of all else in a quantised model. MLX computes in `f32` as soon
    /// as two dtypes meet.
    half: DType,
    plain: DType,
}

impl<'a> Layers<'a> {
    pub(crate) fn new(model: &Model, request: &'a Request) -> Self {
        let asked = request.dtype.as_deref().and_then(|name| name.parse().ok());
        let half = match asked {
            Some(float) if packing::FLOATS.contains(&float) => float,
            _ => packing::half_of(model),
        };
        let is_f32 = |name| model.dtype_of(name) == Some(DType::F32);
        let plain =
            if model.names().all(is_f32) && !request.quantises() { DType::F32 } else { half };
        Self { request, half, plain }
    }

    fn integers(&self, group_size: usize) -> [Quantisation; 6] {
        INTEGERS.map(|(name, bits)| Quantisation {
            name,
            format: mlx::affine(bits, group_size, self.half),
        })
    }

    /// Whether a weight loses nothing as MXFP4, and would be no smaller as what is asked for.
    fn stays_mxfp4(&self, tensor: &Tensor) -> Result<bool> {
        if matches!(self.request.dtype.as_deref(), Some("int2" | "int3"))
            || !self.request.quantises()
        {
            return Ok(false);
        }
        let alike = Importance::alike(tensor.shape()[tensor.shape().len() - 1]);
        Ok(Sample::take(tensor, &alike, false)?.noise(Encoding::Scaled(MXFP4), false)? == 0.0)
    }
}

impl Packer for Layers<'_> {
    fn quantisations(&self) -> Vec<Quantisation> {
        let integers = self.integers(self.request.group_size.unwrap_or(USUAL_GROUP_SIZE));
        integers.into_iter().chain(FLOATS).collect()
    }

    fn for_fitting(&self) -> Vec<Quantisation> {
        let sizes = self.request.group_size.map_or(GROUP_SIZES.to_vec(), |size| vec![size]);
        let mut all: Vec<_> = sizes.into_iter().flat_map(|size| self.integers(size)).collect();
        all.sort_by_key(|it| it.format.bytes(&[1, 128]));
        all
    }

    fn fitting(&self, wanted: Quantisation, shape: &[usize]) -> Option<Quantisation> {
        let [_, group_size] = wanted.format.block_in([1, usize::MAX]);
        // Its kernels take 32 codes at a time.
        Some(wanted).filter(|_| shape[shape.len() - 1].is_multiple_of(group_size.max(32)))
    }

    fn plain_dtype(&self) -> Option<DType> {
        Some(self.plain)
    }

    fn layers(&self, model: &Model, weights: &[&str]) -> Result<Vec<Layer>> {
        let [.., int8] = self.integers(USUAL_GROUP_SIZE);
        let mut layers = Vec::new();
        for name in weights {
            let (mut layer, tensor) = (Layer::of(name), model.tensor(name)?);
            // Such as a convolution.
            if tensor.shape().len() > 3 || tensor.shape().last() == Some(&1) {
                continue;
            }
            if model.has_mark(name, packing::SENSITIVE) {
                layer.usual = Some(int8);
            } else if model.has_mark(name, MAY_BE_MXFP4) && self.stays_mxfp4(&tensor)? {
                layer.usual = Some(MXFP4);
            }
            layers.push(layer);
        }
        Ok(layers)
    }

    fn estimates(&self, model: &Model, weights: &[&str]) -> Result<HashMap<String, Estimate>> {
        let mut request = Request::default();
        request.allowed = self.request.allowed;
        let reverse = |model: Model| match Mlx.reverse_recipe(&model, &request)? {
            Some(recipe) => recipe
                .run(&request.inputs(&model), &tensorferry_llama_cpp::builtins())?
                .into_model(),
            None => Ok(model),
        };
        tensorferry_llama_cpp::estimates(model, weights, &reverse, self.request)
    }

    fn pack(&self, weight: Weight<'_>, how: Quantisation) -> Result<Vec<(String, Tensor)>> {
        mlx::pack(weight.module, weight.values, how.format, weight.importance)
    }

    fn describe(
        &self,
        packed: &mut Model,
        _: &Model,
        layers: &[(&Layer, Quantisation)],
    ) -> Result<()> {
        let mut uses = HashMap::<Format, usize>::new();
        for (_, how) in layers {
            *uses.entry(how.format).or_default() += 1;
        }
        let formats = layers.iter().map(|(_, how)| how.format);
        let Some(usual) = formats.max_by_key(|format| uses[format]) else { return Ok(()) };
        let mut settings = mlx::settings(usual);
        for (layer, how) in layers.iter().filter(|(_, how)| how.format != usual) {
            for name in layer.weights() {
                settings[name.trim_end_matches(".weight")] = mlx::settings(how.format);
            }
        }
        packed.edit_config(|config| {
            if let Json::Object(config) = config {
                config.insert("quantization".to_owned(), settings.clone());
                config.insert("quantization_config".to_owned(), settings);
            }
        })
    }
}

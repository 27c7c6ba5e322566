//! ComfyUI's quantised layers: which it has kernels for.

use std::collections::HashMap;

use tensorferry_quant::Importance;
use tensorferry_quant::scaled::Format;
use tensorferry_steps::schemes::comfyui::{self, ROTATED_GROUP};
use tensorferry_store::{DType, Error, Model, Result, Tensor, TensorStore};
use tensorferry_target::fit::Estimate;
use tensorferry_target::packing::{self, Layer, Packer, Weight};
use tensorferry_target::{KeyTypes, Quantisation, Request, SizeOf, Target};

use crate::{ARCHITECTURE, ComfyUi, single_file};

const FP8: Quantisation = Quantisation { name: "fp8", format: comfyui::FP8 };
const INT8: Quantisation = Quantisation { name: "int8", format: comfyui::INT8 };
const CONVROT: Quantisation = Quantisation { name: "int8_convrot", ..INT8 };
const NVFP4: Quantisation = Quantisation { name: "nvfp4", format: Format::NVFP4 };
const MXFP8: Quantisation = Quantisation { name: "mxfp8", format: Format::MXFP8 };
pub(crate) const QUANTISATIONS: [Quantisation; 5] = [FP8, INT8, CONVROT, NVFP4, MXFP8];

/// How much more a weight that is marked as sensitive counts than another.
const SENSITIVITY: f64 = 3.0;

/// The model as a single file in safetensors.
pub(crate) fn finish(mut model: Model, request: &Request, size_of: SizeOf<'_>) -> Result<Model> {
    if let Some(name) = request.dtype.as_deref().filter(|name| !ComfyUi.dtypes().contains(name)) {
        let error = Error::unsupported(format!("only a GGUF can be {name}"));
        return Err(error.with_help("end the output in .gguf"));
    }
    let others: Vec<String> = single_file::others(&model).map(str::to_owned).collect();
    model = single_file::wrap(model)?;
    // A checkpoint's text encoder is often in FP8 without scales, and would double in size.
    for name in others.iter().filter(|_| request.quantises()) {
        if let Some(dtype @ (DType::F8E4M3 | DType::F8E5M2)) = model.dtype_of(name) {
            model.fix_dtype(name, dtype);
        }
    }
    model.tensors.metadata_mut().remove(ARCHITECTURE);
    request.edit_metadata(&mut model, KeyTypes::Text)?;
    packing::finish(model, request, size_of, &Layers(request))
}

struct Layers<'a>(&'a Request);

impl Packer for Layers<'_> {
    fn quantisations(&self) -> Vec<Quantisation> {
        QUANTISATIONS.to_vec()
    }

    fn for_fitting(&self) -> Vec<Quantisation> {
        vec![NVFP4, FP8]
    }

    fn fitting(&self, wanted: Quantisation, shape: &[usize]) -> Option<Quantisation> {
        // Its kernels pad other shapes, and a file cannot say by how much.
        match *shape {
            [rows, columns] if !rows.is_multiple_of(32) || !columns.is_multiple_of(32) => None,
            [_, columns] if wanted == CONVROT && !columns.is_multiple_of(ROTATED_GROUP) => {
                Some(INT8)
            }
            [_, _] => Some(wanted),
            _ => None,
        }
    }

    fn layers(&self, model: &Model, weights: &[&str]) -> Result<Vec<Layer>> {
        let is_matrix = |name: &&&str| model.get(name).is_some_and(|it| it.shape().len() == 2);
        Ok(weights.iter().filter(is_matrix).map(|name| Layer::of(name)).collect())
    }

    /// An importance matrix has the single file's own names.
    fn estimates(&self, model: &Model, weights: &[&str]) -> Result<HashMap<String, Estimate>> {
        let (matrix, mut estimates) = (self.0.imatrix.as_deref(), HashMap::new());
        for &name in weights {
            let columns = model.tensor(name)?.shape().last().copied().unwrap_or(1);
            let importance = match matrix.and_then(|matrix| matrix.entries.get(name)) {
                Some(energies) => Importance::new(energies.clone(), columns),
                None => Importance::alike(columns),
            };
            let sensitivity =
                if model.has_mark(name, packing::SENSITIVE) { SENSITIVITY } else { 1.0 };
            estimates.insert(name.to_owned(), Estimate { importance, sensitivity, is_head: false });
        }
        if let Some(matrix) = matrix
            && !estimates.values().any(|estimate| estimate.importance.is_measured())
        {
            let message =
                "the importance matrix is for another model: the output has none of its tensors";
            return Err(Error::invalid(message)
                .in_file(&matrix.path)
                .with_help("leave out `options.imatrix`"));
        }
        Ok(estimates)
    }

    fn pack(&self, weight: Weight<'_>, how: Quantisation) -> Result<Vec<(String, Tensor)>> {
        let rotated = Some(ROTATED_GROUP).filter(|_| how == CONVROT);
        comfyui::pack(weight.module, weight.values, how.format, rotated, weight.importance)
    }

    /// Each layer has its own marker.
    fn describe(&self, _: &mut Model, _: &Model, _: &[(&Layer, Quantisation)]) -> Result<()> {
        Ok(())
    }
}

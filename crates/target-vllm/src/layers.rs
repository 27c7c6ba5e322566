//! vLLM's quantised layers: their types, and which shapes its kernels take.

use std::collections::{HashMap, HashSet};

use indexmap::IndexMap;
use tensorferry_quant::scaled::{Block, Codes, Format, Offset, Scale};
use tensorferry_steps::schemes::compressed;
use tensorferry_store::{DType, Model, Result, Tensor, TensorStore};
use tensorferry_target::fit::Estimate;
use tensorferry_target::packing::{Layer, Packer, Weight};
use tensorferry_target::{Quantisation, Request};

use crate::config;
use crate::modules::{experts_of, layer_of, matrix_of};

/// Those that Marlin's kernels take.
pub(crate) const GROUP_SIZES: [usize; 3] = [32, 64, 128];

/// The names of the quantisations.
pub(crate) fn names() -> impl Iterator<Item = &'static str> {
    quantisations(DType::BF16, None).into_iter().map(|it| it.name)
}

fn quantisations(half: DType, group_size: Option<usize>) -> [Quantisation; 7] {
    let integers = |bits, block| Format {
        codes: Codes::Integer(bits),
        block: group_size.map_or(block, Block::Group),
        scale: Scale::Float(half),
        offset: Offset::None,
    };
    let all = [
        ("fp8", Format::fp8(Block::Row, half)),
        ("fp8_block", Format::fp8(Block::Tile([128, 128]), half)),
        ("int8", integers(8, Block::Row)),
        ("int4", integers(4, Block::Group(128))),
        ("nvfp4", Format::NVFP4),
        ("mxfp4", Format::MXFP4),
        ("mxfp8", Format::MXFP8),
    ];
    all.map(|(name, format)| Quantisation { name, format })
}

pub(crate) struct Layers<'a> {
    pub(crate) request: &'a Request,
    /// The dtype that loaders hold the scales in.
    pub(crate) half: DType,
}

impl Packer for Layers<'_> {
    fn quantisations(&self) -> Vec<Quantisation> {
        quantisations(self.half, self.request.group_size).to_vec()
    }

    /// The integers, which every GPU that vLLM supports can run.
    fn for_fitting(&self) -> Vec<Quantisation> {
        let mut all = Vec::new();
        for size in self.request.group_size.map_or(GROUP_SIZES.to_vec(), |size| vec![size]) {
            all.extend(
                quantisations(self.half, Some(size)).into_iter().filter(|it| it.name == "int4"),
            );
        }
        all.reverse();
        all.extend(self.quantisations().into_iter().filter(|it| it.name == "int8"));
        all
    }

    fn fitting(&self, wanted: Quantisation, shape: &[usize]) -> Option<Quantisation> {
        // Marlin, which runs all but FP8, works on tiles of 64 outputs and 64 inputs or a group.
        let steps = match (wanted.format.codes, wanted.format.block) {
            (_, Block::Tile(tile)) => tile,
            (_, Block::Group(size)) => [64, size.max(64)],
            (Codes::Fp8, _) => [16, 16],
            _ => [64, 64],
        };
        let &[rows, columns] = shape else { return None };
        Some(wanted).filter(|_| rows.is_multiple_of(steps[0]) && columns.is_multiple_of(steps[1]))
    }

    fn takes(&self, model: &Model, weight: &str, how: Quantisation) -> bool {
        let is_for_marlin = matches!(
            (how.format.codes, how.format.block),
            (Codes::Integer(_), Block::Row) | (Codes::Fp8, Block::Group(_))
        );
        // Marlin pads the width inside an expert, but not the model's.
        if is_for_marlin
            && experts_of(weight).is_some()
            && let Some(tensor) = model.tensors.get(weight)
            && let &[rows, columns] = tensor.shape()
        {
            let is_down = weight.ends_with(".down_proj.weight") || weight.ends_with(".w2.weight");
            let width = if is_down { rows } else { columns };
            if !width.is_multiple_of(128) {
                return false;
            }
        }
        !model.has_mark(weight, &format!("not_{}", how.name))
    }

    fn layers(&self, model: &Model, weights: &[&str]) -> Result<Vec<Layer>> {
        let mut layers = IndexMap::<String, IndexMap<String, Vec<String>>>::new();
        for &name in weights {
            let matrices = layers.entry(layer_of(name)).or_default();
            matrices.entry(matrix_of(name)).or_default().push(name.to_owned());
        }
        // A part that must stay plain keeps the rest of its layer plain.
        let marked: HashSet<_> = weights.iter().collect();
        let matrices = model.tensors.iter().filter(|(_, tensor)| tensor.shape().len() > 1);
        let unmarked = matrices.filter(|(name, _)| !marked.contains(name));
        let plain: HashSet<_> = unmarked.map(|(name, _)| layer_of(name)).collect();
        layers.retain(|name, _| !plain.contains(name));

        let layer = |matrices: IndexMap<_, _>| Layer {
            matrices: matrices.into_values().collect(),
            usual: None,
        };
        Ok(layers.into_values().map(layer).collect())
    }

    fn estimates(&self, model: &Model, weights: &[&str]) -> Result<HashMap<String, Estimate>> {
        tensorferry_llama_cpp::estimates(model, weights, &Ok, self.request)
    }

    fn pack(&self, weight: Weight<'_>, how: Quantisation) -> Result<Vec<(String, Tensor)>> {
        let peak = Some(weight.peak).filter(|_| how.format == Format::NVFP4);
        compressed::pack(weight.module, weight.values, how.format, weight.importance, peak)
    }

    fn describe(
        &self,
        packed: &mut Model,
        plain: &Model,
        layers: &[(&Layer, Quantisation)],
    ) -> Result<()> {
        config::describe(packed, plain, layers)
    }
}

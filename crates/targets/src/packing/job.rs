//! The steps of [`finish`](super::finish). A list of choices has an entry for each layer, which is
//! `None` while the layer is to stay plain like any other tensor.

use std::collections::HashMap;

use tensorferry_quant::scaled::peak;
use tensorferry_quant::{Importance, requantised};
use tensorferry_store::text::{count, folded_list};
use tensorferry_store::{DType, Error, Model, Notice, Result, Tensor, TensorStore};

use super::{Layer, Packer, Weight, half_of, parse};
use crate::fit::{Choice, Estimate, Fit};
use crate::{Encoding, Quantisation, Request, SizeOf, tensor_types};

/// The sensitivity of all the layers together, where nothing tells them apart.
const ALL_LAYERS: f64 = 10.0;

pub(super) struct Job<'a> {
    model: &'a Model,
    request: &'a Request,
    packer: &'a dyn Packer,
    layers: &'a [Layer],
    wanted: Option<Encoding>,
    tensors: HashMap<&'a str, &'a Tensor>,
    /// The dtype of each tensor, should it stay plain.
    dtypes: Vec<DType>,
    pub(super) estimates: HashMap<String, Estimate>,
}

/// Whether any of these encodings takes account of importances.
pub(super) fn are_searched(chosen: &[Option<Encoding>]) -> bool {
    chosen.iter().any(|it| matches!(it, Some(Encoding::Scaled(it)) if it.format.is_searched()))
}

impl<'a> Job<'a> {
    pub(super) fn new(
        model: &'a Model,
        request: &'a Request,
        packer: &'a dyn Packer,
        layers: &'a [Layer],
        wanted: Option<Encoding>,
    ) -> Self {
        let float = match wanted {
            Some(Encoding::DType(float)) => Some(float),
            _ => packer.plain_dtype(),
        };
        let (mut dtypes, half) = (model.dtypes(std::iter::repeat(float)), half_of(model));
        // The runtime reads neither ggml's blocks nor 8-bit floats that have no scale.
        for (name, dtype) in model.names().zip(&mut dtypes) {
            let is_meant = model.fixed_dtype(name).is_some_and(|it| !it.is_quantised());
            if dtype.is_real() && !dtype.is_plain_float() && !is_meant {
                *dtype = half;
            }
        }
        let (tensors, estimates) = (model.tensors.iter().collect(), HashMap::new());
        Self { model, request, packer, layers, wanted, tensors, dtypes, estimates }
    }

    /// What `layer` gets if `wanted` is asked for, unless one of its weights cannot have that.
    fn fitting(&self, layer: &Layer, wanted: Quantisation) -> Option<Encoding> {
        let mut fitting = wanted;
        for name in layer.weights() {
            fitting = self.packer.fitting(fitting, self.tensors[name].shape())?;
        }
        let is_taken = layer.weights().all(|name| self.packer.takes(self.model, name, fitting));
        is_taken.then_some(Encoding::Scaled(fitting))
    }

    /// The layers' encodings by the user's patterns. Those also set the dtypes of other tensors.
    pub(super) fn follow_patterns(
        &mut self,
        notices: &mut Vec<Notice>,
    ) -> Result<Vec<Option<Encoding>>> {
        let mut layer_of = HashMap::new();
        for (index, layer) in self.layers.iter().enumerate() {
            layer_of.extend(layer.weights().map(|name| (name, index)));
        }
        let fit = |wanted, name: &str, tensor: &Tensor| match wanted {
            Encoding::DType(_) => Some(wanted).filter(|_| tensor.dtype().is_real()),
            Encoding::Scaled(it) => self.fitting(&self.layers[*layer_of.get(name)?], it),
        };
        let parse = |name: &str| parse(self.packer, name);
        let by_user = tensor_types(self.model, self.request, parse, fit, notices)?;

        let mut chosen: Vec<Option<(Encoding, &str)>> = vec![None; self.layers.len()];
        for ((name, by_user), dtype) in self.model.names().zip(&by_user).zip(&mut self.dtypes) {
            match (layer_of.get(name), *by_user) {
                (None, Some(Encoding::DType(float))) => *dtype = float,
                (Some(&layer), Some(new)) => match *chosen[layer].get_or_insert((new, name)) {
                    (old, other) if old != new => {
                        return Err(in_conflict([other, name], [old, new]));
                    }
                    _ => {}
                },
                _ => {}
            }
        }
        let mut followers = Vec::new();
        for (name, by_user) in self.model.names().zip(&by_user) {
            if by_user.is_none() && layer_of.get(name).is_some_and(|&it| chosen[it].is_some()) {
                followers.push(name);
            }
        }
        if !followers.is_empty() {
            let message = format!(
                "the runtime fuses these with tensors that `options.tensor_types` matches, so they \
                 have the same type: {}",
                folded_list(followers)
            );
            notices.push(Notice::note(message).with_code("tensor-type-fused"));
        }
        Ok(chosen.into_iter().map(|it| Some(it?.0)).collect())
    }

    /// The encoding of a layer that no pattern matches, unless a size is to decide.
    pub(super) fn usual(&self, layer: &Layer) -> Option<Encoding> {
        match self.wanted {
            Some(Encoding::Scaled(wanted)) => self.fitting(layer, layer.usual.unwrap_or(wanted)),
            _ => self.fitting(layer, layer.usual.filter(|_| self.request.target_size.is_some())?),
        }
    }

    /// Chooses for the layers that have no encoding yet, so that the files have at most `size` bytes.
    pub(super) fn fit(
        &self,
        size: u64,
        size_of: SizeOf<'_>,
        chosen: &mut [Option<Encoding>],
        notices: &mut Vec<Notice>,
    ) -> Result<()> {
        let plain = Encoding::DType(self.packer.plain_dtype().unwrap_or(half_of(self.model)));
        let weights = self.layers.iter().flat_map(Layer::weights).count();
        let (mut open, mut choices) = (Vec::new(), Vec::new());
        for (index, layer) in self.layers.iter().enumerate().filter(|(at, _)| chosen[*at].is_none())
        {
            let fitting =
                self.packer.for_fitting().into_iter().filter_map(|it| self.fitting(layer, it));
            let mut choice =
                Choice { weights: Vec::new(), encodings: fitting.chain([plain]).collect() };
            for name in layer.weights() {
                let tensor = self.tensors[name];
                let estimate = self.estimates.get(name).cloned().unwrap_or_else(|| Estimate {
                    importance: Importance::alike(tensor.shape()[tensor.shape().len() - 1]),
                    sensitivity: ALL_LAYERS / weights as f64,
                    is_head: false,
                });
                choice.weights.push((name, tensor, estimate));
            }
            open.push(index);
            choices.push(choice);
        }
        let with = |encodings: &[Encoding]| {
            let mut all = chosen.to_vec();
            for (&layer, &encoding) in open.iter().zip(encodings) {
                all[layer] = Some(encoding);
            }
            all
        };
        let size_with = |encodings: &[Encoding]| size_of(&self.pack(&with(encodings))?.tensors);
        let fit = Fit {
            choices: &choices,
            is_weighted: true,
            alignment: 1,
            way_to_less: "",
            size_with: &size_with,
        };
        let all = with(&fit.choose(size, self.request, notices)?);
        chosen.copy_from_slice(&all);
        Ok(())
    }

    /// The model as it is to be written.
    pub(super) fn pack(&self, chosen: &[Option<Encoding>]) -> Result<Model> {
        let (mut quantised, mut packed, mut floats) = (Vec::new(), HashMap::new(), HashMap::new());
        for (layer, encoding) in self.layers.iter().zip(chosen) {
            match *encoding {
                Some(Encoding::Scaled(how)) => {
                    quantised.push((layer, how));
                    for names in &layer.matrices {
                        let fused: Vec<_> =
                            names.iter().map(|it| self.tensors[&**it].clone()).collect();
                        let peak = peak(&fused)?;
                        packed.extend(names.iter().map(|it| (&**it, (how, peak.clone()))));
                    }
                }
                Some(Encoding::DType(dtype)) => {
                    floats.extend(layer.weights().map(|it| (it, dtype)))
                }
                None => {}
            }
        }

        let mut output = self.model.clone();
        let (old, mut dtypes) = (output.take_tensors(), Vec::new());
        for ((name, values), &dtype) in old.tensors.iter().zip(&self.dtypes) {
            let Some((how, peak)) = packed.get(name) else {
                output.insert_from(name, values, &old, name)?;
                dtypes.push(floats.get(name).copied().unwrap_or(dtype));
                continue;
            };
            let importance = self.estimates.get(name).map(|estimate| &estimate.importance);
            let weight =
                Weight { module: &name[..name.len() - "weight".len()], values, importance, peak };
            let mut origin = old.trace(&[name]);
            origin.steps.push(format!("quantise to {}", how.name));
            for (part, tensor) in self.packer.pack(weight, *how).map_err(|e| e.in_tensor(name))? {
                dtypes.push(tensor.dtype());
                output.tensors.insert(&part, tensor)?;
                output.set_origin(&part, origin.clone());
            }
        }
        let mut output =
            output.encoded(&dtypes, |_, tensor, dtype| self.request.cast(tensor, dtype))?;
        if !quantised.is_empty() {
            self.packer.describe(&mut output, &old, &quantised)?;
        }
        Ok(output)
    }

    /// What the user should know of the choices. Quantising nothing is an error.
    pub(super) fn notices(&self, chosen: &[Option<Encoding>]) -> Result<Vec<Notice>> {
        let (mut uneven, mut again, mut unmeasured) = (Vec::new(), Vec::new(), Vec::new());
        let (mut left, mut all) = (0, 0);
        for (layer, encoding) in self.layers.iter().zip(chosen) {
            for name in layer.weights() {
                let tensor = self.tensors[name];
                all += tensor.element_count();
                if encoding.is_none() {
                    left += tensor.element_count();
                    uneven.push(name);
                }
                if matches!(encoding, Some(Encoding::Scaled(_))) && tensor.dtype().is_quantised() {
                    again.push(name);
                }
                let estimate = self.estimates.get(name);
                let is_known = estimate.is_some_and(|it| it.is_head || it.importance.is_measured());
                if !is_known && are_searched(&[*encoding]) {
                    unmeasured.push(name);
                }
            }
        }

        let mut notices = Vec::from_iter(requantised(&again));
        if let Some(wanted @ Encoding::Scaled(_)) = self.wanted
            && !uneven.is_empty()
        {
            let (number, names) = (count(uneven.len(), "weight"), folded_list(uneven));
            let message =
                format!("the runtime has no {wanted} for the shapes of {number}: {names}");
            let help = "another `options.dtype`, or a smaller `options.group_size`, may fit them";
            if left == all {
                return Err(Error::unsupported(message).in_file(self.model.path()).with_help(help));
            }
            let notice = match left > all / 2 {
                true => {
                    Notice::warning(format!("most of the model stays plain, as {message}; {help}"))
                }
                false => Notice::note(format!("some of the model stays plain, as {message}")),
            };
            notices.push(notice.with_code("uneven-rows"));
        }
        if self.request.imatrix.is_some() && !are_searched(chosen) {
            let message = "the importance matrix changes nothing, since no scale is searched for";
            notices.push(Notice::warning(message).with_code("imatrix-unused"));
        } else if self.request.imatrix.is_some() && !unmeasured.is_empty() {
            let (number, names) = (count(unmeasured.len(), "weight"), folded_list(unmeasured));
            let message = format!("the importance matrix lacks {number}: {names}");
            notices.push(Notice::note(message).with_code("imatrix-lacks-tensors"));
        }
        Ok(notices)
    }
}

fn in_conflict(names: [&str; 2], encodings: [Encoding; 2]) -> Error {
    let ([first, second], [one, other]) = (names, encodings);
    Error::invalid(format!(
        "`options.tensor_types` makes `{first}` {one} and `{second}` {other}, but the runtime needs \
         them to have one type"
    ))
    .with_help("write a pattern that matches both")
}

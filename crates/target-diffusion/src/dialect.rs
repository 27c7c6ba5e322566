//! Writing a LoRA as ComfyUI or diffusers loads it for any family: with its own layout's names, and
//! with every scale multiplied in, since each ignores the other's way of stating one.

use std::collections::{BTreeSet, HashSet};

use tensorferry_steps::adapter::{Adapter, Recipes, Scope};
use tensorferry_store::{Error, Files, Metadata, Model, Notice, Result, Tensor};
use tensorferry_target::{Request, Target, adapters};

use crate::lora::{Found, Layouts, find, for_expert, is_main, split};
use crate::{ComfyUi, encoders, family};

/// `adapter` for `target`, which is ComfyUI or diffusers. `base` has either layout, or is a pipeline.
pub(crate) fn convert(
    target: &dyn Target,
    adapter: &Adapter,
    base: &Model,
    request: &Request,
) -> Result<Model> {
    let dtype = adapters::dtype(target, request)?;
    let base = match base.components.is_empty() {
        true => base,
        false => ComfyUi.component(base)?.unwrap_or(base),
    };
    let adapter = &for_expert(adapter, base);
    let layouts = Layouts::of(base)?.ok_or_else(|| family::unknown(base))?;
    let other_base = layouts.reverse(base, Scope::Tensors)?;
    let is_for_comfyui = target.name() == ComfyUi.name();
    let start = match (is_for_comfyui, family::is_unet(base) || family::is_unet(&other_base)) {
        (true, _) => "diffusion_model",
        (false, true) => "unet",
        (false, false) => "transformer",
    };

    let mut output = adapter.source.successor();
    *output.tensors.metadata_mut() = Metadata::from_iter([("format", "pt")]);
    output.files = Files::none(output.path());
    let refuse = |error| adapters::merge_instead(error, adapter);
    let wants_own_layout = is_for_comfyui == layouts.prefix.is_some();
    let Found { own, other } = find(adapter, base)?;
    let shares = [(Some(own), base, true), (other.map(|it| it.0), &other_base, false)];
    let mut written = HashSet::new();
    for (share, model, is_own) in shares {
        let Some(share) = share.filter(|it| it.targets().next().is_some()) else { continue };
        let convert = |probe| match (is_own, wants_own_layout) {
            (true, false) => layouts.reverse(&probe, Scope::Tensors),
            (false, true) => layouts.forward(&probe, Scope::Tensors),
            _ => Ok(probe),
        };
        for factors in share.factors(model, request.lora_scale, convert).map_err(refuse)? {
            let name = factors.tensor.as_str();
            let bare = layouts.prefix.and_then(|it| name.strip_prefix(it)).unwrap_or(name);
            let layer = bare.strip_suffix(".weight").filter(|_| factors.magnitudes.is_none());
            let Some(layer) = layer.filter(|layer| written.insert((*layer).to_owned())) else {
                let error = Error::unsupported("only one plain product can be written for a layer");
                return Err(refuse(error.in_tensor(name)));
            };
            let layer = format!("{start}.{layer}");
            add(&mut output, &layer, [factors.right, factors.left], &factors.sources)?;
        }
    }
    add_encoders(&mut output, adapter, request.lora_scale)?;
    output.hints.file = Some(match is_for_comfyui {
        true => format!("{}.safetensors", request.name.as_ref().unwrap_or(&adapter.source.name)),
        false => "pytorch_lora_weights.safetensors".to_owned(),
    });
    output.rounded(dtype.or(adapter.source.main_dtype()))
}

/// Both runtimes take diffusers' names for CLIP's layers, and agree on no other encoder's.
fn add_encoders(output: &mut Model, adapter: &Adapter, scale: f64) -> Result<()> {
    let rest = adapter.only(|name| !is_main(split(adapter, name).0));
    let mut lost = BTreeSet::from_iter(rest.differences.iter().map(|it| it.name.as_str()));
    for pair in &rest.pairs {
        let (model, layer) = split(adapter, &pair.name);
        match encoders::clip_name(layer) {
            Some(layer) if pair.bias.is_none() && pair.magnitudes.is_none() => {
                let factors = [pair.a.clone(), pair.b.affine(pair.scale * scale, 0.0)?];
                add(output, &format!("{model}.{layer}"), factors, &pair.sources)?;
            }
            _ => drop(lost.insert(&pair.name)),
        }
    }
    if let Some(first) = lost.first() {
        let message = format!(
            "beside the denoiser, only CLIP's layers can be written, and it changes `{first}`; merge \
             it into the whole pipeline"
        );
        output.notify(Notice::incomplete(message).with_code("adapter-part-left-out"));
    }
    Ok(())
}

fn add(output: &mut Model, layer: &str, [down, up]: [Tensor; 2], sources: &[String]) -> Result<()> {
    // A convolution's second matrix is a kernel of one point.
    let mut shape = up.shape().to_vec();
    shape.resize(shape.len().max(down.shape().len()), 1);
    for (part, tensor) in [("lora_A", down), ("lora_B", up.reshape(&shape)?)] {
        let name = format!("{layer}.{part}.weight");
        output.tensors.insert(&name, tensor)?;
        output.record(&name, sources, "to another dialect");
    }
    Ok(())
}

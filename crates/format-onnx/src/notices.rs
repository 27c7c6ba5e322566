//! What the user should know of the names, and of the model as a whole.

use std::collections::BTreeSet;

use tensorferry_store::text::{count, folded_list, list};

use crate::graph::Links;
use crate::names::{Recovered, is_generated};
use crate::{Notice, constants};

/// `listed` is every name in the checkpoint.
pub(crate) fn of_names<'a>(
    recovered: &[Recovered],
    listed: impl Iterator<Item = &'a str>,
) -> Vec<Notice> {
    let mut notices = Vec::new();
    let summary = |names: Vec<&str>| match names.len() {
        0 => None,
        len => Some((count(len, "tensor"), folded_list(names))),
    };
    let recovered = |is_transposed: bool| {
        let chosen = recovered.iter().filter(|name| name.is_transposed == is_transposed);
        summary(chosen.map(|recovered| recovered.name.as_str()).collect())
    };
    if let Some((count, names)) = recovered(true) {
        let message = format!(
            "recovered the name of {count} from the graph, and turned these linear weights back from \
             [in, out] to torch's [out, in]: {names}"
        );
        notices.push(Notice::note(message).with_code("onnx-weights-transposed"));
    }
    if let Some((count, names)) = recovered(false) {
        let message = format!(
            "recovered the name of {count} from the graph; the exporter may have folded a batch \
             norm or a weight norm into these: {names}"
        );
        notices.push(Notice::note(message).with_code("onnx-names-recovered"));
    }
    if let Some((count, names)) = summary(listed.filter(|name| is_generated(name)).collect()) {
        let message = format!("the graph shows no certain name for {count}: {names}");
        notices.push(Notice::note(message).with_code("onnx-names-generated"));
    }
    notices
}

pub(crate) fn of_model(links: &Links) -> Vec<Notice> {
    let mut notices = Vec::new();
    let quantised = constants::quantised_operators(links);
    if !quantised.is_empty() {
        let message = format!(
            "the model is quantised ({}); its codes, scales and zero points are listed as they \
             are, and not dequantised",
            list(quantised),
        );
        notices.push(Notice::note(message).with_code("onnx-quantised"));
    }
    let classical = links.model.nodes.iter().filter(|node| node.domain == "ai.onnx.ml");
    let mut classical: BTreeSet<&str> = classical.map(|node| node.op.as_str()).collect();
    classical.retain(|op| !["ArrayFeatureExtractor", "Normalizer", "ZipMap"].contains(op));
    if !classical.is_empty() {
        let message = format!(
            "these operators keep their parameters in lists, which are not read: {}",
            list(classical),
        );
        notices.push(Notice::incomplete(message).with_code("onnx-attributes-left-out"));
    }
    if !links.model.replaced_keys.is_empty() {
        let keys = list(&links.model.replaced_keys);
        let message = format!("took the last value of metadata keys that have several: {keys}");
        notices.push(Notice::note(message).with_code("onnx-metadata-repeated"));
    }
    notices
}

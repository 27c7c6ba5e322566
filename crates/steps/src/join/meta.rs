//! Meta's `consolidated.NN.pth`: one state dict for each tensor-parallel rank.
//!
//! Nothing in the files says how a tensor was cut, or that it was. The layer's name does: those
//! that widen are cut by rows, those that narrow again by columns, and the rest are copies. The
//! names are those of Llama 1 to 4, as Meta's `llama-models` package reshards them.

use indexmap::IndexMap;
use serde_json::Value as Json;
use tensorferry_store::{
    Checkpoint, Error, Folder, Limits, Plain, Result, Tensor, TensorMap, json, text,
};

use super::config::whole_number;
use super::copies::{Agreement, Joined, Whole, first_copy};
use super::folder::{RankFiles, mismatch, number, tensor};
use super::pieces::concat;
use super::root::{Path, Root, leaves};

const PARAMS: &str = "params.json";
/// The tensor by which the size of a rank's share is judged.
const PROBE: &str = "layers.0.attention.wo.weight";

const CUT_BY_ROWS: [&str; 12] = [
    "wq",
    "w1",
    "w3",
    "output",
    "fc1",
    "fc3",
    "c_fc",
    "w_in_shared_FD",
    "w_swiglu_FD",
    "_linear",
    "vision_projection",
    "learnable_embedding",
];
/// The biases of these are added after the ranks' results are summed, so they are copies.
const CUT_BY_COLUMNS: [&str; 8] = [
    "wo",
    "w2",
    "fc2",
    "fc2_weight",
    "c_proj",
    "w_out_shared_DF",
    "moe_w_in_eD_F",
    "moe_w_swiglu_eD_F",
];

/// The rank and the file's ending.
pub(super) fn rank_of(name: &str) -> Option<(usize, &str)> {
    let (digits, ending) = name.strip_prefix("consolidated.")?.split_once('.')?;
    if ["pth", "pt"].contains(&ending) { Some((number(digits)?, ending)) } else { None }
}

/// The model's sizes, from `params.json` if there is one.
struct Params(Json);

impl Params {
    fn read(folder: &dyn Folder, limits: &Limits) -> Result<Self> {
        match folder.open(PARAMS)? {
            Some(file) => json::read_tree(&*file, limits).map(Self),
            None => Ok(Self(Json::Null)),
        }
    }

    fn size(&self, pointer: &str) -> Option<usize> {
        whole_number(self.0.pointer(pointer)?).filter(|&size| size > 0)
    }

    fn head_width(&self) -> Option<usize> {
        self.size("/head_dim").or_else(|| Some(self.size("/dim")? / self.size("/n_heads")?))
    }

    /// The width of all key heads together.
    fn key_width(&self) -> Option<usize> {
        self.size("/n_kv_heads")?.checked_mul(self.head_width()?)
    }

    /// How many ranks share the attention's output layer, if one has `probe` of it.
    fn ranks(&self, probe: &Tensor) -> Option<usize> {
        let &[dim, share] = probe.shape() else { return None };
        let width = match (self.size("/n_heads"), self.head_width()) {
            (Some(heads), Some(head_width)) => heads.checked_mul(head_width)?,
            _ => dim,
        };
        if share > 0 && width >= share && width % share == 0 { Some(width / share) } else { None }
    }
}

pub(super) fn is_one_rank(
    folder: &dyn Folder,
    name: &str,
    checkpoint: &Checkpoint,
    limits: &Limits,
) -> bool {
    let Some((rank, _)) = rank_of(name) else { return false };
    let is_later = |name: &String| rank_of(name).is_some_and(|(rank, _)| rank > 0);
    if rank > 0 || folder.list("").unwrap_or_default().iter().any(is_later) {
        return true;
    }
    let params = Params::read(folder, limits).unwrap_or(Params(Json::Null));
    let probe = checkpoint.tensors.iter().find(|(name, _)| name.ends_with(PROBE));
    probe.and_then(|(_, probe)| params.ranks(probe)) > Some(1)
}

pub(super) fn join(files: &mut RankFiles<'_>) -> Result<Option<Checkpoint>> {
    let Some((last, ending)) = files.names.iter().filter_map(|name| rank_of(name)).max() else {
        return Ok(None);
    };
    let (count, ending) = (last.saturating_add(1), ending.to_owned());
    let name_of = |rank: usize| format!("consolidated.{rank:02}.{ending}");
    let (limits, wanted) = (files.limits(), files.options.root.as_deref());
    let params = Params::read(files.folder, limits)?;

    let names = files.require_ranks(count, name_of)?;
    let mut root = files.read(&names[0], |tree| choose_root(tree, wanted, limits))?;
    let mut parts = IndexMap::new();
    for name in &names {
        files.read(name, |tree| gather(tree, &mut root, &mut parts, limits))?;
    }

    let probe = parts.iter().find(|(name, _)| name.ends_with(PROBE)).map(|(_, parts)| parts);
    if let Some(probe) = probe
        && let Some(ranks) = params.ranks(&probe[0])
        && ranks != probe.len()
    {
        // When the last files are lost, only the sizes show it.
        files.require_ranks(ranks, name_of)?;
        let message = format!("its sizes and {PARAMS} need {ranks} files, but there are {count}");
        return Err(mismatch(message));
    }
    if count == 1 {
        return Ok(None);
    }
    // Some of Mistral's releases are cut between tensors, and not through them.
    let is_cut = parts.values().any(|parts| parts.len() > 1);
    if !is_cut {
        check_last_layer(&parts, &params, &name_of(count))?;
    }

    let mut joined = Joined::default();
    for (name, pieces) in &parts {
        let blame = |error: Error| error.in_tensor(name);
        if is_cut && pieces.len() != count {
            return Err(blame(mismatch(format!("only {} of {count} ranks have it", pieces.len()))));
        }
        let whole = match join_cut(name, &parts, &params).map_err(blame)? {
            Some(tensor) => Whole::new(tensor),
            None => first_copy(pieces).map_err(blame)?,
        };
        joined.insert(name, whole)?;
    }
    let variant = format!("Meta's layout, {}", text::count(count, "rank"));
    Ok(Some(root.into_checkpoint(variant, joined)))
}

/// Each name with what the ranks have of it, in their order.
type Parts = IndexMap<String, Vec<Tensor>>;

fn choose_root(tree: &Plain, wanted: Option<&str>, limits: &Limits) -> Result<Root> {
    let found = leaves(tree, limits)?;
    let tensors = found.iter().filter(|(_, value)| value.as_tensor().is_some());
    Root::choose(wanted, &tensors.map(|(path, _)| path).collect::<Vec<&Path>>())
}

fn gather(tree: &Plain, root: &mut Root, parts: &mut Parts, limits: &Limits) -> Result<()> {
    let mut own = TensorMap::new();
    for (path, value) in leaves(tree, limits)? {
        if !matches!(value, Plain::Tensor(_) | Plain::Array(_) | Plain::Unread(_)) {
            root.pass_value(&path);
        } else if let Some(name) = root.take_tensor(&path) {
            own.insert(&name, tensor(Some(value), &name)?)?;
        }
    }
    for (name, tensor) in &own {
        parts.entry(name.to_owned()).or_default().push(tensor.clone());
    }
    Ok(())
}

fn check_last_layer(parts: &Parts, params: &Params, next_file: &str) -> Result<()> {
    let Some(layers) = params.size("/n_layers") else { return Ok(()) };
    let last = format!("layers.{}.", layers - 1);
    if parts.keys().any(|name| name.contains(&last)) {
        return Ok(());
    }
    Err(mismatch(format!(
        "{PARAMS} has {layers} layers, and the files fewer: is {next_file} lost?"
    )))
}

/// The whole tensor, or `None` if its name is not that of one which is cut.
fn join_cut(name: &str, parts: &Parts, params: &Params) -> Result<Option<Tensor>> {
    let pieces = &parts[name];
    let (module, is_bias) = match name.strip_suffix(".bias") {
        Some(module) => (module, true),
        None => (name.strip_suffix(".weight").unwrap_or(name), false),
    };
    let (parent, layer) = module.rsplit_once('.').unwrap_or(("", module));
    let (Some(&rows), Some(&columns)) = (pieces[0].shape().first(), pieces[0].shape().last())
    else {
        return Ok(None);
    };
    let last_axis = pieces[0].shape().len() - 1;
    if pieces.len() == 1 {
        return Ok(None);
    }
    if pieces.iter().any(|piece| piece.shape() != pieces[0].shape()) {
        return Err(mismatch("its ranks' parts are not all of one shape"));
    }
    // The vision encoder's `attn` has heads of its own, which `params.json` does not describe.
    let key_width = params.key_width().filter(|_| parent.ends_with("attention"));
    let joined = match layer {
        _ if CUT_BY_ROWS.contains(&layer) => concat(pieces, 0),
        _ if CUT_BY_COLUMNS.contains(&layer) && !is_bias => concat(pieces, last_axis),
        "wk" | "wv" => join_key_heads(pieces, key_width),
        // Llama 2 cuts the embedding's width, and Llama 3 its vocabulary.
        "tok_embeddings" => {
            let norm = parts.iter().find(|(name, _)| name.ends_with("attention_norm.weight"));
            let norm_width = norm.and_then(|(_, norm)| norm[0].shape().first().copied());
            let Some(width) = norm_width.or(params.size("/dim")) else { return Ok(None) };
            concat(pieces, if columns == width { 0 } else { last_axis })
        }
        "w13" | "fc1_weight" => join_blocks(pieces, 2),
        "moe_w_out_eF_D" => match params.size("/moe_args/num_experts") {
            Some(experts) if last_axis == 1 => join_blocks(pieces, experts),
            _ if last_axis == 2 => concat(pieces, 1),
            _ => return Ok(None),
        },
        "wqkv" => {
            let output = parts.get(&format!("{parent}.wo.weight"));
            let Some(&queries) = output.and_then(|wo| wo[0].shape().last()) else {
                return Ok(None);
            };
            let keys = rows.saturating_sub(queries) / 2;
            let q = concat(&rows_of(pieces, 0..queries)?, 0)?;
            let k = join_key_heads(&rows_of(pieces, queries..queries + keys)?, key_width)?;
            let v = join_key_heads(&rows_of(pieces, queries + keys..rows)?, key_width)?;
            concat(&[q, k, v], 0)
        }
        _ => return Ok(None),
    };
    joined.map(Some)
}

fn rows_of(pieces: &[Tensor], rows: std::ops::Range<usize>) -> Result<Vec<Tensor>> {
    pieces.iter().map(|piece| piece.slice(0, rows.clone())).collect()
}

/// With more ranks than key heads, as Llama 3.1 405B has on 16, neighbours have the same head.
fn join_key_heads(pieces: &[Tensor], width: Option<usize>) -> Result<Tensor> {
    let stored = pieces.len().saturating_mul(pieces[0].shape()[0]);
    let repeats = match width {
        Some(width) if width > 0 && stored > width && stored.is_multiple_of(width) => {
            stored / width
        }
        _ => 1,
    };
    let mut heads = Vec::new();
    for copies in pieces.chunks(repeats) {
        let head = first_copy(copies)?;
        if head.agreement == Agreement::Different {
            return Err(mismatch(format!("it has more key heads than {PARAMS} says")));
        }
        heads.push(head.tensor);
    }
    concat(&heads, 0)
}

/// Joins a stack of `blocks` matrices, each of which is cut by rows.
fn join_blocks(pieces: &[Tensor], blocks: usize) -> Result<Tensor> {
    let rows = pieces[0].shape()[0];
    if rows == 0 || !rows.is_multiple_of(blocks) || blocks > 4096 {
        return Err(mismatch(format!("its {rows} rows are not {blocks} equal blocks")));
    }
    let mut ordered = Vec::new();
    for start in (0..rows).step_by(rows / blocks) {
        ordered.extend(rows_of(pieces, start..start + rows / blocks)?);
    }
    concat(&ordered, 0)
}

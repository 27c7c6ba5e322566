//! The checkpoint: which of the stored tensors it lists, and under what names.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use tensorferry_store::text::{count, list};
use tensorferry_store::{Limit, Limits};

use crate::external::ExternalFiles;
use crate::graph::Links;
use crate::names::{self, Recovered, is_generated};
use crate::proto::{self, Data, Model};
use crate::{
    Checkpoint, Error, ErrorKind, Folder, Notice, ReadOptions, Result, Source, TensorMap,
    constants, data, notices, sniff,
};

/// A name in the checkpoint. Several may share a stored tensor, and are then tied.
struct Entry {
    name: String,
    graph: usize,
    /// The index in [`Model::tensors`].
    tensor: usize,
    /// Whether the file has the transpose of what this name stood for.
    is_transposed: bool,
}

pub(crate) fn checkpoint(
    source: &Arc<dyn Source>,
    beside: Option<(&dyn Folder, &str)>,
    options: &ReadOptions,
) -> Result<Checkpoint> {
    options.require_no_root()?;
    let model = match proto::parse(source, &options.limits) {
        Err(error) if error.kind() == ErrorKind::Malformed && !sniff(source)? => {
            return Err(Error::malformed("it is not an ONNX model"));
        }
        parsed => parsed?,
    };
    let links = Links::new(&model);
    let recovered = names::recover(&links);
    let mut entries = entries(&links, &recovered);
    options.limits.check(Limit::Tensors, entries.len() as u64)?;

    let mut notices = Vec::new();
    if options.root.is_none() {
        notices.extend(leave_out_small_constants(&mut entries, &links));
    }
    notices.extend(notices::of_names(&recovered, entries.iter().map(|entry| entry.name.as_str())));
    notices.extend(tell_graphs_apart(&mut entries, &model, &options.limits)?);
    notices.extend(notices::of_model(&links));

    let external =
        entries.iter().filter_map(|entry| match &model.tensors[entry.tensor].tensor.data {
            Data::External(external) => Some(external),
            _ => None,
        });
    let files = ExternalFiles::open(external, beside)?;
    let mut tensors = tensors(entries, &model, source, &files, &options.limits)?;
    *tensors.metadata_mut() = model.metadata;

    let mut variant = format!("IR version {}", model.ir_version);
    if files.len() > 0 {
        variant += &format!(", {}", count(files.len(), "external file"));
    }
    let mut checkpoint = Checkpoint::new("onnx", variant, tensors);
    checkpoint.notices = notices;
    Ok(checkpoint)
}

/// Every stored tensor under its recovered names or else its own, and each alias that has a real name.
fn entries(links: &Links, recovered: &[Recovered]) -> Vec<Entry> {
    let mut entries = Vec::new();
    let mut renamed = HashSet::new();
    for Recovered { tensor, name, is_transposed } in recovered {
        let graph = links.model.tensors[*tensor].graph;
        entries.push(Entry {
            name: name.clone(),
            graph,
            tensor: *tensor,
            is_transposed: *is_transposed,
        });
        renamed.insert(*tensor);
    }
    for (tensor, stored) in links.model.tensors.iter().enumerate() {
        let name = &stored.tensor.name;
        if !renamed.contains(&tensor) || !is_generated(name) {
            entries.push(Entry {
                name: name.clone(),
                graph: stored.graph,
                tensor,
                is_transposed: false,
            });
        }
    }
    for alias in &links.aliases {
        if !is_generated(alias.name) {
            let (name, graph) = (alias.name.to_owned(), alias.graph);
            entries.push(Entry { name, graph, tensor: alias.tensor, is_transposed: false });
        }
    }
    entries.sort_by_key(|entry| entry.tensor);
    entries
}

fn leave_out_small_constants(entries: &mut Vec<Entry>, links: &Links) -> Option<Notice> {
    let (is_small, before) = (constants::small_constants(links), entries.len());
    entries.retain(|entry| !is_small[entry.tensor]);
    if entries.len() == before {
        return None;
    }
    let message = format!(
        "left out {} of the graph, such as shapes and scalars; `options.opener.root = .` takes them too",
        count(before - entries.len(), "small constant"),
    );
    Some(Notice::note(message).with_code("onnx-constants-left-out"))
}

/// Each subgraph and function has names of its own. Where they clash, puts the graph's label in front.
fn tell_graphs_apart(
    entries: &mut [Entry],
    model: &Model,
    limits: &Limits,
) -> Result<Option<Notice>> {
    let mut in_graphs = HashSet::new();
    let mut uses: HashMap<String, usize> = HashMap::new();
    for entry in &*entries {
        if !in_graphs.insert((entry.graph, &entry.name)) {
            let error = Error::malformed("duplicate name: two tensors of one graph have it");
            return Err(error.in_tensor(&entry.name));
        }
        *uses.entry(entry.name.clone()).or_default() += 1;
    }
    let clashes =
        |entry: &&mut Entry| uses[&entry.name] > 1 && Some(entry.graph) != model.main_graph;

    let (mut renamed, mut bytes) = (Vec::new(), 0);
    let mut numbers: HashMap<String, usize> = HashMap::new();
    for entry in entries.iter_mut().filter(clashes) {
        let (label, name) = (&model.graphs[entry.graph].label, &entry.name);
        bytes += label.len() as u64;
        limits.check(Limit::HeaderBytes, bytes)?;
        // Every `If` has a `then_branch`, so a label may need a number.
        let mut free = format!("{label}/{name}");
        let number = numbers.entry(free.clone()).or_default();
        *number += 1;
        if *number > 1 {
            free = format!("{label}#{number}/{name}");
        }
        while uses.contains_key(&free) {
            *number += 1;
            free = format!("{label}#{number}/{name}");
        }
        entry.name = free;
        renamed.push(entry.name.as_str());
    }
    if renamed.is_empty() {
        return Ok(None);
    }
    let message = format!(
        "put the subgraph or function before {} that several of them have: {}",
        count(renamed.len(), "name"),
        list(renamed),
    );
    Ok(Some(Notice::note(message).with_code("onnx-names-qualified")))
}

/// `entries` are sorted by their stored tensor.
fn tensors(
    entries: Vec<Entry>,
    model: &Model,
    source: &Arc<dyn Source>,
    files: &ExternalFiles,
    limits: &Limits,
) -> Result<TensorMap> {
    let (mut tensors, mut listed_bytes) = (TensorMap::new(), 0u64);
    for tied in entries.chunk_by(|a, b| a.tensor == b.tensor) {
        let tensor = data::tensor(&model.tensors[tied[0].tensor].tensor, source, files)
            .map_err(|error| error.in_tensor(&tied[0].name))?;
        for entry in tied {
            let listed =
                if entry.is_transposed { tensor.permute(&[1, 0]) } else { Ok(tensor.clone()) };
            tensors.insert(&entry.name, listed.map_err(|error| error.in_tensor(&entry.name))?)?;
            if tensor.check_readable().is_ok() {
                listed_bytes = listed_bytes.saturating_add(tensor.byte_len());
            }
        }
    }
    // Aliases and external data can name the same bytes any number of times.
    let stored_bytes = source.size().saturating_add(files.total_size());
    limits.check_growth(Limit::Expansion, stored_bytes, listed_bytes)?;
    Ok(tensors)
}

//! From a pickle's values to named tensors.

mod frame;
mod graph;
mod names;
mod optimizers;
mod report;
mod root;

use tensorferry_store::{
    Callable, Checkpoint, Error, Limit, Plain, ReadOptions, Result, Tensor, text,
};

pub use self::frame::Frame;
use self::graph::Graph;
use crate::{Node, Pickle, callables};

/// What a framework adds to plain Python data. `()` adds nothing.
pub trait Dialect<'a> {
    /// What `node` means, or `None` if the framework gives it no meaning. It is asked once about each
    /// container and object. An error stands for a damaged tensor, and matters only under the root.
    fn read(&mut self, node: Node<'a>) -> Result<Option<Reading<'a>>>;

    /// Whether `callable` is an ordinary part of this framework's checkpoints.
    fn is_ordinary(&self, _callable: &str) -> bool {
        false
    }
}

impl<'a> Dialect<'a> for () {
    fn read(&mut self, _: Node<'a>) -> Result<Option<Reading<'a>>> {
        Ok(None)
    }
}

/// What a [`Dialect`] makes of a value.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Reading<'a> {
    /// A tensor, and the state of any attributes that were set on it.
    Tensor(Tensor, Option<Node<'a>>),
    /// One rank's part of a distributed tensor. Among the plain values it stays the object that it
    /// is, which says where the part belongs.
    Part {
        /// The values that this file has.
        tensor: Tensor,
        /// Whether they happen to be all of them.
        is_whole: bool,
    },
    /// A container with these keys and values.
    Entries {
        /// Those that are read.
        listed: Vec<(Node<'a>, Node<'a>)>,
        /// Those that `state_dict()` leaves out. Tensors among them are reported.
        unlisted: Vec<(Node<'a>, Node<'a>)>,
    },
    /// A wrapper that stands for this dict, list or tuple.
    Wrapper(Node<'a>),
}

impl Pickle {
    /// The tensors under the root that `options` asks for, named by their dotted paths.
    ///
    /// Objects of unknown classes are looked into only if the root has no other tensors. Every tensor that
    /// is left out is reported in a notice. [`Limit::Expansion`] is measured against `file_size`.
    pub fn checkpoint<'a>(
        &'a self,
        format: &'static str,
        dialect: &mut dyn Dialect<'a>,
        file_size: u64,
        options: &ReadOptions,
    ) -> Result<Checkpoint> {
        let mut read = || {
            let mut graph = Graph::new(self, dialect)?;
            let callables = self.callables(dialect);
            let root = graph.find_root(options.root.as_deref(), &callables)?;
            let takes_all = options.root.as_deref() == Some(".");
            let optimizers = if takes_all { None } else { graph.hide_optimizers(&root)? };
            let tensors = graph.named_tensors(root.vertex)?;
            let readable = tensors.iter().filter(|(_, tensor)| tensor.check_readable().is_ok());
            let bytes =
                readable.fold(0u64, |sum, (_, tensor)| sum.saturating_add(tensor.byte_len()));
            options.limits.check_growth(Limit::Expansion, file_size, bytes)?;

            let mut of_weights = graph.notices_of_weights(&root, bytes)?;
            if !takes_all {
                of_weights.extend(graph.doubtful_optimizer_notice(&root));
            }
            if optimizers.is_some() {
                graph.show_all();
            }
            let mut checkpoint = Checkpoint::new(format, "", tensors);
            checkpoint.notices.extend(graph.outside_notice(&root)?);
            checkpoint.notices.extend(optimizers.into_iter().chain(of_weights));
            checkpoint.notices.extend(graph.plain_values_notice(&root));
            checkpoint.outline = graph.outline()?;
            checkpoint.root = root.path;
            checkpoint.callables = callables;
            let state_dict = self.node(graph.vertices[root.vertex].node);
            checkpoint.values.module_versions = module_versions(state_dict);
            Ok(checkpoint)
        };
        read().map_err(|error: Error| error.in_file(self.source.name()))
    }

    /// The classes and functions that the pickle names, sorted.
    pub fn callables<'a>(&self, dialect: &dyn Dialect<'a>) -> Vec<Callable> {
        let mut names: Vec<&str> = self.globals.iter().map(|name| &**name).collect();
        names.sort_unstable();
        let is_ordinary = |name| callables::builds_plain_data(name) || dialect.is_ordinary(name);
        names.into_iter().map(|name| Callable::new(name, is_ordinary(name))).collect()
    }
}

/// The `_metadata` that torch sets on a state dict. The tensors can do without it, so a failure
/// is kept for whoever would write it.
fn module_versions(state_dict: Node<'_>) -> Option<Plain> {
    if state_dict.entries().len() == 0 {
        return None;
    }
    match state_dict.state()?.get("_metadata")?.to_plain(&mut ()) {
        Ok(versions) => Some(versions),
        Err(error) => Some(Plain::Unread(error.message().into())),
    }
}

/// Says what a pickle without tensors would do in Python, if that is anything unusual.
fn unusual(callables: &[Callable]) -> String {
    let names = text::list(
        callables.iter().filter(|callable| !callable.ordinary).map(|callable| &callable.name),
    );
    if names.is_empty() { names } else { format!("; it names {names}, and nothing was called") }
}

//! Matching an importance matrix with a model.

use tensorferry_quant::{Importance, uses_importance};
use tensorferry_store::text::{count, folded_list};
use tensorferry_store::{DType, Error, Metadata, Notice, Result, Tensor, TensorMap, TensorStore};
use tensorferry_target::{ImatrixFile, Request};

use super::head::{self, Head};
use super::names;

/// What the keys that tell of a file's importance matrix start with.
const KEYS: &str = "quantize.imatrix.";

/// Fails unless the matrix could have been made with this model.
fn check(matrix: &ImatrixFile, tensors: &TensorMap) -> Result<()> {
    let for_another = |reason: String| {
        Error::invalid(format!("the importance matrix is for another model: {reason}"))
            .in_file(&matrix.path)
            .with_help("make one with llama-imatrix from an f16 or q8_0 GGUF of this model")
    };
    let mut shared = 0;
    for (name, tensor) in tensors.iter() {
        let Some(energies) = matrix.entries.get(name) else { continue };
        let (has, needs) = (energies.len(), columns_in_all(tensor));
        if has != needs {
            let reason = format!("it has {has} columns for `{name}`, which has {needs}");
            return Err(for_another(reason));
        }
        shared += 1;
    }
    if shared == 0 {
        let names = folded_list(matrix.entries.names());
        return Err(for_another(format!("the output has none of its tensors, {names}")));
    }
    if let Some(layers) = names::number(tensors.metadata(), "block_count")
        && let Some(last) = matrix.entries.names().filter_map(names::layer).max()
        && last as f64 >= layers
    {
        return Err(for_another(format!("it has {} layers, and this has {layers}", last + 1)));
    }
    Ok(())
}

/// The last part of a path, which may come from another system.
fn file_name(path: &str) -> &str {
    path.rsplit(['/', '\\']).next().unwrap_or(path)
}

/// The columns of a matrix, or of all the matrices in a stack.
fn columns_in_all(tensor: &Tensor) -> usize {
    match tensor.shape() {
        [stack @ .., _, columns] => stack.iter().product::<usize>() * columns,
        _ => 0,
    }
}

/// What is known of how much each column of one model matters.
pub(super) struct Weights<'a> {
    matrix: Option<&'a ImatrixFile>,
    pub(super) head: Option<Head>,
}

impl<'a> Weights<'a> {
    /// Fails if the matrix is for another model.
    pub(super) fn new(request: &'a Request, tensors: &TensorMap) -> Result<Self> {
        // Finding the head reads the last norms, which a plain mix has no use for.
        if request.imatrix.is_none() && request.target_size.is_none() {
            return Ok(Self { matrix: None, head: None });
        }
        Self::with_head(request, tensors)
    }

    /// Like [`new`](Self::new), with the head's importance whatever the request.
    pub(super) fn with_head(request: &'a Request, tensors: &TensorMap) -> Result<Self> {
        let matrix = request.imatrix.as_deref();
        if let Some(matrix) = matrix {
            check(matrix, tensors)?;
        }
        Ok(Self { matrix, head: head::find(tensors, matrix.map(|matrix| &matrix.entries))? })
    }

    /// Records where the matrix came from, under llama-quantize's keys. Folders are left out, since
    /// the file may be published.
    pub(super) fn describe(&self, metadata: &mut Metadata) {
        let Some(ImatrixFile { path, entries }) = self.matrix else { return };
        let old: Vec<String> = metadata.iter().map(|(key, _)| key.to_owned()).collect();
        for key in old.iter().filter(|key| key.starts_with(KEYS)) {
            metadata.remove(key);
        }
        metadata.insert(format!("{KEYS}file"), file_name(path));
        if let Some(dataset) = entries.dataset() {
            metadata.insert(format!("{KEYS}dataset"), file_name(dataset));
        }
        metadata.insert(format!("{KEYS}entries_count"), entries.names().len() as u32);
        if entries.chunks() > 0 {
            metadata.insert(format!("{KEYS}chunks_count"), entries.chunks());
        }
    }

    pub(super) fn has_matrix(&self) -> bool {
        self.matrix.is_some()
    }

    /// Whether the matrix has measured this tensor's inputs.
    pub(super) fn is_measured(&self, name: &str) -> bool {
        self.measured(name).is_some()
    }

    /// The mean square of the input to each of a tensor's columns, if the matrix has it.
    pub(super) fn measured(&self, name: &str) -> Option<&[f32]> {
        Some(self.matrix?.entries.get(name)?)
    }

    /// The importance of a tensor's columns: measured, or else estimated, or else alike.
    pub(super) fn of(&self, name: &str, tensor: &Tensor) -> Importance {
        let columns = tensor.shape().last().copied().unwrap_or(1);
        if let Some(energies) = self.matrix.and_then(|matrix| matrix.entries.get(name)) {
            return Importance::new(energies.clone(), columns);
        }
        match &self.head {
            Some(head) if head.name == name => Importance::new(&*head.energies, columns),
            _ => Importance::alike(columns),
        }
    }

    /// The refusal of a type that needs a matrix, for a tensor that none has measured.
    pub(super) fn lacking(&self, dtype: DType) -> Error {
        let Some(matrix) = self.matrix else {
            return Error::invalid(format!("{dtype} needs an importance matrix")).with_help(
                "make one with llama-imatrix and pass it with `options.imatrix = FILE`",
            );
        };
        Error::invalid(format!("{dtype} needs an importance matrix, which lacks this tensor"))
            .in_file(&matrix.path)
            .with_help("give the tensor q2_k, iq3_s or a larger type with `options.tensor_types`")
    }

    /// Tells which tensors that get one of `dtypes` the matrix lacks, and which of its own are idle.
    pub(super) fn notices(&self, tensors: &TensorMap, dtypes: &[DType]) -> Vec<Notice> {
        let Some(matrix) = self.matrix else { return Vec::new() };
        let mut weighted = Vec::new();
        for ((name, source), &dtype) in tensors.iter().zip(dtypes) {
            if uses_importance(dtype) && dtype != source.dtype() {
                weighted.push(name);
            }
        }
        let mut notices = Vec::new();
        if weighted.is_empty() {
            let message = "the importance matrix changes nothing, since no tensor is encoded in a \
                           type of under 8 bits that could use it";
            notices.push(Notice::warning(message).with_code("imatrix-unused"));
        }

        let mut lacking = Vec::new();
        for name in weighted.into_iter().filter(|name| !self.is_measured(name)) {
            if self.head.as_ref().is_some_and(|head| head.name == name) {
                let message = format!(
                    "the importance matrix lacks {name}, as most do, so the importance of its \
                     columns is estimated from the last norms"
                );
                notices.push(Notice::note(message).with_code("imatrix-head-estimated"));
            } else if !names::is_embedding(name) {
                // An embedding is looked up and not multiplied, so it has no inputs to measure.
                lacking.push(name);
            }
        }
        if !lacking.is_empty() {
            let message = format!(
                "the importance matrix lacks {}, whose columns therefore count alike: {}",
                count(lacking.len(), "tensor"),
                folded_list(lacking),
            );
            notices.push(Notice::note(message).with_code("imatrix-lacks-tensors"));
        }

        let idle: Vec<_> = matrix.entries.names().filter(|n| tensors.tensor(n).is_err()).collect();
        if !idle.is_empty() {
            let message = format!(
                "the importance matrix has {} that the output lacks, so it may be for another \
                 model: {}",
                count(idle.len(), "tensor"),
                folded_list(idle),
            );
            notices.push(Notice::warning(message).with_code("imatrix-extra-tensors"));
        }
        notices
    }
}

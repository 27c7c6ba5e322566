//! What torch's values in a pickle mean.

use std::collections::HashMap;
use std::sync::Arc;

use tensorferry_pickle::{Dialect, Node, Pickle, Reading};
use tensorferry_store::{Checkpoint, Error, Limits, ReadOptions, Result, Source, Tensor};

use crate::archive::Archive;
use crate::extent::Extent;
use crate::storage::{Storage, StorageId};
use crate::{FORMAT, dtype, legacy, module, script};

/// Where the storages that persistent ids name are.
pub(crate) enum Storages<'a> {
    Archive(&'a Archive),
    ByKey(HashMap<&'a str, Extent>),
}

pub(crate) struct Torch<'a> {
    storages: Storages<'a>,
    limits: &'a Limits,
    script_classes: script::Classes<'a>,
    /// Storages that are files inside the pickle, by their source's address and their offset.
    embedded: HashMap<(usize, u64), Option<Storage>>,
}

/// The tensors of `pickle`, which is part of `file`.
pub(crate) fn checkpoint<'a>(
    file: &dyn Source,
    pickle: &'a Pickle,
    storages: Storages<'a>,
    options: &'a ReadOptions,
) -> Result<Checkpoint> {
    let (script_classes, embedded) = Default::default();
    let mut torch = Torch { storages, limits: &options.limits, script_classes, embedded };
    pickle.checkpoint(FORMAT, &mut torch, file.size(), options)
}

impl<'a> Dialect<'a> for Torch<'a> {
    fn read(&mut self, node: Node<'a>) -> Result<Option<Reading<'a>>> {
        if let Some((tensor, attributes)) = self.tensor(node, 0)? {
            return Ok(Some(Reading::Tensor(tensor, attributes)));
        }
        if let Some(storage) = self.storage(node)? {
            return Ok(Some(Reading::Tensor(self.in_byte_order(storage.flat()?)?, None)));
        }
        if let Some("torch.jit._pickle.restore_type_tag" | "torch.jit._pickle.build_tensorlist") =
            node.callable()
        {
            return Ok(node.arg(0).map(Reading::Wrapper));
        }
        match (module::read(node), &self.storages) {
            (None, Storages::Archive(archive)) => self.script_classes.read(archive, node),
            (module, _) => Ok(module),
        }
    }

    fn is_ordinary(&self, callable: &str) -> bool {
        let (module, name) = callable.rsplit_once('.').unwrap_or_default();
        let is_layer = module
            .strip_prefix("torch.nn.modules.")
            .is_some_and(|file| LAYER_FILES.contains(&file))
            && name.starts_with(|first: char| first.is_ascii_uppercase());
        is_layer
            || ORDINARY.iter().any(|(known, names)| *known == module && names.contains(&name))
            || dtype::from_global(callable)
                .or_else(|| dtype::from_storage_class(callable))
                .is_some()
    }
}

impl<'a> Torch<'a> {
    pub(crate) fn in_byte_order(&self, tensor: Tensor) -> Result<Tensor> {
        match self.storages {
            Storages::Archive(archive) if archive.big_endian => tensor.swap_bytes(),
            _ => Ok(tensor),
        }
    }

    pub(crate) fn storage(&mut self, node: Node<'a>) -> Result<Option<Storage>> {
        if let (Some("torch.storage._load_from_bytes"), Some(bytes)) =
            (node.callable(), node.arg(0))
        {
            return self.embedded_storage(bytes).map(Some);
        }
        let Some(id) = node.persistent_id().map(StorageId::parse).transpose()?.flatten() else {
            return Ok(None);
        };
        let extent = match &self.storages {
            Storages::Archive(archive) => archive.record(&format!("data/{}", id.key)),
            Storages::ByKey(extents) => extents.get(id.key),
        };
        let missing =
            || Error::malformed(format!("the storage `{}` is missing from the file", id.key));
        id.bind(extent.ok_or_else(missing)?.clone()).map(Some)
    }

    /// `pickle.dump` spells a storage as a whole file of the non-zip format.
    fn embedded_storage(&mut self, bytes: Node<'a>) -> Result<Storage> {
        let damaged = || Error::malformed("a storage inside the pickle is damaged");
        let (source, range) = bytes.as_bytes()?.ok_or_else(damaged)?;
        let key = (Arc::as_ptr(&source).addr(), range.start);
        if !self.embedded.contains_key(&key) {
            // A failure is remembered too, or each reference to it would be a new attempt.
            self.embedded.insert(key, None);
            self.embedded.insert(key, legacy::read_storage(&source, range, self.limits)?);
        }
        self.embedded[&key].clone().ok_or_else(damaged)
    }
}

/// `torch.storage._load_from_bytes` is absent, since it runs a second pickle.
const ORDINARY: &[(&str, &[&str])] = &[
    ("torch", &["Size", "Tensor", "device", "qint8", "qint32", "quint8"]),
    ("torch", &["per_channel_affine", "per_channel_affine_float_qparams", "per_tensor_affine"]),
    ("torch._tensor", &["_rebuild_from_type", "_rebuild_from_type_v2"]),
    (
        "torch._utils",
        &["_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3", "_rebuild_qtensor"],
    ),
    (
        "torch._utils",
        &["_rebuild_parameter", "_rebuild_parameter_with_state", "_rebuild_wrapper_subclass"],
    ),
    (
        "torch._utils",
        &["_rebuild_sparse_tensor", "_rebuild_nested_tensor", "_rebuild_meta_tensor_no_storage"],
    ),
    (
        "torch._utils",
        &["_rebuild_device_tensor_from_cpu_tensor", "_rebuild_device_tensor_from_numpy"],
    ),
    (
        "torch.jit._pickle",
        &["build_boollist", "build_doublelist", "build_intlist", "build_tensorlist"],
    ),
    ("torch.jit._pickle", &["restore_type_tag"]),
    ("torch.nn.parameter", &["Parameter", "UninitializedBuffer", "UninitializedParameter"]),
    ("torch.serialization", &["_get_layout"]),
    ("torch.torch_version", &["TorchVersion"]),
];

/// The files of `torch.nn.modules` whose classes are layers.
const LAYER_FILES: &[&str] = &[
    "activation",
    "batchnorm",
    "container",
    "conv",
    "dropout",
    "flatten",
    "instancenorm",
    "linear",
    "loss",
    "normalization",
    "padding",
    "pixelshuffle",
    "pooling",
    "rnn",
    "sparse",
    "transformer",
    "upsampling",
];

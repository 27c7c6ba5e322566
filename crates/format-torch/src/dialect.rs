//! What torch's values in a pickle mean.

use tensorferry_pickle::{Dialect, Node, Reading};
use tensorferry_store::{Limits, Result};

use crate::storages::{Container, Storages};
use crate::{distributed, dtype, module, script};

pub(crate) struct Torch<'a> {
    storages: Storages<'a>,
    script_classes: script::Classes<'a>,
}

impl<'a> Torch<'a> {
    pub(crate) fn new(container: &'a Container, limits: &'a Limits) -> Self {
        Self { storages: Storages::new(container, limits), script_classes: Default::default() }
    }
}

impl<'a> Dialect<'a> for Torch<'a> {
    fn read(&mut self, node: Node<'a>) -> Result<Option<Reading<'a>>> {
        if let Some(part) = distributed::read(&mut self.storages, node)? {
            return Ok(Some(part));
        }
        if let Some((tensor, attributes)) = self.storages.tensor(node, 0)? {
            return Ok(Some(Reading::Tensor(tensor, attributes)));
        }
        if let Some(storage) = self.storages.storage(node)? {
            return Ok(Some(Reading::Tensor(self.storages.in_byte_order(storage.flat()?)?, None)));
        }
        if let Some("torch.jit._pickle.restore_type_tag" | "torch.jit._pickle.build_tensorlist") =
            node.callable()
        {
            return Ok(node.arg(0).map(Reading::Wrapper));
        }
        match (module::read(node), self.storages.container) {
            (None, Container::Archive(archive)) => self.script_classes.read(archive, node),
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

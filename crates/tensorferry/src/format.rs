//! The table of formats.

use std::fmt;
use std::path::Path;
use std::str::FromStr;
use std::sync::Arc;

use serde::Serialize;
use tensorferry_llama_cpp::{LlamaCpp, WhisperCpp};
use tensorferry_store::{Folder, Layout, ReadOptions, Source};
use tensorferry_target::{Target, Transformers};

use crate::{Checkpoint, Error, Model, Result, TensorStore};

/// A file format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Format {
    /// Hugging Face's safetensors.
    Safetensors,
    /// llama.cpp's GGUF.
    Gguf,
    /// The ggml, ggmf and ggjt files that came before GGUF.
    Ggml,
    /// numpy's file of one array.
    Npy,
    /// numpy's archive of named arrays, which JAX and MLX also write.
    Npz,
    /// An ONNX model's weights, which are read and never written.
    Onnx,
    /// PyTorch's `torch.save`.
    Torch,
    /// PaddlePaddle's `paddle.save`.
    Paddle,
}

/// All that a conversion knows of a format.
pub(crate) struct Row {
    format: Format,
    name: &'static str,
    /// The Cargo feature that brings its [`codec`](Self::codec).
    feature: &'static str,
    extensions: &'static [&'static str],
    /// The weights' name in a folder.
    pub(crate) name_in_folder: &'static str,
    /// The runtime that it is written for, unless another is named.
    pub(crate) target: &'static dyn Target,
    /// Whether its tensors can be under a key.
    pub(crate) nests: bool,
    /// Whether two names can share one tensor's bytes.
    pub(crate) ties: bool,
    codec: Option<Codec>,
}

/// The functions of a format's crate.
pub(crate) struct Codec {
    sniff: fn(&Arc<dyn Source>) -> Result<bool>,
    pub(crate) read: fn(Arc<dyn Source>, Beside<'_>, &ReadOptions) -> Result<Checkpoint>,
    pub(crate) layout: fn(&dyn TensorStore, &Extras<'_>) -> Result<Layout>,
    pub(crate) sharding: Sharding,
}

/// The folder that a file is in, and its name there, if it is in one.
pub(crate) type Beside<'a> = Option<(&'a dyn Folder, &'a str)>;

/// What a format may write besides the tensors.
#[cfg_attr(not(feature = "torch"), expect(dead_code, reason = "only torch has a use for all"))]
pub(crate) struct Extras<'a> {
    /// The key to put them under.
    pub(crate) wrap: Option<&'a str>,
    /// What they were made from.
    pub(crate) source: &'a Checkpoint,
    /// Whether to keep the values that `source` has beside its tensors.
    pub(crate) keep_values: bool,
}

/// How a model that is too large for one file is divided.
#[allow(dead_code, reason = "each feature uses only some")]
pub(crate) enum Sharding {
    /// Into files of the usual kind, and an index in JSON.
    Indexed,
    /// By a convention of the format's own, in which the first part stands for all.
    Own(fn(&dyn TensorStore, u64) -> Result<Vec<Layout>>),
    None,
}

/// A codec, in the builds that have its feature.
macro_rules! codec {
    ($feature:literal, $codec:expr) => {
        cfg_select! { feature = $feature => Some($codec), _ => None }
    };
}

/// In the order in which they are tried, which is that of [`Format`]. A safetensors file can begin
/// like any other. Any zip archive that is not numpy's counts as torch's, and any pickle that is not
/// torch's as Paddle's.
static TABLE: &[Row] = &[
    Row {
        extensions: &["safetensors", "sft"],
        codec: codec!(
            "safetensors",
            Codec {
                sniff: tensorferry_safetensors::sniff,
                read: |source, _, options| tensorferry_safetensors::read(source, options),
                layout: |store, _| tensorferry_safetensors::layout(store),
                sharding: Sharding::Indexed,
            }
        ),
        ..Row::new(Format::Safetensors, "safetensors", "model.safetensors")
    },
    Row {
        extensions: &["gguf"],
        target: &LlamaCpp,
        codec: codec!(
            "gguf",
            Codec {
                sniff: tensorferry_gguf::sniff,
                read: |source, beside, options| match beside {
                    Some((folder, name)) =>
                        tensorferry_gguf::read_in(source, folder, name, options),
                    None => tensorferry_gguf::read(source, options),
                },
                layout: |store, _| tensorferry_gguf::layout(store),
                sharding: Sharding::Own(tensorferry_gguf::layout_split),
            }
        ),
        ..Row::new(Format::Gguf, "gguf", "model.gguf")
    },
    Row {
        extensions: &["ggml"],
        target: &WhisperCpp,
        codec: codec!(
            "ggml",
            Codec {
                sniff: tensorferry_ggml::sniff,
                read: |source, _, options| tensorferry_ggml::read(source, options),
                layout: |store, _| tensorferry_ggml::layout(store),
                sharding: Sharding::None,
            }
        ),
        ..Row::new(Format::Ggml, "ggml", "ggml-model.bin")
    },
    Row {
        feature: "npz",
        extensions: &["npy"],
        codec: codec!(
            "npz",
            Codec {
                sniff: tensorferry_npz::npy::sniff,
                read: |source, _, options| tensorferry_npz::npy::read(source, options),
                layout: |store, _| tensorferry_npz::npy::layout(store),
                sharding: Sharding::Indexed,
            }
        ),
        ..Row::new(Format::Npy, "npy", "weights.npy")
    },
    Row {
        extensions: &["npz"],
        codec: codec!(
            "npz",
            Codec {
                sniff: tensorferry_npz::sniff,
                read: |source, _, options| tensorferry_npz::read(source, options),
                layout: |store, _| tensorferry_npz::layout(store),
                sharding: Sharding::Indexed,
            }
        ),
        ..Row::new(Format::Npz, "npz", "weights.npz")
    },
    Row {
        extensions: &["onnx"],
        codec: codec!(
            "onnx",
            Codec {
                sniff: tensorferry_onnx::sniff,
                read: tensorferry_onnx::read,
                layout: |_, _| {
                    let error =
                        Error::unsupported("ONNX is a graph, which weights alone do not make");
                    Err(error.with_help("write safetensors, and export that with its framework"))
                },
                sharding: Sharding::Indexed,
            }
        ),
        ..Row::new(Format::Onnx, "onnx", "model.onnx")
    },
    Row {
        extensions: &["pt", "pth", "ckpt", "bin"],
        nests: true,
        ties: true,
        codec: codec!(
            "torch",
            Codec {
                sniff: tensorferry_torch::sniff,
                read: |source, _, options| tensorferry_torch::read(source, options),
                layout: |store, Extras { wrap, source, keep_values }| {
                    tensorferry_torch::layout_like(store, *wrap, source, *keep_values)
                },
                sharding: Sharding::Indexed,
            }
        ),
        ..Row::new(Format::Torch, "torch", "pytorch_model.bin")
    },
    Row {
        extensions: &["pdparams", "pdtensor", "pdopt"],
        nests: true,
        codec: codec!(
            "paddle",
            Codec {
                sniff: tensorferry_paddle::sniff,
                read: |source, _, options| tensorferry_paddle::read(source, options),
                layout: |store, extras| match extras.wrap {
                    Some(key) => tensorferry_paddle::layout_under(store, key),
                    None => tensorferry_paddle::layout(store),
                },
                sharding: Sharding::Indexed,
            }
        ),
        ..Row::new(Format::Paddle, "paddle", "model_state.pdparams")
    },
];

impl Row {
    /// A row with what is true of most formats.
    const fn new(format: Format, name: &'static str, name_in_folder: &'static str) -> Self {
        Self {
            format,
            name,
            feature: name,
            extensions: &[],
            name_in_folder,
            target: &Transformers,
            nests: false,
            ties: false,
            codec: None,
        }
    }
}

impl Format {
    /// The format that `model` was read from; `None` for one that was made in memory.
    pub fn of(model: &Model) -> Option<Self> {
        model.checkpoint().format.parse().ok()
    }

    /// Its name, in lower case.
    pub fn name(self) -> &'static str {
        self.row().name
    }

    pub(crate) fn row(self) -> &'static Row {
        &TABLE[self as usize]
    }

    pub(crate) fn codec(self) -> Result<&'static Codec> {
        self.row().codec.as_ref().ok_or_else(|| self.not_built())
    }

    pub(crate) fn not_built(self) -> Error {
        Error::unsupported(format!("this build has no {self}"))
            .with_help(format!("turn on the feature `{}`", self.row().feature))
    }

    pub(crate) fn from_extension(path: &Path) -> Option<Self> {
        let extension = path.extension()?.to_str()?.to_ascii_lowercase();
        Some(TABLE.iter().find(|row| row.extensions.contains(&extension.as_str()))?.format)
    }

    /// The format that a new file's name asks for. whisper.cpp's are called `ggml-SIZE.bin`.
    pub(crate) fn for_output(path: &Path) -> Option<Self> {
        let name = path.file_name()?.to_string_lossy();
        if name.starts_with("ggml-") && name.ends_with(".bin") {
            return Some(Self::Ggml);
        }
        Self::from_extension(path)
    }

    pub(crate) fn detect(source: &Arc<dyn Source>) -> Result<Option<Self>> {
        for row in TABLE {
            if let Some(codec) = &row.codec
                && (codec.sniff)(source)?
            {
                return Ok(Some(row.format));
            }
        }
        Ok(None)
    }

    /// Reads a file, with the others of its set if it has any and they are `beside` it.
    pub(crate) fn read(
        self,
        source: Arc<dyn Source>,
        beside: Beside<'_>,
        options: &ReadOptions,
    ) -> Result<Checkpoint> {
        (self.codec()?.read)(source, beside, options)
    }

    /// Whether the format has a way of its own to divide a model, and so no index.
    pub(crate) fn splits_itself(self) -> bool {
        matches!(self.row().codec, Some(Codec { sharding: Sharding::Own(_), .. }))
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Format {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match TABLE.iter().find(|row| row.name == name) {
            Some(row) => Ok(row.format),
            None => {
                let names: Vec<_> = TABLE.iter().map(|row| row.name).collect();
                let error = Error::invalid(format!("`{name}` is not a format"));
                Err(error.with_help(format!("choose from {}", names.join(", "))))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn each_format_finds_its_own_row() {
        assert!(super::TABLE.iter().all(|row| row.format.name() == row.name));
    }
}

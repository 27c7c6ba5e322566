//! The formats behind one dispatch.

use std::fmt;
use std::path::Path;
use std::str::FromStr;
use std::sync::Arc;

use serde::Serialize;
use tensorferry_store::{Folder, Layout, ReadOptions, Source};

use crate::{Checkpoint, Error, Result, TensorStore};

/// A file format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Format {
    /// Hugging Face's safetensors.
    Safetensors,
    /// PyTorch's `torch.save`.
    Torch,
    /// PaddlePaddle's `paddle.save`.
    Paddle,
    /// The ggml, ggmf and ggjt files that came before GGUF.
    Ggml,
    /// llama.cpp's GGUF.
    Gguf,
    /// numpy's archive of named arrays, which JAX and MLX also write.
    Npz,
    /// numpy's file of one array.
    Npy,
}

/// What a format and its files are called.
struct Names {
    format: &'static str,
    /// The weights' name in a folder.
    in_folder: &'static str,
    extensions: &'static [&'static str],
}

/// Calls a function that every format's crate has, or gives `$absent` if that one is not built in.
macro_rules! dispatch {
    ($format:expr, $function:ident($($arg:expr),*), $absent:expr) => {
        match $format {
            #[cfg(feature = "safetensors")]
            Format::Safetensors => tensorferry_safetensors::$function($($arg),*),
            #[cfg(feature = "torch")]
            Format::Torch => tensorferry_torch::$function($($arg),*),
            #[cfg(feature = "paddle")]
            Format::Paddle => tensorferry_paddle::$function($($arg),*),
            #[cfg(feature = "ggml")]
            Format::Ggml => tensorferry_ggml::$function($($arg),*),
            #[cfg(feature = "gguf")]
            Format::Gguf => tensorferry_gguf::$function($($arg),*),
            #[cfg(feature = "npz")]
            Format::Npz => tensorferry_npz::$function($($arg),*),
            #[cfg(feature = "npz")]
            Format::Npy => tensorferry_npz::npy::$function($($arg),*),
            #[allow(unreachable_patterns, reason = "reachable when a feature is off")]
            _ => {
                let _ = ($($arg),*);
                $absent
            }
        }
    };
}

impl Format {
    /// In the order in which they are tried. A safetensors file can begin like any other. Any zip
    /// archive that is not numpy's counts as torch's, and any pickle that is not torch's as
    /// Paddle's.
    const ALL: [Self; 7] = [
        Self::Safetensors,
        Self::Gguf,
        Self::Ggml,
        Self::Npy,
        Self::Npz,
        Self::Torch,
        Self::Paddle,
    ];

    fn names(self) -> Names {
        let (format, in_folder, extensions): (_, _, &[_]) = match self {
            Self::Safetensors => ("safetensors", "model.safetensors", &["safetensors", "sft"]),
            Self::Torch => ("torch", "pytorch_model.bin", &["pt", "pth", "ckpt", "bin"]),
            Self::Paddle => ("paddle", "model_state.pdparams", &["pdparams", "pdtensor", "pdopt"]),
            Self::Ggml => ("ggml", "ggml-model.bin", &["ggml"]),
            Self::Gguf => ("gguf", "model.gguf", &["gguf"]),
            Self::Npz => ("npz", "weights.npz", &["npz"]),
            Self::Npy => ("npy", "weights.npy", &["npy"]),
        };
        Names { format, in_folder, extensions }
    }

    /// The name that `--to` takes.
    pub fn name(self) -> &'static str {
        self.names().format
    }

    pub(crate) fn name_in_folder(self) -> &'static str {
        self.names().in_folder
    }

    pub(crate) fn from_extension(path: &Path) -> Option<Self> {
        let extension = path.extension()?.to_str()?.to_ascii_lowercase();
        Self::ALL.into_iter().find(|format| format.names().extensions.contains(&extension.as_str()))
    }

    /// Whether its metadata has types, and llama.cpp's keys mean something in it.
    pub(crate) fn is_ggml_family(self) -> bool {
        matches!(self, Self::Gguf | Self::Ggml)
    }

    /// Whether its tensors can be under a key.
    pub(crate) fn nests(self) -> bool {
        matches!(self, Self::Torch | Self::Paddle)
    }

    pub(crate) fn detect(source: &Arc<dyn Source>) -> Result<Option<Self>> {
        for format in Self::ALL {
            let sniffed: Result<bool> = dispatch!(format, sniff(source), Ok(false));
            if sniffed? {
                return Ok(Some(format));
            }
        }
        Ok(None)
    }

    /// Reads the file called `name` in `folder`, with the other parts of its set if it has any.
    pub(crate) fn read(
        self,
        source: Arc<dyn Source>,
        beside: Option<(&dyn Folder, &str)>,
        options: &ReadOptions,
    ) -> Result<Checkpoint> {
        match (self, beside) {
            #[cfg(feature = "gguf")]
            (Self::Gguf, Some((folder, name))) => {
                tensorferry_gguf::read_in(source, folder, name, options)
            }
            _ => dispatch!(self, read(source, options), Err(self.not_built())),
        }
    }

    /// Plans the file, with what the format can keep of `source` besides its tensors.
    pub(crate) fn layout(
        self,
        store: &dyn TensorStore,
        wrap: Option<&str>,
        source: &Checkpoint,
        keep_values: bool,
    ) -> Result<Layout> {
        if keep_values && (self != Self::Torch || source.format != self.name()) {
            return Err(Error::invalid("values can be kept only from torch to torch")
                .with_help("leave out `--keep-values`, or for a torch input, pass `--to torch`"));
        }
        match (self, wrap) {
            #[cfg(feature = "torch")]
            (Self::Torch, _) => tensorferry_torch::layout_like(store, wrap, source, keep_values),
            #[cfg(feature = "paddle")]
            (Self::Paddle, Some(key)) => tensorferry_paddle::layout_under(store, key),
            _ => dispatch!(self, layout(store), Err(self.not_built())),
        }
    }

    pub(crate) fn not_built(self) -> Error {
        let feature = if self == Self::Npy { Self::Npz } else { self };
        Error::unsupported(format!("this build has no {self}"))
            .with_help(format!("turn on the feature `{feature}`"))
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
        Self::ALL.into_iter().find(|format| format.name() == name).ok_or_else(|| {
            Error::invalid(format!("`{name}` is not a format"))
                .with_help(format!("choose from {}", Self::ALL.map(Self::name).join(", ")))
        })
    }
}

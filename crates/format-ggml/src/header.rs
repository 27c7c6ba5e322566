//! The description of a model's header, which both reading and writing follow.

use std::collections::HashMap;

use tensorferry_store::{DType, Error, Metadata, Notice};

use crate::Container;

pub(crate) const ARCHITECTURE: &str = "general.architecture";
pub(crate) const FILE_TYPE: &str = "general.file_type";
pub(crate) const BLOCKS_EDITION: &str = "general.quantization_version";
pub(crate) const TOKENS: &str = "tokenizer.ggml.tokens";
pub(crate) const SCORES: &str = "tokenizer.ggml.scores";
pub(crate) const MERGES: &str = "tokenizer.ggml.merges";

/// No name or token is longer. Stopping here ends an attempt with the wrong header early.
pub(crate) const MAX_STRING: usize = 1 << 16;

/// What lies between a model's magic number and its tensors. This is all of whisper.cpp's, which
/// is also built in as [`Header::WHISPER`]:
///
/// ```
/// use tensorferry_ggml::{Container, Field::*, Header};
///
/// const WHISPER: Header = Header::new("whisper", Container::Ggml, &[
///     U32("n_vocab"), U32("n_audio_ctx"), U32("n_audio_state"), U32("n_audio_head"),
///     Layers { key: "n_audio_layer", prefix: "encoder.blocks." },
///     U32("n_text_ctx"), U32("n_text_state"), U32("n_text_head"),
///     Layers { key: "n_text_layer", prefix: "decoder.blocks." },
///     U32("n_mels"), FileType, Matrix("mel_filters"), TokenCount, Tokens,
/// ]);
/// # use std::sync::Arc;
/// # use tensorferry_ggml::{self as ggml, store::MemorySource, ReadOptions, Tensor, TensorMap, TensorStore};
/// # let mut model = TensorMap::new();
/// # for part in ["audio", "text"] {
/// #     model.metadata_mut().extend(["ctx", "state", "head", "layer"].map(|n| (format!("n_{part}_{n}"), 1)));
/// # }
/// # model.metadata_mut().extend([("n_vocab", 9), ("n_mels", 80), ("general.file_type", 0)]);
/// # model.metadata_mut().insert("tokenizer.ggml.tokens", vec!["a".to_owned()]);
/// # model.insert("mel_filters", Tensor::full(0.5f32, &[80, 201])?)?;
/// # model.insert("decoder.ln.bias", Tensor::full(0.5f32, &[1])?)?;
///
/// let bytes = ggml::layout_with(&model, &WHISPER)?.to_bytes()?;
/// let source = Arc::new(MemorySource::new("ggml-tiny.bin", bytes));
/// let file = ggml::read_with(source, &WHISPER, &ReadOptions::default())?;
/// assert_eq!(file.tensor("mel_filters")?.shape(), [80, 201]);
/// # Ok::<(), ggml::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Header<'a> {
    pub(crate) architecture: &'a str,
    pub(crate) container: Container,
    pub(crate) fields: &'a [Field<'a>],
    /// The dtype of every tensor, if records do not state their own.
    pub(crate) only_dtype: Option<DType>,
    pub(crate) squeezes: bool,
}

/// One item of a [`Header`]. Numbers take four little-endian bytes; a string is its length and its bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Field<'a> {
    /// An integer under this key. Any integer or bool that fits can be written.
    U32(&'a str),
    /// A float under this key. Any number can be written.
    F32(&'a str),
    /// A bool under this key, stored as the integer 0 or 1.
    Bool(&'a str),
    /// An integer that counts layers, which lets a reader notice that some are missing.
    Layers {
        /// The metadata key.
        key: &'a str,
        /// What comes before the layer's number in its tensors' names, such as `layers.`.
        prefix: &'a str,
    },
    /// The integer `general.file_type`. In [`Container::Ggml`] it also marks the layout of quantised blocks.
    FileType,
    /// The number of tokens, under this key. It need not be given for writing, but must agree if it is.
    VocabSize(&'a str),
    /// The number of tokens, under no key.
    TokenCount,
    /// `tokenizer.ggml.tokens`: as many strings as an earlier `VocabSize` or `TokenCount` says.
    Tokens,
    /// Like `Tokens`, each followed by its float in `tokenizer.ggml.scores`, except in [`Container::Ggml`].
    ScoredTokens,
    /// `tokenizer.ggml.merges`: pairs of strings, which the metadata joins with a space.
    Merges {
        /// How many tokens come from no merge. There is a merge for each of the others.
        base_tokens: u32,
    },
    /// The `f32` tensor of this name: its rows, its columns and its values.
    Matrix(&'a str),
    /// Like `FileType`, for a program that expects every matrix to have the type that the header
    /// states. Writing takes it from the tensor of this name, in ggml's numbering.
    FileTypeOf(&'a str),
}

impl<'a> Header<'a> {
    /// A header of these fields, in order, which is written in `container`. Reading sets the key
    /// `general.architecture` to `architecture`. Each tensor's record states its dtype.
    pub const fn new(architecture: &'a str, container: Container, fields: &'a [Field<'a>]) -> Self {
        Self { architecture, container, fields, only_dtype: None, squeezes: false }
    }

    /// Makes the records state no dtype, because every tensor has this one.
    #[must_use]
    pub const fn with_only_dtype(mut self, dtype: DType) -> Self {
        self.only_dtype = Some(dtype);
        self
    }

    /// Makes writing leave out axes of size 1.
    #[must_use]
    pub const fn with_squeezed_shapes(mut self) -> Self {
        self.squeezes = true;
        self
    }

    /// Each stated number of layers: its key, its tensors' prefix, and the number.
    pub(crate) fn layers(&self, metadata: &Metadata) -> impl Iterator<Item = (&str, &str, u32)> {
        self.fields.iter().filter_map(|field| match *field {
            Field::Layers { key, prefix } => Some((key, prefix, metadata.get(key)?.as_integer()?)),
            _ => None,
        })
    }

    /// A notice for each stack of layers that has fewer tensors than the metadata leads one to expect.
    pub(crate) fn missing_layers(
        &self,
        metadata: &Metadata,
        names: &[&str],
        cause: &str,
    ) -> Vec<Notice> {
        let check = |(key, prefix, stated): (&str, &str, u32)| {
            let mut sizes = HashMap::<u32, usize>::new();
            let number = |name: &&str| name.strip_prefix(prefix)?.split('.').next()?.parse().ok();
            for layer in names.iter().filter_map(number).filter(|&layer| layer < stated) {
                *sizes.entry(layer).or_default() += 1;
            }
            let problem = if sizes.len() < stated as usize {
                format!("{key} is {stated}, but there are `{prefix}N` tensors for {}", sizes.len())
            } else if stated > 1 && sizes[&(stated - 1)] < sizes[&(stated - 2)] {
                format!("`{prefix}{}` has fewer tensors than the layer before it", stated - 1)
            } else {
                return None;
            };
            Some(Notice::incomplete(format!("{problem}, so {cause}")).with_code("layers-missing"))
        };
        self.layers(metadata).filter_map(check).collect()
    }
}

pub(crate) fn uncounted_tokens() -> Error {
    Error::invalid("the `Header` has a vocabulary before any `VocabSize` or `TokenCount`")
}

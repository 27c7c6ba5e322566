//! The built-in headers, and the choice between them.

use std::sync::Arc;

use tensorferry_store::{
    Checkpoint, DType, Error, ErrorKind, Metadata, Notice, ReadOptions, Result, Source,
    TensorStore, Value,
};

use crate::header::ARCHITECTURE;
use crate::read::{self, Failure};
use crate::{Container, Field, Header};

const LLAMA_WIDTH: &str = "llama.embedding_length";

/// For each model, a tensor of its first layer, and those that some writer puts after the last.
const LAST_TENSORS: [(&str, &[&str]); 3] = [
    ("layers.0.attention.wq.weight", &["norm.weight", "output.weight"]),
    ("decoder.blocks.0.attn.query.weight", &["decoder.ln.weight", "decoder.ln.bias"]),
    ("text.transformer.resblocks.0.ln_1.weight", &["text.ln_final.weight", "text.ln_final.bias"]),
];

impl Header<'static> {
    /// llama.cpp's header, written as `ggjt`. Its keys are `llama.vocab_size`, `llama.embedding_length`,
    /// `llama.multiple_of` (`n_mult`, which GGUF lacks), `llama.attention.head_count`, `llama.block_count`,
    /// `llama.rope.dimension_count`, `general.file_type`, `tokenizer.ggml.tokens` and `tokenizer.ggml.scores`.
    pub const LLAMA: Self = Self::new(
        "llama",
        Container::Ggjt,
        &[
            Field::VocabSize("llama.vocab_size"),
            Field::U32(LLAMA_WIDTH),
            Field::U32("llama.multiple_of"),
            Field::U32("llama.attention.head_count"),
            Field::Layers { key: "llama.block_count", prefix: "layers." },
            Field::U32("llama.rope.dimension_count"),
            Field::FileType,
            Field::ScoredTokens,
        ],
    );

    /// EVA-02-CLIP's header, written as `ggmf`, with every tensor `f16` and no axes of size 1. Its keys are
    /// `eva02-clip.embed_dim`, `eva02-clip.vision.{image_size,layers,width,head_width,patch_size,mlp_ratio}`,
    /// `eva02-clip.text.{context_length,vocab_size,width,heads,layers,xattn,fusedLN}`,
    /// `tokenizer.ggml.tokens` and `tokenizer.ggml.merges`.
    pub const EVA02_CLIP: Self = Self::new(
        "eva02-clip",
        Container::Ggmf,
        &[
            Field::U32("eva02-clip.embed_dim"),
            Field::U32("eva02-clip.vision.image_size"),
            Field::Layers { key: "eva02-clip.vision.layers", prefix: "visual.blocks." },
            Field::U32("eva02-clip.vision.width"),
            Field::U32("eva02-clip.vision.head_width"),
            Field::U32("eva02-clip.vision.patch_size"),
            Field::U32("eva02-clip.text.context_length"),
            Field::VocabSize("eva02-clip.text.vocab_size"),
            Field::U32("eva02-clip.text.width"),
            Field::U32("eva02-clip.text.heads"),
            Field::Layers { key: "eva02-clip.text.layers", prefix: "text.transformer.resblocks." },
            Field::Bool("eva02-clip.text.xattn"),
            Field::Bool("eva02-clip.text.fusedLN"),
            Field::F32("eva02-clip.vision.mlp_ratio"),
            Field::Tokens,
            // Each byte, each byte at the end of a word, and the two marks around a text.
            Field::Merges { base_tokens: 256 + 256 + 2 },
        ],
    )
    .with_only_dtype(DType::F16)
    .with_squeezed_shapes();

    /// whisper.cpp's header, written as `ggml`. Its keys are `whisper.` and the names in OpenAI's
    /// `dims`, `general.file_type` and `tokenizer.ggml.tokens`. It also has the tensor `mel_filters`.
    pub const WHISPER: Self = Self::new(
        "whisper",
        Container::Ggml,
        &[
            Field::U32("whisper.n_vocab"),
            Field::U32("whisper.n_audio_ctx"),
            Field::U32("whisper.n_audio_state"),
            Field::U32("whisper.n_audio_head"),
            Field::Layers { key: "whisper.n_audio_layer", prefix: "encoder.blocks." },
            Field::U32("whisper.n_text_ctx"),
            Field::U32("whisper.n_text_state"),
            Field::U32("whisper.n_text_head"),
            Field::Layers { key: "whisper.n_text_layer", prefix: "decoder.blocks." },
            Field::U32("whisper.n_mels"),
            Field::FileTypeOf("decoder.token_embedding.weight"),
            Field::Matrix("mel_filters"),
            Field::TokenCount,
            Field::Tokens,
        ],
    );
}

pub(crate) fn for_metadata(metadata: &Metadata) -> &'static Header<'static> {
    match metadata.get(ARCHITECTURE).and_then(Value::as_str) {
        Some(name) if name == Header::EVA02_CLIP.architecture => &Header::EVA02_CLIP,
        Some(name) if name == Header::WHISPER.architecture => &Header::WHISPER,
        _ => &Header::LLAMA,
    }
}

pub(crate) fn read_any(source: &Arc<dyn Source>, options: &ReadOptions) -> Result<Checkpoint> {
    read_by_any_header(source, options).map(mark_if_cut_after_layers)
}

fn read_by_any_header(source: &Arc<dyn Source>, options: &ReadOptions) -> Result<Checkpoint> {
    let llama = read::file(source, &Header::LLAMA, options).map(mark_if_one_slice);
    // LLaMA came in every container, and each of the others in one.
    let other = match Container::of(&**source)? {
        Some(Container::Ggml) => &Header::WHISPER,
        Some(Container::Ggmf) => &Header::EVA02_CLIP,
        _ => return llama.map_err(explain),
    };
    match (llama, read::file(source, other, options)) {
        (Ok(file), Err(_)) | (Err(_), Ok(file)) => Ok(file),
        (Err(llama), Err(other)) => Err(explain(std::cmp::max_by_key(other, llama, likelihood))),
        (Ok(_), Ok(_)) => {
            Err(Error::malformed(format!("it reads both as llama and as {}", other.architecture))
                .with_help("say which it is with the library's `read_with`"))
        }
    }
}

/// Orders failed attempts by how likely each is to have had the right header.
fn likelihood(failure: &Failure) -> impl Ord + use<> {
    let kind = failure.error.kind();
    (kind == ErrorKind::Io, failure.records, kind != ErrorKind::Malformed, failure.position)
}

/// Until one record has been read, the fault may lie in the choice of header and not in the file.
fn explain(failure: Failure) -> Error {
    let doubtful = matches!(failure.error.kind(), ErrorKind::Malformed | ErrorKind::Truncated);
    if !doubtful || failure.records > 0 || failure.position == 0 {
        return failure.error;
    }
    failure.error.with_help(
        "if it is LLaMA, Whisper or EVA-02-CLIP, fetch it again; other models have headers of \
         their own, which the library's `read_with` takes",
    )
}

/// Early llama.cpp spread each matrix of a large model over several files, each with a whole header.
fn mark_if_one_slice(mut file: Checkpoint) -> Checkpoint {
    let stated = file.metadata().get(LLAMA_WIDTH).and_then(Value::as_integer::<usize>);
    let found = file.get("tok_embeddings.weight").and_then(|tensor| tensor.shape().last().copied());
    if let (Some(stated), Some(found)) = (stated, found)
        && found < stated
    {
        file.notices.push(Notice::incomplete(format!(
            "the embeddings are {found} wide and not {stated}, so this may be one file of several \
             (`.bin`, `.bin.1`, …) that each hold a slice of every matrix"
        )).with_code("slice-alone"));
    }
    file
}

/// The format has no tensor count, so a file that ends between two tensors still parses.
fn mark_if_cut_after_layers(mut file: Checkpoint) -> Checkpoint {
    for (first, last) in LAST_TENSORS {
        if file.get(first).is_some()
            && let Some(lost) = last.iter().find(|name| file.get(name).is_none())
        {
            let message = format!("it lacks `{lost}`, so the file may be truncated");
            file.notices.push(Notice::incomplete(message).with_code("tensors-missing"));
        }
    }
    file
}

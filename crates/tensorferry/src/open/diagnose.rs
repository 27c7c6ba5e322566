//! Saying what a file or a folder is when it is not a checkpoint.

use tensorferry_store::text::{list, refuse_lfs_pointer};
use tensorferry_store::{Folder, Limits, Source};

use super::folder::is_weights;
use crate::{Error, Result};

/// A file's first bytes, what it is, and the way out.
const KNOWN: [(&[u8], &str, &str); 10] = [
    (b"\x1f\x8b", "compressed with gzip", "decompress it first"),
    (b"\x28\xb5\x2f\xfd", "compressed with zstd", "decompress it first"),
    (b"\xfd7zXZ", "compressed with xz", "decompress it first"),
    (b"BZh", "compressed with bzip2", "decompress it first"),
    (b"7z\xbc\xaf", "a 7-Zip archive", "unpack it first"),
    (b"Rar!", "a RAR archive", "unpack it first"),
    (
        b"\x89HDF",
        "an HDF5 file, such as Keras writes",
        "save the weights as safetensors with the framework that made it",
    ),
    (b"\x93NUMPY", "a numpy .npy file", "use a build with the feature `npz`"),
    (b"{", "JSON, and not a shard index", "give the model's folder, or its weights"),
    (&[0; 32], "zeros at its start", "the download or copy did not finish; fetch the file again"),
];

/// Files that only their name tells from damaged ones: the ending, what it is, and the way out.
const KNOWN_ENDINGS: [(&str, &str, &str); 3] = [
    (
        ".distcp",
        "part of a torch distributed checkpoint",
        "give its folder, whose `.metadata` has the tensors' names",
    ),
    (
        ".pdiparams",
        "part of a Paddle inference model",
        "in Paddle, load the model with `paddle.jit.load` and save its `state_dict()`",
    ),
    (".msgpack", "a Flax checkpoint", "save the weights as safetensors with `safetensors.flax`"),
];

pub(super) fn by_name(name: &str) -> Option<Error> {
    let (_, what, help) = KNOWN_ENDINGS.iter().find(|(ending, ..)| name.ends_with(ending))?;
    Some(Error::unsupported(format!("{name} is {what}, which is not read")).with_help(*help))
}

/// The way out, if a conversion was killed while it replaced the folder's files.
pub(super) fn interrupted_replacement(folder: &dyn Folder) -> Option<String> {
    let folders = folder.sub_folders().ok()?;
    let old = folders.iter().find(|n| n.starts_with(".tensorferry-") && n.ends_with(".old"))?;
    Some(format!(
        "a conversion was killed while it replaced these files; the old ones are whole with those \
         in {}/{old}, so move those back",
        folder.name().trim_end_matches('/'),
    ))
}

pub(super) fn no_weights(folder: &dyn Folder) -> Error {
    let names = |under: &str| folder.list(under).unwrap_or_default();
    if let Some(help) = interrupted_replacement(folder) {
        return Error::not_found("the folder has no weights").with_help(help);
    }
    let mut parts = folder.sub_folders().unwrap_or_default();
    parts.retain(|part| !part.starts_with('.') && names(part).iter().any(|name| is_weights(name)));
    if !parts.is_empty() {
        return Error::not_found("the folder has no weights of its own")
            .with_help(format!("name one of the folders in it: {}", list(parts)));
    }
    let none =
        || Error::not_found("the folder has no weights").with_help("name the checkpoint's file");
    names("").iter().find_map(|name| by_name(name)).unwrap_or_else(none)
}

fn head(source: &dyn Source) -> Result<Vec<u8>> {
    source.read_vec(0, source.size().min(1024), &Limits::default())
}

/// As text, whether it is UTF-8 or UTF-16.
fn ascii(head: &[u8]) -> String {
    head.iter()
        .filter(|byte| (1..0x80).contains(*byte))
        .map(|&byte| char::from(byte))
        .collect::<String>()
        .trim()
        .to_lowercase()
}

pub(super) fn is_index(source: &dyn Source, name: &str) -> Result<bool> {
    let text = ascii(&head(source)?);
    Ok(text.starts_with('{') && name.ends_with(".index.json") || text.contains("\"weight_map\""))
}

pub(super) fn explain(source: &dyn Source) -> Error {
    head(source)
        .map_or_else(|error| error, |head| identify(&head, source.size()))
        .in_file(source.name())
}

fn identify(head: &[u8], len: u64) -> Error {
    let text = ascii(head);
    if len == 0 {
        return Error::truncated("it is empty (0 bytes)");
    }
    if let Err(error) = refuse_lfs_pointer(head) {
        return error;
    }
    if ["<!doctype", "<html", "<?xml", "<head", "<body"].iter().any(|tag| text.starts_with(tag)) {
        return Error::malformed("it is a web page (HTML), not weights").with_help(
            "the download gave a login or error page; log in, or use the link to the raw file",
        );
    }
    if let Some((_, what, help)) = KNOWN.iter().find(|(magic, ..)| head.starts_with(magic)) {
        return Error::unsupported(format!("it is {what}")).with_help(*help);
    }
    if len < 16 && !head.is_ascii() || len < 10 {
        return Error::truncated(format_args!("{len} bytes are too short for any checkpoint"));
    }
    let formats = "tensorferry reads safetensors, PyTorch, Paddle, numpy, GGUF, GGML and ONNX";
    match std::str::from_utf8(head)
        .ok()
        .filter(|text| !text.contains(|c: char| c.is_control() && !c.is_whitespace()))
    {
        Some(text) => {
            let line: String = text.trim().lines().next().unwrap_or("").chars().take(80).collect();
            Error::malformed(format!("it is text, not weights: \"{line}\"")).with_help(formats)
        }
        None => Error::unsupported(format!(
            "its format is unknown: it begins with `{}`",
            head[..8].escape_ascii()
        ))
        .with_help(formats),
    }
}

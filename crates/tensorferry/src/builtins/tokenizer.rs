//! The built-ins that read and write tokenizers.

use tensorferry_remap::{Built, Builtins, Call};
use tensorferry_store::Folder;
use tensorferry_vocab::{Options, Vocab};

use crate::{Error, Result, Value};

pub(super) fn with_tokenizers(builtins: Builtins) -> Builtins {
    builtins
        .with_function("tokenizer", tokenizer)
        .with_function("tokenizer-files", tokenizer_files)
        .with_function("clip-merges", clip_merges)
        .with_function("add-special-tokens", add_special_tokens)
}

fn folder<'a>(call: &'a Call<'_>) -> Result<&'a dyn Folder> {
    call.input.folder.as_deref().ok_or_else(|| {
        Error::invalid("the tokenizer is read from the model's folder, and there is none")
    })
}

fn text<'a>(call: &'a Call<'_>, key: &str) -> Option<&'a str> {
    call.args.get(key).and_then(Value::as_str)
}

fn from_vocab(vocab: Vocab) -> Built {
    let mut built = Built::default();
    built.values.insert("size", vocab.len() as u64);
    built.notices = vocab.notices().to_vec();
    built.metadata = vocab.into_metadata();
    built
}

fn tokenizer(call: &Call<'_>) -> Result<Built> {
    let mut options = Options::default();
    options.kind = text(call, "kind").map(str::parse).transpose()?;
    options.size = call.args.get("size").and_then(Value::as_integer);
    options.pre = text(call, "pre").map(str::to_owned);
    options.limits = call.limits.clone();
    Vocab::read(folder(call)?, &options).map(from_vocab)
}

fn tokenizer_files(call: &Call<'_>) -> Result<Built> {
    let store = call.input.store.ok_or_else(|| Error::invalid("the input has no metadata"))?;
    let mut metadata = store.metadata().clone();
    metadata.extend(text(call, "pre").map(|name| ("tokenizer.ggml.pre", name)));
    metadata.extend(
        call.args.get("max_length").map(|length| ("tokenizer.model_max_length", length.clone())),
    );
    let mut built = Built::default();
    built.files = Vocab::from_metadata(&metadata).and_then(|vocab| vocab.to_files()).map_err(|error| {
        let ways = "leave the tokenizer out with `--set writes_tokenizer=false`; a pre-tokenizer that the file \
                    does not name can be given with `--set pre=NAME`";
        error.in_file(&call.input.name).with_help(ways)
    })?;
    Ok(built)
}

fn clip_merges(call: &Call<'_>) -> Result<Built> {
    let file =
        call.input.file.as_deref().ok_or_else(|| Error::invalid("the merges should be a file"))?;
    Vocab::read_clip_merges(file, call.limits).map(from_vocab)
}

fn add_special_tokens(call: &Call<'_>) -> Result<Built> {
    let listed = call
        .args
        .get("tokens")
        .and_then(Value::as_array)
        .into_iter()
        .flat_map(|tokens| tokens.iter());
    let tokens: Vec<String> = listed.map(|token| token.to_string()).collect();
    let tokens: Vec<&str> = tokens.iter().map(String::as_str).collect();
    let extended = tensorferry_vocab::add_special_tokens(
        folder(call)?,
        &tokens,
        text(call, "pad"),
        call.limits,
    )?;
    let mut built = Built::default();
    built.values.insert("size", extended.size as u64);
    built.files = extended.files;
    Ok(built)
}

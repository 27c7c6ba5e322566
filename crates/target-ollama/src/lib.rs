//! The target for Ollama: a folder with llama.cpp's GGUF, its projector, and a Modelfile.
//!
//! The weights are left to [`LlamaCpp`]. This crate has what Ollama needs beside them:
//!
//! | Module | Job |
//! |---|---|
//! | `chat` | The model's Jinja template as a Go template, checked on conversations |
//! | `tokens` | The special tokens that the template and the stops are made of |
//! | `prompt` | The template for one GGUF, and what the user should know of it |
//! | `stops` | Where a reply ends |
//! | `projector` | Whether there is one, and what is asked of it |
//! | `modelfile` | The Modelfile's lines and its quoting |

#![forbid(unsafe_code)]

mod chat;
mod modelfile;
mod projector;
mod prompt;
mod stops;
mod tokens;

use std::sync::Arc;

use tensorferry_llama_cpp::LlamaCpp;
use tensorferry_remap::Recipe;
use tensorferry_store::{Error, Model, Result, TensorStore, Value};
use tensorferry_target::{KeyTypes, Request, SizeOf, Target};

use self::modelfile::Modelfile;
use self::tokens::Tokens;

/// Ollama: a folder for `ollama create`.
#[derive(Clone, Copy, Debug)]
pub struct Ollama;

impl Target for Ollama {
    fn name(&self) -> &'static str {
        "ollama"
    }

    fn format(&self) -> &'static str {
        LlamaCpp.format()
    }

    fn dtypes(&self) -> Vec<&'static str> {
        LlamaCpp.dtypes()
    }

    fn dtype(&self, name: &str) -> Option<&'static str> {
        LlamaCpp.dtype(name)
    }

    fn has_dtype(&self, model: &Model, dtype: &str) -> bool {
        LlamaCpp.has_dtype(model, dtype)
    }

    fn key_types(&self) -> KeyTypes {
        LlamaCpp.key_types()
    }

    fn check(&self, request: &Request) -> Result<()> {
        let (cause, help) = if request.has_several_dtypes {
            ("a Modelfile names one model", "convert once for each dtype, into a folder of its own")
        } else if request.mmproj {
            ("Ollama's folder gets the projector unasked", "leave out `options.mmproj`")
        } else if request.is_sharded {
            ("a Modelfile names a whole GGUF", "leave out `options.max_shard_size`")
        } else {
            return LlamaCpp.check(request);
        };
        Err(Error::invalid(cause).with_help(help))
    }

    fn takes_as_it_is(&self, model: &Model) -> bool {
        LlamaCpp.takes_as_it_is(model)
    }

    fn needs_architecture(&self) -> bool {
        true
    }

    fn dequantize(&self, model: Model, request: &Request) -> Result<Model> {
        LlamaCpp.dequantize(model, request)
    }

    fn outputs(&self, model: &Model, mut request: Request) -> Vec<Request> {
        let projector = projector::split_off(model, &mut request);
        request.source = Some(Arc::new(model.clone()));
        [request].into_iter().chain(projector).collect()
    }

    fn recipe(&self, model: &mut Model, request: &Request) -> Result<Option<Recipe>> {
        let recipe = LlamaCpp.recipe(model, request)?;
        if request.has_projector {
            model.notices.retain(|notice| notice.code() != projector::LEFT_OUT);
        }
        Ok(recipe)
    }

    fn reverse_recipe(&self, model: &Model, request: &Request) -> Result<Option<Recipe>> {
        LlamaCpp.reverse_recipe(model, request)
    }

    fn prepare_for(&self, recipe: &Recipe, model: Model) -> Result<Model> {
        LlamaCpp.prepare_for(recipe, model)
    }

    fn finish(&self, model: Model, request: &Request, size_of: SizeOf<'_>) -> Result<Model> {
        if !request.is_folder {
            let error = Error::invalid("Ollama needs a Modelfile beside the GGUF");
            return Err(error.with_help("give a folder as the output, ending in /"));
        }
        let mut model = LlamaCpp.finish(model, request, size_of)?;
        if request.mmproj {
            model.hints.file = Some(projector::file_name(request));
        } else {
            add_modelfile(&mut model, request).map_err(|error| error.in_file(model.path()))?;
        }
        Ok(model)
    }
}

/// Puts the Modelfile among the files of a finished language model.
fn add_modelfile(model: &mut Model, request: &Request) -> Result<()> {
    let metadata = model.metadata().clone();
    let is_adapter = metadata.get("general.type").and_then(Value::as_str) == Some("adapter");
    let tokens = Tokens::of(&metadata).filter(|_| !is_adapter && !model.tensors.is_empty());
    let Some(tokens) = tokens else {
        let error =
            Error::invalid("Ollama runs a language model with its tokenizer, and this is none");
        return Err(error.with_help("give the model's folder, with its config, or its whole GGUF"));
    };
    let prompt = prompt::of(model, &tokens, request.source.as_deref());
    let mut files = Vec::from_iter(model.hints.file.clone());
    if request.has_projector {
        files.push(projector::file_name(request));
    }
    let stops = stops::of(&tokens, prompt.after_reply.as_ref(), &mut model.notices);
    let modelfile = Modelfile { files, template: prompt.template, stops, metadata: &metadata };
    model.files.write("Modelfile", modelfile.text()?);
    Ok(())
}

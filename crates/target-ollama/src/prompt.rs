//! The template that makes Ollama give one GGUF the tokens that transformers would.

use tensorferry_store::text::printable;
use tensorferry_store::{Model, Notice, TensorStore, Value};

use crate::chat::{self, AfterReply, Chat, Format};
use crate::tokens::Tokens;

/// `ollama create` gives these a renderer of its own, which a Modelfile's template cannot replace.
const WITH_RENDERER: [&str; 5] =
    ["gemma4", "laguna", "nemotron_h", "nemotron_h_moe", "nemotron_h_omni"];

const ADD_BOS: &str = "tokenizer.ggml.add_bos_token";
const ADD_EOS: &str = "tokenizer.ggml.add_eos_token";

/// What the Modelfile takes from the chat template.
#[derive(Default)]
pub(crate) struct Prompt {
    /// The Go template, unless none is known to be right.
    pub(crate) template: Option<String>,
    pub(crate) after_reply: Option<AfterReply>,
}

/// The prompt for `model`, which gets the notices. `source` is what it was converted from.
pub(crate) fn of(model: &mut Model, tokens: &Tokens<'_>, source: Option<&Model>) -> Prompt {
    let text = |key: &str| Some(model.metadata().get(key)?.as_str()?.to_owned());
    let (architecture, jinja) = (text("general.architecture"), text("tokenizer.chat_template"));
    if let Some(architecture) = architecture.filter(|it| WITH_RENDERER.contains(&it.as_str())) {
        let message = format!(
            "Ollama makes the prompts of every `{architecture}` model with its own code, whatever \
             the chat template, so they are right only if the model keeps its maker's"
        );
        model.notify(Notice::inexact(message).with_code("ollama-renderer"));
        return Prompt::default();
    }
    let Some(jinja) = jinja else {
        let message = "the model has no chat template, so Ollama will give it each prompt as it is";
        model.notify(Notice::note(message).with_code("ollama-no-template"));
        return Prompt { template: Some("{{ .Prompt }}".to_owned()), after_reply: None };
    };

    match chat::translate(&jinja, &tokens.variables(source)) {
        Ok(Chat { mut format, after_reply, notices }) => {
            model.notices.extend(notices);
            settle_added_tokens(model, tokens, &mut format);
            Prompt { template: Some(format.to_go()), after_reply: Some(after_reply) }
        }
        Err(cause) => {
            let message = format!(
                "the chat template cannot be written for Ollama, which would then choose a prompt \
                 by itself: {}",
                printable(&cause)
            );
            model.notify(Notice::inexact(message).with_code("ollama-template"));
            Prompt::default()
        }
    }
}

/// Ollama adds the tokens that the GGUF asks for to every prompt. transformers adds none to a chat.
fn settle_added_tokens(model: &mut Model, tokens: &Tokens<'_>, format: &mut Format) {
    let flag = |key: &str| model.metadata().get(key).and_then(Value::as_bool);
    let (adds_bos, adds_eos) = (flag(ADD_BOS), flag(ADD_EOS));
    if adds_eos == Some(true) {
        model.notify(added_token("after", ADD_EOS));
    }
    let Some(bos) = tokens.with_role("bos").filter(|_| adds_bos != Some(false)) else { return };
    let begins_with_bos = format.remove_opening(bos);
    if adds_bos.is_none() {
        // Ollama's engines have different defaults.
        model.tensors.metadata_mut().insert(ADD_BOS, begins_with_bos);
        let message = format!("`{ADD_BOS}` is now {begins_with_bos}, as the chat template has it");
        model.notify(Notice::note(message).with_code("ollama-bos-stated"));
    } else if !begins_with_bos {
        model.notify(added_token("before", ADD_BOS));
    }
}

fn added_token(side: &str, key: &str) -> Notice {
    let message = format!(
        "Ollama would put a token {side} every prompt that the chat template does not have; if the \
         model was trained without it, pass `options.metadata = {key}=false`"
    );
    Notice::inexact(message).with_code("ollama-added-token")
}

//! Writing a Modelfile.
//!
//! Its syntax has no escapes. A value ends at the first line that closes its quotes, and Ollama
//! drops the characters that Go does not count as printable.

use tensorferry_store::text::printable;
use tensorferry_store::{Error, Metadata, Result, Value};

/// The sampling defaults that both have: GGUF's name after `general.sampling.`, and Ollama's.
const SAMPLING: [(&str, &str); 5] = [
    ("temp", "temperature"),
    ("top_k", "top_k"),
    ("top_p", "top_p"),
    ("min_p", "min_p"),
    ("penalty_repeat", "repeat_penalty"),
];

const LONG_QUOTE: &str = "\"\"\"";

/// What a Modelfile says.
pub(crate) struct Modelfile<'a> {
    /// The GGUFs beside it.
    pub(crate) files: Vec<String>,
    /// The Go template. Without one, Ollama chooses.
    pub(crate) template: Option<String>,
    pub(crate) stops: Vec<String>,
    /// The language model's, for its sampling defaults.
    pub(crate) metadata: &'a Metadata,
}

impl Modelfile<'_> {
    /// The file's content.
    pub(crate) fn text(&self) -> Result<String> {
        let mut text = String::new();
        for file in &self.files {
            text += &format!("FROM {}\n", quoted(&format!("./{file}"))?);
        }
        if let Some(template) = &self.template {
            text += &format!("TEMPLATE {}\n", quoted(template)?);
        }
        for stop in &self.stops {
            text += &format!("PARAMETER stop {}\n", quoted(stop)?);
        }
        for (key, parameter) in SAMPLING {
            let value = self.metadata.get(&format!("general.sampling.{key}"));
            if let Some(number) = value.and_then(Value::as_f64).filter(|it| it.is_finite()) {
                text += &format!("PARAMETER {parameter} {}\n", number as f32);
            }
        }
        Ok(text)
    }
}

/// Whether Ollama would read `text` back from a Modelfile as it is.
pub(crate) fn can_hold(text: &str) -> bool {
    // After a letter, Rust escapes only what is not printable, and its rule for that is Go's.
    let is_printable = |it: char| format!("a{it}").escape_debug().count() == 2;
    let is_kept = |it: char| "\t\n\r\"'\\".contains(it) || is_printable(it);
    !text.contains(LONG_QUOTE) && text.chars().all(is_kept)
}

fn quoted(text: &str) -> Result<String> {
    if !can_hold(text) {
        let error = Error::unsupported(format!("a Modelfile cannot spell `{}`", printable(text)));
        return Err(error.with_help("give the model a plain name with `options.name`"));
    }
    let quote = if text.contains(['"', '\n', '\r']) { LONG_QUOTE } else { "\"" };
    Ok(format!("{quote}{text}{quote}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_cannot_close_its_own_quotes() {
        assert_eq!(quoted("<｜end▁of｜> é").unwrap(), "\"<｜end▁of｜> é\"");
        assert_eq!(quoted("a\"\nFROM b").unwrap(), "\"\"\"a\"\nFROM b\"\"\"");
        for text in ["a\"\"\"\nFROM b", "no\u{a0}break", "zero\u{200b}width", "nul\0"] {
            assert!(quoted(text).is_err(), "{text:?}");
        }
    }
}

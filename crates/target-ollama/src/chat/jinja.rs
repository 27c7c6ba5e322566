//! Running a chat template as transformers does, within bounds on time and memory.

use std::collections::BTreeMap;

use minijinja::syntax::SyntaxConfig;
use minijinja::{AutoEscape, Environment, ErrorKind, Value, context};

use super::date;
use super::format::{Message, Place};

const NAME: &str = "chat_template";

/// Steps for one conversation, which also bound its memory to about 13 MB.
const FUEL: u64 = 200_000;
/// The depth of macros that call each other, well within a thread's stack.
const DEPTH: usize = 100;
/// The longest prompt for a probe. All of it may go into the Modelfile, several times.
const MOST_BYTES: usize = 1 << 18;

/// Why a conversation has no prompt, or not one that a format gives.
#[derive(Debug)]
pub(super) enum Failure {
    /// The template refuses it in these words, so no prompt is the right one.
    Refused(String),
    /// Any other cause, as a clause about the template.
    Other(String),
}

/// What the template passed to `raise_exception`.
#[derive(Debug)]
struct Raised(String);

impl std::fmt::Display for Raised {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl std::error::Error for Raised {}

/// What a prompt is rendered for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    /// To read a format off: the date is placeholders.
    Probe,
    /// As a probe, but it ends with the last message, and does not open a reply.
    ProbeOfEnd,
    /// To check a format: the date is a real one.
    Check,
}

/// A compiled chat template.
pub(super) struct Jinja {
    environment: Environment<'static>,
    /// The variables that it reads.
    pub(super) variables: Vec<String>,
    /// Whether a message's content is a list of parts, as some templates for images insist.
    pub(super) takes_parts: bool,
}

impl Jinja {
    /// Compiles `source`. `tokens` are the special tokens, by their variables.
    pub(super) fn new(
        source: &str,
        tokens: &BTreeMap<String, Option<String>>,
    ) -> Result<Self, Failure> {
        let mut environment = Environment::new();
        environment
            .set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        environment.set_auto_escape_callback(|_| AutoEscape::None);
        environment
            .set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.set_fuel(Some(FUEL));
        environment.set_recursion_limit(DEPTH);
        environment.add_function("raise_exception", |words: Value| -> Result<Value, _> {
            let error = minijinja::Error::from(ErrorKind::InvalidOperation);
            Err(error.with_source(Raised(words.to_string())))
        });
        environment.add_template_owned(NAME, without_generation_tags(source))?;

        let variables = Vec::from_iter(environment.get_template(NAME)?.undeclared_variables(false));
        for name in variables.iter().filter(|name| name.ends_with("_token")) {
            if let Some(Some(text)) = tokens.get(name) {
                environment.add_global(name.clone(), text.clone());
            }
        }
        Ok(Self { environment, variables, takes_parts: false })
    }

    /// The prompt for `messages`.
    pub(super) fn render(&self, messages: &[Message], purpose: Purpose) -> Result<String, Failure> {
        let strftime_now = move |pattern: &str| match purpose {
            Purpose::Check => date::with_example(&date::with_placeholders(pattern)),
            Purpose::Probe | Purpose::ProbeOfEnd => date::with_placeholders(pattern),
        };
        let prompt = self.environment.get_template(NAME)?.render(context! {
            messages => Value::from_iter(messages.iter().map(|message| self.value(message))),
            add_generation_prompt => purpose != Purpose::ProbeOfEnd,
            tools => (),
            documents => (),
            strftime_now => Value::from_function(strftime_now),
        })?;
        if prompt.len() > MOST_BYTES {
            return Err(Failure::Other(format!("it adds over {MOST_BYTES} bytes to a prompt")));
        }
        if prompt.contains(date::UNKNOWN_FIELD) {
            let cause = "it tells more of the time than the year, the month and the day";
            return Err(Failure::Other(cause.to_owned()));
        }
        Ok(prompt)
    }

    fn value(&self, (place, text): &Message) -> Value {
        let role = match place {
            Place::User => "user",
            Place::Assistant => "assistant",
            _ => "system",
        };
        let content = if self.takes_parts {
            Value::from_iter([Value::from_pairs([("type", "text"), ("text", text.as_str())])])
        } else {
            Value::from(text)
        };
        Value::from_pairs([("role", Value::from(role)), ("content", content)])
    }
}

impl From<minijinja::Error> for Failure {
    fn from(error: minijinja::Error) -> Self {
        let mut cause: Option<&dyn std::error::Error> = Some(&error);
        while let Some(inner) = cause {
            if let Some(Raised(words)) = inner.downcast_ref() {
                return Self::Refused(words.clone());
            }
            cause = inner.source();
        }
        Self::Other(format!("it does not run: {error}"))
    }
}

/// transformers' own tag `generation` marks a reply for training, and writes what is in it.
fn without_generation_tags(source: &str) -> String {
    let mut tags = source.split("{%");
    let mut plain = tags.next().unwrap_or_default().to_owned();
    for rest in tags {
        let inside = rest.split("%}").next().unwrap_or_default();
        plain += "{%";
        plain += &match inside.trim_matches(['-', '+']).trim() {
            "generation" => rest.replacen("generation", "if true", 1),
            "endgeneration" => rest.replacen("endgeneration", "endif", 1),
            _ => rest.to_owned(),
        };
    }
    plain
}

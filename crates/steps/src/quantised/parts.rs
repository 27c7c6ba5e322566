//! The tensors that make one weight.

use tensorferry_store::{Error, Result, Tensor, TensorMap, TensorStore};

/// The way out when some of a weight's tensors are not there.
pub(super) const INCOMPLETE: &str =
    "give the model's whole folder; if it is whole, dequantise it with the library that made it";

/// One tensor of a model, and a list of those that were taken to go with it.
pub(super) struct Parts<'a> {
    /// The name of the tensor at hand.
    pub(super) name: &'a str,
    /// The tensor at hand.
    pub(super) tensor: &'a Tensor,
    all: &'a TensorMap,
    taken: Vec<String>,
}

impl<'a> Parts<'a> {
    pub(super) fn new(all: &'a TensorMap, name: &'a str, tensor: &'a Tensor) -> Self {
        Self { name, tensor, all, taken: vec![name.to_owned()] }
    }

    /// All of the name but its last part: a module's name and its dot.
    pub(super) fn module(&self) -> &'a str {
        &self.name[..self.name.rfind('.').map_or(0, |dot| dot + 1)]
    }

    /// If the name's last part is `last`, all that is before that: a module's name and its dot.
    pub(super) fn module_of(&self, last: &str) -> Option<&'a str> {
        self.name.strip_suffix(last).filter(|module| module.is_empty() || module.ends_with('.'))
    }

    /// Another tensor of the same module, which is not taken.
    pub(super) fn beside(&self, last: &str) -> Option<Tensor> {
        self.all.get(&format!("{}{last}", self.module()))
    }

    /// Takes the tensor called `start` and then `end`, if there is one.
    pub(super) fn optional(&mut self, start: &str, end: &str) -> Option<Tensor> {
        let name = format!("{start}{end}");
        let tensor = self.all.get(&name)?;
        self.taken.push(name);
        Some(tensor)
    }

    /// Takes the tensor called `start` and then `end`.
    pub(super) fn required(&mut self, start: &str, end: &str) -> Result<Tensor> {
        self.optional(start, end).ok_or_else(|| {
            Error::not_found(format!("it is quantised, but `{start}{end}` is missing"))
                .with_help(INCOMPLETE)
        })
    }

    /// The names of the tensor at hand and of those that were taken.
    pub(super) fn into_taken(self) -> Vec<String> {
        self.taken
    }
}

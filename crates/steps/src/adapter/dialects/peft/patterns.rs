//! `rank_pattern` and `alpha_pattern`: numbers for the modules whose last few parts match a key.
//!
//! A key is a regular expression, and the first that matches wins. Most are just a module's name,
//! and an adapter may have one for each of its modules, so those are looked up and not tried in turn.

use std::collections::HashMap;

use regex_lite::{Regex, RegexBuilder};
use serde_json::Value as Json;
use tensorferry_store::{Error, Limit, Model, Result};

use super::CONFIG;
use super::config::number;

/// The bytes that one compiled pattern may take.
const PATTERN_BYTES: usize = 1 << 16;

#[derive(Default)]
pub(super) struct Patterns {
    /// In the order of their keys.
    values: Vec<f64>,
    /// The place of each key that is a name, among those of its form.
    names: HashMap<Form, HashMap<Vec<u8>, usize>>,
    expressions: Vec<(usize, Regex)>,
}

/// What the keys have in common that one look-up can find.
#[derive(PartialEq, Eq, Hash)]
struct Form {
    len: usize,
    /// Whether it is for a module's whole name.
    is_anchored: bool,
    /// Where it has a dot that stands for any character.
    wild: Vec<usize>,
}

impl Patterns {
    /// Reads `entries`, which are the config's `setting`, for the tensors of `adapter`.
    pub(super) fn new(setting: &str, entries: &Json, adapter: &Model) -> Result<Self> {
        let mut patterns = Self::default();
        for (place, (key, value)) in entries.as_object().into_iter().flatten().enumerate() {
            patterns.values.push(number(setting, value)?);
            match as_name(key) {
                Some((form, name)) => {
                    patterns.names.entry(form).or_default().entry(name).or_insert(place);
                }
                None => patterns.expressions.push((place, compile(setting, key)?)),
            }
            // Each module is tried against each of these.
            let tries = patterns.names.len() + patterns.expressions.len();
            let tries = tries.saturating_mul(adapter.tensors.len());
            adapter.limits.check(Limit::References, tries as u64)?;
        }
        Ok(patterns)
    }

    /// The number for `module`, if a key matches it.
    pub(super) fn get(&self, module: &str) -> Option<f64> {
        let by_name = self.names.iter().filter_map(|(form, names)| names.get(&form.key(module)?));
        let by_expression = self.expressions.iter().find(|(_, regex)| regex.is_match(module));
        let first = by_name.chain(by_expression.map(|(place, _)| place)).min()?;
        Some(self.values[*first])
    }
}

impl Form {
    /// The only key of this form that could match `module`.
    fn key(&self, module: &str) -> Option<Vec<u8>> {
        let (start, end) = module.as_bytes().split_at(module.len().checked_sub(self.len)?);
        if !start.is_empty() && (self.is_anchored || !start.ends_with(b".")) {
            return None;
        }
        let mut key = end.to_vec();
        for &place in &self.wild {
            key[place] = b'.';
        }
        Some(key)
    }
}

/// A key's form and its characters, if dots and anchors are all that is special in it.
fn as_name(key: &str) -> Option<(Form, Vec<u8>)> {
    let bare = key.strip_prefix('^').unwrap_or(key);
    let mut bytes = bare.strip_suffix('$').unwrap_or(bare).bytes();
    let (mut name, mut wild) = (Vec::new(), Vec::new());
    while let Some(byte) = bytes.next() {
        match byte {
            b'.' => wild.push(name.len()),
            b'\\' if bytes.next() == Some(b'.') => {}
            b'_' | b'-' => {}
            _ if byte.is_ascii_alphanumeric() => {}
            _ => return None,
        }
        name.push(if byte == b'\\' { b'.' } else { byte });
    }
    Some((Form { len: name.len(), is_anchored: key.starts_with('^'), wild }, name))
}

fn compile(setting: &str, key: &str) -> Result<Regex> {
    let regex = RegexBuilder::new(&format!(r"^(.*\.)?({key})$")).size_limit(PATTERN_BYTES).build();
    regex.map_err(|error| {
        Error::unsupported(format!("the key `{key}` of `{setting}` cannot be used: {error}"))
            .with_help(format!("write it more plainly in {CONFIG}"))
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use tensorferry_store::TensorMap;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn a_look_up_finds_what_trying_each_key_does(
            keys in prop::collection::vec(r"\^?(a|1|\.|\\\.|a\+){1,3}\$?", 0..8),
            module in r"[a1.]{1,4}",
        ) {
            let entries = Json::from_iter(keys.iter().zip(0..));
            let adapter = Model::from_store("adapter", &TensorMap::new()).unwrap();
            let found = Patterns::new("", &entries, &adapter).unwrap().get(&module);
            let mut entries = entries.as_object().unwrap().iter();
            let first = entries.find(|(key, _)| compile("", key).unwrap().is_match(&module));
            prop_assert_eq!(found, first.and_then(|(_, value)| value.as_f64()));
        }
    }
}

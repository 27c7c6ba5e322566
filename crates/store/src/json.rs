//! JSON as people and Python save it. For tensorferry's own crates: its bound is on a third-party trait.
#![doc(hidden)]

use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::{Error, Limit, Limits, Result, Source};

/// What Python writes for the numbers that JSON lacks.
const NON_FINITE: [&str; 3] = ["NaN", "Infinity", "-Infinity"];

/// Reads a JSON file with any byte-order mark. Python's `NaN` and `Infinity` become `null`.
pub fn read<T: DeserializeOwned>(source: &dyn Source, limits: &Limits) -> Result<T> {
    parse(&source.read_text(limits)?).map_err(|error| error.in_file(source.name()))
}

/// Like [`read`], as a tree. That takes many times the size of its text, which is counted against
/// the limit first.
pub fn read_tree(source: &dyn Source, limits: &Limits) -> Result<Value> {
    parse_tree(&source.read_text(limits)?, limits).map_err(|error| error.in_file(source.name()))
}

/// Like [`read`], from text.
pub fn parse<T: DeserializeOwned>(text: &str) -> Result<T> {
    let parsed = serde_json::from_str(text)
        .or_else(|_| serde_json::from_str(&replace_non_finite(text, |_| "null".to_owned())));
    parsed.map_err(|error| {
        if error.is_eof() {
            Error::truncated(format_args!("its JSON stops at line {}", error.line()))
        } else {
            Error::malformed(format!("the JSON is not as expected: {error}"))
                .with_help("mend it at that line, or fetch the file again")
        }
    })
}

/// The text of `source` after `change`, or `None` if that changes nothing. `NaN` and `Infinity`
/// stay as they are, since a state-space model's config depends on them.
pub fn edit(
    source: &dyn Source,
    limits: &Limits,
    change: impl FnOnce(&mut Value),
) -> Result<Option<String>> {
    let disguise = |word: &str| format!("\"\\u0000{word}\"");
    let text = replace_non_finite(&source.read_text(limits)?, disguise);
    let old = parse_tree(&text, limits).map_err(|error| error.in_file(source.name()))?;
    let mut new = old.clone();
    change(&mut new);
    if new == old {
        return Ok(None);
    }
    let mut text = format!("{new:#}\n");
    for word in NON_FINITE {
        text = text.replace(&disguise(word), word);
    }
    Ok(Some(text))
}

fn parse_tree(text: &str, limits: &Limits) -> Result<Value> {
    let most_values = text.bytes().filter(|byte| matches!(byte, b',' | b'[' | b'{')).count();
    limits.check(Limit::HeaderBytes, (most_values * size_of::<Value>()) as u64)?;
    parse(text)
}

fn replace_non_finite(text: &str, replacement: impl Fn(&str) -> String) -> String {
    let mut clean = String::with_capacity(text.len());
    let (mut rest, mut in_string, mut escaped) = (text, false, false);
    while let Some(c) = rest.chars().next() {
        if !in_string && let Some(word) = NON_FINITE.iter().find(|word| rest.starts_with(*word)) {
            clean.push_str(&replacement(word));
            rest = &rest[word.len()..];
            continue;
        }
        in_string ^= c == '"' && !escaped;
        escaped = c == '\\' && !escaped;
        clean.push(c);
        rest = &rest[c.len_utf8()..];
    }
    clean
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    #[test]
    fn non_finite_numbers_are_null_but_strings_are_untouched() {
        let value: Value =
            super::parse(r#"{"a\\": NaN, "b": "\" NaN", "c": [-Infinity, Infinity]}"#).unwrap();
        assert_eq!(value, json!({"a\\": null, "b": "\" NaN", "c": [null, null]}));
    }

    #[test]
    fn an_edit_keeps_non_finite_numbers() {
        let file = crate::MemorySource::new("a", r#"{"limit": [-Infinity, Infinity], "n": 1}"#);
        let edit = |n: u8| super::edit(&file, &Default::default(), |json| json["n"] = n.into());
        assert_eq!(edit(1).unwrap(), None);
        let text: String = edit(2).unwrap().unwrap().split_whitespace().collect();
        assert_eq!(text, r#"{"limit":[-Infinity,Infinity],"n":2}"#);
    }
}

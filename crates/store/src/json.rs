//! JSON as people and Python save it. For tensorferry's own crates: its bound is on a third-party trait.
#![doc(hidden)]

use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::{Error, Limit, Limits, Result, Source};

/// Reads a JSON file with any byte-order mark. Python's `NaN` and `Infinity` become `null`.
pub fn read<T: DeserializeOwned>(source: &dyn Source, limits: &Limits) -> Result<T> {
    parse(&source.read_text(limits)?).map_err(|error| error.in_file(source.name()))
}

/// Like [`read`], as a tree. That takes many times the size of its text, which is counted against
/// the limit first.
pub fn read_tree(source: &dyn Source, limits: &Limits) -> Result<Value> {
    let text = source.read_text(limits)?;
    let most_values = text.bytes().filter(|byte| matches!(byte, b',' | b'[' | b'{')).count();
    limits
        .check(Limit::HeaderBytes, (most_values * size_of::<Value>()) as u64)
        .and_then(|()| parse(&text))
        .map_err(|error| error.in_file(source.name()))
}

/// Like [`read`], from text.
pub fn parse<T: DeserializeOwned>(text: &str) -> Result<T> {
    let parsed =
        serde_json::from_str(text).or_else(|_| serde_json::from_str(&without_non_finite(text)));
    parsed.map_err(|error| {
        if error.is_eof() {
            Error::truncated(format_args!("its JSON stops at line {}", error.line()))
        } else {
            Error::malformed(format!("the JSON is not as expected: {error}"))
                .with_help("mend it at that line, or fetch the file again")
        }
    })
}

fn without_non_finite(text: &str) -> String {
    let mut clean = String::with_capacity(text.len());
    let (mut rest, mut in_string, mut escaped) = (text, false, false);
    while let Some(c) = rest.chars().next() {
        if !in_string
            && let Some(after) =
                ["NaN", "Infinity", "-Infinity"].iter().find_map(|w| rest.strip_prefix(w))
        {
            clean.push_str("null");
            rest = after;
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
}

//! Text for people and from people: safe names, sizes, and files as editors save them.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::hash::Hash;

use indexmap::IndexMap;

use crate::{Error, Result};

/// Escapes whatever could steer a terminal: control characters and bidirectional overrides.
pub fn printable(text: &str) -> Cow<'_, str> {
    escape_where(text, steers, |c| c.escape_default().to_string())
}

/// The same for JSON, whose own escapes cover only the first 32 control characters. It stays valid JSON.
pub fn printable_json(json: &str) -> Cow<'_, str> {
    escape_where(json, |c| c >= ' ' && steers(c), |c| format!("\\u{:04x}", u32::from(c)))
}

fn steers(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

fn escape_where(text: &str, needs: fn(char) -> bool, escape: fn(char) -> String) -> Cow<'_, str> {
    if !text.contains(needs) {
        return Cow::Borrowed(text);
    }
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        if needs(c) { safe += &escape(c) } else { safe.push(c) }
    }
    Cow::Owned(safe)
}

/// A byte count in binary units, such as `4.6 GiB`.
pub fn size(bytes: u64) -> String {
    let power = bytes.max(1).ilog(1024);
    match ["KiB", "MiB", "GiB", "TiB", "PiB", "EiB"].get((power as usize).wrapping_sub(1)) {
        Some(unit) => format!("{:.1} {unit}", bytes as f64 / 1024f64.powi(power as i32)),
        None => format!("{bytes} B"),
    }
}

/// A number with its noun, such as `1 tensor` or `3 tensors`.
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// The first few of `names`, and how many more there are.
pub fn list<S: AsRef<str>>(names: impl IntoIterator<Item = S>) -> String {
    let mut names = names.into_iter();
    let shown: Vec<_> =
        names.by_ref().take(8).map(|name| printable(name.as_ref()).into_owned()).collect();
    match names.count() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

/// Folds names that differ only in their numbered parts and have an equal `T` into one row each, such as
/// `layers.{0..29}.weight`, with the number of names that it stands for. The order is kept.
pub fn fold<S: AsRef<str>, T: Hash + Eq>(
    items: impl IntoIterator<Item = (S, T)>,
) -> Vec<(String, T, usize)> {
    type Shape = Vec<Option<String>>;
    type Members = (Vec<BTreeSet<u32>>, usize);
    let mut rows: IndexMap<(Shape, T), Members> = IndexMap::new();
    for (name, rest) in items {
        let parts = name
            .as_ref()
            .split('.')
            .map(|part| part.parse::<u32>().ok().filter(|n| n.to_string() == part).ok_or(part));
        let shape = parts.clone().map(|part| part.err().map(str::to_owned)).collect();
        let (sets, count) = rows.entry((shape, rest)).or_default();
        sets.resize_with(parts.clone().flatten().count(), BTreeSet::new);
        sets.iter_mut().zip(parts.flatten()).for_each(|(set, number)| set.extend([number]));
        *count += 1;
    }
    let row = |((shape, rest), (sets, count)): ((Shape, T), Members)| {
        let mut sets = sets.iter().map(spans);
        let parts: Vec<String> =
            shape.into_iter().filter_map(|part| part.or_else(|| sets.next())).collect();
        (parts.join("."), rest, count)
    };
    rows.into_iter().map(row).collect()
}

/// [`list`] of the names after [`fold`].
pub fn folded_list<S: AsRef<str>>(names: impl IntoIterator<Item = S>) -> String {
    list(fold(names.into_iter().map(|name| (name, ()))).into_iter().map(|(name, ..)| name))
}

fn spans(numbers: &BTreeSet<u32>) -> String {
    let numbers: Vec<u32> = numbers.iter().copied().collect();
    let runs = numbers.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, .., last] => format!("{first}..{last}"),
        _ => run[0].to_string(),
    });
    let runs = runs.collect::<Vec<_>>().join(",");
    if numbers.len() == 1 { runs } else { format!("{{{runs}}}") }
}

/// Decodes UTF-8, or the UTF-16 that Windows tools write, and drops a byte-order mark.
pub fn decode(mut bytes: Vec<u8>) -> Result<String> {
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        let (units, rest) = bytes.as_chunks();
        let text =
            char::decode_utf16(units.iter().copied().map(unit)).collect::<Result<String, _>>();
        text.ok().filter(|_| rest.is_empty())
    };
    let text = match bytes.as_slice() {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, ..] => String::from_utf8(bytes.split_off(3)).ok(),
        _ => String::from_utf8(bytes).ok(),
    };
    text.ok_or_else(|| {
        Error::malformed("the text is neither UTF-8 nor UTF-16").with_help("save it as UTF-8")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_what_steers_a_terminal() {
        assert_eq!(printable("a\x1b[2J\n\u{202e}é"), r"a\u{1b}[2J\n\u{202e}é");
    }

    #[test]
    fn folds_layers_that_are_alike() {
        let rows = fold([("l.0.w", 1), ("l.1.w", 1), ("l.2.w", 2), ("l.3.w", 1), ("l.01.w", 1)]);
        assert_eq!(
            rows,
            [("l.{0..1,3}.w".into(), 1, 3), ("l.2.w".into(), 2, 1), ("l.01.w".into(), 1, 1)]
        );
    }

    #[test]
    fn sizes_use_binary_units() {
        assert_eq!([0, 1023, 1536, 5 << 30].map(size), ["0 B", "1023 B", "1.5 KiB", "5.0 GiB"]);
    }

    #[test]
    fn decodes_every_byte_order_mark() {
        for bytes in
            [&b"\xef\xbb\xbf\xc3\xa9"[..], b"\xff\xfe\xe9\0", b"\xfe\xff\0\xe9", b"\xc3\xa9"]
        {
            assert_eq!(decode(bytes.to_vec()).unwrap(), "é");
        }
        assert!(decode(b"\xe9".to_vec()).is_err());
    }
}

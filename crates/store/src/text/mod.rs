//! Text for people and from people: safe names, sizes, and files as editors save them.

mod fold;
mod near;

use std::borrow::Cow;

pub use fold::{fold, fold_places, folded_list};
pub use near::{closest, nearest};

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

/// Decodes UTF-8, or the UTF-16 that Windows tools write, and drops a byte-order mark.
pub fn decode(bytes: Vec<u8>) -> Result<String> {
    refuse_lfs_pointer(&bytes)?;
    match encoding_rs::UTF_8.decode(&bytes) {
        (text, _, false) => Ok(text.into_owned()),
        _ => {
            Err(Error::malformed("the text is neither UTF-8 nor UTF-16")
                .with_help("save it as UTF-8"))
        }
    }
}

/// Fails if a file that begins with `head` is the stand-in that a clone without Git LFS leaves.
pub fn refuse_lfs_pointer(head: &[u8]) -> Result<()> {
    let (text, ..) = encoding_rs::UTF_8.decode(&head[..head.len().min(1024)]);
    if !text.starts_with("version https://git-lfs") {
        return Ok(());
    }
    let stated = text.lines().find_map(|line| line.strip_prefix("size ")?.trim().parse().ok());
    let file = match stated {
        Some(bytes) => format!("{} file", size(bytes)),
        None => "file".to_owned(),
    };
    Err(Error::malformed(format!("it is a Git LFS pointer, not the {file} that it stands for"))
        .with_help("run `git lfs pull`"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_what_steers_a_terminal() {
        assert_eq!(printable("a\x1b[2J\n\u{202e}é"), r"a\u{1b}[2J\n\u{202e}é");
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

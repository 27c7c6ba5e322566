//! As much of Python's syntax as a header has: a dict of strings, words and bracketed groups.

/// The keys of the dict that `text` is, each with the text of its value.
pub(crate) fn entries(text: &str) -> Option<Vec<(&str, &str)>> {
    let mut entries = Vec::new();
    for entry in items(text, '{', '}')? {
        let (key, value) = entry.split_once(':')?;
        entries.push((string(key)?, value.trim()));
    }
    Some(entries)
}

/// The content of a string that has no escapes.
pub(crate) fn string(text: &str) -> Option<&str> {
    let between = |quote| text.trim().strip_prefix(quote)?.strip_suffix(quote);
    between('\'').or_else(|| between('"'))
}

/// A tuple of integers that are not negative.
pub(crate) fn sizes(text: &str) -> Option<Vec<usize>> {
    // Python 2 puts an `L` after a long integer.
    items(text, '(', ')')?.iter().map(|item| item.trim_end_matches('L').parse().ok()).collect()
}

/// The text between the commas of a group, but not those in strings or in inner groups.
fn items(text: &str, open: char, close: char) -> Option<Vec<&str>> {
    let inside = text.trim().strip_prefix(open)?.strip_suffix(close)?;
    let (mut items, mut start, mut depth) = (Vec::new(), 0, 0usize);
    let (mut quote, mut is_escaped) = (None, false);
    for (at, next) in inside.char_indices() {
        match (quote, next) {
            _ if is_escaped => is_escaped = false,
            (Some(_), '\\') => is_escaped = true,
            (Some(opened), _) if opened == next => quote = None,
            (Some(_), _) => {}
            (None, '\'' | '"') => quote = Some(next),
            (None, '(' | '[' | '{') => depth += 1,
            (None, ')' | ']' | '}') => depth = depth.checked_sub(1)?,
            (None, ',') if depth == 0 => {
                items.push(inside[start..at].trim());
                start = at + 1;
            }
            (None, _) => {}
        }
    }
    // A comma may follow the last item.
    let last = inside[start..].trim();
    if !last.is_empty() {
        items.push(last);
    }
    if depth == 0 && quote.is_none() { Some(items) } else { None }
}

//! Folding the names of repeated layers into one row.
//!
//! A folded name such as `stages.{0,3}.layers.{0..2}` stands for every combination of its numbers,
//! and for nothing else. So stages of unequal depth get a row for each depth.

use std::hash::Hash;

use indexmap::IndexMap;

use super::list;

/// Any further numbers in a name are text, which bounds the work on an absurd one.
const MOST_NUMBERS: usize = 8;

/// The parts of a name between its dots, with `None` for a number.
type Outline<'a> = Vec<Option<&'a str>>;

/// For each number in an outline, the values that it takes, in order.
type Choices = Vec<Vec<u32>>;

/// Folds names that differ only in their numbered parts and have an equal key, into names such as
/// `layers.{0..29}.weight`. Each comes with the places of the items that it stands for, and they
/// are in the order of their first items.
pub fn fold_places<'a, K: Hash + Eq>(
    items: impl IntoIterator<Item = (&'a str, K)>,
) -> Vec<(String, Vec<usize>)> {
    let mut families: IndexMap<(Outline<'a>, K), IndexMap<Choices, Vec<usize>>> = IndexMap::new();
    for (place, (name, key)) in items.into_iter().enumerate() {
        let (outline, numbers) = parse(name);
        families.entry((outline, key)).or_default().entry(numbers).or_default().push(place);
    }
    let mut folded = Vec::new();
    for ((outline, _), mut rows) in families {
        let numbers = outline.iter().filter(|part| part.is_none()).count();
        for column in (0..numbers).rev() {
            rows = merge(rows, column);
        }
        for (choices, mut places) in rows {
            places.sort_unstable();
            folded.push((spell(&outline, &choices), places));
        }
    }
    folded.sort_by_key(|(_, places)| places[0]);
    folded
}

/// Like [`fold_places`], and gives each folded name with its key and the number of its names.
pub fn fold<S: AsRef<str>, K: Hash + Eq + Clone>(
    items: impl IntoIterator<Item = (S, K)>,
) -> Vec<(String, K, usize)> {
    let items: Vec<(S, K)> = items.into_iter().collect();
    let rows = fold_places(items.iter().map(|(name, key)| (name.as_ref(), key)));
    rows.into_iter()
        .map(|(name, places)| (name, items[places[0]].1.clone(), places.len()))
        .collect()
}

/// [`list`] of the names after [`fold`].
pub fn folded_list<S: AsRef<str>>(names: impl IntoIterator<Item = S>) -> String {
    list(fold(names.into_iter().map(|name| (name, ()))).into_iter().map(|(name, ..)| name))
}

fn parse(name: &str) -> (Outline<'_>, Choices) {
    let (mut outline, mut numbers) = (Vec::new(), Vec::new());
    for part in name.split('.') {
        match part.parse::<u32>() {
            // `01` would not be spelled the same again.
            Ok(number) if number.to_string() == part && numbers.len() < MOST_NUMBERS => {
                outline.push(None);
                numbers.push(vec![number]);
            }
            _ => outline.push(Some(part)),
        }
    }
    (outline, numbers)
}

/// Joins the rows that differ only in `column`.
fn merge(rows: IndexMap<Choices, Vec<usize>>, column: usize) -> IndexMap<Choices, Vec<usize>> {
    let mut by_the_rest: IndexMap<Choices, (Vec<u32>, Vec<usize>)> = IndexMap::new();
    for (mut choices, places) in rows {
        let values = choices.remove(column);
        let (all_values, all_places) = by_the_rest.entry(choices).or_default();
        all_values.extend(values);
        all_places.extend(places);
    }
    let mut merged = IndexMap::new();
    for (mut choices, (mut values, places)) in by_the_rest {
        values.sort_unstable();
        choices.insert(column, values);
        merged.insert(choices, places);
    }
    merged
}

fn spell(outline: &Outline<'_>, choices: &Choices) -> String {
    let mut choices = choices.iter();
    let mut parts = Vec::new();
    for part in outline {
        match part {
            Some(text) => parts.push((*text).to_owned()),
            None => parts.extend(choices.next().map(|numbers| spans(numbers))),
        }
    }
    parts.join(".")
}

/// `7`, or `{0..2,7}`.
fn spans(numbers: &[u32]) -> String {
    if let [only] = numbers {
        return only.to_string();
    }
    let runs = numbers.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, .., last] => format!("{first}..{last}"),
        _ => run[0].to_string(),
    });
    format!("{{{}}}", runs.collect::<Vec<_>>().join(","))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn folds_layers_that_are_alike() {
        let rows = fold([("l.0.w", 1), ("l.1.w", 1), ("l.2.w", 2), ("l.3.w", 1), ("l.01.w", 1)]);
        assert_eq!(
            rows,
            [("l.{0..1,3}.w".into(), 1, 3), ("l.2.w".into(), 2, 1), ("l.01.w".into(), 1, 1)]
        );
    }

    #[test]
    fn names_nothing_that_is_not_there() {
        let mut names = Vec::new();
        for (stage, depth) in [3, 4, 6, 3].into_iter().enumerate() {
            names.extend((0..depth).map(|block| (format!("s.{stage}.b.{block}"), ())));
        }
        let rows = [("s.{0,3}.b.{0..2}", 6), ("s.1.b.{0..3}", 4), ("s.2.b.{0..5}", 6)];
        assert_eq!(fold(names), rows.map(|(name, count)| (name.to_owned(), (), count)));
        assert_eq!(folded_list(["0.0", "0.1", "1.1", "1.0"]), "{0..1}.{0..1}");
        assert_eq!(folded_list(["0.0", "1.1"]), "0.0, 1.1");
    }
}

//! Folding the names of repeated layers into one row.

use std::collections::BTreeSet;
use std::hash::Hash;

use indexmap::IndexMap;

use super::list;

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
}

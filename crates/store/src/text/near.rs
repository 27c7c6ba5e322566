//! Finding the name that someone meant.

use std::cmp::Reverse;

/// The least likeness, from 0 to 1, of a name that was probably meant.
const NEAR: f64 = 0.6;
/// Comparing two names takes the product of their lengths, so longer ones are passed over.
const LONGEST: usize = 200;
/// Of more names than this, only those that begin and end most like the word are compared with it.
const MOST_COMPARED: usize = 1000;

/// The candidate most like `word`, if any is near enough to be what was meant.
pub fn closest<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let scored = scored(word, candidates);
    let (score, best) = scored.into_iter().max_by(|a, b| a.0.total_cmp(&b.0))?;
    Some(best).filter(|_| score >= NEAR)
}

/// The `most` candidates that are most like `word`, best first, however unlike it they are.
pub fn nearest<'a>(
    word: &str,
    candidates: impl IntoIterator<Item = &'a str>,
    most: usize,
) -> Vec<&'a str> {
    let mut scored = scored(word, candidates);
    scored.sort_by(|a, b| b.0.total_cmp(&a.0));
    scored.into_iter().take(most).map(|(_, candidate)| candidate).collect()
}

fn scored<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Vec<(f64, &'a str)> {
    if word.len() > LONGEST {
        return Vec::new();
    }
    let mut candidates = Vec::from_iter(candidates.into_iter().filter(|it| it.len() <= LONGEST));
    if candidates.len() > MOST_COMPARED {
        candidates.sort_by_cached_key(|candidate| Reverse(shared_ends(word, candidate)));
        candidates.truncate(MOST_COMPARED);
    }
    let likeness = |candidate| strsim::normalized_damerau_levenshtein(word, candidate);
    candidates.into_iter().map(|candidate| (likeness(candidate), candidate)).collect()
}

/// How many bytes the two have in common at their starts and at their ends.
fn shared_ends(a: &str, b: &str) -> usize {
    let at_start = a.bytes().zip(b.bytes()).take_while(|(a, b)| a == b);
    let at_end = a.bytes().rev().zip(b.bytes().rev()).take_while(|(a, b)| a == b);
    at_start.count() + at_end.count()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slip_is_found_among_many_names_and_a_stranger_is_not() {
        let names = Vec::from_iter((0..5000).map(|expert| format!("mlp.{expert}.up.weight")));
        let find = |word| closest(word, names.iter().map(String::as_str));
        assert_eq!(find("mlp.4321.up.wieght"), Some("mlp.4321.up.weight"));
        assert_eq!(find("lp.4321.up.weight"), Some("mlp.4321.up.weight"));
        assert_eq!(find("head"), None);
    }
}

//! A model's tensors, with their names taken apart into text and the numbers of layers.
//!
//! A part of a name that is all digits always counts something. Digits at the end of a word may,
//! as in a ResNet's `layer1.0.conv1.weight`, where the first do and the last do not. They are
//! taken to if the word is followed by a module and a parameter, and the model has it with other
//! digits too, which rules out `wav2vec2.encoder`.

use std::collections::{HashMap, HashSet};

use tensorferry_store::{Model, Result, Tensor, TensorStore};

/// Any further numbers in a name are text, which bounds the work on an absurd one.
const MOST_NUMBERS: usize = 8;

/// A tensor and its name.
#[derive(Clone, Debug)]
pub(super) struct Entry<'a> {
    pub(super) name: Name<'a>,
    pub(super) tensor: Tensor,
}

#[derive(Clone, Debug)]
pub(super) struct Name<'a> {
    pub(super) text: &'a str,
    /// The text before, between and after the numbers, which is the same in every layer.
    pub(super) outline: Vec<&'a str>,
    pub(super) numbers: Vec<&'a str>,
}

/// All of a model's tensors. One without values is an error.
pub(super) fn entries(model: &Model) -> Result<Vec<Entry<'_>>> {
    let counted = counted_words(model.names());
    let mut entries = Vec::new();
    for (name, tensor) in model.entries()? {
        if let Err(error) = tensor.check_readable() {
            let error = error.in_tensor(name).in_file(model.path());
            return Err(error.with_help("convert the file with `options.filter.exclude` first"));
        }
        entries.push(Entry { name: Name::parse(name, &counted), tensor });
    }
    Ok(entries)
}

/// The words that `names` have with more than one number at their end.
fn counted_words<'a>(names: impl Iterator<Item = &'a str>) -> HashSet<&'a str> {
    let (mut first_seen, mut counted) = (HashMap::new(), HashSet::new());
    for part in names.flat_map(|name| name.split('.')) {
        let (word, digits) = split_digits(part);
        if !digits.is_empty() && *first_seen.entry(word).or_insert(digits) != digits {
            counted.insert(word);
        }
    }
    counted
}

fn split_digits(part: &str) -> (&str, &str) {
    part.split_at(part.trim_end_matches(|c: char| c.is_ascii_digit()).len())
}

impl<'a> Name<'a> {
    fn parse(text: &'a str, counted: &HashSet<&str>) -> Self {
        let parts = text.split('.').count();
        let (mut outline, mut numbers) = (Vec::new(), Vec::new());
        let (mut text_start, mut part_start) = (0, 0);
        for (index, part) in text.split('.').enumerate() {
            let (word, digits) = split_digits(part);
            let counts = word.is_empty() || (index + 2 < parts && counted.contains(word));
            if counts && !digits.is_empty() && numbers.len() < MOST_NUMBERS {
                outline.push(&text[text_start..part_start + word.len()]);
                numbers.push(digits);
                text_start = part_start + part.len();
            }
            part_start += part.len() + 1;
        }
        outline.push(&text[text_start..]);
        Self { text, outline, numbers }
    }

    /// Its first number.
    pub(super) fn layer(&self) -> Option<&'a str> {
        self.numbers.first().copied()
    }

    /// The name up to the end of each of its numbers: the layers that it lies in, outermost first.
    pub(super) fn scopes(&self) -> Vec<&'a str> {
        let (mut scopes, mut end) = (Vec::new(), 0);
        for (text, number) in self.outline.iter().zip(&self.numbers) {
            end += text.len() + number.len();
            scopes.push(&self.text[..end]);
        }
        scopes
    }

    /// The name without any digits. Tensors of one kind are nearly always converted alike.
    pub(super) fn kind(&self) -> String {
        self.text.replace(|c: char| c.is_ascii_digit(), "")
    }

    /// How alike two names are, from 0 to 5. The numbers count most, and then the words.
    pub(super) fn likeness(&self, other: &Name<'_>) -> f64 {
        2.0 * f64::from(self.layer() == other.layer())
            + f64::from(self.numbers.last() == other.numbers.last())
            + f64::from(self.text == other.text)
            + self.likeness_of_words(other)
    }

    /// From 0 to 1.
    pub(super) fn likeness_of_words(&self, other: &Name<'_>) -> f64 {
        let words = |name: &str| name.to_lowercase().replace(['.', '_'], " ");
        strsim::sorensen_dice(&words(self.text), &words(other.text))
    }

    /// How many parts two names start with in common.
    pub(super) fn common_parts(&self, other: &Name<'_>) -> usize {
        self.text.split('.').zip(other.text.split('.')).take_while(|(x, y)| x == y).count()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn digits_in_a_word_count_only_where_they_number_layers() {
        let names = ["t5.layer1.0.conv1.weight", "t5.layer2.10.conv2.weight"];
        let name = Name::parse(names[1], &counted_words(names.into_iter()));
        assert_eq!(name.outline, ["t5.layer", ".", ".conv2.weight"]);
        assert_eq!(name.numbers, ["2", "10"]);
        assert_eq!(name.scopes(), ["t5.layer2", "t5.layer2.10"]);
    }
}

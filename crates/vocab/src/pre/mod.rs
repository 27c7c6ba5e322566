//! A byte-level BPE's pre-tokenizer: from its structure to llama.cpp's name, and back.

mod table;

use serde_json::{Value, json};

/// One of the `tokenizers` package's pre-tokenizers.
#[derive(Clone, Copy, Debug)]
enum Step {
    /// Sets each match of a regex apart.
    Split(&'static str),
    /// Begins a piece at each match of a regex.
    Lead(&'static str),
    /// Sets each digit apart.
    Digit,
    /// Sets each run of digits apart.
    Digits,
    /// Sets each run of punctuation apart.
    Punctuation,
    /// Spells the text in GPT-2's alphabet of bytes.
    Bytes,
    /// Splits as GPT-2 does, then as `Bytes`.
    WordsAsBytes,
}

impl Step {
    fn to_json(self) -> Value {
        match self {
            Self::Split(regex) => split(regex),
            Self::Lead(regex) => {
                let mut step = split(regex);
                step["behavior"] = "MergedWithNext".into();
                step
            }
            Self::Digit | Self::Digits => {
                json!({"type": "Digits", "individual_digits": matches!(self, Self::Digit)})
            }
            Self::Punctuation => json!({"type": "Punctuation", "behavior": "Contiguous"}),
            Self::Bytes | Self::WordsAsBytes => byte_level(matches!(self, Self::WordsAsBytes)),
        }
    }
}

fn split(regex: &str) -> Value {
    json!({"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated", "invert": false})
}

/// `ByteLevel`, which serves as a pre-tokenizer and as a decoder.
pub(crate) fn byte_level(use_regex: bool) -> Value {
    json!({
        "type": "ByteLevel",
        "add_prefix_space": false,
        "trim_offsets": true,
        "use_regex": use_regex,
    })
}

/// What a step does, however it was written.
#[derive(Debug, PartialEq)]
enum Effect {
    Isolate(String),
    Lead(String),
    Punctuation,
    Bytes,
}

/// The effects of `steps`, or `None` if one of them has no counterpart in llama.cpp.
fn effects(steps: &[&Value]) -> Option<Vec<Effect>> {
    let isolate = |regex: &str| Effect::Isolate(regex.replace('\r', r"\r").replace('\n', r"\n"));
    let mut effects = Vec::new();
    for step in steps {
        match step["type"].as_str()? {
            "Split" if step["behavior"] == "MergedWithNext" && step["invert"] != true => {
                effects.push(Effect::Lead(step["pattern"]["Regex"].as_str()?.to_owned()));
            }
            "Split" => {
                // Keeping only the matches is the same as setting them apart when they cover the
                // text, as those of each known regex that works alone and ends this way do.
                let regex = step["pattern"]["Regex"].as_str()?;
                let covers = steps.len() == 2 && regex.ends_with(r"|\s+");
                let keeps_matches = step["behavior"] == "Removed" && step["invert"] == true;
                if !(step["behavior"] == "Isolated" || keeps_matches && covers) {
                    return None;
                }
                effects.push(isolate(regex));
            }
            "Digits" if step["individual_digits"] == true => effects.push(isolate(r"\p{N}")),
            "Digits" => effects.push(isolate(r"\p{N}+")),
            "Punctuation" if step["behavior"] == "Contiguous" => effects.push(Effect::Punctuation),
            // After another step, the space would go before every word.
            "ByteLevel" if step["add_prefix_space"] == true && !effects.is_empty() => return None,
            "ByteLevel" => {
                if step["use_regex"] != false {
                    effects.push(isolate(table::GPT2));
                }
                effects.push(Effect::Bytes);
            }
            _ => return None,
        }
    }
    Some(effects)
}

/// A pre-tokenizer that llama.cpp knows.
#[derive(Debug)]
pub(crate) struct Pre {
    /// llama.cpp's names for it, with spaces between. The first is the one written.
    names: &'static str,
    steps: &'static [Step],
    /// Whether a word that is a token is taken whole, without merging.
    pub(crate) ignore_merges: bool,
    /// Whether text gets a BOS token, in a file that does not say.
    pub(crate) add_bos: bool,
    /// Whether text is normalised to NFC, in a file that does not say.
    pub(crate) nfc: bool,
    /// Whether llama.cpp leaves digits together that the steps set apart. That changes nothing
    /// unless some token has a digit beside another character.
    pub(crate) joins_digits: bool,
}

impl Pre {
    const fn new(names: &'static str, steps: &'static [Step]) -> Self {
        Self { names, steps, ignore_merges: false, add_bos: false, nfc: false, joins_digits: false }
    }

    const fn ignoring_merges(self) -> Self {
        Self { ignore_merges: true, ..self }
    }

    const fn adding_bos(self) -> Self {
        Self { add_bos: true, ..self }
    }

    const fn with_nfc(self) -> Self {
        Self { nfc: true, ..self }
    }

    const fn joining_digits(self) -> Self {
        Self { joins_digits: true, ..self }
    }

    pub(crate) fn tekken() -> &'static Self {
        &table::TEKKEN_ROW
    }

    pub(crate) fn named(name: &str) -> Option<&'static Self> {
        table::KNOWN.iter().find(|pre| pre.names.split(' ').any(|known| known == name))
    }

    /// The one that splits as `steps` do; one that agrees on `ignore_merges` too, if there is one.
    pub(crate) fn identify(steps: &[&Value], ignore_merges: bool) -> Option<&'static Self> {
        let wanted = effects(steps)?;
        let splits_alike = |pre: &&Self| {
            effects(&pre.steps().iter().collect::<Vec<_>>()).as_ref() == Some(&wanted)
        };
        table::KNOWN
            .iter()
            .filter(splits_alike)
            .min_by_key(|pre| pre.ignore_merges != ignore_merges)
    }

    /// The one that does as tiktoken does with this regex.
    pub(crate) fn splitting_by(regex: &str) -> Option<&'static Self> {
        Self::identify(&[&split(regex), &byte_level(false)], true)
    }

    pub(crate) fn splits_as_llama3(&self) -> bool {
        matches!(self.steps, [Step::Split(table::LLAMA3), Step::Bytes])
    }

    pub(crate) fn name(&self) -> &'static str {
        self.names.split(' ').next().unwrap_or_default()
    }

    /// The steps, as `tokenizer.json` has them.
    pub(crate) fn steps(&self) -> Vec<Value> {
        self.steps.iter().map(|step| step.to_json()).collect()
    }
}

//! Today's date in a prompt, as in Llama 3.2's and Granite's.
//!
//! While a template is probed, its `strftime_now` gives a placeholder for each field: a character of
//! private use. The Go template fills those in from Ollama's `currentDate`, which is `YYYY-MM-DD`.

/// A part of a date.
pub(super) struct Field {
    /// Its letter in `strftime`.
    letter: char,
    pub(super) placeholder: char,
    /// Its value on the day that the checks pretend it is.
    example: &'static str,
    /// The Go action that writes it.
    pub(super) action: &'static str,
}

pub(super) const FIELDS: [Field; 5] = [
    Field {
        letter: 'Y',
        placeholder: '\u{10ff00}',
        example: "2031",
        action: "{{ slice (currentDate) 0 4 }}",
    },
    Field {
        letter: 'm',
        placeholder: '\u{10ff01}',
        example: "09",
        action: "{{ slice (currentDate) 5 7 }}",
    },
    Field {
        letter: 'd',
        placeholder: '\u{10ff02}',
        example: "04",
        action: "{{ slice (currentDate) 8 10 }}",
    },
    Field {
        letter: 'b',
        placeholder: '\u{10ff03}',
        example: "Sep",
        action: "{{ template \"short month\" (slice (currentDate) 5 7) }}",
    },
    Field {
        letter: 'B',
        placeholder: '\u{10ff04}',
        example: "September",
        action: "{{ template \"month\" (slice (currentDate) 5 7) }}",
    },
];

/// Stands for a field that Ollama cannot give. A template may compute one and never write it.
pub(super) const UNKNOWN_FIELD: char = '\u{10ff05}';

/// `pattern`, which is `strftime`'s, with placeholders for its fields.
pub(super) fn with_placeholders(pattern: &str) -> String {
    let (mut text, mut characters) = (String::new(), pattern.chars());
    while let Some(character) = characters.next() {
        if character != '%' {
            text.push(character);
            continue;
        }
        let letter = characters.next();
        let field = FIELDS.iter().find(|field| Some(field.letter) == letter);
        text.push(field.map_or(UNKNOWN_FIELD, |field| field.placeholder));
    }
    text
}

/// `text` with the checks' date for its placeholders.
pub(super) fn with_example(text: &str) -> String {
    let mut text = text.to_owned();
    for field in &FIELDS {
        text = text.replace(field.placeholder, field.example);
    }
    text
}

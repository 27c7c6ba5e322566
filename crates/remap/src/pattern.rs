//! Name patterns: whole names with captures, which can be matched and filled in.

use tensorferry_store::{Error, Limit, Limits, Result};

use crate::small_map::SmallMap;

/// Bounds the recursion of matching.
const MAX_PARTS: usize = 64;

/// What each capture stood for. The stars are called `*1`, `*2` and so on.
pub(crate) type Bindings = SmallMap<String, String>;

/// Roughly the memory that a copy of `bindings` takes.
pub(crate) fn size_of_bindings(bindings: &Bindings) -> usize {
    64 + bindings.keys().chain(bindings.values()).map(|text| 48 + text.len()).sum::<usize>()
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Kind {
    /// `{name}`: some text without a dot.
    Segment,
    /// `{name:#}`.
    Digits,
    /// `*` and `{name:*}`: any text, or none.
    Any,
    /// `{name:a|b}`.
    OneOf(Vec<String>),
}

#[derive(Clone, Debug)]
enum Part {
    Literal(String),
    /// `{:a|b}`: any is accepted, and the first is written.
    Spellings(Vec<String>),
    Capture(String, Kind),
}

#[derive(Clone, Debug)]
pub(crate) struct Pattern(Vec<Part>);

/// The pattern that matches exactly `name`.
pub fn escape(name: &str) -> String {
    let mut pattern = String::with_capacity(name.len());
    for c in name.chars() {
        pattern.extend(matches!(c, '{' | '}' | '*' | '\\' | '$').then_some('\\'));
        pattern.push(c);
    }
    pattern
}

impl Pattern {
    pub(crate) fn parse(text: &str) -> Result<Self> {
        let wrong = |problem: &str| {
            Error::invalid(format!("the pattern `{text}` {problem}")).with_help(
                r"a pattern has text, `*`, `{name}`, `{name:a|b}`, `{name:#}` and `{name:*}`; `\` escapes",
            )
        };
        let (mut parts, mut chars, mut stars) = (Vec::new(), text.chars(), 0);
        while let Some(c) = chars.next() {
            let literal = match c {
                '*' => {
                    stars += 1;
                    parts.push(Part::Capture(format!("*{stars}"), Kind::Any));
                    continue;
                }
                '{' => {
                    let (inside, rest) = chars
                        .as_str()
                        .split_once('}')
                        .ok_or_else(|| wrong("has an unclosed `{`"))?;
                    parts
                        .push(capture(inside).ok_or_else(|| {
                            wrong(&format!("has the bad capture `{{{inside}}}`"))
                        })?);
                    chars = rest.chars();
                    continue;
                }
                '}' => return Err(wrong("has a `}` without a `{`")),
                '\\' => chars.next().ok_or_else(|| wrong(r"ends in `\`"))?,
                _ => c,
            };
            match parts.last_mut() {
                Some(Part::Literal(text)) => text.push(literal),
                _ => parts.push(Part::Literal(literal.into())),
            }
        }
        if parts.len() > MAX_PARTS {
            return Err(wrong("has too many captures"));
        }
        Ok(Self(parts))
    }

    pub(crate) fn captures(&self) -> impl Iterator<Item = (&str, &Kind)> {
        self.0.iter().filter_map(|part| match part {
            Part::Capture(name, kind) => Some((name.as_str(), kind)),
            _ => None,
        })
    }

    pub(crate) fn has_capture(&self, name: &str) -> bool {
        self.captures().any(|(capture, _)| capture == name)
    }

    /// Gives each plain `{name}` the kind that `kind_of` knows for it.
    pub(crate) fn constrain(&mut self, kind_of: impl Fn(&str) -> Option<Kind>) {
        for part in &mut self.0 {
            if let Part::Capture(name, kind @ Kind::Segment) = part {
                *kind = kind_of(name).unwrap_or(Kind::Segment);
            }
        }
    }

    /// Matches the whole of `name`. Where there is a choice, earlier captures take as little as they can.
    pub(crate) fn matches(&self, name: &str, limits: &Limits) -> Result<Option<Bindings>> {
        if matches!(self.0.last(), Some(Part::Literal(end)) if !name.ends_with(end)) {
            return Ok(None);
        }
        let mut search = Search { bound: Vec::new(), steps: 0, limits };
        let found = search.run(&self.0, name)?;
        Ok(found.then(|| {
            search.bound.iter().map(|&(name, value)| (name.to_owned(), value.to_owned())).collect()
        }))
    }

    /// The name for `bindings`. A capture that they lack is shown as it was written.
    pub(crate) fn fill(&self, bindings: &Bindings) -> String {
        let piece = |part: &Part| match part {
            Part::Literal(text) => text.clone(),
            Part::Spellings(spellings) => spellings[0].clone(),
            Part::Capture(name, _) => bindings.get(name).cloned().unwrap_or_else(|| shown(name)),
        };
        self.0.iter().map(piece).collect()
    }
}

/// A capture's name as a pattern spells it.
pub(crate) fn shown(capture: &str) -> String {
    if capture.starts_with('*') { "*".to_owned() } else { format!("{{{capture}}}") }
}

fn capture(inside: &str) -> Option<Part> {
    let (name, kind) = match inside.split_once(':') {
        None => (inside, Kind::Segment),
        Some((name, "#")) => (name, Kind::Digits),
        Some((name, "*")) => (name, Kind::Any),
        Some((name, choices)) => {
            (name, Kind::OneOf(choices.split('|').map(str::to_owned).collect()))
        }
    };
    match kind {
        Kind::OneOf(spellings) if name.is_empty() => Some(Part::Spellings(spellings)),
        _ if name.is_empty() || !name.chars().all(|c| c.is_alphanumeric() || c == '_') => None,
        _ => Some(Part::Capture(name.to_owned(), kind)),
    }
}

struct Search<'a> {
    bound: Vec<(&'a str, &'a str)>,
    steps: u64,
    limits: &'a Limits,
}

impl<'a> Search<'a> {
    fn run(&mut self, parts: &'a [Part], text: &'a str) -> Result<bool> {
        let Some((part, rest)) = parts.split_first() else { return Ok(text.is_empty()) };
        let (name, choices) = match part {
            Part::Literal(literal) => (None, std::slice::from_ref(literal)),
            Part::Spellings(choices) => (None, choices.as_slice()),
            Part::Capture(name, Kind::OneOf(choices)) => (Some(name.as_str()), choices.as_slice()),
            Part::Capture(name, kind) => {
                let longest = match kind {
                    Kind::Any => None,
                    Kind::Digits => text.find(|c: char| !c.is_ascii_digit()),
                    _ => text.find('.'),
                };
                self.charge(if *kind == Kind::Any {
                    0
                } else {
                    longest.unwrap_or(text.len()) / 64
                })?;
                let shortest = usize::from(*kind != Kind::Any).max(if rest.is_empty() {
                    text.len()
                } else {
                    0
                });
                for len in (shortest..=longest.unwrap_or(text.len()))
                    .filter(|&len| text.is_char_boundary(len))
                {
                    if self.take(Some(name), text.split_at(len), rest)? {
                        return Ok(true);
                    }
                }
                return Ok(false);
            }
        };
        self.charge(choices.len() - 1)?;
        for choice in choices.iter().filter(|choice| text.starts_with(*choice)) {
            if self.take(name, text.split_at(choice.len()), rest)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn charge(&mut self, steps: usize) -> Result<()> {
        self.steps += steps as u64;
        if self.steps > self.limits.get(Limit::Expression) {
            self.limits.check(Limit::Expression, self.steps)?;
        }
        Ok(())
    }

    fn take(
        &mut self,
        name: Option<&'a str>,
        (value, after): (&'a str, &'a str),
        rest: &'a [Part],
    ) -> Result<bool> {
        self.charge(1)?;
        let Some(name) = name else { return self.run(rest, after) };
        if self.bound.iter().any(|&(known, earlier)| known == name && earlier != value) {
            return Ok(false);
        }
        self.bound.push((name, value));
        let found = self.run(rest, after)?;
        if !found {
            self.bound.pop();
        }
        Ok(found)
    }
}

#[cfg(test)]
mod tests {
    use tensorferry_store::ErrorKind;

    use super::*;

    fn rename(from: &str, to: &str, name: &str) -> Option<String> {
        let bindings = Pattern::parse(from).unwrap().matches(name, &Limits::default()).unwrap()?;
        Some(Pattern::parse(to).unwrap().fill(&bindings))
    }

    #[test]
    fn each_kind_of_capture_matches_what_it_says() {
        for (from, to, name, expected) in [
            ("module.*", "*", "module.a.b", Some("a.b")),
            ("a.{x}", "{x}", "a.b.c", None),
            ("l.{i:#}.w", "{i}", "l.12.w", Some("12")),
            ("l.{i:#}.w", "{i}", "l.x.w", None),
            ("{m:up|down}_proj", "ffn_{m}", "down_proj", Some("ffn_down")),
            ("{:net.|}{rest:*}", "{:x.|y.}{rest}", "é.b", Some("x.é.b")),
            ("{a}.{a}", "{a}", "p.q", None),
            ("*.ff.*", "*.feed.*", "off.ff.ff.0", Some("off.feed.ff.0")),
            ("weight", "w", "fc.weight", None),
            (&escape(r"a{*}\"), "b", r"a{*}\", Some("b")),
        ] {
            assert_eq!(rename(from, to, name).as_deref(), expected, "{from} on {name}");
        }
    }

    #[test]
    fn runaway_backtracking_meets_the_limit() {
        let pattern = Pattern::parse(&format!("{}b*", "*a".repeat(20))).unwrap();
        assert_eq!(
            pattern.matches(&"a".repeat(80), &Limits::default()).unwrap_err().kind(),
            ErrorKind::Limit
        );
    }
}

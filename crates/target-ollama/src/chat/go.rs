//! Writing a format as a Go template.
//!
//! All of the model's text goes into string literals of printable ASCII. So none of it can open an
//! action, close the Modelfile's quotes, or be dropped by its parser.

use super::format::{Content, Format, Joint, Place};
use super::{PARAGRAPH, date};

/// Names the message's place and the one before it. Any other role, such as a tool's, is the user's.
const LOOP: &str = r#"{{- $last := "start" }}{{ $system := "" }}
{{- range $i, $_ := .Messages }}
  {{- $role := "user" }}
  {{- if eq .Role "assistant" }}{{ $role = "assistant" }}
  {{- else if and (eq .Role "system") $i }}{{ $role = "later system" }}
  {{- else if eq .Role "system" }}{{ $role = "system" }}{{ $system = .Content }}
  {{- end }}
  {{- $turn := print $last ", " $role }}{{ $last = $role }}
"#;

/// Ollama's templates have no function to trim, nor any arithmetic: `len (slice . 1)` is the index of
/// the last byte. Each is after those that call it.
const TRIMMERS: [(&str, &str); 3] = [
    (
        "trim",
        r#"{{ if . }}{{ if eq (index . 0) 9 10 11 12 13 32 }}{{ template "trim" (slice . 1) }}{{ else }}{{ template "trim end" . }}{{ end }}{{ end }}"#,
    ),
    (
        "trim start",
        r#"{{ if . }}{{ if eq (index . 0) 9 10 11 12 13 32 }}{{ template "trim start" (slice . 1) }}{{ else }}{{ . }}{{ end }}{{ end }}"#,
    ),
    (
        "trim end",
        r#"{{ if . }}{{ $n := len (slice . 1) }}{{ if eq (index . $n) 9 10 11 12 13 32 }}{{ template "trim end" (slice . 0 $n) }}{{ else }}{{ . }}{{ end }}{{ end }}"#,
    ),
];

const MONTHS: &str =
    "January February March April May June July August September October November December";

impl Format {
    /// The template for a Modelfile.
    pub(crate) fn to_go(&self) -> String {
        let (mut turns, mut ends) = (Cases::default(), Cases::default());
        for ((from, to), joint) in &self.joints {
            if *to == Place::End {
                ends.add(name(*from), actions(&joint.text));
            } else {
                turns.add(&format!("{}, {}", name(*from), name(*to)), self.message(*to, joint));
            }
        }
        let mut template = LOOP.to_owned();
        template += &turns.branches("  ", "$turn");
        template += "  {{- else }}";
        template += &actions(PARAGRAPH);
        template += "{{ .Content }}\n  {{- end }}\n{{- end }}\n";
        // A last message of the assistant's has no case, and so is left open for the model.
        template += &ends.branches("", "$last");
        template += "{{- end }}";

        let trimmers = TRIMMERS.map(|(name, body)| (name, body.to_owned()));
        let months = [("month", month_names(usize::MAX)), ("short month", month_names(3))];
        for (name, body) in trimmers.into_iter().chain(months) {
            if template.contains(&format!("template \"{name}\"")) {
                template += &format!("\n{{{{- define \"{name}\" }}}}{body}{{{{ end }}}}");
            }
        }
        template
    }

    /// The actions that write one message.
    fn message(&self, place: Place, joint: &Joint) -> String {
        let mut written = actions(&joint.text);
        if let Some(between) = self.after_moved_system.as_ref().filter(|_| place == Place::User) {
            written += "{{ if and $system (eq (len (slice $.Messages $i)) 1) }}{{ $system }}";
            written += &actions(between);
            written += "{{ end }}";
        }
        written += match joint.content {
            Content::Whole => "{{ .Content }}",
            Content::Trimmed => r#"{{ template "trim" .Content }}"#,
            Content::TrimmedAtStart => r#"{{ template "trim start" .Content }}"#,
            Content::TrimmedAtEnd => r#"{{ template "trim end" .Content }}"#,
            Content::Nothing => "",
        };
        written
    }
}

/// The branches of one `if`: the values for which each is taken, and its actions.
#[derive(Default)]
struct Cases(Vec<(Vec<String>, String)>);

impl Cases {
    fn add(&mut self, value: &str, actions: String) {
        match self.0.iter_mut().find(|(_, known)| *known == actions) {
            Some((values, _)) => values.push(literal(value)),
            None => self.0.push((vec![literal(value)], actions)),
        }
    }

    /// A line for each, without the `end`.
    fn branches(&self, indent: &str, variable: &str) -> String {
        let mut lines = String::new();
        for (values, actions) in &self.0 {
            let keyword = if lines.is_empty() { "if" } else { "else if" };
            let values = values.join(" ");
            lines += &format!("{indent}{{{{- {keyword} eq {variable} {values} }}}}{actions}\n");
        }
        lines
    }
}

fn name(place: Place) -> &'static str {
    match place {
        Place::Start => "start",
        Place::System => "system",
        Place::User => "user",
        Place::Assistant => "assistant",
        Place::LaterSystem => "later system",
        Place::End => "end",
    }
}

/// The actions that write `text`, with today's date for its placeholders.
fn actions(text: &str) -> String {
    let field_for = |it: char| date::FIELDS.iter().find(|field| field.placeholder == it);
    let mut actions = String::new();
    for piece in text.split_inclusive(|it| field_for(it).is_some()) {
        let field = piece.chars().next_back().and_then(field_for);
        let plain = piece.trim_end_matches(|it| field_for(it).is_some());
        if !plain.is_empty() {
            actions += &format!("{{{{ {} }}}}", literal(plain));
        }
        actions += field.map_or("", |field| field.action);
    }
    actions
}

/// `text` as a string of Go's.
fn literal(text: &str) -> String {
    let mut literal = String::from('"');
    for character in text.chars() {
        match character {
            '\n' => literal += "\\n",
            '\\' => literal += "\\\\",
            // As `\"`, one at the end would stand beside the closing quote.
            '"' => literal += "\\x22",
            ' '..='~' => literal.push(character),
            '\0'..='\u{ffff}' => literal += &format!("\\u{:04x}", u32::from(character)),
            _ => literal += &format!("\\U{:08x}", u32::from(character)),
        }
    }
    literal + "\""
}

/// The body of a template that takes a month's two digits, and writes this many letters of its name.
fn month_names(letters: usize) -> String {
    let mut body = String::new();
    for (number, month) in (1..).zip(MONTHS.split(' ')) {
        let name = String::from_iter(month.chars().take(letters));
        body += &format!("{{{{ if eq . \"{number:02}\" }}}}{name}{{{{ end }}}}");
    }
    body
}

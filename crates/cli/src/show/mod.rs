//! Printing for people. Results are returned as text; notices and errors go to standard error at once.

mod convert;
mod diff;
mod inspect;
mod recipes;
mod table;
mod verify;

use std::io::Write as _;

use console::style;
pub(crate) use convert::{plan, summary};
pub(crate) use diff::diff;
pub(crate) use inspect::{inspection, whole_value};
pub(crate) use recipes::{recipe, recipes};
use tensorferry::store::text::{count, printable_json};
use tensorferry::{Error, Inference, Notice, NoticeKind, Result};
pub(crate) use verify::verdict;

use crate::Spelling;

fn tell(line: std::fmt::Arguments<'_>) {
    // With standard error closed, there is nobody left to tell.
    let _ = writeln!(std::io::stderr(), "{line}");
}

pub(crate) fn error(error: &Error) {
    tell(format_args!("{} {error}", style("error:").for_stderr().red().bold()));
}

pub(crate) fn error_as_json(error: &Error) {
    let json = serde_json::json!({ "error": {
        "kind": error.kind().name(),
        "message": error.message(),
        "file": error.file(),
        "tensor": error.tensor(),
        "help": error.help(),
    }});
    tell(format_args!("{}", printable_json(&json.to_string())));
}

pub(crate) fn notices<'a>(notices: impl IntoIterator<Item = &'a Notice>) {
    for notice in notices {
        let label = if notice.kind == NoticeKind::Note {
            style("note:").cyan()
        } else {
            style("warning:").yellow()
        };
        let message = Spelling::Flags.text(&notice.to_string());
        tell(format_args!("{} {message}", label.for_stderr().bold()));
    }
}

pub(crate) fn shortfall(inference: &Inference) {
    for (names, what) in [
        (&inference.unexplained, "does not make"),
        (&inference.inexact, "does not exactly reproduce"),
    ] {
        if !names.is_empty() {
            notices([&Notice::warning(format!(
                "the recipe {what} {}; its comments list them",
                count(names.len(), "tensor")
            ))
            .with_code("inference-incomplete")]);
        }
    }
}

pub(crate) fn json(report: &impl serde::Serialize) -> Result<String> {
    let text =
        serde_json::to_string_pretty(report).map_err(|error| Error::invalid(error.to_string()))?;
    Ok(format!("{}\n", printable_json(&text)))
}

/// `1.07B`, as model cards count parameters.
fn parameters(number: u64) -> String {
    let unit = [(1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "K")]
        .into_iter()
        .find(|(size, _)| number as f64 >= *size);
    unit.map_or_else(
        || number.to_string(),
        |(size, suffix)| format!("{:.2}{suffix}", number as f64 / size),
    )
}

/// Four significant digits.
fn figure(value: f64) -> String {
    match value.abs() {
        0.0 => "0".to_owned(),
        size if (1e-2..1e4).contains(&size) => {
            format!("{value:.*}", (3.0 - size.log10().floor()) as usize)
        }
        _ => format!("{value:.3e}"),
    }
}

/// Folds rows over layers, and gives each folded name with the rows that it stands for.
fn folded<'a, T, K: std::hash::Hash + Eq>(
    rows: &'a [T],
    key: impl Fn(&'a T) -> (&'a str, K),
) -> Vec<(String, Vec<&'a T>)> {
    let folded = tensorferry::store::text::fold_places(rows.iter().map(key));
    let members = |places: Vec<usize>| places.into_iter().map(|place| &rows[place]).collect();
    folded.into_iter().map(|(name, places)| (name, members(places))).collect()
}

/// The parts of a name, with its numbers blanked.
fn unnumbered(name: &str) -> Vec<&str> {
    name.split('.').map(|part| if part.parse::<u32>().is_ok() { "" } else { part }).collect()
}

fn fold_names<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    tensorferry::store::text::folded_list(names)
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_figure_whose_logarithm_rounds_up_is_shown() {
        assert_eq!(super::figure(1e4f64.next_down()), "10000");
    }
}

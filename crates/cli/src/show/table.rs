//! Aligned columns that fit the terminal, and that no name from a file can break out of.

use std::fmt;

use console::{Alignment, Term, measure_text_width, pad_str, style};
use tensorferry::store::text::printable;

const INDENT: &str = "  ";
/// No column of piped output is padded beyond this, or one long name would lengthen every row.
const WIDEST: usize = 200;

pub(super) struct Table {
    title: String,
    /// `l` or `r` for each column.
    alignments: &'static str,
    rows: Vec<Vec<String>>,
}

impl Table {
    pub(super) fn new(title: impl Into<String>, alignments: &'static str) -> Self {
        Self { title: title.into(), alignments, rows: Vec::new() }
    }

    pub(super) fn row(&mut self, cells: impl IntoIterator<Item = String>) {
        self.rows.push(cells.into_iter().map(|cell| printable(&cell).into_owned()).collect());
    }

    /// The width that each column would like.
    fn widths(&self) -> Vec<usize> {
        let widest = |column: usize| {
            self.rows
                .iter()
                .filter_map(|row| row.get(column))
                .map(|cell| measure_text_width(cell))
                .max()
        };
        (0..self.alignments.len()).map_while(widest).map(|width| width.min(WIDEST)).collect()
    }

    fn aligned(&self, row: &[String], widths: &[usize], first: usize) -> String {
        let cells = row.iter().zip(widths).zip(self.alignments.chars()).skip(first).map(
            |((cell, &width), alignment)| {
                pad_str(
                    cell,
                    width,
                    if alignment == 'r' { Alignment::Right } else { Alignment::Left },
                    None,
                )
            },
        );
        cells.collect::<Vec<_>>().join(INDENT).trim_end().to_owned()
    }
}

/// Nothing, if there are no rows. A table that is wider than the terminal gets each row's first cell on a line
/// of its own, and the rest below it, so that no name is cut.
impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.rows.is_empty() && !self.title.is_empty() {
            writeln!(f, "\n{}", style(printable(&self.title)).bold())?;
        }
        let room = Term::stdout().size_checked().map_or(usize::MAX, |(_, columns)| columns.into());
        let widths = self.widths();
        let fits = |widths: &[usize], indent: usize| {
            widths.iter().map(|width| INDENT.len() + width).sum::<usize>() + indent <= room
        };
        for row in &self.rows {
            if fits(&widths, 0) {
                writeln!(f, "{INDENT}{}", self.aligned(row, &widths, 0))?;
                continue;
            }
            wrap(&row[0], room.saturating_sub(INDENT.len()))
                .iter()
                .try_for_each(|line| writeln!(f, "{INDENT}{line}"))?;
            let rest = self.aligned(row, &widths, 1);
            let lines = if fits(&widths[1..], 4) && !rest.is_empty() {
                vec![rest]
            } else {
                wrap(&rest, room.saturating_sub(INDENT.len() + 4))
            };
            lines.iter().try_for_each(|line| writeln!(f, "{INDENT}    {line}"))?;
        }
        Ok(())
    }
}

fn wrap(text: &str, width: usize) -> Vec<String> {
    let mut lines: Vec<String> = Vec::new();
    for word in text.split(' ').filter(|word| !word.is_empty()) {
        match lines.last_mut() {
            Some(line) if measure_text_width(line) + 1 + measure_text_width(word) <= width => {
                *line += &format!(" {word}")
            }
            _ => lines.push(word.to_owned()),
        }
    }
    lines
}

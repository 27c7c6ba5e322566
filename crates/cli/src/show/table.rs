//! Aligned columns that fit the terminal, and that no name from a file can break out of.

use std::fmt;

use console::{Alignment, Term, measure_text_width, pad_str, style};
use tensorferry::store::text::printable;

const INDENT: &str = "  ";
/// The further indent of the rest of a row, when it goes below the first cell.
const BELOW: &str = "    ";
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
        let mut widths = vec![0; self.rows.iter().map(Vec::len).max().unwrap_or(0)];
        for row in &self.rows {
            for (width, cell) in widths.iter_mut().zip(row) {
                *width = measure_text_width(cell).clamp(*width, WIDEST);
            }
        }
        widths
    }

    /// The cells from the column `first` on. A column that is empty in every row takes no room.
    fn aligned(&self, row: &[String], widths: &[usize], first: usize) -> String {
        let mut cells = Vec::new();
        for ((cell, &width), side) in
            row.iter().zip(widths).zip(self.alignments.chars()).skip(first)
        {
            let alignment = if side == 'r' { Alignment::Right } else { Alignment::Left };
            if width > 0 {
                cells.push(pad_str(cell, width, alignment, None));
            }
        }
        cells.join(INDENT).trim_end().to_owned()
    }
}

/// Nothing, if there are no rows. A table that is wider than the terminal gets each row's first
/// cell on a line of its own, and the rest below it, so that no name is cut.
impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.rows.is_empty() && !self.title.is_empty() {
            writeln!(f, "\n{}", style(printable(&self.title)).bold())?;
        }
        let room = match Term::stdout().size_checked() {
            Some((_, columns)) => usize::from(columns),
            None => usize::MAX,
        };
        let widths = self.widths();
        let span =
            |widths: &[usize]| widths.iter().map(|width| INDENT.len() + width).sum::<usize>();
        for row in &self.rows {
            if span(&widths) <= room {
                writeln!(f, "{INDENT}{}", self.aligned(row, &widths, 0))?;
                continue;
            }
            for line in wrap(&row[0], room.saturating_sub(INDENT.len())) {
                writeln!(f, "{INDENT}{line}")?;
            }
            let rest = self.aligned(row, &widths, 1);
            if BELOW.len() + span(&widths[1..]) <= room && !rest.is_empty() {
                writeln!(f, "{INDENT}{BELOW}{rest}")?;
                continue;
            }
            for line in wrap(&rest, room.saturating_sub(INDENT.len() + BELOW.len())) {
                writeln!(f, "{INDENT}{BELOW}{line}")?;
            }
        }
        Ok(())
    }
}

fn wrap(text: &str, width: usize) -> Vec<String> {
    let mut lines: Vec<String> = Vec::new();
    for word in text.split(' ').filter(|word| !word.is_empty()) {
        match lines.last_mut() {
            Some(line) if measure_text_width(line) + 1 + measure_text_width(word) <= width => {
                line.push(' ');
                line.push_str(word);
            }
            _ => lines.push(word.to_owned()),
        }
    }
    lines
}

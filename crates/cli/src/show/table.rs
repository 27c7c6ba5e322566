//! Aligned columns that fit the terminal, and that no name from a file can break out of.

use std::fmt;

use console::{Alignment, Term, measure_text_width, pad_str, style};
use tensorferry::store::text::printable;

const INDENT: &str = "  ";
/// No column is squeezed below this.
const NARROWEST: usize = 12;
/// No column of piped output is padded beyond this, or one long name would lengthen every row.
const WIDEST: usize = 200;

pub(super) struct Table {
    title: String,
    /// `l` or `r` for each column.
    alignments: &'static str,
    rows: Vec<Vec<String>>,
    wraps: bool,
}

impl Table {
    pub(super) fn new(title: impl Into<String>, alignments: &'static str) -> Self {
        Self { title: title.into(), alignments, rows: Vec::new(), wraps: false }
    }

    /// Continues the last column on further lines, instead of shortening it.
    pub(super) fn wrapping(mut self) -> Self {
        self.wraps = true;
        self
    }

    pub(super) fn row(&mut self, cells: impl IntoIterator<Item = String>) {
        self.rows.push(cells.into_iter().map(|cell| printable(&cell).into_owned()).collect());
    }

    /// The widths of the columns, with the widest squeezed until all fit in the terminal, if there is one.
    fn widths(&self, terminal: Option<u16>) -> Vec<usize> {
        let widest = |column: usize| {
            self.rows.iter().filter_map(|row| row.get(column)).map(|cell| measure_text_width(cell)).max()
        };
        let mut widths: Vec<usize> = (0..self.alignments.len()).map_while(widest).collect();
        let Some(room) = terminal else { return widths.into_iter().map(|width| width.min(WIDEST)).collect() };
        let room = usize::from(room).saturating_sub(INDENT.len() * widths.len());
        widths.iter_mut().for_each(|width| *width = room.max(NARROWEST).min(*width));
        while widths.iter().sum::<usize>() > room
            && let Some(widest) = widths.iter_mut().max().filter(|width| **width > NARROWEST)
        {
            *widest -= 1;
        }
        widths
    }
}

/// Nothing, if there are no rows.
impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.rows.is_empty() && !self.title.is_empty() {
            writeln!(f, "\n{}", style(printable(&self.title)).bold())?;
        }
        let terminal = Term::stdout().size_checked().map(|(_, columns)| columns);
        let widths = self.widths(terminal);
        for row in &self.rows {
            let mut line = String::new();
            for (column, ((cell, &width), alignment)) in
                row.iter().zip(&widths).zip(self.alignments.chars()).enumerate()
            {
                line += INDENT;
                if terminal.is_some() && self.wraps && column + 1 == widths.len() {
                    line += &wrap(cell, width).join(&format!("\n{}", " ".repeat(measure_text_width(&line))));
                } else {
                    line += &pad_str(
                        &shorten(cell, if terminal.is_some() { width } else { usize::MAX }),
                        width,
                        if alignment == 'r' { Alignment::Right } else { Alignment::Left },
                        None,
                    );
                }
            }
            writeln!(f, "{}", line.trim_end())?;
        }
        Ok(())
    }
}

/// Cuts out the middle, because both ends of a name matter.
fn shorten(cell: &str, width: usize) -> String {
    if measure_text_width(cell) <= width {
        return cell.to_owned();
    }
    let start = console::truncate_str(cell, width / 3, "");
    let reversed: String = cell.chars().rev().collect();
    format!(
        "{start}…{}",
        console::truncate_str(&reversed, width - width / 3 - 1, "").chars().rev().collect::<String>()
    )
}

fn wrap(cell: &str, width: usize) -> Vec<String> {
    let mut lines: Vec<String> = Vec::new();
    for word in cell.split(' ') {
        match lines.last_mut() {
            Some(line) if measure_text_width(line) + 1 + measure_text_width(word) <= width => {
                *line += &format!(" {word}")
            }
            _ => lines.push(shorten(word, width)),
        }
    }
    lines
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_long_name_does_not_widen_every_piped_row() {
        let mut table = Table::new("", "ll");
        table.row(["a".repeat(5000), "f32".to_owned()]);
        assert_eq!(table.widths(None), [WIDEST, 3]);
    }
}

//! Everything that keeps a conversion from being complete, reported at once.

use std::fmt::Write as _;

use tensorferry_store::text::{closest, count, fold, printable};
use tensorferry_store::{Error, Notice, Result};

/// Rows shown of each kind, after folding.
const SHOWN: usize = 100;

#[derive(Default)]
pub(super) struct Gaps {
    /// Source tensors that no rule takes.
    pub(super) unused: Vec<String>,
    pub(super) missing: Vec<String>,
    /// With what is wrong.
    pub(super) misshapen: Vec<(String, String)>,
    /// Sources that are sound, but were to be joined with a missing or mis-shaped one.
    pub(super) stranded: Vec<String>,
    /// Outputs that the template does not have.
    pub(super) unwanted: Vec<String>,
    /// Outputs that a template passed over, which may be what a missing one was meant to be.
    pub(super) passed_over: Vec<String>,
}

impl Gaps {
    /// An error that lists them all, or warnings if only tolerated kinds are there.
    pub(super) fn into_warnings(
        self,
        input: &str,
        recipe: &str,
        allow_incomplete: bool,
    ) -> Result<Vec<Notice>> {
        let plain = |names: &[String]| fold(names.iter().map(|name| (name, String::new())));
        // Names that differ only in a layer's number fold into one row.
        let (unused, unwanted) = (plain(&self.unused), plain(&self.unwanted));
        let passed_over = plain(&self.passed_over);
        // A missing tensor is often there under a name that is nearly right.
        let candidates = || {
            unused
                .iter()
                .chain(&unwanted)
                .chain(&passed_over)
                .take(10 * SHOWN)
                .map(|row| row.0.as_str())
        };
        let mut missing = plain(&self.missing);
        for (name, hint, _) in missing.iter_mut().take(SHOWN) {
            *hint = closest(name, candidates())
                .map_or(String::new(), |near| format!("there is `{near}`"));
        }
        let misshapen = fold(self.misshapen);

        let describe = |(name, detail, _): &(String, String, usize)| match detail.as_str() {
            "" => printable(name).into_owned(),
            _ => printable(&format!("{name}: {detail}")).into_owned(),
        };
        let incomplete = !missing.is_empty() || !misshapen.is_empty();
        if unused.is_empty() && unwanted.is_empty() && (allow_incomplete || !incomplete) {
            let rows = missing
                .iter()
                .map(|row| ("missing", row))
                .chain(misshapen.iter().map(|row| ("mis-shaped", row)));
            let stranded = plain(&self.stranded);
            return Ok(rows
                .chain(stranded.iter().map(|row| ("what it joins is incomplete", row)))
                .map(|(kind, row)| {
                    Notice::warning(format!("left out, because {kind}: {}", describe(row)))
                        .with_code("incomplete")
                })
                .collect());
        }

        let mut message = format!("the tensors do not fit the recipe `{recipe}`");
        for (title, rows) in [
            ("missing", &missing),
            ("mis-shaped", &misshapen),
            ("used by no rule", &unused),
            ("not in the template", &unwanted),
        ] {
            if !rows.is_empty() {
                let _ = write!(
                    message,
                    "\n{} {title}:",
                    count(rows.iter().map(|row| row.2).sum(), "tensor")
                );
            }
            rows.iter().take(SHOWN).for_each(|row| message += &format!("\n  {}", describe(row)));
            if rows.len() > SHOWN {
                let _ = write!(message, "\n  and {} more", rows.len() - SHOWN);
            }
        }
        let mut helps = Vec::new();
        if incomplete && !allow_incomplete {
            helps.push("`options.allow_incomplete` goes on without missing and mis-shaped tensors");
        }
        if !unused.is_empty() || !unwanted.is_empty() {
            helps.push("`options.filter.rename` or `options.filter.exclude` a stray tensor, or give it a rule");
        }
        Err(Error::invalid(message).in_file(input).with_help(helps.join("; ")))
    }
}

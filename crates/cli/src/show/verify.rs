//! `verify`: the verdict, and then each fault or each type's error.

use tensorferry::Verdict;
use tensorferry::store::text::count;

use super::table::Table;
use super::{figure, folded};

/// Rows of faults; `--json` has them all.
const MOST_ROWS: usize = 30;

pub(crate) fn verdict(verdict: &Verdict) -> String {
    let tensors = count(verdict.types.iter().map(|it| it.tensors).sum(), "tensor");
    let settings = count(verdict.settings, "setting");
    let percent = |error: f64| format!("error up to {}%", figure(100.0 * error));
    if verdict.verified {
        let mut table = Table::new("Types", "lrl");
        for total in &verdict.types {
            let error = if total.largest_error == 0.0 {
                "exact".to_owned()
            } else {
                percent(total.largest_error)
            };
            table.row([total.name.clone(), count(total.tensors, "tensor"), error]);
        }
        return format!(
            "Verified: {tensors} within what their types explain, and {settings} the same\n{table}"
        );
    }

    let mut table = Table::new("Faults", "ll");
    let rows = folded(&verdict.faults, |fault| (&fault.name, &fault.cause));
    for (name, group) in rows.iter().take(MOST_ROWS) {
        let cause = &group[0].cause;
        let text = match group.iter().filter_map(|fault| fault.error).reduce(f64::max) {
            Some(error) => format!("{cause} ({})", percent(error)),
            None => cause.clone(),
        };
        table.row([format!("{name}:"), text]);
    }
    if rows.len() > MOST_ROWS {
        table.row([format!("and {} more, which --json lists", rows.len() - MOST_ROWS)]);
    }
    format!(
        "Not verified: {} in {tensors} and {settings}\n{table}",
        count(verdict.faults.len(), "fault")
    )
}

//! `diff`: the verdict, the causes, and then what has none.

use std::collections::HashSet;

use tensorferry::store::text::{count, fold, folded_list};
use tensorferry::{Diff, Finding, KeyDiff, TensorDiff};

use super::table::Table;
use super::{figure, folded, unnumbered};

/// Rows of figures; `--json` has them all.
const WORST: usize = 20;

pub(crate) fn diff(diff: &Diff) -> String {
    let differing: Vec<&TensorDiff> = diff.tensors.iter().filter(|tensor| !tensor.same).collect();
    let only_in_a = unexplained(&diff.only_in_a, diff.findings.iter().map(|finding| &finding.a));
    let only_in_b = unexplained(&diff.only_in_b, diff.findings.iter().map(|finding| &finding.b));
    let verdict = match (diff.same, diff.total_l2 == 0.0) {
        (true, true) => "The same",
        (true, false) => "The same within the tolerance",
        (false, _) => "Different",
    };
    let mut text = format!(
        "{verdict}: {} with one name, {} differing; {} found under other names; \
         {} only in A, {} only in B\n",
        count(diff.tensors.len(), "tensor"),
        differing.len(),
        diff.only_in_b.len() - only_in_b.len(),
        only_in_a.len(),
        only_in_b.len(),
    );
    if diff.elements_compared > 0 {
        let [total, average] = [diff.total_l2, diff.average_l2].map(figure);
        text += &format!("L2 distance of those with one name: total {total}, average {average}\n");
    }

    // Between two formats, one side's keys are mostly what the other cannot hold.
    let is_shared = |key: &&KeyDiff| key.a.is_some() && key.b.is_some();
    let lone = diff.metadata.len() - diff.metadata.iter().filter(is_shared).count();
    let hides_lone = lone > WORST;
    let metadata = diff.metadata.iter().filter(|key| !hides_lone || is_shared(key));
    for table in [
        findings(&diff.findings),
        names("Only in A", &only_in_a),
        names("Only in B", &only_in_b),
        figures(&differing),
        keys("Metadata", metadata),
        keys("Vocabulary", &diff.vocabulary),
    ] {
        text += &table.to_string();
    }
    if hides_lone {
        text += &format!("\n{} on one side only; --json lists them\n", count(lone, "metadata key"));
    }
    text
}

fn unexplained<'a>(
    names: &'a [String],
    explained: impl Iterator<Item = &'a String>,
) -> Vec<&'a String> {
    let explained: HashSet<&String> = explained.collect();
    names.iter().filter(|name| !explained.contains(name)).collect()
}

fn findings(findings: &[Finding]) -> Table {
    let mut table = Table::new("Explained", "ll");
    let rows = folded(findings, |finding| (&finding.b, (&finding.causes, unnumbered(&finding.a))));
    for (name, group) in rows {
        let mut words = group[0].causes.clone();
        let source = folded_list(group.iter().map(|finding| &finding.a));
        if source != name {
            words[0] += &format!(" from {source}");
        }
        let worst = group.iter().map(|finding| finding.relative_error).fold(0.0, f64::max);
        if worst > 0.0 {
            words.push(format!("error up to {}%", figure(100.0 * worst)));
        }
        table.row([format!("{} × {name}:", group.len()), words.join("; ")]);
    }
    table
}

fn names(title: &str, names: &[&String]) -> Table {
    let mut table = Table::new(title, "l");
    for (name, (), count) in fold(names.iter().map(|name| (name, ()))) {
        table.row([format!("{count} × {name}")]);
    }
    table
}

fn figures(differing: &[&TensorDiff]) -> Table {
    let mut table = Table::new("Differing, worst first", "lrrrl");
    if !differing.is_empty() {
        table.row(["", "L2", "largest", "cosine"].map(str::to_owned));
    }
    let cell = |text: Option<String>| text.unwrap_or_else(|| "-".to_owned());
    for tensor in differing.iter().take(WORST) {
        table.row([
            tensor.name.clone(),
            cell(tensor.l2.map(figure)),
            cell(tensor.max_error.map(figure)),
            cell(tensor.cosine.map(|cosine| format!("{cosine:.6}"))),
            remarks(tensor),
        ]);
    }
    if differing.len() > WORST {
        table.row([format!("and {} more, which --json lists", differing.len() - WORST)]);
    }
    table
}

/// The differences that the figures do not show.
fn remarks(tensor: &TensorDiff) -> String {
    let mut remarks = Vec::new();
    if tensor.shape_a != tensor.shape_b {
        remarks.push(format!("shape {:?} against {:?}", tensor.shape_a, tensor.shape_b));
    }
    if tensor.dtype_a != tensor.dtype_b {
        remarks.push(format!("{} against {}", tensor.dtype_a, tensor.dtype_b));
    }
    if tensor.non_finite_mismatches > 0 {
        let places = count(tensor.non_finite_mismatches as usize, "place");
        remarks.push(format!("NaN or Inf in {places}"));
    }
    remarks.join(", ")
}

fn keys<'a>(title: &str, keys: impl IntoIterator<Item = &'a KeyDiff>) -> Table {
    let mut table = Table::new(title, "lll");
    for KeyDiff { key, a, b, .. } in keys {
        let [a, b] = [a, b].map(|value| value.as_deref().unwrap_or("(absent)"));
        table.row([key.clone(), format!("A: {a}"), format!("B: {b}")]);
    }
    table
}

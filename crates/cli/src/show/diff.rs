//! `diff`.

use std::collections::HashSet;

use tensorferry::store::text::{count, fold};
use tensorferry::{Diff, KeyDiff, TensorDiff};

use super::table::Table;
use super::{figure, fold_names, folded, unnumbered};

/// Rows of figures; `--json` has them all.
const WORST: usize = 20;

pub(crate) fn diff(diff: &Diff) -> String {
    let differing: Vec<&TensorDiff> = diff.tensors.iter().filter(|tensor| !tensor.same).collect();
    let verdict = match (diff.same, diff.total_l2 == 0.0) {
        (true, true) => "The same",
        (true, false) => "The same within the tolerance",
        _ => "Different",
    };
    let (from_a, from_b): (HashSet<&str>, HashSet<&str>) =
        diff.findings.iter().map(|finding| (&*finding.a, &*finding.b)).unzip();
    let [only_in_a, only_in_b] =
        [(&diff.only_in_a, from_a), (&diff.only_in_b, from_b)].map(|(names, explained)| {
            names.iter().filter(|name| !explained.contains(name.as_str())).collect::<Vec<_>>()
        });
    let mut text = format!(
        "{verdict}: {} with one name, {} differing; {} found under other names; {} only in A, {} only in B\n",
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

    let mut findings = Table::new("Explained", "ll");
    for (name, group) in
        folded(&diff.findings, |finding| (&finding.b, (&finding.causes, unnumbered(&finding.a))))
    {
        let source = fold_names(group.iter().map(|finding| finding.a.as_str()));
        let worst = group.iter().map(|finding| finding.relative_error).fold(0.0, f64::max);
        let mut words = group[0].causes.clone();
        if source != name {
            words[0] += &format!(" from {source}");
        }
        words.extend((worst > 0.0).then(|| format!("error up to {}%", figure(100.0 * worst))));
        findings.row([format!("{} × {name}:", group.len()), words.join("; ")]);
    }
    text += &findings.to_string();

    for (title, names) in [("Only in A", only_in_a), ("Only in B", only_in_b)] {
        let mut table = Table::new(title, "l");
        fold(names.into_iter().map(|name| (name, ())))
            .into_iter()
            .for_each(|(name, (), count)| table.row([format!("{count} × {name}")]));
        text += &table.to_string();
    }
    // Between two formats, one side's keys are mostly what the other cannot hold.
    let (shared, lone): (Vec<&KeyDiff>, Vec<&KeyDiff>) =
        diff.metadata.iter().partition(|key| key.a.is_some() && key.b.is_some());
    let metadata = if lone.len() > WORST { shared } else { diff.metadata.iter().collect() };
    let rest = diff.metadata.len() - metadata.len();
    text += &format!("{}{}", figures(&differing), keys("Metadata", metadata));
    text += &keys("Vocabulary", diff.vocabulary.iter().collect()).to_string();
    if rest > 0 {
        text += &format!("\n{} on one side only; --json lists them\n", count(rest, "metadata key"));
    }
    text
}

fn figures(differing: &[&TensorDiff]) -> Table {
    let mut table = Table::new("Differing, worst first", "lrrrl");
    if !differing.is_empty() {
        table.row(["", "L2", "largest", "cosine"].map(str::to_owned));
    }
    for tensor in differing.iter().take(WORST) {
        let remarks = [
            (tensor.shape_a != tensor.shape_b)
                .then(|| format!("shape {:?} against {:?}", tensor.shape_a, tensor.shape_b)),
            (tensor.dtype_a != tensor.dtype_b)
                .then(|| format!("{} against {}", tensor.dtype_a, tensor.dtype_b)),
            (tensor.non_finite_mismatches > 0).then(|| {
                format!("NaN or Inf in {}", count(tensor.non_finite_mismatches as usize, "place"))
            }),
        ];
        let [l2, largest] =
            [tensor.l2, tensor.max_error].map(|value| value.map_or("-".to_owned(), figure));
        let cosine = tensor.cosine.map_or("-".to_owned(), |cosine| format!("{cosine:.6}"));
        table.row([
            tensor.name.clone(),
            l2,
            largest,
            cosine,
            remarks.into_iter().flatten().collect::<Vec<_>>().join(", "),
        ]);
    }
    if differing.len() > WORST {
        table.row([format!("and {} more, which --json lists", differing.len() - WORST)]);
    }
    table
}

fn keys(title: &str, keys: Vec<&KeyDiff>) -> Table {
    let mut table = Table::new(title, "lll");
    let side = |name: &str, value: &Option<String>| {
        format!("{name}: {}", value.as_deref().unwrap_or("(absent)"))
    };
    keys.into_iter()
        .for_each(|key| table.row([key.key.clone(), side("A", &key.a), side("B", &key.b)]));
    table
}

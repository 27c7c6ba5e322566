//! `convert`: the plan, and the line at the end.

use std::path::Path;
use std::time::Duration;

use tensorferry::store::text::{count, fold, printable, size};
use tensorferry::{Format, PlannedOutput, Report};

use super::table::Table;
use super::{figure, fold_names, folded, unnumbered};

pub(crate) fn plan(report: &Report) -> String {
    let mut text = format!(
        "{}: nothing is written\n",
        printable(&describe(report, &format!("Plan for {}", report.input)))
    );
    for output in &report.outputs {
        let mut table = Table::new(format!("{} ({})", output.path, output.format), "lllrl");
        let rows = folded(&output.tensors, |tensor| {
            let sources: Vec<_> = tensor.sources.iter().map(|source| unnumbered(source)).collect();
            (&tensor.name, (tensor.dtype, &tensor.shape, &tensor.steps, sources))
        });
        for (name, group) in rows {
            let (first, sources) = (
                group[0],
                fold_names(group.iter().flat_map(|tensor| &tensor.sources).map(String::as_str)),
            );
            let origin: Vec<&str> = [&sources]
                .into_iter()
                .chain(&first.steps)
                .map(String::as_str)
                .filter(|part| !part.is_empty())
                .collect();
            let bytes = size(first.bytes.saturating_mul(group.len() as u64));
            table.row([
                name,
                first.dtype.to_string(),
                format!("{:?}", first.shape),
                bytes,
                format!("<- {}", origin.join("; ")),
            ]);
        }
        text += &table.to_string();
    }
    let mut dropped = Table::new("Dropped by the recipe", "l");
    fold(report.dropped.iter().map(|name| (name, ())))
        .into_iter()
        .for_each(|(name, ..)| dropped.row([name]));
    text += &dropped.to_string();
    let mut files = Table::new("Files", "lrl");
    for file in &report.files {
        files.row(
            [file.path.clone(), size(file.bytes)]
                .into_iter()
                .chain(file.replaces.then(|| "exists, so it takes --force".to_owned())),
        );
    }
    format!("{text}{files}")
}

pub(crate) fn summary(report: &Report, output: &Path, took: Duration) -> String {
    let path = if let [only] = &report.files[..] {
        only.path.clone()
    } else {
        output.display().to_string()
    };
    let distance = report.distance.as_ref().map_or(String::new(), |distance| {
        format!(
            "; L2 distance to `{}`: total {}, average {}",
            distance.reference,
            figure(distance.total_l2),
            figure(distance.average_l2)
        )
    });
    format!(
        "{} in {:.2} s{distance}\n{}",
        printable(&describe(report, &format!("Wrote {path}"))),
        took.as_secs_f64(),
        versions(report),
    )
}

/// Whether the outputs are one model in several dtypes.
fn is_set(report: &Report) -> bool {
    let outputs = &report.outputs;
    outputs.len() > 1
        && outputs.iter().all(|it| it.values == outputs[0].values && it.format == Format::Gguf)
}

/// A row for each of those, or for the one that was measured.
fn versions(report: &Report) -> Table {
    let mut table = Table::new("Files", "lrrrr");
    let is_measured = report.outputs.iter().any(|output| output.divergence.is_some());
    if !is_set(report) && !is_measured {
        return table;
    }
    let headings = ["", "size", "bits per weight", "KL divergence", "same top token"];
    table
        .row(headings[..if is_measured { 5 } else { 3 }].iter().map(|&heading| heading.to_owned()));
    for output in &report.outputs {
        let bits = format!("{:.2}", output.bits_per_weight().unwrap_or(0.0));
        let mut row = vec![output.path.clone(), size(output.bytes), bits];
        if let Some(it) = &output.divergence {
            row.extend([
                format!("{:.5}", it.mean_kld),
                format!("{:.1}%", 100.0 * it.same_top_token),
            ]);
        }
        table.row(row);
    }
    table
}

fn describe(report: &Report, subject: &str) -> String {
    let recipe = report.recipe.as_ref().map_or(String::new(), |name| format!(", recipe {name}"));
    let files = if report.files.len() > 1 {
        format!(", {}", count(report.files.len(), "file"))
    } else {
        String::new()
    };
    let format = report.outputs.first().map_or("", |output| output.format.name());
    let mut precisions: Vec<String> = report.outputs.iter().filter_map(precision).collect();
    precisions.dedup();
    precisions.retain(|_| !(report.written && is_set(report)));
    format!(
        "{subject} ({format}{recipe}, {}{files}, {}{})",
        count(report.tensor_count(), "tensor"),
        size(report.bytes()),
        precisions.concat(),
    )
}

fn precision(output: &PlannedOutput) -> Option<String> {
    let (dtype, bits) = (output.dtype.as_ref()?, output.bits_per_weight()?);
    Some(format!(", {dtype} at {bits:.2} bits per weight"))
}

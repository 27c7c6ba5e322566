//! `inspect`.

use tensorferry::store::text::{count, printable, size};
use tensorferry::{Format, Inspection, Stats, TensorInfo};

use super::table::Table;
use super::{figure, folded, parameters};

pub(crate) fn inspection(inspection: &Inspection, with_stats: bool) -> String {
    let Inspection { path, variant, .. } = inspection;
    let format = inspection.format.map_or("", Format::name);
    let variant = if variant.is_empty() { String::new() } else { format!(" ({variant})") };
    let root = inspection.root.as_ref().map_or(String::new(), |root| format!(" under `{root}`"));
    let totals = format!(
        "{}{root}, {} parameters, {}",
        count(inspection.tensors.len(), "tensor"),
        parameters(inspection.parameters),
        size(inspection.bytes)
    );
    let mut text =
        format!("{}\n{}\n", printable(&format!("{path}: {format}{variant}")), printable(&totals));
    if let Some(checksums) = inspection.verified_checksums {
        let checked = if checksums == 0 {
            "the file has no checksums".to_owned()
        } else {
            format!("{} matched", count(checksums, "checksum"))
        };
        text += &format!("verified: every tensor was read, and {checked}\n");
    }

    let mut dtypes = Table::new("Dtypes", "lrrr");
    for total in &inspection.dtypes {
        dtypes.row([
            total.dtype.to_string(),
            count(total.tensors, "tensor"),
            parameters(total.parameters),
            size(total.bytes),
        ]);
    }
    let mut keys = Table::new("Keys (choose with --root)", "llr");
    for key in &inspection.keys {
        keys.row([
            key.path.clone(),
            key.summary.clone(),
            if key.tensors == 0 { String::new() } else { count(key.tensors, "tensor") },
        ]);
    }
    let mut callables = Table::new("Python callables that the pickle names (none was run)", "l");
    let ordinary: Vec<&str> = inspection
        .callables
        .iter()
        .filter(|callable| callable.ordinary)
        .map(|callable| &*callable.name)
        .collect();
    for callable in inspection.callables.iter().filter(|callable| !callable.ordinary) {
        callables.row([format!("! {} (no ordinary part of a checkpoint)", callable.name)]);
    }
    if !ordinary.is_empty() {
        callables.row([ordinary.join(", ")]);
    }
    let mut metadata = Table::new("Metadata", "lll");
    for (key, value) in inspection.metadata.iter() {
        let whole = value.to_string();
        let shown: String = whole.chars().take(72).collect();
        metadata.row([
            key.to_owned(),
            value.type_name().to_owned(),
            if shown.len() < whole.len() { shown + "…" } else { shown },
        ]);
    }
    format!("{text}{dtypes}{keys}{callables}{metadata}{}", tensors(&inspection.tensors, with_stats))
}

fn tensors(tensors: &[TensorInfo], with_stats: bool) -> Table {
    let mut table = Table::new("Tensors", if with_stats { "lllrrrrrrl" } else { "lllrl" });
    if with_stats && !tensors.is_empty() {
        table.row(["", "", "", "", "min", "max", "mean", "NaN", "Inf"].map(str::to_owned));
    }
    // A layer with NaN or Inf gets a row apart from the sound ones.
    let unsound = |tensor: &TensorInfo| tensor.stats.is_some_and(|stats| stats.nan + stats.inf > 0);
    for (name, group) in folded(tensors, |tensor| {
        (&tensor.name, (tensor.dtype, &tensor.shape, &tensor.unreadable, unsound(tensor)))
    }) {
        let first = group[0];
        let mut row = vec![
            name,
            first.dtype.to_string(),
            format!("{:?}", first.shape),
            size(first.bytes.saturating_mul(group.len() as u64)),
        ];
        if with_stats {
            let all = || group.iter().filter_map(|tensor| tensor.stats);
            let combine = |field: fn(Stats) -> Option<f64>, merge: fn(f64, f64) -> f64| {
                all().filter_map(field).reduce(merge)
            };
            let mean = combine(|stats| stats.mean, |a, b| a + b)
                .map(|sum| sum / all().filter_map(|stats| stats.mean).count() as f64);
            let figures =
                [combine(|stats| stats.min, f64::min), combine(|stats| stats.max, f64::max), mean];
            row.extend(figures.map(|value| value.map_or("-".to_owned(), figure)));
            row.extend(
                [all().map(|stats| stats.nan).sum::<u64>(), all().map(|stats| stats.inf).sum()]
                    .map(|total| total.to_string()),
            );
        }
        row.extend(first.unreadable.as_ref().map(|why| format!("unreadable: {why}")));
        table.row(row);
    }
    table
}

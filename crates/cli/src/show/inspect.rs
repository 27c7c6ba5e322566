//! `inspect`: the totals and a table for each part of a model, or one metadata value whole.

use tensorferry::store::text::{count, printable, size};
use tensorferry::store::{Callable, Outline};
use tensorferry::{AdapterInfo, DTypeTotal, Inspection, Metadata, Overview, Stats, TensorInfo};

use super::table::Table;
use super::{figure, folded, parameters};

/// The characters of a metadata value that its row shows.
const SHOWN: usize = 72;

pub(crate) fn inspection(inspection: &Inspection, with_stats: bool) -> String {
    let mut text = heading(inspection);
    if let Some(info) = &inspection.adapter {
        text += &adapter(info).to_string();
    }
    if let Some(overview) = &inspection.model {
        text += &model(overview).to_string();
    }
    for table in [
        dtypes(&inspection.dtypes),
        keys(&inspection.keys),
        callables(&inspection.callables),
        metadata(&inspection.metadata),
        tensors(&inspection.tensors, with_stats),
        first_values(&inspection.tensors),
    ] {
        text += &table.to_string();
    }
    text
}

fn heading(inspection: &Inspection) -> String {
    let mut file = format!("{}: ", inspection.path);
    if let Some(format) = inspection.format {
        file += format;
    }
    if !inspection.variant.is_empty() {
        file += &format!(" ({})", inspection.variant);
    }
    if let Some(family) = &inspection.family {
        file += &format!(", of the family {family}");
    }
    if let Some(scheme) = &inspection.quantisation {
        file += &format!(", quantised by {scheme}");
    }
    let mut totals = count(inspection.tensors.len(), "tensor");
    if let Some(root) = &inspection.root {
        totals += &format!(" under `{root}`");
    }
    totals += &format!(", {} parameters", parameters(inspection.parameters));
    totals += &format!(", {}", size(inspection.bytes));

    let mut text = format!("{}\n{}\n", printable(&file), printable(&totals));
    if let Some(checksums) = inspection.verified_checksums {
        let checked = match checksums {
            0 => "the file has no checksums".to_owned(),
            _ => format!("{} matched", count(checksums, "checksum")),
        };
        text += &format!("verified: every tensor below was read, and {checked}\n");
    }
    text
}

fn adapter(info: &AdapterInfo) -> Table {
    let mut table = Table::new("Adapter", "ll");
    match info.ranks[..] {
        [] => {}
        [rank] => table.row(["rank".to_owned(), rank.to_string()]),
        [least, .., most] => table.row(["rank".to_owned(), format!("{least} to {most}")]),
    }
    if let Some(alpha) = info.alpha {
        table.row(["alpha".to_owned(), alpha.to_string()]);
    }
    table.row(["base", info.base.as_deref().unwrap_or("not stated")].map(str::to_owned));
    table
}

fn model(overview: &Overview) -> Table {
    let mut table = Table::new("Model", "ll");
    let mut row = |label: &str, value: String| table.row([label.to_owned(), value]);
    match (&overview.architecture, &overview.class) {
        (Some(kind), Some(class)) => row("architecture", format!("{kind} ({class})")),
        (Some(name), None) | (None, Some(name)) => row("architecture", name.clone()),
        (None, None) => {}
    }
    if let Some(context) = overview.context {
        row("context", format!("{context} tokens"));
    }
    if let Some(tokenizer) = &overview.tokenizer {
        let template = if tokenizer.chat_template { "with a" } else { "no" };
        let tokens = count(tokenizer.tokens, "token");
        row("tokenizer", format!("{}, {tokens}, {template} chat template", tokenizer.kind));
    }
    if !overview.targets.is_empty() {
        row("converts --to", overview.targets.join(", "));
    }
    if overview.projector {
        row("projector", "for llama.cpp, with --mmproj".to_owned());
    }
    table
}

fn dtypes(totals: &[DTypeTotal]) -> Table {
    let mut table = Table::new("Dtypes", "lrrr");
    for total in totals {
        let tensors = count(total.tensors, "tensor");
        table.row([
            total.dtype.to_string(),
            tensors,
            parameters(total.parameters),
            size(total.bytes),
        ]);
    }
    table
}

fn keys(keys: &[Outline]) -> Table {
    let mut table = Table::new("Keys (choose with --root)", "llr");
    for key in keys {
        let tensors = if key.tensors == 0 { String::new() } else { count(key.tensors, "tensor") };
        table.row([key.path.clone(), key.summary.clone(), tensors]);
    }
    table
}

fn callables(callables: &[Callable]) -> Table {
    let mut table = Table::new("Python callables that the pickle names (none was run)", "l");
    let mut ordinary = Vec::new();
    for callable in callables {
        if callable.ordinary {
            ordinary.push(callable.name.as_str());
        } else {
            table.row([format!("! {} (no ordinary part of a checkpoint)", callable.name)]);
        }
    }
    if !ordinary.is_empty() {
        table.row([ordinary.join(", ")]);
    }
    table
}

fn metadata(metadata: &Metadata) -> Table {
    let mut table = Table::new("Metadata", "lll");
    for (key, value) in metadata {
        let mut shown = value.to_string();
        if let Some((end, _)) = shown.char_indices().nth(SHOWN) {
            shown.replace_range(end.., "…");
        }
        table.row([key.to_owned(), value.type_name().to_owned(), shown]);
    }
    table
}

fn tensors(tensors: &[TensorInfo], with_stats: bool) -> Table {
    let mut table = Table::new("Tensors", if with_stats { "lrllrrrrrrl" } else { "lrllrl" });
    if with_stats && !tensors.is_empty() {
        table.row(["", "", "", "", "", "min", "max", "mean", "NaN", "Inf"].map(str::to_owned));
    }
    // A layer with NaN or Inf gets a row apart from the sound ones.
    let unsound = |tensor: &TensorInfo| tensor.stats.is_some_and(|stats| stats.nan + stats.inf > 0);
    let rows = folded(tensors, |tensor| {
        (&tensor.name, (tensor.dtype, &tensor.shape, &tensor.unreadable, unsound(tensor)))
    });
    for (name, group) in rows {
        let first = group[0];
        let mut row = vec![
            name,
            if group.len() == 1 { String::new() } else { format!("{} ×", group.len()) },
            first.dtype.to_string(),
            format!("{:?}", first.shape),
            size(first.bytes.saturating_mul(group.len() as u64)),
        ];
        if with_stats {
            let stats: Vec<Stats> = group.iter().filter_map(|tensor| tensor.stats).collect();
            row.extend(combined(&stats));
        }
        if let Some(reason) = &first.unreadable {
            row.push(format!("unreadable: {reason}"));
        }
        table.row(row);
    }
    table
}

/// The min, max, mean, NaN and Inf of tensors of one size, taken together.
fn combined(stats: &[Stats]) -> [String; 5] {
    let cell = |value: Option<f64>| match value {
        Some(value) => figure(value),
        None => "-".to_owned(),
    };
    let means: Vec<f64> = stats.iter().filter_map(|stats| stats.mean).collect();
    [
        cell(stats.iter().filter_map(|stats| stats.min).reduce(f64::min)),
        cell(stats.iter().filter_map(|stats| stats.max).reduce(f64::max)),
        cell(means.iter().map(|mean| mean / means.len() as f64).reduce(|sum, share| sum + share)),
        stats.iter().map(|stats| stats.nan).sum::<u64>().to_string(),
        stats.iter().map(|stats| stats.inf).sum::<u64>().to_string(),
    ]
}

/// Each value has all its digits, so that it can be held against another program's.
fn first_values(tensors: &[TensorInfo]) -> Table {
    let mut table = Table::new("First values", "ll");
    for tensor in tensors {
        if let Some(values) = &tensor.values {
            let values: Vec<String> = values.iter().map(|value| value.to_string()).collect();
            table.row([tensor.name.clone(), values.join(", ")]);
        }
    }
    table
}

/// Text as it is, so that it can be redirected to a file, and an array an item to a line.
pub(crate) fn whole_value(value: &tensorferry::Value) -> String {
    use std::io::IsTerminal;

    if let Some(items) = value.as_array() {
        return items.iter().map(|item| format!("{}\n", printable(&item.to_string()))).collect();
    }
    let text = value.to_string();
    if std::io::stdout().is_terminal() {
        return text.lines().map(|line| format!("{}\n", printable(line))).collect();
    }
    text
}

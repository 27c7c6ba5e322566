//! The model card for a set of GGUFs: what they are, a table of them, and how they were made.

use std::path::{Path, PathBuf};

use tensorferry_store::text::{list, printable, size};
use tensorferry_store::{FileSet, Layout, MemorySource};
use tensorferry_target::card::{self, Card, Parent, escaped, hub_id};

use super::{ConvertOptions, PlannedFile, PlannedOutput, Report};
use crate::{Model, Notice, Result, TensorStore, Writer};

/// A card whose table is yet to be filled in.
#[derive(Debug)]
pub(super) struct SetCard {
    path: PathBuf,
    fields: Card,
    /// The title, and a line on what the files are.
    opening: String,
    command: Option<String>,
}

impl SetCard {
    /// The card for `folder`, where `gguf` is one of the set. Any other card there stays, with a note.
    pub(super) fn new(
        gguf: &Model,
        folder: &Path,
        options: &ConvertOptions,
    ) -> Result<Self, Notice> {
        let path = folder.join(card::FILE);
        if !card::may_replace(&path) || (path.exists() && !options.writer.overwrites()) {
            let message =
                format!("{} stays as it is, and may not list these files", path.display());
            return Err(Notice::note(message).with_code("card-kept"));
        }
        let key = |key: &str| gguf.metadata().get(&format!("general.{key}"));
        let texts = |name: &str| match key(name) {
            Some(value) => match value.as_array() {
                Some(items) => items.iter().map(|item| item.to_string()).collect(),
                None => vec![value.to_string()],
            },
            None => Vec::new(),
        };
        let mut fields = Card::default();
        for field in card::LICENCE {
            fields.set(field, texts(&field.replace('_', ".")));
        }
        fields.set("language", texts("languages"));
        fields.set("tags", vec!["gguf".to_owned()]);

        let name = texts("name").pop().unwrap_or(gguf.name.clone());
        // A new model has stated its parents by now.
        let mut parents = Vec::new();
        for index in 0..=options.average.len() {
            let part = |part: &str| texts(&format!("base_model.{index}.{part}")).pop();
            let id = part("repo_url").and_then(|url| hub_id(&url));
            parents.extend(part("name").map(|name| Parent { id, name }));
        }
        let (relation, start) = match (options.average.is_empty(), options.lora.is_empty()) {
            (_, false) => ("finetune", "A fine-tune of "),
            (false, true) => ("merge", "The mean of "),
            (true, true) => ("quantized", ""),
        };
        if relation == "quantized" || parents.is_empty() {
            parents = vec![Parent { id: hub_id(gguf.path()), name: gguf.name.clone() }];
        }
        fields.set_parents(&parents, relation);
        let what = format!("{start}{}", list(parents.iter().map(Parent::markdown)));
        let opening = format!("# {}\n\n{what}, as GGUF files for llama.cpp.\n", escaped(&name));
        Ok(Self { path, fields, opening, command: options.command.clone() })
    }

    /// Its path, and its text for the files of `report`.
    pub(super) fn file(&self, report: &Report) -> Result<(&Path, Layout)> {
        let measured = report.outputs.iter().find_map(|output| output.divergence.as_ref());
        let mut body = format!("{}\n", self.opening);
        body += match measured {
            Some(_) => {
                "| File | Size | Bits per weight | KL divergence | Same top token |\n|---|--:|--:|--:|--:|\n"
            }
            None => "| File | Size | Bits per weight |\n|---|--:|--:|\n",
        };
        body.extend(report.outputs.iter().map(row));
        if let Some(measured) = measured {
            let text = escaped(&measured.text);
            body += &format!(
                "\nThe divergence is from the model that these files were made of, as llama-perplexity measures it on {text}.\n"
            );
        }
        if let Some(command) = &self.command {
            // An indented block has no end that the text could spell.
            body += &format!(
                "\nMade by tensorferry {} with:\n\n    {}\n",
                env!("CARGO_PKG_VERSION"),
                printable(command)
            );
        }
        let page = self.fields.page(&body);
        Ok((
            &self.path,
            Layout::from_source(std::sync::Arc::new(MemorySource::new(
                card::FILE,
                page.into_bytes(),
            )))?,
        ))
    }

    /// Writes it after the files that it lists.
    pub(super) fn write(&self, report: &mut Report, writer: &Writer) -> Result<()> {
        let ((path, layout), mut files) = (self.file(report)?, FileSet::new());
        report.files.push(PlannedFile {
            path: path.display().to_string(),
            bytes: layout.size(),
            replaces: path.exists(),
        });
        files.push(path, layout);
        writer.write(&files)
    }
}

fn row(output: &PlannedOutput) -> String {
    let (name, bits) =
        (escaped(card::last_part(&output.path)), output.bits_per_weight().unwrap_or(0.0));
    let figures = match &output.divergence {
        Some(it) => format!(" {:.5} | {:.1}% |", it.mean_kld, 100.0 * it.same_top_token),
        None => String::new(),
    };
    format!("| {name} | {} | {bits:.2} |{figures}\n", size(output.bytes))
}

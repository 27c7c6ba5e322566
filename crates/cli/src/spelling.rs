//! Spelling the library's options as its user writes them.
//!
//! A message of the library names an option by its field, as in `options.writer.overwrite` or
//! `options.dtype = f16`. At the command line those are `--force` and `--dtype f16`.

use clap::CommandFactory;
use tensorferry::{Error, Notice};

use crate::args::Cli;

/// The fields whose flag has another name.
const FLAGS: [(&str, &str); 7] = [
    ("average_weights", "average_weight"),
    ("format", "to"),
    ("target", "to"),
    ("limits", "limit"),
    ("metadata", "meta"),
    ("overwrite", "force"),
    ("tensor_types", "tensor_type"),
];

/// How a user gives options.
#[derive(Clone, Copy, Debug)]
pub enum Spelling {
    /// As a command's flags.
    Flags,
    /// As Python's keywords.
    Keywords,
}

impl Spelling {
    /// `text` with each option that it names spelt this way.
    pub fn text(self, text: &str) -> String {
        let mut pieces = text.split("`options.");
        let mut spelt = pieces.next().unwrap_or_default().to_owned();
        for piece in pieces {
            if let Some((option, rest)) = piece.split_once('`')
                && let Some(option) = self.option(option)
            {
                spelt += &format!("`{option}`{rest}");
            } else {
                spelt += &format!("`options.{piece}");
            }
        }
        spelt
    }

    /// Respells the messages of `notices`.
    pub fn notices(self, notices: &mut [Notice]) {
        for notice in notices {
            notice.message = self.text(&notice.message);
        }
    }

    /// Respells the cause and the help of `error`.
    pub fn error(self, error: Error) -> Error {
        error.reworded(|text| self.text(text))
    }

    fn option(self, option: &str) -> Option<String> {
        let (path, value) = option.split_once(" = ").unwrap_or((option, ""));
        let field = path.rsplit('.').next()?;
        let name = FLAGS.iter().find(|(known, _)| *known == field).map_or(field, |(_, flag)| flag);
        let command = Cli::command();
        let flag = name.replace('_', "-");
        command
            .find_subcommand("convert")?
            .get_arguments()
            .find(|it| it.get_long() == Some(&flag))?;
        let (name, separator) = match self {
            Self::Flags => (format!("--{flag}"), " "),
            Self::Keywords if name == "with" => ("with_".to_owned(), "="),
            Self::Keywords => (name.to_owned(), "="),
        };
        Some(if value.is_empty() { name } else { format!("{name}{separator}{value}") })
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;

    #[test]
    fn an_option_becomes_a_flag_or_a_keyword() {
        let text = "pass `options.writer.overwrite`, `options.max_shard_size = 5GB` or `options.x`";
        assert_eq!(
            Spelling::Flags.text(text),
            "pass `--force`, `--max-shard-size 5GB` or `options.x`"
        );
        assert_eq!(
            Spelling::Keywords.text(text),
            "pass `force`, `max_shard_size=5GB` or `options.x`"
        );
    }

    fn messages_in(folder: &Path, lines: &mut Vec<String>) {
        for path in folder.read_dir().into_iter().flatten().map(|entry| entry.unwrap().path()) {
            if path.is_dir() {
                messages_in(&path, lines);
            } else {
                let is_comment = |line: &&str| {
                    ["//", "#", "about ="].iter().any(|it| line.trim_start().starts_with(it))
                };
                let text = std::fs::read_to_string(&path).unwrap();
                lines.extend(text.lines().filter(|line| !is_comment(line)).map(str::to_owned));
            }
        }
    }

    #[test]
    fn the_libraries_name_real_options_and_no_flags() {
        let mut lines = Vec::new();
        for entry in Path::new(env!("CARGO_MANIFEST_DIR")).join("..").read_dir().unwrap() {
            let path = entry.unwrap().path();
            if !path.ends_with("cli") {
                messages_in(&path.join("src"), &mut lines);
                messages_in(&path.join("recipes"), &mut lines);
            }
        }
        assert!(lines.iter().any(|line| line.contains("`options.")));
        let command = Cli::command();
        let flags = command.find_subcommand("convert").unwrap().get_arguments();
        let flags: Vec<_> = flags.filter_map(|it| Some(format!("`--{}", it.get_long()?))).collect();
        for line in lines {
            let names_flag = |flag: &String| {
                line.contains(&format!("{flag}`")) || line.contains(&format!("{flag} "))
            };
            assert!(!flags.iter().any(names_flag), "{line}");
            assert!(!Spelling::Flags.text(&line).contains("`options."), "{line}");
        }
    }
}

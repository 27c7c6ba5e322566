//! The commands as functions, for the Python package, in which each flag is a keyword.
//!
//! Nothing here prints, or touches the process's signals.

use std::ffi::OsString;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use clap::Parser;
use serde_json::{Value as Json, json};
use tensorferry::{Conversion, Error, Model, Opener, Result};

use crate::Spelling;
use crate::args::{Cli, Command, Convert};

/// What the caller shares with a running command.
#[derive(Clone, Debug, Default)]
pub struct Control {
    cancelled: Arc<AtomicBool>,
    is_writing: Arc<AtomicBool>,
}

impl Control {
    /// Stops the command, and says whether it must be waited for, because it has files to remove.
    pub fn cancel(&self) -> bool {
        self.cancelled.store(true, Ordering::SeqCst);
        self.is_writing.load(Ordering::SeqCst)
    }
}

/// Runs `convert`, `verify`, `inspect`, `diff` or `infer`, and gives its report. `input` stands in for what
/// `convert` would open.
pub fn call(
    args: Vec<OsString>,
    input: Option<Model>,
    opener: Opener,
    control: &Control,
) -> Result<Json> {
    let mut report = run(parse(args)?, input, opener, control)?;
    for notice in report.get_mut("notices").and_then(Json::as_array_mut).into_iter().flatten() {
        notice["message"] =
            Spelling::Keywords.text(notice["message"].as_str().unwrap_or_default()).into();
    }
    Ok(report)
}

fn run(cli: Cli, input: Option<Model>, opener: Opener, control: &Control) -> Result<Json> {
    let cancelled = || control.cancelled.clone();
    let opener = opener.cancel_on(cancelled());
    match cli.command {
        Command::Convert(args) => convert(&args, input, opener, control),
        Command::Inspect(args) => {
            let mut options = args.options()?;
            options.workers = options.workers.cancel_on(cancelled());
            Ok(json!(tensorferry::inspect(&args.open(opener)?, &options)?))
        }
        Command::Diff(args) => {
            let (mut options, (a, b)) = (args.options(), args.pair.open(opener)?);
            options.workers = options.workers.cancel_on(cancelled());
            Ok(json!(tensorferry::diff(&a, &b, &options)?))
        }
        Command::Verify(args) => {
            let (source, result, mut options) = args.open(opener)?;
            options.writer = options.writer.cancel_on(cancelled());
            Ok(json!(tensorferry::verify(&source, &result, &options)?))
        }
        Command::Infer(pair) => {
            let (mut options, (a, b)) = (pair.infer_options(), pair.open(opener)?);
            options.workers = options.workers.cancel_on(cancelled());
            let found = tensorferry::infer(&a, &b, &options)?;
            Ok(json!({
                "recipe": found.recipe.text(),
                "inexact": found.inexact,
                "unexplained": found.unexplained,
            }))
        }
        Command::Recipes { .. } | Command::Completions { .. } => {
            Err(Error::invalid("that command has no report"))
        }
    }
}

/// Runs the steps and recipes that the arguments of a `convert` name on `model`, and writes nothing.
pub fn transform(args: Vec<OsString>, model: &Model, opener: Opener) -> Result<Model> {
    match parse(args)?.command {
        Command::Convert(args) => tensorferry::transform(model, &args.options(opener)?),
        _ => Err(Error::invalid("only `convert` makes a model")),
    }
}

fn parse(args: Vec<OsString>) -> Result<Cli> {
    Cli::try_parse_from(args).map_err(|mistake| {
        let text = mistake.to_string();
        Error::invalid(text.lines().next().unwrap_or_default().trim_start_matches("error: "))
    })
}

fn convert(
    args: &Convert,
    input: Option<Model>,
    opener: Opener,
    control: &Control,
) -> Result<Json> {
    let mut options = args.options(opener)?;
    let is_writing = control.is_writing.clone();
    let writer = options.writer.cancel_on(control.cancelled.clone());
    // The first report of progress comes before any file is made.
    options.writer = writer.on_progress(move |_, _| is_writing.store(true, Ordering::SeqCst));

    let model = match input {
        Some(model) => model,
        None => options.opener.open(&args.input)?,
    };
    let conversion = Conversion::plan(&model, &args.output, &options)?;
    if args.dry_run {
        return Ok(json!(conversion.report()));
    }
    Ok(json!(conversion.write()?))
}

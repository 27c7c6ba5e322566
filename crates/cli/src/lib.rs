//! The `tensorferry` command: arguments, progress and printing around the library of the same name.
//!
//! It is a library only so that the Python package can hold the same command. Programs should
//! depend on `tensorferry`.
#![doc(hidden)]

mod args;
mod call;
mod options;
mod process;
mod progress;
mod quoted;
mod show;
mod spelling;

use std::ffi::OsString;
use std::io::{self, Write};
use std::time::Instant;

use clap::{CommandFactory, Parser};
use tensorferry::{Conversion, Error, Notice, NoticeKind, Opener, Recipe, RecipeChoice, Result};

use crate::args::{Cli, Command};
pub use crate::call::{Control, call, transform};
use crate::process::Signals;
use crate::progress::Progress;
pub use crate::spelling::Spelling;

const DONE: u8 = 0;
const DIFFERENT: u8 = 1;
const FAILED: u8 = 2;

/// Runs the command with these arguments, of which the first is its name, and gives its exit
/// status. It takes over the process's signals.
pub fn main(args: impl IntoIterator<Item = OsString>) -> u8 {
    let args: Vec<OsString> = args.into_iter().collect();
    let cli = match Cli::try_parse_from(&args) {
        Ok(cli) => cli,
        Err(mistake) if mistake.use_stderr() && args.iter().any(|arg| arg == "--json-errors") => {
            show::error_as_json(&Error::invalid(mistake.to_string().trim_end()));
            return FAILED;
        }
        Err(help_or_mistake) => {
            // With the terminal closed, there is nobody left to tell.
            let _ = help_or_mistake.print();
            return if help_or_mistake.use_stderr() { FAILED } else { DONE };
        }
    };
    process::allow_many_open_files();

    let outcome = run(cli.command, &args, &Signals::catch()).and_then(print);
    match outcome.map_err(|error| Spelling::Flags.error(error)) {
        Ok(status) => return status,
        Err(error) if cli.json_errors => show::error_as_json(&error),
        Err(error) => show::error(&error),
    }
    FAILED
}

fn print((text, status): (String, u8)) -> Result<u8> {
    let mut stdout = io::stdout();
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        // A reader that has seen enough, such as `head`, is no error.
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(Error::from(error).in_file("standard output"))
        }
        _ => Ok(status),
    }
}

/// Gives the text to print, and the exit status.
fn run(command: Command, typed: &[OsString], signals: &Signals) -> Result<(String, u8)> {
    let opener = Opener::new().on_notice(|notice| show::notices([notice]));
    let text = match command {
        Command::Convert(args) => convert(&args, typed, signals)?,
        Command::Inspect(args) => inspect(&args, opener)?,
        Command::Diff(args) => {
            let (a, b) = args.pair.open(opener)?;
            let (mut options, progress) = (args.options(), Progress::new(false, signals));
            options.workers = progress.count(options.workers);
            let mut diff = tensorferry::diff(&a, &b, &options)?;
            drop(progress);
            Spelling::Flags.notices(&mut diff.notices);
            show::notices(&diff.notices);
            let text = if args.json { show::json(&diff)? } else { show::diff(&diff) };
            return Ok((text, if diff.same { DONE } else { DIFFERENT }));
        }
        Command::Verify(args) => {
            let progress = Progress::new(false, signals);
            let (source, result, mut options) = args.open(progress.listen(Opener::new()))?;
            options.writer = progress.watch(options.writer);
            let mut verdict = tensorferry::verify(&source, &result, &options)?;
            drop(progress);
            Spelling::Flags.notices(&mut verdict.notices);
            show::notices(&verdict.notices);
            let text = if args.json { show::json(&verdict)? } else { show::verdict(&verdict) };
            return Ok((text, if verdict.verified { DONE } else { DIFFERENT }));
        }
        Command::Infer(pair) => {
            let (a, b) = pair.open(opener)?;
            show::notices(a.notices.iter().chain(&b.notices));
            let inference = tensorferry::infer(&a, &b, &pair.infer_options())?;
            show::shortfall(&inference);
            inference.recipe.text().to_owned()
        }
        Command::Recipes { name: Some(name), expanded } => {
            let RecipeChoice::Given(recipe) = RecipeChoice::from_name(&name)? else {
                return Err(Error::invalid(
                    "`none` stands for no recipe, so there is none to print",
                ));
            };
            if expanded { recipe.expanded_text() } else { show::recipe(&recipe) }
        }
        Command::Recipes { name: None, .. } => {
            let recipes = Recipe::built_in_names().map(Recipe::built_in);
            show::recipes(&recipes.collect::<Result<Vec<_>>>()?)
        }
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "tensorferry", &mut script);
            String::from_utf8_lossy(&script).into_owned()
        }
    };
    Ok((text, DONE))
}

fn inspect(args: &args::Inspect, opener: Opener) -> Result<String> {
    let mut inspection = tensorferry::inspect(&args.open(opener)?, &args.options()?)?;
    Spelling::Flags.notices(&mut inspection.notices);
    show::notices(&inspection.notices);
    if args.json {
        return show::json(&inspection);
    }
    match args.key.as_ref().and_then(|key| inspection.metadata.get(key)) {
        Some(value) => Ok(show::whole_value(value)),
        None => Ok(show::inspection(&inspection, args.stats)),
    }
}

fn convert(args: &args::Convert, typed: &[OsString], signals: &Signals) -> Result<String> {
    let started = Instant::now();
    let progress = Progress::new(args.quiet, signals);
    let mut options = args.options(progress.listen(Opener::new()))?;
    options.writer = progress.watch(options.writer);
    options.command = Some(quoted::command(typed, &args.output));

    let model = options.opener.open(&args.input)?;
    let conversion = Conversion::plan(&model, &args.output, &options)?;
    let is_shown = |notice: &&Notice| !args.quiet || notice.kind != NoticeKind::Note;
    let planned = conversion.report().notices.clone();
    show::notices(planned.iter().filter(is_shown));
    let mut report = if args.dry_run { conversion.into_report() } else { conversion.write()? };
    // Some are known only once the importance matrix has been made.
    show::notices(report.notices.iter().filter(is_shown).filter(|it| !planned.contains(it)));
    Spelling::Flags.notices(&mut report.notices);
    match (args.json, args.quiet) {
        (true, _) => show::json(&report),
        _ if args.dry_run => Ok(show::plan(&report)),
        (_, true) => Ok(String::new()),
        _ => Ok(show::summary(&report, &args.output, started.elapsed())),
    }
}

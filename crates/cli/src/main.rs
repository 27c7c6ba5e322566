//! The `tensorferry` command: arguments, progress and printing around the library of the same name.
#![forbid(unsafe_code)]

mod args;
mod progress;
mod show;

use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;
use std::time::Instant;

use clap::{CommandFactory, Parser};
use tensorferry::{
    Conversion, ConvertOptions, DiffOptions, InspectOptions, Limits, MetadataEdit, Model,
    NameFilter, NoticeKind, Opener, Recipe, RecipeChoice, Result, Writer,
};

use crate::args::{Cli, Command};
use crate::progress::Progress;

fn main() -> ExitCode {
    let mut output = String::new();
    let status = run(Cli::parse().command, &mut output).and_then(|status| {
        match io::stdout().write_all(output.as_bytes()) {
            // A reader that has seen enough, such as `head`, is no error.
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
                Err(tensorferry::Error::from(error).in_file("standard output"))
            }
            _ => Ok(status),
        }
    });
    status.unwrap_or_else(|error| {
        show::error(&error);
        ExitCode::from(2)
    })
}

fn run(command: Command, out: &mut String) -> Result<ExitCode> {
    match command {
        Command::Convert(args) => *out = convert(*args)?,
        Command::Inspect(args) => {
            let mut options = InspectOptions::default();
            (options.stats, options.verify) = (args.stats, args.verify);
            let inspection = tensorferry::inspect(
                &open(&opener(&args.limits), &args.input, args.root)?,
                &options,
            )?;
            show::notices(&inspection.notices);
            *out = if args.json {
                show::json(&inspection)?
            } else {
                show::inspection(&inspection, args.stats)
            };
        }
        Command::Diff(args) => {
            let mut options = DiffOptions::default();
            (options.atol, options.rtol) = (args.atol, args.rtol);
            let (a, b) = open_pair(args.pair)?;
            let diff = tensorferry::diff(&a, &b, &options)?;
            show::notices(&diff.notices);
            *out = if args.json { show::json(&diff)? } else { show::diff(&diff) };
            return Ok(ExitCode::from(u8::from(!diff.same)));
        }
        Command::Infer(pair) => {
            let (a, b) = open_pair(pair)?;
            show::notices(a.checkpoint().notices.iter().chain(&b.checkpoint().notices));
            let inference = tensorferry::infer(&a, &b)?;
            show::shortfall(&inference);
            inference.recipe.text().clone_into(out);
        }
        Command::Recipes { name: Some(name), expanded: true } => {
            *out = Recipe::built_in(&name)?.expanded_text()
        }
        Command::Recipes { name: Some(name), .. } => {
            Recipe::built_in(&name)?.text().clone_into(out)
        }
        Command::Recipes { name: None, .. } => {
            *out = show::recipes(
                &Recipe::built_in_names().map(Recipe::built_in).collect::<Result<Vec<_>>>()?,
            );
        }
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "tensorferry", &mut script);
            *out = String::from_utf8_lossy(&script).into_owned();
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn opener(limits: &args::Limits) -> Opener {
    Opener::new().on_notice(|notice| show::notices([notice])).with_limits(
        limits
            .changes
            .iter()
            .fold(Limits::default(), |limits, &(limit, value)| limits.with(limit, value)),
    )
}

fn open(opener: &Opener, path: &Path, root: Option<String>) -> Result<Model> {
    root.into_iter().fold(opener.clone(), Opener::with_root).open(path)
}

fn open_pair(pair: args::Pair) -> Result<(Model, Model)> {
    let opener = opener(&pair.limits).keep_downloads(true);
    Ok((
        open(&opener, &pair.a, pair.root_a.or(pair.root.clone()))?,
        open(&opener, &pair.b, pair.root_b.or(pair.root))?,
    ))
}

fn convert(args: args::Convert) -> Result<String> {
    let started = Instant::now();
    let progress = Progress::new(args.quiet);
    let mut filter = args
        .include
        .iter()
        .try_fold(NameFilter::new(), |filter, pattern| filter.include(pattern))?;
    filter = args.exclude.iter().try_fold(filter, |filter, pattern| filter.exclude(pattern))?;
    filter = args.rename.iter().try_fold(filter, |filter, (from, to)| filter.rename(from, to))?;

    let mut options = ConvertOptions::default();
    options.format = args.to;
    options.dtype = args.dtype;
    options.allow_overflow = args.allow_overflow;
    options.filter = filter;
    options.recipe = args.recipe.map(RecipeChoice::from_name).transpose()?.unwrap_or_default();
    options.reverse = args.reverse;
    options.with = args.with.into_iter().map(|(name, path)| (name, path.into())).collect();
    options.set = args.set;
    options.allow_incomplete = args.allow_incomplete;
    options.metadata =
        args.drop_meta.into_iter().map(MetadataEdit::remove).chain(args.meta).collect();
    options.wrap = args.wrap;
    options.max_shard_size = args.max_shard_size;
    options.writer = progress.watch(
        Writer::new()
            .overwrite(args.force)
            .sync(args.sync)
            .threads(args.threads.unwrap_or(0).into()),
    );

    let model = open(&progress.listen(opener(&args.limits)), &args.input, args.root)?;
    let conversion = Conversion::plan(&model, &args.output, &options)?;
    show::notices(
        conversion
            .report()
            .notices
            .iter()
            .filter(|notice| !args.quiet || notice.kind != NoticeKind::Note),
    );
    if args.dry_run {
        return if args.json {
            show::json(conversion.report())
        } else {
            Ok(show::plan(conversion.report()))
        };
    }
    let report = conversion.write()?;
    match (args.json, args.quiet) {
        (true, _) => show::json(&report),
        (_, true) => Ok(String::new()),
        _ => Ok(show::summary(&report, &args.output, started.elapsed())),
    }
}

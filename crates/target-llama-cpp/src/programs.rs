//! Running llama.cpp's own programs, for what takes a forward pass: an importance matrix, and the
//! divergence of a quantised file from the model that it was made of.
//!
//! They run in a temporary folder and are given names within it, so that no local path ends up in
//! the matrix, which records its text's name.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use tempfile::TempDir;
use tensorferry_store::{Error, Result, Workers};

const IMATRIX: &str = "llama-imatrix";
const PERPLEXITY: &str = "llama-perplexity";
/// The contexts to choose from, longest first. Each program wants two of them full.
const CONTEXTS: [usize; 3] = [512, 256, 128];
/// Few tokenizers take more bytes than this for a token of prose.
const BYTES_PER_TOKEN: usize = 6;
/// How many contexts are measured. The reference's logits take up to 130 MB for each.
const MEASURED_CONTEXTS: usize = 32;

/// How far a file's predictions are from those of the model that it was made of.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Divergence {
    /// The mean Kullback-Leibler divergence for a token, in nats.
    pub mean_kld: f64,
    /// The share of tokens for which both have the same likeliest next one.
    pub same_top_token: f64,
}

/// One of the programs, with the text that it is to read.
#[derive(Clone, Debug)]
pub struct Program {
    path: PathBuf,
    text_name: String,
    text: String,
    context: usize,
}

/// The temporary folder, which is removed when this is dropped.
#[derive(Debug)]
pub struct Scratch {
    folder: TempDir,
    workers: Workers,
}

impl Program {
    /// llama-imatrix, for a `text` from the file called `name`.
    pub fn imatrix(name: &str, text: &str) -> Result<Self> {
        Self::find(IMATRIX, "`options.calibrate`", name, text)
    }

    /// llama-perplexity, likewise.
    pub fn perplexity(name: &str, text: &str) -> Result<Self> {
        Self::find(PERPLEXITY, "`options.measure`", name, text)
    }

    fn find(program: &str, option: &str, name: &str, text: &str) -> Result<Self> {
        let file = format!("{program}{}", std::env::consts::EXE_SUFFIX);
        let folders = std::env::var_os("PATH").unwrap_or_default();
        let mut places = std::env::split_paths(&folders).map(|folder| folder.join(&file));
        let Some(path) = places.find(|path| path.is_file()) else {
            return Err(Error::not_found(format!("{option} runs {program}, which is not on PATH")).with_help(
                "install llama.cpp: `brew install llama.cpp`, `winget install llama.cpp`, `conda install -c \
                 conda-forge llama.cpp`, or a build from https://github.com/ggml-org/llama.cpp/releases",
            ));
        };
        let text = text.replace("\r\n", "\n");
        let least_bytes = |context: &usize| 2 * context * BYTES_PER_TOKEN;
        let Some(context) = CONTEXTS.into_iter().find(|it| text.len() >= least_bytes(it)) else {
            let error =
                Error::invalid(format!("{} bytes of text are too few for {option}", text.len()));
            return Err(error
                .in_file(name)
                .with_help("give some hundred kilobytes of the kind that the model will read"));
        };
        let text_name = tensorferry_target::card::last_part(name).to_owned();
        Ok(Self { path: std::path::absolute(path)?, text_name, text, context })
    }

    /// The name of the text's file, without its folder.
    pub fn text_name(&self) -> &str {
        &self.text_name
    }
}

impl Scratch {
    /// A folder within `parent`, where there should be room for the unquantised model.
    pub fn new(parent: &Path, workers: &Workers) -> Result<Self> {
        let folder = tempfile::Builder::new().prefix("tensorferry-scratch-").tempdir_in(parent);
        let folder = folder.map_err(|error| Error::from(error).in_file(parent.display()))?;
        fs::create_dir(folder.path().join("text"))?;
        Ok(Self { folder, workers: workers.clone() })
    }

    /// Where the unquantised model is to be written, before anything is run.
    pub fn reference(&self) -> PathBuf {
        self.folder.path().join("reference.gguf")
    }

    /// Makes the reference's importance matrix, and gives its path.
    pub fn calibrate(&self, program: &Program) -> Result<PathBuf> {
        let arguments = ["-o", "../imatrix.gguf", "--no-ppl", "--process-output"];
        self.run(program, "../reference.gguf".as_ref(), &arguments)?;
        Ok(self.folder.path().join("imatrix.gguf"))
    }

    /// How far the GGUF at `path` is from the reference.
    pub fn measure(&self, program: &Program, path: &Path) -> Result<Divergence> {
        let logits = ["--kl-divergence-base", "../logits"];
        if !self.folder.path().join("logits").exists() {
            let chunks = MEASURED_CONTEXTS.to_string();
            self.run(
                program,
                "../reference.gguf".as_ref(),
                &[logits, ["--chunks", &chunks]].concat(),
            )?;
        }
        let model = std::path::absolute(path)?;
        let log =
            self.run(program, model.as_os_str(), &[&logits[..], &["--kl-divergence"]].concat())?;
        let summary = figure(&log, "Mean KLD:").zip(figure(&log, "Same top p:"));
        match summary.or_else(|| last_row(&log)) {
            Some((mean_kld, percent)) => {
                Ok(Divergence { mean_kld: mean_kld.max(0.0), same_top_token: percent / 100.0 })
            }
            None => Err(failure(program, "gave no divergence", &log).in_file(path.display())),
        }
    }

    /// Gives all that the program printed.
    fn run(&self, program: &Program, model: &OsStr, arguments: &[&str]) -> Result<String> {
        let (texts, log_path) = (self.folder.path().join("text"), self.folder.path().join("log"));
        fs::write(texts.join(&program.text_name), &program.text)?;
        let log = File::create(&log_path)?;
        let mut command = Command::new(&program.path);
        command.arg("-m").arg(model).args(["-f", &program.text_name]).args(arguments);
        command.args([
            "-c",
            &program.context.to_string(),
            "-t",
            &self.workers.thread_count().to_string(),
        ]);
        // Otherwise a backslash in the text would be read as an escape.
        command.arg("--no-escape");
        command.current_dir(texts).stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log);
        let mut child =
            command.spawn().map_err(|error| Error::from(error).in_file(program.path.display()))?;
        let status = loop {
            if let Err(cancelled) = self.workers.check_cancelled() {
                child.kill()?;
                child.wait()?;
                return Err(cancelled);
            }
            match child.try_wait()? {
                Some(status) => break status,
                None => std::thread::sleep(Duration::from_millis(50)),
            }
        };
        let log = String::from_utf8_lossy(&fs::read(log_path)?).into_owned();
        if !status.success() || log.contains("you need at least") {
            return Err(failure(program, &format!("failed ({status})"), &log));
        }
        Ok(log)
    }
}

/// The number after `label`, however the line is spaced.
fn figure(log: &str, label: &str) -> Option<f64> {
    log.lines().find_map(|line| {
        let line = Vec::from_iter(line.split_whitespace()).join(" ");
        let (_, rest) = line.split_once(label)?;
        rest.split_whitespace().next()?.parse().ok()
    })
}

/// The same two figures, from the running totals after the last chunk. The program may exit before
/// its logger has printed the summary.
fn last_row(log: &str) -> Option<(f64, f64)> {
    let chunks = figure(log, "computing over")?;
    log.lines().find_map(|line| {
        let numbers: Vec<f64> = line.split_whitespace().filter_map(|it| it.parse().ok()).collect();
        // After the chunk's number, each of five figures has its uncertainty.
        match numbers[..] {
            [chunk, _, _, _, _, kld, _, _, _, percent, _] if chunk == chunks => {
                Some((kld, percent))
            }
            _ => None,
        }
    })
}

fn failure(program: &Program, what: &str, log: &str) -> Error {
    let lines: Vec<_> = log.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
    let is_cause =
        |line: &&&str| ["error", "need at least", "failed"].iter().any(|word| line.contains(word));
    let cause =
        lines.iter().find(is_cause).or(lines.last()).copied().unwrap_or("it printed nothing");
    Error::invalid(format!("{} {what}: {cause}", program.path.display()))
        .with_help("it needs a llama.cpp that runs this model, and a text of some thousand tokens")
}

#[cfg(test)]
mod tests {
    #[test]
    fn finds_a_figure_among_others() {
        let log = "Mean PPL(Q) : 31.5 ± 1\n0.04 I Mean    KLD:   0.012345 ±   0.000321\nSame top p: 93.137 ± 0.9 %\n";
        assert_eq!(super::figure(log, "Mean KLD:"), Some(0.012345));
        assert_eq!(super::figure(log, "Same top p:"), Some(93.137));
        assert_eq!(super::figure(log, "Median KLD:"), None);
    }

    #[test]
    fn only_the_last_chunks_row_stands_for_a_lost_summary() {
        let start = "0.09 I kl_divergence: computing over 2 chunks, n_ctx=128\n\
            1  320.4 ± 22.6  0.012 ± 0.012  0.00565 ± 0.00038  0.036 ± 0.004 %  71.429 ± 5.737 %\n";
        let end = "2  321.8 ± 16.5  0.018 ± 0.009  0.00709 ± 0.00031  0.054 ± 0.010 %  56.349 ± 4.436 %\n";
        assert_eq!(super::last_row(start), None);
        assert_eq!(super::last_row(&format!("{start}{end}")), Some((0.00709, 56.349)));
    }
}

//! The command line.

use std::path::PathBuf;

use clap::{Args, Parser, Subcommand, ValueHint};
use tensorferry::targets::{self, Target};
use tensorferry::{Error, Format, Limit, MetadataEdit, Result};

const EXAMPLES: &str = "\
Examples:
  tensorferry inspect model.pt
  tensorferry convert model.pt model.safetensors
  tensorferry convert my-llama/ my-llama.gguf --dtype q4_k_m
  tensorferry verify my-llama/ my-llama.gguf
  tensorferry diff model.pt model.safetensors

Exit status: 0 done, the same or verified, 1 `diff` or `verify` found a difference, 2 an error.";

const CONVERT_EXAMPLES: &str = "\
Examples:
  tensorferry convert last.ckpt model.safetensors --root ema --dtype bf16
  tensorferry convert model.pt model.safetensors --rename 'module.*=*'
  tensorferry convert my-llama/ my-llama.gguf --dtype q4_k_m
  tensorferry convert hf://HuggingFaceTB/SmolLM2-135M-Instruct smol.gguf
  tensorferry convert base/ tuned.gguf --lora adapter/ --dtype q8_0
  tensorferry convert my-llama/ small.gguf --imatrix imatrix.gguf --target-size 7.5GB
  tensorferry convert my-llama.gguf my-llama/ --dtype bf16
  tensorferry convert a.gguf b.gguf --meta tokenizer.chat_template=@chat.jinja
  tensorferry convert model.pt out/ --recipe mine.toml --dry-run

A PATTERN matches a whole name: `*` is any text, `{name}` one part between dots,
and `{name:a|b}` a choice. In --rename, TO takes what FROM captured.";

/// Convert, quantise, inspect and compare model weights: safetensors, PyTorch, Paddle, numpy, GGUF and GGML.
#[derive(Debug, Parser)]
#[command(name = "tensorferry", version, after_help = EXAMPLES, max_term_width = 110)]
pub(crate) struct Cli {
    #[command(subcommand)]
    pub(crate) command: Command,
    /// Print an error as JSON, with its kind, file and tensor, on standard error
    #[arg(long, global = true)]
    pub(crate) json_errors: bool,
}

#[derive(Debug, Subcommand)]
pub(crate) enum Command {
    /// Convert a checkpoint or a model's folder to another format, layout or precision
    #[command(after_help = CONVERT_EXAMPLES)]
    Convert(Box<Convert>),
    /// Say whether a result is its source, converted, and if not, what is wrong
    #[command(
        after_help = "Examples:\n  tensorferry verify my-llama/ my-llama.gguf\n  tensorferry verify base/ tuned.gguf --lora adapter/"
    )]
    Verify(Box<Verify>),
    /// Show what is in a checkpoint, from its headers alone
    #[command(
        after_help = "Examples:\n  tensorferry inspect last.ckpt\n  tensorferry inspect download.pt --verify"
    )]
    Inspect(Inspect),
    /// Compare two checkpoints in any formats, and explain how they differ
    #[command(
        after_help = "Examples:\n  tensorferry diff original/ port.gguf\n  tensorferry diff a.pt b.safetensors --atol 1e-3"
    )]
    Diff(Diff),
    /// List the built-in recipes, or print one to start from
    #[command(after_help = "Example:\n  tensorferry recipes llama --expanded > mine.toml")]
    Recipes {
        /// The built-in recipe or the file to print, with the variables that it needs and offers
        #[arg(value_name = "NAME|FILE")]
        name: Option<PathBuf>,
        /// Write its parents and its parts into it, for a copy that every later release runs
        #[arg(long, requires = "name")]
        expanded: bool,
    },
    /// Print the recipe that turns A into B, given the same weights in two layouts
    #[command(after_help = "Example:\n  tensorferry infer base/ official-port.gguf > port.toml")]
    Infer(Pair),
    /// Print a shell's completion script
    #[command(after_help = "Example:\n  source <(tensorferry completions bash)")]
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

#[derive(Debug, Args)]
pub(crate) struct Convert {
    /// A file, a folder, an index, or hf://org/name[@revision][/file]
    #[arg(value_hint = ValueHint::AnyPath)]
    #[allow(rustdoc::broken_intra_doc_links, reason = "this is help text")]
    pub(crate) input: PathBuf,
    /// A file, or a folder if it ends in /
    #[arg(value_hint = ValueHint::AnyPath)]
    pub(crate) output: PathBuf,

    /// A format (safetensors, torch, paddle, ggml, gguf, npz, npy) or a runtime (transformers,
    /// llama.cpp, ollama, whisper.cpp, mlx, vllm, comfyui, diffusers) [default: the recipe's, else OUTPUT's extension]
    #[arg(long, value_name = "FORMAT|RUNTIME", value_parser = to, help_heading = "Output")]
    pub(crate) to: Option<To>,
    /// f32, f16, bf16, f64, or one of the runtime's quantisations, such as q4_k_m, int4, fp8 or
    /// nvfp4; same keeps the input's; several, with commas, give a GGUF each in a folder
    #[arg(long, value_name = "TYPE", help_heading = "Output")]
    pub(crate) dtype: Option<String>,
    /// The model's name, in its metadata, its card and the names of its GGUFs
    #[arg(long, help_heading = "Output")]
    pub(crate) name: Option<String>,
    /// Let a cast turn finite values infinite
    #[arg(long, help_heading = "Output")]
    pub(crate) allow_overflow: bool,
    /// Put torch or Paddle output under a key
    #[arg(long, value_name = "KEY", help_heading = "Output")]
    pub(crate) wrap: Option<String>,
    /// From torch to torch, keep what is not weights too, such as `hyper_parameters`
    #[arg(long, help_heading = "Output")]
    pub(crate) keep_values: bool,
    /// Write shards and an index, or a split GGUF: 5GB, 500MiB
    #[arg(long, value_name = "SIZE", value_parser = size, help_heading = "Output")]
    pub(crate) max_shard_size: Option<u64>,
    /// Write only this share of the shards, so that N runs can divide the work
    #[arg(long, value_name = "K/N", value_parser = part, help_heading = "Output")]
    pub(crate) part: Option<(usize, usize)>,
    /// Write the vision or audio projector, not the language model
    #[arg(long, help_heading = "Output")]
    pub(crate) mmproj: bool,

    /// How many neighbours share a scale, in the integer types of MLX and vLLM
    #[arg(long, value_name = "N", help_heading = "Quantising")]
    pub(crate) group_size: Option<usize>,
    /// Weigh each column by llama-imatrix's file
    #[arg(long, value_name = "FILE", help_heading = "Quantising")]
    pub(crate) imatrix: Option<PathBuf>,
    /// Make that file from this text, with llama-imatrix, and keep it beside the output
    #[arg(long, value_name = "TEXT", help_heading = "Quantising")]
    pub(crate) calibrate: Option<PathBuf>,
    /// Measure each GGUF's divergence on this text, with llama-perplexity
    #[arg(long, value_name = "TEXT", help_heading = "Quantising")]
    pub(crate) measure: Option<PathBuf>,
    /// Give each tensor the type that it has in this GGUF, of which only the header is read
    #[arg(long, value_name = "FILE", help_heading = "Quantising")]
    pub(crate) types_from: Option<PathBuf>,
    /// Give the output tensors that match this type, in spite of the mix
    #[arg(long, value_name = "PATTERN=TYPE", value_parser = pair, help_heading = "Quantising")]
    pub(crate) tensor_type: Vec<(String, String)>,
    /// Choose each tensor's type, for the least loss in a file of at most this size
    #[arg(long, value_name = "SIZE", value_parser = size, help_heading = "Quantising")]
    pub(crate) target_size: Option<u64>,

    #[command(flatten)]
    pub(crate) steps: Steps,

    /// Print the plan and write nothing
    #[arg(long)]
    pub(crate) dry_run: bool,
    /// Print the report as JSON
    #[arg(long)]
    pub(crate) json: bool,
    /// Replace files that exist
    #[arg(long, short)]
    pub(crate) force: bool,
    /// Sync new files to disk before finishing
    #[arg(long)]
    pub(crate) sync: bool,
    #[command(flatten)]
    pub(crate) threads: Threads,
    /// Print only warnings and errors
    #[arg(long, short)]
    pub(crate) quiet: bool,
    #[command(flatten)]
    pub(crate) limits: Limits,
}

/// How a model is made from the input, whatever becomes of it then.
#[derive(Debug, Args)]
pub(crate) struct Steps {
    /// Set a metadata key; @FILE as the value reads a file
    #[arg(long, value_name = "KEY[:TYPE]=VALUE", help_heading = "Output")]
    pub(crate) meta: Vec<MetadataEdit>,
    /// Remove a metadata key, or with a * at the end, all that begin so
    #[arg(long, value_name = "KEY", help_heading = "Output")]
    pub(crate) drop_meta: Vec<String>,

    /// Merge an adapter into the input; several apply in turn
    #[arg(long, value_name = "PATH", help_heading = "Input")]
    pub(crate) lora: Vec<PathBuf>,
    /// How much the adapters weigh: once for all, or once for each, in order [default: 1]
    #[arg(long, value_name = "X", allow_negative_numbers = true, help_heading = "Input")]
    pub(crate) lora_scale: Vec<f64>,
    /// The base of the adapter that is the input; a GGUF is then an adapter for llama.cpp
    #[arg(long, value_name = "PATH", help_heading = "Input")]
    pub(crate) base: Option<PathBuf>,
    /// Dequantise FP8, GPTQ, AWQ and the like; --dtype, --lora and GGUF output imply it
    #[arg(long, alias = "dequantise", help_heading = "Input")]
    pub(crate) dequantize: bool,
    /// Take the mean of the input and this checkpoint; repeat it for more
    #[arg(long, value_name = "PATH", help_heading = "Input")]
    pub(crate) average: Vec<PathBuf>,
    /// A checkpoint's weight in the mean: once for the input, and then once for each other
    #[arg(long, value_name = "X", allow_negative_numbers = true, help_heading = "Input")]
    pub(crate) average_weight: Vec<f64>,

    /// The sub-tree of a nested checkpoint; . is all of it
    #[arg(long, value_name = "PATH", help_heading = "Tensors")]
    pub(crate) root: Option<String>,
    /// Keep only the tensors that match
    #[arg(long, value_name = "PATTERN", help_heading = "Tensors")]
    pub(crate) include: Vec<String>,
    /// Leave out the tensors that match
    #[arg(long, value_name = "PATTERN", help_heading = "Tensors")]
    pub(crate) exclude: Vec<String>,
    /// Rename the tensors that match; several apply in turn
    #[arg(long, value_name = "FROM=TO", value_parser = pair, help_heading = "Tensors")]
    pub(crate) rename: Vec<(String, String)>,

    /// A built-in recipe, a TOML file, or none; several run in turn, and auto stands for the ones
    /// that are chosen by default
    #[arg(long, value_name = "NAME|FILE|none", help_heading = "Recipe")]
    pub(crate) recipe: Vec<PathBuf>,
    /// Run the recipe backwards
    #[arg(long, help_heading = "Recipe")]
    pub(crate) reverse: bool,
    /// One of the recipe's further inputs
    #[arg(long, value_name = "NAME=PATH", value_parser = pair, help_heading = "Recipe")]
    pub(crate) with: Vec<(String, String)>,
    /// Override one of the recipe's variables
    #[arg(long, value_name = "NAME=VALUE", value_parser = pair, help_heading = "Recipe")]
    pub(crate) set: Vec<(String, String)>,
    /// Write a model that lacks something, such as one rank's tensors or some that a recipe wants
    #[arg(long, help_heading = "Refusals")]
    pub(crate) allow_incomplete: bool,
    /// Write a file that its runtime is known to compute wrongly, or that ruins the weights
    #[arg(long, help_heading = "Refusals")]
    pub(crate) allow_inexact: bool,
}

#[derive(Debug, Args)]
pub(crate) struct Verify {
    /// What was converted: a file, a folder, an index, or an hf:// address
    #[arg(value_hint = ValueHint::AnyPath)]
    pub(crate) source: PathBuf,
    /// What was made of it, by any tool
    #[arg(value_hint = ValueHint::AnyPath)]
    pub(crate) result: PathBuf,
    /// Print the verdict as JSON
    #[arg(long)]
    pub(crate) json: bool,
    #[command(flatten)]
    pub(crate) threads: Threads,
    #[command(flatten)]
    pub(crate) steps: Steps,
    #[command(flatten)]
    pub(crate) limits: Limits,
}

#[derive(Debug, Args)]
pub(crate) struct Inspect {
    /// A file, a folder, an index, or an hf:// address
    #[arg(value_hint = ValueHint::AnyPath)]
    pub(crate) input: PathBuf,
    /// The sub-tree of a nested checkpoint; . is all of it
    #[arg(long, value_name = "PATH")]
    pub(crate) root: Option<String>,
    /// Show only the tensors that match
    #[arg(long, value_name = "PATTERN")]
    pub(crate) include: Vec<String>,
    /// Leave out the tensors that match
    #[arg(long, value_name = "PATTERN")]
    pub(crate) exclude: Vec<String>,
    /// Show each tensor's first N values
    #[arg(long, value_name = "N", default_value_t = 0, hide_default_value = true)]
    pub(crate) values: usize,
    /// Print only the value of this metadata key, whole
    #[arg(long, value_name = "KEY")]
    pub(crate) key: Option<String>,
    /// Read the values, for their min, max, mean, and NaN and Inf counts
    #[arg(long)]
    pub(crate) stats: bool,
    /// Read every byte, check the checksums that the file has, and report NaN and Inf
    #[arg(long)]
    pub(crate) verify: bool,
    /// Print JSON, with every tensor and all the metadata
    #[arg(long)]
    pub(crate) json: bool,
    #[command(flatten)]
    pub(crate) threads: Threads,
    #[command(flatten)]
    pub(crate) limits: Limits,
}

#[derive(Debug, Args)]
pub(crate) struct Diff {
    #[command(flatten)]
    pub(crate) pair: Pair,
    /// Count values as the same within this distance; dtypes and metadata may then differ
    #[arg(long, value_name = "X")]
    pub(crate) atol: Option<f64>,
    /// Likewise, as a fraction of B's value
    #[arg(long, value_name = "X")]
    pub(crate) rtol: Option<f64>,
    /// Print JSON, with every tensor
    #[arg(long)]
    pub(crate) json: bool,
}

#[derive(Debug, Args)]
pub(crate) struct Pair {
    /// A file, a folder, an index, or an hf:// address
    #[arg(value_hint = ValueHint::AnyPath)]
    pub(crate) a: PathBuf,
    /// Another
    #[arg(value_hint = ValueHint::AnyPath)]
    pub(crate) b: PathBuf,
    /// The sub-tree of both, if they are nested
    #[arg(long, value_name = "PATH")]
    pub(crate) root: Option<String>,
    /// The sub-tree of A
    #[arg(long, value_name = "PATH")]
    pub(crate) root_a: Option<String>,
    /// The sub-tree of B
    #[arg(long, value_name = "PATH")]
    pub(crate) root_b: Option<String>,
    #[command(flatten)]
    pub(crate) threads: Threads,
    #[command(flatten)]
    pub(crate) limits: Limits,
}

#[derive(Debug, Args)]
pub(crate) struct Threads {
    /// The threads that do the work [default: one for each core]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    threads: Option<u16>,
}

impl Threads {
    /// 0 is one for each core.
    pub(crate) fn count(&self) -> usize {
        self.threads.unwrap_or(0).into()
    }
}

#[derive(Debug, Args)]
pub(crate) struct Limits {
    /// Change a limit on what an input may ask for, as an error names it
    #[arg(long = "limit", value_name = "NAME=N", value_parser = limit, help_heading = "Limits")]
    pub(crate) changes: Vec<(Limit, u64)>,
}

/// What `--to` names.
#[derive(Clone, Copy, Debug)]
pub(crate) enum To {
    Format(Format),
    Runtime(&'static dyn Target),
}

fn to(name: &str) -> Result<To> {
    if let Some(target) = targets::named(name) {
        return Ok(To::Runtime(target));
    }
    name.parse().map(To::Format).map_err(|error: Error| {
        let runtimes: Vec<_> = targets::ALL.iter().map(|target| target.name()).collect();
        let help = format!("{}, or {}", error.help().unwrap_or_default(), runtimes.join(", "));
        Error::invalid(format!("`{name}` is neither a format nor a runtime")).with_help(help)
    })
}

fn pair(text: &str) -> Result<(String, String)> {
    let (left, right) = text.split_once('=').ok_or_else(|| Error::invalid("it needs an `=`"))?;
    Ok((left.to_owned(), right.to_owned()))
}

fn part(text: &str) -> Result<(usize, usize)> {
    if let Some((part, count)) = text.split_once('/')
        && let (Ok(part), Ok(count)) = (part.trim().parse(), count.trim().parse())
    {
        return Ok((part, count));
    }
    Err(Error::invalid("expected a part and their number, such as 2/8"))
}

fn limit(text: &str) -> Result<(Limit, u64)> {
    let (name, value) = pair(text)?;
    Ok((name.parse()?, size(&value)?))
}

/// `5GB` is decimal and `5GiB` binary, as in transformers.
fn size(text: &str) -> Result<u64> {
    let (number, unit) =
        text.split_at(text.find(|c: char| c.is_ascii_alphabetic()).unwrap_or(text.len()));
    let unit = unit.to_ascii_uppercase();
    let unit = unit.strip_suffix('B').unwrap_or(&unit);
    let (prefix, base) = unit.strip_suffix('I').map_or((unit, 1000f64), |prefix| (prefix, 1024.0));
    let power = ["", "K", "M", "G", "T"].iter().position(|known| *known == prefix);
    let bytes = number
        .trim()
        .parse::<f64>()
        .ok()
        .zip(power)
        .map(|(number, power)| number * base.powi(power as i32));
    bytes
        .filter(|bytes| *bytes >= 1.0)
        .map(|bytes| bytes as u64)
        .ok_or_else(|| Error::invalid("expected a size such as 5GB, 500MiB or 4096"))
}

#[cfg(test)]
mod tests {
    use super::size;

    #[test]
    fn sizes_are_decimal_or_binary() {
        for (text, bytes) in
            [("5GB", 5_000_000_000), ("1.5 KiB", 1536), ("200m", 200_000_000), ("4096", 4096)]
        {
            assert_eq!(size(text).unwrap(), bytes);
        }
        assert!(["", "0", "-1GB", "5XB", "GB"].iter().all(|text| size(text).is_err()));
    }
}

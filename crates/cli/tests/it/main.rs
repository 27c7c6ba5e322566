//! The binary, as scripts and people use it.

mod contract;
#[cfg(unix)]
mod docs;
#[cfg(feature = "hub")]
mod hub;
mod parts;
#[cfg(all(unix, feature = "hub"))]
mod proxy;
#[cfg(target_os = "linux")]
mod recipes;
mod safety;
#[cfg(feature = "hub")]
#[expect(dead_code, reason = "the Hub's own tests use the rest")]
#[path = "../../../hub/tests/it/server.rs"]
mod server;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

const BINARY: &str = env!("CARGO_BIN_EXE_tensorferry");

fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(path)
}

/// A folder to run in, with a copy of the samples.
struct Workspace(tempfile::TempDir);

struct Run {
    status: Option<i32>,
    out: String,
    err: String,
}

impl From<Output> for Run {
    fn from(output: Output) -> Self {
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Self { status: output.status.code(), out: text(output.stdout), err: text(output.stderr) }
    }
}

impl Workspace {
    fn new() -> Self {
        let workspace = Self(tempfile::tempdir().unwrap());
        for folder in ["samples", "samples/tiny-llama"] {
            fs::create_dir(workspace.path(folder)).unwrap();
            for entry in repository(folder)
                .read_dir()
                .unwrap()
                .map(Result::unwrap)
                .filter(|entry| entry.path().is_file())
            {
                fs::copy(entry.path(), workspace.path(folder).join(entry.file_name())).unwrap();
            }
        }
        workspace
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// What has been made in it.
    fn files(&self) -> Vec<String> {
        let names = self
            .0
            .path()
            .read_dir()
            .unwrap()
            .map(|entry| entry.unwrap().file_name().into_string().unwrap());
        let mut names: Vec<String> = names.filter(|name| name != "samples").collect();
        names.sort();
        names
    }

    fn command(&self, args: &str) -> Command {
        let mut command = Command::new(BINARY);
        command
            .args(args.split_whitespace())
            .current_dir(self.0.path())
            .env_remove("CLICOLOR_FORCE");
        command
    }

    fn run(&self, args: &str) -> Run {
        self.command(args).output().unwrap().into()
    }

    /// Runs a shell's line, in which `tensorferry` is the binary.
    #[cfg(unix)]
    fn shell(&self, line: &str) -> Run {
        let path = format!(
            "{}:{}",
            Path::new(BINARY).parent().unwrap().display(),
            std::env::var("PATH").unwrap()
        );
        Command::new("sh")
            .args(["-c", line])
            .env("PATH", path)
            .env("NO_COLOR", "1")
            .current_dir(self.0.path())
            .output()
            .unwrap()
            .into()
    }

    /// A safetensors file with this header, and `data` zero bytes.
    fn write_safetensors(&self, name: &str, header: &str, data: u64) {
        fs::write(
            self.path(name),
            [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat(),
        )
        .unwrap();
        fs::File::options()
            .write(true)
            .open(self.path(name))
            .unwrap()
            .set_len(8 + header.len() as u64 + data)
            .unwrap();
    }
}

//! Every command on a model that a Hub on loopback serves.

use std::fs;
use std::process::Command;

use crate::server::{Answer, COMMIT, Gate, Request, Server, model};
use crate::{Run, Workspace};

const LLAMA: &str = "samples/tiny-llama";

impl Workspace {
    /// The names and contents of the files in `folder`.
    fn contents(&self, folder: &str) -> Vec<(String, Vec<u8>)> {
        let mut files = Vec::new();
        for entry in self.path(folder).read_dir().unwrap().map(Result::unwrap) {
            files.push((entry.file_name().into_string().unwrap(), fs::read(entry.path()).unwrap()));
        }
        files.sort();
        files
    }

    /// Serves `folder`, with each answer passed through `bend`.
    fn serve(
        &self,
        folder: &str,
        bend: impl Fn(&Request, Answer) -> Answer + Send + Sync + 'static,
    ) -> Server {
        let answer = model(&self.contents(folder));
        Server::new(move |request, _| bend(request, answer(request)))
    }

    fn command_on(&self, server: &Server, args: &str) -> Command {
        let mut command = self.command(args);
        for name in ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE", "HF_TOKEN"] {
            command.env_remove(name);
        }
        command.env("HF_ENDPOINT", &server.url).env("HF_HOME", self.path("samples/home"));
        command.env("HF_HUB_CACHE", self.path("samples/cache"));
        command
    }

    fn run_on(&self, server: &Server, args: &str) -> Run {
        self.command_on(server, args).output().unwrap().into()
    }

    /// Writes `name`, which has `count` different tensors of `len` bytes.
    fn write_many(&self, name: &str, count: usize, len: usize) {
        let entry = |n: usize| {
            let offsets = [n * len, (n + 1) * len];
            format!(r#""t{n}":{{"dtype":"U8","shape":[{len}],"data_offsets":{offsets:?}}}"#)
        };
        let header = format!("{{{}}}", Vec::from_iter((0..count).map(entry)).join(","));
        let mut bytes = [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat();
        for number in 0..count as u32 {
            bytes.extend(number.to_le_bytes().repeat(len / 4));
        }
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), bytes).unwrap();
    }
}

#[track_caller]
fn succeeds(run: Run) -> Run {
    assert_eq!(run.status, Some(0), "{}", run.err);
    run
}

fn downloaded(server: &Server) -> usize {
    server.ranges().iter().map(|range| range.len()).sum()
}

#[test]
fn every_spelling_of_an_address_converts_as_the_folder_does() {
    let workspace = Workspace::new();
    let server = workspace.serve(LLAMA, |_, answer| answer);
    succeeds(workspace.run(&format!("convert {LLAMA} local.gguf")));
    let local = fs::read(workspace.path("local.gguf")).unwrap();
    for address in [
        "hf://org/tiny-llama",
        "hf://models/org/tiny-llama@v1",
        "https://huggingface.co/org/tiny-llama/tree/main",
        "hf.co/org/tiny-llama",
        &format!("{}/org/tiny-llama", server.url),
    ] {
        succeeds(workspace.run_on(&server, &format!("convert {address} remote.gguf -f")));
        assert!(fs::read(workspace.path("remote.gguf")).unwrap() == local, "{address}");
    }
    for page in ["blob/main/model.safetensors", "resolve/main/model.safetensors?download=true"] {
        let args = format!("diff https://huggingface.co/org/name/{page} {LLAMA}");
        succeeds(workspace.run_on(&server, &args));
    }
    let run = workspace.run_on(&server, "inspect https://other.invalid/org/name");
    assert!(run.status == Some(2) && run.err.contains("not a model's address"), "{}", run.err);
}

#[test]
fn a_corrupt_download_of_any_format_leaves_no_output() {
    let workspace = Workspace::new();
    workspace.write_many("many.safetensors", 20, 20_000);
    for format in ["safetensors", "pt", "pdparams"] {
        succeeds(workspace.run(&format!("convert many.safetensors {format}/m.{format}")));
        let server = workspace.serve(format, |request, mut answer| {
            if let Some(range) = request.range().filter(|range| range.contains(&210_000)) {
                answer.body[210_000 - range.start] ^= 1;
            }
            answer
        });
        let before = workspace.files();
        let run = workspace.run_on(&server, "convert hf://org/name out.safetensors");
        // A torch file has a CRC too, and either may be the first to show it.
        let is_named = ["SHA-256", "CRC-32"].iter().any(|sum| run.err.contains(sum));
        assert!(run.status == Some(2) && is_named, "{format}: {}", run.err);
        assert_eq!(workspace.files(), before);
    }
}

#[test]
fn thousands_of_small_tensors_take_a_few_requests() {
    let workspace = Workspace::new();
    workspace.write_many("many.safetensors", 2000, 2000);
    for format in ["safetensors", "pt", "pdparams"] {
        succeeds(workspace.run(&format!("convert many.safetensors {format}/m.{format}")));
        let server = workspace.serve(format, |_, answer| answer);
        succeeds(workspace.run_on(&server, "convert hf://org/name out.safetensors -f"));
        succeeds(workspace.run("diff many.safetensors out.safetensors"));
        assert!(server.ranges().len() < 20, "{format}: {}", server.ranges().len());
        assert_eq!(downloaded(&server), workspace.contents(format)[0].1.len(), "{format}");
    }
}

#[test]
fn only_the_chosen_tensors_are_downloaded() {
    let workspace = Workspace::new();
    workspace.write_many("m/model.safetensors", 10, 200_000);
    let server = workspace.serve("m", |_, answer| answer);
    succeeds(workspace.run_on(&server, "convert hf://a/b x.safetensors --include t3 --include t7"));
    assert!((400_000..420_000).contains(&downloaded(&server)), "{:?}", server.ranges());
}

#[test]
fn a_part_downloads_only_its_share() {
    let workspace = Workspace::new();
    workspace.write_many("m/model.safetensors", 9, 200_000);
    let server = workspace.serve("m", |_, answer| answer);
    succeeds(workspace.run_on(&server, "convert hf://a/b out/ --max-shard-size 200KB --part 2/3"));
    assert!((600_000..620_000).contains(&downloaded(&server)), "{:?}", server.ranges());
}

#[test]
fn a_small_model_is_quantised_for_vllm_from_one_download() {
    const BYTES: usize = 4 * 512 * 512;
    let workspace = Workspace::new();
    let mut tensors = tensorferry::TensorMap::new();
    let linear = ["q_proj", "k_proj", "v_proj", "o_proj"].map(|it| format!("model.layers.0.{it}"));
    for (seed, module) in linear.iter().map(String::as_str).chain(["lm_head"]).enumerate() {
        let values = (0..BYTES / 4).map(|at| ((at + seed) % 251) as f32).collect();
        let tensor = tensorferry::Tensor::from_vec(values, &[512, 512]).unwrap();
        tensors.insert(format!("{module}.weight"), tensor).unwrap();
    }
    fs::create_dir(workspace.path("m")).unwrap();
    fs::write(workspace.path("m/config.json"), r#"{"model_type": "llama"}"#).unwrap();
    tensorferry::save(&tensors, workspace.path("m/model.safetensors")).unwrap();
    for dtype in ["fp8_block", "int4", "nvfp4"] {
        let server = workspace.serve("m", |_, answer| answer);
        let options = format!("--to vllm --dtype {dtype} --allow-incomplete");
        succeeds(workspace.run(&format!("convert m local-{dtype}/ {options}")));
        succeeds(workspace.run_on(&server, &format!("convert hf://a/b {dtype}/ {options}")));
        let read =
            |folder: &str| fs::read(workspace.path(folder).join("model.safetensors")).unwrap();
        assert!(read(dtype) == read(&format!("local-{dtype}")), "{dtype}");
        assert!(downloaded(&server) < 5 * BYTES + 20_000, "{dtype}: {:?}", server.ranges());
    }
}

#[test]
fn shards_are_opened_side_by_side() {
    let workspace = Workspace::new();
    workspace.write_many("many.safetensors", 6, 1000);
    succeeds(workspace.run("convert many.safetensors m/ --max-shard-size 1100"));
    for has_index in [true, false] {
        if !has_index {
            fs::remove_file(workspace.path("m/model.safetensors.index.json")).unwrap();
        }
        let gate = Gate::default();
        let server = workspace.serve("m", move |request, answer| {
            if request.path.contains("-of-") { gate.pass(6, answer) } else { answer }
        });
        succeeds(workspace.run_on(&server, "inspect hf://org/name"));
    }
}

#[test]
fn diff_and_infer_download_nothing_twice() {
    let workspace = Workspace::new();
    workspace.write_many("m/model.safetensors", 12, 100_000);
    succeeds(workspace.run("convert m renamed.safetensors --rename t*=u*"));
    for (command, status) in [("diff", 1), ("infer", 0)] {
        let server = workspace.serve("m", |_, answer| answer);
        let run = workspace.run_on(&server, &format!("{command} hf://a/b renamed.safetensors"));
        assert_eq!(run.status, Some(status), "{}", run.err);
        assert_eq!(downloaded(&server), workspace.contents("m")[0].1.len());
    }
}

#[test]
fn offline_a_cache_that_lacks_files_is_reported() {
    let workspace = Workspace::new();
    let server = workspace.serve(LLAMA, |_, answer| answer);
    let cache = workspace.path("samples/cache/models--org--name");
    for folder in ["snapshots", "trees"] {
        fs::create_dir_all(cache.join(folder)).unwrap();
    }
    // The weights in another format are no loss.
    let names = workspace.contents(LLAMA).into_iter().map(|(name, _)| name);
    let names = names.chain(["pytorch_model.bin".to_owned(), "cover.png".to_owned()]);
    let files = serde_json::Map::from_iter(names.map(|name| (name, serde_json::json!({}))));
    let tree = serde_json::json!({ "format_version": 1, "files": files });
    fs::write(cache.join(format!("trees/{COMMIT}.json")), tree.to_string()).unwrap();
    fs::remove_file(workspace.path(LLAMA).join("tokenizer_config.json")).unwrap();
    fs::rename(workspace.path(LLAMA), cache.join("snapshots").join(COMMIT)).unwrap();

    let convert = |output: &str| {
        let args = format!("convert hf://org/name@{COMMIT} {output}");
        Run::from(workspace.command_on(&server, &args).env("HF_HUB_OFFLINE", "1").output().unwrap())
    };
    for output in ["m.gguf", "out/"] {
        let run = convert(output);
        let names_it = run.err.contains("`tokenizer_config.json`, but the cache lacks it");
        assert!(run.status == Some(2) && names_it, "{}", run.err);
    }
    let run = succeeds(convert("m.safetensors"));
    assert!(run.err.contains("lacks 3 files"), "{}", run.err);
    let snapshot = cache.join("snapshots").join(COMMIT);
    fs::write(snapshot.join("tokenizer_config.json"), "{}").unwrap();
    succeeds(convert("out/"));

    // Of two formats, the one that is there is read, though the other is preferred online.
    fs::rename(snapshot.join("model.safetensors"), snapshot.join("pytorch_model.bin")).unwrap();
    succeeds(convert("again/"));
    assert!(server.requests().is_empty());
}

#[cfg(unix)]
#[test]
fn a_wait_is_announced_while_it_lasts_and_ctrl_c_ends_it() {
    use std::io::{BufRead, BufReader};

    let workspace = Workspace::new();
    workspace.write_many("m/model.safetensors", 2, 100_000);
    let server = workspace.serve("m", |request, answer| match request.range() {
        Some(range) if range.start > 0 => Answer::new(429).with("retry-after", 500),
        _ => answer,
    });
    let mut command = workspace.command_on(&server, "convert hf://org/name out.safetensors");
    let mut child = command.stderr(std::process::Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(child.stderr.take().unwrap()).lines().map(Result::unwrap);
    assert!(lines.any(|line| line.contains("warning:") && line.contains("waiting 500 s")));
    succeeds(workspace.shell(&format!("kill -INT {}", child.id())));
    assert_eq!(child.wait().unwrap().code(), Some(2));
    assert_eq!(workspace.files(), ["m"]);
}

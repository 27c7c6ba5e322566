//! Signals, full disks, closed pipes, damage, and hostile files under a cap on memory and time.

use std::fs;
use std::process::{Command, Stdio};

use crate::Workspace;

fn write_large(workspace: &Workspace) {
    let header = r#"{"w":{"dtype":"F32","shape":[268435456],"data_offsets":[0,1073741824]}}"#;
    workspace.write_safetensors("large.safetensors", header, 1 << 30);
    fs::write(workspace.path("old.gguf"), "old").unwrap();
}

#[test]
fn a_signal_leaves_the_old_file_and_what_sigkill_leaves_goes_with_the_next_run() {
    for (signal, status, files) in [("INT", Some(2), 2), ("TERM", Some(2), 2), ("KILL", None, 4)] {
        let workspace = Workspace::new();
        write_large(&workspace);
        let mut command =
            workspace.command("convert large.safetensors old.gguf --dtype f16 --force --threads 1");
        let mut child = command.stderr(Stdio::null()).spawn().unwrap();
        while workspace.files().len() < 4 {
            assert!(child.try_wait().unwrap().is_none());
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
        Command::new("sh")
            .args(["-c", &format!("kill -{signal} {}", child.id())])
            .status()
            .unwrap();
        assert_eq!(
            (child.wait().unwrap().code(), workspace.files().len()),
            (status, files),
            "{signal}"
        );
        assert_eq!(fs::read(workspace.path("old.gguf")).unwrap(), b"old");
        workspace.run("convert samples/checkpoint.pt next.safetensors");
        assert_eq!(workspace.files(), ["large.safetensors", "next.safetensors", "old.gguf"]);
    }
}

#[test]
fn a_model_may_have_more_files_than_can_be_open() {
    let workspace = Workspace::new();
    fs::create_dir(workspace.path("m")).unwrap();
    for part in 1..=300 {
        let header = format!(r#"{{"t{part}":{{"dtype":"U8","shape":[1],"data_offsets":[0,1]}}}}"#);
        workspace.write_safetensors(&format!("m/model-{part:05}-of-00300.safetensors"), &header, 1);
    }
    let run =
        workspace.shell("ulimit -n 128; tensorferry convert m a.pt && tensorferry diff m a.pt");
    assert_eq!(run.status, Some(0), "{}", run.err);
}

#[test]
fn sigterm_ends_a_command_that_only_reads_with_the_status_of_an_error() {
    let workspace = Workspace::new();
    write_large(&workspace);
    for args in ["inspect large.safetensors --stats", "diff large.safetensors large.safetensors"] {
        let mut child = workspace.command(args).stdout(Stdio::null()).spawn().unwrap();
        // It catches signals before it opens anything.
        let descriptors = format!("/proc/{}/fd", child.id());
        let is_input = |entry: fs::DirEntry| {
            fs::read_link(entry.path()).is_ok_and(|file| file.ends_with("large.safetensors"))
        };
        while !fs::read_dir(&descriptors).unwrap().flatten().any(is_input) {
            assert!(child.try_wait().unwrap().is_none());
        }
        workspace.shell(&format!("kill -TERM {}", child.id()));
        assert_eq!(child.wait().unwrap().code(), Some(2), "{args}");
    }
}

#[test]
fn a_write_that_fails_for_space_leaves_the_old_file() {
    let workspace = Workspace::new();
    write_large(&workspace);
    let run =
        workspace.shell("ulimit -f 100; tensorferry convert large.safetensors old.gguf --force");
    assert!(run.status == Some(2) && run.err.contains("error: old.gguf"), "{}", run.err);
    assert_eq!(
        (workspace.files().len(), fs::read(workspace.path("old.gguf")).unwrap()),
        (2, b"old".into())
    );
}

#[test]
fn a_closed_pipe_ends_quietly() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let output =
        Workspace::new().command("inspect samples/tiny-llama").stdout(writer).output().unwrap();
    assert_eq!((output.status.code(), output.stderr), (Some(0), Vec::new()));
}

#[test]
fn verify_finds_a_flipped_bit_that_opening_does_not() {
    let workspace = Workspace::new();
    let path = workspace.path("samples/checkpoint.pt");
    let weights =
        tensorferry::TensorStore::tensor(&tensorferry::open(&path).unwrap(), "module.head.weight")
            .unwrap()
            .to_bytes()
            .unwrap();
    let mut bytes = fs::read(&path).unwrap();
    let at = bytes.windows(weights.len()).position(|window| window == weights).unwrap();
    bytes[at] ^= 1;
    fs::write(&path, bytes).unwrap();
    assert_eq!(workspace.run("inspect samples/checkpoint.pt").status, Some(0));
    for args in
        ["inspect samples/checkpoint.pt --verify", "convert samples/checkpoint.pt laundered.pt"]
    {
        let run = workspace.run(args);
        assert!(run.status == Some(2) && run.err.contains("CRC-32"), "{}", run.err);
    }
}

#[test]
fn a_pickles_code_is_listed_and_never_run() {
    let workspace = Workspace::new();
    workspace.run("convert samples/checkpoint.pt m.pdparams");
    let pickle = fs::read(workspace.path("m.pdparams")).unwrap();
    // Before the pickle's end: call a function, and drop its result.
    let call = b"cos\nmkdir\n(X\x03\0\0\0rantR0.";
    fs::write(workspace.path("m.pdparams"), [&pickle[..pickle.len() - 1], call].concat()).unwrap();
    assert!(workspace.run("inspect m.pdparams").out.contains("! os.mkdir"));
    assert_eq!(workspace.files(), ["m.pdparams"]);
}

#[test]
fn what_a_file_claims_is_refused_in_little_memory_and_time() {
    let huge = (1u64 << 40).to_le_bytes();
    let gguf = |rest: &[&[u8]]| [&b"GGUF\x03\0\0\0"[..], &rest.concat()].concat();
    let doubling: Vec<u8> = [&b"\x80\x02]"[..], &b"2\x86".repeat(60), b"."].concat();
    for (bytes, cause) in [
        (b"\xff\xff\xff\xff\0\0\0\0{\"a\"".to_vec(), "truncated"),
        (gguf(&[&huge, &[0; 8]]), "`tensors` limit"),
        (gguf(&[&[0; 8], &1u64.to_le_bytes(), &huge, &[0; 64]]), "truncated"),
        ([&b"\x80\x04\x8e"[..], &huge, &[0; 64]].concat(), "truncated"),
        ([&b"\x80\x02]"[..], &b"\x85".repeat(100_000), b"."].concat(), "`depth` limit"),
        (doubling, "no tensors"),
    ] {
        let workspace = Workspace::new();
        fs::write(workspace.path("hostile"), bytes).unwrap();
        let run =
            workspace.shell("ulimit -v 400000; ulimit -t 20; tensorferry convert hostile out.pt");
        assert!(run.status == Some(2) && run.err.contains(cause), "{cause}: {}", run.err);
    }
}

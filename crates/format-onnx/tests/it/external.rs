//! External data, which comes from the model's folder alone.

use std::fs;
use std::path::Path;

use tensorferry_onnx::store::{Limit, Limits, LocalFolder};
use tensorferry_onnx::{Checkpoint, ErrorKind, ReadOptions, Result, TensorStore, open};

use crate::build::*;
use crate::{fixture, fixture_bytes, read, source, values};

/// Two bytes, by these keys of `external_data`.
fn pointing(entries: &[(&str, &str)]) -> Bytes {
    let entries = entries.iter().flat_map(|(key, value)| pair(13, key, value)).collect();
    model(&[initializer("w", 2, &[2], [entries, number(14, 1)].concat())])
}

/// Has `outside`, and beside it the folder `model` with `data` and `sub/data`.
fn folders() -> tempfile::TempDir {
    let top = tempfile::tempdir().unwrap();
    fs::create_dir_all(top.path().join("model/sub")).unwrap();
    for (path, text) in [("outside", "xy"), ("model/data", "abcd"), ("model/sub/data", "ef")] {
        fs::write(top.path().join(path), text).unwrap();
    }
    top
}

fn open_in(top: &Path, entries: &[(&str, &str)]) -> Result<Checkpoint> {
    fs::write(top.join("model/m.onnx"), pointing(entries)).unwrap();
    open(top.join("model/m.onnx"))
}

fn data(model: Result<Checkpoint>) -> Vec<u8> {
    model.unwrap().tensor("w").unwrap().to_bytes().unwrap()
}

#[test]
fn the_onnx_packages_external_data_is_read() {
    let model = open(fixture("external.onnx")).unwrap();
    assert_eq!((values(&model, "a"), values(&model, "b")), (vec![1., 2.], vec![3., 4., 5.]));
    assert_eq!(model.variant, "IR version 10, 1 external file");

    let alone = read(&fixture_bytes("external.onnx")).unwrap_err();
    assert!(alone.message().contains("`external.data`"), "{alone}");
}

#[test]
fn a_location_is_from_the_models_folder() {
    let top = folders();
    assert_eq!(data(open_in(top.path(), &[("location", "data")])), b"ab");
    assert_eq!(data(open_in(top.path(), &[("location", "./data"), ("offset", "2")])), b"cd");
    assert_eq!(data(open_in(top.path(), &[("location", "sub/data"), ("length", "2")])), b"ef");

    let (file, folder) = (source(&pointing(&[("location", "data")])), LocalFolder::new(top.path()));
    let options = ReadOptions::default();
    assert_eq!(
        data(tensorferry_onnx::read(file, Some((&folder, "model/sub/m.onnx")), &options)),
        b"ef"
    );
}

#[test]
fn a_location_outside_the_folder_is_refused() {
    let top = folders();
    let absolute = top.path().join("outside");
    for location in ["../outside", "sub/../../outside", "..\\outside", absolute.to_str().unwrap()] {
        let error = open_in(top.path(), &[("location", location)]).unwrap_err();
        assert!(error.message().contains("outside its folder"), "{error}");
    }
}

#[cfg(unix)]
#[test]
fn a_link_is_followed_only_within_the_folder_or_a_cache() {
    let top = folders();
    let link = |to, from| std::os::unix::fs::symlink(to, top.path().join(from)).unwrap();
    link("../outside", "model/file");
    link("..", "model/up");
    link("sub/data", "model/inside");
    for location in ["file", "up/outside"] {
        let error = open_in(top.path(), &[("location", location)]).unwrap_err();
        assert!(error.message().contains("is a link that leads outside"), "{error}");
    }
    assert_eq!(data(open_in(top.path(), &[("location", "inside")])), b"ef");

    // As in a Hugging Face cache, with `model` for its blobs.
    fs::create_dir(top.path().join("snapshot")).unwrap();
    link("../model/m.onnx", "snapshot/m.onnx");
    link("../model/data", "snapshot/inside");
    assert_eq!(data(open(top.path().join("snapshot/m.onnx"))), b"ab");
}

#[test]
fn missing_or_wrong_data_is_an_error_at_once() {
    let top = folders();
    fs::write(top.path().join("model/lfs"), "version https://git-lfs.github.com/spec/v1\n")
        .unwrap();
    for (entries, cause) in [
        (&[("location", "gone")][..], "`gone` is missing"),
        (&[("location", "lfs")], "Git LFS pointer"),
        (&[("location", "data"), ("offset", "3")], "truncated"),
        (&[("location", "data"), ("offset", "18446744073709551615")], "truncated"),
        (&[("location", "data"), ("offset", "-1")], "not a count of bytes"),
        (&[("location", "data"), ("length", "3")], "takes 2 bytes, but it has 3"),
        (&[], "no location"),
    ] {
        let error = open_in(top.path(), entries).unwrap_err();
        assert!(error.message().contains(cause), "{error}");
    }
}

#[test]
fn the_same_bytes_cannot_be_listed_without_end() {
    let mut graph = vec![weight("w", &[10_000])];
    graph.extend((0..200).map(|index| node(&format!("Identity_{index}"), &["w"])));
    let options = ReadOptions::default().with_limits(Limits::default().with(Limit::Expansion, 0));
    assert_eq!(crate::read_with(&model(&graph), &options).unwrap_err().kind(), ErrorKind::Limit);
    assert_eq!(read(&model(&graph)).unwrap().tensors.len(), 201);
}

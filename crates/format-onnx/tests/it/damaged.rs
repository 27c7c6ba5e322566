//! Other formats, damage, and the limits.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use tensorferry_onnx::store::{Limit, Limits};
use tensorferry_onnx::{ErrorKind, ReadOptions, sniff};

use crate::build::*;
use crate::{fixture_bytes, read, read_with, seeded, source};

const FIXTURES: [&str; 4] = ["types.onnx", "nested.onnx", "torchscript.onnx", "dynamo.onnx"];

#[test]
fn a_model_is_sniffed_even_if_cut_short() {
    for file in FIXTURES.map(fixture_bytes) {
        assert!(sniff(&source(&file)).unwrap() && sniff(&source(&file[..60])).unwrap());
    }
    let graph = bytes(7, weight("w", &[1]));
    let late = [number(1, 3), bytes(6, [b'a'; 100_000]), bytes(8, number(2, 9)), graph];
    assert!(sniff(&source(&late.concat())).unwrap());
}

#[test]
fn other_files_are_not_sniffed() {
    let graph = bytes(7, weight("w", &[1]));
    let others: [(&str, Bytes); 10] = [
        ("empty", Vec::new()),
        ("zeros", vec![0; 100]),
        ("text", b"version https://git-lfs.github.com/spec/v1\n".to_vec()),
        ("safetensors", [&0x3a_0108u64.to_le_bytes()[..], b"{\"a\":"].concat()),
        ("pickle", b"\x80\x02}q\x00.".to_vec()),
        ("an ONNX tensor", tensor("w", 1, &[3], bytes(9, [0; 12]))),
        ("a SavedModel", [number(1, 1), bytes(2, bytes(1, "meta"))].concat()),
        ("Core ML", [number(1, 4), bytes(2, "io"), bytes(500, "net")].concat()),
        ("no version", graph),
        ("no graph in field 7", [number(1, 4), bytes(7, number(1, 1))].concat()),
    ];
    for (what, file) in others {
        assert!(!sniff(&source(&file)).unwrap(), "{what}");
    }
    assert_eq!(read(b"GGUF\x03\0\0\0").unwrap_err().message(), "it is not an ONNX model");
}

#[test]
fn a_file_cut_anywhere_before_its_graph_ends_is_truncated() {
    let file = fixture_bytes("torchscript.onnx");
    // The last four bytes are the opset.
    for len in (0..file.len()).filter(|&len| len != file.len() - 4) {
        assert_eq!(read(&file[..len]).unwrap_err().kind(), ErrorKind::Truncated, "{len}");
    }
}

#[test]
fn damage_is_named() {
    let whole = model(&[weight("w", &[1])]);
    for (file, cause) in [
        ([&whole[..], &[0; 9]].concat(), "no field begins"),
        (whole.repeat(2), "a second graph"),
        (model(&[weight("w", &[1]), number(5, 1)]), "wrong type"),
        (model(&[bytes(5, [0x42, 9, b'w'])]), "past the end of its message"),
        (model(&[bytes(5, [0xff; 11])]), "longer than 10 bytes"),
        (model(&[bytes(5, bytes(8, [0xff]))]), "not UTF-8"),
        (model(&[initializer("w", 1, &[u64::MAX], Vec::new())]), "negative"),
        (model(&[initializer("w", 1, &[1 << 40, 1 << 40], Vec::new())]), "too large"),
    ] {
        let error = read(&file).unwrap_err();
        assert!(error.message().contains(cause) && error.file() == Some("test.onnx"), "{error}");
    }
}

#[test]
fn each_limit_is_named_when_it_is_passed() {
    let nest = |depth| (0..depth).fold(weight("w", &[1]), |inner, _| branch(&[inner]));
    let many = (0..11).flat_map(|index| weight(&format!("w{index}"), &[1])).collect();
    for (limit, value, graph) in [
        (Limit::Depth, 100, nest(100)),
        (Limit::Tensors, 10, many),
        (Limit::HeaderBytes, 5000, weight(&"w".repeat(5000), &[1])),
        (Limit::HeaderBytes, 5000, bytes(1, []).repeat(100)),
        (Limit::HeaderBytes, 5000, number(99, 0).repeat(1000)),
    ] {
        let options = ReadOptions::default().with_limits(Limits::default().with(limit, value));
        let error = read_with(&model(&[graph]), &options).unwrap_err();
        assert!(
            error.kind() == ErrorKind::Limit && error.message().contains(limit.name()),
            "{error}"
        );
    }
    assert_eq!(read(&model(&[nest(99)])).unwrap().tensors.len(), 1);

    // Data is no part of the header, even with a field for each element.
    let options =
        ReadOptions::default().with_limits(Limits::default().with(Limit::HeaderBytes, 5000));
    let unpacked = initializer("w", 2, &[10_000], number(5, 1).repeat(10_000));
    assert_eq!(read_with(&model(&[unpacked]), &options).unwrap().tensors.len(), 1);
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn random_bytes_are_not_sniffed(version in 1..12u8, tail in vec(any::<u8>(), 0..200)) {
        prop_assert!(!sniff(&source(&[vec![8, version], tail].concat()))?);
    }

    #[test]
    fn changed_bytes_give_whole_tensors_or_an_error(
        name in select(&FIXTURES[..]),
        changes in vec(any::<(Index, u8)>(), 1..4),
    ) {
        let mut file = fixture_bytes(name);
        for (place, byte) in changes {
            *place.get_mut(&mut file) = byte;
        }
        match read_with(&file, &ReadOptions::default().with_root(".")) {
            Err(error) => prop_assert_eq!(error.file(), Some("test.onnx")),
            Ok(model) => {
                for (_, tensor) in model.tensors.iter().filter(|(_, tensor)| tensor.check_readable().is_ok()) {
                    prop_assert!(tensor.byte_len() <= 8 * file.len() as u64);
                    if let Ok(bytes) = tensor.to_bytes() {
                        prop_assert_eq!(bytes.len() as u64, tensor.byte_len());
                    }
                }
            }
        }
    }
}

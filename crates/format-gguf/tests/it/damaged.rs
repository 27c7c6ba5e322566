use std::sync::Arc;

use tensorferry_gguf::store::{Array, ErrorKind, Limit, Limits, MemorySource, Source};
use tensorferry_gguf::{TensorStore, sniff};

use crate::{BIG, LITTLE, contents, encode, model, read, read_within};

/// `bytes` with `new` written `skip` bytes after the start of `marker`.
fn patched(bytes: &[u8], marker: &str, skip: usize, new: &[u8]) -> Vec<u8> {
    let at =
        bytes.windows(marker.len()).position(|window| window == marker.as_bytes()).unwrap() + skip;
    [&bytes[..at], new, &bytes[at + new.len()..]].concat()
}

#[test]
fn every_cut_is_truncated_or_loses_only_padding() {
    for bytes in [LITTLE, BIG] {
        let whole = read(bytes).unwrap();
        let data_end = bytes.len() - (64 - 34);
        for len in 0..bytes.len() {
            let source: Arc<dyn Source> = Arc::new(MemorySource::new("cut", &bytes[..len]));
            assert_eq!(sniff(&source).unwrap(), len >= 4);
            if len < data_end {
                assert_eq!(
                    read(&bytes[..len]).unwrap_err().kind(),
                    ErrorKind::Truncated,
                    "cut at {len}"
                );
            } else {
                assert_eq!(contents(&read(&bytes[..len]).unwrap()), contents(&whole));
            }
        }
    }
}

#[test]
fn any_changed_byte_gives_an_error_with_the_files_name_or_readable_tensors() {
    for at in 0..LITTLE.len() {
        for byte in [0, 1, 9, 0x7f, 0xff] {
            match read(&patched(LITTLE, "GGUF", at, &[byte])) {
                Ok(file) => assert_eq!(contents(&file).len(), file.names().count()),
                Err(error) => assert_eq!(error.file(), Some("test.gguf")),
            }
        }
    }
}

#[test]
fn each_fault_is_named() {
    let two = encode(&model(2));
    // After a name come the rank, one extent, the type and the offset.
    let (extent, dtype, offset) = (2 + 4, 2 + 4 + 8, 2 + 4 + 8 + 4);
    let cases = [
        (patched(&two, "GGUF", 0, b"GGML"), "not a GGUF file"),
        (patched(&two, "GGUF", 4, &[1]), "version 1 is obsolete"),
        (patched(&two, "GGUF", 4, &[0, 0, 0, 4]), "version 4 is unknown"),
        (patched(&two, "GGUF", 16, &[0xff; 8]), "truncated"),
        (patched(&two, "t1", 0, b"t0"), "tensor `t0`: duplicate name"),
        (patched(&two, "t1", 0, b"\xff"), "not UTF-8"),
        (patched(&two, "t1", offset, &[0]), "tensor `t1`: its data overlaps that of `t0`"),
        (patched(&two, "t0", extent, &[9]), "overlaps"),
        (patched(&two, "t1", offset, &[4]), "not aligned"),
        (patched(&two, "t1", offset, &(u64::MAX - 31).to_le_bytes()), "truncated"),
        (patched(&two, "t1", extent, &[0xff; 8]), "too large"),
        (patched(&two, "t1", dtype, &[200]), "tensor `t1`: ggml type 200 is unknown"),
        (patched(&two, "t1", dtype, &[2]), "not whole q4_0 blocks"),
        (patched(LITTLE, "large", 0, b"small"), "duplicate key: `small`"),
        (patched(LITTLE, "flag", 4, &[13]), "unknown type 13"),
        (patched(LITTLE, "flag", 8, &[2]), "bool"),
        (patched(LITTLE, "alignment", 13, &[0]), "must be a positive u32"),
    ];
    for (bytes, expected) in cases {
        let error = read(&bytes).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn version_2_is_read() {
    assert_eq!(read(&patched(LITTLE, "GGUF", 4, &[2])).unwrap().variant, "version 2");
}

#[test]
fn bytes_that_no_tensor_claims_are_a_flaw() {
    let file = read(&[LITTLE, &[0; 100]].concat()).unwrap();
    let notice = &file.notices[0];
    assert!(
        notice.message.starts_with("100 B of test.gguf belong to no") && notice.flaw().is_some()
    );
}

#[test]
fn each_limit_is_named() {
    for (limit, low, enough) in
        [(Limit::Tensors, 2, 3), (Limit::Depth, 1, 2), (Limit::HeaderBytes, 200, 4000)]
    {
        let error = read_within(LITTLE, Limits::default().with(limit, low)).unwrap_err();
        assert!(
            error.kind() == ErrorKind::Limit && error.message().contains(limit.name()),
            "{error}"
        );
        read_within(LITTLE, Limits::default().with(limit, enough)).unwrap();
    }
}

#[test]
fn endless_nesting_does_not_overflow_the_stack() {
    let mut store = model(0);
    store.metadata_mut().insert("deep", Vec::<Array>::new());
    let bytes = encode(&store);
    let start = bytes.windows(4).position(|window| window == b"deep").unwrap() + 8;
    let level = [&9u32.to_le_bytes()[..], &1u64.to_le_bytes()].concat();
    let error = read(&[&bytes[..start], &level.repeat(200_000)].concat()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Limit);
}

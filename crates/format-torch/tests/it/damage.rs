//! Files that were cut, damaged or made to mislead.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tensorferry_torch::store::{ErrorKind, Flaw};
use tensorferry_torch::{Result, Tensor, TensorMap};

use crate::{FIXTURES, fixture, listing, positions, read};

#[test]
fn a_cut_at_any_length_is_truncation() {
    for name in FIXTURES.map(|row| row.0).iter().chain(&["odd.pt", "packed.pt"]) {
        let bytes = fixture(name);
        for len in 0..bytes.len() {
            let error = read(&bytes[..len]).unwrap_err();
            assert_eq!(
                (error.kind(), error.file()),
                (ErrorKind::Truncated, Some("test.pt")),
                "{name} at {len}"
            );
        }
    }
}

/// Asserts that the file is refused, once the last `old` in it has been overwritten with `new`.
#[track_caller]
fn assert_refused(mut bytes: Vec<u8>, old: &[u8], new: &[u8], words: &str) {
    let at = *positions(&bytes, old).last().unwrap();
    bytes[at..][..new.len()].copy_from_slice(new);
    let bytes = without_checksums(bytes);
    let error = read(&bytes).and_then(|checkpoint| listing(&checkpoint)).unwrap_err();
    assert!(error.to_string().contains(words), "{error}");
}

/// As torch saves it with its checksums turned off, so that damage reaches the parser.
fn without_checksums(mut bytes: Vec<u8>) -> Vec<u8> {
    for entry in positions(&bytes, b"PK\x01\x02") {
        bytes[entry + 16..entry + 20].fill(0);
    }
    bytes
}

/// One tensor of 300 bytes: its pickle has the storage's size, `K\0`, the shape and the strides.
fn simple() -> Result<Vec<u8>> {
    let mut store = TensorMap::new();
    store.insert("w", Tensor::full(7u8, &[300])?)?;
    tensorferry_torch::layout(&store)?.to_bytes()
}

#[test]
fn a_view_stays_inside_its_storage() -> Result<()> {
    assert_refused(
        simple()?,
        b"QK\0",
        b"QK\x01",
        "tensor `w`: the view reaches beyond its storage",
    );
    assert_refused(simple()?, b"(K\x01t", b"(K\x02t", "beyond its storage");
    assert_refused(simple()?, b"(J\x2c\x01\0\0", b"(J\xff\xff\xff\xff", "damaged");
    assert_refused(simple()?, b"cpuJ\x2c", b"cpuJ\x2d", "needs 301 bytes");
    assert_refused(simple()?, b"\x01\0\0\x000", b"\x01\0\0\x001", "storage `1` is missing");
    assert_refused(simple()?, b"ByteStorage", b"BiteStorage", "`torch.BiteStorage` is not known");
    assert_refused(
        simple()?,
        b"J\x2c\x01\0\0t(K\x01",
        b"J\xff\xff\xff\x7ft(K\0",
        "`expansion` limit",
    );
    assert_refused(simple()?, b"little", b"middle", "byte order");
    Ok(())
}

#[test]
fn the_directory_is_not_believed() -> Result<()> {
    assert_refused(fixture("views.pt"), b"data/1", b"data/0", "duplicate name");
    assert_refused(simple()?, b"data/0", b"data/1", "its directory calls");
    assert_refused(simple()?, b"PK\x03\x04", b"PK\0\0", "not where the directory says");
    for (name, offset, new, words) in [
        ("views.pt", 42, &[0, 0, 0, 0][..], "overlaps"),
        ("views.pt", 20, &[0xfe; 4], "overlaps"),
        ("views.pt", 24, &[1], "two sizes"),
        ("views.pt", 8, &[1], "encrypted"),
        ("views.pt", 10, &[12], "other than deflate"),
        ("views.pt", 28, &[0xff; 2], "makes no sense"),
        ("views-deflated.pt", 24, &[0xfe; 4], "`inflation` limit"),
        ("views-deflated.pt", 24, &[97], "does not unpack"),
    ] {
        let bytes = fixture(name);
        let entry = &bytes[positions(&bytes, b"views/data/0").last().unwrap() - 46..][..58];
        assert_refused(bytes.clone(), entry, &[&entry[..offset], new].concat(), words);
    }
    Ok(())
}

#[test]
fn a_storage_of_the_older_format_has_the_stated_size() {
    assert_refused(fixture("views-legacy.pt"), &24u64.to_le_bytes(), &[23], "stored with 23");
}

#[test]
fn a_changed_byte_fails_its_checksum() -> Result<()> {
    let mut bytes = simple()?;
    let data = positions(&bytes, &[7; 300])[0];
    bytes[data] = 8;
    let failures: Vec<_> =
        read(&bytes)?.checksums.iter().filter_map(|sum| sum.verify().err()).collect();
    assert!(matches!(&failures[..], [only] if only.message().contains("data/0`")));
    assert!(listing(&read(&bytes)?).unwrap_err().message().contains("CRC"));

    // This stride would repeat the first value.
    let mut bytes = simple()?;
    let stride = positions(&bytes, b"(K\x01t")[0] + 2;
    bytes[stride] = 0;
    assert!(read(&bytes).unwrap_err().message().contains("data.pkl` is damaged"));
    Ok(())
}

#[test]
fn a_second_save_in_one_file_makes_it_incomplete() -> Result<()> {
    for name in ["views-legacy.pt", "plain-4.pkl"] {
        let notices = read(&fixture(name).repeat(2))?.notices;
        assert_eq!(notices.last().unwrap().flaw(), Some(Flaw::Incomplete), "{name}");
    }
    Ok(())
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(2), failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_changed_bytes_are_read_or_blamed_on_the_file(which in 0..FIXTURES.len(), changes: [(usize, u8); 2]) {
        let mut bytes = without_checksums(fixture(FIXTURES[which].0));
        let len = bytes.len();
        changes.iter().for_each(|&(at, byte)| bytes[at % len] = byte);
        match read(&bytes) {
            Ok(checkpoint) => drop(listing(&checkpoint)),
            Err(error) => prop_assert_eq!(error.file(), Some("test.pt")),
        }
    }
}

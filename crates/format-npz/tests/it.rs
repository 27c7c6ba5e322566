//! Files that numpy wrote, damaged copies of them, and files of our own.

use std::sync::Arc;

use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tensorferry_npz::store::MemorySource;
use tensorferry_npz::{
    Checkpoint, DType, ErrorKind, ReadOptions, Result, Source, Tensor, TensorMap, TensorStore,
    layout, npy,
};

const FIXTURES: [&str; 6] =
    ["stored.npz", "deflated.npz", "odd.npz", "version-1.npy", "version-2.npy", "version-3.npy"];
const GRID: [f32; 6] = [0.0, 1.0, 2.0, 3.0, 4.0, 5.0];

fn fixture(name: &str) -> Vec<u8> {
    std::fs::read(format!("{}/tests/fixtures/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

fn source(bytes: &[u8]) -> Arc<dyn Source> {
    Arc::new(MemorySource::new("test", bytes.to_vec()))
}

fn read(bytes: &[u8]) -> Result<Checkpoint> {
    tensorferry_npz::read(source(bytes), &ReadOptions::default())
}

fn listing(store: &dyn TensorStore) -> Result<Vec<(String, Vec<u8>)>> {
    let entries = store.entries()?.into_iter();
    entries.map(|(name, it)| Ok((format!("{name} {it:?}"), it.to_bytes()?))).collect()
}

fn with_header(dict: &str, data: &[u8]) -> Vec<u8> {
    [b"\x93NUMPY\x01\0", &(dict.len() as u16).to_le_bytes()[..], dict.as_bytes(), data].concat()
}

#[test]
fn an_archive_has_what_numpy_put_in_it() -> Result<()> {
    for (name, variant) in [("stored.npz", ""), ("deflated.npz", "deflated")] {
        assert!(tensorferry_npz::sniff(&source(&fixture(name)))?);
        let arrays = read(&fixture(name))?;
        for (name, dtype) in [
            ("plain", DType::F32),
            ("dense/fortran", DType::F64),
            ("big-endian", DType::F16),
            ("größe\\bf16", DType::BF16),
        ] {
            let tensor = arrays.tensor(name)?;
            assert_eq!((tensor.dtype(), tensor.shape()), (dtype, &[2, 3][..]));
            assert_eq!(tensor.to_vec::<f32>()?, GRID);
        }
        assert_eq!(arrays.tensor("scalar")?.shape(), [0; 0]);
        assert_eq!(arrays.tensor("scalar")?.to_vec::<i64>()?, [7]);
        assert_eq!(arrays.tensor("empty")?.shape(), [0, 2]);
        assert!(matches!(&arrays.notices[..], [only] if only.code() == "void-as-bf16"));
        assert_eq!((&*arrays.variant, arrays.checksums.len()), (variant, 6));
        arrays.checksums.iter().try_for_each(|checksum| checksum.verify())?;
    }
    Ok(())
}

#[test]
fn a_wrong_crc_fails_the_read_of_its_array_alone() -> Result<()> {
    for name in &FIXTURES[..2] {
        let mut bytes = fixture(name);
        let entry = bytes.windows(4).position(|found| found == b"PK\x01\x02").unwrap();
        bytes[entry + 16] ^= 1;
        let arrays = read(&bytes)?;
        let failures: Vec<_> = arrays.checksums.iter().filter_map(|it| it.verify().err()).collect();
        assert!(matches!(&failures[..], [only] if only.message().contains("CRC")), "{name}");
        let unread = arrays.tensors.iter().filter(|(_, tensor)| tensor.to_bytes().is_err());
        assert_eq!(unread.count(), 1, "{name}");
    }
    Ok(())
}

#[test]
fn every_version_of_a_lone_array_is_read() -> Result<()> {
    for name in &FIXTURES[3..] {
        assert_eq!(read(&fixture(name))?.tensor("tensor")?.to_vec::<f32>()?, GRID);
    }
    let python_2 = r#"{"shape":(2L,1L),"fortran_order":False,"descr":"u1"}"#;
    let array = read(&with_header(python_2, &[1, 2, 3]))?;
    assert_eq!(array.tensor("tensor")?.to_bytes()?, [1, 2]);
    assert_eq!(array.notices[0].code(), "trailing-bytes");
    Ok(())
}

#[test]
fn what_is_no_tensor_is_listed_and_never_read() -> Result<()> {
    let odd = read(&fixture("odd.npz"))?;
    for (name, words) in [("objects", "never unpickled"), ("text", "`U2`"), ("records", "records")]
    {
        assert_eq!(odd.tensor(name)?.shape(), [2]);
        assert!(odd.tensor(name)?.to_bytes().unwrap_err().message().contains(words), "{name}");
    }
    assert_eq!(layout(&odd).unwrap_err().tensor(), Some("objects"));
    Ok(())
}

#[test]
fn a_cut_at_any_length_is_truncation() {
    for name in FIXTURES {
        let bytes = fixture(name);
        for len in 0..bytes.len() {
            let error = read(&bytes[..len]).unwrap_err();
            assert_eq!((error.kind(), error.file()), (ErrorKind::Truncated, Some("test")), "{len}");
        }
    }
}

#[test]
fn a_header_is_not_believed() {
    for (shape, words) in [
        ("(-1,)", "damaged"),
        ("(1", "damaged"),
        ("(9,)", "needs"),
        ("(4294967296, 4294967296)", "too large"),
    ] {
        let dict = format!("{{'descr': '|u1', 'fortran_order': False, 'shape': {shape}}}");
        let error = read(&with_header(&dict, &[0; 8])).unwrap_err();
        assert!(error.message().contains(words), "{error}");
    }
}

#[test]
fn what_cannot_be_held_is_a_notice_or_an_error() -> Result<()> {
    let mut store = TensorMap::new();
    store.metadata_mut().insert("author", "someone");
    store.insert("w", Tensor::zeros(DType::BF16, &[2])?)?;
    let written = npy::layout(&store)?;
    let codes: Vec<&str> = written.notices().iter().map(|notice| notice.code()).collect();
    assert_eq!(codes, ["metadata-left-out", "bf16-as-void", "name-left-out"]);

    store.insert("fp8", Tensor::zeros(DType::F8E4M3, &[2])?)?;
    assert!(npy::layout(&store).unwrap_err().message().contains("not 2 tensors"));
    assert_eq!(layout(&store).unwrap_err().tensor(), Some("fp8"));
    for name in ["a\0b".to_owned(), "x".repeat(1 << 16)] {
        let mut store = TensorMap::new();
        store.insert(&name, Tensor::zeros(DType::U8, &[])?)?;
        assert_eq!(layout(&store).unwrap_err().tensor(), Some(&*name));
    }
    Ok(())
}

fn tensors() -> impl Strategy<Value = Tensor> {
    use DType::*;
    let dtypes = prop::sample::select(&[U8, I16, U32, I64, BF16, F16, F32, C128][..]);
    (dtypes, vec(0..4usize, 0..4), any::<[u8; 31]>()).prop_map(|(dtype, shape, noise)| {
        let len = Tensor::zeros(dtype, &shape).unwrap().byte_len() as usize;
        let bytes = Vec::from_iter(noise.into_iter().cycle().take(len));
        let reversed = Vec::from_iter((0..shape.len()).rev());
        Tensor::from_bytes(bytes, dtype, &shape).unwrap().permute(&reversed).unwrap()
    })
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(4),
        failure_persistence: None,
        ..Default::default()
    })]

    #[test]
    fn write_then_read_is_the_identity(tensors in btree_map("[^\0]{0,12}", tensors(), 0..5)) {
        let (mut store, file) = (TensorMap::new(), tempfile::NamedTempFile::new()?);
        tensors.into_iter().try_for_each(|(name, tensor)| store.insert(name, tensor))?;
        tensorferry_npz::save(&store, &file)?;
        let copy = tensorferry_npz::open(&file)?;
        prop_assert_eq!(listing(&copy)?, listing(&store)?);
        copy.checksums.iter().try_for_each(|checksum| checksum.verify())?;
        prop_assert_eq!(std::fs::read(&file)?, layout(&store)?.to_bytes()?);
    }

    #[test]
    fn changed_bytes_are_read_or_blamed_on_the_file(which in 0..6usize, changes: [(usize, u8); 2]) {
        let mut bytes = fixture(FIXTURES[which]);
        let len = bytes.len();
        changes.iter().for_each(|&(at, byte)| bytes[at % len] = byte);
        match read(&bytes) {
            Ok(checkpoint) => drop(listing(&checkpoint)),
            Err(error) => prop_assert_eq!(error.file(), Some("test")),
        }
    }
}

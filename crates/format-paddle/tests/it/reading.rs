//! What `make.py` saved.

use std::sync::Arc;

use tensorferry_paddle::store::{ErrorKind, Flaw, MemorySource, Metadata};
use tensorferry_paddle::{DType, ReadOptions, Result, Tensor, TensorMap, TensorStore, sniff};
use tensorferry_pickle::Pickler;

use crate::{read, source};

const WEIGHT: [f32; 6] = [0.0, 1.0, 2.0, 3.0, 4.0, 5.0];
const STATE_DICTS: [&str; 5] = ["state", "protocol2", "nested", "static", "sliced"];

/// The file of each version of Paddle.
fn fixtures(stem: &str) -> [Vec<u8>; 2] {
    let extension = if stem == "weight" { "pdtensor" } else { "pdparams" };
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures");
    [2, 3].map(|version| std::fs::read(format!("{folder}/v{version}-{stem}.{extension}")).unwrap())
}

#[test]
fn every_spelling_of_a_state_dict_reads_alike() -> Result<()> {
    for bytes in STATE_DICTS.into_iter().flat_map(fixtures) {
        let state = read(&bytes)?;
        assert_eq!((state.format, &*state.variant, state.tensors.len()), ("paddle", "", 2));
        assert_eq!(state.notices.len(), usize::from(state.root.is_some()));
        let (weight, step) = (state.tensor("fc.weight")?, state.tensor("step")?);
        assert_eq!((weight.shape(), weight.to_vec::<f32>()?), (&[2, 3][..], WEIGHT.into()));
        assert_eq!((step.shape(), step.to_vec::<i64>()?), (&[][..], vec![7]));
    }
    for bytes in fixtures("weight") {
        assert_eq!(read(&bytes)?.tensor("tensor")?.to_vec::<f32>()?, WEIGHT);
    }
    Ok(())
}

#[test]
fn every_dtype_is_read() -> Result<()> {
    for bytes in fixtures("dtypes") {
        let state = read(&bytes)?;
        let dtypes: Vec<_> =
            state.tensors.iter().map(|(_, tensor)| tensor.dtype().name()).collect();
        assert_eq!(dtypes.join(" "), "bool u8 i8 i16 i32 i64 f16 bf16 f32 f64 c64 c128");
        assert_eq!(
            (state.tensor("bfloat16")?.to_vec::<f32>()?, state.notices),
            (WEIGHT.into(), vec![])
        );
    }
    Ok(())
}

#[test]
fn a_cut_at_any_length_is_truncation() -> Result<()> {
    for bytes in STATE_DICTS.into_iter().chain(["weight", "dtypes"]).flat_map(fixtures) {
        for len in 0..bytes.len() {
            assert_eq!(sniff(&source(&bytes[..len]))?, len > 0);
            assert_eq!(read(&bytes[..len]).unwrap_err().kind(), ErrorKind::Truncated, "{len}");
        }
    }
    Ok(())
}

fn edited(stem: &str, old: &[u8], new: &[u8]) -> Vec<u8> {
    let [_, mut bytes] = fixtures(stem);
    let at = bytes.windows(old.len()).position(|found| found == old).unwrap();
    bytes.splice(at..at + old.len(), new.iter().copied());
    bytes
}

#[test]
fn eval_is_a_pattern_and_is_never_ordinary() -> Result<()> {
    let state = read(&fixtures("static")[0])?;
    assert!(
        state
            .callables
            .iter()
            .all(|callable| callable.ordinary != (callable.name == "builtins.eval"))
    );
    let error = read(&edited("static", b"\x04data", b"\x041+11")).unwrap_err();
    assert!(error.message().contains("no tensors"), "{error}");
    Ok(())
}

#[test]
fn slices_must_all_be_there_and_fit() {
    for (bytes, words) in [
        (edited("sliced", b"K\x02K\x03\x86", b"K\x03K\x03\x86"), "do not fit"),
        (edited("sliced", b"slices", b"pieces"), "damaged"),
        (edited("sliced", b"eu", b"K\0eu"), "is missing"),
        (edited("sliced", b"eu", &[&[b'N'; 1024][..], b"eu"].concat()), "more than 1024"),
    ] {
        let error = read(&bytes).unwrap_err();
        assert!(error.message().contains(words) && error.tensor() == Some("fc.weight"), "{error}");
    }
}

#[test]
fn uint16_is_bf16_only_in_a_file_that_is_paddles() -> Result<()> {
    let mut pickler = Pickler::new(4);
    pickler.array("a", &Tensor::from_vec(vec![0x3f80u16], &[1])?)?;
    let plain = pickler.finish(&Metadata::new()).to_bytes()?;
    let mut weights = TensorMap::new();
    weights.insert("tensor", Tensor::full(1f32, &[1])?.cast(DType::BF16)?)?;
    let marked = tensorferry_paddle::layout(&weights)?.to_bytes()?;

    for (name, bytes, dtype) in [
        ("ids.pkl", &plain, DType::U16),
        ("model.pdparams", &plain, DType::BF16),
        ("renamed.pkl", &marked, DType::BF16),
    ] {
        let source = Arc::new(MemorySource::new(name, bytes.clone()));
        let file = tensorferry_paddle::read(source, &ReadOptions::default())?;
        assert_eq!(file.tensor("tensor")?.dtype(), dtype, "{name}");
    }
    let twice = read(&plain.repeat(2))?;
    assert_eq!(twice.notices.last().unwrap().flaw(), Some(Flaw::Incomplete));
    Ok(())
}

#[test]
fn the_older_torch_format_is_not_claimed() -> Result<()> {
    assert!(!sniff(&source(b"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19.\x80\x02M\xe9\x03."))?);
    assert!(sniff(&source(b"\x80\x02K\x01."))?);
    Ok(())
}

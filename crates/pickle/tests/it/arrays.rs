//! Arrays as numpy pickled them.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use tensorferry_pickle::{Pickle, Pickler};
use tensorferry_store::{
    DType, ErrorKind, Metadata, ReadOptions, Result, Source, Tensor, TensorStore,
};

use crate::{names, read, read_with, source};

fn fixture(protocol: u8) -> Vec<u8> {
    std::fs::read(format!("{}/tests/fixtures/arrays-{protocol}.pkl", env!("CARGO_MANIFEST_DIR")))
        .unwrap()
}

#[test]
fn every_protocol_gives_the_same_arrays() -> Result<()> {
    for protocol in 0..=5 {
        let arrays = read_with(&fixture(protocol), &ReadOptions::default())?;
        for name in ["c", "fortran", "permuted", "big_endian"] {
            assert_eq!(arrays.tensor(name)?.shape(), [2, 3, 4]);
            assert_eq!(
                arrays.tensor(name)?.to_vec::<f32>()?,
                (0..24u8).map(f32::from).collect::<Vec<_>>()
            );
        }
        assert_eq!(
            arrays.tensor("long")?.to_bytes()?,
            (0..1100).map(|n| n as u8).collect::<Vec<_>>()
        );
        assert_eq!(arrays.tensor("empty")?.shape(), [0, 3]);
        assert_eq!(format!("{:?}", arrays.tensor("zero_d")?), "Tensor(bool [])");
        assert!(arrays.tensor("strings")?.check_readable().unwrap_err().message().contains("`U2`"));
        assert!(arrays.get("scalar").is_none());
        assert_eq!(names(&arrays)[8..12], ["boxed.1", "ordered.a", "subclass.a", "queue.0"]);
        let keys = [
            "-1",
            "1180591620717411303424",
            "None",
            "0.5",
            "(1, 'a')",
            "raw",
            "-5",
            "ñp",
            "é\n\\😀",
        ];
        assert_eq!(names(&arrays)[12..], keys.map(|key| format!("keys.{key}")));
    }
    Ok(())
}

#[test]
fn a_cut_at_any_length_is_truncation() {
    for protocol in 0..=5 {
        let bytes = fixture(protocol);
        for len in 0..bytes.len() {
            let error = read_with(&bytes[..len], &ReadOptions::default()).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Truncated, "protocol {protocol} at {len}: {error}");
        }
        assert!(
            [40, bytes.len()].iter().all(|&len| Pickle::sniff(&source(&bytes[..len])).unwrap())
        );
    }
}

#[test]
fn other_files_are_not_sniffed() {
    let safetensors = b"\x80\x02\0\0\0\0\0\0{\"a\":";
    for other in
        [&b""[..], b"{\"a\": 1}", b"config\nvalue\n", b"(c) 2020", b"GGUF\x03\0\0\0", safetensors]
    {
        assert!(!Pickle::sniff(&source(other)).unwrap(), "{other:?}");
    }
}

#[test]
fn python_2_strings_are_keys_and_data() -> Result<()> {
    for (key, data) in [("U\x01\u{e9}", "U\x02\u{ff}\n"), ("S'\\xe9'\n", "S'\\377\\n'\n")] {
        let array = format!(
            "cnumpy.core.multiarray\n_reconstruct\n)R(K\x01(K\x02tcnumpy\ndtype\n(U\x02u1tRK\0{data}tb"
        );
        let arrays = read(&format!("ccollections\nOrderedDict\n((({key}{array}lltR"))?;
        assert_eq!(arrays.tensor("é")?.to_bytes()?, b"\xff\n");
    }
    Ok(())
}

struct Metered(Arc<dyn Source>, AtomicUsize);

impl Source for Metered {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn size(&self) -> u64 {
        self.0.size()
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.1.fetch_add(buffer.len(), Ordering::Relaxed);
        self.0.read_at(offset, buffer)
    }
}

#[test]
fn opening_reads_no_array_data() -> Result<()> {
    const LEN: usize = 1 << 18;
    let mut pickler = Pickler::new(4);
    pickler.array("a", &Tensor::full(0xe9u8, &[LEN])?)?;
    let binary = pickler.finish(&Metadata::new()).to_bytes()?;
    // The same array as protocol 2 spells it, in place of the bytes and their five-byte header.
    let (head, tail) = (&binary[..binary.len() - LEN - 8], &binary[binary.len() - 3..]);
    let (len, text) = ((2 * LEN as u32).to_le_bytes(), "é".repeat(LEN));
    let latin1 =
        [head, b"c_codecs\nencode\n(X", &len, text.as_bytes(), b"Vlatin1\ntR", tail].concat();

    for bytes in [&binary, &latin1] {
        let (file, options) = (Arc::new(Metered(source(bytes), 0.into())), ReadOptions::default());
        let pickle = Pickle::read(file.clone(), 0..file.size(), &options.limits)?;
        let tensor =
            pickle.checkpoint("pickle", &mut (), file.size(), &options)?.tensor("tensor")?;
        assert!(file.1.load(Ordering::Relaxed) <= 2048);
        assert_eq!((tensor.dtype(), tensor.to_bytes()?), (DType::U8, vec![0xe9; LEN]));
    }
    Ok(())
}

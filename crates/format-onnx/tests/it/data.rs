//! Tensors' values, in each form that they may be stored in.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use proptest::collection::vec;
use proptest::prelude::*;
use tensorferry_onnx::{DType, ErrorKind, ReadOptions, Result, Source, TensorStore, open};

use crate::build::*;
use crate::{fixture, read, seeded, source, values};

#[test]
fn every_type_is_the_same_raw_and_typed() {
    let model = open(fixture("types.onnx")).unwrap();
    let mut dtypes = Vec::new();
    for name in model.names().filter_map(|name| name.strip_prefix("raw.")) {
        let [raw, typed] =
            ["raw", "typed"].map(|form| model.get(&format!("{form}.{name}")).unwrap());
        if name != "INT4" {
            assert_eq!((raw.dtype(), raw.shape()), (typed.dtype(), &[2, 4][..]), "{name}");
            assert_eq!(raw.to_bytes().unwrap(), typed.to_bytes().unwrap(), "{name}");
            dtypes.push(raw.dtype().name());
        }
        if raw.dtype().is_float() {
            assert_eq!(raw.to_vec::<f32>().unwrap(), [0., 1., -2., 3., 4., -6., 1., 2.], "{name}");
        }
    }
    assert_eq!(
        dtypes.join(" "),
        "f32 u8 i8 u16 i16 i32 i64 bool f16 f64 u32 u64 c64 c128 bf16 f8_e4m3 f8_e4m3fnuz f8_e5m2 \
         f8_e5m2fnuz f4"
    );
}

#[test]
fn what_cannot_be_read_is_listed_with_the_reason() {
    let types = open(fixture("types.onnx")).unwrap();
    let odd = read(&model(&[
        initializer("future", 99, &[2], bytes(9, [0; 2])),
        initializer("odd", 23, &[2, 3], bytes(9, [0; 3])),
        initializer("part", 1, &[8], bytes(3, number(2, 4))),
    ]))
    .unwrap();
    for (model, name, shape, reason) in [
        (&types, "raw.INT4", &[2, 4][..], "int4"),
        (&types, "typed.INT4", &[2, 4], "int4"),
        (&types, "words", &[2], "strings"),
        (&types, "sparse", &[2, 3], "sparse"),
        (&odd, "future", &[2], "type 99"),
        (&odd, "odd", &[2, 3], "whole bytes"),
        (&odd, "part", &[8], "segment"),
    ] {
        let tensor = model.tensor(name).unwrap();
        assert_eq!(tensor.shape(), shape);
        assert!(tensor.check_readable().unwrap_err().message().contains(reason), "{name}");
    }
}

#[test]
fn data_that_does_not_fit_its_tensor_is_an_error_that_names_it() {
    for (data_type, data, cause) in [
        (1, bytes(9, [0; 4]), "takes 8 bytes, but it has 4"),
        (1, Vec::new(), "takes 8 bytes, but it has 0"),
        (1, bytes(4, [0; 12]), "takes 2 values"),
        (1, bytes(5, [1, 2]), "not for f32"),
        (1, [bytes(4, [0; 8]), bytes(5, [1, 2])].concat(), "several types"),
        (7, bytes(7, [1, 2, 3]), "takes 2 values"),
        (7, bytes(7, varint(300)), "takes 2 values"),
        (2, [number(5, 1), number(5, 256)].concat(), "256 is no u8"),
    ] {
        let opened = read(&model(&[initializer("w", data_type, &[2], data)]));
        let error = opened.and_then(|model| model.tensor("w")?.to_bytes()).unwrap_err();
        assert!(error.message().contains(cause), "{error}");
        assert_eq!(error.kind(), ErrorKind::Malformed);
        assert_eq!((error.file(), error.tensor()), (Some("test.onnx"), Some("w")));
    }
}

#[test]
fn forms_that_only_some_writers_use_are_read() {
    let unused_fields = [bytes(9, []), bytes(5, []), bytes(4, 2f32.to_le_bytes())].concat();
    let model = read(&model(&[
        initializer("empty", 1, &[0, 3], Vec::new()),
        initializer("unused", 1, &[1], unused_fields),
        initializer("packed dims", 2, &[], [bytes(1, [1, 2]), bytes(9, [7, 8])].concat()),
        initializer("signed half", 10, &[1], number(5, 0xc000u16 as i16 as u64)),
        initializer("short negative", 3, &[1], number(5, (-3i32 as u32).into())),
    ]))
    .unwrap();
    assert_eq!(model.tensor("empty").unwrap().shape(), [0, 3]);
    assert_eq!(model.tensor("packed dims").unwrap().shape(), [1, 2]);
    assert_eq!((values(&model, "unused"), values(&model, "signed half")), (vec![2.], vec![-2.]));
    assert_eq!(model.tensor("short negative").unwrap().to_vec::<i8>().unwrap(), [-3]);
}

struct Counting {
    inner: Arc<dyn Source>,
    reads: AtomicU64,
    bytes: AtomicU64,
}

impl Source for Counting {
    fn name(&self) -> &str {
        self.inner.name()
    }

    fn size(&self) -> u64 {
        self.inner.size()
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.reads.fetch_add(1, Relaxed);
        self.bytes.fetch_add(buffer.len() as u64, Relaxed);
        self.inner.read_at(offset, buffer)
    }
}

#[test]
fn opening_steps_over_the_data_with_one_small_read_for_each_tensor() {
    const LEN: usize = 300_000;
    let codes: Vec<u8> = (0..LEN).map(|index| (index % 101) as u8).collect();
    let forms = [(2, LEN, 9), (1, LEN / 4, 4), (2, LEN, 5)].into_iter().cycle().take(12);
    let tensors = forms.enumerate().map(|(index, (data_type, len, field))| {
        initializer(&format!("w{index}"), data_type, &[len as u64], bytes(field, &codes))
    });
    let inner = source(&model(&Vec::from_iter(tensors)));
    let counting = Arc::new(Counting { inner, reads: 0.into(), bytes: 0.into() });
    let model = tensorferry_onnx::read(counting.clone(), None, &ReadOptions::default()).unwrap();
    assert_eq!(counting.reads.load(Relaxed), 13);
    assert!(counting.bytes.load(Relaxed) <= 13 << 10);
    assert!(model.tensors.iter().all(|(_, tensor)| tensor.to_bytes().unwrap() == codes));
}

/// A dtype, its ONNX number, its typed field, and that field's wire type.
const TYPED: [(DType, u64, u64, u64); 10] = [
    (DType::F32, 1, 4, 5),
    (DType::F64, 11, 10, 1),
    (DType::U8, 2, 5, 0),
    (DType::I8, 3, 5, 0),
    (DType::I16, 5, 5, 0),
    (DType::BF16, 16, 5, 0),
    (DType::I32, 6, 5, 0),
    (DType::I64, 7, 7, 0),
    (DType::U32, 12, 11, 0),
    (DType::U64, 13, 11, 0),
];

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn typed_data_is_read_however_it_is_packed(
        (dtype, data_type, field, wire_type) in prop::sample::select(&TYPED[..]),
        runs in vec((vec(any::<u64>(), 0..6), any::<bool>()), 0..5),
    ) {
        let width = dtype.block_bytes();
        let encode = |bits: &u64| {
            let spare = 64 - 8 * width;
            match dtype {
                DType::F32 | DType::F64 => bits.to_le_bytes()[..width].to_vec(),
                DType::I8 | DType::I16 | DType::I32 => varint(((bits << spare) as i64 >> spare) as u64),
                _ => varint(bits << spare >> spare),
            }
        };
        let (mut data, mut expected) = (Vec::new(), Vec::new());
        for (run, is_packed) in &runs {
            if *is_packed {
                data.extend(bytes(field, Vec::from_iter(run.iter().flat_map(encode))));
            } else {
                let tag = varint(field << 3 | wire_type);
                data.extend(run.iter().flat_map(|bits| [tag.clone(), encode(bits)].concat()));
            }
            data.extend(bytes(12, "a doc string in between"));
            expected.extend(run.iter().flat_map(|bits| bits.to_le_bytes()[..width].to_vec()));
        }
        let len = (expected.len() / width) as u64;
        let tensor = read(&model(&[initializer("w", data_type, &[len], data)]))?.tensor("w")?;
        prop_assert_eq!((tensor.dtype(), tensor.to_bytes()?), (dtype, expected));
    }
}

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use tensorferry_gguf::store::Array;
use tensorferry_gguf::{DType, Tensor, TensorMap, TensorStore, Value, quant};

use crate::{BIG, LITTLE, contents, encode, model, read};

#[test]
fn reads_the_gguf_packages_files_in_either_byte_order() {
    for (bytes, variant) in [(LITTLE, "version 3"), (BIG, "version 3, big-endian")] {
        let file = read(bytes).unwrap();
        assert_eq!((file.format, &*file.variant, &*file.notices), ("gguf", variant, &[][..]));
        let expected = [
            ("general.architecture", Value::from("demo")),
            ("general.alignment", 64u32.into()),
            ("small", (-2i16).into()),
            ("large", ((1u64 << 40) + 1).into()),
            ("ratio", 0.1f64.into()),
            ("flag", true.into()),
            ("tokens", vec!["a".to_owned(), "é".to_owned()].into()),
            ("raw", vec![b"a".to_vec(), vec![0xff]].into()),
            ("nested", vec![Array::from(vec![1i32, 2]), vec![0.5f32].into()].into()),
        ];
        assert_eq!(file.metadata(), &expected.into_iter().collect());

        let matrix = file.tensor("matrix").unwrap();
        assert_eq!((matrix.dtype(), matrix.shape()), (DType::F16, &[2, 3][..]));
        assert_eq!(matrix.to_vec::<f32>().unwrap(), [0.0, 1.0, 2.0, 3.0, 4.0, 5.0]);
        assert_eq!(file.tensor("ids").unwrap().to_vec::<i32>().unwrap(), [1, -2]);
        let halves: Vec<f32> = (0..32).map(|n| n as f32 / 2.0).collect();
        assert_eq!(file.tensor("blocks").unwrap().to_vec::<f32>().unwrap(), halves);
    }
}

#[test]
fn a_copy_of_either_is_the_little_endian_file() {
    for bytes in [LITTLE, BIG] {
        assert_eq!(encode(&read(bytes).unwrap()), LITTLE);
    }
}

#[test]
fn a_large_vocabulary_and_many_tensors_survive() {
    let mut model = model(50_000);
    model.metadata_mut().insert("tokens", (0..256_000).map(|n| n.to_string()).collect::<Vec<_>>());
    let file = read(&encode(&model)).unwrap();
    assert!(file.metadata() == model.metadata() && file.names().eq(model.names()));
}

/// Bytes that are not UTF-8; any others would be read back as a `String`.
fn raw_string() -> impl Strategy<Value = Vec<u8>> {
    vec(any::<u8>(), 0..4).prop_map(|bytes| [bytes, vec![0xff]].concat())
}

fn array() -> impl Strategy<Value = Array> {
    fn of<T: Arbitrary + 'static>() -> BoxedStrategy<Array>
    where
        Array: From<Vec<T>>,
    {
        vec(any::<T>(), 0..4).prop_map(Array::from).boxed()
    }
    let unsigned = prop_oneof![of::<u8>(), of::<u16>(), of::<u32>(), of::<u64>(), of::<bool>()];
    let signed =
        prop_oneof![of::<i8>(), of::<i16>(), of::<i32>(), of::<i64>(), of::<f32>(), of::<f64>()];
    let strings = prop_oneof![of::<String>(), vec(raw_string(), 1..3).prop_map(Array::from)];
    prop_oneof![unsigned, signed, strings]
        .prop_recursive(3, 8, 3, |item| vec(item, 0..3).prop_map(Array::from))
}

fn value() -> impl Strategy<Value = Value> {
    (array(), any::<bool>())
        .prop_map(|(array, scalar)| array.get(0).filter(|_| scalar).unwrap_or(array.into()))
}

fn tensor() -> impl Strategy<Value = Tensor> {
    let dtypes: Vec<DType> = (0..64).filter_map(quant::from_ggml_type).collect();
    (select(dtypes), vec(0..3usize, 0..6), any::<u8>()).prop_map(|(dtype, mut shape, seed)| {
        if dtype.is_quantised() {
            shape.push(dtype.block_len());
        }
        let len = Tensor::zeros(dtype, &shape).unwrap().byte_len();
        let bytes: Vec<u8> = (0..len).map(|index| (index as u8).wrapping_mul(37) ^ seed).collect();
        Tensor::from_bytes(bytes, dtype, &shape).unwrap()
    })
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(3),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_store_is_read_back_as_it_was(
        pairs in vec((".{0,8}", value()), 0..8),
        tensors in vec((".{0,70}", tensor()), 0..5),
        alignment in proptest::option::of(1..300u32),
    ) {
        let mut store = TensorMap::new();
        store.metadata_mut().extend(pairs);
        store.metadata_mut().extend(alignment.map(|alignment| ("general.alignment", alignment)));
        for (index, (name, tensor)) in tensors.into_iter().enumerate() {
            store.insert(format!("{index}{name}"), tensor).unwrap();
        }
        let bytes = encode(&store);
        let file = read(&bytes).unwrap();
        prop_assert!(file.metadata().iter().eq(store.metadata().iter()));
        prop_assert_eq!(contents(&file), contents(&store));
        prop_assert_eq!(&file.notices, &[]);
        prop_assert_eq!(encode(&file), bytes);
    }
}

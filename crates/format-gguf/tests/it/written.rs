use tensorferry_gguf::store::Array;
use tensorferry_gguf::{DType, Tensor, TensorMap, TensorStore, Value, layout};

use crate::{encode, model, read};

fn notices(store: &TensorMap) -> String {
    layout(store).unwrap().notices().iter().map(|notice| format!("{notice}\n")).collect()
}

#[test]
fn what_ggml_would_not_load_is_a_warning() {
    let with_tensor = |name: &str, shape: &[usize]| {
        let mut store = model(0);
        store.insert(name, Tensor::zeros(DType::F32, shape).unwrap()).unwrap();
        notices(&store)
    };
    assert_eq!(with_tensor(&"n".repeat(63), &[1; 4]) + &with_tensor("scalar", &[]), "");
    assert!(with_tensor(&"n".repeat(64), &[1]).contains("over 63 bytes"));
    assert!(with_tensor("video", &[1; 5]).contains("over 4 axes: video"));
    assert!(with_tensor("none", &[0, 2]).contains("empty tensor: none"));

    let mut store = TensorMap::new();
    store.metadata_mut().insert("general.alignment", 24u32);
    store.metadata_mut().insert("table", Vec::<Array>::new());
    for expected in ["no general.architecture", "power of two", "nested array: table"] {
        assert!(notices(&store).contains(expected), "{expected}");
    }
}

#[test]
fn a_dtype_that_gguf_lacks_suggests_the_way_out() {
    for (dtype, help) in [
        (DType::F8E5M2, "options.dtype"),
        (DType::U8, "options.filter.exclude"),
        (DType::Bool, "options.filter.exclude"),
    ] {
        let mut store = model(0);
        store.insert("odd", Tensor::zeros(dtype, &[1]).unwrap()).unwrap();
        let error = layout(&store).unwrap_err();
        assert!(error.tensor() == Some("odd") && error.help().unwrap().contains(help), "{error}");
    }
}

#[test]
fn keys_that_describe_the_file_are_made_true() {
    let cases = [
        ("general.alignment", Value::from("64"), Some(Value::U32(64))),
        ("general.alignment", 64i64.into(), Some(Value::U32(64))),
        ("general.alignment", 0u32.into(), None),
        ("split.count", 3u16.into(), None),
    ];
    for (key, given, written) in cases {
        let mut store = model(2);
        store.metadata_mut().insert(key, given);
        assert!(notices(&store).contains(key));
        assert_eq!(read(&encode(&store)).unwrap().metadata().get(key), written.as_ref());
    }
}

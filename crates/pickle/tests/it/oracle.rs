//! Plain data, against serde-pickle.

use std::collections::BTreeMap;

use proptest::collection::{btree_map, btree_set, vec};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_pickle::{DeOptions, HashableValue, SerOptions, Value};
use tensorferry_pickle::{Node, Pickle, Pickler};
use tensorferry_store::{Limits, Metadata, ReadOptions};

use crate::{read_with, source};

fn values() -> impl Strategy<Value = Value> {
    let key = || {
        prop_oneof![
            any::<i64>().prop_map(HashableValue::I64),
            ".{0,8}".prop_map(HashableValue::String)
        ]
    };
    let leaf = prop_oneof![
        Just(Value::None),
        any::<bool>().prop_map(Value::Bool),
        (any::<i64>(), 0..64).prop_map(|(number, shift)| Value::I64(number >> shift)),
        any::<i128>().prop_map(|number| Value::Int(number.into())),
        any::<f64>().prop_map(Value::F64),
        ".{0,20}".prop_map(Value::String),
        vec(any::<u8>(), 0..1500).prop_map(Value::Bytes),
        btree_set(key(), 0..4).prop_map(Value::Set),
        btree_set(key(), 0..4).prop_map(Value::FrozenSet),
    ];
    leaf.prop_recursive(4, 40, 5, move |inner| {
        prop_oneof![
            vec(inner.clone(), 0..5).prop_map(Value::List),
            vec(inner.clone(), 0..5).prop_map(Value::Tuple),
            btree_map(key(), inner, 0..5).prop_map(Value::Dict),
        ]
    })
}

fn assert_same(node: Node<'_>, value: &Value) {
    let assert_all = |nodes: Vec<Node<'_>>, values: Vec<Value>| {
        assert_eq!(nodes.len(), values.len());
        nodes.into_iter().zip(&values).for_each(|(node, value)| assert_same(node, value));
    };
    match value {
        Value::None => assert_eq!(format!("{node:?}"), "None"),
        Value::Bool(flag) => assert_eq!(node.as_bool(), Some(*flag)),
        Value::I64(number) => assert_eq!(node.as_int(), Some(*number)),
        Value::Int(number) => {
            assert_eq!(node.as_int::<i128>().unwrap().to_string(), number.to_string())
        }
        Value::F64(number) => assert_eq!(format!("{node:?}"), format!("{number:?}")),
        Value::String(text) => assert_eq!(node.as_str(), Some(&**text)),
        Value::Bytes(bytes) => {
            let (source, range) = node.as_bytes().unwrap().unwrap();
            assert_eq!(
                source.read_vec(range.start, range.end - range.start, &Limits::default()).unwrap(),
                *bytes
            );
        }
        Value::List(items) | Value::Tuple(items) => {
            assert_eq!(node.is_tuple(), matches!(value, Value::Tuple(_)));
            assert_all(node.items().collect(), items.clone());
        }
        Value::Set(items) | Value::FrozenSet(items) => {
            assert_all(
                node.items().collect(),
                items.iter().cloned().map(HashableValue::into_value).collect(),
            );
        }
        Value::Dict(entries) => assert_all(
            node.entries().flat_map(<[_; 2]>::from).collect(),
            entries
                .iter()
                .flat_map(|(key, value)| [key.clone().into_value(), value.clone()])
                .collect(),
        ),
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn reads_what_the_oracle_writes(value in values(), older: bool) {
        let options = if older { SerOptions::new().proto_v2() } else { SerOptions::new() };
        let bytes = serde_pickle::value_to_vec(&value, options).unwrap();
        let pickle = Pickle::read(source(&bytes), 0..bytes.len() as u64, &Limits::default()).unwrap();
        assert_same(pickle.root(), &value);
        prop_assert_eq!(pickle.end(), bytes.len() as u64);
    }

    #[test]
    fn the_oracle_reads_what_is_written(entries in btree_map(".{0,8}", (0..i64::MAX, 0..63), 0..8)) {
        let mut pickler = Pickler::new(2);
        pickler.dict_under(Some("a"), |dict| {
            entries.iter().try_fold(dict, |dict, (key, (number, shift))| Ok(dict.str(key)?.int((number >> shift) as u64)))
        }).unwrap();
        let bytes = pickler.finish(&Metadata::new()).to_bytes().unwrap();
        let read: BTreeMap<String, BTreeMap<String, i64>> = serde_pickle::from_slice(&bytes, DeOptions::new()).unwrap();
        prop_assert_eq!(&read["a"], &entries.into_iter().map(|(key, (number, shift))| (key, number >> shift)).collect());
    }

    #[test]
    fn any_opcodes_end_in_an_error_that_names_the_file(
        opcodes in vec(prop::sample::select(&b"(((012NNN]})tldoaesubRQ\x81\x85\x86\x87\x8f\x90\x91\x92\x94hq\0\x01"[..]), 0..24),
    ) {
        let error = read_with(&[b"NN](}", &opcodes[..], b"."].concat(), &ReadOptions::default()).unwrap_err();
        prop_assert_eq!(error.file(), Some("test.pkl"));
    }
}

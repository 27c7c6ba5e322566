//! safetensors against the reference crate, and against damaged files.

use std::sync::Arc;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tensorferry_safetensors::store::{ErrorKind, Limit, Limits, LocalFolder, MemorySource, shards};
use tensorferry_safetensors::{
    Checkpoint, DType, ReadOptions, Result, Tensor, TensorMap, TensorStore, layout, read,
    read_sharded, save,
};

const DTYPES: [DType; 22] = {
    use DType::*;
    [
        Bool, U8, I8, U16, I16, U32, I32, U64, I64, F16, BF16, F32, F64, F8E4M3, F8E5M2,
        F8E4M3Fnuz, F8E5M2Fnuz, F8E8M0, F6E2M3, F6E3M2, F4, C64,
    ]
};

fn parse(bytes: Vec<u8>) -> Result<Checkpoint> {
    read(Arc::new(MemorySource::new("test", bytes)), &ReadOptions::default())
}

fn file(header: &str, data: usize) -> Vec<u8> {
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &vec![1; data]].concat()
}

fn entry(name: &str, len: usize, start: usize, end: usize) -> String {
    format!(r#""{name}":{{"dtype":"U8","shape":[{len}],"data_offsets":[{start},{end}]}}"#)
}

fn tensor() -> impl Strategy<Value = Tensor> {
    (prop::sample::select(&DTYPES[..]), prop::collection::vec(0..4usize, 0..4), any::<u8>())
        .prop_map(|(dtype, mut shape, seed)| {
            shape.extend((dtype.block_len() > 1).then_some(dtype.block_len()));
            let len = Tensor::zeros(dtype, &shape).unwrap().byte_len();
            Tensor::from_bytes(
                (0..len).map(|at| seed.wrapping_add(at as u8)).collect::<Vec<_>>(),
                dtype,
                &shape,
            )
            .unwrap()
        })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn we_and_the_reference_crate_read_back_what_was_written(
        tensors in prop::collection::btree_map("[a-z.\"\\\\é\n]{0,6}", tensor(), 0..6),
        note in ".{0,9}",
    ) {
        let mut store = TensorMap::new();
        store.metadata_mut().extend([("note", note.as_str()), ("format", "np")]);
        tensors.into_iter().try_for_each(|(name, tensor)| store.insert(name, tensor)).unwrap();
        let bytes = layout(&store).unwrap().to_bytes().unwrap();
        let (ours, theirs) = (parse(bytes.clone()).unwrap(), safetensors::SafeTensors::deserialize(&bytes).unwrap());
        prop_assert_eq!((ours.metadata(), ours.tensors.len(), theirs.len()), (store.metadata(), store.len(), store.len()));
        for (name, written) in store.iter() {
            let (ours, theirs, data) = (ours.tensor(name).unwrap(), theirs.tensor(name).unwrap(), written.to_bytes().unwrap());
            prop_assert_eq!((ours.dtype(), ours.shape(), &ours.to_bytes().unwrap()), (written.dtype(), written.shape(), &data));
            prop_assert_eq!((theirs.dtype().to_string().to_lowercase(), theirs.shape(), theirs.data()), (written.dtype().to_string(), written.shape(), &data[..]));
            let offset = theirs.data().as_ptr().addr() - bytes.as_ptr().addr();
            prop_assert!(written.dtype().block_len() > 1 || offset.is_multiple_of(written.dtype().block_bytes()));
        }
    }
}

#[test]
fn a_file_cut_at_any_length_is_refused_as_truncated() {
    let whole = file(&format!("{{{},{}}}", entry("a", 2, 0, 2), entry("b", 3, 2, 5)), 5);
    assert_eq!(parse(whole.clone()).unwrap().tensors.len(), 2);
    for len in 0..whole.len() {
        assert_eq!(
            parse(whole[..len].to_vec()).unwrap_err().kind(),
            ErrorKind::Truncated,
            "at {len}"
        );
    }
}

#[test]
fn duplicates_overlaps_and_wrong_sizes_are_refused() {
    for (second, cause) in [
        (entry("a", 2, 2, 4), "duplicate"),
        (entry("b", 2, 1, 3), "overlaps"),
        (entry("b", 2, 0, 2), "overlaps"),
        (entry("b", 3, 2, 4), "takes 3 bytes"),
        (entry("b", 2, 4, 2), "before it starts"),
    ] {
        let error = parse(file(&format!("{{{},{second}}}", entry("a", 2, 0, 2)), 4)).unwrap_err();
        assert!(error.message().contains(cause) && error.file() == Some("test"), "{error}");
    }
}

#[test]
fn spare_bytes_are_reported_and_an_unknown_dtype_spoils_only_its_tensor() {
    let checkpoint = parse(file(
        &format!("{{{},{}}}", entry("a", 2, 0, 2), entry("b", 2, 2, 4).replace("U8", "F3")),
        9,
    ))
    .unwrap();
    let notice = &checkpoint.notices[0];
    assert!(notice.message.contains("5 B longer than its header") && notice.flaw().is_some());
    // A gap, as an edited header leaves, displaces nothing.
    let gap = parse(file(&format!("{{{}}}", entry("a", 2, 3, 5)), 5)).unwrap();
    assert!(gap.notices[0].message.contains("3 B") && gap.notices[0].flaw().is_none());
    assert_eq!(checkpoint.tensor("a").unwrap().to_bytes().unwrap(), [1, 1]);
    assert!(checkpoint.tensor("b").unwrap().to_bytes().unwrap_err().message().contains("F3"));
}

#[test]
fn limits_bound_the_header_and_the_count() {
    let source =
        Arc::new(MemorySource::new("test", file(&format!("{{{}}}", entry("a", 1, 0, 1)), 1)));
    for limit in [Limit::HeaderBytes, Limit::Tensors] {
        let error = read(
            source.clone(),
            &ReadOptions::default().with_limits(Limits::default().with(limit, 0)),
        )
        .unwrap_err();
        assert!(error.kind() == ErrorKind::Limit && error.message().contains(limit.name()));
    }
}

#[test]
fn metadata_that_cannot_be_held_is_reported() {
    let mut store = TensorMap::new();
    store.metadata_mut().insert("layers", 2u32);
    store.metadata_mut().insert("scores", vec![1f32]);
    let layout = layout(&store).unwrap();
    assert!(
        layout.notices()[0].message.ends_with("layers")
            && layout.notices()[1].message.ends_with("scores")
    );
    assert_eq!(
        parse(layout.to_bytes().unwrap()).unwrap().metadata(),
        &[("layers", "2"), ("format", "pt")].into_iter().collect()
    );
}

#[test]
fn an_index_must_agree_with_its_shards() {
    let (folder, mut store) = (tempfile::tempdir().unwrap(), TensorMap::new());
    ["a", "b", "c"]
        .iter()
        .try_for_each(|name| store.insert(*name, Tensor::zeros(DType::U8, &[4])?))
        .unwrap();
    let parts = shards::split(&store, 8).unwrap();
    ["one", "two"]
        .iter()
        .zip(&parts)
        .for_each(|(name, part)| _ = save(part, folder.path().join(name)).unwrap());
    let open = |index: Vec<u8>| {
        read_sharded(
            &MemorySource::new("index", index),
            &LocalFolder::new(folder.path()),
            &ReadOptions::default(),
        )
    };
    let with = |map: &str| open(format!(r#"{{"weight_map": {{{map}}}}}"#).into());

    let whole = open(
        shards::index_layout(["one", "two"].into_iter().zip(&parts)).unwrap().to_bytes().unwrap(),
    )
    .unwrap();
    assert_eq!((whole.names().collect::<Vec<_>>(), whole.notices.len()), (vec!["a", "b", "c"], 0));
    assert!(with(r#""a": "one""#).unwrap().notices[0].message.ends_with("does not list: b"));
    for (map, cause) in [
        (r#""c": "one""#, "missing"),
        (r#""a": "three""#, "missing"),
        (r#""a": "../one""#, "outside"),
        (r#""a": "one", "a": "two""#, "twice"),
    ] {
        assert!(with(map).unwrap_err().message().contains(cause), "{map}");
    }
}

#[test]
fn tensors_go_to_the_safetensors_package_and_back() {
    use tensorferry_safetensors::{from_safetensors, to_view};

    let stored = Tensor::from_vec(vec![1f32, 2., 3., 4., 5., 6.], &[2, 3]).unwrap();
    let lazy = stored.permute(&[1, 0]).unwrap().cast(DType::BF16).unwrap();
    let views = [("a", &lazy), ("b", &stored)].map(|(name, t)| (name, to_view(t).unwrap()));
    let bytes = safetensors::serialize(views, None).unwrap();

    let back = from_safetensors(&safetensors::SafeTensors::deserialize(&bytes).unwrap()).unwrap();
    assert!(back.names().eq(["b", "a"]));
    let transposed = back.tensor("a").unwrap();
    assert_eq!((transposed.dtype(), transposed.shape()), (DType::BF16, &[3, 2][..]));
    assert_eq!(transposed.to_vec::<f32>().unwrap(), [1., 4., 2., 5., 3., 6.]);
    assert!(to_view(&Tensor::zeros(DType::C128, &[1]).unwrap()).is_err());
}

/// Why the header is not read with the package's own types.
#[test]
fn the_safetensors_package_loses_a_tensor_whose_name_is_repeated() {
    let entry = |end| format!(r#""w":{{"dtype":"U8","shape":[{end}],"data_offsets":[0,{end}]}}"#);
    let header = format!("{{{},{}}}", entry(1), entry(2));
    let bytes = [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &[7, 8]].concat();
    assert_eq!(safetensors::SafeTensors::deserialize(&bytes).unwrap().len(), 1);

    let source = tensorferry_safetensors::store::MemorySource::new("twice", bytes);
    assert!(
        tensorferry_safetensors::read(std::sync::Arc::new(source), &Default::default()).is_err()
    );
}

//! Files of our own.

use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tensorferry_torch::store::{BlockType, Plain};
use tensorferry_torch::{
    DType, Layout, Result, Tensor, TensorMap, TensorStore, layout, layout_like, layout_under,
};

use crate::{FIXTURES, expected, fixture, listing, positions, read};

#[test]
fn every_fixture_is_saved_with_true_checksums_and_aligned_data() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("out.pt");
    for (name, tensors) in FIXTURES {
        let original = read(&fixture(name))?;
        assert_eq!(tensorferry_torch::save(&original, &path)?, []);
        let (bytes, copy) = (std::fs::read(&path)?, tensorferry_torch::open(&path)?);
        assert_eq!(listing(&copy)?, expected(tensors));
        assert_eq!(
            bytes,
            layout(&copy)?.to_bytes()?,
            "{name} depends on where its tensors came from"
        );
        assert!(copy.checksums.len() > 3);
        copy.checksums.iter().try_for_each(|checksum| checksum.verify())?;
        for (local, central) in
            positions(&bytes, b"PK\x03\x04").into_iter().zip(positions(&bytes, b"PK\x01\x02"))
        {
            assert_eq!(bytes[local + 14..][..12], bytes[central + 16..][..12]);
            assert_eq!((local + 30 + usize::from(bytes[local + 26] + bytes[local + 28])) % 64, 0);
        }
    }
    Ok(())
}

#[test]
fn tied_tensors_stay_tied_through_a_cast() -> Result<()> {
    let mut module = read(&fixture("module.pt"))?.tensors;
    module.remove("model.1.num_batches_tracked");
    module.iter_mut().for_each(|(_, tensor)| *tensor = tensor.cast(DType::F16).unwrap());
    let copy = read(&layout(&module)?.to_bytes()?)?;
    let identity = |name| copy.tensor(name).unwrap().identity();
    assert_eq!(identity("head.weight"), identity("model.0.weight"));
    assert_ne!(identity("model.1.weight"), identity("model.1.running_var"));
    Ok(())
}

#[test]
fn a_wrapper_key_nests_at_its_dots() -> Result<()> {
    let weights = read(&fixture("plain-4.pkl"))?;
    let copy = read(&layout_under(&weights, "model.ema")?.to_bytes()?)?;
    assert_eq!(copy.root.as_deref(), Some("model"));
    assert_eq!(copy.names().collect::<Vec<_>>(), ["ema.weight", "ema.bias"]);
    assert!(["", "a..b", "."].iter().all(|key| layout_under(&weights, key).is_err()));
    Ok(())
}

#[test]
fn what_cannot_be_held_is_a_notice_or_an_error() -> Result<()> {
    static BLOCKS: BlockType = BlockType::new("q", 32, 34);
    let mut store = TensorMap::new();
    store.metadata_mut().insert("format", "pt");
    assert_eq!(layout(&store)?.notices(), []);
    store.metadata_mut().extend([("a", "1"), ("b", "2")]);
    assert!(matches!(layout(&store)?.notices(), [only] if only.message.ends_with(": a, b")));
    store.insert("w", Tensor::zeros(DType::Block(&BLOCKS), &[32])?)?;
    let error = layout(&store).unwrap_err();
    assert!(error.tensor() == Some("w") && error.help().unwrap().contains("options.dtype"));
    Ok(())
}

#[test]
fn an_archive_can_have_more_than_65535_entries() -> Result<()> {
    let (mut store, all) =
        (TensorMap::new(), Tensor::from_vec((0..66_000).collect::<Vec<i32>>(), &[66_000])?);
    (0..66_000).try_for_each(|n| store.insert(n.to_string(), all.slice(0, n..n + 1)?))?;
    let copy = read(&layout(&store)?.to_bytes()?)?;
    assert_eq!(
        (copy.tensors.len(), copy.tensor("65999")?.to_vec::<i32>()?),
        (66_000, vec![65_999])
    );
    Ok(())
}

fn tensors() -> impl Strategy<Value = Tensor> {
    use DType::*;
    let dtypes = prop::sample::select(&[U8, I16, U32, I64, BF16, F32, F8E5M2, F4, C32, C128][..]);
    (dtypes, vec(0..4usize, 0..4), any::<[u8; 31]>()).prop_map(|(dtype, mut shape, noise)| {
        shape.extend((dtype == F4).then_some(6));
        let len = Tensor::zeros(dtype, &shape).unwrap().byte_len() as usize;
        Tensor::from_bytes(noise.into_iter().cycle().take(len).collect::<Vec<_>>(), dtype, &shape)
            .unwrap()
    })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(3), failure_persistence: None, ..Default::default() })]

    #[test]
    fn write_then_read_is_the_identity(tensors in btree_map(".{0,12}|x{1500}", tensors(), 1..6), wrapped: bool) {
        let mut store = TensorMap::new();
        tensors.into_iter().try_for_each(|(name, tensor)| store.insert(name, tensor))?;
        let file = if wrapped { layout_under(&store, "state_dict")? } else { layout(&store)? };
        prop_assert_eq!(listing(&read(&file.to_bytes()?)?)?, listing(&store)?);
    }
}

fn codes(layout: &Layout) -> Vec<&str> {
    layout.notices().iter().map(|notice| notice.code()).collect()
}

#[test]
fn a_state_dict_keeps_its_modules_versions_unless_it_is_renamed() -> Result<()> {
    let source = read(&fixture("lightning.ckpt"))?;
    assert!(source.values.module_versions.is_some());
    let copy = read(&layout_like(&source, Some("model"), &source, false)?.to_bytes()?)?;
    assert_eq!(
        format!("{:?}", copy.values.module_versions),
        format!("{:?}", source.values.module_versions)
    );
    assert_eq!(listing(&copy)?, listing(&source)?);

    let mut renamed = TensorMap::new();
    renamed.insert("new", Tensor::zeros(DType::F32, &[1])?)?;
    let layout = layout_like(&renamed, None, &source, false)?;
    assert_eq!(codes(&layout), ["module-versions-left-out"]);
    Ok(())
}

#[test]
fn kept_values_surround_the_new_weights() -> Result<()> {
    for name in ["lightning.ckpt", "lightning-big-endian.ckpt"] {
        let source = read(&fixture(name))?;
        let mut halved = TensorMap::new();
        for (name, tensor) in &source.tensors {
            if tensor.dtype().is_float() {
                halved.insert(name, tensor.cast(DType::F16)?)?;
            }
        }
        let layout = layout_like(&halved, None, &source, true)?;
        assert!(codes(&layout).contains(&"optimizer-left-out"));
        let copy = read(&layout.to_bytes()?)?;
        assert_eq!((listing(&copy)?, &copy.root), (listing(&halved)?, &source.root));

        let (old, new) = (source.values.read()?.unwrap(), copy.values.read()?.unwrap());
        let others = |tree: &Plain| {
            let is_other = |(key, _): &&(Plain, Plain)| {
                key.as_str() != source.root.as_deref() && key.as_str() != Some("optimizer_states")
            };
            format!("{:?}", Vec::from_iter(tree.entries().iter().filter(is_other)))
        };
        assert_eq!(others(&new), others(&old));
        let best = new.get("best").and_then(Plain::as_tensor).unwrap();
        assert_eq!(best.to_vec::<f32>()?, [0.25]);
        assert!(new.get("epoch").is_some() && new.get("optimizer_states").is_none());
    }
    Ok(())
}

#[test]
fn values_that_cannot_be_kept_are_an_error() -> Result<()> {
    for (name, key, words) in
        [("module.pt", None, "not in a dict"), ("lightning.ckpt", Some("other"), "their own key")]
    {
        let source = read(&fixture(name))?;
        let error = layout_like(&source, key, &source, true).unwrap_err();
        assert!(error.message().contains(words), "{error}");
    }
    Ok(())
}

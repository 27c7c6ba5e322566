//! Files of our own.

use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tensorferry_paddle::{DType, Result, Tensor, TensorMap, TensorStore, layout, layout_under};

use crate::read;

fn store_of(name: &str, tensor: Tensor) -> Result<TensorMap> {
    let mut store = TensorMap::new();
    store.insert(name, tensor).map(|()| store)
}

#[test]
fn what_paddle_would_misread_is_refused() -> Result<()> {
    for (dtype, help) in [
        (DType::U16, "options.filter.exclude"),
        (DType::U64, "options.filter.exclude"),
        (DType::F8E4M3, "options.dtype"),
    ] {
        let error = layout(&store_of("w", Tensor::zeros(dtype, &[1])?)?).unwrap_err();
        assert!(error.tensor() == Some("w") && error.help().unwrap().contains(help), "{error}");
    }
    let reserved = store_of("UnpackBigParamInfor@@", Tensor::zeros(DType::F32, &[1])?)?;
    assert!(layout(&reserved).unwrap_err().help().unwrap().contains("options.filter.rename"));
    Ok(())
}

#[test]
fn lost_metadata_is_one_notice() -> Result<()> {
    let mut store = TensorMap::new();
    store.metadata_mut().extend([("a", "1"), ("b", "2")]);
    assert_eq!(
        layout(&store)?.notices()[0].message,
        "left out 2 metadata keys that the format cannot hold: a, b"
    );
    Ok(())
}

#[test]
fn an_array_of_4_gib_has_a_length_of_eight_bytes() -> Result<()> {
    let size =
        |len| layout(&store_of("w", Tensor::zeros(DType::U8, &[len])?)?).map(|file| file.size());
    assert_eq!(size(1 << 32)? - size((1 << 32) - 1)?, 1 + 4);
    Ok(())
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(4), failure_persistence: None, ..Default::default() })]

    #[test]
    fn write_then_read_is_the_identity(
        arrays in btree_map(".{0,12}", (0..6usize, vec(0..4usize, 0..4), any::<u8>()), 1..6),
        key in prop::option::of(Just("model")),
    ) {
        let mut store = TensorMap::new();
        for (name, (dtype, shape, seed)) in arrays {
            let dtype = [DType::I8, DType::I64, DType::F16, DType::BF16, DType::F32, DType::C64][dtype];
            let noise = (0..Tensor::zeros(dtype, &shape)?.byte_len()).map(|n| (n as u8).wrapping_mul(seed));
            store.insert(name, Tensor::from_bytes(noise.collect::<Vec<_>>(), dtype, &shape)?)?;
        }
        let copy = read(&key.map_or_else(|| layout(&store), |key| layout_under(&store, key))?.to_bytes()?)?;
        prop_assert_eq!((copy.root.as_deref(), &copy.notices[..]), (key, &[][..]));
        prop_assert!(copy.names().eq(store.names()));
        for ((_, read), (_, written)) in copy.tensors.iter().zip(store.iter()) {
            prop_assert_eq!((read.dtype(), read.shape()), (written.dtype(), written.shape()));
            prop_assert_eq!(read.to_bytes()?, written.to_bytes()?);
        }
    }
}

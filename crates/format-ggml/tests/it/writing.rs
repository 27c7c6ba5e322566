use std::sync::Arc;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tensorferry_ggml::store::MemorySource;
use tensorferry_ggml::{
    Container, DType, Field, Header, ReadOptions, Tensor, TensorMap, TensorStore, Value, layout,
    layout_with, quant, read_with,
};

use crate::{Sample, eva, llama, read};

fn store_of(sample: &Sample) -> TensorMap {
    read(&sample.bytes).unwrap().tensors
}

#[test]
fn a_copy_has_the_same_bytes_in_the_latest_container() {
    let cases = [
        (eva(), eva()),
        (llama(b"ggjt", 3), llama(b"ggjt", 3)),
        (llama(b"ggmf", 1), llama(b"ggjt", 3)),
    ];
    for (input, expected) in cases {
        let layout = layout(&store_of(&input)).unwrap();
        assert_eq!((layout.to_bytes().unwrap(), layout.notices()), (expected.bytes, &[][..]));
    }
}

#[test]
fn eva_takes_any_width_of_number_and_squeezes() {
    let mut store = store_of(&eva());
    store.metadata_mut().extend([
        ("eva02-clip.embed_dim", Value::I64(16)),
        ("eva02-clip.text.xattn", Value::U8(1)),
        ("eva02-clip.vision.mlp_ratio", Value::F64(2.5)),
        ("general.name", "mini".into()),
    ]);
    for (_, tensor) in store.iter_mut() {
        *tensor = tensor.reshape(&[&[1], tensor.shape(), &[1, 1]].concat()).unwrap();
    }
    let layout = layout(&store).unwrap();
    assert_eq!(layout.to_bytes().unwrap(), eva().bytes);
    let [squeezed, lost] = layout.notices() else { panic!("{:?}", layout.notices()) };
    assert!(squeezed.message.contains("axes of size 1 of logit_scale, visual"));
    assert!(lost.message.ends_with("1 metadata key: general.name"));
}

#[test]
fn every_missing_key_is_listed_with_its_option() {
    let mut store = TensorMap::new();
    let error = layout(&store).unwrap_err();
    assert_eq!(error.message().matches(", ").count() + 1, 7, "{error}");
    assert!(error.help().unwrap().contains("options.metadata = llama.block_count:u32=VALUE"));
    assert!(error.help().unwrap().contains("options.metadata = llama.vocab_size:u32=0"));

    store.metadata_mut().insert("general.architecture", "eva02-clip");
    assert!(
        layout(&store)
            .unwrap_err()
            .help()
            .unwrap()
            .contains("eva02-clip.vision.mlp_ratio:f32=VALUE")
    );
}

#[test]
fn a_vocabulary_may_lack_scores_or_be_empty() {
    let mut store = store_of(&llama(b"ggml", 0));
    assert!(layout(&store).unwrap().notices()[0].message.contains("each score is 0"));
    store.metadata_mut().remove("tokenizer.ggml.tokens");
    store.metadata_mut().insert("llama.vocab_size", 0u32);
    assert_eq!(read(&layout(&store).unwrap().to_bytes().unwrap()).unwrap().names().count(), 5);
}

#[test]
fn metadata_that_disagrees_or_does_not_fit_is_refused() {
    let cases = [
        (eva(), "eva02-clip.text.vocab_size", Value::U32(600), "has 515 items"),
        (eva(), "tokenizer.ggml.merges", Vec::<String>::new().into(), "calls for 514"),
        (eva(), "tokenizer.ggml.merges", vec!["a b c".to_owned()].into(), "not two tokens"),
        (eva(), "eva02-clip.text.xattn", Value::U32(2), "from 0 to 1"),
        (llama(b"ggjt", 3), "tokenizer.ggml.scores", vec![0f32].into(), "calls for 2"),
        (llama(b"ggjt", 3), "llama.multiple_of", Value::I32(-1), "but is the i32 -1"),
    ];
    for (sample, key, value, expected) in cases {
        let mut store = store_of(&sample);
        store.metadata_mut().insert(key, value);
        let error = layout(&store).unwrap_err();
        assert!(error.message().contains(expected), "{error}");
    }
}

#[test]
fn a_tensor_that_cannot_be_held_is_named_with_the_way_out() {
    let cases = [
        (eva(), DType::F32, &[2][..], "options.dtype = f16"),
        (llama(b"ggjt", 3), DType::BF16, &[2], "options.dtype = f16"),
        (llama(b"ggjt", 3), DType::I32, &[2], "options.filter.exclude"),
        (llama(b"ggjt", 3), DType::F32, &[2; 5], "at most 4 axes"),
        (llama(b"ggjt", 3), DType::F32, &[1 << 31], "32-bit"),
    ];
    for (sample, dtype, shape, expected) in cases {
        let mut store = store_of(&sample);
        store.insert("odd", Tensor::zeros(dtype, shape).unwrap()).unwrap();
        let error = layout(&store).unwrap_err();
        assert!(error.tensor() == Some("odd") && error.to_string().contains(expected), "{error}");
    }
}

#[test]
fn an_unversioned_file_marks_its_blocks_in_the_file_type() {
    const HEADER: Header = Header::new("demo", Container::Ggml, &[Field::FileType]);
    let mut store = TensorMap::new();
    store.metadata_mut().insert("general.file_type", 2u32);
    store.insert("q", Tensor::zeros(quant::Q4_0, &[32]).unwrap()).unwrap();
    let bytes = layout_with(&store, &HEADER).unwrap().to_bytes().unwrap();
    assert_eq!(bytes[4..8], 2002u32.to_le_bytes());
    let file =
        read_with(Arc::new(MemorySource::new("demo", bytes)), &HEADER, &ReadOptions::default())
            .unwrap();
    assert_eq!(file.metadata().get("general.file_type"), Some(&Value::U32(2)));
    assert_eq!(file.tensor("q").unwrap().dtype(), quant::Q4_0);
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 128,
        rng_seed: RngSeed::Fixed(3),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_llama_is_read_back_as_it_was(
        number: u32,
        vocabulary in vec((any::<String>(), any::<f32>()), 0..6),
        tensors in vec((".{0,40}", 0..16u32, vec(0..4usize, 0..4), any::<u8>()), 0..5),
    ) {
        let mut store = store_of(&llama(b"ggjt", 3));
        let (tokens, scores): (Vec<_>, Vec<_>) = vocabulary.into_iter().unzip();
        store.metadata_mut().extend([("llama.multiple_of", number), ("llama.vocab_size", tokens.len() as u32)]);
        store.metadata_mut().insert("tokenizer.ggml.tokens", tokens);
        store.metadata_mut().insert("tokenizer.ggml.scores", scores);
        for (index, (name, dtype, mut shape, seed)) in tensors.into_iter().enumerate() {
            let dtype = quant::from_ggml_type(dtype).unwrap_or(DType::F32);
            shape.extend(dtype.is_quantised().then_some(dtype.block_len()));
            let len = shape.iter().product::<usize>() / dtype.block_len() * dtype.block_bytes();
            let data: Vec<u8> = (seed..=u8::MAX).cycle().take(len).collect();
            store.insert(format!("{index}{name}"), Tensor::from_bytes(data, dtype, &shape).unwrap()).unwrap();
        }

        let file = read(&layout(&store).unwrap().to_bytes().unwrap()).unwrap();
        prop_assert_eq!(file.metadata(), store.metadata());
        prop_assert!(file.names().eq(store.names()));
        for ((_, new), (_, old)) in file.tensors.iter().zip(store.iter()) {
            prop_assert_eq!((new.dtype(), new.shape()), (old.dtype(), old.shape()));
            prop_assert_eq!(new.to_bytes().unwrap(), old.to_bytes().unwrap());
        }
    }
}

use tensorferry_ggml::store::{ErrorKind, Limit, Limits};
use tensorferry_ggml::{DType, TensorStore, Value, quant};

use crate::{Sample, eva, llama, read, read_within};

#[test]
fn llama_is_read_from_every_container() {
    for (magic, version) in [(b"ggml", 0), (b"ggmf", 1), (b"ggjt", 1), (b"ggjt", 2), (b"ggjt", 3)] {
        let file = read(&llama(magic, version).bytes).unwrap();
        let key = |key| file.metadata().get(key).cloned();
        assert_eq!(key("general.architecture"), Some("llama".into()));
        assert_eq!(key("llama.rope.dimension_count"), Some(Value::U32(4)));
        assert_eq!(key("tokenizer.ggml.tokens"), Some(vec![b"a".to_vec(), vec![0xff]].into()));
        assert_eq!(key("tokenizer.ggml.scores"), (version > 0).then(|| vec![-1.5f32; 2].into()));
        let embeddings = file.tensor("tok_embeddings.weight").unwrap();
        assert_eq!((embeddings.dtype(), embeddings.shape()), (DType::F16, &[2, 3][..]));
        assert_eq!(file.tensor("layers.1.b").unwrap().to_vec::<f32>().unwrap(), [2.5]);
        assert_eq!(file.notices, []);
    }
}

#[test]
fn eva_is_told_from_llama_despite_the_same_magic() {
    let file = read(&eva().bytes).unwrap();
    let key = |key| file.metadata().get(key).cloned().unwrap();
    assert_eq!(
        (&*file.variant, key("general.architecture")),
        ("ggmf version 1, eva02-clip", "eva02-clip".into())
    );
    assert_eq!(key("eva02-clip.vision.mlp_ratio"), Value::F32(2.5));
    assert_eq!(
        (key("eva02-clip.text.xattn"), key("eva02-clip.text.fusedLN")),
        (true.into(), false.into())
    );
    assert_eq!(key("tokenizer.ggml.merges"), vec!["é b</w>".to_owned()].into());
    assert!(file.tensor("logit_scale").unwrap().shape().is_empty());
    assert_eq!(file.tensor("visual.blocks.0.w").unwrap().to_vec::<f32>().unwrap(), [2.0; 6]);
}

#[test]
fn every_cut_is_truncated_or_between_records_and_warned_of() {
    for sample in [llama(b"ggml", 0), llama(b"ggmf", 1), llama(b"ggjt", 3), eva()] {
        for len in 0..sample.bytes.len() {
            let result = read(&sample.bytes[..len]);
            if sample.boundaries[1..].contains(&len) {
                assert!(
                    result.unwrap().notices[0].message.contains("may be truncated"),
                    "cut at {len}"
                );
            } else {
                assert_eq!(result.unwrap_err().kind(), ErrorKind::Truncated, "cut at {len}");
            }
        }
    }
}

#[test]
fn any_changed_byte_is_refused_by_name_or_leaves_the_tensors_readable() {
    let sample = llama(b"ggmf", 1).bytes;
    for (at, byte) in (0..sample.len()).flat_map(|at| [0, 2, 0x80, 0xff].map(|byte| (at, byte))) {
        let mut bytes = sample.clone();
        bytes[at] = byte;
        match read(&bytes) {
            Ok(file) => assert!(file.tensors.iter().all(|(_, tensor)| tensor.to_bytes().is_ok())),
            Err(error) => assert_eq!(error.file(), Some("test.bin")),
        }
    }
}

#[test]
fn blocks_are_read_only_in_their_current_layout() {
    let with = |magic, version, dtype: DType| {
        let data = vec![0; dtype.block_bytes()];
        read(&llama(magic, version).record("q", quant::ggml_type(dtype), &[32], &data).bytes)
    };
    for (version, dtype) in [(3, quant::Q4_0), (3, quant::Q8_0), (2, quant::Q5_0), (2, quant::Q5_1)]
    {
        assert_eq!(with(b"ggjt", version, dtype).unwrap().tensor("q").unwrap().dtype(), dtype);
    }
    let old = [(b"ggml", 0, quant::Q4_0), (b"ggmf", 1, quant::Q4_1), (b"ggjt", 1, quant::Q5_0)];
    for (magic, version, dtype) in
        old.into_iter().chain([quant::Q4_0, quant::Q8_0].map(|t| (b"ggjt", 2, t)))
    {
        let error = with(magic, version, dtype).unwrap_err().to_string();
        assert!(
            error.contains(&format!("tensor `q`: its {dtype} blocks have an obsolete layout")),
            "{error}"
        );
    }
}

#[test]
fn each_fault_is_named() {
    let cases = [
        (llama(b"ggjt", 4).bytes, "ggjt version 4 is unknown"),
        (llama(b"ggla", 1).bytes, "not a GGML file"),
        (llama(b"ggjt", 3).record("layers.0.a", Some(0), &[], &[0; 4]).bytes, "duplicate name"),
        (eva().record("logit_scale", None, &[], &[0; 2]).bytes, "duplicate name"),
        (llama(b"ggjt", 1).record("q", Some(4), &[32], &[]).bytes, "q4_2"),
        (llama(b"ggjt", 3).record("q", Some(16), &[256], &[]).bytes, "type 16 is unknown"),
        (llama(b"ggjt", 3).record("huge", Some(0), &[u32::MAX; 4], &[]).bytes, "too large"),
        ([llama(b"ggmf", 1).bytes, vec![0; 64]].concat(), "no tensor's record"),
    ];
    for (bytes, expected) in cases {
        let error = read(&bytes).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn a_slice_and_a_file_that_ends_between_tensors_are_incomplete() {
    let mut slice = llama(b"ggmf", 1).bytes;
    slice[12] *= 2;
    let Sample { mut bytes, boundaries, .. } = llama(b"ggmf", 1);
    bytes.truncate(boundaries[3]);
    let mut headless = llama(b"ggmf", 1);
    for name in ["layers.0.attention.wq.weight", "layers.1.attention.wq.weight", "norm.weight"] {
        headless = headless.record(name, Some(0), &[1], &[0; 4]);
    }
    for (bytes, words) in
        [(slice, "3 wide and not 6"), (bytes, "truncated"), (headless.bytes, "`output.weight`")]
    {
        let notice = &read(&bytes).unwrap().notices[0];
        assert!(notice.message.contains(words) && notice.flaw().is_some(), "{notice}");
    }
}

#[test]
fn each_limit_is_named() {
    for bytes in [llama(b"ggmf", 1).bytes, eva().bytes] {
        for (limit, most) in [(Limit::Tensors, 2), (Limit::HeaderBytes, 100)] {
            let error = read_within(&bytes, Limits::default().with(limit, most)).unwrap_err();
            assert!(error.message().contains(&format!("`{}` limit", limit.name())), "{error}");
        }
    }
}

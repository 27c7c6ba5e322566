//! Every format to every other.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tensorferry::{
    DType, ErrorKind, Format, MetadataEdit, Tensor, TensorMap, TensorStore, Value, quant,
};

use crate::{Scratch, model, random, says, values};

const FORMATS: [Format; 5] =
    [Format::Safetensors, Format::Torch, Format::Paddle, Format::Gguf, Format::Ggml];
const LLAMA_HEADER: [&str; 7] = [
    "llama.vocab_size:u32=0",
    "llama.embedding_length:u32=8",
    "llama.multiple_of:u32=1",
    "llama.attention.head_count:u32=1",
    "llama.block_count:u32=0",
    "llama.rope.dimension_count:u32=8",
    "general.file_type:u32=1",
];

fn tensor(dtypes: &'static [DType]) -> impl Strategy<Value = Tensor> {
    (prop::sample::select(dtypes), prop::collection::vec(1..5usize, 1..5), any::<u8>()).prop_map(
        |(dtype, shape, seed)| {
            let len = shape.iter().product::<usize>() * dtype.block_bytes();
            let tensor = Tensor::from_bytes(
                (0..len).map(|at| seed.wrapping_mul(at as u8 | 1) ^ at as u8).collect::<Vec<_>>(),
                dtype,
                &shape,
            );
            tensor.unwrap().permute(&(0..shape.len()).rev().collect::<Vec<_>>()).unwrap()
        },
    )
}

fn through(tensors: Vec<Tensor>, formats: &[Format]) {
    let (scratch, mut original) = (Scratch::new(), TensorMap::new());
    tensors
        .into_iter()
        .enumerate()
        .try_for_each(|(index, tensor)| original.insert(format!("t.{index}"), tensor))
        .unwrap();
    scratch.save(&original, "start.pt");
    for (first, second) in
        formats.iter().flat_map(|first| formats.iter().map(move |second| (first, second)))
    {
        for (input, output, format) in [("start.pt", "first", first), ("first", "second", second)] {
            let header = LLAMA_HEADER
                .iter()
                .filter(|_| *format == Format::Ggml)
                .map(|edit| edit.parse().unwrap());
            scratch
                .convert(input, output, |options| {
                    (options.format, options.metadata) = (Some(*format), header.collect())
                })
                .unwrap();
        }
        let result = scratch.open("second");
        assert_eq!(
            (result.checkpoint().format, result.names().count()),
            (second.name(), original.len())
        );
        for (name, tensor) in original.iter() {
            let describe = |tensor: &Tensor| {
                (tensor.dtype(), tensor.shape().to_vec(), tensor.to_bytes().unwrap())
            };
            assert_eq!(
                describe(&result.tensor(name).unwrap()),
                describe(tensor),
                "{first} to {second}"
            );
        }
        // Replacing a file would wait for the disk.
        drop(result);
        ["first", "second"]
            .iter()
            .for_each(|name| std::fs::remove_file(scratch.path(name)).unwrap());
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 12, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn each_pair_of_formats_keeps_every_bit(tensors in prop::collection::vec(tensor(&[DType::F32, DType::F16]), 1..5)) {
        through(tensors, &FORMATS);
    }

    #[test]
    fn each_pair_but_ggml_keeps_the_other_common_dtypes(
        tensors in prop::collection::vec(tensor(&[DType::BF16, DType::F64, DType::I8, DType::I16, DType::I32, DType::I64]), 1..5),
    ) {
        through(tensors, &FORMATS[..4]);
    }
}

#[test]
fn without_a_recipe_quantisation_applies_to_the_matrices_whose_rows_divide() {
    let (scratch, mut source) = (Scratch::new(), model(1, "even 2 32, odd 2 33, vector 32"));
    source.insert("ids", Tensor::full(1i32, &[2, 32]).unwrap()).unwrap();
    scratch.save(&source, "in.pt");
    let report =
        scratch.convert("in.pt", "q.gguf", |options| options.dtype = Some("Q8_0".into())).unwrap();
    assert_eq!(
        report.outputs[0].tensors.iter().map(|tensor| tensor.dtype).collect::<Vec<_>>(),
        [quant::Q8_0, DType::F32, DType::F32, DType::I32]
    );
    assert!(says(&report, "multiple of 32: odd"));

    let error = scratch.convert("q.gguf", "out.safetensors", |_| {}).unwrap_err();
    assert!(error.tensor() == Some("even") && error.help().unwrap().contains("options.dtype"));
    scratch
        .convert("q.gguf", "out.safetensors", |options| options.dtype = Some("f32".into()))
        .unwrap();
    assert!(
        values(&scratch.open("out.safetensors"), "even")
            .iter()
            .zip(values(&source, "even"))
            .all(|(a, b)| (a - b).abs() < 0.005)
    );
}

#[test]
fn overflow_and_nan_name_the_tensor_and_leave_no_file() {
    let (scratch, mut source) = (Scratch::new(), TensorMap::new());
    source.insert("large", Tensor::full(1e6f32, &[1]).unwrap()).unwrap();
    source.insert("broken", Tensor::full(f32::NAN, &[1, 32]).unwrap()).unwrap();
    scratch.save(&source, "in.pt");
    for (dtype, name) in [("f16", "large"), ("q4_0", "broken")] {
        let error = scratch
            .convert("in.pt", "out.gguf", |options| options.dtype = Some(dtype.into()))
            .unwrap_err();
        assert_eq!(
            (error.kind(), error.tensor(), scratch.list("").len()),
            (ErrorKind::OutOfRange, Some(name), 1)
        );
    }
    scratch
        .convert("in.pt", "out.gguf", |options| {
            (options.dtype, options.allow_overflow) = (Some("f16".into()), true)
        })
        .unwrap();
    assert_eq!(values(&scratch.open("out.gguf"), "large"), [f32::INFINITY]);
}

#[test]
fn tied_tensors_stay_tied_in_torch_and_are_reported_elsewhere() {
    let (scratch, mut source, shared) =
        (Scratch::new(), TensorMap::new(), random("shared", &[2, 2]));
    ["embed", "head"].iter().try_for_each(|name| source.insert(*name, shared.clone())).unwrap();
    scratch.save(&source, "in.pt");
    scratch
        .convert("in.pt", "out.pt", |options| {
            (options.dtype, options.wrap) = (Some("bf16".into()), Some("model".into()))
        })
        .unwrap();
    let out = scratch.open("out.pt");
    assert_eq!(out.tensor("embed").unwrap().identity(), out.tensor("head").unwrap().identity());
    assert_eq!(out.checkpoint().root.as_deref(), Some("model"));
    assert!(says(
        &scratch.convert("out.pt", "out.safetensors", |_| {}).unwrap(),
        "a copy of 1 tensor: head"
    ));
}

#[test]
fn metadata_edits_keep_or_state_types_and_work_in_place() {
    let (scratch, mut source) = (Scratch::new(), model(1, "w 2"));
    source.metadata_mut().extend([
        ("eos", Value::U16(1)),
        ("old.a", true.into()),
        ("old.b", true.into()),
    ]);
    scratch.save(&source, "m.gguf");
    scratch.write("é template.jinja", "\u{feff}{{ x }}");
    let from_file = format!("chat=@{}", scratch.path("é template.jinja").display());
    let edits =
        ["eos=7", "ids:[i32]=[1, -2]", "eps=1e-5", "general.version=2", "handle=@@me", &from_file]
            .map(|edit| edit.parse().unwrap());
    scratch
        .convert("m.gguf", "m.gguf", |options| {
            options.metadata = [&edits[..], &[MetadataEdit::remove("old.*")]].concat()
        })
        .unwrap();
    let expected: [(&str, Value); 6] = [
        ("eos", 7u16.into()),
        ("ids", vec![1, -2].into()),
        ("eps", 1e-5f32.into()),
        ("general.version", "2".into()),
        ("handle", "@me".into()),
        ("chat", "{{ x }}".into()),
    ];
    assert_eq!(scratch.open("m.gguf").metadata(), &expected.into_iter().collect());
    assert_eq!(values(&scratch.open("m.gguf"), "w"), values(&source, "w"));
    assert!(
        scratch
            .convert("m.gguf", "m.gguf", |options| options.metadata =
                vec!["eos=70000".parse().unwrap()])
            .is_err()
    );
}

#[test]
fn a_file_that_is_no_checkpoint_is_called_what_it_is() {
    let scratch = Scratch::new();
    for (content, cause) in [
        (&b""[..], "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 4939212390\n", "4.6 GiB"),
        (b"\xef\xbb\xbf\n<!DOCTYPE html><html>", "web page"),
        (b"Entry not found", "\"Entry not found\""),
        (b"{\"error\": \"gated\"}", "JSON"),
        (b"\x1f\x8b\x08\0\0\0\0\0\0\x03", "gzip"),
        (&[0; 100], "zeros"),
    ] {
        scratch.write("model.safetensors", content);
        let error = tensorferry::open(scratch.path("model.safetensors")).unwrap_err();
        assert!(error.message().contains(cause) && error.help().is_some(), "{error}");
    }
}

#[test]
fn a_file_of_any_format_cut_at_any_length_is_refused_or_whole() {
    let (scratch, source) = (Scratch::new(), model(1, "a 2 3, b 5"));
    for name in ["m.safetensors", "m.pt", "m.pdparams", "m.gguf"] {
        scratch.save(&source, name);
        let file = std::fs::File::options().write(true).open(scratch.path(name)).unwrap();
        for len in (0..file.metadata().unwrap().len()).rev() {
            file.set_len(len).unwrap();
            if let Ok(cut) = tensorferry::open(scratch.path(name)) {
                assert!(
                    ["a", "b"].iter().all(|tensor| values(&cut, tensor) == values(&source, tensor)),
                    "{name} at {len}"
                );
            }
        }
    }
}

use tensorferry_quant::store::{DType, NoticeKind, Tensor, TensorMap};
use tensorferry_quant::{DTypeChoice, MXFP4, Mix, Q2_K, Q4_K, Q5_0, Q8_0};

use crate::{dtype, words};

fn mix(name: &str) -> Mix {
    name.parse().unwrap()
}

fn from_letter(letter: u8) -> Option<DType> {
    let name = match letter {
        b'-' => return None,
        b'8' => "q8_0",
        b'2'..=b'6' => &format!("q{}_k", char::from(letter)),
        b'a'..=b'd' => ["q4_0", "q4_1", "q5_0", "q5_1"][usize::from(letter - b'a')],
        b'M' => "mxfp4",
        b'T' => "tq1_0",
        b'U' => "tq2_0",
        _ => words("iq1_s iq1_m iq2_xxs iq2_xs iq2_s iq3_xxs iq3_s iq4_xs iq4_nl")
            [usize::from(letter - b'A')],
    };
    Some(dtype(name))
}

fn store(tensors: &[(&str, DType, &[usize])]) -> TensorMap {
    let mut store = TensorMap::new();
    for &(name, dtype, shape) in tensors {
        store.insert(name, Tensor::zeros(dtype, shape).unwrap()).unwrap();
    }
    store
}

#[test]
fn chooses_as_llama_quantize_does() {
    let recorded = include_str!("../fixtures/mixes.txt").replace('\r', "");
    let (mixes, models) = recorded.split_once("\n\n").unwrap();
    let mut columns = Vec::new();
    for (name, file_type) in words(mixes).iter().map(|word| word.split_once('=').unwrap()) {
        let mix = mix(name.trim_end_matches('+'));
        assert_eq!(mix.file_type().to_string(), file_type, "{mix}");
        columns.push((mix, name.ends_with('+')));
    }
    // Each is first recorded without a matrix, unless llama-quantize refuses that.
    let ours = Mix::ALL.iter().map(|&mix| (mix, mix.needs_imatrix()));
    assert!(ours.eq(columns[..Mix::ALL.len()].iter().copied()));

    for model in models.split("\n\n") {
        let (header, tensors) = model.split_once('\n').unwrap();
        let (architecture, numbers) = header.split_once(' ').unwrap();
        let (mut store, mut expected) = (TensorMap::new(), Vec::new());
        store.metadata_mut().insert("general.architecture", architecture);
        for (key, number) in numbers.split(' ').map(|pair| pair.split_once('=').unwrap()) {
            store
                .metadata_mut()
                .insert(format!("{architecture}.{key}"), number.parse::<u32>().unwrap());
        }
        for line in tensors.lines().map(words) {
            let shape: Vec<_> = line[1].split('x').map(|extent| extent.parse().unwrap()).collect();
            // Backwards, since the store's order must not matter.
            for layer in (0..line[2].parse().unwrap()).rev() {
                let name = line[0].replace('#', &format!("{layer}"));
                store.insert(&name, Tensor::zeros(DType::F32, &shape).unwrap()).unwrap();
                let letter = |word: &&str| from_letter(word.as_bytes()[layer % word.len()]);
                expected.push((name, line[3..].iter().map(letter).collect::<Vec<_>>()));
            }
        }
        for (column, &(mix, has_imatrix)) in columns.iter().enumerate() {
            let chosen = mix.choose(&store, has_imatrix).unwrap().dtypes;
            assert_eq!(chosen.len(), expected.len());
            for (chosen, (name, types)) in chosen.into_iter().zip(&expected) {
                assert_eq!(chosen, types[column], "{name} under {mix} in {header}");
            }
        }
    }
}

#[test]
fn fallbacks_are_folded_into_one_note() {
    let store = store(&[
        ("a.weight", DType::BF16, &[2, 96]),
        ("b.weight", DType::BF16, &[2, 96]),
        ("c.weight", DType::BF16, &[2, 7]),
        ("d.weight", DType::I32, &[2, 256]),
        ("e.weight", DType::F32, &[]),
    ]);
    let DTypeChoice { dtypes: types, notices, .. } = mix("q4_k_m").choose(&store, false).unwrap();
    assert_eq!(types, [Some(Q5_0), Some(Q5_0), Some(DType::F16), None, None]);
    let [note] = &notices[..] else { panic!("{notices:?}") };
    assert!(
        note.message.ends_with("(q5_0 for q4_k, f16 for q4_k): a.weight, b.weight, c.weight"),
        "{note}"
    );
}

#[test]
fn quantising_twice_is_a_warning() {
    let store = store(&[("a.weight", Q8_0, &[2, 256]), ("b.weight", Q4_K, &[2, 256])]);
    let DTypeChoice { dtypes: types, notices, .. } = mix("q4_k_s").choose(&store, false).unwrap();
    assert_eq!(types, [Some(Q4_K); 2]);
    let [warning] = &notices[..] else { panic!("{notices:?}") };
    assert_eq!(warning.kind, NoticeKind::Warning);
    assert!(warning.message.ends_with(": a.weight"), "{warning}");
}

#[test]
fn mxfp4_stays_unless_the_mix_is_narrower() {
    let store = store(&[("blk.0.ffn_up_exps.weight", MXFP4, &[2, 2, 256])]);
    let choice = mix("q4_k_m").choose(&store, false).unwrap();
    assert_eq!(choice.dtypes, [Some(MXFP4)]);
    assert!(choice.notices[0].message.starts_with("kept 1 tensor in mxfp4"));
    assert_eq!(mix("q2_k").choose(&store, false).unwrap().dtypes, [Some(Q2_K)]);
}

#[test]
fn a_projector_keeps_what_llama_cpp_cannot_run_quantised() {
    let mut store = store(&[
        ("v.blk.0.attn_q.weight", DType::F32, &[32, 32]),
        ("v.position_embd.weight", DType::F32, &[32, 32]),
        ("v.patch_embd.weight", DType::F32, &[4, 3, 32, 32]),
        ("a.conv1d.1.weight", DType::F16, &[32, 32, 3]),
        ("a.blk.0.conv_dw.weight", DType::F32, &[32, 5]),
        ("mm.input_projection.weight", DType::F16, &[32, 32]),
        ("mm.downsample.weight", DType::F32, &[32, 32, 2, 2]),
    ]);
    store.metadata_mut().insert("general.architecture", "clip");
    let dtypes = mix("q8_0").choose(&store, false).unwrap().dtypes;
    assert_eq!(dtypes, [Some(Q8_0), None, None, None, None, None, None]);
}

#[test]
fn a_mix_that_needs_a_matrix_is_refused_without() {
    let error = mix("iq2_m").choose(&TensorMap::new(), false).unwrap_err();
    assert!(error.help().unwrap().contains("options.imatrix"), "{error}");
}

#[test]
fn head_counts_may_be_by_layer_or_zero() {
    let mut store = store(&[
        ("blk.0.attn_v.weight", DType::F16, &[2, 256]),
        ("blk.0.attn_k.weight", DType::F16, &[2, 256]),
    ]);
    store.metadata_mut().insert("general.architecture", "deci");
    store.metadata_mut().insert("deci.attention.head_count", vec![8i32, 8]);
    for (first, expected) in [(2i32, "q4_k"), (8, "q3_k"), (0, "q3_k")] {
        store.metadata_mut().insert("deci.attention.head_count_kv", vec![first, 1]);
        assert_eq!(
            mix("q2_k").choose(&store, false).unwrap().dtypes,
            [Some(dtype(expected)), Some(Q2_K)]
        );
    }
}

#[test]
fn names_parse_in_either_case_and_a_wrong_one_lists_them() {
    for &known in Mix::ALL {
        assert_eq!(mix(&known.name().to_uppercase()), known);
    }
    assert_eq!(
        ["q3_k", "Q4_K", "q5_k"].map(|name| mix(name).name()),
        ["q3_k_m", "q4_k_m", "q5_k_m"]
    );
    let error = "iq2".parse::<Mix>().unwrap_err();
    assert!(Mix::ALL.iter().all(|mix| error.help().unwrap().contains(mix.name())));
}

//! What `diff` counts as a difference, and the causes that it names.

use tensorferry::{DType, DiffOptions, Tensor, TensorMap, TensorStore};

use super::{apply, diff, renamed, store, two_contexts, with_ones};
use crate::{Scratch, model, random};

fn one<T: tensorferry::store::Element>(values: &[T]) -> TensorMap {
    store([("w", Tensor::from_vec(values.to_vec(), &[values.len()]).unwrap())])
}

/// The causes of each finding.
fn causes(a: &TensorMap, b: &TensorMap) -> Vec<String> {
    diff(a, b, None).findings.iter().map(|finding| finding.causes.join("; ")).collect()
}

#[test]
fn the_figures_are_right() {
    let found = diff(&one(&[3f32, 0.0, f32::NAN]), &one(&[0f32, 4.0, f32::NAN]), None);
    let tensor = &found.tensors[0];
    assert_eq!(
        (tensor.l2, tensor.max_error, tensor.cosine, tensor.non_finite_mismatches),
        (Some(5.0), Some(4.0), Some(0.0), 0)
    );
    assert_eq!((found.same, found.total_l2, found.average_l2), (false, 5.0, 5.0 / 3.0));
}

#[test]
fn what_counts_as_a_difference() {
    assert!(diff(&one(&[1f32, f32::NAN]), &one(&[1f32, f32::NAN]), None).same);
    assert!(!diff(&one(&[1f32]), &one(&[f32::NAN]), Some(9.0)).same);
    assert!(!diff(&one(&[i64::MAX]), &one(&[i64::MAX - 1]), None).same);
    assert!(
        !diff(&one(&[1f32]), &one(&[1f64]), None).same
            && diff(&one(&[1f32]), &one(&[1f64]), Some(0.0)).same
    );
    assert!(
        !diff(&one(&[1f32]), &one(&[1.5f32]), Some(0.4)).same
            && diff(&one(&[1f32]), &one(&[1.5f32]), Some(0.5)).same
    );
    assert!(!diff(&one(&[1f32]), &one(&[1f32, 1.0]), Some(9.0)).same);
    let mut annotated = one(&[1f32]);
    annotated.metadata_mut().insert("eos", 2u32);
    assert!(!diff(&one(&[1f32]), &annotated, None).same);
}

#[test]
fn each_usual_cause_is_named() {
    let source = model(1, "w 24 32, square 16 16, other 24 32");
    for (rules, dtype, expected) in [
        ("w = 'v'", "", "renamed"),
        ("square = { transpose = true }", "", "transposed"),
        ("w = { reshape = [2, 384] }", "", "reshaped to [2, 384]"),
        ("w = { rearrange = '(3 2 d) c -> (3 d 2) c' }", "", "rope-permuted, 3 heads"),
        ("w = { split = 0, sizes = [16, 8], to = ['q', 'k'] }", "", "split, 0..16 of axis 0"),
        ("both = { from = ['w', 'other'], concat = 1 }", "", "fused, at 0..32 of axis 1"),
        (
            "w = { rearrange = '(2 3 d) c -> (3 2 d) c' }",
            "",
            "q, k and v gathered from each of 2 heads",
        ),
        (
            "w = { rearrange = '(3 2 d) c -> (2 3 d) c' }",
            "",
            "q, k and v dealt out to each of 2 heads",
        ),
        ("w = { offset = 1 }", "", "offset by 1"),
        ("w = { scale = 0.125 }", "", "scaled by 0.125"),
        ("w = { cast = 'bf16' }", "", "cast f32 to bf16"),
        (
            "w = { rearrange = '(2 2 d) c -> (2 d 2) c' }",
            "dtype = \"'q4_0'\"",
            "rope-permuted, 2 heads; quantised f32 to q4_0",
        ),
    ] {
        let recipe = format!(
            "format = 1\n{dtype}\n[tensors]\n{rules}\n'*' = {{ fallback = true, optional = true }}"
        )
        .parse()
        .unwrap();
        assert_eq!(
            diff(&source, &apply(&recipe, &source), None).findings[0].causes.join("; "),
            expected
        );
    }
}

#[test]
fn layers_and_experts_out_of_order_do_not_pass_for_a_rename() {
    let source = model(3, "layers.#.w 16 16");
    let [first, second, third] =
        [0, 1, 2].map(|layer| source.tensor(&format!("layers.{layer}.w")).unwrap());
    let swapped = [first, third, second];

    let port = store(
        swapped
            .iter()
            .enumerate()
            .map(|(layer, tensor)| (format!("blk.{layer}.w"), tensor.clone())),
    );
    assert_eq!(
        causes(&source, &port),
        ["renamed", "renamed; renumbered by -1", "renamed; renumbered by +1"]
    );

    let port =
        store([("all", Tensor::concat(&swapped, 0).unwrap().reshape(&[3, 16, 16]).unwrap())]);
    assert_eq!(causes(&source, &port), ["stacked", "stacked, at index 2", "stacked, at index 1"]);
}

#[test]
fn the_part_of_a_tensor_that_nothing_explains_is_named() {
    let half = model(1, "q 16 16");
    let joined = Tensor::concat(&[half.tensor("q").unwrap(), random("junk", &[16, 16])], 0);
    let whole = store([("qk", joined.unwrap())]);
    for (a, b, side) in [(&half, &whole, "B"), (&whole, &half, "A")] {
        let notices = diff(a, b, None).notices;
        assert_eq!(
            notices[0].message,
            format!("nothing accounts for 16..32 of axis 0 in {side}'s qk")
        );
    }
}

#[test]
fn configs_that_differ_get_a_warning() {
    let scratch = two_contexts();
    let found =
        tensorferry::diff(&scratch.open("base"), &scratch.open("longer"), &DiffOptions::default());
    let notices = found.unwrap().notices;
    assert_eq!(
        notices[0].message,
        "the configs differ in max_position_embeddings (2048 against 32768)"
    );
}

#[test]
fn unrelated_tensors_get_no_explanation() {
    assert!(
        diff(&model(3, "a.# 16 16, c.# 16, e.# 2"), &model(3, "b.# 16 16, d.# 16, f.# 2"), None)
            .findings
            .is_empty()
    );
}

#[test]
fn a_folders_vocabulary_is_compared_with_a_ggufs() {
    let scratch = Scratch::new();
    scratch.copy("samples/tiny-llama", "hf");
    scratch
        .convert("hf", "m.gguf", |options| {
            options.metadata = vec!["tokenizer.ggml.eos_token_id=5".parse().unwrap()]
        })
        .unwrap();
    let found =
        tensorferry::diff(&scratch.open("hf"), &scratch.open("m.gguf"), &DiffOptions::default())
            .unwrap();
    let keys: Vec<_> = found
        .vocabulary
        .iter()
        .map(|key| (&*key.key, key.a.as_deref(), key.b.as_deref()))
        .collect();
    assert_eq!(keys, [("tokenizer.ggml.eos_token_id", Some("1"), Some("5"))]);
}

#[test]
fn damage_is_not_blamed_on_a_cast_or_a_quantisation() {
    let source = model(1, "w 32 32");
    let rows = [
        Tensor::zeros(DType::F32, &[1, 32]).unwrap(),
        source.tensor("w").unwrap().slice(0, 1..32).unwrap(),
    ];
    for dtype in [DType::BF16, tensorferry::quant::Q8_0] {
        let damaged = store([("w", Tensor::concat(&rows, 0).unwrap().cast(dtype).unwrap())]);
        assert_eq!(diff(&source, &damaged, None).findings[0].causes[1], "and other values");
    }
}

/// The ranges of an axis, joined in this order.
fn reordered(tensor: &Tensor, axis: usize, ranges: &[(usize, usize)]) -> Tensor {
    let parts = ranges.iter().map(|&(start, end)| tensor.slice(axis, start..end).unwrap());
    Tensor::concat(&parts.collect::<Vec<_>>(), axis).unwrap()
}

#[test]
fn q_k_and_v_that_changed_places_are_found() {
    let (rows, columns) = (random("rows", &[96, 32]), random("columns", &[16, 96]));
    let bias = random("bias", &[96]);
    let k_q_v = [(32, 64), (0, 32), (64, 96)];
    let in_heads = reordered(&rows.reshape(&[4, 24, 32]).unwrap(), 1, &[(16, 24), (0, 16)]);
    for (a, b, expected) in [
        (&rows, reordered(&rows, 0, &k_q_v), "[32..64, 0..32, 64..96] of axis 0"),
        (&bias, reordered(&bias, 0, &k_q_v), "[32..64, 0..32, 64..96] of axis 0"),
        (&columns, reordered(&columns, 1, &k_q_v), "[32..64, 0..32, 64..96] of axis 1"),
        // With grouped queries, so little moves that the two pass for the same weights.
        (
            &rows,
            reordered(&rows, 0, &[(0, 88), (92, 96), (88, 92)]),
            "[0..88, 92..96, 88..92] of axis 0",
        ),
        (
            &rows,
            in_heads.reshape(&[96, 32]).unwrap(),
            "[16..24, 0..16] of axis 0 in each of 4 groups",
        ),
        (
            &rows,
            reordered(&rows, 0, &k_q_v).cast(tensorferry::quant::Q4_0).unwrap(),
            "[32..64, 0..32, 64..96] of axis 0; quantised f32 to q4_0",
        ),
    ] {
        let a = store([("qkv", a.clone())]);
        assert_eq!(causes(&a, &store([("qkv", b.clone())])), [format!("reordered, {expected}")]);
        assert_eq!(causes(&a, &store([("in", b)])), [format!("renamed; reordered, {expected}")]);
    }
}

#[test]
fn equal_tensors_are_not_taken_for_renumbered() {
    let trained = model(3, "l.#.w 16 16, l.#.norm 16");
    let fresh = with_ones(&trained, "norm");
    let to_blocks = |name: &str| name.replace("l.", "blk.");
    assert_eq!(causes(&fresh, &renamed(&fresh, to_blocks)), ["renamed"; 6]);

    // Every layer is the same.
    let shared = store(trained.iter().map(|(name, tensor)| (name, random("", tensor.shape()))));
    assert_eq!(causes(&shared, &renamed(&shared, to_blocks)), ["renamed"; 6]);

    // One layer's norm was reset, and another's had never been trained.
    let (a, b) = (with_ones(&trained, "0.norm"), with_ones(&trained, "2.norm"));
    assert_eq!(causes(&a, &b), [""; 0]);

    // B has a further layer.
    let deeper = with_ones(&model(4, "l.#.w 16 16, l.#.norm 16"), "norm");
    assert_eq!(causes(&fresh, &deeper), [""; 0]);

    // The layer's number is not the first in its name.
    let nested = renamed(&fresh, |name| format!("towers.0.{name}"));
    assert_eq!(causes(&nested, &fresh), ["renamed"; 6]);
}

#[test]
fn equal_tensors_move_with_their_layer() {
    let fresh = with_ones(&model(3, "l.#.w 16 16, l.#.norm 16"), "norm");
    let shifted = renamed(&fresh, |name| {
        format!("blk.{}{}", name[2..3].parse::<u8>().unwrap() + 1, &name[3..])
    });
    assert_eq!(causes(&fresh, &shifted), ["renamed; renumbered by +1"; 6]);
}

#[test]
fn a_widening_explains_no_change_but_its_own_rounding() {
    let original = random("w", &[32, 32]);
    let narrow = original.cast(DType::BF16).unwrap();
    let tuned = random("noise", &[32, 32]).to_vec::<f32>().unwrap();
    let tuned = narrow.to_vec::<f32>().unwrap().into_iter().zip(tuned);
    let tuned = tuned.map(|(value, noise)| value * (1.0 + 0.005 * noise)).collect();
    let narrow = store([("w", narrow)]);
    assert_eq!(causes(&narrow, &store([("w", original)])), ["cast bf16 to f32"]);
    assert_eq!(
        causes(&narrow, &store([("w", Tensor::from_vec::<f32>(tuned, &[32, 32]).unwrap())])),
        ["cast bf16 to f32; and other values"]
    );
}

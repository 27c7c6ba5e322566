//! `diff` and `infer`.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tensorferry::remap::{Inputs, RuleBuilder};
use tensorferry::{
    DType, Diff, DiffOptions, Error, ErrorKind, InferOptions, InspectOptions, Model, Recipe,
    Result, Source, Tensor, TensorMap, TensorStore, Workers,
};

use crate::{Scratch, model, random, says};

fn in_memory(store: &TensorMap) -> Model {
    Model::from_store("model", store).unwrap()
}

fn apply(recipe: &Recipe, store: &TensorMap) -> TensorMap {
    recipe.apply(&Inputs::new(store), &tensorferry::builtins()).unwrap().outputs.remove(0).tensors
}

fn diff(a: &TensorMap, b: &TensorMap, atol: Option<f64>) -> Diff {
    let mut options = DiffOptions::default();
    options.atol = atol;
    tensorferry::diff(&in_memory(a), &in_memory(b), &options).unwrap()
}

fn one<T: tensorferry::store::Element>(values: &[T]) -> TensorMap {
    let mut store = TensorMap::new();
    store.insert("w", Tensor::from_vec(values.to_vec(), &[values.len()]).unwrap()).unwrap();
    store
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
    let causes = |port: &TensorMap| -> Vec<String> {
        diff(&source, port, None).findings.iter().map(|finding| finding.causes.join("; ")).collect()
    };
    let swapped = [first, third, second];

    let mut port = TensorMap::new();
    for (layer, tensor) in swapped.iter().enumerate() {
        port.insert(format!("blk.{layer}.w"), tensor.clone()).unwrap();
    }
    assert_eq!(
        causes(&port),
        ["renamed", "renamed; renumbered by -1", "renamed; renumbered by +1"]
    );

    let mut port = TensorMap::new();
    port.insert("all", Tensor::concat(&swapped, 0).unwrap().reshape(&[3, 16, 16]).unwrap())
        .unwrap();
    assert_eq!(causes(&port), ["stacked", "stacked, at index 2", "stacked, at index 1"]);
}

#[test]
fn the_part_of_a_tensor_that_nothing_explains_is_named() {
    let (half, mut whole) = (model(1, "q 16 16"), TensorMap::new());
    let joined = Tensor::concat(&[half.tensor("q").unwrap(), random("junk", &[16, 16])], 0);
    whole.insert("qk", joined.unwrap()).unwrap();
    for (a, b, side) in [(&half, &whole, "B"), (&whole, &half, "A")] {
        let notices = diff(a, b, None).notices;
        assert_eq!(
            notices[0].message,
            format!("nothing accounts for 16..32 of axis 0 in {side}'s qk")
        );
    }
}

/// The sample in `base`, and in `longer` with a longer context.
fn two_contexts() -> Scratch {
    let scratch = Scratch::new();
    ["base", "longer"].iter().for_each(|folder| scratch.copy("samples/tiny-llama", folder));
    let mut config = scratch.json("base/config.json");
    (config["max_position_embeddings"], config["transformers_version"]) =
        (32768.into(), "9".into());
    scratch.write("longer/config.json", config.to_string());
    scratch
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
fn an_inferred_recipe_warns_of_a_config_that_its_metadata_may_not_fit() {
    let scratch = two_contexts();
    scratch.convert("base", "port.gguf", |_| {}).unwrap();
    let recipe =
        tensorferry::infer(&scratch.open("base"), &scratch.open("port.gguf")).unwrap().recipe;
    for (folder, warns) in [("base", false), ("longer", true)] {
        let report =
            scratch.convert(folder, "out.gguf", |options| options.recipe = recipe.clone().into());
        assert_eq!(says(&report.unwrap(), "check its [metadata]"), warns);
    }
}

#[test]
fn three_heads_of_q_k_and_v_are_regrouped() {
    let rules = "format = 1\nvars.n = 3\n[tensors]\nw = { rearrange = '(3 n d) c -> (n 3 d) c' }";
    let base = model(1, "w 36 8");
    recovers(&rules.parse().unwrap(), &base, &tuned(&base));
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

/// Infers a recipe from `base` and its port, and checks it on a deeper model with other values.
fn recovers(recipe: &Recipe, base: &TensorMap, fine_tune: &TensorMap) {
    let inferred = tensorferry::infer(&in_memory(base), &in_memory(&apply(recipe, base))).unwrap();
    let text = inferred.recipe.text();
    assert!(inferred.inexact.is_empty() && inferred.unexplained.is_empty(), "{text}");
    assert!(
        diff(&apply(recipe, fine_tune), &apply(&inferred.recipe, fine_tune), None).same,
        "{text}"
    );
}

fn tuned(store: &TensorMap) -> TensorMap {
    let mut tuned = store.clone();
    tuned
        .iter_mut()
        .for_each(|(name, tensor)| *tensor = random(&format!("tuned {name}"), tensor.shape()));
    tuned
}

/// The tensors of one kind in each layer, and a rule for them.
fn kind(choice: usize, name: &str) -> (String, RuleBuilder) {
    let (rule, to) = (RuleBuilder::new(format!("{name}.w")), format!("new_{name}"));
    let lines = |parts: &[&str]| {
        parts.iter().map(|part| format!("net.#.{name}.{part} 24 8,")).collect::<String>()
    };
    let rule = match choice {
        0 => rule.to(to),
        1 => rule.to(to).transpose(),
        2 => rule.to(to).rearrange("(3 2 d) ... -> (3 d 2) ..."),
        3 => rule.to(to).rearrange("(2 d 2) ... -> (2 2 d) ...").cast(DType::BF16),
        4 => rule.to(to).set("offset", 1),
        5 => rule.to(to).set("reshape", vec![4, 48]),
        6 => rule.split(0, ["q", "k", "v"].map(|part| format!("{to}.{part}"))),
        7 => rule
            .transpose()
            .split(1, ["q", "k", "v"].map(|part| format!("{to}.{part}")))
            .set("sizes", vec![16, 4, 4]),
        8 => rule.drop(),
        9 => {
            return (
                lines(&["x", "y"]),
                RuleBuilder::new(to).concat(
                    0,
                    [
                        format!("{name}.x").into(),
                        tensorferry::remap::Setting::from(0),
                        format!("{name}.y").into(),
                    ],
                ),
            );
        }
        _ => {
            return (
                lines(&["0.w", "1.w", "2.w"]),
                RuleBuilder::new(format!("{name}.{{e}}.w")).to(to).set("stack", "e"),
            );
        }
    };
    (lines(&["w"]), rule)
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 40,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_random_recipe_is_recovered(
        choices in prop::collection::vec(0..11usize, 1..5),
        layers in 2..4usize,
    ) {
        let mut lines = "embed 10 8,".to_owned();
        let mut builder = Recipe::builder().rule(RuleBuilder::new("embed").to("tokens"));
        for (choice, name) in choices.into_iter().zip(["attn", "mlp", "gate", "proj"]) {
            let (tensors, rule) = kind(choice, name);
            lines += &tensors;
            builder = builder.rule(rule.within("net.{i}.", "blk.{i}."));
        }
        let deeper = tuned(&model(layers + 1, &lines));
        recovers(&builder.build().unwrap(), &model(layers, &lines), &deeper);
    }
}

#[test]
fn equal_tensors_are_settled_by_their_neighbours_names() {
    let trained = model(
        3,
        "l.#.qkv.weight 24 8, l.#.qkv.bias 24, l.#.out.weight 8 8, l.#.out.bias 8
         l.#.attn_norm.weight 8, l.#.mlp_norm.weight 8",
    );
    let mut fresh = trained.clone();
    for (name, tensor) in fresh.iter_mut().filter(|(_, tensor)| tensor.shape().len() == 1) {
        *tensor = Tensor::full(f32::from(name.contains("norm")), tensor.shape()).unwrap();
    }
    let rules = r#"format = 1
        [[group]]
        from = "l.{i}."
        to = "blk.{i}."
        [group.tensors]
        "qkv.{p}" = { split = 0, to = ["q.{p}", "k.{p}", "v.{p}"] }
        "out.{p}" = "o.{p}"
        "{m}_norm.weight" = "norm_{m}.weight""#;
    recovers(&rules.parse().unwrap(), &fresh, &trained);
}

#[test]
fn what_cannot_be_explained_is_said_and_not_guessed() {
    let inferred = tensorferry::infer(
        &in_memory(&model(1, "kept 8 8, old 8 8")),
        &in_memory(&model(1, "kept 8 8, new 8 8")),
    )
    .unwrap();
    assert_eq!(inferred.unexplained, ["new"]);
    assert!(inferred.recipe.text().contains(
        "# Not explained, and so not made:\n#   new\n# Used by no rule, and so dropped:\n#   old\n"
    ));
    let source = model(1, "kept 8 8, old 8 8");
    let plan = inferred.recipe.apply(&Inputs::new(&source), &tensorferry::builtins()).unwrap();
    assert!(plan.outputs[0].tensors.names().eq(["kept"]));
    assert_eq!(plan.notices[0].message, "this recipe does not make new");
}

#[test]
fn damage_is_not_blamed_on_a_cast_or_a_quantisation() {
    let source = model(1, "w 32 32");
    let rows = [
        Tensor::zeros(DType::F32, &[1, 32]).unwrap(),
        source.tensor("w").unwrap().slice(0, 1..32).unwrap(),
    ];
    for dtype in [DType::BF16, tensorferry::quant::Q8_0] {
        let mut damaged = TensorMap::new();
        damaged.insert("w", Tensor::concat(&rows, 0).unwrap().cast(dtype).unwrap()).unwrap();
        assert_eq!(diff(&source, &damaged, None).findings[0].causes[1], "and other values");
    }
}

#[test]
fn an_inferred_slice_refuses_a_tensor_of_another_size() {
    let (source, mut port) = (model(1, "w 12 8"), TensorMap::new());
    port.insert("w", source.tensor("w").unwrap().slice(0, 0..10).unwrap()).unwrap();
    let recipe = tensorferry::infer(&in_memory(&source), &in_memory(&port)).unwrap().recipe;
    assert!(diff(&apply(&recipe, &source), &port, None).same);
    assert!(recipe.apply(&Inputs::new(&model(1, "w 14 8")), &tensorferry::builtins()).is_err());
}

/// The causes of each finding.
fn causes(a: &TensorMap, b: &TensorMap) -> Vec<String> {
    diff(a, b, None).findings.iter().map(|finding| finding.causes.join("; ")).collect()
}

fn store(tensors: impl IntoIterator<Item = (impl Into<String>, Tensor)>) -> TensorMap {
    let mut store = TensorMap::new();
    for (name, tensor) in tensors {
        store.insert(name, tensor).unwrap();
    }
    store
}

fn renamed(source: &TensorMap, rename: impl Fn(&str) -> String) -> TensorMap {
    store(source.iter().map(|(name, tensor)| (rename(name), tensor.clone())))
}

/// With ones in every tensor whose name has `word`, as in a model that is yet to be trained.
fn with_ones(source: &TensorMap, word: &str) -> TensorMap {
    let mut fresh = source.clone();
    for (_, tensor) in fresh.iter_mut().filter(|(name, _)| name.contains(word)) {
        *tensor = Tensor::full(1f32, tensor.shape()).unwrap();
    }
    fresh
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

/// Checks that the recipe inferred from `base` renames `tuned` rightly, and gives its text.
fn infers_renaming(base: &TensorMap, tuned: &TensorMap, rename: fn(&str) -> String) -> String {
    let inferred =
        tensorferry::infer(&in_memory(base), &in_memory(&renamed(base, rename))).unwrap();
    let text = inferred.recipe.text();
    assert!(diff(&renamed(tuned, rename), &apply(&inferred.recipe, tuned), None).same, "{text}");
    text.to_owned()
}

#[test]
fn hundreds_of_equal_norms_keep_their_layers() {
    let trained = model(300, "l.#.w 4 4, l.#.ln1.weight 4, l.#.ln2.weight 4");
    infers_renaming(&with_ones(&trained, "ln"), &trained, |name| name.replace("l.", "blk."));
}

#[test]
fn a_part_that_only_some_layers_have_is_optional() {
    let mut base = model(4, "l.#.attn 8 8, l.#.norm 8 2, l.#.router 4 8");
    base.remove("l.0.router");
    let text = infers_renaming(&base, &tuned(&base), |name| name.replace("l.", "blk."));
    assert!(text.contains("router = { optional = true }") && text.contains("attn = {}"), "{text}");
}

/// A ResNet whose stages have these depths, and a shortcut in their first blocks.
fn resnet(depths: &[usize]) -> TensorMap {
    let mut lines = String::new();
    for (depth, stage) in depths.iter().zip(1..) {
        for block in 0..*depth {
            lines += &format!("layer{stage}.{block}.conv1 8 8, layer{stage}.{block}.conv2 8 8,");
        }
        lines += &format!("layer{stage}.0.downsample.0 8 8, layer{stage}.0.downsample.1 8 8,");
    }
    model(1, &lines)
}

#[test]
fn a_resnets_recipe_fits_stages_of_other_depths() {
    let text = infers_renaming(&resnet(&[2, 3, 4, 2]), &tuned(&resnet(&[3, 4, 6, 3])), |name| {
        format!("stages.{}.layers{}", name[5..6].parse::<u8>().unwrap() - 1, &name[6..])
    });
    assert!(text.contains("stages.${i - 1}.") && text.lines().count() < 25, "{text}");
}

#[test]
fn layers_that_go_different_ways_get_a_condition() {
    let base = model(8, "l.#.w 8 8, l.#.norm 8 2");
    let text =
        infers_renaming(&base, &tuned(&base), |name| match name[2..3].parse::<u8>().unwrap() {
            layer @ ..4 => format!("encoder.{layer}{}", &name[3..]),
            layer => format!("decoder.{}{}", layer - 4, &name[3..]),
        });
    assert!(text.contains("i <= 3") && text.contains("decoder.${i - 4}."), "{text}");
}

#[test]
fn parts_that_are_each_changed_are_fused_and_split() {
    let rules = r#"format = 1
        [tensors."blk.{i}.qkv"]
        from = ["l.{i}.q", "l.{i}.k", "l.{i}.v"]
        concat = 0
        sizes = [32, 16, 16]
        parts = [
          { rearrange = "(4 2 d) ... -> (4 d 2) ...", scale = 0.5 },
          { rearrange = "(2 2 d) ... -> (2 d 2) ..." },
          {},
        ]"#;
    let (fuse, lines): (Recipe, _) = (rules.parse().unwrap(), "l.#.q 32 8, l.#.k 16 8, l.#.v 16 8");
    let (base, deeper) = (model(2, lines), tuned(&model(3, lines)));
    recovers(&fuse, &base, &deeper);
    recovers(&fuse.reverse().unwrap(), &apply(&fuse, &base), &apply(&fuse, &deeper));
}

#[test]
fn a_reorder_is_written_as_steps() {
    for rule in [
        "within = { sizes = [32, 16, 16], order = [1, 0, 2] }",
        "within = { axis = 1, sizes = [32, 16], order = [1, 0] }",
        "steps = [{ rearrange = '(4 d) c -> 4 d c' }, \
         { within = { axis = 1, sizes = [8, 4, 4], order = [2, 0, 1] } }, \
         { rearrange = '4 d c -> (4 d) c' }]",
    ] {
        let rules = format!("format = 1\n[tensors]\n'l.{{i}}.qkv' = {{ {rule} }}");
        let base = model(2, "l.#.qkv 64 48");
        recovers(&rules.parse().unwrap(), &base, &tuned(&base));
    }
}

/// Zeros, which count their reads, ask for the work to stop, and do not stand by their bytes.
#[derive(Default)]
struct Watched {
    planned: AtomicBool,
    reads: AtomicUsize,
    cancel: Arc<AtomicBool>,
}

impl Source for Watched {
    fn name(&self) -> &str {
        "watched"
    }

    fn size(&self) -> u64 {
        1 << 21
    }

    fn plan_reads(&self, _: &[std::ops::Range<u64>]) {
        self.planned.store(true, Ordering::Relaxed);
    }

    fn read_at(&self, _: u64, buffer: &mut [u8]) -> Result<()> {
        assert!(self.planned.load(Ordering::Relaxed));
        self.reads.fetch_add(1, Ordering::Relaxed);
        self.cancel.store(true, Ordering::Relaxed);
        buffer.fill(0);
        Ok(())
    }

    fn confirm(&self) -> Result<()> {
        Err(Error::invalid("it changed"))
    }
}

#[test]
fn reads_are_announced_and_confirmed_and_stop_within_a_tensor() {
    let jobs: [fn(&Model, Workers) -> Option<Error>; 3] = [
        |model, workers| {
            let mut options = DiffOptions::default();
            options.workers = workers;
            tensorferry::diff(model, model, &options).err()
        },
        |model, workers| {
            let mut options = InferOptions::default();
            options.workers = workers;
            tensorferry::infer_with(model, model, &options).err()
        },
        |model, workers| {
            let mut options = InspectOptions::default();
            (options.workers, options.stats) = (workers, true);
            tensorferry::inspect(model, &options).err()
        },
    ];
    for job in jobs {
        let source = Arc::new(Watched::default());
        let tensor = Tensor::from_source(source.clone(), 0, DType::F32, &[1 << 19]).unwrap();
        let model = in_memory(&store([("w", tensor)]));
        let error = job(&model, Workers::new().threads(1).cancel_on(source.cancel.clone()));
        assert_eq!(error.unwrap().kind(), ErrorKind::Cancelled);
        assert!(source.reads.load(Ordering::Relaxed) <= 2);
        assert_eq!(job(&model, Workers::new()).unwrap().message(), "it changed");
    }
}

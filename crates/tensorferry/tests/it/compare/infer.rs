//! The recipes that `infer` recovers from a model and its port.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tensorferry::remap::{Inputs, RuleBuilder};
use tensorferry::{DType, Recipe, Tensor, TensorMap, TensorStore};

use super::{apply, diff, in_memory, renamed, store, two_contexts, with_ones};
use crate::{model, random, says};

/// Infers a recipe from `base` and its port, and checks it on a deeper model with other values.
fn recovers(recipe: &Recipe, base: &TensorMap, fine_tune: &TensorMap) {
    let inferred =
        tensorferry::infer(&in_memory(base), &in_memory(&apply(recipe, base)), &Default::default())
            .unwrap();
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
        &Default::default(),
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
fn an_inferred_recipe_warns_of_a_config_that_its_metadata_may_not_fit() {
    let scratch = two_contexts();
    scratch.convert("base", "port.gguf", |_| {}).unwrap();
    let recipe =
        tensorferry::infer(&scratch.open("base"), &scratch.open("port.gguf"), &Default::default())
            .unwrap()
            .recipe;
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
fn an_inferred_slice_refuses_a_tensor_of_another_size() {
    let source = model(1, "w 12 8");
    let port = store([("w", source.tensor("w").unwrap().slice(0, 0..10).unwrap())]);
    let recipe = tensorferry::infer(&in_memory(&source), &in_memory(&port), &Default::default())
        .unwrap()
        .recipe;
    assert!(diff(&apply(&recipe, &source), &port, None).same);
    assert!(recipe.apply(&Inputs::new(&model(1, "w 14 8")), &tensorferry::builtins()).is_err());
}

/// Checks that the recipe inferred from `base` renames `tuned` rightly, both ways, and gives its text.
fn infers_renaming(base: &TensorMap, tuned: &TensorMap, rename: fn(&str) -> String) -> String {
    let inferred = tensorferry::infer(
        &in_memory(base),
        &in_memory(&renamed(base, rename)),
        &Default::default(),
    )
    .unwrap();
    let text = inferred.recipe.text();
    assert!(diff(&renamed(tuned, rename), &apply(&inferred.recipe, tuned), None).same, "{text}");
    let back = apply(&inferred.recipe.reverse().unwrap(), &renamed(tuned, rename));
    assert!(diff(tuned, &back, None).same, "{text}");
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
fn stacks_that_become_one_are_told_apart_on_the_way_back() {
    let stacks = |encoders: usize, decoders: usize| {
        let mut both = model(encoders, "enc.#.w 8 8, enc.#.norm 8 2");
        for (name, tensor) in &model(decoders, "dec.#.w 8 8, dec.#.norm 8 2") {
            both.insert(name, tensor.clone()).unwrap();
        }
        both
    };
    infers_renaming(&stacks(4, 3), &tuned(&stacks(4, 5)), |name| {
        let first = if name.starts_with("dec") { 4 } else { 0 };
        format!("blk.{}{}", first + name[4..5].parse::<u8>().unwrap(), &name[5..])
    });
}

#[test]
fn a_layer_at_either_end_of_a_shifted_stack_keeps_its_name_on_the_way_back() {
    let base = model(3, "stem.w 8 8, l.#.w 8 8, last.w 8 8");
    infers_renaming(&base, &tuned(&base), |name| match name {
        "stem.w" => "net.0.w".to_owned(),
        "last.w" => "net.4.w".to_owned(),
        _ => format!("net.{}.w", name[2..3].parse::<u8>().unwrap() + 1),
    });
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

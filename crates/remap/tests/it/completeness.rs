//! Nothing is lost, missing or mis-shaped without a word.

use tensorferry_remap::store::NoticeKind;
use tensorferry_remap::{Builtins, Inputs};

use crate::{model, names, plan, recipe, run, values};

const LAYERS: &str = r#"ranges = { i = 3 }
    [tensors]
    "l.{i}.{m:query|key}" = { shape = [2] }"#;

#[test]
fn one_error_lists_everything_folded_with_near_misses() {
    let source = model(&[
        ("l.0.querry", &[2]),
        ("l.1.querry", &[2]),
        ("l.2.query", &[5]),
        ("l.0.key", &[2]),
        ("l.1.key", &[2]),
        ("l.2.key", &[2]),
        ("l.3.key", &[2]),
    ]);
    let expected = "the tensors do not fit the recipe `recipe`\n\
        2 tensors missing:\n  l.{0..1}.query: there is `l.{0..1}.querry`\n\
        1 tensor mis-shaped:\n  l.2.query: it is [5], but should be [2]\n\
        3 tensors used by no rule:\n  l.{0..1}.querry\n  l.3.key";
    assert_eq!(run(LAYERS, &source).unwrap_err().message(), expected);
}

#[test]
fn allow_incomplete_warns_and_leaves_out_but_an_unused_tensor_is_still_an_error() {
    let source = model(&[("l.0.key", &[2]), ("l.1.key", &[3])]);
    let plan = plan(LAYERS, &Inputs::new(&source).allow_incomplete(true)).unwrap();
    assert_eq!(names(&plan.outputs[0].tensors), ["l.0.key"]);
    assert!(
        plan.notices.len() == 3
            && plan.notices.iter().all(|notice| notice.kind == NoticeKind::Warning)
    );
    assert!(
        crate::plan(LAYERS, &Inputs::new(&model(&[("stray", &[1])])).allow_incomplete(true))
            .is_err()
    );
}

#[test]
fn a_layer_that_one_rule_of_a_group_finds_is_wanted_by_all() {
    let body = "[[group]]\nfrom = 'l.{i}.'\ntensors = { a = {}, b = {}, c = { optional = true } }";
    let error =
        run(body, &model(&[("l.0.a", &[1]), ("l.0.b", &[1]), ("l.7.a", &[1])])).unwrap_err();
    assert!(error.message().ends_with("1 tensor missing:\n  l.7.b"), "{error}");
}

#[test]
fn a_part_missing_from_a_stack_or_a_concatenation_is_named() {
    let stack = run(
        r#"tensors = { "e.{n}" = { to = "all", stack = "n" } }"#,
        &model(&[("e.0", &[1]), ("e.2", &[1])]),
    );
    assert!(stack.unwrap_err().message().ends_with("e.1"));
    let concat = run(
        r#"tensors = { all = { from = ["a", "b"], concat = 0, optional = true } }"#,
        &model(&[("a", &[1])]),
    );
    assert!(concat.unwrap_err().message().ends_with("  b"));
}

#[test]
fn overlapping_rules_and_colliding_names_are_errors() {
    let source = model(&[("ffn_up", &[1]), ("ffn_norm", &[1])]);
    assert!(
        run(r#"tensors = { "ffn_{m}" = {}, ffn_norm = {} }"#, &source)
            .unwrap_err()
            .message()
            .contains("matches this rule and")
    );
    assert!(
        run(r#"tensors = { ffn_up = "w", ffn_norm = "w" }"#, &source)
            .unwrap_err()
            .message()
            .contains("both be named `w`")
    );
}

#[test]
fn a_drop_is_reported() {
    let plan = plan(
        r#"tensors = { w = {}, "l.{i}.mask" = { drop = true } }"#,
        &Inputs::new(&model(&[("w", &[1]), ("l.0.mask", &[1]), ("l.1.mask", &[1])])),
    );
    assert_eq!(plan.unwrap().notices[0].message, "the recipe drops 2 tensors: l.{0..1}.mask");
}

#[test]
fn the_main_input_wins_over_a_further_one_if_their_shapes_agree() {
    let body = "inputs.base = { kind = 'model' }\ntensors = { '*' = {} }\ngroup = { input = 'base', tensors = { '*' = {} } }";
    let base = model(&[("frozen", &[1]), ("tuned", &[1])]);
    let laid_over =
        |shape: &[usize]| plan(body, &Inputs::new(&model(&[("tuned", shape)])).with("base", &base));
    let plan = laid_over(&[1]).unwrap();
    assert_eq!(
        (names(&plan.outputs[0].tensors), values(&plan.outputs[0].tensors, "tuned")),
        (vec!["tuned", "frozen"], vec![0.0])
    );
    assert!(plan.notices[0].message.ends_with("base:tuned"));
    assert!(laid_over(&[2]).unwrap_err().message().contains("mis-shaped"));
}

#[test]
fn a_template_gives_the_order_and_either_selects_or_insists() {
    let (source, template) = (
        model(&[("a", &[1]), ("b", &[1]), ("extra", &[1])]),
        model(&[("b", &[1]), ("a", &[1]), ("frozen", &[1])]),
    );
    let conform = |options: &str| {
        let body = format!(
            "inputs.t = {{ kind = 'model' }}\ntemplate = {{ input = 't', {options} }}\ntensors = {{ '*' = {{}} }}"
        );
        plan(&body, &Inputs::new(&source).with("t", &template))
    };
    let plan = conform("selects = true, optional = 'frozen'").unwrap();
    assert_eq!((names(&plan.outputs[0].tensors), plan.notices.len()), (vec!["b", "a"], 2));
    assert!(
        conform("selects = false")
            .unwrap_err()
            .message()
            .ends_with("missing:\n  frozen\n1 tensor not in the template:\n  extra")
    );
}

#[test]
fn every_spelling_that_a_rule_drops_is_reported() {
    let source =
        model(&[("w", &[1]), ("mask.bias", &[1]), ("head.bias", &[1]), ("pool.bias", &[1])]);
    let body = "[tensors]\nw = {}\n'{:mask|head|pool}.*' = { drop = true }";
    let plan = plan(body, &Inputs::new(&source)).unwrap();
    assert_eq!(plan.dropped, ["mask.bias", "head.bias", "pool.bias"]);
    assert_eq!(
        plan.notices[0].message,
        "the recipe drops 3 tensors: mask.bias, head.bias, pool.bias"
    );
}

#[test]
fn a_recipe_alone_does_not_quantise() {
    let source = model(&[("a", &[1]), ("b", &[1])]);
    let recipe = recipe("tensors.'*' = {}").unwrap();
    let error = recipe.apply(&Inputs::new(&source).dtype("q8_0"), &Builtins::new()).unwrap_err();
    assert_eq!(error.message(), "`q8_0` is not a dtype that a recipe gives by itself");
}

#[test]
fn what_was_to_be_joined_with_a_missing_or_misshapen_tensor_is_named() {
    let body = "[tensors]\nz = {}\nqkv = { from = ['q', 'k', 'v'], concat = 0, shape = [2, 4] }";
    let missing = model(&[("z", &[1]), ("q", &[2, 4]), ("v", &[2, 4])]);
    let misshapen = model(&[("z", &[1]), ("q", &[2, 4]), ("k", &[2, 5]), ("v", &[2, 4])]);
    for source in [missing, misshapen] {
        let notices = plan(body, &Inputs::new(&source).allow_incomplete(true)).unwrap().notices;
        let stranded: Vec<_> =
            notices.iter().filter_map(|notice| notice.message.split_once("incomplete: ")).collect();
        assert_eq!(stranded.iter().map(|(_, name)| *name).collect::<Vec<_>>(), ["q", "v"]);
    }
}

#[test]
fn unstacking_takes_its_numbers_from_a_range_that_lists_them() {
    let body = "[ranges]\ne = [4, 7]\n[tensors]\na = { to = 'a.{e}', unstack = 'e' }";
    let output = run(body, &model(&[("a", &[2, 3])])).unwrap();
    assert_eq!(names(&output), ["a.4", "a.7"]);
}

#[test]
fn unstacking_nothing_does_not_lose_the_tensor() {
    let error = run("[tensors]\na = { to = 'a.{e}', unstack = 'e' }", &model(&[("a", &[0, 2])]))
        .unwrap_err();
    assert!(error.message().contains("nothing to unstack"), "{error}");
}

#[test]
fn rounding_that_was_not_asked_for_gets_a_note() {
    let (source, body) = (model(&[("w", &[2])]), "dtype = \"'f16'\"\n[tensors]\nw = {}");
    assert_eq!(
        plan(body, &Inputs::new(&source)).unwrap().notices[0].message,
        "the recipe rounds 1 tensor to f16: w"
    );
    assert_eq!(plan(body, &Inputs::new(&source).dtype("f16")).unwrap().notices, []);
}

#[test]
fn the_refusal_names_a_lost_tensor_that_a_size_is_read_from() {
    let body = r#"
        ranges.i = "count_layers('blocks.')"
        tensors."blocks.{i}.{w:a|b}" = { shape = "[shape('blocks.0.a')[0]]" }"#;
    let all = ["blocks.0.a", "blocks.0.b", "blocks.1.a", "blocks.1.b"];
    for lost in all {
        let rest = all.iter().filter(|name| **name != lost).map(|name| (*name, &[2][..]));
        let error = run(body, &model(&Vec::from_iter(rest))).unwrap_err();
        assert_eq!(error.file(), Some("model"));
        assert!(error.message().contains(lost) && error.message().contains("missing"), "{error}");
    }
}

//! Captures in expressions, and `[rename]`.

use tensorferry_remap::store::{Result, TensorMap, TensorStore};
use tensorferry_remap::{Builtins, Inputs};

use crate::{model, names, recipe, run, values};

fn scalars(names: &[&str]) -> TensorMap {
    model(&Vec::from_iter(names.iter().map(|&name| (name, &[1_usize][..]))))
}

fn back(body: &str, model: &TensorMap) -> Result<TensorMap> {
    let mut plan = recipe(body)?.reverse()?.apply(&Inputs::new(model), &Builtins::new())?;
    Ok(plan.outputs.remove(0).tensors)
}

const MIXED: &str = "
vars.is_dense = 'i < 1'
ranges.i = 3
[tensors]
'{i}.mlp' = { to = '{i}.ffn', when = 'is_dense' }
'{i}.moe' = { to = '{i}.experts', when = 'not is_dense' }
";

#[test]
fn a_condition_chooses_the_layers_of_a_rule() {
    let output = run(MIXED, &scalars(&["0.mlp", "1.moe", "2.moe"])).unwrap();
    assert_eq!(names(&output), ["0.ffn", "1.experts", "2.experts"]);
    assert_eq!(names(&back(MIXED, &output).unwrap()), ["0.mlp", "1.moe", "2.moe"]);
}

#[test]
fn a_layer_of_the_wrong_kind_is_both_missing_and_unused() {
    let error = run(MIXED, &scalars(&["0.mlp", "1.moe", "2.mlp"])).unwrap_err().to_string();
    let (missing, unused) = error.split_once("used by no rule").unwrap();
    assert!(missing.contains("1 tensor missing") && missing.contains("2.moe"), "{error}");
    assert!(unused.contains("2.mlp"), "{error}");
}

#[test]
fn a_condition_can_spare_one_of_the_choices() {
    let body = "tensors.'fc.{p:weight|bias}' = { when = \"p == 'weight'\" }";
    assert_eq!(names(&run(body, &scalars(&["fc.weight"])).unwrap()), ["fc.weight"]);
    assert!(run(body, &scalars(&["fc.weight", "fc.bias"])).is_err());
}

#[test]
fn shapes_and_operations_read_captures() {
    let body = "tensors.'w{i:#}' = { shape = '[i]', offset = '10 * i' }";
    let output = run(body, &model(&[("w1", &[1]), ("w2", &[2])])).unwrap();
    assert_eq!((values(&output, "w1"), values(&output, "w2")), (vec![10.0], vec![21.0, 22.0]));
    let error = run(body, &model(&[("w3", &[2])])).unwrap_err().to_string();
    assert!(error.contains("it is [2], but should be [3]"), "{error}");
}

#[test]
fn a_computed_number_is_inverted_over_its_range() {
    let body = "ranges.s = '[1, 2, 4]'\ntensors.'stage{s}' = 'block${s - 1}'";
    let output = run(body, &scalars(&["stage1", "stage2", "stage4"])).unwrap();
    assert_eq!(names(&output), ["block0", "block1", "block3"]);
    assert_eq!(names(&back(body, &output).unwrap()), ["stage1", "stage2", "stage4"]);
    let error = run(body, &scalars(&["stage1", "stage2"])).unwrap_err().to_string();
    assert!(error.contains("stage4"), "{error}");
}

#[test]
fn values_make_a_tensor_for_each_number_of_a_range() {
    let output = run("ranges.i = 2\ntensors.'c.{i}' = { values = '[i, 5]' }", &model(&[])).unwrap();
    assert_eq!((values(&output, "c.0"), values(&output, "c.1")), (vec![0.0, 5.0], vec![1.0, 5.0]));
}

#[test]
fn a_capture_outside_a_rule_needs_a_comprehension() {
    let source = scalars(&["0.mlp", "1.moe", "2.moe"]);
    let with =
        |value: &str| run(&format!("metadata.kinds = {{ string = '{value}' }}{MIXED}"), &source);
    assert!(with("str(is_dense)").unwrap_err().help().unwrap().contains("for i in range"));
    let output = with("str([is_dense for i in range(3)])").unwrap();
    assert_eq!(output.metadata().get("kinds").unwrap().as_str(), Some("[true,false,false]"));
}

const RENAMED: &str = "
ranges.i = 2
tensors.'layers.{i}.norm' = 'blk.{i}.norm'
[rename]
'h.*' = 'layers.*'
'layers.{i}.ln' = 'layers.{i}.norm'
'layers.*' = { to = 'never.*', when = false }
";

#[test]
fn renames_apply_in_turn_before_the_rules_and_are_undone_after_them() {
    let output = run(RENAMED, &scalars(&["h.0.ln", "h.1.ln"])).unwrap();
    assert_eq!(names(&output), ["blk.0.norm", "blk.1.norm"]);
    assert_eq!(names(&back(RENAMED, &output).unwrap()), ["h.0.ln", "h.1.ln"]);
}

#[test]
fn errors_give_a_renamed_tensor_its_own_name() {
    let error = run(RENAMED, &scalars(&["h.0.ln", "h.0.stray"])).unwrap_err().to_string();
    assert!(error.contains("h.1.ln") && error.contains("h.0.stray"), "{error}");
}

#[test]
fn two_tensors_cannot_be_renamed_to_one() {
    let error = run(RENAMED, &scalars(&["h.0.ln", "h.1.ln", "layers.1.norm"])).unwrap_err();
    assert!(error.to_string().contains("h.1.ln"), "{error}");
}

#[test]
fn a_rename_changes_nothing_but_the_name() {
    let error = recipe("rename.a = { to = 'b', transpose = true }").unwrap_err();
    assert!(error.message().contains("unknown key `transpose`"), "{error}");
}

#[test]
fn a_shift_is_undone_without_a_range() {
    for (shift, made) in [
        ("i + 2", ["blk.3", "blk.12"]),
        ("2 + i", ["blk.3", "blk.12"]),
        ("i - first", ["blk.0", "blk.9"]),
        ("i - 3 + first", ["blk.-1", "blk.8"]),
    ] {
        let body = format!("vars.first = 1\ntensors.'l.{{i:#}}' = 'blk.${{{shift}}}'");
        let output = run(&body, &scalars(&["l.1", "l.10"])).unwrap();
        assert_eq!(names(&output), made);
        assert_eq!(names(&back(&body, &output).unwrap()), ["l.1", "l.10"]);
    }
}

#[test]
fn a_shift_takes_only_the_names_that_it_could_have_made() {
    let body = "tensors.'l.{i}' = 'blk.${i + 2}'";
    for stray in ["blk.1", "blk.03", "blk.norm", "blk.-9223372036854775808"] {
        let error = back(body, &scalars(&["blk.2", stray])).unwrap_err().to_string();
        assert!(error.contains(&format!("used by no rule:\n    {stray}")), "{error}");
    }
    for formula in ["2 * i", "9 - i", "i + i"] {
        let body = format!("tensors.'l.{{i}}' = 'blk.${{{formula}}}'");
        let error = back(&body, &scalars(&["blk.2"])).unwrap_err();
        assert!(error.help().unwrap().contains("[ranges]"), "{error}");
    }
}

#[test]
fn a_shifted_group_wants_each_rule_in_each_layer_on_the_way_back() {
    let body = "[[group]]\nfrom = 'l.{i}.'\nto = 'blk.${i + 1}.'\ntensors = { a = 'x', b = 'y' }";
    let error = back(body, &scalars(&["blk.1.x", "blk.1.y", "blk.2.x"])).unwrap_err().to_string();
    assert!(error.contains("1 tensor missing:\n    blk.2.y"), "{error}");
}

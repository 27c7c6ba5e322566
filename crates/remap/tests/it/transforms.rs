//! Operations in sequence, on parts of an axis and on each element, with their inverses.

use tensorferry_remap::store::{Result, Tensor, TensorMap, TensorStore};
use tensorferry_remap::{Builtins, Inputs};

use crate::{model, plan, recipe, run, values};

fn apply(rule: &str, shape: &[usize]) -> Result<Tensor> {
    run(&format!("tensors.w = {rule}"), &model(&[("w", shape)]))?.tensor("w")
}

fn undo(rule: &str, output: &TensorMap) -> Result<TensorMap> {
    let recipe = recipe(&format!("tensors.w = {rule}"))?.reverse()?;
    Ok(recipe.apply(&Inputs::new(output), &Builtins::new())?.outputs.remove(0).tensors)
}

fn assert_close(found: &[f32], wanted: &[f32], rule: &str) {
    assert_eq!(found.len(), wanted.len(), "{rule}");
    assert!(found.iter().zip(wanted).all(|(a, b)| (a - b).abs() < 1e-4), "{rule}: {found:?}");
}

#[test]
fn each_gives_its_values_and_is_undone() {
    let e = std::f32::consts::E;
    for (rule, wanted) in [
        ("{ steps = [{ offset = 1 }, { scale = 2 }] }", [2.0, 4.0, 6.0, 8.0]),
        ("{ scale = 2, steps = [{ offset = 1 }] }", [1.0, 3.0, 5.0, 7.0]),
        ("{ steps = [{ offset = 1, when = false }, { scale = 2 }] }", [0.0, 2.0, 4.0, 6.0]),
        ("{ within = { sizes = [1, 2, 1], order = [1, 2, 0] } }", [1.0, 2.0, 3.0, 0.0]),
        ("{ within = { sizes = [1, 3], parts = [{}, { scale = -1 }] } }", [0.0, -1.0, -2.0, -3.0]),
        (
            "{ within = { sizes = [1, 3], order = [1, 0], parts = [{ offset = 9 }, {}] } }",
            [1.0, 2.0, 3.0, 9.0],
        ),
        ("{ function = 'exp', scale = -1 }", [-1.0, -e, -e * e, -e * e * e]),
        ("{ function = 'softplus' }", [std::f32::consts::LN_2, 1.3133, 2.1269, 3.0486]),
        ("{ function = 'sigmoid' }", [0.5, 0.7311, 0.8808, 0.9526]),
        ("{ function = 'tanh' }", [0.0, 0.7616, 0.9640, 0.9951]),
        ("{ steps = [{ offset = 2 }, { function = 'reciprocal' }] }", [0.5, 0.3333, 0.25, 0.2]),
    ] {
        let output = run(&format!("tensors.w = {rule}"), &model(&[("w", &[4])])).unwrap();
        assert_close(&values(&output, "w"), &wanted, rule);
        assert_close(&values(&undo(rule, &output).unwrap(), "w"), &[0.0, 1.0, 2.0, 3.0], rule);
    }
}

#[test]
fn each_part_of_a_split_has_its_own_transforms() {
    let rule = "{ split = 0, to = ['a', 'b'], sizes = [1, 2], parts = [{}, { scale = 10 }] }";
    let output = run(&format!("tensors.w = {rule}"), &model(&[("w", &[3])])).unwrap();
    assert_eq!((values(&output, "a"), values(&output, "b")), (vec![0.0], vec![10.0, 20.0]));
    assert_close(&values(&undo(rule, &output).unwrap(), "w"), &[0.0, 1.0, 2.0], rule);
}

#[test]
fn take_picks_and_repeats_indexes() {
    let taken = apply("{ take = { axis = 1, indexes = [2, 0, 1, 1] } }", &[2, 3]).unwrap();
    assert_eq!(taken.shape(), [2, 4]);
    assert_eq!(taken.to_vec::<f32>().unwrap(), [2.0, 0.0, 1.0, 1.0, 5.0, 3.0, 4.0, 4.0]);
    let error = undo("{ take = { indexes = [0] } }", &model(&[("w", &[1])])).unwrap_err();
    assert!(error.message().contains("no inverse"), "{error}");
}

#[test]
fn one_extent_of_a_reshape_may_be_left_open() {
    assert_eq!(apply("{ reshape = [-1, 2] }", &[2, 3]).unwrap().shape(), [3, 2]);
}

#[test]
fn a_rule_calls_a_programs_own_operation() {
    let builtins = Builtins::new().with_operation("double", |tensor| tensor.affine(2.0, 0.0));
    let source = model(&[("w", &[3])]);
    let call = |name: &str| {
        recipe(&format!("tensors.w = {{ call = '{name}' }}"))?
            .apply(&Inputs::new(&source), &builtins)
    };
    assert_eq!(values(&call("double").unwrap().outputs[0].tensors, "w"), [0.0, 2.0, 4.0]);
    assert_eq!(call("doubel").unwrap_err().help(), Some("did you mean `double`?"));
}

#[test]
fn wrap_names_the_key_above_the_tensors() {
    let planned = plan("vars.n = 1\nwrap = 'model${n}'", &Inputs::new(&model(&[]))).unwrap();
    assert_eq!(planned.outputs[0].hints.wrap.as_deref(), Some("model1"));
}

#[test]
fn each_mistake_is_explained() {
    for (rule, words) in [
        ("{ function = 'softpluss' }", "did you mean `softplus`"),
        ("{ steps = [{ to = 'x' }] }", "unknown key `to`"),
        ("{ parts = [{}] }", "`parts` is for `concat` or `split`"),
        ("{ split = 0, to = ['a', 'b'], parts = [{}] }", "one table for each of `to`"),
        ("{ within = { sizes = [2, 2], order = [1, 1] } }", "name each part once"),
        ("{ within = { sizes = [2, 2], parts = [{}] } }", "one item for each of `sizes`"),
        ("{ within = { sizes = [2, 3] } }", "does not split into [2, 3]"),
        ("{ within = { axis = 1, sizes = [4] } }", "has no axis 1"),
        ("{ take = { indexes = [4] } }", "4..5"),
        ("{ reshape = [-1, -1] }", "only one extent can be -1"),
        ("{ reshape = [-1, 3] }", "[4]"),
    ] {
        let error = apply(rule, &[4]).unwrap_err().to_string();
        assert!(error.contains(words), "{rule}: {error}");
    }
}

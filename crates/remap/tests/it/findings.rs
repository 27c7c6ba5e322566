//! Small recipes that ask for unbounded memory, time or stack. Each is refused, and the limit is named.

use tensorferry_remap::store::{Limit, Limits, Result, Tensor, TensorMap};
use tensorferry_remap::{Builtins, Inputs, Plan, Recipe};

const KEEP: &str = "[tensors]\nw = {}\n";

fn apply(body: &str) -> Result<Plan> {
    let mut model = TensorMap::new();
    model.insert("w", Tensor::from_vec(vec![1.0f32, 2.0], &[1, 2])?)?;
    model.metadata_mut().insert("long", vec![0u32; 20_000]);
    let limits =
        Limits::default().with(Limit::HeaderBytes, 1 << 22).with(Limit::Expression, 10_000);
    let recipe: Recipe = format!("format = 1\n{body}").parse()?;
    recipe.apply(&Inputs::new(&model).limits(limits), &Builtins::new())
}

#[track_caller]
fn refused(body: &str, cause: &str) {
    let error = apply(body).map(drop).unwrap_err();
    assert!(error.message().contains(cause), "{error}");
}

fn lines(count: usize, line: impl Fn(usize) -> String) -> String {
    (0..count).map(|index| line(index) + "\n").collect()
}

#[test]
fn remembered_variables_cannot_nest_without_end() {
    let vars = lines(60, |i| format!("v{} = '[[v{i}]]'", i + 1));
    let in_order = lines(60, |i| format!("[[check]]\nthat = 'v{i}'\nerror = ''"));
    refused(&format!("{KEEP}[vars]\nv0 = 1\n{vars}{in_order}"), "`depth` limit");
}

#[test]
fn keys_and_long_arrays_count_towards_a_value() {
    for first in [format!("{{ {} = 1 }}", "k".repeat(9000)), "'metadata.long'".to_owned()] {
        refused(
            &format!("{KEEP}[vars]\nv = {first}\n[metadata]\na = '${{[v, v]}}'"),
            "`expression` limit",
        );
    }
    apply(&format!("{KEEP}[[check]]\nthat = \"'long' in metadata\"\nerror = ''")).unwrap();
}

#[test]
fn text_and_names_are_bounded_over_the_whole_run() {
    let vars = format!("[vars]\nv = \"'{}'\"\n", "a".repeat(5000));
    for body in [
        format!("{KEEP}[metadata]\na = '{}'", "${v}".repeat(1000)),
        "[tensors]\nw = { grow = { rows = 1000, fill = 0 }, unstack = 'i', to = '${v}.{i}' }"
            .to_owned(),
        "[ranges]\ni = 1000\n[tensors]\n'${v}.{i}' = {}".to_owned(),
        "[ranges]\ni = 1000\n[tensors]\n'${v}.{i}' = { stack = 'i', to = 'all' }".to_owned(),
        "[ranges]\ni = 100000\n[tensors]\n'{i}' = {}".to_owned(),
    ] {
        refused(&format!("{vars}{body}"), "`header-bytes` limit");
    }
}

#[test]
fn a_fill_cannot_be_of_any_size() {
    for rule in [
        "grow = { rows = 1_000_000_000_000_000, fill = 0 }, split = 0, to = ['w', 0]",
        "from = ['w', 0], concat = 0, sizes = [1, 1_000_000_000_000_000]",
    ] {
        refused(&format!("[tensors]\nw = {{ {rule} }}"), "`expansion` limit");
    }
}

#[test]
fn each_choice_of_a_pattern_is_a_step() {
    let pattern = format!("{}{{:{}x}}*", "{:|}".repeat(6), "x|".repeat(500));
    refused(&format!("[tensors]\n'{pattern}' = {{}}"), "`expression` limit");
}

#[test]
fn dotted_keys_in_inline_tables_cannot_nest_without_end() {
    let opening = format!("{{ {}a = ", "a.".repeat(30));
    refused(&format!("[vars]\na = {}1{}", opening.repeat(30), "}".repeat(30)), "nested too deeply");
}

#[test]
fn outputs_are_few() {
    refused(
        &format!("{KEEP}[outputs]\n{}", lines(65, |i| format!("o{i}.file = 'o{i}'"))),
        "at most 64",
    );
}

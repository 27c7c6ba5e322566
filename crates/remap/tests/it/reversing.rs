//! What `--reverse` assumes, and what it matches.

use tensorferry_remap::{Builtins, Inputs};

use crate::{model, recipe, run};

#[test]
fn undoing_a_concatenation_of_unknown_sizes_is_refused() {
    let fused = model(&[("qk", &[4])]);
    for (sizes, is_known) in [("", false), (", sizes = [3, 1]", true)] {
        let recipe =
            recipe(&format!("[tensors]\nqk = {{ from = ['q', 'k'], concat = 0{sizes} }}")).unwrap();
        let plan = recipe.reverse().unwrap().apply(&Inputs::new(&fused), &Builtins::new());
        assert_eq!(plan.is_ok(), is_known);
    }
}

#[test]
fn the_way_back_matches_the_rank_that_a_rule_made() {
    let source = model(&[("conv", &[2, 3, 1]), ("e.0", &[2, 2]), ("e.1", &[2, 2])]);
    let body = "[tensors]\nconv = { rank = 3, rearrange = 'o i 1 -> i o', optional = true }\n\
                'e.{e}' = { rank = 2, stack = 'e', to = 'all' }\n'*' = { fallback = true, optional = true }";
    let (there, back) = (run(body, &source).unwrap(), recipe(body).unwrap().reverse().unwrap());
    let restored =
        back.apply(&Inputs::new(&there), &Builtins::new()).unwrap().outputs.remove(0).tensors;
    for (name, tensor) in &source {
        assert_eq!(
            restored.iter().find(|(other, _)| *other == name).unwrap().1.shape(),
            tensor.shape()
        );
    }
}

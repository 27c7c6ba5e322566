//! Holding an output against a checkpoint that has the wanted names, order and shapes.

use std::collections::HashSet;

use indexmap::IndexMap;
use tensorferry_store::text::{count, folded_list};
use tensorferry_store::{Notice, Result, TensorStore};

use super::scope::Scope;
use super::{OutputTensor, Run};
use crate::recipe::section::Template;

/// The tensors that fit `model`, in its order.
pub(super) fn conform(
    made: Vec<OutputTensor>,
    template: &Template,
    model: &dyn TensorStore,
    scope: &Scope<'_>,
    run: &mut Run<'_>,
) -> Result<Vec<OutputTensor>> {
    let optional =
        template.optional.iter().map(|text| scope.pattern(text)).collect::<Result<Vec<_>>>()?;
    let mut offered: IndexMap<String, Option<OutputTensor>> =
        made.into_iter().map(|made| (made.name.clone(), Some(made))).collect();
    let reported: HashSet<String> = run
        .gaps
        .missing
        .iter()
        .chain(run.gaps.misshapen.iter().map(|(name, _)| name))
        .cloned()
        .collect();
    let (mut fitting, mut absent) = (Vec::new(), Vec::new());
    for (name, wanted) in model.entries()? {
        match offered.get_mut(name).and_then(Option::take) {
            Some(made) if made.tensor.shape() == wanted.shape() => fitting.push(made),
            Some(made) => {
                let problem = format!(
                    "it is {:?}, but `{}` has {:?}",
                    made.tensor.shape(),
                    template.input,
                    wanted.shape()
                );
                run.gaps.misshapen.push((made.name, problem));
            }
            None if reported.contains(name) => {}
            None if super::matches_any(&optional, name, scope)? => absent.push(name),
            None => run.gaps.missing.push(name.to_owned()),
        }
    }

    let extra: Vec<String> = offered.into_values().flatten().map(|made| made.name).collect();
    let mut note = |what: &str, names: &[&str]| {
        if !names.is_empty() {
            let (number, input) = (count(names.len(), "tensor"), &template.input);
            run.notices.push(
                Notice::note(format!(
                    "left out {number} that `{input}` {what}: {}",
                    folded_list(names)
                ))
                .with_code("template-left-out"),
            );
        }
    };
    note("has and that may be absent", &absent);
    if template.selects {
        note("does not have", &extra.iter().map(String::as_str).collect::<Vec<_>>());
        run.gaps.passed_over.extend(extra);
    } else {
        run.gaps.unwanted.extend(extra);
    }
    Ok(fitting)
}

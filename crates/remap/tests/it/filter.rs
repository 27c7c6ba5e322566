//! Include, exclude and rename.

use tensorferry_remap::NameFilter;
use tensorferry_remap::store::{Model, Result};

use crate::{model, names};

fn apply(filter: Result<NameFilter>) -> Result<(Vec<String>, Vec<String>)> {
    let source = model(&[("module.a.weight", &[1]), ("module.a.bias", &[1]), ("step", &[1])]);
    let Model { tensors: kept, notices, .. } =
        filter?.apply(Model::from_store("model", &source)?)?;
    Ok((
        names(&kept).into_iter().map(str::to_owned).collect(),
        notices.into_iter().map(|notice| notice.message).collect(),
    ))
}

#[test]
fn selection_sees_the_old_names_and_renames_apply_in_turn() {
    let filter = || {
        NameFilter::new()
            .include("module.*")?
            .exclude("*.bias")?
            .rename("module.*", "*")?
            .rename("{m}.weight", "w.{m}")
    };
    let (names, notices) = apply(filter()).unwrap();
    assert_eq!(
        (names, notices),
        (
            vec!["w.a".to_owned()],
            vec!["left out 2 tensors, as asked: module.a.bias, step".to_owned()]
        )
    );
}

#[test]
fn two_tensors_given_one_name_is_an_error() {
    assert!(
        apply(NameFilter::new().rename("module.a.{p}", "a"))
            .unwrap_err()
            .message()
            .contains("both be named `a`")
    );
    assert!(apply(NameFilter::new().rename("*.bias", "step")).is_err());
}

#[test]
fn a_pattern_that_matches_nothing_is_pointed_out() {
    assert!(
        apply(NameFilter::new().rename("module.", "")).unwrap().1[0]
            .contains("`module.` matches no tensor")
    );
    assert!(
        apply(NameFilter::new().include("weight"))
            .unwrap_err()
            .message()
            .contains("no tensor is left")
    );
}

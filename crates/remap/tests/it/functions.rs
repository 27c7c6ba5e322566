//! Comprehensions, and the functions on numbers, text and lists.

use tensorferry_remap::store::{ErrorKind, Result, TensorStore};

use crate::{model, run};

fn eval(expression: &str) -> Result<String> {
    let body = format!("metadata.key = {{ string = \"\"\"str({expression})\"\"\" }}");
    Ok(run(&body, &model(&[]))?.metadata().get("key").unwrap().to_string())
}

#[test]
fn each_gives_its_value() {
    for (expression, value) in [
        ("[n * n for n in range(4) if n != 2]", "[0,1,9]"),
        ("[[a + b for b in range(a)] for a in range(1, 3)]", "[[1],[2,3]]"),
        ("[range(0), range(3, 1)]", "[[],[]]"),
        ("[sum([]), sum([1, 2]), sum([1, 0.5])]", "[0,3,1.5]"),
        ("[any([]), all([]), any([0, 1]), all([0, 1])]", "[false,true,true,false]"),
        ("[min([3, 1, 2]), max([3, 1, 2])]", "[1,3]"),
        ("[abs(-2), abs(1.5), round(2.5), round(3.5), float(1), exp(0)]", "[2,1.5,2,4,1.0,1.0]"),
        ("[int('12'), int(true)]", "[12,1]"),
        ("replace('a.b.c', '.', '')", "abc"),
        ("join(split('a,,b', ','), '-')", "a--b"),
        ("join(split('LLG', ''), ' ')", "L L G"),
        ("[is_list([]), is_list('a'), is_list(config.nothing)]", "[true,false,false]"),
        ("required(0)", "0"),
    ] {
        assert_eq!(eval(expression).unwrap(), value, "{expression}");
    }
}

#[test]
fn each_misuse_is_explained() {
    for (expression, words) in [
        ("required(metadata.depth) ?? 1", "depth` is missing"),
        ("max([])", "an empty list has no max"),
        ("int('x')", "a number"),
        ("[n for n in 3]", "a list"),
        ("[n for n in range(2)] + [n]", "`n` is not defined"),
        ("sum(1, 2, 3)", "no function `sum` for these arguments"),
    ] {
        let error = eval(expression).unwrap_err().to_string();
        assert!(error.contains(words), "{expression}: {error}");
    }
}

#[test]
fn loops_are_bounded() {
    for expression in ["range(10000000000)", "[range(100000) for n in range(100000)]"] {
        assert_eq!(eval(expression).unwrap_err().kind(), ErrorKind::Limit);
    }
}

//! A pickle as a bounded tree of data, and that tree as JSON.

use serde_json::json;
use tensorferry_pickle::Pickle;
use tensorferry_store::{ErrorKind, Limit, Limits, Plain, PlainValues, Result};

use crate::{pickle, source};

fn tree(bytes: &[u8], limits: &Limits) -> Result<Plain> {
    Pickle::read(source(bytes), 0..bytes.len() as u64, limits)?.root().to_plain(&mut ())
}

fn to_json(bytes: Vec<u8>, limits: &Limits) -> Result<serde_json::Value> {
    let mut values = PlainValues::default();
    values.read_with(move || tree(&bytes, &Limits::default()));
    values.to_json(limits)
}

fn height(plain: &Plain) -> usize {
    plain.items().iter().map(|item| 1 + height(item)).max().unwrap_or(0)
}

#[test]
fn what_another_pickler_wrote_comes_back_as_the_same_json() -> Result<()> {
    let value = json!({
        "dims": {"n_mels": 80, "scale": 0.5, "causal": true, "name": "größe", "none": null},
        "seeds": [u64::MAX, i64::MIN, []],
        "long": "x".repeat(5000),
    });
    let bytes = serde_pickle::to_vec(&value, Default::default()).unwrap();
    assert_eq!(to_json(bytes, &Limits::default())?, value);
    Ok(())
}

#[test]
fn objects_give_their_attributes_or_arguments_and_tensors_give_nothing() -> Result<()> {
    let opcodes = "(Vargs\ncargparse\nNamespace\n)R(Vlr\nF0.5\ndb\
                   Vshape\nctorch\nSize\n((I2\nI3\nttR\
                   Vpath\ncpathlib\nPosixPath\n(V/\nVa\nVb\ntR\
                   Vdtype\nctorch\nfloat16\n\
                   Vweight\n@I7\n(@I1\nld";
    let expected = json!({
        "args": {"lr": 0.5}, "shape": [2, 3], "path": "/a/b", "dtype": "torch.float16",
        "7": [null, 1],
    });
    assert_eq!(to_json(pickle(opcodes), &Limits::default())?, expected);
    Ok(())
}

#[test]
fn a_cycle_is_cut() -> Result<()> {
    let list = tree(&pickle("]q\0h\0a"), &Limits::default())?;
    assert!(matches!(list.items(), [Plain::Unread(why)] if why.contains("itself")));
    Ok(())
}

#[test]
fn depth_is_bounded_even_where_each_level_is_shared() -> Result<()> {
    let nested = format!("N{}", "\u{85}".repeat(100_000));
    // A list of every level, innermost first, so that none is reached by a long way down.
    let listed = format!("(N{}l", "2\u{85}".repeat(1000));
    for opcodes in [nested, listed] {
        assert_eq!(height(&tree(&pickle(&opcodes), &Limits::default())?), 64);
    }
    Ok(())
}

#[test]
fn shared_branches_count_at_each_use() {
    let doubled = |levels| pickle(&format!("N{}", "2\u{86}".repeat(levels)));
    assert_eq!(tree(&doubled(40), &Limits::default()).unwrap_err().kind(), ErrorKind::Limit);
    let limits = Limits::default().with(Limit::HeaderBytes, 1 << 16);
    assert_eq!(to_json(doubled(16), &limits).unwrap_err().kind(), ErrorKind::Limit);
}

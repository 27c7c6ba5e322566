//! Pickles made to exhaust memory, time or the stack.

use tensorferry_store::{ErrorKind, Limit, Limits, ReadOptions, Result};

use crate::{names, pickle, read, read_with};

#[track_caller]
fn assert_past(limit: Limit, most: u64, opcodes: &str) {
    let options = ReadOptions::default().with_limits(Limits::default().with(limit, most));
    let error = read_with(&pickle(opcodes), &options).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Limit, "{error}");
    assert!(error.message().contains(&format!("`{}`", limit.name())), "{error}");
}

/// `bottom` under 2 to the power of `levels` paths.
fn doubled(bottom: &str, levels: usize) -> String {
    bottom.to_owned() + &"2\u{86}".repeat(levels)
}

#[test]
fn nesting_is_limited_and_never_uses_the_stack() -> Result<()> {
    let deep = format!("@{}", "\u{85}".repeat(100_000));
    assert_past(Limit::Depth, 100, &deep);
    let options =
        ReadOptions::default().with_limits(Limits::default().with(Limit::Depth, u64::MAX));
    assert_eq!(names(&read_with(&pickle(&deep), &options)?)[0].len(), 199_999);
    Ok(())
}

#[test]
fn values_marks_and_memo_entries_are_limited() {
    for opcode in ["N", "(", "2", "\u{94}", "]Na"] {
        assert_past(Limit::PickleValues, 1000, &format!("N{}", opcode.repeat(1001)));
    }
    let copies = format!("({}lq\0{}", "N".repeat(100), "cbuiltins\nlist\nh\0\u{85}R".repeat(10));
    assert_past(Limit::PickleValues, 1000, &copies);
}

#[test]
fn text_and_names_are_limited() {
    let text = "x".repeat(200);
    assert_past(Limit::HeaderBytes, 1000, &format!("V{}\n", text.repeat(6)));
    assert_past(Limit::HeaderBytes, 1000, &format!("U\u{c8}{text}").repeat(6));
    assert_past(Limit::HeaderBytes, 1000, &format!("(V{text}\n{}d", doubled("@", 3)));
}

#[test]
fn shared_references_are_limited() {
    assert_past(Limit::Tensors, 1000, &doubled("@", 60));
    assert_past(Limit::References, 1000, &doubled("@", 60));
    assert_past(Limit::Tensors, 2, "(@@@l");
    let shared_state = format!("({}dq\0({}l", "NN".repeat(100), "cm\nC\n)Rh\0b".repeat(100));
    assert_past(Limit::References, 5000, &shared_state);
}

#[test]
fn a_bomb_that_leads_nowhere_or_is_outside_the_root_is_harmless() -> Result<()> {
    assert_eq!(names(&read(&format!("(@{}l", doubled("N", 60)))?), ["0"]);
    assert_eq!(names(&read(&format!("(Vmodel\n(@lVother\n{}d", doubled("@", 60)))?), ["0"]);
    assert!(
        read(&format!("({}@d", doubled("N", 60))).unwrap_err().message().contains("too intricate")
    );
    Ok(())
}

#[test]
fn a_cycle_is_followed_once() -> Result<()> {
    assert_eq!(names(&read("]q\0(h\0@e")?), ["1"]);
    // Twelve lists that all hold each other have a factorial number of paths.
    let lists: String = (0..12).map(|n| format!("]p{n}\n")).collect();
    let all: String = (0..12).map(|n| format!("g{n}\n")).collect();
    let filled: String = (0..12).map(|n| format!("g{n}\n({all}e")).collect();
    assert_past(Limit::References, 100_000, &format!("{lists}{filled}@a"));
    Ok(())
}

#[test]
fn repeating_an_array_is_limited() {
    assert_past(Limit::Expansion, 0, &doubled("@", 14));
}

#[test]
fn nothing_is_allocated_on_a_length_or_a_key() -> Result<()> {
    let ones = "\u{ff}".repeat(8);
    for opcode in ['B', 'T', 'X', '\u{8b}', '\u{8d}', '\u{8e}', '\u{95}', '\u{96}'] {
        assert_eq!(read(&format!("{opcode}{ones}")).unwrap_err().kind(), ErrorKind::Truncated);
    }
    assert_eq!(names(&read("@p18446744073709551615\n0g18446744073709551615\n")?), ["tensor"]);
    Ok(())
}

#[test]
fn nonsense_is_malformed() {
    for opcodes in [
        "", "0", "t", "N(2", "h\0", "(Nd", "NNa", "]NNs", "NNb", "(o", "Ix\n", "S'\n", "V\\u1\n",
        "NN\u{93}", "\u{ff}",
    ] {
        assert_eq!(read(opcodes).unwrap_err().kind(), ErrorKind::Malformed, "{opcodes:?}");
    }
}

//! The expression language, and what it reaches.

use std::sync::Arc;

use tensorferry_remap::store::{ErrorKind, MemorySource, Result, TensorStore, Value};
use tensorferry_remap::{Built, Builtins, Input, Inputs};

use crate::{model, plan, recipe};

fn eval(expression: &str) -> Result<String> {
    let config = "\u{feff}{\"heads\": 8, \"limit\": Infinity, \"rope\": {\"kinds\": [\"a\", \"b\"]}, \
                  \"labels\": {\"1\": \"yes\", \"0\": \"no\"}}\r\n";
    let source = model(&[("w", &[1, 2])]);
    let inputs = Inputs::new(&source).with(
        "config",
        Input::new("config").with_file(Arc::new(MemorySource::new("c.json", config))),
    );
    let body = format!(
        "tensors = {{ w = {{}} }}\nmetadata.key = {{ string = \"\"\"str({expression})\"\"\" }}"
    );
    Ok(plan(&body, &inputs)?.outputs[0].tensors.metadata().get("key").unwrap().to_string())
}

#[test]
fn operators_bind_as_in_python() {
    for (expression, value) in [
        ("1 + 2 * 3 - -4", "11"),
        ("[7 // 2, -7 // 2, -7 % 3, 7 / 2]", "[3,-4,2,3.5]"),
        ("-2 ** 2 ** 3", "-256.0"),
        ("cycle([1, 2], 3)", "[1,2,1]"),
        ("numbered(config.labels)", r#"["no","yes"]"#),
        ("without(config.labels, ['1', '2'])", r#"{"0":"no"}"#),
        ("[equal('w', 'w'), equal('w', 'v')]", "[true,false]"),
        ("numbered([7, 8])", r#"{"0":7,"1":8}"#),
        ("1 < 2 and not 2 <= 1 or 0", "true"),
        ("'a' + 'b' if 3 not in [1, 2] else 'c'", "ab"),
        ("config.missing.deeper ?? config.limit ?? 2 + 1 == 3", "true"),
        ("config.rope['kinds'][-1] + lower('X')", "bx"),
        (
            "[len(config.rope.kinds), find(config.rope.kinds, 'b'), int(2.9), min(1, 1e-5), 'heads' in config]",
            "[2,1,2,0.00001,true]",
        ),
        (
            "[shape('w'), dtype('w'), values('w'), has('{x}'), has('v*'), tied('w', 'w')]",
            r#"[[1,2],"f32",[0.0,1.0],true,false,true]"#,
        ),
    ] {
        assert_eq!(eval(expression).unwrap(), value, "{expression}");
    }
}

#[test]
fn a_failure_says_what_is_wrong() {
    for (expression, cause) in [
        ("config.rope.theta * 2", "`config.rope.theta` is missing"),
        ("confg.heads", "did you mean `config`?"),
        ("1 // 0", "has no value"),
        ("9223372036854775807 + 1", "has no value"),
        ("1 +", "expected a value"),
        ("numbered(config.rope)", "but no `0`"),
        ("without(config.heads, [])", "a table"),
        ("sqrt(2)", "no function `sqrt`"),
    ] {
        let error = eval(expression).unwrap_err().to_string();
        assert!(error.contains(cause) && error.starts_with("recipe:3"), "{error}");
    }
}

#[test]
fn cycles_and_blow_ups_meet_a_limit() {
    let failure = |vars: String| {
        plan(
            &format!("tensors = {{}}\nmetadata.key = {{ u32 = 'len(v0)' }}\n[vars]\n{vars}"),
            &Inputs::new(&model(&[])),
        )
        .unwrap_err()
    };
    assert!(failure("v0 = 'v1'\nv1 = 'v0'".into()).message().contains("by way of itself"));
    let chain = |count: usize, link: &str| {
        (0..count)
            .map(|n| format!("v{n} = '{}'\n", link.replace('#', &format!("v{}", n + 1))))
            .collect::<String>()
            + &format!("v{count} = [1]")
    };
    for (error, limit) in
        [(failure(chain(30, "[#, #]")), "expression"), (failure(chain(5000, "#")), "depth")]
    {
        assert!(error.kind() == ErrorKind::Limit && error.message().contains(limit), "{error}");
    }
}

#[test]
fn settings_builtins_and_files_reach_the_output() {
    let body = r#"vars = { n = 1 }
        builtins.doubled = { call = "double", args = { x = "n" } }
        metadata = { "count.${n}" = { u8 = "[doubled.y]" } }
        files."c.json" = { json = { kept = 1 }, set = { "a.b" = "doubled.y" } }"#;
    let builtins = Builtins::new().with_function("double", |call| {
        let mut built = Built::default();
        built
            .values
            .insert("y", 2 * call.args.get("x").and_then(Value::as_integer::<i64>).unwrap());
        Ok(built)
    });
    let output = recipe(body)
        .unwrap()
        .apply(&Inputs::new(&model(&[])).set("n", "4"), &builtins)
        .unwrap()
        .outputs
        .remove(0);
    assert_eq!(output.tensors.metadata().get("count.4"), Some(&vec![8u8].into()));
    assert_eq!(
        output.json(output.files.replaced().next().unwrap()).unwrap().unwrap().to_string(),
        r#"{"kept":1,"a":{"b":8}}"#
    );
}

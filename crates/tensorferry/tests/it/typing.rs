//! What people type that is nearly right: Hub names, cache folders, and slips in names.

use tensorferry::{ConvertOptions, NameFilter, Recipe, RecipeChoice, TensorStore};

use crate::{Scratch, has_code, model, says};

#[test]
fn a_bare_hub_name_is_told_its_address() {
    let help = |typed: &str| tensorferry::open(typed).unwrap_err().help().map(str::to_owned);
    for (typed, address) in [
        ("Qwen/Qwen2.5-0.5B", "`hf://Qwen/Qwen2.5-0.5B`"),
        ("org/name@v2/", "`hf://org/name@v2`"),
        ("org/name/m.gguf", "`hf://org/name/m.gguf`"),
        ("hf:/org/name", "`hf://org/name`"),
    ] {
        assert!(help(typed).unwrap().contains(address), "{typed}");
    }
    for path in ["name", "./org/name", "/org/name", "models/m.safetensors", "tests/absent/m"] {
        assert_eq!(help(path), None, "{path}");
    }
}

#[test]
fn a_folder_of_the_hubs_cache_opens_at_main_or_its_only_snapshot() {
    let (scratch, cache) = (Scratch::new(), "models--org--tiny");
    scratch.copy("samples/tiny-llama", "models--org--tiny/snapshots/bbb");
    for typed in [cache, "models--org--tiny/snapshots/"] {
        scratch.convert(typed, "m.gguf", |_| {}).unwrap();
        assert_eq!(scratch.open("m.gguf").metadata().get("general.name"), Some(&"tiny".into()));
    }

    scratch.save(&model(1, "old 2"), "models--org--tiny/snapshots/aaa/model.safetensors");
    assert!(scratch.refusal(cache).contains("snapshots/aaa, snapshots/bbb"));
    scratch.write("models--org--tiny/refs/main", "aaa\n");
    assert!(scratch.open(cache).names().eq(["old"]));
    for main in ["ccc", "../snapshots/aaa"] {
        scratch.write("models--org--tiny/refs/main", main);
        assert!(scratch.refusal(cache).contains("no snapshot of the commit in refs/main"));
    }
}

#[test]
fn a_mistyped_recipe_gets_the_nearest_names() {
    for (typed, meant) in [
        ("lama", "`llama`"),
        ("LLaMA", "`llama`"),
        ("qwen2.5", "`qwen2`"),
        ("llama.toml", "write `llama`"),
        ("nothing-like-any-of-them", "did you mean"),
    ] {
        let error = RecipeChoice::from_name(typed).unwrap_err();
        let help = error.help().unwrap();
        assert!(help.contains(meant) && help.len() < 120, "{typed}: {help}");
    }
}

#[test]
fn a_missing_tensor_gets_the_name_that_was_meant() {
    let scratch = Scratch::new();
    scratch.save(&model(2, "l.#.weight 2, lm_head.weight 2"), "m.safetensors");
    let (opened, meant) = (scratch.open("m.safetensors"), "did you mean `lm_head.weight`?");
    assert_eq!(opened.tensor("lm_haed.weight").unwrap_err().help(), Some(meant));
    assert_eq!(opened.tensor("bias").unwrap_err().help(), None);

    let with = |filter| scratch.convert("m.safetensors", "o.pt", |options| options.filter = filter);
    let error = with(NameFilter::new().include("lm_haed.weight").unwrap()).unwrap_err();
    assert!(error.to_string().contains(meant), "{error}");
    assert!(says(&with(NameFilter::new().exclude("lm_haed.weight").unwrap()).unwrap(), meant));
}

#[test]
fn the_inputs_config_is_not_put_beside_new_names_in_silence() {
    const RENAMES: &str = "tensors.'model.*' = 'net.*'";
    const KEEPS: &str = "tensors.'*' = {}";
    let scratch = Scratch::new();
    scratch.copy("samples/tiny-llama", "in");
    let warns = |output: &str, bodies: &[&str], edit: &dyn Fn(&mut ConvertOptions)| {
        let recipe = |body| format!("format = 1\n{body}").parse::<Recipe>().unwrap().into();
        let report = scratch.convert("in", output, |options| {
            options.recipe = RecipeChoice::Chain(bodies.iter().map(recipe).collect());
            edit(options);
        });
        has_code(&report.unwrap(), "config-of-input")
    };
    assert!(warns("a/", &[RENAMES], &|_| {}));
    assert!(warns("b/", &[RENAMES, KEEPS], &|_| {}));
    assert!(!warns("c/", &[KEEPS], &|_| {}));
    assert!(!warns("d.safetensors", &[RENAMES], &|_| {}));
    assert!(!warns("e/", &[&format!("carry = false\n{RENAMES}")], &|_| {}));
    assert!(!warns("f/", &[&format!("carry = true\n{RENAMES}")], &|_| {}));
    assert!(!warns("g/", &[&format!("{RENAMES}\nfiles.'config.json'.json.depth = 2")], &|_| {}));
    assert!(!warns("h/", &["carry = true\ntensors.'net.*' = 'model.*'"], &|it| it.reverse = true));

    scratch.write("new.json", r#"{"depth": 2}"#);
    let given = vec![("config".to_owned(), scratch.path("new.json"))];
    assert!(!warns("i/", &[RENAMES], &|options| options.with.clone_from(&given)));
    assert_eq!(scratch.json("i/config.json")["depth"], 2);
}

//! What trainers leave behind: folders that DeepSpeed and torch wrote, and Meta's layout.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tensorferry::{Model, Result, Tensor, TensorMap, TensorStore};

use crate::{Scratch, model, repository, says, values};

const FIXTURES: &str = "crates/tensorferry/tests/fixtures/training";
const KINDS: [&str; 5] = ["zero1", "zero2", "zero3", "dcp", "dtensor"];

/// Each tensor's dtype, shape and bytes.
fn content(store: &dyn TensorStore) -> Result<BTreeMap<String, (String, Vec<u8>)>> {
    let mut content = BTreeMap::new();
    for (name, tensor) in store.entries()? {
        content.insert(name.to_owned(), (format!("{tensor:?}"), tensor.to_bytes()?));
    }
    Ok(content)
}

/// Copies a fixture, and lists the files of its ranks.
fn copy(kind: &str) -> (Scratch, Vec<String>) {
    let (scratch, fixture) = (Scratch::new(), format!("{FIXTURES}/{kind}"));
    let mut ranks = kind.to_owned();
    if kind.starts_with("zero") {
        let latest = fs::read_to_string(repository(&fixture).join("latest")).unwrap();
        scratch.write(&format!("{kind}/latest"), &latest);
        ranks = format!("{kind}/{latest}");
    }
    scratch.copy(&format!("{FIXTURES}/{ranks}"), &ranks);
    let files = scratch.list(&ranks).iter().map(|name| format!("{ranks}/{name}")).collect();
    (scratch, files)
}

fn is_called_a_part(model: &Model) -> bool {
    model.checkpoint().notices.iter().any(|notice| notice.code() == "rank-alone")
}

#[test]
fn a_folder_opens_as_the_model_that_its_library_makes_of_it() -> Result<()> {
    for kind in KINDS {
        let folder = repository(FIXTURES).join(kind);
        let mut expected = content(&tensorferry::open(folder.with_extension("safetensors"))?)?;
        if kind == "zero1" {
            // In this stage DeepSpeed's script loses the frozen weight.
            let frozen = content(&tensorferry::open(folder.with_file_name("zero2.safetensors"))?)?;
            expected.insert("2.weight".into(), frozen["2.weight"].clone());
        }
        assert_eq!(content(&tensorferry::open(folder)?)?, expected, "{kind}");
    }
    Ok(())
}

#[test]
fn a_lost_rank_is_named() {
    for kind in KINDS {
        let (scratch, files) = copy(kind);
        for file in files.iter().filter(|file| file.contains("rank") || file.ends_with("distcp")) {
            fs::rename(scratch.path(file), scratch.path("aside")).unwrap();
            let error = tensorferry::open(scratch.path(kind)).expect_err(file).to_string();
            let name = Path::new(file).file_name().unwrap().to_str().unwrap();
            assert!(error.contains(name), "{file}: {error}");
            fs::rename(scratch.path("aside"), scratch.path(file)).unwrap();
        }
    }
}

#[test]
fn one_ranks_file_says_that_it_is_a_part() -> Result<()> {
    for file in ["dtensor/rank0.pt", "zero3/global_step1/zero_pp_rank_1_mp_rank_00_optim_states.pt"]
    {
        assert!(is_called_a_part(&tensorferry::open(repository(FIXTURES).join(file))?), "{file}");
    }
    Ok(())
}

#[test]
fn a_file_that_is_cut_short_is_named() {
    for kind in KINDS {
        let (scratch, files) = copy(kind);
        let intact = content(&scratch.open(kind)).unwrap();
        for file in files {
            let bytes = fs::read(scratch.path(&file)).unwrap();
            for len in [0, 1, 40, bytes.len() / 2, bytes.len() - 1] {
                scratch.write(&file, &bytes[..len]);
                match tensorferry::open(scratch.path(kind)).and_then(|model| content(&model)) {
                    // What was lost is not among the weights.
                    Ok(found) => assert_eq!(found, intact, "{file} cut at {len}"),
                    Err(error) => {
                        let name = file.rsplit('/').next().unwrap();
                        assert!(error.to_string().contains(name), "{file} cut at {len}: {error}");
                    }
                }
            }
            scratch.write(&file, bytes);
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 150,
        rng_seed: RngSeed::Fixed(14),
        failure_persistence: None,
        ..Default::default()
    })]

    #[test]
    fn changed_bytes_are_read_or_blamed_on_a_file(
        kind in prop::sample::select(&KINDS[..]),
        file: prop::sample::Index,
        // The pickles are at the start.
        changes in [(0..2000usize, any::<u8>()), (0..2000usize, any::<u8>())],
    ) {
        let (scratch, files) = copy(kind);
        let file = file.get(&files);
        let mut bytes = fs::read(scratch.path(file))?;
        for (at, byte) in changes {
            bytes[at] = byte;
        }
        scratch.write(file, bytes);
        if let Err(error) = scratch.convert(kind, "out.safetensors", |_| ()) {
            prop_assert!(error.file().is_some_and(|file| file.contains(kind)), "{}", error);
        }
    }
}

const META: &str = "tok_embeddings.weight 12 8, layers.#.attention_norm.weight 8
    layers.#.attention.wq.weight 8 8, layers.#.attention.wk.weight 4 8
    layers.#.attention.wv.weight 4 8, layers.#.attention.wo.weight 8 8
    layers.#.ffn_norm.weight 8, layers.#.feed_forward.w1.weight 16 8
    layers.#.feed_forward.w2.weight 8 16, layers.#.feed_forward.w3.weight 16 8
    norm.weight 8, output.weight 12 8";

/// One of four ranks' share of a tensor. There are two key heads, so neighbours have the same.
fn share(name: &str, tensor: &Tensor, rank: usize, embedding_axis: usize) -> Result<Tensor> {
    let (axis, parts) = match name.rsplit('.').nth(1).unwrap() {
        "tok_embeddings" => (embedding_axis, 4),
        "wo" | "w2" => (1, 4),
        "wk" | "wv" => (0, 2),
        "wq" | "w1" | "w3" | "output" => (0, 4),
        _ => (0, 1),
    };
    let (len, part) = (tensor.shape()[axis] / parts, rank * parts / 4);
    tensor.slice(axis, part * len..(part + 1) * len)
}

#[test]
fn metas_files_are_joined_along_each_layers_own_axis() -> Result<()> {
    let whole = model(2, META);
    for embedding_axis in [0, 1] {
        let scratch = Scratch::new();
        scratch.write("m/params.json", r#"{"dim":8,"n_layers":2,"n_heads":4,"n_kv_heads":2}"#);
        for rank in 0..4 {
            let mut part = TensorMap::new();
            for (name, tensor) in &whole {
                part.insert(name, share(name, tensor, rank, embedding_axis)?)?;
            }
            scratch.save(&part, &format!("m/consolidated.0{rank}.pth"));
        }
        assert_eq!(content(&scratch.open("m"))?, content(&whole)?);
        assert!(is_called_a_part(&scratch.open("m/consolidated.00.pth")));

        fs::remove_file(scratch.path("m/consolidated.03.pth"))?;
        let error = tensorferry::open(scratch.path("m")).unwrap_err();
        assert!(error.message().contains("consolidated.03.pth"), "{error}");
    }
    Ok(())
}

#[test]
fn metas_layout_goes_to_gguf_with_the_options_of_both_recipes() -> Result<()> {
    let (scratch, whole) = (Scratch::new(), model(2, &META.replace(" 12 8", " 259 8")));
    let params = r#"{"dim":8,"n_layers":2,"n_heads":4,"n_kv_heads":2,"norm_eps":1e-5}"#;
    scratch.write("m/params.json", params);
    scratch.save(&whole, "m/consolidated.00.pth");
    scratch.write("tokenizer.model", tiktoken_of_bytes());

    scratch.convert("m", "out.gguf", |options| {
        options.with = vec![("tokenizer".into(), scratch.path("tokenizer.model"))];
        options.set = vec![("context".into(), "77".into())];
    })?;
    let file = scratch.open("out.gguf");
    assert_eq!(file.metadata().get("llama.context_length").unwrap().as_integer(), Some(77u32));
    // Meta and llama.cpp rotate the same pairs.
    assert_eq!(
        values(&file, "blk.1.attn_k.weight"),
        values(&whole, "layers.1.attention.wk.weight")
    );

    let report = scratch.convert("m", "out/", scratch.recipe("meta", &[]))?;
    assert!(says(&report, "options.with = tokenizer=") && says(&report, "options.set = context="));
    assert_eq!(scratch.json("out/config.json")["intermediate_size"], 16);
    Ok(())
}

/// A tiktoken file that has each byte, and `ab`.
fn tiktoken_of_bytes() -> String {
    let digits: Vec<char> =
        ('A'..='Z').chain('a'..='z').chain('0'..='9').chain(['+', '/']).collect();
    let line = |byte: usize| format!("{}{}== {byte}\n", digits[byte / 4], digits[byte % 4 * 16]);
    (0..256).map(line).chain(["YWI= 256\n".to_owned()]).collect()
}

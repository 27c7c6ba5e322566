//! Shards that do not say how many they are, and files that are one shard of many.

use std::fs;

use tensorferry::{Result, TensorMap, TensorStore};

use crate::{Scratch, has_code, model, values};

const MODEL: &str = "model.embed_tokens.weight 12 6, model.layers.#.mlp.weight 6 6
    model.norm.weight 6, lm_head.weight 12 6";
const CONFIG: &str = r#"{"architectures": ["LlamaForCausalLM"], "num_hidden_layers": 2,
    "hidden_size": 6, "vocab_size": 12, "tie_word_embeddings": false}"#;

#[track_caller]
fn assert_same(found: &dyn TensorStore, expected: &TensorMap) {
    assert_eq!(found.names().count(), expected.len());
    for (name, tensor) in expected {
        assert_eq!(found.tensor(name).unwrap().shape(), tensor.shape(), "{name}");
        assert_eq!(values(found, name), values(expected, name), "{name}");
    }
}

fn dcp_name(rank: usize, part: usize) -> String {
    format!("m/shard-{rank:05}-model-{part:05}-of-00002.safetensors")
}

/// Three ranks' rows of each tensor, as torch's `HuggingFaceStorageWriter` saves them. The head is
/// the second part.
fn save_as_dcp(scratch: &Scratch, whole: &TensorMap) -> Result<()> {
    for (rank, part) in (1..=3).flat_map(|rank| [(rank, 1), (rank, 2)]) {
        let (mut file, mut table) = (TensorMap::new(), serde_json::json!({}));
        for (name, tensor) in whole.iter().filter(|it| it.0.starts_with("lm_head") == (part == 2)) {
            let (rows, mut offsets) = (tensor.shape()[0] / 3, vec![0; tensor.shape().len()]);
            offsets[0] = (rank - 1) * rows;
            file.insert(name, tensor.slice(0, offsets[0]..rank * rows)?)?;
            table[name]["saved_offsets"] = offsets.into();
        }
        file.metadata_mut().insert("DCP_SHARDING_INFO", table.to_string());
        scratch.save(&file, &dcp_name(rank, part));
    }
    Ok(())
}

#[test]
fn a_distributed_checkpoint_in_safetensors_is_joined_and_any_loss_is_refused() -> Result<()> {
    let (scratch, whole) = (Scratch::new(), model(2, MODEL));
    save_as_dcp(&scratch, &whole)?;
    scratch.convert("m", "out/", |_| ())?;
    let out = scratch.open("out");
    assert_same(&out, &whole);
    assert!(out.metadata().get("DCP_SHARDING_INFO").is_none());
    assert!(scratch.refusal(&dcp_name(1, 1)).contains("one rank's part"));

    for (lost, words) in [
        (&[(1, 1), (1, 2)][..], "a rank is missing"),
        (&[(2, 1)], "do not add up"),
        (&[(3, 2)], "there is no shard-00003-model-00002"),
        (&[(1, 2), (2, 2), (3, 2)], "a part of the model is missing"),
        (&[(3, 1), (3, 2)], "narrower than the embedding"),
    ] {
        save_as_dcp(&scratch, &whole)?;
        for &(rank, part) in lost {
            fs::remove_file(scratch.path(&dcp_name(rank, part)))?;
        }
        let refusal = scratch.refusal("m");
        assert!(refusal.contains(words), "{refusal}");
    }
    scratch.write("m/config.json", CONFIG);
    assert!(scratch.refusal("m").contains("less than config.json says"));
    Ok(())
}

/// A file for each tensor, as far as `parts`.
fn save_as_torchtune(scratch: &Scratch, whole: &TensorMap, epoch: usize, parts: usize) {
    for (index, (name, tensor)) in whole.iter().take(parts).enumerate() {
        let mut part = TensorMap::new();
        part.insert(name, tensor.clone()).unwrap();
        scratch.save(&part, &format!("m/hf_model_{:04}_{epoch}.pt", index + 1));
    }
    scratch.write("m/config.json", CONFIG);
}

#[test]
fn torchtunes_parts_are_joined_for_one_epoch() -> Result<()> {
    let (scratch, whole) = (Scratch::new(), model(2, MODEL));
    for (parts, lost) in [(2, "lack `model.norm"), (4, "lack `lm_head.weight`")] {
        save_as_torchtune(&scratch, &whole, 0, parts);
        assert!(scratch.refusal("m").contains(lost), "{lost}");
    }
    save_as_torchtune(&scratch, &whole, 0, 5);
    assert_same(&scratch.open("m"), &whole);

    let later = model(2, &MODEL.replace("mlp", "later"));
    save_as_torchtune(&scratch, &later, 1, 5);
    assert!(scratch.refusal("m").contains("hf_model_0001_0.pt, hf_model_0001_1.pt"));
    assert!(scratch.refusal("m/hf_model_0002_1.pt").contains("part of the model"));
    scratch.convert("m/hf_model_0001_1.pt", "out/", |_| ())?;
    assert_same(&scratch.open("out"), &later);
    assert_eq!(scratch.list("out"), ["config.json", "model.safetensors"]);
    Ok(())
}

#[test]
fn joined_shards_lose_torchs_wrappers_and_must_have_the_configs_layers() {
    let scratch = Scratch::new();
    let wrapped = MODEL.replace("#.", "#._checkpoint_wrapped_module._orig_mod.");
    save_as_torchtune(&scratch, &model(2, &wrapped), 0, 5);
    assert!(scratch.open("m").names().eq(model(2, MODEL).names()));
    scratch.write("m/config.json", CONFIG.replace(": 2", ": 3"));
    assert!(scratch.refusal("m").contains("lack layer 2"));
}

#[test]
fn one_shard_is_incomplete_however_it_is_numbered() {
    let (scratch, part) = (Scratch::new(), model(1, "a 2 2"));
    for name in ["00001-of-00002", "00000-of-00002", "00163-of-000163", "1-of-61"] {
        let path = format!("{name}/model-{name}.safetensors");
        scratch.save(&part, &path);
        assert!(scratch.refusal(&path).contains("is only part"), "{name}");
        assert!(!scratch.refusal(name).is_empty());
        scratch.convert(&path, "out.pt", |options| options.allow_incomplete = true).unwrap();
    }
    scratch.save(&part, "m/layers-0.safetensors");
    scratch.save(&part, "m/model-00001-of-00001.safetensors");
    let index = r#"{"weight_map": {"a": "layers-0.safetensors", "b": "outside.safetensors"}}"#;
    scratch.write("m/model.safetensors.index.json", index);
    assert!(scratch.refusal("m/layers-0.safetensors").contains("one of the 2 shards"));
    scratch.convert("m/model-00001-of-00001.safetensors", "out.pt", |_| ()).unwrap();
}

#[test]
fn a_ranks_plain_file_is_whole_only_if_its_fellow_is_a_copy() {
    let (scratch, first) = (Scratch::new(), model(1, "w 2 2"));
    let mut other = TensorMap::new();
    other.insert("w", crate::random("other", &[2, 2])).unwrap();
    for (name, weights) in [
        ("copies/rank0.pt", &first),
        ("copies/rank1.pt", &first),
        ("parts/rank0.pt", &first),
        ("parts/rank1.pt", &other),
        ("sizes/lora_rank_8.pt", &first),
        ("sizes/lora_rank_16.pt", &other),
    ] {
        scratch.save(weights, name);
    }
    assert!(scratch.refusal("parts/rank0.pt").contains("one rank's part"));
    for whole in ["copies/rank1.pt", "sizes/lora_rank_8.pt"] {
        assert!(!has_code(&scratch.convert(whole, "out.npz", |_| ()).unwrap(), "rank-alone"));
    }
}

#[test]
fn parameters_that_were_not_gathered_are_incomplete() {
    let scratch = Scratch::new();
    for (tensors, words) in [
        ("layer._flat_param 9", "SHARDED_STATE_DICT"),
        ("norm.weight 4, fc.weight 0", "these are empty: fc.weight"),
    ] {
        scratch.save(&model(1, tensors), "m/pytorch_model.bin");
        assert!(scratch.refusal("m").contains(words), "{words}");
    }
}

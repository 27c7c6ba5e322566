//! Damage that shows only in a file's checksums or its length.

use tensorferry::{ConvertOptions, NameFilter, TensorMap, TensorStore};

use crate::{Scratch, model, positions};

/// Saves `weights`, and then flips a bit of the tensor `damaged`.
fn save_damaged(scratch: &Scratch, weights: &TensorMap, name: &str, damaged: &str) {
    scratch.save(weights, name);
    let data = weights.tensor(damaged).unwrap().to_bytes().unwrap();
    scratch.edit(name, |bytes| {
        let at = positions(bytes, &data)[0];
        bytes[at] ^= 1;
    });
}

#[test]
fn a_flipped_bit_is_refused_whatever_the_output_unless_its_tensor_is_left_out() {
    let (scratch, weights) = (Scratch::new(), model(1, "a 4 32, b 4 32"));
    for input in ["in.pt", "in.npz"] {
        save_damaged(&scratch, &weights, input, "b");
        for output in ["out.safetensors", "out.gguf", "out.pt", "out.npz", "out.pdparams"] {
            let error = scratch.convert(input, output, |_| ()).unwrap_err();
            assert!(error.message().contains("CRC"), "{error}");
            assert!(error.file().unwrap().ends_with(input) && !scratch.path(output).exists());
        }
        let only_a = |options: &mut ConvertOptions| {
            options.filter = NameFilter::new().exclude("b").unwrap();
        };
        scratch.convert(input, "a.safetensors", only_a).unwrap();
    }
}

#[test]
fn a_flipped_bit_is_refused_in_an_averaged_checkpoint_and_in_an_adapter() {
    let (scratch, weights) = (Scratch::new(), model(1, "q.weight 8 8"));
    scratch.save(&weights, "base/model.safetensors");
    save_damaged(&scratch, &weights, "other.pt", "q.weight");
    let down = "base_model.model.q.lora_A.weight";
    let adapter = model(1, &format!("{down} 2 8, base_model.model.q.lora_B.weight 8 2"));
    save_damaged(&scratch, &adapter, "lora/adapter_model.bin", down);
    scratch.write("lora/adapter_config.json", r#"{"peft_type":"LORA","r":2,"lora_alpha":2}"#);

    let averaged =
        scratch.convert("base", "out/", |it| it.average = vec![scratch.path("other.pt")]);
    let merged = scratch.convert("base", "out/", |it| it.lora = vec![scratch.path("lora")]);
    for error in [averaged.unwrap_err(), merged.unwrap_err()] {
        assert!(error.message().contains("CRC"), "{error}");
    }
}

#[test]
fn the_part_that_needs_a_damaged_tensor_fails() {
    let scratch = Scratch::new();
    save_damaged(&scratch, &model(1, "a 32, b 32, c 32"), "in.pt", "b");
    let fails = [1, 2, 3].map(|part| {
        let share =
            |it: &mut ConvertOptions| (it.max_shard_size, it.part) = (Some(128), Some((part, 3)));
        scratch.convert("in.pt", "out/", share).is_err()
    });
    assert_eq!(fails, [false, true, false]);
}

#[test]
fn a_file_that_is_longer_than_its_header_says_is_refused_unless_the_user_insists() {
    let scratch = Scratch::new();
    for name in ["m.safetensors", "m.gguf", "m.npy"] {
        scratch.save(&model(1, "w 8 32"), name);
        // As when a download is resumed 64 bytes before the place where it broke.
        scratch.edit(name, |bytes| {
            let broke = bytes.len() - 100;
            *bytes = [&bytes[..broke], &bytes[broke - 64..]].concat();
        });
        assert!(scratch.refusal(name).contains("options.allow_in"), "{name}");
        let insist = |options: &mut ConvertOptions| {
            (options.allow_incomplete, options.allow_inexact) = (true, true);
        };
        scratch.convert(name, "out.pt", insist).unwrap();
    }
}

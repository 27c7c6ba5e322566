//! The recipes `eva02-clip` and `eva02-open-clip`.

use serde_json::json;
use tensorferry::{DType, Report, Result, TensorStore};

use super::{assert_refused, dispensable, real, renamed};
use crate::{Scratch, says, values};

const INPUTS: &[(&str, &str)] = &[("config", "c.json"), ("merges", "merges.txt")];

/// The checkpoint `folder/EVA02.pt`, its config and its merges.
fn eva(fixture: &str) -> Scratch {
    let scratch = Scratch::new();
    scratch.save(&real(fixture), "folder/EVA02.pt");
    scratch.write("merges.txt", "#version: 0.2\ni n\nin g</w>\n");
    let mut vision = match fixture {
        "eva02-b" => {
            json!({"image_size": 32, "patch_size": 16, "mlp_ratio": 2.6667, "rope": true, "subln": true})
        }
        _ => json!({"image_size": 28, "patch_size": 14, "mlp_ratio": 2.0}),
    };
    (vision["layers"], vision["width"], vision["head_width"]) = (json!(2), json!(24), json!(8));
    let text = json!({"context_length": 5, "vocab_size": 516, "width": 16, "heads": 2, "layers": 2, "xattn": true, "fusedLN": false});
    let config = json!({"embed_dim": 16, "vision_cfg": vision, "text_cfg": text});
    scratch.write("c.json", config.to_string());
    scratch
}

fn to_ggml(scratch: &Scratch, output: &str) -> Result<Report> {
    scratch.convert("folder", output, scratch.recipe("eva02-clip", INPUTS))
}

fn to_open_clip(scratch: &Scratch) -> Result<Report> {
    scratch.convert("folder", "out.safetensors", scratch.recipe("eva02-open-clip", &[]))
}

#[test]
fn the_folders_checkpoint_is_written_with_its_header_and_as_f16() {
    let (scratch, source, output) = (eva("eva02-b"), real("eva02-b"), "folder/ggml-model-f16.bin");
    for _also_beside_its_own_output in 0..2 {
        to_ggml(&scratch, output).unwrap();
    }
    let header =
        [0x6767_6d66, 1, 16, 32, 2, 24, 8, 16, 5, 516, 16, 2, 2, 1, 0, 2.6667f32.to_bits()];
    let bytes = std::fs::read(scratch.path(output)).unwrap();
    assert!(bytes.starts_with(&header.map(u32::to_le_bytes).concat()));
    let out = scratch.open(output);
    assert!(out.names().eq(source.names()));
    for (name, tensor) in out.entries().unwrap() {
        assert_eq!((tensor.dtype(), values(&out, name)), (DType::F16, values(&source, name)));
    }
}

#[test]
fn a_trainers_prefix_changes_nothing() {
    for fixture in ["eva02-b", "eva02-e"] {
        let scratch = eva(fixture);
        let outputs = || {
            to_ggml(&scratch, "out.bin").unwrap();
            to_open_clip(&scratch).unwrap();
            ["out.bin", "out.safetensors"].map(|file| std::fs::read(scratch.path(file)).unwrap())
        };
        let bare = outputs();
        let wrapped = renamed(&real(fixture), |name| Some(format!("module.{name}")));
        scratch.save_over(&wrapped, "folder/EVA02.pt");
        assert!(outputs() == bare);
    }
}

#[test]
fn only_rope_tables_that_nothing_reads_may_be_missing() {
    for fixture in ["eva02-b", "eva02-e"] {
        let (scratch, source) = (eva(fixture), real(fixture));
        let input = (&source, "folder/EVA02.pt");
        let for_ggml = dispensable(&scratch, input, || to_ggml(&scratch, "out.bin"));
        assert_eq!(for_ggml.iter().find(|name| !name.contains(".attn.rope.")), None);
        let for_open_clip = dispensable(&scratch, input, || to_open_clip(&scratch));
        assert_eq!(for_open_clip.iter().find(|name| !name.contains(".rope.")), None);
    }
}

#[test]
fn what_the_reader_cannot_run_is_named() {
    let narrow = to_ggml(&eva("eva02-b"), "out.bin").unwrap();
    assert!(says(&narrow, "with images of 32 pixels, heads that are not 64 wide, a vocabulary"));
    let big = to_ggml(&eva("eva02-e"), "out.bin").unwrap();
    assert!(says(&big, "with a fused qkv, an MLP without SwiGLU, patches of 14 pixels"));
}

#[test]
fn the_vocabulary_is_checked_against_the_config() {
    let scratch = eva("eva02-b");
    scratch.write("merges.txt", "#version: 0.2\ni n\n");
    let message = "the merges give 515 tokens, but the config's vocab_size is 516";
    assert_refused(to_ggml(&scratch, "out.bin"), message);
}

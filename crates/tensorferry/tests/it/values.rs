//! What a torch file has beside its weights.

use tensorferry::{ConvertOptions, DType, Result, TensorStore};

use crate::{Scratch, model, repository, says};

fn lightning() -> Scratch {
    let scratch = Scratch::new();
    let fixture = repository("crates/format-torch/tests/fixtures/lightning.ckpt");
    scratch.write("in.ckpt", std::fs::read(fixture).unwrap());
    scratch
}

fn keep(options: &mut ConvertOptions) {
    options.keep_values = true;
    options.dtype = Some("f16".into());
}

#[test]
fn values_are_kept_on_request_and_otherwise_spoken_of() -> Result<()> {
    let scratch = lightning();
    assert!(says(&scratch.convert("in.ckpt", "bare.ckpt", |_| ())?, "hyper_parameters"));
    assert!(scratch.open("bare.ckpt").checkpoint().values.module_versions.is_some());

    let report = scratch.convert("in.ckpt", "out.ckpt", keep)?;
    assert!(!says(&report, "hyper_parameters") && says(&report, "optimizer_states"));
    let kept = scratch.open("out.ckpt");
    assert_eq!(kept.tensor("0.weight")?.dtype(), DType::F16);
    assert!(kept.checkpoint().values.read()?.unwrap().get("hyper_parameters").is_some());
    Ok(())
}

#[test]
fn renaming_leaves_the_modules_versions_out() -> Result<()> {
    let report = lightning().convert("in.ckpt", "out.pt", |options| {
        options.filter = options.filter.clone().rename("*", "net.*").unwrap();
    })?;
    assert!(says(&report, "`_metadata`"));
    Ok(())
}

#[test]
fn values_that_have_no_place_are_refused() {
    let scratch = lightning();
    scratch.save(&model(1, "w 2"), "in.safetensors");
    for (input, output, max_shard_size, words) in [
        ("in.ckpt", "out.safetensors", None, "torch to torch"),
        ("in.safetensors", "out.pt", None, "torch to torch"),
        ("in.ckpt", "out.pt", Some(8), "shards"),
    ] {
        let error = scratch.convert(input, output, |options| {
            keep(options);
            options.max_shard_size = max_shard_size;
        });
        assert!(error.unwrap_err().message().contains(words), "{input} to {output}");
    }
}

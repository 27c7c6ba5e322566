//! Image and video models: single files as people have them, the targets, and the refusals. The
//! interop tests hold every family's recipe to diffusers.

use serde_json::json;
use tensorferry::targets::{ComfyUi, Diffusers};
use tensorferry::{
    ConvertOptions, DType, DiffOptions, InspectOptions, NameFilter, Report, Result, Tensor,
    TensorMap, TensorStore, Value, quant,
};

use crate::{Scratch, has_code, model, random, values};

const PREFIX: &str = "model.diffusion_model.";
const FILE: &str = "in.safetensors";
const FOLDER_WEIGHTS: &str = "diffusion_pytorch_model.safetensors";
const QKV: &str = "double_blocks.0.img_attn.qkv.weight";

/// Flux 2 klein's single file, with one head and one block of each kind.
pub(crate) fn flux2() -> TensorMap {
    let mut lines = "img_in.weight 128 128, txt_in.weight 128 32, time_in.in_layer.weight 128 256
        time_in.out_layer.weight 128 128, single_stream_modulation.lin.weight 384 128
        single_blocks.0.linear1.weight 896 128, single_blocks.0.linear2.weight 128 384
        single_blocks.0.norm.query_norm.scale 128, single_blocks.0.norm.key_norm.scale 128
        final_layer.adaLN_modulation.1.weight 256 128, final_layer.linear.weight 128 128"
        .to_owned();
    for stream in ["img", "txt"] {
        let block = format!("double_blocks.0.{stream}");
        lines += &format!(
            "\ndouble_stream_modulation_{stream}.lin.weight 768 128
            {block}_attn.qkv.weight 384 128, {block}_attn.proj.weight 128 128
            {block}_attn.norm.query_norm.scale 128, {block}_attn.norm.key_norm.scale 128
            {block}_mlp.0.weight 512 128, {block}_mlp.2.weight 128 256"
        );
    }
    cast(&model(1, &lines), DType::BF16)
}

/// Qwen-Image's tensors, which both layouts name alike, for latents of this many channels.
fn qwen_image(channels: usize) -> TensorMap {
    let mut layers = vec![
        ("img_in".to_owned(), [128, 4 * channels]),
        ("txt_in".to_owned(), [128, 32]),
        ("time_text_embed.timestep_embedder.linear_1".to_owned(), [128, 256]),
        ("time_text_embed.timestep_embedder.linear_2".to_owned(), [128, 128]),
        ("norm_out.linear".to_owned(), [256, 128]),
        ("proj_out".to_owned(), [4 * channels, 128]),
    ];
    let mut add = |name: &str, shape| layers.push((format!("transformer_blocks.0.{name}"), shape));
    for name in "to_q to_k to_v to_out.0 add_q_proj add_k_proj add_v_proj to_add_out".split(' ') {
        add(&format!("attn.{name}"), [128, 128]);
    }
    for stream in ["img", "txt"] {
        add(&format!("{stream}_mod.1"), [768, 128]);
        add(&format!("{stream}_mlp.net.0.proj"), [512, 128]);
        add(&format!("{stream}_mlp.net.2"), [128, 512]);
    }
    let mut lines = "txt_norm.weight 32".to_owned();
    for (name, [rows, columns]) in layers {
        lines += &format!(", {name}.weight {rows} {columns}, {name}.bias {rows}");
    }
    for norm in ["q", "k", "added_q", "added_k"] {
        lines += &format!(", transformer_blocks.0.attn.norm_{norm}.weight 128");
    }
    model(1, &lines)
}

fn cast(tensors: &TensorMap, dtype: DType) -> TensorMap {
    let mut all = tensors.clone();
    all.iter_mut().for_each(|(_, tensor)| *tensor = tensor.cast(dtype).unwrap());
    all
}

/// FP8 values of this shape, of which none is NaN.
fn fp8(shape: &[usize]) -> Tensor {
    let codes = (0..shape.iter().product()).map(|at: usize| (at * 37) as u8 & 0xb7);
    Tensor::from_bytes(codes.collect::<Vec<_>>(), DType::F8E4M3, shape).unwrap()
}

fn renamed(tensors: &TensorMap, rename: impl Fn(&str) -> String) -> TensorMap {
    let mut all = TensorMap::new();
    tensors.iter().for_each(|(name, tensor)| all.insert(rename(name), tensor.clone()).unwrap());
    all
}

fn with(tensors: &TensorMap) -> Scratch {
    let scratch = Scratch::new();
    scratch.save(tensors, FILE);
    scratch
}

fn comfyui(dtype: &str) -> impl FnOnce(&mut ConvertOptions) {
    let dtype = Some(dtype.to_owned());
    move |options| {
        options.target = Some(&ComfyUi);
        options.dtype = dtype;
    }
}

fn diffusers(options: &mut ConvertOptions) {
    options.target = Some(&Diffusers);
}

fn dtype(name: &str) -> impl FnOnce(&mut ConvertOptions) {
    let dtype = Some(name.to_owned());
    move |options| options.dtype = dtype
}

fn family(scratch: &Scratch, name: &str) -> Option<String> {
    tensorferry::inspect(&scratch.open(name), &InspectOptions::default()).unwrap().family
}

fn dtype_of(scratch: &Scratch, file: &str, name: &str) -> DType {
    scratch.open(file).tensor(name).unwrap().dtype()
}

#[track_caller]
pub(crate) fn assert_refused(result: Result<Report>, causes: &[&str]) {
    let error = result.unwrap_err();
    let text = format!("{error} {}", error.help().unwrap_or_default());
    assert!(causes.iter().all(|cause| text.contains(cause)), "{text}");
}

#[track_caller]
fn assert_same_tensors(found: &dyn TensorStore, expected: &dyn TensorStore) {
    assert_eq!(found.names().count(), expected.names().count());
    for name in expected.names() {
        assert_eq!(values(found, name), values(expected, name), "{name}");
    }
}

#[test]
fn each_spelling_of_a_single_file_gives_the_same_folder_and_comes_back_bare() {
    let clean = with(&flux2());
    clean.convert(FILE, "folder/", diffusers).unwrap();
    assert_eq!(clean.list("folder"), ["config.json", FOLDER_WEIGHTS]);
    assert_eq!(clean.json("folder/config.json")["mlp_ratio"], 2.0);
    clean.convert("folder", "back.safetensors", comfyui("bf16")).unwrap();
    assert_same_tensors(&clean.open("back.safetensors"), &flux2());

    for prefix in ["", PREFIX, "model.model.", "net."] {
        let name = |name: &str| format!("{prefix}{}", name.replace(".scale", ".weight"));
        let scratch = with(&renamed(&flux2(), name));
        // These are another model's.
        let config = json!({"_class_name": "AutoencoderKL", "quantization_config": {"bits": 4}});
        scratch.write("config.json", config.to_string());
        assert_eq!(family(&scratch, FILE).as_deref(), Some("flux2"));
        scratch.convert(FILE, "folder/", diffusers).unwrap();
        assert_same_tensors(&scratch.open("folder"), &clean.open("folder"));
        assert_eq!(scratch.json("folder/config.json"), clean.json("folder/config.json"));

        scratch.convert(FILE, "copy.safetensors", |_| {}).unwrap();
        let read = |name| std::fs::read(scratch.path(name)).unwrap();
        assert!(read("copy.safetensors") == read(FILE));
    }
}

#[test]
fn a_plain_cast_to_fp8_is_read_as_its_values() {
    let mut narrow = flux2();
    narrow.iter_mut().for_each(|(_, tensor)| *tensor = fp8(tensor.shape()));
    let scratch = with(&narrow);
    scratch
        .write("config.json", json!({"quantization_config": {"quant_method": "awq"}}).to_string());
    scratch.convert(FILE, "folder/", diffusers).unwrap();
    assert_eq!(dtype_of(&scratch, "folder", "x_embedder.weight"), DType::BF16);
    scratch.convert("folder", "back.safetensors", comfyui("bf16")).unwrap();
    assert_same_tensors(&scratch.open("back.safetensors"), &cast(&narrow, DType::F32));
    scratch.convert(FILE, "out.gguf", dtype("q8_0")).unwrap();
    assert_eq!(dtype_of(&scratch, "out.gguf", "img_in.weight"), DType::BF16);
}

#[test]
fn only_the_blocks_matrices_are_packed_and_the_header_stays() {
    let mut tensors = flux2();
    tensors.metadata_mut().insert("config", r#"{"transformer": {"a": 1}}"#);
    tensors.metadata_mut().insert("modelspec.hash_sha256", "0x12");
    let scratch = with(&tensors);
    scratch.convert(FILE, "flux_fp8.safetensors", |it| it.target = Some(&ComfyUi)).unwrap();
    let packed = scratch.open("flux_fp8.safetensors");
    for (name, tensor) in &tensors {
        let is_packed = name.contains("_blocks.") && tensor.shape().len() == 2;
        let dtype = if is_packed { DType::F8E4M3 } else { DType::BF16 };
        assert_eq!(packed.tensor(name).unwrap().dtype(), dtype, "{name}");
    }
    assert_eq!(packed.metadata().get("config"), tensors.metadata().get("config"));
    assert_eq!(packed.metadata().get("modelspec.hash_sha256"), None);
    assert_eq!(packed.metadata().get("general.architecture"), None);
    assert_eq!(family(&scratch, "flux_fp8.safetensors").as_deref(), Some("flux2"));
}

#[test]
fn a_whole_checkpoint_keeps_its_other_models_or_is_refused_with_the_way_out() {
    let mut whole = renamed(&flux2(), |name| format!("{PREFIX}{name}"));
    let encoder = "text_encoders.t5.blocks.0.weight";
    whole.insert(encoder, fp8(&[32, 32])).unwrap();
    whole.insert("vae.conv.weight", random("vae", &[4, 4, 3, 3])).unwrap();
    let scratch = with(&whole);
    scratch.convert(FILE, "out.safetensors", comfyui("int8")).unwrap();
    let out = scratch.open("out.safetensors");
    assert_eq!(out.tensor(&format!("{PREFIX}{QKV}")).unwrap().dtype(), DType::I8);
    assert!(whole.names().all(|name| out.get(name).is_some()));
    for name in [encoder, "vae.conv.weight"] {
        let bytes = |store: &dyn TensorStore| store.tensor(name).unwrap().to_bytes().unwrap();
        assert_eq!(bytes(&out), bytes(&whole));
    }

    let causes = ["options.filter.exclude", "text_encoders.*", "vae.*"];
    assert_refused(scratch.convert(FILE, "out.gguf", dtype("q8_0")), &causes);
    assert_refused(scratch.convert(FILE, "folder/", diffusers), &causes);
    let filter = NameFilter::new().exclude("text_encoders.*").unwrap().exclude("vae.*").unwrap();
    scratch.convert(FILE, "out.gguf", |options| options.filter = filter).unwrap();
    assert_same_tensors(&scratch.open("out.gguf"), &flux2());
}

#[test]
fn lost_and_stray_tensors_are_refused_by_name() {
    for lost in [QKV, "txt_in.weight", "single_blocks.0.linear1.weight"] {
        let mut tensors = flux2();
        tensors.remove(lost);
        assert_refused(with(&tensors).convert(FILE, "out.gguf", |_| {}), &[lost]);
    }
    let mut control = flux2();
    control.insert("controlnet_blocks.0.weight", random("stray", &[128, 128])).unwrap();
    assert_refused(with(&control).convert(FILE, "out/", diffusers), &["controlnet_blocks.0"]);
    let unknown = with(&model(1, "a.weight 32 32"));
    assert_refused(unknown.convert(FILE, "out.safetensors", comfyui("fp8")), &["known family"]);
}

#[test]
fn a_relative_with_the_same_tensors_is_quantised_but_gets_no_config() {
    let scratch = with(&qwen_image(32));
    let report = scratch.convert(FILE, "out.safetensors", comfyui("fp8")).unwrap();
    assert_eq!(report.notices, []);
    assert_refused(scratch.convert(FILE, "out/", diffusers), &["Mage-Flow", "options.with"]);

    let config =
        json!({"_class_name": "QwenImageTransformer2DModel", "axes_dims_rope": [32, 48, 48]});
    scratch.write("given.json", config.to_string());
    let given = |options: &mut ConvertOptions| {
        options.with = vec![("config".to_owned(), scratch.path("given.json"))];
        diffusers(options);
    };
    scratch.convert(FILE, "out/", given).unwrap();
    assert_eq!(scratch.json("out/config.json")["axes_dims_rope"], config["axes_dims_rope"]);
    assert_refused(scratch.convert("out", "back.safetensors", comfyui("f32")), &["axes_dims_rope"]);

    // A class of its makers' own is not the family's, whatever the tensors are called.
    scratch.write("out/config.json", json!({"_class_name": "OtherModel"}).to_string());
    assert_refused(scratch.convert("out", "again/", diffusers), &["OtherModel"]);
    assert_refused(scratch.convert("out", "back.gguf", |_| {}), &["OtherModel"]);
}

#[test]
fn a_setting_that_comfyui_reads_from_a_tensor_goes_both_ways() {
    let scratch = with(&qwen_image(16));
    scratch.convert(FILE, "folder/", diffusers).unwrap();
    let mut config = scratch.json("folder/config.json");
    assert_eq!(config["zero_cond_t"], false);
    config["zero_cond_t"] = json!(true);
    scratch.write("folder/config.json", config.to_string());
    // The file of diffusers' name goes with the config beside it.
    scratch.convert(&format!("folder/{FOLDER_WEIGHTS}"), "edit.gguf", dtype("q8_0")).unwrap();
    assert_eq!(scratch.open("edit.gguf").tensor("__index_timestep_zero__").unwrap().shape(), [0]);
    scratch.convert("edit.gguf", "back/", diffusers).unwrap();
    assert_eq!(scratch.json("back/config.json"), config);
}

#[test]
fn a_gguf_has_what_its_loaders_take_and_is_copied_as_it_is() {
    let scratch = with(&flux2());
    scratch.convert(FILE, "out.gguf", dtype("q4_k_m")).unwrap();
    let gguf = scratch.open("out.gguf");
    assert_eq!(gguf.metadata().get("general.architecture"), Some(&"flux".into()));
    assert_eq!(gguf.metadata().get("general.file_type"), Some(&Value::U32(15)));
    for (name, dtype) in [
        ("double_blocks.0.img_mlp.2.weight", quant::Q4_K),
        ("double_blocks.0.img_attn.proj.weight", quant::Q5_0),
        (QKV, quant::Q5_1),
        ("img_in.weight", DType::BF16),
        ("single_blocks.0.norm.key_norm.scale", DType::F32),
    ] {
        assert_eq!(gguf.tensor(name).unwrap().dtype(), dtype, "{name}");
    }

    let copy = scratch.convert("out.gguf", "copy.gguf", |_| {}).unwrap();
    let read = |name| std::fs::read(scratch.path(name)).unwrap();
    assert!(copy.recipe.is_none() && read("copy.gguf") == read("out.gguf"));
    assert!(has_code(
        &scratch.convert("out.gguf", "x.gguf", dtype("q4_0")).unwrap(),
        "requantised"
    ));
    assert!(has_code(&scratch.convert(FILE, "x.gguf", dtype("mxfp4")).unwrap(), "slow-type"));
    assert_refused(scratch.convert(FILE, "x.gguf", dtype("fp8")), &[".safetensors"]);
    assert_refused(scratch.convert(FILE, "x.safetensors", comfyui("q8_0")), &[".gguf"]);
}

#[test]
fn a_language_models_gguf_is_never_a_diffusion_model() {
    let mut tensors = flux2();
    tensors.metadata_mut().insert("tokenizer.ggml.model", "gpt2");
    let scratch = Scratch::new();
    scratch.save(&tensors, "model.gguf");
    assert_eq!(family(&scratch, "model.gguf"), None);
    scratch.copy("samples/tiny-llama", "llama");
    scratch.convert("llama", "llama.gguf", |_| {}).unwrap();
    assert_eq!(family(&scratch, "llama.gguf"), None);
}

#[test]
fn several_dtypes_each_get_their_format_and_name() {
    let scratch = Scratch::new();
    scratch.save(&flux2(), "klein-4b_fp8_e4m3fn_scaled.safetensors");
    let all = comfyui("bf16,int8_convrot,q8_0");
    scratch.convert("klein-4b_fp8_e4m3fn_scaled.safetensors", "out/", all).unwrap();
    let names =
        ["klein-4b-Q8_0.gguf", "klein-4b-bf16.safetensors", "klein-4b-int8_convrot.safetensors"];
    assert_eq!(scratch.list("out"), names);
}

#[test]
fn a_pipeline_gives_its_one_denoiser() {
    let scratch = with(&flux2());
    scratch.convert(FILE, "klein/transformer/", diffusers).unwrap();
    scratch.copy("samples/tiny-llama", "klein/text_encoder");
    let class = ["diffusers", "Model"];
    let index = json!({"transformer": class, "transformer_2": class, "text_encoder": class});
    scratch.write("klein/model_index.json", index.to_string());
    assert_eq!(family(&scratch, "klein").as_deref(), Some("flux2"));

    assert!(has_code(&scratch.convert("klein", "out.gguf", |_| {}).unwrap(), "one-component"));
    assert_same_tensors(&scratch.open("out.gguf"), &flux2());
    scratch.convert("klein", "out/", comfyui("fp8")).unwrap();
    scratch.convert("klein/transformer", "out/", comfyui("fp8")).unwrap();
    assert_eq!(scratch.list("out"), ["flux2-fp8.safetensors", "klein-fp8.safetensors"]);
    scratch.convert("klein", "copy/", diffusers).unwrap();
    assert!(scratch.list("copy/text_encoder").contains(&"model.safetensors".to_owned()));

    scratch.convert(FILE, "klein/transformer_2/", diffusers).unwrap();
    assert_refused(scratch.convert("klein", "out.gguf", |_| {}), &["transformer", "transformer_2"]);
}

#[test]
fn diff_compares_across_layouts_and_finds_a_change() {
    let scratch = with(&renamed(&flux2(), |name| format!("{PREFIX}{name}")));
    scratch.convert(FILE, "folder/", diffusers).unwrap();
    scratch.convert(FILE, "int8.safetensors", comfyui("int8")).unwrap();
    let mut changed = flux2();
    changed.set("img_in.weight", random("other", &[128, 128]).cast(DType::BF16).unwrap());
    scratch.save(&changed, "changed.safetensors");

    let differing = |a: &str, b: &str, atol: Option<f64>| {
        let mut options = DiffOptions::default();
        options.atol = atol;
        let diff = tensorferry::diff(&scratch.open(a), &scratch.open(b), &options).unwrap();
        assert!(diff.only_in_a.is_empty() && diff.only_in_b.is_empty());
        let names: Vec<_> =
            diff.tensors.into_iter().filter(|it| !it.same).map(|it| it.name).collect();
        assert_eq!(diff.same, names.is_empty());
        names
    };
    assert!(differing(FILE, "folder", None).is_empty());
    assert!(differing(FILE, "int8.safetensors", Some(0.01)).is_empty());
    assert!(!differing("folder", "int8.safetensors", Some(0.001)).is_empty());
    assert_eq!(differing("folder", "changed.safetensors", None), ["x_embedder.weight"]);
}

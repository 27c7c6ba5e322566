"""Projectors: libmtmd's embeddings of a picture or a sound, against transformers'."""

import os
import re
import shutil
import subprocess
from copy import deepcopy
from dataclasses import replace

import peft
import projector_checks as checks
import pytest
import torch
import transformers
import vocabularies
from architectures import flaw, tokenizer_files
from harness import download, gguf_tensors, read_json, relative_error, write_json
from projector_checks import (
    MROPE,
    QWEN_PICTURES,
    QWEN_VIT,
    TOLERANCE,
    VIT,
    attempt,
    change,
    copy_of,
    model,
    project,
    saved,
    square,
)
from projectors import COLOURS, Projector, image_features, llama_embeddings, picture, rewrite_tensors, sound
from tokenizers import Tokenizer


def smolvlm_features(model, inputs):
    """The four tiles, without the overview."""
    return image_features(model, {"pixel_values": inputs["pixel_values"][:, :4]})


def deepstack_features(model, inputs):
    """llama.cpp has a token's features for the later layers in the same row."""
    output = model.get_image_features(**inputs)
    return torch.cat([output.pooler_output[0], *[rows[0] for rows in output.deepstack_features]], dim=1)


def with_row_break(folder):
    encode = vocabularies.qwen(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(["[IMG_BREAK]"])
    tokenizer.save(str(folder / "tokenizer.json"))
    return encode


def pixtral_features(merge):
    def features(model, inputs):
        """llama.cpp puts the embedding of [IMG_BREAK] between rows of tokens."""
        tokenizer = Tokenizer.from_file(str(tokenizer_files(with_row_break) / "tokenizer.json"))
        row_break = model.get_input_embeddings().weight[[tokenizer.token_to_id("[IMG_BREAK]")]]
        columns = inputs["pixel_values"].shape[-1] // (model.config.vision_config.patch_size * merge)
        rows = image_features(model, inputs).split(columns)
        return torch.cat([part for row in rows for part in (row, row_break)])[:-1]

    return features


def qwen2_audio_features(model, inputs):
    states = model.model.audio_tower(inputs["input_features"]).last_hidden_state
    return model.model.multi_modal_projector(states)[0]


def gemma4_audio_features(model, inputs):
    # transformers adds 0.001 before taking the logarithm, and llama.cpp takes 0.001 as the least.
    inputs["input_features"] = (inputs["input_features"].exp() - 0.001).clamp(min=0.001).log()
    return model.model.get_audio_features(**inputs).pooler_output[0]


def prepare_gemma4(model):
    """Bounds that do clip. llama.cpp clips in place, so layers that share an input must share its bounds."""
    generator = torch.Generator().manual_seed(0)
    for name, buffer in model.named_buffers():
        noise = torch.rand(buffer.shape, generator=generator)
        if re.search(r"\.(q|k|v|gate|up)_proj\.input_", name):
            noise = torch.tensor(0.5)
        if name.endswith(("_max", "std_scale", "std_bias")):
            buffer.copy_(1 + noise)
        elif name.endswith("_min"):
            buffer.copy_(-1 - noise)
    # Gemma 4 does not scale its scores, so with norms near 1 attention would magnify every rounding.
    for layer in model.model.vision_tower.encoder.layers:
        layer.self_attn.q_norm.weight.mul_(8**-0.5)


def give_tokens_by_columns(model):
    def transpose(_module, _inputs, output):
        side = int(output.shape[1] ** 0.5)
        return output.unflatten(1, (side, side)).transpose(1, 2).flatten(1, 2)

    model.vision_model.vision_adapter.register_forward_hook(transpose)


INTERNVL_NAMES = {
    r"^vision_tower": "vision_model",
    r"cls_token": "class_embedding",
    r"position_embeddings": "position_embedding",
    r"patch_embeddings\.projection": "patch_embedding",
    r"encoder\.layer\.": "encoder.layers.",
    r"attention\.projection_layer": "attn.proj",
    r"attention\.q_proj": "attn.qkv",
    r"lambda_": "ls",
    r"layernorm_before": "norm1",
    r"layernorm_after": "norm2",
    r"multi_modal_projector\.layer_norm": "mlp1.0",
    r"multi_modal_projector\.linear_1": "mlp1.1",
    r"multi_modal_projector\.linear_2": "mlp1.3",
}


def in_internvl_names(tensors):
    for name in [name for name in tensors if ".attention.q_proj." in name]:
        others = [tensors.pop(name.replace("q_proj", other)) for other in ["k_proj", "v_proj"]]
        tensors[name] = torch.cat([tensors[name], *others])
    for old, new in INTERNVL_NAMES.items():
        tensors = {re.sub(old, new, name): tensor for name, tensor in tensors.items()}
    return tensors


def to_internvl_layout(folder):
    """As OpenGVLab publishes it, for code that transformers does not have."""
    rewrite_tensors(folder, in_internvl_names)
    config = read_json(folder / "config.json")
    vision = VIT | {"image_size": 48, "patch_size": 8, "qkv_bias": True, "qk_normalization": False}
    own = {
        "model_type": "internvl_chat",
        "llm_config": config["text_config"],
        "vision_config": vision | {"norm_type": "layer_norm"},
        "select_layer": config["vision_feature_layer"],
        "ps_version": "v2",
    }
    write_json(folder / "config.json", own)


INTERN_VIT = VIT | {"image_size": 48, "patch_size": 8, "attention_bias": True}
PIXTRAL_VIT = VIT | {"model_type": "pixtral", "patch_size": 8, "head_dim": 8}
PIXTRAL_PICTURES = COLOURS | {"patch_size": 8, "do_resize": False}
GEMMA4_VIT = VIT | {"num_key_value_heads": 4, "head_dim": 8, "patch_size": 8, "position_embedding_size": 40}
GEMMA4_TEXT = {
    "head_dim": 8,
    "global_head_dim": 8,
    "hidden_size_per_layer_input": 4,
    "vocab_size_per_layer_input": vocabularies.ROWS,
}
CONFORMER = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "subsampling_conv_channels": [128, 16],
    "output_proj_dims": 64,
}
WHISPER = {"d_model": 32, "encoder_ffn_dim": 96, "encoder_layers": 2, "encoder_attention_heads": 1}

FAMILIES = {
    "gemma3": Projector(
        model(
            "gemma3",
            "Gemma3",
            VIT | {"image_size": 72, "patch_size": 8},
            settings={"mm_tokens_per_image": 9},
        ),
        "Gemma3ImageProcessorPil",
        square(72) | {"rescale_factor": 1 / 200},
        picture(72, 72),
    ),
    "smolvlm": Projector(
        model("smolvlm", "SmolVLM", VIT | {"image_size": 48, "patch_size": 8}, settings={"scale_factor": 3}),
        "SmolVLMImageProcessorPil",
        COLOURS | {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 48}},
        picture(96, 96),
        smolvlm_features,
        extra_rows=4,
    ),
    "lfm2-vl": Projector(
        model(
            "lfm2_vl",
            "Lfm2Vl",
            VIT | {"patch_size": 8, "num_patches": 36},
            {"layer_types": ["full_attention"]},
            {"projector_hidden_size": 64},
        ),
        # LFM2-VL's own needs torchvision. It cuts patches as this does.
        "Siglip2ImageProcessorPil",
        COLOURS | {"patch_size": 8, "do_resize": False, "max_num_patches": 32},
        picture(32, 64),
    ),
    "internvl": Projector(
        model("internvl", "InternVL", INTERN_VIT | {"use_mean_pooling": False}),
        "GotOcr2ImageProcessorPil",
        square(48),
        picture(48, 48),
    ),
    "internvl-chat": Projector(
        model("internvl", "InternVL", INTERN_VIT, edit=to_internvl_layout),
        "GotOcr2ImageProcessorPil",
        square(48),
        picture(48, 48),
    ),
    "llama4": Projector(
        model(
            "llama4",
            "Llama4",
            VIT
            | {"intermediate_size": 128, "image_size": 48, "patch_size": 8}
            | {"projector_input_dim": 64, "projector_output_dim": 64, "vision_output_dim": 64},
            {"num_local_experts": 2, "intermediate_size_mlp": 32, "head_dim": 8},
        ),
        # Llama 4's own needs torchvision. It too leaves a picture of one tile whole.
        "Gemma3ImageProcessorPil",
        square(48),
        picture(48, 48),
        like_llama_cpp=give_tokens_by_columns,
    ),
    "mistral3": Projector(
        model(
            "mistral3",
            "Mistral3",
            PIXTRAL_VIT | {"hidden_act": "silu"},
            {"rms_norm_eps": 1e-5},
            vocabulary=with_row_break,
        ),
        "PixtralImageProcessorPil",
        PIXTRAL_PICTURES,
        picture(48, 80),
        pixtral_features(merge=2),
    ),
    "pixtral": Projector(
        model(
            "llava",
            "Llava",
            PIXTRAL_VIT,
            settings={"vision_feature_select_strategy": "full"},
            vocabulary=with_row_break,
        ),
        "PixtralImageProcessorPil",
        PIXTRAL_PICTURES,
        picture(24, 40),
        pixtral_features(merge=1),
    ),
    "qwen2-vl": Projector(
        model(
            "qwen2_vl",
            "Qwen2VL",
            {"embed_dim": 32, "hidden_size": 96, "mlp_ratio": 2, "depth": 3, "num_heads": 4, "patch_size": 8},
            MROPE,
        ),
        "Qwen2VLImageProcessorPil",
        QWEN_PICTURES,
        picture(48, 80),
    ),
    "qwen2-5-vl": Projector(
        model(
            "qwen2_5_vl",
            "Qwen2_5_VL",
            QWEN_VIT | {"out_hidden_size": 96, "fullatt_block_indexes": [2]},
            MROPE,
        ),
        "Qwen2VLImageProcessorPil",
        QWEN_PICTURES,
        picture(128, 160),  # More than one window.
    ),
    "qwen3-vl": Projector(
        model(
            "qwen3_vl",
            "Qwen3VL",
            QWEN_VIT
            | {"out_hidden_size": 96, "num_position_embeddings": 36, "deepstack_visual_indexes": [1, 2]},
            MROPE | {"head_dim": 24},
        ),
        "Qwen2VLImageProcessorPil",
        QWEN_PICTURES,
        picture(48, 48),
        deepstack_features,
    ),
    "qwen3-5": Projector(
        model(
            "qwen3_5",
            "Qwen3_5",
            QWEN_VIT | {"out_hidden_size": 96, "num_position_embeddings": 36},
            {"layer_types": ["full_attention"], "head_dim": 32},
        ),
        "Qwen2VLImageProcessorPil",
        QWEN_PICTURES,
        picture(48, 48),
    ),
    "glm4v": Projector(
        model(
            "glm4v",
            "Glm4v",
            QWEN_VIT | {"out_hidden_size": 96, "image_size": 32, "attention_bias": True},
            MROPE,
        ),
        "Glm4vImageProcessorPil",
        QWEN_PICTURES,
        picture(48, 80),
    ),
    "gemma4": Projector(
        model(
            "gemma4",
            "Gemma4",
            GEMMA4_VIT | {"standardize": True, "use_clipped_linears": True, "pooling_kernel_size": 2},
            GEMMA4_TEXT,
            prepare=prepare_gemma4,
        ),
        "Gemma4ImageProcessorPil",
        {"patch_size": 8, "pooling_kernel_size": 2, "max_soft_tokens": 70, "do_resize": False},
        picture(48, 80),
    ),
    "gemma4-audio": Projector(
        model(
            "gemma4", "Gemma4", GEMMA4_VIT, GEMMA4_TEXT, {"audio_config": CONFORMER}, prepare=prepare_gemma4
        ),
        "Gemma4AudioFeatureExtractor",
        {},
        sound(2),
        gemma4_audio_features,
        call_options={"sampling_rate": 16000},
    ),
    "qwen2-audio": Projector(
        model("qwen2_audio", "Qwen2Audio", None, settings={"audio_config": WHISPER | {"num_mel_bins": 80}}),
        "WhisperFeatureExtractor",
        {"feature_size": 80},
        sound(2),
        qwen2_audio_features,
        call_options={"sampling_rate": 16000},
    ),
}
# For `cargo test`.
OUTLINES = {f"mmproj-{name}": family.model for name, family in FAMILIES.items()}


@pytest.mark.parametrize("name", FAMILIES)
def test_embeddings(name, tmp_path):
    checks.embeddings(FAMILIES[name], tmp_path, whole=False)


@pytest.mark.parametrize("name", [name for name, family in FAMILIES.items() if not family.model.edit])
def test_other_spellings_give_the_same_file(name, tmp_path):
    checks.other_spellings(FAMILIES[name], tmp_path)


@pytest.mark.parametrize(
    ("name", "path", "value", "words"),
    [
        ("gemma3", "vision_config.hidden_act", "relu", "the config has relu"),
        ("gemma3", "vision_config.num_hidden_layers", 2, "used by no rule"),
        ("gemma3", "text_config.hidden_size", 64, "mm_input_projection_weight"),
        ("gemma3", "vision_config.intermediate_size", 32, "swap its two matrices"),
        ("lfm2-vl", "projector_hidden_act", "silu", "the config has silu"),
        ("internvl", "vision_config.norm_type", "rms_norm", "RMS norms"),
        ("internvl", "vision_config.use_qk_norm", True, "RMS norms"),
        ("internvl", "vision_config.image_size", [48, 96], "square tiles"),
        ("internvl-chat", "ps_version", "v1", "ps_version"),
        ("mistral3", "vision_feature_layer", [-1, -2], "one of the 3 layers"),
        ("mistral3", "vision_config.rope_parameters.rope_theta", 500.0, "rope_theta of 10000"),
        ("pixtral", "vision_feature_select_strategy", "default", "every patch"),
        ("qwen2-vl", "vision_config.spatial_merge_size", 4, "2 by 2"),
        ("qwen2-5-vl", "vision_config.fullatt_block_indexes", [0, 2], "evenly spaced"),
        ("qwen2-5-vl", "vision_config.window_size", 56, "window_size of 112"),
        ("gemma4", "vision_config.num_key_value_heads", 2, "heads of 8"),
        ("gemma4-audio", "audio_config.attention_chunk_size", 8, "attention_chunk_size of 12"),
    ],
)
def test_refuses_what_llama_cpp_would_compute_wrongly(name, path, value, words, tmp_path):
    checks.refused(FAMILIES[name], tmp_path, f"config:{path}", value, words)


@pytest.mark.parametrize(
    ("name", "path", "value", "status", "words"),
    [
        ("qwen2-audio", "hop_length", 200, 2, "hop_length of 160"),
        ("gemma4-audio", "per_bin_mean", [1.0] * 128, 2, "per_bin_mean"),
        ("gemma3", "image_std", [0.5, 0.0, 0.5], 2, "other than 0"),
        ("gemma3", "do_pan_and_scan", True, 2, "do_pan_and_scan"),
        ("smolvlm", "do_image_splitting", False, 2, "tiles of 48 pixels"),
        ("glm4v", "max_pixels", 51200, 0, "--image-max-tokens 100"),
    ],
)
def test_says_where_llama_cpp_preprocesses_otherwise(name, path, value, status, words, tmp_path):
    folder = copy_of(FAMILIES[name], tmp_path)
    change(folder / "preprocessor_config.json", path, value)
    done = attempt(folder)
    assert done.returncode == status and words in done.stderr, done.stderr


def test_colours_are_not_guessed(tmp_path):
    folder = copy_of(FAMILIES["gemma3"], tmp_path)
    (folder / "preprocessor_config.json").unlink()
    assert "image_mean" in flaw(folder, tmp_path / "mmproj.gguf", "--mmproj")


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("qwen2-vl", {"shortest_edge": 256, "longest_edge": 2048}),
        ("qwen3-5", {"shortest_edge": 16384, "longest_edge": 65536}),
        ("mistral3", {"longest_edge": 48}),
    ],
)
def test_a_picture_gets_as_many_tokens_as_the_preprocessor_gives_it(name, size, tmp_path):
    family = replace(
        FAMILIES[name], preprocessing=FAMILIES[name].preprocessing | {"do_resize": True, "size": size}
    )
    if name == "mistral3":
        family.call_options = {"patch_size": {"height": 16, "width": 16}}  # As its processor does.
    model = family.save(tmp_path / "model")
    expected = family.expected(model)
    assert len(expected) != len(FAMILIES[name].expected(model))
    file = project(tmp_path / "model", tmp_path / "mmproj.gguf")
    (actual,) = llama_embeddings([file], family.medium, expected.shape[1], own_bounds=True)
    assert actual.shape == expected.shape


def test_adapter_is_merged(tmp_path):
    family, (folder, model) = FAMILIES["qwen2-5-vl"], saved(FAMILIES["qwen2-5-vl"])
    before = family.expected(model)
    targets = ["qkv", "gate_proj", "q_proj", "merger.mlp.2"]  # Some are the language model's too.
    torch.manual_seed(0)
    tuned = peft.get_peft_model(
        deepcopy(model), peft.LoraConfig(target_modules=targets, init_lora_weights=False)
    )
    tuned.save_pretrained(tmp_path / "adapter")
    expected = family.expected(tuned.merge_and_unload())

    file = project(folder, tmp_path / "tuned.gguf", "--lora", tmp_path / "adapter")
    (actual,) = family.actual([file], expected.shape[1])
    assert relative_error(actual, before) > 10 * TOLERANCE
    assert relative_error(actual, expected) < TOLERANCE


def test_fp8_is_unpacked(tmp_path):
    family, model = FAMILIES["qwen3-vl"], deepcopy(saved(FAMILIES["qwen3-vl"])[1])
    packed = {}
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) and name != "lm_head":
            blocks = module.weight.unflatten(1, (-1, 16)).unflatten(0, (-1, 16))
            scales = blocks.abs().amax(dim=(1, 3), keepdim=True) / 448
            values = (blocks / scales).to(torch.float8_e4m3fn)
            module.weight.copy_((values.float() * scales).reshape(module.weight.shape))
            packed[f"{name}.weight"] = values.reshape(module.weight.shape)
            packed[f"{name}.weight_scale_inv"] = scales[:, 0, :, 0].contiguous()
    folder = copy_of(FAMILIES["qwen3-vl"], tmp_path)
    rewrite_tensors(folder, lambda tensors: tensors | packed)
    scheme = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [16, 16]}
    change(folder / "config.json", "quantization_config", scheme)

    expected = family.expected(model)
    file = project(folder, tmp_path / "unpacked.gguf", "--dtype", "f32")
    (actual,) = family.actual([file], expected.shape[1])
    assert relative_error(actual, expected) < TOLERANCE


def test_without_the_flag_a_note_names_it(tmp_path):
    folder = saved(FAMILIES["smolvlm"])[0]
    command = [os.environ["TENSORFERRY"], "convert", folder, tmp_path / "model.gguf"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "convert it again with `--mmproj`" in done.stderr
    assert "token_embd.weight" in gguf_tensors(tmp_path / "model.gguf")


@pytest.mark.extra
def test_published_smolvlm(tmp_path):
    folder = download("HuggingFaceTB/SmolVLM-256M-Instruct", "*.json", "*.safetensors")
    folder = shutil.copytree(folder, tmp_path / "model")
    # Otherwise the picture would be enlarged, which each side does in its own way.
    change(folder / "preprocessor_config.json", "size.longest_edge", 512)
    medium = picture(512, 512)
    inputs = transformers.SmolVLMImageProcessorPil.from_pretrained(folder)([medium], return_tensors="pt")
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    expected = image_features(model, {"pixel_values": inputs["pixel_values"][:, :1]})

    file = project(folder, tmp_path / "f16.gguf", "--dtype", "f16")
    (actual,) = llama_embeddings([file], medium, expected.shape[1])
    assert relative_error(actual[: len(expected)], expected) < 3 * TOLERANCE

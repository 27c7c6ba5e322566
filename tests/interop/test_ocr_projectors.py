"""The projectors of models that read documents: libmtmd's embeddings, against transformers'."""

from dataclasses import replace

import projector_checks as checks
import pytest
import torch
from harness import read_json, relative_error, write_json
from projector_checks import (
    MROPE,
    QWEN3_5_TEXT,
    QWEN_PICTURES,
    QWEN_VIT,
    TOLERANCE,
    VIT,
    copy_of,
    model,
    saved,
    square,
)
from projectors import COLOURS, Projector, image_features, picture

SAM = {
    "hidden_size": 16,
    "num_hidden_layers": 3,
    "num_attention_heads": 1,
    "mlp_dim": 64,
    "output_channels": 8,
    "downsample_channels": [16, 32],
}
DEEPSEEK_TEXT = {"n_routed_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 32}
DEEPSEEK_TEXT |= {"mlp_layer_types": ["dense"], "num_key_value_heads": 4}
FREE_SIZE = COLOURS | {"patch_size": 8, "size": {"shortest_edge": 256, "longest_edge": 65536}}


def only(*keys):
    return lambda model, inputs: image_features(model, {key: inputs[key] for key in keys})


def deepseek_features(model, inputs):
    return torch.cat(model.get_image_features(**inputs).pooler_output)


def stretch_a_tenth_more(model):
    """As Tencent's own code does."""
    embeddings = model.model.vision_tower.embeddings
    edge = embeddings.position_edge

    def stretch(_patches, height, width):
        table = embeddings.position_embedding.weight[1:].T.reshape(1, -1, edge, edge)
        factors = [(int(side) + 0.1) / edge for side in (height, width)]
        return torch.nn.functional.interpolate(table, scale_factor=factors, mode="bilinear").flatten(2).mT

    embeddings.interpolate_pos_encoding = stretch


FAMILIES = {
    "deepseek-ocr": Projector(
        model("unlimited_ocr", "UnlimitedOcr", {"sam_config": SAM, "encoder_config": VIT}, DEEPSEEK_TEXT),
        "UnlimitedOcrImageProcessor",
        COLOURS,
        picture(512, 512),
        deepseek_features,
    ),
    "deepseek-ocr2": Projector(
        model(
            "deepseek_ocr2",
            "DeepseekOcr2",
            {
                "sam_config": SAM,
                "encoder_config": VIT
                | {"num_key_value_heads": 2, "rope_parameters": {"rope_type": "default", "rope_theta": 1e6}},
            },
            DEEPSEEK_TEXT,
        ),
        "DeepseekOcr2ImageProcessorPil",
        COLOURS,
        picture(512, 512),
        deepseek_features,
    ),
    "glm-ocr": Projector(
        model("glm_ocr", "GlmOcr", QWEN_VIT | {"out_hidden_size": 96}, MROPE),
        "Glm4vImageProcessorPil",
        QWEN_PICTURES,
        picture(48, 80),
    ),
    "hunyuan-vl": Projector(
        model(
            "hunyuan_vl", "HunYuanVL", VIT | {"patch_size": 8, "max_image_size": 96}, MROPE | {"head_dim": 24}
        ),
        "HunYuanVLImageProcessorPil",
        FREE_SIZE,
        picture(48, 80),
        like_llama_cpp=stretch_a_tenth_more,
    ),
    "lighton-ocr": Projector(
        model(
            "lighton_ocr",
            "LightOnOcr",
            VIT | {"model_type": "pixtral", "patch_size": 8, "head_dim": 8, "hidden_act": "silu"},
            {"model_type": "qwen3", "rms_norm_eps": 1e-5},
        ),
        "PixtralImageProcessorPil",
        COLOURS | {"patch_size": 8, "size": {"longest_edge": 160}},
        picture(48, 80),
    ),
    "minicpm-ocr": Projector(
        model(
            "minicpm_ocr",
            "MiniCPMOcr",
            VIT | {"image_size": 280, "patch_size": 4},
            QWEN3_5_TEXT,
        ),
        "MiniCPMOcrImageProcessor",
        COLOURS | {"patch_size": 4, "scale_resolution": 56},
        picture(56, 56),
        only("pixel_values", "target_sizes"),
    ),
    "paddleocr-vl": Projector(
        model(
            "paddleocr_vl", "PaddleOCRVL", VIT | {"patch_size": 8, "image_size": 32}, MROPE | {"head_dim": 24}
        ),
        "PaddleOCRVLImageProcessorPil",
        FREE_SIZE,
        picture(48, 80),
    ),
    "qianfan-ocr": Projector(
        model("qianfan_ocr", "QianfanOCR", VIT | {"image_size": 48, "patch_size": 8}),
        "GotOcr2ImageProcessorPil",
        square(48),
        picture(48, 48),
    ),
}
# For `cargo test`.
OUTLINES = {f"mmproj-{name}": family.model for name, family in FAMILIES.items()}


@pytest.mark.parametrize("name", FAMILIES)
def test_embeddings(name, tmp_path):
    checks.embeddings(FAMILIES[name], tmp_path)


@pytest.mark.parametrize("name", FAMILIES)
def test_other_spellings_give_the_same_file(name, tmp_path):
    checks.other_spellings(FAMILIES[name], tmp_path)


@pytest.mark.parametrize(("name", "tile"), [("deepseek-ocr", 640), ("deepseek-ocr2", 768)])
def test_deepseeks_tiles_differ_as_the_warning_says(name, tile, tmp_path):
    family, (folder, model) = replace(FAMILIES[name], medium=picture(tile, 2 * tile)), saved(FAMILIES[name])
    expected = family.expected(model)
    (actual,) = family.actual([checks.project(folder, tmp_path / "f32.gguf")], expected.shape[1])
    # The tiles come first. The rest is the overview, which each side resizes in its own way.
    error = relative_error(actual[:200], expected[:200])
    assert 2 * TOLERANCE < error < 20 * TOLERANCE, "if llama.cpp is right, the warning can go"
    assert f"over {tile} pixels" in checks.attempt(copy_of(FAMILIES[name], tmp_path)).stderr


@pytest.mark.parametrize("name", ["lighton-ocr", "qianfan-ocr"])
def test_language_model_as_transformers_saves_it(name, tmp_path):
    checks.language_model(FAMILIES[name], tmp_path)


def test_deepseek_as_it_is_published(tmp_path):
    family = replace(FAMILIES["deepseek-ocr"], preprocessing=COLOURS | {"max_patches": 9})
    folder = copy_of(family, tmp_path)
    sam = {"width": 16, "layers": 3, "heads": 1, "output_channels": 8, "downsample_channels": [16, 32]}
    clip = {
        "width": 32,
        "layers": 3,
        "heads": 4,
        "intermediate_size": 160,
        "image_size": 224,
        "patch_size": 14,
    }
    vision = {"image_size": 1024, "width": {"sam_vit_b": sam, "clip-l-14-224": clip}}
    config = {"model_type": "deepseek_vl_v2", "vision_config": vision, "language_config": {"hidden_size": 96}}
    write_json(folder / "config.json", config)
    (folder / "preprocessor_config.json").unlink()
    write_json(folder / "processor_config.json", COLOURS)
    checks.same_file(family, folder)


def test_lighton_as_it_is_published(tmp_path):
    folder = copy_of(FAMILIES["lighton-ocr"], tmp_path)
    write_json(folder / "config.json", read_json(folder / "config.json") | {"model_type": "mistral3"})
    checks.same_file(FAMILIES["lighton-ocr"], folder)


@pytest.mark.parametrize("name", ["hunyuan-vl", "paddleocr-vl"])
def test_a_flat_config_as_it_is_published(name, tmp_path):
    folder = copy_of(FAMILIES[name], tmp_path)
    config = read_json(folder / "config.json")
    write_json(folder / "config.json", config.pop("text_config") | config)
    write_json(folder / "preprocessor_config.json", COLOURS | {"min_pixels": 256, "max_pixels": 65536})
    checks.same_file(FAMILIES[name], folder)


@pytest.mark.parametrize(
    ("name", "setting", "value", "words"),
    [
        ("deepseek-ocr", "config:vision_config.sam_config.global_attn_indexes", [1], "2, 5, 8 and 11"),
        ("deepseek-ocr", "config:vision_config.sam_config.hidden_act", "relu", "first encoder"),
        ("deepseek-ocr", "config:vision_config.encoder_config.hidden_act", "gelu", "second encoder"),
        ("deepseek-ocr2", "config:vision_config.encoder_config.hidden_act", "gelu", "second encoder"),
        ("deepseek-ocr2", "preprocessor_config:tile_size", 640, "tiles of 768"),
        ("hunyuan-vl", "config:vision_config.hidden_act", "silu", "the config has silu"),
        ("hunyuan-vl", "config:vision_config.interpolate_mode", "bicubic", "bilinearly"),
        ("minicpm-ocr", "preprocessor_config:small_image_upsize", "adaptive", "`adaptive`"),
        ("paddleocr-vl", "config:vision_config.hidden_act", "silu", "the merger"),
        ("paddleocr-vl", "config:vision_config.spatial_merge_size", 4, "2 by 2"),
    ],
)
def test_refuses_what_llama_cpp_would_compute_wrongly(name, setting, value, words, tmp_path):
    checks.refused(FAMILIES[name], tmp_path, setting, value, words)

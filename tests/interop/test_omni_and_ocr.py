"""The language models of speech and OCR models, and of some other vision models."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from architectures import Architecture, Settings, quantised
from layouts import OnlyWrapped, republishing
from test_dense import UNGROUPED, UNTIED, editing, rope, wrapped
from test_experts import ROUTED, WIDE_EXPERTS
from test_hybrids import DELTA
from test_text_halves import EXPERTS, QWEN3_TEXT, QWEN3_TOWER, QWEN_TOWER, WHISPER
from tiny import VISION_SIZES, respell_as_version_4

AUDIO = WHISPER | {"output_dim": 64}
QWEN3_AUDIO = AUDIO | {"downsample_hidden_size": 4}
SAM = {
    "hidden_size": 16,
    "output_channels": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 64,
    "global_attn_indexes": [0],
    "downsample_channels": [8, 16],
}
SMALL_QWEN = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "vocab_size": 8}


def beside_a_talker(model_type: str) -> Settings:
    """transformers' class for the whole model cannot be made small, so the thinker is built alone."""

    def edit(folder: Path) -> None:
        republishing({"^(thinker.)?": "thinker."}, lambda x: {"model_type": model_type, "thinker_config": x})(
            folder
        )
        editing(lambda tensors: tensors | {"talker.model.norm.weight": torch.ones(8)})(folder)

    def respell(config: Settings) -> None:
        respell_as_version_4(config["thinker_config"])

    return {"edit": edit, "respell": respell, "spellings": ["v5", "v4"], "wide": None}


def speech(class_name: str, text: Settings, towers: Settings, **options: object) -> Architecture:
    entry = Architecture(class_name, {"text_config": text | UNTIED} | towers | UNTIED, class_name=class_name)
    return replace(entry, **options)


def asr_as_published(config: Settings) -> Settings:
    respell_as_version_4(config)
    sections = {"rope_type": "default", "mrope_section": [6, 5, 5], "mrope_interleaved": True}
    text = config["text_config"] | {"model_type": "qwen3_asr_text", "rope_scaling": sections}
    return {"model_type": "qwen3_asr", "thinker_config": {"text_config": text}}


def flat(config: Settings) -> None:
    """The published configs have the language model's keys at the top."""
    respell_as_version_4(config)
    config |= config.pop("text_config") | {"model_type": config["model_type"]}


def hunyuan_as_published(config: Settings) -> None:
    flat(config)
    scaling = config["rope_scaling"]
    scaling |= {"type": "xdrope", "xdrope_section": scaling.pop("mrope_section")}


def deepseek_as_published(config: Settings) -> None:
    respell_as_version_4(config)
    text = {
        key: x for key, x in config["text_config"].items() if key not in ["model_type", "mlp_layer_types"]
    }
    config.clear()
    config |= {
        "model_type": "deepseek_vl_v2",
        "language_config": text | {"use_mla": False, "first_k_dense_replace": 1},
    }


def minicpm_v(text: Settings) -> Architecture:
    nets = {
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    }
    text = (
        text
        | nets
        | rope(partial_rotary_factor=0.5, mrope_section=[3, 3, 2])
        | {"num_hidden_layers": 4, "head_dim": 32}
    )
    name = "MiniCPMV4_7ForConditionalGeneration"
    return wrapped(name, text, VISION_SIZES, wide=None, spellings=["v5"], tolerance=DELTA)


ASR = speech("Qwen3ASRForConditionalGeneration", {"head_dim": 32}, {"audio_config": QWEN3_AUDIO}, wide=None)

HALVES = {
    "deepseek-ocr2": OnlyWrapped(
        "deepseek_ocr2",
        {
            "text_config": ROUTED | UNGROUPED | {"mlp_layer_types": ["dense", "sparse", "sparse"]},
            "vision_config": {
                "sam_config": SAM,
                "encoder_config": SMALL_QWEN | {"num_attention_heads": 2, "num_key_value_heads": 2},
            },
        },
        class_name="DeepseekOcr2ForConditionalGeneration",
        wide=WIDE_EXPERTS,
        respell=deepseek_as_published,
        spellings=["v4", "v5"],
    ),
    "glm-ocr": wrapped(
        "GlmOcrForConditionalGeneration", rope(mrope_section=[4, 2, 2]), QWEN_TOWER, wide=None
    ),
    "hunyuan-vl": wrapped(
        "HunYuanVLForConditionalGeneration",
        rope("dynamic", alpha=50.0, factor=1.0, mrope_section=[4, 4, 4, 4]) | UNTIED | {"head_dim": 32},
        VISION_SIZES | {"out_hidden_size": 64, "max_image_size": 56, "min_image_size": 28},
        respell=hunyuan_as_published,
    ),
    "minicpm-v4-7": minicpm_v({"model_type": "qwen3_5_text"}),
    "minicpm-v4-7-moe": minicpm_v(
        {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": 40} | EXPERTS
    ),
    "exaone4-5": wrapped(
        "Exaone4_5_ForConditionalGeneration",
        {"model_type": "exaone4", "sliding_window": None, "layer_types": ["full_attention"] * 2},
        QWEN_TOWER | {"num_key_value_heads": 2},
        wide=None,
    ),
    "paddleocr-vl": wrapped(
        "PaddleOCRVLForConditionalGeneration",
        rope(mrope_section=[4, 6, 6]) | UNTIED | {"head_dim": 32},
        VISION_SIZES,
        respell=flat,
    ),
    "qwen2-5-omni": speech(
        "Qwen2_5OmniThinkerForConditionalGeneration",
        rope(mrope_section=[2, 3, 3]) | {"rms_norm_eps": 1e-12},  # llama.cpp takes 0
        {"vision_config": QWEN_TOWER, "audio_config": AUDIO},
        **beside_a_talker("qwen2_5_omni"),
    ),
    "qwen3-asr": ASR,
    "qwen3-asr-published": replace(
        ASR,
        edit=republishing(
            {"^model.language_model": "model", "^(model.)?(?=audio|multi)": "", "^": "thinker."},
            asr_as_published,
        ),
        spellings=["v5"],
    ),
    "qwen3-omni": speech(
        "Qwen3OmniMoeThinkerForConditionalGeneration",
        QWEN3_TEXT | EXPERTS,
        {"vision_config": QWEN3_TOWER, "audio_config": QWEN3_AUDIO},
        **beside_a_talker("qwen3_omni_moe"),
    ),
}


@pytest.mark.parametrize("name", HALVES)
def test_architecture(name: str, tmp_path: Path) -> None:
    HALVES[name].check(tmp_path)


@pytest.mark.parametrize("name", quantised(HALVES))
def test_quantised(name: str, tmp_path: Path) -> None:
    HALVES[name].check_quantised(tmp_path)

"""The language model in a multimodal folder."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest
import torch
import vocabularies
from architectures import WIDE, Architecture, Settings, quantised, refusal
from harness import read_json, write_json
from test_dense import TIED, UNTIED, editing, rope, variant, wrapped
from tiny import GELU, VISION_SIZES, respell_as_version_4

QWEN_TOWER = {"depth": 2, "hidden_size": 16, "num_heads": 2, "intermediate_size": 24, "out_hidden_size": 64}
QWEN3_TOWER = QWEN_TOWER | {"num_position_embeddings": 4, "deepstack_visual_indexes": [0, 1]}
WHISPER = {"d_model": 16, "encoder_ffn_dim": 24, "encoder_layers": 1, "encoder_attention_heads": 2}
QWEN3_TEXT = rope(mrope_section=[6, 5, 5], mrope_interleaved=True) | {"head_dim": 32}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 40}


def flat_as_published(config: Settings) -> None:
    """Qwen2-VL's configs have the language model's keys at the top, and call their rope `mrope`."""
    respell_as_version_4(config)
    config |= config.pop("text_config") | {"model_type": config["model_type"]}
    config["rope_scaling"]["type"] = "mrope"


def with_transposed_experts(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {name: x.mT.contiguous() if ".experts." in name else x for name, x in tensors.items()}


def in_internvl_layout(folder: Path) -> None:
    """As OpenGVLab publishes it, for code that transformers does not have."""
    names = {"vision_tower": "vision_model", "multi_modal_projector": "mlp1"}

    def rename(name: str) -> str:
        module, rest = name.split(".", 1)
        return f"{names.get(module, module)}.{rest}"

    editing(lambda tensors: {rename(name): x for name, x in tensors.items()})(folder)
    text = read_json(folder / "config.json")["text_config"]
    write_json(folder / "config.json", {"model_type": "internvl_chat", "llm_config": text})


def qwen2_vl(class_name: str, tower: Settings, **options: Any) -> Architecture:
    """llama.cpp normalises with an epsilon of 0, whatever the file says."""
    text = rope(mrope_section=[2, 3, 3]) | {"rms_norm_eps": 1e-12}
    return wrapped(class_name, text, tower, respell=flat_as_published, **options)


def tied(entry: Architecture, **changes: Any) -> Architecture:
    return variant(entry, TIED | {"text_config": entry.settings["text_config"] | TIED}, **changes)


WIDE_SECTIONS = WIDE | rope(mrope_section=[8, 12, 12])
QWEN2_5_VL = qwen2_vl("Qwen2_5_VLForConditionalGeneration", QWEN_TOWER, wide=WIDE_SECTIONS)
QWEN3_VL = wrapped("Qwen3VLForConditionalGeneration", QWEN3_TEXT, QWEN3_TOWER)
QWEN3_VL_MOE = wrapped(
    "Qwen3VLMoeForConditionalGeneration",
    QWEN3_TEXT | EXPERTS,
    QWEN3_TOWER,
    wide=WIDE | {"moe_intermediate_size": 256},
    save_options={"save_original_format": False},
)
INTERNVL = wrapped("InternVLForConditionalGeneration", {"model_type": "qwen2"}, VISION_SIZES, wide=None)

HALVES = {
    "qwen2-vl": qwen2_vl("Qwen2VLForConditionalGeneration", QWEN_TOWER | {"embed_dim": 16}, wide=None),
    "qwen2-5-vl": QWEN2_5_VL,
    "qwen2-5-vl-tied": tied(QWEN2_5_VL, save_options={"save_original_format": False}),
    "qwen3-vl": QWEN3_VL,
    "qwen3-vl-tied": tied(QWEN3_VL),
    "qwen3-vl-moe": QWEN3_VL_MOE,
    # With this size, `down_proj` is square.
    "qwen3-vl-moe-published": variant(
        QWEN3_VL_MOE,
        {"text_config": QWEN3_TEXT | EXPERTS | {"moe_intermediate_size": 64}},
        edit=editing(with_transposed_experts),
        offline=False,
    ),
    "qwen2-audio": Architecture(
        "qwen2_audio",
        {"text_config": {}, "audio_config": WHISPER} | UNTIED,
        class_name="Qwen2AudioForConditionalGeneration",
        wide=None,
    ),
    "internvl": INTERNVL,
    "internvl-chat": replace(INTERNVL, edit=in_internvl_layout, spellings=["v5"]),
    "smolvlm": wrapped("SmolVLMForConditionalGeneration", {"model_type": "llama"}, VISION_SIZES, wide=None),
    "gemma3-vision": wrapped(
        "Gemma3ForConditionalGeneration",
        {"head_dim": 32, "query_pre_attn_scalar": 32, "num_hidden_layers": 7, "sliding_window": 8} | UNTIED,
        VISION_SIZES,
        tolerance=GELU,
        vocabulary=vocabularies.gemma,
        wide=None,
    ),
}


@pytest.mark.parametrize("name", HALVES)
def test_architecture(name: str, tmp_path: Path) -> None:
    HALVES[name].check(tmp_path)


@pytest.mark.parametrize("name", quantised(HALVES))
def test_quantised(name: str, tmp_path: Path) -> None:
    HALVES[name].check_quantised(tmp_path)


def test_layers_without_experts_are_refused(tmp_path: Path) -> None:
    QWEN3_VL_MOE.save(tmp_path / "model", {"mlp_only_layers": [0]})
    assert "experts in every layer" in refusal(tmp_path / "model", tmp_path / "model.gguf")

"""Gemma 3n and 4. test_decoders.py has the earlier ones in more forms."""

from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest
import torch
import vocabularies
from architectures import LOGITS, WIDE, Architecture, Outputs, Settings, quantised, refusal
from harness import read_json, write_json
from test_dense import FULL, SLIDING, UNTIED, editing, variant
from tiny import GELU, VISION_SIZES
from vocabularies import ROWS


def gemma(model_type: str, settings: Settings, **options: Any) -> Architecture:
    return Architecture(model_type, settings, GELU, vocabulary=vocabularies.gemma, **options)


def soften(model: Any) -> None:
    """These models do not scale their scores, so with norms near 1 attention would magnify every rounding."""
    for name, parameter in model.named_parameters():
        if name.endswith("q_norm.weight"):
            parameter.mul_(len(parameter) ** -0.5)
    for index, (name, buffer) in enumerate(model.named_buffers()):
        if name.endswith("layer_scalar"):
            buffer.fill_(0.6 + 0.1 * (index % 5))


def with_sample_deviation(model: Any, tokens: list[int]) -> torch.Tensor:
    """For the sparsity, llama.cpp divides the variance by n - 1, which shows only in so small a model."""
    model = deepcopy(model)
    for layer in model.model.layers:
        size = layer.mlp.up_proj.out_features
        layer.mlp.std_multiplier = layer.mlp.std_multiplier * (size / (size - 1)) ** 0.5
    return LOGITS.of_transformers(model, tokens)


def as_published_3n(folder: Path) -> None:
    """With a tower, for which transformers would need timm, and keys and values that no layer uses."""

    def change(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        for name in ["k_proj", "v_proj", "k_norm"]:
            for layer in [20, 21]:
                unused = tensors[f"model.layers.0.self_attn.{name}.weight"].clone()
                tensors[f"model.layers.{layer}.self_attn.{name}.weight"] = unused
        tower = {"model.vision_tower.timm_model.conv_stem.conv.weight": torch.ones(4, 3, 3, 3)}
        return tower | {name.replace("model.", "model.language_model.", 1): x for name, x in tensors.items()}

    editing(change)(folder)
    write_json(
        folder / "config.json", {"model_type": "gemma3n", "text_config": read_json(folder / "config.json")}
    )


def with_separate_experts(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    for stem in [name.removesuffix(".down_proj") for name in tensors if name.endswith("experts.down_proj")]:
        gates, ups = tensors.pop(f"{stem}.gate_up_proj").chunk(2, dim=1)
        for kind, stack in {"gate": gates, "up": ups, "down": tensors.pop(f"{stem}.down_proj")}.items():
            tensors |= {f"{stem}.{index}.{kind}_proj.weight": x.clone() for index, x in enumerate(stack)}
    return tensors


def ropes(**full: Any) -> Settings:
    sliding = {"rope_type": "default", "rope_theta": 700.0}
    return {"rope_parameters": {SLIDING: sliding, FULL: {"rope_theta": 30000.0, **full}}}


SMALL = {"head_dim": 32, "sliding_window": 8, "vocab_size_per_layer_input": ROWS}
GEMMA3N = gemma(
    "gemma3n_text",
    SMALL
    | ropes(rope_type="default")
    | {"num_hidden_layers": 3, "num_kv_shared_layers": 0, "activation_sparsity_pattern": [0.95] * 3}
    | {"layer_types": [SLIDING, SLIDING, FULL], "vocab_size_per_layer_input": 256},
    prepare=soften,
    outputs=Outputs(LOGITS.of_llama_cpp, with_sample_deviation),
)
# llama.cpp shares keys and values only after the twentieth layer.
GEMMA3N_SHARED = variant(
    GEMMA3N,
    {"num_hidden_layers": 22, "num_kv_shared_layers": 2, "layer_types": [SLIDING, FULL] * 11}
    | {"activation_sparsity_pattern": None}
    | UNTIED,
    tolerance=3 * GELU,  # Each layer adds its rounding.
    offline=False,
    spellings=["v5"],
)
# Published configs and the sparse spelling have `global_head_dim`; transformers 5 has `per_layer_config`.
GEMMA4_SIZES = SMALL | {"global_head_dim": 48, "hidden_size_per_layer_input": 0}
GEMMA4 = gemma("gemma4_text", GEMMA4_SIZES, prepare=soften, spellings=["v5", "sparse"])
GEMMA4_E = GEMMA4_SIZES | {
    "num_hidden_layers": 6,
    "layer_types": [SLIDING, FULL] * 3,
    "hidden_size_per_layer_input": 16,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "final_logit_softcapping": 4.0,
}
GEMMA4_31B = GEMMA4_SIZES | {
    "num_hidden_layers": 12,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "use_bidirectional_attention": "vision",
}
EXPERTS = {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 3, "moe_intermediate_size": 40}
GEMMA4_MOE = replace(GEMMA4, settings=GEMMA4_SIZES | EXPERTS, wide=WIDE | {"moe_intermediate_size": 256})
TOWER = VISION_SIZES | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 8}

HEADS = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 8}
UNEVEN = HEADS | {"num_hidden_layers": 4, "layer_types": [FULL, SLIDING, SLIDING, FULL]}

GEMMAS = {
    "gemma2-uneven": gemma("gemma2", UNEVEN, wide=None),
    "gemma3-uneven": gemma("gemma3_text", UNEVEN, wide=None),
    "gemma3n": GEMMA3N,
    "gemma3n-shared": GEMMA3N_SHARED,
    "gemma3n-published": replace(GEMMA3N_SHARED, edit=as_published_3n),
    "gemma4": replace(GEMMA4, settings=GEMMA4_E),
    "gemma4-31b": variant(
        GEMMA4, GEMMA4_31B | UNTIED | ropes(rope_type="proportional", partial_rotary_factor=0.3, factor=2.0)
    ),
    "gemma4-plain-rope": variant(GEMMA4, ropes(rope_type="default")),
    "gemma4-moe": GEMMA4_MOE,
    "gemma4-moe-separate": variant(GEMMA4_MOE, {}, edit=editing(with_separate_experts), offline=False),
    "gemma4-vision": replace(
        GEMMA4,
        settings={"text_config": GEMMA4_E, "vision_config": TOWER},
        class_name="Gemma4ForConditionalGeneration",
        wide=None,
    ),
    "gemma4-unified": variant(
        replace(GEMMA4, model_type="gemma4_unified_text", class_name="Gemma4UnifiedForCausalLM"), {}
    ),
}
EARLIER = {
    "gemma": gemma("gemma", {"head_dim": 32}),
    "gemma2": gemma("gemma2", HEADS),
    "gemma3": gemma("gemma3_text", HEADS | {"num_hidden_layers": 7}),
}


@pytest.mark.parametrize("name", GEMMAS)
def test_architecture(name: str, tmp_path: Path) -> None:
    GEMMAS[name].check(tmp_path)


@pytest.mark.parametrize("name", quantised(GEMMAS | EARLIER))
def test_quantised(name: str, tmp_path: Path) -> None:
    (GEMMAS | EARLIER)[name].check_quantised(tmp_path)


@pytest.mark.parametrize(
    ("name", "settings", "words"),
    [
        ("gemma3n", {"laurel_rank": 32}, "laurel_rank 64"),
        ("gemma3n", {"activation_sparsity_pattern": None}, "95% sparse"),
        ("gemma3n", {"intermediate_size": [96, 96, 64]}, "one intermediate_size"),
        ("gemma3n-shared", {"num_kv_shared_layers": 4}, "after the twentieth"),
        ("gemma4", {"num_kv_shared_layers": 3}, "reuses the keys of layer 1"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "both directions"),
        ("gemma4", ropes(rope_type="linear", factor=2.0), "no `linear` rope"),
    ],
)
def test_what_llama_cpp_would_get_wrong_is_refused(
    name: str, settings: Settings, words: str, tmp_path: Path
) -> None:
    GEMMAS[name].save(tmp_path / "model", settings)
    assert words in refusal(tmp_path / "model", tmp_path / "model.gguf")

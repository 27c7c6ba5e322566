"""Decoders without experts."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest
import torch
import vocabularies
from architectures import IDS, WIDE, Architecture, Settings, quantised, refusal
from safetensors.torch import load_file, save_file
from tiny import GELU, VISION_SIZES, respell_as_version_4
from vocabularies import ROWS

TIED, UNTIED = {"tie_word_embeddings": True}, {"tie_word_embeddings": False}
UNGROUPED = {"num_key_value_heads": 4}
BIASES = {"attention_bias": True, "mlp_bias": True}
# llama.cpp knows some models by their depth.
DEEP = {"num_hidden_layers": 64, "intermediate_size": 16}
SLIDING, FULL = "sliding_attention", "full_attention"


def rope(kind: str = "default", **settings: Any) -> Settings:
    parameters = {"rope_type": kind, "rope_theta": 5000.0, **settings}
    return {"max_position_embeddings": 128, "rope_parameters": parameters}


YARN = rope("yarn", factor=4.0, original_max_position_embeddings=32)
LLAMA3 = rope(
    "llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=32
)


def variant(entry: Architecture, settings: Settings, **changes: Any) -> Architecture:
    return replace(entry, settings=entry.settings | settings, wide=None, **changes)


def early(model_type: str, sizes: Settings, wide: Settings, **options: Any) -> Architecture:
    """A model with GELU, and its own names for its sizes."""
    return Architecture(
        model_type, {}, GELU, sizes | IDS | {"vocab_size": ROWS}, wide, vocabularies.gpt2, **options
    )


def wrapped(class_name: str, text: Settings, vision: Settings, **options: Any) -> Architecture:
    settings = {"text_config": text, "vision_config": vision} | UNTIED
    return Architecture(class_name, settings, class_name=class_name, **options)


def renaming(**names: str) -> Callable[[Settings], None]:
    """Respells a config as transformers 4 does, and then gives some keys their older names."""

    def respell(config: Settings) -> None:
        respell_as_version_4(config)
        for new, old in names.items():
            config[old] = config.pop(new)

    return respell


def editing(change: Callable[[dict[str, torch.Tensor]], dict[str, torch.Tensor]]) -> Callable[[Path], None]:
    return lambda folder: save_file(
        change(load_file(folder / "model.safetensors")), folder / "model.safetensors"
    )


def vary_xielu(model: Any) -> None:
    """In bf16, which is their default, softplus would be rounded."""
    for index, layer in enumerate(model.float().model.layers):
        layer.mlp.act_fn.beta.fill_(0.4 + 0.25 * index)
        layer.mlp.act_fn.eps.fill_(-0.125 * index - 1e-3)


def olmo3_as_published(config: Settings) -> None:
    config["rope_scaling"] = config.pop("rope_parameters")[FULL]
    config["rope_theta"] = config["rope_scaling"].pop("rope_theta")


def falcon_as_first_published(config: Settings) -> None:
    renaming(num_hidden_layers="n_layer", num_attention_heads="n_head", num_kv_heads="n_head_kv")(config)
    config["model_type"] = "RefinedWeb" if config.pop("new_decoder_architecture") else "RefinedWebModel"


NEOX_BUFFERS = {
    f"gpt_neox.layers.{layer}.attention.{name}": torch.ones(1)
    for layer in range(2)
    for name in ["bias", "masked_bias", "rotary_emb.inv_freq"]
}
PIXTRAL = VISION_SIZES | {"model_type": "pixtral", "head_dim": 8}
MINISTRAL_ROPE = rope(
    "yarn",
    factor=8.0,
    original_max_position_embeddings=16,
    beta_fast=16.0,
    beta_slow=2.0,
    mscale=1.0,
    mscale_all_dim=0.7,
    llama_4_scaling_beta=0.3,
)
MSCALES = rope("yarn", factor=4.0, original_max_position_embeddings=32, mscale=0.6, mscale_all_dim=1.4)
OLMO3_ROPE = {FULL: YARN["rope_parameters"], SLIDING: rope()["rope_parameters"]}
GRANITE_SCALES = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.5,
    "attention_multiplier": 0.125,
    "logits_scaling": 4.0,
}
HEADS = {"hidden_size": 96, "num_hidden_layers": 2, "num_attention_heads": 6}

APERTUS = Architecture("apertus", prepare=vary_xielu)
BLOOM = early(
    "bloom",
    {"hidden_size": 96, "n_layer": 2, "n_head": 6},
    {"hidden_size": 256, "n_head": 4},
    respell=renaming(hidden_size="n_embed", n_head="num_attention_heads"),
    edit=editing(lambda tensors: {name.removeprefix("transformer."): x for name, x in tensors.items()}),
)
COHERE = Architecture("cohere")
COHERE2 = Architecture("cohere2", {"num_hidden_layers": 5, "sliding_window": 8, "logit_scale": 0.5})
EXAONE4 = Architecture("exaone4", LLAMA3 | {"sliding_window": None, "layer_types": [FULL] * 2})
FALCON = early("falcon", HEADS, {"hidden_size": 256, "num_attention_heads": 4})
FALCON_40B = {"new_decoder_architecture": True, "num_kv_heads": 2}
BIGCODE = early("gpt_bigcode", {"n_embd": 64, "n_layer": 2, "n_head": 4}, {"n_embd": 256})
NEOX = early(
    "gpt_neox",
    HEADS | {"intermediate_size": 80},
    WIDE | {"num_attention_heads": 4},
    respell=renaming(rope_theta="rotary_emb_base", partial_rotary_factor="rotary_pct"),
    edit=editing(lambda tensors: tensors | NEOX_BUFFERS),
)
MPT = early("mpt", {"d_model": 96, "n_layers": 2, "n_heads": 6}, {"d_model": 256, "n_heads": 4})
OLMO3 = Architecture("olmo3", {"num_hidden_layers": 5, "sliding_window": 8}, respell=olmo3_as_published)
STABLELM = Architecture("stablelm")

DENSE = {
    "apertus": APERTUS,
    "apertus-tied": variant(APERTUS, TIED | rope() | {"attention_bias": True}),
    "arcee": Architecture("arcee", YARN | {"head_dim": 32}),
    "arcee-mscale": Architecture("arcee", MSCALES, wide=None, offline=False),
    "bloom": BLOOM,
    "cohere": COHERE,
    "cohere-plus": variant(COHERE, DEEP | {"use_qk_norm": True}, offline=False),
    "cohere2": COHERE2,
    "cohere2-thirds": variant(COHERE2, {"layer_types": [SLIDING, SLIDING, FULL, SLIDING, SLIDING]}),
    "cohere2-uneven": variant(COHERE2, {"layer_types": [SLIDING, FULL, FULL, SLIDING, FULL]}),
    "ernie4-5": Architecture("ernie4_5", vocabulary=vocabularies.llama2),
    "exaone4": EXAONE4,
    "exaone4-32b": Architecture("exaone4", LLAMA3 | DEEP | {"sliding_window": 8}, wide=None, offline=False),
    "falcon": FALCON,
    "falcon-11b": variant(FALCON, FALCON_40B | UNTIED | rope() | {"num_ln_in_parallel_attn": 1}),
    "falcon-40b": variant(FALCON, FALCON_40B, respell=falcon_as_first_published),
    "falcon-ungrouped": variant(FALCON, {"multi_query": False}, respell=falcon_as_first_published),
    "glm": Architecture("glm", {"head_dim": 16}, wide=WIDE | {"head_dim": 64}),
    "glm-edge": Architecture(
        "glm", TIED | rope(partial_rotary_factor=1.0) | {"head_dim": 16, "attention_bias": False}, wide=None
    ),
    "glm4": Architecture("glm4"),
    "glm4v": wrapped(
        "Glm4vForConditionalGeneration",
        rope(partial_rotary_factor=0.5, mrope_section=[2, 1, 1]),
        {"depth": 1, "hidden_size": 16, "num_heads": 2, "intermediate_size": 24, "out_hidden_size": 64},
        wide=WIDE | rope(partial_rotary_factor=0.5, mrope_section=[4, 6, 6]),
    ),
    "gpt-bigcode": BIGCODE,
    "gpt-bigcode-ungrouped": variant(BIGCODE, UNTIED | {"multi_query": False, "n_inner": 80}),
    "gpt-neox": NEOX,
    "gpt-neox-fourfold": variant(NEOX, {"intermediate_size": 384}),
    "gpt-neox-serial": variant(
        NEOX, TIED | rope("linear", factor=2.0, partial_rotary_factor=0.5) | {"use_parallel_residual": False}
    ),
    "granite": Architecture("granite", GRANITE_SCALES | BIASES),
    "hunyuan-v1-dense": Architecture(
        "hunyuan_v1_dense", rope("dynamic", alpha=50.0, factor=1.0) | {"head_dim": 32}
    ),
    "jais2": Architecture("jais2", UNGROUPED),
    "ministral3-mscale": Architecture(
        "ministral3",
        MINISTRAL_ROPE | {"rope_parameters": MINISTRAL_ROPE["rope_parameters"] | {"mscale": 1.6}},
        wide=None,
        offline=False,
    ),
    "ministral3": Architecture("ministral3"),
    "ministral3-vision": wrapped(
        "Mistral3ForConditionalGeneration",
        {"model_type": "ministral3", "head_dim": 32} | MINISTRAL_ROPE,
        PIXTRAL,
        wide=None,
    ),
    "mistral3": wrapped("Mistral3ForConditionalGeneration", {"model_type": "mistral"}, PIXTRAL),
    "mpt": MPT,
    "nemotron": Architecture("nemotron", vocabulary=vocabularies.llama2),
    "nemotron-tied": Architecture("nemotron", TIED | BIASES | {"norm_eps": 1e-2}, wide=None),
    "olmo": Architecture("olmo", {"clip_qkv": 1.0}),
    "olmo2": Architecture("olmo2", TIED),
    "olmo3": OLMO3,
    "olmo3-yarn": variant(OLMO3, {"rope_parameters": OLMO3_ROPE, "max_position_embeddings": 128}),
    "phi": Architecture("phi", tolerance=GELU, vocabulary=vocabularies.gpt2),
    "seed-oss": Architecture("seed_oss", {"head_dim": 32}),
    "smollm3": Architecture("smollm3", {"num_hidden_layers": 5}, vocabulary=vocabularies.llama3),
    "stablelm": STABLELM,
    "stablelm-12b": variant(STABLELM, TIED | {"qk_layernorm": True, "use_parallel_residual": True}),
    "starcoder2": Architecture("starcoder2", tolerance=GELU, vocabulary=vocabularies.gpt2),
}
# test_decoders.py has these in more forms.
FIRST = {
    "llama": Architecture("llama", LLAMA3 | BIASES),
    "mistral": Architecture("mistral"),
    "qwen2": Architecture("qwen2"),
    "qwen3": Architecture("qwen3", {"head_dim": 32}),
    "phi3": Architecture("phi3", vocabulary=vocabularies.phi3),
    "gpt2": early("gpt2", {"n_embd": 64, "n_layer": 2, "n_head": 4}, {"n_embd": 256}),
}


@pytest.mark.parametrize("name", DENSE)
def test_architecture(name: str, tmp_path: Path) -> None:
    DENSE[name].check(tmp_path)


@pytest.mark.parametrize("name", quantised(DENSE | FIRST))
def test_quantised(name: str, tmp_path: Path) -> None:
    (DENSE | FIRST)[name].check_quantised(tmp_path)


@pytest.mark.parametrize(
    ("name", "settings", "words"),
    [
        ("arcee", BIASES, "biases"),
        ("bloom", {"apply_residual_connection_post_layernorm": True}, "residual"),
        ("cohere", UNTIED, "a head of its own"),
        ("cohere", {"use_qk_norm": True}, "64 layers"),
        ("cohere2", {"layer_types": [SLIDING, "chunked_attention", FULL, SLIDING, FULL]}, "sliding or full"),
        ("exaone4", {"sliding_window": 8, "layer_types": [SLIDING, FULL]}, "64 layers"),
        ("falcon", {"alibi": True}, "only a Falcon with rope"),
        ("jais2", {"num_key_value_heads": 2}, "as many heads"),
        ("olmo2", {"head_dim": 32}, "heads of 16 values"),
        ("phi", {"qk_layernorm": True}, "no norms on q and k"),
        ("seed-oss", {"attention_out_bias": True}, "biases only on"),
        ("smollm3", {"no_rope_layer_interval": 2}, "every fourth layer"),
        ("starcoder2", {"hidden_act": "relu"}, "the config has relu"),
    ],
)
def test_what_llama_cpp_would_get_wrong_is_refused(
    name: str, settings: Settings, words: str, tmp_path: Path
) -> None:
    DENSE[name].save(tmp_path / "model", settings)
    assert words in refusal(tmp_path / "model", tmp_path / "model.gguf")

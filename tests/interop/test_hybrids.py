"""Models with state-space layers, short convolutions or delta nets."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import pytest
import tiny
import torch
import vocabularies
from architectures import IDS, WIDE, Architecture, Settings, flaw, quantised, refusal
from harness import convert, folder_tensors, gguf_tensors, llama_program, read_json, tensorferry, write_json
from safetensors.torch import load_file, save_file

# llama.cpp and transformers add different epsilons when they normalise a delta net's q and k.
DELTA = 2e-3
FUSED = {"save_original_format": False}
TIED, UNTIED = {"tie_word_embeddings": True}, {"tie_word_embeddings": False}
THETA = {"rope_parameters": {"rope_type": "default", "rope_theta": 700.0}}

NO_ATTENTION = {"vocab_size": vocabularies.ROWS, "hidden_size": 48, "num_hidden_layers": 3} | IDS
MAMBA2 = {"num_heads": 6, "head_dim": 16, "state_size": 8, "n_groups": 2, "chunk_size": 16}
MIXER = {"mamba_n_heads": 8, "mamba_d_state": 16, "mamba_n_groups": 2, "mamba_chunk_size": 16}
MULTIPLIERS = {
    "embedding_multiplier": 3.1,
    "lm_head_multiplier": 0.3,
    "attention_in_multiplier": 1.3,
    "attention_out_multiplier": 0.7,
    "key_multiplier": 0.6,
    "mlp_multipliers": [0.8, 0.4],
    "ssm_in_multiplier": 1.2,
    "ssm_out_multiplier": 0.9,
    "ssm_multipliers": [0.5, 0.7, 1.1, 0.6, 1.4],
}
JAMBA = {"num_hidden_layers": 5, "attn_layer_period": 3, "attn_layer_offset": 1, "use_mamba_kernels": False}
GRANITE = (
    MIXER
    | THETA
    | {
        "num_hidden_layers": 3,
        "layer_types": ["mamba", "mamba", "attention"],
        "num_local_experts": 5,
        "shared_intermediate_size": 40,
        "attention_multiplier": 0.2,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.6,
        "logits_scaling": 4.0,
    }
)
NO_EXPERTS = {"num_local_experts": 0, "num_experts_per_tok": 0}
NO_MAMBA = {"layer_types": ["attention"] * 3}
NEMOTRON = {
    "num_hidden_layers": 4,
    "head_dim": 24,
    "mamba_num_heads": 6,
    "mamba_head_dim": 16,
    "n_groups": 3,
    "ssm_state_size": 16,
    "chunk_size": 16,
}
NEMOTRON_EXPERTS = NEMOTRON | {
    "hybrid_override_pattern": "ME*E",
    "n_routed_experts": 6,
    "moe_intermediate_size": 24,
    "moe_shared_expert_intermediate_size": 40,
    "routed_scaling_factor": 1.5,
}
LFM2_EXPERTS = {
    "num_hidden_layers": 4,
    "layer_types": ["conv", "conv", "full_attention", "conv"],
    "num_experts": 6,
    "moe_intermediate_size": 24,
}
DELTA_NET = {
    "num_hidden_layers": 4,
    "head_dim": 32,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
}
QWEN_EXPERTS = {
    "num_experts": 5,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 24,
    "shared_expert_intermediate_size": 40,
}
ALTERNATING = {"layer_types": ["linear_attention", "full_attention"] * 2}
SECTIONS = {
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 700.0,
        "partial_rotary_factor": 0.5,
        "mrope_section": [3, 3, 2],
    }
}
KIMI: Settings = {
    "num_hidden_layers": 3,
    "num_key_value_heads": 4,
    "linear_attn_config": {"head_dim": 16, "num_heads": 4, "full_attn_layers": [2], "kda_layers": [1, 3]},
    "kv_lora_rank": 24,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 12,
    "num_experts": 6,
    "num_experts_per_token": 2,
    "moe_intermediate_size": 24,
    "rms_norm_eps": 1e-6,
}


def edit_tensors(change: Callable[[dict[str, torch.Tensor]], None]) -> Callable[[Path], None]:
    def edit(folder: Path) -> None:
        tensors = load_file(folder / "model.safetensors")
        change(tensors)
        save_file(tensors, folder / "model.safetensors")

    return edit


@edit_tensors
def add_next_token_layer(tensors: dict[str, torch.Tensor]) -> None:
    """Published files have one, which transformers neither loads nor saves."""
    last = max(f".layers.{n}." for n in range(9) for name in tensors if f".layers.{n}." in name)
    for name in [name for name in tensors if last in name]:
        tensors["mtp.layers.0." + name.partition(last)[2]] = tensors[name].clone()
    width = tensors["lm_head.weight"].shape[1]
    tensors["mtp.fc.weight"] = torch.ones(width, 2 * width)
    for name in ["norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"]:
        tensors[f"mtp.{name}.weight"] = torch.zeros(width)


@edit_tensors
def add_nemotrons_next_token_layers(tensors: dict[str, torch.Tensor]) -> None:
    """One with attention, and one with experts."""
    for number, mark in enumerate(["mixer.q_proj.weight", "mixer.gate.weight"]):
        layer = next(name.removesuffix(mark) for name in tensors if name.endswith(mark))
        for name in [name for name in tensors if name.startswith(layer)]:
            tensors[f"mtp.layers.{number}.{name.removeprefix(layer)}"] = -tensors[name]
    width = tensors["lm_head.weight"].shape[1]
    tensors["mtp.layers.0.eh_proj.weight"] = torch.arange(2.0 * width * width).reshape(width, -1).cos()
    for number, name in enumerate(["0.enorm", "0.hnorm", "1.final_layernorm"]):
        tensors[f"mtp.layers.{name}.weight"] = torch.full((width,), number + 1.0)


@edit_tensors
def name_as_mamba_ssm(tensors: dict[str, torch.Tensor]) -> None:
    tensors["backbone.embedding.weight"] = tensors.pop("backbone.embeddings.weight")


def respell_as_mamba_ssm(config: Settings) -> None:
    mixer = {"d_state": config["state_size"]}
    if config["model_type"] == "mamba2":
        mixer |= {"layer": "Mamba2", "headdim": config["head_dim"], "ngroups": config["n_groups"]}
    sizes = {
        "d_model": config["hidden_size"],
        "n_layer": config["num_hidden_layers"],
        "vocab_size": config["vocab_size"] - 3,
    }
    config.clear()
    config.update(sizes, ssm_cfg=mixer, pad_vocab_size_multiple=16)


def respell_lfm2(config: Settings) -> None:
    config["full_attn_idxs"] = [n for n, kind in enumerate(config["layer_types"]) if kind != "conv"]
    config["block_ff_dim"] = config.pop("intermediate_size")
    tiny.respell_as_version_4(config)


def respell_qwen3_next(config: Settings) -> None:
    config["full_attention_interval"] = config["layer_types"].index("full_attention") + 1
    tiny.respell_as_version_4(config)


def respell_nemotron(config: Settings) -> None:
    letters = {"linear_attention": "M", "full_attention": "*", "mlp": "-", "moe": "E"}
    config["hybrid_override_pattern"] = "".join(letters[kind] for kind in config.pop("layers_block_type"))
    config["time_step_limit"] = [0.0, float("inf")]


def variant(model_type: str, settings: Settings, **options: Any) -> Architecture:
    """Another form of a model that has an entry, in one spelling and not quantised."""
    return Architecture(model_type, settings, **{"wide": None, "spellings": ["v5"]} | options)


def wrapped(class_name: str, text: Settings, vision: Settings, **options: Any) -> Architecture:
    settings = {"text_config": text, "vision_config": vision}
    return variant(class_name, settings, class_name=class_name, **options)


# Random recurrent layers amplify the noise of quantisation, as does a choice among random experts.
SHALLOW = WIDE | {"num_hidden_layers": 2}
SHALLOW_QWEN = SHALLOW | {"layer_types": ["linear_attention", "full_attention"]}
SHALLOW_QWEN_MOE = SHALLOW_QWEN | {"num_experts_per_tok": 5}
SHALLOW_KIMI = SHALLOW | {
    "num_experts_per_token": 6,
    "linear_attn_config": KIMI["linear_attn_config"] | {"kda_layers": [1]},
}
PURE: Settings = {"sizes": NO_ATTENTION, "wide": {"hidden_size": 256, "num_hidden_layers": 2}}
ORIGINAL: Settings = {
    "sizes": NO_ATTENTION,
    "edit": name_as_mamba_ssm,
    "respell": respell_as_mamba_ssm,
    "spellings": ["v4"],
}
FALCON_MAMBA = UNTIED | {"layer_norm_epsilon": 1e-6, "use_conv_bias": False}
FALCON_H1 = MIXER | MULTIPLIERS | THETA
NORMED = {"mamba_rms_norm": True, "mamba_norm_before_gate": False}
ROPE = {"position_embedding_type": "rope"}
BAMBA = MIXER | THETA | {"num_hidden_layers": 3, "attn_layer_indices": [1]}
LFM2 = {"num_hidden_layers": 4, "full_attn_idxs": [1, 3], "conv_L_cache": 4, "block_multiple_of": 32}
QWEN_VISION = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_heads": 2,
    "out_hidden_size": 64,
    "patch_size": 4,
    "num_position_embeddings": 16,
}
SIGLIP = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "patch_size": 4,
    "num_patches": 16,
}

TABLE = {
    "mamba": Architecture("mamba", {"conv_kernel": 3}, **PURE),
    "mamba-original": variant("mamba", {"state_size": 8}, **ORIGINAL),
    "falcon-mamba": Architecture("falcon_mamba", FALCON_MAMBA, **PURE),
    "falcon-mamba-epsilon": variant("falcon_mamba", UNTIED | {"mixer_rms_eps": 0.3}, sizes=NO_ATTENTION),
    "mamba2": Architecture(
        "mamba2", MAMBA2, sizes=NO_ATTENTION, wide={"hidden_size": 256, "num_heads": 32, "n_groups": 1}
    ),
    "mamba2-original": variant("mamba2", MAMBA2 | TIED, **ORIGINAL),
    "jamba": Architecture(
        "jamba",
        JAMBA | {"num_experts": 4, "expert_layer_offset": 0},
        wide=SHALLOW | {"num_experts_per_tok": 4},
        vocabulary=vocabularies.llama2,
    ),
    "jamba-dense": variant(
        "jamba", JAMBA | TIED | {"num_experts": 1, "num_experts_per_tok": 1, "attn_layer_period": 8}
    ),
    "falcon-h1": Architecture("falcon_h1", FALCON_H1 | NORMED | {"mamba_d_ssm": 96, "head_dim": 24}),
    "falcon-h1-tied": variant("falcon_h1", FALCON_H1 | TIED | {"mamba_d_ssm": None}),
    "granitemoehybrid": Architecture("granitemoehybrid", GRANITE),
    "granitemoehybrid-rope": variant(
        "granitemoehybrid", GRANITE | ROPE | {"attention_bias": True}, save_options=FUSED
    ),
    "granitemoehybrid-dense": variant("granitemoehybrid", GRANITE | NO_EXPERTS | TIED),
    "granitemoehybrid-attention": variant("granitemoehybrid", GRANITE | NO_MAMBA | ROPE),
    "granitemoehybrid-plain": variant("granitemoehybrid", GRANITE | NO_MAMBA | NO_EXPERTS),
    "bamba": Architecture("bamba", BAMBA | {"attention_bias": True, "mlp_bias": True}),
    "nemotron-h": Architecture(
        "nemotron_h",
        NEMOTRON | {"hybrid_override_pattern": "M*-M", "mlp_bias": True},
        respell=respell_nemotron,
    ),
    "nemotron-h-moe": Architecture(
        "nemotron_h",
        NEMOTRON_EXPERTS | {"n_group": 3, "topk_group": 2},
        respell=respell_nemotron,
        edit=add_nemotrons_next_token_layers,
    ),
    "nemotron-h-moe-latent": variant(
        "nemotron_h", NEMOTRON_EXPERTS | {"moe_latent_size": 32}, save_options=FUSED
    ),
    "lfm2": Architecture("lfm2", LFM2 | {"block_ffn_dim_multiplier": 1.3}, respell=respell_lfm2),
    "lfm2-vl": wrapped("Lfm2VlForConditionalGeneration", LFM2, SIGLIP),
    "lfm2-moe": Architecture("lfm2_moe", LFM2_EXPERTS),
    "lfm2-moe-unbiased": variant(
        "lfm2_moe",
        LFM2_EXPERTS | UNTIED | {"use_expert_bias": False, "num_dense_layers": 0},
        save_options=FUSED,
    ),
    "qwen3-next": Architecture(
        "qwen3_next", DELTA_NET | QWEN_EXPERTS, DELTA, wide=SHALLOW_QWEN_MOE, edit=add_next_token_layer
    ),
    "qwen3-next-tied": variant(
        "qwen3_next",
        DELTA_NET | QWEN_EXPERTS | ALTERNATING | TIED,
        tolerance=DELTA,
        respell=respell_qwen3_next,
        spellings=["v4"],
        save_options=FUSED,
    ),
    "qwen3-next-uneven": variant(
        "qwen3_next",
        DELTA_NET | QWEN_EXPERTS | {"layer_types": ["full_attention", "linear_attention"] * 2},
        tolerance=DELTA,
    ),
    "qwen3-5": Architecture(
        "qwen3_5_text",
        DELTA_NET | ALTERNATING | SECTIONS,
        DELTA,
        wide=SHALLOW_QWEN,
        class_name="Qwen3_5ForCausalLM",
        edit=add_next_token_layer,
    ),
    "qwen3-5-moe": Architecture(
        "qwen3_5_moe_text",
        DELTA_NET | QWEN_EXPERTS | SECTIONS,
        DELTA,
        wide=SHALLOW_QWEN_MOE,
        class_name="Qwen3_5MoeForCausalLM",
        edit=add_next_token_layer,
    ),
    "qwen3-5-moe-vision": wrapped(
        "Qwen3_5MoeForConditionalGeneration",
        DELTA_NET | QWEN_EXPERTS | SECTIONS,
        QWEN_VISION,
        tolerance=DELTA,
        save_options=FUSED,
    ),
    "kimi-linear": Architecture("kimi_linear", KIMI, DELTA, wide=SHALLOW_KIMI),
    "kimi-linear-fused": variant("kimi_linear", KIMI | TIED, tolerance=DELTA, save_options=FUSED),
}


@pytest.mark.parametrize("name", TABLE)
def test_architecture(name: str, tmp_path: Path) -> None:
    TABLE[name].check(tmp_path)


@pytest.mark.parametrize("name", quantised(TABLE))
def test_quantised(name: str, tmp_path: Path) -> None:
    """The mix is llama-quantize's, whose file has a way back too, though it drops leading axes of one."""
    TABLE[name].check_quantised(tmp_path)
    whole, theirs = convert(tmp_path / "wide", tmp_path / "f32.gguf"), tmp_path / "theirs.gguf"
    llama_program("llama-quantize", whole, theirs, "q4_k_m", 1)
    assert types_and_bytes(tmp_path / "wide.gguf") == types_and_bytes(theirs)
    assert shapes(convert(theirs, tmp_path / "back", "--dtype", "f32")) == shapes(
        convert(whole, tmp_path / "whole")
    )


def types_and_bytes(file: Path) -> dict[str, tuple[str, int]]:
    return {name: (kind, content) for name, (kind, _, content) in gguf_tensors(file).items()}


def shapes(folder: Path) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in folder_tensors(folder).items()}


@pytest.mark.parametrize(
    ("name", "settings", "words"),
    [
        ("mamba", {"expand": 3}, "twice as wide"),
        ("mamba", {"use_bias": True}, "no biases on the projections"),
        ("falcon-h1", {"mamba_norm_before_gate": True}, "gate before the norm"),
        ("nemotron-h-moe", {"hybrid_override_pattern": "ME-*"}, "ME-*"),
        ("nemotron-h", {"mamba_hidden_act": "relu"}, "the config has relu"),
        ("nemotron-h", {"hybrid_override_pattern": "M-M-"}, "only one kind"),
        ("lfm2", {"full_attn_idxs": [0, 1, 2, 3]}, "only one kind"),
        ("lfm2", {"conv_bias": True}, "conv_bias"),
        ("lfm2", {"architectures": ["Lfm2BidirectionalModel"]}, "both directions"),
        ("lfm2-moe", {"routed_scaling_factor": 2.0}, "routed_scaling_factor"),
        ("qwen3-next", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("qwen3-next", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("qwen3-5", {"linear_value_head_dim": 8}, "keys and values of one size"),
        ("qwen3-5", {"layer_types": ["linear_attention"] * 4}, "only one kind"),
        ("kimi-linear", {"q_lora_rank": 20}, "q_lora_rank"),
    ],
)
def test_what_llama_cpp_would_get_wrong_is_refused(
    name: str, settings: Settings, words: str, tmp_path: Path
) -> None:
    folder = tmp_path / "model"
    TABLE[name].save(folder, settings)
    write_json(folder / "config.json", read_json(folder / "config.json") | settings)
    assert words in refusal(folder, tmp_path / "model.gguf")


def test_only_a_real_limit_on_the_time_step_is_inexact(tmp_path: Path) -> None:
    folder = tmp_path / "model"
    TABLE["mamba2"].save(folder, {"time_step_limit": [0.0, 0.5]})
    assert "time_step_limit" in flaw(folder, tmp_path / "limited.gguf")
    write_json(
        folder / "config.json", read_json(folder / "config.json") | {"time_step_limit": [0.0, float("inf")]}
    )
    assert "time_step_limit" not in tensorferry("convert", folder, tmp_path / "model.gguf", "--json")


def test_added_biases_are_reported(tmp_path: Path) -> None:
    TABLE["falcon-mamba"].save(tmp_path / "model")
    assert "biases of zero" in tensorferry("convert", tmp_path / "model", tmp_path / "model.gguf", "--json")


def test_way_back_refuses_rotation_that_bamba_lacks(tmp_path: Path) -> None:
    rope = THETA["rope_parameters"] | {"partial_rotary_factor": 1.0}
    variant("bamba", BAMBA | {"rope_parameters": rope}, refused="rotates 16 values").check(tmp_path)


def as_another_tools(file: Path) -> Path:
    """Hides the key that says which kind of model the file was."""
    file.write_bytes(file.read_bytes().replace(b"transformers.model_type", b"transformers.unused_key"))
    assert "transformers.model_type" not in gguf.GGUFReader(file).fields
    return file


@pytest.mark.parametrize(
    "name",
    [
        "mamba",
        "falcon-mamba",
        "bamba",
        "granitemoehybrid",
        "granitemoehybrid-attention",
        "granitemoehybrid-plain",
    ],
)
def test_models_of_one_architecture_are_told_apart(name: str, tmp_path: Path) -> None:
    TABLE[name].save(tmp_path / "model")
    file = as_another_tools(convert(tmp_path / "model", tmp_path / "model.gguf"))
    config = read_json(convert(file, tmp_path / "back") / "config.json")
    assert config["model_type"] == TABLE[name].model_type

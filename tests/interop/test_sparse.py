"""Decoders whose attention differs by layer, or looks at only some tokens. Most have experts."""

from pathlib import Path

from typing import Any

import pytest
import torch
import transformers
from dataclasses import dataclass
from tiny import VISION_SIZES, respell_as_version_4
from test_text_halves import QWEN_TOWER
from architectures import SIZES, WIDE, Architecture, Settings, quantised
from layouts import OnlyAConfig, OnlyWrapped
from test_dense import FULL, GRANITE_SCALES, YARN, LLAMA3, SLIDING, TIED, UNTIED, rope, variant, wrapped
from test_experts import (
    GROUPS,
    LATENT,
    NARROW,
    ROUTED,
    THREE,
    WIDE_EXPERTS,
    WIDE_LATENT,
    fused,
    latent,
    mixture,
    yarn,
)

AS_SAVED = ["v5", "sparse"]
TWO_DENSE = {"mlp_layer_types": ["dense", "dense", "sparse", "sparse"], "num_hidden_layers": 4}
WITHOUT_MLP = {key: value for key, value in SIZES.items() if key != "intermediate_size"}
WIDE_WITHOUT_MLP = {"hidden_size": 256, "moe_intermediate_size": 256}
UNEVEN = {
    "num_hidden_layers": 4,
    "sliding_window": 12,
    "layer_types": [FULL, SLIDING, SLIDING, FULL],
    "head_dim": 32,
}


def two_ropes(full: Settings, **local: float) -> Settings:
    sliding = {"rope_type": "default", "rope_theta": 300.0} | local
    return full | {"rope_parameters": {FULL: full["rope_parameters"], SLIDING: sliding}}


def half(kind: str = "default", **settings: float) -> Settings:
    return rope(kind, partial_rotary_factor=0.5, **settings)


@dataclass
class WithoutBuffers(Architecture):
    """transformers saves some constants, and computes them where they are missing."""

    def load(self, back: Path) -> Any:
        model, report = transformers.AutoModelForCausalLM.from_pretrained(back, output_loading_info=True)
        assert report.pop("missing_keys") <= dict(model.named_buffers()).keys()
        assert not any(report.values()), report
        return model


def clear_padding(model: Any) -> None:
    """transformers does so whenever it loads a Youtu."""
    model.model.embed_tokens.weight[model.config.pad_token_id] = 0


def hash_tokens(model: Any) -> None:
    table = model.model.layers[0].mlp.gate.tid2eid
    order = torch.rand(len(table), 12, generator=torch.Generator().manual_seed(0)).argsort()
    table.copy_(order[:, : table.shape[1]])


def v4_as_published(config: Settings) -> None:
    scaling = config.pop("rope_parameters")["compress"]
    config["rope_scaling"] = {"type": "yarn"} | {key: scaling[key] for key in ["factor", "original_max_position_embeddings"]}
    config |= {"compress_ratios": [0, 4, 128, 0], "num_hash_layers": 1, "qk_rope_head_dim": 16}
    for key in ["layer_types", "mlp_layer_types", "compress_rates", "partial_rotary_factor"]:
        del config[key]


def m3_as_published(config: Settings) -> None:
    text = config["text_config"]
    text["sparse_attention_config"] = {
        "sparse_attention_freq": [int(kind != FULL) for kind in text.pop("layer_types")],
        "sparse_num_index_heads": text.pop("index_n_heads"),
        "sparse_index_dim": text.pop("index_head_dim"),
    }
    text["moe_layer_freq"] = [int(kind == "sparse") for kind in text.pop("mlp_layer_types")]
    text["hidden_act"] = "swigluoai"
    respell_as_version_4(config)


def mimo_as_published(config: Settings) -> None:
    ropes = config.pop("rope_parameters")
    config |= {"rope_theta": ropes[FULL]["rope_theta"], "swa_rope_theta": ropes[SLIDING]["rope_theta"]}
    config["partial_rotary_factor"] = ropes[FULL]["partial_rotary_factor"]
    config["hybrid_layer_pattern"] = [int(kind == SLIDING) for kind in config.pop("layer_types")]
    config["moe_layer_freq"] = [int(kind == "sparse") for kind in config.pop("mlp_layer_types")]
    config["layernorm_epsilon"] = config.pop("rms_norm_eps")
    config["sliding_window"] = config["sliding_window_size"] = config["sliding_window"] - 1


def step_as_published(config: Settings) -> None:
    text = config["text_config"]
    ropes = text.pop("rope_parameters")
    text["rope_theta"] = [ropes[kind]["rope_theta"] for kind in text["layer_types"]]
    text["partial_rotary_factors"] = [ropes[kind].get("partial_rotary_factor", 1.0) for kind in text["layer_types"]]
    text["rope_scaling"] = {key: x for key, x in ropes[FULL].items() if key not in ["rope_theta", "partial_rotary_factor"]}
    text["moe_layers_enum"] = ",".join(str(n) for n, kind in enumerate(text.pop("mlp_layer_types")) if kind == "sparse")
    text["attention_other_setting"] = {"num_attention_heads": text.pop("num_sliding_attention_heads")}
    names = {"num_key_value_heads": "num_attention_groups", "n_routed_experts": "moe_num_experts"}
    for new, old in (names | {"num_experts_per_tok": "moe_top_k"}).items():
        text[old] = text.pop(new)
    del text["per_layer_config"]


# With few heads, relu would give many tokens the same score of 0.
INDEXER = {"index_head_dim": 64, "index_n_heads": 24, "index_topk": 16}
DEEPSEEK_V32 = latent("deepseek_v32", yarn(1.0) | GROUPS | INDEXER | {"first_k_dense_replace": 1})
MISTRAL4_ROPE = rope(
    "yarn", factor=8.0, original_max_position_embeddings=16, mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.3
)
MISTRAL4 = Architecture(
    "mistral4",
    ROUTED | LATENT | MISTRAL4_ROPE,
    wide=WIDE_EXPERTS | WIDE_LATENT,
    class_name="Mistral4ForCausalLM",
)
LAGUNA_ROPE = half("yarn", factor=4.0, original_max_position_embeddings=32, beta_fast=4.0, attention_factor=1.0)
LAGUNA = mixture(
    "laguna",
    NARROW
    | UNEVEN
    | two_ropes(LAGUNA_ROPE)
    | {"num_experts": 6, "shared_expert_intermediate_size": 72, "moe_routed_scaling_factor": 1.5}
    | {"num_attention_heads_per_layer": [4, 6, 6, 4]},
    spellings=AS_SAVED,
)
MIMO = mixture(
    "mimo_v2_flash",
    ROUTED | UNEVEN | two_ropes(half(), partial_rotary_factor=0.5) | {"v_head_dim": 24, "num_key_value_heads": 1},
    respell=mimo_as_published,
)
HY3 = mixture("hy_v3", NARROW | {"num_experts": 6, "num_hidden_layers": 3, "head_dim": 32})
COHERE = Architecture(
    "cohere2_moe",
    THREE | {"num_experts": 6, "num_hidden_layers": 6, "sliding_window": 12, "head_dim": 32, "logit_scale": 0.5},
    spellings=AS_SAVED,
)
LFM3 = Architecture("lfm3", {"num_hidden_layers": 5, "sliding_window": 12, "head_dim": 32}, spellings=AS_SAVED)
M3_TEXT = (
    THREE
    | half()
    | {"num_hidden_layers": 3, "head_dim": 32, "num_local_experts": 6, "intermediate_size": 40}
    | {"dense_intermediate_size": 96, "shared_intermediate_size": 80, "index_n_heads": 2, "index_head_dim": 32}
    | {"mlp_layer_types": ["dense", "sparse", "sparse"], "layer_types": [FULL, *["indexed_attention"] * 2]}
)
M3 = Architecture(
    "minimax_m3_vl_text",
    M3_TEXT,
    class_name="MiniMaxM3VLForCausalLM",
    wide=WIDE | {"shared_intermediate_size": 256},
)
STEP_TEXT = (
    ROUTED
    | UNEVEN
    | two_ropes(LLAMA3 | {"rope_parameters": LLAMA3["rope_parameters"] | {"partial_rotary_factor": 0.5}})
    | {"num_sliding_attention_heads": 6, "share_expert_dim": 72, "moe_router_scaling_factor": 1.5}
    | {"query_pre_attn_scalar": 20}
    | {"mlp_layer_types": ["dense", *["sparse"] * 3]}
    | {"swiglu_limits": [0, 0, 0.5, 1.0], "swiglu_limits_shared": [1.0, 0, 0, 0.5]}
)
STEP_TOWER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 56}
STEP = OnlyWrapped(
    "step3p7",
    {"text_config": STEP_TEXT, "vision_config": STEP_TOWER},
    class_name="Step3p7ForConditionalGeneration",
    wide=WIDE_EXPERTS,
    respell=step_as_published,
)
V4_TYPES = [SLIDING, "compressed_sparse_attention", "heavily_compressed_attention"]
DEEPSEEK_V4 = Architecture(
    "deepseek_v4",
    ROUTED
    | INDEXER
    | {"num_key_value_heads": 1, "head_dim": 32, "partial_rotary_factor": 0.5, "q_lora_rank": 48}
    | {"o_groups": 2, "o_lora_rank": 24, "sliding_window": 12, "swiglu_limit": 1.0, "max_position_embeddings": 256}
    | {"layer_types": V4_TYPES, "mlp_layer_types": ["hash_moe", "moe", "moe"]}
    | {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}},
    sizes=WITHOUT_MLP,
    wide=WIDE_WITHOUT_MLP,
    length=140,
    prepare=hash_tokens,
    respell=v4_as_published,
)
GLM5_TEXT = (
    ROUTED
    | LATENT
    | INDEXER
    | {"qk_rope_head_dim": 0, "num_hidden_layers": 4, "index_kpool": 4, "swiglu_limit": 1.0}
    | TWO_DENSE
    | {"linear_head_dim": 16, "linear_num_heads": 4}
)
GLM5_NEXT = OnlyWrapped(
    "glm5_next",
    {"text_config": GLM5_TEXT, "vision_config": QWEN_TOWER},
    class_name="Glm5NextForConditionalGeneration",
    wide=WIDE_EXPERTS | WIDE_LATENT,
    spellings=AS_SAVED,
)
HY4 = latent("hy_v4", TWO_DENSE | INDEXER | {"swiglu_limit": 1.0})
SHARED = NARROW | UNEVEN | {"num_experts": 6, "shared_expert_intermediate_size": 80}
MELLUM = mixture("mellum", NARROW | UNEVEN | two_ropes(YARN) | {"num_experts": 6}, spellings=AS_SAVED)
GRANITE_SWA = Architecture("granite_swa", UNEVEN | GRANITE_SCALES | {"head_dim": 16})
GLIMMER = {"num_hidden_layers": 5, "sliding_window": 12, "head_dim": 32, "final_logit_softcapping": 0.5}
LARGE4 = (
    ROUTED
    | {key: value for key, value in LATENT.items() if key != "q_lora_rank"}
    | INDEXER
    | {"num_hidden_layers": 4, "no_rope_layers": [1, 0, 1, 1], "kv_source_layers": [0, 1, 0, 3]}
    | TWO_DENSE
    | {"indexer_types": ["full", "full", "shared", "full"], "final_logit_softcapping": 3.0}
)
SPARK = GLIMMER | NARROW | {"num_local_experts": 6, "moe_hidden_size": 48, "residual_gate_temperature": 0.5}
SPARK_AUDIO = {"hidden_sizes": [8] * 4, "depths": [1] * 4, "out_hidden_size": 64}
INKLING = (
    NARROW
    | {"unpadded_vocab_size": 500, "num_hidden_layers": 4, "layer_types": ["hybrid_sliding", "hybrid"] * 2}
    | {"head_dim": 32, "swa_head_dim": 16, "swa_num_attention_heads": 6, "swa_num_key_value_heads": 3}
    | {"sliding_window_size": 12, "d_rel": 8, "rel_extent": 20, "log_scaling_n_floor": 16, "n_routed_experts": 6}
    | {"n_layers_per_attn_res_block": 2, "route_scale": 2.0, "final_logit_softcapping": 3.0}
    | {"qk_l2_clip_threshold": 4.0, "rel_l2_clip_threshold": 2.0, "mlp_gate_softcap": 1.0, "mlp_up_softcap": 2.0}
)
LOOP = {"loop_layer_index_start": 2, "loop_layer_index_end": 4, "loop_num_passes": 2, "loop_gate_rank": 8}
DOTS3 = (
    INDEXER
    | TWO_DENSE
    | {"layer_types": [FULL, SLIDING, FULL, SLIDING], "sliding_window": 12, "head_dim": 40, "swa_head_dim": 48}
    | {"swa_num_attention_heads": 2, "swa_num_key_value_heads": 2, "swa_q_lora_rank": 48, "swa_kv_lora_rank": 64}
    | {"swa_qk_nope_head_dim": 32, "swa_v_head_dim": 24, "shared_experts_intermediate_size": 40}
)
QWEN4 = (
    NARROW
    | rope(partial_rotary_factor=0.5, mrope_section=[3, 3, 2], mrope_interleaved=True)
    | {"num_hidden_layers": 4, "head_dim": 32, "num_experts": 6, "shared_expert_intermediate_size": 72}
    | {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
    | {"indexer_n_heads": 24, "indexer_kv_heads": 1, "indexer_head_dim": 64, "indexer_budget": 16}
    | {"indexer_compress_ratio": 4, "hc_lowrank": 24, "output_gate_type": "sigmoid", "seed": 7}
    | {"ple_layer_ids": [2], "heads_per_ngram": 2, "ngram_vocab_size_base": 100, "split_ngram_parts": 4}
)

SPARSE = {
    "dots3-note": Architecture(
        "dots3_note_text",
        ROUTED | LATENT | DOTS3,
        class_name="Dots3NoteForCausalLM",
        wide=WIDE_EXPERTS | {"shared_experts_intermediate_size": 256},
        spellings=AS_SAVED,
    ),
    "inkling2": Architecture(
        "inkling2_text", INKLING, sizes=WITHOUT_MLP, wide=WIDE_WITHOUT_MLP, class_name="Inkling2ForCausalLM", spellings=AS_SAVED
    ),
    "inkling2-loop": Architecture(
        "inkling2_loop_text", INKLING | LOOP, sizes=WITHOUT_MLP, wide=WIDE_WITHOUT_MLP, class_name="Inkling2LoopForCausalLM", spellings=AS_SAVED
    ),
    "muse-spark": OnlyWrapped(
        "muse_spark",
        {"text_config": SPARK, "audio_config": SPARK_AUDIO, "vision_config": VISION_SIZES, "projector_hidden_size": 16, "out_hidden_size": 64},
        class_name="MuseSparkForConditionalGeneration",
        spellings=AS_SAVED,
    ),
    "qwen4-exp": WithoutBuffers(
        "qwen4_exp_text", QWEN4, sizes=WITHOUT_MLP, wide=WIDE_WITHOUT_MLP, class_name="Qwen4ExpForCausalLM"
    ),
    "bailing-hybrid": latent(
        "bailing_hybrid",
        GROUPS | {"num_experts": 12, "head_dim": 16, "layer_group_size": 3, "expert_swiglu_limit_list": [0, 0, 1]},
    ),
    "hrm-text": Architecture(
        "hrm_text", {"head_dim": 32, "prefix_lm": False, "L_cycles": 2, "num_key_value_heads": 4, "embedding_scale": 3.0}
    ),
    "minimax": WithoutBuffers(
        "minimax",
        THREE | {f"{block}_alpha_factor": 1.5 for block in ["full_attn", "linear_attn", "mlp"]} | {"num_hidden_layers": 3},
    ),
    "mistral-large4": OnlyWrapped(
        "mistral_large4",
        {"text_config": LARGE4, "vision_config": VISION_SIZES | {"head_dim": 8}},
        class_name="MistralLarge4ForConditionalGeneration",
        wide=WIDE_EXPERTS | {"kv_lora_rank": 256},
    ),
    "muse-glimmer": OnlyWrapped(
        "muse_glimmer",
        {"text_config": GLIMMER, "vision_config": VISION_SIZES, "projector_hidden_size": 16, "out_hidden_size": 64},
        class_name="MuseGlimmerForConditionalGeneration",
        spellings=AS_SAVED,
    ),
    "beam": mixture(
        "beam",
        NARROW | UNEVEN | GROUPS | TWO_DENSE | {"num_experts": 12, "final_logit_softcapping": 3.0},
        spellings=AS_SAVED,
    ),
    "flint": mixture("flint", SHARED | rope()),
    "granite-swa": GRANITE_SWA,
    "granite-swa-unrotated": variant(GRANITE_SWA, {"layer_rope_theta": [0, 300.0, 300.0, 0]}, offline=False),
    "granitemoe-swa": Architecture("granitemoe_swa", GRANITE_SWA.settings | THREE | {"shared_intermediate_size": 72}),
    "kolibri1": Architecture("kolibri1", SHARED | rope(), sizes=WITHOUT_MLP, wide=WIDE_WITHOUT_MLP),
    "mellum": MELLUM,
    "deepseek-v4": DEEPSEEK_V4,
    "glm5-next": GLM5_NEXT,
    "hy-v4": HY4,
    "cohere2-moe": COHERE,
    "cohere2-moe-fused": fused(
        COHERE,
        UNTIED
        | {"expert_selection_fn": "sigmoid", "rms_norm_eps": 1e-3, "num_shared_experts": 2}
        | {"first_k_dense_replace": 1, "prefix_dense_intermediate_size": 80},
    ),
    "cohere2-moe-sum": variant(
        COHERE, {"num_shared_experts": 1, "shared_expert_combination_strategy": "sum"}, offline=False
    ),
    "deepseek-v32": DEEPSEEK_V32,
    "exaone": OnlyAConfig("exaone", LLAMA3),
    "hy-v3": HY3,
    "hy-v3-fused": fused(HY3, TIED | TWO_DENSE | {"num_shared_experts": 2}),
    "internlm3": OnlyAConfig("internlm3", {"head_dim": 32}, wide=None),
    "laguna": LAGUNA,
    "laguna-fused": fused(LAGUNA, TIED | TWO_DENSE | {"gating": "per-element", "layer_types": [FULL] * 4}),
    "lfm3": LFM3,
    "mimo-v2-flash": MIMO,
    "mimo-v2-flash-fused": fused(MIMO, TWO_DENSE | TIED | GROUPS),
    "minimax-m3": M3,
    "minimax-m3-vl": wrapped(
        "MiniMaxM3SparseForConditionalGeneration", M3_TEXT, VISION_SIZES | {"hidden_size": 24}, wide=None, respell=m3_as_published
    ),
    "mistral4": MISTRAL4,
    "sarvam-moe": OnlyAConfig("sarvam_moe", ROUTED | {"head_dim": 16}, wide=None),
    "step3p7": STEP,
    "youtu": Architecture("youtu", LATENT, wide=WIDE | WIDE_LATENT, prepare=clear_padding),
}


@pytest.mark.parametrize("name", SPARSE)
def test_architecture(name: str, tmp_path: Path) -> None:
    SPARSE[name].check(tmp_path)


@pytest.mark.parametrize("name", quantised(SPARSE))
def test_quantised(name: str, tmp_path: Path) -> None:
    SPARSE[name].check_quantised(tmp_path)

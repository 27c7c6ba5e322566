"""Decoders whose layers differ in their window, rope or heads, and others with plain attention."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest
import transformers
from architectures import LOGITS, SIZES, Architecture, Outputs, Settings, flaw, quantised, refusal
from harness import read_json, write_json
from layouts import OnlyAConfig, OnlyWrapped, saved_with, without_choices
from test_dense import FULL, GRANITE_SCALES, LLAMA3, SLIDING, TIED, UNTIED, YARN, rope, variant
from test_experts import (
    GROUPS,
    NARROW,
    ROUTED,
    THREE,
    WIDE_EXPERTS,
    fused,
    mixture,
)
from tiny import VISION_SIZES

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


@dataclass
class WithoutImageCoder(Architecture):
    def load(self, back: Path) -> Any:
        others = {key: self.settings[key] for key in ["vq_config", "vocabulary_map"]}
        write_json(back / "config.json", read_json(back / "config.json") | others)
        model, report = transformers.ChameleonForConditionalGeneration.from_pretrained(
            back, output_loading_info=True
        )
        assert all(".vqmodel." in key for key in report.pop("missing_keys")) and not any(report.values())
        return model


@dataclass
class WithAudio(OnlyWrapped):
    """Its audio tower must be as wide as the language model."""

    def all_settings(self, extra: Settings) -> Settings:
        settings = super().all_settings(extra)
        width = {"out_hidden_size": settings["text_config"]["hidden_size"]}
        return settings | {"audio_config": settings["audio_config"] | width}


def two_ropes(full: Settings, **local: float) -> Settings:
    sliding = {"rope_type": "default", "rope_theta": 300.0} | local
    return full | {"rope_parameters": {FULL: full["rope_parameters"], SLIDING: sliding}}


def half(kind: str = "default", **settings: float) -> Settings:
    return rope(kind, partial_rotary_factor=0.5, **settings)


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
    text["partial_rotary_factors"] = [
        ropes[kind].get("partial_rotary_factor", 1.0) for kind in text["layer_types"]
    ]
    text["rope_scaling"] = {
        key: x for key, x in ropes[FULL].items() if key not in ["rope_theta", "partial_rotary_factor"]
    }
    text["moe_layers_enum"] = ",".join(
        str(n) for n, kind in enumerate(text.pop("mlp_layer_types")) if kind == "sparse"
    )
    text["attention_other_setting"] = {"num_attention_heads": text.pop("num_sliding_attention_heads")}
    names = {"num_key_value_heads": "num_attention_groups", "n_routed_experts": "moe_num_experts"}
    for new, old in (names | {"num_experts_per_tok": "moe_top_k"}).items():
        text[old] = text.pop(new)
    del text["per_layer_config"]


LAGUNA_ROPE = half(
    "yarn", factor=4.0, original_max_position_embeddings=32, beta_fast=4.0, attention_factor=1.0
)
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
    ROUTED
    | UNEVEN
    | two_ropes(half(), partial_rotary_factor=0.5)
    | {"v_head_dim": 24, "num_key_value_heads": 1},
    respell=mimo_as_published,
)
HY3 = mixture("hy_v3", NARROW | {"num_experts": 6, "num_hidden_layers": 3, "head_dim": 32})
COHERE = Architecture(
    "cohere2_moe",
    THREE
    | {"num_experts": 6, "num_hidden_layers": 6, "sliding_window": 12, "head_dim": 32, "logit_scale": 0.5},
    spellings=AS_SAVED,
)
LFM3 = Architecture(
    "lfm3", {"num_hidden_layers": 5, "sliding_window": 12, "head_dim": 32}, spellings=AS_SAVED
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
SHARED = NARROW | UNEVEN | {"num_experts": 6, "shared_expert_intermediate_size": 80}
MELLUM = mixture("mellum", NARROW | UNEVEN | two_ropes(YARN) | {"num_experts": 6}, spellings=AS_SAVED)
GRANITE_SWA = Architecture("granite_swa", UNEVEN | GRANITE_SCALES | {"head_dim": 16})
GLIMMER = {
    "num_hidden_layers": 5,
    "sliding_window": 12,
    "head_dim": 32,
    "final_logit_softcapping": 0.5,
    "qk_scale_factor": 1.5,
}
SPARK = GLIMMER | NARROW | {"num_local_experts": 6, "moe_hidden_size": 48, "residual_gate_temperature": 0.5}
INKLING = (
    NARROW
    | {"unpadded_vocab_size": 500, "num_hidden_layers": 4, "layer_types": ["hybrid_sliding", "hybrid"] * 2}
    | {"head_dim": 32, "swa_head_dim": 16, "swa_num_attention_heads": 6, "swa_num_key_value_heads": 3}
    | {
        "sliding_window_size": 12,
        "d_rel": 8,
        "rel_extent": 20,
        "log_scaling_n_floor": 16,
        "n_routed_experts": 6,
    }
    | {"n_layers_per_attn_res_block": 2, "route_scale": 2.0, "final_logit_softcapping": 3.0}
    | {
        "qk_l2_clip_threshold": 4.0,
        "rel_l2_clip_threshold": 2.0,
        "mlp_gate_softcap": 1.0,
        "mlp_up_softcap": 2.0,
    }
)
LOOP = {"loop_layer_index_start": 2, "loop_layer_index_end": 4, "loop_num_passes": 2, "loop_gate_rank": 8}

# llama.cpp rules out the tokens below this, which in the published model are images'.
FIRST_TEXT_TOKEN = 8196
TEXT_LOGITS = Outputs(
    lambda file, tokens: LOGITS.of_llama_cpp(file, tokens)[:, FIRST_TEXT_TOKEN:],
    lambda model, tokens: LOGITS.of_transformers(model, tokens)[:, FIRST_TEXT_TOKEN:],
)
IMAGE_CODER = {
    "embed_dim": 8,
    "num_embeddings": 8,
    "latent_channels": 8,
    "base_channels": 32,
    "channel_multiplier": [1],
}

TABLE = {
    "chameleon": WithoutImageCoder(
        "chameleon",
        {"vocab_size": 8300, "vq_config": IMAGE_CODER, "vocabulary_map": {"<image>": 4}},
        class_name="ChameleonForConditionalGeneration",
        outputs=TEXT_LOGITS,
    ),
    "beam": mixture(
        "beam",
        NARROW | UNEVEN | GROUPS | TWO_DENSE | {"num_experts": 12, "final_logit_softcapping": 3.0},
        spellings=AS_SAVED,
    ),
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
    "exaone": OnlyAConfig("exaone", LLAMA3),
    "flint": mixture("flint", SHARED | rope()),
    "granite-swa": GRANITE_SWA,
    "granite-swa-unrotated": variant(GRANITE_SWA, {"layer_rope_theta": [0, 300.0, 300.0, 0]}, offline=False),
    "granitemoe-swa": Architecture(
        "granitemoe_swa", GRANITE_SWA.settings | THREE | {"shared_intermediate_size": 72}
    ),
    "hrm-text": Architecture(
        "hrm_text",
        {"head_dim": 32, "prefix_lm": False, "L_cycles": 2, "num_key_value_heads": 4, "embedding_scale": 3.0},
    ),
    "hy-v3": HY3,
    "hy-v3-fused": fused(HY3, TIED | TWO_DENSE | {"num_shared_experts": 2}),
    "inkling2": Architecture(
        "inkling2_text",
        INKLING,
        sizes=WITHOUT_MLP,
        wide=WIDE_WITHOUT_MLP,
        class_name="Inkling2ForCausalLM",
        spellings=AS_SAVED,
    ),
    "inkling2-loop": Architecture(
        "inkling2_loop_text",
        INKLING | LOOP,
        sizes=WITHOUT_MLP,
        wide=WIDE_WITHOUT_MLP,
        class_name="Inkling2LoopForCausalLM",
        spellings=AS_SAVED,
    ),
    "internlm3": OnlyAConfig("internlm3", {"head_dim": 32}, wide=None),
    "kolibri1": Architecture("kolibri1", SHARED | rope(), sizes=WITHOUT_MLP, wide=WIDE_WITHOUT_MLP),
    "laguna": LAGUNA,
    "laguna-fused": fused(LAGUNA, TIED | TWO_DENSE | {"gating": "per-element", "layer_types": [FULL] * 4}),
    "lfm3": LFM3,
    "mellum": MELLUM,
    "mimo-v2-flash": MIMO,
    "mimo-v2-flash-fused": fused(MIMO, TWO_DENSE | TIED | GROUPS),
    "muse-glimmer": OnlyWrapped(
        "muse_glimmer",
        {
            "text_config": GLIMMER,
            "vision_config": VISION_SIZES,
            "projector_hidden_size": 16,
            "out_hidden_size": 64,
        },
        class_name="MuseGlimmerForConditionalGeneration",
        spellings=AS_SAVED,
    ),
    "muse-spark": WithAudio(
        "muse_spark",
        {
            "text_config": SPARK,
            "audio_config": {"hidden_sizes": [8] * 4, "depths": [1] * 4, "out_hidden_size": 64},
            "vision_config": VISION_SIZES,
            "projector_hidden_size": 16,
            "out_hidden_size": 64,
        },
        class_name="MuseSparkForConditionalGeneration",
        spellings=AS_SAVED,
    ),
    "sarvam-moe": OnlyAConfig("sarvam_moe", ROUTED | {"head_dim": 16}, wide=None),
    "step3p7": STEP,
}


@pytest.mark.parametrize("name", TABLE)
def test_architecture(name: str, tmp_path: Path) -> None:
    TABLE[name].check(tmp_path)


@pytest.mark.parametrize("name", quantised(TABLE))
def test_quantised(name: str, tmp_path: Path) -> None:
    without_choices(TABLE[name]).check_quantised(tmp_path)


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("beam", {"layer_types": [FULL] * 4}, "needs sliding layers"),
        ("flint", {"decoder_sparse_step": 2}, "decoder_sparse_step"),
        ("inkling2-loop", {"n_layers_per_attn_res_block": 3}, "whole blocks"),
        ("kolibri1", {"sliding_window": None}, "needs a sliding_window"),
        ("laguna", {"layer_types": [FULL]}, "the types of 1 layers"),
        ("lfm3", {"use_attention_gate": False}, "a gate on the attention"),
        ("mellum", TWO_DENSE, "experts in every layer"),
    ],
)
def test_what_llama_cpp_cannot_run_is_refused(
    name: str, changes: Settings, words: str, tmp_path: Path
) -> None:
    assert words in refusal(saved_with(TABLE[name], changes, tmp_path), tmp_path / "model.gguf")


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("cohere2-moe-fused", {"prefix_dense_sliding_window_pattern": 2}, "rope in all dense layers"),
        ("granite-swa", {"layer_rope_theta": [300.0, 500.0] * 2}, "layer_rope_theta"),
        ("hrm-text", {"prefix_lm": True}, "prefix_lm"),
        ("laguna", {"moe_router_logit_softcapping": 2.0}, "softcapping"),
        ("mellum", {"rope_parameters": {SLIDING: {"rope_type": "linear", "factor": 2.0}}}, "linear scaling"),
        ("mimo-v2-flash", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("muse-glimmer", {"post_norm_eps": 1e-5}, "post_norm_eps"),
        ("muse-spark", {"layer_rope_theta": [1.0] * 5}, "layer_rope_theta"),
    ],
)
def test_what_llama_cpp_computes_otherwise_is_inexact(
    name: str, changes: Settings, words: str, tmp_path: Path
) -> None:
    assert words in flaw(saved_with(TABLE[name], changes, tmp_path), tmp_path / "model.gguf")

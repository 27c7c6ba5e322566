"""Decoders that attend to only the tokens that an indexer chooses, or through latent or linear attention."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pytest
import torch
import transformers
from architectures import LOGITS, WIDE, Architecture, Settings, flaw, quantised, refusal
from harness import convert, folder_tensors, gguf_tensors, llama_cpp, relative_error
from layouts import OnlyWrapped, saved_with, without_choices
from test_dense import (
    FULL,
    PIXTRAL,
    SLIDING,
    rope,
    wrapped,
)
from test_experts import (
    GROUPS,
    LATENT,
    NARROW,
    ROUTED,
    THREE,
    WIDE_EXPERTS,
    WIDE_LATENT,
    latent,
    with_next_token_layer,
    yarn,
)
from test_text_halves import QWEN_TOWER
from test_windows import AS_SAVED, HY3, TWO_DENSE, WIDE_WITHOUT_MLP, WITHOUT_MLP, half
from tiny import EXACT, VISION_SIZES, respell_as_version_4, token_ids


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
    config["rope_scaling"] = {"type": "yarn"} | {
        key: scaling[key] for key in ["factor", "original_max_position_embeddings"]
    }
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


# With few heads, relu would give many tokens the same score of 0.
INDEXER = {"index_head_dim": 64, "index_n_heads": 24, "index_topk": 16}
# A random delta net magnifies rounding, so the models that are quantised have only one.
TWO_LAYERS = {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", FULL],
    "mlp_layer_types": ["dense", "sparse"],
}
DEEPSEEK_V32 = latent("deepseek_v32", yarn(1.0) | GROUPS | INDEXER | {"first_k_dense_replace": 1})
MISTRAL4_ROPE = rope(
    "yarn",
    factor=8.0,
    original_max_position_embeddings=16,
    mscale=1.0,
    mscale_all_dim=1.0,
    llama_4_scaling_beta=0.3,
)
MISTRAL4 = Architecture(
    "mistral4",
    ROUTED | LATENT | MISTRAL4_ROPE,
    wide=WIDE_EXPERTS | WIDE_LATENT,
    class_name="Mistral4ForCausalLM",
)
M3_TEXT = (
    THREE
    | half()
    | {"num_hidden_layers": 3, "head_dim": 32, "num_local_experts": 6, "intermediate_size": 40}
    | {
        "dense_intermediate_size": 96,
        "shared_intermediate_size": 80,
        "index_n_heads": 2,
        "index_head_dim": 32,
    }
    | {"mlp_layer_types": ["dense", "sparse", "sparse"], "layer_types": [FULL, *["indexed_attention"] * 2]}
)
M3 = Architecture(
    "minimax_m3_vl_text",
    M3_TEXT,
    class_name="MiniMaxM3VLForCausalLM",
    wide=WIDE | {"shared_intermediate_size": 256},
)
V4_TYPES = [SLIDING, "compressed_sparse_attention", "heavily_compressed_attention"]
DEEPSEEK_V4 = Architecture(
    "deepseek_v4",
    ROUTED
    | INDEXER
    | {"num_key_value_heads": 1, "head_dim": 32, "partial_rotary_factor": 0.5, "q_lora_rank": 48}
    | {
        "o_groups": 2,
        "o_lora_rank": 24,
        "sliding_window": 12,
        "swiglu_limit": 1.0,
        "max_position_embeddings": 256,
    }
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
    wide=WIDE_EXPERTS | WIDE_LATENT | TWO_LAYERS,
    spellings=AS_SAVED,
)
HY4 = latent("hy_v4", TWO_DENSE | INDEXER | {"swiglu_limit": 1.0})
LARGE4 = (
    ROUTED
    | {key: value for key, value in LATENT.items() if key != "q_lora_rank"}
    | INDEXER
    | {"num_hidden_layers": 4, "no_rope_layers": [1, 0, 1, 1], "kv_source_layers": [0, 1, 0, 3]}
    | TWO_DENSE
    | {"indexer_types": ["full", "full", "shared", "full"], "final_logit_softcapping": 3.0}
)
DOTS3 = (
    INDEXER
    | TWO_DENSE
    | {
        "layer_types": [FULL, SLIDING, FULL, SLIDING],
        "sliding_window": 12,
        "head_dim": 40,
        "swa_head_dim": 48,
    }
    | {
        "swa_num_attention_heads": 2,
        "swa_num_key_value_heads": 2,
        "swa_q_lora_rank": 48,
        "swa_kv_lora_rank": 64,
    }
    | {"swa_qk_nope_head_dim": 32, "swa_v_head_dim": 24, "shared_experts_intermediate_size": 40}
)
QWEN4 = (
    NARROW
    | rope(partial_rotary_factor=0.5, mrope_section=[3, 3, 2], mrope_interleaved=True)
    | {"num_hidden_layers": 4, "head_dim": 32, "num_experts": 6, "shared_expert_intermediate_size": 72}
    | {
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    }
    | {"indexer_n_heads": 24, "indexer_kv_heads": 1, "indexer_head_dim": 64, "indexer_budget": 16}
    | {"indexer_compress_ratio": 4, "hc_lowrank": 24, "output_gate_type": "sigmoid", "seed": 7}
    | {"ple_layer_ids": [2], "heads_per_ngram": 2, "ngram_vocab_size_base": 100, "split_ngram_parts": 4}
)

TABLE = {
    "bailing-hybrid": Architecture(
        "bailing_hybrid",
        ROUTED
        | LATENT
        | GROUPS
        | {"num_experts": 12, "head_dim": 16, "layer_group_size": 3, "expert_swiglu_limit_list": [0, 0, 1]},
        wide=WIDE_EXPERTS | WIDE_LATENT | TWO_LAYERS | {"expert_swiglu_limit_list": None},
    ),
    "deepseek-v32": DEEPSEEK_V32,
    "deepseek-v4": DEEPSEEK_V4,
    "dots3-note": Architecture(
        "dots3_note_text",
        ROUTED | LATENT | DOTS3,
        class_name="Dots3NoteForCausalLM",
        wide=WIDE_EXPERTS
        | WIDE_LATENT
        | {
            "shared_experts_intermediate_size": 256,
            "swa_q_lora_rank": 256,
            "swa_kv_lora_rank": 256,
            "head_dim": 48,
        },
        spellings=AS_SAVED,
    ),
    "glm5-next": GLM5_NEXT,
    "hy-v4": HY4,
    "minimax": WithoutBuffers(
        "minimax",
        THREE
        | {f"{block}_alpha_factor": 1.5 for block in ["full_attn", "linear_attn", "mlp"]}
        | {"num_hidden_layers": 3},
    ),
    "minimax-m3": M3,
    "minimax-m3-vl": wrapped(
        "MiniMaxM3SparseForConditionalGeneration",
        M3_TEXT,
        VISION_SIZES | {"hidden_size": 24},
        wide=None,
        respell=m3_as_published,
    ),
    "mistral-large4": OnlyWrapped(
        "mistral_large4",
        {"text_config": LARGE4, "vision_config": VISION_SIZES | {"head_dim": 8}},
        class_name="MistralLarge4ForConditionalGeneration",
        wide=WIDE_EXPERTS | {"kv_lora_rank": 256},
    ),
    "mistral4": MISTRAL4,
    "mistral4-vision": wrapped(
        "Mistral3ForConditionalGeneration", MISTRAL4.settings | {"model_type": "mistral4"}, PIXTRAL, wide=None
    ),
    "qwen4-exp": WithoutBuffers(
        "qwen4_exp_text", QWEN4, sizes=WITHOUT_MLP, wide=WIDE_WITHOUT_MLP, class_name="Qwen4ExpForCausalLM"
    ),
    "youtu": Architecture("youtu", LATENT, wide=WIDE | WIDE_LATENT, prepare=clear_padding),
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
        ("deepseek-v32", {"index_head_dim": 48}, "power of two"),
        ("deepseek-v4", {"scoring_func": "sigmoid"}, "sqrtsoftplus"),
        ("deepseek-v4", {"compress_rate_hca": 64}, "by 4 or by 128"),
        ("deepseek-v4", {"hc_mult": 2}, "4 residual streams"),
        ("glm5-next", {"index_topk": 18}, "divides index_topk"),
        ("minimax-m3", {"index_n_heads": 4}, "an indexer head for each"),
        ("qwen4-exp", {"output_gate_type": "silu"}, "with sigmoid"),
    ],
)
def test_what_llama_cpp_cannot_run_is_refused(
    name: str, changes: Settings, words: str, tmp_path: Path
) -> None:
    assert words in refusal(saved_with(TABLE[name], changes, tmp_path), tmp_path / "model.gguf")


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("minimax", {"mlp_beta_factor": 2.0}, "beta factor"),
        ("minimax-m3", {"swiglu_limit": 5.0}, "swiglu_limit"),
        ("qwen4-exp", {"norm_topk_prob": False}, "norm_topk_prob"),
    ],
)
def test_what_llama_cpp_computes_otherwise_is_inexact(
    name: str, changes: Settings, words: str, tmp_path: Path
) -> None:
    assert words in flaw(saved_with(TABLE[name], changes, tmp_path), tmp_path / "model.gguf")


def test_minimax_m3_chooses_the_same_blocks(tmp_path: Path) -> None:
    """llama.cpp runs this indexer only with flash attention, which computes in f16."""
    tokens = token_ids(48)
    model = M3.save(tmp_path / "model", {"index_block_size": 8, "index_topk_blocks": 2})
    file, expected = (
        convert(tmp_path / "model", tmp_path / "model.gguf"),
        LOGITS.of_transformers(model, tokens),
    )
    assert relative_error(llama_cpp(file, logits=tokens, flash=True)["logits"], expected) < 0.02
    assert relative_error(LOGITS.of_llama_cpp(file, tokens), expected) > 0.5


@pytest.mark.parametrize("entry", [DEEPSEEK_V32, HY3], ids=["deepseek-v32", "hy-v3"])
def test_a_next_token_layer_is_kept(entry: Architecture, tmp_path: Path) -> None:
    tokens, folder = token_ids(48), tmp_path / "model"
    expected = LOGITS.of_transformers(replace(entry, edit=with_next_token_layer(3)).save(folder), tokens)
    file = convert(folder, tmp_path / "model.gguf")
    assert relative_error(LOGITS.of_llama_cpp(file, tokens), expected) < EXACT
    assert "blk.3.nextn.eh_proj.weight" in gguf_tensors(file)
    assert len(folder_tensors(convert(file, tmp_path / "back"))) == len(folder_tensors(folder))

"""Decoders with experts or latent attention."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import gguf
import pytest
import tiny
import torch
import vocabularies
from architectures import IDS, LOGITS, WIDE, Architecture, Settings, flaw, quantised, refusal
from harness import (
    assert_identical,
    convert,
    folder_tensors,
    gguf_tensors,
    read_json,
    relative_error,
    write_json,
)
from safetensors.torch import load_file, save_file
from test_dense import (
    FULL,
    GRANITE_SCALES,
    LLAMA3,
    SLIDING,
    TIED,
    UNGROUPED,
    UNTIED,
    editing,
    rope,
    variant,
    wrapped,
)
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from transformers.models.phimoe import modeling_phimoe

Tensors = dict[str, torch.Tensor]

THREE = {"num_experts_per_tok": 3}
NARROW = THREE | {"moe_intermediate_size": 40}
ROUTED = NARROW | {"n_routed_experts": 12, "routed_scaling_factor": 1.5, "num_hidden_layers": 3}
GROUPS = {"n_group": 3, "topk_group": 2}
WINDOW = {"num_hidden_layers": 5, "sliding_window": 12}
# transformers' norms of the latent vectors have this epsilon whatever the config says.
LATENT = UNGROUPED | {
    "q_lora_rank": 48,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 16,
    "v_head_dim": 20,
    "rms_norm_eps": 1e-6,
}
WIDE_EXPERTS = WIDE | {"moe_intermediate_size": 256}
WIDE_LATENT = {"q_lora_rank": 256, "kv_lora_rank": 256, "qk_nope_head_dim": 32, "v_head_dim": 64}


def yarn(mscale: float) -> Settings:
    return rope("yarn", factor=4.0, original_max_position_embeddings=32, mscale=mscale, mscale_all_dim=mscale)


def longrope(**settings: Any) -> Settings:
    factors = {"short_factor": [1 + n / 4 for n in range(8)], "long_factor": [2.0 + n for n in range(8)]}
    parameters = rope("longrope", original_max_position_embeddings=256, **factors, **settings)
    return parameters | {"max_position_embeddings": 1024}


def mixture(model_type: str, settings: Settings, **options: Any) -> Architecture:
    return Architecture(model_type, settings, wide=WIDE_EXPERTS, **options)


def latent(model_type: str, settings: Settings) -> Architecture:
    return Architecture(model_type, ROUTED | LATENT | settings, wide=WIDE_EXPERTS | WIDE_LATENT)


def fused(entry: Architecture, settings: Settings) -> Architecture:
    """With the tensors that transformers 5 has in memory."""
    return variant(entry, settings, save_options={"save_original_format": False}, spellings=["v5"])


def with_next_token_layer(layer: int) -> Callable[[Path], None]:
    """transformers does not build this layer, which published checkpoints have after the last one."""

    def add(tensors: Tensors) -> Tensors:
        last, added = f"model.layers.{layer - 1}.", f"model.layers.{layer}."
        new = {name.removeprefix(last): -x for name, x in tensors.items() if name.startswith(last)}
        new |= {f"{name}.weight": torch.rand(64) for name in ["enorm", "hnorm", "shared_head.norm"]}
        new["eh_proj.weight"] = torch.rand(64, 128)
        return tensors | {added + name: x for name, x in new.items()}

    return editing(add)


def separate_llama4_experts(tensors: Tensors) -> Tensors:
    """As its quantised checkpoints have them."""
    for name in [name for name in tensors if ".experts." in name]:
        prefix, kind = name.rsplit(".", 1)
        kinds = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
        for expert, matrix in enumerate(tensors.pop(name)):
            for part, rows in zip(kinds, matrix.T.chunk(len(kinds)), strict=True):
                tensors[f"{prefix}.{expert}.{part}.weight"] = rows.contiguous()
    return tensors


def mxfp4_parts(name: str, shape: torch.Size) -> tuple[torch.Tensor, torch.Tensor]:
    generator = torch.Generator().manual_seed(sum(name.encode()))
    grid = (shape[0], shape[2], shape[1] // 32)
    blocks = torch.randint(256, (*grid, 16), generator=generator, dtype=torch.uint8)
    return blocks, torch.randint(120, 123, grid, generator=generator, dtype=torch.uint8)


def round_to_mxfp4(model: Any) -> None:
    for name, weight in model.named_parameters():
        if name.endswith("_proj"):
            weight.copy_(convert_moe_packed_tensors(*mxfp4_parts(name, weight.shape), dtype=torch.float32))


def save_as_mxfp4(folder: Path) -> None:
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj")]:
        tensors[f"{name}_blocks"], tensors[f"{name}_scales"] = mxfp4_parts(name, tensors.pop(name).shape)
    save_file(tensors, folder / "model.safetensors")
    config = read_json(folder / "config.json") | {"quantization_config": {"quant_method": "mxfp4"}}
    write_json(folder / "config.json", config)


def centre(model: Any) -> None:
    """LayerNorm is an RMS norm if all that is added to the residual has a mean of zero."""
    for name, weight in model.named_parameters():
        if "embed_tokens" in name or "down_proj" in name:
            weight -= weight.mean(1, keepdim=True)
        elif "o_proj" in name:
            weight -= weight.mean(0, keepdim=True)


@pytest.fixture(autouse=True)
def route_phimoe_as_llama_cpp_does(monkeypatch: pytest.MonkeyPatch) -> None:
    def top_two(scores: torch.Tensor, **_: Any) -> tuple[torch.Tensor, torch.Tensor]:
        best = scores.topk(2)
        return best.values.softmax(-1), best.indices

    monkeypatch.setattr(modeling_phimoe, "sparsemixer", top_two)


def dbrx_settings(ffn: int) -> Settings:
    return rope() | {
        "attn_config": {"kv_n_heads": 3, "clip_qkv": 2.0, "rope_theta": 5000.0},
        "ffn_config": {"ffn_hidden_size": ffn, "moe_num_experts": 5, "moe_top_k": 3},
    }


AFMOE = mixture(
    "afmoe", NARROW | WINDOW | {"num_experts": 6, "mup_enabled": True, "route_scale": 1.5, "head_dim": 32}
)
DEEPSEEK_V2 = latent("deepseek_v2", yarn(0.707) | {"first_k_dense_replace": 1})
DEEPSEEK_V3 = latent("deepseek_v3", yarn(1.0) | GROUPS | {"first_k_dense_replace": 2})
DOTS1 = mixture("dots1", ROUTED | UNGROUPED | {"n_shared_experts": 2, "first_k_dense_replace": 1})
ERNIE = mixture(
    "ernie4_5_moe",
    {"moe_intermediate_size": 40, "moe_num_experts": 6, "moe_k": 3},
    vocabulary=vocabularies.llama2,
)
EXAONE = mixture("exaone_moe", NARROW | WINDOW | {"num_experts": 6})
GLM4 = mixture("glm4_moe", ROUTED | {"head_dim": 32, "attention_bias": True})
GLM4_LITE = latent("glm4_moe_lite", {})
GLM5 = latent("glm_moe_dsa", {"first_k_dense_replace": 1, "index_head_dim": 64, "index_n_heads": 3})
GPT_OSS = Architecture(
    "gpt_oss",
    THREE | WINDOW | rope("yarn", factor=4.0, original_max_position_embeddings=32) | {"num_local_experts": 5},
)
GRANITE = Architecture("granitemoe", THREE | GRANITE_SCALES)
HUNYUAN = Architecture(
    "hunyuan_v1_moe",
    rope("dynamic", alpha=50.0, factor=1.0) | {"head_dim": 32, "num_experts": 5, "moe_topk": 3},
)
LLAMA4 = Architecture(
    "llama4_text",
    LLAMA3 | {"num_hidden_layers": 5, "head_dim": 32, "num_local_experts": 4, "intermediate_size_mlp": 80},
    vocabulary=vocabularies.llama3,
)
MINIMAX = Architecture("minimax_m2", THREE | {"num_local_experts": 6, "head_dim": 32, "rotary_dim": 8})
MINICPM3 = Architecture("minicpm3", LATENT, wide=WIDE | WIDE_LATENT, vocabulary=vocabularies.llama2)
OLMOE = Architecture("olmoe", THREE | UNGROUPED | {"num_experts": 6})
PHIMOE = Architecture(
    "phimoe",
    {"num_local_experts": 5, "attention_bias": True, "lm_head_bias": True},
    vocabulary=vocabularies.phi3,
    prepare=centre,
    inexact=True,
)
QWEN2 = mixture("qwen2_moe", NARROW | {"num_experts": 6, "shared_expert_intermediate_size": 72})
SOLAR = mixture("solar_open", ROUTED | {"head_dim": 32})

EXPERTS = {
    "afmoe": AFMOE,
    "afmoe-fused": fused(AFMOE, TIED | {"num_dense_layers": 2}),
    "dbrx": Architecture(
        "dbrx",
        dbrx_settings(40),
        sizes=IDS | {"vocab_size": vocabularies.ROWS, "d_model": 96, "n_heads": 6, "n_layers": 2},
        wide=dbrx_settings(256) | {"d_model": 768, "n_layers": 1},
    ),
    "deepseek-v2": DEEPSEEK_V2,
    "deepseek-v2-fused": fused(DEEPSEEK_V2, TIED | rope() | {"q_lora_rank": None}),
    "deepseek-v3": replace(DEEPSEEK_V3, edit=with_next_token_layer(3)),
    "deepseek-v3-fused": fused(DEEPSEEK_V3, TIED | {"rope_interleave": False, "norm_topk_prob": False}),
    "dots1": DOTS1,
    "dots1-fused": fused(DOTS1, TIED | GROUPS),
    "ernie4-5-moe": ERNIE,
    "ernie4-5-moe-fused": fused(ERNIE, UNTIED | {"moe_num_shared_experts": 0, "head_dim": 32}),
    "exaone-moe": EXAONE,
    "exaone-moe-fused": fused(
        EXAONE, TIED | LLAMA3 | GROUPS | {"sliding_window_pattern": 3, "num_shared_experts": 2}
    ),
    "glm4-moe": GLM4,
    "glm4-moe-fused": fused(GLM4, TIED | GROUPS | {"use_qk_norm": True}),
    "glm4-moe-lite": GLM4_LITE,
    "glm4-moe-lite-fused": fused(GLM4_LITE, TIED | {"mlp_layer_types": ["dense", "dense", "sparse"]}),
    "glm4v-moe": wrapped(
        "Glm4vMoeForConditionalGeneration",
        ROUTED | rope(partial_rotary_factor=0.5, mrope_section=[4, 2, 2]) | {"head_dim": 32},
        {"depth": 1, "hidden_size": 16, "num_heads": 2, "intermediate_size": 24, "out_hidden_size": 64},
        wide=WIDE_EXPERTS,
    ),
    "glm-moe-dsa": GLM5,
    "glm-moe-dsa-fused": fused(GLM5, TIED | GROUPS),
    "glm-moe-dsa-sparse": variant(
        GLM5,
        {"index_topk": 16, "index_n_heads": 16, "indexer_types": ["full", "shared", "full"]},
        offline=False,
    ),
    "gpt-oss": GPT_OSS,
    "gpt-oss-tied": fused(
        GPT_OSS, TIED | rope() | {"layer_types": [SLIDING, SLIDING, FULL, SLIDING, SLIDING]}
    ),
    # ggml rounds what it multiplies by MXFP4 to 8 bits.
    "gpt-oss-mxfp4": replace(
        GPT_OSS,
        settings=GPT_OSS.settings | {"num_hidden_layers": 2, "num_experts_per_tok": 5},
        tolerance=0.03,
        prepare=round_to_mxfp4,
        edit=save_as_mxfp4,
        spellings=["v4"],
    ),
    "granitemoe": GRANITE,
    "granitemoe-fused": fused(GRANITE, TIED | {"attention_bias": True}),
    "granitemoeshared": Architecture("granitemoeshared", GRANITE.settings | {"shared_intermediate_size": 72}),
    "hunyuan-v1-moe": HUNYUAN,
    "hunyuan-v1-moe-fused": fused(HUNYUAN, TIED | {"moe_topk": [2, 2]}),
    "llama4": LLAMA4,
    "llama4-maverick": variant(
        LLAMA4,
        TIED
        | {
            "num_local_experts": 128,
            "intermediate_size": 8,
            "use_qk_norm": False,
            "interleave_moe_layer_step": 2,
        },
        edit=editing(separate_llama4_experts),
        spellings=["v4"],
        offline=False,
    ),
    "minicpm3": MINICPM3,
    "minicpm3-even": variant(MINICPM3, {"v_head_dim": 16}),
    "minicpm3-longrope": variant(MINICPM3, UNTIED | longrope()),
    "minimax-m2": MINIMAX,
    "minimax-m2-fused": fused(MINIMAX, TIED),
    "olmoe": OLMOE,
    "olmoe-fused": fused(OLMOE, TIED),
    "phimoe": PHIMOE,
    "phimoe-fused": fused(PHIMOE, TIED | longrope(short_mscale=1.25, long_mscale=1.25)),
    "qwen2-moe": QWEN2,
    "qwen2-moe-fused": fused(QWEN2, TIED | {"qkv_bias": False}),
    "qwen2-moe-all-used": variant(QWEN2, {"num_experts": 3, "norm_topk_prob": True}, offline=False),
    "solar-open": SOLAR,
    "solar-open-fused": fused(SOLAR, TIED | rope("yarn", factor=2.0, original_max_position_embeddings=64)),
}
# test_decoders.py compares these.
FIRST = {
    "mixtral": Architecture("mixtral", {"num_local_experts": 4}, vocabulary=vocabularies.llama2),
    "qwen3-moe": mixture("qwen3_moe", NARROW | {"num_experts": 6, "norm_topk_prob": True}),
}
NEXT_TOKEN = {
    "glm4-moe-next-token": variant(GLM4, {}, edit=with_next_token_layer(3)),
    "glm4-moe-lite-next-token": variant(GLM4_LITE, {}, edit=with_next_token_layer(3)),
    "glm-moe-dsa-next-token": variant(GLM5, {}, edit=with_next_token_layer(3)),
}


@pytest.mark.parametrize("name", EXPERTS)
def test_architecture(name: str, tmp_path: Path) -> None:
    EXPERTS[name].check(tmp_path)


@pytest.mark.parametrize("name", quantised(EXPERTS | FIRST))
def test_quantised(name: str, tmp_path: Path) -> None:
    (EXPERTS | FIRST)[name].check_quantised(tmp_path)


@pytest.mark.parametrize("name", NEXT_TOKEN)
def test_a_next_token_layer_that_llama_cpp_knows_is_kept(name: str, tmp_path: Path) -> None:
    tokens, folder = tiny.token_ids(48), tmp_path / "model"
    expected = LOGITS.of_transformers(NEXT_TOKEN[name].save(folder), tokens)
    file = convert(folder, tmp_path / "model.gguf")
    assert relative_error(LOGITS.of_llama_cpp(file, tokens), expected) < tiny.EXACT
    assert_identical(folder_tensors(convert(file, tmp_path / "back")), folder_tensors(folder))


def test_the_older_layout_of_latent_attention_runs_and_goes_back(tmp_path: Path) -> None:
    tokens, folder = tiny.token_ids(48), tmp_path / "model"
    expected = LOGITS.of_transformers(DEEPSEEK_V3.save(folder), tokens)
    file = convert(folder, tmp_path / "model.gguf", "--set", "caches_latent=false")
    assert "blk.0.attn_kv_b.weight" in gguf_tensors(file)
    assert relative_error(LOGITS.of_llama_cpp(file, tokens), expected) < tiny.EXACT
    DEEPSEEK_V3.check_way_back(file, tokens, expected)


@pytest.mark.parametrize("dtype", ["f32", "q8_0"])
def test_mxfp4_experts_keep_their_type_and_values(dtype: str, tmp_path: Path) -> None:
    experts = EXPERTS["gpt-oss-mxfp4"].save(tmp_path / "model").model.layers[1].mlp.experts
    file = convert(tmp_path / "model", tmp_path / "model.gguf", "--dtype", dtype)
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}
    weights = {
        "gate": experts.gate_up_proj[..., ::2],
        "up": experts.gate_up_proj[..., 1::2],
        "down": experts.down_proj,
    }
    for name, weight in weights.items():
        tensor = stored[f"blk.1.ffn_{name}_exps.weight"]
        assert tensor.tensor_type.name == "MXFP4"
        assert torch.equal(torch.from_numpy(gguf.dequantize(tensor.data, tensor.tensor_type)), weight.mT)


def save_with_config(name: str, changes: Settings, folder: Path) -> Path:
    EXPERTS[name].save(folder)
    write_json(folder / "config.json", read_json(folder / "config.json") | changes)
    return folder


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("afmoe", {"mup_enabled": False}, "mup_enabled"),
        ("afmoe", {"layer_types": [SLIDING, FULL, SLIDING, FULL, SLIDING]}, "every fourth layer"),
        ("deepseek-v3", {"n_group": 5}, "equal groups"),
        ("deepseek-v3", {"scoring_func": "softmax"}, "the config has softmax"),
        ("deepseek-v3", {"v_head_dim": 24}, "should be [64, 96]"),
        ("ernie4-5-moe", {"moe_layer_interval": 2}, "moe_layer_interval"),
        ("glm4-moe-lite", {"mlp_layer_types": ["dense", "sparse", "dense"]}, "mlp_layer_types"),
        ("gpt-oss", {"swiglu_limit": 10.0}, "swiglu_limit"),
        ("gpt-oss-mxfp4", {"num_local_experts": 6}, "down_proj_scales"),
        ("hunyuan-v1-moe", {"moe_topk": [2, 3]}, "the same experts in every layer"),
        ("llama4", {"use_qk_norm": False}, "128 experts"),
        ("llama4", {"no_rope_layers": [1] * 5}, "every fourth layer"),
        ("minicpm3", {"scale_emb": 10}, "scale_emb 12"),
        ("qwen2-moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
    ],
)
def test_what_llama_cpp_cannot_run_is_refused(
    name: str, changes: Settings, words: str, tmp_path: Path
) -> None:
    assert words in refusal(save_with_config(name, changes, tmp_path / "model"), tmp_path / "model.gguf")


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("deepseek-v2", GROUPS | {"topk_method": "group_limited_greedy"}, "its best two"),
        ("deepseek-v3", rope("linear", factor=2.0), "mscale_all_dim"),
        ("llama4", {"attention_chunk_size": 16}, "attention_chunk_size"),
        ("olmoe", {"norm_topk_prob": True}, "norm_topk_prob"),
        ("olmoe", {"clip_qkv": 2.0}, "clip_qkv"),
        ("phimoe", {}, "sparse mixer"),
        ("qwen2-moe", {"norm_topk_prob": True}, "norm_topk_prob"),
    ],
)
def test_what_llama_cpp_computes_otherwise_is_inexact(
    name: str, changes: Settings, words: str, tmp_path: Path
) -> None:
    assert words in flaw(save_with_config(name, changes, tmp_path / "model"), tmp_path / "model.gguf")

"""Models that come with code of their own, which transformers lacks.

Each computes what some class of transformers does. That class gives the logits, and its folder is rewritten
in the authors' layout. llama.cpp's converter, which knows that layout, must make the same model of it.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pytest
import tiny
import torch
import vocabularies
from architectures import LOGITS, WIDE, Architecture, Settings, flaw, quantised, tokenizer_files
from harness import (
    assert_identical,
    convert,
    folder_tensors,
    llama_converter,
    llama_token_ids,
    read_json,
    relative_error,
    write_json,
)
from layouts import OnlyAConfig, in_a_row, republishing, saved_with
from sentencepiece import SentencePieceProcessor
from test_dense import TIED, UNTIED, editing, rope, variant
from test_experts import GROUPS, NARROW, ROUTED, WIDE_EXPERTS, longrope

AS_PUBLISHED = ["v5"]
USUAL = """vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads
    max_position_embeddings rms_norm_eps hidden_act tie_word_embeddings bos_token_id eos_token_id"""


def old_config(config: Settings, model_type: str, class_name: str, more: str = "") -> Settings:
    tiny.respell_as_version_4(config)
    keys = f"{USUAL} rope_theta rope_scaling {more}".split()
    return {key: config[key] for key in keys} | {"model_type": model_type, "architectures": [class_name]}


def by_group(*parts: torch.Tensor) -> torch.Tensor:
    """Each of the two heads of k and v comes right after the heads of q that share it."""
    return torch.cat([part.unflatten(0, (2, -1)) for part in parts], 1).flatten(0, 1)


def internlm2_config(config: Settings) -> Settings:
    return old_config(config, "internlm2", "InternLM2ForCausalLM") | {"bias": False}


def minicpm_config(config: Settings) -> Settings:
    scales = {
        "scale_emb": config["embedding_multiplier"],
        "scale_depth": config["residual_multiplier"] * config["num_hidden_layers"] ** 0.5,
        "dim_model_base": config["hidden_size"] / config["logits_scaling"],
    }
    return old_config(config, "minicpm", "MiniCPMForCausalLM") | scales


def minicpm_v_config(config: Settings) -> Settings:
    return old_config(config, "minicpmv", "MiniCPMV")


def chatglm_config(config: Settings) -> Settings:
    names = {
        "padded_vocab_size": "vocab_size",
        "hidden_size": "hidden_size",
        "ffn_hidden_size": "intermediate_size",
        "num_layers": "num_hidden_layers",
        "num_attention_heads": "num_attention_heads",
        "multi_query_group_num": "num_key_value_heads",
        "kv_channels": "head_dim",
        "seq_length": "max_position_embeddings",
        "layernorm_epsilon": "rms_norm_eps",
        "add_qkv_bias": "attention_bias",
    }
    return {new: config[old] for new, old in names.items()} | {
        "model_type": "chatglm",
        "architectures": ["ChatGLMModel"],
        "multi_query_attention": True,
        "rope_ratio": config["rope_parameters"]["rope_theta"] / 10000,
    }


def ling_config(config: Settings) -> Settings:
    more = "moe_intermediate_size num_experts_per_tok norm_topk_prob num_experts"
    extra = {"num_shared_experts": 2, "first_k_dense_replace": 0, "norm_head": False}
    return old_config(config, "bailing_moe", "BailingMoeForCausalLM", more) | extra


def ling2_config(config: Settings) -> Settings:
    more = """moe_intermediate_size num_experts_per_tok norm_topk_prob first_k_dense_replace
        n_group topk_group routed_scaling_factor partial_rotary_factor"""
    extra = {"num_experts": config["n_routed_experts"], "num_shared_experts": 1, "score_function": "sigmoid"}
    return old_config(config, "bailing_moe", "BailingMoeV2ForCausalLM", more) | extra


def as_ling(folder: Path) -> None:
    """Ling 1 is a Qwen2-MoE without the gate on the shared expert, which with zeros in it gives a half."""
    editing(
        lambda tensors: {
            name: x / 2 if "shared_expert.down_proj" in name else x
            for name, x in tensors.items()
            if "shared_expert_gate" not in name
        }
    )(folder)
    republishing(LING_NAMES | {r"shared_expert\.": "shared_experts."}, ling_config, in_a_row)(folder)


def close_shared_gates(model: Any) -> None:
    for layer in model.model.layers:
        layer.mlp.shared_expert_gate.weight.zero_()


@dataclass
class BackAsItWas(Architecture):
    """No class of transformers has its tensors, so they are compared instead."""

    def check_way_back(self, file: Path, tokens: list[int], expected: torch.Tensor) -> None:
        back = convert(file, file.with_name("back"))
        assert_identical(folder_tensors(back), folder_tensors(file.with_name("model")))
        again = convert(back, file.with_name("again.gguf"))
        assert relative_error(LOGITS.of_llama_cpp(again, tokens), expected) < self.tolerance


@dataclass
class BackAsSarvam(Architecture):
    load = OnlyAConfig.load


INTERNLM2_NAMES = {
    "embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.qkv_proj": "attention.wqkv",
    "self_attn.o_proj": "attention.wo",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.down_proj": "feed_forward.w2",
    "mlp.up_proj": "feed_forward.w3",
}
CHATGLM_NAMES = {
    "model.embed_tokens": "transformer.embedding.word_embeddings",
    "model.norm": "transformer.encoder.final_layernorm",
    "model.layers": "transformer.encoder.layers",
    "lm_head": "transformer.output_layer",
    "self_attn.qkv_proj": "self_attention.query_key_value",
    "self_attn.o_proj": "self_attention.dense",
    "gate_up_proj": "dense_h_to_4h",
    "down_proj": "dense_4h_to_h",
}
LING_NAMES = {
    "embed_tokens": "word_embeddings",
    "self_attn.qkv_proj": "attention.query_key_value",
    "self_attn.o_proj": "attention.dense",
    "self_attn.q_norm": "attention.query_layernorm",
    "self_attn.k_norm": "attention.key_layernorm",
    "e_score_correction_bias": "expert_bias",
}
MINICPM_SCALES = {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "logits_scaling": 4.0}


def with_tokens(class_name: str, tokens: dict[int, str], **options: object) -> vocabularies.Vocabulary:
    """A SentencePiece model whose special tokens are only in tokenizer_config.json."""

    def write(folder: Path) -> vocabularies.Encode:
        added = {str(index): {"content": token, "special": True} for index, token in tokens.items()}
        config = {"tokenizer_class": class_name, "bos_token": "<s>", "eos_token": "</s>"}
        return vocabularies.sentencepiece_bpe(folder, config | {"added_tokens_decoder": added}, **options)

    return write


def with_roles(folder: Path) -> vocabularies.Encode:
    """The converter looks these up for a GLM-4."""
    tokenizer = vocabularies.byte_level(["<|endoftext|>", "<|user|>"], r"\p{N}")
    return vocabularies.save(tokenizer, folder, eos_token="<|endoftext|>")


def own(model_type: str, settings: Settings, edit: Any, kind: Any = Architecture, **options: Any) -> Any:
    options = {"vocabulary": vocabularies.llama2} | options
    return kind(model_type, settings, edit=edit, spellings=AS_PUBLISHED, **options)


# InternLM2 gives its chat tokens the places of spare pieces.
INTERNLM2_TOKENS = with_tokens(
    "InternLM2Tokenizer",
    {3: "<|im_end|>"},
    user_defined_symbols=["[UNUSED_TOKEN_145]"],
    add_dummy_prefix=False,
)
INTERNLM2 = own(
    "llama", rope(), republishing(INTERNLM2_NAMES, internlm2_config, by_group), vocabulary=INTERNLM2_TOKENS
)
MINICPM = own(
    "granite",
    TIED | MINICPM_SCALES | {"attention_multiplier": 0.25},
    republishing({}, minicpm_config),
    wide=WIDE | {"attention_multiplier": 0.125},
)
UNDER_LLM = republishing({"^": "llm."}, minicpm_v_config)

# llama.cpp's converter takes these.
CONVERTED = {
    "internlm2": INTERNLM2,
    "minicpm": MINICPM,
    "chatglm": own(
        "glm",
        {"head_dim": 16, "rope_parameters": {"rope_theta": 500000.0, "partial_rotary_factor": 0.5}},
        republishing(CHATGLM_NAMES, chatglm_config, in_a_row),
        wide=WIDE | {"head_dim": 64},
        vocabulary=with_tokens("ChatGLMTokenizer", {490: "[gMASK]", 492: "sop"}),
    ),
    "bailing-moe": own(
        "qwen2_moe",
        NARROW
        | {
            "num_experts": 6,
            "shared_expert_intermediate_size": 80,
            "qkv_bias": False,
            "norm_topk_prob": True,
        },
        as_ling,
        BackAsItWas,
        prepare=close_shared_gates,
        wide=WIDE_EXPERTS | {"shared_expert_intermediate_size": 512},
    ),
    "bailing-moe-v2": own(
        "glm4_moe",
        ROUTED | GROUPS | {"use_qk_norm": True},
        republishing(LING_NAMES, ling2_config, in_a_row),
        BackAsSarvam,
        wide=WIDE_EXPERTS,
    ),
}
OTHERS = {
    "internlm2-tied": variant(INTERNLM2, TIED),
    "internvl2": replace(
        INTERNLM2,
        wide=None,
        edit=republishing(
            INTERNLM2_NAMES | {"^": "language_model."},
            lambda config: {"model_type": "internvl_chat", "llm_config": internlm2_config(config)},
            by_group,
        ),
    ),
    "minicpm4": variant(MINICPM, UNTIED | longrope()),
    "minicpm-v2-6": own("qwen2", {}, UNDER_LLM, wide=None),
    "minicpm-v4": own("llama", longrope(), UNDER_LLM, wide=None),
    "mimo": own("qwen2", {}, republishing({}, lambda x: old_config(x, "mimo", "MiMoForCausalLM")), wide=None),
}


@pytest.mark.parametrize("name", CONVERTED | OTHERS)
def test_architecture(name: str, tmp_path: Path) -> None:
    (CONVERTED | OTHERS)[name].check(tmp_path)


@pytest.mark.parametrize("name", quantised(CONVERTED))
def test_quantised(name: str, tmp_path: Path) -> None:
    CONVERTED[name].check_quantised(tmp_path)


@pytest.mark.parametrize("name", CONVERTED)
def test_llama_cpps_converter_makes_the_same_model(name: str, tmp_path: Path) -> None:
    entry, tokens, folder = CONVERTED[name], tiny.token_ids(48), tmp_path / "model"
    rows = vocabularies.ROWS
    # The converter needs InternLM2's pieces to fill its embeddings, and the authors' code for ChatGLM3's.
    if name == "internlm2":
        rows = SentencePieceProcessor(str(tokenizer_files(entry.vocabulary) / "tokenizer.model")).vocab_size()
    elif name != "minicpm":
        entry = replace(entry, vocabulary=with_roles)
    expected = LOGITS.of_transformers(entry.save(folder, {"vocab_size": rows}), tokens)
    write_json(folder / "config.json", read_json(folder / "config.json") | {"vocab_size": rows})
    theirs = llama_converter(folder, tmp_path / "theirs.gguf", "--outtype", "f32")
    ours = convert(folder, tmp_path / "ours.gguf")
    logits = torch.from_numpy(LOGITS.of_llama_cpp(theirs, tokens))
    assert relative_error(LOGITS.of_llama_cpp(ours, tokens), logits) < tiny.EXACT
    entry.check_way_back(theirs, tokens, expected)


@pytest.mark.parametrize(
    ("name", "text", "first"), [("internlm2", "<|im_end|>", [1, 3]), ("chatglm", "[gMASK]sop", [490, 492])]
)
def test_special_tokens(name: str, text: str, first: list[int], tmp_path: Path) -> None:
    CONVERTED[name].save(tmp_path / "model")
    assert llama_token_ids(convert(tmp_path / "model", tmp_path / "model.gguf"), [text]) == [first]


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("bailing-moe", {"norm_head": True}, "norm_head"),
        ("chatglm", {"rmsnorm": False}, "rmsnorm"),
        ("minicpm", {"sparse_config": {"topk": 64}}, "sparse_config"),
    ],
)
def test_what_llama_cpp_computes_otherwise_is_inexact(
    name: str, changes: Settings, words: str, tmp_path: Path
) -> None:
    assert words in flaw(saved_with(CONVERTED[name], changes, tmp_path), tmp_path / "model.gguf")

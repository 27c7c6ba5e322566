"""Each decoder's recipe: llama.cpp computes what transformers does, and the way back loses nothing."""

from pathlib import Path
from typing import Any

import pytest
import tiny
import torch
import transformers
import vocabularies
from harness import (
    TEXTS,
    convert,
    gguf_tensors,
    llama_cpp,
    llama_token_ids,
    load_whole,
    relative_error,
    tensorferry,
)
from tiny import EXACT, GELU, SIZES, SPELLINGS, VISION_SIZES, Case
from vocabularies import ROWS, Vocabulary


def decoder(family: str, vocabulary: Vocabulary, **settings: Any) -> Case:
    tolerance = GELU if family.startswith("Gemma") else EXACT
    return Case(f"{family}ForCausalLM", vocabulary, SIZES | settings, tolerance)


def llama(**settings: Any) -> Case:
    return decoder("Llama", vocabularies.llama3, **settings)


def phi3(length: int = 48, **settings: Any) -> Case:
    settings = SIZES | {"pad_token_id": 0, "eos_token_id": 3} | settings
    return Case("Phi3ForCausalLM", vocabularies.phi3, settings, length=length)


def rope(kind: str, context: int = 1024, **settings: Any) -> dict[str, Any]:
    parameters = {"rope_type": kind, "rope_theta": 5000.0, **settings}
    return {"max_position_embeddings": context, "rope_parameters": parameters}


def longrope(pairs: int, **settings: Any) -> dict[str, Any]:
    short, long = ([1 + step * pair for pair in range(pairs)] for step in (0.1, 0.9))
    return rope("longrope", short_factor=short, long_factor=long, **settings) | ORIGINAL


ORIGINAL = {"original_max_position_embeddings": 256}
YARN = rope("yarn", factor=4.0, **ORIGINAL)
MIXTRAL = {"num_local_experts": 4}
QWEN3_MOE = {"num_experts": 12, "moe_intermediate_size": 32, "norm_topk_prob": True}
AS_IN_MEMORY = {"save_original_format": False}
GEMMA2 = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 8}
GEMMA_27B = {"head_dim": 8, "query_pre_attn_scalar": 16}
GEMMA3 = GEMMA2 | {"num_hidden_layers": 7}
GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 50000.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 500.0},
}
GEMMA3_MULTIMODAL = {
    "text_config": SIZES | GEMMA3 | {"rope_parameters": GEMMA3_ROPE},
    "vision_config": VISION_SIZES,
    "mm_tokens_per_image": 4,
}
GPT2 = {"vocab_size": ROWS, "n_embd": 64, "n_layer": 2, "n_head": 4, "bos_token_id": 0, "eos_token_id": 0}

DECODERS = {
    "llama": llama(),
    "llama-sentencepiece": decoder("Llama", vocabularies.llama2, num_key_value_heads=4),
    "llama-tied": llama(tie_word_embeddings=True, head_dim=32, rms_norm_eps=1e-2, **rope("default")),
    "llama-biases": llama(attention_bias=True, mlp_bias=True),
    "llama-llama3": llama(
        **rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **ORIGINAL)
    ),
    "llama-linear": llama(**rope("linear", factor=4.0)),
    "llama-yarn": llama(**YARN),
    "llama-yarn-attention": llama(**rope("yarn", factor=4.0, attention_factor=1.5, **ORIGINAL)),
    "mistral": decoder("Mistral", vocabularies.llama2, head_dim=32),
    "mixtral": decoder("Mixtral", vocabularies.llama2, **MIXTRAL),
    "mixtral-fused": Case(
        "MixtralForCausalLM", vocabularies.llama2, SIZES | MIXTRAL, save_options=AS_IN_MEMORY
    ),
    "qwen2": decoder("Qwen2", vocabularies.qwen),
    "qwen2-tied-yarn": decoder("Qwen2", vocabularies.qwen, tie_word_embeddings=True, **YARN),
    "qwen2-bidirectional": decoder("Qwen2", vocabularies.qwen, is_causal=False),
    "qwen3": decoder("Qwen3", vocabularies.qwen),
    "qwen3-tied": decoder("Qwen3", vocabularies.qwen, tie_word_embeddings=True, head_dim=32),
    "qwen3-moe": decoder("Qwen3Moe", vocabularies.qwen, **QWEN3_MOE),
    "qwen3-moe-fused": Case(
        "Qwen3MoeForCausalLM",
        vocabularies.qwen,
        SIZES | QWEN3_MOE | {"head_dim": 32, "num_experts_per_tok": 2},
        save_options=AS_IN_MEMORY,
    ),
    "gemma": decoder("Gemma", vocabularies.gemma),
    "gemma2": decoder("Gemma2", vocabularies.gemma),
    "gemma2-capped": decoder(
        "Gemma2", vocabularies.gemma, attn_logit_softcapping=2.0, final_logit_softcapping=3.0, **GEMMA2
    ),
    "gemma2-scalar": decoder("Gemma2", vocabularies.gemma, head_dim=32, query_pre_attn_scalar=12),
    # llama.cpp knows the 27B models by their depth, and scales their attention differently.
    "gemma2-27b-deep": decoder("Gemma2", vocabularies.gemma, num_hidden_layers=46, **GEMMA_27B),
    "gemma3-27b-deep": decoder("Gemma3", vocabularies.gemma, num_hidden_layers=62, **GEMMA_27B),
    "gemma3": decoder("Gemma3", vocabularies.gemma, num_hidden_layers=7),
    "gemma3-linear": decoder("Gemma3", vocabularies.gemma, rope_parameters=GEMMA3_ROPE, **GEMMA3),
    "gemma3-unusual": decoder(
        "Gemma3",
        vocabularies.gemma,
        **GEMMA3 | {"query_pre_attn_scalar": 12, "sliding_window_pattern": 3, "tie_word_embeddings": False},
    ),
    "gemma3-multimodal": Case("Gemma3ForConditionalGeneration", vocabularies.gemma, GEMMA3_MULTIMODAL, GELU),
    "gemma3-multimodal-renamed": Case(
        "Gemma3ForConditionalGeneration",
        vocabularies.gemma,
        GEMMA3_MULTIMODAL,
        GELU,
        save_options=AS_IN_MEMORY,
    ),
    "phi3": phi3(),
    "phi3-longrope-short": phi3(**longrope(8)),
    "phi3-longrope-attention": phi3(**longrope(8, attention_factor=1.5)),
    "phi3-longrope-long": phi3(300, **longrope(8)),
    "phi3-partial-tied": phi3(300, tie_word_embeddings=True, **longrope(6, partial_rotary_factor=0.75)),
    "gpt2": Case("GPT2LMHeadModel", vocabularies.gpt2, GPT2, GELU),
    "gpt2-untied": Case(
        "GPT2LMHeadModel", vocabularies.gpt2, GPT2 | {"tie_word_embeddings": False, "n_inner": 96}, GELU
    ),
}


def logits(model: Any, tokens: list[int]) -> torch.Tensor:
    result: torch.Tensor = model(torch.tensor([tokens])).logits[0]
    return result


def error_in_llama_cpp(case: Case, folder: Path, *options: object) -> float:
    tokens = tiny.token_ids(case.length)
    file = convert(folder, folder.with_suffix(".gguf"), *options)
    return relative_error(llama_cpp(file, logits=tokens)["logits"], logits(case.load(folder), tokens))


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("name", DECODERS)
def test_llama_cpp_gives_the_same_logits(name: str, spelling: str, tmp_path: Path) -> None:
    case = DECODERS[name]
    case.save(tmp_path / "model", spelling)
    assert error_in_llama_cpp(case, tmp_path / "model") < case.tolerance


@pytest.mark.parametrize(
    ("name", "recipe", "right", "wrong"),
    [
        ("llama", "llama", "(kv_heads d 2) ...", "(kv_heads 2 d) ..."),
        ("llama-biases", "llama", '(heads d 2)"', '(heads 2 d)"'),
        ("gemma3", "gemma3", "offset = 1", "offset = 0"),
        ("gemma3-linear", "gemma3", 'f32 = "local_theta"', 'f32 = "theta"'),
        ("gpt2", "gpt2", '"[width, width]", transpose = true', '"[width, width]"'),
    ],
    ids=["key permute", "bias permute", "norm offset", "local theta", "square transpose"],
)
def test_a_wrong_recipe_is_detected(name: str, recipe: str, right: str, wrong: str, tmp_path: Path) -> None:
    case, file = DECODERS[name], tmp_path / "wrong.toml"
    text = tensorferry("recipes", recipe, "--expanded")
    assert right in text
    file.write_text(text.replace(right, wrong))
    case.save(tmp_path / "model")
    assert error_in_llama_cpp(case, tmp_path / "model", "--recipe", file) > 10 * GELU


@pytest.mark.parametrize("name", DECODERS)
def test_the_way_back_gives_the_same_logits(name: str, tmp_path: Path) -> None:
    case, folder = DECODERS[name], tmp_path / "model"
    tokens = tiny.token_ids(case.length)
    case.save(folder)
    back = convert(convert(folder, tmp_path / "model.gguf"), tmp_path / "back")

    original = case.load(folder)
    restored = load_whole(transformers.AutoModelForCausalLM, back, attn_implementation="eager")
    assert restored.config.model_type == original.config.get_text_config().model_type
    assert relative_error(logits(restored, tokens).numpy(), logits(original, tokens)) < EXACT


def test_uncapped_gemma2_comes_back_uncapped(tmp_path: Path) -> None:
    caps = ("attn_logit_softcapping", "final_logit_softcapping")
    decoder("Gemma2", vocabularies.gemma, **dict.fromkeys(caps)).save(tmp_path / "model")
    back = convert(convert(tmp_path / "model", tmp_path / "model.gguf", "--allow-inexact"), tmp_path / "back")
    config = transformers.AutoConfig.from_pretrained(back)
    assert [getattr(config, cap) for cap in caps] == [None, None]


def test_a_yarn_ramp_survives_the_round_trip(tmp_path: Path) -> None:
    ramp = {"beta_fast": 8.0, "beta_slow": 2.0}
    case, tokens = llama(**rope("yarn", factor=4.0, **ramp, **ORIGINAL)), tiny.token_ids(48)
    case.save(tmp_path / "model")
    back = convert(convert(tmp_path / "model", tmp_path / "model.gguf"), tmp_path / "back")
    restored, expected = case.load(back), logits(case.load(tmp_path / "model"), tokens)
    assert ramp.items() <= restored.config.rope_parameters.items()
    assert relative_error(logits(restored, tokens).numpy(), expected) < EXACT


@pytest.mark.parametrize("name", ["llama-tied", "qwen3-moe", "gemma3-multimodal", "gpt2"])
def test_torch_weights_give_the_same_file(name: str, tmp_path: Path) -> None:
    case, folder = DECODERS[name], tmp_path / "model"
    case.save(folder)
    expected = gguf_tensors(convert(folder, tmp_path / "from-safetensors.gguf"))
    torch.save(case.load(folder).state_dict(), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    assert gguf_tensors(convert(folder, tmp_path / "from-torch.gguf")) == expected


@pytest.mark.parametrize("resaved", [False, True], ids=["original", "resaved"])
@pytest.mark.parametrize("name", ["llama", "mistral", "qwen2", "qwen3", "gemma", "gemma3", "phi3", "gpt2"])
def test_token_ids_survive(name: str, resaved: bool, tmp_path: Path) -> None:
    case, folder = DECODERS[name], tmp_path / "model"
    expected = list(map(case.save(folder), TEXTS))
    if resaved:  # as after fine-tuning with transformers 5
        transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(folder)
        (folder / "tokenizer.model").unlink(missing_ok=True)
    file = convert(folder, tmp_path / "model.gguf")
    assert llama_token_ids(file, TEXTS) == expected
    tokenizer = transformers.AutoTokenizer.from_pretrained(convert(file, tmp_path / "back"))
    assert tokenizer(TEXTS).input_ids == expected
    assert tokenizer.chat_template == vocabularies.CHAT_TEMPLATE

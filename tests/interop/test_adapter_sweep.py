"""An adapter on every matrix of every architecture: merged, and applied by llama.cpp as it runs."""

import importlib
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import peft
import pytest
import tiny
import torch
from architectures import Architecture
from harness import convert, relative_error, tensorferry
from numpy.typing import NDArray
from test_adapters import refusal
from transformers.pytorch_utils import Conv1D

# peft has advice on most of what is adapted here.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

ALL = {
    name: entry
    for group in ["dense", "embedders", "encoders", "experts", "gemma", "hybrids", "text_halves"]
    for table in vars(importlib.import_module(f"test_{group}")).values()
    if isinstance(table, dict)
    for name, entry in table.items()
    if isinstance(entry, Architecture)
}
QUICK = {
    "deepseek-v3",
    "gemma4",
    "glm4",
    "glm4-moe",
    "gpt-oss",
    "qwen3-classifier",
    "granitemoe",
    "jais2",
    "nomic-bert",
    "smolvlm",
}
assert ALL.keys() >= QUICK

# A GGUF base that does not show how the adapter's base had a tensor, and words of the refusal.
UNLIKE_THE_ORIGINAL = {
    "deepseek-v3-fused": "rope_interleave",
    "embeddinggemma-scalar": "query_pre_attn_scalar",
    "gemma4-moe-separate": "ffn_gate_up_exps",
    "modernbert-masked": "a part that the base lacks",
    "nomic-bert-masked": "a part that the base lacks",
    "roberta": "position_embeddings",
}
# ggml's GELU is as far off for the merged model. Each of a deep one's layers adds its rounding.
TOLERANCES = dict.fromkeys(["bert", "distilbert"], tiny.GELU)
TOLERANCES |= dict.fromkeys(["gemma3n-shared", "gemma3n-published"], 5 * tiny.GELU)


def cases(*left_out: str) -> list[Any]:
    names = [name for name in ALL if name not in left_out]
    return [name if name in QUICK else pytest.param(name, marks=pytest.mark.extra) for name in names]


def every_matrix(model: Any) -> peft.LoraConfig:
    """What `all-linear` means, and the experts, routers, embeddings and head too, unless they are tied."""
    weights = [id(weight) for _, weight in model.named_parameters(remove_duplicate=False)]
    modules, parameters = [], []
    for name, module in model.named_modules():
        is_layer = isinstance(module, (torch.nn.Linear, Conv1D, torch.nn.Embedding))
        # A subclass may compute something else, and peft will not wrap a Mamba block's output.
        is_plain = type(module).__name__.endswith(("Linear", "Conv1D", "Embedding"))
        ends_mamba = name.endswith("out_proj") and hasattr(
            model.get_submodule(name.rpartition(".")[0]), "A_log"
        )
        if is_layer and is_plain and not ends_mamba and weights.count(id(module.weight)) == 1:
            modules.append(name)
        for own, weight in module.named_parameters(recurse=False):
            is_stack = name.endswith("experts") and weight.dim() == 3
            is_router = not is_layer and name.endswith(("gate", "router")) and own == "weight"
            if is_stack or is_router:
                parameters.append(f"{name}.{own}")
    return peft.LoraConfig(r=2, lora_alpha=3, target_modules=modules, target_parameters=parameters or None)


def train(entry: Architecture, model: Any, folder: Path) -> Any:
    """Saves an adapter. As in real training, a pair stays at zero if the outputs do not depend on it."""
    torch.manual_seed(0)
    adapted = peft.get_peft_model(model, every_matrix(model)).eval()
    with torch.enable_grad():
        outputs = model(torch.tensor([tiny.token_ids(entry.length)]))[0]
        (outputs * torch.randn(outputs.shape)).sum().backward()
    for name, parameter in adapted.named_parameters():
        if "lora_" in name and parameter.grad is not None and parameter.grad.any():
            parameter.add_(0.1 * torch.randn(parameter.shape))
    adapted.save_pretrained(folder)
    return adapted


def save(entry: Architecture, folder: Path) -> Any:
    torch.manual_seed(0)
    return entry.save(folder)


def values(file: Path) -> dict[str, NDArray[Any]]:
    return {tensor.name: tensor.data for tensor in gguf.GGUFReader(file).tensors}


# Saving these quantises them, or copies a layer's weights to another, and would do so to peft's merge.
@pytest.mark.parametrize("name", cases("gpt-oss-mxfp4", "gemma3n-published"))
def test_the_merge_is_pefts_from_a_folder_and_from_a_gguf(name: str, tmp_path: Path) -> None:
    entry, base, adapter = ALL[name], tmp_path / "base", tmp_path / "adapter"

    def train_and_merge(model: Any) -> None:
        if entry.prepare:
            entry.prepare(model)
        train(entry, model, adapter).merge_and_unload()

    layers = save(entry, base).config.get_text_config().num_hidden_layers
    save(replace(entry, prepare=train_and_merge), tmp_path / "by-peft")
    expected = values(convert(tmp_path / "by-peft", tmp_path / "by-peft.gguf", *entry.options))
    as_gguf = convert(base, tmp_path / "base.gguf", *entry.options)
    words = UNLIKE_THE_ORIGINAL.get(name, entry.refused)
    if words:
        assert words in refusal(as_gguf, tmp_path / "refused.gguf", "--lora", adapter)
    for source in [base] if words else [base, as_gguf]:
        merged = values(
            convert(source, tmp_path / f"from{source.suffix}.gguf", "--lora", adapter, *entry.options)
        )
        assert merged.keys() == expected.keys()
        # A layer for the next token is made here as a copy of the last one.
        for tensor in (tensor for tensor in expected if not tensor.startswith(f"blk.{layers}.")):
            np.testing.assert_allclose(merged[tensor], expected[tensor], rtol=1e-4, atol=1e-5, err_msg=tensor)
    assert any((wanted != expected[tensor]).any() for tensor, wanted in values(as_gguf).items())


# llama.cpp computes Phi-3.5-MoE only with centred weights, and transformers does not apply this embedder's
# dense layers. RoBERTa's position embeddings are refused outright; the rest of it is BERT.
@pytest.mark.parametrize("name", cases("phimoe", "phimoe-fused", "embeddinggemma-dense", "roberta"))
def test_llama_cpp_applies_all_that_is_not_refused(
    name: str, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    entry, base, file = ALL[name], tmp_path / "base", tmp_path / "adapter.gguf"
    tokens, model = tiny.token_ids(entry.length), save(entry, base)
    before = entry.outputs.of_transformers(model, tokens)
    adapted = train(entry, model, tmp_path / "adapter")

    options = ("--base", base, "--allow-incomplete", "--json")
    report = json.loads(tensorferry("convert", tmp_path / "adapter", file, *options))
    print("left out:", *(notice["message"] for notice in report["notices"]))
    for own, parameter in adapted.named_parameters():
        if own.replace(".default", "") in report["dropped"]:
            parameter.zero_()
    expected = entry.outputs.of_transformers(model, tokens)
    tolerance = TOLERANCES.get(name, entry.tolerance)
    assert relative_error(before.numpy(), expected) > 2 * tolerance

    monkeypatch.setenv("LORA", str(file))
    actual = entry.outputs.of_llama_cpp(convert(base, tmp_path / "base.gguf"), tokens)
    assert relative_error(actual, expected) < tolerance

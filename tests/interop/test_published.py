"""What published folders have that transformers does not save today, and what is said of them."""

import json
from pathlib import Path

import gguf
import pytest
import test_experts
import test_gemma
import tiny
import torch
import vocabularies
from architectures import Architecture, Settings, flaw, refusal
from harness import convert, folder_tensors, gguf_tensors, read_json, tensorferry, write_json
from projectors import rewrite_tensors
from test_dense import COHERE

LLAMA = Architecture("llama")


def change(file: Path, settings: Settings) -> None:
    write_json(file, (read_json(file) if file.exists() else {}) | settings)


@pytest.mark.parametrize("entry", [LLAMA, COHERE, test_experts.FIRST["mixtral"]], ids=lambda x: x.model_type)
def test_autogptqs_biases_are_dropped_only_if_they_are_zero(entry: Architecture, tmp_path: Path) -> None:
    folder = tmp_path / "model"
    entry.save(folder)
    plain = convert(folder, tmp_path / "plain.gguf")
    matrices = {name: x for name, x in folder_tensors(folder).items() if x.dim() == 2 and ".layers." in name}
    biases = {name.replace(".weight", ".bias"): torch.zeros(len(x)) for name, x in matrices.items()}
    rewrite_tensors(folder, lambda tensors: tensors | biases)
    assert gguf_tensors(convert(folder, tmp_path / "zeros.gguf")) == gguf_tensors(plain)

    biases["model.layers.1.self_attn.v_proj.bias"][-1] = 1e-3
    rewrite_tensors(folder, lambda tensors: tensors | biases)
    assert "v_proj.bias" in refusal(folder, tmp_path / "biased.gguf")


@pytest.mark.parametrize("entry", [test_gemma.EARLIER["gemma2"], COHERE], ids=lambda x: x.model_type)
def test_a_head_for_which_llama_cpp_has_no_place_must_be_a_copy(entry: Architecture, tmp_path: Path) -> None:
    folder = tmp_path / "model"
    head = entry.save(folder).lm_head.weight.clone()
    rewrite_tensors(folder, lambda tensors: tensors | {"lm_head.weight": head})
    assert "output.weight" not in gguf_tensors(convert(folder, tmp_path / "copy.gguf"))
    head[-1, -1] += 1
    rewrite_tensors(folder, lambda tensors: tensors | {"lm_head.weight": head})
    assert "head" in refusal(folder, tmp_path / "trained.gguf")


@pytest.mark.parametrize(
    ("entry", "settings", "words"),
    [
        (test_gemma.EARLIER["gemma2"], {"final_logit_softcapping": None}, "output logits"),
        (test_gemma.EARLIER["gemma2"], {"attn_logit_softcapping": None}, "attention logits"),
        (test_experts.FIRST["qwen3-moe"], {"norm_topk_prob": False}, "norm_topk_prob"),
        (Architecture("mistral"), {"sliding_window": 64}, "only 64 tokens"),
    ],
)
def test_settings_that_llama_cpp_ignores(
    entry: Architecture, settings: Settings, words: str, tmp_path: Path
) -> None:
    entry.save(tmp_path / "model", settings)
    assert words in flaw(tmp_path / "model", tmp_path / "model.gguf")


def test_a_reward_model_is_called_one(tmp_path: Path) -> None:
    tiny.save("LlamaForSequenceClassification", LLAMA.all_settings({"num_labels": 1}), tmp_path / "model")
    vocabularies.qwen(tmp_path / "model")
    assert "reward model" in refusal(tmp_path / "model", tmp_path / "model.gguf")


def test_a_wrapper_is_not_blamed_and_its_tower_is_mentioned(tmp_path: Path) -> None:
    folder = tmp_path / "model"
    LLAMA.save(folder)
    text = read_json(folder / "config.json")
    wrapper = {"model_type": "new_vlm", "vision_config": {}}
    write_json(folder / "config.json", wrapper | {"text_config": text | {"model_type": "new_lm"}})
    assert "`new_lm`, the language model of `new_vlm`" in refusal(folder, tmp_path / "model.gguf")
    write_json(folder / "config.json", wrapper | {"text_config": text})
    assert "no-projector" in tensorferry("convert", folder, tmp_path / "model.gguf", "--json")


def test_rotated_weights_are_refused_both_ways(tmp_path: Path) -> None:
    folder = tmp_path / "model"
    LLAMA.save(folder)
    file = convert(folder, tmp_path / "rotated.gguf", "--meta", "prism.hadamard.version=1")
    assert "hadamard" in refusal(file, tmp_path / "back")
    write_json(folder / "hadamard_packing.json", {"tensors": [{"name": "lm_head.weight"}]})
    assert "hadamard" in refusal(folder, tmp_path / "model.gguf")


def test_suppressed_tokens_go_both_ways(tmp_path: Path) -> None:
    LLAMA.save(tmp_path / "model")
    change(tmp_path / "model/generation_config.json", {"suppress_tokens": [7, 9]})
    file = convert(tmp_path / "model", tmp_path / "model.gguf")
    field = gguf.GGUFReader(file).fields["tokenizer.ggml.suppress_tokens"]
    assert (field.types[-1].name, field.contents()) == ("INT32", [7, 9])
    assert read_json(convert(file, tmp_path / "back") / "generation_config.json")["suppress_tokens"] == [7, 9]


def test_a_token_without_a_row_matters_only_if_chats_have_it(tmp_path: Path) -> None:
    folder = tmp_path / "model"
    test_gemma.EARLIER["gemma3"].save(folder)
    write_json(folder / "added_tokens.json", {"<image_soft_token>": vocabularies.ROWS})
    report = json.loads(tensorferry("convert", folder, tmp_path / "model.gguf", "--json"))
    assert {notice["code"]: notice["kind"] for notice in report["notices"]}["tokens-left-out"] == "note"
    (folder / "chat_template.jinja").write_text("<image_soft_token>{{ messages }}")
    assert "<image_soft_token>" in flaw(folder, tmp_path / "chat.gguf")

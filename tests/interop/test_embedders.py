"""Models that embed or score a text. test_encoders.py has BERT's family and T5."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest
import tiny
import torch
import vocabularies
from architectures import EMBEDDINGS, SIZES, WIDE, Architecture, Outputs, Settings, flaw, quantised, refusal
from harness import assert_identical, convert, llama_cpp, load_whole, read_json, relative_error, write_json
from safetensors.torch import load_file, save_file
from test_dense import FULL, SLIDING, TIED, UNTIED, rope, variant
from test_text_halves import QWEN3_VL
from tiny import GELU
from tokenizers import Tokenizer
from transformers import Qwen3ForCausalLM
from vocabularies import ROWS, Encode

UNGROUPED = {key: value for key, value in SIZES.items() if key != "num_key_value_heads"}
POOLINGS = {
    "mean_tokens": lambda states: states.mean(0),
    "cls_token": lambda states: states[0],
    "lasttoken": lambda states: states[-1],
}
# The ids that `with_answers` gives `yes` and `no`.
ANSWERS = [ROWS - 2, ROWS - 1]


def scores_in_llama_cpp(file: Path, tokens: list[int]) -> Any:
    return llama_cpp(file, classify=tokens)["scores"]


def logits(model: Any, tokens: list[int]) -> torch.Tensor:
    return model(torch.tensor([tokens])).logits[0]


def probabilities(model: Any, tokens: list[int]) -> torch.Tensor:
    return logits(model, tokens).softmax(0)


def answer_probabilities(model: Any, tokens: list[int]) -> torch.Tensor:
    return logits(model, tokens)[-1, ANSWERS].softmax(0)


def score_probabilities(model: Any, tokens: list[int]) -> torch.Tensor:
    score = logits(model, tokens).sigmoid()
    return torch.cat([score, 1 - score])


def with_answers(folder: Path) -> Encode:
    encode = vocabularies.qwen(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    fillers = [f"<{index}>" for index in range(tokenizer.get_vocab_size(), ANSWERS[0])]
    tokenizer.add_tokens([*fillers, "yes", "no"])
    tokenizer.save(str(folder / "tokenizer.json"))
    return encode


def with_model_card(folder: Path) -> None:
    (folder / "README.md").write_text("---\nlicense: apache-2.0\n---\n# Qwen3-Reranker-0.6B\n")


def add_modules(folder: Path, pooling: str, dense_widths: list[int]) -> None:
    """Makes the folder one of sentence-transformers, with a Dense layer for each width."""
    width = read_json(folder / "config.json")["hidden_size"]
    kinds = ["Transformer", "Pooling", *["Dense"] * len(dense_widths), "Normalize"]
    paths = [f"{index}_{kind}" if index else "" for index, kind in enumerate(kinds)]
    modules = [
        {
            "idx": index,
            "name": str(index),
            "path": paths[index],
            "type": f"sentence_transformers.models.{kind}",
        }
        for index, kind in enumerate(kinds)
    ]
    write_json(folder / "modules.json", modules)
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": 100, "do_lower_case": False})
    (folder / "1_Pooling").mkdir()
    modes = {f"pooling_mode_{mode}": mode == pooling for mode in POOLINGS}
    write_json(folder / "1_Pooling/config.json", modes | {"word_embedding_dimension": width})
    generator = torch.Generator().manual_seed(0)
    for path, outputs in zip(paths[2:], dense_widths, strict=False):
        (folder / path).mkdir()
        plain = {"bias": False, "activation_function": "torch.nn.modules.linear.Identity"}
        write_json(folder / path / "config.json", plain | {"in_features": width, "out_features": outputs})
        weight = torch.randn(outputs, width, generator=generator) * width**-0.5
        save_file({"linear.weight": weight}, folder / path / "model.safetensors")
        width = outputs


def modernbert_as_published(config: Settings) -> None:
    ropes = config.pop("rope_parameters")
    config |= {
        "global_rope_theta": ropes[FULL]["rope_theta"],
        "local_rope_theta": ropes[SLIDING]["rope_theta"],
    }
    config["global_attn_every_n_layers"] = config.pop("layer_types").index(FULL, 1)


def nomic_as_published(config: Settings) -> None:
    config["rotary_emb_base"] = config.pop("rope_parameters")["rope_theta"]
    config |= {"activation_function": "swiglu", "n_positions": 8192}
    for new, old in {
        "hidden_size": "n_embd",
        "num_hidden_layers": "n_layer",
        "num_attention_heads": "n_head",
        "intermediate_size": "n_inner",
        "layer_norm_eps": "layer_norm_epsilon",
        "max_position_embeddings": "max_trained_positions",
    }.items():
        config[old] = config.pop(new)


def embedder(class_name: str, settings: Settings, **options: Any) -> Architecture:
    outputs = Outputs(
        EMBEDDINGS.of_llama_cpp, lambda model, tokens: EMBEDDINGS.of_transformers(model.base_model, tokens)
    )
    return Architecture(class_name, settings, class_name=class_name, outputs=outputs, **options)


EMBEDDINGGEMMA = embedder(
    "Gemma3TextModel",
    {"use_bidirectional_attention": True, "num_hidden_layers": 7, "sliding_window": 12}
    | {"head_dim": 32, "query_pre_attn_scalar": 32},
    tolerance=GELU,
    vocabulary=vocabularies.gemma,
)
EUROBERT = embedder("EuroBertModel", rope(), vocabulary=vocabularies.llama3)
MODERNBERT = embedder(
    "ModernBertModel",
    {"num_hidden_layers": 5, "local_attention": 12, "cls_token_id": 1, "sep_token_id": 2},
    sizes=UNGROUPED,
    tolerance=GELU,
    vocabulary=vocabularies.gpt2,
    respell=modernbert_as_published,
)
MODERNBERT_ROPE = {FULL: rope()["rope_parameters"], SLIDING: rope(rope_theta=300.0)["rope_parameters"]}
NOMIC = embedder(
    "NomicBertModel", rope(), sizes=UNGROUPED, vocabulary=vocabularies.wordpiece, respell=nomic_as_published
)
QWEN3_RERANKER = Architecture(
    "qwen3",
    {"head_dim": 32},
    vocabulary=with_answers,
    outputs=Outputs(scores_in_llama_cpp, answer_probabilities),
    edit=lambda folder: write_json(
        folder / "config.json",
        read_json(folder / "config.json") | {"_name_or_path": "Qwen/Qwen3-Reranker-4B"},
    ),
    spellings=["v5", "v4"],
    wide=None,
)
QWEN3_CLASSIFIER = Architecture(
    "qwen3",
    {"head_dim": 32, "num_labels": 12},
    class_name="Qwen3ForSequenceClassification",
    outputs=Outputs(scores_in_llama_cpp, probabilities),
    spellings=["v5", "v4"],
)

EMBEDDERS = {
    "embeddinggemma": EMBEDDINGGEMMA,
    "embeddinggemma-scalar": variant(EMBEDDINGGEMMA, {"query_pre_attn_scalar": 12}, offline=False),
    "eurobert": EUROBERT,
    "eurobert-masked": variant(EUROBERT, {}, class_name="EuroBertForMaskedLM"),
    "modernbert": MODERNBERT,
    "modernbert-masked": variant(
        MODERNBERT,
        {"rope_parameters": MODERNBERT_ROPE, "layer_types": [FULL, SLIDING, FULL, SLIDING, FULL]},
        class_name="ModernBertForMaskedLM",
    ),
    "modernbert-classifier": replace(
        MODERNBERT,
        settings=MODERNBERT.settings | {"classifier_pooling": "mean", "num_labels": 12},
        class_name="ModernBertForSequenceClassification",
        outputs=Outputs(scores_in_llama_cpp, logits),
        spellings=["v5", "v4"],
    ),
    "modernbert-silu": variant(
        MODERNBERT,
        {
            "hidden_activation": "silu",
            "classifier_activation": "silu",
            "classifier_pooling": "cls",
            "num_labels": 12,
        },
        class_name="ModernBertForSequenceClassification",
        outputs=Outputs(scores_in_llama_cpp, logits),
        spellings=["v5", "v4"],
    ),
    "nomic-bert": NOMIC,
    "nomic-bert-masked": variant(
        NOMIC, {}, class_name="NomicBertForMaskedLM", save_options={"save_original_format": False}
    ),
    "qwen3-reranker": variant(QWEN3_RERANKER, UNTIED),
    "qwen3-reranker-tied": variant(QWEN3_RERANKER, TIED, edit=with_model_card, offline=False),
    "qwen3-vl-reranker": replace(QWEN3_RERANKER, settings=QWEN3_VL.settings, class_name=QWEN3_VL.class_name),
    "qwen3-classifier": QWEN3_CLASSIFIER,
    "qwen3-one-score": variant(
        QWEN3_CLASSIFIER, {"num_labels": 1}, outputs=Outputs(scores_in_llama_cpp, score_probabilities)
    ),
}
BERT = embedder("BertModel", {}, sizes=UNGROUPED, vocabulary=vocabularies.wordpiece)
# For `cargo test`.
OUTLINES = {
    "embeddinggemma-dense": replace(EMBEDDINGGEMMA, edit=lambda to: add_modules(to, "mean_tokens", [80, 64]))
}


@pytest.mark.parametrize("name", EMBEDDERS)
def test_architecture(name: str, tmp_path: Path) -> None:
    EMBEDDERS[name].check(tmp_path)


@pytest.mark.parametrize("name", quantised(EMBEDDERS))
def test_quantised(name: str, tmp_path: Path) -> None:
    EMBEDDERS[name].check_quantised(tmp_path)


def test_a_quantised_reranker_answers_as_its_rounded_weights_do(tmp_path: Path) -> None:
    tokens = tiny.token_ids(48)
    QWEN3_RERANKER.save(tmp_path / "model", WIDE)
    file = convert(tmp_path / "model", tmp_path / "model.gguf", "--dtype", "q4_k_m")
    rounded = load_whole(Qwen3ForCausalLM, convert(file, tmp_path / "back", "--dtype", "f32"))
    expected = answer_probabilities(rounded, tokens).numpy()
    assert scores_in_llama_cpp(file, tokens) == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize(
    ("entry", "pooling", "dense_widths"),
    [
        (EMBEDDINGGEMMA, "mean_tokens", [80, 64]),
        (EMBEDDINGGEMMA, "mean_tokens", [64]),
        (MODERNBERT, "cls_token", []),
        (BERT, "cls_token", []),
        (EUROBERT, "lasttoken", []),
    ],
)
def test_sentence_embedding(
    entry: Architecture, pooling: str, dense_widths: list[int], tmp_path: Path
) -> None:
    folder, tokens = tmp_path / "model", tiny.token_ids(48)
    expected = POOLINGS[pooling](entry.outputs.of_transformers(entry.save(folder), tokens))
    add_modules(folder, pooling, dense_widths)
    dense_files = sorted(folder.glob("*_Dense/model.safetensors"))
    for dense in dense_files:
        expected = load_file(dense)["linear.weight"] @ expected
    file = convert(folder, tmp_path / "model.gguf")
    assert relative_error(llama_cpp(file, embed=tokens, pooled=True)["embeddings"], expected) < GELU

    back = convert(file, tmp_path / "back")
    for settings in [folder / "modules.json", folder / "sentence_bert_config.json", *folder.glob("*/*.json")]:
        assert read_json(back / settings.relative_to(folder)) == read_json(settings)
    for dense in dense_files:
        assert_identical(load_file(back / dense.relative_to(folder)), load_file(dense))


@pytest.mark.parametrize(
    ("name", "settings", "words"),
    [
        ("eurobert", {"head_dim": 32}, "heads of 16 values"),
        ("modernbert", {"hidden_activation": "relu"}, "the config has relu"),
        ("modernbert", {"norm_bias": True}, "biases"),
        ("modernbert", {"layer_types": [FULL, SLIDING, FULL, FULL, SLIDING]}, "layer_types"),
        ("modernbert-classifier", {"classifier_activation": "relu"}, "classifier_activation"),
        ("nomic-bert", {"hidden_act": "gelu"}, "SwiGLU"),
    ],
)
def test_what_llama_cpp_would_get_wrong_is_refused(
    name: str, settings: Settings, words: str, tmp_path: Path
) -> None:
    EMBEDDERS[name].save(tmp_path / "model", settings)
    assert words in refusal(tmp_path / "model", tmp_path / "model.gguf")


def test_the_layout_of_sentence_transformers_6(tmp_path: Path) -> None:
    folder = tmp_path / "model"
    BERT.save(folder)
    add_modules(folder, "mean_tokens", [])
    write_json(folder / "1_Pooling/config.json", {"embedding_dimension": 64, "pooling_mode": "cls"})
    write_json(folder / "sentence_bert_config.json", {"transformer_task": "feature-extraction"})
    tokenizer_config = folder / "tokenizer_config.json"
    write_json(tokenizer_config, read_json(tokenizer_config) | {"model_max_length": 70})
    back = convert(convert(folder, tmp_path / "model.gguf"), tmp_path / "back")
    assert read_json(back / "1_Pooling/config.json")["pooling_mode_cls_token"]
    assert read_json(back / "sentence_bert_config.json")["max_seq_length"] == 70


@pytest.mark.parametrize(
    ("file", "settings", "words"),
    [
        ("1_Pooling/config.json", {"pooling_mode_max_tokens": True}, "kind of pooling"),
        ("1_Pooling/config.json", {"include_prompt": False}, "prompt"),
        ("sentence_bert_config.json", {"do_lower_case": True}, "do_lower_case"),
    ],
)
def test_modules_that_llama_cpp_lacks_are_inexact(
    file: str, settings: Settings, words: str, tmp_path: Path
) -> None:
    folder = tmp_path / "model"
    EUROBERT.save(folder)
    add_modules(folder, "mean_tokens", [])
    write_json(folder / file, read_json(folder / file) | settings)
    assert words in flaw(folder, tmp_path / "model.gguf")


def test_an_uncased_bert_may_ask_for_lower_case_but_not_for_a_dense_layer(tmp_path: Path) -> None:
    for name, dense_widths in ("plain", []), ("dense", [64]):
        BERT.save(tmp_path / name)
        add_modules(tmp_path / name, "mean_tokens", dense_widths)
        write_json(tmp_path / name / "sentence_bert_config.json", {"do_lower_case": True})
    convert(tmp_path / "plain", tmp_path / "plain.gguf")
    assert "Dense layer" in flaw(tmp_path / "dense", tmp_path / "dense.gguf")

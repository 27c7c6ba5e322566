"""The recipes of BERT's family and T5: llama.cpp computes what transformers does."""

from pathlib import Path

import pytest
import tiny
import torch
import transformers
import vocabularies
from architectures import EMBEDDINGS, WIDE, Architecture, flaw
from harness import (
    TEXTS,
    convert,
    llama_cpp,
    llama_program,
    llama_token_ids,
    load_whole,
    read_json,
    relative_error,
    write_json,
)
from safetensors.torch import load_file, save_file
from tiny import EXACT, GELU, SIZES, SPELLINGS, Case
from vocabularies import ROWS

BERT = {key: value for key, value in SIZES.items() if key != "num_key_value_heads"}
ROBERTA = BERT | {"type_vocab_size": 1}
DISTILBERT = {"vocab_size": ROWS, "dim": 64, "hidden_dim": 96, "n_layers": 2, "n_heads": 4}
T5 = {"vocab_size": ROWS, "d_model": 64, "d_ff": 96, "d_kv": 8, "num_layers": 2, "num_heads": 4}
ENCODERS = {
    "BertModel": BERT,
    "BertForPreTraining": BERT,
    "RobertaModel": ROBERTA,
    "XLMRobertaForMaskedLM": ROBERTA | {"pad_token_id": 3},
    "CamembertModel": BERT,
    "DistilBertModel": DISTILBERT,
    "DistilBertForMaskedLM": DISTILBERT,
}


def encoder(model_type: str, class_name: str, sizes: dict[str, int], wide: dict[str, int]) -> Architecture:
    vocabulary = vocabularies.t5 if model_type == "t5" else vocabularies.wordpiece
    return Architecture(
        model_type, sizes=sizes, wide=wide, class_name=class_name, vocabulary=vocabulary, outputs=EMBEDDINGS
    )


TABLE = {
    "bert": encoder("bert", "BertModel", BERT, WIDE),
    "roberta": encoder("roberta", "RobertaModel", ROBERTA, WIDE),
    "distilbert": encoder("distilbert", "DistilBertModel", DISTILBERT, {"dim": 256, "hidden_dim": 256}),
    "t5": encoder("t5", "T5EncoderModel", T5, {"d_model": 256, "d_ff": 256}),
}


@pytest.mark.parametrize("name", TABLE)
def test_quantised(name: str, tmp_path: Path) -> None:
    TABLE[name].check_quantised(tmp_path)


@pytest.mark.parametrize("spelling", ["v5", "sparse"])
@pytest.mark.parametrize("class_name", ENCODERS)
def test_embeddings(class_name: str, spelling: str, tmp_path: Path) -> None:
    case = Case(class_name, vocabularies.wordpiece, ENCODERS[class_name])
    folder, tokens = tmp_path / "model", tiny.token_ids(48)
    encode = case.save(folder, spelling)
    file = convert(folder, tmp_path / "model.gguf")

    expected = case.load(folder).base_model(torch.tensor([tokens])).last_hidden_state[0]
    assert relative_error(llama_cpp(file, embed=tokens)["embeddings"], expected) < GELU
    assert llama_token_ids(file, TEXTS) == list(map(encode, TEXTS))

    back = convert(file, tmp_path / "back")
    restored = transformers.AutoModel.from_pretrained(back, attn_implementation="eager")
    assert torch.equal(restored(torch.tensor([tokens])).last_hidden_state[0], expected)
    assert transformers.AutoTokenizer.from_pretrained(back)(TEXTS).input_ids == list(map(encode, TEXTS))


@pytest.mark.parametrize("labels", [1, 2, 12])
@pytest.mark.parametrize("family", ["Bert", "XLMRoberta"])
def test_classifier_scores(family: str, labels: int, tmp_path: Path) -> None:
    case = Case(f"{family}ForSequenceClassification", vocabularies.wordpiece, BERT | {"num_labels": labels})
    folder, tokens = tmp_path / "model", tiny.token_ids(48)
    case.save(folder)
    file = convert(folder, tmp_path / "model.gguf", "--set", "scores_pairs=false")
    original = case.load(folder)
    expected = original(torch.tensor([tokens])).logits[0]
    assert llama_cpp(file, classify=tokens)["scores"] == pytest.approx(expected.numpy(), abs=5e-3)

    back = convert(file, tmp_path / "back")
    restored = load_whole(transformers.AutoModelForSequenceClassification, back, attn_implementation="eager")
    assert restored.config.id2label == original.config.id2label
    assert torch.equal(restored(torch.tensor([tokens])).logits[0], expected)


def test_only_a_bert_that_scores_pairs_is_inexact(tmp_path: Path) -> None:
    heads = {"reranker": ["LABEL_0"], "inference": ["entailment", "neutral"], "mood": ["sad", "glad"]}
    for name, labels in heads.items():
        settings = BERT | {"id2label": dict(enumerate(labels))}
        Case("BertForSequenceClassification", vocabularies.wordpiece, settings).save(tmp_path / name)
    for name in "reranker", "inference":
        assert "token type" in flaw(tmp_path / name, tmp_path / f"{name}.gguf")
    convert(tmp_path / "mood", tmp_path / "mood.gguf")


def test_a_reranker_comes_back_from_llama_quantize(tmp_path: Path) -> None:
    """That program drops the first axis of the head and of the token types."""
    case = Case("RobertaForSequenceClassification", vocabularies.wordpiece, ROBERTA | {"num_labels": 1})
    folder, tokens = tmp_path / "model", torch.tensor([tiny.token_ids(48)])
    case.save(folder)
    llama_program("llama-quantize", convert(folder, tmp_path / "model.gguf"), tmp_path / "q.gguf", "q8_0", 1)
    back = convert(tmp_path / "q.gguf", tmp_path / "back", "--dtype", "f32")
    restored = load_whole(transformers.AutoModelForSequenceClassification, back)
    assert restored(tokens).logits.item() == pytest.approx(case.load(folder)(tokens).logits.item(), abs=0.03)
    assert transformers.AutoTokenizer.from_pretrained(back).model_max_length == 510


def test_an_added_token_is_found_whatever_its_case(tmp_path: Path) -> None:
    folder, texts = tmp_path / "model", ["a zzTop fox", "a ZZTOP fox"]
    Case("BertModel", vocabularies.wordpiece, BERT).save(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["zzTop"])
    tokenizer.save_pretrained(folder)
    file, expected = convert(folder, tmp_path / "model.gguf"), tokenizer(texts).input_ids
    assert llama_token_ids(file, texts) == expected
    assert (
        transformers.AutoTokenizer.from_pretrained(convert(file, tmp_path / "back"))(texts).input_ids
        == expected
    )


def test_an_original_t5_from_another_tool_comes_back_scaled(tmp_path: Path) -> None:
    """llama.cpp's converter keeps a tied head as a copy, and neither scales nor has a key for it."""
    case, folder = Case("T5ForConditionalGeneration", vocabularies.t5, T5), tmp_path / "model"
    case.save(folder)
    original, weights = case.load(folder), load_file(folder / "model.safetensors")
    save_file(weights | {"lm_head.weight": weights["shared.weight"].clone()}, folder / "model.safetensors")
    write_json(folder / "config.json", read_json(folder / "config.json") | {"scale_decoder_outputs": False})
    file = convert(folder, tmp_path / "model.gguf", "--drop-meta", "transformers.*")
    tokens, restored = torch.tensor([tiny.token_ids(24)]), case.load(convert(file, tmp_path / "back"))
    assert torch.equal(*(model(tokens, decoder_input_ids=tokens).logits for model in (restored, original)))


def test_t5_encoder_alone(tmp_path: Path) -> None:
    case, folder, tokens = (
        Case("T5EncoderModel", vocabularies.t5, T5),
        tmp_path / "model",
        tiny.token_ids(150),
    )
    case.save(folder)
    file = convert(folder, tmp_path / "model.gguf")
    expected = case.load(folder)(torch.tensor([tokens])).last_hidden_state[0]
    assert relative_error(llama_cpp(file, embed=tokens)["embeddings"], expected) < EXACT
    restored = case.load(convert(file, tmp_path / "back"))(torch.tensor([tokens])).last_hidden_state[0]
    assert torch.equal(restored, expected)


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("version", ["original", "v1.1"])
def test_t5(version: str, spelling: str, tmp_path: Path) -> None:
    newer = {
        "feed_forward_proj": "gated-gelu",
        "tie_word_embeddings": False,
        "num_layers": 3,
        "num_decoder_layers": 2,
    }
    case = Case("T5ForConditionalGeneration", vocabularies.t5, T5 | (newer if version == "v1.1" else {}))
    folder, source, target = tmp_path / "model", tiny.token_ids(150), tiny.token_ids(24, seed=1)
    encode = case.save(folder, spelling)
    if version == "v1.1":
        # transformers 5 makes a new T5 with a tied head whatever the config says, but loads an untied one.
        weights = load_file(folder / "model.safetensors")
        weights["lm_head.weight"] = weights["shared.weight"].flip(0)
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
    if spelling == "v4":
        config = read_json(folder / "config.json")
        config["tie_word_embeddings"] = config.pop("scale_decoder_outputs")
        write_json(folder / "config.json", config)
    file = convert(folder, tmp_path / "model.gguf")

    expected = case.load(folder)(torch.tensor([source]), decoder_input_ids=torch.tensor([target])).logits[0]
    actual = llama_cpp(file, encoder_tokens=source, logits=target)["logits"]
    assert relative_error(actual, expected) < (EXACT if version == "original" else GELU)
    assert llama_token_ids(file, TEXTS) == list(map(encode, TEXTS))

    back = convert(file, tmp_path / "back")
    restored = case.load(back)(torch.tensor([source]), decoder_input_ids=torch.tensor([target])).logits[0]
    assert relative_error(restored.numpy(), expected) < EXACT
    assert transformers.AutoTokenizer.from_pretrained(back)(TEXTS).input_ids == list(map(encode, TEXTS))

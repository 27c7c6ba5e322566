"""Published models, downloaded from Hugging Face."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import harness
import pytest
import torch
import transformers
from harness import (
    TEXTS,
    assert_identical,
    convert,
    folder_tensors,
    llama_cpp,
    llama_program,
    llama_token_ids,
    load_whole,
    relative_error,
    tensorferry,
)
from tokenizers import Tokenizer

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PYTHIA = "EleutherAI/pythia-70m"
MODERNBERT = "answerdotai/ModernBERT-base"
GPT2 = "openai-community/gpt2"
DISTILGPT2 = "distilbert/distilgpt2"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
ROBERTA = "FacebookAI/roberta-base"
XLM_ROBERTA = "FacebookAI/xlm-roberta-base"
DISTILBERT = "distilbert/distilbert-base-uncased"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
T5 = "google-t5/t5-small"
FLAN = "google/flan-t5-small"
FILES = [
    "model.safetensors",
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "spiece.model",
    "1_Pooling/config.json",
]
SPECIAL_TEXTS = {
    SMOL: [
        "<|im_start|>user\nHi 123<|im_end|>\n<|im_start|>assistant\n",
        "한국어 텍스트",
        "  lead and trail  ",
    ],
    GPT2: ["one<|endoftext|>two", "한국어 텍스트", "  lead and trail  "],
    PYTHIA: ["one<|endoftext|>two", "한국어 텍스트", "  lead and trail  "],
    MODERNBERT: ["Paris is the[MASK] of France. [SEP] Yes", "한국어 텍스트"],
    # No Hangul here: under uncased WordPiece, llama.cpp drops its vowels.
    MINILM: ["Paris is the [MASK] of France. [SEP] Yes", "  lead and trail  "],
    ROBERTA: ["one</s>two", "한국어 텍스트", "  lead and trail  "],
    XLM_ROBERTA: ["one</s>two", "한국어 텍스트", "ﬁne Ｗｉｄｅ ①"],
    T5: ["The <extra_id_0> walks in <extra_id_1> park", "한국어 텍스트", "ﬁne Ｗｉｄｅ ①"],
}
PROMPT = "The capital of France is"
AsGguf = Callable[[str], Path]


def case(name: str, *more: object) -> Any:
    return pytest.param(name, *more, marks=[pytest.mark.extra] if name in (SMOL, PYTHIA, MODERNBERT) else [])


def download(name: str) -> Path:
    return harness.download(name, *FILES)


@pytest.fixture(scope="module")
def as_gguf(tmp_path_factory: pytest.TempPathFactory) -> AsGguf:
    """Converts a model to f32, once."""

    @cache
    def converted(name: str) -> Path:
        # llama.cpp gives both texts of a pair the first token type, and so does the reranker's test.
        options = ["--allow-inexact"] if name == RERANKER else []
        return convert(download(name), tmp_path_factory.mktemp("real") / "m.gguf", "--dtype", "f32", *options)

    return converted


def encode(folder: Path, text: str) -> list[int]:
    """By `tokenizers` itself, because transformers 5 drops SmolLM2's splitting of digits."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_padding()
    return list(tokenizer.encode(text).ids)


def load(auto_class: Any, name: str, **settings: object) -> Any:
    return auto_class.from_pretrained(download(name), dtype=torch.float32, **settings)


def load_bf16(folder: Path) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)


def generate(folder: Path) -> str:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = model.generate(**tokenizer(PROMPT, return_tensors="pt"), max_new_tokens=16, do_sample=False)
    text: str = tokenizer.decode(ids[0])
    assert len(text) > len(PROMPT) + 5
    return text


def tensor_hashes(file: Path) -> dict[str, str]:
    """By llama.cpp's program, since the gguf package takes many seconds over a real vocabulary."""
    lines = llama_program("llama-gguf-hash", "--xxh64", file).splitlines()
    hashes = {line.rpartition(":")[2]: line.split()[1] for line in lines if f"{file}:" in line}
    assert len(hashes) > 50
    return hashes


def test_gpt2_to_torch_and_back(tmp_path: Path) -> None:
    original = download(GPT2)
    as_torch = convert(original, tmp_path / "torch", "--to", "torch")
    back = convert(as_torch, tmp_path / "back", "--to", "safetensors")

    assert_identical(torch.load(as_torch / "pytorch_model.bin", mmap=True), folder_tensors(original))
    assert_identical(folder_tensors(back), folder_tensors(original))
    assert generate(original) == generate(as_torch) == generate(back)


@pytest.mark.parametrize("name", [case(name) for name in SPECIAL_TEXTS])
def test_token_ids(name: str, as_gguf: AsGguf) -> None:
    texts = TEXTS + SPECIAL_TEXTS[name]
    assert llama_token_ids(as_gguf(name), texts) == [encode(download(name), text) for text in texts]


@pytest.mark.parametrize(("name", "tolerance"), [case(SMOL, 1e-3), case(PYTHIA, 2e-2), (GPT2, 2e-2)])
def test_logits(name: str, tolerance: float, as_gguf: AsGguf) -> None:
    tokens = encode(download(name), " ".join(TEXTS[:4]))
    expected = load(transformers.AutoModelForCausalLM, name)(torch.tensor([tokens])).logits[0]
    assert relative_error(llama_cpp(as_gguf(name), logits=tokens)["logits"], expected) < tolerance


def test_minilm_sentence_embedding(as_gguf: AsGguf) -> None:
    tokens = encode(download(MINILM), TEXTS[1])
    expected = load(transformers.AutoModel, MINILM)(torch.tensor([tokens])).last_hidden_state[0].mean(0)
    assert (
        relative_error(llama_cpp(as_gguf(MINILM), embed=tokens, pooled=True)["embeddings"], expected) < 2e-2
    )


@pytest.mark.parametrize("name", [ROBERTA, XLM_ROBERTA, DISTILBERT, case(MODERNBERT)])
def test_token_embeddings(name: str, as_gguf: AsGguf) -> None:
    tokens = encode(download(name), TEXTS[1])
    # llama.cpp has only the tanh form of GELU, which by itself moves RoBERTa's largest values by 0.09.
    key = {DISTILBERT: "activation", MODERNBERT: "hidden_activation"}.get(name, "hidden_act")
    as_llama_cpp = {key: "gelu_new"}
    expected = load(transformers.AutoModel, name, **as_llama_cpp)(torch.tensor([tokens])).last_hidden_state[0]
    assert relative_error(llama_cpp(as_gguf(name), embed=tokens)["embeddings"], expected) < 2e-2


def test_reranker_score(as_gguf: AsGguf) -> None:
    """With the first token type throughout, which is all that llama.cpp has."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(download(RERANKER))
    query, document = "Which city is the capital of France?", "Paris is the capital of France."
    tokens = tokenizer(query, document).input_ids
    expected = load(transformers.AutoModelForSequenceClassification, RERANKER)(torch.tensor([tokens]))
    score = pytest.approx(expected.logits.item(), abs=1e-2)
    assert llama_cpp(as_gguf(RERANKER), classify=tokens)["scores"].item() == score

    # This program joins the pair itself, by the file's settings.
    printed = llama_program(
        "llama-embedding",
        "--model",
        as_gguf(RERANKER),
        "--embd-normalize",
        -1,
        "--prompt",
        f"{query}\t{document}",
    )
    assert float(printed.split("rerank score 0:")[1].split()[0]) == score


@pytest.mark.parametrize(
    ("name", "auto_class"),
    [(GPT2, "CausalLM"), case(PYTHIA, "CausalLM"), (T5, "Seq2SeqLM"), (FLAN, "Seq2SeqLM")],
)
def test_the_way_back(name: str, auto_class: str, as_gguf: AsGguf, tmp_path: Path) -> None:
    back, auto = convert(as_gguf(name), tmp_path / "back"), getattr(transformers, f"AutoModelFor{auto_class}")
    ids = torch.tensor([encode(download(name), PROMPT)])
    found, expected = (model(ids, labels=ids).logits for model in (load_whole(auto, back), load(auto, name)))
    # The original T5's last norm has been multiplied by the outputs' scale, and divided again.
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4 if name == T5 else 0)
    for text in TEXTS + SPECIAL_TEXTS.get(name, []):
        assert encode(back, text) == encode(download(name), text)


@pytest.mark.parametrize("name", [MINILM, ROBERTA, XLM_ROBERTA, DISTILBERT, RERANKER, case(MODERNBERT)])
def test_the_way_back_of_an_encoder(name: str, as_gguf: AsGguf, tmp_path: Path) -> None:
    def hidden_states(folder: Path) -> Any:
        pair = transformers.AutoTokenizer.from_pretrained(folder)(*TEXTS[:2], return_tensors="pt")
        return transformers.AutoModel.from_pretrained(folder)(**pair).last_hidden_state

    back = convert(as_gguf(name), tmp_path / "back")
    assert torch.equal(hidden_states(back), hidden_states(download(name)))
    for text in TEXTS + SPECIAL_TEXTS.get(name, []):
        assert encode(back, text) == encode(download(name), text)


@pytest.mark.parametrize("name", [T5, FLAN])
def test_t5_logits(name: str, as_gguf: AsGguf) -> None:
    source = encode(download(name), "translate English to German: The house is wonderful.")
    target = [0, *encode(download(name), "Das Haus ist wunderbar.")]
    model = load(transformers.AutoModelForSeq2SeqLM, name)
    expected = model(torch.tensor([source]), decoder_input_ids=torch.tensor([target])).logits[0]
    actual = llama_cpp(as_gguf(name), encoder_tokens=source, logits=target)["logits"]
    assert relative_error(actual, expected) < 2e-2


@pytest.mark.parametrize("name", [case(SMOL), DISTILGPT2])
def test_to_bf16_gguf_and_back(name: str, tmp_path: Path) -> None:
    original = convert(download(name), tmp_path / "bf16", "--dtype", "bf16")
    back = convert(convert(original, tmp_path / "model.gguf", "--dtype", "bf16"), tmp_path / "back")

    models = [load_whole(transformers.AutoModelForCausalLM, back), load_bf16(download(name))]
    assert_identical(*(model.state_dict() for model in models))
    assert generate(back) == generate(original)
    for text in TEXTS + SPECIAL_TEXTS.get(name, []):
        assert encode(back, text) == encode(original, text)


@pytest.mark.parametrize("name", [case(SMOL), DISTILGPT2])
def test_quantised_from_the_hub(name: str, as_gguf: AsGguf, tmp_path: Path) -> None:
    streamed, empty_home = tmp_path / "streamed.gguf", tmp_path / "home"
    no_cache = {"HF_HOME": str(empty_home), "HF_HUB_CACHE": str(empty_home / "hub")}
    tensorferry("convert", f"hf://{name}", streamed, "--dtype", "q4_k_m", env=no_cache)
    assert not list(empty_home.rglob("*.safetensors"))

    tensors = tensor_hashes(streamed)
    assert tensors == tensor_hashes(convert(download(name), tmp_path / "local.gguf", "--dtype", "q4_k_m"))
    llama_program("llama-quantize", as_gguf(name), tmp_path / "theirs.gguf", "q4_k_m", 2)
    assert tensors == tensor_hashes(tmp_path / "theirs.gguf")
    days = "Monday, Tuesday, Wednesday,"
    options = ("--prompt", days, "--predict", 8, "--temp", 0, "--ctx-size", 256, "--threads", 1, "-no-cnv")
    assert "Thursday" in llama_program("llama-completion", "--model", streamed, *options)


@pytest.mark.parametrize("name", [case(SMOL), GPT2])
def test_an_inferred_recipe_reproduces_the_gguf(name: str, tmp_path: Path) -> None:
    port, recipe = convert(download(name), tmp_path / "port.gguf"), tmp_path / "inferred.toml"
    recipe.write_text(tensorferry("infer", download(name), port))
    assert len(recipe.read_text().splitlines()) < 60
    again = convert(download(name), tmp_path / "again.gguf", "--recipe", recipe)
    assert tensor_hashes(again) == tensor_hashes(port)
    tensorferry("diff", again, port, "--atol", 0)  # which compares shapes too

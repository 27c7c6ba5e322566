"""What trainers leave behind opens as the model that was trained."""

import base64
import shutil
import sys

import pytest
import tiny
import torch
import torch.distributed.checkpoint as dcp
import transformers
import vocabularies
from harness import (
    HERE,
    TEXTS,
    assert_identical,
    convert,
    folder_tensors,
    llama_cpp,
    llama_token_ids,
    load_whole,
    read_json,
    relative_error,
    run,
    write_json,
)
from safetensors.torch import load_file, save_file

TOKENS = tiny.token_ids(48)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    tiny.save("LlamaForCausalLM", tiny.SIZES, folder / "llama")
    run(sys.executable, HERE / "training_worker.py", folder)
    return folder


def logits(model):
    return model(torch.tensor([TOKENS])).logits[0]


def load(folder):
    return load_whole(transformers.AutoModelForCausalLM, folder)


@pytest.mark.parametrize(
    "kind",
    [
        *("dcp-app", "dcp-flat", "dcp-accelerate", "dcp-apart", "dcp-fsdp-over-tp", "dcp-safetensors"),
        *("verl", "compiled", "nested", "fsdp-over-tp", "grid", "sharded-tensor"),
    ],
)
def test_the_ranks_files_join(kind, saved, tmp_path):
    joined = load_file(convert(saved / kind, tmp_path / "out.safetensors"))
    assert_identical(joined, torch.load(saved / "whole.pt"))


@pytest.mark.parametrize(
    ("kind", "words"), [("doubtful", "`sum`"), ("mixed-steps", "`step` is 900"), ("experts", "read: experts")]
)
def test_ranks_that_make_no_one_model_are_refused(kind, words, saved, tmp_path):
    with pytest.raises(AssertionError, match=words):
        convert(saved / kind, tmp_path / "out.safetensors")


def test_transformers_runs_verls_checkpoint(saved, tmp_path):
    shards = shutil.copytree(saved / "verl-llama", tmp_path / "actor")
    shutil.copytree(saved / "llama", shards / "huggingface", ignore=shutil.ignore_patterns("*.safetensors"))
    assert torch.equal(logits(load(convert(shards, tmp_path / "out"))), logits(load(saved / "llama")))


def test_transformers_and_llama_cpp_run_a_distributed_checkpoint(saved, tmp_path):
    shards = shutil.copytree(saved / "dcp-llama", tmp_path / "shards")
    shutil.copy(saved / "llama" / "config.json", shards)
    vocabularies.llama3(shards)
    expected = logits(load(saved / "llama"))
    assert torch.equal(logits(load(convert(shards, tmp_path / "out"))), expected)
    file = convert(shards, tmp_path / "out.gguf", "--dtype", "f32")
    assert relative_error(llama_cpp(file, logits=TOKENS)["logits"], expected) < tiny.EXACT


def test_the_mean_of_shards_and_files(saved, tmp_path):
    first = torch.load(saved / "whole.pt")
    second = {name: value.cos() if value.is_floating_point() else value for name, value in first.items()}
    torch.save(second, tmp_path / "second.pt")
    others = ("--average", tmp_path / "second.pt", "--average", saved / "verl")
    mean = load_file(convert(saved / "dcp-app", tmp_path / "mean.safetensors", *others))
    expected = {name: ((2 * value + second[name]) / 3).to(value.dtype) for name, value in first.items()}
    torch.testing.assert_close(mean, expected)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"steps": torch.tensor(13)}, "steps"),
        ({"0.bias": torch.ones(3)}, "0.bias"),
        ({"x": torch.ones(1)}, "x"),
    ],
)
def test_checkpoints_that_disagree_have_no_mean(change, words, saved, tmp_path):
    torch.save(torch.load(saved / "whole.pt") | change, tmp_path / "other.pt")
    with pytest.raises(AssertionError, match=rf"error: .*\b{words}\b"):
        convert(saved / "verl", tmp_path / "mean.safetensors", "--average", tmp_path / "other.pt")


NATIVE_NAMES = {
    "model.": "",
    "embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "block_sparse_moe": "feed_forward",
    **{f"self_attn.{part}_proj": f"attention.w{part}" for part in "qkvo"},
    "self_attn": "attention",
    **{f"mlp.{part}_proj": f"feed_forward.w{n}" for n, part in enumerate(["gate", "down", "up"], 1)},
}
PARAMS = {"dim": 64, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2, "norm_eps": 1e-5}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
# The family in transformers, its settings there, and what params.json says of them.
NATIVE = {
    "llama2": ("Llama", {}, {"vocab_size": -1, "multiple_of": 32}),
    "llama3.1": (
        "Llama",
        {"rope_parameters": LLAMA3_ROPE, "max_position_embeddings": 131072},
        {"rope_theta": 5e5, "use_scaled_rope": True},
    ),
    "mistral": ("Mistral", {"head_dim": 32, "sliding_window": None}, {"hidden_dim": 96, "head_dim": 32}),
    "mixtral": (
        "Mixtral",
        {"num_local_experts": 4},
        {"hidden_dim": 96, "moe": {"num_experts": 4, "num_experts_per_tok": 2}},
    ),
}


def as_native(folder, rotates_pairs=True):
    """The makers' code rotates adjacent pairs, where transformers' rotates the halves of a head."""
    native = {}
    for name, value in folder_tensors(folder).items():
        if rotates_pairs and (heads := {"q_proj": 4, "k_proj": 2}.get(name.split(".")[-2])):
            value = value.reshape(heads, 2, -1, 64).transpose(1, 2).reshape(-1, 64)
        for old, new in NATIVE_NAMES.items():
            name = name.replace(old, new)
        native[name] = value
    return native


def save_for_two_ranks(weights, folder, by_columns):
    for rank in range(2):
        part = {
            name: value.chunk(2, int(name.split(".")[-2] in by_columns))[rank].clone()
            for name, value in weights.items()
            if value.dim() == 2
        }
        torch.save(weights | part, folder / f"consolidated.0{rank}.pth")


def write_native_tokenizer(path, is_tiktoken):
    """Returns a text and its ids."""
    if is_tiktoken:
        tokens = [bytes([byte]) for byte in range(256)] + [b"ab", b" ab"]
        path.write_text("".join(f"{base64.b64encode(it).decode()} {n}\n" for n, it in enumerate(tokens)))
        return "ab ab!", [258, 256, 257, 33]
    encode = vocabularies.llama2(path.parent)
    (path.parent / "tokenizer_config.json").unlink()
    (path.parent / "tokenizer.model").rename(path)
    return TEXTS[1], encode(TEXTS[1])


@pytest.mark.parametrize("kind", NATIVE)
def test_the_makers_own_layouts(kind, tmp_path):
    family, settings, params = NATIVE[kind]
    settings = tiny.SIZES | {"rms_norm_eps": 1e-5} | settings
    source = tiny.save(f"{family}ForCausalLM", settings, tmp_path / "source")
    native, options = tmp_path / "native", []
    native.mkdir()
    write_json(native / "params.json", PARAMS | params)
    if kind == "llama2":
        # Its sizes share one tokenizer, which lies above their folders.
        tokenizer = tmp_path / "tokenizer.model"
        options = ["--with", f"tokenizer={tokenizer}"]
        save_for_two_ranks(as_native(source), native, ["wo", "w2", "tok_embeddings"])
    elif kind == "llama3.1":
        tokenizer = native / "tokenizer.model"
        save_for_two_ranks(as_native(source), native, ["wo", "w2"])
    else:
        tokenizer = native / "tokenizer.model.v3"
        save_file(as_native(source), native / "consolidated.safetensors")
    text, ids = write_native_tokenizer(tokenizer, kind == "llama3.1")
    expected = logits(load(source))

    folder = convert(native, tmp_path / "folder", "--recipe", "meta", *options)
    assert torch.equal(logits(load(folder)), expected)
    assert transformers.AutoTokenizer.from_pretrained(folder)(text).input_ids == ids
    assert read_json(folder / "config.json")["bos_token_id"] == ids[0]

    file = convert(native, tmp_path / "out.gguf", "--dtype", "f32", *options)
    assert relative_error(llama_cpp(file, logits=TOKENS)["logits"], expected) < tiny.EXACT
    assert llama_token_ids(file, [text]) == [ids]


@pytest.mark.parametrize("family", ["Llama", "Qwen3"])
def test_torchtitans_layout(family, tmp_path):
    source = tiny.save(f"{family}ForCausalLM", tiny.SIZES, tmp_path / "source")
    step = tmp_path / "step-10"
    weights = as_native(source, rotates_pairs=family == "Llama")
    dcp.save(weights | {"train_state": {"step": torch.tensor(10)}}, checkpoint_id=step, no_dist=True)
    shutil.copy(source / "config.json", step)
    vocabularies.llama3(step)
    expected = logits(load(source))
    assert torch.equal(logits(load(convert(step, tmp_path / "out"))), expected)
    file = convert(step, tmp_path / "out.gguf", "--dtype", "f32")
    assert relative_error(llama_cpp(file, logits=TOKENS)["logits"], expected) < tiny.EXACT

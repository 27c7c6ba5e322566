"""The InternVL, PaliGemma and Otter recipes."""

import re
from pathlib import Path

import pytest
import tiny
import torch
import transformers
import vocabularies
from harness import (
    TEXTS,
    Tensors,
    assert_identical,
    convert,
    folder_tensors,
    llama_cpp,
    llama_token_ids,
    load_whole,
    read_json,
    relative_error,
    write_json,
)
from safetensors.torch import save_file
from tiny import SIZES, VISION_SIZES

INTERNVL_NAMES = {
    "vision_tower": "vision_model",
    r"encoder\.layer\.": "encoder.layers.",
    "cls_token": "class_embedding",
    "position_embeddings": "position_embedding",
    "patch_embeddings.projection": "patch_embedding",
    "attention.projection_layer": "attn.proj",
    r"\.attention\.": ".attn.",
    "layernorm_before": "norm1",
    "layernorm_after": "norm2",
    "lambda_": "ls",
    "multi_modal_projector.layer_norm": "mlp1.0",
    "multi_modal_projector.linear_1": "mlp1.1",
    "multi_modal_projector.linear_2": "mlp1.3",
}


def in_internvls_own_layout(tensors: Tensors) -> Tensors:
    renamed = {}
    for name, tensor in tensors.items():
        for pattern, replacement in INTERNVL_NAMES.items():
            name = re.sub(pattern, replacement, name)
        renamed[name] = tensor
    for name in [name for name in renamed if ".attn.q_proj." in name]:
        parts = [renamed.pop(name.replace("q_proj", f"{part}_proj")) for part in "qkv"]
        renamed[name.replace("q_proj", "qkv")] = torch.cat(parts)
    return renamed


@pytest.mark.parametrize("reference_has_weights", [True, False])
@pytest.mark.parametrize("qk_norm", [False, True])
def test_transformers_loads_internvl(qk_norm: bool, reference_has_weights: bool, tmp_path: Path) -> None:
    # As published: the small vision tower has biases, and the large one RMS norms and qk norm.
    large = {"use_qk_norm": True, "norm_type": "rms_norm"}
    settings = {
        "text_config": SIZES | {"model_type": "qwen2"},
        "vision_config": VISION_SIZES | (large if qk_norm else {"attention_bias": True}),
        "tie_word_embeddings": False,
    }
    reference = tiny.save("InternVLForConditionalGeneration", settings, tmp_path / "reference")
    encode = vocabularies.qwen(reference)
    save_file(in_internvls_own_layout(folder_tensors(reference)), tmp_path / "own.safetensors")
    if not reference_has_weights:
        (reference / "model.safetensors").unlink()

    recipe = ("--recipe", "internvl", "--with", f"reference={reference}")
    out = convert(tmp_path / "own.safetensors", tmp_path / "out", *recipe)
    expected = tiny.build("InternVLForConditionalGeneration", settings).state_dict()
    assert_identical(load_whole(transformers.AutoModelForImageTextToText, out).state_dict(), expected)
    assert transformers.AutoTokenizer.from_pretrained(out)(TEXTS[0]).input_ids == encode(TEXTS[0])


@pytest.mark.parametrize("text_model", ["gemma", "gemma2"])
def test_llama_cpp_runs_paligemmas_text_model(text_model: str, tmp_path: Path) -> None:
    settings = {
        "text_config": SIZES | {"model_type": text_model, "use_bidirectional_attention": False},
        "vision_config": VISION_SIZES | {"vision_use_head": False},
        "projection_dim": SIZES["hidden_size"],
    }
    folder, model = tmp_path / "model", tiny.build("PaliGemmaForConditionalGeneration", settings)
    model.get_input_embeddings().weight *= 0.01  # or the tied head would only repeat the last token
    model.save_pretrained(folder)
    encode = vocabularies.gemma(folder)
    write_json(folder / "added_tokens.json", {"<image>": vocabularies.PIECES})
    file = convert(folder, tmp_path / "out", "--recipe", "paligemma") / "model-text-model-f16.gguf"

    texts = [*TEXTS, "<start_of_turn>user\nHello<end_of_turn>\n\n"]
    assert llama_token_ids(file, texts) == list(map(encode, texts))

    model = load_whole(transformers.PaliGemmaForConditionalGeneration, folder, attn_implementation="eager")
    prompt = encode(TEXTS[1])
    tokens = list(prompt)
    for _ in range(16):
        # Text alone is causal, as in llama.cpp.
        logits = model.lm_head(model.model.language_model(torch.tensor([tokens])).last_hidden_state[0])
        tokens.append(int(logits[-1].argmax()))
    generated = tokens[len(prompt) :]
    assert len(set(generated)) > 4
    assert llama_cpp(file, prompt=prompt, count=16)["tokens"].tolist() == generated
    assert relative_error(llama_cpp(file, logits=tokens[:-1])["logits"], logits) < 5e-2


def otter_checkpoint() -> Tensors:
    """The trained parts, with one layer of each kind."""
    text, vision, inner = SIZES["hidden_size"], VISION_SIZES["hidden_size"], 8

    def layer(width: int, norms: list[str], attention: str, feed_forward: str) -> dict[str, list[int]]:
        matrices = {
            f"{attention}.to_q": [inner, width],
            f"{attention}.to_kv": [2 * inner, vision],
            f"{attention}.to_out": [width, inner],
            f"{feed_forward}.1": [inner, width],
            f"{feed_forward}.3": [width, inner],
        }
        vectors = {f"{norm}.{part}": [width] for norm in norms for part in ("weight", "bias")}
        return {f"{name}.weight": shape for name, shape in matrices.items()} | vectors

    resampler = layer(vision, ["0.norm_media", "0.norm_latents", "1.0"], "0", "1")
    gated = layer(text, ["attn.norm", "ff.0"], "attn", "ff") | {"attn_gate": [1], "ff_gate": [1]}
    parts = {
        "perceiver": {"latents": [4, vision], "norm.weight": [vision], "norm.bias": [vision]},
        "perceiver.layers.0": resampler,
        "lang_encoder.model.layers.1.gated_cross_attn_layer": gated,
        "lang_encoder.gated_cross_attn_layers.1": gated,
    }
    return {f"{part}.{name}": torch.ones(shape) for part in parts for name, shape in parts[part].items()}


@pytest.mark.parametrize("files", ["sentencepiece", "tokenizers"])
def test_transformers_loads_otters_tokenizer(files: str, tmp_path: Path) -> None:
    llama, clip = tmp_path / "llama", tmp_path / "clip"
    llama.mkdir()
    encode = vocabularies.llama2(llama)
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama)
    size = len(tokenizer)
    if files == "tokenizers":
        tokenizer.save_pretrained(llama)
    tiny.save("LlamaForCausalLM", SIZES | {"vocab_size": size}, llama)
    tiny.save("CLIPVisionModel", VISION_SIZES, clip)
    torch.save({"model_state_dict": otter_checkpoint()}, tmp_path / "otter.pt")
    write_json(tmp_path / "otter.json", {"model_type": "otter", "text_config": {"vocab_size": size}})

    inputs = {"llama": llama, "clip": clip, "config": tmp_path / "otter.json"}
    options = [f"--with={name}={path}" for name, path in inputs.items()]
    out = convert(tmp_path / "otter.pt", tmp_path / "out", "--recipe", "otter", *options)

    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    assert tokenizer("<|endofchunk|><image><answer><PAD>", add_special_tokens=False).input_ids == [
        size + index for index in range(4)
    ]
    assert tokenizer.pad_token == "<PAD>"
    assert tokenizer(TEXTS).input_ids == list(map(encode, TEXTS))
    rows = len(folder_tensors(out)["lang_encoder.lm_head.weight"])
    assert len(tokenizer) == rows == read_json(out / "config.json")["text_config"]["vocab_size"] == size + 4

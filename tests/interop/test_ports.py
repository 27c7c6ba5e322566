"""The commands of docs/ports.md, on the tensors of the models' real classes."""

import gzip
import os
import pickle
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import open_clip
import ports
import pytest
import timm
import tiny
import torch
import transformers
import vocabularies
from harness import (
    HERE,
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
    run,
    write_json,
)
from PIL import Image
from ports import PROMPT, assert_as_recorded
from safetensors.torch import load_file, save_file
from tiny import SIZES, VISION_SIZES

MANUAL = (HERE.parents[1] / "docs/ports.md").read_text()
# By the name of what each writes.
COMMANDS = {
    words[3]: words[1:]
    for words in (shlex.split(line) for line in MANUAL.splitlines() if line.startswith("tensorferry "))
}
TESTED: set[str] = set()


def runs(*outputs: str) -> Callable[[Any], Any]:
    """Gives a test each of these outputs in turn, and records that its command is tested."""
    TESTED.update(outputs)
    return pytest.mark.parametrize("output", outputs)


def make(output: str, *more: str, status: int = 0) -> str:
    """Runs the manual's command, and returns its notices or its error."""
    command = [os.environ["TENSORFERRY"], *COMMANDS[output], *more]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == status, done.stderr
    return done.stderr


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.chdir(tmp_path)


def test_every_command_has_a_test() -> None:
    assert set(COMMANDS) == TESTED
    assert len(COMMANDS) == MANUAL.count("\ntensorferry ")


def save_lavis(state: Tensors, file: str, image_size: int = 28) -> None:
    """As its trainer does. `frozen.pth` gets no ViT, which is then in a file of its own."""
    if file == "frozen.pth":
        state = {name: tensor for name, tensor in state.items() if not name.startswith("visual_encoder.")}
        torch.save(ports.eva_vit_g(), "eva_vit_g.pth")
    torch.save(
        {"model": state, "config": {"model": {"image_size": image_size}}, "scaler": None, "epoch": 0}, file
    )


def save_paddle(state: Tensors, file: str) -> None:
    Path(file).write_bytes(pickle.dumps({name: tensor.numpy() for name, tensor in state.items()}, 4))


@runs("blip2.pdparams", "frozen.pdparams")
@pytest.mark.parametrize("consumer", ["lavis-paddle", "paddlemix"])
@pytest.mark.parametrize("stage", ["opt", "stage1"])
def test_paddle_loads_blip2(output: str, consumer: str, stage: str) -> None:
    source, template = ports.tensors(f"lavis-{stage}"), ports.tensors(f"{consumer}-{stage}")
    save_lavis(source, COMMANDS[output][1])
    save_paddle(template, "initial.pdparams")
    assert "warning" not in make(output)

    run(sys.executable, HERE / "paddle_worker.py", "load", output, "values.npz")
    with np.load("values.npz") as arrays:
        loaded = {name: torch.from_numpy(array) for name, array in arrays.items()}
    assert all(loaded[name].shape == template[name].shape for name in loaded)
    absent = template.keys() - loaded.keys()
    assert all("_model." in name or "token_type" in name for name in absent)

    vit, prefix = (ports.eva_vit_g(), "") if "frozen" in output else (source, "visual_encoder.")
    q, v, square = (vit[f"{prefix}blocks.1.attn.{name}"] for name in ("q_bias", "v_bias", "proj.weight"))
    assert torch.equal(loaded["visual_encoder.blocks.1.attn.qkv.bias"], torch.cat([q, 0 * q, v]))
    assert torch.equal(loaded["visual_encoder.blocks.1.attn.proj.weight"], square.T)


@runs("tuned.pth")
@pytest.mark.parametrize("consumer", ["lavis-paddle", "paddlemix"])
def test_blip2_comes_back_from_paddle(output: str, consumer: str) -> None:
    source = ports.tensors("lavis-stage1")
    save_lavis(source, "blip2.pth")
    save_paddle(ports.tensors(f"{consumer}-stage1"), "initial.pdparams")
    make("blip2.pdparams")
    Path("blip2.pdparams").rename("tuned.pdparams")
    make(output)
    assert_identical(torch.load(output)["model"], source)


def test_a_trained_language_model_is_not_left_out_unasked() -> None:
    trained = {"opt_model.model.decoder.layers.0.fc1.bias": torch.ones(28)}
    save_lavis(ports.tensors("lavis-opt") | trained, "blip2.pth")
    save_paddle(ports.tensors("lavis-paddle-opt"), "initial.pdparams")
    advice = shlex.split(make("blip2.pdparams", status=2).split("`")[-2])
    assert advice[0] == "--exclude"
    make("blip2.pdparams", *advice)


def save_language_model(class_name: str, settings: dict[str, Any], folder: Path) -> None:
    model = tiny.build(class_name, settings)
    if not settings.get("tie_word_embeddings", True):  # transformers 5 ties a new T5 whatever it is told.
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    for name, parameter in model.named_parameters():
        parameter.copy_(ports.seeded(name, *parameter.shape))
    model.save_pretrained(folder)
    write_json(folder / "config.json", {"model_type": model.config.model_type, **settings})


@runs("blip2-hf/")
@pytest.mark.parametrize("vit", ["trained", "frozen"])
def test_transformers_runs_blip2_with_opt(output: str, vit: str) -> None:
    save_language_model("OPTForCausalLM", ports.OPT, Path("opt-2.7b"))
    encode = vocabularies.gpt2(Path("opt-2.7b"))
    save_lavis(ports.tensors("lavis-opt"), "blip2.pth" if vit == "trained" else "frozen.pth")
    if vit == "frozen":
        Path("frozen.pth").rename("blip2.pth")
        make(output, "--with", "vit=eva_vit_g.pth")
    else:
        make(output)

    model = load_whole(transformers.AutoModelForImageTextToText, Path(output))
    queries = [model.config.image_token_index] * 4
    ids = torch.tensor([queries + PROMPT[0].tolist()])
    logits = model(pixel_values=ports.image(28), input_ids=ids).logits
    assert_as_recorded("blip2-opt" if vit == "trained" else "blip2-opt-frozen-vit", logits)

    processor = transformers.AutoProcessor.from_pretrained(output)
    inputs = processor(images=Image.new("RGB", (50, 40)), text=TEXTS[0], return_tensors="pt")
    assert inputs.input_ids[0].tolist() == queries + encode(TEXTS[0])
    black = -torch.tensor(open_clip.OPENAI_DATASET_MEAN) / torch.tensor(open_clip.OPENAI_DATASET_STD)
    torch.testing.assert_close(inputs.pixel_values, black.reshape(1, 3, 1, 1).expand(1, 3, 28, 28))
    assert [model.generation_config.eos_token_id] == encode("\n")
    assert (
        model.generate(**inputs, min_new_tokens=2, max_new_tokens=2).numel() == inputs.input_ids.numel() + 2
    )


@runs("frozen-hf/")
def test_transformers_runs_blip2_with_flan_t5(output: str) -> None:
    save_language_model("T5ForConditionalGeneration", ports.FLAN_T5, Path("flan-t5-xl"))
    encode = vocabularies.t5(Path("flan-t5-xl"))
    save_lavis(ports.tensors("lavis-t5"), "frozen.pth", image_size=42)
    assert "trained at 42 pixels" in make(output, status=2)
    save_lavis(ports.tensors("lavis-t5"), "frozen.pth")
    make(output)

    model = load_whole(transformers.Blip2ForConditionalGeneration, Path(output))
    queries = [model.config.image_token_index] * 4
    ids = torch.tensor([queries + PROMPT[0].tolist()])
    logits = model(pixel_values=ports.image(28), input_ids=ids, decoder_input_ids=PROMPT).logits
    assert_as_recorded("blip2-t5-frozen-vit", logits)
    processor = transformers.AutoProcessor.from_pretrained(output)
    assert processor(images=Image.new("RGB", (9, 9)), text=TEXTS[0]).input_ids == [queries + encode(TEXTS[0])]


@runs("stage1-hf/")
def test_transformers_runs_blip2s_first_stage(output: str) -> None:
    bert = tiny.save("BertModel", SIZES, Path("bert-base-uncased"))
    encode = vocabularies.wordpiece(bert)
    write_json(bert / "tokenizer_config.json", {"do_lower_case": True})  # The published one names no class.
    save_lavis(ports.tensors("lavis-stage1"), "stage1.pth")
    make(output)

    model = load_whole(transformers.Blip2ForImageTextRetrieval, Path(output))
    score = partial(model, ports.image(28), PROMPT, torch.ones_like(PROMPT))
    assert_as_recorded("blip2-stage1-match", score(use_image_text_matching_head=True).logits_per_image)
    assert_as_recorded("blip2-stage1-image", score().image_embeds)
    assert_as_recorded("blip2-stage1-text", score().text_embeds)
    processor = transformers.AutoProcessor.from_pretrained(output)
    assert processor(images=Image.new("RGB", (9, 9)), text=TEXTS[1]).input_ids == [encode(TEXTS[1])]


EVA_TEXT = {"context_length": 5, "vocab_size": 516, "width": 16, "heads": 2, "layers": 2}


@runs("model.bin")
def test_evas_ggml_file_has_every_tensor_and_clips_vocabulary(output: str) -> None:
    state = ports.tensors("eva02-b") | {"text.token_embedding.weight": ports.seeded("tokens", 49408, 16)}
    Path("EVA02-CLIP-B-16").mkdir()
    torch.save(state, "EVA02-CLIP-B-16/EVA02_CLIP_B_psz16_s8B.pt")
    merges = Path(shutil.copy(open_clip.tokenizer.default_bpe(), "."))
    vision = {"image_size": 32, "layers": 2, "width": 24, "head_width": 8, "patch_size": 16}
    config = {
        "embed_dim": 16,
        "vision_cfg": vision | {"mlp_ratio": 2.6667, "rope": True, "subln": True},
        "text_cfg": EVA_TEXT | {"vocab_size": 49408, "xattn": True, "fusedLN": True},
    }
    write_json(Path("EVA02-CLIP-B-16.json"), config)
    assert "images of 32 pixels, heads that are not 64 wide;" in make(output)

    written = load_file(convert(Path(output), Path("back.safetensors")))
    assert_identical(
        {name: tensor.squeeze() for name, tensor in written.items()},
        {name: tensor.squeeze().half() for name, tensor in state.items()},
    )
    last_merge = gzip.decompress(merges.read_bytes()).split(b"\n")[48894]
    assert last_merge.replace(b" ", b"") in Path(output).read_bytes()


@runs("open_clip_model.safetensors")
@pytest.mark.parametrize(
    ("fixture", "name", "size", "ratio"),
    [("eva02-b", "EVA02-B-16", 32, 8 / 3), ("eva02-e", "EVA02-E-14", 28, 2)],
)
def test_open_clip_runs_eva(
    output: str, fixture: str, name: str, size: int, ratio: float, monkeypatch: pytest.MonkeyPatch
) -> None:
    torch.save(ports.tensors(fixture), "EVA02_CLIP_B_psz16_s8B.pt")
    make(output)

    narrow = partial(timm.create_model, img_size=size, embed_dim=24, depth=2, num_heads=3, mlp_ratio=ratio)
    monkeypatch.setattr(timm, "create_model", narrow)
    model = open_clip.create_model(name, pretrained=output, embed_dim=16, text_cfg=EVA_TEXT).eval()
    assert_as_recorded(f"{fixture}-image", model.encode_image(ports.image(size)))
    assert_as_recorded(f"{fixture}-text", model.encode_text(torch.nn.functional.pad(PROMPT, (0, 1))))


@runs("internvl-hf/")
@pytest.mark.parametrize("reference_has_weights", [True, False])
@pytest.mark.parametrize("language", ports.INTERNVL)
def test_transformers_runs_internvl(output: str, language: str, reference_has_weights: bool) -> None:
    # As published: the small vision tower has biases, and the large one RMS norms and qk norms.
    is_large, settings = ports.INTERNVL[language]
    text = ports.INTERNVL_TEXT | settings | {"model_type": language}
    vision = ports.INTERNVL_VISION | {"norm_type": "rms_norm" if is_large else "layer_norm"}
    own = Path("InternVL3-1B")
    own.mkdir()
    save_file(ports.tensors(f"internvl-{language.replace('_', '-')}"), own / "model.safetensors")
    own_vision = vision | {"qkv_bias": not is_large, "qk_normalization": is_large}
    config = {
        "model_type": "internvl_chat",
        "ps_version": "v2",
        "llm_config": text,
        "vision_config": own_vision,
    }
    write_json(own / "config.json", config)

    config = {
        "text_config": text | {"model_type": language.replace("internlm2", "llama")},
        "vision_config": vision | {"attention_bias": not is_large, "use_qk_norm": is_large},
        "image_token_id": 500,
        "tie_word_embeddings": False,
    }
    reference = tiny.save("InternVLForConditionalGeneration", config, Path("InternVL3-1B-hf"))
    encode = vocabularies.qwen(reference)
    if not reference_has_weights:
        (reference / "model.safetensors").unlink()
    make(output)

    model = load_whole(transformers.AutoModelForImageTextToText, Path(output))
    ids = torch.tensor([[500] * 4 + PROMPT[0].tolist()])
    assert_as_recorded(f"internvl-{language}", model(input_ids=ids, pixel_values=ports.image(56)).logits)
    assert transformers.AutoTokenizer.from_pretrained(output)(TEXTS[0]).input_ids == encode(TEXTS[0])


@runs("otter-hf/", "final-hf/")
@pytest.mark.parametrize("files", ["sentencepiece", "tokenizers"])
def test_transformers_loads_otters_bases_and_tokenizer(output: str, files: str) -> None:
    llama = Path("llama-7b")
    llama.mkdir()
    encode = vocabularies.llama2(llama)
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama)
    size = len(tokenizer)
    if files == "tokenizers":
        tokenizer.save_pretrained(llama)
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 4, "rms_norm_eps": 1e-2}
    tiny.save("LlamaForCausalLM", SIZES | sizes | {"vocab_size": size, "rope_theta": 50.0}, llama)
    tiny.save("CLIPVisionModel", VISION_SIZES, Path("clip-vit-large"))

    is_final = output == "final-hf/"
    state = ports.tensors("otter" if is_final else "open-flamingo")
    tables = [name for name in state if name.endswith(("embed_tokens.weight", "lm_head.weight"))]
    state |= {name: ports.seeded(name, size + 4, 8) for name in tables}
    torch.save(state if is_final else {"model_state_dict": state, "epoch": 0}, COMMANDS[output][1])
    stock = {"model_type": "otter", "text_config": {"_name_or_path": "llama-7b", "model_type": "llama"}}
    write_json(Path("config.json"), stock)
    assert ("is assumed" in make(output)) != is_final

    tokenizer = transformers.AutoTokenizer.from_pretrained(output)
    added = tokenizer("<|endofchunk|><image><answer><PAD>", add_special_tokens=False).input_ids
    assert added == [size + index for index in range(4)]
    assert tokenizer.pad_token == "<PAD>"
    assert tokenizer(TEXTS).input_ids == list(map(encode, TEXTS))
    written = folder_tensors(Path(output))
    assert all(torch.equal(written[name][added[2]], state[name][-1 if is_final else -2]) for name in tables)

    # Otter builds its LLaMA from the config alone.
    text = read_json(Path(output) / "config.json")["text_config"]
    assert (text["rms_norm_eps"], text["rope_theta"], text["vocab_size"]) == (1e-2, 50.0, len(tokenizer))
    decoder = {
        name.removeprefix("lang_encoder.").replace("decoder_layer.", ""): tensor
        for name, tensor in written.items()
        if name.startswith("lang_encoder.") and "gated" not in name and "inv_freq" not in name
    }
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**text)).load_state_dict(decoder)


@runs("paligemma-gguf/")
@pytest.mark.parametrize("text_model", ["gemma", "gemma2"])
def test_llama_cpp_runs_paligemmas_text_model(output: str, text_model: str) -> None:
    settings = {
        "text_config": SIZES | {"model_type": text_model},
        "vision_config": VISION_SIZES | {"vision_use_head": False},
        "projection_dim": SIZES["hidden_size"],
    }
    folder, model = Path("paligemma-3b-mix-224"), tiny.build("PaliGemmaForConditionalGeneration", settings)
    model.get_input_embeddings().weight *= 0.01  # or the tied head would only repeat the last token
    model.save_pretrained(folder)
    assert read_json(folder / "config.json")["text_config"]["use_bidirectional_attention"]
    encode = vocabularies.gemma(folder)
    write_json(folder / "added_tokens.json", {"<image>": vocabularies.PIECES})
    make(output)

    projector = gguf.GGUFReader(Path(output) / f"{folder}-mmproj-f16.gguf")
    assert projector.fields["clip.embeddings_scale"].contents() == SIZES["hidden_size"] ** -0.5
    file = Path(output) / f"{folder}-text-model-f16.gguf"
    texts = [*TEXTS, "<start_of_turn>user\nHello<end_of_turn>\n\n"]
    assert llama_token_ids(file, texts) == list(map(encode, texts))

    model = load_whole(transformers.PaliGemmaForConditionalGeneration, folder, attn_implementation="eager")
    prompt = encode(TEXTS[1])
    tokens = list(prompt)
    for _ in range(16):
        # Type 1 is the answer, which is causal, as all text is in llama.cpp.
        ids = torch.tensor([tokens])
        logits = model(input_ids=ids, token_type_ids=torch.ones_like(ids)).logits[0]
        tokens.append(int(logits[-1].argmax()))
    generated = tokens[len(prompt) :]
    assert len(set(generated)) > 4
    assert llama_cpp(file, prompt=prompt, count=16)["tokens"].tolist() == generated
    assert relative_error(llama_cpp(file, logits=tokens[:-1])["logits"], logits) < 5e-2

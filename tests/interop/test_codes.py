"""Models in NVFP4, MXFP4 or FP8 keep their codes in a GGUF, wherever llama.cpp can run those."""

import sys
from pathlib import Path

import compressed_tensors
import gguf
import pytest
import test_dense
import test_embedders
import test_experts
import test_gemma
import test_hybrids
import tiny
import torch
import vocabularies
from architectures import Architecture
from compressed_tensors.quantization import (
    QuantizationConfig,
    apply_quantization_config,
    preset_name_to_scheme,
)
from harness import (
    LLAMA_CPP,
    convert,
    folder_tensors,
    llama_converter,
    read_json,
    relative_error,
    run,
    write_json,
)
from safetensors.torch import save_file

TOKENS = tiny.token_ids(24)
LLAMA = Architecture("llama", {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1})
# ggml rounds what it multiplies by 4-bit floats to 8 bits.
ROUNDED = 0.1


def tensors_of(file: Path) -> dict[str, tuple[str, bytes]]:
    """The gguf package on PyPI is older than f8_e4m3, so this is read with llama.cpp's own."""
    script = """import gguf, sys
for x in gguf.GGUFReader(sys.argv[1]).tensors: print(x.name, x.tensor_type.name, x.data.tobytes().hex())"""
    lines = run(sys.executable, "-c", script, file, env={"PYTHONPATH": str(LLAMA_CPP / "source/gguf-py")})
    return {name: (kind, bytes.fromhex(data)) for name, kind, data in map(str.split, lines.splitlines())}


def save_compressed(preset: str, folder: Path) -> None:
    model = tiny.build("LlamaForCausalLM", LLAMA.all_settings({}))
    groups = {"all": preset_name_to_scheme(preset, ["Linear"])}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        if name.endswith("global_scale"):
            parameter.copy_(2 + torch.rand(parameter.shape))
        elif name.endswith("scale"):
            parameter.copy_(2.0 ** torch.randint(-5, -2, parameter.shape))
    compressor = compressed_tensors.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    vocabularies.qwen(folder)


def pack_as_modelopt(folder: Path, algorithm: str) -> None:
    """Gives each projection random codes, and a scale of its own."""
    tensors, generator = folder_tensors(folder), torch.Generator().manual_seed(0)
    skipped = ("embed", "wte", "wpe", "router", "gate.weight", "gate.wg", "norm")
    for name, weight in list(tensors.items()):
        if weight.dim() != 2 or not name.endswith(".weight") or any(word in name for word in skipped):
            continue
        rows, columns = weight.shape
        factor = (1 + torch.rand((), generator=generator)) * weight.std()
        if algorithm == "FP8":
            tensors |= {name: (8 * weight / factor).to(torch.float8_e4m3fn), f"{name}_scale": factor / 8}
        elif columns % 16 == 0:
            tensors[name] = torch.randint(256, (rows, columns // 2), generator=generator, dtype=torch.uint8)
            scales = 1 + torch.rand(rows, columns // 16, generator=generator)
            tensors |= {f"{name}_scale": scales.to(torch.float8_e4m3fn), f"{name}_scale_2": factor / 8}
    save_file(tensors, folder / "model.safetensors")
    settings = {"quantization_config": {"quant_method": "modelopt", "quant_algo": algorithm}}
    write_json(folder / "config.json", read_json(folder / "config.json") | settings)


def check_against_dequantised(
    entry: Architecture, folder: Path, tolerance: float
) -> dict[str, tuple[str, bytes]]:
    kept = convert(folder, folder.with_name("kept.gguf"), *entry.options)
    plain = convert(folder, folder.with_name("plain.gguf"), "--dtype", "f32", *entry.options)
    expected = torch.from_numpy(entry.outputs.of_llama_cpp(plain, TOKENS))
    assert relative_error(entry.outputs.of_llama_cpp(kept, TOKENS), expected) < tolerance
    if not entry.refused:
        back = convert(kept, folder.with_name("back"), "--dtype", "f32")
        # Nothing in the folder says that it is a reranker.
        is_reranker = "transformers.head" in gguf.GGUFReader(plain).fields
        named = ["--recipe", "qwen3-reranker"] if is_reranker else []
        again = convert(back, folder.with_name("again.gguf"), *entry.options, *named)
        assert relative_error(entry.outputs.of_llama_cpp(again, TOKENS), expected) < entry.tolerance
    return tensors_of(kept)


@pytest.mark.parametrize(("preset", "kind"), [("NVFP4", "NVFP4"), ("FP8", "F8_E4M3"), ("MXFP4", "MXFP4")])
def test_compressed_tensors(preset: str, kind: str, tmp_path: Path) -> None:
    folder = tmp_path / "model"
    save_compressed(preset, folder)
    ours = check_against_dequantised(LLAMA, folder, tiny.EXACT if preset == "FP8" else ROUNDED)
    kept = [name for name in ours if ours[name][0] == kind]
    assert len(kept) == 7
    assert kind not in {kind for kind, _ in tensors_of(tmp_path / "plain.gguf").values()}
    if preset != "MXFP4":  # which that converter has only for a few architectures
        theirs = tensors_of(llama_converter(folder, tmp_path / "theirs.gguf"))
        for name in kept + [name.replace(".weight", ".scale") for name in kept]:
            assert ours[name] == theirs[name], name


@pytest.mark.parametrize(("preset", "is_flagged"), [("NVFP4", False), ("NVFP4A16", True)])
def test_inputs_stay_wide_unless_the_model_was_calibrated(
    preset: str, is_flagged: bool, tmp_path: Path
) -> None:
    save_compressed(preset, tmp_path / "model")
    fields = gguf.GGUFReader(convert(tmp_path / "model", tmp_path / "model.gguf")).fields
    assert fields["general.file_type"].contents() == gguf.LlamaFileType.MOSTLY_NVFP4
    flags = fields.get("general.tensor_extra.prec_a4")
    assert (flags.contents() if flags else []) == [False] * 7 * is_flagged


def test_fp8_with_many_scales_is_dequantised(tmp_path: Path) -> None:
    save_compressed("FP8_DYNAMIC", tmp_path / "model")
    assert {
        kind for kind, _ in tensors_of(convert(tmp_path / "model", tmp_path / "model.gguf")).values()
    } == {"F32"}


ALL_USED = {"num_experts": 3, "num_experts_per_tok": 3, "moe_intermediate_size": 64}
NVFP4 = {
    "gemma4-moe": (test_gemma.GEMMAS["gemma4-moe-separate"], ALL_USED, "ffn_down_exps"),
    # Its recipe moves this one's columns.
    "qwen3-5": (
        test_hybrids.TABLE["qwen3-5"],
        {"linear_key_head_dim": 64, "linear_value_head_dim": 64},
        "ssm_out",
    ),
    "qwen3-moe": (test_experts.FIRST["qwen3-moe"], ALL_USED, "ffn_gate_exps"),
}


@pytest.mark.parametrize("name", NVFP4)
def test_modelopts_nvfp4(name: str, tmp_path: Path) -> None:
    entry, settings, module = NVFP4[name]
    entry.save(tmp_path / "model", settings)
    pack_as_modelopt(tmp_path / "model", "NVFP4")
    # Several random layers magnify that rounding, and more on some processors. A wrong order gives 1.
    kept = check_against_dequantised(entry, tmp_path / "model", 5 * ROUNDED)
    assert kept[f"blk.0.{module}.weight"][0] == "NVFP4"


EVERY = test_dense.DENSE | test_dense.FIRST | test_experts.EXPERTS | test_experts.FIRST | test_gemma.GEMMAS
EVERY |= test_gemma.EARLIER | test_hybrids.TABLE | test_embedders.EMBEDDERS
del EVERY["gpt-oss-mxfp4"]
# llama.cpp's graphs for these ignore some of the scales.
ALWAYS = ["deepseek-v2-fused", "glm-moe-dsa", "kimi-linear"]


@pytest.mark.parametrize(
    "name", [x if x in ALWAYS else pytest.param(x, marks=pytest.mark.extra) for x in EVERY]
)
def test_llama_cpp_applies_every_scale_that_is_written(name: str, tmp_path: Path) -> None:
    EVERY[name].save(tmp_path / "model")
    pack_as_modelopt(tmp_path / "model", "FP8")
    tensors = check_against_dequantised(EVERY[name], tmp_path / "model", EVERY[name].tolerance)
    assert name not in ALWAYS or any(kind == "F8_E4M3" for kind, _ in tensors.values())

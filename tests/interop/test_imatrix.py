"""Quantising with llama-imatrix's files, beside llama-quantize."""

import ctypes
from pathlib import Path

import gguf
import numpy as np
import pytest
import tiny
import vocabularies
from harness import LLAMA_CPP, TEXTS, convert, llama_cpp, llama_program
from safetensors.numpy import load_file

MIXES = "q4_0 q5_1 q2_k_s q2_k q3_k_m q4_k_m q5_k_s q6_k iq4_nl iq4_xs iq3_m iq3_s iq3_xs iq3_xxs "
MIXES += "iq2_m iq2_s iq2_xs iq2_xxs iq1_m iq1_s tq1_0 tq2_0"
WIDE = tiny.SIZES | {"hidden_size": 256, "intermediate_size": 256, "num_key_value_heads": 1}
MODELS = {
    "dense": ("LlamaForCausalLM", WIDE | {"num_hidden_layers": 2}),
    "experts": ("MixtralForCausalLM", WIDE | {"num_hidden_layers": 1, "num_local_experts": 4}),
}
CASES = [("dense", mix) for mix in MIXES.split()] + [
    ("experts", mix) for mix in ("q4_k_m", "iq3_s", "mxfp4_moe")
]


@pytest.fixture(scope="module")
def models(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """Each of MODELS as NAME.gguf, with its matrix in both forms."""
    root = tmp_path_factory.mktemp("matrices")
    (root / "text.txt").write_text("\n".join(TEXTS * 4))
    for name, (class_name, settings) in MODELS.items():
        vocabularies.llama2(tiny.save(class_name, settings, root / name))
        model, matrix = convert(root / name, root / f"{name}.gguf"), root / f"{name}.imatrix.gguf"
        options = (
            "--model",
            model,
            "--ctx-size",
            64,
            "--threads",
            1,
            "--no-ppl",
            "--file",
            root / "text.txt",
        )
        llama_program("llama-imatrix", *options, "--output", matrix)
        llama_program("llama-imatrix", *options, "--output", root / f"{name}.dat", "--output-format", "dat")
    return root


def decoded_by_ggml(tensor: gguf.ReaderTensor) -> np.ndarray:
    ggml = ctypes.CDLL(str(LLAMA_CPP / "bin/libggml-base.so"))
    kind = tensor.tensor_type.name.lower().replace("_k", "_K")
    values, blocks = np.empty(tensor.n_elements, np.float32), np.array(tensor.data)
    pointers = [ctypes.c_void_p(array.ctypes.data) for array in (blocks, values)]
    getattr(ggml, f"dequantize_row_{kind}")(*pointers, ctypes.c_int64(values.size))
    return values


def described(file: gguf.GGUFReader) -> dict[str, object]:
    keys = ["general.file_type", "quantize.imatrix.entries_count", "quantize.imatrix.chunks_count"]
    types = {tensor.name: tensor.tensor_type for tensor in file.tensors}
    return types | {key: file.fields[key].contents() for key in keys}


@pytest.mark.parametrize(("name", "mix"), CASES)
def test_types_are_llama_quantizes_and_ggml_decodes_as_we_do(
    name: str, mix: str, models: Path, tmp_path: Path
) -> None:
    model, matrix = models / f"{name}.gguf", models / f"{name}.imatrix.gguf"
    llama_program("llama-quantize", "--imatrix", matrix, model, tmp_path / "theirs.gguf", mix, 2)
    not_ternary = ["--allow-inexact"] if mix.startswith("tq") else []
    file = convert(model, tmp_path / "ours.gguf", "--imatrix", matrix, "--dtype", mix, *not_ternary)
    ours = gguf.GGUFReader(file)
    assert described(ours) == described(gguf.GGUFReader(tmp_path / "theirs.gguf"))

    values = load_file(convert(file, tmp_path / "values.safetensors", "--dtype", "f32"))
    for tensor in ours.tensors:
        if tensor.tensor_type.name != "F32":
            np.testing.assert_array_equal(values[tensor.name].ravel(), decoded_by_ggml(tensor), tensor.name)


@pytest.mark.parametrize("name", MODELS)
def test_the_older_form_gives_the_same_values_on_any_threads(name: str, models: Path, tmp_path: Path) -> None:
    def quantised(matrix: str, threads: int) -> np.ndarray:
        options = ("--imatrix", models / f"{name}.{matrix}", "--dtype", "iq3_xxs", "--threads", threads, "-f")
        file = gguf.GGUFReader(convert(models / f"{name}.gguf", tmp_path / "m.gguf", *options))
        return np.concatenate([tensor.data.view(np.uint8).ravel() for tensor in file.tensors])

    expected = quantised("imatrix.gguf", 1)
    assert np.array_equal(quantised("imatrix.gguf", 5), expected)
    # The two forms round their means differently, which can tip a choice.
    assert np.mean(quantised("dat", 1) == expected) > 0.99


@pytest.mark.parametrize("name", MODELS)
def test_a_larger_target_size_runs_nearer_to_the_model(name: str, models: Path, tmp_path: Path) -> None:
    model, tokens, errors = models / f"{name}.gguf", tiny.token_ids(32), []
    expected = llama_cpp(model, logits=tokens)["logits"]
    for bits in (3, 6):
        size = model.stat().st_size * bits // 32
        options = ("--imatrix", models / f"{name}.imatrix.gguf", "--target-size", size)
        file = convert(model, tmp_path / f"{bits}.gguf", *options)
        assert 0.95 * size < file.stat().st_size <= size
        errors.append(np.std(llama_cpp(file, logits=tokens)["logits"] - expected) / np.std(expected))
    assert errors[1] < errors[0] / 2 < 0.5

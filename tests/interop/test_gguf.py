"""The gguf package and llama.cpp's programs read what we write, and we read what they write."""

from pathlib import Path
from typing import Any

import gguf
import numpy as np
import pytest
import tiny
import torch
import vocabularies
from harness import assert_identical, convert, gguf_tensors, llama_cpp, llama_program
from safetensors.torch import load_file, save_file

MIXES = [
    "q8_0",
    "q6_k",
    "q5_k_m",
    "q5_k_s",
    "q5_1",
    "q5_0",
    "q4_k_m",
    "q4_k_s",
    "q4_1",
    "q4_0",
    "q3_k_l",
    "q3_k_m",
    "q3_k_s",
    "q2_k",
]
WIDE = tiny.SIZES | {"hidden_size": 256, "intermediate_size": 256}
# The mixes depend on a layer's position, on the heads, on ties and on experts. Rows of 96 do not divide.
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "deep": ("LlamaForCausalLM", WIDE | {"num_hidden_layers": 8}),
    "tied": ("LlamaForCausalLM", WIDE | {"intermediate_size": 96, "tie_word_embeddings": True}),
    "experts": ("MixtralForCausalLM", WIDE | {"num_key_value_heads": 1, "num_hidden_layers": 1}),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """A folder with each of MODELS as NAME/ and, in f32, as NAME.gguf."""
    root = tmp_path_factory.mktemp("models")
    for name, (class_name, settings) in MODELS.items():
        vocabularies.llama2(tiny.save(class_name, settings, root / name))
        convert(root / name, root / f"{name}.gguf")
    return root


def metadata(path: Path) -> list[tuple[str, Any, Any]]:
    return [(key, field.types, field.contents()) for key, field in gguf.GGUFReader(path).fields.items()]


def finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def test_the_gguf_package_reads_every_plain_dtype(tmp_path: Path) -> None:
    dtypes = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
    dtypes |= {f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)}
    tensors = {name: torch.arange(30).reshape(2, 3, 5).to(dtype) for name, dtype in dtypes.items()}
    save_file(tensors, tmp_path / "in.safetensors")
    out = convert(tmp_path / "in.safetensors", tmp_path / "out.gguf")

    assert gguf_tensors(out) == {
        name: (name, [5, 3, 2], hash(tensor.view(torch.uint8).numpy().tobytes()))
        for name, tensor in tensors.items()
    }


@pytest.mark.parametrize("order", list(gguf.GGUFEndian), ids=lambda order: order.name)
def test_gguf_to_gguf_loses_nothing(order: gguf.GGUFEndian, tmp_path: Path) -> None:
    writer, values = gguf.GGUFWriter(tmp_path / "in.gguf", "test", endianess=order), np.arange(6, dtype="f4")
    writer.add_custom_alignment(128)
    for kind in [
        "uint8",
        "int8",
        "uint16",
        "int16",
        "uint32",
        "int32",
        "uint64",
        "int64",
        "float32",
        "float64",
        "bool",
    ]:
        getattr(writer, f"add_{kind}")(f"test.{kind}", 1)
    writer.add_array("test.strings", ["größe", ""])
    writer.add_array("test.floats", [0.5, -1.25])
    writer.add_tensor("values", values.copy())
    finish(writer)

    out = convert(tmp_path / "in.gguf", tmp_path / "out.gguf")
    assert metadata(out) == metadata(tmp_path / "in.gguf")
    assert gguf.GGUFReader(out).tensors[0].data.tolist() == values.tolist()


def test_block_types_decode_as_in_the_gguf_package(tmp_path: Path) -> None:
    writer, expected = gguf.GGUFWriter(tmp_path / "in.gguf", "test"), {}
    for kind in gguf.quants._type_traits:
        blocks = np.random.default_rng(0).integers(256, size=(64, gguf.GGML_QUANT_SIZES[kind][1]), dtype="u1")
        with np.errstate(all="ignore"):
            blocks = blocks[np.isfinite(gguf.dequantize(blocks, kind)).all(axis=1)]
        expected[kind.name] = torch.from_numpy(gguf.dequantize(blocks, kind))
        writer.add_tensor(kind.name, blocks, raw_dtype=kind)
    finish(writer)

    out = convert(tmp_path / "in.gguf", tmp_path / "out.safetensors", "--dtype", "f32")
    assert len(expected) > 20
    assert_identical(load_file(out), expected)


def test_llama_cpp_merges_and_runs_our_split(models: Path, tmp_path: Path) -> None:
    whole, tokens = models / "deep.gguf", tiny.token_ids(8)
    convert(whole, tmp_path / "split.gguf", "--max-shard-size", "4MB")
    parts = sorted(tmp_path.glob("split-*.gguf"))
    assert len(parts) > 2

    llama_program("llama-gguf-split", "--merge", parts[0], tmp_path / "merged.gguf")
    assert gguf_tensors(tmp_path / "merged.gguf") == gguf_tensors(*parts) == gguf_tensors(whole)
    assert np.array_equal(*(llama_cpp(file, logits=tokens)["logits"] for file in (parts[0], whole)))


def test_we_merge_llama_cpps_split(models: Path, tmp_path: Path) -> None:
    whole = models / "deep.gguf"
    llama_program("llama-gguf-split", "--split-max-tensors", 20, whole, tmp_path / "split")
    merged = convert(tmp_path / "split-00001-of-00004.gguf", tmp_path / "merged.gguf")
    assert merged.read_bytes() == whole.read_bytes()


@pytest.mark.parametrize(
    ("name", "mix"),
    [("deep", mix) for mix in MIXES]
    + [(name, mix) for name in ("tied", "experts") for mix in ("q5_k_m", "q4_k_m", "q3_k_m", "q2_k")],
)
def test_quantised_bytes_equal_llama_quantizes(name: str, mix: str, models: Path, tmp_path: Path) -> None:
    llama_program("llama-quantize", models / f"{name}.gguf", tmp_path / "theirs.gguf", mix, 2)
    expected = gguf_tensors(tmp_path / "theirs.gguf")
    assert gguf_tensors(convert(models / name, tmp_path / "from-folder.gguf", "--dtype", mix)) == expected
    assert (
        gguf_tensors(convert(models / f"{name}.gguf", tmp_path / "from-gguf.gguf", "--dtype", mix))
        == expected
    )

"""torch, the safetensors package and transformers load what we write, and we read what they write."""

import argparse
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import tiny
import torch
import transformers
import vocabularies
from harness import (
    BIG_MARKS,
    Tensors,
    assert_identical,
    convert,
    folder_tensors,
    load_whole,
    read_json,
    write_big_safetensors,
)
from safetensors import safe_open
from safetensors.torch import load_file, save_file

FLOATS = {"f64": torch.float64, "f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
FP8 = [
    torch.float8_e4m3fn,
    torch.float8_e4m3fnuz,
    torch.float8_e5m2,
    torch.float8_e5m2fnuz,
    torch.float8_e8m0fnu,
]
INTEGERS = [getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]


def random_bits(dtype: torch.dtype, *shape: int) -> torch.Tensor:
    *outer, last = shape
    generator = torch.Generator().manual_seed(0)
    data = torch.randint(256, (*outer, last * dtype.itemsize), dtype=torch.uint8, generator=generator)
    return data.view(dtype)


def every_dtype() -> Tensors:
    dtypes = [*FLOATS.values(), *FP8, *INTEGERS, torch.complex64]
    return {str(dtype): random_bits(dtype, 3, 5) for dtype in dtypes} | {
        "bool": torch.tensor([True, False, True]),
        "scalar": torch.tensor(1.5),
        "empty": torch.zeros(0, 4),
        "größe.日本語": torch.ones(1, 2, 1, 3, 2),
    }


def safe_load(path: Path, mmap: bool = True) -> Any:
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None
    return torch.load(path, weights_only=True, mmap=mmap)


@pytest.mark.parametrize("mmap", [False, True])
def test_torch_loads_every_dtype(mmap: bool, tmp_path: Path) -> None:
    save_file(every_dtype(), tmp_path / "in.safetensors")
    assert_identical(
        safe_load(convert(tmp_path / "in.safetensors", tmp_path / "out.pt"), mmap), every_dtype()
    )


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize("zipped", [True, False])
def test_safetensors_loads_what_torch_saved(zipped: bool, protocol: int, tmp_path: Path) -> None:
    base = torch.arange(120.0).reshape(4, 5, 6)
    views = {
        "permuted": base.permute(2, 0, 1),
        "strided": base[1:, ::2, 3],
        "broadcast": base[0, 0].expand(3, 6),
    }
    tensors = every_dtype() | views | {"parameter": torch.nn.Parameter(base + 1)}
    torch.save(tensors, tmp_path / "in.pt", pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    assert_identical(load_file(convert(tmp_path / "in.pt", tmp_path / "out.safetensors")), tensors)


@pytest.mark.parametrize("kind", ["module", "torchscript", "training"])
def test_we_read_more_than_state_dicts(kind: str, tmp_path: Path) -> None:
    module, path = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4)), tmp_path / "in.pt"
    if kind == "module":
        torch.save(module, path)
    elif kind == "torchscript":
        torch.jit.script(module).save(path)
    else:
        optimizer = torch.optim.Adam(module.parameters())
        torch.save({"state_dict": module.state_dict(), "optimizer": optimizer.state_dict(), "at": path}, path)
    assert_identical(load_file(convert(path, tmp_path / "out.safetensors")), module.state_dict())


def test_ties_and_a_wrapper_key(tmp_path: Path) -> None:
    shared = torch.arange(12.0).reshape(3, 4)
    tensors = {"embed": shared, "equal": shared.clone(), "head": shared, "wide": shared.to(torch.complex128)}
    torch.save(tensors, tmp_path / "in.pt")
    loaded = safe_load(convert(tmp_path / "in.pt", tmp_path / "out.pt", "--wrap", "model"))

    assert list(loaded) == ["model"]
    assert list(loaded["model"]) == list(tensors)
    assert_identical(loaded["model"], tensors)
    embed, equal, head, _ = (tensor.data_ptr() for tensor in loaded["model"].values())
    assert embed == head != equal


def test_a_state_dict_keeps_its_modules_versions(tmp_path: Path) -> None:
    state: Any = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4)).state_dict()
    torch.save(state, tmp_path / "in.pt")
    loaded = safe_load(convert(tmp_path / "in.pt", tmp_path / "out.pt"))
    assert loaded._metadata == state._metadata
    assert_identical(loaded, state)


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("objects", [False, True])
def test_a_lightning_file_keeps_its_values(objects: bool, zipped: bool, tmp_path: Path) -> None:
    module = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))
    settings = {"lr": 1e-3, "sizes": (3, 4), "tags": {"a"}, "größe": [None, True, -(2**70)], "raw": b"\xff"}
    if objects:
        settings = argparse.Namespace(**settings, at=tmp_path, dtype=torch.half, seed=np.float32(2))
    values = {"epoch": 3, "hyper_parameters": settings, "callbacks": {"best": torch.tensor(0.25)}}
    optimizer = {"state": {0: {"exp_avg": torch.ones(2)}}, "param_groups": []}
    whole = values | {"state_dict": module.state_dict(), "optimizer_states": [optimizer]}
    torch.save(whole, tmp_path / "in.ckpt", _use_new_zipfile_serialization=zipped)

    out = convert(tmp_path / "in.ckpt", tmp_path / "out.ckpt", "--dtype", "f16", "--keep-values")
    loaded = torch.load(out, weights_only=not objects)
    weights = loaded.pop("state_dict")
    assert loaded == values
    assert weights._metadata == module.state_dict()._metadata
    assert_identical(weights, module.half().state_dict())


def test_nested_weights_need_a_root_for_their_values_to_be_kept(tmp_path: Path) -> None:
    weights = {"w": torch.ones(2)}
    torch.save({"net": weights, "step": 7}, tmp_path / "in.pt")
    with pytest.raises(AssertionError, match="--root net"):
        convert(tmp_path / "in.pt", tmp_path / "out.pt", "--keep-values")
    loaded = safe_load(convert(tmp_path / "in.pt", tmp_path / "out.pt", "--keep-values", "--root", "net"))
    assert loaded["step"] == 7
    assert_identical(loaded["net"], weights)


def test_safetensors_metadata(tmp_path: Path) -> None:
    metadata = {"format": "pt", "note": 'a "quoted"\nline, größe'}
    save_file(every_dtype(), tmp_path / "in.safetensors", metadata)
    out = convert(tmp_path / "in.safetensors", tmp_path / "out.safetensors", "--meta", "added=yes")
    assert safe_open(out, "pt").metadata() == metadata | {"added": "yes"}
    assert_identical(load_file(out), every_dtype())


def test_a_file_over_4_gib(tmp_path: Path) -> None:
    out = convert(write_big_safetensors(tmp_path / "in.safetensors"), tmp_path / "out.pt")
    loaded = safe_load(out)
    assert {index: loaded["big"].view(-1)[index].item() for index in BIG_MARKS} == BIG_MARKS
    assert loaded["last"].tolist() == [7, 8]
    back = convert(out, tmp_path / "last.safetensors", "--include", "last")
    assert load_file(back)["last"].tolist() == [7, 8]


@pytest.mark.parametrize("target", FLOATS)
def test_casts_equal_torch(target: str, tmp_path: Path) -> None:
    """Every value of the narrow types, and for the wide ones random bits and values on a rounding tie."""
    every_16 = torch.arange(2**16).to(torch.uint16)
    tensors = {str(dtype): torch.arange(256).to(torch.uint8).view(dtype) for dtype in FP8} | {
        "f16": every_16.clone().view(torch.float16),
        "bf16": every_16.clone().view(torch.bfloat16),
        "f32": random_bits(torch.float32, 100_003),
        "f32 on f16 ties": (every_16.view(torch.float16).float().view(torch.int32) | 0x1000).view(
            torch.float32
        ),
        "f32 on bf16 ties": (every_16.int() << 16 | 0x8000).view(torch.float32),
        # torch narrows f64 by way of f32, which rounds twice, so these values are exact in f32.
        "f64": random_bits(torch.float32, 100_003).double(),
    }
    save_file(tensors, tmp_path / "in.safetensors")
    out = convert(
        tmp_path / "in.safetensors", tmp_path / "out.safetensors", "--dtype", target, "--allow-overflow"
    )

    actual, expected = load_file(out), {name: tensor.to(FLOATS[target]) for name, tensor in tensors.items()}
    for tensor in *actual.values(), *expected.values():
        tensor[tensor.isnan()] = torch.nan  # A NaN's sign and payload may differ.
    assert_identical(actual, expected)


@pytest.mark.parametrize("tied", [False, True])
def test_transformers_loads_sharded_folders(tied: bool, tmp_path: Path) -> None:
    settings = tiny.SIZES | {"tie_word_embeddings": tied}
    source = tiny.save("LlamaForCausalLM", settings, tmp_path / "source", max_shard_size="100KB")
    encode = vocabularies.llama3(source)
    expected = {
        name: value.bfloat16()
        for name, value in tiny.build("LlamaForCausalLM", settings).state_dict().items()
    }

    shard = ("--max-shard-size", "60KB")
    as_torch = convert(source, tmp_path / "torch", "--to", "torch", "--dtype", "bf16", *shard)
    sharded = convert(as_torch, tmp_path / "sharded", "--to", "safetensors", *shard)
    whole = convert(sharded, tmp_path / "whole", "--to", "safetensors")

    shards = set(read_json(as_torch / "pytorch_model.bin.index.json")["weight_map"].values())
    assert len(shards) > 2
    assert len(list(sharded.glob("*.safetensors"))) > 2
    from_shards = {name: value for file in shards for name, value in safe_load(as_torch / file).items()}
    assert_identical(from_shards, folder_tensors(whole))
    for folder in as_torch, sharded, whole:
        # transformers takes the dtype from the config.
        assert_identical(load_whole(transformers.AutoModelForCausalLM, folder).state_dict(), expected)
        assert transformers.AutoTokenizer.from_pretrained(folder)("Hello").input_ids == encode("Hello")

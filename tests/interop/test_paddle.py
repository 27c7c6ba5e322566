"""Paddle 2.6 and 3 load what we write, and we read what they write."""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import torch
from harness import (
    BIG_ELEMENTS,
    BIG_MARKS,
    HERE,
    Tensors,
    assert_identical,
    convert,
    run,
    write_big_safetensors,
)
from safetensors.torch import load_file, save_file

PYTHONS = {"paddle2": Path(sys.prefix).parent / "paddle2/bin/python", "paddle3": Path(sys.executable)}
DTYPES = [
    "float64",
    "float32",
    "float16",
    "bfloat16",
    "int64",
    "int32",
    "int16",
    "int8",
    "uint8",
    "bool",
    "complex64",
    "complex128",
]

each_version = pytest.mark.parametrize("version", PYTHONS)


def paddle(version: str, *args: object) -> Any:
    return json.loads(run(PYTHONS[version], HERE / "paddle_worker.py", *args) or "null")


def read_values(path: Path) -> Tensors:
    """Paddle gives bf16 to numpy as uint16."""
    with np.load(path) as arrays:
        tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    return {name: t.view(torch.bfloat16) if t.dtype == torch.uint16 else t for name, t in tensors.items()}


@each_version
def test_paddle_loads_every_dtype(version: str, tmp_path: Path) -> None:
    tensors = {name: torch.arange(24).reshape(2, 3, 4).to(getattr(torch, name)) for name in DTYPES}
    tensors |= {"scalar": torch.tensor(1.5), "transposed": torch.arange(6.0).reshape(2, 3).T}
    torch.save(tensors, tmp_path / "in.pt")
    out = convert(tmp_path / "in.pt", tmp_path / "out.pdparams")

    dtypes = paddle(version, "load", out, tmp_path / "values.npz")
    assert [dtypes[name] for name in DTYPES] == DTYPES
    assert_identical(read_values(tmp_path / "values.npz"), tensors)


@each_version
@pytest.mark.parametrize("key", [None, "model"])
def test_set_state_dict(version: str, key: str | None, tmp_path: Path) -> None:
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.LayerNorm(4), torch.nn.Linear(4, 2))
    # Paddle holds a linear layer's weight transposed.
    save_file(
        {name: t.t().contiguous() for name, t in model.state_dict().items()}, tmp_path / "in.safetensors"
    )
    out = convert(tmp_path / "in.safetensors", tmp_path / "out.pdparams", *(["--wrap", key] if key else []))

    actual = paddle(version, "run_network", out, *([key] if key else []))
    torch.testing.assert_close(torch.tensor(actual), model(torch.tensor([[1.0, -2.0, 3.0]])))


@each_version
@pytest.mark.parametrize("protocol", [2, 4])
def test_we_read_what_paddle_saved(version: str, protocol: int, tmp_path: Path) -> None:
    paddle(version, "save", tmp_path / "in.pdparams", protocol, tmp_path / "values.npz")
    out = convert(tmp_path / "in.pdparams", tmp_path / "out.safetensors")
    assert_identical(load_file(out), read_values(tmp_path / "values.npz"))


def test_a_tensor_over_4_gib(tmp_path: Path) -> None:
    out = convert(write_big_safetensors(tmp_path / "in.safetensors"), tmp_path / "out.pdparams")
    expected = {"shape": [BIG_ELEMENTS // 1024, 1024], "marks": list(BIG_MARKS.values()), "last": [7, 8]}
    for version in PYTHONS:
        assert paddle(version, "sample_big", out, *BIG_MARKS) == expected, version

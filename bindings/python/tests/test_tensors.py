"""`open` and `save`, beside torch and numpy."""

import json
import struct
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes
import numpy as np
import pytest
import tensorferry
import torch
from safetensors.torch import load_file

REPOSITORY = Path(__file__).parents[3]
FIXTURES = REPOSITORY / "crates/format-torch/tests/fixtures"


def assert_identical(actual: torch.Tensor, expected: torch.Tensor) -> None:
    expected = expected.detach().resolve_conj().resolve_neg()
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    flat = [torch.empty(x.numel(), dtype=x.dtype).copy_(x.flatten()) for x in (actual, expected)]
    assert torch.equal(*(x.view(torch.uint8) for x in flat))


class Net(torch.nn.Module):
    """The fixtures name these classes."""


class Meter:
    pass


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "name",
    [
        "dtypes",
        "views",
        "views-legacy",
        "views-legacy-4",
        "views-deflated",
        "module",
        "module-legacy",
        "script",
        "training",
        "training-big-endian",
    ],
)
def test_torch_equals_torch_load(name: str, monkeypatch: pytest.MonkeyPatch) -> None:
    for known in (Net, Meter):
        monkeypatch.setattr(f"__main__.{known.__name__}", known, raising=False)
    file = FIXTURES / f"{name}.pt"
    loaded = torch.jit.load(file) if name == "script" else torch.load(file, weights_only=False)
    expected = (
        loaded.state_dict() if isinstance(loaded, torch.nn.Module) else loaded.get("state_dict", loaded)
    )

    model = tensorferry.open(file)
    assert sorted(model) == sorted(expected) and model.format == "torch"
    for key, tensor in model.items():
        assert tensor.shape == expected[key].shape
        assert_identical(tensor.torch(), expected[key])


def test_numpy_widens_what_it_lacks() -> None:
    expected = torch.load(FIXTURES / "dtypes.pt")
    model = tensorferry.open(FIXTURES / "dtypes.pt")
    for name in ("bfloat16", "float8_e4m3fn", "float8_e8m0fnu"):
        np.testing.assert_array_equal(model[name].numpy(), expected[name].float().numpy(), strict=True)
    for name in ("bool", "uint64", "float16", "complex128"):
        np.testing.assert_array_equal(np.asarray(model[name]), expected[name].numpy(), strict=True)
    assert model["complex32"].numpy().dtype == np.complex64 and model["float32"].numpy().flags.writeable


def test_a_model_is_a_mapping_with_metadata_and_quantised_values(tmp_path: Path) -> None:
    file = tmp_path / "m.gguf"
    tensorferry.convert(REPOSITORY / "samples/tiny-llama", file, dtype="q8_0")
    model = tensorferry.open(file)
    assert "absent" not in model and 3 not in model and len(model) == 20
    assert model.metadata["llama.block_count"] == 2 and len(model.metadata["tokenizer.ggml.tokens"]) == 272

    stored = next(tensor for tensor in gguf.GGUFReader(file).tensors if tensor.name == "token_embd.weight")
    expected, tensor = gguf.dequantize(stored.data, stored.tensor_type), model["token_embd.weight"]
    assert (tensor.dtype, tensor.tobytes()) == ("q8_0", stored.data.tobytes())
    np.testing.assert_array_equal(tensor.numpy(), expected)
    np.testing.assert_array_equal(tensor[5:9, 3:20:2].torch(), expected[5:9, 3:20:2])


def test_indexing_is_numpys(tmp_path: Path) -> None:
    array = np.arange(7 * 5 * 6, dtype=np.int16).reshape(7, 5, 6)
    tensorferry.save({"w": array}, tmp_path / "m.safetensors")
    tensor, random = tensorferry.open(tmp_path / "m.safetensors")["w"], np.random.default_rng(0)

    def index() -> Any:
        start, stop = random.integers(-9, 9, 2)
        return [slice(start, stop, random.integers(1, 5)), slice(start, None, 2), start % 5 - 5, None][
            random.integers(4)
        ]

    for _ in range(300):
        key = [index() for _ in range(random.integers(4))]
        if random.integers(2):
            key.insert(random.integers(len(key) + 1), ...)
        np.testing.assert_array_equal(tensor[tuple(key)].numpy(), array[tuple(key)], strict=True)
    for key, error in [(7, IndexError), ((0,) * 4, IndexError), ([0], TypeError), (np.s_[::-1], ValueError)]:
        with pytest.raises(error):
            tensor[key]


def test_a_slice_of_a_terabyte_reads_only_itself(tmp_path: Path) -> None:
    header = json.dumps({"w": {"dtype": "U8", "shape": [2**20, 2**20], "data_offsets": [0, 2**40]}}).encode()
    with (tmp_path / "huge.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        file.seek(2**40 - 1, 1)
        file.write(b"\x07")
    assert tensorferry.open(tmp_path / "huge.safetensors")["w"][-2:, -2:].numpy().tolist() == [[0, 0], [0, 7]]


def test_save_takes_arrays_and_tensors_as_they_come(tmp_path: Path) -> None:
    grid = torch.arange(6.0).reshape(2, 3)
    expected = {
        "parameter": torch.nn.Parameter(grid),
        "transposed": grid.T,
        "bf16": grid.bfloat16(),
        "fp8": grid.to(torch.float8_e4m3fn),
        "scalar": torch.tensor(3),
        "empty": torch.zeros(0, 2),
    }
    arrays = {
        "fortran": (np.asfortranarray(grid.numpy()), grid),
        "big-endian": (grid.numpy().astype(">f4"), grid),
        "ml_dtypes": (grid.numpy().astype(ml_dtypes.bfloat16), grid.bfloat16()),
        "number": (np.float32(2), torch.tensor(2.0)),
        "no values": (np.zeros((2, 0), bool), torch.zeros(2, 0, dtype=torch.bool)),
    }
    given = expected | {name: array for name, (array, _) in arrays.items()}
    expected |= {name: tensor for name, (_, tensor) in arrays.items()}
    for file, load in [("m.safetensors", load_file), ("m.pt", torch.load), ("m.pt", torch.load)]:
        assert tensorferry.save(given, tmp_path / file)["written"]
        loaded = load(tmp_path / file)
        assert sorted(loaded) == sorted(expected)
        for name, tensor in expected.items():
            assert_identical(loaded[name], tensor)


@pytest.mark.parametrize("value", [np.array(["text"]), {"nested": 1}, torch.ones(2).to_sparse()])
def test_what_cannot_be_saved_is_named(value: object, tmp_path: Path) -> None:
    with pytest.raises(TypeError, match="`odd`"):
        tensorferry.save({"odd": value}, tmp_path / "m.pt")
    assert not list(tmp_path.iterdir())

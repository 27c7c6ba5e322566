"""Running programs, and comparing what they write."""

import json
import os
import struct
import subprocess
import sys
from collections.abc import Mapping
from fnmatch import fnmatch
from functools import cache
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from huggingface_hub import hf_hub_download, list_repo_files
from numpy.typing import NDArray
from safetensors.torch import load_file

HERE = Path(__file__).parent
# It has `bin`, with llama.cpp's programs and libraries, and `source`, with its converter.
LLAMA_CPP = Path(sys.prefix).with_name("llama.cpp-1.0.0")
ON_PATH = {"PATH": f"{LLAMA_CPP / 'bin'}{os.pathsep}{os.environ['PATH']}"}
TIMEOUT_SECONDS = 600
Tensors = dict[str, torch.Tensor]

TEXTS = [
    "Hello, world!",
    "The quick brown fox jumps over the lazy dog.",
    "I'm sure they'll say it's what we've done, AND THAT'S THAT",
    "In 2024, 1234567 items cost $3.50 each (up 12%)",
    "def f(x):\n    return x**2  # square\n\n\tprint(f(3))",
    "two  spaces,   three and a tab\there",
    "naïve café über Ångström señor",
    "Привет, мир! Γειά σου κόσμε",
    "日本語のテキストと中文文本",
    "emoji 🦙🚀 and symbols ±≠→",
    "https://example.org/a_b?c=d&e=f#g",
    "a",
]


@cache
def download(model: str, *patterns: str) -> Path:
    """Some of a model's files. `snapshot_download` would list a commit, which not every mirror can."""
    folder = Path(sys.prefix).with_name("models") / model
    for name in list_repo_files(model):
        if any(fnmatch(name, pattern) for pattern in patterns):
            hf_hub_download(model, name, local_dir=folder)
    return folder


def run(*command: object, stdin: str | None = None, env: Mapping[str, str] | None = None) -> str:
    """Returns the standard output of a program that must succeed."""
    done = subprocess.run(
        [str(part) for part in command],
        input=stdin or "",
        capture_output=True,
        text=True,
        errors="replace",
        timeout=TIMEOUT_SECONDS,
        env={**os.environ, **(env or {})},
        check=False,
    )
    assert done.returncode == 0, f"{command}\n{done.stdout[-2000:]}\n{done.stderr[-4000:]}"
    return done.stdout


def tensorferry(*args: object, env: Mapping[str, str] | None = None) -> str:
    return run(os.environ["TENSORFERRY"], *args, env=env)


def attempt(*args: object) -> subprocess.CompletedProcess[str]:
    """Runs tensorferry, which may fail."""
    command = [os.environ["TENSORFERRY"], *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS, check=False)


def refusal(*args: object) -> str:
    """The error with which tensorferry must end."""
    done = attempt(*args)
    assert done.returncode == 2, done.stderr
    return done.stderr


def convert(source: Path, target: Path, *options: object) -> Path:
    """A target without an extension is a folder."""
    tensorferry("convert", source, target if target.suffix else f"{target}/", *options)
    return target


def llama_program(name: str, *args: object) -> str:
    return run(LLAMA_CPP / "bin" / name, *args)


def llama_converter(folder: Path, target: Path, *options: object) -> Path:
    """What llama.cpp's own converter makes of a folder, but for the pre-tokenizer's name."""
    run(sys.executable, HERE / "converter_worker.py", folder, "--outfile", target, *options)
    return target


def llama_cpp(model: Path, **request: object) -> Any:
    """Asks llama.cpp; `llama_worker.py` lists the questions."""
    answer = model.with_suffix(".answer.npz")
    run(sys.executable, HERE / "llama_worker.py", model, answer, stdin=json.dumps(request))
    with np.load(answer) as arrays:
        return dict(arrays)


def llama_token_ids(model: Path, texts: list[str]) -> list[list[int]]:
    """The ids with the special tokens that the file asks for."""
    return [ids.tolist() for ids in llama_cpp(model, texts=texts).values()]


def relative_error(actual: NDArray[Any], expected: torch.Tensor) -> float:
    """The largest difference, as a fraction of the expected values' standard deviation."""
    assert actual.shape == expected.shape
    error = float((torch.from_numpy(actual) - expected).abs().max() / expected.std())
    print(f"relative error {error:.1e}")
    return error


def raw_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.contiguous().reshape(-1).view(torch.uint8)


def assert_identical(actual: Mapping[str, torch.Tensor], expected: Mapping[str, torch.Tensor]) -> None:
    assert sorted(actual) == sorted(expected)
    for name, tensor in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(raw_bytes(actual[name]), raw_bytes(tensor)), name


def folder_tensors(folder: Path) -> Tensors:
    return {name: value for file in folder.glob("*.safetensors") for name, value in load_file(file).items()}


def gguf_tensors(*files: Path) -> dict[str, tuple[str, list[int], int]]:
    """Each tensor's type, shape and a hash of its bytes, as the gguf package reads them."""
    return {
        tensor.name: (tensor.tensor_type.name, tensor.shape.tolist(), hash(tensor.data.tobytes()))
        for file in files
        for tensor in gguf.GGUFReader(file).tensors
    }


def load_whole(auto_class: Any, folder: Path, **options: object) -> Any:
    """Has transformers load a folder, in which it must find every key and no other."""
    model, report = auto_class.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values()), report
    return model


def read_json(path: Path) -> Any:
    return json.loads(path.read_text())


def write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value))


BIG_ELEMENTS = 2**30 + 1024
BIG_MARKS = {0: 1.0, 2**29: 2.0, 2**30 - 1: 3.0, 2**30: 4.0, BIG_ELEMENTS - 1: 5.0}


def write_big_safetensors(path: Path) -> Path:
    """A sparse file with `big`, over 4 GiB of zeros but for BIG_MARKS, and then `last`, which is [7, 8]."""
    size = 4 * BIG_ELEMENTS
    header = json.dumps(
        {
            "big": {"dtype": "F32", "shape": [BIG_ELEMENTS // 1024, 1024], "data_offsets": [0, size]},
            "last": {"dtype": "F32", "shape": [2], "data_offsets": [size, size + 8]},
        }
    ).encode()
    with path.open("wb") as file:
        start = file.write(struct.pack("<Q", len(header)) + header)
        for index, value in {**BIG_MARKS, BIG_ELEMENTS: 7.0, BIG_ELEMENTS + 1: 8.0}.items():
            file.seek(start + 4 * index)
            file.write(struct.pack("<f", value))
    return path

"""What transformers and llama.cpp each make of a picture or a sound, with a tiny multimodal model."""

import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch
import transformers
from architectures import SCRATCH, Architecture, Settings
from harness import HERE, convert, folder_tensors, run
from numpy.typing import NDArray
from safetensors.torch import save_file

Medium: TypeAlias = NDArray[Any]
# From a model and its preprocessor's output to a row for each token.
Features = Callable[[Any, Any], torch.Tensor]

# No two channels are alike, and no family has these by default.
COLOURS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.25, 0.2], "do_normalize": True}


def picture(height: int, width: int) -> Medium:
    return np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)


def sound(seconds: int) -> Medium:
    """A rising tone in noise, at 16 kHz."""
    time = np.arange(16000 * seconds) / 16000
    noise = np.random.default_rng(0).normal(0, 0.05, time.shape)
    return np.asarray(0.3 * np.sin(2 * np.pi * (200 + 400 * time) * time) + noise, np.float32)


@cache
def language_model(width: int) -> Path:
    folder = Path(tempfile.mkdtemp(dir=SCRATCH.name))
    Architecture("llama", {"hidden_size": width, "num_hidden_layers": 1}).save(folder)
    return convert(folder, folder / "model.gguf")


def llama_embeddings(
    files: list[Path], medium: Medium, language: Path | int, own_bounds: bool = False
) -> list[NDArray[np.float32]]:
    """What each projector makes of the medium, which is resized only by the file's `own_bounds`.

    `language` is the language model's file, or the width of any.
    """
    question, answer = files[0].with_suffix(".npy"), files[0].with_suffix(".npz")
    np.save(question, medium)
    run(
        sys.executable,
        HERE / "mtmd_worker.py",
        language_model(language) if isinstance(language, int) else language,
        question,
        answer,
        *files,
        env={"OWN_BOUNDS": "1"} if own_bounds else None,
    )
    with np.load(answer) as arrays:
        return list(arrays.values())


def image_features(model: Any, inputs: Any) -> torch.Tensor:
    inputs = {key: value for key, value in inputs.items() if not key.startswith("num_")}
    rows = torch.cat(list(model.get_image_features(**inputs).pooler_output))
    return rows.reshape(-1, rows.shape[-1])


def rewrite_tensors(
    folder: Path, change: Callable[[dict[str, torch.Tensor]], dict[str, torch.Tensor]]
) -> None:
    tensors = {name: tensor.clone() for name, tensor in folder_tensors(folder).items()}
    save_file(change(tensors), folder / "model.safetensors")


@dataclass
class Projector:
    """A tiny multimodal model with its preprocessor, and a medium that needs no resizing."""

    model: Architecture
    # The class of transformers' image processor or feature extractor, and its settings.
    preprocessor: str
    preprocessing: Settings
    medium: Medium
    features: Features = image_features
    # Makes transformers compute what llama.cpp does, where that is wrong.
    like_llama_cpp: Callable[[Any], None] | None = None
    # How many rows llama.cpp adds at the end: a resized overview, or padding.
    extra_rows: int = 0
    call_options: Settings = field(default_factory=dict)

    def new_preprocessor(self) -> Any:
        return getattr(transformers, self.preprocessor)(**self.preprocessing)

    def save(self, folder: Path) -> Any:
        """Writes the model and preprocessor_config.json, and returns the model."""
        self.new_preprocessor().save_pretrained(folder)
        return self.model.save(folder)

    def expected(self, model: Any) -> torch.Tensor:
        inputs = self.new_preprocessor()([self.medium], return_tensors="pt", **self.call_options)
        return self.features(model, inputs)

    def actual(self, files: list[Path], language: Path | int) -> list[NDArray[np.float32]]:
        return [
            rows[: len(rows) - self.extra_rows] for rows in llama_embeddings(files, self.medium, language)
        ]

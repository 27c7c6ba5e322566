"""Checks a recipe against transformers and llama.cpp, from one entry of a table:

    TABLE = {"olmo2": Architecture("olmo2", {"tie_word_embeddings": True})}

    @pytest.mark.parametrize("name", TABLE)
    def test_architecture(name: str, tmp_path: Path) -> None:
        TABLE[name].check(tmp_path)

    @pytest.mark.parametrize("name", quantised(TABLE))
    def test_quantised(name: str, tmp_path: Path) -> None:
        TABLE[name].check_quantised(tmp_path)

`python architectures.py [test_x.py ...]` writes each entry's config and tensor shapes into
crates/tensorferry/tests/recipes, from which `cargo test` runs the recipes without Python.
"""

import importlib
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import gguf
import harness
import numpy as np
import tiny
import torch
import transformers
import vocabularies
from harness import HERE, convert, llama_cpp, load_whole, read_json, relative_error, write_json
from numpy.typing import NDArray
from safetensors import safe_open
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

Settings = dict[str, Any]

# Many config classes have default ids beyond a tiny vocabulary.
IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SIZES = tiny.SIZES | IDS
# K-quants need rows of 256.
WIDE = {"hidden_size": 256, "intermediate_size": 256}
SHAPES = HERE / "../../crates/tensorferry/tests/recipes"
SCRATCH = tempfile.TemporaryDirectory()

# When llama.cpp aborts, it would otherwise wait for a debugger's backtrace.
os.environ["GGML_NO_BACKTRACE"] = "1"


@dataclass(frozen=True)
class Outputs:
    """What is compared, and how to get it from each side."""

    of_llama_cpp: Callable[[Path, list[int]], NDArray[Any]]
    of_transformers: Callable[[Any, list[int]], torch.Tensor]


LOGITS = Outputs(
    lambda file, tokens: llama_cpp(file, logits=tokens)["logits"],
    lambda model, tokens: model(torch.tensor([tokens])).logits[0],
)
EMBEDDINGS = Outputs(
    lambda file, tokens: llama_cpp(file, embed=tokens)["embeddings"],
    lambda model, tokens: model(torch.tensor([tokens])).last_hidden_state[0],
)


@cache
def tokenizer_files(vocabulary: vocabularies.Vocabulary) -> Path:
    folder = Path(tempfile.mkdtemp(dir=SCRATCH.name))
    vocabulary(folder)
    return folder


def refusal(source: Path, target: Path, *options: str) -> str:
    """The message of a conversion that must fail, and write nothing."""
    message = harness.refusal("convert", source, target if target.suffix else f"{target}/", *options)
    assert not target.exists()
    return message


def flaw(source: Path, target: Path, *options: str, flag: str = "--allow-inexact") -> str:
    """The message of a conversion that must be refused, and then go through with the flag that it names."""
    message = refusal(source, target, *options)
    assert flag in message, message
    convert(source, target, *options, flag)
    return message


@dataclass
class Architecture:
    """A tiny random model, and what to expect of it."""

    model_type: str
    # For the config class, on top of `sizes`. If there is a `text_config`, `sizes` and `wide` go into that.
    settings: Settings = field(default_factory=dict)
    tolerance: float = tiny.EXACT
    sizes: Settings = field(default_factory=lambda: SIZES)
    # On top of both for the model that is quantised. None leaves that out, for a variant of another entry.
    wide: Settings | None = field(default_factory=lambda: WIDE)
    vocabulary: vocabularies.Vocabulary = vocabularies.qwen
    # By default, the model type's class for causal language modelling.
    class_name: str | None = None
    outputs: Outputs = LOGITS
    length: int = 48
    # The config as transformers 5 saves it, as `respell` leaves that, and with only what was set.
    spellings: Sequence[str] = tuple(tiny.SPELLINGS)
    respell: Callable[[Settings], None] = tiny.respell_as_version_4
    # Changes the model before it is run and saved.
    prepare: Callable[[Any], None] | None = None
    save_options: Settings = field(default_factory=dict)
    # Changes the saved folder, for example to a published checkpoint's names.
    edit: Callable[[Path], None] | None = None
    # Words of the error, if the way back is refused.
    refused: str | None = None
    back_tolerance: float = tiny.EXACT
    # Whether `cargo test` runs it too.
    offline: bool = True
    # `cargo test` converts the entry's projector. `check` is for language models only.
    mmproj: bool = False
    # Whether llama.cpp computes the family otherwise, so that it converts only with --allow-inexact.
    inexact: bool = False

    @property
    def options(self) -> list[str]:
        return ["--allow-inexact"] if self.inexact else []

    def all_settings(self, extra: Settings) -> Settings:
        if "text_config" in self.settings:
            return self.settings | {"text_config": self.sizes | self.settings["text_config"] | extra}
        return self.sizes | self.settings | extra

    def build(self, settings: Settings) -> Any:
        return tiny.build(self.class_name or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[self.model_type], settings)

    def save(self, folder: Path, extra: Settings | None = None) -> Any:
        """Writes the model and a tokenizer, and returns the model."""
        # Only eager attention has every feature, such as capped scores.
        model = self.build(self.all_settings(extra or {}) | {"attn_implementation": "eager"})
        if self.prepare:
            self.prepare(model)
        model.save_pretrained(folder, **self.save_options)
        shutil.copytree(tokenizer_files(self.vocabulary), folder, dirs_exist_ok=True)
        if self.edit:
            self.edit(folder)
        return model

    def spell(self, config: Settings, spelling: str) -> Settings:
        config = deepcopy(config)
        if spelling == "v4":
            self.respell(config)
            # A list that was set cannot be worked out again.
            if "layer_types" in self.settings and self.respell is tiny.respell_as_version_4:
                config["layer_types"] = self.settings["layer_types"]
        elif spelling == "sparse":
            tiny.keep_only(config, self.all_settings({}))
        return config

    def check(self, scratch: Path) -> None:
        """llama.cpp computes what transformers does, and so does the way back."""
        tokens, folder = tiny.token_ids(self.length), scratch / "model"
        expected = self.outputs.of_transformers(self.save(folder), tokens)
        config = read_json(folder / "config.json")
        checked = set()
        for spelling in self.spellings:
            write_json(folder / "config.json", self.spell(config, spelling))
            file = convert(folder, scratch / f"{spelling}.gguf", *self.options)
            # Most spellings give the same file.
            if (content := file.read_bytes()) in checked:
                continue
            checked.add(content)
            error = relative_error(self.outputs.of_llama_cpp(file, tokens), expected)
            assert error < self.tolerance, f"llama.cpp is off by {error:.1e} with the {spelling} config"
            self.check_way_back(file, tokens, expected)
        assert checked

    def check_way_back(self, file: Path, tokens: list[int], expected: torch.Tensor) -> None:
        back = file.with_name(f"{file.stem}-back")
        if self.refused:
            message = refusal(file, back)
            assert self.refused in message, message
            return
        model = self.load(convert(file, back))
        error = relative_error(self.outputs.of_transformers(model, tokens).numpy(), expected)
        assert error < self.back_tolerance, f"{back.name} is off by {error:.1e}"

    def load(self, back: Path) -> Any:
        """The model that transformers makes of a folder that came back."""
        config = read_json(back / "config.json")
        model_class = getattr(transformers, config["architectures"][0])
        assert config["model_type"] == model_class.config_class.model_type
        return load_whole(model_class, back, attn_implementation="eager")

    def check_quantised(self, scratch: Path) -> None:
        """At q4_k_m, llama.cpp computes roughly what transformers does."""
        tokens = tiny.token_ids(self.length)
        expected = self.outputs.of_transformers(self.save(scratch / "wide", self.wide), tokens)
        file = convert(scratch / "wide", scratch / "wide.gguf", "--dtype", "q4_k_m", *self.options)
        types = {tensor.tensor_type.name for tensor in gguf.GGUFReader(file).tensors}
        assert "Q4_K" in types, f"no rows of 256, so only {types}"
        actual = self.outputs.of_llama_cpp(file, tokens)
        correlation = np.corrcoef(actual.ravel(), expected.numpy().ravel())[0, 1]
        print(f"correlation at q4_k_m {correlation:.3f}")
        assert correlation > 0.8

    def outline(self, folder: Path) -> Settings:
        """All but the weights' values and the tokenizer. A sub-folder's name leads its tensors' names."""
        self.save(folder)
        shapes, dtypes = {}, {}
        for file in sorted(folder.rglob("*.safetensors")):
            with safe_open(file, "pt") as tensors:
                for key in sorted(tensors.keys()):
                    name, tensor = str(file.parent.relative_to(folder) / key), tensors.get_slice(key)
                    shapes[name] = tensor.get_shape()
                    if tensor.get_dtype() != "F32":
                        dtypes[name] = tensor.get_dtype().lower()
        files = {
            str(file.relative_to(folder)): read_json(file)
            for file in sorted(folder.rglob("*.json"))
            if not file.name.startswith(("token", "vocab", "tekken", "generation_config", "model."))
        }
        config = self.spell(files.pop("config.json"), self.spellings[0])
        config.pop("transformers_version", None)
        tokenizer = read_json(folder / "tokenizer.json") if (folder / "tokenizer.json").exists() else {}
        tokens = [token["content"] for token in tokenizer.get("added_tokens", [])]
        rare = {"dtypes": dtypes, "tokens": tokens, "refused": self.refused, "mmproj": self.mmproj}
        rare["inexact"] = self.inexact
        return {"config": config, "tensors": shapes, "files": files} | {k: v for k, v in rare.items() if v}


def quantised(table: dict[str, Architecture]) -> list[str]:
    return [name for name, entry in table.items() if entry.wide is not None]


def write_outlines(test_files: list[Path]) -> None:
    SHAPES.mkdir(exist_ok=True)
    for test_file in test_files:
        tables = [x for x in vars(importlib.import_module(test_file.stem)).values() if isinstance(x, dict)]
        entries = {name: x for table in tables for name, x in table.items() if isinstance(x, Architecture)}
        for name, entry in entries.items():
            if not entry.offline:
                continue
            outline = entry.outline(Path(tempfile.mkdtemp(dir=SCRATCH.name)))
            (SHAPES / f"{name}.json").write_text(json.dumps(outline, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    importlib.import_module("conftest")
    users = [file for file in sorted(HERE.glob("test_*.py")) if "architectures import" in file.read_text()]
    # The tables hold the imported module's `Architecture`, which is not this script's.
    importlib.import_module("architectures").write_outlines([Path(name) for name in sys.argv[1:]] or users)

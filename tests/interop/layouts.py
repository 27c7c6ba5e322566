"""Entries of a table for models that transformers has no class of their own for."""

import json
import re
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import tiny
import torch
import transformers
from architectures import Architecture, Settings
from harness import Tensors, folder_tensors, load_whole, read_json, tensorferry, write_json
from safetensors.torch import save_file


@dataclass
class OnlyAConfig(Architecture):
    """transformers has a config class for it, and runs it in another model's class."""

    def build(self, settings: Settings) -> Any:
        config = transformers.AutoConfig.for_model(self.model_type, **deepcopy(settings))
        return tiny.randomise(transformers.AutoModelForCausalLM.from_config(config).eval())

    def load(self, back: Path) -> Any:
        return load_whole(transformers.AutoModelForCausalLM, back, attn_implementation="eager")


def bare(name: str) -> str:
    return re.sub(r"^(model\.|language_model\.)*", "", name)


@dataclass
class OnlyWrapped(Architecture):
    """transformers has a head for it only beside its towers, so what comes back is put beside those."""

    def load(self, back: Path) -> Any:
        whole, source = back.with_name(f"{back.name}-whole"), back.with_name("model")
        whole.mkdir()
        tensors = folder_tensors(source)
        returned = folder_tensors(back)
        # The language model's tensors are those that the first conversion did not leave out.
        report = json.loads(tensorferry("convert", source, whole / "x.gguf", "--dry-run", "--json"))
        text = {bare(name): name for name in tensors.keys() - set(report["dropped"])}
        assert text.keys() == {bare(name) for name in returned}
        tensors |= {text[bare(name)]: tensor for name, tensor in returned.items()}
        save_file(tensors, whole / "model.safetensors")
        config = self.settings | {
            "model_type": self.model_type,
            "text_config": read_json(back / "config.json"),
        }
        write_json(whole / "config.json", config)
        return load_whole(getattr(transformers, str(self.class_name)), whole, attn_implementation="eager")


def republishing(
    names: dict[str, str],
    config: Callable[[Settings], Settings],
    fuse: Callable[..., torch.Tensor] | None = None,
) -> Callable[[Path], None]:
    """Rewrites a folder as other code saves the same model.

    `fuse` makes one tensor, `qkv_proj`, of q, k and v. Then each regex of `names` is replaced in turn."""

    def edit(folder: Path) -> None:
        tensors: Tensors = folder_tensors(folder)
        for name in [name for name in tensors if fuse and ".q_proj." in name]:
            assert fuse
            parts = [tensors.pop(name.replace("q_proj", f"{part}_proj")) for part in "qkv"]
            tensors[name.replace("q_proj", "qkv_proj")] = fuse(*parts)
        for old, new in names.items():
            tensors = {re.sub(old, new, name): tensor for name, tensor in tensors.items()}
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        write_json(folder / "config.json", config(read_json(folder / "config.json")))

    return edit


def saved_with(entry: Architecture, changes: Settings, scratch: Path) -> Path:
    """The entry's folder, with changes to its language model's config."""
    entry.save(scratch / "model")
    config = read_json(scratch / "model/config.json")
    config.get("text_config", config).update(changes)
    write_json(scratch / "model/config.json", config)
    return scratch / "model"


def without_choices(entry: Architecture) -> Architecture:
    """Rounding changes which experts and tokens a random model chooses, so this one takes them all."""
    settings = entry.settings.get("text_config", entry.settings)
    experts = next(
        (
            settings[key]
            for key in ["num_experts", "n_routed_experts", "num_local_experts"]
            if key in settings
        ),
        8,
    )
    everything = {
        "num_experts_per_tok": experts,
        "n_group": 1,
        "topk_group": 1,
        "index_topk": 256,
        "indexer_budget": 256,
    }
    return replace(
        entry, wide=(entry.wide or {}) | {key: x for key, x in everything.items() if key in settings}
    )


def in_a_row(*parts: torch.Tensor) -> torch.Tensor:
    return torch.cat(parts)

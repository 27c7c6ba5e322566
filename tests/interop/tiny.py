"""Tiny random models, built and saved by transformers."""

from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers
from harness import load_whole, read_json, write_json
from vocabularies import ROWS, Encode, Vocabulary

EXACT = 2e-4
# ggml looks GELU up in a table of f16 values.
GELU = 2e-2
SPELLINGS = ["v5", "v4", "sparse"]
SIZES = {
    "vocab_size": ROWS,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
VISION_SIZES = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 28,
    "patch_size": 14,
}


def build(class_name: str, settings: dict[str, Any]) -> Any:
    model_class = getattr(transformers, class_name)
    return randomise(model_class(model_class.config_class(**deepcopy(settings))).eval())


def randomise(model: Any) -> Any:
    """transformers' own initial weights are so small, and its norms and biases so uniform, that a wrong
    permute or offset would hardly show. With these, every tensor matters to the output."""
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.dim() > 1:
            parameter.copy_(noise * parameter.shape[-1] ** -0.5)
        elif name.endswith("bias"):
            parameter.copy_(0.3 * noise)
        else:
            parameter.add_(0.3 * noise)
    for name, buffer in model.named_buffers():
        if name.endswith(("correction_bias", "expert_bias")):  # A router's bias is not a parameter.
            buffer.copy_(0.3 * torch.randn(buffer.shape, generator=generator))
    return model


def token_ids(count: int, seed: int = 0) -> list[int]:
    ids: list[int] = torch.randint(5, 200, (count,), generator=torch.Generator().manual_seed(seed)).tolist()
    return ids


def respell_as_version_4(config: dict[str, Any]) -> None:
    """Most published models were saved by transformers 4."""
    if "dtype" in config:
        config["torch_dtype"] = config.pop("dtype")
    config.pop("layer_types", None)
    if "_sliding_window_pattern" in config:
        config["sliding_window_pattern"] = config.pop("_sliding_window_pattern")
    if rope := config.pop("rope_parameters", None):
        if "full_attention" in rope:
            config["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
            rope = rope["full_attention"]
        config["rope_theta"] = rope.pop("rope_theta")
        if "partial_rotary_factor" in rope:
            config["partial_rotary_factor"] = rope.pop("partial_rotary_factor")
        config["rope_scaling"] = None if rope == {"rope_type": "default"} else rope
        if "rope_local_base_freq" not in config:  # Gemma 3 came after this key was renamed.
            rope["type"] = rope.pop("rope_type")
    if "text_config" in config:
        respell_as_version_4(config["text_config"])


def keep_only(config: dict[str, Any], settings: dict[str, Any]) -> None:
    """Leaves what was not set to the defaults of transformers' config class."""
    for key in config.keys() - settings.keys() - {"model_type", "architectures"}:
        del config[key]
    for key, value in settings.items():
        if key.endswith("_config"):
            keep_only(config[key], value)
        else:
            config[key] = value


def save(
    class_name: str, settings: dict[str, Any], folder: Path, spelling: str = "v5", **options: Any
) -> Path:
    build(class_name, settings).save_pretrained(folder, **options)
    config = read_json(folder / "config.json")
    if spelling == "v4":
        respell_as_version_4(config)
    elif spelling == "sparse":
        keep_only(config, settings)
    write_json(folder / "config.json", config)
    return folder


@dataclass
class Case:
    class_name: str
    vocabulary: Vocabulary
    settings: dict[str, Any]
    tolerance: float = EXACT
    length: int = 48
    save_options: dict[str, Any] = field(default_factory=dict)

    def save(self, folder: Path, spelling: str = "v5") -> Encode:
        save(self.class_name, self.settings, folder, spelling, **self.save_options)
        return self.vocabulary(folder)

    def load(self, folder: Path) -> Any:
        # Only eager attention caps Gemma 2's logits.
        return load_whole(getattr(transformers, self.class_name), folder, attn_implementation="eager")

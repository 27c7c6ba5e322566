"""Tiny models with the tensors of the ports' real classes, and what those classes compute with them.

The folder of fixtures says where its lists of names and its recorded outputs come from.
"""

import json
import re
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch

FIXTURES = Path(__file__).parents[2] / "crates/tensorferry/tests/fixtures/ports"
PROMPT = torch.tensor([[5, 7, 9, 11]])

OPT = {
    "vocab_size": 512,
    "hidden_size": 20,
    "ffn_dim": 28,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 64,
}
FLAN_T5 = {
    "vocab_size": 512,
    "d_model": 20,
    "d_kv": 6,
    "d_ff": 28,
    "num_layers": 2,
    "num_decoder_layers": 3,
    "num_heads": 2,
    "feed_forward_proj": "gated-gelu",
    "tie_word_embeddings": False,
    "decoder_start_token_id": 0,
}

INTERNVL_TEXT = {
    "vocab_size": 512,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "pad_token_id": 0,
}
INTERNVL_VISION = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 56,
    "patch_size": 14,
}
YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False}
# By the language model's type: whether the tower is the large one, and the model's own settings.
INTERNVL: dict[str, tuple[bool, dict[str, Any]]] = {
    "qwen2": (False, {}),
    "qwen3": (False, {"head_dim": 8}),
    "llama": (True, {}),
    "phi3": (False, {}),
    "internlm2": (False, {"bias": False}),
    "qwen3_moe": (
        True,
        {"head_dim": 8, "num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 12},
    ),
    "gpt_oss": (
        False,
        {"head_dim": 8, "num_local_experts": 3, "num_experts_per_tok": 2, "rope_scaling": YARN},
    ),
}


def seeded(name: str, *shape: int) -> torch.Tensor:
    """Values that depend only on the name, and are large enough for every tensor to matter."""
    noise = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
    values = torch.tensor(noise, dtype=torch.float32)
    if len(shape) > 1:
        return values * values[0].numel() ** -0.5
    return 0.3 * values if name.endswith("bias") else 1 + 0.3 * values


def image(size: int) -> torch.Tensor:
    return size * seeded("image", 1, 3, size, size)


def shapes(fixture: str) -> dict[str, list[int]]:
    found: dict[str, list[int]] = {}
    for line in (FIXTURES / f"{fixture}.txt").read_text().splitlines():
        name, *extents = line.split()
        last = re.search(r"\{0\.\.(\d+)\}", name)
        names = [name.replace(last[0], str(layer)) for layer in range(int(last[1]) + 1)] if last else [name]
        found |= {name: [int(extent) for extent in extents] for name in names}
    return found


def tensors(fixture: str) -> dict[str, torch.Tensor]:
    return {name: seeded(name, *shape) for name, shape in shapes(fixture).items()}


def eva_vit_g() -> dict[str, torch.Tensor]:
    """LAVIS's file of the frozen ViT, which has a 40th block, a norm and a head."""
    found = {"norm.weight": [32], "norm.bias": [32], "head.weight": [8, 32], "head.bias": [8]}
    for name, shape in shapes("lavis-opt").items():
        if name.startswith("visual_encoder.") and ".blocks.1." not in name:
            bare = name.removeprefix("visual_encoder.")
            found |= {bare.replace("blocks.0.", f"blocks.{block}."): shape for block in range(40)}
    return {name: seeded(name, *shape) for name, shape in found.items()}


def assert_as_recorded(case: str, output: torch.Tensor) -> None:
    """Compares the first values of the last position with what the makers' code gave."""
    recorded = torch.tensor(json.loads((FIXTURES / "outputs.json").read_text())[case])
    found = output.reshape(-1, output.shape[-1])[-1, : len(recorded)]
    torch.testing.assert_close(found, recorded, rtol=0, atol=1e-4 * float(recorded.abs().max()))

"""Makes the benchmark's inputs: random weights with the shapes of real models.

Usage: inputs.py FOLDER. What is there already is kept.
"""

import json
import pickle
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import save_file
from sentencepiece import sentencepiece_model_pb2 as spm

Shapes = dict[str, tuple[int, ...]]


def weights(shapes: Shapes, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    return {name: torch.empty(shape).normal_(std=0.02).to(dtype) for name, shape in shapes.items()}


def decoder(prefix: str, vocab: int, layers: int, kv: int, ffn: int) -> Shapes:
    width = 2048
    layer: Shapes = {
        "input_layernorm": (width,),
        "self_attn.q_proj": (width, width),
        "self_attn.k_proj": (kv, width),
        "self_attn.v_proj": (kv, width),
        "self_attn.o_proj": (width, width),
        "post_attention_layernorm": (width,),
        "mlp.gate_proj": (ffn, width),
        "mlp.up_proj": (ffn, width),
        "mlp.down_proj": (width, ffn),
    }
    shapes: Shapes = {f"{prefix}embed_tokens.weight": (vocab, width), f"{prefix}norm.weight": (width,)}
    return shapes | {
        f"{prefix}layers.{i}.{name}.weight": s for i in range(layers) for name, s in layer.items()
    }


def with_biases(prefix: str, modules: Shapes) -> Shapes:
    return {
        f"{prefix}{name}.{part}": shape if part == "weight" else shape[:1]
        for name, shape in modules.items()
        for part in ("weight", "bias")
    }


def llama(folder: Path) -> None:
    tensors = weights(decoder("model.", vocab=50304, layers=16, kv=512, ffn=8192), torch.bfloat16)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    torch.save(tensors, folder.parent / "llama.pt")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hf_hub_download("openai-community/gpt2", name), folder / name)
    # The file is older than this key, without which llama.cpp's converter fails.
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    tokenizer["model"]["type"] = "BPE"
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": 50304,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": True,
    }
    (folder / "config.json").write_text(json.dumps(config))


def blip2(folder: Path) -> None:
    width, ffn = 1408, 6144
    block: Shapes = {
        "norm1": (width,),
        "attn.qkv": (3 * width, width),
        "attn.proj": (width, width),
        "norm2": (width,),
        "mlp.fc1": (ffn, width),
        "mlp.fc2": (width, ffn),
    }
    shapes: Shapes = {}
    for i in range(16):
        shapes |= with_biases(f"visual_encoder.blocks.{i}.", block)
    with (folder / "blip2_stage2_pretrained.pdparams").open("wb") as template:
        pickle.dump({name: np.zeros(shape[::-1], np.float32) for name, shape in shapes.items()}, template, 4)
    for name in [name for name in shapes if name.endswith("qkv.bias")]:
        del shapes[name]
        shapes |= {name.replace("qkv.bias", part): (width,) for part in ("q_bias", "v_bias")}
    torch.save({"model": weights(shapes, torch.float16)}, folder / "source.pth")


def paligemma(folder: Path) -> None:
    width, ffn, vocab, tower = 1152, 4304, 257216, "vision_tower.vision_model."
    block: Shapes = {f"self_attn.{part}_proj": (width, width) for part in ("q", "k", "v", "out")}
    block |= {
        "layer_norm1": (width,),
        "layer_norm2": (width,),
        "mlp.fc1": (ffn, width),
        "mlp.fc2": (width, ffn),
    }
    vision = with_biases(
        tower, {"embeddings.patch_embedding": (width, 3, 14, 14), "post_layernorm": (width,)}
    )
    vision[f"{tower}embeddings.position_embedding.weight"] = (256, width)
    vision |= with_biases("multi_modal_projector.", {"linear": (2048, width)})
    for i in range(27):
        vision |= with_biases(f"{tower}encoder.layers.{i}.", block)
    text = decoder("language_model.model.", vocab, layers=6, kv=256, ffn=16384)
    homes: dict[str, str] = {}
    for number, shapes in enumerate((vision, text), start=1):
        file = f"model-{number:05}-of-00002.safetensors"
        save_file(weights(shapes, torch.float32), folder / file)
        homes |= dict.fromkeys(shapes, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))

    config = {
        "model_type": "paligemma",
        "vocab_size": vocab,
        "text_config": {
            "model_type": "gemma",
            "hidden_size": 2048,
            "intermediate_size": 16384,
            "num_attention_heads": 8,
            "num_hidden_layers": 6,
            "num_key_value_heads": 1,
        },
        "vision_config": {
            "hidden_size": width,
            "intermediate_size": ffn,
            "num_attention_heads": 16,
            "num_hidden_layers": 27,
            "patch_size": 14,
            "projection_dim": 2048,
        },
    }
    (folder / "config.json").write_text(json.dumps(config))
    model = spm.ModelProto()
    model.trainer_spec.model_type = spm.TrainerSpec.BPE
    model.trainer_spec.byte_fallback = True
    model.normalizer_spec.add_dummy_prefix = False
    model.normalizer_spec.remove_extra_whitespaces = False
    for piece, kind in [("<pad>", 3), ("<eos>", 3), ("<bos>", 3), ("<unk>", 2)]:
        model.pieces.add(piece=piece, type=kind)
    for byte in range(256):
        model.pieces.add(piece=f"<0x{byte:02X}>", type=6)
    for index in range(len(model.pieces), vocab - 64):
        model.pieces.add(piece=f"▁t{index}", score=-index)
    (folder / "tokenizer.model").write_bytes(model.SerializeToString())


def make_once(work: Path, *makers: Callable[[Path], None]) -> None:
    """Has each maker fill the folder that has its name, unless that is there."""
    torch.manual_seed(0)
    for make in makers:
        folder = work / make.__name__
        if not folder.exists():
            unfinished = folder.with_suffix(".part")
            unfinished.mkdir(parents=True, exist_ok=True)
            make(unfinished)
            unfinished.rename(folder)


if __name__ == "__main__":
    make_once(Path(sys.argv[1]), llama, blip2, paligemma)

"""Times a LoRA merge and the unpacking of FP8 beside `cp` and the peers, as `measure.py` does."""

import argparse
import json
import os
import shlex
import shutil
from pathlib import Path

import torch
from inputs import llama, make_once, weights
from measure import Job, compare
from safetensors.torch import load_file, save_file

LLAMA = Path("llama")
RANK = 16
BLOCK = 128
PEFT_MERGE = """
import peft, transformers
base = transformers.AutoModelForCausalLM.from_pretrained('llama', dtype='bfloat16')
peft.PeftModel.from_pretrained(base, 'lora').merge_and_unload().save_pretrained('out')
"""


def lora(folder: Path) -> None:
    """An adapter on every linear layer."""
    shapes: dict[str, tuple[int, ...]] = {}
    for name, weight in load_file(LLAMA / "model.safetensors").items():
        if name.endswith("_proj.weight"):
            module = "base_model.model." + name.removesuffix(".weight")
            shapes[f"{module}.lora_A.weight"] = (RANK, weight.shape[1])
            shapes[f"{module}.lora_B.weight"] = (weight.shape[0], RANK)
    save_file(weights(shapes, torch.float32), folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": 2 * RANK, "target_modules": ".*_proj"}
    (folder / "adapter_config.json").write_text(json.dumps(config))


def fp8(folder: Path) -> None:
    """Every linear layer as FP8 in square blocks."""
    tensors = load_file(LLAMA / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        rows, columns = tensors[name].shape
        blocks = tensors[name].float().reshape(rows // BLOCK, BLOCK, columns // BLOCK, BLOCK)
        scales = blocks.abs().amax((1, 3), keepdim=True) / torch.finfo(torch.float8_e4m3fn).max
        tensors[name] = (blocks / scales).reshape(rows, columns).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = scales.reshape(rows // BLOCK, columns // BLOCK)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    for file in LLAMA.glob("*.json"):
        shutil.copyfile(file, folder / file.name)
    config = json.loads((LLAMA / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK]}
    (folder / "config.json").write_text(json.dumps(config))


def jobs(converter: Path) -> list[Job]:
    convert_hf = f"python {shlex.quote(str(converter))} fp8 --outtype bf16 --outfile out/x.gguf"
    return [
        Job(
            f"Llama, a rank-{RANK} LoRA merged",
            "convert llama out/ --lora lora",
            "llama.pt",
            {"peft": f"python -c {shlex.quote(PEFT_MERGE)}"},
        ),
        Job(
            "Llama, block FP8 to GGUF bf16",
            "convert fp8 out/x.gguf --dtype bf16",
            "llama.pt",
            {"convert_hf_to_gguf.py": convert_hf},
        ),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench/run steps", description=__doc__)
    parser.add_argument("--work", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--converter", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--runs", type=int, default=5, help="timed runs of tensorferry and cp (default 5)")
    parser.add_argument("--peer-runs", type=int, default=1, help="timed runs of each peer (default 1)")
    args = parser.parse_args()
    selected = jobs(args.converter.resolve())
    os.chdir(args.work)
    make_once(Path(), llama, lora, fp8)
    compare(selected, args.runs, args.peer_runs)
    shutil.rmtree("out")


if __name__ == "__main__":
    main()

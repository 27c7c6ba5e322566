"""Times the outputs for MLX, vLLM and ComfyUI beside `cp` and each runtime's own converter."""

import argparse
import os
import shlex
import shutil
from pathlib import Path

import torch
from diffusers import QwenImageTransformer2DModel
from inputs import llama, make_once, weights
from measure import Job, compare, run_once
from safetensors.torch import save_file

IMAGE_MODEL = "image/model.safetensors"
LLM_COMPRESSOR = """
import sys
from llmcompressor import model_free_ptq
model_free_ptq(sys.argv[1], 'out', sys.argv[2], ignore=['lm_head', 're:.*embed.*'], device='cpu')
"""
COMFY_KITCHEN = f"""
import json, sys, safetensors.torch as st
from comfy_kitchen.tensor import QuantizedTensor
tensors = st.load_file('{IMAGE_MODEL}')
for name in [name for name, it in tensors.items() if name.startswith('transformer_blocks') and it.ndim == 2]:
    packed = QuantizedTensor.from_float(tensors[name], sys.argv[1], **json.loads(sys.argv[2]))
    tensors |= packed.state_dict(name)
st.save_file(tensors, 'out/x.safetensors')
"""


def image(folder: Path) -> None:
    """Three of Qwen-Image's blocks, as a single file."""
    with torch.device("meta"):
        model = QwenImageTransformer2DModel(num_layers=3)
    shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    save_file(weights(shapes, torch.bfloat16), folder / "model.safetensors")


def python(program: str, *arguments: str) -> str:
    """A command that runs `program`. llm-compressor has an environment of its own."""
    interpreter = os.environ["LLM_COMPRESSOR_PYTHON"] if program == LLM_COMPRESSOR else "python"
    return shlex.join([interpreter, "-c", program, *arguments])


def jobs() -> list[Job]:
    def for_vllm(dtype: str, scheme: str) -> Job:
        peer = {"llm-compressor": python(LLM_COMPRESSOR, "llama", scheme)}
        return Job(
            f"Llama to vLLM, {dtype}", f"convert llama out/ --to vllm --dtype {dtype}", "llama.pt", peer
        )

    def for_comfyui(dtype: str, layout: str, settings: str = "{}") -> Job:
        ours = f"convert {IMAGE_MODEL} out/x.safetensors --to comfyui --dtype {dtype}"
        peer = {"comfy-kitchen": python(COMFY_KITCHEN, layout, settings)}
        return Job(f"Qwen-Image to ComfyUI, {dtype}", ours, IMAGE_MODEL, peer)

    mlx_lm = python("import torch, mlx_lm; mlx_lm.convert('llama', 'out/x', quantize=True)")
    return [
        Job("Llama to MLX, int4", "convert llama out/ --to mlx --dtype int4", peers={"mlx-lm": mlx_lm}),
        Job("Llama, MLX's int4 to bf16", "convert llama-mlx out/ --dtype bf16", "llama.pt"),
        for_vllm("fp8", "FP8_DYNAMIC"),
        for_vllm("int4", "W4A16"),
        for_vllm("nvfp4", "NVFP4A16"),
        for_comfyui("fp8", "TensorCoreFP8Layout"),
        for_comfyui("int8_convrot", "TensorWiseINT8Layout", '{"convrot": true, "per_channel": true}'),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench/run runtimes", description=__doc__)
    parser.add_argument("--work", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--runs", type=int, default=5, help="timed runs of tensorferry and cp (default 5)")
    parser.add_argument("--peer-runs", type=int, default=1, help="timed runs of each peer (default 1)")
    parser.add_argument("--only", default="", help="run only the jobs whose title has this text")
    args = parser.parse_args()
    selected = [job for job in jobs() if args.only in job.title]
    if not selected:
        parser.error(f"no job's title has {args.only!r}")
    os.chdir(args.work)
    make_once(Path(), llama, image)
    if not Path("llama-mlx").exists():
        run_once("tensorferry convert llama llama-mlx/ --to mlx --dtype int4")
    compare(selected, args.runs, args.peer_runs)
    shutil.rmtree("out")


if __name__ == "__main__":
    main()

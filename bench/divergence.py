"""The KL divergence of our folders for MLX and vLLM, beside mlx-lm's and llm-compressor's."""

import argparse
import json
import os
import shutil
import subprocess
from pathlib import Path

import torch  # isort: skip  # Before mlx, whose C++ library is too old for it.
import mlx.core as mx
import mlx_lm
import numpy as np
import transformers
from measure import run
from quality import download, write_texts
from runtimes import LLM_COMPRESSOR, python

WINDOWS, WINDOW = 8, 256


def in_mlx(folder: str, ids: torch.Tensor) -> torch.Tensor:
    model = mlx_lm.load(folder)[0]
    model.set_dtype(mx.float32)
    # MLX's quantised kernels are slow on a CPU.
    mlx_lm.utils.dequantize_model(model)
    return torch.cat([torch.from_numpy(np.array(model(mx.array(row[None].numpy())))) for row in ids])


def in_transformers(folder: str, ids: torch.Tensor) -> torch.Tensor:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    def widen(*_: object) -> None:
        torch.nn.Module.float(model)  # transformers refuses this of a quantised model.

    # transformers unpacks a model as it first runs, and NVFP4 always to bf16.
    model.register_forward_pre_hook(widen)
    return torch.cat([model(row[None]).logits for row in ids])


def divergence(right: torch.Tensor, logits: torch.Tensor) -> float:
    pairs = zip(right, logits, strict=True)
    sums = [(a.softmax(-1) * (a.log_softmax(-1) - b.log_softmax(-1))).sum(-1).mean() for a, b in pairs]
    return float(torch.stack(sums).mean())


def commands(runtime: str, dtype: str) -> list[str]:
    """The peer's, and ours without the importance matrix and with it. Each writes `out`."""
    ours = f"tensorferry convert model out/ --to {runtime} --dtype {dtype} --quiet"
    if runtime == "mlx":
        peer = python(f"import torch, mlx_lm; mlx_lm.convert('model', 'out', True, q_bits={dtype[3:]})")
    else:
        peer = python(LLM_COMPRESSOR, "model", {"int4": "W4A16", "nvfp4": "NVFP4A16"}[dtype])
    return [peer, ours, f"{ours} --imatrix full.imatrix.gguf"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench/run divergence", description=__doc__)
    parser.add_argument("--work", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--model", default="openai-community/gpt2", help="a causal model on the Hub")
    args = parser.parse_args()
    work = args.work / "divergence"
    shutil.rmtree(work, ignore_errors=True)
    work.mkdir()
    os.chdir(work)
    download(args.model)
    write_texts()
    run("tensorferry convert model full.gguf --dtype q4_0 --calibrate calibration.txt")

    torch.set_grad_enabled(False)
    transformers.logging.disable_progress_bar()
    tokens = transformers.AutoTokenizer.from_pretrained("model")(Path("test.txt").read_text()).input_ids
    ids = torch.tensor(tokens[: WINDOWS * WINDOW]).reshape(WINDOWS, WINDOW)
    right = in_transformers("model", ids)
    rows = [("mlx", "int4"), ("mlx", "int3"), ("vllm", "int4"), ("vllm", "nvfp4")]
    if json.loads(Path("model/config.json").read_text())["model_type"] == "gpt2":
        print("vLLM is not measured, as GPT-2 has no layers that it can take quantised; pass --model.\n")
        rows = rows[:2]

    print("| Runtime | Type | Its own tool | tensorferry | With a matrix |\n|---|---|---|---|---|")
    for runtime, dtype in rows:
        found = []
        for command in commands(runtime, dtype):
            shutil.rmtree("out", ignore_errors=True)
            subprocess.run(command, shell=True, check=True, capture_output=True)
            found.append(divergence(right, (in_mlx if runtime == "mlx" else in_transformers)("out", ids)))
        cells = [f"{found[0]:.4f}", *(f"{ours:.4f} ({ours / found[0]:.2f})" for ours in found[1:])]
        print(f"| {runtime} | {dtype} | {' | '.join(cells)} |", flush=True)
    shutil.rmtree(work)


if __name__ == "__main__":
    main()

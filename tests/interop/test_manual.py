"""Runs the `sh` blocks of the manual and of the last release's, on tiny models under the names they use.

A block whose first line speaks of a download only has its flags checked.
`cargo test` runs the `console` blocks.
"""

import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import peft
import pytest
import tiny
import torch
import torch.distributed.checkpoint as dcp
import vocabularies
from harness import (
    HERE,
    LLAMA_CPP,
    ON_PATH,
    TEXTS,
    convert,
    folder_tensors,
    llama_program,
    read_json,
    tensorferry,
    write_json,
)
from safetensors.torch import save_file

REPOSITORY = HERE.parents[1]
SIZES = tiny.SIZES | {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
RELEASE = (REPOSITORY / "tests/release").read_text().strip()


def git(*args: str) -> str:
    return subprocess.check_output(["git", *args], cwd=REPOSITORY, text=True)


PAGES = {
    page.name: page.read_text() for page in [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]
} | {
    f"released-{Path(path).name}": git("show", f"{RELEASE}:{path}")
    for path in git("ls-tree", "-r", "--name-only", RELEASE, "README.md", "docs").split()
}
BLOCKS = {
    f"{name}-{number}": block.splitlines()
    for name, page in PAGES.items()
    for number, block in enumerate(re.findall(r"```sh\n(.*?)```", page, re.DOTALL))
    if re.search(r"^(tensorferry|llama-)", block, re.MULTILINE)
}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory: pytest.TempPathFactory) -> Path:
    root = tmp_path_factory.mktemp("manual")
    model, folder = tiny.build("LlamaForCausalLM", SIZES), root / "model"
    model.save_pretrained(folder)
    vocabularies.llama2(folder)
    # As in Llama 2's own template, a prompt begins with the token that the tokenizer adds.
    (folder / "chat_template.jinja").write_text("{{ bos_token }}" + vocabularies.CHAT_TEMPLATE)
    for name in ("base", "step-900", "step-1000", "step-1100"):
        (root / name).symlink_to(folder)
    convert(folder, root / "base.gguf")
    no_weights = shutil.ignore_patterns("*.safetensors")

    shards = shutil.copytree(folder, root / "checkpoint-500", ignore=no_weights)
    dcp.save({"model": model.state_dict()}, checkpoint_id=shards, no_dist=True)
    peft.get_peft_model(model, peft.LoraConfig(r=2)).save_pretrained(root / "adapter")

    convert(root / "adapter", root / "adapter.gguf", "--base", folder)

    packed, tensors = shutil.copytree(folder, root / "model-fp8", ignore=no_weights), folder_tensors(folder)
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        tensors |= {name: tensors[name].to(torch.float8_e4m3fn), f"{name}_scale": torch.ones(())}
    save_file(tensors, packed / "model.safetensors")
    settings = {"quantization_config": {"quant_method": "fp8"}}
    write_json(packed / "config.json", read_json(folder / "config.json") | settings)

    for name in ("calibration.txt", "test.txt"):
        (root / name).write_text("\n".join(TEXTS * 8))
    options = ("--file", root / "calibration.txt", "--output", root / "imatrix.gguf", "--threads", 1)
    llama_program("llama-imatrix", "--model", convert(folder, root / "port.gguf"), *options)
    return root


def add_flux(folder: Path) -> None:
    """Only one page needs diffusers, which is slow to import."""
    from denoisers import FAMILIES

    pipeline = folder / "FLUX.1-dev"
    model = FAMILIES["flux"].build()
    model.save_pretrained(pipeline / "transformer")
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["to_q"]))
    model.save_lora_adapter(folder, weight_name="style.safetensors")
    write_json(pipeline / "model_index.json", {"transformer": ["diffusers", "FluxTransformer2DModel"]})
    convert(pipeline, folder / "flux1-dev.safetensors", "--to", "comfyui")


@pytest.mark.parametrize("name", BLOCKS)
def test_block(name: str, inputs: Path, tmp_path: Path) -> None:
    folder, lines = shutil.copytree(inputs, tmp_path / "inputs", symlinks=True), BLOCKS[name]
    commands = [words for line in lines if (words := shlex.split(line, comments=True))]
    if lines[0].startswith("#") and "download" in lines[0]:
        for words in commands:
            if words[0] == "tensorferry":
                assert "Usage" in tensorferry(*words[1:], "--help")
        return

    if "diffusion.md" in name:
        add_flux(folder)
    for program, *words in commands:
        path = os.environ["TENSORFERRY"] if program == "tensorferry" else LLAMA_CPP / "bin" / program
        # The lines of a block may be choices, with one output.
        again = ["--force"] if words[0] == "convert" and "--part" not in words else []
        done = subprocess.run(
            [path, *words, *again],
            cwd=folder,
            env=os.environ | ON_PATH,
            capture_output=True,
            text=True,
            check=False,
        )
        assert done.returncode in ((0, 1) if words[0] == "diff" else (0,)), f"{words}\n{done.stderr[-2000:]}"

"""Writes crates/cli/link-order.txt: the functions that everyday commands run, as callgrind sees them."""

import argparse
import contextlib
import re
import shutil
import tempfile
from pathlib import Path

from measure import run

ROOT = Path(__file__).resolve().parent.parent
MODELS = ["tiny-llama", "model.gguf", "model.pt", "model.pdparams"]
PORT = """format = 1
template = { input = "target" }
inputs.target = { kind = "model" }
[tensors]
"*.o_proj.weight" = { transpose = true }
"*" = { fallback = true }
"""
# The commands that run the least code come first, so that each needs only the start of the list.
COMMANDS = [
    *(f"inspect {model}" for model in MODELS),
    "diff model.pt tiny-llama",
    "diff model.gguf quantised.gguf --atol 1",
    "convert model.pt out.safetensors",
    "convert quantised.gguf cast.safetensors --dtype f16",
    "convert tiny-llama out.pt",
    "convert tiny-llama out.pdparams",
    "convert model.pdparams plain.gguf",
    "convert model.pt port.pdparams --recipe port.toml --with target=model.pdparams --dtype f32",
    "convert tiny-llama out.gguf --dtype f16",
    "convert tiny-llama mix.gguf --dtype q4_k_m",
    "convert model.gguf folder/",
]


def functions_run(command: str) -> set[str]:
    """The symbols of the Rust functions that a command runs."""
    callgrind = "valgrind --tool=callgrind --demangle=no --compress-strings=no --callgrind-out-file=profile"
    run(f"{callgrind} tensorferry {command}")
    profile = Path("profile").read_text()
    older = re.findall(r"^fn=(_ZN[\w$.]+17h[0-9a-f]{16}E)", profile, re.MULTILINE)
    # The standard library comes with Rust's newer mangling.
    newer = re.findall(r"^fn=(_R\w+)", profile, re.MULTILINE)
    return {*older, *newer}


def main() -> None:
    argparse.ArgumentParser(prog="bench/run order", description=__doc__).parse_args()
    lines = ["# Written by `bench/run order`, for build.rs."]
    listed: set[str] = set()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        shutil.copytree(ROOT / "samples/tiny-llama", "tiny-llama")
        Path("port.toml").write_text(PORT)
        for output in [*MODELS[1:], "quantised.gguf --dtype q8_0"]:
            run(f"tensorferry convert tiny-llama {output}")
        for command in COMMANDS:
            functions = functions_run(command)
            lines += [f"# {command}", *sorted(functions - listed)]
            listed |= functions
    (ROOT / "crates/cli/link-order.txt").write_text("\n".join(lines) + "\n")
    print(f"Listed {len(listed)} functions.")


if __name__ == "__main__":
    main()

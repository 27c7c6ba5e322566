"""Runs tensorferry and its peers in turn, and prints medians, ratios and peak memory as Markdown."""

import argparse
import hashlib
import itertools
import json
import math
import os
import shlex
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

TORCH_TO_SAFETENSORS = (
    "import torch, safetensors.torch as st; st.save_file(torch.load('llama.pt'), 'out/x.safetensors')"
)
# The script has its paths written into it, so its three calls are pointed at ours.
BLIP2_SCRIPT = """
import os, runpy, sys, torch, paddle
load, save = torch.load, paddle.save
torch.load = lambda _: load('blip2/source.pth')
paddle.save = lambda state, _: save(state, 'out/x.pdparams')
runpy.run_path(sys.argv[1])
os._exit(0)
"""


@dataclass
class Job:
    title: str
    ours: str
    copied: str | None = None
    peers: dict[str, str] = field(default_factory=dict)


@dataclass
class Result:
    seconds: float
    mebibytes: float

    def __str__(self) -> str:
        shown = f"{self.seconds * 1000:.0f} ms" if self.seconds < 0.2 else f"{self.seconds:.2f} s"
        return f"{shown}, {self.mebibytes:.0f} MiB"


def run(command: str) -> str:
    done = subprocess.run(command.split(), capture_output=True, text=True, errors="replace", check=False)
    if done.returncode != 0:
        sys.exit(f"{command} failed:\n{done.stderr[-2000:]}")
    return done.stdout + done.stderr


def run_once(command: str) -> Result:
    shutil.rmtree("out", ignore_errors=True)
    os.mkdir("out")
    os.sync()
    # A child of this process would report this process's memory as its least, and GNU time's is tiny.
    timed = ["/usr/bin/time", "-f", "%M", "-o", "memory", "sh", "-c", command]
    start = time.perf_counter()
    done = subprocess.run(timed, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, check=False)
    seconds = time.perf_counter() - start
    if done.returncode != 0:
        sys.exit(f"{command} failed:\n{done.stderr[-2000:]}")
    return Result(seconds, int(Path("memory").read_text()) / 1024)


def measure(commands: list[str], runs: int, warm_up: bool = True) -> list[Result]:
    """Each command's median time and largest peak, from rounds in which they take turns."""
    rounds = []
    for number in range(runs + warm_up):
        # A run's time depends on what ran before it, so every other round goes backwards.
        direction = -1 if number % 2 else 1
        rounds.append([run_once(command) for command in commands[::direction]][::direction])
    return [
        Result(statistics.median(r.seconds for r in results), max(r.mebibytes for r in results))
        for results in zip(*rounds[warm_up:], strict=True)
    ]


def jobs(converter: Path, scripts: Path | None) -> list[Job]:
    def convert_hf(outtype: str) -> str:
        return f"python {shlex.quote(str(converter))} llama --outtype {outtype} --outfile out/x.gguf"

    def script(name: str, command: str) -> dict[str, str]:
        return {name: command.replace("SCRIPT", shlex.quote(str(scripts / name)))} if scripts else {}

    template = "blip2/blip2_stage2_pretrained.pdparams"
    quantize = f"{convert_hf('f16')} && llama-quantize out/x.gguf out/q.gguf q4_k_m"
    return [
        Job(
            "Llama, torch to safetensors",
            "convert llama.pt out/x.safetensors",
            "llama.pt",
            {
                "burn's pytorch-reader": "burn-peer llama.pt out/x.safetensors",
                "torch + safetensors": f"python -c {shlex.quote(TORCH_TO_SAFETENSORS)}",
            },
        ),
        Job("The same, bf16 to f16", "convert llama.pt out/x.safetensors --dtype f16", "llama.pt"),
        Job("Llama, safetensors to torch", "convert llama out/x.pt", "llama.pt"),
        Job("Llama, safetensors to Paddle", "convert llama out/x.pdparams", "llama.pt"),
        Job("Llama, Paddle to GGUF", "convert llama.pdparams out/x.gguf", "llama.pt"),
        Job("Llama, GGUF to a folder", "convert llama.gguf out/", "llama.pt"),
        Job(
            "Llama to GGUF f16",
            "convert llama out/x.gguf --dtype f16",
            "llama.pt",
            {"convert_hf_to_gguf.py": convert_hf("f16")},
        ),
        Job(
            "Llama to q8_0",
            "convert llama out/x.gguf --dtype q8_0",
            peers={"convert_hf_to_gguf.py": convert_hf("q8_0")},
        ),
        Job(
            "Llama to q4_k_m",
            "convert llama out/x.gguf --dtype q4_k_m",
            peers={"that, then llama-quantize": quantize},
        ),
        Job(
            "Llama's GGUF to q4_k_m",
            "convert llama.gguf out/x.gguf --dtype q4_k_m",
            peers={
                "llama-quantize": "llama-quantize llama.gguf out/x.gguf q4_k_m",
                "with its least buffer": "llama-quantize --max-buffer-size 1 llama.gguf out/x.gguf q4_k_m",
            },
        ),
        Job("Llama, q4_k_m to f16", "convert llama-q4.gguf out/x.safetensors --dtype f16", "llama.pt"),
        Job(
            "BLIP-2 vision tower to Paddle",
            f"convert blip2/source.pth out/x.pdparams --recipe blip2 --with template={template}",
            template,
            script("convert_weight.py", f"python -c {shlex.quote(BLIP2_SCRIPT)} SCRIPT"),
        ),
        Job(
            "PaliGemma to two GGUFs",
            "convert paligemma out/ --recipe paligemma",
            peers=script("create_paligemma_gguf.py", "cd out && python SCRIPT -d ../paligemma"),
        ),
        Job("`diff` of the Llama, equal", "diff llama.pt llama"),
        Job("`diff`, bf16 against q4_k_m", "diff llama.gguf llama-q4.gguf --atol 1"),
        Job("`verify`, the folder against q4_k_m", "verify llama llama-q4.gguf"),
        *(
            Job(f"`inspect` of the Llama, {kind}", f"inspect {path}")
            for kind, path in [
                ("safetensors", "llama"),
                ("torch", "llama.pt"),
                ("Paddle", "llama.pdparams"),
                ("GGUF", "llama.gguf"),
            ]
        ),
    ]


def derive_inputs() -> None:
    for derived in ["llama.pdparams", "llama.gguf", "llama-q4.gguf --dtype q4_k_m"]:
        if not Path(derived.split()[0]).exists():
            run_once(f"tensorferry convert llama {derived}")


def compare(selected: list[Job], runs: int, peer_runs: int) -> None:
    print("| Job | tensorferry | Over `cp` | Peers |\n|---|---|---|---|")
    for job in selected:
        copies = [f"cp {job.copied} out/x"] if job.copied else []
        ours, *copy = measure([f"tensorferry {job.ours}", *copies], runs)
        over_copy = f"{ours.seconds / copy[0].seconds:.2f} (`cp` {copy[0].seconds:.2f} s)" if copy else ""
        peers = zip(job.peers, measure(list(job.peers.values()), peer_runs, warm_up=False), strict=True)
        shown = [f"{name} {peer} ({peer.seconds / ours.seconds:.0f} times ours)" for name, peer in peers]
        print(f"| {job.title} | {ours} | {over_copy} | {'; '.join(shown)} |", flush=True)


def drop_from_page_cache(path: str) -> None:
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def beside_release(selected: Iterable[Job], release: Path, runs: int) -> None:
    """Each job with this binary and with an older one, in turn."""
    binaries = [str(shutil.which("tensorferry")), str(release)]
    # How a binary got into the cache, by a linker or by `cp`, changes how much of it a run has resident.
    for binary in binaries:
        drop_from_page_cache(binary)
    print("\n| Job | This binary | The older one | Ratio of times | Of memory |\n|---|---|---|---|---|")
    for job in selected:
        new, old = measure([f"{shlex.quote(binary)} {job.ours}" for binary in binaries], runs)
        ratios = f"{new.seconds / old.seconds:.2f} | {new.mebibytes / old.mebibytes:.2f}"
        print(f"| {job.title} | {new} | {old} | {ratios} |", flush=True)


def several_mixes() -> None:
    """Five mixes in one run, beside five runs that must write the same bytes."""
    mixes, apart = ["q6_k", "q5_k_m", "q5_k_s", "q4_k_m", "q4_k_s"], 0.0
    digests: dict[str, bytes] = {}
    for mix in mixes:
        apart += run_once(f"tensorferry convert llama out/llama-{mix.upper()}.gguf --dtype {mix}").seconds
        digests |= digests_of_output()
    together = run_once(f"tensorferry convert llama out/ --dtype {','.join(mixes)}")
    if digests_of_output() != digests:
        sys.exit("one run and five runs wrote different files")
    print(f"\nFive mixes in one run: {together}; {together.seconds / apart:.2f} of five runs' {apart:.1f} s")


def digests_of_output() -> dict[str, bytes]:
    digests = {}
    for path in Path("out").glob("*.gguf"):
        with path.open("rb") as file:
            digests[path.name] = hashlib.file_digest(file, "sha1").digest()
    return digests


def write_zeros(path: Path, shapes: dict[str, list[int]]) -> None:
    """A sparse bf16 safetensors file, which takes no disk."""
    header, end = {}, 0
    for name, shape in shapes.items():
        header[name] = {
            "dtype": "BF16",
            "shape": shape,
            "data_offsets": [end, end := end + 2 * math.prod(shape)],
        }
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)


def large_jobs() -> Iterator[Job]:
    """Jobs on sparse files. Each one's input replaces that of the one before."""
    Path("transpose.toml").write_text('format = 1\n[tensors]\n"*" = { transpose = true }\n')
    to_f16 = "convert zeros.safetensors out/x.safetensors --dtype f16"
    write_zeros(Path("zeros.safetensors"), {f"l.{i}.w": [8192, 8192] for i in range(160)})
    yield Job("A 20 GiB model, bf16 to f16", to_f16)
    write_zeros(Path("zeros.safetensors"), {"w": [65536, 40960]})
    yield Job("One 5 GiB tensor, transposed, bf16 to f16", f"{to_f16} --recipe transpose.toml")
    for count in (25_000, 50_000, 100_000, 200_000):
        write_zeros(Path("zeros.safetensors"), {f"layers.{i}.weight": [16, 16] for i in range(count)})
        yield Job(f"{count:,} tensors, to torch", "convert zeros.safetensors zeros.pt --force")
        yield Job(f"{count:,} tensors, from torch", "convert zeros.pt out/x.safetensors")


def scale() -> None:
    print("\n| Job | Time and memory |\n|---|---|")
    for job in large_jobs():
        (result,) = measure([f"tensorferry {job.ours}"], 3, warm_up=False)
        print(f"| {job.title} | {result} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench/run", description=__doc__)
    parser.add_argument("--work", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--converter", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--runs", type=int, default=5, help="timed runs of tensorferry and cp (default 5)")
    parser.add_argument("--peer-runs", type=int, default=3, help="timed runs of each peer (default 3)")
    parser.add_argument("--only", help="run only the jobs whose title has this text, or `mixes` or `scale`")
    parser.add_argument(
        "--beside",
        type=lambda path: Path(path).resolve(),
        help="an older binary, to run in place of the peers",
    )
    parser.add_argument(
        "--scripts",
        type=lambda path: Path(path).resolve(),
        help="a folder with convert_weight.py and create_paligemma_gguf.py, to run as peers too",
    )
    args = parser.parse_args()
    os.chdir(args.work)
    selected = [job for job in jobs(args.converter, args.scripts) if (args.only or "") in job.title]
    if not selected and args.only not in ("mixes", "scale"):
        parser.error(f"no job's title has {args.only!r}")
    if args.beside and args.only == "mixes":
        parser.error("the mixes are not run beside an older binary")
    if selected:
        derive_inputs()
    wants_scale = args.only in (None, "scale")
    if args.beside:
        beside_release(itertools.chain(selected, large_jobs() if wants_scale else []), args.beside, args.runs)
    else:
        if selected:
            compare(selected, args.runs, args.peer_runs)
        if args.only in (None, "mixes"):
            several_mixes()
        if wants_scale:
            scale()
    shutil.rmtree("out")


if __name__ == "__main__":
    main()

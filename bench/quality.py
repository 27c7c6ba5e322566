"""Size against KL divergence, ours beside llama-quantize's, as a table and a plot."""

import argparse
import math
import os
import re
import shutil
import time
from dataclasses import dataclass
from pathlib import Path
from pydoc_data import topics

from huggingface_hub import hf_hub_download, list_repo_files
from measure import run

MIXES = ["q5_k_m", "q4_k_m", "iq4_xs", "q3_k_m", "iq3_xxs", "iq2_m", "iq2_xxs"]
WINDOWS = "--ctx-size 512 --chunks 8"
LINES = {
    "llama-quantize": "#888888",
    "tensorferry --dtype": "#0969da",
    "tensorferry --target-size": "#cf222e",
}
PLOT = Path(__file__).resolve().parents[1] / "docs/quality.svg"


@dataclass
class Point:
    bytes: int
    divergence: float
    seconds: float


def download(model: str) -> None:
    for name in list_repo_files(model):
        if name.endswith((".json", "model.safetensors")):
            hf_hub_download(model, name, local_dir="model")


def write_texts() -> None:
    """Two halves of Python's reference manual, which is prose and code that comes with every Python."""
    words = " ".join(topics.topics.values()).split()
    Path("calibration.txt").write_text(" ".join(words[: len(words) // 2]))
    Path("test.txt").write_text(" ".join(words[len(words) // 2 :]))


def prepare(model: str) -> None:
    """The full model, its matrix, and its predictions on text that the matrix has not seen."""
    download(model)
    write_texts()
    run("tensorferry convert model full.gguf --dtype f32")
    run(f"llama-imatrix --model full.gguf --file calibration.txt --output imatrix.gguf {WINDOWS}")
    run(f"llama-perplexity --model full.gguf --file test.txt --kl-divergence-base logits {WINDOWS}")


def measure(command: str) -> Point:
    """Runs a command that writes q.gguf."""
    Path("q.gguf").unlink(missing_ok=True)
    start = time.perf_counter()
    run(command)
    seconds = time.perf_counter() - start
    # On a CPU, llama.cpp also rounds a quantised layer's inputs, which hides what the weights lose.
    run("tensorferry convert q.gguf wide.gguf --dtype f32 --force")
    report = run(f"llama-perplexity --model wide.gguf --kl-divergence --kl-divergence-base logits {WINDOWS}")
    [divergence] = re.findall(r"Mean +KLD: +([\d.]+)", report)
    return Point(os.path.getsize("q.gguf"), float(divergence), seconds)


def draw(rows: dict[str, list[Point]], model: str) -> str:
    """An SVG with a line for each column of points, on a logarithmic scale of divergence."""
    points = [point for row in rows.values() for point in row]
    sizes, logs = [point.bytes / 1e6 for point in points], [math.log10(point.divergence) for point in points]
    left, right = 5 * math.floor(min(sizes) / 5), 5 * math.ceil(max(sizes) / 5)
    bottom, top = math.floor(min(logs)), math.ceil(max(logs))

    def x(megabytes: float) -> float:
        return round(60 + 540 * (megabytes - left) / (right - left), 1)

    def y(divergence: float) -> float:
        return round(330 - 300 * (math.log10(divergence) - bottom) / (top - bottom), 1)

    def text(at_x: float, at_y: float, words: object, style: str = 'text-anchor="middle"') -> str:
        return f'<text x="{at_x}" y="{at_y}" {style}>{words}</text>'

    parts = ['<rect width="640" height="380" fill="white"/>', text(330, 18, f"KL divergence from {model}")]
    parts.append(text(330, 370, "size of the file in MB"))
    parts += [text(x(size), 348, size) for size in range(left, right + 1, 5 * (1 + (right - left) // 50))]
    for power in range(bottom, top + 1):
        parts.append(f'<path d="M60 {y(10**power)}H600" stroke="#dddddd"/>')
        parts.append(text(52, y(10**power) + 4, 10**power, 'text-anchor="end"'))
    for column, (name, colour) in enumerate(LINES.items()):
        line = sorted((x(row[column].bytes / 1e6), y(row[column].divergence)) for row in rows.values())
        corners = " ".join(f"{a},{b}" for a, b in line)
        parts.append(f'<polyline points="{corners}" fill="none" stroke="{colour}" stroke-width="1.5"/>')
        parts += [f'<circle cx="{a}" cy="{b}" r="3" fill="{colour}"/>' for a, b in line]
        parts.append(text(430, 52 + 18 * column, name, f'fill="{colour}"'))
    for mix, (theirs, *_) in rows.items():
        parts.append(text(x(theirs.bytes / 1e6) + 6, y(theirs.divergence) - 6, mix, 'fill="#555555"'))
    style = 'font-family="sans-serif" font-size="12"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 640 380" {style}>'
    return "\n".join([opening, *parts, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench/run quality", description=__doc__)
    parser.add_argument("--work", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a causal model on the Hub")
    parser.add_argument("--mixes", nargs="+", default=MIXES)
    parser.add_argument(
        "--plot", type=lambda path: Path(path).resolve(), default=PLOT, help="the SVG to write"
    )
    args = parser.parse_args()
    work = args.work / "quality"
    shutil.rmtree(work, ignore_errors=True)
    work.mkdir()
    os.chdir(work)
    prepare(args.model)

    print("| Mix | Size | llama-quantize | `--dtype` | `--target-size` |\n|---|---|---|---|---|")
    rows, ours = {}, "tensorferry convert full.gguf q.gguf --imatrix imatrix.gguf"
    for mix in args.mixes:
        theirs = measure(f"llama-quantize --imatrix imatrix.gguf full.gguf q.gguf {mix} {os.cpu_count()}")
        rows[mix] = [
            theirs,
            measure(f"{ours} --dtype {mix}"),
            measure(f"{ours} --target-size {theirs.bytes}"),
        ]
        cells = [f"{point.divergence:.4f}, {point.seconds:.1f} s" for point in rows[mix]]
        print(f"| {mix} | {theirs.bytes / 1e6:.1f} MB | {' | '.join(cells)} |", flush=True)
    args.plot.write_text(draw(rows, args.model.rpartition("/")[2]))
    shutil.rmtree(work)


if __name__ == "__main__":
    main()

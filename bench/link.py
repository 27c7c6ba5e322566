"""Converts a model over a slow link, and prints the time beside that of eight plain connections.

The link is a Hub on loopback that delays each answer and caps each connection's rate. It exits
with 1 if tensorferry takes more than 1.5 times as long. It needs only the standard library.
"""

import argparse
import filecmp
import hashlib
import http.client
import json
import os
import random
import re
import statistics
import struct
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

COMMIT = "1" * 40
PLAIN_CONNECTIONS = 8
WORST_RATIO = 1.5
BURST = 256 << 10


@dataclass
class Model:
    shards: int
    tensors: int
    tensor_bytes: int

    def __str__(self) -> str:
        files = "one file" if self.shards == 1 else f"{self.shards} shards"
        return f"{self.tensors * self.tensor_bytes / 1e6:.0f} MB, {self.tensors:,} tensors, {files}"

    def save(self, folder: Path) -> None:
        folder.mkdir()
        size, count = self.tensor_bytes, self.tensors // self.shards
        homes = {}
        for shard in range(self.shards):
            name = f"model-{shard + 1:05}-of-{self.shards:05}.safetensors"
            header = {
                f"layers.{shard}.{i}": {"dtype": "U8", "shape": [size], "data_offsets": [at, at + size]}
                for i, at in enumerate(range(0, count * size, size))
            }
            text = json.dumps(header).encode()
            with (folder / name).open("wb") as file:
                file.write(struct.pack("<Q", len(text)) + text)
                file.writelines(random.randbytes(size) for _ in header)
            homes.update(dict.fromkeys(header, name))
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))


MODELS = [Model(1, 400, 1_000_000), Model(1, 20_000, 20_000), Model(100, 400, 1_000_000)]


class Hub(ThreadingHTTPServer):
    """Serves a folder as any model. As on the real Hub, a file's address redirects to its bytes."""

    request_queue_size = 128

    def __init__(self, folder: Path, latency: float, rate: float) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.latency, self.rate = latency, rate
        self.files = {path.name: path.read_bytes() for path in sorted(folder.iterdir())}
        self.hashes = {name: hashlib.sha256(data).hexdigest() for name, data in self.files.items()}
        self.requests: list[str] = []


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Hub

    def setup(self) -> None:
        super().setup()
        # The round trips of TCP's and TLS's handshakes.
        time.sleep(2 * self.server.latency)

    def log_message(self, format: str, *args: object) -> None:
        self.server.requests.append(self.path)

    def do_GET(self) -> None:
        time.sleep(self.server.latency)
        files, name = self.server.files, self.path.rsplit("/", 1)[1]
        if "/revision/" in self.path:
            self.answer(200, {}, json.dumps({"sha": COMMIT}).encode())
        elif "/tree/" in self.path:
            self.answer(200, {}, json.dumps([{"type": "file", "path": path} for path in files]).encode())
        elif "/resolve/" in self.path:
            link = {"X-Linked-Size": str(len(files[name])), "X-Linked-Etag": self.server.hashes[name]}
            self.answer(302, {"Location": f"/bytes/{name}", **link}, b"")
        else:
            first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
            held = {"Content-Range": f"bytes {first}-{last}/{len(files[name])}"}
            self.answer(206, held, memoryview(files[name])[first : last + 1])

    do_HEAD = do_GET

    def answer(self, status: int, headers: dict[str, str], body: bytes | memoryview) -> None:
        self.send_response(status)
        for name, value in {**headers, "Content-Length": str(len(body))}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "HEAD":
            return
        began = time.monotonic()
        for start in range(0, len(body), BURST):
            burst = body[start : start + BURST]
            time.sleep(max(0, began + (start + len(burst)) / self.server.rate - time.monotonic()))
            self.wfile.write(burst)


def download(hub: Hub, out: Path) -> None:
    """Saves every file, with an equal share of the bytes on each connection and no other request."""
    share = -(-sum(map(len, hub.files.values())) // PLAIN_CONNECTIONS)

    def fetch(number: int) -> None:
        connection = http.client.HTTPConnection("127.0.0.1", hub.server_port)
        # Where the share starts, counted from the start of each file in turn.
        offset = number * share
        with (out / str(number)).open("wb") as file:
            for name, data in hub.files.items():
                start, end = max(offset, 0), min(offset + share, len(data))
                offset -= len(data)
                if start < end:
                    connection.request("GET", f"/bytes/{name}", headers={"Range": f"bytes={start}-{end - 1}"})
                    response = connection.getresponse()
                    while burst := response.read(BURST):
                        file.write(burst)
        connection.close()

    with ThreadPoolExecutor(PLAIN_CONNECTIONS) as pool:
        list(pool.map(fetch, range(PLAIN_CONNECTIONS)))


def measure(model: Model, work: Path, options: argparse.Namespace) -> tuple[float, float, int]:
    """The median seconds of tensorferry and of the plain connections, and tensorferry's requests."""
    model.save(work / "model")
    expected = work / "expected.safetensors"
    subprocess.run([options.bin, "convert", "-q", work / "model", expected], check=True)
    ours, plain, requests = [], [], 0
    with Hub(work / "model", options.latency, options.rate) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        # A bare environment has no token, cache or offline mode to get in the way.
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(work)}
        env |= {name: os.environ[name] for name in ("PATH", "TMPDIR") if name in os.environ}
        for _ in range(options.runs):
            with tempfile.TemporaryDirectory(dir=work) as folder:
                out = Path(folder, "model.safetensors")
                hub.requests.clear()
                start = time.perf_counter()
                subprocess.run([options.bin, "convert", "-q", "hf://org/name", out], env=env, check=True)
                ours.append(time.perf_counter() - start)
                requests = len(hub.requests)
                if not filecmp.cmp(out, expected, shallow=False):
                    sys.exit(f"{model}: the output differs from that of the local folder")
                start = time.perf_counter()
                download(hub, Path(folder))
                plain.append(time.perf_counter() - start)
        hub.shutdown()
    return statistics.median(ours), statistics.median(plain), requests


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench/run link", description=__doc__)
    parser.add_argument("--bin", default="tensorferry", help="the binary (by default, the one on PATH)")
    parser.add_argument("--latency", type=float, default=0.075, help="seconds for a round trip (0.075)")
    parser.add_argument("--rate", type=float, default=20e6, help="bytes a second on one connection (20e6)")
    parser.add_argument("--runs", type=int, default=3, help="of which the median is taken (3)")
    parser.add_argument("--shrink", type=int, default=1, help="divides each tensor's size, for a quick try")
    options = parser.parse_args()

    print(f"At {options.latency * 1000:.0f} ms and {options.rate / 1e6:.0f} MB/s a connection:\n")
    print("| Model | tensorferry | Requests | Eight plain connections | Ratio |\n|---|---|---|---|---|")
    worst = 0.0
    for full in MODELS:
        model = replace(full, tensor_bytes=full.tensor_bytes // options.shrink)
        with tempfile.TemporaryDirectory() as work:
            ours, plain, requests = measure(model, Path(work), options)
        print(f"| {model} | {ours:.1f} s | {requests} | {plain:.1f} s | {ours / plain:.2f} |", flush=True)
        worst = max(worst, ours / plain)
    if worst > WORST_RATIO:
        sys.exit(f"tensorferry took more than {WORST_RATIO} times as long")


if __name__ == "__main__":
    main()

"""The promises of docs/safety.md, with a conversion broken at each of its system calls in turn, by strace."""

import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from harness import tensorferry
from safetensors.torch import save_file

STRACE = Path(sys.prefix) / "bin" / "strace"
BYSTANDER = {"out/notes.dat": b"not the conversion's"}
Files = dict[str, bytes]


@dataclass
class Job:
    # How the old output was made from old.safetensors, and the command that is broken.
    before: str | None
    command: str
    # What a reader opens afterwards.
    output: str
    is_one_file: bool = False


JOBS = {
    "new file": Job(None, "new.safetensors out/m.gguf", "out/m.gguf", is_one_file=True),
    "replaced file": Job("out/m.pt", "new.safetensors out/m.pt -f", "out/m.pt", is_one_file=True),
    "file onto itself": Job("out/m.pt", "out/m.pt out/m.pt --dtype f16 -f", "out/m.pt", is_one_file=True),
    "replaced shards": Job(
        "out/ --max-shard-size 2KB", "new.safetensors out/ --max-shard-size 2KB -f", "out"
    ),
    "resharded onto itself": Job("out/ --max-shard-size 2KB", "out out/ --max-shard-size 3KB -f", "out"),
    "shards for a whole file": Job("out/", "new.safetensors out/ --max-shard-size 3KB -f", "out"),
    "replaced split GGUF": Job(
        "out/m.gguf --max-shard-size 3KB", "new.safetensors out/m.gguf --max-shard-size 3KB -f", "out"
    ),
}


def run(folder: Path, *command: object) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [str(word) for word in command], cwd=folder, capture_output=True, text=True, check=False
    )


def files(folder: Path) -> Files:
    return {
        str(path.relative_to(folder)): path.read_bytes() for path in folder.glob("out/**/*") if path.is_file()
    }


def visible(found: Files) -> Files:
    return {name: content for name, content in found.items() if ".tensorferry-" not in name}


class Trial:
    """A job, with the files that there are before and after it, and the system calls that it makes."""

    def __init__(self, job: Job, scratch: Path) -> None:
        self.job, self.scratch, self.start = job, scratch, scratch / "start"
        (self.start / "out").mkdir(parents=True)
        for name, value in (("old", 1.0), ("new", 2.0)):
            tensors = {f"t{i}": torch.full([250], value + i) for i in range(6)}
            save_file(tensors, self.start / f"{name}.safetensors")
        if job.before:
            assert run(self.start, *self.convert(f"old.safetensors {job.before}")).returncode == 0
        for name, content in BYSTANDER.items():
            (self.start / name).write_bytes(content)

        done, folder = self.trace("whole")
        assert done.returncode == 0, done.stderr
        self.old, self.new = files(self.start), files(folder)
        self.log = (folder / "log").read_text().splitlines()
        assert self.old != self.new and self.new == visible(self.new) | BYSTANDER

    @staticmethod
    def convert(arguments: str) -> list[str]:
        return [os.environ["TENSORFERRY"], "convert", *arguments.split(), "--threads", "1", "--quiet"]

    def trace(self, name: str, *options: str) -> tuple[subprocess.CompletedProcess[str], Path]:
        folder = shutil.copytree(self.start, self.scratch / name)
        return run(folder, STRACE, "-f", "-y", "-o", "log", *options, *self.convert(self.job.command)), folder

    def calls(self) -> list[tuple[str, int]]:
        """Each call that names a file of the job, with its number among its thread's calls of that kind."""
        counts: Counter[tuple[str, str]] = Counter()
        found = {}
        for line in self.log:
            if call := re.match(r"(\d+) +(\w+)\(", line):
                counts[call[1], call[2]] += 1
                # Linux cannot fail to close a folder.
                is_idle = call[2] == "execve" or call[2] == "close" and ".tmp" not in line
                if not is_idle and re.search(r"\bout\b|new\.safetensors", line):
                    found[call[2], counts[call[1], call[2]]] = None
        assert len(found) > 10
        return list(found)

    def broken(
        self, fault: str, only: str = "", lasts: bool = False
    ) -> Iterator[tuple[str, subprocess.CompletedProcess[str], Path]]:
        def at(place: tuple[str, int]) -> tuple[str, subprocess.CompletedProcess[str], Path]:
            name = f"{place[0]}-{place[1]}"
            when = f"{place[1]}+" if lasts else place[1]
            return name, *self.trace(name, "-e", f"inject={place[0]}:{fault}:when={when}")

        places = [place for place in self.calls() if only in place[0]]
        assert places
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            yield from pool.map(at, places)


@pytest.fixture(params=JOBS)
def trial(request: pytest.FixtureRequest, tmp_path: Path) -> Trial:
    return Trial(JOBS[request.param], tmp_path)


def test_a_kill_leaves_the_old_model_or_the_new_or_one_that_is_refused(trial: Trial) -> None:
    outcomes = set()
    for call, _, folder in trial.broken("signal=KILL"):
        found = files(folder)
        if visible(found) in (trial.old, trial.new):
            outcomes.add(visible(found) == trial.new)
            continue
        assert not trial.job.is_one_file, call
        assert set(trial.old.values()) <= set(found.values()), f"an old file is lost at {call}"
        read = run(folder, os.environ["TENSORFERRY"], "inspect", trial.job.output)
        # Shards that are all there read without their index.
        weights = [
            {n: c for n, c in x.items() if "index" not in n} for x in (visible(found), trial.old, trial.new)
        ]
        if weights[0] not in weights[1:]:
            assert read.returncode == 2 and ".old" in read.stderr, f"{call}: {read.stderr}"
    assert False in outcomes


@pytest.mark.parametrize("fault", ["signal=TERM", "error=ENOSPC"])
def test_a_signal_or_an_error_changes_all_or_nothing(trial: Trial, fault: str) -> None:
    statuses = set()
    for call, done, folder in trial.broken(fault):
        statuses.add(done.returncode)
        if done.returncode == 0:
            assert visible(files(folder)) == trial.new, call
        else:
            assert (done.returncode, files(folder)) == (2, trial.old), f"{call}: {done.stderr}"
    assert 2 in statuses


def test_an_input_that_ends_early_is_an_error(trial: Trial) -> None:
    for call, done, folder in trial.broken("retval=0", only="pread", lasts=True):
        assert (done.returncode, files(folder)) == (2, trial.old), f"{call}: {done.stderr}"


def test_a_replacement_is_synced_before_anything_is_renamed(trial: Trial) -> None:
    renames = [place for place, line in enumerate(trial.log) if re.match(r"\d+ +(rename|link)", line)]
    synced = [line for line in trial.log[: renames[0]] if "fsync(" in line and ".tmp" in line]
    assert len(synced) == (len(trial.new) - len(BYSTANDER) if trial.job.before else 0)


def test_space_is_taken_before_any_is_filled(trial: Trial) -> None:
    for call, done, folder in trial.broken("error=ENOSPC", only="fallocate"):
        assert done.returncode == 2 and "free some space" in done.stderr, call
        assert "pwrite" not in (folder / "log").read_text()


def test_a_link_is_replaced_and_not_written_through(tmp_path: Path) -> None:
    save_file({"w": torch.ones(2)}, tmp_path / "in.safetensors")
    (tmp_path / "blob").write_text("another model's")
    (tmp_path / "out.pt").symlink_to("blob")
    tensorferry("convert", tmp_path / "in.safetensors", tmp_path / "out.pt", "--force")
    assert (tmp_path / "blob").read_text() == "another model's" and not (tmp_path / "out.pt").is_symlink()


def test_two_runs_on_one_output_do_not_mix(tmp_path: Path) -> None:
    """One is held up among its renames while the other runs."""
    trial = Trial(JOBS["replaced shards"], tmp_path)
    delay = ["-e", "inject=rename,renameat,renameat2:delay_enter=100ms"]
    with subprocess.Popen(
        [STRACE, "-o", "log", *delay, *trial.convert(trial.job.command)], cwd=trial.start
    ) as slow:
        while not list(trial.start.glob("out/*.old")):
            assert slow.poll() is None
        assert run(trial.start, *trial.convert(f"old.safetensors {trial.job.before} -f")).returncode == 0
    assert (slow.returncode, files(trial.start)) == (0, trial.old)

"""The commands as functions, beside the binary."""

import errno
import json
import os
import pickle
import re
import shutil
import signal
import struct
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import tensorferry
from tensorferry import _options

REPOSITORY = Path(__file__).parents[3]
LLAMA, CHECKPOINT = REPOSITORY / "samples/tiny-llama", REPOSITORY / "samples/checkpoint.pt"
BINARY = os.environ["TENSORFERRY"]
SCRIPT = Path(sys.executable).with_name("tensorferry")


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.chdir(tmp_path)


def output(*command: object) -> str:
    return subprocess.run([str(word) for word in command], capture_output=True, text=True, check=False).stdout


def contents(folder: str) -> dict[str, bytes]:
    return {file.name: file.read_bytes() for file in Path(folder).iterdir()}


def test_the_package_is_the_installed_one() -> None:
    assert not Path(tensorferry.__file__).is_relative_to(REPOSITORY)
    assert (
        output(BINARY, "--version")
        == output(SCRIPT, "--version")
        == f"tensorferry {tensorferry.__version__}\n"
    )


def without_spelling(report: dict[str, Any]) -> dict[str, Any]:
    """A notice names a flag or a keyword, and only the command's model card has a command line."""
    files = [file["path"] for file in report["files"]]
    return report | {"notices": [notice["code"] for notice in report["notices"]], "files": files}


@pytest.mark.parametrize(
    ("source", "keywords", "flags"),
    [
        (LLAMA, {"dtype": ["q8_0", "f16"]}, "--dtype q8_0,f16"),
        (LLAMA, {"max_shard_size": "12KB", "part": (1, 2)}, "--max-shard-size 12KB --part 1/2"),
        (
            LLAMA,
            {"to": "gguf", "set": {"name": "7"}, "meta": {"general.tags": ["a"], "general.author": "@me"}},
            '--to gguf --set name="7" --meta general.tags=a --meta general.author=@@me',
        ),
        (
            CHECKPOINT,
            {
                "exclude": ["*.bias"],
                "rename": {"module.*": "*"},
                "to": "torch",
                "wrap": "model",
                "root": None,
            },
            "--exclude *.bias --rename module.*=* --to torch --wrap model",
        ),
    ],
)
def test_convert_writes_the_commands_bytes(source: Path, keywords: dict[str, Any], flags: str) -> None:
    report = tensorferry.convert(source, Path("out"), **keywords)
    os.rename("out", "function")
    for program, name in [(BINARY, "binary"), (SCRIPT, "script")]:
        printed = json.loads(output(program, "convert", source, "out/", *flags.split(), "--json"))
        assert without_spelling(printed) == without_spelling(report)
        os.rename("out", name)
    assert contents("binary") == contents("script")
    for name in ("function", "binary"):
        Path(name, "README.md").unlink(missing_ok=True)
    assert contents("function") == contents("binary")


@pytest.mark.parametrize(
    ("command", "options"),
    [
        ("convert", _options.ConvertOptions),
        ("inspect", _options.InspectOptions),
        ("diff", _options.DiffOptions),
        ("infer", _options.PairOptions),
    ],
)
def test_each_flag_is_a_keyword(command: str, options: Any) -> None:
    flags = set(re.findall(r"^ +(?:-\w, )?--([\w-]+)", output(BINARY, command, "--help"), re.MULTILINE))
    keywords = {keyword.removesuffix("_").replace("_", "-") for keyword in options.__optional_keys__}
    assert keywords == flags - {"help", "json", "json-errors", "quiet"}


def test_inspect_diff_and_infer_return_the_reports() -> None:
    tensorferry.convert(CHECKPOINT, "-m.pt", rename="module.*=*")
    found = tensorferry.inspect("-m.pt", stats=True)
    assert found == json.loads(output(BINARY, "inspect", "--stats", "--json", "--", "-m.pt"))
    assert (
        tensorferry.diff(CHECKPOINT, CHECKPOINT)["same"] and not tensorferry.diff(CHECKPOINT, "-m.pt")["same"]
    )
    Path("r.toml").write_text(tensorferry.infer(CHECKPOINT, "-m.pt")["recipe"])
    tensorferry.convert(CHECKPOINT, "again.pt", recipe=Path("r.toml"))
    assert tensorferry.diff("again.pt", "-m.pt", atol=0)["same"]


def test_errors_are_pythons_own() -> None:
    Path("cut.pt").write_bytes(CHECKPOINT.read_bytes()[:500])
    with pytest.raises(FileNotFoundError, match="absent.pt") as missing:
        tensorferry.open(Path("absent.pt"))
    assert missing.value.errno == errno.ENOENT
    with pytest.raises(FileExistsError):
        tensorferry.convert(CHECKPOINT, "cut.pt")
    with pytest.raises(ValueError) as cut:
        tensorferry.inspect("cut.pt")
    error = pickle.loads(pickle.dumps(cut.value))
    assert isinstance(error, tensorferry.Error) and (error.kind, error.file) == ("truncated", "cut.pt")
    with pytest.raises(ValueError, match="a size such as"):
        tensorferry.convert(CHECKPOINT, "out/", max_shard_size="large")
    with pytest.raises(TypeError, match="dtyp"):
        tensorferry.convert(CHECKPOINT, "out/", dtyp="f16")


def test_warnings_point_at_the_caller() -> None:
    with pytest.warns(tensorferry.TensorferryWarning) as caught:
        tensorferry.convert(LLAMA, "m-Q8_0.gguf", dtype="f16")
    assert [(w.filename, w.message.code) for w in caught] == [(__file__, "misleading-name")]


def write_large() -> None:
    header = json.dumps({"w": {"dtype": "F32", "shape": [2**19, 2**10], "data_offsets": [0, 2**31]}}).encode()
    Path("large.safetensors").write_bytes(struct.pack("<Q", len(header)) + header)
    os.truncate("large.safetensors", 8 + len(header) + 2**31)
    os.mkdir("out")


def test_other_threads_run_and_ctrl_c_leaves_nothing() -> None:
    def interrupt_once_writing() -> None:
        while not os.listdir("out"):
            pass
        os.kill(os.getpid(), signal.SIGINT)

    write_large()
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt_once_writing, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        tensorferry.convert("large.safetensors", "out/m.gguf", dtype="q4_k_m", threads=1)
    signal.signal(signal.SIGINT, handler)
    assert not os.listdir("out")


def test_ctrl_c_ends_the_script_as_it_does_the_binary() -> None:
    write_large()
    command = [SCRIPT, "convert", "large.safetensors", "out/m.gguf", "--dtype", "q4_k_m"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as child:
        while not os.listdir("out"):
            assert child.poll() is None
        child.send_signal(signal.SIGINT)
        assert "Traceback" not in child.communicate()[1]
    assert (child.returncode, os.listdir("out")) == (2, [])


@pytest.mark.parametrize("released", [False, True])
def test_the_manuals_python_runs(released: bool) -> None:
    os.symlink(REPOSITORY / "samples", "samples")
    names = ["README.md", "docs/python.md"]
    text = "".join((REPOSITORY / name).read_text() for name in names)
    if released:
        release = (REPOSITORY / "tests/release").read_text().strip()
        text = subprocess.check_output(
            ["git", "show", *(f"{release}:{name}" for name in names)], cwd=REPOSITORY, text=True
        )
    blocks = re.findall(r"```python\n(.*?)```", text, re.S)
    assert blocks
    for block in blocks:
        exec(block, {})


def test_a_quantised_model_is_merged_and_remapped_without_a_file() -> None:
    sample, v = REPOSITORY / "samples/tiny-llama", "model.layers.0.self_attn.v_proj"
    shutil.copytree(sample, "gptq")
    tensors: dict[str, object] = {
        name: it for name, it in tensorferry.open(sample).items() if name != f"{v}.weight"
    }
    # Each weight is (131 - 128) / 4.
    tensors[f"{v}.qweight"] = np.full((8, 64), 131, np.uint8).view(np.int32)
    tensors[f"{v}.qzeros"] = np.full((1, 16), 127, np.uint8).view(np.int32)
    tensors[f"{v}.scales"] = np.full((1, 16), 0.25, np.float16)
    tensorferry.save(tensors, "gptq/model.safetensors")
    Path("gptq/quantize_config.json").write_text('{"bits": 8, "group_size": 32}')
    pair = {
        f"{v}.lora_A.weight": np.ones((1, 32), np.float32),
        f"{v}.lora_B.weight": np.ones((16, 1), np.float32),
    }
    tensorferry.save(pair, "adapter/adapter_model.safetensors")
    Path("adapter/adapter_config.json").write_text('{"peft_type": "LORA", "r": 1, "lora_alpha": 0.001}')

    merged = tensorferry.open("gptq").transform(lora="adapter")
    assert merged.config is not None and merged.config["model_type"] == "llama"
    values = merged.transform(recipe="llama")["blk.0.attn_v.weight"].numpy()
    assert (values == np.float32(0.75) + np.float32(0.001)).all()
    assert sorted(os.listdir()) == ["adapter", "gptq"]

    tensorferry.save(merged, "saved/")
    assert tensorferry.open("saved")[f"{v}.weight"].dtype == "bf16"
    with pytest.raises(tensorferry.Error, match="`lora_scale` has no adapter"):
        merged.transform(lora_scale=2)

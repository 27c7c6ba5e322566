"""The commands as functions. Their keywords become the command line's flags, so the two cannot differ."""

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict, Unpack

from . import _native
from ._errors import warn, warn_of
from ._model import Path
from ._tensor import to_native

Report = dict[str, Any]
Patterns = str | Sequence[str]
#: Bytes, or text such as `7.5GB`.
Size = int | str
#: A mapping, or texts of the form `KEY=VALUE`.
Pairs = Mapping[str, Any] | str | Sequence[str]


class Options(TypedDict, total=False):
    threads: int | None
    limit: Pairs | None


class ReadOptions(Options, total=False):
    root: str | None


class ConvertOptions(ReadOptions, total=False):
    to: str | None
    dtype: str | Sequence[str] | None
    allow_overflow: bool
    wrap: str | None
    keep_values: bool
    meta: Pairs | None
    drop_meta: Patterns | None
    max_shard_size: Size | None
    part: tuple[int, int] | str | None
    mmproj: bool
    imatrix: Path | None
    tensor_type: Pairs | None
    target_size: Size | None
    lora: Path | Sequence[Path] | None
    lora_scale: float | None
    base: Path | None
    dequantize: bool
    average: Path | Sequence[Path] | None
    include: Patterns | None
    exclude: Patterns | None
    rename: Pairs | None
    recipe: Path | None
    reverse: bool
    with_: Pairs | None
    set: Pairs | None
    allow_incomplete: bool
    dry_run: bool
    force: bool
    sync: bool


class InspectOptions(ReadOptions, total=False):
    include: Patterns | None
    exclude: Patterns | None
    values: int | None
    key: str | None
    stats: bool
    verify: bool


class PairOptions(ReadOptions, total=False):
    root_a: str | None
    root_b: str | None


class DiffOptions(PairOptions, total=False):
    atol: float | None
    rtol: float | None


def convert(input: Path, output: Path, **options: Unpack[ConvertOptions]) -> Report:
    """Converts a file, a folder or an `hf://` address, and returns what `--json` prints.

    `output` is a folder if it ends in `/`, exists as one, or is a path object with no extension.
    Nothing is replaced without `force=True`.
    """
    return _call("convert", [input, _output(output)], options, ConvertOptions)


def save(tensors: Mapping[str, Any], path: Path, **options: Unpack[ConvertOptions]) -> Report:
    """Writes numpy arrays, torch tensors or lazy tensors, in any format and with `convert`'s options.

    Like `torch.save`, it replaces a file that exists. The arrays must not change until it returns.
    """
    named = []
    for name, value in tensors.items():
        try:
            named.append((name, to_native(value)))
        except TypeError as error:
            raise TypeError(f"tensor `{name}`: {error}") from None
    with_force = {"force": True, **options}
    return _call("convert", ["tensors", _output(path)], with_force, ConvertOptions, named)


def inspect(input: Path, **options: Unpack[InspectOptions]) -> Report:
    """Describes a checkpoint from its headers, as `inspect --json` does."""
    return _call("inspect", [input], options, InspectOptions)


def diff(a: Path, b: Path, **options: Unpack[DiffOptions]) -> Report:
    """Compares two checkpoints, as `diff --json` does. The report's `same` is the verdict."""
    return _call("diff", [a, b], options, DiffOptions)


def infer(a: Path, b: Path, **options: Unpack[PairOptions]) -> Report:
    """Finds the recipe that turns `a` into `b`.

    The report has its TOML as `recipe`, and the tensors that it misses as `inexact` and `unexplained`.
    """
    report = _call("infer", [a, b], options, PairOptions)
    if missed := len(report["inexact"]) + len(report["unexplained"]):
        warn("inference-incomplete", f"the recipe does not reproduce {missed} of the tensors")
    return report


def _output(path: Path) -> str:
    text = os.fspath(path)
    # pathlib drops a closing slash.
    if not isinstance(path, str) and not os.path.splitext(text)[1] and not os.path.isfile(text):
        return text + "/"
    return text


def _call(
    command: str,
    paths: list[Path],
    options: Mapping[str, Any],
    known: Any,
    tensors: list[tuple[str, _native.Tensor]] | None = None,
) -> Report:
    args = ["tensorferry", command]
    for keyword, value in options.items():
        if keyword not in known.__optional_keys__:
            raise TypeError(f"{command}() got an unexpected keyword argument {keyword!r}")
        flag = "--" + keyword.removesuffix("_").replace("_", "-")
        if value is True:
            args.append(flag)
        elif value is not None and value is not False:
            args += [f"{flag}={text}" for text in _texts(keyword, value)]
    args += ["--", *(os.fspath(path) for path in paths)]
    report: Report = json.loads(_native.call(args, tensors))
    warn_of(report.get("notices", []))
    return report


def _texts(keyword: str, value: object) -> list[str]:
    """What follows the flag, once for each time that it is given."""
    if isinstance(value, Mapping):
        return [f"{key}={_text(keyword, item)}" for key, item in value.items()]
    if isinstance(value, str) or not isinstance(value, Sequence):
        return [os.fspath(value) if isinstance(value, os.PathLike) else str(value)]
    texts = [text for item in value for text in _texts(keyword, item)]
    separator = {"dtype": ",", "part": "/"}.get(keyword)
    return [separator.join(texts)] if separator else texts


def _text(keyword: str, value: object) -> str:
    if isinstance(value, os.PathLike):
        # A path as a metadata value stands for the file's text.
        return f"@{os.fspath(value)}" if keyword == "meta" else os.fspath(value)
    if not isinstance(value, str) or keyword == "set":
        return json.dumps(value)
    return f"@{value}" if keyword == "meta" and value.startswith("@") else value

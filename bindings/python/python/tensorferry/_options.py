"""The functions' keywords. They become the command line's flags, so the two cannot differ."""

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

Path = str | os.PathLike[str]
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


class StepOptions(TypedDict, total=False):
    lora: Path | Sequence[Path] | None
    lora_scale: float | Sequence[float] | None
    base: Path | None
    dequantize: bool
    average: Path | Sequence[Path] | None
    average_weight: Sequence[float] | None
    include: Patterns | None
    exclude: Patterns | None
    rename: Pairs | None
    recipe: Path | Sequence[Path] | None
    reverse: bool
    with_: Pairs | None
    set: Pairs | None
    allow_incomplete: bool
    allow_inexact: bool


class TransformOptions(StepOptions, total=False):
    to: str | None
    dtype: str | Sequence[str] | None


class VerifyOptions(StepOptions, ReadOptions, total=False):
    meta: Pairs | None
    drop_meta: Patterns | None


class ConvertOptions(TransformOptions, ReadOptions, total=False):
    name: str | None
    allow_overflow: bool
    wrap: str | None
    keep_values: bool
    meta: Pairs | None
    drop_meta: Patterns | None
    max_shard_size: Size | None
    part: tuple[int, int] | str | None
    mmproj: bool
    group_size: int | None
    imatrix: Path | None
    calibrate: Path | None
    measure: Path | None
    types_from: Path | None
    tensor_type: Pairs | None
    target_size: Size | None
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


def arguments(command: str, paths: list[Path], options: Mapping[str, Any], known: Any) -> list[str]:
    """The command line for `options`, which must be among those of the class `known`."""
    args = ["tensorferry", command]
    for keyword, value in options.items():
        if keyword not in known.__optional_keys__:
            raise TypeError(f"{command}() got an unexpected keyword argument {keyword!r}")
        flag = "--" + keyword.removesuffix("_").replace("_", "-")
        if value is True:
            args.append(flag)
        elif value is not None and value is not False:
            args += [f"{flag}={text}" for text in _texts(keyword, value)]
    return [*args, "--", *(os.fspath(path) for path in paths)]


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

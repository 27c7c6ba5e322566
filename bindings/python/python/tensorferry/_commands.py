"""The commands as functions."""

import json
import os
from collections.abc import Mapping
from typing import Any, Unpack

from . import _native
from ._errors import warn, warn_of
from ._model import Model
from ._options import ConvertOptions, DiffOptions, InspectOptions, PairOptions, Path, VerifyOptions, arguments
from ._tensor import to_native

Report = dict[str, Any]


def convert(input: Path | Model, output: Path, **options: Unpack[ConvertOptions]) -> Report:
    """Converts a file, a folder, an `hf://` address or a `Model`, and returns what `--json` prints.

    `output` is a folder if it ends in `/`, exists as one, or is a path object with no extension.
    Nothing is replaced without `force=True`.
    """
    if isinstance(input, Model):
        return _call("convert", ["model", _output(output)], options, ConvertOptions, input._native)
    return _call("convert", [input, _output(output)], options, ConvertOptions)


def save(tensors: Mapping[str, Any], path: Path, **options: Unpack[ConvertOptions]) -> Report:
    """Writes numpy arrays, torch tensors or lazy tensors, in any format and with `convert`'s options.

    Like `torch.save`, it replaces a file that exists. The arrays must not change until it returns.
    """
    with_force: ConvertOptions = {"force": True, **options}
    if isinstance(tensors, Model):
        with_force.setdefault("recipe", "none")
        return convert(tensors, path, **with_force)
    named = []
    for name, value in tensors.items():
        try:
            named.append((name, to_native(value)))
        except TypeError as error:
            raise TypeError(f"tensor `{name}`: {error}") from None
    return _call("convert", ["tensors", _output(path)], with_force, ConvertOptions, _native.Model.from_tensors(named))


def inspect(input: Path, **options: Unpack[InspectOptions]) -> Report:
    """Describes a checkpoint from its headers, as `inspect --json` does."""
    return _call("inspect", [input], options, InspectOptions)


def verify(source: Path, result: Path, **options: Unpack[VerifyOptions]) -> Report:
    """Says whether `result` is `source`, converted, as `verify --json` does. See the report's `verified`."""
    return _call("verify", [source, result], options, VerifyOptions)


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
    model: _native.Model | None = None,
) -> Report:
    report: Report = json.loads(_native.call(arguments(command, paths, options, known), model))
    warn_of(report.get("notices", []))
    return report

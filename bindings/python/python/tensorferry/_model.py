"""Opening a model."""

import json
import os
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, Unpack

from . import _native
from ._errors import Notice, warn_of
from ._options import Path, TransformOptions, arguments
from ._tensor import Tensor


class Model(Mapping[str, Tensor]):
    """A model's tensors by name, in the file's order. `tensorferry.open` makes one."""

    def __init__(self, native: _native.Model) -> None:
        self._native = native
        self._names = native.names()
        #: The format that it was read from, such as `torch` or `gguf`.
        self.format = native.format
        #: What the reader left out, such as an optimizer's state, and what the steps did.
        self.notices = [Notice(kind=kind, code=code, message=text) for kind, code, text in native.notices()]

    @cached_property
    def metadata(self) -> dict[str, Any]:
        """The file's own keys and values."""
        return self._native.metadata()

    @cached_property
    def config(self) -> dict[str, Any] | None:
        """Its `config.json`, as the steps and recipes so far have left it. A lone file has none."""
        text = self._native.config()
        return None if text is None else dict(json.loads(text))

    def transform(self, **options: Unpack[TransformOptions]) -> "Model":
        """The model after the steps and recipes that `convert` would run with these keywords.

        Nothing is written, and a tensor is computed only when it is read. What was dequantised or
        merged is float32, unless `dtype` names another floating type.
        """
        args = arguments("convert", ["model", "nowhere"], options, TransformOptions)
        model = Model(self._native.transform(args))
        warn_of([notice for notice in model.notices if notice not in self.notices])
        return model

    def __getitem__(self, name: str) -> Tensor:
        tensor = self._native.get(name) if isinstance(name, str) else None
        if tensor is not None:
            return Tensor(tensor)
        near = self._native.closest(name) if isinstance(name, str) else None
        raise KeyError(name if near is None else f"{name}: did you mean `{near}`?")

    # Mapping's own two go through `__getitem__`, and would search for a near name at every miss.
    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and self._native.get(name) is not None

    def get(self, name: str, default: Any = None) -> Any:
        """The tensor called `name`, or else `default`."""
        if name not in self:
            return default
        return self[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        return f"<tensorferry.Model: {self.format}, {len(self)} tensors>"


def open(path: Path, *, root: str | None = None, limit: Mapping[str, int] | None = None) -> Model:
    """Opens a checkpoint in any format, a model's folder or an `hf://` address. Only headers are read.

    `root` chooses a sub-tree of a nested checkpoint, and `"."` is all of it. `limit` changes the
    bounds on what a file may ask for, by name.
    """
    model = Model(_native.Model(os.fspath(path), root, list((limit or {}).items())))
    warn_of(model.notices)
    return model

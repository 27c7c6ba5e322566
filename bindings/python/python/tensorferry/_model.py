"""Opening a model."""

import os
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

from . import _native
from ._errors import Notice, warn_of
from ._tensor import Tensor

Path = str | os.PathLike[str]


class Model(Mapping[str, Tensor]):
    """A model's tensors by name, in the file's order. `tensorferry.open` makes one."""

    def __init__(self, native: _native.Model) -> None:
        self._native = native
        self._names = native.names()
        #: The format that it was read from, such as `torch` or `gguf`.
        self.format = native.format
        #: What the reader left out, such as an optimizer's state.
        self.notices = [Notice(kind=kind, code=code, message=text) for kind, code, text in native.notices()]

    @cached_property
    def metadata(self) -> dict[str, Any]:
        """The file's own keys and values."""
        return self._native.metadata()

    def __getitem__(self, name: str) -> Tensor:
        tensor = self._native.get(name) if isinstance(name, str) else None
        if tensor is None:
            raise KeyError(name)
        return Tensor(tensor)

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

"""Errors and warnings."""

import errno as codes
import inspect
import warnings
from collections.abc import Iterable
from typing import TypedDict


class Notice(TypedDict):
    """Something that was left out, changed or could not be held. Only `message` may be reworded."""

    kind: str
    code: str
    message: str


class Error(Exception):
    """Every error of tensorferry's. Each is also a `ValueError`, or the `OSError` that fits it."""

    #: Such as `not-found`, `truncated` or `unsupported`.
    kind: str = "invalid"
    file: str | None = None
    tensor: str | None = None
    #: The way out.
    help: str | None = None


class TensorferryWarning(UserWarning):
    """A result that may not be what was meant."""

    #: What programs should match, since the message may be reworded.
    code: str = "other"


class NotFound(Error, FileNotFoundError): ...


class Exists(Error, FileExistsError): ...


class Forbidden(Error, PermissionError): ...


class Failed(Error, OSError): ...


class Refused(Error, ValueError): ...


def make_error(
    text: str, kind: str, file: str | None, tensor: str | None, help: str | None, errno: int | None
) -> Error:
    """The exception for one of the native module's errors."""
    error: Error
    if kind == "not-found" and file is not None and tensor is None:
        error, errno = NotFound(text), codes.ENOENT
    elif kind == "exists":
        error, errno = Exists(text), codes.EEXIST
    elif kind == "io":
        error = Forbidden(text) if errno in (codes.EACCES, codes.EPERM) else Failed(text)
    else:
        error = Refused(text)
    error.kind, error.file, error.tensor, error.help = kind, file, tensor, help
    if isinstance(error, OSError):
        error.errno = errno
    return error


def warn(code: str, message: str) -> None:
    """Warns at the line of the user's that called into the package."""
    level, frame = 1, inspect.currentframe()
    while frame is not None and frame.f_globals.get("__package__") == __package__:
        level, frame = level + 1, frame.f_back
    warning = TensorferryWarning(message)
    warning.code = code
    warnings.warn(warning, stacklevel=level)


def warn_of(notices: Iterable[Notice]) -> None:
    """Passes on the notices that are warnings. Notes stay in the report."""
    for notice in notices:
        if notice["kind"] == "warning":
            warn(notice["code"], notice["message"])

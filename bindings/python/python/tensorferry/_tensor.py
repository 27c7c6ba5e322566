"""Lazy tensors, and their way to and from numpy and torch, neither of which is imported until needed."""

from __future__ import annotations

import operator
import sys
from types import EllipsisType
from typing import TYPE_CHECKING, Any, SupportsIndex

from . import _native

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from torch import Tensor as TorchTensor

Index = SupportsIndex | slice | EllipsisType | None

#: The dtypes that numpy has, by its names, which are torch's too.
PLAIN = {
    "bool": "bool",
    **{f"u{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "c64": "complex64",
    "c128": "complex128",
}
#: With those that only torch and ml_dtypes have.
NAMES = PLAIN | {
    "bf16": "bfloat16",
    "f8_e4m3": "float8_e4m3fn",
    "f8_e5m2": "float8_e5m2",
    "f8_e4m3fnuz": "float8_e4m3fnuz",
    "f8_e5m2fnuz": "float8_e5m2fnuz",
    "f8_e8m0": "float8_e8m0fnu",
    "c32": "complex32",
    # torch counts a pair as one element.
    "f4": "float4_e2m1fn_x2",
}
OURS = {theirs: ours for ours, theirs in NAMES.items()}


class Tensor:
    """A tensor that has not been read. Indexing gives another, of which only that part will be."""

    def __init__(self, native: _native.Tensor) -> None:
        self._native = native

    @property
    def shape(self) -> tuple[int, ...]:
        """Row-major, as numpy and torch have it."""
        return tuple(self._native.shape)

    @property
    def dtype(self) -> str:
        """As it is stored: `f32`, `bf16`, `f8_e4m3`, `q4_k` and so on."""
        return self._native.dtype

    @property
    def nbytes(self) -> int:
        """Its size as it is stored."""
        return self._native.nbytes

    def numpy(self) -> NDArray[Any]:
        """Reads it. bf16, FP8 and quantised values come as float32, which holds them exactly."""
        import numpy

        if self.dtype == "c32":
            parts = numpy.frombuffer(self._native.read(), "<f2").astype(numpy.float32)
            return parts.view(numpy.complex64).reshape(self.shape)
        tensor = self._native if self.dtype in PLAIN else self._native.cast("f32")
        dtype = numpy.dtype(PLAIN[tensor.dtype]).newbyteorder("<")
        return numpy.frombuffer(tensor.read(), dtype).reshape(tensor.shape)

    def torch(self) -> TorchTensor:
        """Reads it, in its own dtype. Quantised values come as float32."""
        import torch

        tensor = self._native if self.dtype in NAMES else self._native.cast("f32")
        data, dtype, shape = tensor.read(), getattr(torch, NAMES[tensor.dtype]), tensor.shape
        if tensor.dtype == "f4":
            shape[-1] //= 2
        if not data:
            return torch.empty(shape, dtype=dtype)
        return torch.frombuffer(data, dtype=dtype).reshape(shape)

    def tobytes(self) -> bytes:
        """Reads it as it is stored: little-endian and row-major."""
        return bytes(self._native.read())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        array = self.numpy()
        return array if dtype is None else array.astype(dtype, copy=False)

    def __getitem__(self, key: Index | tuple[Index, ...]) -> Tensor:
        """Takes integers, slices with a positive step, `...` and `None`. Quantised values become f32."""
        tensor = self._native.cast("f32") if self._native.is_quantised else self._native
        shape, axis = [], 0
        for index in _for_every_axis(key, len(self.shape)):
            if index is None:
                shape.append(1)
                continue
            places = range(self.shape[axis])[index]
            if isinstance(places, int):
                tensor = tensor.slice(axis, places, 1, 1)
            elif places.step < 0:
                raise ValueError("a slice's step must be positive")
            else:
                tensor = tensor.slice(axis, places.start, len(places), places.step)
                shape.append(len(places))
            axis += 1
        return Tensor(tensor.reshape(shape))

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a tensor without axes has no length")
        return self.shape[0]

    def __repr__(self) -> str:
        return f"<tensorferry.Tensor: {self.dtype} {list(self.shape)}>"


def _for_every_axis(key: Index | tuple[Index, ...], axes: int) -> list[int | slice | None]:
    given = list(key) if isinstance(key, tuple) else [key]
    if any(isinstance(index, bool | list) or getattr(index, "ndim", 0) for index in given):
        raise TypeError("a lazy tensor takes no masks or lists; read it first, with .numpy() or .torch()")
    if ... not in given:
        given.append(...)
    spare = axes - sum(index is not None and index is not ... for index in given)
    if spare < 0 or given.count(...) > 1:
        raise IndexError(f"too many indices for a tensor with {axes} axes")

    indices: list[int | slice | None] = []
    for index in given:
        if isinstance(index, EllipsisType):
            indices += [slice(None)] * spare
        else:
            indices.append(index if index is None or isinstance(index, slice) else operator.index(index))
    return indices


def to_native(value: object) -> _native.Tensor:
    """One of ours, a torch tensor, or anything that numpy makes an array of. Contiguous memory is shared."""
    if isinstance(value, Tensor):
        return value._native
    if "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor):
        return _from_torch(value)
    import numpy

    array = numpy.asarray(value)
    dtype = _our_dtype(array.dtype.name)
    flat = numpy.ascontiguousarray(array, array.dtype.newbyteorder("<")).reshape(-1)
    return _native.Tensor(flat.view(numpy.uint8), dtype, array.shape)


def _from_torch(tensor: Any) -> _native.Tensor:
    import ctypes

    import torch

    if tensor.layout != torch.strided or tensor.is_meta or type(tensor.data) is not torch.Tensor:
        raise TypeError("only a whole, dense tensor with values can be saved")
    dtype, shape = _our_dtype(str(tensor.dtype).removeprefix("torch.")), list(tensor.shape)
    if dtype == "f4":
        shape[-1] *= 2
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    if tensor.numel() == 0:
        return _native.Tensor(b"", dtype, shape)
    # torch lends its memory only through numpy, which may not be installed.
    memory: Any = (ctypes.c_ubyte * tensor.nbytes).from_address(tensor.data_ptr())
    memory.owner = tensor
    return _native.Tensor(memoryview(memory).cast("B"), dtype, shape)


def _our_dtype(name: str) -> str:
    if name not in OURS:
        raise TypeError(f"the dtype {name} cannot be saved")
    return OURS[name]

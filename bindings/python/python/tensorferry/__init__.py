"""Open, convert, quantise and compare model weights, without running a pickle's code.

>>> model = tensorferry.open("checkpoint.pt")
>>> model["head.weight"].numpy()
>>> tensorferry.convert("model/", "model.gguf", dtype="q4_k_m")
"""

from ._commands import convert, diff, infer, inspect, save, verify
from ._errors import Error, TensorferryWarning
from ._model import Model, open
from ._native import VERSION
from ._tensor import Tensor

__version__ = VERSION
__all__ = [
    "Error",
    "Model",
    "Tensor",
    "TensorferryWarning",
    "convert",
    "diff",
    "infer",
    "inspect",
    "open",
    "save",
    "verify",
]

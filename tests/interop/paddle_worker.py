"""Paddle's side of the tests: `paddle_worker.py COMMAND PATH ...`. It runs under Paddle 2.6 and 3."""

import json
import os
import sys
import traceback
from typing import Any

import numpy as np
import paddle


def network() -> Any:
    return paddle.nn.Sequential(paddle.nn.Linear(3, 4), paddle.nn.LayerNorm(4), paddle.nn.Linear(4, 2))


def as_numpy(state: dict[str, Any]) -> dict[str, Any]:
    return {name: tensor.numpy() for name, tensor in state.items()}


def save(path: str, protocol: str, values: str) -> None:
    state = network().state_dict()
    state["bf16"] = paddle.to_tensor([1.5, -2.0]).astype("bfloat16")
    paddle.save(state, path, protocol=int(protocol))
    np.savez(values, **as_numpy(state))


def load(path: str, values: str) -> None:
    state = paddle.load(path)
    np.savez(values, **as_numpy(state))
    print(json.dumps({name: str(tensor.dtype).split(".")[-1] for name, tensor in state.items()}))


def run_network(path: str, *key: str) -> None:
    model, state = network(), paddle.load(path)
    missing, unexpected = model.set_state_dict(state[key[0]] if key else state)
    assert not missing and not unexpected, (missing, unexpected)
    print(json.dumps(model(paddle.to_tensor([[1.0, -2.0, 3.0]])).tolist()))


def sample_big(path: str, *indices: str) -> None:
    state = paddle.load(path, return_numpy=True)
    marks = [float(state["big"].flat[int(index)]) for index in indices]
    print(json.dumps({"shape": state["big"].shape, "marks": marks, "last": state["last"].tolist()}))


if __name__ == "__main__":
    status = 0
    try:
        globals()[sys.argv[1]](*sys.argv[2:])
    except Exception:  # noqa: BLE001
        traceback.print_exc()
        status = 1
    sys.stdout.flush()
    os._exit(status)  # Paddle can hang while shutting down.

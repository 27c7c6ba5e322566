"""Runs projectors in llama.cpp's libmtmd: `mtmd_worker.py MODEL MEDIUM.npy ANSWER.npz PROJECTOR...`.

The medium is a picture's bytes as [height, width, 3], or a sound's f32 samples. The answer has, for each
projector, a row for each token that it makes. The language model is not run, but libmtmd wants one as wide.
With OWN_BOUNDS in the environment, a picture is resized as the projector's file says.

The structures follow mtmd.h of the version that llama-cpp/build builds.
"""

import os
import sys
from ctypes import POINTER, Structure, byref, c_bool, c_char_p, c_float, c_int32, c_size_t, c_void_p
from typing import Any

import llama_worker as llama
import numpy as np
from numpy.typing import NDArray

TEXT_CHUNK = 0


class ContextParams(Structure):
    _fields_ = (
        ("use_gpu", c_bool),
        ("device", c_void_p),
        ("print_timings", c_bool),
        ("n_threads", c_int32),
        *llama.fields(c_char_p, "image_marker media_marker"),
        ("flash_attn_type", c_int32),
        ("warmup", c_bool),
        *llama.fields(c_int32, "image_min_tokens image_max_tokens"),
        *llama.fields(c_void_p, "cb_eval cb_eval_user_data"),
        ("batch_max_tokens", c_int32),
        *llama.fields(c_void_p, "progress_callback progress_callback_user_data"),
    )


class Prompt(Structure):
    _fields_ = (
        ("text", c_char_p),
        ("text_len", c_size_t),
        *llama.fields(c_bool, "add_special parse_special"),
    )


library = llama.load_library("mtmd")


def call(name: str, result: Any, *args: object) -> Any:
    function = getattr(library, f"mtmd_{name}")
    function.restype = result
    return function(*args)


def handle(name: str, *args: object) -> c_void_p:
    address = call(name, c_void_p, *args)
    assert address, f"mtmd_{name} failed"
    return c_void_p(address)


def new_bitmap(medium: NDArray[Any]) -> c_void_p:
    data = c_void_p(medium.ctypes.data)
    if medium.ndim == 1:
        return handle("bitmap_init_from_audio", c_size_t(len(medium)), data)
    return handle("bitmap_init", medium.shape[1], medium.shape[0], data)


def embed(model: c_void_p, projector: str, bitmap: c_void_p) -> NDArray[np.float32]:
    params = call("context_params_default", ContextParams)
    params.use_gpu = params.warmup = False
    params.n_threads = 1
    params.flash_attn_type = llama.FLASH_ATTENTION_OFF
    # A small picture is not enlarged. Some families take neither bound without the other.
    if "OWN_BOUNDS" not in os.environ:
        params.image_min_tokens, params.image_max_tokens = 1, 4096
    context = handle("init_from_file", c_char_p(projector.encode()), model, params)

    chunks = handle("input_chunks_init")
    prompt = Prompt(params.media_marker, len(params.media_marker), False, True)
    assert call("tokenize", c_int32, context, chunks, byref(prompt), byref(bitmap), c_size_t(1)) == 0
    width, rows = llama.call("model_n_embd_inp", c_int32, model), []
    for index in range(call("input_chunks_size", c_size_t, chunks)):
        chunk = handle("input_chunks_get", chunks, c_size_t(index))
        if call("input_chunk_get_type", c_int32, chunk) == TEXT_CHUNK:
            continue
        assert call("encode_chunk", c_int32, context, chunk) == 0
        shape = (call("input_chunk_get_n_tokens", c_size_t, chunk), width)
        rows.append(np.ctypeslib.as_array(call("get_output_embd", POINTER(c_float), context), shape).copy())
    return np.concatenate(rows)


def main(model_path: str, medium_path: str, answer_path: str, *projectors: str) -> None:
    llama.call("backend_init", None)
    params = llama.call("model_default_params", llama.ModelParams)
    params.n_gpu_layers = 0
    model = llama.handle("model_load_from_file", c_char_p(model_path.encode()), params)
    bitmap = new_bitmap(np.load(medium_path))
    np.savez(answer_path, *[embed(model, projector, bitmap) for projector in projectors])


if __name__ == "__main__":
    main(*sys.argv[1:])

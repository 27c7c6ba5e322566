"""Runs a GGUF file in libllama: `llama_worker.py MODEL ANSWER.npz < REQUEST.json`.

It is a process of its own because llama.cpp aborts on a model that it dislikes. The request has one of

  texts                      the token ids of each
  logits [, encoder_tokens]  the logits at each of these tokens; `lora` may name an adapter,
                             and `flash` ask for flash attention
  embed [, pooled]           the embedding of each of these tokens, or of them all as the file says to pool
  classify                   the scores that the model's head gives these tokens
  prompt, count              that many greedy tokens

The structures follow llama.h of the version that llama-cpp/build builds.
"""

import ctypes
import json
import sys
from ctypes import POINTER, Structure, c_bool, c_char_p, c_float, c_int32, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

# It has `bin`, with the programs and the libraries, and `source`.
LLAMA_CPP = Path(sys.prefix).with_name("llama.cpp-1.0.0")
F32 = 0
POOLING_NONE = 0
FLASH_ATTENTION_OFF = 0
FLASH_ATTENTION_ON = 1


def fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class ModelParams(Structure):
    _fields_ = (
        *fields(c_void_p, "devices tensor_buft_overrides"),
        *fields(c_int32, "n_gpu_layers split_mode load_mode lazy_mode main_gpu"),
        *fields(c_void_p, "tensor_split progress_callback progress_callback_user_data kv_overrides"),
        *fields(c_bool, "vocab_only check_tensors use_extra_bufts no_host no_alloc load_mtp"),
    )


class ContextParams(Structure):
    _fields_ = (
        *fields(c_int32, "n_ctx n_batch n_ubatch n_seq_max n_rs_seq n_outputs_max n_outputs_max_per_seq"),
        *fields(c_int32, "n_threads n_threads_batch ctx_type"),
        *fields(c_int32, "rope_scaling_type pooling_type attention_type flash_attn_type"),
        *fields(c_float, "rope_freq_base rope_freq_scale yarn_ext_factor yarn_attn_factor"),
        *fields(c_float, "yarn_beta_fast yarn_beta_slow"),
        ("yarn_orig_ctx", c_int32),
        ("defrag_thold", c_float),
        *fields(c_void_p, "cb_eval cb_eval_user_data"),
        *fields(c_int32, "type_k type_v"),
        ("moe_cache_size", c_size_t),
        ("moe_cache_cpu_share", c_float),
        *fields(c_void_p, "abort_callback abort_callback_data"),
        *fields(c_bool, "embeddings offload_kqv no_perf op_offload swa_full kv_unified"),
        ("samplers", c_void_p),
        ("n_samplers", c_size_t),
        ("ctx_other", c_void_p),
    )


class Batch(Structure):
    _fields_ = (
        ("n_tokens", c_int32),
        *fields(c_void_p, "token embd pos n_seq_id seq_id logits"),
    )


def load_library(name: str) -> ctypes.CDLL:
    return ctypes.CDLL(str(next((LLAMA_CPP / "bin").glob(f"lib{name}.[sd]*"))))


library = load_library("llama")


def call(name: str, result: Any, *args: object) -> Any:
    function = getattr(library, f"llama_{name}")
    function.restype = result
    return function(*args)


def handle(name: str, *args: object) -> c_void_p:
    address = call(name, c_void_p, *args)
    assert address, f"llama_{name} failed"
    return c_void_p(address)


def tokenize(vocab: c_void_p, text: str) -> NDArray[np.int32]:
    data = text.encode()
    ids = (c_int32 * (4 * len(data) + 8))()
    count = call("tokenize", c_int32, vocab, c_char_p(data), len(data), ids, len(ids), True, True)
    assert count >= 0
    return np.array(ids[:count], np.int32)


def new_context(
    model: c_void_p, length: int, embeddings: bool = False, pooled: bool = False, flash: bool = False
) -> c_void_p:
    params = call("context_default_params", ContextParams)
    params.n_ctx = params.n_batch = params.n_ubatch = -(-length // 256) * 256
    params.n_threads = params.n_threads_batch = 1
    params.type_k = params.type_v = F32
    params.flash_attn_type = FLASH_ATTENTION_ON if flash else FLASH_ATTENTION_OFF
    params.op_offload = False
    params.embeddings = embeddings
    if not pooled:
        params.pooling_type = POOLING_NONE
    return handle("init_from_model", model, params)


def feed(context: c_void_p, tokens: list[int], step: str = "decode") -> None:
    ids, wanted = np.array(tokens, np.int32), np.ones(len(tokens), np.int8)
    batch = Batch(n_tokens=len(tokens), token=ids.ctypes.data, logits=wanted.ctypes.data)
    assert call(step, c_int32, context, batch) == 0


def row(getter: str, context: c_void_p, index: int, width: int) -> NDArray[np.float32]:
    return np.ctypeslib.as_array(call(getter, POINTER(c_float), context, index), (width,)).copy()


def answer(path: str, request: dict[str, Any]) -> dict[str, Any]:
    call("backend_init", None)
    params = call("model_default_params", ModelParams)
    params.n_gpu_layers = 0
    params.vocab_only = "texts" in request
    model = handle("model_load_from_file", c_char_p(path.encode()), params)
    vocab = handle("model_get_vocab", model)
    if "texts" in request:
        return {str(index): tokenize(vocab, text) for index, text in enumerate(request["texts"])}

    if tokens := request.get("embed"):
        width, pooled = call("model_n_embd_out", c_int32, model), request.get("pooled", False)
        context = new_context(model, len(tokens), embeddings=True, pooled=pooled)
        feed(context, tokens, "encode")
        if pooled:
            return {"embeddings": row("get_embeddings_seq", context, 0, width)}
        return {"embeddings": [row("get_embeddings_ith", context, i, width) for i in range(len(tokens))]}

    if tokens := request.get("classify"):
        context = new_context(model, len(tokens), embeddings=True, pooled=True)
        feed(context, tokens)
        return {"scores": row("get_embeddings_seq", context, 0, call("model_n_cls_out", c_int32, model))}

    width = call("vocab_n_tokens", c_int32, vocab)
    if tokens := request.get("logits"):
        context = new_context(model, len(tokens), flash=request.get("flash", False))
        if "lora" in request:
            adapter = handle("adapter_lora_init", model, c_char_p(request["lora"].encode()))
            call(
                "set_adapters_lora", c_int32, context, (c_void_p * 1)(adapter), c_size_t(1), (c_float * 1)(1)
            )
        if request.get("encoder_tokens"):
            feed(context, request["encoder_tokens"], "encode")
        feed(context, tokens)
        return {"logits": [row("get_logits_ith", context, i, width) for i in range(len(tokens))]}

    context = new_context(model, len(request["prompt"]) + request["count"])
    generated: list[int] = []
    for _ in range(request["count"]):
        feed(context, generated[-1:] or request["prompt"])
        generated.append(int(row("get_logits_ith", context, -1, width).argmax()))
    return {"tokens": generated}


if __name__ == "__main__":
    np.savez(sys.argv[2], **answer(sys.argv[1], json.load(sys.stdin)))

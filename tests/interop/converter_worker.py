"""Runs llama.cpp's converter, with its arguments, on a model with a tiny vocabulary.

It knows a pre-tokenizer by a hash of the ids that a real vocabulary gives, so here it is told Qwen's.
"""

import importlib
import runpy
import sys

from llama_worker import LLAMA_CPP

SOURCE = LLAMA_CPP / "source"

if __name__ == "__main__":
    sys.path[:0] = [str(SOURCE), str(SOURCE / "gguf-py")]
    model = importlib.import_module("conversion.base").TextModel
    model.get_vocab_base_pre = lambda *_: "qwen2"
    model._set_vocab_glm = model._set_vocab_gpt2  # That one looks for GLM's own special tokens.
    runpy.run_path(str(SOURCE / "convert_hf_to_gguf.py"), run_name="__main__")

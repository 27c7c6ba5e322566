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
    importlib.import_module("conversion.base").TextModel.get_vocab_base_pre = lambda *_: "qwen2"
    runpy.run_path(str(SOURCE / "convert_hf_to_gguf.py"), run_name="__main__")

"""Our MLX folders in mlx-lm beside transformers, and mlx-lm's own folders back in transformers."""

import os
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch  # isort: skip  # MLX brings an older C++ library, so torch has to load its own first.
import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
import test_dense
import test_experts
import test_gemma
import test_hybrids
import test_text_halves
import tiny
import transformers
from architectures import LOGITS, Architecture, Settings
from harness import TEXTS, convert, load_whole, read_json, relative_error, write_json

mx.disable_compile()  # It needs a C++ compiler.

TABLES = [test_dense.DENSE, test_dense.FIRST, test_experts.EXPERTS, test_experts.FIRST]
TABLES += [test_experts.NEXT_TOKEN, test_gemma.GEMMAS, test_gemma.EARLIER, test_hybrids.TABLE]
TABLES += [test_text_halves.HALVES]
MODELS = {name: entry for table in TABLES for name, entry in table.items()}

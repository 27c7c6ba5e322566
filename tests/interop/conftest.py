"""Settings for every test."""

import pytest
import torch
import transformers

pytest.register_assert_rewrite("architectures", "harness", "projector_checks", "tiny")

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
torch.set_grad_enabled(False)
torch.set_num_threads(1)  # Its threads spin, which is slow on a busy machine.

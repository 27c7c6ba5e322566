"""mlx-lm's adapters merged and for llama.cpp, and peft's for mlx-lm."""

from pathlib import Path

import torch  # isort: skip  # MLX brings an older C++ library, so torch has to load its own first.
import mlx.core as mx
import mlx_lm
import pytest
from harness import convert, llama_cpp, relative_error, write_json
from mlx.utils import tree_flatten
from mlx_lm.tuner.utils import linear_to_lora_layers
from test_adapters import TOKENS, adapt
from test_adapters import logits as logits_in_peft
from test_mlx import load, logits, logits_in_transformers, shared, to_mlx
from tiny import EXACT

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


@pytest.mark.parametrize(
    ("name", "kind"),
    [("qwen3", "lora"), ("qwen3", "dora"), ("mixtral", "lora"), ("phi3", "lora"), ("mistral3", "lora")],
)
def test_mlx_lms_adapter_goes_anywhere(
    name: str, kind: str, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    shared(name).save(base)
    model = load(to_mlx(base, tmp_path / "mlx"))
    bare, settings = logits(model, TOKENS), {"rank": 4, "scale": 3.0, "dropout": 0.0}
    model.freeze()
    linear_to_lora_layers(model, -1, settings, use_dora=kind == "dora")
    mx.random.seed(0)
    trained = {
        key: x + 0.03 * mx.random.normal(x.shape) for key, x in tree_flatten(model.trainable_parameters())
    }
    model.load_weights(list(trained.items()), strict=False)
    adapter.mkdir()
    mx.save_safetensors(str(adapter / "adapters.safetensors"), trained)
    config = {"fine_tune_type": kind, "num_layers": -1, "lora_parameters": settings}
    write_json(adapter / "adapter_config.json", config)
    expected = torch.from_numpy(logits(model, TOKENS))
    assert relative_error(bare, expected) > 0.05

    merged = convert(base, tmp_path / "merged", "--lora", adapter)
    assert relative_error(logits_in_transformers(merged, TOKENS).numpy(), expected) < EXACT
    fused = to_mlx(tmp_path / "mlx", tmp_path / "fused", "--lora", adapter)
    assert relative_error(logits(load(fused), TOKENS), expected) < EXACT
    if kind == "lora":
        ours = convert(adapter, tmp_path / "adapter.gguf", "--base", base)
        monkeypatch.setenv("LORA", str(ours))
        found = llama_cpp(convert(base, tmp_path / "base.gguf"), logits=TOKENS)
        assert relative_error(found["logits"], expected) < EXACT


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": "all-linear", "use_rslora": True, "rank_pattern": {"q_proj": 2}},
        {"target_modules": ["q_proj", "down_proj"], "use_dora": True},
        {"target_modules": ["embed_tokens", "lm_head"]},
    ],
)
def test_mlx_lm_runs_pefts_adapter(settings: dict[str, object], tmp_path: Path) -> None:
    model = shared("qwen3").save(tmp_path / "base")
    expected = logits_in_peft(adapt(model, tmp_path / "adapter", **settings))
    ours = to_mlx(tmp_path / "adapter", tmp_path / "ours", "--base", tmp_path / "base")
    adapted = mlx_lm.load(str(to_mlx(tmp_path / "base", tmp_path / "mlx")), adapter_path=str(ours))[0]
    assert relative_error(logits(adapted, TOKENS), expected) < EXACT

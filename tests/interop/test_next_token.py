"""The layers that predict a further token, against llama.cpp's converter, since transformers has none."""

from pathlib import Path

import gguf
import numpy as np
import pytest
import test_experts
import test_hybrids
from harness import convert, folder_tensors, llama_converter, read_json, write_json

MODELS = {
    "glm4-moe-lite": test_experts.NEXT_TOKEN["glm4-moe-lite-next-token"],
    "nemotron-h-moe": test_hybrids.TABLE["nemotron-h-moe"],
    "qwen3-next": test_hybrids.TABLE["qwen3-next"],
}
KEYS = ["block_count", "nextn_predict_layers"]


@pytest.mark.parametrize("name", MODELS)
def test_the_last_block_is_that_of_llama_cpps_converter(name: str, tmp_path: Path) -> None:
    folder = tmp_path / "model"
    # The converter assumes this size.
    MODELS[name].save(folder, {"mamba_head_dim": 64} if name == "nemotron-h-moe" else {})
    config = MODELS[name].spell(read_json(folder / "config.json"), "v4")
    # The converter reads these two as the published configs have them.
    dense = {"first_k_dense_replace": 1} if name == "glm4-moe-lite" else {}
    write_json(folder / "config.json", config | dense | {"num_nextn_predict_layers": 1})
    ours = gguf.GGUFReader(convert(folder, tmp_path / "ours.gguf"))
    theirs = gguf.GGUFReader(llama_converter(folder, tmp_path / "theirs.gguf", "--outtype", "f32"))

    architecture = theirs.fields["general.architecture"].contents()
    by_layer = ["attention.head_count_kv", "feed_forward_length"] if name == "nemotron-h-moe" else []
    for key in KEYS + by_layer:
        assert (
            ours.fields[f"{architecture}.{key}"].contents()
            == theirs.fields[f"{architecture}.{key}"].contents()
        )
    last = f"blk.{theirs.fields[f'{architecture}.block_count'].contents() - 1}."
    actual, expected = (
        {x.name: x.data for x in file.tensors if x.name.startswith(last)} for file in (ours, theirs)
    )
    assert actual.keys() == expected.keys() and f"{last}nextn.eh_proj.weight" in actual
    for tensor, values in expected.items():
        assert np.array_equal(actual[tensor].squeeze(), values.squeeze()), tensor

    # Their GLM passes for a DeepSeek-V3, which comes back without that layer.
    file = tmp_path / ("ours.gguf" if name == "glm4-moe-lite" else "theirs.gguf")
    back = folder_tensors(convert(file, tmp_path / "back"))
    assert back.keys() == folder_tensors(folder).keys()

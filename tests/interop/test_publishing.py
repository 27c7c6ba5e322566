"""From a fine-tune to calibrated, measured files, and `verify` on ours and on llama.cpp's."""

import json
from pathlib import Path
from pydoc_data import topics

import pytest
import transformers
from harness import ON_PATH, attempt, convert, llama_program, tensorferry
from test_adapters import adapt
from test_real_models import DISTILGPT2, download

DTYPES = ["q8_0", "q4_k_m", "iq3_m"]


@pytest.fixture(scope="module")
def work(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """distilgpt2 with an adapter, published in `tuned`. The report is in `report.json`."""
    work, base = tmp_path_factory.mktemp("publishing"), download(DISTILGPT2)
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    # It moves the weights by less than four bits do.
    adapt(model, work / "adapter", lora_alpha=1, target_modules=["c_attn", "c_fc"], fan_in_fan_out=True)
    text = " ".join(" ".join(topics.topics.values()).split())
    (work / "calibration.txt").write_text(text[:6000])
    (work / "test.txt").write_text(text[-2500:])
    options = ["--lora", work / "adapter", "--name", "Tuned", "--dtype", ",".join(DTYPES), "--json"]
    options += ["--calibrate", work / "calibration.txt", "--measure", work / "test.txt", "--threads", "1"]
    (work / "report.json").write_text(tensorferry("convert", base, f"{work}/tuned/", *options, env=ON_PATH))
    return work


def test_the_files_are_measured_and_have_a_card(work: Path) -> None:
    names = [f"Tuned-{dtype.upper()}.gguf" for dtype in DTYPES]
    assert {path.name for path in (work / "tuned").iterdir()} == {*names, "imatrix.gguf", "README.md"}
    outputs = json.loads((work / "report.json").read_text())["outputs"]
    fine, middling, coarse = (output["divergence"]["mean_kld"] for output in outputs)
    assert 0 < fine < middling < coarse < 0.5
    card = (work / "tuned/README.md").read_text()
    assert all(name.replace("_", r"\_") in card for name in names) and "--calibrate calibration.txt" in card
    assert not any(str(work).encode() in path.read_bytes() for path in (work / "tuned").iterdir())


@pytest.mark.parametrize("dtype", DTYPES)
def test_each_verifies_with_its_adapter_at_its_scale(dtype: str, work: Path) -> None:
    command = ["verify", download(DISTILGPT2), work / f"tuned/Tuned-{dtype.upper()}.gguf"]
    tensorferry(*command, "--lora", work / "adapter")
    assert attempt(*command, "--lora", work / "adapter", "--lora-scale", 2).returncode == 1


@pytest.mark.parametrize("weighted", [False, True])
def test_llama_quantizes_file_is_the_base_and_no_fine_tune(weighted: bool, work: Path) -> None:
    base, full, theirs = download(DISTILGPT2), work / "full.gguf", work / "theirs.gguf"
    if not full.exists():
        # llama.cpp's converter stops at the attention masks that this model is published with.
        convert(base, full, "--dtype", "f32")
    matrix = ["--imatrix", work / "tuned/imatrix.gguf"] if weighted else []
    llama_program("llama-quantize", *matrix, full, theirs, "q4_k_m")
    tensorferry("verify", base, theirs)
    forgotten = attempt("verify", base, theirs, "--lora", work / "adapter")
    assert forgotten.returncode == 1 and "adapter" in forgotten.stdout
    assert attempt("verify", base, work / "tuned/Tuned-Q4_K_M.gguf").returncode == 1

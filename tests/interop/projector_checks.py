"""What every family's projector is held to, and what the tables of families share."""

import shutil
import subprocess
import tempfile
from copy import deepcopy
from pathlib import Path
from typing import Any

import gguf
import harness
import tiny
from architectures import LOGITS, SCRATCH, Architecture, Settings
from harness import convert, gguf_tensors, read_json, relative_error, write_json
from projectors import COLOURS, Projector, rewrite_tensors

# ggml looks GELU up in a table of f16 values.
TOLERANCE = 1e-2
# Q8_0 and bf16 have 8 bits, and ggml rounds what they multiply as well.
ROUNDED_TOLERANCE = 0.2

TEXT = {"hidden_size": 96, "num_hidden_layers": 1}
VIT = {"hidden_size": 32, "intermediate_size": 160, "num_hidden_layers": 3, "num_attention_heads": 4}
QWEN_VIT = {"hidden_size": 32, "intermediate_size": 160, "depth": 3, "num_heads": 4, "patch_size": 8}
QWEN_PICTURES = COLOURS | {"patch_size": 8, "do_resize": False}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 4, 4]}}
QWEN3_5_TEXT = {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 1,
}

# By identity. Holding the family keeps its id from being used again.
_saved: dict[int, tuple[Projector, Path, Any]] = {}


def model(
    model_type: str,
    name: str,
    vision: Settings | None,
    text: Settings | None = None,
    settings: Settings | None = None,
    **options: Any,
) -> Architecture:
    """`name` is the class's, less `ForConditionalGeneration`."""
    towers = {"vision_config": vision} if vision else {}
    settings = {"text_config": TEXT | (text or {})} | towers | (settings or {})
    class_name = f"{name}ForConditionalGeneration"
    return Architecture(model_type, settings, class_name=class_name, mmproj=True, **options)


def square(side: int) -> Settings:
    return COLOURS | {"size": {"height": side, "width": side}}


def saved(family: Projector) -> tuple[Path, Any]:
    """The family's folder and model, which no test may change."""
    if id(family) not in _saved:
        folder = Path(tempfile.mkdtemp(dir=SCRATCH.name), "model")
        _saved[id(family)] = family, folder, family.save(folder)
    return _saved[id(family)][1:]


def copy_of(family: Projector, parent: Path) -> Path:
    return Path(shutil.copytree(saved(family)[0], parent / "model"))


def project(folder: Path, file: Path, *options: object) -> Path:
    return convert(folder, file, "--mmproj", *options)


def attempt(folder: Path, *options: str) -> subprocess.CompletedProcess[str]:
    return harness.attempt("convert", folder, folder / "mmproj.gguf", "--mmproj", *options)


def change(file: Path, path: str, value: object) -> None:
    """Sets the key at a dotted path in a JSON file."""
    content = table = read_json(file)
    *outer, key = path.split(".")
    for part in outer:
        table = table[part]
    table[key] = value
    write_json(file, content)


def embeddings(family: Projector, scratch: Path, whole: bool = True) -> None:
    """At four dtypes, libmtmd computes what transformers does. If `whole`, beside its own language model."""
    folder, model = saved(family)
    # Published checkpoints are in bf16, with which llama.cpp can do least.
    narrow = copy_of(family, scratch)
    rewrite_tensors(narrow, lambda tensors: {key: x.bfloat16() for key, x in tensors.items()})
    files = [
        project(folder, scratch / "f32.gguf"),
        project(folder, scratch / "f16.gguf", "--dtype", "f16"),
        project(narrow, scratch / "bf16.gguf"),
        project(narrow, scratch / "q8_0.gguf", "--dtype", "q8_0"),
    ]
    for file in files:
        tensors = gguf_tensors(file)
        # A model without an encoder has no MLP.
        matrices = [key for key in tensors if "ffn_up.weight" in key] or ["mm.a.input_projection.weight"]
        assert {tensors[key][0] for key in matrices} == {file.stem.upper()}

    expected = family.expected(model)
    language = convert(folder, scratch / "language.gguf") if whole else expected.shape[1]
    exact, half, *rounded = family.actual(files, language)
    if family.like_llama_cpp:
        assert relative_error(exact, expected) > TOLERANCE, "llama.cpp is right, so the warning can go"
        assert "llama.cpp 1.0.0" in attempt(narrow).stderr
        model = deepcopy(model)
        family.like_llama_cpp(model)
        expected = family.expected(model)
    assert relative_error(exact, expected) < TOLERANCE
    assert relative_error(half, expected) < 2 * TOLERANCE
    for rows in rounded:
        assert relative_error(rows, expected) < ROUNDED_TOLERANCE


def language_model(family: Projector, scratch: Path) -> None:
    """The other half of the folder gives transformers' logits."""
    (folder, model), tokens = saved(family), tiny.token_ids(16)
    actual = LOGITS.of_llama_cpp(convert(folder, scratch / "language.gguf"), tokens)
    assert relative_error(actual, LOGITS.of_transformers(model, tokens)) < tiny.EXACT


def other_spellings(family: Projector, scratch: Path) -> None:
    """However transformers saves the model, the file is the same."""
    model = saved(family)[1]

    # The names that the model has in memory, and the settings where transformers 5's processors save them.
    other = copy_of(family, scratch)
    rewrite_tensors(other, lambda _: {key: x.clone() for key, x in model.state_dict().items()})
    kind = "feature_extractor" if family.medium.ndim == 1 else "image_processor"
    write_json(other / "processor_config.json", {kind: read_json(other / "preprocessor_config.json")})
    (other / "preprocessor_config.json").unlink()
    same_file(family, other)

    sparse = family.model.spell(read_json(other / "config.json"), "sparse")
    del sparse.get("thinker_config", sparse)["text_config"]["hidden_size"]
    write_json(other / "config.json", sparse)
    same_file(family, other)


def refused(family: Projector, scratch: Path, setting: str, value: object, words: str) -> None:
    """With this value at `FILE:dotted.path`, nothing is written. If the error offers a flag, that works."""
    folder = copy_of(family, scratch)
    file, path = setting.split(":")
    change(folder / f"{file}.json", path, value)
    done = attempt(folder)
    assert done.returncode == 2 and words in done.stderr, done.stderr
    assert not (folder / "mmproj.gguf").exists()
    if "--allow-inexact" in done.stderr:
        insisted = attempt(folder, "--allow-inexact")
        assert insisted.returncode == 0 and words in insisted.stderr, insisted.stderr


def rename_tensors(folder: Path, old: str, new: str) -> None:
    rewrite_tensors(folder, lambda tensors: {name.replace(old, new): x for name, x in tensors.items()})


def same_file(family: Projector, folder: Path) -> None:
    """A folder in another layout gives what the family's own does, but for the tensors' order."""
    scratch = Path(tempfile.mkdtemp(dir=SCRATCH.name))
    files = project(folder, scratch / "other.gguf"), project(saved(family)[0], scratch / "saved.gguf")
    assert gguf_tensors(files[0]) == gguf_tensors(files[1])
    fields = [{key: x.contents() for key, x in gguf.GGUFReader(file).fields.items()} for file in files]
    assert fields[0] == fields[1]

"""Folders for vLLM, loaded by transformers with compressed-tensors and compared with their sources.

vLLM itself is not run. `scheme_in_vllm` looks a layer up as the source of its 0.36 loader does.
"""

import os
import re
import subprocess
from dataclasses import replace
from pathlib import Path
from typing import Any

import gguf
import pytest
import test_dense
import test_embedders
import test_encoders
import test_experts
import test_gemma
import test_hybrids
import test_text_halves
import tiny
import torch
import transformers
import vocabularies
from architectures import IDS, WIDE, Architecture, Settings
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationScheme
from harness import (
    TEXTS,
    Tensors,
    convert,
    folder_tensors,
    llama_program,
    load_whole,
    read_json,
    write_json,
)
from safetensors.torch import save_file

WHISPER = {"d_model": 128, "encoder_ffn_dim": 256, "decoder_ffn_dim": 256, "num_mel_bins": 8}
WHISPER |= {"encoder_layers": 2, "encoder_attention_heads": 2, "max_source_positions": 8}
WHISPER |= {"decoder_layers": 2, "decoder_attention_heads": 2, "decoder_start_token_id": 1}
TABLE = (
    test_dense.FIRST
    | test_dense.DENSE
    | test_experts.FIRST
    | test_experts.EXPERTS
    | test_experts.NEXT_TOKEN
    | test_gemma.EARLIER
    | test_gemma.GEMMAS
    | test_hybrids.TABLE
    | test_text_halves.HALVES
    | test_encoders.TABLE
    | test_embedders.EMBEDDERS
)
TABLE["mixtral-fused"] = replace(TABLE["mixtral"], save_options={"save_original_format": False})
TABLE["whisper"] = Architecture(
    "whisper",
    WHISPER,
    sizes=IDS | {"vocab_size": vocabularies.ROWS},
    wide={},
    class_name="WhisperForConditionalGeneration",
)
REFUSED = {
    r"bamba|dbrx|falcon-mamba.*|jamba.*|mamba|mpt|t5": "does not run",
    r"gpt2|gpt-oss.*|nomic-bert.*": "vLLM cannot take",
    r"distilbert": "no recipe knows",
    r"mamba2?-original": "no config.json names",
    r"kimi-linear-fused": "save it again",
}
# The most that each type is off by, as a share of a random weight.
NOISE = {"fp8": 0.03, "fp8_block": 0.03, "mxfp8": 0.03, "int8": 0.01}
NOISE |= {"int4": 0.12, "nvfp4": 0.11, "mxfp4": 0.13}

FUSED = {
    "qkv_proj": ["q_proj", "k_proj", "v_proj", "query", "key", "value"],
    "gate_up_proj": ["gate_proj", "up_proj"],
    "w13": ["w1", "w3"],
    "fused_qkv_a_proj": ["q_a_proj", "kv_a_proj_with_mqa"],
    "in_proj_qkvz": ["in_proj_qkv", "in_proj_z"],
    "in_proj_ba": ["in_proj_b", "in_proj_a"],
}
# Where the name that vLLM looks up is not the file's.
NAMES_IN_VLLM = {
    "bert": {r"attention\.self": "attention.output"},
    "ernie4_5_moe": {r"mtp_block\.0": "layers.2"},
    "falcon_h1": {r"\.self_attn": "", r"layers\.\d+\.mamba": "99.mixer"},
    "granitemoehybrid": {r"\.mamba\.": ".mixer."},
    "lfm2": {r"\.conv\.": ".short_conv."},
    "lfm2_moe": {r"\.conv\.": ".short_conv."},
    "minicpm3": {r".*q_a_proj": ""},
    "minimax_m2": {"block_sparse_moe": "mlp"},
    "modernbert": {r"^(model\.)?layers": "encoder_layer.layers"},
    "nemotron_h": {"^backbone": "model"},
    "roberta": {r"attention\.self": "attention.output"},
    "whisper": {r"\.fc": ".mlp.fc"},
}


def for_vllm(source: Path, folder: Path, *options: object) -> subprocess.CompletedProcess[str]:
    command = [os.environ["TENSORFERRY"], "convert", source, f"{folder}/", "--to", "vllm", *options]
    return subprocess.run([str(part) for part in command], capture_output=True, text=True, check=False)


def distance(actual: torch.Tensor, expected: torch.Tensor) -> float:
    assert actual.shape == expected.shape
    return float((actual.float() - expected.float()).norm() / expected.float().norm().clamp(min=1e-20))


def scheme_in_vllm(config: Settings, module: str) -> Settings | None:
    """It must be the same under a part's name and the fused matrix's: not every model maps them."""
    for pattern, name in NAMES_IN_VLLM.get(config["model_type"], {}).items():
        module = re.sub(pattern, name, module)
    if block := re.match(r".*\.experts\.", module):
        names = [f"{block[0]}0.{leaf}" for leaf in ["gate_proj", "up_proj", "down_proj", "w1", "w2", "w3"]]
    else:
        leaf = module.rpartition(".")[2]
        names = [module] + [module.removesuffix(leaf) + x for x, parts in FUSED.items() if leaf in parts]

    def look_up(name: str) -> Settings | None:
        def is_in(targets: list[str]) -> bool:
            return any(re.match(x[3:], name) if x.startswith("re:") else x == name for x in targets)

        settings = config["quantization_config"]
        groups = list(settings["config_groups"].values())
        named = [x for x in groups if is_in(x["targets"])] + [x for x in groups if "Linear" in x["targets"]]
        return None if is_in(settings["ignore"]) else named[0]

    first, *others = map(look_up, names)
    assert all(other == first for other in others), names
    return first


def unpacked(folder: Path) -> tuple[Tensors, set[str]]:
    """Its weights, by the schemes that vLLM would find, and the names of those that are quantised."""
    config, tensors, quantised = read_json(folder / "config.json"), folder_tensors(folder), set()
    matrices = [x for x in tensors if re.search(r"\.weight(_packed)?$", x) and tensors[x].ndim == 2]
    for module in [name.rpartition(".")[0] for name in matrices]:
        group = scheme_in_vllm(config, module)
        assert (group is not None) == (f"{module}.weight_scale" in tensors), module
        if group:
            names = [name for name in tensors if name.startswith(f"{module}.weight")]
            parts = {name.rpartition(".")[2]: tensors.pop(name) for name in names}
            compressor = BaseCompressor.get_value_from_registry(group["format"])
            values = compressor.decompress(parts, QuantizationScheme.model_validate(group))["weight"]
            tensors[f"{module}.weight"] = values
            quantised.add(f"{module}.weight")
    return tensors, quantised


def stacked(tensors: Tensors, like: Tensors, is_transposed: bool) -> Tensors:
    """With the experts put together again under the names in `like`."""
    for name in like:
        if found := re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj", name):
            experts = []
            for number in range(len(like[name])):
                parts = [tensors.pop(f"{found[1]}.{number}.{x}_proj.weight") for x in found[2].split("_")]
                experts.append(torch.cat(parts))
            tensors[name] = torch.stack(experts).mT if is_transposed else torch.stack(experts)
    return tensors


def outputs(model: Any) -> torch.Tensor:
    inputs = {"input_ids": torch.tensor([tiny.token_ids(16)])}
    if model.config.model_type == "whisper":
        sound = torch.linspace(-1, 1, 8 * 16).reshape(1, 8, 16).to(model.dtype)
        inputs = {"input_features": sound, "decoder_input_ids": inputs["input_ids"]}
    if type(model).__name__.endswith("ForSequenceClassification"):
        # A lone score may be near zero, so the scores of each prefix make up a row.
        scores = [model(inputs["input_ids"][:, :end])[0].flatten() for end in range(1, 17)]
        return torch.cat(scores).float().reshape(1, 1, -1)
    return model(**inputs)[0].float()


def loaded(model_class: Any, folder: Path) -> Any:
    """In the dtype that its config says. transformers has no place for prediction layers."""
    model, report = model_class.from_pretrained(folder, output_loading_info=True, attn_implementation="eager")
    report["unexpected_keys"] = [x for x in report["unexpected_keys"] if re.search("scale|packed|shape", x)]
    assert not any(report.values()), report
    return model


def check(source: Any, folder: Path, noise: float, warnings: str) -> set[str]:
    """`folder` holds the model `source`, but for noise. Returns the weights that are quantised."""
    tensors, quantised = unpacked(folder)
    config, expected = read_json(folder / "config.json"), source.state_dict()
    if "experts one by one" in warnings:
        tensors = stacked(tensors, expected, "llama4" in config["model_type"])
    plain = folder.with_name(f"{folder.name}-unpacked")
    plain.mkdir()
    save_file({name: x.contiguous() for name, x in tensors.items()}, plain / "model.safetensors")
    write_json(plain / "config.json", {key: x for key, x in config.items() if key != "quantization_config"})

    for readable in [plain] if "transformers 5.27" in warnings else [plain, folder]:
        model = loaded(type(source), readable)
        # The weights are unpacked by the first run.
        actual, found = outputs(model), model.state_dict()
        for name, weight in expected.items():
            assert distance(found[name], weight) < noise, f"{name} of {readable.name}"
        # A random router turns a little noise into another expert, so some tokens are far off.
        rows = [distance(*pair) for pair in zip(actual[0], outputs(source)[0], strict=True)]
        # Each layer adds its own, and magnifies what came before.
        depth = max(1, getattr(source.config.get_text_config(), "num_hidden_layers", 1) / 8)
        assert actual.isfinite().all() and min(rows) < depth * max(8 * noise, 0.25), readable.name
    return quantised


def check_conversion(source: Any, scratch: Path, dtype: str, *options: object) -> set[str]:
    """Of the model in `scratch / "model"`."""
    done = for_vllm(scratch / "model", scratch / dtype, "--dtype", dtype, *options)
    assert done.returncode == 0, done.stderr
    # transformers would take another class's config for the defaults, and build a model of full size.
    if read_json(scratch / "model/config.json")["model_type"] != source.config.model_type:
        tensors, quantised = unpacked(scratch / dtype)
        for name, weight in folder_tensors(scratch / "model").items():
            assert distance(tensors[name], weight) < NOISE[dtype], name
        return quantised
    return check(source, scratch / dtype, NOISE[dtype], done.stderr)


def save_in_bf16(name: str, folder: Path, extra: Settings | None = None) -> Any:
    entry = TABLE[name]

    def prepare(model: Any) -> None:
        if entry.prepare:
            entry.prepare(model)
        model.to(torch.bfloat16)

    # Experts must be wide enough to be quantised.
    has_experts = "moe_intermediate_size" in entry.settings.get("text_config", entry.settings)
    sizes = ({"moe_intermediate_size": 64} if has_experts else {}) | (entry.wide or {})
    return replace(entry, prepare=prepare).save(folder, sizes | (extra or {}))


@pytest.mark.parametrize("dtype", NOISE)
def test_each_type(dtype: str, tmp_path: Path) -> None:
    quantised = check_conversion(save_in_bf16("llama", tmp_path / "model"), tmp_path, dtype)
    assert len(quantised) == 2 * 7


@pytest.mark.parametrize("dtype", ["fp8", "int4", "nvfp4"])
@pytest.mark.parametrize("precision", ["float16", "float32"])
def test_a_source_in_another_float(precision: str, dtype: str, tmp_path: Path) -> None:
    entry = replace(TABLE["llama"], prepare=lambda model: model.to(getattr(torch, precision)))
    check_conversion(entry.save(tmp_path / "model", WIDE), tmp_path, dtype)
    half = "float16" if precision == "float16" and dtype != "nvfp4" else "bfloat16"
    assert read_json(tmp_path / dtype / "config.json")["dtype"] == half


@pytest.mark.parametrize("dtype", NOISE)
def test_experts_in_each_type(dtype: str, tmp_path: Path) -> None:
    quantised = check_conversion(save_in_bf16("qwen3-moe", tmp_path / "model"), tmp_path, dtype)
    assert len(quantised) == 2 * (4 + 6 * 3)


CHEAP = ["bert", "deepseek-v3", "gemma4-moe", "granitemoehybrid", "lfm2", "llama4", "minimax-m2-fused"]
CHEAP += ["qwen3-vl-moe-published", "whisper", "gpt2", "jamba"]


@pytest.mark.parametrize(
    "name", [x if x in CHEAP else pytest.param(x, marks=pytest.mark.extra) for x in TABLE]
)
def test_family(name: str, tmp_path: Path) -> None:
    for pattern, words in REFUSED.items():
        if re.fullmatch(pattern, name):
            TABLE[name].save(tmp_path / "model")
            config = TABLE[name].spell(read_json(tmp_path / "model/config.json"), TABLE[name].spellings[0])
            write_json(tmp_path / "model/config.json", config)
            done = for_vllm(tmp_path / "model", tmp_path / "out", "--dtype", "fp8")
            assert done.returncode == 2 and words in done.stderr and not (tmp_path / "out").exists()
            return
    source = save_in_bf16(name, tmp_path / "model")
    quantised = sorted(check_conversion(source, tmp_path, "fp8"))
    assert not [x for x in quantised if re.search(r"vis|audio|mtp|embed|head|gate\.|router|indexer", x)]

    # Then every other kind of layer is plain in one place, and one more layer has a type of its own.
    kinds = {re.sub(r"\.\d+\.|(?<=experts)\..*", ".", x): x for x in reversed(quantised)}
    parts = [part for names in FUSED.values() for part in names[1:] if part != "query"]
    alone = [x for x in kinds.values() if x.split(".")[-2] not in parts]
    options = [f"--tensor-type={x}=bf16" for x in alone[::2] if any(".experts." not in y for y in kinds)]
    fused = [part for names in FUSED.values() for part in names]
    others = [x for x in quantised if x.split(".")[-2] not in fused and x not in alone]
    shapes = {key: x.shape for key, x in folder_tensors(tmp_path / "fp8").items()}
    others = [x for x in others if ".experts." not in x and not any(n % 64 for n in shapes[x])]
    options += [f"--tensor-type={x}=mxfp8" for x in others[-1:]]
    (tmp_path / "mixed").mkdir()
    (tmp_path / "mixed/model").symlink_to(tmp_path / "model")
    check_conversion(source, tmp_path / "mixed", "fp8", *options)


IN_MEMORY = [x for x, entry in TABLE.items() if entry.save_options and not re.fullmatch("|".join(REFUSED), x)]


@pytest.mark.extra
@pytest.mark.parametrize("name", IN_MEMORY)
def test_names_in_memory_become_the_published_ones(name: str, tmp_path: Path) -> None:
    names = []
    for folder, entry in [("fused", TABLE[name]), ("published", replace(TABLE[name], save_options={}))]:
        entry.save(tmp_path / folder)
        written = folder_tensors(convert(tmp_path / folder, tmp_path / f"{folder}-out", "--to", "vllm"))
        # vLLM takes both spellings of these.
        names.append({re.sub(r"^(model\.language_model|model|backbone)\.", "", x) for x in written})
    assert names[0] == names[1]


def test_a_size_mixes_types(tmp_path: Path) -> None:
    source = save_in_bf16("llama", tmp_path / "model")
    least = convert(tmp_path / "model", tmp_path / "least", "--to", "vllm", "--dtype", "int4")
    size = (least / "model.safetensors").stat().st_size + 150_000
    folder = convert(tmp_path / "model", tmp_path / "out", "--to", "vllm", "--target-size", size)
    assert size - 50_000 < (folder / "model.safetensors").stat().st_size <= size
    assert len(read_json(folder / "config.json")["quantization_config"]["config_groups"]) > 1
    check(source, folder, NOISE["int4"], "")


def test_experts_beside_a_shared_one_of_another_type(tmp_path: Path) -> None:
    source = save_in_bf16("deepseek-v3", tmp_path / "model")
    check_conversion(source, tmp_path, "int4", "--tensor-type=*.shared_experts.*=int8")


def test_a_gguf_is_quantised_again(tmp_path: Path) -> None:
    save_in_bf16("llama", tmp_path / "model")
    file = convert(tmp_path / "model", tmp_path / "model.gguf", "--dtype", "q8_0")
    source = load_whole(transformers.LlamaForCausalLM, convert(file, tmp_path / "back", "--dtype", "f32"))
    for dtype in ["fp8", "int4"]:
        folder = convert(file, tmp_path / dtype, "--to", "vllm", "--dtype", dtype)
        assert read_json(folder / "config.json")["torch_dtype"] == "bfloat16"
        check(source, folder, NOISE[dtype], "")


@pytest.mark.parametrize("name", ["mixtral", "granitemoe"])
def test_an_importance_matrix_reaches_each_expert(name: str, tmp_path: Path) -> None:
    save_in_bf16(name, tmp_path / "model", {"num_hidden_layers": 1, "num_local_experts": 3})
    file, matrix = convert(tmp_path / "model", tmp_path / "model.gguf"), tmp_path / "imatrix.gguf"
    (tmp_path / "text.txt").write_text("\n".join(TEXTS * 4))
    options = ["--ctx-size", 64, "--threads", 1, "--no-ppl", "--file", tmp_path / "text.txt"]
    llama_program("llama-imatrix", "--model", file, *options, "--output", matrix)
    sums = {x.name: x.data for x in gguf.GGUFReader(matrix).tensors}["blk.0.ffn_down_exps.weight.in_sum2"]

    exact = folder_tensors(convert(tmp_path / "model", tmp_path / "exact", "--to", "vllm"))
    int4 = ["--to", "vllm", "--dtype", "int4"]
    without = unpacked(convert(tmp_path / "model", tmp_path / "without", *int4))[0]
    weighted = unpacked(convert(tmp_path / "model", tmp_path / "with", *int4, "--imatrix", matrix))[0]
    downs = sorted(x for x in exact if re.search(r"experts\.\d\.(down_proj|w2)", x))
    for down, energies in zip(downs, sums, strict=True):
        sizes = torch.tensor(energies).sqrt()
        errors = [distance(x[down] * sizes, exact[down] * sizes) for x in (weighted, without)]
        assert errors[0] < errors[1], down

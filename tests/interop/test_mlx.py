"""Our MLX folders in mlx-lm beside transformers, and mlx-lm's own folders back in transformers."""

import json
import shutil
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch  # isort: skip  # MLX brings an older C++ library, so torch has to load its own first.
import gguf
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
from architectures import LOGITS, Architecture, Settings, refusal
from harness import (
    TEXTS,
    attempt,
    convert,
    folder_tensors,
    llama_program,
    load_whole,
    read_json,
    relative_error,
    write_json,
)
from mlx_lm.models.cache import make_prompt_cache
from numpy.typing import NDArray
from test_dense import FULL, SLIDING, TIED, editing, rope, variant, wrapped

mx.disable_compile()  # It needs a C++ compiler.

TABLES = [test_dense.DENSE, test_dense.FIRST, test_experts.EXPERTS, test_experts.FIRST]
TABLES += [test_experts.NEXT_TOKEN, test_gemma.GEMMAS, test_gemma.EARLIER, test_hybrids.TABLE]
TABLES += [test_text_halves.HALVES]
SHARED = [item for table in TABLES for item in table.items()]

# mlx-lm has none of these. Its `olmo` is for the authors' own layout, and its `hunyuan` routes otherwise.
LACKING = [
    "arcee",
    "bamba",
    "bloom",
    "falcon",
    "glm4v",
    "granitemoeshared",
    "hunyuan-v1-moe",
    "jais2",
    "mpt",
    "olmo",
]

ONE_GROUP, SHORT = {"mamba_n_groups": 1}, {"original_max_position_embeddings": 32}
LONGROPE = {"short_factor": [1 + pair / 2 for pair in range(8)]} | SHORT
LONGROPE["long_factor"] = LONGROPE["short_factor"]
# Entries that mlx-lm cannot run rightly: words of the refusal, and the settings with which it can.
REFUSED: dict[str, tuple[str, Settings]] = {
    "apertus-tied": ("have biases", {"attention_bias": False}),
    "cohere2-uneven": ("layer_types", {"layer_types": [SLIDING, FULL, SLIDING, FULL, SLIDING]}),
    "ernie4-5-moe": ("router's bias", {}),
    "ernie4-5-moe-fused": ("router's bias", {}),
    "falcon-h1": ("in 2 groups", ONE_GROUP),
    "falcon-mamba": ("epsilon", {"layer_norm_epsilon": 1e-5}),
    "gemma2": ("sliding window", {"sliding_window": 4096}),
    "gemma2-uneven": ("sliding window", {"sliding_window": 4096}),
    "gemma3-uneven": ("layer_types", {"layer_types": [SLIDING, FULL] * 2}),
    "gemma3n-published": ("has its own", TIED),
    "gemma3n-shared": ("has its own", TIED),
    "glm": ("partial_rotary_factor", rope(partial_rotary_factor=1.0)),
    "glm-moe-dsa-sparse": ("share an indexer", {"indexer_types": ["full"] * 3}),
    "gpt-neox": ("four times", {"intermediate_size": 384}),
    "gpt-neox-serial": ("`linear`", rope(partial_rotary_factor=0.5) | {"intermediate_size": 384}),
    "granitemoehybrid": ("in 2 groups", ONE_GROUP),
    "granitemoehybrid-dense": ("in 2 groups", ONE_GROUP),
    "granitemoehybrid-rope": ("in 2 groups", ONE_GROUP),
    "jamba": ("add up to 1", {"num_experts_per_tok": 4}),
    "lfm2-moe-unbiased": ("has its own", TIED),
    "mamba2": ("in 2 groups", {"n_groups": 1}),
    "mamba2-original": ("in 2 groups", {"n_groups": 1}),
    "minicpm3": ("v_head_dim", {"v_head_dim": 16}),
    "minicpm3-longrope": ("long factors", rope("longrope", **LONGROPE) | {"v_head_dim": 16}),
    "phimoe-fused": ("long factors", rope("longrope", short_mscale=1.2, long_mscale=1.2, **LONGROPE)),
    "qwen2-moe-fused": ("needs biases", {"qkv_bias": True}),
    "qwen3-next-uneven": ("fixed interval", {"layer_types": ["linear_attention", FULL] * 2}),
    "solar-open-fused": ("rope scaling", rope()),
}


def shared(name: str) -> Architecture:
    return dict(SHARED)[name]


def without_router_biases(model: Any) -> None:
    for name, tensor in model.state_dict().items():
        if name.endswith("correction_bias"):
            tensor.zero_()


def with_head_twice(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()}


def as_gpt2_is_published(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    masks = {f"h.{layer}.attn.bias": torch.ones(1, 1, 4, 4).tril() for layer in range(2)}
    return {name.removeprefix("transformer."): x for name, x in tensors.items()} | masks


LLAMA = Architecture("llama", wide=None)
LLAMA4_TOWER = tiny.VISION_SIZES | {"vision_output_dim": 16, "projector_input_dim": 16}
OWN = [
    ("llama-linear", variant(LLAMA, rope("linear", factor=4))),
    ("llama-dynamic", variant(LLAMA, rope("dynamic", factor=2.0) | {"max_position_embeddings": 32})),
    ("llama-yarn-attention", variant(LLAMA, rope("yarn", factor=4.0, attention_factor=1.5, **SHORT))),
    ("llama-yarn-lone-mscale", variant(LLAMA, rope("yarn", factor=4.0, mscale=0.5, **SHORT))),
    ("llama-head-twice", variant(LLAMA, TIED, edit=editing(with_head_twice))),
    ("phi3-longrope", variant(shared("phi3"), rope("longrope", **LONGROPE) | SHORT)),
    ("gpt2-published", replace(shared("gpt2"), wide=None, edit=editing(as_gpt2_is_published))),
    ("seed-oss-tied", replace(shared("seed-oss"), settings=shared("seed-oss").settings | TIED)),
    (
        "llava",
        wrapped("LlavaForConditionalGeneration", {"model_type": "llama"}, tiny.VISION_SIZES, wide=None),
    ),
    (
        "llama4-vision",
        wrapped("Llama4ForConditionalGeneration", shared("llama4").settings, LLAMA4_TOWER, wide=None),
    ),
    (
        "smollm3-sliding",
        variant(
            shared("smollm3"),
            {"num_hidden_layers": 2, "sliding_window": 8, "use_sliding_window": True}
            | {"layer_types": [SLIDING, FULL]},
        ),
    ),
]


def is_lacking(name: str) -> bool:
    is_other = name.startswith(("falcon-h1", "falcon-mamba"))
    return any(f"{name}-".startswith(f"{family}-") for family in LACKING) and not is_other


def runnable(name: str) -> Architecture:
    entry = dict(SHARED + OWN)[name]
    if name.startswith("ernie4-5-moe"):
        entry = replace(entry, prepare=without_router_biases)
    return replace(entry, settings=entry.settings | REFUSED.get(name, ("", {}))[1])


def chosen(names: Iterable[str], usual: str) -> list[Any]:
    """All of `names`, of which only the `usual` ones run without the mark `extra`."""
    assert set(usual.split()) <= set(names := list(names))
    return [pytest.param(name, marks=[] if name in usual.split() else [pytest.mark.extra]) for name in names]


KNOWN = [name for name, _ in SHARED + OWN if not is_lacking(name)]
WIDE = [name for name in KNOWN if runnable(name).wide is not None]


def to_mlx(source: Path, target: Path, *options: object) -> Path:
    return convert(source, target, "--to", "mlx", *options)


def load(folder: Path) -> Any:
    """mlx-lm's loader wants every tensor, in its shape, and no other."""
    return mlx_lm.load(str(folder))[0]


def logits(model: Any, tokens: list[int]) -> NDArray[Any]:
    """In f32, and with a cache as when generating: Gemma 3n shares keys only through that."""
    model.set_dtype(mx.float32)
    return np.array(model(mx.array([tokens]), cache=make_prompt_cache(model)))[0]


def logits_in_transformers(folder: Path, tokens: list[int]) -> torch.Tensor:
    config = read_json(folder / "config.json")
    model_class = getattr(transformers, config["architectures"][0])
    assert config["model_type"] == model_class.config_class.model_type
    return LOGITS.of_transformers(load_whole(model_class, folder, attn_implementation="eager"), tokens)


def types(model: Any) -> dict[str, tuple[str, int, int]]:
    return {name: (x.mode, x.bits, x.group_size) for name, x in model.named_modules() if "scales" in x}


def weight(model: Any, name: str) -> NDArray[Any]:
    layer = dict(model.named_modules())[name]
    how = {"mode": layer.mode, "bits": layer.bits, "group_size": layer.group_size, "dtype": mx.float32}
    return np.array(mx.dequantize(layer.weight, layer.scales, layer.get("biases"), **how))


USUAL = "llama llama-yarn-attention llama-head-twice gpt2-published gemma3-vision gemma4-moe mixtral"
USUAL += " deepseek-v3 gpt-oss falcon-h1 nemotron-h-moe qwen3-5-moe"


@pytest.mark.parametrize("name", chosen(KNOWN, USUAL))
def test_architecture(name: str, tmp_path: Path) -> None:
    """mlx-lm computes what transformers does, however the config is spelt, and so does the way back."""
    entry, folder = runnable(name), tmp_path / "model"
    tokens = tiny.token_ids(entry.length)
    expected = LOGITS.of_transformers(entry.save(folder), tokens)
    config = read_json(folder / "config.json")
    for spelling in entry.spellings:
        write_json(folder / "config.json", entry.spell(config, spelling))
        ours = to_mlx(folder, tmp_path / spelling)
        error = relative_error(logits(load(ours), tokens), expected)
        assert error < min(entry.tolerance, 2e-3), f"mlx-lm is off by {error:.1e} with the {spelling} config"
        back = convert(ours, tmp_path / f"{spelling}-back")
        assert relative_error(logits_in_transformers(back, tokens).numpy(), expected) < entry.back_tolerance


@pytest.mark.parametrize("name", chosen(WIDE, "qwen3 llama4 granitemoehybrid"))
def test_from_gguf(name: str, tmp_path: Path) -> None:
    entry = runnable(name)
    tokens = tiny.token_ids(entry.length)
    expected = LOGITS.of_transformers(entry.save(tmp_path / "model"), tokens)
    ours = to_mlx(convert(tmp_path / "model", tmp_path / "model.gguf", *entry.options), tmp_path / "ours")
    assert relative_error(logits(load(ours), tokens), expected) < min(entry.tolerance, 2e-3)


@pytest.mark.parametrize("name", chosen(WIDE, "qwen3-next glm4-moe-lite granitemoe"))
def test_quantised_beside_mlx_lm(name: str, tmp_path: Path) -> None:
    """Both quantise the same layers alike, and what mlx-lm wrote computes the same in transformers."""
    entry, tokens = runnable(name), tiny.token_ids(16)
    settings = (entry.wide or {}) | {"gpt-neox": {"intermediate_size": 1024}}.get(name, {})
    settings |= {"minicpm3": {"v_head_dim": 64}}.get(name, {})
    expected = LOGITS.of_transformers(entry.save(tmp_path / "model", settings), tokens).numpy()
    plain = to_mlx(tmp_path / "model", tmp_path / "plain", "--dtype", "bf16")
    mlx_lm.convert(str(plain), str(tmp_path / "theirs"), quantize=True, q_bits=6)
    ours = load(to_mlx(tmp_path / "model", tmp_path / "ours", "--dtype", "int6"))
    theirs = load(tmp_path / "theirs")
    # Experts that came in MXFP4 keep their codes.
    kept = {x: ("mxfp4", 4, 32) for x in types(theirs) if name == "gpt-oss-mxfp4" and ".experts." in x}
    assert types(ours) == types(theirs) | kept
    assert ours(mx.array([tokens])).dtype == mx.bfloat16 or theirs(mx.array([tokens])).dtype != mx.bfloat16
    # The median passes over the few tokens that a rounded router sends to another expert.
    errors = [np.median(np.linalg.norm(logits(x, tokens) - expected, axis=-1)) for x in (ours, theirs)]
    assert errors[0] < 2 * errors[1]

    back = convert(tmp_path / "theirs", tmp_path / "back", "--dtype", "f32")
    assert relative_error(logits(theirs, tokens), logits_in_transformers(back, tokens)) < 5e-3


@pytest.mark.parametrize("dtype", ["int2", "int3", "int4", "int5", "int8", "mxfp4", "nvfp4", "mxfp8"])
def test_each_type_has_the_same_values_for_both(dtype: str, tmp_path: Path) -> None:
    shared("qwen3").save(tmp_path / "model")
    model, tokenizer = mlx_lm.load(str(to_mlx(tmp_path / "model", tmp_path / "ours", "--dtype", dtype)))[:2]
    original = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")
    assert [tokenizer.encode(text) for text in TEXTS] == [original.encode(text) for text in TEXTS]
    back = folder_tensors(convert(tmp_path / "ours", tmp_path / "back", "--dtype", "f32"))
    model.set_dtype(mx.float32)
    assert "lm_head" in types(model)
    for name in types(model):
        np.testing.assert_allclose(back[f"{name}.weight"], weight(model, name), rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("name", chosen(REFUSED, "glm jamba mamba2"))
def test_what_mlx_lm_gets_wrong_is_refused(name: str, tmp_path: Path) -> None:
    """It is not refused needlessly: if the user insists, the logits are wrong."""
    entry, folder = shared(name), tmp_path / "model"
    tokens = tiny.token_ids(entry.length)
    expected = LOGITS.of_transformers(entry.save(folder), tokens)
    message = refusal(folder, tmp_path / "ours", "--to", "mlx")
    assert REFUSED[name][0] in message
    if "--allow-inexact" in message and name != "gpt-neox-serial" and name != "minicpm3-longrope":
        ours = to_mlx(folder, tmp_path / "ours", "--allow-inexact")
        assert relative_error(logits(load(ours), tokens), expected) > 5e-3


@pytest.mark.parametrize("name", chosen((name for name, _ in SHARED if name not in KNOWN), "bloom"))
def test_a_family_that_mlx_lm_lacks_is_refused(name: str, tmp_path: Path) -> None:
    shared(name).save(tmp_path / "model")
    assert "mlx-lm may lack it" in refusal(tmp_path / "model", tmp_path / "ours", "--to", "mlx")


def mlx_lm_s_own(name: str, folder: Path, **options: Any) -> Path:
    """From transformers' own folder, with the spelling that mlx-lm reads."""
    # mlx-lm knows DeepSeek's layer for further tokens only by its published number, 61.
    entry = replace(runnable(name), edit=None) if name == "deepseek-v3" else runnable(name)
    entry.save(folder / "model")
    write_json(folder / "model/config.json", entry.spell(read_json(folder / "model/config.json"), "v4"))
    mlx_lm.convert(str(folder / "model"), str(folder / "theirs"), **options)
    return folder / "theirs"


@pytest.mark.parametrize("name", ["mixtral", "mamba", "deepseek-v3", "mistral3"])
def test_mlx_lm_s_plain_folder_is_its_source_to_diff(name: str, tmp_path: Path) -> None:
    theirs = mlx_lm_s_own(name, tmp_path)
    tokens = tiny.token_ids(16)
    back = convert(theirs, tmp_path / "back")
    assert relative_error(logits(load(theirs), tokens), logits_in_transformers(back, tokens)) < tiny.EXACT
    # Mistral 3 has lost its tower.
    source = back if name == "mistral3" else tmp_path / "model"
    # mlx-lm saves the tokenizer again, and may give it special tokens that the source's lacks.
    found = json.loads(attempt("diff", source, theirs, "--json").stdout)
    assert found["tensors"] and all(tensor["same"] for tensor in found["tensors"])
    assert not found["only_in_a"] and not found["only_in_b"]


def test_layers_without_an_entry_are_inferred(tmp_path: Path) -> None:
    def how(path: str, _: Any) -> Settings | bool:
        mxfp8 = {"mode": "mxfp8", "bits": 8, "group_size": 32}
        return {"q_proj": {"bits": 6, "group_size": 32}, "k_proj": mxfp8}.get(path.split(".")[-1], True)

    theirs = mlx_lm_s_own("qwen3", tmp_path, quantize=True, q_group_size=32, quant_predicate=how)
    config = read_json(theirs / "config.json")
    config["quantization"] = config["quantization_config"] = {"bits": 4, "group_size": 32}
    write_json(theirs / "config.json", config)
    tokens, back = tiny.token_ids(16), convert(theirs, tmp_path / "back", "--dtype", "f32")
    assert len(set(types(load(theirs)).values())) == 3
    assert relative_error(logits(load(theirs), tokens), logits_in_transformers(back, tokens)) < tiny.EXACT


def test_nvfp4_may_have_a_scale_for_each_expert(tmp_path: Path) -> None:
    shared("mixtral").save(tmp_path / "model")
    plain = to_mlx(tmp_path / "model", tmp_path / "plain")
    model, config = mlx_lm.utils.load_model(plain)
    model, config = mlx_lm.utils.quantize_model(model, config, None, None, "nvfp4", global_scale=True)
    theirs = Path(shutil.copytree(plain, tmp_path / "theirs"))
    mlx_lm.utils.save_model(theirs, model)
    write_json(theirs / "config.json", config)
    back = folder_tensors(convert(theirs, tmp_path / "back", "--dtype", "f32"))
    layer = model.layers[1].block_sparse_moe.switch_mlp.up_proj
    for expert, peak in enumerate(layer.global_scale):
        how = {"mode": "nvfp4", "global_scale": peak, "dtype": mx.float32}
        expected = np.array(mx.dequantize(layer.weight[expert], layer.scales[expert], **how))
        name = f"model.layers.1.block_sparse_moe.experts.{expert}.w3.weight"
        np.testing.assert_allclose(back[name], expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "tensor", "layer"),
    [
        ("qwen3-5", "blk.0.ssm_out", "language_model.model.layers.0.linear_attn.out_proj"),
        ("deepseek-v3", "blk.0.attn_k_b", "model.layers.0.self_attn.embed_q"),
        ("deepseek-v3", "blk.0.attn_v_b", "model.layers.0.self_attn.unembed_out"),
    ],
)
def test_an_importance_matrix_reaches_its_columns(name: str, tensor: str, layer: str, tmp_path: Path) -> None:
    """The matrix is llama-imatrix's, changed so that one column in 16 matters, and others for each head."""
    folder, matrix = tmp_path / "model", tmp_path / "imatrix.gguf"
    sizes = (
        {"linear_num_value_heads": 8} if name == "qwen3-5" else {"qk_nope_head_dim": 64, "kv_lora_rank": 64}
    )
    shared(name).save(folder, sizes)
    file = convert(folder, tmp_path / "model.gguf")
    (tmp_path / "text.txt").write_text("\n".join(TEXTS * 2))
    options = ["--file", tmp_path / "text.txt", "--ctx-size", 32, "--threads", 1, "--no-ppl"]
    llama_program("llama-imatrix", "--model", file, "--output", matrix, *options)
    sums: Any = {x.name: x.data for x in gguf.GGUFReader(matrix, "r+").tensors}[f"{tensor}.weight.in_sum2"]
    sums[:] = np.where(np.random.default_rng(0).random(sums.shape) < 1 / 16, 1000, 1)
    sums.flush()

    # The columns' values tell where llama.cpp has each of them.
    theirs = {x.name: x.data for x in gguf.GGUFReader(file).tensors}[f"{tensor}.weight"]
    exact = folder_tensors(to_mlx(folder, tmp_path / "plain"))[f"{layer}.weight"].numpy()
    first_rows = [x.reshape(-1, x.shape[-1])[0].tolist() for x in (exact, theirs)]
    places = [first_rows[1].index(value) for value in first_rows[0]]
    assert (places != sorted(places)) == (name == "qwen3-5")
    importance = sums.reshape(-1, 1, exact.shape[-1])[..., places]

    def error(output: str, *options: object) -> float:
        model = load(to_mlx(folder, tmp_path / output, "--dtype", "int3", *options))
        return float(((weight(model, layer) - exact) ** 2 * importance).sum())

    assert error("weighted", "--imatrix", matrix) < 0.5 * error("unweighted")

"""We read what the onnx package and torch's exporters write, and the names that we recover are torch's."""

import json
import os
import subprocess

import numpy as np
import onnx
import pytest
import torch
import transformers
from harness import assert_identical, convert, download, raw_bytes, tensorferry
from onnx import TensorProto, helper, numpy_helper
from safetensors import safe_open
from safetensors.torch import load_file
from torch import nn

pytestmark = pytest.mark.filterwarnings("ignore")  # The exporters have many.

MINILM = "Xenova/all-MiniLM-L6-v2"
PIPER = "rhasspy/piper-voices"
KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX"
# Those that safetensors and torch have too.
TYPES = {
    TensorProto.BOOL: torch.bool,
    TensorProto.UINT8: torch.uint8,
    TensorProto.INT8: torch.int8,
    TensorProto.UINT16: torch.uint16,
    TensorProto.INT16: torch.int16,
    TensorProto.UINT32: torch.uint32,
    TensorProto.INT32: torch.int32,
    TensorProto.UINT64: torch.uint64,
    TensorProto.INT64: torch.int64,
    TensorProto.FLOAT16: torch.float16,
    TensorProto.BFLOAT16: torch.bfloat16,
    TensorProto.FLOAT: torch.float32,
    TensorProto.DOUBLE: torch.float64,
    TensorProto.COMPLEX64: torch.complex64,
    TensorProto.FLOAT8E4M3FN: torch.float8_e4m3fn,
    TensorProto.FLOAT8E5M2: torch.float8_e5m2,
}


def inspect(path, *options):
    return json.loads(tensorferry("inspect", path, "--json", *options))


def fail(*args):
    done = subprocess.run([os.environ["TENSORFERRY"], *args], capture_output=True, text=True, check=False)
    assert done.returncode > 0
    return done


def described(tensor):
    if isinstance(tensor, TensorProto):
        return TYPES[tensor.data_type], tuple(tensor.dims), numpy_helper.to_array(tensor).tobytes()
    return tensor.dtype, tuple(tensor.shape), raw_bytes(tensor).numpy().tobytes()


def random_tensor(rng, name, data_type, is_raw):
    shape = rng.choice([0, 1, 2, 3, 40], rng.integers(4), p=[0.04] + [0.24] * 4)
    dtype = helper.tensor_dtype_to_np_dtype(data_type)
    if dtype.kind in "iu":
        values = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    elif dtype.kind == "c":
        values = np.asarray(rng.normal(size=shape) + 1j * rng.normal(size=shape)).astype(dtype)
    else:
        values = np.asarray(rng.normal(size=shape) * rng.integers(2, size=shape)).astype(dtype)
    if is_raw:
        return numpy_helper.from_array(values, name)
    return helper.make_tensor(name, data_type, values.shape, values.flatten())


SAVES = {
    "inside": {},
    "one file": {"save_as_external_data": True, "size_threshold": 0, "location": "in.onnx_data"},
    "a file each": {"save_as_external_data": True, "size_threshold": 0, "all_tensors_to_one_file": False},
}


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("save", SAVES)
def test_we_read_the_onnx_packages_tensors(tmp_path, save, seed):
    rng = np.random.default_rng(seed)
    tensors = [random_tensor(rng, f"é.{t}.{raw}", t, raw) for t in TYPES for raw in (True, False)]
    expected = {tensor.name: described(tensor) for tensor in tensors}
    branch = helper.make_graph([], "branch", [], [], tensors[:8])
    nodes = [helper.make_node("If", ["flag"], ["y"], then_branch=branch)]
    nodes += [helper.make_node("Constant", [], [tensor.name], value=tensor) for tensor in tensors[-12:]]
    model = helper.make_model(helper.make_graph(nodes, "main", [], [], tensors[8:-12]), producer_name="me")
    helper.set_model_props(model, {"licence": "MIT"})
    onnx.save(model, tmp_path / "in.onnx", convert_attribute=True, **SAVES[save])

    output = convert(tmp_path / "in.onnx", tmp_path / "out.safetensors")
    assert {name: described(tensor) for name, tensor in load_file(output).items()} == expected
    metadata = safe_open(output, "pt").metadata()
    assert (metadata["licence"], metadata["onnx.producer_name"]) == ("MIT", "me")
    assert metadata["onnx.opset.ai.onnx"] == str(onnx.defs.onnx_opset_version())


def test_a_tensor_that_cannot_be_read_stops_a_conversion_until_it_is_excluded(tmp_path):
    words = helper.make_tensor("words", TensorProto.STRING, [1], [b"a"])
    weight = numpy_helper.from_array(np.ones(2, np.float32), "w")
    source, output = tmp_path / "in.onnx", tmp_path / "out.safetensors"
    onnx.save(helper.make_model(helper.make_graph([], "main", [], [], [words, weight])), source)
    assert [tensor["unreadable"] for tensor in inspect(source)["tensors"]] == ["it holds strings", None]
    assert "words" in fail("convert", source, output).stderr
    assert not output.exists()
    assert list(load_file(convert(source, output, "--exclude", "words"))) == ["w"]


class Awkward(nn.Module):
    """Layers whose nodes' names are not their paths, and weights that are not called `weight`."""

    def __init__(self):
        super().__init__()

        def linear():
            return nn.Linear(8, 8, bias=False)

        block = nn.Sequential(nn.LayerNorm(8), linear(), nn.Sequential(linear()))
        self.body = nn.ModuleDict({"blocks": nn.ModuleList([block]), "gate": linear()})
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
        self.fc, self.fc_1, self.head = linear(), linear(), nn.Linear(8, 8)
        self.mix = nn.Parameter(torch.empty(8, 8))

    def forward(self, x):
        x = self.body["gate"](self.body["blocks"][0](x))
        x = self.fc_1(self.fc(self.fc(self.attention(x, x, x)[0])))
        return self.head(nn.functional.linear(x, self.mix))


class FirstOutput(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids):
        return self.model(ids, attention_mask=torch.ones_like(ids))[0]


def tiny_transformer(auto_class, kind, **more):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(kind, vocab_size=32, use_cache=False, **sizes, **more)
    model = getattr(transformers, auto_class).from_config(config, attn_implementation="eager")
    return FirstOutput(model), torch.tensor([[3, 4, 5]])


MODELS = {
    "awkward": lambda: (Awkward(), torch.ones(2, 3, 8)),
    "bert": lambda: tiny_transformer("AutoModelForMaskedLM", "bert", tie_word_embeddings=False),
    "albert": lambda: tiny_transformer("AutoModelForMaskedLM", "albert", tie_word_embeddings=False),
    "llama": lambda: tiny_transformer("AutoModelForCausalLM", "llama"),
}
# What the graph does not show for certain.
ATTENTION_AND_MIX = {"attention.in_proj_weight", "mix"}
UNNAMED = {
    ("awkward", True): ATTENTION_AND_MIX,
    ("awkward", False): ATTENTION_AND_MIX | {"body.gate.weight", "fc.weight", "fc_1.weight"},
}


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("kind", MODELS)
def test_a_recovered_name_is_the_one_in_torch(tmp_path, kind, dynamo):
    torch.manual_seed(0)
    model, example = MODELS[kind]()
    for parameter in model.parameters():
        parameter.normal_()
    with torch.enable_grad():  # Otherwise attention takes a fast path that cannot be exported.
        torch.onnx.export(model.eval(), (example,), tmp_path / "in.onnx", dynamo=dynamo, verbose=False)
    ours = load_file(convert(tmp_path / "in.onnx", tmp_path / "out.safetensors"))

    graph = onnx.load(tmp_path / "in.onnx").graph
    in_file = {tensor.name for tensor in graph.initializer} | {node.output[0] for node in graph.node}
    state, recovered = model.state_dict(), ours.keys() - in_file
    assert recovered
    for name in ours.keys() & state.keys() | recovered:
        assert torch.equal(ours[name], state[name]), name
    linear = {name for name, tensor in state.items() if tensor.ndim == 2 and "_embeddings" not in name}
    assert linear - ours.keys() == UNNAMED.get((kind, dynamo), set())


def test_parameters_that_the_exporter_merged_all_come_back(tmp_path):
    model = nn.Sequential(nn.LayerNorm(4), nn.LayerNorm(4), nn.LayerNorm(4))
    torch.onnx.export(model, (torch.ones(1, 4),), tmp_path / "in.onnx", dynamo=False)
    assert len(onnx.load(tmp_path / "in.onnx").graph.initializer) == 2
    assert_identical(load_file(convert(tmp_path / "in.onnx", tmp_path / "o.safetensors")), model.state_dict())


@pytest.mark.parametrize(
    ("repository", "file", "recovered"),
    [
        (MINILM, "onnx/model.onnx", 36),
        (MINILM, "onnx/model_quantized.onnx", 0),
        (PIPER, "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx", 32),
        pytest.param(KOKORO, "onnx/model.onnx", 99, marks=pytest.mark.extra),
        pytest.param(KOKORO, "onnx/model_quantized.onnx", 7, marks=pytest.mark.extra),
    ],
)
def test_a_published_model_has_every_tensor_that_the_onnx_package_finds(
    tmp_path, repository, file, recovered
):
    source = download(repository, file) / file
    graph = onnx.load(source).graph
    expected = {tensor.name: described(tensor) for tensor in graph.initializer}
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("t"):
                suffix = "" if node.op_type == "Constant" else f".{attribute.name}"
                expected[node.output[0] + suffix] = described(attribute.t)

    output = load_file(convert(source, tmp_path / "out.safetensors", "--root", "."))
    ours = {name: described(tensor) for name, tensor in output.items()}
    assert all(ours[name] == expected[name] for name in ours.keys() & expected.keys())
    new, old = ours.keys() - expected.keys(), expected.keys() - ours.keys()
    assert len(new) == len(old) == recovered
    as_stored = {
        described(output[name].T.contiguous() if output[name].ndim == 2 else output[name]) for name in new
    }
    assert as_stored == {expected[name] for name in old}

    report = inspect(source)
    left_out = ours.keys() - {tensor["name"] for tensor in report["tensors"]}
    assert all(output[name].numel() <= (1 if output[name].is_floating_point() else 16) for name in left_out)
    notices = {notice["code"]: notice["message"] for notice in report["notices"]}
    assert f"left out {len(left_out)} small constants" in notices["onnx-constants-left-out"]
    assert ("onnx-quantised" in notices) == ("quantized" in file)


@pytest.fixture
def minilm():
    original = download("sentence-transformers/all-MiniLM-L6-v2", "model.safetensors")
    return download(MINILM, "onnx/model.onnx") / "onnx/model.onnx", original / "model.safetensors"


def test_diff_finds_minilms_weights_equal_to_their_sources(minilm):
    report = json.loads(fail("diff", *minilm, "--json").stdout)
    assert (report["only_in_a"], report["only_in_b"]) == ([], ["pooler.dense.bias", "pooler.dense.weight"])
    assert len(report["tensors"]) == 102
    assert all(tensor["same"] for tensor in report["tensors"])


def test_infer_gives_the_recipe_back_to_minilms_own_weights(tmp_path, minilm):
    exported, original = minilm
    (tmp_path / "back.toml").write_text(tensorferry("infer", exported, original))
    output = convert(exported, tmp_path / "out.safetensors", "--recipe", tmp_path / "back.toml")
    expected = {name: tensor for name, tensor in load_file(original).items() if "pooler" not in name}
    assert_identical(load_file(output), expected)


def test_a_model_streams_from_the_hub(tmp_path):
    file, no_cache = "onnx/model_quantized.onnx", {"HF_HUB_CACHE": str(tmp_path / "cache")}
    tensorferry("convert", f"hf://{MINILM}/{file}", tmp_path / "streamed.safetensors", env=no_cache)
    local = convert(download(MINILM, file) / file, tmp_path / "local.safetensors")
    assert (tmp_path / "streamed.safetensors").read_bytes() == local.read_bytes()

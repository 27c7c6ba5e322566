"""Image and video models: diffusers loads and runs what we write, and comfy-kitchen unpacks it.

ComfyUI itself is not run. A few checks of each family are in CI, and the whole sweep is `extra`.
"""

import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import pytest
import torch
from comfy_kitchen.tensor import QuantizedTensor, get_layout_class
from denoisers import FAMILIES, SINGLE_FILE_LOADABLE_CLASSES, Family, Tensors, write_sparse
from diffusers import GGUFQuantizationConfig
from harness import assert_identical, convert, folder_tensors, load_whole, refusal, tensorferry
from safetensors import safe_open
from safetensors.torch import load_file, save_file

# For each of our types: ComfyUI's format, comfy-kitchen's layout, and what that is asked.
FORMATS: dict[str, tuple[str, str, dict[str, Any]]] = {
    "fp8": ("float8_e4m3fn", "TensorCoreFP8Layout", {}),
    "int8": ("int8_tensorwise", "TensorWiseINT8Layout", {"per_channel": True}),
    "int8_convrot": ("int8_tensorwise", "TensorWiseINT8Layout", {"per_channel": True, "convrot": True}),
    "nvfp4": ("nvfp4", "TensorCoreNVFP4Layout", {}),
    "mxfp8": ("mxfp8", "TensorCoreMXFP8Layout", {}),
}
# The architectures that ComfyUI-GGUF's loader accepts.
ARCHITECTURES = re.compile("flux|sd1|sdxl|sd3|aura|hidream|cosmos|ltxv|hyvid|wan|lumina2|qwen_image")
# The first changes nothing that a model computes. The others have two spellings, and shapes check them.
UNCOMPARED = {"sample_size", "out_channels", "transformer_layers_per_block"}
IN_A_BLOCK = re.compile(r"(blocks|layers)\.\d+\.|middle_block\.")
FIRSTS = [name for name, family in FAMILIES.items() if name == family.recipe]
MAIN = ["flux", "flux2", "wan", "qwen-image", "z-image"]


def each_model(in_ci: list[str]) -> Any:
    cases = [pytest.param(name, marks=[] if name in in_ci else pytest.mark.extra) for name in FAMILIES]
    return pytest.mark.parametrize("name", cases)


@dataclass
class Made:
    family: Family
    model: Any
    folder: Path
    single: Path


def make(name: str, tmp_path: Path) -> Made:
    """The small model as diffusers saves it, and the single file that we make of that."""
    family, folder = FAMILIES[name], tmp_path / "model"
    model = family.build()
    torch.nn.Module.to(model, torch.bfloat16).save_pretrained(folder, max_shard_size="5MB")
    single = convert(folder, tmp_path / "single.safetensors", "--to", "comfyui", *family.from_diffusers)
    # The cast has rounded tables that are not weights.
    return Made(family, family.build(), folder, single)


def error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return float((actual.float() - expected.float()).norm() / expected.float().norm())


def settings(model: Any) -> Any:
    return {key: value for key, value in json.loads(model.to_json_string()).items() if key[0] != "_"}


def assert_same_settings(ours: Any, theirs: Any) -> None:
    found, expected = settings(ours), settings(theirs)
    assert {
        key: found[key] for key in expected if key not in UNCOMPARED and found[key] != expected[key]
    } == {}


@each_model(FIRSTS + ["wan-vace", "qwen-image-edit-2511"])
def test_both_layouts(name: str, tmp_path: Path) -> None:
    made = make(name, tmp_path)
    family, original = made.family, folder_tensors(made.folder)
    assert json.loads(tensorferry("inspect", made.single, "--json"))["family"] == family.recipe
    single = load_file(made.single)
    assert (single.pop("__index_timestep_zero__", None) is not None) == made.model.config.get(
        "zero_cond_t", False
    )
    assert_identical(family.converter()(single, made.model.config), original)

    back = convert(made.single, tmp_path / "back", "--to", "diffusers", *family.to_diffusers)
    assert_identical(folder_tensors(back), original)
    ours = load_whole(family.model_class, back, torch_dtype=torch.float32)
    assert_same_settings(ours, made.model)
    assert torch.equal(family.run(ours), family.run(made.model))
    tensorferry("diff", made.folder, made.single)


def check_gguf(made: Made, dtype: str, most_error: float, patch: pytest.MonkeyPatch) -> None:
    family, file = made.family, convert(made.single, made.single.with_name(f"{dtype}.gguf"), "--dtype", dtype)
    reader = gguf.GGUFReader(file)
    assert ARCHITECTURES.fullmatch(reader.fields["general.architecture"].contents())
    assert reader.fields["general.file_type"].contents() == gguf.LlamaFileType[f"MOSTLY_{dtype.upper()}"]
    packed = [
        tensor.name for tensor in reader.tensors if tensor.tensor_type.name not in ("F32", "F16", "BF16")
    ]
    assert all(IN_A_BLOCK.search(name) for name in packed)
    assert bool(packed) == (dtype != "bf16")

    patch.setitem(
        SINGLE_FILE_LOADABLE_CLASSES[family.class_name], "checkpoint_mapping_fn", family.converter()
    )
    loaded = family.model_class.from_single_file(
        str(file),
        config=str(made.folder),
        quantization_config=GGUFQuantizationConfig(compute_dtype=torch.float32),
        torch_dtype=torch.float32,
    )
    patch.undo()
    for parameter in loaded.parameters():
        if parameter.dtype == torch.float16:
            parameter.data = parameter.data.float()
    assert error(family.run(loaded), family.run(made.model)) < most_error


@each_model(MAIN + ["sdxl"])
def test_diffusers_runs_the_gguf(name: str, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    check_gguf(make(name, tmp_path), "q8_0", 0.03, monkeypatch)


@pytest.mark.extra
@pytest.mark.parametrize("name", MAIN)
@pytest.mark.parametrize(
    ("dtype", "most_error"), [("bf16", 1e-5), ("q6_k", 0.06), ("q4_k_m", 0.2), ("q4_0", 0.25)]
)
def test_other_gguf_types(
    name: str, dtype: str, most_error: float, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    check_gguf(make(name, tmp_path), dtype, most_error, monkeypatch)


def unpack_layer(stored: Tensors, layer: str, dtype: str, source: torch.Tensor) -> torch.Tensor:
    """Takes a layer out of `stored`, which must have it as comfy-kitchen packs it, and no less exactly."""
    marker = json.loads(stored.pop(f"{layer}.comfy_quant").numpy().tobytes())
    if dtype == "int8_convrot" and source.shape[1] % 256:
        dtype = "int8"
    format_name, layout, options = FORMATS[dtype]
    assert (marker["format"], marker.get("convrot")) == (format_name, options.get("convrot"))
    theirs = QuantizedTensor.from_float(source, layout, **options)
    parts = {}
    for ending, expected in theirs.state_dict("").items():
        part = stored.pop(f"{layer}.weight{ending}")
        parts[ending] = part.view(expected.dtype) if ending and part.dtype == torch.uint8 else part
        assert (parts[ending].dtype, parts[ending].shape) == (expected.dtype, expected.shape), layer + ending

    fields = {"scale": parts["_scale"]}
    if "_scale_2" in parts:
        fields = {"scale": parts["_scale_2"], "block_scale": parts["_scale"]}
    if marker.get("convrot"):
        fields |= {"convrot": marker["convrot"], "convrot_groupsize": marker["convrot_groupsize"]}
    params = get_layout_class(layout).Params(
        **fields, orig_dtype=torch.float32, orig_shape=tuple(source.shape)
    )
    values: torch.Tensor = QuantizedTensor(parts[""], layout, params).dequantize()
    # Our int8 gives a row's peak half a step of error, where the mean square is a twelfth, for finer steps.
    # That pays in rows of real lengths, but not in the 32 of a small model.
    peak_cost = (1 + 3 / source.shape[1]) ** 0.5 if format_name == "int8_tensorwise" else 1
    assert error(values, source) < 1.05 * peak_cost * error(theirs.dequantize(), source), layer
    return values


def check_packing(made: Made, dtypes: list[str]) -> None:
    family, single = made.family, load_file(made.single)
    folder = convert(
        made.single, made.single.with_name("packed"), "--to", "comfyui", "--dtype", ",".join(dtypes)
    )
    for dtype in dtypes:
        file = folder / f"single-{dtype}.safetensors"
        stored, unpacked = load_file(file), {}
        for layer in [name.removesuffix(".comfy_quant") for name in stored if name.endswith(".comfy_quant")]:
            assert IN_A_BLOCK.search(layer)
            unpacked[f"{layer}.weight"] = unpack_layer(
                stored, layer, dtype, single[f"{layer}.weight"].float()
            )
        assert unpacked
        assert_identical(stored, {name: tensor for name, tensor in single.items() if name not in unpacked})

        # Reading it back gives what comfy-kitchen does, and diffusers runs that.
        back = convert(file, folder / dtype, "--to", "diffusers", "--dtype", "f32", *family.to_diffusers)
        expected = family.converter()(stored | unpacked, made.model.config)
        for name, tensor in folder_tensors(back).items():
            assert error(tensor, expected[name]) < 1e-5, name
        ours = load_whole(family.model_class, back)
        assert error(family.run(ours), family.run(made.model)) < (0.3 if dtype == "nvfp4" else 0.1)


def test_each_type_is_packed_as_comfy_kitchen_does(tmp_path: Path) -> None:
    check_packing(make("wan", tmp_path), list(FORMATS))


@pytest.mark.extra
@pytest.mark.parametrize("name", FIRSTS)
def test_each_family_is_packed_as_comfy_kitchen_does(name: str, tmp_path: Path) -> None:
    check_packing(make(name, tmp_path), list(FORMATS))


def save_layer(path: Path, packed: Any, marker: dict[str, Any]) -> Path:
    tensors = {name: tensor.contiguous() for name, tensor in packed.state_dict("layer.weight").items()}
    tensors["layer.comfy_quant"] = torch.tensor(list(json.dumps(marker).encode()), dtype=torch.uint8)
    save_file(tensors | {"layer.bias": torch.zeros(packed.shape[0])}, path)
    return path


@pytest.mark.parametrize(
    ("marker", "layout", "shape"),
    [
        ({"format": "convrot_w4a4", "convrot_groupsize": 256}, "TensorCoreConvRotW4A4Layout", (48, 512)),
        # These are padded to whole blocks.
        ({"format": "nvfp4"}, "TensorCoreNVFP4Layout", (24, 64)),
        ({"format": "nvfp4", "orig_shape": [24, 72]}, "TensorCoreNVFP4Layout", (24, 72)),
        ({"format": "mxfp8"}, "TensorCoreMXFP8Layout", (200, 160)),
    ],
)
def test_comfy_kitchens_layers_are_read(
    marker: dict[str, Any], layout: str, shape: tuple[int, int], tmp_path: Path
) -> None:
    torch.manual_seed(0)
    packed = QuantizedTensor.from_float(torch.randn(shape), layout)
    file = save_layer(tmp_path / "in.safetensors", packed, marker)
    plain = load_file(convert(file, tmp_path / "out.safetensors", "--dtype", "f32"))
    assert sorted(plain) == ["layer.bias", "layer.weight"]
    assert error(plain["layer.weight"], packed.dequantize()) < 1e-5


def test_a_format_that_is_not_read_is_refused_by_name(tmp_path: Path) -> None:
    packed = QuantizedTensor.from_float(torch.randn(64, 256), "AsymW4A8Int8Layout")
    file = save_layer(tmp_path / "in.safetensors", packed, {"format": "asym_w4a8_int8"})
    assert "asym_w4a8_int8" in refusal("convert", file, tmp_path / "out.safetensors", "--dtype", "bf16")


def planned(source: Path, output: str, *options: object) -> Any:
    report = tensorferry("convert", source, f"{source.parent}/{output}", "--dry-run", "--json", *options)
    return json.loads(report)["outputs"][0]


def shapes_in(plan: Any) -> dict[str, list[int]]:
    return {tensor["name"]: tensor["shape"] for tensor in plan["tensors"]}


@each_model(FIRSTS)
def test_each_family_plans_at_its_real_size(name: str, tmp_path: Path) -> None:
    family, folder = FAMILIES[name], tmp_path / "model"
    with torch.device("meta"):
        model = family.model_class(**family.real)
    model.save_config(folder)
    shapes = {name: list(tensor.shape) for name, tensor in model.state_dict().items()}
    write_sparse(folder / "diffusion_pytorch_model.safetensors", shapes)

    bare = shapes_in(planned(folder, "x.safetensors", "--to", "comfyui", *family.from_diffusers))
    single = write_sparse(tmp_path / "single.safetensors", bare)
    # LTX-2's settings are in a header, which this file lacks.
    config = ("--with", f"config={folder}/config.json") if family.recipe == "ltx2" else ()
    assert shapes_in(planned(single, "back/", "--to", "diffusers", *family.to_diffusers, *config)) == shapes

    # Convolutions stay plain, and are a third of SDXL's refiner and most of Stable Diffusion 1.
    counts = [(math.prod(shape), len(shape) > 3) for shape in shapes.values()]
    plain = sum(count for count, is_convolution in counts if is_convolution) / sum(
        count for count, _ in counts
    )
    fp8_share, q4_share = (plain + (1 - plain) * share for share in (0.66, 0.5))
    size = single.stat().st_size
    fp8 = planned(single, "x.safetensors", "--to", "comfyui", "--dtype", "fp8")
    assert 0.5 < sum(tensor["bytes"] for tensor in fp8["tensors"]) / size < fp8_share
    q4 = planned(folder, "x.gguf", "--dtype", "q4_k_m", *family.from_diffusers)
    assert shapes_in(q4) == bare
    assert 0.28 < sum(tensor["bytes"] for tensor in q4["tensors"]) / size < q4_share


@pytest.mark.extra
@pytest.mark.parametrize("name", FIRSTS)
def test_each_lost_or_misshapen_tensor_is_refused(name: str, tmp_path: Path) -> None:
    made = make(name, tmp_path)
    with safe_open(made.single, "pt") as file:
        shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
    # The first and the last of each kind, as the blocks between are alike.
    ends = [{re.sub(r"\d+", "", name): name for name in names} for names in (shapes, reversed(shapes))]
    for lost in sorted({name for end in ends for name in end.values()}):
        rest = {name: shape for name, shape in shapes.items() if name != lost}
        for damaged in (rest, rest | {lost: [*shapes[lost], 2]}):
            source = write_sparse(tmp_path / "damaged.safetensors", damaged)
            message = refusal("convert", source, tmp_path / "x.gguf", "--dry-run")
            assert lost.rsplit(".", 2)[-2 if lost.endswith(("weight", "bias")) else -1] in message, message

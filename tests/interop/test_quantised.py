"""Models that real quantisers make: unpacked, they give the logits that their own libraries do."""

import json
from pathlib import Path
from typing import Any

import bitsandbytes
import compressed_tensors
import peft
import pytest
import tiny
import torch
import transformers
import vocabularies
from compressed_tensors.quantization import (
    QuantizationConfig,
    apply_quantization_config,
    preset_name_to_scheme,
)
from harness import (
    convert,
    folder_tensors,
    llama_cpp,
    load_whole,
    read_json,
    relative_error,
    tensorferry,
    write_json,
)
from safetensors.torch import save_file
from tiny import EXACT, SIZES
from transformers.integrations.finegrained_fp8 import Fp8Quantize

TOKENS = tiny.token_ids(24)
WIDE = SIZES | {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1}
Llama = transformers.LlamaForCausalLM


def logits(model: Any) -> torch.Tensor:
    return model(input_ids=torch.tensor([TOKENS])).logits[0].float()


def unpacked_logits(folder: Path, *options: object) -> Any:
    plain = convert(folder, folder.with_name("plain"), *options)
    assert "quantization_config" not in read_json(plain / "config.json")
    return logits(load_whole(Llama, plain)).numpy()


def with_bitsandbytes(folder: Path, **settings: Any) -> Any:
    """Saves `packed`, and gives a plain model with the weights that bitsandbytes unpacks."""
    original = tiny.save("LlamaForCausalLM", WIDE, folder / "original")
    config = transformers.BitsAndBytesConfig(**settings)
    packed = Llama.from_pretrained(original, quantization_config=config, device_map="cpu")
    packed.save_pretrained(folder / "packed")
    plain = Llama.from_pretrained(original)
    for name, weight in packed.named_parameters():
        if isinstance(weight, bitsandbytes.nn.Params4bit):
            values = bitsandbytes.functional.dequantize_4bit(weight.data, weight.quant_state)
            plain.get_parameter(name).copy_(values)
        elif isinstance(weight, bitsandbytes.nn.Int8Params):
            values = bitsandbytes.functional.int8_vectorwise_dequant(weight.data, weight.SCB)
            plain.get_parameter(name).copy_(values)
    return plain


NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}


@pytest.mark.parametrize("settings", [NF4, {"load_in_4bit": True}, {"load_in_8bit": True}], ids=str)
def test_bitsandbytes(settings: dict[str, Any], tmp_path: Path) -> None:
    expected = logits(with_bitsandbytes(tmp_path, **settings))
    assert relative_error(unpacked_logits(tmp_path / "packed", "--dequantize"), expected) < EXACT


def test_qlora_becomes_a_gguf_in_one_pass(tmp_path: Path) -> None:
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    adapted = peft.get_peft_model(with_bitsandbytes(tmp_path, **NF4), config)
    adapted.save_pretrained(tmp_path / "adapter")
    vocabularies.llama3(tmp_path / "packed")
    merged = convert(tmp_path / "packed", tmp_path / "merged.gguf", "--lora", tmp_path / "adapter")
    assert relative_error(llama_cpp(merged, logits=TOKENS)["logits"], logits(adapted)) < EXACT


PRESETS = ["W4A16", "W4A16_ASYM", "W3A16", "W8A16", "W8A8", "FP8", "FP8_BLOCK", "NVFP4", "MXFP4", "MXFP8"]


@pytest.mark.parametrize("preset", PRESETS)
def test_compressed_tensors(preset: str, tmp_path: Path) -> None:
    model, folder = tiny.build("LlamaForCausalLM", WIDE), tmp_path / "packed"
    groups = {"all": preset_name_to_scheme(preset, ["Linear"])}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    # Scales that are powers of two leave the library's bf16 arithmetic nothing to round.
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        if name.endswith("scale"):
            parameter.copy_(2.0 ** torch.randint(-6, -3, parameter.shape))
        elif name.endswith("weight_zero_point") and "ASYM" in preset:
            parameter.copy_(torch.randint(-3, 3, parameter.shape))
    compressor = compressed_tensors.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    assert folder_tensors(folder)["model.layers.0.mlp.up_proj.weight_scale"].numel()

    compressor.decompress_model(model)
    plain = tiny.build("LlamaForCausalLM", WIDE)
    plain.load_state_dict({name: model.get_parameter(name) for name in plain.state_dict()})
    assert relative_error(unpacked_logits(folder, "--dequantize"), logits(plain)) < EXACT


@pytest.fixture
def fp8(tmp_path: Path) -> Path:
    """A block FP8 model, beside its `original`."""
    config = transformers.FineGrainedFP8Config(weight_block_size=(32, 64))
    quantiser = Fp8Quantize(transformers.quantizers.AutoHfQuantizer.from_config(config))
    tensors = folder_tensors(tiny.save("LlamaForCausalLM", WIDE, tmp_path / "original"))
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        tensors |= quantiser.convert({name: [tensors[name]]})
    folder = tmp_path / "fp8"
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    settings = {"quantization_config": config.to_dict()}
    write_json(folder / "config.json", read_json(tmp_path / "original/config.json") | settings)
    return folder


def test_a_dtype_gives_the_true_weights_of_fp8(fp8: Path) -> None:
    config = transformers.FineGrainedFP8Config(weight_block_size=(32, 64), dequantize=True)
    expected = logits(Llama.from_pretrained(fp8, quantization_config=config, dtype=torch.float32))
    assert relative_error(unpacked_logits(fp8, "--dtype", "f32"), expected) < EXACT


def test_fp8_stays_packed_unless_asked(fp8: Path) -> None:
    copy = convert(fp8, fp8.with_name("copy"))
    assert folder_tensors(copy).keys() == folder_tensors(fp8).keys()
    assert read_json(copy / "config.json") == read_json(fp8 / "config.json")


def test_inspect_names_the_scheme_and_diff_sees_through_it(fp8: Path) -> None:
    assert json.loads(tensorferry("inspect", fp8, "--json"))["quantisation"] == "fp8"
    tensorferry("diff", fp8.with_name("original"), fp8, "--atol", "0.03")

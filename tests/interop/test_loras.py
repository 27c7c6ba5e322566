"""LoRAs for image and video models: merged, or in another dialect, they do what they do in diffusers."""

from pathlib import Path
from typing import Any

import diffusers
import peft
import pytest
import tiny
import torch
import transformers
from denoisers import FAMILIES
from diffusers.utils import convert_state_dict_to_kohya
from harness import Tensors, attempt, convert, load_whole, refusal, tensorferry
from safetensors.torch import load_file, save_file
from test_diffusion import MAIN, each_model, error, make

CLIP = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
CLIP |= {"num_attention_heads": 2, "bos_token_id": 0, "eos_token_id": 2}


def adapt(model: Any, **settings: Any) -> Tensors:
    """Gives every linear layer in `model`'s blocks a LoRA, or else those named, and returns its tensors."""
    linear = [name for name, it in model.named_modules() if isinstance(it, torch.nn.Linear)]
    in_blocks = [name for name in linear if "blocks." in name or "layers." in name]
    model.add_adapter(peft.LoraConfig(**{"r": 2, "lora_alpha": 2, "target_modules": in_blocks} | settings))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.normal_(0, 0.1)
    return dict(peft.get_peft_model_state_dict(model))


@each_model([*MAIN, "sdxl"])
def test_a_lora_reaches_either_layout_in_either_dialect(name: str, tmp_path: Path) -> None:
    made = make(name, tmp_path)
    family, bare = made.family, made.family.run(made.model)
    adapt(made.model, lora_alpha=3)
    made.model.save_lora_adapter(tmp_path / "lora")
    expected, lora = family.run(made.model), tmp_path / "lora/pytorch_lora_weights.safetensors"
    assert error(bare, expected) > 0.01

    def check(model: Any) -> None:
        assert error(family.run(model), expected) < 1e-4

    comfy = convert(lora, tmp_path / "comfy.safetensors", "--base", made.single, "--to", "comfyui")
    again = convert(lora, tmp_path / "again.safetensors", "--base", made.folder, "--to", "comfyui")
    assert load_file(again).keys() == load_file(comfy).keys()
    layers = {name.removeprefix("model.diffusion_model.") for name in load_file(made.single)}
    for key in load_file(comfy):
        assert key.removeprefix("diffusion_model.").replace(".lora_A", "").replace(".lora_B", "") in layers
    for index, (base, adapter) in enumerate(
        [(made.single, lora), (made.single, comfy), (made.folder, comfy)]
    ):
        options = family.to_diffusers if base == made.single else ()
        merged = tmp_path / f"merged-{index}"
        convert(base, merged, "--lora", adapter, "--to", "diffusers", "--dtype", "f32", *options)
        check(load_whole(family.model_class, merged))

    back = convert(comfy, tmp_path / "back.safetensors", "--base", made.folder, "--to", "diffusers")
    fresh = family.build()
    fresh.load_lora_adapter(load_file(back), prefix="unet" if "UNet" in family.class_name else "transformer")
    check(fresh)


def sdxl() -> Any:
    return diffusers.StableDiffusionXLPipeline(
        unet=FAMILIES["sdxl"].build(),
        text_encoder=tiny.build("CLIPTextModel", CLIP),
        text_encoder_2=tiny.build("CLIPTextModelWithProjection", CLIP),
        scheduler=diffusers.DDIMScheduler(),
        **dict.fromkeys(["vae", "tokenizer", "tokenizer_2"]),
    )


def outputs(unet: Any, *encoders: Any) -> list[torch.Tensor]:
    ids = torch.tensor([[0, 5, 9, 2]])
    return [FAMILIES["sdxl"].run(unet), *(encoder(ids).last_hidden_state for encoder in encoders)]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_kohyas_lora_reaches_a_pipelines_text_encoders(tmp_path: Path) -> None:
    pipeline, lora, tensors = sdxl(), tmp_path / "kohya.safetensors", {}
    pipeline.save_pretrained(tmp_path / "base")
    models = [pipeline.unet, pipeline.text_encoder, pipeline.text_encoder_2]
    for name, model in zip(["unet", "text_encoder", "text_encoder_2"], models, strict=True):
        tensors |= {f"{name}.{key}": tensor for key, tensor in adapt(model).items()}
    save_file(convert_state_dict_to_kohya(tensors), lora)

    merged = convert(tmp_path / "base", tmp_path / "merged", "--lora", lora, "--dtype", "f32")
    found = outputs(
        load_whole(diffusers.UNet2DConditionModel, merged / "unet"),
        load_whole(transformers.CLIPTextModel, merged / "text_encoder"),
        load_whole(transformers.CLIPTextModelWithProjection, merged / "text_encoder_2"),
    )
    assert max(map(error, found, outputs(*models))) < 1e-4

    tensorferry("verify", tmp_path / "base", merged, "--lora", lora)
    assert attempt("verify", tmp_path / "base", tmp_path / "base", "--lora", lora).returncode == 1

    fresh = sdxl()
    ours = convert(lora, tmp_path / "ours.safetensors", "--base", tmp_path / "base", "--to", "diffusers")
    tensorferry("verify", lora, ours, "--base", tmp_path / "base")
    fresh.load_lora_weights(load_file(ours))
    found = outputs(fresh.unet, fresh.text_encoder, fresh.text_encoder_2)
    assert max(map(error, found, outputs(*models))) < 1e-4

    assert "text_encoder" in refusal("convert", tmp_path / "base/unet", f"{tmp_path}/alone/", "--lora", lora)


def test_what_a_unet_predicts_is_not_lost_in_silence(tmp_path: Path) -> None:
    pipeline, noise, velocity = sdxl(), tmp_path / "noise", tmp_path / "velocity"
    pipeline.save_pretrained(noise)
    pipeline.scheduler.register_to_config(prediction_type="v_prediction")
    pipeline.save_pretrained(velocity)
    convert(noise, tmp_path / "noise.safetensors", "--to", "comfyui")
    assert "v_prediction" in refusal("convert", velocity, tmp_path / "v.safetensors", "--to", "comfyui")
    verdict = attempt("verify", noise, velocity)
    assert verdict.returncode == 1 and "prediction_type" in verdict.stdout

"""Image and video models that diffusers builds: each family, small and real, and how to run it."""

import inspect
import json
import math
import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import diffusers
import torch
from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES

diffusers.logging.set_verbosity_error()
diffusers.utils.logging.disable_progress_bar()

Tensors = dict[str, torch.Tensor]
Settings = dict[str, Any]
Inputs = Callable[[Any], Settings]
TEXT = 64
TOKENS = 5


@dataclass(frozen=True)
class Family:
    recipe: str
    class_name: str
    # What a published model has besides the defaults, and what makes it small. Heads keep their size.
    real: Settings
    small: Settings
    inputs: Inputs
    # Numbers that diffusers' converter has built in, and the small model's.
    built_in: Mapping[int, int] = field(default_factory=dict)
    # What no file says, for the conversions to diffusers and from it.
    to_diffusers: tuple[str, ...] = ()
    from_diffusers: tuple[str, ...] = ()
    # Parts of ComfyUI's names that diffusers' converter does not know, and diffusers' own for them.
    unconverted: Mapping[str, str] = field(default_factory=dict)

    @property
    def model_class(self) -> Any:
        return getattr(diffusers, self.class_name)

    def build(self) -> Any:
        """The small model, with values that bf16 holds."""
        torch.manual_seed(0)
        model = self.model_class(**self.real | self.small).eval()
        for name, tensor in model.state_dict().items():
            values = torch.randn(tensor.shape) / math.sqrt(tensor[0].numel() if tensor.ndim > 1 else 100)
            is_gain = tensor.ndim == 1 and name.endswith("weight")
            tensor.copy_((values + is_gain).bfloat16())
        return model

    def run(self, model: Any) -> torch.Tensor:
        torch.manual_seed(1)
        output = model(**self.inputs(model.config), return_dict=False)[0]
        return torch.cat([part.flatten() for part in output])

    def converter(self) -> Callable[..., Tensors]:
        """diffusers' function from a single file's tensors to its own, for the small model."""
        function = SINGLE_FILE_LOADABLE_CLASSES[self.class_name]["checkpoint_mapping_fn"]
        if self.built_in:
            source, scope = inspect.getsource(function), dict(function.__globals__)
            for real, small in self.built_in.items():
                assert f"= {real}\n" in source
                source = source.replace(f"= {real}\n", f"= {small}\n")
            exec(source, scope)
            function = scope[function.__name__]

        def convert(checkpoint: Tensors, config: Settings, **_: object) -> Tensors:
            tensors: Tensors = function(checkpoint=dict(checkpoint), config=config)
            for theirs, own in self.unconverted.items():
                tensors = {name.replace(theirs, own): tensor for name, tensor in tensors.items()}
            return tensors

        return convert


def write_sparse(path: Path, shapes: Mapping[str, list[int]]) -> Path:
    """A file of bf16 zeros that takes no room."""
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(8 + len(text) + end)
    return path


def time(scale: float = 1.0) -> torch.Tensor:
    return torch.tensor([0.7 * scale])


def text(width: int = TEXT, tokens: int = TOKENS) -> torch.Tensor:
    return torch.randn(1, tokens, width)


def mask() -> torch.Tensor:
    return torch.ones(1, TOKENS, dtype=torch.bool)


def places(tokens: int, axes: int = 3) -> torch.Tensor:
    return torch.randint(0, 30, (tokens, axes)).float()


def picture(config: Any, *sizes: int) -> Settings:
    return {"hidden_states": torch.randn(1, config.in_channels, *sizes), "timestep": time(1000)}


def patches(config: Any) -> Settings:
    return {
        "hidden_states": torch.randn(1, 16, config.in_channels),
        "timestep": time(),
        "encoder_hidden_states": text(),
    }


def flux_inputs(config: Any) -> Settings:
    axes = len(config.axes_dims_rope)
    inputs = patches(config) | {"img_ids": places(16, axes), "txt_ids": places(TOKENS, axes)}
    if config.get("guidance_embeds"):
        inputs["guidance"] = time(5)
    if "pooled_projection_dim" in config:
        inputs["pooled_projections"] = torch.randn(1, config.pooled_projection_dim)
    return inputs


def wan_inputs(config: Any) -> Settings:
    # Beside a picture, the text is taken to be 512 tokens.
    inputs = picture(config, 2, 4, 6) | {
        "encoder_hidden_states": text(tokens=512 if config.image_dim else TOKENS)
    }
    if config.image_dim:
        frames = 2 if config.pos_embed_seq_len else 1
        inputs["encoder_hidden_states_image"] = torch.randn(frames, 3, config.image_dim)
    if "vace_in_channels" in config:
        inputs["control_hidden_states"] = torch.randn(1, config.vace_in_channels, 2, 4, 6)
    return inputs


def qwen_inputs(config: Any) -> Settings:
    inputs = patches(config) | {"img_shapes": [[(1, 2, 4), (1, 2, 4)]]}
    if config.use_additional_t_cond:
        inputs["additional_t_cond"] = torch.tensor([1])
    return inputs


def qwen_2_1_inputs(config: Any) -> Settings:
    # Each of the last places stands for four patches.
    return patches(config) | {
        "img_shapes": [[(1, 4, 4)]],
        "img_mask": torch.arange(TOKENS + 4)[None] >= TOKENS,
    }


def z_image_inputs(config: Any) -> Settings:
    return {"x": [torch.randn(config.in_channels, 1, 8, 8)], "t": time(), "cap_feats": [text()[0]]}


def masked_picture_inputs(*sizes: int) -> Inputs:
    return lambda config: (
        picture(config, *sizes) | {"encoder_hidden_states": text(), "encoder_attention_mask": mask()}
    )


def sd3_inputs(config: Any) -> Settings:
    return picture(config, 8, 8) | {
        "encoder_hidden_states": text(),
        "pooled_projections": torch.randn(1, TEXT),
    }


def hunyuan_inputs(config: Any) -> Settings:
    extra = {"pooled_projections": torch.randn(1, TEXT), "guidance": time(6000)}
    return masked_picture_inputs(2, 4, 4)(config) | extra


def hidream_inputs(config: Any) -> Settings:
    return {
        "hidden_states": torch.randn(1, config.in_channels, 8, 8),
        "timesteps": time(1000),
        "encoder_hidden_states_t5": text(),
        "encoder_hidden_states_llama3": torch.randn(32, 1, TOKENS, 2 * TEXT),
        "pooled_embeds": torch.randn(1, TEXT),
    }


def cosmos_inputs(config: Any) -> Settings:
    return picture(config, 2, 4, 4) | {
        "encoder_hidden_states": text(),
        "padding_mask": torch.zeros(1, 1, 4, 4),
    }


def ernie_inputs(config: Any) -> Settings:
    return picture(config, 4, 4) | {"text_bth": text(), "text_lens": torch.tensor([TOKENS])}


def krea_inputs(config: Any) -> Settings:
    layers = torch.randn(1, TOKENS, config.num_text_layers, config.text_hidden_dim)
    return patches(config) | {"encoder_hidden_states": layers, "position_ids": places(TOKENS + 16)}


def ltx_inputs(config: Any) -> Settings:
    inputs = patches(config) | {"encoder_attention_mask": mask(), "num_frames": 2, "height": 2, "width": 4}
    if "audio_in_channels" in config:
        widths = (TEXT, TEXT) if config.use_prompt_embeddings else (256, 128)
        inputs |= {"encoder_hidden_states": text(widths[0]), "audio_encoder_hidden_states": text(widths[1])}
        inputs |= {"audio_hidden_states": torch.randn(1, 3, config.audio_in_channels), "audio_num_frames": 3}
        inputs |= {"timestep": time(1000), "sigma": time(1000)}
    return inputs


def unet_inputs(config: Any) -> Settings:
    inputs = {"sample": torch.randn(1, config.in_channels, 8, 8), "timestep": time(1000)}
    inputs["encoder_hidden_states"] = text(config.cross_attention_dim)
    if config.addition_embed_type:
        pooled = torch.randn(1, config.projection_class_embeddings_input_dim - 5 * 256)
        return inputs | {"added_cond_kwargs": {"text_embeds": pooled, "time_ids": 1024 * torch.rand(1, 5)}}
    return inputs


def flux(recipe: str, name: str, small: Settings, **real: object) -> Family:
    sizes = {"num_attention_heads": 2, "num_layers": 2, "num_single_layers": 2, "joint_attention_dim": TEXT}
    built_in = {} if recipe == "flux2" else {3072: 256}
    return Family(recipe, f"{name}Transformer2DModel", real, sizes | small, flux_inputs, built_in)


def wan(small: Settings, name: str = "Wan", **real: object) -> Family:
    sizes = {"num_attention_heads": 2, "num_layers": 2, "text_dim": TEXT, "ffn_dim": 512}
    unconverted = {"img_emb.emb_pos": "condition_embedder.image_embedder.pos_embed"}
    return Family(
        "wan", f"{name}Transformer3DModel", real, sizes | small, wan_inputs, unconverted=unconverted
    )


def qwen(**real: object) -> Family:
    sizes = {"num_attention_heads": 2, "num_layers": 2, "joint_attention_dim": TEXT}
    return Family("qwen-image", "QwenImageTransformer2DModel", real, sizes, qwen_inputs)


def sd3(small: Settings, **real: Any) -> Family:
    real["caption_projection_dim"] = 64 * real["num_attention_heads"]
    sizes = {
        "num_attention_heads": 4,
        "num_layers": 3,
        "caption_projection_dim": 256,
        "pos_embed_max_size": 12,
    }
    texts = {"joint_attention_dim": TEXT, "pooled_projection_dim": TEXT}
    return Family("sd3", "SD3Transformer2DModel", real, sizes | texts | small, sd3_inputs)


def hunyuan(*to_diffusers: str, **real: object) -> Family:
    sizes = {"num_attention_heads": 2, "num_layers": 1, "num_single_layers": 2, "num_refiner_layers": 1}
    sizes |= {"text_embed_dim": TEXT, "pooled_projection_dim": TEXT}
    name = "HunyuanVideoTransformer3DModel"
    return Family("hunyuan-video", name, real, sizes, hunyuan_inputs, {3072: 256}, to_diffusers)


def cosmos(**real: object) -> Family:
    real |= {"num_attention_heads": 16, "extra_pos_embed_type": None}
    sizes = {"num_attention_heads": 2, "num_layers": 2, "text_embed_dim": TEXT, "adaln_lora_dim": 32}
    return Family("cosmos-predict2", "CosmosTransformer3DModel", real, sizes, cosmos_inputs)


def ltx2(**real: object) -> Family:
    sizes = {
        "num_attention_heads": 2,
        "audio_num_attention_heads": 2,
        "num_layers": 2,
        "caption_channels": TEXT,
    }
    sizes |= {"cross_attention_dim": 256, "audio_cross_attention_dim": 128}
    return Family(
        "ltx2",
        "LTX2VideoTransformer3DModel",
        real | {"rope_type": "split"},
        sizes,
        ltx_inputs,
        from_diffusers=("--allow-incomplete",),
        unconverted={"prompt_adaln_single": "prompt_adaln"},
    )


def unet(recipe: str, widths: list[int], **real: Any) -> Family:
    small: Settings = {"block_out_channels": widths}
    if real.get("use_linear_projection"):
        real["attention_head_dim"] = [
            width // 64 for width in real.get("block_out_channels", [320, 640, 1280, 1280])
        ]
        small["attention_head_dim"] = [width // 64 for width in widths]
    if recipe == "sdxl":
        real |= {"addition_embed_type": "text_time", "addition_time_embed_dim": 256}
        real["up_block_types"] = [name.replace("Down", "Up") for name in reversed(real["down_block_types"])]
        small["transformer_layers_per_block"] = [1, 1, 2] if len(widths) == 3 else 2
    return Family(recipe, "UNet2DConditionModel", real, small, unet_inputs)


PLAIN, ATTENDING = "DownBlock2D", "CrossAttnDownBlock2D"
WAN_PICTURE = {"in_channels": 36, "image_dim": 1280, "added_kv_proj_dim": 5120}
SMALL_PICTURE = {"image_dim": 32, "added_kv_proj_dim": 256}
LTX_2_3 = dict.fromkeys(
    ["gated_attn", "audio_gated_attn", "cross_attn_mod", "audio_cross_attn_mod", "perturbed_attn"], True
)

# The first model of each recipe has the recipe's name.
FAMILIES = {
    "flux": flux("flux", "Flux", {"pooled_projection_dim": 32}, guidance_embeds=True),
    "flux-schnell": flux("flux", "Flux", {}),
    "flux-fill": flux("flux", "Flux", {}, guidance_embeds=True, in_channels=384, out_channels=64),
    "flux2": flux("flux2", "Flux2", {}),
    "flux2-klein": flux("flux2", "Flux2", {}, guidance_embeds=False, num_attention_heads=24, num_layers=5),
    "chroma": flux("chroma", "Chroma", {"approximator_hidden_dim": 96, "approximator_layers": 2}),
    "wan": wan({}),
    "wan-i2v": wan(SMALL_PICTURE, "Wan", **WAN_PICTURE),
    "wan-flf2v": wan(SMALL_PICTURE | {"pos_embed_seq_len": 6}, "Wan", pos_embed_seq_len=514, **WAN_PICTURE),
    "wan-2.2-i2v": wan({}, in_channels=36),
    "wan-2.2-5b": wan(
        {}, in_channels=48, out_channels=48, num_attention_heads=24, num_layers=30, ffn_dim=14336
    ),
    "wan-vace": wan({"num_layers": 4, "vace_layers": [0, 2]}, "WanVACE"),
    "qwen-image": qwen(),
    "qwen-image-edit-2511": qwen(zero_cond_t=True),
    "qwen-image-layered": qwen(use_additional_t_cond=True, use_layer3d_rope=True),
    "qwen-image-2-1": Family(
        "qwen-image-2-1",
        "QwenImage21Transformer2DModel",
        {},
        {"num_attention_heads": 2, "num_layers": 2, "context_in_dim": TEXT},
        qwen_2_1_inputs,
    ),
    "z-image": Family(
        "z-image",
        "ZImageTransformer2DModel",
        {"axes_lens": [1536, 512, 512]},
        {
            "dim": 384,
            "n_heads": 3,
            "n_kv_heads": 3,
            "n_layers": 2,
            "n_refiner_layers": 1,
            "cap_feat_dim": TEXT,
        },
        z_image_inputs,
    ),
    "lumina2": Family(
        "lumina2",
        "Lumina2Transformer2DModel",
        {"cap_feat_dim": 2304},
        {
            "hidden_size": 192,
            "num_attention_heads": 2,
            "num_kv_heads": 1,
            "num_layers": 2,
            "cap_feat_dim": TEXT,
        },
        masked_picture_inputs(8, 8),
        {2304: 192, 768: 96},
    ),
    "sd3": sd3(
        {"dual_attention_layers": [0, 1]},
        num_attention_heads=24,
        num_layers=24,
        pos_embed_max_size=384,
        qk_norm="rms_norm",
        dual_attention_layers=list(range(13)),
    ),
    "sd3-medium": sd3({}, num_attention_heads=24, num_layers=24, pos_embed_max_size=192),
    "hunyuan-video": hunyuan("--set", "task=t2v"),
    "hunyuan-video-i2v": hunyuan("--set", "task=i2v", image_condition_type="token_replace"),
    "hunyuan-video-concat": hunyuan(image_condition_type="latent_concat", in_channels=33),
    "hidream": Family(
        "hidream",
        "HiDreamImageTransformer2DModel",
        {"patch_size": 2, "in_channels": 16, "axes_dims_rope": [64, 32, 32], "caption_channels": [4096, 4096]}
        | {"llama_layers": [*range(32), *[31] * 16]},
        {"num_attention_heads": 2, "num_layers": 1, "num_single_layers": 1, "llama_layers": [0, 1]}
        | {"caption_channels": [TEXT, 2 * TEXT], "text_emb_dim": TEXT},
        hidream_inputs,
    ),
    "auraflow": Family(
        "auraflow",
        "AuraFlowTransformer2DModel",
        {},
        {"num_attention_heads": 1, "caption_projection_dim": 256, "joint_attention_dim": TEXT}
        | {"num_mmdit_layers": 1, "num_single_dit_layers": 2},
        lambda config: picture(config, 8, 8) | {"encoder_hidden_states": text(), "timestep": time()},
    ),
    "mochi": Family(
        "mochi",
        "MochiTransformer3DModel",
        {},
        {"num_attention_heads": 3, "num_layers": 2, "pooled_projection_dim": 96, "text_embed_dim": TEXT},
        masked_picture_inputs(2, 4, 4),
        {48: 2},
    ),
    "cosmos-predict2": cosmos(rope_scale=[1.0, 4.0, 4.0]),
    "cosmos-predict2-video": cosmos(in_channels=17, rope_scale=[1.0, 3.0, 3.0]),
    "ernie-image": Family(
        "ernie-image",
        "ErnieImageTransformer2DModel",
        {"hidden_size": 4096, "num_attention_heads": 32, "num_layers": 36, "ffn_hidden_size": 12288}
        | {"text_in_dim": 3072},
        {
            "hidden_size": 256,
            "num_attention_heads": 2,
            "num_layers": 2,
            "ffn_hidden_size": 512,
            "text_in_dim": TEXT,
        },
        ernie_inputs,
    ),
    "krea2": Family(
        "krea2",
        "Krea2Transformer2DModel",
        {},
        {"num_attention_heads": 2, "num_key_value_heads": 1, "num_layers": 2, "intermediate_size": 512}
        | {"text_hidden_dim": 128, "text_num_attention_heads": 1, "text_num_key_value_heads": 1}
        | {"text_intermediate_size": 192, "num_text_layers": 3, "num_refiner_text_blocks": 1},
        krea_inputs,
    ),
    "ltx-video": Family(
        "ltx-video",
        "LTXVideoTransformer3DModel",
        {},
        {"num_attention_heads": 4, "num_layers": 2, "cross_attention_dim": 256, "caption_channels": TEXT},
        ltx_inputs,
        from_diffusers=("--set", "causal_positions=true"),
    ),
    "ltx2": ltx2(),
    "ltx2-2.3": ltx2(use_prompt_embeddings=False, **LTX_2_3),
    "ltx2-2.5": ltx2(
        use_prompt_embeddings=False, ff_bias=False, use_keyframes_abs_pos_embedding=True, **LTX_2_3
    ),
    "sd1": unet("sd1", [32, 64, 64, 64], cross_attention_dim=768),
    "sd2": unet("sd1", [64, 64, 128, 128], cross_attention_dim=1024, use_linear_projection=True),
    "sdxl": unet(
        "sdxl",
        [64, 64, 128],
        block_out_channels=[320, 640, 1280],
        down_block_types=[PLAIN, ATTENDING, ATTENDING],
        transformer_layers_per_block=[1, 2, 10],
        cross_attention_dim=2048,
        use_linear_projection=True,
        projection_class_embeddings_input_dim=2816,
    ),
    "sdxl-refiner": unet(
        "sdxl",
        [64, 64, 128, 128],
        block_out_channels=[384, 768, 1536, 1536],
        down_block_types=[PLAIN, ATTENDING, ATTENDING, PLAIN],
        transformer_layers_per_block=4,
        cross_attention_dim=1280,
        use_linear_projection=True,
        projection_class_embeddings_input_dim=2560,
    ),
}

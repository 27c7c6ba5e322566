"""The projectors of Kimi K2.5, LLaVA and MiniCPM-V: libmtmd's embeddings, against transformers'."""

from copy import deepcopy

import gguf
import projector_checks as checks
import pytest
import torch
import vocabularies
from architectures import tokenizer_files
from harness import convert, read_json, relative_error, write_json
from projector_checks import QWEN3_5_TEXT, TOLERANCE, VIT, attempt, copy_of, model, project, saved, square
from projectors import COLOURS, Projector, image_features, picture, rewrite_tensors
from tokenizers import Tokenizer

CLIP = VIT | {"model_type": "clip_vision_model", "image_size": 48, "patch_size": 8}
MOON_VIT = VIT | {"patch_size": 8, "pos_emb_height": 4, "pos_emb_width": 4}
KIMI_TEXT = {"model_type": "deepseek_v3", "num_key_value_heads": 4, "q_lora_rank": 16, "kv_lora_rank": 16}
KIMI_TEXT |= {"first_k_dense_replace": 0, "n_routed_experts": 4, "num_experts_per_tok": 2}
KIMI_TEXT |= {"n_group": 1, "topk_group": 1, "moe_intermediate_size": 32}
MINICPM_VIT = VIT | {"image_size": 280, "patch_size": 4}
SLICES = COLOURS | {"patch_size": 4, "scale_resolution": 64}
SEPARATORS = ["</image>", "<slice>", "</slice>"]


def put_class_token_last(model):
    """The positions stay. The first token is then left out, though it is no longer the class token."""
    embeddings = model.model.vision_tower.embeddings

    def reorder(_module, _inputs, output):
        positions = embeddings.position_embedding.weight
        return (output - positions).roll(-1, dims=1) + positions

    embeddings.register_forward_hook(reorder)


def tile_by_tile(model, inputs):
    """What LLaVA-NeXT has before it packs the tiles. llama.cpp gives the overview last."""
    states = model.model.vision_tower(inputs["pixel_values"][0], output_hidden_states=True).hidden_states
    return model.model.multi_modal_projector(states[-2][:, 1:]).roll(-1, dims=0).flatten(0, 1)


def minicpm_features(model, inputs):
    return image_features(model, {key: inputs[key] for key in ["pixel_values", "target_sizes"]})


def with_separators(folder):
    encode = vocabularies.qwen(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(SEPARATORS)
    tokenizer.save(str(folder / "tokenizer.json"))
    return encode


def separated_features(model, inputs):
    """llama.cpp puts the tokens around the slices among their embeddings. Here are two rows of one slice."""
    tokenizer = Tokenizer.from_file(str(tokenizer_files(with_separators) / "tokenizer.json"))
    ids = [tokenizer.token_to_id(token) for token in SEPARATORS] + tokenizer.encode("\n").ids
    image_end, start, end, newline = model.get_input_embeddings().weight[ids].split(1)
    whole, top, bottom = model.get_image_features(
        inputs["pixel_values"], inputs["target_sizes"]
    ).pooler_output
    return torch.cat([whole, image_end, start, top, end, newline, start, bottom, end])


def minicpm(model_type, name, **options):
    return model(model_type, name, MINICPM_VIT, QWEN3_5_TEXT, {"insert_layer_id": 1}, **options)


class Resampler(torch.nn.Module):
    """MiniCPM-V's until 4.5, which transformers lacks: learnt queries attend to the patches."""

    def __init__(self, queries, width, encoder_width):
        super().__init__()
        self.query = torch.nn.Parameter(torch.empty(queries, width))
        self.proj = torch.nn.Parameter(torch.empty(width, width))
        self.kv_proj = torch.nn.Linear(encoder_width, width, bias=False)
        self.attn = torch.nn.MultiheadAttention(width, width // 128)
        self.ln_q, self.ln_kv, self.ln_post = (torch.nn.LayerNorm(width, eps=1e-6) for _ in range(3))

    def forward(self, patches, rows, columns):
        values = self.ln_kv(self.kv_proj(patches))
        waves = values.shape[1] // 4
        y, x = torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).T
        angles = [at[:, None] * 1e4 ** -(torch.arange(waves) / waves) for at in (x, y)]
        positions = torch.cat([wave(angle) for angle in angles for wave in (torch.sin, torch.cos)], dim=1)
        return self.ln_post(self.attn(self.ln_q(self.query), values + positions, values)[0]) @ self.proj


def add_resampler(model):
    model.resampler = Resampler(6, 256, VIT["hidden_size"])
    generator = torch.Generator().manual_seed(0)
    for parameter in model.resampler.parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        parameter.copy_(noise / 16 if parameter.dim() > 1 else parameter + 0.3 * noise)


def resampled_features(model, inputs):
    sizes = inputs["target_sizes"]
    states = model.model.vision_tower(inputs["pixel_values"], sizes, use_vit_merger=False).last_hidden_state
    slices = states[0].split(sizes.prod(dim=1).tolist())
    return torch.cat([model.resampler(x, *size) for x, size in zip(slices, sizes.tolist(), strict=True)])


def to_minicpm_v_layout(folder):
    """As OpenBMB publishes 2.6, whose encoder is 4.6's without its mergers."""
    rewrite_tensors(
        folder,
        lambda tensors: {name: tensor for name, tensor in tensors.items() if "merger" not in name},
    )
    names = {"model.vision_tower": "vpm", "model.language_model": "llm.model", "lm_head": "llm.lm_head"}
    for old, new in names.items():
        checks.rename_tensors(folder, old, new)
    config = read_json(folder / "config.json")["text_config"]
    config |= {"model_type": "minicpmv", "version": 2.6, "query_num": 6}
    write_json(
        folder / "config.json", config | {"drop_vision_last_layer": False, "vision_config": MINICPM_VIT}
    )
    colours = {"norm_mean": COLOURS["image_mean"], "norm_std": COLOURS["image_std"]}
    write_json(folder / "preprocessor_config.json", colours | {"scale_resolution": 64, "max_slice_nums": 9})


FAMILIES = {
    "kimi-k25": Projector(
        model("kimi_k25", "Kimi_K25", MOON_VIT, KIMI_TEXT, {"projection_hidden_size": 32}),
        "Kimi_K25ImageProcessor",
        COLOURS | {"patch_size": 8, "max_patches": 4096},
        picture(45, 80),  # Each side pads it.
    ),
    "llava": Projector(
        model("llava", "Llava", CLIP),
        "CLIPImageProcessorPil",
        square(48) | {"do_center_crop": False},
        picture(48, 48),
        like_llama_cpp=put_class_token_last,
    ),
    "llava-siglip": Projector(
        model(
            "llava",
            "Llava",
            CLIP | {"model_type": "siglip_vision_model"},
            settings={
                "vision_feature_layer": -1,
                "vision_feature_select_strategy": "full",
                "multimodal_projector_bias": False,
            },
        ),
        "SiglipImageProcessorPil",
        square(48),
        picture(48, 48),
    ),
    "minicpm-v": Projector(
        model(
            "minicpmv4_6",
            "MiniCPMV4_6",
            MINICPM_VIT,
            {"model_type": "qwen2", "hidden_size": 256},
            prepare=add_resampler,
            edit=to_minicpm_v_layout,
        ),
        "MiniCPMV4_6ImageProcessorPil",
        SLICES,
        picture(64, 64),
        resampled_features,
    ),
    "minicpm-v4-6": Projector(
        minicpm("minicpmv4_6", "MiniCPMV4_6"),
        "MiniCPMV4_6ImageProcessorPil",
        SLICES,
        picture(64, 128),
        minicpm_features,
    ),
    "minicpm-v4-7": Projector(
        minicpm("minicpmv4_7", "MiniCPMV4_7", vocabulary=with_separators),
        "MiniCPMV4_6ImageProcessorPil",
        SLICES,
        picture(128, 64),
        separated_features,
    ),
}
LLAVA_NEXT = Projector(
    model(
        "llava_next",
        "LlavaNext",
        CLIP,
        settings={"image_grid_pinpoints": [[48, 96], [144, 48]]},
        inexact=True,
    ),
    "LlavaNextImageProcessorPil",
    square(48) | {"crop_size": 48, "image_grid_pinpoints": [[48, 96], [144, 48]]},
    picture(48, 96),
    tile_by_tile,
)
# For `cargo test`.
OUTLINES = {f"mmproj-{name}": family.model for name, family in FAMILIES.items()}
OUTLINES["mmproj-llava-next"] = LLAVA_NEXT.model


@pytest.mark.parametrize("name", FAMILIES)
def test_embeddings(name, tmp_path):
    checks.embeddings(FAMILIES[name], tmp_path)


@pytest.mark.parametrize("name", [name for name, family in FAMILIES.items() if not family.model.edit])
def test_other_spellings_give_the_same_file(name, tmp_path):
    checks.other_spellings(FAMILIES[name], tmp_path)


def test_kimi_as_moonshot_publishes_it(tmp_path):
    family = FAMILIES["kimi-k25"]
    folder = copy_of(family, tmp_path)
    vision = {f"vt_{key}": size for key, size in VIT.items()}
    vision |= {"patch_size": 8, "init_pos_emb_height": 4, "init_pos_emb_width": 4, "projector_ln_eps": 1e-5}
    text = {"model_type": "kimi_k2", "hidden_size": 96}
    write_json(
        folder / "config.json", {"model_type": "kimi_k25", "vision_config": vision, "text_config": text}
    )
    settings = COLOURS | {"in_patch_limit": 4096, "patch_limit_on_one_side": 512}
    write_json(folder / "preprocessor_config.json", {"media_proc_cfg": settings})
    checks.same_file(family, folder)


def test_kimis_language_model_as_transformers_saves_it(tmp_path):
    checks.language_model(FAMILIES["kimi-k25"], tmp_path)


@pytest.mark.parametrize(("name", "order"), [("minicpm-v4-6", None), ("minicpm-v4-7", "zyxt")])
def test_only_a_canvas_reorders_the_language_models_positions(name, order, tmp_path):
    file = convert(saved(FAMILIES[name])[0], tmp_path / "language.gguf")
    field = gguf.GGUFReader(file).fields.get("qwen35.rope.section_order")
    assert (field and field.contents()) == order


def test_minicpm_o_is_incomplete_without_its_hearing(tmp_path):
    folder = copy_of(FAMILIES["minicpm-v"], tmp_path)
    checks.change(folder / "config.json", "model_type", "minicpmo")
    rewrite_tensors(folder, lambda tensors: tensors | {"apm.conv1.bias": torch.ones(8)})
    done = attempt(folder)
    assert done.returncode == 2 and "only images" in done.stderr, done.stderr
    assert attempt(folder, "--allow-incomplete").returncode == 0


@pytest.mark.parametrize(("name", "status"), [("kimi-k25", 0), ("llava", 0), ("minicpm-v", 2)])
def test_colours_are_not_assumed_in_silence(name, status, tmp_path):
    folder = copy_of(FAMILIES[name], tmp_path)
    (folder / "preprocessor_config.json").unlink()
    done = attempt(folder)
    assert done.returncode == status and "there is no preprocessor_config.json" in done.stderr, done.stderr


def test_llava_as_transformers_4_saved_it(tmp_path):
    folder = copy_of(FAMILIES["llava"], tmp_path)
    rename = {"vision_tower.vision_model.": "vision_tower.", "vision_tower.": "vision_tower.vision_model."}
    for old, new in rename.items():
        checks.rename_tensors(folder, old, new)
    checks.same_file(FAMILIES["llava"], folder)


def test_llava_next_is_inexact_but_its_tiles_are_right(tmp_path):
    folder, model = saved(LLAVA_NEXT)
    done = attempt(copy_of(LLAVA_NEXT, tmp_path))
    assert done.returncode == 2 and "tile by tile" in done.stderr, done.stderr

    model = deepcopy(model)
    put_class_token_last(model)
    expected = LLAVA_NEXT.expected(model)
    file = project(folder, tmp_path / "inexact.gguf", "--allow-inexact")
    (actual,) = LLAVA_NEXT.actual([file], expected.shape[1])
    assert relative_error(actual, expected) < TOLERANCE


@pytest.mark.parametrize(
    ("name", "setting", "value", "words"),
    [
        ("kimi-k25", "config:vision_config.merge_kernel_size", [1, 4], "merge_kernel_size"),
        ("kimi-k25", "config:projection_layer_norm_eps", 1e-3, "0.001"),
        ("kimi-k25", "config:vision_config.projector_hidden_act", "relu", "the config has relu"),
        ("kimi-k25", "preprocessor_config:size.max_height", 64, "512 patches"),
        ("llava", "config:vision_feature_select_strategy", "full", "`default`"),
        ("llava", "config:vision_feature_layer", [-1, -2], "one of the 3 layers"),
        ("minicpm-v", "config:version", 2.0, "versions 2.5"),
        ("minicpm-v", "config:vision_config.layer_norm_eps", 1e-3, "resampler's norms"),
        ("minicpm-v4-6", "config:vision_config.image_size", 64, "70 by 70"),
        ("minicpm-v4-6", "config:vision_config.layer_norm_eps", 1e-3, "last merger's norm"),
        ("minicpm-v4-6", "config:merger_times", 2, "merger_times of 1"),
        ("minicpm-v4-6", "config:insert_layer_id", 3, "insert_layer_id is 3"),
        ("minicpm-v4-6", "preprocessor_config:slice_mode", False, "slice_mode"),
    ],
)
def test_refuses_what_llama_cpp_would_compute_wrongly(name, setting, value, words, tmp_path):
    checks.refused(FAMILIES[name], tmp_path, setting, value, words)

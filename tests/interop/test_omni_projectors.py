"""Models that hear, and mostly see too: libmtmd's embeddings, against transformers'."""

import projector_checks as checks
import pytest
import torch
from architectures import SIZES, Architecture
from harness import read_json, write_json
from projector_checks import MROPE, QWEN_PICTURES, QWEN_VIT, TEXT, copy_of, model
from projectors import Projector, picture, sound

AT_16_KHZ = {"sampling_rate": 16000}
WHISPER = {
    "d_model": 32,
    "encoder_ffn_dim": 96,
    "encoder_layers": 2,
    "encoder_attention_heads": 2,
    "output_dim": 96,
}
QWEN3_AUDIO = WHISPER | {"downsample_hidden_size": 4}
UNIFIED_VISION = {"patch_size": 4, "pooling_kernel_size": 2, "mm_embed_dim": 32, "output_proj_dims": 32}
UNIFIED_TEXT = {"head_dim": 8, "global_head_dim": 8, "num_hidden_layers": 2}
UNIFIED_TEXT |= {"layer_types": ["sliding_attention", "full_attention"]}


def soften_convolutions(model):
    """They sum over every channel, and ggml rounds them to f16, so large values would hide the rest."""
    for module in model.modules():
        if isinstance(module, torch.nn.Conv1d):
            module.weight.mul_(module.in_channels**-0.5)


def omni(model_type, name, vision, audio, text):
    thinker = {"vision_config": QWEN_VIT | vision, "audio_config": audio, "text_config": SIZES | TEXT | text}
    settings = {"thinker_config": thinker, "enable_audio_output": False}
    options = {"class_name": f"{name}ForConditionalGeneration", "prepare": soften_convolutions}
    return Architecture(model_type, settings, sizes={}, mmproj=True, **options)


def unified_audio_features(model, inputs):
    return model.model.get_audio_features(**inputs).pooler_output[0]


def thinker_image_features(model, inputs):
    """llama.cpp has a token's features for the later layers in the same row."""
    output = model.thinker.get_image_features(**inputs)
    later = [rows[0] if isinstance(rows, tuple) else rows for rows in output.get("deepstack_features", [])]
    return torch.cat([torch.cat(list(output.pooler_output)), *later], dim=1)


def thinker_audio_features(model, inputs):
    """A sound has no features for the later layers."""
    rows = model.thinker.get_audio_features(
        inputs["input_features"], inputs["attention_mask"]
    ).last_hidden_state
    later = len(getattr(model.thinker.config.vision_config, "deepstack_visual_indexes", []))
    return torch.nn.functional.pad(rows, (0, later * rows.shape[1]))


def asr_features(model, inputs):
    return model.model.get_audio_features(inputs["input_features"], inputs["attention_mask"]).pooler_output


def encode_30_seconds_at_a_time(model):
    model.thinker.model.audio_tower.n_window = 1500


UNIFIED = model(
    "gemma4_unified",
    "Gemma4Unified",
    UNIFIED_VISION | {"mm_posemb_size": 20},
    UNIFIED_TEXT,
    {"audio_config": {}},
)
QWEN2_5 = omni(
    "qwen2_5_omni", "Qwen2_5Omni", {"out_hidden_size": 96, "fullatt_block_indexes": [2]}, WHISPER, MROPE
)
QWEN3 = omni(
    "qwen3_omni_moe",
    "Qwen3OmniMoe",
    {"out_hidden_size": 96, "num_position_embeddings": 36, "deepstack_visual_indexes": [1, 2]},
    QWEN3_AUDIO,
    MROPE | {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 32},
)
UNPADDED = AT_16_KHZ | {"padding": "longest", "return_attention_mask": True}

FAMILIES = {
    "gemma4-unified": Projector(
        UNIFIED,
        "Gemma4UnifiedImageProcessor",
        {"patch_size": 4, "pooling_kernel_size": 2, "max_soft_tokens": 70, "do_resize": False},
        picture(56, 80),
    ),
    "gemma4-unified-audio": Projector(
        UNIFIED, "Gemma4UnifiedAudioFeatureExtractor", {}, sound(1)[:-100], unified_audio_features
    ),
    "qwen2-5-omni": Projector(
        QWEN2_5, "Qwen2VLImageProcessorPil", QWEN_PICTURES, picture(128, 160), thinker_image_features
    ),
    "qwen2-5-omni-audio": Projector(
        QWEN2_5,
        "WhisperFeatureExtractor",
        {"feature_size": 128},
        sound(30),
        thinker_audio_features,
        like_llama_cpp=encode_30_seconds_at_a_time,
        call_options=UNPADDED,
    ),
    "qwen3-omni": Projector(
        QWEN3, "Qwen2VLImageProcessorPil", QWEN_PICTURES, picture(48, 80), thinker_image_features
    ),
    "qwen3-omni-audio": Projector(
        QWEN3,
        "WhisperFeatureExtractor",
        {"feature_size": 128},
        sound(10)[:-5000],  # More than one window, and part of a second.
        thinker_audio_features,
        call_options=UNPADDED,
    ),
    "qwen3-asr": Projector(
        model("qwen3_asr", "Qwen3ASR", None, settings={"audio_config": QWEN3_AUDIO}),
        "Qwen3ASRFeatureExtractor",
        {},
        sound(10)[:-5000],
        asr_features,
        call_options=UNPADDED,
    ),
}
# For `cargo test`.
OUTLINES = {f"mmproj-{name}": x.model for name, x in FAMILIES.items() if not name.endswith("-audio")}


@pytest.mark.parametrize("name", FAMILIES)
def test_embeddings(name, tmp_path):
    checks.embeddings(FAMILIES[name], tmp_path)


@pytest.mark.parametrize("name", [name for name in FAMILIES if not name.endswith("-audio")])
def test_other_spellings_give_the_same_file(name, tmp_path):
    checks.other_spellings(FAMILIES[name], tmp_path)


@pytest.mark.parametrize("name", ["qwen2-5-omni", "qwen3-omni"])
def test_a_thinker_saved_alone(name, tmp_path):
    folder = copy_of(FAMILIES[name], tmp_path)
    checks.saved(FAMILIES[name])[1].thinker.save_pretrained(folder)
    checks.same_file(FAMILIES[name], folder)


def test_asr_as_qwen_publishes_it(tmp_path):
    folder = copy_of(FAMILIES["qwen3-asr"], tmp_path)
    checks.rename_tensors(folder, "model.multi_modal_projector.linear_", "model.audio_tower.proj")
    checks.rename_tensors(folder, "model.audio_tower", "thinker.audio_tower")
    checks.rename_tensors(folder, "model.language_model", "thinker.model")
    config = read_json(folder / "config.json")
    write_json(folder / "config.json", {"model_type": config.pop("model_type"), "thinker_config": config})
    checks.same_file(FAMILIES["qwen3-asr"], folder)


@pytest.mark.parametrize(
    ("name", "setting", "value", "words"),
    [
        ("gemma4-unified", "config:audio_config.rms_norm_eps", 1e-3, "rms_norm_eps of 1e-6"),
        ("gemma4-unified-audio", "preprocessor_config:audio_samples_per_token", 320, "of 640"),
        ("qwen2-5-omni", "config:thinker_config.audio_config.activation_function", "relu", "has relu"),
        ("qwen3-omni", "config:thinker_config.audio_config.n_window_infer", 400, "has 50 and 400"),
        ("qwen3-asr", "preprocessor_config:hop_length", 200, "hop_length of 160"),
    ],
)
def test_refuses_what_llama_cpp_would_compute_wrongly(name, setting, value, words, tmp_path):
    checks.refused(FAMILIES[name], tmp_path, setting, value, words)

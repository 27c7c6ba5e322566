"""Adapters that peft makes: merged, or as a GGUF adapter, they give the adapted model's logits."""

import json
import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import harness
import peft
import pytest
import tiny
import torch
import transformers
import vocabularies
from harness import (
    HERE,
    assert_identical,
    convert,
    folder_tensors,
    llama_cpp,
    llama_token_ids,
    load_whole,
    read_json,
    relative_error,
    tensorferry,
    write_json,
)
from safetensors.torch import load_file, save_file
from tiny import EXACT, GELU, SIZES, VISION_SIZES
from transformers.trainer_utils import align_special_tokens
from vocabularies import ROWS, Vocabulary

# peft has advice on most of the unusual settings that are tried here.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

TOKENS = tiny.token_ids(24)
TIED = {"tie_word_embeddings": True}
LINEAR = {"target_modules": "all-linear"}
GPT2 = {"vocab_size": ROWS, "n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 64}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
QWEN_EXPERTS = EXPERTS | {"moe_intermediate_size": 32, "head_dim": 16, "norm_topk_prob": True}
STACKS = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
GEMMA3 = {
    "text_config": SIZES | {"head_dim": 16, "sliding_window_pattern": 2},
    "vision_config": VISION_SIZES,
    "mm_tokens_per_image": 4,
}


@dataclass
class Case:
    lora: dict[str, Any]
    class_name: str = "LlamaForCausalLM"
    settings: dict[str, Any] = field(default_factory=lambda: SIZES)
    new_tokens: int = 0
    vocabulary: Vocabulary = vocabularies.llama3

    def load(self, folder: Path, **options: object) -> Any:
        return load_whole(getattr(transformers, self.class_name), folder, **options)

    def save(self, folder: Path) -> Any:
        """Saves `base` and `adapter` in `folder`, and gives the adapted model."""
        model = self.load(tiny.save(self.class_name, self.settings, folder / "base"))
        if self.new_tokens:
            model.resize_token_embeddings(ROWS + self.new_tokens, mean_resizing=False)
        return adapt(model, folder / "adapter", **self.lora)


def adapt(model: Any, folder: Path, **settings: Any) -> Any:
    torch.manual_seed(0)
    adapted = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "lora_alpha": 6} | settings))
    for name, parameter in adapted.named_parameters():
        if parameter.requires_grad or "lora_" in name:
            parameter.add_(0.1 * torch.randn(parameter.shape))
    adapted.save_pretrained(folder)
    return adapted.eval()


def logits(model: Any) -> torch.Tensor:
    return model(input_ids=torch.tensor([TOKENS])).logits[0]


def refusal(*args: object) -> str:
    return harness.refusal("convert", *args)


def on(*modules: str, **settings: Any) -> dict[str, Any]:
    return {"target_modules": list(modules), **settings}


PATTERNS = {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {r"0\..*_proj": 3, "q_proj": 20}}
MERGED = {
    "plain": Case(LINEAR),
    "rslora-patterns": Case(LINEAR | PATTERNS | {"use_rslora": True}),
    "dora": Case(LINEAR | {"use_dora": True}),
    "dora-embedding": Case(on("embed_tokens", "lm_head", use_dora=True)),
    "mica": Case(on("q_proj", init_lora_weights="mica")),
    "biases": Case(on("q_proj", lora_bias=True, bias="all"), "Qwen2ForCausalLM"),
    "tied-embedding": Case(on("embed_tokens"), settings=SIZES | TIED),
    "tied-head": Case(on("lm_head"), settings=SIZES | TIED),
    "tied-both": Case(on("embed_tokens", ensure_weight_tying=True), settings=SIZES | TIED),
    "tied-grown": Case(on("q_proj"), settings=SIZES | TIED, new_tokens=3),
    "tied-grown-copy": Case(
        on("q_proj", modules_to_save=["embed_tokens"]), settings=SIZES | TIED, new_tokens=3
    ),
    "tied-copies": Case(
        on("q_proj", modules_to_save=["embed_tokens"], ensure_weight_tying=True), settings=SIZES | TIED
    ),
    "tied-tokens": Case(on("q_proj", trainable_token_indices=TOKENS[:3]), settings=SIZES | TIED),
    "grown-tokens": Case(
        on("q_proj", trainable_token_indices={"embed_tokens": TOKENS[:2], "lm_head": [ROWS + 1]}),
        new_tokens=3,
    ),
    "tied-tokens-apart": Case(
        on("q_proj", trainable_token_indices={"embed_tokens": TOKENS[:2], "lm_head": TOKENS[2:4]}),
        settings=SIZES | TIED,
    ),
    "tied-tokens-of-head": Case(
        on("q_proj", trainable_token_indices={"lm_head": TOKENS[:2]}), settings=SIZES | TIED
    ),
    "gpt2-with-head": Case(on("c_attn", "c_proj", "lm_head"), "GPT2LMHeadModel", GPT2),
    "neox": Case(on("query_key_value", "lm_head"), "GPTNeoXForCausalLM"),
    "mixtral": Case(STACKS, "MixtralForCausalLM", SIZES | EXPERTS),
    "mixtral-linear": Case(LINEAR, "MixtralForCausalLM", SIZES | EXPERTS),
    "square-experts": Case(STACKS, "Qwen3MoeForCausalLM", SIZES | QWEN_EXPERTS),
    "gpt-oss": Case(STACKS, "GptOssForCausalLM", SIZES | EXPERTS | {"intermediate_size": 64, "head_dim": 16}),
    "gpt-oss-square": Case(
        on("q_proj", target_parameters=["experts.down_proj"]),
        "GptOssForCausalLM",
        SIZES | EXPERTS | {"intermediate_size": 64, "head_dim": 16},
    ),
    "bigcode": Case(on("c_attn", "c_proj"), "GPTBigCodeForCausalLM", GPT2),
    "multimodal": Case(on("q_proj", "fc1", "lm_head"), "Gemma3ForConditionalGeneration", GEMMA3),
}


@pytest.mark.parametrize("name", MERGED)
def test_the_merge_gives_the_adapted_models_logits(name: str, tmp_path: Path) -> None:
    case = MERGED[name]
    expected = logits(case.save(tmp_path))
    merged = convert(tmp_path / "base", tmp_path / "merged", "--lora", tmp_path / "adapter")
    assert relative_error(logits(case.load(merged)).numpy(), expected) < EXACT
    assert relative_error(logits(case.load(tmp_path / "base"))[:, :ROWS].numpy(), expected[:, :ROWS]) > 0.05


@pytest.mark.parametrize(
    ("base_class", "settings", "head", "task"),
    [
        ("LlamaForCausalLM", SIZES, "ForSequenceClassification", "SEQ_CLS"),
        ("LlamaForCausalLM", SIZES | TIED, "ForTokenClassification", "TOKEN_CLS"),
        ("Gemma3ForCausalLM", GEMMA3["text_config"], "ForSequenceClassification", "SEQ_CLS"),
        ("BertModel", SIZES, "ForSequenceClassification", "SEQ_CLS"),
        ("RobertaForMaskedLM", SIZES, "ForSequenceClassification", "SEQ_CLS"),
    ],
)
def test_a_classifier_loads_as_its_config_says(
    base_class: str, settings: dict[str, Any], head: str, task: str, tmp_path: Path
) -> None:
    base = tiny.save(base_class, settings, tmp_path / "base")
    model = getattr(transformers, f"AutoModel{head}").from_pretrained(base, num_labels=3)
    expected = logits(adapt(model, tmp_path / "adapter", task_type=task))
    merged = convert(base, tmp_path / "merged", "--lora", tmp_path / "adapter")
    assert read_json(merged / "config.json")["architectures"] == [type(model).__name__]
    assert relative_error(logits(load_whole(type(model), merged)).numpy(), expected) < EXACT


def test_adalora_is_merged_after_it_has_pruned(tmp_path: Path) -> None:
    base = tiny.save("LlamaForCausalLM", SIZES, tmp_path / "base")
    torch.manual_seed(0)
    config = peft.AdaLoraConfig(init_r=4, target_r=1, lora_alpha=40, total_step=4, tfinal=1, **LINEAR)
    adapted = peft.get_peft_model(Case({}).load(base), config)
    for name, parameter in adapted.named_parameters():
        if "lora_" in name:
            parameter.add_(0.1 * torch.randn(parameter.shape))
    for step in range(4):
        with torch.enable_grad():
            logits(adapted).square().mean().backward()
        adapted.base_model.update_and_allocate(step)
    adapted.save_pretrained(tmp_path / "adapter")
    ranks = {len(value) for name, value in folder_tensors(tmp_path / "adapter").items() if "lora_E" in name}
    assert 0 in ranks and len(ranks) > 2

    merged = convert(base, tmp_path / "merged", "--lora", tmp_path / "adapter")
    assert relative_error(logits(Case({}).load(merged)).numpy(), logits(adapted.eval())) < EXACT


@pytest.mark.parametrize("name", ["dora", "tied-embedding", "tied-copies", "tied-tokens", "mixtral", "pissa"])
def test_the_state_of_a_wrapped_model_becomes_the_merged_model(name: str, tmp_path: Path) -> None:
    case, folder = (MERGED | {"pissa": Case(on("q_proj", init_lora_weights="pissa"))})[name], tmp_path / "run"
    adapted = case.save(tmp_path)
    adapted.config.save_pretrained(folder)
    torch.save(adapted.state_dict(), folder / "pytorch_model.bin")
    assert "alpha is unknown" in refusal(folder, f"{tmp_path}/merged/")
    adapted.peft_config["default"].save_pretrained(folder)
    merged = convert(folder, tmp_path / "merged")
    assert relative_error(logits(case.load(merged)).numpy(), logits(adapted)) < EXACT


def test_a_base_keeps_its_own_head_though_its_config_says_tied(tmp_path: Path) -> None:
    base = tiny.save("LlamaForCausalLM", SIZES, tmp_path / "base")
    write_json(base / "config.json", read_json(base / "config.json") | TIED)
    model = transformers.LlamaForCausalLM.from_pretrained(base)
    expected = logits(adapt(model, tmp_path / "adapter", **on("embed_tokens")))
    merged = convert(base, tmp_path / "merged", "--lora", tmp_path / "adapter")
    assert relative_error(logits(Case({}).load(merged)).numpy(), expected) < EXACT


def test_what_is_known_of_experts_is_what_transformers_declares() -> None:
    known = tomllib.loads((HERE / "../../crates/steps/src/adapter/known.toml").read_text())["types"]
    listed = {name.removesuffix("_text") for name, facts in known.items() if "experts_inputs_first" in facts}
    sources = Path(transformers.__file__).parent.glob("models/*/modeling_*.py")
    assert listed == {file.parent.name for file in sources if "is_transposed=True" in file.read_text()}


def test_convolutions_and_torchs_attention_merge_as_in_peft(tmp_path: Path) -> None:
    layers = {
        "line": torch.nn.Conv1d(3, 5, 2),
        "plane": torch.nn.Conv2d(3, 5, (2, 3)),
        "volume": torch.nn.Conv3d(3, 5, 2),
    }
    for name, more, use_dora in [
        ("dora", {}, True),
        ("plain", {"attn": torch.nn.MultiheadAttention(8, 2)}, False),
    ]:
        model, base = torch.nn.ModuleDict(layers | more), tmp_path / f"{name}.safetensors"
        save_file(model.state_dict(), base)
        adapted = adapt(model, tmp_path / name, **on(*model, use_dora=use_dora))
        merged = convert(base, tmp_path / f"{name}-merged.safetensors", "--lora", tmp_path / name)
        torch.testing.assert_close(load_file(merged), dict(adapted.merge_and_unload().state_dict()))


def test_a_weighed_merge_is_rounded_once(tmp_path: Path) -> None:
    Case(LINEAR).save(tmp_path)
    base = convert(tmp_path / "base", tmp_path / "bf16", "--dtype", "bf16")
    lora = ("--lora", tmp_path / "adapter", "--lora-scale", "0.5")
    exact = folder_tensors(convert(base, tmp_path / "exact", *lora, "--dtype", "f32"))
    for dtype, options in [(torch.bfloat16, ()), (torch.float16, ("--dtype", "f16"))]:
        rounded = folder_tensors(convert(base, tmp_path / f"to-{len(options)}", *lora, *options))
        assert_identical(rounded, {name: tensor.to(dtype) for name, tensor in exact.items()})

    adapted = peft.PeftModel.from_pretrained(Case({}).load(base, dtype=torch.float32), tmp_path / "adapter")
    with peft.helpers.rescale_adapter_scale(adapted, 0.5):
        assert relative_error(logits(Case({}).load(tmp_path / "exact")).numpy(), logits(adapted)) < EXACT


def test_the_adapters_tokenizer_reaches_the_gguf(tmp_path: Path) -> None:
    Case(on("q_proj"), new_tokens=3).save(tmp_path)
    vocabularies.llama3(tmp_path / "base")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "base")
    tokenizer.add_tokens(["<tool>"], special_tokens=True)
    tokenizer.save_pretrained(tmp_path / "adapter")
    merged = convert(tmp_path / "base", tmp_path / "merged.gguf", "--lora", tmp_path / "adapter")
    assert llama_token_ids(merged, ["a<tool>"])[0][-1] == tokenizer.convert_tokens_to_ids("<tool>")


def test_the_stop_tokens_and_templates_are_those_of_the_training(tmp_path: Path) -> None:
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    model = Case(on("q_proj"), new_tokens=3).save(tmp_path).get_base_model()
    vocabularies.llama3(base)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.chat_template = {"default": "old", "rag": "old"}
    tokenizer.save_pretrained(base)
    tokenizer.add_special_tokens({"eos_token": "<turn>", "pad_token": "<blank>"})
    tokenizer.chat_template = {"default": "new", "tool_use": "new tools"}
    tokenizer.save_pretrained(adapter)
    align_special_tokens(model, tokenizer)

    merged = convert(base, tmp_path / "merged", "--lora", adapter)
    assert transformers.AutoTokenizer.from_pretrained(merged).chat_template == tokenizer.chat_template
    loaded = Case({}).load(merged)
    for key in ["eos_token_id", "bos_token_id", "pad_token_id"]:
        assert getattr(loaded.config, key) == getattr(model.config, key)
        assert getattr(loaded.generation_config, key) == getattr(model.generation_config, key)


@pytest.mark.parametrize(
    "name", ["dora", "biases", "tied-embedding", "tied-head", "tied-grown", "tied-tokens"]
)
def test_what_cannot_follow_a_recipe_is_merged_into_a_gguf(name: str, tmp_path: Path) -> None:
    expected = logits(MERGED[name].save(tmp_path))
    vocabularies.llama3(tmp_path / "base")
    base = convert(tmp_path / "base", tmp_path / "base.gguf")
    merged = convert(base, tmp_path / "merged.gguf", "--lora", tmp_path / "adapter")
    assert relative_error(llama_cpp(merged, logits=TOKENS)["logits"], expected) < EXACT


AS_GGUF = {
    "llama": Case(on("q_proj", "k_proj", "down_proj", "embed_tokens", "lm_head")),
    "rslora-patterns": MERGED["rslora-patterns"],
    "fused": Case(
        LINEAR, "Phi3ForCausalLM", SIZES | {"pad_token_id": 0, "eos_token_id": 3}, 0, vocabularies.phi3
    ),
    "transposed": Case(on("c_attn", "c_proj"), "GPT2LMHeadModel", GPT2, 0, vocabularies.gpt2),
    "experts": Case(STACKS, "Qwen3MoeForCausalLM", SIZES | QWEN_EXPERTS, 0, vocabularies.qwen),
    "mixtral": MERGED["mixtral"],
}


@pytest.mark.parametrize("name", AS_GGUF)
def test_llama_cpp_with_the_gguf_adapter_gives_the_adapted_models_logits(
    name: str, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    case, base = AS_GGUF[name], tmp_path / "base"
    expected = logits(case.save(tmp_path))
    case.vocabulary(base)
    adapter = convert(tmp_path / "adapter", tmp_path / "adapter.gguf", "--base", base, "--dtype", "f32")
    file, tolerance = convert(base, tmp_path / "base.gguf"), GELU if "GPT2" in case.class_name else EXACT
    merged = convert(file, tmp_path / "merged.gguf", "--lora", adapter)
    assert relative_error(llama_cpp(merged, logits=TOKENS)["logits"], expected) < tolerance
    monkeypatch.setenv("LORA", str(adapter))
    assert relative_error(llama_cpp(file, logits=TOKENS)["logits"], expected) < tolerance


REFUSED = {
    "use_dora": MERGED["dora"],
    "tied": MERGED["tied-embedding"],
    "embed_tokens": MERGED["tied-grown"],
    "lora_bias": MERGED["biases"],
    "position_embd": Case(on("wpe"), "GPT2LMHeadModel", GPT2),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_llama_cpp_cannot_apply_is_refused(cause: str, tmp_path: Path) -> None:
    REFUSED[cause].save(tmp_path)
    vocabularies.llama3(tmp_path / "base")
    assert cause in refusal(tmp_path / "adapter", tmp_path / "adapter.gguf", "--base", tmp_path / "base")


def test_a_change_to_the_vision_tower_is_left_out_only_if_that_is_allowed(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    base, adapter = tmp_path / "base", tmp_path / "adapter.gguf"
    expected = logits(Case(on("q_proj", "fc1"), "Gemma3ForConditionalGeneration", GEMMA3).save(tmp_path))
    vocabularies.llama3(base)
    command = (tmp_path / "adapter", adapter, "--base", base)
    assert "vision_tower" in refusal(*command)
    report = json.loads(tensorferry("convert", *command, "--allow-incomplete", "--json"))
    assert report["dropped"] and all("vision" in name for name in report["dropped"])
    assert "warning" in [notice["kind"] for notice in report["notices"]]
    monkeypatch.setenv("LORA", str(adapter))
    answer = llama_cpp(convert(base, tmp_path / "base.gguf"), logits=TOKENS)
    assert relative_error(answer["logits"], expected) < GELU


def test_the_mean_is_torchs(tmp_path: Path) -> None:
    states = [torch.nn.BatchNorm1d(5).state_dict() | {"weight": torch.randn(5)} for _ in range(3)]
    states[1]["num_batches_tracked"] = torch.tensor(9)
    for index, state in enumerate(states):
        torch.save(state, tmp_path / f"{index}.pt")
    first, output = tmp_path / "0.pt", tmp_path / "mean.safetensors"
    others = ("--average", tmp_path / "1.pt", "--average", tmp_path / "2.pt")
    assert "num_batches_tracked" in refusal(first, output, *others)
    mean = load_file(convert(first, output, *others, "--exclude", "num_batches_tracked"))
    torch.testing.assert_close(mean["weight"], torch.stack([state["weight"] for state in states]).mean(0))

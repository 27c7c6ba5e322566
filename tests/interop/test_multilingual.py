"""Multilingual encoders: mT5, UMT5, jina-embeddings-v3 and EmbeddingGemma 2."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest
import torch
import transformers
import vocabularies
from architectures import EMBEDDINGS, Architecture, Outputs, quantised
from harness import llama_cpp, load_whole
from test_dense import FULL, SLIDING, rope
from test_embedders import UNGROUPED, embedder
from test_encoders import T5
from tiny import GELU

ANSWER = [0, 9, 30, 12]
TRANSLATION = Outputs(
    lambda file, tokens: llama_cpp(file, encoder_tokens=tokens, logits=ANSWER)["logits"],
    lambda model, tokens: model(torch.tensor([tokens]), decoder_input_ids=torch.tensor([ANSWER])).logits[0],
)
GEMMA = {"num_hidden_layers": 3, "layer_types": [SLIDING, SLIDING, FULL], "sliding_window": 6, "head_dim": 16}


@dataclass
class WithoutPooler(Architecture):
    def load(self, back: Path) -> Any:
        return load_whole(transformers.AutoModel, back, add_pooling_layer=False)


def t5(class_name: str, outputs: Outputs) -> Architecture:
    wide = {"d_model": 256, "d_ff": 256} if outputs is EMBEDDINGS else None
    return Architecture(class_name, {}, GELU, T5, wide, vocabularies.t5, class_name, outputs)


TABLE = {
    "embeddinggemma2": embedder(
        "EmbeddingGemma2TextModel",
        GEMMA | {"global_head_dim": 32, "hidden_size_per_layer_input": 24, "embedding_dim": 80},
        tolerance=GELU,
        vocabulary=vocabularies.gemma,
        spellings=["v5", "sparse"],
    ),
    "jina-embeddings-v3": WithoutPooler(
        "jina_embeddings_v3",
        rope(),
        GELU,
        UNGROUPED,
        vocabulary=vocabularies.wordpiece,
        class_name="JinaEmbeddingsV3Model",
        outputs=EMBEDDINGS,
    ),
    "mt5": t5("MT5ForConditionalGeneration", TRANSLATION),
    "umt5": t5("UMT5ForConditionalGeneration", TRANSLATION),
    "umt5-encoder": t5("UMT5EncoderModel", EMBEDDINGS),
}


@pytest.mark.parametrize("name", TABLE)
def test_architecture(name: str, tmp_path: Path) -> None:
    TABLE[name].check(tmp_path)


@pytest.mark.parametrize("name", quantised(TABLE))
def test_quantised(name: str, tmp_path: Path) -> None:
    TABLE[name].check_quantised(tmp_path)

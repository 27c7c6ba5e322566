"""Writes the samples with torch and transformers: `python make.py`. Their weights are random."""

from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

HERE = Path(__file__).parent


def training_checkpoint() -> None:
    def block() -> torch.nn.Module:
        return torch.nn.ModuleDict({"qkv": torch.nn.Linear(8, 24), "norm": torch.nn.LayerNorm(8)})

    blocks = torch.nn.ModuleList(block() for _ in range(4))
    net = torch.nn.ModuleDict({"blocks": blocks, "head": torch.nn.Linear(8, 2)})
    model = torch.nn.ModuleDict({"module": net})
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    optimizer.step()
    state = {"epoch": 12, "state_dict": model.state_dict(), "optimizer": optimizer.state_dict()}
    torch.save(state, HERE / "checkpoint.pt")


def tiny_llama() -> None:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=272, special_tokens=["<s>", "</s>"], initial_alphabet=alphabet)
    tokenizer.train_from_iterator(["the ferry carries the tensors over the river"], trainer)
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>")
    wrapped.save_pretrained(HERE / "tiny-llama")
    config = LlamaConfig(
        vocab_size=272,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        bos_token_id=0,
        eos_token_id=1,
        tie_word_embeddings=True,
    )
    model = LlamaForCausalLM(config)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.to(torch.bfloat16).save_pretrained(HERE / "tiny-llama")


if __name__ == "__main__":
    torch.manual_seed(0)
    training_checkpoint()
    tiny_llama()

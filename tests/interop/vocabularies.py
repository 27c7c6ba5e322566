"""Small tokenizers of each kind, trained by the real libraries.

Each function writes a tokenizer's files into a folder, and returns what gives the right ids for a text.
"""

import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

import sentencepiece
import transformers
from harness import TEXTS, write_json
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

Encode = Callable[[str], list[int]]
Vocabulary = Callable[[Path], Encode]

# The embeddings have more rows than any of these has tokens, as in many real models.
ROWS = 512
PIECES = 480
CHAT_TEMPLATE = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
# The last texts are left out, so that some characters are unknown.
CORPUS = TEXTS[:8] * 4
WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS|"
    r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def save(tokenizer: Tokenizer, folder: Path, **config: object) -> Encode:
    tokenizer.save(str(folder / "tokenizer.json"))
    write_json(folder / "tokenizer_config.json", {"chat_template": CHAT_TEMPLATE, **config})
    return lambda text: list(tokenizer.encode(text).ids)


def byte_level(specials: list[str], digits: str | None) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    split = [pre_tokenizers.Split(Regex(WORDS.replace("DIGITS", digits)), "isolated")] if digits else []
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not digits)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*split, to_bytes]) if split else to_bytes
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer: Any = trainers.BpeTrainer
    tokenizer.train_from_iterator(
        CORPUS, trainer(vocab_size=PIECES, initial_alphabet=alphabet, show_progress=False)
    )
    tokenizer.add_special_tokens(specials)
    return tokenizer


def gpt2(folder: Path) -> Encode:
    end = "<|endoftext|>"
    return save(
        byte_level([end], None), folder, tokenizer_class="GPT2Tokenizer", bos_token=end, eos_token=end
    )


def llama3(folder: Path) -> Encode:
    bos, eos = "<|begin_of_text|>", "<|end_of_text|>"
    tokenizer = byte_level([bos, eos], r"\p{N}{1,3}")
    tokenizer.model.ignore_merges = True
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{bos} $A", special_tokens=[(bos, tokenizer.token_to_id(bos))]
    )
    return save(tokenizer, folder, tokenizer_class="PreTrainedTokenizerFast", bos_token=bos, eos_token=eos)


def qwen(folder: Path) -> Encode:
    tokenizer = byte_level(["<|endoftext|>", "<|im_start|>", "<|im_end|>"], r"\p{N}")
    tokenizer.normalizer = normalizers.NFC()
    return save(tokenizer, folder, tokenizer_class="Qwen2Tokenizer", eos_token="<|im_end|>")


def wordpiece(folder: Path) -> Encode:
    specials = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    blank = transformers.BertTokenizer({token: index for index, token in enumerate(specials)})
    trained = blank.train_new_from_iterator(CORPUS, PIECES, show_progress=False)
    trained.save_pretrained(folder)
    return lambda text: list(trained.backend_tokenizer.encode(text).ids)


def train_sentencepiece(**options: object) -> bytes:
    """An option with several values must be a list: the trainer takes a tuple for one text."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        vocab_size=PIECES,
        hard_vocab_limit=False,
        minloglevel=2,
        **options,
    )
    return model.getvalue()


def sentencepiece_bpe(folder: Path, config: dict[str, object], **options: object) -> Encode:
    model = train_sentencepiece(
        model_type="bpe",
        byte_fallback=True,
        split_digits=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        **options,
    )
    (folder / "tokenizer.model").write_bytes(model)
    config = {"unk_token": "<unk>", "add_bos_token": True, "chat_template": CHAT_TEMPLATE, **config}
    write_json(folder / "tokenizer_config.json", config)
    processor = sentencepiece.SentencePieceProcessor(model_proto=model)
    return lambda text: list(processor.encode(text, add_bos=True))


def llama2(folder: Path) -> Encode:
    config: dict[str, object] = {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "eos_token": "</s>"}
    return sentencepiece_bpe(folder, config)


def phi3(folder: Path) -> Encode:
    end = "<|endoftext|>"
    config: dict[str, object] = {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "eos_token": end}
    return sentencepiece_bpe(folder, config, control_symbols=end)


def gemma(folder: Path) -> Encode:
    specials = {"pad": 0, "eos": 1, "bos": 2, "unk": 3}
    return sentencepiece_bpe(
        folder,
        {"tokenizer_class": "GemmaTokenizer", **{f"{name}_token": f"<{name}>" for name in specials}},
        add_dummy_prefix=False,
        user_defined_symbols=["<mask>", "<start_of_turn>", "<end_of_turn>", "\n", "\n\n", "▁▁"],
        **{f"{name}_id": index for name, index in specials.items()},
        **{f"{name}_piece": f"<{name}>" for name in specials},
    )


def t5(folder: Path) -> Encode:
    model = train_sentencepiece(model_type="unigram", pad_id=0, eos_id=1, unk_id=2, bos_id=-1)
    (folder / "spiece.model").write_bytes(model)
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "T5Tokenizer", "extra_ids": 0})
    processor = sentencepiece.SentencePieceProcessor(model_proto=model)
    return lambda text: list(processor.encode(text, add_eos=True))

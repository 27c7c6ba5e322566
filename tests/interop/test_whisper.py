"""whisper.cpp transcribes with our files, which hold what those of its own tools do."""

import base64
import hashlib
import re
import shutil
import struct
import sys
from pathlib import Path

import gguf
import harness
import numpy as np
import pytest
import tiny
import torch
import transformers
from architectures import flaw, refusal
from harness import convert, read_json, run, tensorferry, write_json
from safetensors.torch import load_file, save_file

PROGRAMS = Path(sys.prefix).parent / "whisper" / "bin"
SENTENCE = "the children walked to the river and came back in the evening"
# The `digest` of what whisper.cpp's convert-h5-to-ggml.py makes of each model. No package has that script.
OF_THE_CONVERTER = {
    "tiny": "71f77a199c588c2ac528ba96a861c860f30823fa6cb2b3ea6c2cfb2aecf0af59",
    "small": "a2a1235078f0427bc3f7803bb1ea40255134b363e062eeacc87b5d7eee71d46a",
}
# The SHA-256 of the arrays in the mel_filters.npz of OpenAI's package.
FILTERS = {
    80: "4f2701b1d287d74a0dc9871026e9519d98cb76426615f2539b0d151a0ae4ec2e",
    128: "2a5f9822897750e047c85dea37cc268d3be0ecfd23c28a5f10da129d99d05afe",
}


class File:
    """whisper.cpp's format, read without tensorferry."""

    def __init__(self, path):
        self.data, self.at = memoryview(path.read_bytes()), 0
        self.header = self.numbers(12)
        self.filters = self.take(4 * int(np.prod(self.numbers(2))))
        self.tokens = [bytes(self.take(*self.numbers(1))) for _ in range(*self.numbers(1))]
        self.tensors = {}
        while self.at < len(self.data):
            rank, length, kind = self.numbers(3)
            shape, name = self.numbers(rank), bytes(self.take(length)).decode()
            block, size = gguf.GGML_QUANT_SIZES[kind]
            content = self.take(int(np.prod(shape)) // block * size)
            self.tensors[name] = (kind, shape, hashlib.sha256(content).hexdigest())

    def take(self, size):
        self.at += size
        return self.data[self.at - size : self.at]

    def numbers(self, count):
        return struct.unpack(f"<{count}i", self.take(4 * count))

    def digest(self):
        """Of everything but the tensors' order."""
        content = (self.header, bytes(self.filters), self.tokens, sorted(self.tensors.items()))
        return hashlib.sha256(repr(content).encode()).hexdigest()


def download(size):
    return harness.download(f"openai/whisper-{size}", "model.safetensors", "*.json")


@pytest.fixture(scope="module")
def speech(tmp_path_factory):
    path = tmp_path_factory.mktemp("speech") / "speech.wav"
    run(PROGRAMS / "flite", "-voice", "rms", "-t", SENTENCE, "-o", path)
    return path


def transcribe(model, speech):
    """Hears only the first seconds of its window, because conda-forge's build has no vector instructions."""
    options = ("--audio-ctx", 384, "--no-timestamps", "--no-fallback", "--beam-size", 1, "--threads", 1)
    text = run(PROGRAMS / "whisper-cli", "--model", model, "--file", speech, *options)
    return " ".join(re.findall(r"\w+", text.lower()))


def to_ggml(source, target, *options):
    return convert(source, target, "--to", "ggml", *options)


@pytest.mark.parametrize("size", ["tiny", pytest.param("small", marks=pytest.mark.extra)])
def test_the_files_are_those_of_whisper_cpps_tools_and_transcribe(size, speech, tmp_path):
    ours = to_ggml(download(size), tmp_path / "ours", "--dtype", "f16,q8_0,q5_0,q5_1")
    (f16,) = ours.glob("*-F16.bin")
    assert File(f16).digest() == OF_THE_CONVERTER[size]
    for kind in "q8_0", "q5_0", "q5_1":
        (quantised,) = ours.glob(f"*-{kind.upper()}.bin")
        run(PROGRAMS / "whisper-quantize", f16, tmp_path / "theirs.bin", kind)
        assert quantised.read_bytes() == (tmp_path / "theirs.bin").read_bytes(), kind
    assert transcribe(f16, speech).startswith(SENTENCE)
    assert transcribe(quantised, speech).startswith(SENTENCE)

    again = to_ggml(f16, tmp_path / "again.bin", "--dtype", "q5_1")
    assert again.read_bytes() == quantised.read_bytes()
    assert "whisper.n_mels" in tensorferry("inspect", quantised)
    tensorferry("diff", f16, to_ggml(f16, tmp_path / "copy.bin"))


def test_openais_checkpoint_gives_the_same_model(tmp_path):
    expected = to_ggml(download("tiny"), tmp_path / "expected.bin")
    # whisper.cpp's names are OpenAI's.
    weights = load_file(convert(expected, tmp_path / "w.safetensors", "--exclude", "mel_filters"))
    weights = {name: value.squeeze().half() for name, value in weights.items()}
    dims = {"n_mels": 80, "n_vocab": 51865, "n_audio_ctx": 1500, "n_text_ctx": 448}
    for tower in "audio", "text":
        dims |= {f"n_{tower}_state": 384, f"n_{tower}_head": 6, f"n_{tower}_layer": 4}
    torch.save({"dims": dims, "model_state_dict": weights}, tmp_path / "tiny.pt")
    with pytest.raises(AssertionError, match="--with tokenizer="):
        to_ggml(tmp_path / "tiny.pt", tmp_path / "out.bin")

    theirs, vocabulary = File(expected), download("tiny") / "vocab.json"
    ours = to_ggml(tmp_path / "tiny.pt", tmp_path / "out.bin", "--with", f"tokenizer={vocabulary}")
    assert File(ours).digest() == theirs.digest()

    tokens = theirs.tokens[:-1]
    lines = [f"{base64.b64encode(token).decode() or '='} {rank}\n" for rank, token in enumerate(tokens)]
    (tmp_path / "multilingual.tiktoken").write_text("".join(lines))
    assert File(to_ggml(tmp_path / "tiny.pt", tmp_path / "beside.bin")).tokens == tokens


@pytest.mark.parametrize(
    ("vocab_size", "mels", "decoder_layers"),
    [(51866, 128, 2), (51864, 80, 2), (51866, 128, 1)],
    ids=["large-v3", "english", "distilled"],
)
def test_each_kind_of_model_runs(vocab_size, mels, decoder_layers, speech, tmp_path):
    settings = {"vocab_size": vocab_size, "num_mel_bins": mels, "d_model": 64}
    settings |= {"encoder_layers": 2, "decoder_layers": decoder_layers}
    for tower in "encoder", "decoder":
        settings |= {f"{tower}_attention_heads": 1, f"{tower}_ffn_dim": 256}
    folder = tiny.save("WhisperForConditionalGeneration", settings, tmp_path / "model")
    if vocab_size == 51864:
        # GPT-2's vocabulary is one token shorter.
        texts = [text for text in read_json(download("tiny") / "vocab.json") if text]
        write_json(folder / "vocab.json", {text: id for id, text in enumerate(texts)})
    else:
        transformers.AutoTokenizer.from_pretrained(download("tiny")).save_pretrained(folder)

    out = to_ggml(folder, tmp_path / "out.bin", "--dtype", "q8_0")
    file = File(out)
    assert file.header[1:] == (vocab_size, 1500, 64, 1, 2, 448, 64, 1, decoder_layers, mels, 2007)
    assert hashlib.sha256(file.filters).hexdigest() == FILTERS[mels]
    assert file.tokens[-1] == b"<|endoftext|>"
    # The words are noise, but it fails if a tensor is missing or has another shape or type.
    assert transcribe(out, speech)


@pytest.fixture(scope="module")
def small_model(tmp_path_factory):
    settings = {"d_model": 64, "encoder_layers": 1, "decoder_layers": 1}
    for tower in "encoder", "decoder":
        settings |= {f"{tower}_attention_heads": 1, f"{tower}_ffn_dim": 256}
    folder = tiny.save("WhisperForConditionalGeneration", settings, tmp_path_factory.mktemp("whisper"))
    shutil.copy(download("tiny") / "vocab.json", folder)
    return folder


def test_whisper_cpps_name_for_a_file_is_enough(small_model, tmp_path):
    named = convert(small_model, tmp_path / "ggml-tiny.bin")
    assert named.read_bytes() == to_ggml(small_model, tmp_path / "out.bin").read_bytes()


def test_f32_is_refused_since_whisper_cpp_aborts_on_it(small_model, speech, tmp_path):
    file = tmp_path / "ggml-f32.bin"
    assert "aborts" in flaw(small_model, file, "--dtype", "f32")
    with pytest.raises(AssertionError, match="GGML_ASSERT"):
        transcribe(file, speech)


@pytest.mark.parametrize("option", [("--tensor-type", "*.mlp.0.weight=q8_0"), ("--target-size", "6MB")])
def test_a_mix_of_types_is_refused(option, small_model, tmp_path):
    assert option[0] in refusal(small_model, tmp_path / "ggml-mixed.bin", *option)


def test_a_head_must_be_a_copy_of_the_embeddings(small_model, tmp_path):
    folder = shutil.copytree(small_model, tmp_path / "model")
    tensors = load_file(small_model / "model.safetensors")
    head = tensors["model.decoder.embed_tokens.weight"].clone()
    save_file(tensors | {"proj_out.weight": head}, folder / "model.safetensors")
    convert(folder, tmp_path / "ggml-copy.bin")
    head[-1, -1] += 1
    save_file(tensors | {"proj_out.weight": head}, folder / "model.safetensors")
    assert "head of its own" in refusal(folder, tmp_path / "ggml-trained.bin")

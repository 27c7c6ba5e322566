"""Ollama, given our folder, makes the prompt that transformers does."""

import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest
import tiny
import transformers
import vocabularies
from harness import convert, read_json, refusal, run, write_json
from projector_checks import copy_of
from test_projectors import FAMILIES

OLLAMA = Path(sys.prefix).with_name("ollama") / "bin/ollama"

CHATML = (
    "{% if messages[0].role != 'system' %}<|im_start|>system\nYou are \"Qwen\".<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CUSTOM = (
    "{{ bos_token }}{% for m in messages %}"
    "{{ {'system': '', 'user': '### Frage:\n', 'assistant': '### Antwort – '}[m.role] }}"
    "{{ m.content | trim }}{{ eos_token if m.role == 'assistant' else '\n\n' }}{% endfor %}"
    "{{ '### Antwort – ' if add_generation_prompt }}"
)
DATED = "{{ bos_token }}Today is {{ strftime_now('%d %b %Y') }}.\n" + CUSTOM.removeprefix("{{ bos_token }}")
MOVES_SYSTEM = (
    "{{ bos_token }}{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[INST]"
    "{{ messages[0].content + '\n\n' if loop.last and messages[0].role == 'system' }}{{ m.content }}[/INST]"
    "{% else %}{{ m.content + eos_token }}{% endif %}{% endfor %}"
)
HOSTILE = '{{ \'"""\nSYSTEM no {{ .Tools }} \\\\\' }}' + CHATML
TEMPLATES = {
    "default-system": (CHATML, vocabularies.qwen),
    "custom": (CUSTOM, vocabularies.llama3),
    "dated": (DATED, vocabularies.llama3),
    "moves-system": (MOVES_SYSTEM, vocabularies.llama3),
    "quotes-and-braces": (HOSTILE, vocabularies.qwen),
}
USER, SYSTEM, REPLY = ("user", " Hello, world!\n"), ("system", "Be brief."), ("assistant", "The lazy dog. ")
CHATS = [[USER], [SYSTEM, USER], [USER, REPLY, USER], [SYSTEM, USER, REPLY, USER]]


@dataclass
class Server:
    env: dict[str, str]

    def ask(self, path: str, **body: object) -> Any:
        url = f"http://{self.env['OLLAMA_HOST']}/api/{path}"
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(url, json.dumps(body).encode() if body else None, timeout=120) as answer:
            return json.load(answer)

    def create(self, name: str, folder: Path) -> None:
        run(OLLAMA, "create", name, "-f", folder / "Modelfile", env=self.env)


@pytest.fixture(scope="module")
def server(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Server]:
    home = tmp_path_factory.mktemp("ollama")
    with socket.create_server(("127.0.0.1", 0)) as free:
        host = f"127.0.0.1:{free.getsockname()[1]}"
    env = {"HOME": str(home), "OLLAMA_MODELS": str(home), "OLLAMA_HOST": host, "OLLAMA_NO_CLOUD": "1"}
    with (home / "log").open("w") as log:
        process = subprocess.Popen([OLLAMA, "serve"], env=os.environ | env, stdout=log, stderr=log)
    try:
        while "Listening on" not in (home / "log").read_text():
            assert process.poll() is None, (home / "log").read_text()
            time.sleep(0.1)
        yield Server(env)
    finally:
        process.terminate()
        process.wait()


def save(folder: Path, template: str, vocabulary: vocabularies.Vocabulary) -> Path:
    tiny.save("LlamaForCausalLM", tiny.SIZES | {"bos_token_id": None, "eos_token_id": None}, folder)
    vocabulary(folder)
    settings = folder / "tokenizer_config.json"
    write_json(settings, read_json(settings) | {"chat_template": template})
    return folder


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_prompt_is_transformers(name: str, server: Server, tmp_path: Path) -> None:
    folder = save(tmp_path / "model", *TEMPLATES[name])
    server.create(name, convert(folder, tmp_path / "out", "--to", "ollama", "--dtype", "q8_0"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    for chat in CHATS:
        messages = [{"role": role, "content": content} for role, content in chat]
        prompt = str(tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True))
        options = {"num_predict": 1, "num_thread": 1}
        request = {"model": name, "messages": messages, "stream": False, "options": options}
        rendered = server.ask("chat", _debug_render_only=True, **request)["_debug_info"]["rendered_template"]
        # Ollama adds the first token itself.
        assert rendered == prompt.removeprefix(tokenizer.bos_token or "")
        ids = tokenizer.encode(prompt, add_special_tokens=False)
        assert server.ask("chat", **request)["prompt_eval_count"] == len(ids)
    shown = server.ask("show", model=name)
    assert tokenizer.eos_token in shown["parameters"] and "system" not in shown


def test_the_projector_comes_too(server: Server, tmp_path: Path) -> None:
    folder = convert(copy_of(FAMILIES["gemma3"], tmp_path), tmp_path / "out", "--to", "ollama")
    server.create("seeing", folder)
    assert "vision" in server.ask("show", model="seeing")["capabilities"]


def test_a_template_that_ollama_cannot_follow_is_refused(tmp_path: Path) -> None:
    folder = save(tmp_path / "model", CHATML.replace("m.role", "loop.index"), vocabularies.qwen)
    assert "--allow-inexact" in refusal("convert", folder, f"{tmp_path}/out/", "--to", "ollama")

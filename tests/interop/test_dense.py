"""Decoders without experts."""

from pathlib import Path

import pytest
from architectures import Architecture, quantised

DENSE = {
    "llama": Architecture("llama"),
    "qwen3": Architecture("qwen3"),
}


@pytest.mark.parametrize("name", DENSE)
def test_architecture(name: str, tmp_path: Path) -> None:
    DENSE[name].check(tmp_path)


@pytest.mark.parametrize("name", quantised(DENSE))
def test_quantised(name: str, tmp_path: Path) -> None:
    DENSE[name].check_quantised(tmp_path)

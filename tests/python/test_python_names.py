"""Models by the names that the command takes, from a hub on loopback."""

import os
import sys
from pathlib import Path

import libquern
import numpy as np
import pytest
from mock_hub import MockHub

from synthetic.tiny import TOKENS, converted_path

TINY = converted_path("gguf-granite-q8_0")


@pytest.fixture
def hub(monkeypatch, shared_library, tmp_path):
    hub = MockHub()
    hub.repositories["google/gemma-4-E2B-it-qat-q4_0-gguf"] = {"m-q4_0.gguf": TINY.read_bytes()}
    for name in [name for name in os.environ if name.startswith("HF_") or "proxy" in name.lower()]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "my modèls"))
    monkeypatch.setenv("QUERN_LIBRARY", str(shared_library))
    monkeypatch.chdir(tmp_path)
    yield hub
    hub.close()


def logits(name):
    with libquern.Model(name, device="cpu", threads=1, tokenizer=False) as model:
        return model.logits(TOKENS[:5])


@pytest.mark.parametrize("terminal", [False, True])
def test_a_short_name_is_downloaded_once(hub, capsys, monkeypatch, terminal):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    assert np.array_equal(logits("gemma4:e2b"), logits(TINY))
    assert "Downloading" in capsys.readouterr().err
    hub.requests.clear()
    assert np.array_equal(logits("gemma4:e2b"), logits(TINY))
    assert (hub.requests, capsys.readouterr().err) == ([], "")


def test_a_file_wins_over_a_name_and_a_path_object_is_none(hub):
    with pytest.raises(libquern.FileError, match="gemma4:e2b"):
        logits(Path("gemma4:e2b"))
    Path("gemma4:e2b").symlink_to(TINY)
    assert np.array_equal(logits("gemma4:e2b"), logits(TINY)) and not hub.requests


@pytest.mark.parametrize("opener", [libquern.Model, libquern.Embedder])
@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("gemma4", "choose from gemma4:e2b"),
        ("org/absent", "org/absent"),
        ("--help", "no such file"),
    ],
)
def test_a_wrong_name_is_explained(hub, capsys, opener, name, words):
    with pytest.raises(libquern.FileError, match=words):
        opener(name)
    assert capsys.readouterr().err == ""

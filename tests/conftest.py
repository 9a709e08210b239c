"""Fixtures shared by the tests that drive Quern from outside."""

import functools
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import real_models

ROOT = Path(__file__).resolve().parent.parent


def pytest_configure(config):
    config.addinivalue_line("markers", "linux(reason): skipped on other systems")


def pytest_runtest_setup(item):
    if sys.platform != "linux" and (mark := item.get_closest_marker("linux")):
        pytest.skip(f"only on Linux: {mark.args[0]}")


class Program:
    """Runs a built program and returns its `subprocess.CompletedProcess`."""

    def __init__(self, path):
        self.path = path

    def __call__(self, *args, input=None, check=True, env=None, text=True, timeout=300, cwd=None):
        """`input` is str or bytes, `env` is added to the environment, `check` demands status 0.

        Output is decoded as strict UTF-8 with line ends untouched, unless `text` is false.
        """
        command = [str(self.path), *map(str, args)]
        result = subprocess.run(
            command,
            input=input.encode() if isinstance(input, str) else input or b"",
            capture_output=True,
            env={**os.environ, **{name: str(value) for name, value in (env or {}).items()}},
            timeout=timeout,
            cwd=cwd,
            check=False,
        )
        if check and result.returncode != 0:
            errors = result.stderr.decode(errors="replace")
            pytest.fail(f"{' '.join(command)}: status {result.returncode}\n{errors}", pytrace=False)
        if text:
            result.stdout, result.stderr = result.stdout.decode(), result.stderr.decode()
        return result


@pytest.fixture(scope="session", autouse=True)
def no_other_stores(tmp_path_factory):
    """Keeps the tests away from the models that this user has in Ollama, or has derived."""
    with pytest.MonkeyPatch.context() as patch:
        for name in "OLLAMA_MODELS", "XDG_DATA_HOME":
            patch.setenv(name, str(tmp_path_factory.mktemp("empty")))
        yield


@pytest.fixture(scope="session", autouse=True)
def no_first_use_check():
    """A new build would otherwise check each GPU, and leave its verdict in this user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("QUERN_SKIP_CHECK", "1")
        yield


@pytest.fixture(scope="session")
def build_dir():
    """The build to test: $QUERN_BUILD, or build/."""
    return (ROOT / os.environ.get("QUERN_BUILD", "build")).resolve()


@pytest.fixture(scope="session")
def shared_library(build_dir):
    return build_dir / ("libquern.dylib" if sys.platform == "darwin" else "libquern.so")


@pytest.fixture(scope="session")
def quern(build_dir):
    """The program: `quern("tokenize", model, input="text").stdout`."""
    path = build_dir / "quern"
    if not path.exists():
        pytest.fail(f"{path} is not built: run `make test`, or set QUERN_BUILD", pytrace=False)
    return Program(path)


@pytest.fixture(scope="session")
def test_data():
    """The folder of real vocabularies, templates, configs and GGUF files."""
    folder = os.environ.get("QUERN_TEST_DATA")
    if not folder:
        pytest.skip("QUERN_TEST_DATA names no folder of real files (see docs/internals/testing.md)")
    if not Path(folder).is_dir():
        pytest.fail(f"QUERN_TEST_DATA is {folder}, which is not a folder", pytrace=False)
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def published(test_data):
    """Reads a released model's settings: `published("gemma-4-E2B-it", "config.json")` is text."""

    def read(model, file):
        path = test_data / "configs" / model / file
        if not path.exists():
            pytest.skip("QUERN_TEST_DATA lacks a published config (see docs/internals/testing.md)")
        return path.read_text()

    return read


@pytest.fixture(scope="session")
def smollm2():
    """The snapshot folder of SmolLM2-135M-Instruct, downloaded if the cache lacks it."""
    pytest.importorskip("huggingface_hub")
    try:
        return real_models.smollm2_folder()
    except OSError as error:
        pytest.skip(f"{real_models.SMOLLM2} is not cached and cannot be downloaded: {error}")


@functools.cache
def has_gpu():
    tool = shutil.which("nvidia-smi")
    return tool and b"GPU" in subprocess.run([tool, "-L"], capture_output=True, check=False).stdout


@pytest.fixture(params=["cpu", "cuda", "metal", "vulkan"])
def device(request):
    """Each fast back end in turn."""
    if request.param == "cuda" and not has_gpu():
        pytest.skip("there is no NVIDIA GPU")
    if (name := request.param) in ("metal", "vulkan") and os.getenv("QUERN_TEST_DEVICE") != name:
        pytest.skip(f"QUERN_TEST_DEVICE is not {name}; tests/backends/{name}/run.sh runs these")
    return request.param


@pytest.fixture(scope="session")
def run_logits(quern, tmp_path_factory):
    """`quern logits` as a function from a model, token ids and options to an array."""
    folder = tmp_path_factory.mktemp("logits")
    ids, out = folder / "ids.json", folder / "logits.npy"

    def run(model, tokens, *options):
        ids.write_text(json.dumps(tokens))
        quern("logits", model, "--ids", ids, "--out", out, *options)
        logits = np.load(out)
        out.unlink()
        return logits

    return run


@pytest.fixture(scope="session")
def smollm2_with_tools(smollm2, tmp_path_factory):
    """The same weights, with a chat template that shows tools."""
    folder = tmp_path_factory.mktemp("tools") / "model"
    shutil.copytree(smollm2, folder, copy_function=os.symlink)
    shutil.copy(ROOT / "tests" / "server" / "chat_template.jinja", folder)
    return folder


@pytest.fixture(scope="session")
def tower_model(tmp_path_factory):
    """A tiny Gemma 4 that sees and hears. Its text is spelled "t5t6"; all else is dropped."""
    from tokenizers import Regex, Tokenizer, models, pre_tokenizers

    from synthetic.families.gemma4 import tiny_towers

    folder = tiny_towers.write_folder("edge", tmp_path_factory.mktemp("towers") / "model")
    vocabulary = {text: id for id, text in enumerate(tiny_towers.TOKEN_TEXTS)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"t\d+"), "isolated")
    tokenizer.add_special_tokens([*tiny_towers.SPECIAL_TOKENS.values()])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}"
        "{% for p in m.content %}{% if p.type == 'image' %}<|image|>{% elif p.type == 'audio' %}"
        "<|audio|>{% else %}{{ p.text }}{% endif %}{% endfor %}{% endif %}{% endfor %}"
    )
    return folder

"""`quern quantize --calibrate` loses less than plain rounding, on a text that it has not seen."""

import json
import re
import signal
import string
import subprocess

import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from synthetic.catalog import CONVERTED_MODELS, FLOAT_MODELS

MODELS = FLOAT_MODELS | {
    "gemma4-e2b": CONVERTED_MODELS["mlx-gemma4-e2b-4bit"][0],  # a smaller one
    "qwen3.5": CONVERTED_MODELS["gguf-qwen3.5-q8_0"][0],  # with more value heads than key heads
    "qwen3-next": CONVERTED_MODELS["gguf-qwen3-next-q8_0"][0],  # one that GGUF can hold
}


def write_text(path, seed, length):
    """Few letters, unevenly used, so that a model's inputs are correlated as in a real text."""
    odds = 0.6 ** np.arange(12)
    letters = np.random.default_rng(seed).choice(list("cdefghijklmn"), length, p=odds / odds.sum())
    path.write_text("".join(letters))
    return path


def write_model(name, folder, weights=None):
    MODELS[name].write(folder, weights)
    vocabulary = {text: id for id, text in enumerate([*string.ascii_lowercase, "ab"])}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("a", "b")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def size_of(path):
    return sum(file.stat().st_size for file in (path.iterdir() if path.is_dir() else [path]))


@pytest.fixture
def text(tmp_path):
    return write_text(tmp_path / "calibration.txt", 0, 1200)


@pytest.fixture
def divergence(quern, tmp_path):
    unseen = write_text(tmp_path / "unseen.txt", 1, 300)

    def measure(model, source):
        options = ["--against", source, "--json", "--device", "cpu", "--threads", 1]
        return json.loads(quern("perplexity", model, unseen, *options).stdout)["kl"]

    return measure


@pytest.mark.parametrize(
    ("name", "out"),
    [
        ("llama3", "out.gguf"),  # K blocks, and reordered heads
        ("llama", "out.gguf"),  # blocks of 32
        ("qwen3-moe", "out.gguf"),
        ("qwen3.5", "out.gguf"),  # heads that GGUF reorders, in rows and in columns
        ("qwen3-next", "out.gguf"),
        ("gpt-oss-mxfp4", "out.gguf"),  # experts that are quantised already
        ("gemma4-e2b", "out.gguf"),
        ("llama", "out"),
        ("gemma4-e2b", "out"),  # shared caches, and a table that stays on disk
        ("gemma4-26b-a4b", "out"),  # experts beside an MLP
        ("gpt-oss", "out"),  # transposed experts with biases
        ("qwen3-next", "out"),  # recurrent layers, and matrices that are cut out of fused ones
        ("phi4-mini", "out"),  # fused, and partly rotated
        ("deepseek-v3", "out"),  # latent attention
        ("nemotron-h-latent", "out"),  # ungated experts
    ],
)
def test_calibration_lowers_the_divergence(quern, text, divergence, tmp_path, name, out):
    source = write_model(name, tmp_path / "source")
    plain, calibrated = tmp_path / f"plain-{out}", tmp_path / out
    options = ["--bits", 3, "--threads", 1]
    quern("quantize", source, plain, *options)
    result = quern("quantize", source, calibrated, *options, "--calibrate", text)
    assert size_of(calibrated) == size_of(plain)
    found, usual = divergence(calibrated, source), divergence(plain, source)
    assert found < 0.8 * usual
    reported = float(re.match(r"KL from the original: ([\d.]+), ", result.stdout)[1])
    assert reported == pytest.approx(found, rel=0.5)


@pytest.mark.parametrize(("name", "out"), [("llama3", "out.gguf"), ("qwen3-moe", "out")])
def test_a_size_is_kept_and_spent_well(quern, text, divergence, tmp_path, name, out):
    # The errors of a layer that adds next to nothing do no harm, so its bytes can go elsewhere.
    weights = FLOAT_MODELS[name].weights()
    for key, values in weights.items():
        if re.match(r"layers\.1\..*(o_proj|down_proj)", key):
            values /= 64
    source = write_model(name, tmp_path / "source", weights)
    even, chosen = tmp_path / f"even-{out}", tmp_path / out
    quern("quantize", source, even, "--calibrate", text, "--threads", 1)
    size = size_of(even)
    quern("quantize", source, chosen, "--calibrate", text, "--threads", 1, "--size", size)
    assert 0.96 * size < size_of(chosen) <= size
    assert divergence(chosen, source) < 0.7 * divergence(even, source)


def test_threads_change_no_byte(quern, text, tmp_path):
    source = write_model("llama3", tmp_path / "source")
    for threads in 1, 3:
        options = ["--calibrate", text, "--size", "900K", "--threads", threads]
        quern("quantize", source, tmp_path / f"{threads}.gguf", *options)
    assert (tmp_path / "1.gguf").read_bytes() == (tmp_path / "3.gguf").read_bytes()


def test_bad_requests_are_refused_and_leave_nothing(quern, text, tmp_path):
    weights = FLOAT_MODELS["llama"].weights()
    weights["layers.1.mlp.up_proj.weight"][3, 5] = np.nan
    source = write_model("llama", tmp_path / "source", weights)
    (tmp_path / "empty").touch()
    before = set(tmp_path.iterdir())
    for options, reason in [
        (["--size", "1M"], "needs a text to calibrate on"),
        (["--size", "1M", "--bits", 4, "--calibrate", text], "not both"),
        (["--size", "10K", "--calibrate", text], "cannot be made as small as"),
        (["--calibrate", tmp_path / "empty"], "has 0 tokens"),
        (["--calibrate", tmp_path / "absent"], "absent"),
        (["--calibrate", text], "layers.1.mlp.down_proj.weight are not finite"),
    ]:
        result = quern("quantize", source, tmp_path / "out.gguf", *options, check=False)
        assert result.returncode == 1
        assert reason in result.stderr.splitlines()[-1]
        assert set(tmp_path.iterdir()) == before


def test_an_interrupt_leaves_nothing(build_dir, tmp_path):
    source = write_model("llama", tmp_path / "source")
    text = write_text(tmp_path / "long.txt", 0, 200_000)
    command = [build_dir / "quern", "quantize", source, tmp_path / "out.gguf", "--calibrate", text]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert "Rounding" in process.stderr.readline()
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == -signal.SIGINT
    assert set(tmp_path.iterdir()) == {source, text}

"""The limits of docs/reference/limits.md on files and the command line, and what is unsupported.

The server's limits are tried in tests/server, and those of images and sound in tests/media.
"""

import json
import os
import shutil
import struct
import subprocess
from pathlib import Path

import pytest
from cli_checks import failure

ROOT = Path(__file__).resolve().parents[2]
MIB = 1 << 20


@pytest.fixture
def model(byte_model, tmp_path):
    return shutil.copytree(byte_model, tmp_path / "model")


@pytest.fixture
def run(quern, model):
    """What running the model says is wrong; "" if it answers."""

    def complaint(*options, **settings):
        line = ["run", model, "Hi", "--device=cpu", "--threads=1", "--max-tokens=2", *options]
        result = quern(*line, check=False, timeout=60, **settings)
        assert result.returncode in (0, 1, 2), result.stderr
        return result.stderr if result.returncode else ""

    return complaint


def edit(path, **members):
    path.write_text(json.dumps(json.loads(path.read_text()) | members))


def nested(depth, wrap=lambda inner: [inner], core=0):
    return wrap(nested(depth - 1, wrap, core)) if depth else core


# ---- Models


@pytest.mark.parametrize(
    "key, limit",
    [
        ("vocab_size", 4_194_304),
        ("max_position_embeddings", 16_777_216),
        ("hidden_size", 65_536),
        ("intermediate_size", 1_048_576),
        ("num_hidden_layers", 1024),
        ("num_attention_heads", 1024),
        ("head_dim", 4096),
        ("num_experts", 4096),
        ("moe_intermediate_size", 65_536),
    ],
)
def test_a_models_dimensions(run, model, key, limit):
    config = {"model_type": "qwen3_moe", "num_experts": 8}
    for value in limit, limit + 1:
        (model / "config.json").write_text(json.dumps(config | {key: value}))
        message = run()
        assert (key in message and str(limit) in message) == (value > limit), message


def test_end_tokens_and_nesting_in_a_config(run, model):
    edit(model / "config.json", eos_token_id=list(range(16)), deep=nested(126))
    assert run() == ""
    edit(model / "config.json", eos_token_id=list(range(17)))
    assert "more than 16 end tokens" in run()
    edit(model / "config.json", deep=nested(128))
    assert "nesting too deep" in run()


@pytest.mark.parametrize(
    "name, limit",
    [
        ("config.json", 16 * MIB),
        ("tokenizer_config.json", 16 * MIB),
        ("model.safetensors.index.json", 32 * MIB),
        ("tokenizer.json", 256 * MIB),
        ("chat_template.jinja", MIB),
    ],
)
def test_the_size_of_a_file(run, model, name, limit):
    (model / "model.safetensors").rename(model / "model-00001-of-00001.safetensors")
    (model / name).touch()
    os.truncate(model / name, limit + 1)
    assert f"{name} is larger than the limit of {limit} bytes" in run()


def test_a_safetensors_header(run, model):
    (model / "model.safetensors").write_bytes(struct.pack("<Q", 32 * MIB + 1) + b"{")
    os.truncate(model / "model.safetensors", 33 * MIB)
    assert "limit of 32 MiB" in run()


def test_shards(run, model):
    (model / "model.safetensors").rename(model / "0.safetensors")
    shards = {f"t{i}": f"{i}.safetensors" for i in range(4097)}
    (model / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    assert "more than 4096 files" in run()


def gguf_text(text):
    return struct.pack("<Q", len(text)) + text


def gguf_start(tensors, keys):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys)


@pytest.mark.parametrize(
    "start, words",
    [
        (gguf_start(2**20 + 1, 0), "limit of 1048576"),
        (gguf_start(0, 2**16 + 1), "limit of 65536"),
        (gguf_start(0, 1) + gguf_text(b"k") + struct.pack("<IQ", 8, 256 * MIB), "limit of 256 MiB"),
        (
            gguf_start(0, 1)
            + gguf_text(b"adapter.type")
            + struct.pack("<I", 8)
            + gguf_text(b"lora"),
            "LoRA adapter and not a model",
        ),
    ],
    ids=["tensors", "keys", "header", "adapter"],
)
def test_a_gguf_header(quern, tmp_path, start, words):
    (tmp_path / "m.gguf").write_bytes(start)
    os.truncate(tmp_path / "m.gguf", 257 * MIB)
    assert words in failure(quern, "info", tmp_path / "m.gguf")


# ---- Text


@pytest.mark.parametrize(
    "vocabulary, words",
    [({"a" * 4097: 0}, "limit of 4096 bytes"), ({"a": 2_097_151}, "between 0 and 2097150")],
    ids=["length", "count"],
)
def test_tokens(run, model, vocabulary, words):
    edit(model / "tokenizer.json", model={"type": "BPE", "vocab": vocabulary, "merges": []})
    assert words in run()


def test_merges(run, model):
    start = '{"model": {"type": "BPE", "vocab": {"a": 0, "aa": 1}, "merges": ["a a"'
    (model / "tokenizer.json").write_text(start + ',"a a"' * 2**23 + "]}}")
    assert "more than 8388608 merges" in run()
    (model / "tokenizer.json").unlink()


def test_steps_of_a_tokenizer(run, model):
    for count in 16, 17:
        steps = {"type": "Sequence", "normalizers": [{"type": "NFC"}] * count}
        edit(model / "tokenizer.json", normalizer=steps)
        assert ("more than 16 steps" in run()) == (count > 16)
    swell = {"type": "Replace", "pattern": {"String": "H"}, "content": "HHHH"}
    edit(model / "tokenizer.json", normalizer={"type": "Sequence", "normalizers": [swell] * 16})
    assert "more than 16 times as long" in run()


def test_one_text(quern, model):
    assert "the limit is 67108864" in failure(quern, "tokenize", model, input=b"a" * (64 * MIB + 1))


def test_input_from_a_file(run, tmp_path):
    (tmp_path / "large").touch()
    os.truncate(tmp_path / "large", 256 * MIB + 1)
    assert "limit of 268435456 bytes" in run("--json-schema", tmp_path / "large")


def test_the_context(run):
    assert run("--context=64", input="a" * 59) == ""
    assert "context" in run("--context=64", input="a" * 60)


def test_stop_strings(run):
    assert run(*["--stop=a"] * 64) == ""
    assert "at most 64 times" in run(*["--stop=a"] * 65)


@pytest.mark.parametrize("option", ["--image", "--audio"])
def test_attached_files(run, tmp_path, option):
    (tmp_path / "large").touch()
    os.truncate(tmp_path / "large", 256 * MIB + 1)
    assert "at most 64 times" in run(*[option, "file"] * 65)
    assert "limit of 268435456 bytes" in run(option, tmp_path / "large")


def test_a_range_in_a_template(run, model):
    for count in 100_000, 100_001:
        (model / "chat_template.jinja").write_text(f"{{{{ range({count}) | length }}}}")
        assert ("100000" in run()) == (count > 100_000)


# ---- Schemas


def chain(count):
    return nested(
        count, lambda inner: {"items": inner, "minItems": 1, "type": "array"}, {"const": 0}
    )


SCHEMAS = {
    "depth": (chain, 64, "64"),
    "properties": (lambda n: {"properties": {f"p{i}": {} for i in range(n)}}, 256, "256"),
    "enum": (lambda n: {"enum": [f"v{i}" for i in range(n)]}, 65_535, "65535"),
    "anyOf": (lambda n: {"anyOf": [{"const": [i]} for i in range(n)]}, 1024, "1024"),
    "allOf": (lambda n: {"allOf": [{"minimum": i} for i in range(n - 1)]}, 48, "48"),
    "pattern": (lambda n: {"pattern": "[" + "a" * (n - 2) + "]"}, 8192, "8192 bytes"),
    "groups": (lambda n: {"pattern": "(" * n + "a" + ")" * n}, 64, "nest too deeply"),
    "states": (lambda n: {"pattern": f"^[ab]*a[ab]{{{n}}}$"}, 11, "8192 states"),
}


@pytest.mark.parametrize("name", SCHEMAS)
def test_a_schema(run, tmp_path, name):
    schema, limit, words = SCHEMAS[name]
    path = tmp_path / "schema.json"
    path.write_text(json.dumps(schema(limit)))
    assert run("--json-schema", path) == ""
    path.write_text(json.dumps(schema(limit + 1)))
    assert words in run("--json-schema", path)


# ---- What is not supported


@pytest.mark.parametrize(
    "line, words",
    [
        ("serve m --embeddings", "options for embeddings or reranking are"),
        ("serve m --enable-lora", "other options for LoRA than --lora are"),
        ("run m --adapter-path=a", "other options for LoRA than --lora are"),
        ("run m --video a.mp4", "video is"),
        ("serve --models-dir d", "a folder of models is"),
        ("run m --tensor-split 1,1", "several GPUs than --device are"),
        ("serve m --tensor-parallel-size 2", "several GPUs than --device are"),
    ],
)
def test_a_feature_that_is_missing_is_refused_by_name(quern, line, words):
    assert f"{words} not supported" in failure(quern, *line.split(), status=2)


def test_an_adapters_folder_is_refused_by_name(run, model):
    (model / "config.json").rename(model / "adapter_config.json")
    assert "LoRA adapter and not a model" in run()


def test_a_build_for_windows_is_refused_by_name(tmp_path):
    if not shutil.which("cmake"):
        pytest.skip("there is no cmake here")
    target = ["-DCMAKE_SYSTEM_NAME=Windows", "-DCMAKE_TRY_COMPILE_TARGET_TYPE=STATIC_LIBRARY"]
    result = subprocess.run(
        ["cmake", "-B", tmp_path, ROOT, *target], capture_output=True, text=True
    )
    assert result.returncode == 1 and "Windows is not supported" in result.stderr

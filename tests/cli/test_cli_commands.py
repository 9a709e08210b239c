"""The commands, as a script would use them."""

import codecs
import json
import math
import os
import shutil
import socket
import subprocess
from pathlib import Path

import numpy as np
import pytest
from cli_checks import failure
from tokenizers import Tokenizer

from synthetic.catalog import FLOAT_MODELS

MODELS = Path(__file__).parent.parent / "fixtures/models"
TINY = MODELS / "mlx-gemma4-e2b-4bit"
COMMANDS = [
    "run",
    "batch",
    "pull",
    "path",
    "list",
    "rm",
    "info",
    "quantize",
    "tokenize",
    "logits",
    "perplexity",
    "bench",
]
GREEDY = ["--temperature", 0, "--max-tokens", 6]
TEXT = "The river runs past the mill.\nThe mill grinds wheat, and the wheat makes bread.\n"


def encode(folder, text):
    return Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids


def logits(quern, model, ids, folder, *args):
    (folder / "ids.json").write_text(json.dumps(ids))
    quern("logits", model, "--ids", folder / "ids.json", "--out", folder / "out.npy", *args)
    return np.load(folder / "out.npy")


def test_help_and_version(quern):
    overview = quern("--help").stdout
    for command in COMMANDS:
        assert f"\n  {command} " in overview
        text = quern(command, "--help").stdout
        assert text.startswith(f"Usage: quern {command}") and text == quern("help", command).stdout
        assert max(map(len, text.splitlines())) <= 100
    assert quern("--version").stdout.startswith("quern 1.")
    assert quern(check=False).returncode == 2


def test_the_manual_names_every_option(quern):
    manual = (Path(__file__).parents[2] / "docs/reference/cli.md").read_text()
    lines = [line for name in COMMANDS for line in quern(name, "--help").stdout.splitlines()]
    options = {line.split()[0] for line in lines if line.startswith("  -")}
    assert len(options) > 30
    assert {option for option in options if f"`{option}" not in manual} == set()


@pytest.mark.parametrize(
    "line, words",
    [
        ("walk", "no command 'walk'"),
        ("run", "needs MODEL"),
        ("perplexity m", "needs FILE"),
        ("run m two words", "quotes"),
        ("run m --temp 1", "no option --temp"),
        ("tokenize m --threads 2", "no option --threads"),
        ("run m --seed", "needs a value"),
        ("run m --seed -1", "whole number"),
        ("run m --seed 18446744073709551616", "whole number"),
        ("run m --raw=1", "takes no value"),
        ("run m --raw --system x", "excludes"),
        ("run m --stop=", "empty"),
        ("run m --temperature 0,7", "decimal point"),
        ("run m --temperature nan", "number"),
        ("run m --top-p 1.5", "from 0 to 1"),
        ("run m --context 4294967297", "whole number"),
        ("run m --bits 5", "4|8"),
        ("run m --device gpu", "auto|cpu"),
        ("run m --memory 8X", "size"),
        ("run m --memory -1G", "size"),
        ("logits m --ids a.json", "needs --out"),
        ("logits m --ids a --out b --chunk 0", "from 1"),
        ("quantize m out --group-size 48", "32|64|128"),
    ],
)
def test_usage_errors(quern, line, words):
    assert words in failure(quern, *line.split(), status=2)


@pytest.mark.parametrize(
    "text, size", [("96M", 96 << 20), ("0.25GiB", 1 << 28), ("90 mb", 90e6), ("99000000", 99e6)]
)
def test_info_plans_within_the_memory_given(quern, text, size):
    options = ["--device=cpu", f"--memory={text}", "--context", 64]
    plan = json.loads(quern("info", TINY, "--json", *options).stdout)
    assert (plan["memory_budget"], plan["context"], plan["vocabulary"]) == (size, 64, 100)
    assert plan["architecture"] in quern("info", TINY, *options).stdout


@pytest.mark.parametrize("command", ["run", "tokenize", "bench", "info"])
def test_a_missing_or_empty_model_gets_one_line(quern, tmp_path, command):
    assert "no such file" in failure(quern, command, tmp_path / "absent", input="Hi")
    assert str(tmp_path) in failure(quern, command, tmp_path, input="Hi")


def test_cuda_without_a_gpu_is_an_error_and_auto_takes_the_cpu(quern):
    hidden = {
        "CUDA_VISIBLE_DEVICES": "",
        "VK_ICD_FILENAMES": "/dev/null",
        "VK_DRIVER_FILES": "/dev/null",
    }
    result = quern("info", TINY, "--device", "cuda", env=hidden, check=False)
    assert result.returncode == 1 and result.stderr.count("\n") == 1
    assert "--device cpu" in result.stderr
    assert json.loads(quern("info", TINY, "--json", env=hidden).stdout)["device"] == "cpu"


def test_logits_are_the_same_at_any_chunk(quern, tmp_path):
    ids = list(range(3, 40))
    whole = logits(quern, TINY, ids, tmp_path, "--device", "cpu")
    assert whole.shape == (37, 100) and whole.dtype == np.float32 and whole.std() > 0
    for chunk in 1, 5:
        parts = logits(quern, TINY, ids, tmp_path, "--device", "cpu", "--chunk", chunk)
        assert np.array_equal(parts, whole)


@pytest.mark.parametrize(
    "ids, words",
    [
        ("[]", "one or more"),
        ("{}", "array"),
        ("[1, 2.5]", "item 2"),
        ("[1, null]", "item 2"),
        ("[-1]", "item 1"),
        ("[4294967297]", "item 1"),
        ("[1, 2", "not valid JSON"),
        ("[1, 100]", "100"),
        (str([1] * 129), "129"),
    ],
    ids=range(9),
)
def test_bad_ids_leave_an_earlier_result_alone(quern, tmp_path, ids, words):
    out = tmp_path / "out.npy"
    out.write_text("earlier")
    assert words in failure(quern, "logits", TINY, "--ids", "-", "--out", out, input=ids)
    assert out.read_text() == "earlier"


def test_a_full_disk_is_a_failure(quern):
    if not os.path.exists("/dev/full"):
        pytest.skip("this system has no /dev/full")
    assert "space" in failure(quern, "logits", TINY, "--ids=-", "--out=/dev/full", input="[1, 2]")
    with open("/dev/full", "w") as full:
        result = subprocess.run([quern.path, "--version"], stdout=full, stderr=subprocess.PIPE)
    assert result.returncode == 1 and b"standard output" in result.stderr


def test_bench_reports_one_object(quern):
    line = ["bench", TINY, "--device", "cpu", "--json", "-r", 2]
    report = json.loads(quern(*line, "-p", 20, "-n", 8, "--depth", 70, "--parallel", 3).stdout)
    assert min(report[key] for key in ("prefill_tps", "decode_tps", "peak_rss_bytes")) > 0
    assert report["device"] == "cpu" and report["disk_read_bytes"] >= 0
    result = quern(*line, "-p", 0, "-n", 1, "--profile")
    assert json.loads(result.stdout)["prefill_tps"] is None
    assert "decode" in result.stderr and "GB/s" in result.stderr
    assert "holds 128" in failure(quern, *line, "-p", 128)


def test_bench_labels_stand_ins(quern, tmp_path):
    def labelled(model):
        return "stand-in" in quern("bench", model, "-p", 2, "-n", 2, "-r", 1).stdout

    marked = shutil.copytree(TINY, tmp_path / "marked")
    config = json.loads((marked / "config.json").read_text()) | {"quern_standin": True}
    (marked / "config.json").write_text(json.dumps(config))
    (tmp_path / "a-standin").symlink_to(TINY)
    assert labelled(marked) and labelled(f"{tmp_path}/a-standin/") and not labelled(TINY)


def test_quantize_writes_a_model_that_loads(quern, tmp_path):
    source, out = tmp_path / "source", tmp_path / "my modèl"
    FLOAT_MODELS["llama"].write(source)
    quern("quantize", source, out, "--bits", 8, "--group-size", 32)
    settings = json.loads((out / "config.json").read_text())["quantization"]
    assert (settings["bits"], settings["group_size"]) == (8, 32)
    before, after = (logits(quern, model, [5, 6, 7], tmp_path) for model in (source, out))
    assert 0 < np.linalg.norm(after - before) < 0.05 * np.linalg.norm(before)
    assert str(out) in failure(quern, "quantize", source, out)


def test_tokenize_takes_its_input_exactly(quern, smollm2):
    for text in "", "\ufeffCafé\r\n\0 <|im_end|>\n":
        assert json.loads(quern("tokenize", smollm2, input=text).stdout) == encode(smollm2, text)
    assert "UTF-8" in failure(quern, "tokenize", smollm2, input=b"caf\xe9")


def test_perplexity_follows_from_the_logits(quern, smollm2, tmp_path):
    ids = encode(smollm2, TEXT)
    losses = []
    for window in ids[:12], ids[12:]:
        rows = logits(quern, smollm2, window, tmp_path).astype(np.float64)[:-1]
        losses += list(np.log(np.exp(rows).sum(1)) - rows[range(len(rows)), window[1:]])
    (tmp_path / "text").write_bytes(codecs.BOM_UTF8 + TEXT.replace("\n", "\r\n").encode())
    result = quern("perplexity", smollm2, tmp_path / "text", "--window", 12)
    assert f"{len(ids) - 2} tokens" in result.stderr
    assert float(result.stdout) == pytest.approx(math.exp(np.mean(losses)), rel=1e-3)
    assert "too short" in failure(quern, "perplexity", smollm2, "-", input="a")


def test_divergence_follows_from_both_models_logits(quern, smollm2, run_logits, tmp_path):
    ids = encode(smollm2, TEXT)
    (tmp_path / "text").write_text(TEXT)
    command = ["perplexity", smollm2, tmp_path / "text", "--json", "--against", smollm2]
    found = json.loads(quern(*command, "--bits", 4, "--window", 12).stdout)
    exact, rounded = (
        np.concatenate([run_logits(smollm2, w[:-1], *options) for w in (ids[:12], ids[12:])])
        for options in ([], ["--bits", 4])
    )
    p, q = (x - np.logaddexp.reduce(x.astype(np.float64), 1)[:, None] for x in (exact, rounded))
    assert found["kl"] == pytest.approx((np.exp(p) * (p - q)).sum(1).mean(), rel=1e-3)
    assert found["top_agreement"] == pytest.approx(np.mean(p.argmax(1) == q.argmax(1)), abs=1e-5)
    chosen = q[range(len(q)), ids[1:12] + ids[13:]]
    assert found["perplexity"] == pytest.approx(math.exp(-chosen.mean()), rel=1e-3)


def test_divergence_needs_one_vocabulary(quern, smollm2, tower_model):
    message = failure(quern, "perplexity", smollm2, "-", "--against", tower_model, input="t5t6t7")
    assert "needs one vocabulary" in message


def test_run_joins_the_prompt_and_piped_input(quern, smollm2):
    prompt = "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\n"
    prompt += f"- Sum up:\n\n{TEXT.strip()}<|im_end|>\n<|im_start|>assistant\n"
    expected = quern("run", smollm2, "--raw", *GREEDY, input=prompt).stdout
    assert len(expected) > 6
    for encoding in "utf-8-sig", "utf-16":
        piped = TEXT.replace("\n", "\r\n").encode(encoding)
        result = quern("run", smollm2, "- Sum up:", "--system", "Be brief.", *GREEDY, input=piped)
        assert result.stdout == expected
        assert result.stderr.startswith(f"prompt: {len(encode(smollm2, prompt))} tokens")


def test_run_stops_at_a_stop_string_and_reads_a_socket(quern, smollm2):
    # Node.js gives its children sockets where others give pipes.
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.sendall(b"1, 2, 3, 4,")
        ours.shutdown(socket.SHUT_WR)
        line = [quern.path, "run", smollm2, "--raw", "--temperature=0", "--stop=x", "--stop=, 7"]
        assert subprocess.run(line, stdin=theirs, capture_output=True).stdout == b" 5, 6\n"


def test_run_repeats_with_a_seed(quern, smollm2):
    line = ["run", smollm2, "A story", "--max-tokens", 6, "--temperature", 2, "--seed"]
    first, again, other = (quern(*line, seed).stdout for seed in (1, 1, 2**64 - 1))
    assert first == again != other


def test_run_takes_another_template(quern, smollm2, tmp_path):
    template = "{% if enable_thinking %}1, 2, {% endif %}{{ messages[0].content }}\r\n"
    (tmp_path / "my template").write_bytes(template.encode("utf-8-sig"))
    line = ["run", smollm2, "3, 4,", "--chat-template", tmp_path / "my template", *GREEDY]
    result = quern(*line, "--think")
    assert result.stdout.strip() == "5, 6,"
    assert result.stderr.startswith(f"prompt: {len(encode(smollm2, '1, 2, 3, 4,'))} tokens")


def test_run_holds_the_answer_to_a_schema(quern, smollm2, tmp_path):
    path = tmp_path / "schema.json"
    schema = {"type": "object", "properties": {"wet": {"type": "boolean"}}, "required": ["wet"]}
    path.write_text(json.dumps(schema | {"additionalProperties": False}), "utf-8-sig")
    line = ["run", smollm2, "Is rain wet?", "--json-schema", path, "--temperature", 0]
    assert json.loads(quern(*line, "--max-tokens", 40).stdout) in ({"wet": True}, {"wet": False})
    path.write_text("{")
    assert str(path) in failure(quern, *line)


def test_run_says_when_unique_items_run_out(quern, smollm2, tmp_path):
    path = tmp_path / "schema.json"
    path.write_text('{"items": {"const": 1}, "type": "array", "minItems": 2, "uniqueItems": true}')
    result = quern("run", smollm2, "Count.", "--json-schema", path, check=False)
    assert result.returncode == 1 and "'uniqueItems' leaves no value" in result.stderr


def test_run_with_a_regular_expression_or_choices(quern, smollm2):
    line = ["run", smollm2, "Is rain wet?", "--temperature", 0]
    assert quern(*line, "--choice", "wet", "--choice", "dry").stdout.strip() in ("wet", "dry")
    assert quern(*line, "--regex", "[0-9]{3}").stdout.strip().isdigit()
    assert "exclude" in failure(quern, *line, "--regex", "a", "--choice", "a", status=2)


def test_run_reuses_a_cache_folder_and_drafts(quern, smollm2, tmp_path):
    line = ["run", smollm2, "--raw", *GREEDY, "--device", "cpu", "--cache-dir", tmp_path / "pages"]
    cold = quern(*line, "--draft", "none", input=TEXT * 2 + "The river")
    warm = quern(*line, input=TEXT * 2 + "The river")
    assert cold.stdout == warm.stdout
    assert "cached" not in cold.stderr and "drafts" not in cold.stderr
    assert "(32 cached)" in warm.stderr and "drafts" in warm.stderr


def test_run_refuses_what_it_cannot_answer(quern, smollm2):
    assert "empty" in failure(quern, "run", smollm2)
    assert "not text" in failure(quern, "run", smollm2, input=b"\x89PNG\0\0")
    assert "UTF-8" in failure(quern, "run", smollm2, input=b"caf\xe9")
    message = failure(quern, "run", smollm2, "--raw", "--context", 64, input="a " * 99 + "a")
    assert "64" in message and "100" in message


@pytest.mark.parametrize("command", ["run", "tokenize"])
def test_a_closed_pipe_ends_quietly(quern, smollm2, command):
    reader, writer = os.pipe()
    os.close(reader)
    line = [quern.path, command, smollm2]
    result = subprocess.run(line, input=b"Count to 1000.", stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (0, b"")

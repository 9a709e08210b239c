#!/usr/bin/env python3
"""Measure Quern against transformers on trained weights, real vocabularies and published shapes.

These checks need PyTorch, minutes and gigabytes, so `make test` leaves them out. Conversions and
expected logits are kept in the work folder. The exit status is 1 if any figure misses its bound.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import model_references as references
import numpy as np
import real_models
import transformers
from model_references import LlamaCpp
from real_models import (
    EXACT_BOUND,
    GEMMA_BOS,
    KL_BOUND,
    LLAMA_CPP_FLOOR,
    QUANTISED_BOUND,
    llama_cpp_kl,
    mean_kl,
    row_errors,
)

from synthetic import standin
from synthetic.catalog import SHAPES
from synthetic.families.gemma4 import SMALL_EDGE
from synthetic.tensors import Floats
from synthetic.tiny import Q4_0

ROOT = Path(__file__).resolve().parent.parent
PHASES = {"prefill": 256, "decode": 1}  # rows in a step
STANDINS = ["qwen2.5-0.5b", "e2b", "e4b", "12b", "26b-a4b", "31b"]


@dataclass
class Checker:
    options: argparse.Namespace
    failures: int = 0

    def path(self, option: str) -> Path:
        if (value := getattr(self.options, option)) is None:
            sys.exit(f"check_real_weights: this check needs --{option.replace('_', '-')}")
        return Path(value)

    def quern(self, *arguments: object, text: str = "") -> str:
        command = [str(self.options.quern), *map(str, arguments)]
        result = subprocess.run(command, input=text.encode(), capture_output=True, check=False)
        if result.returncode:
            sys.exit(f"{' '.join(command)}: status {result.returncode}\n{result.stderr.decode()}")
        return result.stdout.decode()

    def tokens(self, model: Path) -> list[int]:
        return list(json.loads(self.quern("tokenize", model, text=real_models.TEXT.read_text())))

    def logits(
        self, model: Path, tokens: list[int], chunk: int = 256, device: str = "", kv_bits: int = 16
    ) -> Floats:
        ids, out = self.path("work") / "ids.json", self.path("work") / "logits.npy"
        ids.write_text(json.dumps(tokens))
        options = [
            "--device",
            device or self.options.device,
            "--chunk",
            chunk,
            "--kv-bits",
            kv_bits,
        ]
        self.quern("logits", model, "--ids", ids, "--out", out, *options)
        logits: Floats = np.load(out, mmap_mode="r")
        out.unlink()
        return logits

    def kept(self, name: str, write: Callable[[Path], object]) -> Path:
        """A file or folder in the work folder, written the first time that it is wanted."""
        path, partial = self.path("work") / name, self.path("work") / "partial"
        if not path.exists():
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            write(partial / name)
            (partial / name).rename(path)
        return path

    def expected(self, model: Path, tokens: list[int]) -> Floats:
        def write(out: Path) -> None:
            np.save(out, references.logits(references.load_any(model), tokens))

        name = f"{model.name}-{hash(tuple(tokens)) % 2**32:08x}.npy"
        logits: Floats = np.load(self.kept(name, write), mmap_mode="r")
        return logits

    def as_mlx(self, name: str, source: Callable[[], Path]) -> Path:
        def write(out: Path) -> None:
            import mlx_lm

            mlx_lm.convert(str(source()), str(out), quantize=True, q_bits=4)

        return self.kept(f"{name}-mlx-4bit", write)

    def as_gguf(self, name: str, source: Callable[[], Path]) -> Path:
        def write(out: Path) -> None:
            llama_cpp = LlamaCpp(self.path("llama_cpp"), self.path("llama_bin"))
            llama_cpp.convert(source(), out, Q4_0)

        return self.kept(f"{name}-q4_0.gguf", write)

    def report(self, what: str, passed: bool) -> None:
        self.failures += not passed
        print(f"{'ok    ' if passed else 'FAILED'} {what}", flush=True)

    def at_most(self, what: str, value: float, bound: float) -> None:
        self.report(f"{what}: {value:.3g} (at most {bound:.3g})", value <= bound)


def smollm2_conversions(checker: Checker) -> list[Path]:
    converters = (checker.as_mlx, checker.as_gguf)
    return [convert("smollm2", real_models.smollm2_folder) for convert in converters]


def check_smollm2_kl(checker: Checker) -> None:
    for model in smollm2_conversions(checker):
        tokens = checker.tokens(model)[:768]
        expected = checker.expected(model, tokens)
        for phase, chunk in PHASES.items():
            kl = mean_kl(checker.logits(model, tokens, chunk), expected)
            checker.at_most(f"{model.name}, {phase}: KL from float32", kl, KL_BOUND)


def check_smollm2_formats(checker: Checker) -> None:
    source = real_models.smollm2_folder()
    tokens = transformers.AutoTokenizer.from_pretrained(source).encode(real_models.TEXT.read_text())
    checker.report("safetensors: the same tokens as transformers", checker.tokens(source) == tokens)
    exact, ours = checker.expected(source, tokens[:768]), checker.logits(source, tokens[:768])
    checker.at_most("safetensors: KL from float32", mean_kl(ours, exact), KL_BOUND)
    for model in smollm2_conversions(checker):
        checker.report(f"{model.name}: the same tokens", checker.tokens(model) == tokens)
        # Quantisation error is what transformers itself loses with these weights.
        inherent = mean_kl(checker.expected(model, tokens[:768]), exact)
        kl = mean_kl(checker.logits(model, tokens[:768]), ours)
        what = f"{model.name}: KL from the safetensors, against {inherent:.3g} in transformers"
        checker.at_most(what, kl, 1.1 * inherent)


def check_gemma3_kl(checker: Checker) -> None:
    model = checker.path("test_data") / real_models.GEMMA3_GGUF
    tokens = [GEMMA_BOS, *checker.tokens(model)][:1024]
    rows = slice(512, -1)  # those that llama-perplexity scores, all past the window of 512
    expected = checker.expected(model, tokens)[rows]

    def measure(out: Path) -> None:
        out.write_text(str(llama_cpp_kl(checker.path("llama_bin"), model, tokens, expected)))

    peer = float(checker.kept("gemma3-llama-cpp-kl.txt", measure).read_text())
    for phase, chunk in PHASES.items():
        logits = checker.logits(model, tokens, chunk)[rows]
        checker.at_most(f"Gemma 3, {phase}: KL from float32", mean_kl(logits, expected), KL_BOUND)
        what = f"Gemma 3, {phase}: KL as llama.cpp counts it, against its {peer:.3g}"
        checker.at_most(what, mean_kl(logits, expected, LLAMA_CPP_FLOOR), 1.1 * peer)


def check_kv_bits(checker: Checker) -> None:
    for name, start in ((real_models.SMOLLM2_GGUF, []), (real_models.GEMMA3_GGUF, [GEMMA_BOS])):
        model = checker.path("test_data") / name
        tokens = [*start, *checker.tokens(model)][:1024]
        rows = slice(len(tokens) // 2, -1)  # those that llama-perplexity scores
        expected = checker.expected(model, tokens)[rows]
        for bits, peer_type in ((16, "f16"), (8, "q8_0"), (4, "q4_0")):
            cache = ["-fa", "on", "-ctk", peer_type, "-ctv", peer_type]
            peer = llama_cpp_kl(checker.path("llama_bin"), model, tokens, expected, *cache)
            logits = checker.logits(model, tokens, kv_bits=bits)[rows]
            kl = mean_kl(logits, expected, LLAMA_CPP_FLOOR)
            what = f"{name}, {bits} bits: KL from float32, against llama.cpp's {peer:.3g}"
            checker.at_most(what, kl, peer if bits == 4 else KL_BOUND)


def gemma4_tokenizer(vocabulary: Path) -> Any:
    import gguf

    fields = gguf.GGUFReader(vocabulary).fields
    names, merges, types = (
        fields[f"tokenizer.ggml.{key}"].contents() for key in ("tokens", "merges", "token_type")
    )
    special = (gguf.TokenType.CONTROL, gguf.TokenType.USER_DEFINED)
    return transformers.GemmaTokenizer(
        vocab={name: number for number, name in enumerate(names)},
        merges=[tuple(merge.split(" ")) for merge in merges],
        extra_special_tokens=[n for n, kind in zip(names, types, strict=True) if kind in special],
    )


def check_gemma4_chat(checker: Checker) -> None:
    def write(out: Path) -> None:
        config = json.loads(json.dumps(SMALL_EDGE.config)) | {"vocab_size": 262144}
        config["text_config"] |= dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), 262144)
        config["text_config"]["final_logit_softcapping"] = 30.0
        config["transformers_version"] = transformers.__version__
        replace(SMALL_EDGE, config=config).write(out)
        gemma4_tokenizer(checker.path("test_data") / "ggml-vocab-gemma-4.gguf").save_pretrained(out)
        template = checker.path("test_data") / "templates" / "gemma-4-E2B-it.jinja"
        shutil.copyfile(template, out / "chat_template.jinja")
        ends = {"bos_token_id": GEMMA_BOS, "eos_token_id": [1, 106, 50], "pad_token_id": 0}
        (out / "generation_config.json").write_text(json.dumps(ends))

    source = checker.kept("tiny-gemma4", write)
    config = json.loads((source / "config.json").read_text())
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    prompt = "Hvor ligger Tromsø?\n\nAnswer in 日本語, in two lines 🙂, and name the nearest river."
    tokens = references.chat_tokens(tokenizer, prompt)
    for convert in (checker.as_mlx, checker.as_gguf):
        path = convert("tiny-gemma4", lambda: source)
        model = references.model_of(config, references.decoded_weights(path, config))
        exact = checker.logits(path, tokens, device="reference")
        error = row_errors(exact, references.logits(model, tokens)).max()
        checker.at_most(f"{path.name}: reference's worst row", error, EXACT_BOUND)
        for phase, chunk in PHASES.items():
            error = float(np.median(row_errors(checker.logits(path, tokens, chunk), exact)))
            checker.at_most(f"{path.name}, {phase}: median row", error, QUANTISED_BOUND)
        chat = ["run", path, prompt, "--temperature", 0, "--max-tokens", 12, "--device"]
        expected = references.greedy_text(model, tokenizer, tokens, 12)
        answer = checker.quern(*chat, "reference")
        checker.report(f"{path.name}: answers as transformers", answer.strip() == expected.strip())
        answer = checker.quern(*chat, checker.options.device)
        checker.report(f"{path.name}: answers on {checker.options.device}", bool(answer.strip()))


def check_standins(checker: Checker) -> None:
    for shape in checker.options.shapes:
        model = checker.path("work") / "standin"
        try:
            size = standin.write(SHAPES[shape], model)
            # One step of eight rows and one of a single row, for the price of one load.
            logits = checker.logits(model, list(range(100, 109)), chunk=8)
        finally:
            shutil.rmtree(model, ignore_errors=True)
        what = f"{shape}, a stand-in of {size / 1e9:.1f} GB: finite, varied logits"
        checker.report(what, bool(np.isfinite(logits).all() and logits.std(axis=1).min() > 0.1))


CHECKS = {
    "smollm2-kl": check_smollm2_kl,
    "smollm2-formats": check_smollm2_formats,
    "gemma3-kl": check_gemma3_kl,
    "kv-bits": check_kv_bits,
    "gemma4-chat": check_gemma4_chat,
    "standins": check_standins,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="+", choices=CHECKS)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--quern", type=Path, default=ROOT / "build" / "quern")
    parser.add_argument("--work", type=Path, default=ROOT / "build" / "checks")
    parser.add_argument("--test-data", default=os.environ.get("QUERN_TEST_DATA"))
    parser.add_argument("--llama-cpp", help="llama.cpp's source, for its converter")
    parser.add_argument("--llama-bin", help="its llama-quantize and llama-perplexity")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=STANDINS, metavar="SHAPE")
    checker = Checker(parser.parse_args())
    checker.path("work").mkdir(parents=True, exist_ok=True)
    for name in checker.options.checks:
        CHECKS[name](checker)
    sys.exit(1 if checker.failures else 0)


if __name__ == "__main__":
    main()

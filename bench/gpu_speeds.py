#!/usr/bin/env python3
"""Times stand-ins of the published models on a GPU, and llama.cpp on the same files.

It prints a table of tokens a second, each the median of three.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from gpu import HERE, PROFILES, run

DECODED = 128
STREAM_DEPTH = 256


@dataclass(frozen=True)
class Work:
    prompt: int = 0  # 0 to decode
    depth: int = 0
    streams: int = 1
    cold: bool = False  # the file is dropped from the page cache first

    def __str__(self) -> str:
        if self.prompt:
            return f"prefill of {self.prompt:,}{', cold' * self.cold}"
        if self.streams > 1:
            return f"{self.streams} streams"
        return f"decode at depth {self.depth:,}" if self.depth else "decode"


DECODE, SHORT, PREFILL, LONG = Work(), Work(128), Work(4096), Work(32768)
USUAL = (DECODE, PREFILL)
STREAMS = Work(depth=STREAM_DEPTH, streams=32)


@dataclass(frozen=True)
class Model:
    shape: str
    type: str = "q4_0"
    cuda: tuple[Work, ...] = USUAL
    profiled: tuple[Work, ...] = ()
    vulkan: tuple[Work, ...] = ()


MODELS = {
    "qwen2.5-0.5b": Model("qwen2.5-0.5b"),
    "e2b": Model("e2b"),
    "e4b": Model(
        "e4b",
        cuda=(
            *(*USUAL, SHORT, LONG, Work(depth=32768), STREAMS),
            Work(depth=STREAM_DEPTH, streams=256),
            Work(4096, cold=True),
        ),
        profiled=(*USUAL, LONG),
        vulkan=USUAL,
    ),
    "e4b-q4_k_m": Model("e4b", "q4_k_m", profiled=USUAL),
    "e4b-iq2_xs": Model("e4b", "iq2_xs"),
    "e4b-iq3_xxs": Model("e4b", "iq3_xxs"),
    "26b-a4b": Model(
        "26b-a4b", cuda=(*USUAL, SHORT, STREAMS), profiled=(*USUAL, LONG), vulkan=USUAL
    ),
    "31b": Model("31b", profiled=USUAL),
    "qwen3.5-27b": Model("qwen3.5-27b"),
    "qwen3.5-35b-a3b": Model("qwen3.5-35b-a3b"),
    "gpt-oss-20b": Model("gpt-oss-20b", "mxfp4"),
}

Rates = dict[Work, float]


def drop_from_page_cache(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def warm_page_cache(path: Path) -> None:
    with path.open("rb") as file:
        while file.read(1 << 24):
            pass


def time_quern(quern: Path, file: Path, works: tuple[Work, ...], column: str) -> Rates:
    """`column` is a device, or a profile of `cuda`."""
    device, profile = ("cuda", column) if column in PROFILES else (column, "")
    rates = {}
    for work in works:
        if work == DECODE and PREFILL in works:  # one load serves both
            continue
        decodes = not work.prompt or work == PREFILL
        if work.cold:
            drop_from_page_cache(file)
        output = run(
            *(quern, "bench", file, "--device", device, "--json", "-p", work.prompt),
            *("-n", DECODED * decodes, "--depth", work.depth or 1, "--parallel", work.streams),
            QUERN_CUDA=profile,
        )
        result = json.loads(output)
        if work.cold:
            warm_page_cache(file)
        if work.cold and result["disk_read_bytes"] < file.stat().st_size / 4:
            print(f"{file} stayed in memory; give --scratch a folder on a disk", file=sys.stderr)
            continue
        rates[work] = result["prefill_tps" if work.prompt else "decode_tps"]
        if work == PREFILL:
            rates[DECODE] = result["decode_tps"]
    return rates


def time_peer(llama_bench: Path, file: Path, works: set[Work]) -> Rates:
    common = ("-m", file, "-fa", 1, "-ub", 2048)
    rates = {}
    for depth in {work.depth for work in works if work.streams == 1}:
        prompts = {work.prompt for work in works if work.depth == depth}
        output = run(
            *(llama_bench, *common, "-p", ",".join(map(str, prompts)), "-n", DECODED),
            *("-d", depth, "-r", 3, "-o", "json"),
        )
        for result in json.loads(output):
            rates[Work(result["n_prompt"], depth)] = statistics.median(result["samples_ts"])
    for work in (work for work in works if work.streams > 1):
        output = run(
            *(llama_bench.with_name("llama-batched-bench"), *common, "--output-format", "jsonl"),
            *("-c", 2 * work.depth * work.streams, "-npp", work.depth, "-ntg", DECODED // 4),
            *("-npl", ",".join(3 * [str(work.streams)])),
        )
        results = (json.loads(line) for line in output.splitlines() if line.startswith("{"))
        rates[work] = statistics.median(result["speed_tg"] for result in results)
    return rates


def measure(name: str, file: Path, options: argparse.Namespace) -> None:
    model = MODELS[name]
    columns = {"cuda": model.cuda} | dict.fromkeys(options.profiles, model.profiled)
    columns |= {"vulkan": model.vulkan} if options.vulkan else {}
    works = dict.fromkeys(work for column in columns.values() for work in column)
    rates = [time_quern(options.quern, file, works, column) for column, works in columns.items()]
    rates.append(time_peer(options.llama_bench, file, set(works)) if options.llama_bench else {})
    for work in works:
        cells = " | ".join(f"{column[work]:,.0f}" if work in column else "" for column in rates)
        print(f"| {name} | {work} | {cells} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quern", type=Path, default=Path("build/quern"))
    parser.add_argument("--models", nargs="*", choices=MODELS, default=MODELS)
    parser.add_argument("--profiles", nargs="*", choices=PROFILES, default=(), help="of CUDA")
    parser.add_argument("--vulkan", action="store_true", help="time that back end too")
    parser.add_argument(
        "--llama-bench", type=Path, metavar="PATH", help="with llama-batched-bench beside it"
    )
    parser.add_argument(
        "--scratch", type=Path, help="20 GB for stand-ins; a MODEL.gguf that is there is used"
    )
    options = parser.parse_args()
    card = run("nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader")
    print(f"\nTokens a second on stand-ins, medians of 3: {card.strip()}\n")
    columns = [
        "Model",
        "Work",
        "cuda",
        *options.profiles,
        *["vulkan"] * options.vulkan,
        "llama.cpp",
    ]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for name in options.models:
        with tempfile.TemporaryDirectory(dir=options.scratch) as folder:
            file, model = Path(options.scratch or folder, f"{name}.gguf"), MODELS[name]
            if not file.exists():
                file = Path(folder, "standin.gguf")
                run(sys.executable, HERE / "standin.py", model.shape, file, "--type", model.type)
            measure(name, file, options)


if __name__ == "__main__":
    main()

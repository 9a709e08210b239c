#!/usr/bin/env python3
"""Measures this machine's ceilings, then Quern and llama.cpp in turn on the same GGUF files."""

import argparse
import json
import re
import statistics
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
LONG_PROMPT = 4096  # beyond this, the peer's warm-up would only double the wait
PROFILE_LINE = re.compile(r"([\d.]+) ms +[\d.]+ GB/s +([\d.]+) GMAC/s")


@dataclass(frozen=True)
class Case:
    prompt: int = 0
    reply: int = 0
    depth: int = 0
    streams: int = 1


@dataclass(frozen=True)
class Result:
    rate: float  # tokens a second
    multiply_adds: float  # a second
    step_bytes: int
    peak_bytes: int
    profile: str


def run(*command: object) -> subprocess.CompletedProcess[str]:
    words = [str(word) for word in command]
    try:
        result = subprocess.run(
            words, capture_output=True, text=True, errors="replace", check=False
        )
    except OSError as error:
        sys.exit(f"cannot run {words[0]}: {error.strerror}")
    if result.returncode != 0:
        sys.exit(f"{' '.join(words)}: status {result.returncode}\n{result.stderr[-2000:]}")
    return result


def time_quern(options: argparse.Namespace, model: Path, case: Case) -> Result:
    result = run(
        *(options.build / "quern", "bench", model, "--device", "cpu", "--json", "--profile"),
        *("--threads", options.threads, "-r", 1, "-p", case.prompt, "-n", case.reply),
        *("--depth", case.depth, "--parallel", case.streams),
    )
    figures = json.loads(result.stdout)
    rate = figures["prefill_tps" if case.prompt else "decode_tps"]
    work = sum(float(ms) * float(giga) * 1e6 for ms, giga in PROFILE_LINE.findall(result.stderr))
    multiply_adds = work / case.prompt * rate if case.prompt else 0
    return Result(
        rate, multiply_adds, figures["step_bytes"], figures["peak_rss_bytes"], result.stderr
    )


def time_peer(options: argparse.Namespace, model: Path, case: Case) -> float:
    common = ("-m", model, "-t", options.threads, "-ngl", 0, "-dev", "none")
    if case.streams > 1:
        result = run(
            *(
                options.llama_bench.with_name("llama-batched-bench"),
                *common,
                "--output-format",
                "jsonl",
            ),
            *(
                "-c",
                case.streams * (case.reply + 256),
                "-npp",
                1,
                "-ntg",
                case.reply,
                "-npl",
                case.streams,
            ),
        )
        lines = (result.stdout + result.stderr).splitlines()
        return float(json.loads(next(line for line in lines if '"speed_tg"' in line))["speed_tg"])
    result = run(
        *(options.llama_bench, *common, "-o", "json", "-r", 1),
        *("-p", case.prompt, "-n", case.reply, "-d", case.depth),
        *(["--no-warmup"] if case.prompt > LONG_PROMPT else []),
    )
    return float(json.loads(result.stdout)[0]["avg_ts"])


def spread(rates: list[float]) -> str:
    return f"{statistics.median(rates):.1f} ({min(rates):.1f} to {max(rates):.1f})"


def measure_limits(options: argparse.Namespace) -> Any:
    return json.loads(run(options.build / "cpu_limits", options.threads).stdout)


def compare(options: argparse.Namespace, model: Path, name: str) -> None:
    limits = measure_limits(options)  # on shared machines they change by the minute
    case = CASES[name](options)
    ours, theirs = [], []
    for _ in range(options.repeats):
        ours.append(time_quern(options, model, case))
        if options.llama_bench and model.is_file():
            theirs.append(time_peer(options, model, case))
    rates = [result.rate for result in ours]
    rate, middle = statistics.median(rates), sorted(ours, key=lambda r: r.rate)[len(ours) // 2]
    peak_rate, bandwidth, share = limits["multiply_adds"], limits["bytes"], ""
    if case.prompt and peak_rate:
        share = f"{middle.multiply_adds / peak_rate:.0%} of {peak_rate / 1e9:.0f} G/s"
    elif case.reply and case.streams == 1:
        share = f"{rate * middle.step_bytes / bandwidth:.0%} of {bandwidth / 1e9:.1f} GB/s"
    peer = f"{spread(theirs)} | {rate / statistics.median(theirs):.2f}" if theirs else " | "
    peak = max(result.peak_bytes for result in ours) / 1e6
    print(
        f"| {model.name} | {name} | {spread(rates)} | {peer} | {share} | {peak:.0f} |", flush=True
    )
    if options.profile:
        print(middle.profile, file=sys.stderr, flush=True)


CASES: dict[str, Callable[[argparse.Namespace], Case]] = {
    "prefill": lambda options: Case(prompt=options.prompt),
    "decode": lambda options: Case(reply=options.reply),
    "deep": lambda options: Case(reply=options.reply, depth=options.depth),
    "streams": lambda options: Case(reply=options.reply, streams=options.streams),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "models", nargs="+", type=Path, help="GGUF files; folders run on Quern alone"
    )
    parser.add_argument("--llama-bench", type=Path, help="with llama-batched-bench beside it")
    parser.add_argument(
        "--build", type=Path, default=ROOT / "build", help="holds quern and cpu_limits"
    )
    parser.add_argument("--cases", nargs="+", choices=CASES, default=["prefill", "decode"])
    parser.add_argument("--threads", type=int, default=0, help="default: one for each core")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--prompt", type=int, default=512, help="tokens of the prefill case")
    parser.add_argument("--reply", type=int, default=32, help="tokens of the other cases")
    parser.add_argument("--depth", type=int, default=8192, help="of the deep case")
    parser.add_argument("--streams", type=int, default=8, help="of the streams case")
    parser.add_argument("--profile", action="store_true", help="show the time of each op")
    options = parser.parse_args()
    if min(options.repeats, options.prompt, options.reply, options.streams) < 1:
        parser.error("--repeats, --prompt, --reply and --streams must be at least 1")

    limits = measure_limits(options)
    options.threads = limits["threads"]
    print(
        f"{options.threads} threads read {limits['bytes'] / 1e9:.1f} GB/s, and peak at "
        f"{limits['multiply_adds'] / 1e9:.0f} G multiply-adds/s ({limits['instruction']}).\n"
        f"Tokens/s: the median of {options.repeats}, and the range.\n\n"
        "| Model | Case | Quern | llama.cpp | Ratio | Quern's share | Quern's peak MB |\n"
        "|---|---|---|---|---|---|---|",
        flush=True,
    )
    for model in options.models:
        for name in options.cases:
            compare(options, model, name)


if __name__ == "__main__":
    main()

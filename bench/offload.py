#!/usr/bin/env python3
"""Times decoding of mixtures of experts that do not fit an NVIDIA GPU's budget, beside llama.cpp.

A case is a GGUF file, a budget, and the least -ncmoe with which llama.cpp fits that budget. The
table gives the most GPU memory that each program used, so the card should be otherwise idle:
    bench/offload.py --case 26b-a4b-standin.gguf 4G 26 --llama-bench path/to/llama-bench
"""

import argparse
import json
import statistics
import subprocess
from pathlib import Path
from typing import Any

from gpu import run

WATCH = ("nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits")


def run_watched(*command: object) -> tuple[Any, int]:
    """The command's JSON output, and the most MiB that were in use on the GPU meanwhile."""
    with subprocess.Popen([*WATCH, "--loop-ms=250"], stdout=subprocess.PIPE, text=True) as watch:
        try:
            result = json.loads(run(*command))
        finally:
            watch.terminate()
        return result, max(map(int, watch.communicate()[0].split()), default=0)


def time_quern(options: argparse.Namespace, model: str, *more: str) -> tuple[float, str]:
    result, used = run_watched(
        *(options.quern, "bench", model, "--device", "cuda", "--threads", options.threads, *more),
        *("-p", 0, "-n", options.n, "-r", options.r, "--json"),
    )
    hits, copied = result.get("gpu_expert_hit_rate", 1), result.get("gpu_expert_bytes_per_token", 0)
    return result["decode_tps"], f"{hits:.0%} | {copied / 1e6:,.0f} MB | {used:,}"


def time_peer(options: argparse.Namespace, model: str, layers: str) -> tuple[float, int]:
    (result,), used = run_watched(
        *(options.llama_bench, "-m", model, "-ncmoe", layers, "-t", options.threads, "-fa", 1),
        *("-p", 0, "-n", options.n, "-r", options.r, "-o", "json"),
    )
    return statistics.median(result["samples_ts"]), used


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--case", nargs=3, action="append", required=True, metavar=("MODEL", "BUDGET", "NCMOE")
    )
    parser.add_argument("--quern", default="build/quern")
    parser.add_argument("--llama-bench", metavar="PATH", help="time llama.cpp too")
    parser.add_argument("--bus-rate", default="12GB", help="of Quern's second run")
    parser.add_argument("--threads", type=int, default=8)
    parser.add_argument("-n", type=int, default=128, help="tokens of decode")
    parser.add_argument("-r", type=int, default=3, help="repeats, of which the median is given")
    options = parser.parse_args()

    columns = ["Model", "Budget", "Program", "Decode", "Ratio", "Hits", "Copied a token", "MiB"]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|", flush=True)
    buses = {"Quern": (), f"Quern, bus at {options.bus_rate}": ("--bus-rate", options.bus_rate)}
    for model, budget, layers in options.case:
        row, peer = f"| {Path(model).stem} | {budget} |", None
        if options.llama_bench:
            peer, used = time_peer(options, model, layers)
            print(f"{row} llama.cpp, -ncmoe {layers} | {peer:.1f} | | | | {used:,} |", flush=True)
        for name, bus in buses.items():
            rate, details = time_quern(options, model, "--gpu-memory", budget, *bus)
            ratio = f"{rate / peer:.2f}" if peer else ""
            print(f"{row} {name} | {rate:.1f} | {ratio} | {details} |", flush=True)


if __name__ == "__main__":
    main()

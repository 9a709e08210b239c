#!/usr/bin/env python3
"""Times a mixture of experts from a cold disk cache, under a memory cap that counts the page cache.

Needs root on Linux, to make a control group. Example:
    bench/streaming.py 26b-a4b-standin.gguf --cap 2 --cap 3 --llama-bench path/to/llama-bench

With --trace it instead compares decode, on the model's own routing and on the recorded one, with
what the disk allows: its rate before and after the run, over the bytes that a token misses.
"""

import argparse
import itertools
import json
import mmap
import os
import random
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

GIB = 1 << 30


@contextmanager
def memory_cap(size: int) -> Iterator[Path]:
    """A new control group; under cgroup v1 it lies inside this process's own."""
    lines = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    version_1 = [group for _, controllers, group in lines if "memory" in controllers.split(",")]
    parent = "/sys/fs/cgroup/memory" + version_1[0] if version_1 else "/sys/fs/cgroup"
    group = Path(parent) / f"quern-bench-{os.getpid()}"
    group.mkdir()
    try:
        (group / ("memory.limit_in_bytes" if version_1 else "memory.max")).write_text(str(size))
        yield group
    finally:
        group.rmdir()


def run_cold(command: list[str], model: Path, cap: int) -> Any:
    """The command's JSON output, or None if the kernel killed it."""
    with model.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    with memory_cap(cap) as group:
        enter = ["sh", "-c", 'echo $$ >"$0" && exec "$@"', str(group / "cgroup.procs")]
        result = subprocess.run(enter + command, capture_output=True, text=True, check=False)
    if result.returncode == -9:
        return None
    if result.returncode:
        raise SystemExit(result.stderr.strip())
    return json.loads(result.stdout)


def disk_rate(model: Path, threads: int = 8, reads: int = 64, size: int = 3 << 20) -> float:
    """Bytes a second in direct reads of an expert's size, from random places."""
    descriptor = os.open(model, os.O_RDONLY | os.O_DIRECT)
    places = model.stat().st_size // size

    def read(_: int) -> int:
        memory = mmap.mmap(-1, 3 * size, flags=mmap.MAP_PRIVATE)
        memory.madvise(mmap.MADV_HUGEPAGE)  # as Quern does; small pages can be far slower
        room = memoryview(memory)[size : 2 * size]
        return sum(
            os.preadv(descriptor, [room], random.randrange(places) * size) for _ in range(reads)
        )

    start = time.perf_counter()
    with ThreadPoolExecutor(threads) as pool:
        total = sum(pool.map(read, range(threads)))
    os.close(descriptor)
    return total / (time.perf_counter() - start)


def describe(result: Any, disk: float) -> str:
    if result is None:
        return "killed"
    parts = [f"peak {result['peak_rss_bytes'] / GIB:.2f} GiB"]
    if result["prefill_tps"]:
        parts.append(f"prefill {result['prefill_tps']:.1f} tokens/s")
    if result["decode_tps"]:
        rate = result["decode_tps"] * result["expert_bytes_per_token"]
        parts.append(
            f"decode {result['decode_tps']:.2f} tokens/s, {result['expert_hit_rate']:.0%} hits, "
            f"reading {rate / 1e9:.2f} GB/s ({rate / disk:.0%} of the disk's rate)"
        )
    return f"{'; '.join(parts)} ({result['weights']} weights)"


def compare_with_disk(options: argparse.Namespace, cap: float, routing: str) -> str:
    command = [options.forced_routing, str(options.model), options.trace, "cpu", "0", "0", routing]
    before = disk_rate(options.model)
    result = run_cold(command, options.model, int(cap * GIB))
    after = disk_rate(options.model)
    if result is None:
        return "killed"
    missed, speed = result["missed_bytes"], result["decode_tps"]
    if not missed:
        return f"decode {speed:.2f} tokens/s, with no misses"
    allowed = (before + after) / 2 / missed
    return (
        f"decode {speed:.2f} tokens/s, {speed / allowed:.0%} of the {allowed:.2f} that the disk "
        f"allows ({before / 1e9:.2f} GB/s before, {after / 1e9:.2f} after); "
        f"{result['hit_rate']:.0%} hits; a token misses {missed / 1e6:.0f} MB and reads "
        f"{result['read_bytes'] / 1e6:.0f}; {result['wait_share']:.0%} of the time waiting"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path, help="a GGUF file")
    parser.add_argument("--cap", type=float, action="append", required=True, help="in GiB")
    parser.add_argument("--quern", default="build/quern")
    parser.add_argument("--llama-bench", help="its decode is timed under the largest cap")
    parser.add_argument("-p", default="2048", help="tokens of prefill")
    parser.add_argument("-n", default="48", help="tokens of decode")
    parser.add_argument("--depth", default="0", help="tokens in the context before decoding")
    parser.add_argument("--trace", help="a recorded routing, as bench_forced_routing takes")
    parser.add_argument("--forced-routing", default="build/bench_forced_routing")
    options = parser.parse_args()

    if options.trace:
        for cap, routing in itertools.product(options.cap, ("own", "trace")):
            figures = compare_with_disk(options, cap, routing)
            print(f"under {cap:g} GiB, {routing} routing: {figures}", flush=True)
        return
    disk = disk_rate(options.model)
    print(f"disk: {disk / 1e9:.2f} GB/s", flush=True)
    ours = [options.quern, "bench", str(options.model), "--device", "cpu", "--context", "4096"]
    ours += ["-p", options.p, "-n", options.n, "--depth", options.depth, "-r", "1", "--json"]
    for cap in options.cap:
        result = run_cold(ours, options.model, int(cap * GIB))
        print(f"quern under {cap:g} GiB: {describe(result, disk)}", flush=True)
    if options.llama_bench:
        peer = [options.llama_bench, "-m", str(options.model), "--repack", "0", "-p", "0"]
        peer += ["-n", options.n, "-r", "1", "-o", "json"]
        result = run_cold(peer, options.model, int(max(options.cap) * GIB))
        speed = f"decode {result[0]['avg_ts']:.2f} tokens/s" if result else "killed"
        print(f"llama.cpp under {max(options.cap):g} GiB: {speed}")


if __name__ == "__main__":
    main()

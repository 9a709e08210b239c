#!/usr/bin/env python3
"""Runs the GPU tests, then times stand-ins of the published models on the GPU.

In a checkout it first builds what it needs. With --bundle it only writes that to a folder, which
runs the same way on any x86-64 Linux host with an NVIDIA driver, Python and numpy.
"""

import argparse
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
TESTS = (
    "backends_ops",
    "backends_recurrent",
    "backends_repeatable",
    "backends_feed",
    "backends_draw",
)
PROFILES = ("sm75", "sm86", "sm89", "sm120")
SHAPES = ("qwen2.5-0.5b", "e2b", "e4b", "26b-a4b", "31b")


@dataclass(frozen=True)
class Case:
    name: str
    options: str
    peer_options: str | None  # for llama-bench, if it can do the same
    shapes: tuple[str, ...]
    cold: bool = False  # the file is dropped from the page cache first


CASES = (
    Case("decode", "-p 0 -n 128", "-p 0 -n 128", SHAPES),
    Case("prefill of 4,096", "-p 4096 -n 0", "-p 4096 -n 0", SHAPES),
    Case("prefill of 4,096, cold", "-p 4096 -n 0", None, ("e4b",), cold=True),
    # With this budget the per-layer embeddings stay in the file.
    Case("the same in 8 GiB", "-p 4096 -n 0 --gpu-memory 8G", None, ("e4b",), cold=True),
    Case("prefill of 32,768", "-p 32768 -n 0", "-p 32768 -n 0", ("e4b", "26b-a4b")),
    Case("decode at depth 32,768", "-p 0 -n 128 --depth 32768", "-p 0 -n 128 -d 32768", ("e4b",)),
    Case("32 streams", "-p 0 -n 128 --depth 256 --parallel 32", None, ("e4b", "26b-a4b")),
)


def run(*command: object, **environment: str) -> str:
    words = [str(word) for word in command]
    try:
        result = subprocess.run(
            words, capture_output=True, text=True, env=os.environ | environment, check=False
        )
    except OSError as error:
        sys.exit(f"cannot run {words[0]}: {error.strerror}")
    if result.returncode != 0:
        output = (result.stdout + result.stderr)[-3000:]
        sys.exit(f"{' '.join(words)}: status {result.returncode}\n{output}")
    return result.stdout


def codec_libraries() -> set[str]:
    """What reads PNG and WAV. Programs open these at run time, so ldd does not list them."""
    names = ("libpng16.so.16", "libsndfile.so.1")
    codecs = [run("cc", f"-print-file-name={name}").strip() for name in names]
    needed = re.findall(r"=> (/\S+)", run("ldd", *codecs))
    return {path for path in (*codecs, *needed) if not re.search(r"/lib[cm]\.so", path)}


def write_bundle(folder: Path, build: Path, profiles: bool) -> None:
    print(f"Building in {build}", file=sys.stderr)
    run(
        "cmake",
        "-S",
        HERE.parent,
        "-B",
        build,
        "-DQUERN_PORTABLE=ON",
        "-DQUERN_CUDA=ON",
        f"-DQUERN_CUDA_PROFILES={'75;80;90' if profiles else ''}",
    )
    run("cmake", "--build", build, "-j", os.cpu_count() or 1, "--target", "quern", *TESTS)
    folder.mkdir(parents=True, exist_ok=True)
    programs = [build / "quern", *(build / "tests" / test for test in TESTS)]
    cmocka = re.findall(r"=> (\S*libcmocka\S*)", run("ldd", programs[-1]))
    for path in (*programs, *cmocka, *codec_libraries(), HERE / "gpu.py", HERE / "standin.py"):
        shutil.copy(path, folder)
    shutil.copytree(HERE.parent / "tools" / "synthetic", folder / "synthetic", dirs_exist_ok=True)


def run_tests(bundle: Path, profile: str, sanitize: bool) -> None:
    libraries = os.pathsep.join(filter(None, (str(bundle), os.environ.get("LD_LIBRARY_PATH"))))
    settings = {"QUERN_TEST_DEVICE": "cuda", "QUERN_CUDA": profile, "LD_LIBRARY_PATH": libraries}
    for tool in (None, "memcheck", "racecheck") if sanitize else (None,):
        prefix = ("compute-sanitizer", "--error-exitcode", 1, "--tool", tool) if tool else ()
        for test in TESTS:
            run(*prefix, bundle / test, **settings)
            print(" ".join(filter(None, (test, "passed", profile, tool))), flush=True)


def drop_from_page_cache(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def time_quern(bundle: Path, model: Path, case: Case, profile: str) -> float | None:
    options = ("--device", "cuda", "--json", *case.options.split())
    if case.cold:
        drop_from_page_cache(model)
    result = json.loads(run(bundle / "quern", "bench", model, *options, QUERN_CUDA=profile))
    if case.cold and result["disk_read_bytes"] < model.stat().st_size / 4:
        print(f"{model} stayed in memory; give --scratch a folder on a disk", file=sys.stderr)
        return None
    return float(result.get("prefill_tps") or result["decode_tps"])


def time_peer(program: Path | None, model: Path, case: Case) -> float | None:
    if not program or not case.peer_options:
        return None
    options = ("-fa", 1, "-ub", 2048, "-r", 3, "-o", "json", *case.peer_options.split())
    (result,) = json.loads(run(program, "-m", model, *options))
    return float(statistics.median(result["samples_ts"]))


def measure(bundle: Path, options: argparse.Namespace) -> None:
    profiles = ["", *options.profiles]
    for profile in profiles:
        run_tests(bundle, profile, options.sanitize)
    card = run("nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader")
    print(f"\nTokens a second on {options.type} stand-ins, medians of 3: {card.strip()}\n")
    columns = ["Shape", "Case", "Quern", *options.profiles, "llama.cpp"]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for shape in options.shapes:
        with tempfile.TemporaryDirectory(dir=options.scratch) as folder:
            model = Path(folder, "model.gguf")
            run(sys.executable, bundle / "standin.py", shape, model, "--type", options.type)
            for case in (case for case in CASES if shape in case.shapes):
                rates = [time_quern(bundle, model, case, p) for p in profiles]
                rates.append(time_peer(options.llama_bench, model, case))
                cells = " | ".join(f"{rate:,.0f}" if rate else "" for rate in rates)
                print(f"| {shape} | {case.name} | {cells} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bundle", type=Path, metavar="FOLDER", help="write a bundle and stop")
    parser.add_argument("--build", type=Path, default=HERE.parent / "build" / "gpu")
    parser.add_argument("--shapes", nargs="*", choices=SHAPES, default=SHAPES)
    parser.add_argument("--scratch", type=Path, help="for stand-ins; 31b needs 18 GB")
    parser.add_argument("--type", default="q4_0", help="of the stand-ins' matrices")
    parser.add_argument(
        "--profiles",
        nargs="*",
        choices=PROFILES,
        default=(),
        help="run as these cards too; needs a Hopper GPU",
    )
    parser.add_argument("--llama-bench", type=Path, metavar="PATH", help="time llama.cpp too")
    parser.add_argument("--sanitize", action="store_true", help="test under compute-sanitizer too")
    options = parser.parse_args()
    if (HERE / "quern").is_file():
        if options.bundle:
            parser.error("this is a bundle already")
        measure(HERE, options)
    elif options.bundle:
        write_bundle(options.bundle, options.build, bool(options.profiles))
    else:
        write_bundle(options.build / "bundle", options.build, bool(options.profiles))
        measure((options.build / "bundle").resolve(), options)


if __name__ == "__main__":
    main()

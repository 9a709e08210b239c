#!/usr/bin/env python3
"""Runs the GPU tests, and then gpu_speeds.py, which gets any options that are not listed here.

In a checkout it first builds what it needs. With --bundle it only writes that to a folder, which
runs the same way on any x86-64 Linux host with an NVIDIA driver, Python and numpy.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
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
    scripts = [HERE / name for name in ("gpu.py", "gpu_speeds.py", "standin.py")]
    for path in (*programs, *cmocka, *codec_libraries(), *scripts):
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


def measure(bundle: Path, options: argparse.Namespace, more: list[str]) -> None:
    for profile in ("", *options.profiles):
        run_tests(bundle, profile, options.sanitize)
    script, quern = str(bundle / "gpu_speeds.py"), str(bundle / "quern")
    command = [sys.executable, script, "--quern", quern, "--profiles", *options.profiles, *more]
    sys.exit(subprocess.run(command, check=False).returncode)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bundle", type=Path, metavar="FOLDER", help="write a bundle and stop")
    parser.add_argument("--build", type=Path, default=HERE.parent / "build" / "gpu")
    parser.add_argument(
        "--profiles",
        nargs="*",
        choices=PROFILES,
        default=(),
        help="run as these cards too; needs a Hopper GPU",
    )
    parser.add_argument("--sanitize", action="store_true", help="test under compute-sanitizer too")
    options, more = parser.parse_known_args()
    if (HERE / "quern").is_file():
        if options.bundle:
            parser.error("this is a bundle already")
        measure(HERE, options, more)
    elif options.bundle:
        write_bundle(options.bundle, options.build, bool(options.profiles))
    else:
        write_bundle(options.build / "bundle", options.build, bool(options.profiles))
        measure((options.build / "bundle").resolve(), options, more)


if __name__ == "__main__":
    main()

"""Completes the archive: copies beside an installed Quern the libraries that it links or opens, the
files that those need and their licences, and checks that nothing asks for too new a glibc."""

import argparse
import json
import re
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).parents[2]
GLIBC = re.compile(r"ld-linux.*|lib(c|m|dl|pthread|resolv|rt|util)\.so\.\d")
# OpenBLAS is large and serves only calibration; MoltenVK is for Macs.
LEFT_OUT = {"openblas", "MoltenVK"}
# The chat page's libraries, by Debian's packages.
JAVASCRIPT = {
    "libjs-highlight.js": ["highlight.js/highlight.min.js"],
    "libjs-katex": ["katex/katex.mjs", "katex/katex.min.css"],
    "fonts-katex": ["katex/fonts/*.woff2"],
}
# Those that the chat's line editor should know.
TERMINALS = re.compile(
    r"(alacritty|ansi|dumb|foot|ghostty|gnome|kitty|konsole|linux|putty|rxvt|screen|st|tmux"
    r"|vt100|vt220|vte|wezterm|xterm)(.xterm)?(-(unicode-)?256color|-direct|-unicode)?"
)


def output(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, target)


def needed(file: Path) -> list[str]:
    names = output("patchelf", "--print-needed", file).split()
    return [name for name in names if not GLIBC.fullmatch(name) and "libquern." not in name]


def opened_at_run_time(folder: Path) -> Iterator[str]:
    """The files of `folder` that the sources name in library_load."""
    sources = (path for top in ("src", "apps") for path in (ROOT / top).rglob("*.c"))
    names = {x for path in sources for x in re.findall(r'library_load\("(\w+)"', path.read_text())}
    for name in sorted(names - LEFT_OUT):
        yield output("patchelf", "--print-soname", folder / f"lib{name}.so").strip()


def bundle_libraries(folder: Path, prefix: Path, glibc: str) -> list[Path]:
    """Returns the files of `folder` that were copied."""
    own = [prefix / "bin/quern", (prefix / "lib/libquern.so").resolve()]
    opened = list(opened_at_run_time(folder))
    names = list(dict.fromkeys(opened + [name for file in own for name in needed(file)]))
    for name in names:  # it grows
        names += [each for each in needed(folder / name) if each not in names]

    # A process has one library of each name, and Python or a GPU's driver may load the system's
    # libstdc++, say, which is older or newer. So ours get names of their own.
    private = {x: x if x in opened else x.replace(".so", "-quern.so") for x in names}
    copies = [prefix / "lib/quern" / private[name] for name in names]
    for name, file in zip(names, copies, strict=True):
        copy(folder / name, file)
    for file in own + copies:
        check_glibc(file, glibc)
        output("strip", "--strip-unneeded", file)
        for name in needed(file):
            output("patchelf", "--replace-needed", name, private[name], file)
        search = "$ORIGIN/../lib:$ORIGIN/../lib/quern" if file in own else "$ORIGIN"
        # Unlike a RUNPATH, an RPATH comes before the user's LD_LIBRARY_PATH.
        output("patchelf", "--force-rpath", "--set-rpath", search, file)
        if file in copies:
            output("patchelf", "--set-soname", file.name, file)
    return [folder / name for name in names]


def check_glibc(file: Path, glibc: str) -> None:
    limit = [*map(int, glibc.split("."))]
    for version in re.findall(r"Name: GLIBC_(\S+)", output("readelf", "--version-info", file)):
        if not version[0].isdigit() or [*map(int, version.split("."))] > limit:
            raise SystemExit(f"{file} needs glibc {version}, and the archive is for {glibc}")


def conda_notices(environment: Path, files: list[Path], licences: Path) -> Iterator[str]:
    """Copies the licences of the packages that hold `files`, and gives a line for each."""
    wanted = {str(file.resolve().relative_to(environment)) for file in files}
    for record in sorted(environment.glob("conda-meta/*.json")):
        package = json.loads(record.read_text())
        if wanted.isdisjoint(package["files"]):
            continue
        wanted -= {*package["files"]}
        name, folder = package["name"], Path(package["extracted_package_dir"], "info/licenses")
        if folder.is_dir():
            shutil.copytree(folder, licences / name)
        else:  # GCC's libraries install only their exception to the GPL
            (exception,) = (each for each in package["files"] if "LIBRARY.EXCEPTION" in each)
            copy(environment / exception, licences / name / "RUNTIME.LIBRARY.EXCEPTION")
        yield f"{name} {package['version']} (conda-forge, {package['build']}): {package['license']}"
    if wanted:
        raise SystemExit(f"no licence is known for {', '.join(sorted(wanted))}")


def bundle_javascript(prefix: Path, licences: Path) -> Iterator[str]:
    system = Path("/usr/share/javascript")
    for package, patterns in JAVASCRIPT.items():
        for pattern in patterns:
            if not (files := list(system.glob(pattern))):
                raise SystemExit(f"{package} has no {system / pattern}")
            for file in files:
                copy(file, prefix / "share/quern/javascript" / file.relative_to(system))
        copy(Path("/usr/share/doc", package, "copyright"), licences / package / "copyright")
        version = output("dpkg-query", "-Wf", "${Version}", package)
        yield f"{package} {version} (apt): as its folder says"


def bundle_terminals(source: Path, target: Path) -> None:
    for file in source.glob("*/*"):
        if TERMINALS.fullmatch(file.name):
            copy(file, target / file.relative_to(source))
    for name in ("ghostty", "kitty"):  # they call themselves xterm-NAME
        copy(next(source.glob(f"*/{name}")), target / f"{ord('x'):x}" / f"xterm-{name}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="the folder that build.sh fills")
    parser.add_argument("prefix", type=Path, help="where Quern is installed")
    parser.add_argument("--glibc", required=True, help="the oldest that must do")
    options = parser.parse_args()
    build, prefix = options.build, options.prefix
    environment, licences = build / "root/opt/quern", prefix / "share/doc/quern/licences"

    files = bundle_libraries(environment / "lib", prefix, options.glibc)
    certificates = environment / "ssl/cacert.pem"
    copy(certificates, prefix / "share/quern/cacert.pem")
    bundle_terminals(environment / "share/terminfo", prefix / "share/quern/terminfo")
    packaged = [file for file in files if not re.match(r"lib(av(?!if)|swresample)", file.name)]
    lines = [*conda_notices(environment, [*packaged, certificates], licences)]
    cuda_runtime = next((build / "tools").glob("targets/*/lib/libcudart_static.a"))
    lines += conda_notices(build / "tools", [cuda_runtime], licences)
    lines += bundle_javascript(prefix, licences)
    ffmpeg = build / "ffmpeg/source"
    copy(ffmpeg / "COPYING.LGPLv2.1", licences / "ffmpeg/COPYING.LGPLv2.1")
    lines.append(f"ffmpeg {(ffmpeg / 'RELEASE').read_text().strip()} (apt): LGPL-2.1-or-later")
    copy(Path("/usr/share/common-licenses/GPL-3"), licences / "GPL-3")
    preface = (Path(__file__).parent / "licences.txt").read_text()
    (licences / "README").write_text("\n".join([preface, *sorted(lines), ""]))


if __name__ == "__main__":
    main()

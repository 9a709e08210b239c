"""Turns a model's name into its path. The `quern` command knows the names, and downloads."""

import contextlib
import os
import shutil
import subprocess
import sys

from ._library import c_string, library_file
from .errors import FileError

FileName = str | os.PathLike[str]
_FAULT = "quern: "


def _command() -> str | None:
    """The one that was built or installed with the library, or else the one on the PATH."""
    folder = os.path.dirname(library_file())
    beside = [folder, os.path.join(folder, "..", "bin")] if folder else []
    return shutil.which("quern", path=os.pathsep.join(beside + os.get_exec_path()))


def _relay(descriptor: int) -> str:
    """Shows the command's progress, and returns its complaint."""
    fault = ""
    # A terminal that has been closed reads as an error.
    with open(descriptor, errors="replace", newline="") as lines, contextlib.suppress(OSError):
        for line in lines:
            if _FAULT in line:
                fault = line.partition(_FAULT)[2].strip()
            else:
                print(line, end="", file=sys.stderr, flush=True)
    return fault


def locate(what: str, model: FileName) -> bytes:
    """A `pathlib.Path` is never a name, and a file that exists wins over one."""
    given = c_string(what, os.fsencode(model))
    if not isinstance(model, str) or os.path.exists(given) or model.startswith(("/", ".")):
        return given
    if not (command := _command()):
        raise FileError(f"{model}: no such file or folder, and a name needs the `quern` command")
    # The command draws its progress bar only on a terminal.
    reader, writer = os.openpty() if sys.stderr and sys.stderr.isatty() else os.pipe()
    try:
        child = subprocess.Popen(
            [command, "path", "--", given], stdout=subprocess.PIPE, stderr=writer
        )
    finally:
        os.close(writer)
    with child:
        try:
            fault = _relay(reader)
            path = child.communicate()[0].removesuffix(b"\n")
        finally:
            child.kill()  # if Python was interrupted; the download resumes next time
    if child.returncode:
        raise FileError(fault or f"`quern path {model}` ended with status {child.returncode}")
    return path

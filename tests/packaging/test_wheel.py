"""The wheel, made of the build under test and installed into a new virtual environment."""

import sys
from pathlib import Path

import numpy as np

from synthetic.tiny import converted_path

ROOT = Path(__file__).parents[2]
SCRIPT = """
import sys, libquern
model = libquern.Model(sys.argv[1], device="cpu", tokenizer=False)
print(len(model.generate([5], max_tokens=3, ignore_end=True).wait().tokens))
print(libquern._library.library_file(), libquern._names._command(), sep="\\n")
"""


def test_pip_installs_the_library_the_package_and_the_command(shell, quern, prefix, tmp_path):
    pip, venv = [sys.executable, "-m", "pip", "--quiet"], tmp_path / "venv"
    offline = ["--no-index", "--no-deps"]
    build = ["wheel", *offline, "--no-build-isolation", "-w", tmp_path, ROOT]
    shell(*pip, *build, QUERN_WHEEL_PREFIX=prefix)
    (wheel,) = tmp_path.glob("libquern-*.whl")
    assert not wheel.name.endswith("-any.whl")
    shell(sys.executable, "-m", "venv", "--without-pip", venv)
    shell(*pip, "--python", venv / "bin/python", "install", *offline, wheel)

    assert shell(venv / "bin/quern", "--version") == quern("--version").stdout
    env = {"PYTHONPATH": Path(np.__file__).parents[1], "QUERN_LIBRARY": ""}
    said = shell(venv / "bin/python", "-c", SCRIPT, converted_path("mlx-gemma3-4bit"), **env)
    count, library, command = said.splitlines()
    assert count == "3" and Path(library).parent.samefile(venv / "lib")
    assert Path(command).samefile(venv / "bin/quern")

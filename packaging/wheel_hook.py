"""Puts the program and the library into the wheel, so that pip installs them into its prefix.

They are built here as `make install` builds them. `make dist` gives its archive's files instead, in
QUERN_WHEEL_PREFIX, and the systems that they suit in QUERN_WHEEL_PLATFORM.
"""

import os
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# A wheel has no links, so the library goes by the name that programs ask for.
PARTS = ["lib/libquern.so.0", "lib/libquern.0.dylib", "lib/quern", "share/quern", "share/man"]
PARTS += ["share/doc/quern/licences", "share/bash-completion", "share/fish", "share/zsh"]


def build(root: Path) -> Path:
    folder = Path("build/wheel")
    prefix = root / folder / "prefix"
    shutil.rmtree(prefix, ignore_errors=True)
    # pip's PYTHONPATH is meant for this process, not for the pip that may fetch nvcc.
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    options = f"-DCMAKE_INSTALL_LIBDIR=lib -DQUERN_CUDA_PROFILES= {env.get('CMAKE_OPTIONS', '')}"
    make = ["make", "installable", f"BUILD={folder}", f"CMAKE_OPTIONS={options}"]
    subprocess.run(make, cwd=root, env=env, check=True)
    install = ["cmake", "--install", str(root / folder), "--prefix", str(prefix)]
    subprocess.run(install, env={**env, "DESTDIR": ""}, check=True)
    return prefix


class Hook(BuildHookInterface):  # type: ignore[misc]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        prefix = Path(os.environ.get("QUERN_WHEEL_PREFIX") or build(Path(self.root)))
        platform = os.environ.get("QUERN_WHEEL_PLATFORM") or sysconfig.get_platform()
        build_data["tag"] = f"py3-none-{re.sub('[-.]', '_', platform)}"
        build_data["pure_python"] = False
        build_data["shared_scripts"][str(prefix / "bin/quern")] = "quern"
        for part in PARTS:
            if (prefix / part).exists():
                build_data["shared_data"][str((prefix / part).resolve())] = part

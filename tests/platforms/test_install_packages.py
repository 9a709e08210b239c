"""tools/install_packages.sh on mock systems, whose commands only say what they were asked."""

import shutil
import subprocess
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "tools" / "install_packages.sh"
DEBIAN = {
    "uname": "echo Linux",
    "id": "echo 1000",
    "apt-get": 'echo "apt-get $*" >>"$LOG"',
    "dpkg-query": "case $4 in cmake | libpcre2-dev) exit 1 ;; *) echo installed ;; esac",
}
COMMAND = "apt-get install -y --no-install-recommends cmake libpcre2-dev"


@pytest.fixture
def install(tmp_path):
    """Runs the script with nothing on the PATH but these mocks and plain text tools."""

    def run(mocks, *groups):
        for tool in ("dirname", "env", "grep", "true", "echo"):
            (tmp_path / tool).symlink_to(shutil.which(tool))
        for name, body in mocks.items():
            (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
            (tmp_path / name).chmod(0o755)
        (log := tmp_path / "log").touch()
        env = {"PATH": tmp_path, "LOG": log}
        result = subprocess.run(
            [SCRIPT, *(groups or ["build"])], env=env, capture_output=True, text=True
        )
        return result, log.read_text().splitlines()

    return run


def test_sudo_installs_only_what_is_missing(install):
    result, calls = install(DEBIAN | {"sudo": 'exec "$@"'})
    assert (result.returncode, calls) == (0, ["apt-get update -qq", f"{COMMAND} -qq"])


@pytest.mark.parametrize("sudo", [{}, {"sudo": "exit 1"}], ids=["absent", "refused"])
def test_without_sudo_it_prints_the_one_command(install, sudo):
    result, calls = install(DEBIAN | sudo)
    assert (result.returncode, calls) == (1, [])
    assert result.stderr.splitlines()[1:] == [f"  apt-get update && {COMMAND}"]


@pytest.mark.parametrize("offered", [True, False])
def test_the_one_command_has_the_optional_packages_that_are_offered(install, offered):
    lacking = DEBIAN["dpkg-query"].replace("cmake", "glslc | cmake")
    mocks = DEBIAN | {"dpkg-query": lacking, "apt-cache": f"exit {0 if offered else 100}"}
    result, _ = install(mocks, "build", "--optional", "vulkan")
    assert result.stderr.splitlines()[1:] == [f"  apt-get update && {COMMAND}{' glslc' * offered}"]


def test_without_sudo_it_goes_on_if_only_optional_packages_are_missing(install):
    mocks = DEBIAN | {"dpkg-query": '[ "$4" = glslc ] || echo installed', "apt-cache": "exit 0"}
    result, calls = install(mocks, "build", "--optional", "vulkan")
    assert (result.returncode, calls) == (0, [])
    assert result.stderr.startswith("Going on without vulkan.")


FEDORA = {
    "uname": "echo Linux",
    "id": "echo 1000",
    "dnf": 'echo "dnf $*" >>"$LOG"; case $* in *glslc*) exit 1 ;; esac',
    "rpm": 'case $3 in cmake | "pkgconfig(libavformat)" | glslc) exit 1 ;; esac',
}
ARCH = {
    "uname": "echo Linux",
    "id": "echo 1000",
    "pacman": """case $1$2 in
        -Tcmake | -Tffmpeg | -Tshaderc) exit 127 ;;
        -S*) echo "pacman $*" >>"$LOG"; case $* in *shaderc*) exit 1 ;; esac ;;
    esac""",
}


@pytest.mark.parametrize(
    ("system", "command", "asked"),
    [
        (FEDORA, "dnf install", [" cmake pkgconfig(libavformat)", " glslc"]),
        (ARCH, "pacman -S --needed", [" cmake ffmpeg", " shaderc"]),
    ],
    ids=["fedora", "arch"],
)
def test_an_optional_package_that_fails_keeps_no_other_out(install, system, command, asked):
    result, calls = install(system | {"sudo": 'exec "$@"'}, "build", "--optional", "vulkan")
    assert result.returncode == 0 and "Going on without vulkan." in result.stderr
    for call, packages in zip(calls, asked, strict=True):
        assert call.startswith(command) and call.endswith(packages)


@pytest.mark.parametrize(
    ("system", "command"),
    [
        (FEDORA, "dnf install cmake 'pkgconfig(libavformat)'"),
        (ARCH, "pacman -Syu --needed cmake ffmpeg"),
    ],
    ids=["fedora", "arch"],
)
def test_without_sudo_other_systems_get_their_own_command(install, system, command):
    result, calls = install(system)
    assert (result.returncode, calls) == (1, [])
    assert result.stderr.splitlines()[1:] == [f"  {command}"]


def test_homebrew_installs_only_what_is_missing(install):
    brew = 'if [ "$1" = list ]; then echo cmake; echo ninja-x; else echo "$*" >>"$LOG"; fi'
    result, (call,) = install({"uname": "echo Darwin", "brew": brew})
    assert result.returncode == 0
    assert call.startswith("install --quiet ninja pkgconf json-c ")
    assert not {"cmake", "-", "libjson-c-dev"} & set(call.split())


def test_a_mac_without_homebrew_is_told_where_to_get_it(install):
    result, _ = install({"uname": "echo Darwin"})
    assert result.returncode == 1
    assert "https://brew.sh" in result.stderr


def test_an_unknown_group_is_refused(install):
    result, calls = install(DEBIAN, "biuld")
    assert (result.returncode, calls) == (2, [])
    assert "'biuld'" in result.stderr

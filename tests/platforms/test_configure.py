"""How `make` chooses nvcc, on mock machines whose commands only say what they were asked."""

import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TOOLS = "dirname grep ln mkdir paste rm sed sort tee tr cat cp getconf"
# It knows the GPUs up to sm_LAST.
NVCC = """case $* in
    --version) echo 'Cuda compilation tools, release RELEASE, VRELEASE.1' ;;
    *sm_120*) [ LAST -ge 120 ] || { echo "nvcc fatal : Unsupported gpu 'compute_120'"; exit 1; } ;;
esac"""
# Its pip copies the mock wheels to the folder after --target.
PYTHON = """mkdir -p "$4/bin"; cp "$HOME/pip" "$4/bin" """
PIP = 'echo "$6" >>"$HOME/fetched"; [ -d "$HOME/wheels" ] && cp -R "$HOME/wheels" "$5"'


class Machine:
    def __init__(self, home):
        self.home, self.path = home, home / "bin"
        self.write("bin/cmake", 'printf "%s\\n" "$@" >>"$HOME/asked"')
        self.write("bin/python3", PYTHON)
        self.write("pip", PIP)
        self.add_nvcc("wheels/nvidia/cu13", "13.4")
        (home / "wheels/nvidia/cu13/lib").mkdir()
        (home / "wheels/nvidia/cu13/lib/libcudart.so.13").touch()
        self.write("build/quern", "echo Blue light scatters.")
        (home / "fetched").touch()
        for tool in TOOLS.split():
            (self.path / tool).symlink_to(shutil.which(tool))
        self.write("bin/uname", "echo Linux")

    def write(self, name, body):
        (file := self.home / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"#!/bin/sh\n{body}\n")
        file.chmod(0o755)

    def add_gpu(self, capability, driver):
        answer = f"case $1 in *compute_cap) echo {capability} ;; *) echo {driver}.65.06 ;; esac"
        self.write("bin/nvidia-smi", answer)

    def add_nvcc(self, folder, release, last=120):
        self.write(
            f"{folder}/bin/nvcc", NVCC.replace("RELEASE", release).replace("LAST", str(last))
        )

    def make_run(self, *variables):
        """Returns CMake's variables, and what was said last before the answer."""
        (self.home / "asked").unlink(missing_ok=True)
        env = {"PATH": self.path, "HOME": self.home, "CUDA_PATH": self.home / "cuda"}
        command = [shutil.which("make"), "-C", ROOT, "run", f"BUILD={self.home}/build", *variables]
        result = subprocess.run(command, env=env, capture_output=True, text=True)
        assert result.returncode == 0 and "Blue light" in result.stdout, result.stderr
        words = (self.home / "asked").read_text().splitlines()
        options = dict(word[2:].split("=") for word in words if word.startswith("-D"))
        return options, result.stderr.split("\n\nFor real work")[0].splitlines()[-1]

    def fetched(self):
        return (self.home / "fetched").read_text().splitlines()


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


def test_with_a_driver_alone_the_wheels_are_fetched_once(machine):
    machine.add_gpu("8.9", 580)
    for _ in range(2):
        options, _ = machine.make_run()
        assert (options["QUERN_CUDA"], options["CMAKE_CUDA_ARCHITECTURES"]) == ("ON", "89")
        assert options["CUDAToolkit_ROOT"].startswith(f"{machine.home}/.cache/quern/cuda-")
    assert [name.split("[")[0] for name in machine.fetched()] == ["cuda-toolkit"]


@pytest.mark.parametrize(
    ("capability", "driver", "release", "last", "used"),
    [
        ("8.6", 550, "12.4", 90, True),
        ("12.0", 580, "13.0", 120, True),
        ("12.0", 580, "12.4", 90, False),
        ("8.6", 580, "11.8", 90, False),
    ],
)
def test_a_toolkit_is_used_if_it_suits_the_gpu(machine, capability, driver, release, last, used):
    machine.add_gpu(capability, driver)
    machine.add_nvcc("cuda", release, last)
    options, _ = machine.make_run()
    assert options["QUERN_CUDA"] == "ON"
    assert (
        (options["CUDAToolkit_ROOT"] == f"{machine.home}/cuda") == used != bool(machine.fetched())
    )


@pytest.mark.parametrize(
    ("capability", "driver", "fault", "words"),
    [
        ("6.1", 580, None, "compute capability 7.5"),
        ("7.5", 470, None, "driver 470 is too old"),
        ("8.6", 550, None, "needs driver 580, and this machine has 550"),
        ("8.6", 550, "new toolkit", "needs driver 580, and this machine has 550"),
        ("8.6", 580, "offline", "could not be downloaded"),
        ("8.6", 580, "compiler", "error: unsupported GNU version"),
        ("8.6", 580, "driver", "Driver/library version mismatch"),
    ],
)
def test_a_gpu_that_gets_no_cuda_is_explained(machine, capability, driver, fault, words):
    machine.add_gpu(capability, driver)
    if fault == "new toolkit":
        machine.add_nvcc("cuda", "13.0")
    elif fault == "offline":
        shutil.rmtree(machine.home / "wheels")
    elif fault == "compiler":
        refusal = '[ "$1" = --version ] && echo release 13.4 || { echo "$WORDS"; exit 1; }'
        machine.write("wheels/nvidia/cu13/bin/nvcc", refusal.replace("$WORDS", words))
    elif fault == "driver":
        machine.write("bin/nvidia-smi", f"echo Failed to initialize NVML: {words}; exit 18")
    options, said = machine.make_run()
    assert options["QUERN_CUDA"] == "OFF"
    assert said.startswith("This build has no CUDA: ") and words in said


@pytest.mark.parametrize("has_gpu", [False, True])
def test_nothing_is_fetched_or_said_if_cuda_is_not_wanted(machine, has_gpu):
    if has_gpu:
        machine.add_gpu("8.9", 580)
    options, said = machine.make_run(*["CUDA=OFF"] * has_gpu)
    assert (options["QUERN_CUDA"], machine.fetched()) == ("OFF", []) and "CUDA" not in said

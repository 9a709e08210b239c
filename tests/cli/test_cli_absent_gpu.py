"""What `auto` says when the system shows a GPU that no back end can open."""

import shutil
import subprocess

import pytest

from synthetic.tiny import converted_path

# In a mount namespace, /dev is made to hold nothing but the file of a driver.
SCRIPT = 'mount -t tmpfs none /dev && mkdir /dev/dri && touch "/dev/$0" && exec "$@"'
UNSHARE = ["unshare", "--map-root-user", "--mount", "sh", "-c", SCRIPT]


@pytest.mark.linux("it needs namespaces")
@pytest.mark.parametrize(
    ("node", "device", "words"),
    [
        ("nvidiactl", "auto", ["CUDA", "NVIDIA"]),
        ("dri/renderD128", "auto", ["Vulkan"]),
        ("nvidiactl", "cpu", []),
        ("other", "auto", []),
    ],
)
def test_the_cpu_beside_a_gpu_is_explained(quern, node, device, words):
    if not shutil.which("unshare") or subprocess.run([*UNSHARE, node, "true"]).returncode:
        pytest.skip("this user may make no mount namespace")
    bench = [quern.path, "bench", converted_path("mlx-gemma3-4bit")]
    bench += ["-p", "1", "-n", "0", "-r", "1", "--device", device]
    result = subprocess.run([*UNSHARE, node, *bench], capture_output=True, text=True, check=True)
    warning = result.stderr.partition("Warning: running on cpu, since ")[2]
    assert any(word in warning for word in words) if words else "Warning" not in result.stderr

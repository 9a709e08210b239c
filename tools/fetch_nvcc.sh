#!/bin/sh
# Prints the folder of a CUDA toolkit made of NVIDIA's wheels, which it downloads on first use.
set -eu
# The first release that takes GCC 16, as Fedora and Arch have it.
version=13.4.3
folder=${XDG_CACHE_HOME:-$HOME/.cache}/quern/cuda-$version
toolkit=$folder/wheels/nvidia/cu13

if [ ! -e "$toolkit/lib/libcudart.so" ]; then
    "$(dirname "$0")/install_packages.sh" nvcc >&2
    echo "Downloading NVIDIA's CUDA compiler $version into $folder" >&2
    python3 -m venv --clear "$folder" >&2
    "$folder/bin/pip" install --quiet --disable-pip-version-check --target "$folder/wheels" \
        "cuda-toolkit[nvcc,crt,nvvm,cccl,cudart]==$version" >&2
    ln -s libcudart.so.13 "$toolkit/lib/libcudart.so" # the name by which CMake finds the libraries
fi
echo "$toolkit"

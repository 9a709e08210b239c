#!/usr/bin/env bash
# build.sh BUILD [CMAKE_OPTION...]: writes into BUILD an archive and a wheel that run on any Linux of
# this architecture with glibc 2.28 or later. It needs micromamba, and Debian or Ubuntu.
#
# The compilers and libraries are conda-forge's, which are made for old systems. CUDA 12.9 knows every
# supported GPU, and unlike CUDA 13 it works with drivers before 580.
set -euo pipefail
cd "$(dirname "$0")/../.."
here=packaging/dist
build=$(realpath -m "$1")
shift
export JOBS=${JOBS:-$(nproc)}
glibc=2.28 machine=$(uname -m)
platform=linux-${machine/x86_64/64}
tools=$build/tools
# The libraries believe that they are in /opt/quern, so they never read settings from a build's folder.
libraries=$build/root/opt/quern

command -v micromamba >/dev/null ||
    { echo "$0 needs micromamba: https://mamba.readthedocs.io" >&2; exit 1; }
create() { CONDA_OVERRIDE_GLIBC=$glibc micromamba create -q -y --override-channels -c conda-forge "$@"; }
if [ ! -e "$tools/created" ]; then
    create -p "$tools" {gcc,gxx}_impl_"$platform"=13 sysroot_"$platform"=$glibc cuda-version=12.9 \
        cuda-nvcc-impl cuda-cudart-static shaderc patchelf
    touch "$tools/created"
fi
compilers=$tools/bin/$machine-conda-linux-gnu
if ! cmp -s $here/libraries.txt "$build/root/libraries.txt"; then
    rm -rf "$build/root"
    create -p "$libraries" --relocate-prefix /opt/quern -f $here/libraries.txt
    rm -f "$libraries/include/iconv.h" # it would hide that of glibc
    CC=$compilers-gcc $here/ffmpeg.sh "$build/ffmpeg" "$build/root"
    cp $here/libraries.txt "$build/root"
fi

PKG_CONFIG_SYSROOT_DIR=$build/root PKG_CONFIG_LIBDIR=$libraries/lib/pkgconfig PKG_CONFIG_PATH='' \
    cmake -B "$build/cmake" -G Ninja -DQUERN_TESTS=OFF -DQUERN_BUNDLED=ON -DQUERN_CUDA_PROFILES= \
    -DCMAKE_C_COMPILER="$compilers-gcc" -DCMAKE_CUDA_HOST_COMPILER="$compilers-g++" \
    -DCMAKE_PREFIX_PATH="$libraries" -DCMAKE_INSTALL_LIBDIR=lib -DCUDAToolkit_ROOT="$tools" \
    -DQUERN_GLSLC="$tools/bin/glslc" "$@"
# CMake leaves a back end out, with no error, when it lacks the tools.
for backend in CUDA VULKAN; do
    grep -q "QUERN_HAS_$backend" "$build/cmake/compile_commands.json" ||
        { echo "$0: the archive would have no $backend" >&2; exit 1; }
done
cmake --build "$build/cmake" -j "$JOBS" --target installable

version=$(sed -n 's/^CMAKE_PROJECT_VERSION:STATIC=//p' "$build/cmake/CMakeCache.txt")
name=quern-$version-linux-$machine
rm -rf "${build:?}/$name"
cmake --install "$build/cmake" --prefix "$build/$name" >/dev/null
PATH=$PATH:$tools/bin python3 $here/bundle.py "$build" "$build/$name" --glibc $glibc
# A bare system may have no xz.
tar -C "$build" -czf "$build/$name.tar.gz" --sort=name --owner=0 --group=0 --numeric-owner "$name"

python3 -m venv "$build/venv"
QUERN_WHEEL_PREFIX=$build/$name QUERN_WHEEL_PLATFORM=manylinux_${glibc/./_}_$machine \
    "$build/venv/bin/pip" wheel --quiet --disable-pip-version-check --no-deps -w "$build" .
ls "$build/$name.tar.gz" "$build"/libquern-"$version"-*.whl

#!/bin/sh
# configure.sh BUILD AUTO|ON|OFF GPUS [CMAKE_OPTION...]: runs CMake with an nvcc that suits this
# machine's driver and GPUS, such as "86;89". If CUDA has to be left out, BUILD/no-cuda.txt says why.
set -eu
build=$1 cuda=$2 gpus=$3
shift 3
mkdir -p "$build"
rm -f "$build/no-cuda.txt"
driver=$(nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null |
    sed -n '1s/^\([0-9][0-9]*\)\..*/\1/p')

without_cuda() {
    cuda=OFF
    echo "This build has no CUDA: $*" | tee "$build/no-cuda.txt" >&2
}

# fault NVCC: prints why it will not do, if it will not.
fault() {
    release=$("$1" --version | sed -n 's/.*release \([0-9]*\)\.\([0-9]*\).*/\1 \2/p')
    major=${release% *} minor=${release#* }
    if [ -z "$release" ]; then
        echo "it does not start"
    elif [ $((major * 100 + minor)) -lt 1204 ]; then
        echo "it is older than CUDA 12.4"
    elif [ "$major" -ge 13 ] && [ "${driver:-580}" -lt 580 ]; then
        echo "CUDA $major needs driver 580 or later"
    else
        # This fails if nvcc does not know a GPU, or this system's compiler or C library.
        targets=$(echo "$gpus" | sed 's/\([0-9][0-9]*\)[^;]*;*/-gencode=arch=compute_\1,code=sm_\1 /g')
        # shellcheck disable=SC2086
        complaint=$("$1" $targets -x cu -c /dev/null -o "$build/nvcc-probe.o" 2>&1) ||
            printf '%s\n' "$complaint" "it does not compile" | grep -E -m 1 'error|fatal|^it does'
    fi
}

# Sets `nvcc` to the first of these that will do.
choose() {
    for nvcc; do
        [ -x "$nvcc" ] || continue
        reason=$(fault "$nvcc")
        [ -n "$reason" ] || return 0
        echo "Passing over $nvcc: $reason" >&2
    done
    nvcc=
    return 1
}

find_nvcc() {
    if [ "${driver:-525}" -lt 525 ]; then
        without_cuda "NVIDIA's driver $driver is too old. Update it to 580 or later."
    elif choose "${CUDAToolkit_ROOT:+$CUDAToolkit_ROOT/bin/nvcc}" "$(command -v nvcc)" \
        "${CUDA_PATH:-/usr/local/cuda}/bin/nvcc" "${CUDA_PATH:-/opt/cuda}/bin/nvcc"; then
        return
    elif [ "${driver:-580}" -lt 580 ]; then
        without_cuda "the nvcc in NVIDIA's wheels needs driver 580, and this machine has $driver." \
            "Update the driver, or install a CUDA toolkit from 12.4 to 12.9."
    elif ! toolkit=$("$(dirname "$0")/fetch_nvcc.sh"); then
        without_cuda "no nvcc that works is installed, and NVIDIA's could not be downloaded."
    elif ! choose "$toolkit/bin/nvcc"; then
        without_cuda "NVIDIA's nvcc does not work here: $reason"
    fi
}

if [ "$cuda" = AUTO ] && [ -z "$gpus" ]; then
    cuda=OFF
    if [ -n "$driver" ]; then
        without_cuda "it needs a GPU of compute capability 7.5 (Turing) or later."
    elif command -v nvidia-smi >/dev/null; then
        without_cuda "nvidia-smi finds no GPU: $(nvidia-smi -L 2>&1 | sed 1q)"
    fi
fi
[ "$cuda" != AUTO ] || cuda=ON
nvcc=
# Whoever names a toolkit or its compiler in CMake's options has chosen.
case $cuda$* in
*CUDAToolkit_ROOT* | *CMAKE_CUDA_HOST_COMPILER*) ;;
ON*) find_nvcc ;;
esac

[ -z "$gpus" ] || set -- "-DCMAKE_CUDA_ARCHITECTURES=$gpus" "$@"
# CMake would otherwise keep the toolkit that it found last time.
[ -z "$nvcc" ] || set -- '-UCUDAToolkit_*' '-UCUDA_*' "-DCUDAToolkit_ROOT=${nvcc%/*/*}" "$@"
exec cmake -B "$build" -G Ninja "-DQUERN_CUDA=$cuda" "$@"

# shellcheck shell=bash disable=SC2034,SC2154
# Finds the toolkit of a GPU back end, after lib.sh. Each finder exports what the build needs to find it too.

find_cuda() {
    local nvcc toolkit library
    nvcc=$(PATH=${CUDA_PATH:+$CUDA_PATH/bin:}$PATH:/usr/local/cuda/bin:/opt/cuda/bin command -v nvcc) || return 1
    toolkit=$(dirname "$(dirname "$(realpath "$nvcc")")")
    for library in "$toolkit"/{lib64,targets/*/lib,lib/*-linux-gnu}/libcublas_static.a; do
        [[ -e $library ]] || continue
        # The build looks only in a folder named lib64, which not every distribution has.
        export CUDACXX=$nvcc CUDA_LIBRARY_PATH=${CARGO_TARGET_DIR:-$root/target}/cuda
        mkdir -p "$CUDA_LIBRARY_PATH"
        ln -sfn "$(dirname "$library")" "$CUDA_LIBRARY_PATH/lib64"
        return
    done
    return 1
}

find_rocm() {
    local toolkit=${ROCM_PATH:-/opt/rocm}
    [[ -x $toolkit/llvm/bin/clang && -e $toolkit/lib/libhipblas.so ]] &&
        export ROCM_PATH=$toolkit HIPCXX=${HIPCXX:-$toolkit/llvm/bin/clang}
}

find_vulkan() {
    local include=${VULKAN_SDK:-/usr}/include
    [[ -e $include/vulkan/vulkan.hpp && -e $include/spirv/unified1/spirv.hpp ]] &&
        PATH=${VULKAN_SDK:+$VULKAN_SDK/bin:}$PATH has glslc
}

# Sets $gpu_feature to the one in $PYROSOME_GPU, or else to the first whose toolkit is here. Metal needs none.
choose_gpu_feature() {
    local wanted=${PYROSOME_GPU:-auto}
    # The bash of macOS cannot change a word's case.
    shopt -s nocasematch
    gpu_feature=
    case ${wanted//[[:space:]]/} in
    none | cpu | metal) ;;
    cuda)
        gpu_feature=cuda
        find_cuda || fail "CUDA is not here; install nvcc and the static cuBLAS, or set CUDA_PATH"
        ;;
    rocm)
        gpu_feature=rocm
        find_rocm || fail "ROCm is not here; install its compiler and hipBLAS, or set ROCM_PATH"
        ;;
    vulkan)
        gpu_feature=vulkan
        find_vulkan || fail "Vulkan is not here; install glslc and the Vulkan and SPIR-V headers, or set VULKAN_SDK"
        ;;
    auto)
        if [[ $(uname) == Darwin ]]; then
            :
        # A CUDA build does not start without the driver.
        elif has nvidia-smi && find_cuda; then
            gpu_feature=cuda
        elif find_rocm; then
            gpu_feature=rocm
        elif find_vulkan; then
            gpu_feature=vulkan
        fi
        ;;
    *) fail "PYROSOME_GPU is \"$PYROSOME_GPU\"; choose from auto, cuda, rocm, vulkan and none" ;;
    esac
    shopt -u nocasematch
}

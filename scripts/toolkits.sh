# shellcheck shell=bash disable=SC2034,SC2154
# Finds the toolkit of a GPU back end, after lib.sh. Each finder exports what the build needs to find it too.

find_cuda() {
    local nvcc toolkit header
    nvcc=$(PATH=${CUDA_PATH:+$CUDA_PATH/bin:}$PATH:/usr/local/cuda/bin:/opt/cuda/bin command -v nvcc) || return 1
    toolkit=$(dirname "$(dirname "$(realpath "$nvcc")")")
    for header in "$toolkit"/{targets/*/include,include}/cublas_v2.h /usr/include/cublas_v2.h; do
        [[ -e $header ]] || continue
        # CMake does not find conda-forge's static libraries by itself.
        export CUDACXX=$nvcc CUDAToolkit_ROOT=$toolkit CMAKE_LIBRARY_PATH=${header%/include/*}/lib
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

need_toolkit() {
    case $1 in
    cuda) find_cuda || fail "CUDA is not here; install nvcc and cuBLAS, or set CUDA_PATH" ;;
    rocm) find_rocm || fail "ROCm is not here; install its compiler and hipBLAS, or set ROCM_PATH" ;;
    vulkan) find_vulkan || fail "Vulkan is not here; install glslc and the Vulkan and SPIR-V headers, or set VULKAN_SDK" ;;
    esac
}

# choose_gpus first|all: sets $gpus to the back ends that $PYROSOME_GPU lists. Without it, to all whose toolkit is here,
# or to the first of them that this machine can use. Metal is built in.
choose_gpus() {
    local wanted=${PYROSOME_GPU:-} name
    wanted=${wanted//[[:space:]]/}
    gpus=
    for name in ${wanted//,/ }; do
        name=$(lower_word "$name")
        case $name in
        none | cpu | metal) ;;
        auto) wanted= ;;
        cuda | rocm | vulkan) need_toolkit "$name" && gpus+=" $name" ;;
        *) fail "PYROSOME_GPU is \"$PYROSOME_GPU\"; choose from auto, cuda, rocm, vulkan and none" ;;
        esac
    done
    if [[ -z $wanted$gpus && $(uname) != Darwin ]]; then
        for name in cuda rocm vulkan; do
            [[ $1 == all || $name != cuda ]] || has nvidia-smi || continue
            "find_$name" || continue
            gpus+=" $name"
            [[ $1 == all ]] || break
        done
    fi
    gpus=${gpus# }
}

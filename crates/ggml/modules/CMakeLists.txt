# ggml's loadable back ends, built as the program needs them. scripts/back-ends and the GPU kit use this.
cmake_minimum_required(VERSION 3.19)
project(modules C CXX)

set(PACKAGE "" CACHE PATH "The folder of the package llama-cpp-sys-2")
set(BACK_END "" CACHE STRING "cuda, hip, vulkan, or cpu for all of its variants")
option(PORTABLE "Build for other machines than this one" OFF)

set(CMAKE_BUILD_TYPE Release)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bin)
# A module for this machine remembers where its toolkit is. CMake's path for a build tree would end in an empty entry,
# which makes the loader search the working folder.
set(CMAKE_SKIP_RPATH ${PORTABLE})
set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)
set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)

# ggml's options then take these values, and ignore the cache.
set(CMAKE_POLICY_DEFAULT_CMP0077 NEW)
set(BUILD_SHARED_LIBS ON)
set(GGML_BACKEND_DL ON)
set(GGML_ALL_WARNINGS OFF)
# As in the program's own build of ggml. Without llama.cpp around it, ggml would leave the first two off.
set(GGML_CUDA_GRAPHS_DEFAULT ON)
set(GGML_LLAMAFILE_DEFAULT ON)
set(GGML_CUDA_NCCL OFF)
set(GGML_OPENMP OFF)
set(GGML_BLAS OFF)
set(GGML_METAL OFF)
set(GGML_CPU OFF)
string(TOUPPER ${BACK_END} option)
set(GGML_${option} ON)
set(GGML_CPU_ALL_VARIANTS ${GGML_CPU})
if(PORTABLE OR GGML_CPU)
    set(GGML_NATIVE OFF)
endif()

set(ggml ${PACKAGE}/llama.cpp/ggml)
add_subdirectory(${ggml} ggml EXCLUDE_FROM_ALL)

# The program refuses a module that was built for another version of ggml than its own.
file(STRINGS ${PACKAGE}/Cargo.toml version REGEX "^version = " LIMIT_COUNT 1)
string(REPLACE "version = " "" version ${version})
file(CONFIGURE OUTPUT stamp.c CONTENT "const char pyrosome_ggml_package[] = ${version};\n")

foreach(module IN LISTS GGML_AVAILABLE_BACKENDS)
    target_sources(${module} PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/stamp.c)

    # The program has ggml-base, and exports it.
    get_target_property(libraries ${module} LINK_LIBRARIES)
    list(REMOVE_ITEM libraries ggml-base)
    target_include_directories(${module} PRIVATE ${ggml}/include)
    target_compile_definitions(${module} PRIVATE GGML_SHARED)
    target_compile_features(${module} PRIVATE cxx_std_17)
    if(APPLE)
        target_link_options(${module} PRIVATE -undefined dynamic_lookup)
    endif()

    # The driver is then all that another machine needs.
    if(PORTABLE AND module STREQUAL ggml-cuda)
        find_package(CUDAToolkit REQUIRED)
        if(NOT TARGET CUDA::cublas_static)
            message(FATAL_ERROR "A CUDA module for other machines needs the static cuBLAS; install it")
        endif()
        list(TRANSFORM libraries REPLACE "CUDA::(cudart|cublas)$" "CUDA::\\1_static")
        list(APPEND libraries CUDA::cublasLt_static)
    endif()
    set_target_properties(${module} PROPERTIES LINK_LIBRARIES "${libraries}")

    if(module STREQUAL ggml-cpu-sapphirerapids AND CMAKE_CXX_COMPILER_ID STREQUAL GNU)
        get_target_property(sources ${module} SOURCES)
        list(FILTER sources EXCLUDE REGEX "amx/mmq\\.cpp$")
        set_target_properties(${module} PROPERTIES SOURCES "${sources};${CMAKE_CURRENT_SOURCE_DIR}/../src/amx.cpp")
    endif()
endforeach()

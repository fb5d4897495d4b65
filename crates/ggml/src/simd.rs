//! Which vector instructions ggml was compiled for, and which the CPU has beyond them.

use llama_cpp_sys_2 as sys;
use std::ffi::c_int;

struct Feature {
    name: &'static str,
    compiled: bool,
    on_cpu: bool,
}

fn feature(name: &'static str, query: unsafe extern "C" fn() -> c_int, on_cpu: bool) -> Feature {
    // SAFETY: initializing is idempotent and locked, and the queries only read what it set.
    let compiled = unsafe {
        sys::ggml_cpu_init();
        query() != 0
    };
    Feature { name, compiled, on_cpu }
}

#[cfg(target_arch = "x86_64")]
fn features() -> Vec<Feature> {
    vec![
        feature("AVX2", sys::ggml_cpu_has_avx2, is_x86_feature_detected!("avx2")),
        feature("FMA", sys::ggml_cpu_has_fma, is_x86_feature_detected!("fma")),
        feature("F16C", sys::ggml_cpu_has_f16c, is_x86_feature_detected!("f16c")),
        feature("AVX-VNNI", sys::ggml_cpu_has_avx_vnni, is_x86_feature_detected!("avxvnni")),
        feature("AVX512", sys::ggml_cpu_has_avx512, is_x86_feature_detected!("avx512f")),
        feature("AVX512-VNNI", sys::ggml_cpu_has_avx512_vnni, is_x86_feature_detected!("avx512vnni")),
        feature("AVX512-BF16", sys::ggml_cpu_has_avx512_bf16, is_x86_feature_detected!("avx512bf16")),
        // Stable Rust cannot detect it, so a build is never said to leave it unused.
        feature("AMX", sys::ggml_cpu_has_amx_int8, false),
    ]
}

#[cfg(target_arch = "aarch64")]
fn features() -> Vec<Feature> {
    use std::arch::is_aarch64_feature_detected as detected;
    vec![
        feature("NEON", sys::ggml_cpu_has_neon, detected!("neon")),
        feature("FP16", sys::ggml_cpu_has_fp16_va, detected!("fp16")),
        feature("DOTPROD", sys::ggml_cpu_has_dotprod, detected!("dotprod")),
        feature("I8MM", sys::ggml_cpu_has_matmul_int8, detected!("i8mm")),
        feature("SVE", sys::ggml_cpu_has_sve, detected!("sve")),
    ]
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
fn features() -> Vec<Feature> {
    vec![feature("RVV", sys::ggml_cpu_has_riscv_v, false), feature("VSX", sys::ggml_cpu_has_vsx, false)]
}

/// The back end and its instruction sets. Ranks that differ here round differently.
pub fn kernels() -> String {
    let compiled = features().into_iter().filter(|feature| feature.compiled).map(|feature| feature.name);
    std::iter::once("CPU").chain(compiled).collect::<Vec<_>>().join(" ")
}

/// Instruction sets that a build for this very CPU would use, and this build does not.
pub fn unused_cpu_features() -> Vec<&'static str> {
    features().into_iter().filter(|feature| feature.on_cpu && !feature.compiled).map(|feature| feature.name).collect()
}

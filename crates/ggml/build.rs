//! Compiles ggml's RPC back end, which `llama-cpp-sys-2` ships but does not build, against our own transport,
//! our use of libllama's classes, and a mended copy of the AMX kernels.

use std::error::Error;
use std::path::Path;

const SOURCES: [&str; 3] = ["src/graph.cpp", "src/llama/glue.cpp", "src/llama/load.cpp"];
const AMX: &str = "src/amx.cpp";

fn main() -> Result<(), Box<dyn Error>> {
    SOURCES.iter().chain([&AMX]).for_each(|source| println!("cargo::rerun-if-changed={source}"));
    // A type check for another system replaces that crate's build script, and links nothing.
    let Some(root) = std::env::var_os("DEP_LLAMA_ROOT") else { return Ok(()) };
    // Only CMake's cache says where the package lies, be it in a registry's folder or a vendored one.
    let cache = std::fs::read_to_string(Path::new(&root).join("build/CMakeCache.txt"))?;
    let setting = |key: &str| cache.lines().find_map(|line| line.strip_prefix(key));
    let home = setting("CMAKE_HOME_DIRECTORY:INTERNAL=");
    let home = Path::new(home.ok_or("the build of llama-cpp-sys-2 does not name its source folder")?);
    println!("cargo::metadata=source={}", home.join("ggml").display());
    let includes = ["ggml/include", "ggml/src", "ggml/src/ggml-rpc", "include", "src"].map(|folder| home.join(folder));
    let mut build = cc::Build::new();
    build.cpp(true).std("c++17").warnings(false).includes(includes);
    build.clone().files(SOURCES).try_compile("rpc")?;

    if std::env::var("CARGO_CFG_TARGET_ARCH")? == "x86_64" && build.try_get_compiler()?.is_like_gnu() {
        let flags = setting("CMAKE_CXX_FLAGS:STRING=").unwrap_or_default().split(' ');
        let native = (setting("GGML_NATIVE:BOOL=") == Some("ON")).then_some("-march=native");
        build.flags(flags.filter(|flag| flag.starts_with("-march=")).chain(native)).opt_level(3).define("NDEBUG", None);
        // Linked whole, so that the linker never looks for these symbols in ggml's archive.
        build
            .include(home.join("ggml/src/ggml-cpu"))
            .link_lib_modifier("+whole-archive")
            .file(AMX)
            .try_compile("amx")?;
    }
    Ok(())
}

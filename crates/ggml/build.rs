//! Compiles ggml's RPC back end, which `llama-cpp-sys-2` ships but does not build, against our own transport,
//! and our use of libllama's classes.

use std::error::Error;
use std::path::Path;

const SOURCES: [&str; 2] = ["src/llama/glue.cpp", "src/llama/load.cpp"];

fn main() -> Result<(), Box<dyn Error>> {
    SOURCES.iter().for_each(|source| println!("cargo::rerun-if-changed={source}"));
    // A type check for another system replaces that crate's build script, and links nothing.
    let Some(root) = std::env::var_os("DEP_LLAMA_ROOT") else { return Ok(()) };
    // Only CMake's cache says where the package lies, be it in a registry's folder or a vendored one.
    let cache = std::fs::read_to_string(Path::new(&root).join("build/CMakeCache.txt"))?;
    let home = cache.lines().find_map(|line| line.strip_prefix("CMAKE_HOME_DIRECTORY:INTERNAL="));
    let home = Path::new(home.ok_or("the build of llama-cpp-sys-2 does not name its source folder")?);
    let includes = ["ggml/include", "ggml/src", "ggml/src/ggml-rpc", "include", "src"].map(|folder| home.join(folder));
    cc::Build::new().cpp(true).std("c++17").warnings(false).includes(includes).files(SOURCES).try_compile("rpc")?;
    Ok(())
}

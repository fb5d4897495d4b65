//! Compiles ggml's RPC back end, which `llama-cpp-sys-2` ships but does not build, against our own transport.

use std::error::Error;
use std::path::Path;

const SOURCE: &str = "src/llama/glue.cpp";

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed={SOURCE}");
    // A type check for another system replaces that crate's build script, and links nothing.
    let Some(root) = std::env::var_os("DEP_LLAMA_ROOT") else { return Ok(()) };
    // Only CMake's cache says where the package lies, be it in a registry's folder or a vendored one.
    let cache = std::fs::read_to_string(Path::new(&root).join("build/CMakeCache.txt"))?;
    let home = cache.lines().find_map(|line| line.strip_prefix("CMAKE_HOME_DIRECTORY:INTERNAL="));
    let home = Path::new(home.ok_or("the build of llama-cpp-sys-2 does not name its source folder")?);
    let includes = ["ggml/include", "ggml/src", "ggml/src/ggml-rpc", "src"].map(|folder| home.join(folder));
    cc::Build::new().cpp(true).std("c++17").warnings(false).includes(includes).file(SOURCE).try_compile("rpc")?;
    Ok(())
}

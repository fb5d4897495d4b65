//! Compiles ggml's RPC back end, which `llama-cpp-sys-2` ships but does not build, against our own transport,
//! our use of libllama's classes, and a mended copy of the AMX kernels. Says how to link for modules.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::process::Command;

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

    let manifest = std::fs::read_to_string(home.join("../Cargo.toml"))?;
    let version = manifest.lines().find_map(|line| line.strip_prefix("version = "));
    println!("cargo::rustc-env=GGML_PACKAGE={}", version.ok_or("llama-cpp-sys-2 has no version")?.trim_matches('"'));

    // Cargo gives them to this crate's tests only, so the build scripts of the engine and the program repeat them.
    let arguments = exporting(Path::new(&root), setting("CMAKE_NM:FILEPATH=").unwrap_or("nm"))?;
    arguments.iter().for_each(|argument| println!("cargo::rustc-link-arg={argument}"));
    println!("cargo::metadata=link_args={}", arguments.join("\t"));
    Ok(())
}

/// The linker's arguments that let modules use a program's own ggml-base and registry.
fn exporting(root: &Path, nm: &str) -> Result<Vec<String>, Box<dyn Error>> {
    // There a module always calls its own functions, so exporting all does no harm.
    if std::env::var("CARGO_CFG_TARGET_VENDOR")? == "apple" {
        return Ok(vec!["-Wl,-export_dynamic".to_owned()]);
    }
    // Not those of the CPU back end, which a variant would call in place of its own. No pattern tells them apart.
    let archives = ["libggml-base.a", "libggml.a"].map(|name| root.join("build/ggml/src").join(name));
    let listed = Command::new(nm).args(["-g", "-P"]).args(archives).output()?;
    if !listed.status.success() {
        return Err(format!("{nm} cannot list ggml's symbols: {}", String::from_utf8_lossy(&listed.stderr)).into());
    }
    let defined = |line: &str| {
        let (name, rest) = line.split_once(' ')?;
        rest.starts_with(['T', 'D', 'B', 'R']).then(|| format!("{name};\n"))
    };
    let names: String = String::from_utf8(listed.stdout)?.lines().filter_map(defined).collect();
    let list = PathBuf::from(std::env::var("OUT_DIR")?).join("exports.txt");
    std::fs::write(&list, format!("{{\n{names}}};\n"))?;
    // A module from llama.cpp's own build asks for this library. Under its name, the program is what the loader finds.
    let name = "-Wl,-soname,libggml-base.so.0".to_owned();
    Ok(vec!["-Xlinker".to_owned(), format!("--dynamic-list={}", list.display()), name])
}

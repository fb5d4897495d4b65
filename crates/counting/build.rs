//! Compiles the counting GPU twice: into this crate, and as a back end that a node can load.

use std::error::Error;
use std::path::PathBuf;

const SOURCE: &str = "src/counting-gpu.cpp";

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed={SOURCE}");
    let module = PathBuf::from(std::env::var("OUT_DIR")?).join("libggml-counting.so");
    println!("cargo::rustc-env=COUNTING_MODULE={}", module.display());
    // A type check for another system links nothing.
    let Some(ggml) = std::env::var_os("DEP_PYROSOME_GGML_SOURCE").map(PathBuf::from) else { return Ok(()) };
    let mut build = cc::Build::new();
    build.cpp(true).std("c++17").opt_level(1).warnings(false).includes([ggml.join("include"), ggml.join("src")]);
    build.clone().file(SOURCE).try_compile("counting")?;

    // ggml's own symbols come from the program that loads it.
    let mut link = build.try_get_compiler()?.to_command();
    link.args(["-shared", "-DCOUNTING_MODULE", SOURCE, "-o"]).arg(module);
    if std::env::var("CARGO_CFG_TARGET_VENDOR")? == "apple" {
        link.args(["-undefined", "dynamic_lookup"]);
    }
    link.status()?.success().then_some(()).ok_or_else(|| "the counting GPU does not compile".into())
}

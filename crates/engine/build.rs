//! Lets this crate's tests load ggml's modules, and passes the linker's arguments for that on to the program.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    let arguments = std::env::var("DEP_PYROSOME_GGML_LINK_ARGS").unwrap_or_default();
    println!("cargo::metadata=link_args={arguments}");
    arguments.split_terminator('\t').for_each(|argument| println!("cargo::rustc-link-arg={argument}"));
}

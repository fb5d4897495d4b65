//! Lists the dashboard's files for `include_bytes!`, so that none can be forgotten.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

const PAGE: &str = "dashboard/page";

fn media_type(path: &Path) -> Option<&'static str> {
    Some(match path.extension()?.to_str()? {
        "html" => "text/html; charset=utf-8",
        "css" => "text/css; charset=utf-8",
        "js" => "text/javascript; charset=utf-8",
        "txt" => "text/plain; charset=utf-8",
        "svg" => "image/svg+xml",
        "woff2" => "font/woff2",
        _ => return None,
    })
}

fn list(page: &Path, folder: &Path, rows: &mut Vec<String>) -> io::Result<()> {
    for entry in fs::read_dir(page.join(folder))? {
        let name = folder.join(entry?.file_name());
        let path = page.join(&name);
        if path.is_dir() {
            list(page, &name, rows)?;
        } else if let Some(media_type) = media_type(&path) {
            let bytes = format!("include_bytes!(concat!(env!(\"CARGO_MANIFEST_DIR\"), \"/\", {path:?}))");
            rows.push(format!("File {{ name: {name:?}, media_type: {media_type:?}, bytes: {bytes} }}"));
        }
    }
    Ok(())
}

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed={PAGE}");
    let mut rows = Vec::new();
    list(Path::new(PAGE), Path::new(""), &mut rows)?;
    rows.sort();
    let folder = PathBuf::from(env::var_os("OUT_DIR").ok_or(io::ErrorKind::NotFound)?);
    fs::write(folder.join("dashboard.rs"), format!("&[{}]", rows.join(",\n")))
}

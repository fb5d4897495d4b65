//! The manual, read from its Markdown: its links lead somewhere, and its commands work.

mod guides;
mod reference;

use pulldown_cmark::{CodeBlockKind, Event, Options, Parser, Tag, TagEnd};
use std::fs;
use std::path::{Path, PathBuf};

fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").canonicalize().unwrap()
}

/// Without what builds and installers have put there.
fn files_under(folder: &Path) -> Vec<PathBuf> {
    let is_ours = |entry: &fs::DirEntry| {
        let name = entry.file_name().to_string_lossy().into_owned();
        !name.starts_with('.') && !["node_modules", "__pycache__", "fixtures"].contains(&name.as_str())
    };
    let entries = fs::read_dir(folder).unwrap().flatten().filter(is_ours).map(|entry| entry.path());
    entries.flat_map(|path| if path.is_dir() { files_under(&path) } else { vec![path] }).collect()
}

struct Block {
    language: String,
    text: String,
    /// The code that ends the paragraph before it, as in "Put this in `FILE`:".
    file: Option<String>,
}

#[derive(Default)]
struct Page {
    anchors: Vec<String>,
    links: Vec<String>,
    spans: Vec<String>,
    blocks: Vec<Block>,
}

impl Page {
    fn read(path: &Path) -> Self {
        let (source, mut page) = (fs::read_to_string(path).unwrap(), Self::default());
        let (mut text, mut language, mut file) = (String::new(), String::new(), None);
        for event in Parser::new_ext(&source, Options::ENABLE_TABLES) {
            match event {
                Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) => {
                    page.links.push(dest_url.into_string())
                }
                Event::Start(Tag::Heading { .. } | Tag::Paragraph) => text.clear(),
                Event::Start(Tag::CodeBlock(CodeBlockKind::Fenced(name))) => {
                    (language, text) = (name.into_string(), String::new())
                }
                Event::Text(part) => text += &part,
                Event::Code(part) => {
                    text += &part;
                    page.spans.push(part.into_string());
                }
                Event::End(TagEnd::Heading(_)) => page.anchors.push(anchor(&text)),
                Event::End(TagEnd::Paragraph) => {
                    file = page.spans.last().filter(|span| text.ends_with(&format!("{span}:"))).cloned()
                }
                Event::End(TagEnd::CodeBlock) => {
                    page.blocks.push(Block { language: language.clone(), text: text.clone(), file: file.take() })
                }
                _ => {}
            }
        }
        page
    }
}

/// As GitHub makes it from a heading.
fn anchor(heading: &str) -> String {
    let is_kept = |letter: &char| letter.is_alphanumeric() || " -_".contains(*letter);
    heading.to_lowercase().chars().filter(is_kept).collect::<String>().replace(' ', "-")
}

impl Block {
    /// Its commands and comments, each on one line.
    fn lines(&self) -> Vec<String> {
        let joined = self.text.replace("\\\n", "");
        joined.lines().filter(|line| !line.trim().is_empty()).map(str::to_owned).collect()
    }
}

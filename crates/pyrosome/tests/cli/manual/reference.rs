use super::*;
use crate::support::{Home, stdout};
use std::collections::HashMap;

fn project_files() -> Vec<PathBuf> {
    let folders = ["benchmarks", "crates", "docs", "packaging", "python", "scripts", "tests"];
    let within = folders.iter().flat_map(|folder| files_under(&root().join(folder)));
    within.chain(["README.md", "CHANGELOG.md", "pyproject.toml"].map(|name| root().join(name))).collect()
}

fn is_page(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "md")
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let paths = project_files().into_iter().filter(|path| is_page(path));
    let pages: HashMap<PathBuf, Page> = paths.map(|path| (path.clone(), Page::read(&path))).collect();
    let (mut broken, mut reached) = (Vec::new(), Vec::new());
    for (path, page) in &pages {
        for link in page.links.iter().filter(|link| !link.contains("://")) {
            let (file, heading) = link.split_once('#').map_or((&**link, None), |(file, heading)| (file, Some(heading)));
            let target = if file.is_empty() { Ok(path.clone()) } else { path.with_file_name(file).canonicalize() };
            let has = |target: &PathBuf, heading: &str| pages[target].anchors.iter().any(|anchor| anchor == heading);
            match target {
                Ok(target) if heading.is_none_or(|heading| has(&target, heading)) => {
                    reached.extend(path.eq(&root().join("README.md")).then_some(target))
                }
                _ => broken.push(format!("{}: {link}", path.display())),
            }
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
    let unlisted = pages.keys().filter(|path| path.starts_with(root().join("docs")) && !reached.contains(path));
    assert_eq!(Vec::from_iter(unlisted), [""; 0].map(Path::new), "the README does not list these");
}

#[test]
fn the_pages_that_code_and_messages_name_exist() {
    let mut named = 0;
    for path in project_files().iter().filter(|path| !is_page(path)) {
        let text = fs::read_to_string(path).unwrap_or_default();
        let words = text.split(|letter: char| !letter.is_ascii_alphanumeric() && !"/.-_".contains(letter));
        for word in words.map(|word| word.trim_matches(['.', '/'])) {
            if word.starts_with("docs/") && word.ends_with(".md") {
                assert!(root().join(word).exists(), "{} names {word}", path.display());
                named += 1;
            }
        }
    }
    assert!(named > 0);
}

#[test]
fn the_reference_has_every_command_and_its_examples_use_flags_that_exist() {
    let home = Home::empty();
    let (overview, listed) = (stdout(home.run(&["--help"])), Page::read(&root().join("docs/commands.md")).spans);
    let rows = overview.split_once("Commands:\n").unwrap().1.lines().take_while(|line| !line.is_empty());
    for command in rows.filter_map(|row| row.split_whitespace().next()).filter(|&command| command != "help") {
        assert!(listed.iter().any(|span| span.split(' ').next() == Some(command)), "{command} is not in commands.md");
    }

    let mut helps = HashMap::new();
    for path in files_under(&root().join("docs")).iter().filter(|path| is_page(path)) {
        let blocks = Page::read(path).blocks;
        for line in blocks.iter().filter(|block| block.language == "sh").flat_map(Block::lines) {
            let words = line.split_whitespace().take_while(|&word| word != "#");
            let words =
                Vec::from_iter(words.skip_while(|&word| word != "pyrosome").skip(1).take_while(|&word| word != "|"));
            let is_name = |word: &&str| word.chars().all(|letter| letter.is_ascii_lowercase());
            let depth = if words.first() == Some(&"service") { 2 } else { 1 };
            let command = Vec::from_iter(words.iter().copied().take(depth).filter(is_name));
            if command.is_empty() {
                continue;
            }
            let ask = || stdout(home.run(&[&command[..], &["--help"]].concat()));
            let help = helps.entry(command.join(" ")).or_insert_with(ask);
            for flag in words.iter().filter(|word| word.starts_with("--")).filter_map(|word| word.split('=').next()) {
                assert!(help.split([' ', '[', '\n']).any(|word| word == flag), "{}: {line}", path.display());
            }
        }
    }
    assert!(helps.len() > 10);
}

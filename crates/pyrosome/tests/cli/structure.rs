//! The shape of the `mesh` and `cluster` crates, read from their sources.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

type Module = Vec<String>;

/// The code of each module below `folder`, without its comments and tests.
fn read(folder: &Path, parent: &Module, modules: &mut BTreeMap<Module, String>) {
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        let name = path.file_stem().unwrap().to_str().unwrap();
        let own = [&parent[..], &[name.to_owned()]].concat();
        if path.is_dir() {
            read(&path, &own, modules);
        } else if name != "tests" {
            let text = fs::read_to_string(&path).unwrap();
            let code = text.split("tests {\n").next().unwrap().lines().filter(|line| !line.trim().starts_with("//"));
            let module = if ["lib", "mod"].contains(&name) { parent.clone() } else { own };
            modules.insert(module, code.collect::<Vec<_>>().join("\n"));
        }
    }
}

fn modules_of(name: &str) -> BTreeMap<Module, String> {
    let mut modules = BTreeMap::new();
    read(&Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("../{name}/src")), &Vec::new(), &mut modules);
    modules
}

/// The modules that the paths in `code` lead into. A module's re-exports of its children do not count.
fn imports(modules: &BTreeMap<Module, String>, own: &Module, code: &str) -> BTreeSet<Module> {
    let is_export = |statement: &str| statement.lines().any(|line| line.starts_with("pub") && line.contains(" use "));
    let statements = code.split(';').filter(|statement| !is_export(statement));
    let words =
        statements.flat_map(|text| text.split(|letter: char| !letter.is_alphanumeric() && !"_:$".contains(letter)));
    let resolve = |path: &str| {
        let (first, rest) = path.split_once("::")?;
        let mut module = match first {
            "crate" => Vec::new(),
            "super" => own[..own.len() - 1].to_vec(),
            child => Some([&own[..], &[child.to_owned()]].concat()).filter(|child| modules.contains_key(child))?,
        };
        module.extend(rest.split("::").map(str::to_owned));
        (0..=module.len()).rev().map(|length| module[..length].to_vec()).find(|module| modules.contains_key(module))
    };
    words.filter_map(resolve).filter(|other| other != own).collect()
}

#[test]
fn no_import_runs_in_a_circle() {
    for name in ["mesh", "cluster"] {
        let (modules, mut edges) = (modules_of(name), BTreeSet::new());
        for (own, code) in &modules {
            for other in imports(&modules, own, code) {
                assert!(!other.is_empty(), "{name}::{own:?} imports from the crate's root, which hides from where");
                // The edge runs between the two folders or files that lie side by side, or to the module around them.
                let depth = own.iter().zip(&other).take_while(|(one, other)| one == other).count() + 1;
                let side = |module: &Module, level| (level, module[..depth.min(module.len())].join("::"));
                edges.insert((side(own, depth), side(&other, depth)));
            }
        }
        assert!(edges.len() > 30, "only {} imports were found in {name}", edges.len());
        // What is left after peeling off all that nothing imports, or that imports nothing, are circles.
        while let Some(edge) = edges.iter().find(|(from, to)| {
            edges.iter().all(|(_, other)| other != from) || edges.iter().all(|(other, _)| other != to)
        }) {
            edges.remove(&edge.clone());
        }
        assert!(edges.is_empty(), "these imports of {name} run in a circle: {edges:?}");
    }
}

#[test]
fn only_one_file_implements_the_node() {
    let modules = modules_of("cluster");
    let found: Vec<_> = modules.iter().filter(|(_, code)| code.contains("impl Node {")).map(|(name, _)| name).collect();
    assert_eq!(found, [&["node"]]);
}

//! A request's tools, as its history adds and withdraws them. One that comes later is described where it comes,
//! since a change to the list at the top would put all that follows out of the prefix cache.

use pyrosome_chat::shown_tool;
use serde_json::Value;
use std::collections::{HashMap, HashSet};

#[derive(PartialEq, Eq, Hash)]
pub(crate) enum Scope {
    All,
    Namespace(String),
    Tool(String),
}

struct Entry {
    function: Value,
    namespace: Option<String>,
    is_listed: bool,
    /// Whether the prompt has its definition so far.
    is_shown: bool,
}

#[derive(Default)]
pub(crate) struct ToolSet {
    entries: Vec<Entry>,
    places: HashMap<String, usize>,
    /// The number of the latest change to each scope, and whether that offers its tools.
    changes: HashMap<Scope, (usize, bool)>,
    change_count: usize,
}

pub(crate) fn name_of(function: &Value) -> &str {
    function["function"]["name"].as_str().unwrap_or_default()
}

impl ToolSet {
    /// The first tool of a name stands. One that is not listed is hidden until it is loaded.
    pub fn declare(&mut self, function: Value, namespace: Option<String>, is_listed: bool) {
        if *self.places.entry(name_of(&function).to_owned()).or_insert(self.entries.len()) == self.entries.len() {
            self.entries.push(Entry { function, namespace, is_listed, is_shown: is_listed });
        }
    }

    /// Declares or redefines a tool, and loads it.
    pub fn define(&mut self, function: Value, namespace: Option<String>) -> String {
        let name = name_of(&function).to_owned();
        match self.places.get(&name).map(|&place| &mut self.entries[place]) {
            Some(entry) if entry.function == function => {}
            Some(entry) => (entry.function, entry.is_shown) = (function, entry.is_listed),
            None => self.declare(function, namespace, false),
        }
        self.offer(Scope::Tool(name))
    }

    /// Returns what to tell the model.
    pub fn offer(&mut self, scope: Scope) -> String {
        let entry = match &scope {
            Scope::Tool(name) => self.places.get(name).map(|&place| &mut self.entries[place]),
            _ => None,
        };
        match entry.filter(|entry| !entry.is_shown) {
            Some(entry) => {
                entry.is_shown = true;
                let definition = shown_tool(&entry.function).to_string();
                format!("{}\n{definition}", self.change(scope, true))
            }
            None => self.change(scope, true),
        }
    }

    /// Returns what to tell the model.
    pub fn withdraw(&mut self, scope: Scope) -> String {
        self.change(scope, false)
    }

    fn change(&mut self, scope: Scope, offers: bool) -> String {
        let tools = match &scope {
            Scope::All => "the earlier functions".to_owned(),
            Scope::Namespace(name) => format!("the functions of {name}"),
            Scope::Tool(name) => format!("the function {name}"),
        };
        self.change_count += 1;
        self.changes.insert(scope, (self.change_count, offers));
        format!("You can {} call {tools}.", if offers { "now" } else { "no longer" })
    }

    /// The tools that may be called, and the names of those that the top of the prompt leaves out.
    pub fn finish(self) -> (Vec<Value>, HashSet<String>) {
        let (mut functions, mut unlisted) = (Vec::new(), HashSet::new());
        for Entry { function, namespace, is_listed, .. } in self.entries {
            let name = name_of(&function).to_owned();
            let scopes = [Some(Scope::All), namespace.map(Scope::Namespace), Some(Scope::Tool(name.clone()))];
            let latest = scopes.iter().flatten().filter_map(|scope| self.changes.get(scope)).max();
            if latest.is_none_or(|&(_, offers)| offers) {
                unlisted.extend((!is_listed).then_some(name));
                functions.push(function);
            }
        }
        (functions, unlisted)
    }
}

//! A hub on loopback with one repository, which counts what it sends and misbehaves on request.
//! The tests of the command line use it too.

#![allow(dead_code, reason = "each of the two test binaries uses a part")]

use std::collections::VecDeque;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use ring::digest::{self, Algorithm};
use serde_json::{Value, json};

pub const REPO: &str = "acme/tiny";
/// That of the first commit.
pub const REVISION: &str = "0123456789abcdef0123456789abcdef01234567";
const PAGE: usize = 3;

pub type Files = Vec<(String, Vec<u8>)>;

/// What happens to one request for a weight file.
#[derive(Clone)]
pub enum Fault {
    CutAfter(usize),
    IgnoreRange,
    FlipByte,
    Status(u16, String),
}

#[derive(Clone)]
pub struct Request {
    pub target: String,
    pub range: Option<Range<usize>>,
    pub authorization: Option<String>,
}

struct Commit {
    id: String,
    files: Files,
    entries: Vec<Value>,
}

#[derive(Default)]
struct State {
    commits: Vec<Commit>,
    faults: VecDeque<Fault>,
    requests: Vec<Request>,
    pages_at: String,
    sent: usize,
    stall_at: Option<usize>,
    /// Another repository, made from this one's model, and the hub that answers for it.
    conversion: Option<(String, Hub)>,
    /// Further names of the repository.
    aliases: Vec<String>,
    /// What a search finds.
    listings: Option<Value>,
}

#[derive(Clone)]
pub struct Hub {
    pub endpoint: String,
    state: Arc<Mutex<State>>,
}

/// Contents that differ by file and by position.
pub fn noise(path: &str, size: usize) -> Vec<u8> {
    let (block, mut bytes) = (path.repeat(4000 / path.len()), Vec::with_capacity(size + 4096));
    while bytes.len() < size {
        bytes.extend_from_slice(format!("{}{block}", bytes.len()).as_bytes());
    }
    bytes.truncate(size);
    bytes
}

pub fn contents(path: &str) -> Vec<u8> {
    noise(path, if is_weights(path) { 100_000 } else { 100 })
}

/// A folder's files, with `prefix` before each name.
pub fn files_in(folder: impl AsRef<Path>, prefix: &str) -> Files {
    let read = |entry: std::fs::DirEntry| {
        (format!("{prefix}{}", entry.file_name().display()), std::fs::read(entry.path()).unwrap())
    };
    std::fs::read_dir(folder).unwrap().flatten().map(read).collect()
}

impl Hub {
    pub fn start(files: &[&str]) -> Self {
        Self::with(files.iter().map(|path| (path.to_string(), contents(path))).collect())
    }

    pub fn with(files: Files) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let state = Arc::new(Mutex::new(State { pages_at: endpoint.clone(), ..State::default() }));
        let hub = Self { endpoint, state };
        hub.commit(files);
        let shared = hub.clone();
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let hub = shared.clone();
                std::thread::spawn(move || hub.serve(stream));
            }
        });
        hub
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// Moves the main branch on.
    pub fn commit(&self, files: Files) {
        let (entries, commits) = (files.iter().map(entry).collect(), &mut self.state().commits);
        commits.push(Commit { id: format!("{}{}", commits.len(), &REVISION[1..]), files, entries });
    }

    pub fn misbehave(&self, faults: impl IntoIterator<Item = Fault>) {
        self.state().faults.extend(faults);
    }

    /// Files stop coming once this many bytes of them have been sent in all, and go on after `None`.
    pub fn stall_at(&self, bytes: Option<usize>) {
        self.state().stall_at = bytes;
    }

    pub fn serve_later_pages_at(&self, other: &Self) {
        self.state().pages_at = other.endpoint.clone();
    }

    /// `other` must have no more files than fit on a page.
    pub fn offer_conversion(&self, repo: &str, other: &Self) {
        self.state().conversion = Some((repo.to_owned(), other.clone()));
    }

    pub fn answer_for(&self, repo: &str) {
        self.state().aliases.push(repo.to_owned());
    }

    pub fn let_searches_find(&self, listings: Value) {
        self.state().listings = Some(listings);
    }

    /// Lists a file as larger than it is. Only its header can be read then.
    pub fn claim_size(&self, path: &str, bytes: u64) {
        let mut state = self.state();
        let entries = &mut state.commits.last_mut().unwrap().entries;
        entries.iter_mut().find(|entry| entry["path"] == path).unwrap()["size"] = bytes.into();
    }

    pub fn requests(&self) -> Vec<Request> {
        self.state().requests.clone()
    }

    /// The bytes of files.
    pub fn sent(&self) -> usize {
        self.state().sent
    }

    /// The first byte that each request for weights asked for.
    pub fn weight_offsets(&self) -> Vec<usize> {
        let requests = self.requests().into_iter().filter(|request| is_weights(&request.target));
        requests.map(|request| request.range.map_or(0, |range| range.start)).collect()
    }

    fn serve(&self, mut stream: TcpStream) -> Option<()> {
        let request = read_request(&stream)?;
        let (fault, (status, headers, body)) = {
            let mut state = self.state();
            state.requests.push(request.clone());
            let fault = is_weights(&request.target).then(|| state.faults.pop_front()).flatten();
            (fault.clone(), state.answer(&request, fault))
        };
        let length = body.len();
        let head = format!("HTTP/1.1 {status} Mock\r\nconnection: close\r\ncontent-length: {length}\r\n{headers}\r\n");
        stream.write_all(head.as_bytes()).ok()?;
        if status >= 300 || !request.target.contains("/resolve/") {
            return stream.write_all(&body).ok();
        }
        let mut rest = &body[..if let Some(Fault::CutAfter(count)) = fault { count } else { length }];
        let mut has_stalled = false;
        while !rest.is_empty() {
            // Nothing counts as sent to a client that left while it waited.
            stream.set_read_timeout(Some(Duration::from_millis(10))).ok()?;
            if has_stalled && matches!(stream.peek(&mut [0]), Ok(0)) {
                return None;
            }
            let mut state = self.state();
            let count = rest.len().min(64 << 10).min(state.stall_at.unwrap_or(usize::MAX).saturating_sub(state.sent));
            (state.sent, has_stalled) = (state.sent + count, count == 0);
            drop(state);
            stream.write_all(&rest[..count]).ok()?;
            rest = &rest[count..];
        }
        Some(())
    }
}

fn read_request(stream: &TcpStream) -> Option<Request> {
    let head: Vec<_> =
        BufReader::new(stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let header = |name: &str| head.iter().find_map(|line| line.strip_prefix(name));
    let range = header("range: bytes=").and_then(|range| range.split_once('-'));
    Some(Request {
        target: head.first()?.split(' ').nth(1)?.to_owned(),
        range: range
            .map(|(first, last)| first.parse().unwrap()..last.parse().map_or(usize::MAX, |last: usize| last + 1)),
        authorization: header("authorization: ").map(str::to_owned),
    })
}

impl State {
    fn answer(&self, request: &Request, fault: Option<Fault>) -> (u16, String, Vec<u8>) {
        // A proxy is asked for whole addresses.
        let target =
            request.target.strip_prefix("http://").map_or(&*request.target, |url| &url[url.find('/').unwrap()..]);
        let target = &*self.aliases.iter().fold(target.to_owned(), |target, alias| target.replace(alias, REPO));
        if let Some(listings) = self.listings.as_ref().filter(|_| target.starts_with("/api/models?search=")) {
            return (200, String::new(), listings.to_string().into());
        }
        if let Some((repo, other)) = &self.conversion {
            if target.starts_with("/api/models?") && target.contains("base_model%3Aquantized%3Aacme%2Ftiny") {
                return (200, String::new(), json!([{"id": repo}]).to_string().into());
            } else if target.contains(repo) {
                return other.state().answer(&Request { target: target.replace(repo, REPO), ..request.clone() }, None);
            }
        }
        if target == format!("/api/models/{REPO}/revision/main") {
            return (200, String::new(), json!({"sha": self.commits.last().unwrap().id}).to_string().into());
        }
        let unknown = (401, String::new(), b"unknown".into());
        let Some(commit) = self.commits.iter().find(|commit| target.contains(&commit.id)) else { return unknown };
        let tree = format!("/api/models/{REPO}/tree/{}?", commit.id);
        if let Some(query) = target.strip_prefix(&tree) {
            let start = query.strip_prefix("cursor=").map_or(0, |cursor| cursor.parse().unwrap());
            let entries: Vec<_> = commit.entries.iter().skip(start).take(PAGE).collect();
            let link = format!("link: <{}{tree}cursor={}>; rel=\"next\"\r\n", self.pages_at, start + PAGE);
            let link = if start + PAGE < commit.entries.len() { link } else { String::new() };
            return (200, link, json!(entries).to_string().into());
        }
        let path = target.strip_prefix(&format!("/{REPO}/resolve/{}/", commit.id));
        let Some((_, file)) = commit.files.iter().find(|(name, _)| Some(name.as_str()) == path) else { return unknown };
        let (status, headers, mut body) = match (&fault, request.range.clone()) {
            (Some(Fault::Status(status, header)), _) => (*status, format!("{header}\r\n"), b"not the file".into()),
            (Some(Fault::IgnoreRange), _) | (_, None) => (200, String::new(), file.clone()),
            (_, Some(Range { start, end })) => {
                let (size, end) = (file.len(), end.min(file.len()));
                (206, format!("content-range: bytes {start}-{}/{size}\r\n", end - 1), file[start..end].to_vec())
            }
        };
        if let Some(Fault::FlipByte) = fault {
            *body.last_mut().unwrap() ^= 1;
        }
        (status, headers, body)
    }
}

fn entry((path, bytes): &(String, Vec<u8>)) -> Value {
    if is_weights(path) {
        return json!({"type": "file", "path": path, "size": bytes.len(), "lfs": {"oid": sha256(bytes)}});
    }
    let blob = [format!("blob {}\0", bytes.len()).as_bytes(), bytes].concat();
    json!({"type": "file", "path": path, "size": bytes.len(), "oid": hex(&digest::SHA1_FOR_LEGACY_USE_ONLY, &blob)})
}

pub fn sha256(bytes: &[u8]) -> String {
    hex(&digest::SHA256, bytes)
}

fn hex(algorithm: &'static Algorithm, bytes: &[u8]) -> String {
    digest::digest(algorithm, bytes).as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

fn is_weights(path: &str) -> bool {
    path.ends_with(".safetensors") || path.ends_with(".gguf")
}

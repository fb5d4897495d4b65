//! A hub on loopback with one repository, which misbehaves on request.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use ring::digest::{self, Algorithm};
use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};

pub const REPO: &str = "acme/tiny";
pub const REVISION: &str = "0123456789abcdef0123456789abcdef01234567";
const PAGE: usize = 3;

/// What happens to one request for a weight file.
#[derive(Clone)]
pub enum Fault {
    CutAfter(usize),
    HangAfter(usize),
    IgnoreRange,
    FlipByte,
    Status(u16, String),
}

#[derive(Clone)]
pub struct Request {
    pub target: String,
    pub offset: usize,
    pub authorization: Option<String>,
}

#[derive(Default)]
struct State {
    files: Vec<(String, Vec<u8>)>,
    faults: VecDeque<Fault>,
    requests: Vec<Request>,
    pages_at: String,
}

pub struct Hub {
    pub endpoint: String,
    state: Arc<Mutex<State>>,
}

/// Contents that differ by file and by position.
pub fn contents(path: &str) -> Vec<u8> {
    let size = if is_weights(path) { 100_000 } else { 100 };
    (0..).flat_map(|index| format!("{path}{index}").into_bytes()).take(size).collect()
}

impl Hub {
    pub async fn start(files: &[&str]) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let files = files.iter().map(|path| (path.to_string(), contents(path))).collect();
        let state = Arc::new(Mutex::new(State { files, pages_at: endpoint.clone(), ..State::default() }));
        let shared = state.clone();
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                tokio::spawn(serve(stream, shared.clone()));
            }
        });
        Self { endpoint, state }
    }

    pub fn misbehave(&self, faults: impl IntoIterator<Item = Fault>) {
        self.state.lock().unwrap().faults.extend(faults);
    }

    pub fn serve_later_pages_at(&self, other: &Self) {
        self.state.lock().unwrap().pages_at = other.endpoint.clone();
    }

    pub fn requests(&self) -> Vec<Request> {
        self.state.lock().unwrap().requests.clone()
    }

    /// The first byte that each request for weights asked for.
    pub fn weight_offsets(&self) -> Vec<usize> {
        self.requests().iter().filter(|request| is_weights(&request.target)).map(|request| request.offset).collect()
    }
}

async fn serve(stream: TcpStream, state: Arc<Mutex<State>>) -> Option<()> {
    let mut stream = BufReader::new(stream);
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        stream.read_line(&mut head).await.ok().filter(|count| *count > 0)?;
    }
    let header = |name: &str| head.lines().find_map(|line| line.strip_prefix(name));
    let request = Request {
        target: head.split(' ').nth(1)?.to_owned(),
        offset: header("range: bytes=").map_or(0, |range| range.trim_end_matches('-').parse().unwrap()),
        authorization: header("authorization: ").map(str::to_owned),
    };
    let (fault, (status, headers, body)) = {
        let mut state = state.lock().unwrap();
        state.requests.push(request.clone());
        let fault = is_weights(&request.target).then(|| state.faults.pop_front()).flatten();
        (fault.clone(), state.answer(&request, fault))
    };
    let sent = if let Some(Fault::CutAfter(count) | Fault::HangAfter(count)) = fault { count } else { body.len() };
    let head =
        format!("HTTP/1.1 {status} Mock\r\nconnection: close\r\ncontent-length: {}\r\n{headers}\r\n", body.len());
    stream.write_all(&[head.as_bytes(), &body[..sent]].concat()).await.ok()?;
    if let Some(Fault::HangAfter(_)) = fault {
        stream.read_u8().await.ok()?;
    }
    Some(())
}

impl State {
    fn answer(&self, request: &Request, fault: Option<Fault>) -> (u16, String, Vec<u8>) {
        let target = request.target.as_str();
        if target == format!("/api/models/{REPO}/revision/main") {
            return (200, String::new(), json!({"sha": REVISION}).to_string().into());
        }
        let tree = format!("/api/models/{REPO}/tree/{REVISION}?");
        if let Some(query) = target.strip_prefix(&tree) {
            let start = query.strip_prefix("cursor=").map_or(0, |cursor| cursor.parse().unwrap());
            let entries: Vec<_> = self.files.iter().skip(start).take(PAGE).map(entry).collect();
            let link = format!("link: <{}{tree}cursor={}>; rel=\"next\"\r\n", self.pages_at, start + PAGE);
            let link = if start + PAGE < self.files.len() { link } else { String::new() };
            return (200, link, json!(entries).to_string().into());
        }
        let path = target.strip_prefix(&format!("/{REPO}/resolve/{REVISION}/"));
        let Some((_, mut body)) = self.files.iter().find(|(name, _)| Some(name.as_str()) == path).cloned() else {
            return (401, String::new(), b"unknown".into());
        };
        let size = body.len();
        match fault {
            Some(Fault::Status(status, header)) => return (status, format!("{header}\r\n"), b"not the file".into()),
            Some(Fault::IgnoreRange) => return (200, String::new(), body),
            Some(Fault::FlipByte) => body[size - 1] ^= 1,
            _ => {}
        }
        match request.offset {
            0 => (200, String::new(), body),
            offset => (206, format!("content-range: bytes {offset}-{}/{size}\r\n", size - 1), body.split_off(offset)),
        }
    }
}

fn entry((path, bytes): &(String, Vec<u8>)) -> serde_json::Value {
    let blob = [format!("blob {}\0", bytes.len()).as_bytes(), bytes].concat();
    let lfs = is_weights(path).then(|| json!({"oid": hex(&digest::SHA256, bytes)}));
    let oid = hex(&digest::SHA1_FOR_LEGACY_USE_ONLY, &blob);
    json!({"type": "file", "path": path, "size": bytes.len(), "oid": oid, "lfs": lfs})
}

fn hex(algorithm: &'static Algorithm, bytes: &[u8]) -> String {
    digest::digest(algorithm, bytes).as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

fn is_weights(path: &str) -> bool {
    path.ends_with(".safetensors") || path.ends_with(".gguf")
}

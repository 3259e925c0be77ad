//! A hub on loopback with one repository, which can be told to misbehave.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use axum::body::Body;
use axum::extract::{Path, RawQuery, Request, State};
use axum::http::header::{AUTHORIZATION, CONTENT_LENGTH, LINK, RANGE};
use axum::http::{HeaderMap, Method, StatusCode};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};

use crate::hub::transfer::sha256;

pub const REPO: &str = "acme/tiny";
pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const PAGE_SIZE: usize = 4;

pub struct MockHub {
    pub endpoint: String,
    state: Shared,
}

type Shared = Arc<Mutex<HubState>>;

#[derive(Default)]
pub struct HubState {
    pub files: BTreeMap<String, Vec<u8>>,
    /// What goes wrong with the next downloads of a file, one fault each.
    pub faults: BTreeMap<String, VecDeque<Fault>>,
    /// With this set, the repository is gated.
    pub token: Option<&'static str>,
    pub hangs: bool,
    pub rate_limit: Option<RateLimit>,
    pub requests: usize,
    /// Each download, with the offset it asked for.
    pub downloads: Vec<(String, usize)>,
    pub bytes_asked_for: usize,
}

/// Requests whose path holds `path` get a 429 with `header`, for `lasts` after the first of them.
pub struct RateLimit {
    pub path: &'static str,
    pub header: (&'static str, &'static str),
    pub lasts: Duration,
    pub began: Option<Instant>,
}

#[derive(Clone, Copy)]
pub enum Fault {
    DropAfter(usize),
    StallAfter(usize),
    IgnoreRange,
    Corrupt,
    Status(StatusCode),
}

impl MockHub {
    pub async fn start() -> Self {
        let state = Shared::default();
        let router = Router::new()
            .route(&format!("/api/models/{REPO}/revision/{{revision}}"), get(revision))
            .route(&format!("/api/models/{REPO}/tree/{COMMIT}"), get(tree))
            .route(&format!("/{REPO}/resolve/{COMMIT}/{{*name}}"), get(file))
            .layer(middleware::from_fn_with_state(state.clone(), intercept))
            .with_state(state.clone());
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        tokio::spawn(axum::serve(listener, router).into_future());
        Self { endpoint, state }
    }

    pub fn state(&self) -> MutexGuard<'_, HubState> {
        self.state.lock().unwrap()
    }

    pub fn put(&self, name: &str, content: Vec<u8>) {
        self.state().files.insert(name.to_owned(), content);
    }

    pub fn fail(&self, name: &str, faults: &[Fault]) {
        self.state().faults.insert(name.to_owned(), faults.iter().copied().collect());
    }

    /// The offsets from which `name` was asked for.
    pub fn offsets(&self, name: &str) -> Vec<usize> {
        let state = self.state();
        state.downloads.iter().filter(|(file, _)| file == name).map(|(_, at)| *at).collect()
    }
}

/// As on the real hub, only weights are listed with a SHA-256.
fn is_large(name: &str) -> bool {
    name.ends_with(".safetensors") || name.ends_with(".gguf")
}

pub fn blob_name(name: &str, content: &[u8]) -> String {
    sha256(content).unwrap()[..if is_large(name) { 64 } else { 40 }].to_owned()
}

impl HubState {
    fn admits(&self, headers: &HeaderMap) -> bool {
        let sent = headers.get(AUTHORIZATION);
        self.token.is_none_or(|token| sent.is_some_and(|sent| *sent == format!("Bearer {token}")))
    }
}

async fn intercept(State(state): State<Shared>, request: Request, next: Next) -> Response {
    state.lock().unwrap().requests += 1;
    if state.lock().unwrap().hangs {
        std::future::pending::<()>().await;
    }
    if let Some(limit) = &mut state.lock().unwrap().rate_limit
        && request.uri().path().contains(limit.path)
        && limit.began.get_or_insert_with(Instant::now).elapsed() < limit.lasts
    {
        return (StatusCode::TOO_MANY_REQUESTS, [limit.header]).into_response();
    }
    next.run(request).await
}

async fn revision(Path(revision): Path<String>) -> Response {
    match revision.as_str() {
        "main" | "refs/pr/1" | COMMIT => Json(json!({ "id": REPO, "sha": COMMIT })).into_response(),
        _ => StatusCode::NOT_FOUND.into_response(),
    }
}

async fn tree(State(state): State<Shared>, RawQuery(query): RawQuery, sent: HeaderMap) -> Response {
    let state = state.lock().unwrap();
    let cursor = query.unwrap().split_once("cursor=").map_or(0, |(_, at)| at.parse().unwrap());
    let describe = |(name, content): (&String, &Vec<u8>)| {
        let hash = blob_name(name, content);
        let shown = if state.admits(&sent) { hash.clone() } else { "*".repeat(64) };
        let lfs = is_large(name).then(|| json!({ "oid": shown }));
        json!({ "type": "file", "path": name, "size": content.len(), "oid": hash[..40], "lfs": lfs })
    };
    let mut page: Vec<Value> =
        state.files.iter().skip(cursor).take(PAGE_SIZE).map(describe).collect();
    page.push(json!({ "type": "directory", "path": "onnx", "oid": COMMIT }));

    let mut headers = HeaderMap::new();
    let next = cursor + PAGE_SIZE;
    if next < state.files.len() {
        let link = format!("</next?recursive=true&cursor={next}>; rel=\"next\"");
        headers.insert(LINK, link.parse().unwrap());
    }
    (headers, Json(page)).into_response()
}

async fn file(
    State(state): State<Shared>,
    Path(name): Path<String>,
    method: Method,
    sent: HeaderMap,
) -> Response {
    let mut state = state.lock().unwrap();
    if !state.admits(&sent) {
        return StatusCode::UNAUTHORIZED.into_response();
    }
    let mut content = state.files[&name].clone();
    if method == Method::HEAD {
        return content.into_response();
    }
    let size = content.len();
    let (mut offset, mut end) = sent.get(RANGE).map_or((0, size), |range| {
        let (first, last) = range.to_str().unwrap()["bytes=".len()..].split_once('-').unwrap();
        (first.parse().unwrap(), last.parse().map_or(size, |last: usize| size.min(last + 1)))
    });
    state.downloads.push((name.clone(), offset));
    state.bytes_asked_for += end.saturating_sub(offset);

    let fault = state.faults.get_mut(&name).and_then(VecDeque::pop_front);
    match fault {
        Some(Fault::Status(status)) => return status.into_response(),
        Some(Fault::IgnoreRange) => (offset, end) = (0, size),
        Some(Fault::Corrupt) => content[offset] ^= 1,
        _ => {}
    }
    let mut headers = HeaderMap::new();
    if is_large(&name) {
        headers.insert("x-linked-size", content.len().into());
    }
    let mut part = content[offset..end].to_vec();
    headers.insert(CONTENT_LENGTH, part.len().into());
    if let Some(Fault::DropAfter(count) | Fault::StallAfter(count)) = fault {
        part.truncate(count);
    }
    // A body that ends short of its length drops the connection. The yield lets the part be sent.
    let ending = stream::once(async move {
        tokio::task::yield_now().await;
        if let Some(Fault::StallAfter(_)) = fault {
            std::future::pending::<()>().await;
        }
        Vec::new()
    });
    let body = Body::from_stream(stream::iter([part]).chain(ending).map(std::io::Result::Ok));
    let status = if end - offset < size { StatusCode::PARTIAL_CONTENT } else { StatusCode::OK };
    (status, headers, body).into_response()
}

//! A mock model on loopback, so that a harness can hold a conversation with no login or network.
//!
//! It gives every prompt the same reply, in the dialect that the request's path asks for, and
//! keeps the requests: what a harness sends shows what it remembers.

mod dialects;

use std::net::{Ipv4Addr, TcpListener};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Context, Result};
use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use hyper::header::CONTENT_TYPE;
use hyper::{Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::sync::oneshot;

/// The reply to every prompt: one word, so that no terminal interface wraps or restyles a part.
pub const REPLY: &str = "MockModelReply";

const MAX_REQUEST_BYTES: usize = 32 << 20;

/// One request for a reply.
#[derive(Clone, Debug)]
pub struct Request {
    pub path: String,
    pub body: String,
}

/// The running server. Dropping it closes the port and every connection.
pub struct Mock {
    port: u16,
    state: Arc<State>,
    server: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

struct State {
    delay: Duration,
    requests: Mutex<Vec<Request>>,
}

impl State {
    fn requests(&self) -> MutexGuard<'_, Vec<Request>> {
        self.requests.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Mock {
    pub fn start() -> Result<Self> {
        Self::start_slow(Duration::ZERO)
    }

    /// A model that takes `delay` over each reply, which gives a harness's background jobs time.
    pub fn start_slow(delay: Duration) -> Result<Self> {
        Self::listen(delay).context("cannot start the mock model on loopback")
    }

    fn listen(delay: Duration) -> Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        listener.set_nonblocking(true)?;
        let port = listener.local_addr()?.port();
        let state = Arc::new(State { delay, requests: Mutex::default() });
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let listener = {
            let _inside = runtime.enter();
            tokio::net::TcpListener::from_std(listener)?
        };
        runtime.spawn(serve(listener, state.clone()));
        let (stop, stopped) = oneshot::channel();
        let thread = std::thread::Builder::new().spawn(move || drop(runtime.block_on(stopped)))?;
        Ok(Self { port, state, server: Some((stop, thread)) })
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    /// `http://127.0.0.1:PORT`
    pub fn url(&self) -> String {
        format!("http://{}:{}", Ipv4Addr::LOCALHOST, self.port)
    }

    /// The requests for a reply so far, the oldest first.
    pub fn requests(&self) -> Vec<Request> {
        self.state.requests().clone()
    }

    /// Whether a single request held all of `words`, as one from a resumed conversation does.
    /// Bodies are JSON, so use words that need no escape.
    pub fn saw_together(&self, words: &[&str]) -> bool {
        let has_all = |request: &Request| words.iter().all(|word| request.body.contains(word));
        self.state.requests().iter().any(has_all)
    }
}

impl Drop for Mock {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.server.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}

async fn serve(listener: tokio::net::TcpListener, state: Arc<State>) {
    while let Ok((stream, _)) = listener.accept().await {
        let state = state.clone();
        let service = hyper::service::service_fn(move |request| answer(request, state.clone()));
        let server = hyper::server::conn::http1::Builder::new();
        tokio::spawn(server.serve_connection(TokioIo::new(stream), service));
    }
}

async fn answer(
    request: hyper::Request<Incoming>,
    state: Arc<State>,
) -> Result<Response<Full<Bytes>>> {
    let (head, body) = request.into_parts();
    let body = Limited::new(body, MAX_REQUEST_BYTES).collect().await;
    let body = body.map_err(anyhow::Error::from_boxed)?.to_bytes();
    let path = head.uri.path();
    let answer = dialects::answer(path, &body).filter(|_| head.method == hyper::Method::POST);
    let Some(answer) = answer else {
        return Ok(Response::builder().status(StatusCode::NOT_FOUND).body(Full::default())?);
    };
    if answer.is_reply {
        let body = String::from_utf8_lossy(&body).into_owned();
        state.requests().push(Request { path: path.to_owned(), body });
        tokio::time::sleep(state.delay).await;
    }
    Ok(Response::builder().header(CONTENT_TYPE, answer.content_type).body(answer.body.into())?)
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::TcpStream;

    use super::*;

    fn post(mock: &Mock, target: &str, body: &str) -> String {
        let mut stream = TcpStream::connect((Ipv4Addr::LOCALHOST, mock.port())).unwrap();
        let head = format!("Host: mock\r\nConnection: close\r\nContent-Length: {}", body.len());
        write!(stream, "POST {target} HTTP/1.1\r\n{head}\r\n\r\n{body}").unwrap();
        let mut response = String::new();
        stream.read_to_string(&mut response).unwrap();
        response
    }

    #[test]
    fn every_dialect_replies_whole_or_streamed() {
        let mock = Mock::start().unwrap();
        for path in ["/v1/messages?beta=true", "/v1/responses", "/v1/chat/completions"] {
            let streamed = post(&mock, path, r#"{"stream":true}"#);
            assert!(streamed.contains("text/event-stream") && streamed.contains(REPLY), "{path}");
            let whole = post(&mock, path, "{}");
            assert!(whole.contains("application/json") && whole.contains(REPLY), "{path}");
        }
        assert!(post(&mock, "/v1beta/models/m:streamGenerateContent?alt=sse", "").contains(REPLY));
    }

    #[test]
    fn a_proxied_request_is_answered_and_kept() {
        let mock = Mock::start().unwrap();
        assert!(post(&mock, "http://model.test/v1/messages", r#"["one","two"]"#).contains(REPLY));
        post(&mock, "/v1/messages", r#"["three"]"#);
        assert_eq!(mock.requests()[0].path, "/v1/messages");
        assert!(mock.saw_together(&["one", "two"]));
        assert!(!mock.saw_together(&["one", "three"]));
    }

    #[test]
    fn only_requests_for_a_reply_are_kept() {
        let mock = Mock::start().unwrap();
        assert!(post(&mock, "/v1beta/models/m:countTokens", "{}").contains("totalTokens"));
        assert!(post(&mock, "/elsewhere", "{}").starts_with("HTTP/1.1 404"));
        assert!(mock.requests().is_empty());
    }
}

//! The admin server: bounded connections, and the routes.

use std::{convert::Infallible, io, sync::Arc, time::Duration};

use bytes::Bytes;
use http_body_util::Full;
use hyper::{
    Method, Request, Response, StatusCode,
    body::Incoming,
    header::{self, HeaderValue},
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use tokio::{
    net::{TcpListener, TcpStream},
    sync::Semaphore,
    task::JoinSet,
    time::{sleep, timeout},
};

use crate::{network::Endpoint, transport::listen};

pub(crate) const DEFAULT_ADMIN: &str = "127.0.0.1:7080";

const MOST_CONNECTIONS: usize = 64;
const LONGEST_REQUEST: usize = 32 * 1024;

/// For a whole connection, which carries one request.
const PATIENCE: Duration = Duration::from_secs(10);
const ACCEPT_PAUSE: Duration = Duration::from_millis(250);

const TEXT: &str = "text/plain; charset=utf-8";

/// An admin address that is bound, and answers once it is told to [`serve`](Self::serve).
pub(crate) struct Admin {
    listeners: Vec<TcpListener>,
}

impl Admin {
    pub(crate) async fn bind(address: &Endpoint) -> io::Result<Self> {
        Ok(Self { listeners: listen(address).await? })
    }

    /// Answers requests until the result is dropped.
    pub(crate) fn serve(self) -> JoinSet<()> {
        self.listeners.into_iter().map(accept).collect()
    }
}

async fn accept(listener: TcpListener) {
    let seats = Arc::new(Semaphore::new(MOST_CONNECTIONS));
    while let Ok(seat) = seats.clone().acquire_owned().await {
        match listener.accept().await {
            Ok((stream, _)) => _ = tokio::spawn(async move { (converse(stream).await, seat) }),
            Err(_) => sleep(ACCEPT_PAUSE).await,
        }
    }
}

async fn converse(stream: TcpStream) {
    let service = service_fn(async |request| Ok::<_, Infallible>(answer(&request)));
    let mut server = http1::Builder::new();
    server.keep_alive(false).half_close(true).max_buf_size(LONGEST_REQUEST);
    if let Ok(Err(error)) =
        timeout(PATIENCE, server.serve_connection(TokioIo::new(stream), service)).await
    {
        tracing::debug!("an admin request failed: {error}");
    }
}

fn answer(request: &Request<Incoming>) -> Response<Full<Bytes>> {
    if !matches!(*request.method(), Method::GET | Method::HEAD) {
        let mut refusal =
            response(StatusCode::METHOD_NOT_ALLOWED, TEXT, "this server is read-only\n");
        refusal.headers_mut().insert(header::ALLOW, HeaderValue::from_static("GET, HEAD"));
        return refusal;
    }
    match request.uri().path() {
        "/healthz" => response(StatusCode::OK, TEXT, "ok\n"),
        _ => response(StatusCode::NOT_FOUND, TEXT, "not found\n"),
    }
}

fn response(
    status: StatusCode,
    kind: &'static str,
    body: impl Into<Bytes>,
) -> Response<Full<Bytes>> {
    let mut response = Response::new(Full::new(body.into()));
    *response.status_mut() = status;
    let headers = [
        (header::CONTENT_TYPE, kind),
        (header::CACHE_CONTROL, "no-store"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ];
    response
        .headers_mut()
        .extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}

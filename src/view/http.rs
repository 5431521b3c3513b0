//! The admin server: bounded connections and work, and the headers that keep a browser safe.

use std::{convert::Infallible, io, sync::Arc, time::Duration};

use bytes::Bytes;
use http_body_util::Full;
use hyper::{
    Method, Request, Response, StatusCode,
    body::Incoming,
    header::{self, HeaderValue},
    http::uri::Authority,
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::{
    net::TcpStream,
    sync::Semaphore,
    task::{JoinSet, spawn_blocking},
    time::{sleep, timeout},
};

use super::pages::{DRAWING, Page, Pages, TEXT};
use crate::{
    network::{Endpoint, Host},
    telemetry::Telemetry,
    transport::{Listener, listen},
};

const MOST_CONNECTIONS: usize = 64;
const LONGEST_REQUEST: usize = 32 * 1024;

/// For a whole connection, which carries one request.
const TIMEOUT: Duration = Duration::from_secs(10);

/// Less than a health check waits, so that idle connections cannot keep it out.
const SILENCE: Duration = Duration::from_secs(2);
const ACCEPT_PAUSE: Duration = Duration::from_millis(250);

/// The page loads nothing from elsewhere, and runs no script but its own files.
const CONTENT_POLICY: &str = "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'";

/// An admin address that is bound, and answers once it is told to [`serve`](Self::serve).
pub(crate) struct Admin {
    address: Endpoint,
    listeners: Vec<Listener>,
    telemetry: Arc<Telemetry>,
}

struct Server {
    pages: Pages,
    is_on_loopback: bool,
    permits: Arc<Semaphore>,
    /// One page is rendered at a time, so that readers cannot take every thread from routing.
    render_permit: Arc<Semaphore>,
    /// The same for the drawing, which can take seconds and must not hold up the metrics.
    drawing_permit: Arc<Semaphore>,
}

impl Admin {
    pub(crate) async fn bind(address: &Endpoint) -> io::Result<Self> {
        Ok(Self {
            listeners: listen(address).await?,
            address: address.clone(),
            telemetry: Arc::new(Telemetry::new()),
        })
    }

    /// Where nodes must report to be seen here.
    pub(crate) fn telemetry(&self) -> Arc<Telemetry> {
        self.telemetry.clone()
    }

    pub(crate) fn url(&self) -> String {
        format!("http://{}/", self.address.seen_locally())
    }

    /// Answers requests until the result is dropped.
    pub(crate) fn serve(self) -> JoinSet<()> {
        let server = Arc::new(Server {
            pages: Pages::new(self.telemetry),
            is_on_loopback: self.address.host.is_loopback(),
            permits: Arc::new(Semaphore::new(MOST_CONNECTIONS)),
            render_permit: Arc::new(Semaphore::new(1)),
            drawing_permit: Arc::new(Semaphore::new(1)),
        });
        self.listeners.into_iter().map(|listener| server.clone().accept(listener)).collect()
    }
}

impl Server {
    async fn accept(self: Arc<Self>, listener: Listener) {
        while let Ok(permit) = self.permits.clone().acquire_owned().await {
            let server = self.clone();
            match listener.accept().await {
                Ok((stream, _)) => {
                    _ = tokio::spawn(async move { (server.serve_one(stream).await, permit) })
                }
                Err(_) => sleep(ACCEPT_PAUSE).await,
            }
        }
    }

    async fn serve_one(self: Arc<Self>, stream: TcpStream) {
        let service = service_fn(|request| {
            let page = self.clone().page(request);
            async { Ok::<_, Infallible>(response(page.await)) }
        });
        let mut server = http1::Builder::new();
        server.keep_alive(false).half_close(true).max_buf_size(LONGEST_REQUEST);
        server.timer(TokioTimer::new()).header_read_timeout(SILENCE);
        if let Ok(Err(error)) =
            timeout(TIMEOUT, server.serve_connection(TokioIo::new(stream), service)).await
        {
            tracing::debug!("an admin request failed: {error}");
        }
    }

    async fn page(self: Arc<Self>, request: Request<Incoming>) -> Page {
        if !matches!(*request.method(), Method::GET | Method::HEAD) {
            return Err((StatusCode::METHOD_NOT_ALLOWED, "this server is read-only".into()));
        }
        if let Some(page) = Pages::fixed(request.uri().path()) {
            return page;
        }
        if self.is_on_loopback && request.headers().get(header::HOST).is_some_and(names_a_web_site)
        {
            return Err((
                StatusCode::FORBIDDEN,
                "ask for this page by IP address, or as localhost".into(),
            ));
        }
        let place = if request.uri().path() == DRAWING {
            &self.drawing_permit
        } else {
            &self.render_permit
        };
        let (turn, uri) = (place.clone().acquire_owned().await, request.uri().clone());
        let rendered = spawn_blocking(move || (self.pages.render(&uri), turn).0).await;
        rendered.unwrap_or_else(|error| Err((StatusCode::INTERNAL_SERVER_ERROR, error.to_string())))
    }
}

/// A site that points its own name at 127.0.0.1 could otherwise read these pages from a browser.
fn names_a_web_site(host: &HeaderValue) -> bool {
    let host = Authority::try_from(host.as_bytes())
        .ok()
        .and_then(|authority| authority.host().parse().ok());
    host.is_none_or(|host: Host| matches!(&host, Host::Name(name) if name.contains('.')))
}

fn response(page: Page) -> Response<Full<Bytes>> {
    let (status, kind, body) = match page {
        Ok((kind, body)) => (StatusCode::OK, kind, body),
        Err((status, why)) => (status, TEXT, (why + "\n").into()),
    };
    let mut response = Response::new(Full::new(body));
    *response.status_mut() = status;
    let headers = [
        (header::CONTENT_TYPE, kind),
        (header::ALLOW, "GET, HEAD"),
        (header::CONTENT_SECURITY_POLICY, CONTENT_POLICY),
        (header::CACHE_CONTROL, "no-store"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ];
    response
        .headers_mut()
        .extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}

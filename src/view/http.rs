//! The admin server: bounded connections and work, and the headers that keep a browser safe.

use std::{convert::Infallible, future::pending, io, sync::Arc, time::Duration};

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
    sync::{OwnedSemaphorePermit, Semaphore, watch},
    task::JoinSet,
    time::{sleep, timeout},
};

use super::{
    pages::{DRAWING, Page, Pages, TEXT},
    renderer::Renderer,
    surveyor::Surveyor,
};
use crate::{
    protocol::{Endpoint, Host},
    telemetry::Telemetry,
    transport::{Listener, listen},
};

const MOST_CONNECTIONS: usize = 64;
const LONGEST_REQUEST: usize = 32 * 1024;

/// For a whole connection, which carries one request.
const TIMEOUT: Duration = Duration::from_secs(10);

/// For the request to arrive.
const SILENCE: Duration = Duration::from_secs(2);

/// When the server is full, a client that has had this long to ask gives way to a new one.
const GRACE_TO_ASK: Duration = Duration::from_millis(100);

/// The same for a client that has not taken its page.
const GRACE_TO_READ: Duration = Duration::from_millis(500);
const ACCEPT_PAUSE: Duration = Duration::from_millis(250);

/// The page loads nothing from elsewhere, and runs no script but its own files.
const CONTENT_POLICY: &str = "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'";

/// An admin address that is bound, and answers once it is told to [`serve`](Self::serve).
pub(crate) struct Admin {
    address: Endpoint,
    listeners: Vec<Listener>,
    telemetry: Arc<Telemetry>,
    surveyor: Arc<Surveyor>,
    server: Arc<Server>,
}

struct Server {
    is_on_loopback: bool,
    permits: Arc<Semaphore>,
    /// A permit here asks one idle connection to close. They queue for it, the oldest first.
    evictions: Semaphore,
    /// One page is rendered at a time, so that readers cannot take every core from routing.
    renderer: Renderer,
    /// The same for the drawing, which can take seconds and must not hold up the metrics.
    drawing_renderer: Renderer,
}

/// What a connection waits for.
#[derive(Clone, Copy)]
enum Stage {
    Request,
    Page,
    Reader,
}

impl Admin {
    pub(crate) async fn bind(address: &Endpoint, telemetry: Arc<Telemetry>) -> io::Result<Self> {
        let listeners = listen(address).await?;
        let surveyor = Arc::<Surveyor>::default();
        let pages = Arc::new(Pages::new(telemetry.clone(), surveyor.clone()));
        let server = Arc::new(Server {
            is_on_loopback: address.host.is_loopback(),
            permits: Arc::new(Semaphore::new(MOST_CONNECTIONS)),
            evictions: Semaphore::new(0),
            renderer: Renderer::start(pages.clone())?,
            drawing_renderer: Renderer::start(pages)?,
        });
        Ok(Self { address: address.clone(), listeners, telemetry, surveyor, server })
    }

    pub(crate) fn url(&self) -> String {
        format!("http://{}/", self.address.seen_locally())
    }

    /// Answers requests until the result is dropped.
    pub(crate) fn serve(self) -> JoinSet<()> {
        let accepting =
            self.listeners.into_iter().map(|listener| self.server.clone().accept(listener));
        let mut tasks: JoinSet<_> = accepting.collect();
        tasks.spawn(self.surveyor.run(self.telemetry));
        tasks
    }
}

impl Server {
    async fn accept(self: Arc<Self>, listener: Listener) {
        loop {
            match listener.accept().await {
                Ok((stream, _)) => {
                    let (permit, server) = (self.make_room().await, self.clone());
                    tokio::spawn(async move { (server.serve_one(stream).await, permit) });
                }
                Err(_) => sleep(ACCEPT_PAUSE).await,
            }
        }
    }

    /// A permit for one more connection, at the cost of the oldest idle one if need be.
    async fn make_room(&self) -> OwnedSemaphorePermit {
        if let Ok(permit) = self.permits.clone().try_acquire_owned() {
            return permit;
        }
        self.evictions.add_permits(1);
        let permit = self.permits.clone().acquire_owned().await.expect("it is never closed");
        // In case a connection ended by itself first.
        self.evictions.forget_permits(1);
        permit
    }

    /// Ready when a connection that is waiting for its client must give way.
    async fn evicted(&self, mut stages: watch::Receiver<Stage>) {
        loop {
            let stage = *stages.borrow_and_update();
            let eviction = async {
                match stage {
                    Stage::Request => sleep(GRACE_TO_ASK).await,
                    Stage::Page => pending().await,
                    Stage::Reader => sleep(GRACE_TO_READ).await,
                }
                self.evictions.acquire().await
            };
            tokio::select! {
                biased;
                Ok(()) = stages.changed() => {}
                Ok(eviction) = eviction => return eviction.forget(),
            }
        }
    }

    async fn serve_one(&self, stream: TcpStream) {
        let stage = &watch::Sender::new(Stage::Request);
        let service = service_fn(|request| async move {
            stage.send_replace(Stage::Page);
            let page = self.page(request).await;
            stage.send_replace(Stage::Reader);
            Ok::<_, Infallible>(response(page))
        });
        let mut server = http1::Builder::new();
        server.keep_alive(false).half_close(true).max_buf_size(LONGEST_REQUEST);
        server.timer(TokioTimer::new()).header_read_timeout(SILENCE);
        tokio::select! {
            // A request that has arrived is read before its connection can count as idle.
            biased;
            served = timeout(TIMEOUT, server.serve_connection(TokioIo::new(stream), service)) => {
                if let Ok(Err(error)) = served {
                    tracing::debug!("an admin request failed: {error}");
                }
            }
            () = self.evicted(stage.subscribe()) => {}
        }
    }

    async fn page(&self, request: Request<Incoming>) -> Page {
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
        let uri = request.uri().clone();
        let renderer = if uri.path() == DRAWING { &self.drawing_renderer } else { &self.renderer };
        renderer.render(uri).await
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

#[cfg(test)]
mod tests {
    use std::{
        io::{Read, Write},
        net,
        sync::mpsc,
    };

    use tokio::runtime::Builder;

    use super::*;
    use crate::Network;

    #[test]
    fn pages_are_served_while_the_blocking_pool_is_full() {
        let runtime = Builder::new_multi_thread().max_blocking_threads(1).enable_all().build();
        let runtime = runtime.unwrap();
        let (_release, held) = mpsc::channel::<()>();
        runtime.spawn_blocking(move || held.recv());
        let (admin, address) = (0..100)
            .find_map(|_| {
                let free = net::TcpListener::bind("127.0.0.1:0").ok()?.local_addr().ok()?;
                let admin = runtime.block_on(Admin::bind(
                    &free.to_string().parse().ok()?,
                    Telemetry::new(None).into(),
                ));
                Some((admin.ok()?, free))
            })
            .unwrap();
        admin.telemetry.show(Network::demo(None).unwrap().into(), [].into_iter());
        let _runtime = runtime.enter();
        let _serving = admin.serve();
        for path in ["/healthz", "/metrics", "/api/state", DRAWING] {
            let (mut stream, mut page) = (net::TcpStream::connect(address).unwrap(), String::new());
            write!(stream, "GET {path} HTTP/1.1\r\n\r\n").unwrap();
            stream.read_to_string(&mut page).unwrap();
            assert!(page.starts_with("HTTP/1.1 200"), "{path}: {page}");
        }
    }
}

//! A thread that renders pages, one at a time.
//!
//! It is not from tokio's blocking pool, which a frozen disk or name server can fill just when the
//! metrics are wanted most.

use std::{
    io,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
    thread,
};

use hyper::{StatusCode, Uri};
use tokio::{
    runtime::Handle,
    sync::{mpsc, oneshot},
};

use super::pages::{Page, Pages};

/// The thread ends when this is dropped.
pub(super) struct Renderer(mpsc::Sender<(Uri, oneshot::Sender<Page>)>);

impl Renderer {
    pub(super) fn start(pages: Arc<Pages>) -> io::Result<Self> {
        let (sender, mut requests) = mpsc::channel::<(Uri, oneshot::Sender<Page>)>(1);
        let runtime = Handle::current();
        thread::Builder::new().name("admin".into()).spawn(move || {
            // The metrics count the runtime's tasks.
            let _runtime = runtime.enter();
            while let Some((uri, answer)) = requests.blocking_recv() {
                if !answer.is_closed() {
                    // A bug in one page must not end the others.
                    _ = catch_unwind(AssertUnwindSafe(|| answer.send(pages.render(&uri))));
                }
            }
        })?;
        Ok(Self(sender))
    }

    pub(super) async fn render(&self, uri: Uri) -> Page {
        let (answer, page) = oneshot::channel();
        _ = self.0.send((uri, answer)).await;
        let failed = |_| Err((StatusCode::INTERNAL_SERVER_ERROR, "this page failed".into()));
        page.await.unwrap_or_else(failed)
    }
}

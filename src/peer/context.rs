//! What all the peers of one node share.

use std::sync::Arc;

use tokio::{
    sync::{Notify, Semaphore},
    time::{Instant, timeout},
};

use super::pool::{Pool, PoolKey};
use crate::{
    network::Limits,
    protocol::{Capabilities, Code, Name, Port, Reply},
    telemetry::{PortMetrics, RateLimitedLog, Telemetry},
    transport::{BufferedStream, Dialler, Meter, Shutdown},
};

/// Connections to plain peers that are being closed. Those may take long over what they were sent.
const MOST_LINGERING: usize = 4096;

/// The parts of a node that no reload changes.
pub(crate) struct NodeContext {
    pub(crate) name: Name,
    pub(crate) log: Arc<RateLimitedLog>,
    pub(crate) telemetry: Option<Arc<Telemetry>>,
    pub(crate) shutdown: Shutdown,
    pub(crate) pool: Pool,
    pub(crate) started: Instant,
    /// Ends the forwarder's pauses: a link has come up, or the node has changed.
    pub(crate) retry: Notify,
    /// A link that was up is so no longer.
    pub(crate) link_lost: Notify,
    pub(super) dialler: Box<dyn Dialler>,
    pub(super) lingering: Arc<Semaphore>,
}

impl NodeContext {
    pub(crate) fn new(
        name: Name,
        dialler: impl Dialler + 'static,
        telemetry: Option<Arc<Telemetry>>,
    ) -> Self {
        Self {
            log: Arc::new(RateLimitedLog::new(name.clone(), telemetry.clone())),
            name,
            telemetry,
            shutdown: Shutdown::new(),
            pool: Pool::default(),
            started: Instant::now(),
            retry: Notify::new(),
            link_lost: Notify::new(),
            dialler: Box::new(dialler),
            lingering: Arc::new(Semaphore::new(MOST_LINGERING)),
        }
    }

    /// Keeps a connection that has no session, for the next `TO`.
    pub(crate) fn keep_idle(&self, key: PoolKey, stream: BufferedStream) {
        // A drain waits for each seal, idle or not.
        if !self.shutdown.is_draining() {
            self.pool.put(key, stream);
        }
    }

    /// [`Self::keep_idle`], once the far end has answered the `QUIT` that is queued on `stream`.
    pub(super) fn recycle(
        self: &Arc<Self>,
        key: PoolKey,
        stream: BufferedStream,
        far_end: Capabilities,
        limits: &Limits,
    ) {
        let (node, wait, longest) = (self.clone(), limits.answer_timeout, limits.reply_line());
        self.shutdown.background_close(stream, move |mut stream| async move {
            let answer = async {
                stream.flush().await?;
                stream.decode(|input| far_end.decode(input, longest).transpose()).await
            };
            // A refused `TO` may have ended the session already.
            if let Ok(Ok(Ok(Reply { code: Code::SessionEnded | Code::NoSession, .. }))) =
                timeout(wait, answer).await
            {
                node.keep_idle(key, stream);
            }
        });
    }

    pub(crate) fn metrics(&self, port: Port) -> Option<Arc<PortMetrics>> {
        self.telemetry.as_ref()?.metrics(&self.name, port)
    }

    /// `stream`, with its bytes counted for `port` if the node has telemetry.
    pub(crate) fn metered(&self, port: Port, stream: BufferedStream) -> BufferedStream {
        stream.metered(self.metrics(port).map(|meter| meter as Arc<dyn Meter>))
    }
}

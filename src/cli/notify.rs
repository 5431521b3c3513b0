//! Tells a service manager, if `NOTIFY_SOCKET` names one, what state the process is in.

use std::{env, io, time::Duration};

use sd_notify::NotifyState;
use tokio::task::spawn_blocking;

use crate::{text::describe, transport::within};

const WAIT: Duration = Duration::from_secs(2);

/// Every port listens. This also ends a reload, whether or not that succeeded.
pub(super) async fn ready() {
    send(|| sd_notify::notify(&[NotifyState::Ready])).await;
}

pub(super) async fn reloading() {
    send(|| sd_notify::notify(&[NotifyState::Reloading, NotifyState::monotonic_usec_now()?])).await;
}

pub(super) async fn stopping() {
    send(|| sd_notify::notify(&[NotifyState::Stopping])).await;
}

/// `notify` blocks while the manager's queue is full.
async fn send(notify: fn() -> io::Result<()>) {
    if env::var_os("NOTIFY_SOCKET").is_none_or(|socket| socket.is_empty()) {
        return;
    }
    if let Err(error) = within(WAIT, "no room", async { spawn_blocking(notify).await? }).await {
        tracing::warn!("cannot tell the service manager at NOTIFY_SOCKET: {}", describe(&error));
    }
}

//! A local connection and its stream, joined in both directions.

use std::{
    future::poll_fn,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use tokio::time::{sleep, timeout};

use crate::transport::{Broken, BufferedStream, Flow, ReadBudget};

/// After so many steps with no wait, other tasks get the thread.
const STEPS_IN_A_TURN: usize = 16;

/// How long one end has to take what the other had sent before it failed.
const LAST_BYTES: Duration = Duration::from_secs(5);

struct Pump {
    ends: [End; 2],
    budget: Arc<ReadBudget>,
}

struct End {
    stream: BufferedStream,
    /// Of the bytes that go to this end.
    flow: Flow,
}

/// Runs until both directions have ended. After a failure both ends get a reset, as in a node's
/// own tunnel, which also decides when an end has stalled.
pub(super) async fn pump(near: BufferedStream, far: BufferedStream) {
    let ends = [near, far].map(|stream| End { stream, flow: Flow::default() });
    let mut pump = Pump { ends, budget: Arc::default() };
    pump.abort_on_close(true);
    match poll_fn(|cx| pump.poll(cx)).await {
        Ok(()) => pump.abort_on_close(false),
        Err(failed) => _ = timeout(LAST_BYTES, pump.pass_on_last_bytes(failed)).await,
    }
}

impl Pump {
    fn abort_on_close(&self, is_on: bool) {
        for end in &self.ends {
            end.stream.duplex().abort_on_close(is_on);
        }
    }

    /// The end at `index`, and the other.
    fn pair(ends: &mut [End; 2], index: usize) -> (&mut End, &mut End) {
        let [near, far] = ends;
        if index == 0 { (near, far) } else { (far, near) }
    }

    /// The error is the index of the end that has failed.
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), usize>> {
        for _ in 0..STEPS_IN_A_TURN {
            let mut has_moved = false;
            for index in 0..2 {
                let (source, target) = Self::pair(&mut self.ends, index);
                match target.flow.poll_step(
                    cx,
                    &mut source.stream,
                    &mut target.stream,
                    &self.budget,
                ) {
                    Poll::Ready(Ok(())) => has_moved = true,
                    Poll::Ready(Err(Broken::Source(_))) => return Poll::Ready(Err(index)),
                    Poll::Ready(Err(Broken::Target(_))) => return Poll::Ready(Err(1 - index)),
                    Poll::Pending => {}
                }
            }
            if self.ends.iter().all(|end| end.flow.is_closed()) {
                return Poll::Ready(Ok(()));
            }
            if !has_moved {
                return Poll::Pending;
            }
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }

    async fn pass_on_last_bytes(&mut self, failed: usize) {
        let (source, target) = Self::pair(&mut self.ends, failed);
        let rest = poll_fn(|cx| {
            target.flow.poll_rest(cx, &mut source.stream, &mut target.stream, &self.budget)
        });
        if rest.await.is_err() {
            return;
        }
        // No event says that bytes are acknowledged.
        while target.stream.has_bytes_in_flight() {
            sleep(Duration::from_millis(10)).await;
        }
    }
}

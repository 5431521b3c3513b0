//! The sink for a body that is kept in memory until it is whole.

use std::sync::Arc;

use bytesize::ByteSize;

use super::{
    budget::Share,
    sink::{Outcome, Sink, SinkContext},
};
use crate::{
    network::Limits,
    protocol::{Code, FailureKind, Reply, unescape},
};

/// The most that a connection may collect without a share of `held_total`.
const SHORT: u64 = 16 * 1024;

/// A whole body, and its share of `held_total`.
#[derive(Debug)]
pub(super) struct HeldBody {
    pub(super) bytes: Vec<u8>,
    pub(super) share: Share,
}

#[derive(Clone, Copy)]
pub(super) enum Form {
    AsSent,
    Unescaped,
}

struct Held<F> {
    context: Arc<SinkContext>,
    form: Form,
    body: HeldBody,
    deliver: F,
}

/// A sink that collects the body under `held_message` and `held_total`, and gives it to `deliver`.
///
/// A whole body counts against its receiver alone, so one that does not read harms no other.
pub(super) fn held<F>(context: &Arc<SinkContext>, form: Form, deliver: F) -> Box<dyn Sink>
where
    F: FnOnce(Arc<SinkContext>, HeldBody) -> Outcome + Send + 'static,
{
    let body = HeldBody { bytes: Vec::new(), share: Share::new(&context.arriving) };
    Box::new(Held { context: context.clone(), form, body, deliver })
}

impl<F: FnOnce(Arc<SinkContext>, HeldBody) -> Outcome + Send> Sink for Held<F> {
    fn write(&mut self, chunk: &[u8], size: u64) -> Result<(), Reply> {
        let (limits, HeldBody { bytes, share }) = (&self.context.limits, &mut self.body);

        check_held_size(limits, size)?;

        match self.form {
            Form::AsSent => bytes.extend_from_slice(chunk),
            Form::Unescaped => unescape(chunk, bytes),
        }
        // Senders that stall in mid-body must not shut out short messages.
        let is_short = bytes.len() as u64 <= SHORT.min(limits.held_total / 512);
        match is_short || share.grow_to(bytes.len() as u64, limits.held_total) {
            true => Ok(()),
            false => over("the node holds its held_total", limits.held_total),
        }
    }

    fn finish(mut self: Box<Self>) -> Outcome {
        let (limit, body) = (self.context.limits.held_total, &mut self.body);
        body.share = Share::new(&self.context.waiting);
        match body.share.grow_to(body.bytes.len() as u64, limit) {
            true => (self.deliver)(self.context, self.body),
            false => Outcome::Known(over("the receiver has yet to take its held_total", limit)),
        }
    }
}

pub(super) fn check_held_size(limits: &Limits, size: u64) -> Result<(), Reply> {
    check_size("larger than the held_message limit", size, limits.held_message)
}

/// No retry makes a message smaller.
pub(super) fn check_size(what: &str, size: u64, limit: u64) -> Result<(), Reply> {
    if size <= limit {
        Ok(())
    } else {
        over(what, limit).map_err(|refusal| refusal.of_kind(FailureKind::Final))
    }
}

fn over(what: &str, limit: u64) -> Result<(), Reply> {
    Err(Reply::from(Code::OverLimit).because(format_args!("{what} of {}", ByteSize(limit))))
}

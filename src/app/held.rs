//! The sink for a body that is kept in memory until it is whole.

use std::sync::Arc;

use bytesize::ByteSize;

use super::{
    budget::Share,
    sink::{Outcome, Sink, SinkContext},
};
use crate::protocol::{Code, Reply, unescape};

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
pub(super) fn held<F>(context: &Arc<SinkContext>, form: Form, deliver: F) -> Box<dyn Sink>
where
    F: FnOnce(Arc<SinkContext>, HeldBody) -> Outcome + Send + 'static,
{
    let body = HeldBody { bytes: Vec::new(), share: Share::new(&context.held) };
    Box::new(Held { context: context.clone(), form, body, deliver })
}

impl<F: FnOnce(Arc<SinkContext>, HeldBody) -> Outcome + Send> Sink for Held<F> {
    fn write(&mut self, chunk: &[u8], size: u64) -> Result<(), Reply> {
        let (limits, HeldBody { bytes, share }) = (&self.context.limits, &mut self.body);
        let over = |what, limit| {
            Err(Reply::from(Code::OverLimit).because(format_args!("{what} of {}", ByteSize(limit))))
        };
        if size > limits.held_message {
            return over("larger than the held_message limit", limits.held_message);
        }
        let before = bytes.len();
        match self.form {
            Form::AsSent => bytes.extend_from_slice(chunk),
            Form::Unescaped => unescape(chunk, bytes),
        }
        match share.grow((bytes.len() - before) as u64, limits.held_total) {
            true => Ok(()),
            false => over("the node holds its held_total", limits.held_total),
        }
    }

    fn finish(self: Box<Self>) -> Outcome {
        (self.deliver)(self.context, self.body)
    }
}

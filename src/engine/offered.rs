//! The outcome of a `TO`, which has one shape from the link up to the client.

use crate::protocol::Reply;

/// An accepted session, or else the refusal. `T` is what the session goes on over.
pub(crate) type Offered<T> = Result<Accepted<T>, Reply>;

pub(crate) struct Accepted<T> {
    pub(crate) reply: Reply,
    pub(crate) over: T,
}

impl<T> Accepted<T> {
    pub(crate) fn map<U>(self, wrap: impl FnOnce(T) -> U) -> Accepted<U> {
        Accepted { reply: self.reply, over: wrap(self.over) }
    }
}

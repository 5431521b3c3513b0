//! Recordings: their file format, writing one, and playing one again.

mod diagram;
mod format;
mod replay;
mod writer;

pub(crate) use format::Recording;
pub(crate) use replay::Replayed;
pub(crate) use writer::Writer;

//! A resumable stream between two nodes, inside TLS that no relay can open.
//!
//! A session reads and writes a [`SealedStream`]. Its [`Seal`] holds the bytes, and a task of the
//! node exchanges them over one [`Path`] after another.

pub(crate) mod envelope;
mod heap;
mod path;
mod seals;
mod stream;

pub(crate) use path::Path;
pub(crate) use seals::{Seals, Welcome};
pub(crate) use stream::{Seal, SealedStream};

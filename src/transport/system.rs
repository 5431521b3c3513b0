//! Bounded waits, and the process's limit on open files.

use std::{io, sync::OnceLock, time::Duration};

use rustix::{
    io::Errno,
    process::{Resource, Rlimit, getrlimit, setrlimit},
};
use tokio::time::timeout;

use crate::text::describe;

/// Bounds `work`. The error says what there was a `lack` of.
pub(crate) async fn within<T>(
    wait: Duration,
    lack: &str,
    work: impl Future<Output = io::Result<T>>,
) -> io::Result<T> {
    let late = |_| io::Error::new(io::ErrorKind::TimedOut, format!("{lack} within {wait:.1?}"));
    timeout(wait, work).await.map_err(late)?
}

static LIMIT_AT_START: OnceLock<Rlimit> = OnceLock::new();

/// Lifts the soft limit on open files as far as the system lets it.
pub(crate) fn raise_descriptor_limit() {
    /// macOS reports no hard limit, and refuses more than this.
    const PORTABLE: Option<u64> = Some(10_240);
    let Rlimit { current, maximum } = *LIMIT_AT_START.get_or_init(|| getrlimit(Resource::Nofile));
    let raise = |to| setrlimit(Resource::Nofile, Rlimit { current: to, maximum });
    if raise(maximum).is_err() && current < PORTABLE {
        // A limit that stays low shows up later, as an error that names it.
        _ = raise(PORTABLE);
    }
}

/// The limit on open files as it was before it was raised, if it has been.
pub(crate) fn original_descriptor_limit() -> Option<Rlimit> {
    LIMIT_AT_START.get().copied()
}

pub(crate) fn is_out_of_descriptors(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::MFILE | Errno::NFILE))
}

/// Why a connection failed.
pub(crate) fn describe_failure(error: &io::Error) -> String {
    match error.kind() {
        io::ErrorKind::UnexpectedEof => "connection closed".into(),
        _ => describe(error),
    }
}

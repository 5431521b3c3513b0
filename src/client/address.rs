//! Where a client finds its node.

use std::{fmt, io, path::PathBuf, str::FromStr};

use tokio::net::UnixStream;

use crate::{
    protocol::Endpoint,
    text::printable,
    transport::{LocalStream, Stream, connect},
};

#[derive(Clone, Debug)]
pub(crate) enum Address {
    Tcp(Endpoint),
    /// Port 0 of a fleet's node.
    Socket(PathBuf),
}

impl Address {
    pub(super) async fn dial(&self) -> io::Result<Stream> {
        Ok(match self {
            Self::Tcp(endpoint) => Box::new(connect(endpoint).await?),
            Self::Socket(path) => Box::new(LocalStream::new(UnixStream::connect(path).await?)),
        })
    }
}

impl FromStr for Address {
    type Err = String;

    /// A path has a slash, and no URL's `://`.
    fn from_str(text: &str) -> Result<Self, String> {
        if text.contains('/') && !text.contains("://") {
            return Ok(Self::Socket(text.into()));
        }
        text.parse().map(Self::Tcp)
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(endpoint) => endpoint.fmt(f),
            Self::Socket(path) => f.write_str(&printable(path.as_os_str().as_encoded_bytes(), 400)),
        }
    }
}

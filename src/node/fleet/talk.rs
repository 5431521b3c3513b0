//! What members, guests and the owner say to each other: JSON values, each after its length.
//!
//! Whoever opens a stream says an [`Opening`]. Then the member says its [`State`], and answers each
//! [`Order`] until the last. Later versions may add fields, and these readers ignore them.

use std::{io, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::{
    engine::Verdict,
    fleet::View,
    network::Relay,
    node::{Node, connection::open_stream},
    protocol::{FLEET_APPLICATION, Name, Port, PublicKey, Timestamp},
    transport::{Stream, within},
};

/// The longest that one talk may take. A relay's view may have to cross a slow link.
pub(super) const LONGEST_TALK: Duration = Duration::from_secs(60);

/// Bounds all that holds no view.
pub(super) const SMALL: u64 = 64 * 1024;
pub(super) const LARGE: u64 = 2 * View::LARGEST.0;

#[derive(Serialize, Deserialize)]
pub(super) enum Opening {
    Owner,
    Member,
    /// From a relay: all that follows is a guest's TLS with the owner.
    Guest,
    /// Inside that TLS: take this key for the token's name. A [`Welcome`] follows.
    Join(PublicKey),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct State {
    /// Of the view that it has.
    pub(super) number: u64,
    /// Of that view. There is none after a refusal, so that the owner sends a view until one is taken.
    pub(super) digest: Option<String>,
    pub(super) refusal: Option<Refusal>,
    /// Each relay that it dials.
    pub(super) knows: Vec<Relay>,
    pub(super) has_former_dials: bool,
}

/// A view that a member cannot use.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Refusal {
    pub(super) digest: String,
    pub(super) reason: String,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Order {
    /// The member answers with the text of its view.
    Show,
    /// The member answers with its new [`State`].
    Take(String),
    /// `is_settled`: no node dials a former address any more. `time` is by the owner's clock.
    Done { is_settled: bool, time: Option<Timestamp> },
}

#[derive(Serialize, Deserialize)]
pub(super) enum Welcome {
    View(String),
    Refused(String),
    Later(String),
}

pub(super) async fn say(
    stream: &mut (impl AsyncWrite + Unpin),
    value: &impl Serialize,
) -> io::Result<()> {
    let json = serde_json::to_vec(value)?;
    let length = u32::try_from(json.len()).map_err(io::Error::other)?;
    stream.write_all(&[&length.to_be_bytes()[..], &json].concat()).await?;
    stream.flush().await
}

/// Reads one value of at most `limit` bytes, and not a byte more.
pub(super) async fn hear<T: DeserializeOwned>(
    stream: &mut (impl AsyncRead + Unpin),
    limit: u64,
) -> io::Result<T> {
    let length = stream.read_u32().await.map_err(|error| match error.kind() {
        io::ErrorKind::UnexpectedEof => io::Error::new(error.kind(), "connection closed"),
        _ => error,
    })?;
    if u64::from(length) > limit {
        return Err(io::Error::other(format!("it would say more than {limit} bytes")));
    }
    let mut json = Vec::new();
    stream.take(length.into()).read_to_end(&mut json).await?;
    serde_json::from_slice(&json)
        .map_err(|_| io::Error::other("what it said is cut short, or of another version"))
}

/// A sealed stream to the member `name`, and the port that it leaves by.
pub(super) async fn call(
    node: &Arc<Node>,
    name: &Name,
    opening: Opening,
) -> io::Result<(Stream, Port)> {
    let opened = Box::pin(open_stream(node, &format!("{name}/{FLEET_APPLICATION}"))).await;
    let (mut stream, port) =
        opened.map_err(|refusal| io::Error::other(Verdict(&refusal).to_string()))?;
    in_time(say(&mut stream, &opening)).await?;
    Ok((stream, port))
}

pub(super) async fn in_time<T>(talk: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    within(LONGEST_TALK, "no answer", talk).await
}

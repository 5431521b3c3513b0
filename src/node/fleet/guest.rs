//! Reaching the owner with no link: through a relay whose key need not be known.
//!
//! The relay joins the guest's connection to a stream of its own to the owner. Inside, the guest and
//! the owner shake hands, so the relay can neither read nor answer.

use std::{io, sync::Arc, time::Duration};

use tokio::{io::copy_bidirectional, task::JoinSet, time::timeout};

use super::talk::{Opening, SMALL, call, hear, in_time, say};
use crate::{
    identity::{Ends, GUEST_ALPN, KeyExchange, KnownKeys, SecretKey, is_certificate_refusal},
    network::Relay,
    node::Node,
    protocol::{Name, PublicKey},
    text::printable,
    transport::{
        KeyHolder, Stream, accept_with_key, connect_to_node, connect_with_key, describe_failure,
        proxy_for, within,
    },
};

/// Tells the TLS between a guest and the owner from any other.
const OWNER_ALPN: &[u8] = b"outernet-owner/1";

/// For a dial and its handshake, or for a relay's answer.
pub(super) const STEP: Duration = Duration::from_secs(12);

/// How long one relay has to itself, before the next is tried as well.
const HEAD_START: Duration = Duration::from_secs(1);

/// One end of the TLS between a guest and the owner.
#[derive(Clone)]
pub(super) struct Party {
    pub(super) name: Name,
    pub(super) key: SecretKey,
}

impl Party {
    pub(super) async fn connect(
        &self,
        far: &Name,
        keys: KnownKeys,
        stream: Stream,
    ) -> io::Result<KeyHolder> {
        let mut config = self.key.client(keys, KeyExchange::PostQuantum);
        config.alpn_protocols = vec![OWNER_ALPN.into()];
        let ends = Ends::with_keys(self.name.as_str(), far.as_str());
        with_protocol(
            within(STEP, "no handshake", connect_with_key(config, far, ends, stream)).await?,
        )
    }

    /// Shakes hands with the `relay` as its guest.
    pub(super) async fn visit(&self, relay: &Name, stream: Stream) -> io::Result<Stream> {
        let mut config = self.key.client(KnownKeys::Any, KeyExchange::PostQuantum);
        config.alpn_protocols = vec![GUEST_ALPN.into()];
        let ends = Ends::with_keys(self.name.as_str(), relay.as_str());
        Ok(connect_with_key(config, relay, ends, stream).await?.stream)
    }

    pub(super) async fn accept(&self, keys: KnownKeys, stream: Stream) -> io::Result<KeyHolder> {
        let mut config = self.key.server(keys);
        config.alpn_protocols = vec![OWNER_ALPN.into()];
        let ends = Ends::with_keys(self.name.as_str(), "the caller");
        with_protocol(
            within(STEP, "no handshake", accept_with_key(config.into(), ends, stream)).await?,
        )
    }
}

/// Otherwise a relay could join this to the TLS of a link.
fn with_protocol(holder: KeyHolder) -> io::Result<KeyHolder> {
    if holder.has_protocol {
        Ok(holder)
    } else {
        Err(io::Error::other("its TLS is that of a link"))
    }
}

/// A machine that wants to talk to the owner.
#[derive(Clone)]
pub(super) struct Guest {
    pub(super) own: Party,
    pub(super) owner: Name,
    pub(super) owner_key: PublicKey,
}

impl Guest {
    /// A stream to the owner, through the first of `relays` that gives one. The error has the reason
    /// for each.
    pub(super) async fn reach_owner(
        &self,
        relays: &[Relay],
    ) -> Result<(Stream, Name), Vec<String>> {
        let (mut waiting, mut tries, mut reasons) = (relays.iter(), JoinSet::new(), Vec::new());
        loop {
            if let Some(relay) = waiting.next() {
                let (guest, relay) = (self.clone(), relay.clone());
                tries.spawn(async move { (guest.through(&relay).await, relay) });
            }
            match timeout(HEAD_START, tries.join_next()).await {
                Ok(Some(Ok((Ok(stream), relay)))) => return Ok((stream, relay.name)),
                Ok(Some(Ok((Err(why), Relay { name, address })))) => {
                    reasons.push(format!("{name} at {address} {why}"));
                }
                Ok(_) => break,
                Err(_still_trying) => {}
            }
        }
        reasons.sort();
        Err(reasons)
    }

    /// The error continues the relay's name.
    async fn through(&self, Relay { name, address }: &Relay) -> Result<Stream, String> {
        let dialled =
            within(STEP, "no connection", connect_to_node(address)).await.map_err(|error| {
                let advice = match error.kind() {
                    _ if proxy_for(address).is_some() => {
                        "check the proxy, and that the relay is up"
                    }
                    io::ErrorKind::ConnectionRefused => "it is not up yet, or that port is closed",
                    io::ErrorKind::TimedOut => "it is off, or a firewall drops that port",
                    _ => "check that address",
                };
                format!("cannot be reached ({}): {advice}", describe_failure(&error))
            })?;
        let ask = async {
            let mut stream = self.own.visit(name, dialled).await?;
            Ok((hear::<Result<(), String>>(&mut stream, SMALL).await?, stream))
        };
        let (passage, stream) = within(STEP, "no answer", ask).await.map_err(|error| {
            if is_certificate_refusal(&error) {
                return format!("does not know this key: it has yet to hear from {}, or the key has ended long ago", self.owner);
            }
            format!("has yet to join, or is no relay ({})", describe_failure(&error))
        })?;
        passage.map_err(|why| {
            format!("has no path to {}: {}", self.owner, printable(why.as_bytes(), 200))
        })?;
        let inside =
            self.own.connect(&self.owner, [self.owner_key].into_iter().collect(), stream).await;
        let failed =
            |error| format!("does not lead to {} ({})", self.owner, describe_failure(&error));
        Ok(inside.map_err(failed)?.stream)
    }
}

/// A relay's part: joins `guest` to the `owner`, or tells it why that cannot be.
pub(super) async fn pass_on(node: Arc<Node>, owner: Name, mut guest: Stream) {
    let passing = async {
        match call(&node, &owner, Opening::Guest).await {
            Ok((mut far, _)) => {
                admit(&mut guest).await?;
                copy_bidirectional(&mut guest, &mut far).await.map(drop)
            }
            Err(why) => say(&mut guest, &Err::<(), _>(why.to_string())).await,
        }
    };
    // The guest sees any failure, and tries again.
    _ = in_time(passing).await;
}

/// Tells `guest` that the owner is next to speak with.
pub(super) async fn admit(guest: &mut Stream) -> io::Result<()> {
    say(guest, &Ok::<(), String>(())).await
}

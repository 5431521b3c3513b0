//! Mutual TLS on links. Each end proves a node's name, never a host name, so nodes can move.

use std::{any::Any, io, sync::Arc};

use rustls::{ClientConfig, CommonState, ServerConfig};
use tokio_rustls::{TlsAcceptor, TlsConnector, client, server};

use super::{
    late_errors::LateErrors,
    plain_answer::ExpectsTls,
    stream::{Duplex, Stream},
};
use crate::{
    identity::{Credentials, Ends, key_in, subject_name},
    protocol::{Name, PublicKey},
};

type Dialled = LateErrors<client::TlsStream<ExpectsTls>>;
type Accepted = LateErrors<server::TlsStream<Stream>>;

/// Secures a dialled stream, if `peer` is at its other end.
pub(crate) async fn connect_tls(
    own: &Credentials,
    peer: &Name,
    stream: Stream,
) -> io::Result<Stream> {
    let connector = TlsConnector::from(own.client_config(peer));
    let secured = connector.connect(subject_name(peer), ExpectsTls::new(stream)).await;
    LateErrors::after_handshake(secured, own.ends(peer))
}

/// The other end of a stream, once it has proved its key.
pub(crate) struct KeyHolder {
    pub(crate) stream: Stream,
    pub(crate) key: PublicKey,
    /// The two ends have agreed on an application protocol.
    pub(crate) has_protocol: bool,
}

impl KeyHolder {
    fn of<S: Duplex>(stream: S, tls: fn(&S) -> &CommonState, ends: Ends) -> io::Result<Self> {
        let key = tls(&stream).peer_certificates().and_then(<[_]>::first).and_then(key_in);
        Ok(Self {
            key: key.ok_or_else(|| io::Error::other("it showed no key"))?,
            has_protocol: tls(&stream).alpn_protocol().is_some(),
            stream: LateErrors::after_handshake(Ok(stream), ends)?,
        })
    }
}

/// Secures a stream to any of the servers whose keys `config` knows.
pub(crate) async fn connect_with_key(
    config: ClientConfig,
    server: &Name,
    ends: Ends,
    stream: Stream,
) -> io::Result<KeyHolder> {
    let connector = TlsConnector::from(Arc::new(config));
    let secured = connector.connect(subject_name(server), ExpectsTls::new(stream)).await;
    let secured = secured.map_err(|error| ends.explain(error))?;
    KeyHolder::of(secured, |secured| secured.get_ref().1, ends)
}

/// Secures a stream from any of the callers whose keys `config` knows.
pub(crate) async fn accept_with_key(
    config: Arc<ServerConfig>,
    ends: Ends,
    stream: Stream,
) -> io::Result<KeyHolder> {
    let secured = TlsAcceptor::from(config).accept(stream).await;
    let secured = secured.map_err(|error| ends.explain(error))?;
    KeyHolder::of(secured, |secured| secured.get_ref().1, ends)
}

/// Secures an accepted stream, if `peer` is at its other end.
pub(crate) async fn accept_tls(
    own: &Credentials,
    peer: &Name,
    stream: Stream,
) -> io::Result<Stream> {
    let secured = TlsAcceptor::from(own.server_config(peer)).accept(stream).await;
    LateErrors::after_handshake(secured, own.ends(peer))
}

/// Whether `stream` is a link's TLS with no layer over it.
pub(crate) fn can_leave_tls(stream: &dyn Duplex) -> bool {
    let stream: &dyn Any = stream;
    stream.is::<Dialled>() || stream.is::<Accepted>()
}

/// The stream beneath, if it [can leave](can_leave_tls). Both ends must be silent meanwhile.
pub(crate) fn leave_tls(stream: Stream) -> Stream {
    if !can_leave_tls(&*stream) {
        return stream;
    }
    match (stream as Box<dyn Any>).downcast::<Dialled>() {
        Ok(dialled) => dialled.into_inner().into_inner().0.into_inner(),
        Err(other) => {
            let accepted = other.downcast::<Accepted>().expect("it is one of the two");
            accepted.into_inner().into_inner().0
        }
    }
}

impl Duplex for server::TlsStream<Stream> {
    fn beneath(&self) -> Option<&dyn Duplex> {
        Some(&**self.get_ref().0)
    }
}

impl Duplex for client::TlsStream<ExpectsTls> {
    fn beneath(&self) -> Option<&dyn Duplex> {
        Some(self.get_ref().0)
    }
}

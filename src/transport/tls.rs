//! Mutual TLS on links. Each end proves a node's name, never a host name, so nodes can move.

use std::{any::Any, io};

use tokio_rustls::{TlsAcceptor, TlsConnector, client, server};

use super::{
    late_errors::LateErrors,
    plain_answer::ExpectsTls,
    stream::{Duplex, Stream},
};
use crate::{
    identity::{Credentials, subject_name},
    protocol::Name,
};

type Dialled = LateErrors<client::TlsStream<ExpectsTls>>;
type Accepted = LateErrors<server::TlsStream<Stream>>;

/// Secures a dialled stream, if `peer` is at its other end.
pub(crate) async fn connect_tls(
    own: &Credentials,
    peer: &Name,
    stream: Stream,
) -> io::Result<Stream> {
    let connector = TlsConnector::from(own.client_config());
    let secured = connector.connect(subject_name(peer), ExpectsTls::new(stream)).await;
    LateErrors::after_handshake(secured, own.ends(peer))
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

//! Mutual TLS on links. Each end proves a node's name, never a host name, so nodes can move.

use std::io;

use tokio_rustls::{TlsAcceptor, TlsConnector};

use super::{
    late_errors::LateErrors,
    plain_answer::ExpectsTls,
    stream::{Duplex, Stream},
};
use crate::{
    identity::{Credentials, subject_name},
    protocol::Name,
};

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

impl Duplex for tokio_rustls::server::TlsStream<Stream> {
    fn beneath(&self) -> Option<&dyn Duplex> {
        Some(&**self.get_ref().0)
    }
}

impl Duplex for tokio_rustls::client::TlsStream<ExpectsTls> {
    fn beneath(&self) -> Option<&dyn Duplex> {
        Some(self.get_ref().0)
    }
}

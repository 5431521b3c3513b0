//! The proxy that this machine's links go through. Like the name servers, it is the process's own.

use std::{io, sync::OnceLock};

use super::{
    stream::{BoxFuture, Stream},
    tcp::connect,
};
use crate::protocol::Endpoint;

static PROXY: OnceLock<Box<dyn Proxy>> = OnceLock::new();

pub(crate) trait Proxy: Send + Sync {
    fn applies_to(&self, target: &Endpoint) -> bool;

    /// The proxy looks the name up. No error gives away its address or its password.
    fn connect(&'static self, target: Endpoint) -> BoxFuture<io::Result<Stream>>;
}

/// Only the first call counts.
pub(crate) fn use_proxy(proxy: impl Proxy + 'static) {
    _ = PROXY.set(Box::new(proxy));
}

pub(crate) fn proxy_for(target: &Endpoint) -> Option<&'static dyn Proxy> {
    PROXY.get().map(|proxy| &**proxy).filter(|proxy| proxy.applies_to(target))
}

/// Dials another node, through the proxy if there is one for it.
pub(crate) async fn connect_to_node(address: &Endpoint) -> io::Result<Stream> {
    match proxy_for(address) {
        Some(proxy) => proxy.connect(address.clone()).await,
        None => Ok(Box::new(connect(address).await?)),
    }
}

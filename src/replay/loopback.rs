//! Real TCP connections between a replay and its nodes, and the settings of those nodes.

use std::{io, net::Ipv4Addr, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    net::{TcpListener, TcpStream},
    sync::Mutex as AsyncMutex,
};

use crate::{
    app::App,
    network::{AppSpec, Limits, Listen, Network, NodeSpec, PeerSpec, PortSpec, Role},
    node::{Node, Setup},
    protocol::{Capabilities, Endpoint, Name, Port, Reply},
    routing::Table,
    transport::Dialler,
};

/// The longest command line in a batch file.
pub(super) const LONGEST_LINE: usize = 1 << 20;

/// For one command. Only a fault makes it run out.
pub(super) const TIMEOUT: Duration = Duration::from_secs(300);

/// Connections with no session that are kept for the next use of their port.
pub(super) const MOST_IDLE: usize = 64;

pub(crate) struct Loopback {
    /// Locked for each pair, so that no dial takes another's connection for a stranger's.
    listener: AsyncMutex<TcpListener>,
    address: Endpoint,
    /// A node tells its client only 400, so the cause is kept here.
    failure: Mutex<Option<io::Error>>,
}

impl Loopback {
    pub(crate) async fn new() -> io::Result<Arc<Self>> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        Ok(Arc::new(Self {
            address: listener.local_addr()?.into(),
            listener: listener.into(),
            failure: Mutex::default(),
        }))
    }

    /// The two ends of a new connection. Closing the second first ties up no local port.
    pub(crate) async fn pair(&self) -> io::Result<(TcpStream, TcpStream)> {
        let listener = self.listener.lock().await;
        let dialled = TcpStream::connect(listener.local_addr()?).await?;
        loop {
            let (accepted, from) = listener.accept().await?;
            // Any program on this machine could connect as well.
            if from == dialled.local_addr()? {
                dialled.set_nodelay(true)?;
                accepted.set_nodelay(true)?;
                return Ok((dialled, accepted));
            }
        }
    }

    /// [`Self::pair`] for a node's dial.
    pub(super) async fn pair_for_node(&self) -> io::Result<(TcpStream, TcpStream)> {
        self.pair().await.map_err(|error| {
            let kind = error.kind();
            *self.failure.lock() = Some(error);
            kind.into()
        })
    }

    /// Lets through the replies that a batch file can cause.
    pub(super) fn expect_no_fault(&self, reply: Reply) -> io::Result<Reply> {
        match reply.code.is_fault() {
            true => Err(self
                .failure
                .lock()
                .take()
                .unwrap_or_else(|| io::Error::other(format!("a node answered {reply}")))),
            false => Ok(reply),
        }
    }

    /// A node whose `links` lead back here, and which no limit keeps from playing a whole file.
    pub(super) fn node(
        &self,
        name: Name,
        table: Table,
        links: impl Iterator<Item = Port>,
        capabilities: Capabilities,
        dialler: impl Dialler + 'static,
    ) -> Arc<Node> {
        let port = |role| PortSpec { listen: Listen::Own(self.address.clone()), role };
        let link = port(Role::Link(PeerSpec::at(self.address.clone(), capabilities)));
        let local = (Port::LOCAL, port(Role::Application));
        let ports = links.map(|number| (number, link.clone())).chain([local]).collect();
        let limits = Limits {
            // Room for a VIA through every node, and for escapes in an address.
            line: 16 * LONGEST_LINE,
            message: u64::MAX,
            connections: usize::MAX,
            hops: Port::MAX.into(),
            connect_timeout: TIMEOUT,
            answer_timeout: 2 * TIMEOUT,
            ..Limits::default()
        };
        let spec = Arc::new(NodeSpec {
            store: None,
            faults: Default::default(),
            name,
            ports,
            table,
            app: Some(AppSpec::Discard.into()),
            apps: Default::default(),
            forwards: Vec::new(),
            allow: None,
            is_transit: true,
            public: None,
            dials: Vec::new(),
            offers: None,
        });
        let network = Arc::new(Network::of_one(spec.clone(), limits.clone()));
        let apps = App::Discard.into();
        Node::new(
            Setup { spec, network, limits, apps, credentials: None, store: None },
            dialler,
            None,
        )
    }
}

//! `outernet connect`: streams to a `tcp` application or through an exit, for standard input and
//! output, for a port, or for SOCKS.

mod exits;
mod listener;
mod pump;
mod socks;
mod stdio;

use std::io;

use tokio::runtime::Builder;

use self::{
    exits::{ask_exit, open_at_exit},
    listener::Service,
};
use super::{Failure, block_on, call::NETWORK_FAILED, node_options::NodeOptions};
use crate::{
    ClientError,
    protocol::{Code, Endpoint, ExitRefusal, Mode, Obstacle},
    text::describe,
    transport::BufferedStream,
};

#[derive(clap::Args)]
pub(super) struct Connect {
    #[command(flatten)]
    node: NodeOptions,
    /// Open a stream for each connection to this port on loopback, or to HOST:PORT
    #[arg(long, value_name = "PORT", value_parser = listen_address)]
    listen: Option<Endpoint>,
    /// Serve SOCKS5 on this port; with no DEST, each address picks its exit
    #[arg(long, value_name = "PORT", value_parser = listen_address, conflicts_with_all = ["listen", "target"])]
    socks: Option<Endpoint>,
    /// A `tcp` application or an exit, such as edge-01/ssh or edge-01/lan
    #[arg(value_name = "DEST", required_unless_present = "socks")]
    destination: Option<String>,
    /// For an exit: what it is to dial
    #[arg(value_name = "HOST:PORT")]
    target: Option<Endpoint>,
}

fn listen_address(text: &str) -> Result<Endpoint, String> {
    let is_bare = text.bytes().all(|byte| byte.is_ascii_digit());
    if is_bare { format!("127.0.0.1:{text}").parse() } else { text.parse() }
}

impl Connect {
    pub(super) fn run(mut self) -> Result<(), Failure> {
        self.node.find_node()?;
        let Self { node, listen, socks, destination, target } = self;
        let (address, service) = match (socks, listen, destination.unwrap_or_default()) {
            (Some(address), _, exit) => {
                (address, Service::Socks(Some(exit).filter(|exit| !exit.is_empty())))
            }
            (None, Some(address), destination) => (address, Service::Forward(destination, target)),
            (None, None, destination) => return join_stdio(&node, &destination, target.as_ref()),
        };
        block_on(Builder::new_current_thread(), listener::serve(node, &address, service))
    }
}

fn join_stdio(
    node: &NodeOptions,
    destination: &str,
    target: Option<&Endpoint>,
) -> Result<(), Failure> {
    let failed = |message| Failure::Status(NETWORK_FAILED, Some(message));
    let cut = |error: io::Error| failed(format!("the stream was cut: {}", describe(&error)));
    let (socket, first_bytes) = block_on(Builder::new_current_thread(), async {
        let opened = match target {
            Some(target) => {
                let stream = open_at_exit(node, destination)
                    .await
                    .map_err(|refusal| failed(refusal.reason))?;
                ask_exit(node, stream, destination, target).await.map_err(cut)?
            }
            None => open(node, destination).await,
        };
        opened.map_err(|refusal| failed(refusal.reason))?.into_blocking().map_err(cut)
    })?;
    stdio::join(socket, &first_bytes).map_err(cut)
}

async fn open(node: &NodeOptions, destination: &str) -> Result<BufferedStream, ExitRefusal> {
    let opened = node.client().open(Mode::Stream, destination).await;
    opened.map(|(connection, _)| connection.stream).map_err(|error| {
        let is_forbidden =
            matches!(&error, ClientError::Refused(reply) if reply.code == Code::Forbidden);
        if is_forbidden { Obstacle::Forbidden } else { Obstacle::NoNetwork }
            .because(node.explain(&error))
    })
}

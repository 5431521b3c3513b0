//! A port of this machine, each of whose connections becomes a stream.

use std::{sync::Arc, time::Duration};

use tokio::{net::TcpStream, sync::Semaphore, task::JoinSet, time::sleep};

use super::{exits::Exits, open, pump::pump, socks};
use crate::{
    cli::{Failure, node_options::NodeOptions, output},
    protocol::Endpoint,
    text::describe,
    transport::{BufferedStream, Duplex, Listener, listen, tune},
};

/// Any more wait in the port's backlog.
const MOST_CONNECTIONS: usize = 4096;

/// Where the connections go.
pub(super) enum Service {
    /// To a `tcp` application, or through an exit to one target.
    Forward(String, Option<Endpoint>),
    /// To the target that each names, through this exit or else the one that its address picks.
    Socks(Option<String>),
}

struct Server {
    exits: Exits,
    service: Service,
    places: Arc<Semaphore>,
}

/// Ends only if it cannot listen.
pub(super) async fn serve(
    node: NodeOptions,
    address: &Endpoint,
    service: Service,
) -> Result<(), Failure> {
    let cannot =
        |error| Failure::Negative(format!("cannot listen on {address}: {}", describe(&error)));
    let listeners = listen(address).await.map_err(cannot)?;
    if !address.host.is_loopback() {
        output::note(format_args!(
            "warning: whoever can reach {address} can use it, with no login"
        ));
    }
    output::note(format_args!("listening: {address}"));
    let places = Semaphore::new(MOST_CONNECTIONS).into();
    let server = Arc::new(Server { exits: Exits::new(node), service, places });
    let _accepting: JoinSet<_> =
        listeners.into_iter().map(|listener| server.clone().accept(listener)).collect();
    server.exits.close_unused().await;
    Ok(())
}

impl Server {
    async fn accept(self: Arc<Self>, listener: Listener) {
        while let Ok(place) = self.places.clone().acquire_owned().await {
            let Ok((client, _)) = listener.accept().await else {
                // Most likely the process is out of descriptors.
                sleep(Duration::from_millis(50)).await;
                continue;
            };
            let server = self.clone();
            tokio::spawn(async move {
                if let Err(why) = server.carry(client).await {
                    output::note(format_args!("warning: {why}"));
                }
                drop(place);
            });
        }
    }

    async fn carry(&self, mut client: TcpStream) -> Result<(), String> {
        // This fails on a connection that is already reset, which its first read will show.
        _ = tune(&client);
        let far = match &self.service {
            Service::Socks(exit) => {
                socks::connect(&mut client, &self.exits, exit.as_deref()).await?
            }
            Service::Forward(destination, target) => {
                // It has no way to hear a reason, so a refusal is a reset.
                client.abort_on_close(true);
                let opened = match target {
                    Some(target) => self.exits.connect(destination, target).await,
                    None => open(&self.exits.node, destination).await,
                };
                opened.map_err(|refusal| refusal.reason)?
            }
        };
        pump(BufferedStream::new(Box::new(client)), far).await;
        Ok(())
    }
}

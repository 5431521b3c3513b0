//! Asks the nodes of other processes for their reports, while somebody looks at the map.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{Instant, sleep},
};

use crate::{
    Client,
    client::{Address, NodeStatus},
    network::SOCKET,
    protocol::Port,
    telemetry::{Snapshot, Telemetry},
};

const PAUSE: Duration = Duration::from_secs(2);

/// An older survey says nothing about now.
const LONGEST_KEPT: Duration = Duration::from_secs(20);

#[derive(Default)]
pub(super) struct Surveyor {
    wanted: Notify,
    latest: Mutex<Option<(Instant, Arc<[NodeStatus]>)>>,
}

impl Surveyor {
    /// Has the nodes asked again soon.
    pub(super) fn request(&self) {
        self.wanted.notify_one();
    }

    pub(super) fn latest(&self) -> Arc<[NodeStatus]> {
        let latest = self.latest.lock().clone().filter(|(when, _)| when.elapsed() < LONGEST_KEPT);
        latest.map(|(_, nodes)| nodes).unwrap_or_default()
    }

    pub(super) async fn run(self: Arc<Self>, telemetry: Arc<Telemetry>) {
        loop {
            self.wanted.notified().await;
            if let Some(snapshot) = telemetry.snapshot() {
                let nodes = survey(&snapshot).await;
                *self.latest.lock() = Some((Instant::now(), nodes.into()));
            }
            sleep(PAUSE).await;
        }
    }
}

/// Through port 0 of this process's first node.
async fn survey(snapshot: &Snapshot) -> Vec<NodeStatus> {
    let network = &snapshot.network;
    // A folded group is too large to be asked every few seconds. Its relays tell of its links.
    let unfolded = (0..network.nodes.len()).filter(|&node| network.fold_of(node).is_none());
    let nodes = unfolded.map(|node| &network.nodes[node]);
    let (here, elsewhere): (Vec<_>, Vec<_>) =
        nodes.partition(|node| snapshot.metrics.contains_key(&(node.name.clone(), Port::LOCAL)));
    let tcp = here.first().and_then(|node| node.ports[&Port::LOCAL].listen.endpoint());
    let mut client = Client::new(match (&snapshot.network.fleet, tcp) {
        (Some(fleet), _) => Address::Socket(fleet.home.join(SOCKET)),
        (None, Some(tcp)) => Address::Tcp(tcp.seen_locally()),
        (None, None) => return Vec::new(),
    });
    client.set_timeout(Client::SURVEY_TIMEOUT);
    client.survey(elsewhere.iter().map(|node| node.name.clone()).collect()).await
}

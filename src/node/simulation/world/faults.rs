//! What befalls the nodes and their links, until the world is healed.

use std::{sync::Arc, time::Duration};

use tokio::time::sleep;

use super::{NODES, World};

impl World {
    /// Ends a node's life, and starts its next a little later.
    pub(super) fn end(self: &Arc<Self>, node: usize, crash: bool) {
        let Some(life) = self.state.lock().lives[node].take() else { return };
        self.count(if crash { "crashes" } else { "drains" });
        life.ended.cancel();
        if crash {
            self.disks[node].iter().for_each(|disk| disk.crash());
            life.crashed.cancel();
            life.node.stop();
        }
        let world = self.clone();
        tokio::spawn(async move {
            life.node.drain().await;
            // A fleet's nodes stay off for long, so that envelopes are needed.
            let longest = if world.is_fleet() { 12_000 } else { 1500 };
            sleep(Duration::from_millis(world.random().u64(..longest))).await;
            world.start(node).await;
        });
    }

    pub(in crate::node::simulation) async fn inject_faults(self: Arc<Self>) {
        let mut random = self.random();
        loop {
            sleep(Duration::from_millis(random.u64(..2500))).await;
            let [one, other] = [(); 2].map(|()| random.usize(..NODES));
            match random.u8(..8) {
                0 => self.end(one, true),
                1 => self.end(one, false),
                2 => self.reload(one),
                kind => {
                    let directions =
                        [(one, other), (other, one)].into_iter().take(if kind < 5 { 1 } else { 2 });
                    self.count(if kind < 5 { "one-way cuts" } else { "partitions" });
                    let length = Duration::from_millis(random.u64(..30_000));
                    directions.for_each(|direction| {
                        _ = tokio::spawn(self.clone().hold(direction, length))
                    });
                }
            }
        }
    }

    fn reload(self: &Arc<Self>, node: usize) {
        let Some(life) = self.life(node) else { return };
        self.count("reloads");
        life.node.reconfigure(self.setup(node, life.node.config().store.clone()));
    }

    async fn hold(self: Arc<Self>, (from, to): (usize, usize), length: Duration) {
        self.held.lock()[from][to] = true;
        sleep(length).await;
        self.held.lock()[from][to] = false;
        self.released.notify_waiters();
    }

    pub(super) async fn until_clear(&self, directions: &[[usize; 2]]) {
        while directions.iter().any(|&[from, to]| from != to && self.held.lock()[from][to]) {
            self.released.notified().await;
        }
    }

    pub(in crate::node::simulation) fn heal(&self) {
        self.state.lock().healed = true;
        self.disks.iter().flatten().for_each(|disk| disk.heal());
    }
}

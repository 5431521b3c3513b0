//! What takes the messages and streams that arrive in a world.

use std::{io, sync::Arc, time::Duration};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    time::sleep,
};

use super::{End, TERMINAL, World, streams::mortal};
use crate::{
    Hop, Mailbox,
    engine::walk,
    node::{
        attach,
        simulation::{
            edges::read_bodies,
            two_way::{Heard, REPEATS},
        },
    },
    protocol::Port,
    routing::Destination,
    transport::{Duplex, MemoryStream},
};

impl World {
    pub(super) async fn take_messages(self: Arc<Self>, node: usize, mut mailbox: Mailbox) {
        let mut random = self.random();
        while let Some(delivery) = mailbox.recv().await {
            let healed = self.state.lock().healed;
            match random.u8(..200) {
                0..8 if !healed => {
                    delivery.reject("no");
                    continue;
                }
                8 if !healed => sleep(Duration::from_secs(15)).await,
                _ => sleep(Duration::from_millis(random.u64(..10))).await,
            }
            if delivery.wants_answer()
                && delivery.answer(&delivery.body().repeat(REPEATS)).await.is_err()
            {
                continue;
            }
            let origin = delivery.path().next().and_then(|first| self.network.position(first).ok());
            let by_tables =
                walk(&*self.network, origin.unwrap(), Destination::parse(delivery.destination()));
            if !self.is_fleet() && !delivery.path().eq(by_tables.path().iter().map(Hop::node)) {
                self.count("delivered on a detour");
            }
            self.state.lock().arrivals.push((End::Application(node), delivery.accept()));
        }
    }

    /// Is the receiver at a node's terminal, in each of the node's lives.
    pub(super) async fn receive(self: Arc<Self>, node: usize) {
        loop {
            sleep(Duration::from_millis(self.random().u64(..500))).await;
            let Some(life) = self.life(node) else { continue };
            let (near, far) = MemoryStream::pair(1 << self.random().u32(5..13));
            attach(&life.node, Port::new(TERMINAL).unwrap(), mortal(far, life.crashed), None);
            self.clone().read_at(End::Terminal(node), near).await;
        }
    }

    pub(super) async fn read_at(self: Arc<Self>, end: End, stream: MemoryStream) {
        let arrive = |body| self.state.lock().arrivals.push((end, body));
        read_bodies(stream, &end.to_string(), self.random(), arrive).await;
    }

    /// Is the target of a `tcp` application. It finishes only after its input has.
    pub(super) async fn echo(self: Arc<Self>, mut stream: MemoryStream) {
        let index = self.state.lock().heard_at_targets.len();
        self.state.lock().heard_at_targets.push(None);
        let mut bytes = Vec::new();
        let echoing = async {
            while let length @ 1.. = stream.read_buf(&mut bytes).await? {
                stream.write_all(&bytes[bytes.len() - length..]).await?;
            }
            io::Result::Ok(())
        };
        let is_finished = echoing.await.is_ok();
        stream.abort_on_close(!is_finished);
        self.state.lock().heard_at_targets[index] = Some(Heard { bytes, is_finished });
    }

    pub(super) async fn consume(self: Arc<Self>) {
        loop {
            sleep(Duration::from_millis(self.random().u64(..10_000))).await;
            self.empty_inboxes();
        }
    }

    pub(super) fn empty_inboxes(&self) {
        for (node, disk) in self.disks.iter().enumerate() {
            let messages = disk.iter().flat_map(|disk| disk.empty_inbox());
            self.state.lock().arrivals.extend(messages.map(|body| (End::Application(node), body)));
        }
    }
}

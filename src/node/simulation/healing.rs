//! A queue whose destination comes back after a long time, in a world with no other faults.

use std::time::Duration;

use fastrand::Rng;
use tokio::{io::AsyncWriteExt, time::sleep};

use super::{
    Tally,
    world::{NODES, Sessions, World},
};

/// It always has a store.
const END: usize = 2;

/// By then a queue pauses for 15 to 30 seconds.
const OFF: Duration = Duration::from_secs(100);

/// A link that is down is dialled within two seconds.
const SOON: Duration = Duration::from_secs(4);

pub(super) async fn simulate(random: Rng, sessions: Sessions) -> Tally {
    let world = World::with_stores(random, sessions, None).await;
    if world.hold_time() < 2 * OFF {
        return Tally::new();
    }
    world.heal();
    // A node may have crashed as it started.
    sleep(SOON).await;
    world.stop(END).await;
    let mut senders = Vec::new();
    for entry in (0..NODES).filter(|&node| node != END && world.has_store(node)) {
        let (mut sender, _) = world.call(entry).unwrap();
        let lines = format!("WITH:hold\nTO:N{END}\nDATA id=1\nfrom {entry}.\n");
        sender.write_all(lines.as_bytes()).await.unwrap();
        senders.push(sender);
    }
    sleep(OFF).await;
    assert_eq!(world.arrivals().len(), 0);

    world.start(END).await;
    sleep(SOON).await;
    assert_eq!(world.arrivals().len(), senders.len());
    world.count_if("queues that were woken", !senders.is_empty());
    world.tally()
}

//! Whole networks under faults, on a simulated clock, checked against the delivery promise.
//!
//! The nodes are the real ones. `world` gives them streams that are slow, held or broken at any
//! byte, and `sender` drives them. `reach` checks routing round failures on larger networks.
//! `two_way` runs tunnels and calls, and a quarter of their worlds and of `sender`'s have TLS.
//! All but `reach` run with sealed sessions too.
//! `queues` gives nodes stores, on a `disk` that loses what was not synced, and in a fleet
//! the relays tamper with envelopes. One seed fixes a whole run.

mod disk;
mod edges;
mod healing;
mod plan;
mod queues;
mod reach;
mod released_node;
mod sender;
mod two_way;
mod world;

use std::{collections::BTreeMap, env, ops::Range, panic, thread, time::Duration};

use fastrand::Rng;
use parking_lot::Mutex;
use tokio::{
    runtime::Builder,
    task::JoinSet,
    time::{sleep, timeout},
};

use self::{
    disk::SyncOf,
    sender::Conversation,
    world::{
        NODES,
        Sessions::{self, Enveloped, Sealed, Unsealed},
        World,
    },
};

/// How often each thing happened.
type Tally = BTreeMap<String, u64>;

const MOVED: &str = "nodes whose seals have moved";

#[test]
fn the_promise_holds_under_faults() {
    let (tally, seeds) = (run_seeds(|random| simulate(random, Unsealed)), seeds());
    for kind in ["an application", "a terminal", "a plain link"] {
        assert!(tally.contains_key(&format!("confirmed at {kind}")), "{kind}");
    }
    assert!(seeds.end - seeds.start < 100 || tally.contains_key("delivered on a detour"));
    // Faults that never bite would prove nothing.
    for outcome in ["100", "101", "302", "400", "401", "402", "403", "none"] {
        assert!(
            seeds.end - seeds.start < 100
                || tally.contains_key(&format!("DATA answered {outcome}")),
            "{outcome}"
        );
    }
}

#[test]
fn a_tunnel_or_a_call_is_whole_or_is_seen_to_be_cut() {
    let tally = run_seeds(|random| two_way::simulate(random, Unsealed));
    for outcome in [
        "worlds with TLS",
        "a whole tunnel",
        "a reset at a client",
        "a reset at a target",
        "a whole call",
        "a call that was cut",
        "a call that was refused",
    ] {
        assert!(seeds().count() < 100 || tally.contains_key(outcome), "{outcome}");
    }
}

#[test]
fn a_session_is_accepted_exactly_when_a_path_is_up() {
    let tally = run_seeds(reach::simulate);
    for outcome in
        ["TO 100", "TO 400", "TO accepted on a detour", "detours through a released node"]
    {
        assert!(seeds().count() < 100 || tally.contains_key(outcome), "{outcome}");
    }
}

#[test]
fn a_queued_message_is_delivered_once_or_has_a_true_verdict() {
    let tally = run_seeds(|random| queues::simulate(random, Unsealed, None));
    for outcome in [
        "answered Some(Forwarded), arrived: true",
        "answered Some(Queued), arrived: true",
        "undeliverable, expired, may have arrived: false",
        "undeliverable, expired, may have arrived: true",
        "undeliverable, refused, may have arrived: false",
        "undeliverable, unknown, may have arrived: true",
        "reports",
        "resumed",
    ] {
        assert!(seeds().count() < 100 || tally.contains_key(outcome), "{outcome}");
    }
}

#[test]
fn the_promise_holds_through_seals() {
    let outcomes = ["DATA answered 100", "DATA answered 400", "DATA answered 401", MOVED];
    run_sealed_seeds(|random| simulate(random, Sealed), &outcomes);
}

#[test]
fn a_sealed_tunnel_or_call_is_whole_or_is_seen_to_be_cut() {
    let outcomes = ["a whole tunnel", "a reset at a client", "a whole call", MOVED];
    run_sealed_seeds(|random| two_way::simulate(random, Sealed), &outcomes);
}

#[test]
fn a_sealed_message_waits_at_its_first_node_and_has_a_true_verdict() {
    let outcomes = ["answered Some(Queued), arrived: true"];
    run_sealed_seeds(|random| queues::simulate(random, Sealed, None), &outcomes);
}

#[test]
fn a_dishonest_relay_can_only_delay_an_envelope() {
    let outcomes = [
        "answered Some(Queued), arrived: true",
        "envelopes dropped",
        "envelopes repeated",
        "envelopes moved to the end",
        "envelopes truncated",
        "envelopes altered",
        "envelopes misdirected",
        "envelopes replayed late",
    ];
    run_sealed_seeds(|random| queues::simulate(random, Enveloped, None), &outcomes);
}

/// In these worlds, a queue would be split between relays by a session that moved, or by a relay that
/// handed envelopes on.
#[test]
fn envelopes_keep_their_order_through_a_failover() {
    for seed in [1027, 2205, 3203] {
        let tally = run(seed, |random| queues::simulate(random, Enveloped, None));
        assert!(tally.contains_key("messages whose order was checked"), "{seed}");
    }
}

#[test]
fn a_queue_is_tried_as_soon_as_a_later_link_comes_up() {
    let unsealed = run_range(0..40, |random| healing::simulate(random, Sessions::Unsealed));
    let sealed = run_range(0..12, |random| healing::simulate(random, Sessions::Sealed));
    for tally in [unsealed, sealed] {
        assert!(tally.contains_key("queues that were woken"));
    }
}

#[test]
fn leaving_out_any_one_sync_breaks_that_promise() {
    use SyncOf::*;
    for omitted in [StagedFile, StagedName, FinalName, LargeBody, BodyName] {
        let fails = |seed, omitted| {
            panic::catch_unwind(|| run(seed, |random| queues::simulate(random, Unsealed, omitted)))
                .is_err()
        };
        let seed = (0..2000).find(|&seed| fails(seed, Some(omitted)));
        assert!(seed.is_some_and(|seed| !fails(seed, None)), "{omitted:?}, {seed:?}");
    }
}

#[test]
fn a_seed_repeats_its_run() {
    for sessions in [Unsealed, Sealed] {
        let messages = |random| simulate(random, sessions);
        assert_eq!(run(7, messages), run(7, messages));
        let two_way = |random| two_way::simulate(random, sessions);
        let seed =
            (0..100).find(|&seed| run(seed, two_way).contains_key("worlds with TLS")).unwrap();
        assert_eq!(run(seed, two_way), run(seed, two_way));
    }
    for sessions in [Unsealed, Enveloped] {
        let with_stores = |random| queues::simulate(random, sessions, None);
        assert_eq!(run(7, with_stores), run(7, with_stores));
    }
}

fn run_seeds<F: Future<Output = Tally>>(simulate: fn(Rng) -> F) -> Tally {
    run_range(seeds(), simulate)
}

/// A sealed world spends most of its time on handshakes, so a short run has fewer of them.
fn run_sealed_seeds<F: Future<Output = Tally>>(simulate: fn(Rng) -> F, outcomes: &[&str]) {
    const FEW: u64 = 12;
    let seeds = chosen_seeds().unwrap_or(0..FEW);
    let tally = run_range(seeds.clone(), simulate);
    for outcome in outcomes {
        assert!(seeds.end - seeds.start < FEW || tally.contains_key(*outcome), "{outcome}");
    }
}

/// Shares the seeds out among the cores.
#[expect(clippy::print_stdout, reason = "the figures of a long run are its result")]
fn run_range<F: Future<Output = Tally>>(seeds: Range<u64>, simulate: fn(Rng) -> F) -> Tally {
    let (left, tally) = (Mutex::new(seeds.clone()), Mutex::new(Tally::new()));
    let next_seed = || left.lock().next();
    let work = || {
        while let Some(seed) = next_seed() {
            let Ok(counts) = panic::catch_unwind(|| run(seed, simulate)) else {
                *left.lock() = 0..0;
                panic!("repeat this with OUTERNET_SEEDS={seed}..{}", seed + 1);
            };
            for (what, count) in counts {
                *tally.lock().entry(what).or_default() += count;
            }
        }
    };
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().unwrap().get() {
            scope.spawn(work);
        }
    });
    let tally = tally.into_inner();
    println!("seeds {seeds:?}: {tally:#?}");
    tally
}

fn seeds() -> Range<u64> {
    chosen_seeds().unwrap_or(0..300)
}

fn chosen_seeds() -> Option<Range<u64>> {
    let range = env::var("OUTERNET_SEEDS").ok()?;
    let (first, end) = range.split_once("..").expect("OUTERNET_SEEDS is FIRST..END");
    Some(first.parse().unwrap()..end.parse().unwrap())
}

fn run<F: Future<Output = Tally>>(seed: u64, simulate: impl FnOnce(Rng) -> F) -> Tally {
    // The nodes' own jitter.
    fastrand::seed(seed);
    let runtime = Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    let within_a_day =
        async { timeout(Duration::from_secs(86_400), simulate(Rng::with_seed(seed))).await };
    runtime.block_on(within_a_day).expect("something hangs")
}

async fn simulate(mut random: Rng, sessions: Sessions) -> Tally {
    let world = World::without_stores(random.fork(), sessions).await;
    let mut senders = JoinSet::new();
    for sender in 0..6 {
        let (world, mut random) = (world.clone(), random.fork());
        senders.spawn(async move {
            let mut conversations = Vec::new();
            for round in 0..3 {
                sleep(Duration::from_millis(random.u64(..3000))).await;
                let script = Conversation::random(&format!("{sender}/{round}"), &mut random);
                conversations.push(script.hold(&world, random.usize(..NODES)).await);
            }
            conversations
        });
    }
    let faults = tokio::spawn(world.clone().inject_faults());
    let conversations: Vec<_> = senders.join_all().await.into_iter().flatten().collect();
    faults.abort();

    // Whatever was held back may still arrive, and must then break no promise.
    world.heal();
    sleep(Duration::from_secs(90)).await;
    let afterwards = Conversation::to_every_node().hold(&world, 0).await;
    assert!(afterwards.is_all_confirmed(), "the network did not recover: {afterwards}");
    world.expect_idle().await;

    let mut tally = world.tally();
    let arrivals = world.arrivals();
    let explained: usize = conversations
        .iter()
        .chain([&afterwards])
        .map(|talk| talk.verify(&arrivals, &mut tally))
        .sum();
    assert_eq!(explained, arrivals.len(), "something arrived that nobody sent whole");
    tally
}

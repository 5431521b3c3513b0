//! Whole networks under faults, on a simulated clock, checked against the delivery promise.
//!
//! The nodes are the real ones. `world` gives them streams that are slow, held or broken at any
//! byte, and `sender` drives them. `reach` checks routing round failures on larger networks.
//! `two_way` runs tunnels and calls, and a quarter of their worlds and of `sender`'s have TLS.
//! `queues` gives nodes stores, on a `disk` that loses what was not synced. One seed fixes a whole run.

mod disk;
mod edges;
mod plan;
mod queues;
mod reach;
mod released_node;
mod sender;
mod two_way;
mod world;

use std::{collections::BTreeMap, env, ops::Range, panic, time::Duration};

use fastrand::Rng;
use tokio::{
    runtime::Builder,
    task::JoinSet,
    time::{sleep, timeout},
};

use self::{
    disk::SyncOf,
    sender::Conversation,
    world::{NODES, World},
};

/// How often each thing happened.
type Tally = BTreeMap<String, u64>;

#[test]
fn the_promise_holds_under_faults() {
    let (tally, seeds) = (run_seeds(simulate), seeds());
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
    let tally = run_seeds(two_way::simulate);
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
    let tally = run_seeds(|random| queues::simulate(random, None));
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
fn leaving_out_any_one_sync_breaks_that_promise() {
    use SyncOf::*;
    for omitted in [StagedFile, StagedName, FinalName, LargeBody, BodyName] {
        let fails = |seed, omitted| {
            panic::catch_unwind(|| run(seed, |random| queues::simulate(random, omitted))).is_err()
        };
        let seed = (0..2000).find(|&seed| fails(seed, Some(omitted)));
        assert!(seed.is_some_and(|seed| !fails(seed, None)), "{omitted:?}, {seed:?}");
    }
}

#[test]
fn a_seed_repeats_its_run() {
    assert_eq!(run(7, simulate), run(7, simulate));
    let has_tls = |seed: &u64| run(*seed, two_way::simulate).contains_key("worlds with TLS");
    let seed = (0..100).find(has_tls).unwrap();
    assert_eq!(run(seed, two_way::simulate), run(seed, two_way::simulate));
    let with_stores = |random| queues::simulate(random, None);
    assert_eq!(run(7, with_stores), run(7, with_stores));
}

#[expect(clippy::print_stdout, reason = "the figures of a long run are its result")]
fn run_seeds<F: Future<Output = Tally>>(simulate: fn(Rng) -> F) -> Tally {
    let mut tally = Tally::new();
    for seed in seeds() {
        let run = panic::catch_unwind(|| run(seed, simulate));
        let run =
            run.unwrap_or_else(|_| panic!("repeat this with OUTERNET_SEEDS={seed}..{}", seed + 1));
        run.into_iter().for_each(|(what, count)| *tally.entry(what).or_default() += count);
    }
    println!("seeds {:?}: {tally:#?}", seeds());
    tally
}

fn seeds() -> Range<u64> {
    let Ok(range) = env::var("OUTERNET_SEEDS") else { return 0..300 };
    let (first, end) = range.split_once("..").expect("OUTERNET_SEEDS is FIRST..END");
    first.parse().unwrap()..end.parse().unwrap()
}

fn run<F: Future<Output = Tally>>(seed: u64, simulate: impl FnOnce(Rng) -> F) -> Tally {
    // The nodes' own jitter.
    fastrand::seed(seed);
    let runtime = Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    let within_a_day =
        async { timeout(Duration::from_secs(86_400), simulate(Rng::with_seed(seed))).await };
    runtime.block_on(within_a_day).expect("something hangs")
}

async fn simulate(mut random: Rng) -> Tally {
    let world = World::without_stores(random.fork()).await;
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

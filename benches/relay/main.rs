//! Outernet beside a direct connection, HAProxy and NATS: real processes on loopback.
//!
//! `cargo bench` runs it all and prints Markdown. `cargo bench -- bulk small` runs those parts.

#![expect(clippy::print_stdout, reason = "the table is the result")]

mod client;
mod contenders;
mod envelopes;
mod exits;
mod fleet;
mod folders;
mod growth;
mod mesh;
mod overlays;
mod seals;
mod sink;
mod store;
#[expect(dead_code, unused_imports, reason = "the tests use the rest")]
#[path = "../../tests/e2e/support/mod.rs"]
mod support;
mod table;
mod tunnels;
mod work;

use std::env;

fn main() {
    let arguments: Vec<_> = env::args().skip(1).collect();
    // `cargo test --all-targets` runs this too, on a debug build.
    if !arguments.iter().any(|argument| argument == "--bench") {
        return;
    }
    let chosen: Vec<_> = arguments.iter().filter(|argument| !argument.starts_with('-')).collect();
    let parts: [(&str, fn()); 22] = [
        ("bulk", work::bulk),
        ("small", work::small),
        ("latency", work::round_trip),
        ("busy", work::busy),
        ("idle", work::idle),
        ("churn", work::churn),
        ("tls", work::tls),
        ("tunnel", tunnels::all),
        ("seal", seals::all),
        ("overlay", overlays::all),
        ("inbox", work::inbox),
        ("store", store::all),
        ("file", store::large_file),
        ("mesh", mesh::all),
        ("fleet", fleet::all),
        ("envelope", envelopes::all),
        ("exit", exits::all),
        ("metered", exits::metered),
        ("tree", folders::trees),
        ("folder", folders::others),
        ("replay", growth::replay),
        ("growth", growth::tenfold),
    ];
    let names = parts.map(|(name, _)| name);
    assert!(chosen.iter().all(|name| names.contains(&name.as_str())), "the parts are {names:?}");
    println!("| Work | Through | Median | Range | Ratio | CPU s/GiB |\n|---|---|--:|--:|--:|--:|");
    for (name, run) in parts {
        if chosen.is_empty() || chosen.iter().any(|chosen| *chosen == name) {
            run();
        }
    }
}

//! Links and seals that rest while nobody uses them.

use std::{thread::sleep, time::Duration};

use rustix::process::Signal;

use crate::support::{Forwarder, Lab, eventually};

/// C dials both relays, each through a forwarder.
const NETWORK: &str = "links = [['A:1', 'R1:1'], ['A:2', 'R2:1'], ['C:1', 'R1:2'], ['C:2', 'R2:2']]
    tls = { dir = 'certs', sealed = true }
    limits = { heartbeat = '100ms', idle_heartbeat = '1h', link_timeout = '500ms' }
    nodes.A = { address = '@0', forwards = [{ listen = '@60', to = 'C/mock' }] }
    nodes.R1.address = '@10'
    nodes.R2.address = '@20'
    [nodes.C]
    address = '@30'
    outbound = true
    ports = { 1.peer = '@51', 2.peer = '@52' }
    app = 'discard'
    apps.mock.tcp = '@50'";

/// Until nothing at all has crossed for twice `link_timeout`. Silence sends no event.
fn wait_for_rest(links: &[Forwarder; 2]) {
    let carried = || links.each_ref().map(Forwarder::carried);
    eventually("the links rest", || {
        let before = carried();
        sleep(Duration::from_secs(1));
        carried() == before
    });
}

#[test]
fn resting_links_are_silent_keep_an_idle_tunnel_and_wake_to_go_round_a_frozen_relay() {
    let lab = Lab::with(NETWORK);
    lab.run("outernet certs net.toml").exits(0);
    let links = [lab.forwarder(51, 12), lab.forwarder(52, 22)];
    let [r1, r2, _first, _last] = ["R1", "R2", "A", "C"].map(|name| lab.up_node(name));
    eventually("C can be reached", || lab.run("outernet trace C").status == Some(0));
    let target = lab.mock(50);
    let (mut near, mut far) = (lab.connect(60), target.accept());
    wait_for_rest(&links);
    far.say("from the device\n");
    near.hear(&["from the device"]);

    // Each is the one in use at some time. With no waking, the next beat would be an hour away.
    for relay in [&r1, &r2] {
        eventually("every link is up", || lab.run("outernet status").status == Some(0));
        wait_for_rest(&links);
        relay.signal(Signal::STOP);
        near.say("still open\n");
        far.hear(&["still open"]);
        lab.run("echo new | outernet send C").exits(0);
        relay.signal(Signal::CONT);
    }
}

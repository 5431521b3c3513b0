//! The manual's recipe for shutting a stolen device out, on the manual's own file.

use std::fs;

use crate::{
    streams::is_reset,
    support::{Lab, eventually, in_repository},
};

#[test]
fn a_stolen_device_is_shut_out_as_the_manual_says() {
    let page = fs::read_to_string(in_repository("docs/security.md")).unwrap();
    let block = |text: &str, language| {
        text.split(&format!("```{language}\n")).nth(1).unwrap().split("```").next().unwrap().into()
    };
    let fleet: String = block(&page, "toml");
    let recipe = page.split("### Shutting a node out").nth(1).unwrap();
    let [links, script]: [String; 2] = ["toml", "sh"].map(|language| block(recipe, language));
    let without_link = links + fleet.split_once('\n').unwrap().1;

    // Only the host that runs here is given a port of the lab, so the device has no `address` in
    // the others' files.
    let lab = Lab::new();
    let install = |host: &str, file: &str| {
        let table = format!("[nodes.{host}]");
        let file = match host {
            "relay" => file.into(),
            "HQ" => file.replace(&table, &format!("{table}\naddress = '@0'")),
            _ => file.replace(&table, &format!("{table}\naddress = '@20'")),
        };
        let file = file.replace("relay.example:7100", "@10").replace("0.0.0.0", "127.0.0.1");
        let file = file.replace("127.0.0.1:22", "@50").replace("\"certs\"", "'../certs'");
        lab.write(&format!("{host}/net.toml"), lab.fill(&file) + "[limits]\nlink_timeout = '3s'");
    };
    let hosts = ["relay", "HQ", "edge-01"];
    hosts.into_iter().for_each(|host| install(host, &fleet));
    lab.run("outernet certs HQ/net.toml").exits(0);
    let up = |host| lab.start(&format!("exec outernet up {host}/net.toml --node {host}"));
    let [relay, hq, device] = hosts.map(up);
    let sshd = lab.mock(50);
    let login = lab.session_with(0, "stream", "edge-01/ssh");
    let _far_end = sshd.accept();
    let mut thief = lab.session(20, "HQ");
    thief.ask("DATA\nbefore.\n", &["100"]);

    install("relay", &without_link);
    lab.run(&format!("cd relay; {}", script.lines().next().unwrap())).exits(0);
    relay.reload(1);

    // What was open has stopped, and nothing new opens either way, even after a restart.
    thief.ask("DATA\nafter.\n", &["40*"]);
    drop(device);
    let _device = up("edge-01");
    lab.run("echo after | outernet send --via @20 HQ").fails(1, &["(400)"]);
    lab.run("outernet trace edge-01").exits(1);
    assert_eq!(lab.inbox("HQ/logs"), ["before"]);

    install("HQ", &without_link);
    hq.reload(1);
    is_reset(login);
    eventually("HQ still reaches the relay", || {
        lab.run("outernet trace relay").out.contains("takes nothing from HQ")
    });
}

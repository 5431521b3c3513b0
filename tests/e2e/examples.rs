//! The files in `config/`, and the library as a program uses it.

use std::fs;

use outernet::{Client, ClientError, Code, Daemon, Network};

use crate::support::{Lab, chain, in_repository};

/// `text` with the examples' ports 7100, 7200, ... moved to the lab's 0, 10, ...
pub(crate) fn relocated(text: &str) -> String {
    let ports = (0..5)
        .flat_map(|node| (0..10).map(move |port| (7100 + node * 100 + port, node * 10 + port)));
    ports.fold(text.into(), |text: String, (fixed, free)| {
        text.replace(&fixed.to_string(), &format!("%{free}"))
    })
}

pub(crate) fn example(name: &str) -> Lab {
    Lab::with(&relocated(
        &fs::read_to_string(in_repository(&format!("config/{name}.toml"))).unwrap(),
    ))
}

#[test]
fn every_network_file_loads() {
    let files = fs::read_dir(in_repository("config")).unwrap().map(|entry| entry.unwrap().path());
    let networks =
        files.filter(|path| path.extension().is_some_and(|extension| extension == "toml"));
    let loaded: Vec<_> = networks.map(|path| Network::load(path).unwrap()).collect();
    assert!(loaded.len() >= 7);
}

#[test]
fn the_cities_give_the_verdicts_of_the_mta_sample() {
    let lab = example("cities");
    let _nodes = lab.up();
    let file = lab.read("net.toml");
    let commands = file
        .lines()
        .filter_map(|line| line.strip_prefix("#   "))
        .filter(|line| line.contains("trace"));
    let verdict = |(command, number)| {
        format!("{number} -- {}\n", lab.run(command).out.lines().last().unwrap())
    };
    let verdicts: String = commands.zip(1..).map(verdict).collect();
    assert_eq!(
        format!("Scenario # 1\n{verdicts}\n"),
        fs::read_to_string(in_repository("config/samples/mta.out")).unwrap()
    );
}

#[test]
fn the_router_and_the_ring_do_what_their_comments_say() {
    for (name, check_status, traces) in [("portal", 0, 3), ("ring", 1, 1)] {
        let lab = example(name);
        lab.run("outernet check net.toml").exits(check_status);
        let _nodes = lab.up();
        let file = lab.read("net.toml");
        let promises: Vec<_> = file
            .lines()
            .filter_map(|line| line.strip_prefix("#   outernet trace ")?.split_once(' '))
            .collect();
        assert_eq!(promises.len(), traces);
        for (destination, verdict) in promises {
            assert_eq!(
                lab.run(&format!("outernet trace {destination}")).out.lines().last(),
                Some(verdict.trim())
            );
        }
    }
}

#[test]
fn two_processes_read_one_file() {
    let lab = example("two-processes");
    let _near = lab.up_node("NEAR");
    lab.run("echo early | outernet send FAR").fails(1, &["NEAR cannot reach FAR on port 1"]);
    let _far = lab.up_node("FAR");
    lab.run("echo later | outernet send FAR").exits(0);
    assert_eq!(lab.inbox("inbox"), ["later\n"]);
}

#[tokio::test]
async fn a_program_receives_at_port_0_and_decides_the_reply() {
    let lab = Lab::new();
    let mut builder = Daemon::builder(Network::parse(&lab.fill(&chain(2, ""))).unwrap());
    let mut mailbox = builder.mailbox("B");
    let daemon = builder.start().await.unwrap();
    let receiver = tokio::spawn(async move {
        mailbox.recv().await.unwrap().reject("not now");
        let delivery = mailbox.recv().await.unwrap();
        assert_eq!((delivery.destination(), delivery.path().collect()), ("B", vec!["A", "B"]));
        (delivery.accept(), mailbox.recv().await.is_none())
    });

    let mut client = Client::connect(&lab.fill("@0")).await.unwrap();
    let Err(ClientError::Refused(refusal)) = client.send("B", &b"one"[..]).await else {
        panic!("it was accepted")
    };
    assert_eq!((refusal.code(), refusal.reason()), (Code::ApplicationFailed, Some("not now")));
    assert_eq!(client.send("B", &b"two.\n"[..]).await.unwrap().to_string(), "100 A:2 B:0");
    daemon.shutdown().await;
    assert_eq!(receiver.await.unwrap(), (b"two.\n".to_vec(), true));
}

#[tokio::test]
async fn a_daemon_that_is_dropped_frees_its_addresses_at_once() {
    let lab = Lab::new();
    for _ in 0..3 {
        let daemon =
            Daemon::start(Network::parse(&lab.fill(&chain(2, ""))).unwrap()).await.unwrap();
        Client::connect(&lab.fill("@0")).await.unwrap().trace("B").await.unwrap();
        drop(daemon);
    }
}

//! The compose network, and one with two relays, in real containers.
//!
//! The image is the Dockerfile's own final stage with a binary built on this host, so that the
//! test needs no registry. `OUTERNET_COMPOSE` names the compose command to use.

#![expect(clippy::print_stdout, reason = "the figures go to the log of the run")]

use std::{
    env, fs,
    path::PathBuf,
    process::Command,
    sync::{
        LazyLock,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    thread,
};

use crate::{
    examples::relocated,
    manual::blocks,
    support::{Finished, Lab, Peer, eventually, finish, in_repository},
};

const NODES: [&str; 5] = ["red", "yellow", "green", "blue", "white"];

static STATIC_BINARY: LazyLock<PathBuf> = LazyLock::new(build_static_binary);

/// Takes its containers, networks, volume and images away when dropped.
struct Project {
    lab: Lab,
    name: String,
    compose: String,
}

impl Project {
    fn new(compose_file: &str, network: &str) -> Self {
        let lab = Lab::new();
        let dockerfile = read("Dockerfile");
        let final_stage = &dockerfile[dockerfile.rfind("\nFROM ").unwrap()..];
        lab.write("Dockerfile", format!("FROM scratch AS build\nCOPY out /out\n{final_stage}"));
        lab.write("docker-compose.yml", lab.fill(compose_file));
        lab.write("config/compose.toml", network);
        fs::create_dir_all(lab.path("out/empty")).unwrap();
        fs::copy(&*STATIC_BINARY, lab.path("out/outernet")).unwrap();
        lab.run("chmod -R a+rX .").exits(0);

        let has_plugin = lab.run("docker compose version").status == Some(0);
        let usual = if has_plugin { "docker compose" } else { "docker-compose" };
        let compose = env::var("OUTERNET_COMPOSE").unwrap_or(usual.into());
        Self { name: format!("outernettest{}", fastrand::u32(..)), compose, lab }
    }

    fn compose(&self, arguments: &str) -> Finished {
        self.run(&format!("{} {arguments}", self.compose))
    }

    /// Runs `command` where compose takes this project's name and port.
    fn run(&self, command: &str) -> Finished {
        self.lab
            .run(&format!("export OUTERNET_PORT=%4 COMPOSE_PROJECT_NAME={}; {command}", self.name))
    }

    fn docker(&self, arguments: &str) -> String {
        self.lab.run(&format!("docker {arguments}")).exits(0).trim().into()
    }

    fn container(&self, service: &str) -> String {
        self.compose(&format!("ps -q {service}")).exits(0).trim().into()
    }

    fn wait_until_healthy(&self, container: &str) {
        let health =
            || self.docker(&format!("inspect -f '{{{{.State.Health.Status}}}}' {container}"));
        eventually("the container is healthy", || health() == "healthy");
    }

    fn address(&self, container: &str, network: &str) -> String {
        let field =
            format!("(index .NetworkSettings.Networks \"{}_{network}\").IPAddress", self.name);
        self.docker(&format!("inspect -f '{{{{{field}}}}}' {container}"))
    }

    /// What netcat on the host hears for one message to WHITE.
    fn send(&self, message: &str) -> String {
        self.lab
            .run(&format!("printf 'VIA:\\nTO:WHITE\\nDATA\\n{message}.\\n' | nc -N 127.0.0.1 %4"))
            .exits(0)
    }

    #[track_caller]
    fn delivers(&self, message: &str) {
        assert_eq!(self.send(message), "100\n100 RED:3 BLUE:2 WHITE:0\n100\n");
    }

    #[track_caller]
    fn fails_at(&self, path: &str) {
        let replies = self.send("lost");
        assert!(replies.starts_with(&format!("100\n400 {path} -- ")), "{replies}");
    }
}

impl Drop for Project {
    fn drop(&mut self) {
        self.lab.run(&format!("docker rm -f {}-squatter", self.name));
        self.compose("down --volumes --rmi local --timeout 1");
        self.lab.run(&format!("docker rmi {}", self.name));
    }
}

fn build_static_binary() -> PathBuf {
    let mut rustc = Command::new("rustc");
    rustc.arg("-vV");
    let about = finish(rustc).exits(0);
    let target = about.lines().find_map(|line| line.strip_prefix("host: ")).unwrap();
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args([
        "build",
        "--locked",
        "--release",
        "--quiet",
        "--target",
        target,
        "--target-dir",
        "target",
    ]);
    cargo.env("RUSTFLAGS", "-C target-feature=+crt-static").current_dir(in_repository(""));
    // A test inherits these from cargo, and ring is built again whenever they change.
    for (name, _) in std::env::vars_os() {
        let name = name.to_string_lossy();
        if name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_") {
            cargo.env_remove(&*name);
        }
    }
    assert!(cargo.status().unwrap().success());
    in_repository(&format!("target/{target}/release/outernet"))
}

fn read(file: &str) -> String {
    fs::read_to_string(in_repository(file)).unwrap()
}

#[test]
#[ignore = "needs a Docker engine, `docker compose` and netcat; run with --ignored"]
fn the_containers_of_the_manual_work() {
    let project = Project::new(&read("docker-compose.yml"), &read("config/compose.toml"));
    let page = read("docs/operating.md");
    let (_, block) = blocks(&page).find(|(_, block)| block.starts_with("docker")).unwrap();
    let mut printed = Vec::new();
    for command in block.lines() {
        printed.push(project.run(&relocated(command)).exits(0));
        // A reader gives the nodes a moment to start.
        if printed.len() == 1 {
            NODES.iter().for_each(|node| project.wait_until_healthy(&project.container(node)));
        }
    }
    assert_eq!(printed[1], "100\n100\n");
    assert_eq!(project.lab.inbox("inbox"), ["HELLO\n"]);
    assert_eq!(project.compose("ps -a -q").exits(0), "");
}

#[test]
#[ignore = "needs a Docker engine and netcat; run with --ignored"]
fn a_message_crosses_three_containers_and_outages_are_named() {
    // The image has one program to run.
    let app = "[nodes.YELLOW]\napp.exec = [\"/outernet\", \"--version\"]\n";
    let network = read("config/compose.toml").replace("[nodes.YELLOW]\n", app);
    let project = Project::new(&read("docker-compose.yml"), &network);
    project.compose("up --build -d").exits(0);
    let containers = NODES.map(|node| project.container(node));
    containers.iter().for_each(|container| project.wait_until_healthy(container));
    let [red, .., blue, white] = &containers;
    project.delivers("first");
    project.lab.run("echo spooled | outernet send --via @4 YELLOW").exits(0);
    assert!(project.compose("logs yellow").exits(0).contains(env!("CARGO_PKG_VERSION")));

    let reaches = |container, network| {
        let address = project.address(container, network);
        project
            .lab
            .run(&format!(
                "docker exec {red} /outernet trace --timeout 2s --via {address}:7101 WHITE"
            ))
            .status
    };
    assert_eq!((reaches(blue, "red-blue"), reaches(white, "blue-white")), (Some(0), Some(1)));

    let (network, before) =
        (format!("{}_red-blue", project.name), project.address(blue, "red-blue"));
    project.docker(&format!("network disconnect {network} {blue}"));
    project.fails_at("RED:3");
    project.docker(&format!("network connect --alias blue {network} {blue}"));
    project.delivers("reconnected");

    project.compose("stop blue").exits(0);
    project.fails_at("RED:3");
    // Another container takes the address that BLUE had.
    let image = project.docker(&format!("inspect -f '{{{{.Image}}}}' {blue}"));
    project.docker(&format!("run -d --name {}-squatter --network {network} {image}", project.name));
    project.compose("start blue").exits(0);
    project.wait_until_healthy(blue);
    assert_ne!(project.address(blue, "red-blue"), before);
    project.delivers("moved");

    project.docker(&format!("cp {white}:/data/inbox ."));
    assert_eq!(project.lab.inbox("inbox"), ["first", "reconnected", "moved"]);

    // A node that ignored the signal would be killed, and show 137.
    project.compose("stop").exits(0);
    let statuses =
        project.docker(&format!("inspect -f '{{{{.State.ExitCode}}}}' {}", containers.join(" ")));
    assert_eq!(statuses, "0\n0\n0\n0\n0");
}

#[test]
#[ignore = "needs a Docker engine; run with --ignored"]
fn a_generated_ring_of_eight_with_tls_delivers_with_one_node_stopped() {
    let mut project = Project::new("", "");
    let (lab, image) = (&project.lab, project.name.clone());
    let links: String =
        (0..8).map(|node| format!("['N_{node}:1', 'N_{}:2'],", (node + 1) % 8)).collect();
    let nodes: String =
        (0..8).map(|node| format!("nodes.N_{node}.address = '@{}'\n", 10 * node)).collect();
    lab.set_network(&format!("links = [{links}]\ntls.dir = 'certs'\n{nodes}nodes.N_0.terminals = [4]\nnodes.N_3.store = 's'\nnodes.N_3.app.inbox = 'in'"));
    project.docker(&format!("build -q -t {image} ."));
    lab.run(&format!("outernet certs net.toml && outernet deploy net.toml --to compose --out ring --image {image}")).exits(0);
    project.compose += " -f ring/docker-compose.yml";
    project.compose("up -d").exits(0);

    let (lab, end) = (&project.lab, project.container("n-3"));
    project.wait_until_healthy(&end);
    let path = |message: &str| {
        lab.json_lines(&format!("echo {message} | outernet send --via @4 --retry 1m --json N_3"), 0)
            .remove(0)["path"]
            .to_string()
    };
    eventually("the short way is up", || {
        lab.run("outernet trace --via @4 N_3").out.contains("N_2")
    });
    assert_eq!(path("short"), r#"["N_0:1","N_1:1","N_2:1","N_3:0"]"#);
    project.compose("stop n-2").exits(0);
    assert_eq!(path("long"), r#"["N_0:2","N_7:2","N_6:2","N_5:2","N_4:2","N_3:0"]"#);
    project.docker(&format!("cp {end}:/data/inbox ."));
    project.docker(&format!("cp {end}:/certs seen"));
    assert_eq!(lab.inbox("inbox"), ["short\n", "long\n"]);
    assert_eq!(lab.list("seen"), ["N_3.crt", "N_3.key", "outernet-ca.crt"]);
}

/// Each link is a Docker network of its own. The two ends publish a terminal each.
const TWO_RELAYS_COMPOSE: &str = r#"
x-node: &node
  build: .
  volumes: ["./config:/config:ro", /data]
services:
  edge:
    <<: *node
    command: up /config/compose.toml --node EDGE
    ports: ["@1:7104"]
    networks: [edge-door, edge-r1, edge-r2]
  r1:
    <<: *node
    command: up /config/compose.toml --node R1
    networks: [edge-r1, hq-r1]
  r2:
    <<: *node
    command: up /config/compose.toml --node R2
    networks: [edge-r2, hq-r2]
  hq:
    <<: *node
    command: up /config/compose.toml --node HQ
    ports: ["@2:7104"]
    networks: [hq-door, hq-r1, hq-r2]
networks:
  edge-door: {}
  hq-door: {}
  edge-r1: { internal: true }
  edge-r2: { internal: true }
  hq-r1: { internal: true }
  hq-r2: { internal: true }
"#;

/// EDGE prefers R1 and HQ prefers R2, so that both relays have load when they are stopped.
const TWO_RELAYS: &str = r#"
links = [["EDGE:1", "R1:1"], ["EDGE:2", "R2:1"], ["HQ:1", "R2:2"], ["HQ:2", "R1:2"]]
nodes.R1 = { address = "r1:7100", bind = "0.0.0.0" }
nodes.R2 = { address = "r2:7100", bind = "0.0.0.0" }

[nodes.EDGE]
outbound = true
terminals = [4]
ports.4.listen = "0.0.0.0:7104"
app.inbox = "/data/inbox"

[nodes.HQ]
address = "hq:7100"
bind = "0.0.0.0"
terminals = [4]
ports.4.listen = "0.0.0.0:7104"
app.inbox = "/data/inbox"
"#;

/// A client that numbers its messages, and sends again those that got 400.
struct Sender {
    door: u16,
    destination: &'static str,
    /// How many messages it sends before it reads their replies.
    window: usize,
    /// Whether each window has a `TO` of its own.
    renews_session: bool,
    confirmed: AtomicUsize,
}

impl Sender {
    fn message(&self, number: usize) -> String {
        format!("{} {} {number}", self.window, self.renews_session)
    }

    /// Sends until it `is_done` and nothing is owed, and gives the number of repeats.
    fn run(&self, lab: &Lab, is_done: &AtomicBool) -> usize {
        let mut client = lab.connect(self.door);
        client.ask("VIA:\n", &["100"]);
        let is_accepted = |client: &mut Peer| {
            let reply = client.line();
            assert!(reply.starts_with("100") || reply.starts_with("400 "), "{reply}");
            reply.starts_with("100")
        };
        let (mut next, mut repeats) = (0, 0);
        while !is_done.load(SeqCst) {
            let mut owed: Vec<_> = (next..next + self.window).collect();
            eventually("the messages are confirmed", || {
                if next == 0 || self.renews_session {
                    client.say(format!("TO:{}\n", self.destination));
                    // One relay is always up.
                    client.hear(&["100 *"]);
                }
                let data = |number: &usize| format!("DATA\n{}.\n", self.message(*number));
                client.say(owed.iter().map(data).collect::<String>());
                owed.retain(|_| !is_accepted(&mut client));
                repeats += owed.len();
                owed.is_empty()
            });
            next += self.window;
            self.confirmed.store(next, SeqCst);
        }
        repeats
    }
}

/// Tells the senders to finish, also when the test fails.
struct Done<'a>(&'a AtomicBool);

impl Drop for Done<'_> {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}

#[test]
#[ignore = "needs a Docker engine; run with --ignored"]
fn two_relays_are_stopped_in_turn_under_load_and_nothing_is_lost() {
    const WAYS: [(u16, &str); 2] = [(1, "HQ"), (2, "EDGE")];
    let project = Project::new(TWO_RELAYS_COMPOSE, TWO_RELAYS);
    let lab = &project.lab;
    project.compose("up --build -d").exits(0);
    let wait_for_relays = |relays: [&str; 2]| {
        for ((door, destination), relay) in WAYS.into_iter().zip(relays) {
            let trace = || lab.run(&format!("outernet trace --via @{door} {destination}"));
            eventually(&format!("{relay} leads to {destination}"), || {
                let trace = trace();
                trace.status == Some(0) && trace.out.contains(relay)
            });
        }
    };
    wait_for_relays(["R1", "R2"]);

    let senders = WAYS.map(|(door, destination)| {
        [(1, false), (1, true), (8, false), (8, true)].map(|(window, renews_session)| Sender {
            door,
            destination,
            window,
            renews_session,
            confirmed: AtomicUsize::new(0),
        })
    });
    let is_done = &AtomicBool::new(false);
    let repeats: usize = thread::scope(|scope| {
        let done = Done(is_done);
        let senders = senders.as_flattened();
        let threads: Vec<_> =
            senders.iter().map(|sender| scope.spawn(|| sender.run(lab, is_done))).collect();
        let wait_for_traffic = || {
            for (sender, thread) in senders.iter().zip(&threads) {
                let enough = sender.confirmed.load(SeqCst) + 3 * sender.window;
                eventually("messages are confirmed", || {
                    assert!(!thread.is_finished(), "a sender has failed");
                    sender.confirmed.load(SeqCst) >= enough
                });
            }
        };
        for (service, other) in [("r1", "R2"), ("r2", "R1")] {
            let relay = project.container(service);
            wait_for_traffic();
            project.docker(&format!("stop {relay}"));
            assert_eq!(
                project.docker(&format!("inspect -f '{{{{.State.ExitCode}}}}' {relay}")),
                "0"
            );
            wait_for_relays([other, other]);
            wait_for_traffic();
            project.docker(&format!("start {relay}"));
            wait_for_relays(["R1", "R2"]);
        }
        wait_for_traffic();
        drop(done);
        threads.into_iter().map(|thread| thread.join().unwrap()).sum()
    });

    for (senders, (_, node)) in senders.iter().zip(WAYS) {
        project
            .docker(&format!("cp {}:/data/inbox {node}", project.container(&node.to_lowercase())));
        let sent = senders.iter().flat_map(|sender| {
            (0..sender.confirmed.load(SeqCst)).map(|number| sender.message(number))
        });
        let (mut sent, mut stored) = (sent.collect::<Vec<_>>(), lab.inbox(node));
        sent.sort();
        stored.sort();
        assert!(sent == stored, "{node} confirmed {} and stored {}", sent.len(), stored.len());
        println!("{node} stored {} messages, each once", stored.len());
    }
    println!("{repeats} messages were sent again");
}

#[test]
#[ignore = "needs a Docker engine and a static busybox; run with --ignored"]
fn the_fleet_of_the_example_enrols_itself() {
    let file = read("config/fleet/docker-compose.yml");
    let project = Project::new(&file.replace("context: ../..", "context: ."), "");
    let dockerfile = read("Dockerfile");
    let stages = &dockerfile[dockerfile.find("\nFROM busybox").unwrap()..];
    let shell = "FROM scratch AS busybox\nCOPY busybox /bin/\nRUN [\"/bin/busybox\", \"--install\", \"/bin\"]";
    let stages = stages.replace("busybox:stable", "busybox");
    project
        .lab
        .write("Dockerfile", format!("FROM scratch AS build\nCOPY out /out\n{shell}{stages}"));
    project.lab.run("cp /bin/busybox .").exits(0);

    let commands = file.lines().filter_map(|line| line.strip_prefix("#   docker compose "));
    let commands: Vec<_> = commands.map(|command| command.replace("exec", "exec -T")).collect();
    let [up, status, call, down] = &commands[..] else { panic!("{commands:?}") };
    project.compose(up).exits(0);
    let all_answer = || {
        eventually("all are up", || project.compose(status).out.ends_with("0 of 6 nodes down\n"));
        eventually("all answer", || project.compose(call).log.contains("3 of 3 nodes succeeded"));
    };
    all_answer();
    project.compose("restart").exits(0);
    all_answer();
    project.compose(down).exits(0);
}

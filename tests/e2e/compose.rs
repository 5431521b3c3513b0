//! The compose network, in real containers.
//!
//! The image is the Dockerfile's own final stage with a binary built on this host, so that the
//! test needs no registry. `OUTERNET_COMPOSE` names the compose command to use.

use std::{env, fs, process::Command};

use crate::support::{Finished, Lab, eventually, finish, in_repository};

const NODES: [&str; 5] = ["red", "yellow", "green", "blue", "white"];

/// Takes its containers, networks, volume and images away when dropped.
struct Project {
    lab: Lab,
    name: String,
    compose: String,
}

impl Project {
    fn new() -> Self {
        let lab = Lab::new();
        let dockerfile = fs::read_to_string(in_repository("Dockerfile")).unwrap();
        let final_stage = &dockerfile[dockerfile.rfind("\nFROM ").unwrap()..];
        lab.write("Dockerfile", format!("FROM scratch AS build\nCOPY out /out\n{final_stage}"));
        for file in ["docker-compose.yml", "config/compose.toml"] {
            lab.write(file, fs::read(in_repository(file)).unwrap());
        }
        // The image has one program to run.
        let app = "[nodes.YELLOW]\napp.exec = [\"/outernet\", \"--version\"]\n";
        let network = lab.read("config/compose.toml").replace("[nodes.YELLOW]\n", app);
        lab.write("config/compose.toml", network);
        fs::create_dir_all(lab.path("out/empty")).unwrap();
        fs::copy(static_binary(), lab.path("out/outernet")).unwrap();
        lab.run("chmod -R a+rX .").exits(0);

        let has_plugin = lab.run("docker compose version").status == Some(0);
        let usual = if has_plugin { "docker compose" } else { "docker-compose" };
        let compose = env::var("OUTERNET_COMPOSE").unwrap_or(usual.into());
        Self { name: format!("outernettest{}", fastrand::u32(..)), compose, lab }
    }

    fn compose(&self, arguments: &str) -> Finished {
        self.lab.run(&format!("OUTERNET_PORT=%4 {} -p {} {arguments}", self.compose, self.name))
    }

    fn docker(&self, arguments: &str) -> String {
        self.lab.run(&format!("docker {arguments}")).exits(0).trim().into()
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
    }
}

fn static_binary() -> std::path::PathBuf {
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
    assert!(cargo.status().unwrap().success());
    in_repository(&format!("target/{target}/release/outernet"))
}

#[test]
#[ignore = "needs a Docker engine and netcat; run with --ignored"]
fn a_message_crosses_three_containers_and_outages_are_named() {
    let project = Project::new();
    project.compose("up --build -d").exits(0);
    let containers =
        NODES.map(|node| project.compose(&format!("ps -q {node}")).exits(0).trim().to_owned());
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

//! A folder and a block of free ports for each test, and the processes and sockets in it.

mod fleet;
mod forwarder;
mod http;
mod mounted;
mod namespace;
mod peer;
mod process;
mod sshd;

use std::{
    fs,
    net::{Ipv4Addr, SocketAddr, TcpListener},
    path::{Path, PathBuf},
    process::Command,
    thread,
    time::{Duration, Instant},
};

pub(crate) use fleet::{Core, Fleet};
pub(crate) use forwarder::Forwarder;
pub(crate) use http::request;
pub(crate) use mounted::Mounted;
pub(crate) use namespace::Namespace;
pub(crate) use peer::{Mock, Peer};
pub(crate) use process::{Finished, Process, finish};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use socket2::{Domain, Socket, Type};
pub(crate) use sshd::Sshd;
use tempfile::TempDir;

pub(crate) const BINARY: &str = env!("CARGO_BIN_EXE_outernet");

/// Bounds every wait. Only a failing test waits this long.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(120);

const BLOCK: u16 = 100;

pub(crate) fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// The commit of the last release.
pub(crate) const LAST_COMMIT: &str = "d21ef23";

/// Builds a released `commit` with these `flags`, and gives its binary's path.
pub(crate) fn build_released(commit: &str, flags: &[&str]) -> Result<String, String> {
    let built = Command::new(in_repository(".ci/released")).arg(commit).args(flags).output();
    let built = built.map_err(|error| error.to_string())?;
    let text = |bytes| String::from_utf8_lossy(bytes).trim().to_owned();
    if built.status.success() { Ok(text(&built.stdout)) } else { Err(text(&built.stderr)) }
}

/// For a state that sends no event, such as a folder's content.
#[track_caller]
pub(crate) fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < TIMEOUT, "it never came true that {what}");
        // A look often starts a process, and must leave the cores to those that it waits for.
        let pause = start.elapsed() / 10;
        thread::sleep(pause.clamp(Duration::from_millis(1), Duration::from_millis(50)));
    }
}

/// In the text that it is given, `@12` is the address of its port 12, and `%12` that port's number.
pub(crate) struct Lab {
    folder: TempDir,
    base: u16,
    /// The last port of the block, held so that no other test takes the rest.
    _claim: TcpListener,
}

impl Lab {
    pub(crate) fn new() -> Self {
        // Some tests hold more sockets than the usual soft limit allows.
        let maximum = getrlimit(Resource::Nofile).maximum;
        setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();

        let is_free = |port| {
            let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
            socket.set_reuse_address(true).unwrap();
            socket.bind(&SocketAddr::from((Ipv4Addr::UNSPECIFIED, port)).into()).is_ok()
        };
        // Below the ephemeral range, where no dial is given a port of the block.
        let bases = (0..1000).map(|_| 10_000 + fastrand::u16(..200) * BLOCK);
        let mut claims = bases.filter_map(|base| {
            Some((base, TcpListener::bind((Ipv4Addr::LOCALHOST, base + BLOCK - 1)).ok()?))
        });
        let (base, _claim) =
            claims.find(|(base, _)| (*base..base + BLOCK - 1).all(is_free)).expect("free ports");
        Self { folder: TempDir::new().unwrap(), base, _claim }
    }

    /// With `network` as its `net.toml`.
    pub(crate) fn with(network: &str) -> Self {
        let lab = Self::new();
        lab.set_network(network);
        lab
    }

    /// Nodes `A`, `B`, ... in a row at `@0`, `@10`, ...; port 2 leads on and port 1 back.
    pub(crate) fn chain(length: u8, more: &str) -> Self {
        Self::with(&chain(length, more))
    }

    pub(crate) fn set_network(&self, network: &str) {
        self.write("net.toml", self.fill(network));
    }

    pub(crate) fn fill(&self, text: &str) -> String {
        let mut filled = String::new();
        let mut rest = text;
        while let Some(at) = rest.find(['@', '%']) {
            let digits = rest[at + 1..].chars().take_while(char::is_ascii_digit).count();
            filled += &rest[..at];
            filled += &match rest[at + 1..at + 1 + digits].parse() {
                Ok(offset) if rest[at..].starts_with('@') => self.address(offset).to_string(),
                Ok(offset) => self.address(offset).port().to_string(),
                Err(_) => rest[at..=at].into(),
            };
            rest = &rest[at + 1 + digits..];
        }
        filled + rest
    }

    pub(crate) fn address(&self, offset: u16) -> SocketAddr {
        assert!(offset < BLOCK - 1);
        (Ipv4Addr::LOCALHOST, self.base + offset).into()
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub(crate) fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
    }

    pub(crate) fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    /// Every name in `folder`, sorted.
    pub(crate) fn list(&self, folder: &str) -> Vec<String> {
        let entries = fs::read_dir(self.path(folder)).unwrap();
        let mut names: Vec<_> =
            entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    /// The stored messages of an inbox, in order of arrival.
    pub(crate) fn inbox(&self, folder: &str) -> Vec<String> {
        let stored = self.list(folder).into_iter().filter(|name| !name.starts_with('.'));
        stored.map(|name| self.read(&format!("{folder}/{name}"))).collect()
    }

    /// A shell command in the lab's folder, with `outernet` on its path.
    pub(crate) fn shell(&self, script: &str) -> Command {
        let path = format!(
            "{}:{}",
            Path::new(BINARY).parent().unwrap().display(),
            std::env::var("PATH").unwrap()
        );
        let mut command = Command::new("sh");
        command.arg("-c").arg(self.fill(script)).current_dir(&self.folder);
        command
            .env("PATH", path)
            .env("OUTERNET_VIA", self.address(0).to_string())
            .env_remove("OUTERNET_HOME")
            .env_remove("RUST_LOG");
        for name in ["OUTERNET_PROXY", "HTTPS_PROXY", "NO_PROXY"] {
            command.env_remove(name).env_remove(name.to_lowercase());
        }
        command
    }

    pub(crate) fn run(&self, script: &str) -> Finished {
        finish(self.shell(script))
    }

    /// Runs `script`, which must `exec` a daemon, until that listens.
    pub(crate) fn start(&self, script: &str) -> Process {
        let process = Process::spawn(self.shell(script));
        process.log.wait_for("listening: ");
        process
    }

    pub(crate) fn up(&self) -> Process {
        self.start("exec outernet up net.toml")
    }

    pub(crate) fn up_node(&self, name: &str) -> Process {
        self.start(&format!("exec outernet up net.toml --node {name}"))
    }

    pub(crate) fn connect(&self, offset: u16) -> Peer {
        Peer::connect(self.address(offset))
    }

    /// A connection in a session to `destination`, which gets paths and reasons.
    #[track_caller]
    pub(crate) fn session(&self, offset: u16, destination: &str) -> Peer {
        let mut peer = self.connect(offset);
        peer.ask(format!("VIA:\nTO:{destination}\n"), &["100", "10*"]);
        peer
    }

    /// A connection in a session to `destination` with these `WITH` words.
    #[track_caller]
    pub(crate) fn session_with(&self, offset: u16, words: &str, destination: &str) -> Peer {
        let mut peer = self.connect(offset);
        peer.ask(format!("VIA:\nWITH:{words}\nTO:{destination}\n"), &["100", "100", "10*"]);
        peer
    }

    /// The JSON object on each line of `script`'s output, which ends with `status`.
    #[track_caller]
    pub(crate) fn json_lines(&self, script: &str, status: i32) -> Vec<serde_json::Value> {
        self.run(script)
            .exits(status)
            .lines()
            .map(|line| serde_json::from_str(line).unwrap())
            .collect()
    }

    /// What the store of `node` holds.
    #[track_caller]
    pub(crate) fn queue(&self, node: &str) -> Vec<serde_json::Value> {
        self.json_lines(&format!("outernet queue net.toml {node} --json"), 0)
    }

    /// A connection that has become a terminal's receiver, by a first line that is not `VIA`.
    pub(crate) fn receiver(&self, offset: u16) -> Peer {
        let mut peer = self.connect(offset);
        peer.ask("\n", &["300"]);
        peer
    }

    /// A page of the admin address `@80`.
    #[track_caller]
    pub(crate) fn get(&self, path: &str) -> String {
        let (status, body) = request(self.address(80), "GET", path, "");
        assert_eq!(status, 200, "{body}");
        body
    }

    #[track_caller]
    pub(crate) fn metric(&self, series: &str) -> usize {
        let (metrics, name) = (self.get("/metrics"), format!("outernet_{series} "));
        metrics.lines().find_map(|line| line.strip_prefix(&name)).expect(series).parse().unwrap()
    }

    pub(crate) fn forwarder(&self, from: u16, to: u16) -> Forwarder {
        Forwarder::start(self.address(from), self.address(to))
    }

    pub(crate) fn mock(&self, offset: u16) -> Mock {
        Mock::listen(self.address(offset))
    }
}

/// The network of [`Lab::chain`]. `more` is top-level keys.
pub(crate) fn chain(length: u8, more: &str) -> String {
    let name = |index: u8| char::from(b'A' + index);
    let links: String =
        (1..length).map(|far| format!("[\"{}:2\", \"{}:1\"],", name(far - 1), name(far))).collect();
    let nodes: String = (0..length)
        .map(|node| format!("nodes.{}.address = \"@{}\"\n", name(node), node * 10))
        .collect();
    format!("links = [{links}]\n{nodes}{more}\n")
}

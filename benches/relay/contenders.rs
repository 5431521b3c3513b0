//! The relays under test, each started as real processes in front of the sink.

use std::{
    net::{SocketAddr, TcpStream},
    process::Command,
    sync::LazyLock,
};

use crate::{
    client::{Halves, connect},
    sink,
    support::{LAST_COMMIT, Lab, Process, build_released, chain, eventually},
};

/// The last release in this build's profile, unless there is no git history to build it from.
pub(crate) static RELEASED: LazyLock<Option<String>> = LazyLock::new(|| {
    build_released(LAST_COMMIT, if cfg!(debug_assertions) { &[] } else { &["--release"] }).ok()
});

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Direct,
    Outernet,
    OuternetWithAdmin,
    OuternetWithTls,
    /// The last node dials the one before it, so messages go against the dial.
    Outbound,
    OutboundWithTls,
    Released,
    ReleasedWithTls,
    Haproxy,
    HaproxyWithTls,
    Nats,
}

impl Kind {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Direct => "direct",
            Self::Outernet => "Outernet",
            Self::OuternetWithTls => "Outernet, TLS",
            Self::OuternetWithAdmin => "Outernet, --admin",
            Self::Outbound => "outbound",
            Self::OutboundWithTls => "outbound, TLS",
            Self::Released => "last release",
            Self::ReleasedWithTls => "last release, TLS",
            Self::Haproxy => "HAProxy",
            Self::HaproxyWithTls => "HAProxy, TLS",
            Self::Nats => "NATS",
        }
    }
}

pub(crate) struct Relay {
    pub(crate) kind: Kind,
    pub(crate) entrance: SocketAddr,
    processes: Vec<Process>,
    _lab: Lab,
}

impl Relay {
    /// `hops` processes in a row. `None` if the program is not installed.
    pub(crate) fn start(kind: Kind, hops: u8) -> Option<Self> {
        let lab = Lab::new();
        let processes = match kind {
            Kind::Direct => Vec::new(),
            Kind::Outernet
            | Kind::OuternetWithAdmin
            | Kind::OuternetWithTls
            | Kind::Outbound
            | Kind::OutboundWithTls => outernet(&lab, "outernet", kind, hops),
            Kind::Released | Kind::ReleasedWithTls => {
                outernet(&lab, RELEASED.as_ref()?, kind, hops)
            }
            Kind::Haproxy | Kind::HaproxyWithTls => {
                let has_tls = kind == Kind::HaproxyWithTls;
                if has_tls {
                    lab.run(HAPROXY_CERTIFICATE).exits(0);
                }
                (0..hops)
                    .rev()
                    .map(|hop| haproxy(&lab, hop, hops, has_tls))
                    .collect::<Option<_>>()?
            }
            Kind::Nats => vec![peer(&lab, "nats-server", "-a 127.0.0.1 -p %0", 0)?],
        };
        let entrance = if kind == Kind::Direct { sink::address() } else { lab.address(0) };
        Some(Self { kind, entrance, processes, _lab: lab })
    }

    /// Where a message is written, and where its confirmation is read.
    pub(crate) async fn session(&self) -> Halves {
        if self.kind != Kind::Nats {
            return connect(self.entrance, "TO:SINK\n", "100\n").await.into_split();
        }
        let hello = |more| format!("CONNECT {{\"verbose\":false}}\r\n{more}PING\r\n");
        let (reader, subscription) =
            connect(self.entrance, &hello("SUB s 1\r\n"), "PONG\r\n").await.into_split();
        subscription.forget();
        (reader, connect(self.entrance, &hello(""), "PONG\r\n").await.into_split().1)
    }

    pub(crate) fn cpu_seconds(&self) -> f64 {
        self.processes.iter().map(Process::cpu_seconds).sum()
    }

    pub(crate) fn memory_mib(&self, key: &str) -> f64 {
        self.processes.iter().map(|process| process.memory(key)).sum()
    }
}

fn outernet(lab: &Lab, program: &str, kind: Kind, hops: u8) -> Vec<Process> {
    let name = |hop| char::from(b'A' + hop);
    let (last, sink) = (name(hops - 1), sink::address());
    let tls =
        if matches!(kind, Kind::OuternetWithTls | Kind::OutboundWithTls | Kind::ReleasedWithTls) {
            "tls.dir = 'certs'"
        } else {
            ""
        };
    let exit = format!(
        "nodes.{last}.ports.2.peer = '{sink}'\nnodes.{last}.routes = [{{ to = 'SINK', port = 2 }}]"
    );
    let is_outbound = matches!(kind, Kind::Outbound | Kind::OutboundWithTls);
    let outbound =
        if is_outbound { format!("nodes.{last}.outbound = true") } else { String::new() };
    lab.set_network(&chain(hops, &format!("{exit}\n{tls}\n{outbound}")));
    if !tls.is_empty() {
        lab.run("outernet certs net.toml").exits(0);
    }
    let admin = |hop| {
        if kind == Kind::OuternetWithAdmin {
            format!("--admin @{}", 80 + hop)
        } else {
            String::new()
        }
    };
    let up = |hop| format!("exec {program} up net.toml --node {} {}", name(hop), admin(hop));
    let nodes = (0..hops).map(|hop| lab.start(&up(hop))).collect();
    if is_outbound {
        eventually("it has dialled in", || lab.run("outernet trace SINK").status == Some(0));
    }
    nodes
}

const HAPROXY_CERTIFICATE: &str = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 \
    -nodes -subj /CN=relay -days 1 -keyout relay.crt.key -out relay.crt";

/// TLS is between the relays only, and mutual, as it is between nodes.
fn haproxy(lab: &Lab, hop: u8, hops: u8, has_tls: bool) -> Option<Process> {
    let tls = |is_between_relays| match has_tls && is_between_relays {
        true => " ssl crt relay.crt ca-file relay.crt verify required ssl-min-ver TLSv1.3",
        false => "",
    };
    let (from, to) = (tls(hop > 0), tls(hop + 1 < hops));
    let next = if hop + 1 == hops { sink::address() } else { lab.address(u16::from(hop) + 1) };
    let config = format!(
        "global\n maxconn 6000\n tune.bufsize 65536\n\
         defaults\n mode tcp\n timeout connect 3s\n timeout client 5m\n timeout server 5m\n\
         listen relay\n bind @{hop}{from}\n server next {next}{to}\n"
    );
    lab.write(&format!("{hop}.cfg"), lab.fill(&config));
    peer(lab, "haproxy", &format!("-db -f {hop}.cfg"), hop.into())
}

fn peer(lab: &Lab, program: &str, arguments: &str, port: u16) -> Option<Process> {
    let mut paths = [program.into(), format!("/usr/sbin/{program}")].into_iter();
    let path = paths.find(|path: &String| Command::new(path).arg("-v").output().is_ok())?;
    let process = Process::spawn(lab.shell(&format!("exec {path} {arguments}")));
    eventually("it listens", || TcpStream::connect(lab.address(port)).is_ok());
    Some(process)
}

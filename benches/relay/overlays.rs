//! A sealed tunnel beside rathole with Noise, and Nebula through a relay.
//!
//! Three network namespaces stand in a row, and the middle one forwards no packets. This needs root.

use std::{
    net::{Ipv4Addr, SocketAddr, TcpStream},
    time::Duration,
};

use crate::{
    client::RUN,
    sink,
    support::{Lab, Namespace, Peer, Process, eventually},
    table::{self, Sample, interleave, percentile},
    tunnels::push,
    work::round_trips,
};

const NAMES: [&str; 3] = ["Outernet, sealed", "rathole, Noise", "Nebula"];

struct Hosts<'a> {
    lab: &'a Lab,
    near: Namespace<'a>,
    relay: Namespace<'a>,
    far: Namespace<'a>,
    /// Of the sink, on the far host.
    port: u16,
}

/// One product's processes, and where the near host connects to reach the sink.
struct Overlay {
    processes: Vec<Process>,
    entrance: SocketAddr,
}

pub(crate) fn all() {
    let lab = Lab::new();
    let [near, relay, far] = [(); 3].map(|()| Namespace::new(&lab));
    relay.wire(&near, "near", ["198.18.1.1", "198.18.1.2"]);
    relay.wire(&far, "far", ["198.18.2.1", "198.18.2.2"]);
    let port = far.enter(|| sink::start(Ipv4Addr::UNSPECIFIED)).port();
    let hosts = Hosts { lab: &lab, near, relay, far, port };

    let overlays = [Some(hosts.outernet()), hosts.rathole(), hosts.nebula()];
    let results = interleave(&overlays, |overlay| {
        let overlay = overlay.as_ref()?;
        Some(hosts.near.enter(|| overlay.measure()))
    });
    let works = ["A tunnel through a relay in namespaces, MiB/s", "Its round trip, p50, µs"];
    for (index, work) in works.into_iter().enumerate() {
        let column = |rounds: &Vec<Option<[Sample; 2]>>| {
            rounds.iter().flatten().map(|samples| samples[index]).collect()
        };
        table::print(work, &NAMES, &results.iter().map(column).collect::<Vec<_>>(), NAMES[1]);
    }
}

impl Overlay {
    fn measure(&self) -> [Sample; 2] {
        let cpu_seconds = || self.processes.iter().map(Process::cpu_seconds).sum::<f64>();
        let before = cpu_seconds();
        let (mib, seconds) = push(self.entrance, RUN);
        let cpu_per_gib = Some((cpu_seconds() - before) * 1024.0 / mib);
        let mut client = Peer::connect(self.entrance);
        client.ask("TO:SINK\n", &["100"]);
        let round_trip = percentile(round_trips(&mut client), 0.5).unwrap();
        [Sample { value: mib / seconds, cpu_per_gib }, round_trip.into()]
    }
}

impl Hosts<'_> {
    fn is_installed(&self, program: &str) -> bool {
        self.lab.run(&format!("command -v {program}")).status == Some(0)
    }

    fn when_ready(&self, processes: Vec<Process>, entrance: &str) -> Overlay {
        let entrance = entrance.parse().unwrap();
        let connects = || TcpStream::connect_timeout(&entrance, Duration::from_secs(1)).is_ok();
        self.near.enter(|| eventually("it takes connections", connects));
        Overlay { processes, entrance }
    }

    fn outernet(&self) -> Overlay {
        let Self { lab, near, relay, far, port } = self;
        lab.set_network(&format!(
            "links = [['A:1', 'R:1'], ['R:2', 'C:1']]
             tls = {{ dir = 'certs', sealed = true }}
             nodes.A.outbound = true
             nodes.A.forwards = [{{ listen = '127.0.0.1:8000', to = 'C/sink' }}]
             nodes.R = {{ address = '198.18.1.1:7100', bind = '0.0.0.0' }}
             nodes.C.outbound = true
             nodes.C.ports.1.peer = '198.18.2.1:7102'
             nodes.C.apps.sink.tcp = '127.0.0.1:{port}'"
        ));
        lab.run("outernet certs net.toml").exits(0);
        let up = |(host, node): (&Namespace<'_>, _)| {
            lab.start(&host.script(&format!("outernet up net.toml --node {node}")))
        };
        let processes = [(relay, "R"), (far, "C"), (near, "A")].map(up);
        let trace = near.script("outernet trace --via 127.0.0.1:7100 C");
        eventually("C can be reached", || lab.run(&trace).status == Some(0));
        self.when_ready(processes.into(), "127.0.0.1:8000")
    }

    /// It encrypts only between the relay and the far host.
    fn rathole(&self) -> Option<Overlay> {
        if !self.is_installed("rathole") {
            return None;
        }
        let keys = self.lab.run("rathole --genkey").exits(0);
        let after = |heading| keys.lines().skip_while(|line| *line != heading).nth(1).unwrap();
        let (private, public, port) = (after("Private Key:"), after("Public Key:"), self.port);
        let config = format!(
            "[server]
             bind_addr = '198.18.2.1:2333'
             transport = {{ type = 'noise', noise.local_private_key = '{private}' }}
             services.sink = {{ token = 't', bind_addr = '198.18.1.1:8000', nodelay = true }}
             [client]
             remote_addr = '198.18.2.1:2333'
             transport = {{ type = 'noise', noise.remote_public_key = '{public}' }}
             services.sink = {{ token = 't', local_addr = '127.0.0.1:{port}', nodelay = true }}"
        );
        self.lab.write("rathole.toml", config);
        let server = self.relay.spawn("rathole --server rathole.toml");
        let client = self.far.spawn("rathole --client rathole.toml");
        Some(self.when_ready(vec![server, client], "198.18.1.1:8000"))
    }

    fn nebula(&self) -> Option<Overlay> {
        if !self.is_installed("nebula") {
            return None;
        }
        self.lab.run("nebula-cert ca -name bench").exits(0);
        let start = |(host, number): (&Namespace<'_>, u8)| {
            let sign = format!("nebula-cert sign -name {number} -ip 198.19.0.{number}/24");
            self.lab.run(&sign).exits(0);
            let role = match number {
                3 => "lighthouse: { am_lighthouse: true }\nrelay: { am_relay: true }".into(),
                _ => format!(
                    "static_host_map: {{ 198.19.0.3: ['198.18.{number}.1:4242'] }}\n\
                     lighthouse: {{ hosts: [198.19.0.3] }}\nrelay: {{ relays: [198.19.0.3] }}"
                ),
            };
            let any = "[{ port: any, proto: any, host: any }]";
            let config = format!(
                "pki: {{ ca: ca.crt, cert: {number}.crt, key: {number}.key }}\n\
                 listen: {{ host: 0.0.0.0, port: 4242 }}\ntun: {{ dev: nebula }}\n\
                 firewall: {{ inbound: {any}, outbound: {any} }}\n{role}\n"
            );
            self.lab.write(&format!("{number}.yml"), config);
            host.spawn(&format!("nebula -config {number}.yml"))
        };
        let processes = [(&self.relay, 3), (&self.far, 2), (&self.near, 1)].map(start);
        Some(self.when_ready(processes.into(), &format!("198.19.0.2:{}", self.port)))
    }
}

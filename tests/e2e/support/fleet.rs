//! The machines of a fleet. Each has its home in the lab's folder, under its own name.

use serde_json::Value;

use super::{Finished, Lab, Namespace, Process, eventually};

/// The router sends no reset, and lets nothing in that was not asked for.
const NAT: &str = "table ip router {
    chain translate { type nat hook postrouting priority srcnat; oifname uplink masquerade; }
    chain through {
        type filter hook forward priority filter; policy drop;
        ct state established accept
        iifname lan ct state new accept
    }
}\n";

pub(crate) struct Fleet<'a> {
    pub(crate) lab: &'a Lab,
    /// Those of HQ, R1, R2 and the devices, and then the routers. None on loopback.
    hosts: Vec<Namespace<'a>>,
    /// The addresses of R1 and R2.
    pub(crate) relays: [String; 2],
}

/// HQ, and the two relays.
pub(crate) struct Core {
    pub(crate) hq: Process,
    pub(crate) r1: Process,
    pub(crate) r2: Process,
}

impl<'a> Fleet<'a> {
    pub(crate) fn on_loopback(lab: &'a Lab) -> Self {
        Self { lab, hosts: Vec::new(), relays: ["@1", "@2"].map(|address| lab.fill(address)) }
    }

    /// Each relay has a host of its own. HQ is behind one NAT, and the devices behind another.
    pub(crate) fn behind_nat(lab: &'a Lab) -> Self {
        let hosts: Vec<_> = (0..7).map(|_| Namespace::new(lab)).collect();
        let [hq, r1, r2, devices, office, site, internet] = &hosts[..] else { unreachable!() };
        for (host, net) in [r1, r2, office, site].into_iter().zip(1..) {
            let [near, far] = [1, 2].map(|end| format!("198.18.{net}.{end}"));
            internet.wire(host, &format!("net{net}"), [&near, &far]);
            host.run(&format!("ip route add default via {near}"));
        }
        for (router, host, uplink) in [(office, hq, "net3"), (site, devices, "net4")] {
            router.wire(host, "lan", ["192.168.1.1", "192.168.1.2"]);
            host.run("ip route add default via 192.168.1.1");
            lab.write("nat.nft", NAT.replace("uplink", uplink));
            router.run("nft -f nat.nft");
        }
        [office, site, internet].iter().for_each(|router| router.set("ipv4/ip_forward", "1"));
        Self { lab, hosts, relays: ["198.18.1.2:443".into(), "198.18.2.2:443".into()] }
    }

    /// A copy of a home, such as `R1.old`, has the same host.
    pub(crate) fn host(&self, machine: &str) -> Option<&Namespace<'a>> {
        let name = machine.split('.').next().unwrap();
        self.hosts.get(["HQ", "R1", "R2"].iter().position(|host| *host == name).unwrap_or(3))
    }

    /// A script for the lab that runs `command` with the home `machine`, on the host of that name.
    fn script(&self, machine: &str, command: &str) -> String {
        let command = match self.host(machine) {
            Some(host) => host.script(command),
            None => format!("exec {command}"),
        };
        format!("export OUTERNET_VIA= OUTERNET_HOME=$PWD/{machine}; {command}")
    }

    pub(crate) fn spawn(&self, machine: &str, command: &str) -> Process {
        Process::spawn(self.lab.shell(&self.script(machine, command)))
    }

    pub(crate) fn run(&self, machine: &str, command: &str) -> Finished {
        self.spawn(machine, command).wait()
    }

    /// Runs `outernet` with these arguments at HQ.
    pub(crate) fn at_hq(&self, arguments: &str) -> Finished {
        self.run("HQ", &format!("outernet {arguments}"))
    }

    pub(crate) fn up(&self, machine: &str) -> Process {
        self.lab.start(&self.script(machine, "outernet up"))
    }

    /// Founds the fleet, with `more` at the end of the devices' table, and starts HQ.
    pub(crate) fn found(&self, more: &str) -> Process {
        let [r1, r2] = &self.relays;
        self.at_hq(&format!("init --relay R1={r1} --relay R2={r2}")).exits(0);
        self.edit(|file| {
            format!("{file}apps.true = {{ exec = ['true'], answer = true }}\n{more}\n")
        });
        self.up("HQ")
    }

    pub(crate) fn with_relays(&self, more: &str) -> Core {
        Core { hq: self.found(more), r1: self.add("R1"), r2: self.add("R2") }
    }

    pub(crate) fn edit(&self, change: impl FnOnce(String) -> String) {
        self.lab.write("HQ/network.toml", self.lab.fill(&change(self.lab.read("HQ/network.toml"))));
    }

    pub(crate) fn tokens(&self, arguments: &str) -> Vec<String> {
        let lines = self.at_hq(&format!("invite --json {arguments}")).exits(0);
        let token =
            |line| serde_json::from_str::<Value>(line).unwrap()["token"].as_str().unwrap().into();
        lines.lines().map(token).collect()
    }

    pub(crate) fn token(&self, arguments: &str) -> String {
        self.tokens(arguments).remove(0)
    }

    pub(crate) fn start_joining(&self, machine: &str, token: &str) -> Process {
        self.spawn(machine, &format!("outernet join {token}"))
    }

    pub(crate) fn join(&self, machine: &str, token: &str) -> Process {
        let process = self.start_joining(machine, token);
        process.log.wait_for("listening: ");
        process
    }

    /// Invites `name`, and waits until it has joined and HQ reaches it.
    pub(crate) fn add(&self, name: &str) -> Process {
        let process = self.join(name, &self.token(name));
        eventually("HQ reaches it", || self.at_hq(&format!("trace {name}")).status == Some(0));
        process
    }

    /// What `status` at HQ says of `name`.
    pub(crate) fn status_of(&self, name: &str) -> Value {
        let status: Value = serde_json::from_str(&self.at_hq("status --json").out).unwrap();
        let mut nodes = status["nodes"].as_array().unwrap().iter();
        nodes.find(|node| node["name"] == name).cloned().unwrap_or_default()
    }

    /// Waits until every link is up, and every member runs its newest view.
    pub(crate) fn settle(&self) {
        eventually("all is well", || {
            let status: Value = serde_json::from_str(&self.at_hq("status --json").out).unwrap();
            let is_settled = |node: &Value| {
                node["applied"] == true
                    && node["links"].as_array().unwrap().iter().all(|link| link["up"] == true)
            };
            status["ok"] == true && status["nodes"].as_array().unwrap().iter().all(is_settled)
        });
    }

    /// What `queue` lists at `machine`.
    pub(crate) fn queue(&self, machine: &str) -> Vec<Value> {
        let lines = self.run(machine, "outernet queue --json").exits(0);
        lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    pub(crate) fn answers(&self, destination: &str) -> bool {
        self.at_hq(&format!("call -n {destination}")).status == Some(0)
    }

    pub(crate) fn wait_until_it_answers(&self, destination: &str) {
        eventually(&format!("{destination} answers"), || self.answers(destination));
    }
}

//! A host of the test's own: a network namespace, which needs root and iproute2.

use std::{
    net::{Ipv4Addr, TcpListener, TcpStream},
    os::fd::OwnedFd,
    process::Child,
    sync::Mutex,
};

use super::{Lab, Peer, Process};

/// Is removed when dropped, with its interfaces and rules.
pub(crate) struct Namespace<'a> {
    lab: &'a Lab,
    name: String,
    netcats: Mutex<Vec<Child>>,
}

impl<'a> Namespace<'a> {
    pub(crate) fn new(lab: &'a Lab) -> Self {
        let name = format!("outernettest{}", fastrand::u64(..));
        lab.run(&format!("ip netns add {name}")).exits(0);
        let namespace = Self { lab, name, netcats: Mutex::default() };
        namespace.run("ip link set lo up");
        namespace
    }

    /// Joins this to `far` by a veth pair, whose ends are both called `interface`.
    pub(crate) fn wire(&self, far: &Self, interface: &str, addresses: [&str; 2]) {
        let peer = format!("name {interface} netns {}", far.name);
        self.run(&format!("ip link add name {interface} type veth peer {peer}"));
        for (end, address) in [self, far].into_iter().zip(addresses) {
            end.run(&format!("ip address add {address}/24 dev {interface}"));
            end.run(&format!("ip link set dev {interface} up"));
        }
    }

    /// `command`, as a script for the lab that runs it in here.
    pub(crate) fn script(&self, command: &str) -> String {
        format!("exec ip netns exec {} {command}", self.name)
    }

    /// The output of one command, which must succeed.
    #[track_caller]
    pub(crate) fn run(&self, command: &str) -> String {
        self.lab.run(&self.script(command)).exits(0)
    }

    /// Sets a kernel parameter below `/proc/sys/net`, which holds for this host alone.
    pub(crate) fn set(&self, key: &str, value: &str) {
        self.run(&format!("sh -c 'echo {value} > /proc/sys/net/{key}'"));
    }

    pub(crate) fn spawn(&self, command: &str) -> Process {
        Process::spawn(self.lab.shell(&self.script(command)))
    }

    /// A connection to `port` on this host's loopback. Netcat carries it across, because a thread
    /// cannot enter a namespace without unsafe code.
    pub(crate) fn connect(&self, port: u16) -> Peer {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let near = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let far = OwnedFd::from(listener.accept().unwrap().0);
        let mut netcat = self.lab.shell(&self.script(&format!("nc -N 127.0.0.1 {port}")));
        netcat.stdin(far.try_clone().unwrap()).stdout(far);
        self.netcats.lock().unwrap().push(netcat.spawn().unwrap());
        Peer::new(near)
    }
}

impl Drop for Namespace<'_> {
    fn drop(&mut self) {
        for netcat in self.netcats.get_mut().into_iter().flatten() {
            _ = netcat.kill();
            _ = netcat.wait();
        }
        self.lab.run(&format!("ip netns delete {}", self.name));
    }
}

//! A host of the test's own: a network namespace, which needs root and iproute2.

use std::{
    fs::File,
    net::{Ipv4Addr, TcpStream},
    os::fd::AsFd,
    thread,
};

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use super::{Lab, Peer, Process};

/// Is removed when dropped, with its interfaces and rules.
pub(crate) struct Namespace<'a> {
    lab: &'a Lab,
    name: String,
}

impl<'a> Namespace<'a> {
    pub(crate) fn new(lab: &'a Lab) -> Self {
        let name = format!("outernettest{}", fastrand::u64(..));
        lab.run(&format!("ip netns add {name}")).exits(0);
        let namespace = Self { lab, name };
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

    /// Does `work` on a thread whose sockets are this host's.
    pub(crate) fn enter<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let handle = File::open(format!("/run/netns/{}", self.name)).unwrap();
        let inside = || {
            move_into_link_name_space(handle.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
            work()
        };
        thread::scope(|scope| scope.spawn(inside).join().unwrap())
    }

    /// A connection to `port` on this host's loopback.
    pub(crate) fn connect(&self, port: u16) -> Peer {
        Peer::new(self.enter(|| TcpStream::connect((Ipv4Addr::LOCALHOST, port)).unwrap()))
    }
}

impl Drop for Namespace<'_> {
    fn drop(&mut self) {
        self.lab.run(&format!("ip netns delete {}", self.name));
    }
}

//! A TCP forwarder that stands for the network between two nodes.

use std::{
    io::{Read, Write},
    net::{Shutdown, SocketAddr, TcpListener, TcpStream},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    thread,
};

/// Stops accepting when dropped.
pub(crate) struct Forwarder {
    address: SocketAddr,
    state: Arc<State>,
}

#[derive(Default)]
struct State {
    accepted: AtomicUsize,
    /// Connections numbered below this carry nothing any more.
    frozen: AtomicUsize,
    closed: AtomicBool,
    /// Towards the target.
    carried: AtomicUsize,
    /// The connection that carries the byte with this number is cut.
    cut_at: AtomicUsize,
}

impl Forwarder {
    pub(crate) fn start(address: SocketAddr, target: SocketAddr) -> Self {
        let (listener, state) = (TcpListener::bind(address).unwrap(), Arc::<State>::default());
        let shared = state.clone();
        thread::spawn(move || {
            for near in listener.incoming().flatten().take_while(|_| !shared.closed.load(SeqCst)) {
                let number = shared.accepted.fetch_add(1, SeqCst);
                let Ok(far) = TcpStream::connect(target) else { continue };
                for (from, to, counts) in [(&near, &far, true), (&far, &near, false)] {
                    to.set_nodelay(true).unwrap();
                    let [from, to] = [from, to].map(|end| end.try_clone().unwrap());
                    let state = shared.clone();
                    thread::spawn(move || state.carry(number, counts, from, to));
                }
            }
        });
        Self { address, state }
    }

    /// The bytes that have gone towards the target.
    pub(crate) fn carried(&self) -> usize {
        self.state.carried.load(SeqCst)
    }

    /// Cuts one connection, once so many more bytes have gone towards the target.
    pub(crate) fn cut_after(&self, bytes: usize) {
        self.state.cut_at.store(self.carried() + bytes, SeqCst);
    }

    /// As a NAT that forgets its flows: new connections still work.
    pub(crate) fn freeze_open_connections(&self) {
        self.state.frozen.store(self.state.accepted.load(SeqCst), SeqCst);
    }
}

impl State {
    fn carry(&self, number: usize, counts: bool, mut from: TcpStream, mut to: TcpStream) {
        let is_live = || number >= self.frozen.load(SeqCst);
        let mut buffer = vec![0; 65_536];
        while let Ok(length @ 1..) = from.read(&mut buffer) {
            let before = self.carried.fetch_add(if counts { length } else { 0 }, SeqCst);
            if counts && (before + 1..=before + length).contains(&self.cut_at.load(SeqCst)) {
                return [from, to].iter().for_each(|end| _ = end.shutdown(Shutdown::Both));
            }
            if is_live() && to.write_all(&buffer[..length]).is_err() {
                break;
            }
        }
        if is_live() {
            _ = to.shutdown(Shutdown::Write);
        }
    }
}

impl Drop for Forwarder {
    fn drop(&mut self) {
        self.state.closed.store(true, SeqCst);
        _ = TcpStream::connect(self.address);
    }
}

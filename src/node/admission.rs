//! Who gets in: the allow list, then for a neighbour TLS and the first line, then the limit.

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

use tokio::{io::AsyncReadExt, time::timeout};

use super::{
    config::RuntimeConfig,
    connection::{self, Admitted, Arrival, QUIET, spawn_forward},
    control::{Link, serve_greeting},
    reception::Visitor,
    registry::Screening,
    state::Node,
};
use crate::{
    identity::is_certificate_refusal,
    network::Listen,
    protocol::{Code, Foreign, Greeting, Port, Reply, Selector},
    telemetry::Topic,
    transport::{
        BufferedStream, KeyHolder, MemoryStream, Stream, accept_tls, accept_with_key,
        describe_failure, within,
    },
};

/// A node speaks at once. At a full node, a connection that takes longer is refused as a client.
const FIRST_LINE: Duration = Duration::from_secs(1);

/// A connection that has yet to be let in.
struct Applicant {
    node: Arc<Node>,
    config: Arc<RuntimeConfig>,
    port: Port,
    from: Option<SocketAddr>,
}

/// Serves `stream` as a connection to `port`, on a task of its own. If that port shares its
/// address, the connection itself says which of them it is for.
pub(crate) fn attach(node: &Arc<Node>, port: Port, stream: Stream, from: Option<SocketAddr>) {
    let applicant = Applicant { node: node.clone(), config: node.config(), port, from };
    let RuntimeConfig { spec, limits, .. } = &*applicant.config;
    if from.is_some_and(|from| !spec.admits(port, from.ip())) {
        return applicant.log(Topic::NotAllowed, "it is not in the allow list");
    }
    let is_own_address = |port| matches!(spec.ports[&port].listen, Listen::Own(_));
    if spec.faults.get(&port).is_some_and(|fault| fault.is_cut && is_own_address(port)) {
        return stream.abort_on_close(true);
    }
    if !spec.peer(port).is_some_and(|peer| peer.has_heartbeat()) {
        return applicant.admit(BufferedStream::new(stream));
    }
    match node.registry.screen(limits.connections, spec.ports.len()) {
        Some(screening) => node.context.shutdown.spawn(applicant.screen(screening, stream)),
        None => applicant.refuse_as_full(BufferedStream::new(stream)),
    }
}

/// Serves a connection to the `public` address, as the link of the member whose key it proves.
pub(super) fn attach_public(node: &Arc<Node>, stream: Stream, from: SocketAddr) {
    let config = node.config();
    let applicant = Applicant { node: node.clone(), config, port: Port::LOCAL, from: Some(from) };
    let RuntimeConfig { spec, limits, .. } = &*applicant.config;
    if !spec.allows(from.ip()) {
        return applicant.log(Topic::NotAllowed, "it is not in the allow list");
    }
    match node.registry.screen(limits.connections, spec.ports.len()) {
        Some(screening) => node.context.shutdown.spawn(applicant.screen_public(screening, stream)),
        None => applicant.refuse_as_full(BufferedStream::new(stream)),
    }
}

/// Serves a connection to a forward as a stream to its destination.
pub(super) fn attach_forward(node: &Arc<Node>, to: Arc<str>, stream: Stream, from: SocketAddr) {
    let applicant = Applicant {
        node: node.clone(),
        config: node.config(),
        port: Port::LOCAL,
        from: Some(from),
    };
    // It has no way to hear a reply, so each refusal is a reset.
    stream.abort_on_close(true);
    let stream = BufferedStream::new(stream);
    if !applicant.config.spec.allows(from.ip()) {
        return applicant.log(Topic::NotAllowed, "it is not in the allow list");
    }
    let Some(permit) = node.registry.claim(applicant.config.limits.connections) else {
        return applicant.log_full();
    };
    let (Applicant { node, config, port, .. }, from) = (applicant, Some(from.ip()));
    spawn_forward(
        Admitted { node, config, permit, port, from, arrival: Arrival::Forward },
        stream,
        to,
    );
}

/// Serves a spare connection that this node has dialled, if there is room for it.
pub(super) fn admit_spare(node: &Arc<Node>, port: Port, stream: BufferedStream) {
    Applicant { node: node.clone(), config: node.config(), port, from: None }.admit(stream);
}

/// Serves `stream` as a client that is already let in on `port`, and gives the connection's number.
pub(crate) fn attach_admitted(node: &Arc<Node>, port: Port, stream: Stream) -> Option<u64> {
    serve(node, port, Arrival::Port, stream)
}

/// A connection to the node from its own forwarder, whose number the queues bound.
pub(super) fn connect_forwarder(node: &Arc<Node>) -> Option<Stream> {
    const BUFFER: usize = 256 * 1024;
    let (near, far) = MemoryStream::pair(BUFFER);
    serve(node, Port::LOCAL, Arrival::Forwarder, Box::new(far))?;
    Some(Box::new(near))
}

fn serve(node: &Arc<Node>, port: Port, arrival: Arrival, stream: Stream) -> Option<u64> {
    let (permit, node, config) = (node.registry.claim(usize::MAX)?, node.clone(), node.config());
    let (serial, mut stream) = (permit.serial, BufferedStream::new(stream));
    config.apply_fault(port, &mut stream);
    connection::spawn(Admitted { node, config, permit, port, from: None, arrival }, stream);
    Some(serial)
}

/// Waits for a connection's first bytes, and judges them without taking any.
async fn peek_foreign(stream: &Stream) -> Option<Foreign> {
    let mut start = [0; 64];
    let length = stream.socket()?.peek(&mut start).await.ok()?;
    Foreign::recognise(&start[..length])
}

impl Applicant {
    fn admit(self, mut stream: BufferedStream) {
        self.config.apply_fault(self.port, &mut stream);
        let Some(permit) = self.node.registry.claim(self.config.limits.connections) else {
            return self.refuse_as_full(stream);
        };
        let Self { node, config, port, from } = self;
        let from = from.map(|from| from.ip());
        connection::spawn(
            Admitted { node, config, permit, port, from, arrival: Arrival::Port },
            stream,
        );
    }

    /// Finds out what a connection to a neighbour's port is for. Only a session needs a permit.
    async fn screen(mut self, screening: Screening, mut stream: Stream) {
        let wait = self.config.limits.connect_timeout;
        let is_shared = matches!(self.config.spec.ports[&self.port].listen, Listen::Shared(_));
        if is_shared {
            let selecting = async {
                match peek_foreign(&stream).await {
                    Some(foreign) => Ok(Err(foreign)),
                    None => self.select_link(&mut stream).await.map(Ok),
                }
            };
            match within(wait, "no PORT line", selecting).await {
                Ok(Ok(port)) => self.port = port,
                Ok(Err(foreign)) => return self.refuse_foreign(stream, foreign),
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return,
                Err(error) => {
                    return self.refuse(BufferedStream::new(stream), &describe_failure(&error));
                }
            }
        }
        let Some(peer) = self.config.peer(self.port) else { return };

        if let Some((credentials, neighbour)) = self.config.tls(self.port) {
            if !screening.had_room
                && let Some(socket) = stream.socket()
                && timeout(FIRST_LINE.min(wait), socket.peek(&mut [0])).await.is_err()
            {
                return self.refuse_as_full(BufferedStream::new(stream));
            }
            let handshake = Box::pin(async {
                match peek_foreign(&stream).await {
                    Some(Foreign::Http) => Ok(Err(stream)),
                    _ => accept_tls(credentials, neighbour, stream).await.map(Ok),
                }
            });
            stream = match within(wait, "no TLS handshake", handshake).await {
                Ok(Ok(secured)) => {
                    peer.on_handshake(None);
                    secured
                }
                Ok(Err(plain)) => return self.refuse_foreign(plain, Foreign::Http),
                Err(error) => {
                    if is_certificate_refusal(&error) {
                        peer.on_handshake(Some(&describe_failure(&error)));
                    }
                    let link = if is_shared { "the link that it asked for" } else { "this port" };
                    let why = format!("{} ({link} is for {neighbour})", describe_failure(&error));
                    return self.log(Topic::Handshake, &why);
                }
            };
        }
        self.await_first_line(screening, stream).await;
    }

    async fn screen_public(mut self, screening: Screening, stream: Stream) {
        let config = self.config.clone();
        let Some(keyring) = config.keyring() else { return };
        let handshake =
            accept_with_key(keyring.public_config(), keyring.ends("the caller"), stream);
        let proved = within(config.limits.connect_timeout, "no TLS handshake", Box::pin(handshake));
        let KeyHolder { stream, key, has_protocol: is_guest } = match proved.await {
            Ok(holder) => holder,
            Err(error) => return self.log(Topic::Handshake, &describe_failure(&error)),
        };
        if is_guest {
            // One that finds no room tries again.
            self.node.receive(Visitor::Guest(key, stream));
            return;
        }
        let Some(port) = keyring.name_of(key).and_then(|name| config.port_to(name)) else {
            return self.log(Topic::Handshake, "its key is good only for joining");
        };
        if let (Some(fleet), Some(reception)) = (&config.network.fleet, self.node.reception.get())
            && keyring.name_of(key) == Some(&fleet.owner)
        {
            *reception.owner_seen_at.lock() = self.from.map(|from| from.ip());
        }
        self.port = port;
        self.await_first_line(screening, stream).await;
    }

    /// Serves a neighbour that has proved what its link asks for.
    async fn await_first_line(self, screening: Screening, stream: Stream) {
        let wait = self.config.limits.connect_timeout;
        let mut stream = BufferedStream::new(stream);
        self.config.apply_fault(self.port, &mut stream);
        // By the end of this wait, a neighbour has given up its greeting.
        let wait = if screening.had_room { wait } else { FIRST_LINE.min(wait) };
        let first_line = tokio::select! {
            biased;
            first_line = timeout(wait, stream.decode(Greeting::decode)) => first_line.ok(),
            // Served as a client, a late greeting would get a 300, which means "no heartbeats here".
            () = self.shut_out() => return self.close(stream),
        };
        match first_line {
            None | Some(Ok(Ok(None))) => self.admit(stream),
            Some(Err(_closed)) => {}
            Some(Ok(Err(garbled))) => self.refuse(stream, &garbled.to_string()),
            Some(Ok(Ok(Some(greeting)))) => {
                // After a reload, it dials again. But a fleet's relay reloads at each join, so there it
                // stays if what let it in still holds.
                let is_overtaken = self.config.network.fleet.is_none()
                    && self.node.config_after(&self.config).is_some();
                let Some(link) = self.link().filter(|_| !is_overtaken) else { return };
                if let Err((stream, why)) = serve_greeting(link, &greeting, stream) {
                    self.refuse(*stream, &why);
                }
            }
        }
    }

    /// The caller's link as it is now, unless a reload has closed it to this caller.
    fn link(&self) -> Option<Link> {
        // The token comes first, so that a reload after the check cancels it.
        let peer = self.node.config().peer(self.port)?.clone();
        let link = Link { node: self.node.clone(), stop: peer.control_token(), peer };
        let from = self.from.map(|from| from.ip());
        self.node.config().keeps_caller(&self.config, self.port, from).then_some(link)
    }

    /// Waits until the node drains, or a reload closes the link's port to this caller.
    async fn shut_out(&self) {
        while let Some(link) = self.link().filter(|_| !self.node.context.shutdown.is_draining()) {
            link.stop.cancelled().await;
        }
    }

    /// Reads the `PORT` line, and not a byte more, since TLS may follow.
    async fn select_link(&self, stream: &mut Stream) -> io::Result<Port> {
        let mut line = vec![0; Selector::SHORTEST];
        stream.read_exact(&mut line).await?;
        let selector = loop {
            match Selector::decode(&mut &line[..]) {
                Some(selector) => break selector,
                None => line.push(stream.read_u8().await?),
            }
        };
        let name = self.config.name();
        let Selector(port) = selector.map_err(|garbled| {
            io::Error::other(format!(
                "{name} has `single_port`, and PORT:n was due, not a {garbled}"
            ))
        })?;
        match self.config.spec.ports.get(&port).map(|details| &details.listen) {
            Some(Listen::Shared(_)) => Ok(port),
            _ => Err(io::Error::other(format!("{name} has no link {port} on its shared port"))),
        }
    }

    fn refuse(&self, stream: BufferedStream, why: &str) {
        self.log(Topic::Control, why);
        self.close_with(stream, &Reply::from(Code::Unreachable).because(why));
    }

    fn refuse_foreign(&self, stream: Stream, foreign: Foreign) {
        self.log(Topic::Foreign, &foreign.to_string());
        self.close_with(BufferedStream::new(stream), &Code::UnknownCommand.into());
    }

    fn refuse_as_full(&self, stream: BufferedStream) {
        self.log_full();
        self.close_with(stream, &Code::OverLimit.into());
    }

    fn log_full(&self) {
        let why = format!("over the limit of {} connections", self.config.limits.connections);
        self.log(Topic::ConnectionLimit, &why);
    }

    fn close_with(&self, mut stream: BufferedStream, reply: &Reply) {
        reply.encode(stream.queue());
        self.close(stream);
    }

    fn close(&self, stream: BufferedStream) {
        self.node.context.shutdown.background_close(stream, |stream| stream.close(QUIET));
    }

    fn log(&self, topic: Topic, why: &str) {
        let from = self.from.map(|from| format!(" from {from}")).unwrap_or_default();
        let event = format!("refused a connection{from}: {why}");
        self.node.context.log.warn(topic, self.port, event);
    }
}

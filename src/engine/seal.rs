//! The rules of sealed sessions: which are sealed, what a last node takes, and what a relay's words
//! are worth.

use std::time::{Duration, Instant};

use super::{
    mesh::Place,
    routing::Router,
    session::{Route, as_unreachable},
    walk::{Topology, walk},
};
use crate::{
    protocol::{
        Code, DownLinks, FailureKind, Hop, Mode, Name, Origin, PUSHES_APPLICATION, Port, Reply,
        SEAL_APPLICATION, Via, With,
    },
    routing::{Destination, split_application},
};

/// Who has brought a session to a node.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Bearer<'a> {
    /// The session starts here: at a port for clients, at a forward, or in the store.
    ThisNode,
    Neighbour,
    /// The node that a seal's handshake has proved.
    Seal(&'a Name),
}

/// How a session leaves a node.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Passage {
    AsItIs,
    Sealed,
}

impl Route {
    /// Whether this is the raw stream that carries a seal.
    pub(crate) fn is_seal_path(&self) -> bool {
        self.with.mode == Mode::Stream
            && split_application(&self.destination).1 == Some(SEAL_APPLICATION)
    }

    /// Whether this is a client's question about the order of its pushes.
    pub(crate) fn is_for_pushes(&self) -> bool {
        self.with.mode == Mode::Stream
            && split_application(&self.destination).1 == Some(PUSHES_APPLICATION)
    }

    /// For people, to whom the names of the node's own applications say nothing.
    pub(crate) fn shown_destination(&self) -> &str {
        if self.is_seal_path() || self.is_for_fleet() {
            split_application(&self.destination).0
        } else {
            &self.destination
        }
    }

    /// Decides how the session leaves by its port, at a node that demands the seal or has opened one.
    pub(crate) fn passage(&self, place: Place<'_>, bearer: Bearer<'_>) -> Result<Passage, Reply> {
        let own = place.mesh.member(place.node);
        let goes_on = own.link(self.port).is_some();
        let is_from =
            |node: &Name| self.with.origin.as_ref().is_some_and(|origin| origin.node == *node);
        match bearer {
            Bearer::Seal(proven) if !is_from(proven) => Err(Reply::from(Code::Forbidden)
                .because(format_args!("{proven} has sealed a session of another origin"))),
            Bearer::Seal(_) if goes_on || self.is_seal_path() => {
                Err(Reply::from(Code::Unreachable)
                    .because("a sealed session must end here, and this node's routes lead it on"))
            }
            Bearer::Neighbour | Bearer::ThisNode if self.is_for_envelopes() => Ok(Passage::AsItIs),
            Bearer::Neighbour if !goes_on && !self.is_seal_path() => {
                // Temporary, so that queues outlast the time in which only some nodes seal.
                Err(Reply::from(Code::Forbidden)
                    .of_kind(FailureKind::Temporary)
                    .because("it takes only sealed sessions"))
            }
            Bearer::ThisNode if goes_on && !self.is_seal_path() => {
                if is_from(own.name) {
                    return Ok(Passage::Sealed);
                }
                Err(Reply::from(Code::Forbidden)
                    .because("a sealed node forwards only its own messages, and this is another's"))
            }
            _ => Ok(Passage::AsItIs),
        }
    }

    /// The node that the session is sealed to, as the file of its first `node` shows. A refusal's
    /// path starts after that node.
    pub(crate) fn last_node(&self, network: &impl Topology, node: usize) -> Result<Name, Reply> {
        if let Some(end) = &self.with.custody().end {
            return Ok(end.clone());
        }
        let destination = Destination::parse_in_network(&self.destination);
        let mut walked = walk(network, node, destination);
        let own = walked.path.remove(0);
        // A written fallback may lead to another node than the first choice does.
        if let Some(far) = network.across(node, self.port).filter(|_| own.port != Some(self.port)) {
            walked = walk(network, far.node, destination);
        }
        match walked.path.last() {
            Some(last) if walked.code.is_accepted() && last.node != own.node => {
                Ok(last.node.clone())
            }
            _ if walked.code.is_accepted() => {
                Err(Reply::from(Code::Unreachable).because("this way leads only back here"))
            }
            _ => Err(walked),
        }
    }
}

/// How long a seal with a session in `mode` waits for a new path.
pub(crate) fn patience(mode: Mode, link_timeout: Duration, resume_timeout: Duration) -> Duration {
    match mode {
        Mode::Stream | Mode::Answer => resume_timeout,
        Mode::Messages | Mode::Once | Mode::Hold | Mode::Status => link_timeout,
    }
}

/// The refusal of a seal's path. A relay may have made it up, so it is only ever an outage.
pub(crate) fn from_outside(refusal: Reply, last: &Name) -> Reply {
    let is_from_last = refusal.path.last().is_some_and(|hop| hop.node == *last);
    let names_seal = refusal.reason().is_some_and(|reason| reason.contains(SEAL_APPLICATION));
    let refusal = match is_from_last && names_seal {
        true => refusal.because("it cannot open a seal; upgrade it"),
        false => refusal,
    };
    as_unreachable(refusal.without_down())
}

/// The links of a seal's path, each as the node that it leaves and the port there. The first is
/// the first node's own.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Course(Vec<(Name, Port)>);

impl Course {
    /// From `place` out of `port`, and on as far as the file allows what the relays have `claimed`.
    pub(crate) fn new(place: Place<'_>, port: Port, claimed: &[Hop], last: &Name) -> Self {
        let own = place.mesh.member(place.node);
        let mut links = vec![(own.name.clone(), port)];
        let mut next = own.link(port).map(|link| place.mesh.member(link.far));
        for hop in claimed {
            let is_new = hop.node != *last && links.iter().all(|(node, _)| *node != hop.node);
            let relay = next.filter(|relay| is_new && *relay.name == hop.node);
            let Some(link) =
                relay.zip(hop.port).and_then(|(relay, port)| relay.link(port).copied())
            else {
                break;
            };
            links.push((hop.node.clone(), link.port));
            next = Some(place.mesh.member(link.far));
        }
        Self(links)
    }

    pub(crate) fn first_port(&self) -> Port {
        self.0[0].1
    }

    pub(crate) fn relays(&self) -> impl Iterator<Item = &Name> {
        self.0[1..].iter().map(|(node, _)| node)
    }

    /// `reply` from the last node, as it would be if the relays had passed it back.
    pub(crate) fn lengthen(&self, reply: Reply) -> Reply {
        let relays = self.0[1..].iter().rev();
        relays.fold(reply.without_down(), |reply, (node, port)| reply.after(node, Some(*port)))
    }
}

/// The relays and links of the paths to one last node that have failed lately, the latest first.
///
/// A relay may answer its heartbeats and still drop or spoil what it carries, so the links' own
/// health cannot tell.
#[derive(Debug, Default)]
pub(crate) struct Suspects(Vec<Suspect>);

#[derive(Debug)]
struct Suspect {
    /// The links to avoid, each as the node that it leaves and the port there.
    links: Vec<(Name, Port)>,
    until: Instant,
}

impl Suspects {
    /// Together these leave a `TO` room for the links that it finds down.
    const MOST: usize = 8;
    const MOST_LINKS: usize = 16;

    /// The first relay is known, and the others are its claims, so it is the first to be avoided.
    pub(crate) fn add(&mut self, place: Place<'_>, course: &Course, last: &Name, until: Instant) {
        let mesh = place.mesh;
        let far_end = |(node, port): &(Name, Port)| {
            Some(mesh.member(mesh.position(node.as_str())?).link(*port)?.far)
        };
        let relays = course.0.iter().filter_map(far_end).filter(|&at| mesh.member(at).name != last);
        let mut new: Vec<_> = relays.map(|relay| Self::links_into(place, relay)).collect();
        new.push(course.0[..1].into());
        self.0.retain(|old| !new.contains(&old.links));
        self.0.splice(..0, new.into_iter().map(|links| Suspect { links, until }));
        self.0.truncate(Self::MOST);
    }

    /// Those by which a path from `place` could enter `relay`, starting with its own.
    fn links_into(place: Place<'_>, relay: usize) -> Vec<(Name, Port)> {
        let mesh = place.mesh;
        let is_relay = |node| mesh.member(node).is_transit && mesh.member(node).links.len() > 1;
        let links = mesh.member(relay).links.iter();
        let own = links.clone().filter(|link| link.far == place.node);
        let others = links.filter(|link| link.far != place.node && is_relay(link.far));
        let inward =
            own.chain(others).map(|link| (mesh.member(link.far).name.clone(), link.far_port));
        inward.take(Self::MOST_LINKS).collect()
    }

    /// A path to `last` that avoids as many of them as can be avoided.
    pub(crate) fn route(
        &self,
        router: &Router<'_>,
        last: &Name,
        now: Instant,
    ) -> Result<Route, Reply> {
        let (via, destination) = (Via::default(), Some(Destination::Name(last.as_str())));
        let first_port = |down: &DownLinks| router.route(Port::LOCAL, &via, destination, down);
        let mut down = DownLinks::default();
        let no_route = |_| {
            let why = format!("a seal needs a route to the name {last}");
            Reply::from(Code::Unreachable).because(why)
        };
        let mut port = first_port(&down).map_err(no_route)?;
        for suspect in self.0.iter().filter(|suspect| now < suspect.until) {
            let mut more = down.clone();
            for (node, its_port) in &suspect.links {
                more.add(node, *its_port);
            }
            if let Ok(other) = first_port(&more) {
                down = more;
                port = other;
            }
        }
        let origin = Some(Origin { node: router.name.clone(), port: Port::LOCAL });
        let with = With { mode: Mode::Stream, origin, down, ..With::default() };
        Ok(Route { destination: format!("{last}/{SEAL_APPLICATION}").into(), via, with, port })
    }
}

//! Where each port of a network file listens, and where its neighbour dials it.

use foldhash::{HashMap, HashSet};

use super::{
    build::{Draft, at},
    fault::{Fault, fault},
    port_lists::Outbound,
    spec::{Dials, Entrance, Listen, NodeSpec, Role},
};
use crate::protocol::{Endpoint, Host, Name, Port};

/// Of a node that has no `address`, because none of its links listens.
pub(super) const DEFAULT_ADDRESS: &Endpoint = &Endpoint { host: Host::LOOPBACK, port: 7100 };

impl Draft<'_> {
    pub(super) fn address(&self) -> &Endpoint {
        self.file.address.as_ref().map_or(DEFAULT_ADDRESS, |address| address.get_ref())
    }

    pub(super) fn machine(&self) -> Machine {
        match self.file.address.as_ref().map(|address| &address.get_ref().host) {
            None => Machine::Of(self.name.clone()),
            // Each member has a machine of its own, whatever its `address`.
            Some(_) if self.is_member => Machine::Of(self.name.clone()),
            Some(host) if host.is_loopback() => Machine::Loopback,
            Some(host) => Machine::At(host.clone()),
        }
    }

    /// Marks the ports that only dial out. Only a node with no other link may lack an `address`.
    pub(super) fn mark_outbound(&mut self) -> Result<(), Fault> {
        let name = &self.name;
        let mut is_outbound = false;
        if let Some(outbound) = &self.file.outbound {
            let links = self.ports.iter().filter(|(_, port)| port.neighbour.is_some());
            let links: Vec<_> = links.map(|(&port, _)| port).collect();
            is_outbound = !matches!(outbound.get_ref(), Outbound::These(ports) if ports.is_empty());
            let listed = match outbound.get_ref() {
                Outbound::These(ports) if !links.is_empty() => ports.clone(),
                // A node is shut out by removing its links, and its table must then still load.
                Outbound::These(_) | Outbound::All => links,
            };
            for port in listed {
                let refuse = |why| {
                    Err(fault(
                        at(outbound),
                        format!("port {port} of {name} cannot be `outbound`: {why}"),
                    ))
                };
                match self.ports.get_mut(&port).filter(|draft| draft.neighbour.is_some()) {
                    None => return refuse("it is not in `links`"),
                    Some(draft) if draft.plain => return refuse("it is `plain`"),
                    Some(draft) if draft.listen.is_some() => return refuse("it has `listen`"),
                    Some(draft) => draft.outbound_at = Some(at(outbound)),
                }
            }
        }
        let mut links =
            self.ports.values().filter(|port| port.neighbour.is_some() || port.peer.is_some());
        let only_dials = is_outbound && links.all(|port| port.outbound_at.is_some());
        if self.file.address.is_none() && !only_dials {
            let cause = format!(
                "missing key `address` for {name}; only a node whose links are all `outbound` may leave it out"
            );
            return Err(fault(self.at, cause));
        }
        Ok(())
    }

    /// A plain peer cannot say which link it wants, and a port with `listen` has its own address.
    pub(super) fn shares_port(&self, port: Port) -> bool {
        let draft = &self.ports[&port];
        let is_special = draft.plain || draft.listen.is_some() || draft.outbound_at.is_some();
        self.file.single_port == Some(true) && draft.neighbour.is_some() && !is_special
    }

    fn tcp_port(&self, port: Port) -> Result<u16, Fault> {
        let (base, offset) =
            (self.address().port, if self.shares_port(port) { 1 } else { port.number() });
        base.checked_add(offset).ok_or_else(|| {
            let (name, sum) = (&self.name, u32::from(base) + u32::from(offset));
            let cause = format!(
                "port {port} of {name} would be TCP port {base} + {offset} = {sum}, past 65535; \
                 lower the address or set ports.{port}.listen"
            );
            fault(self.at, cause)
        })
    }

    pub(super) fn listens_at(&self, port: Port, role: &Role) -> Result<Listen, Fault> {
        let draft = &self.ports[&port];
        if let Some(listen) = &draft.listen {
            return Ok(Listen::Own(listen.clone()));
        }
        match &draft.member {
            Some(link) if link.dials == Dials::ThisEnd => return Ok(Listen::Never),
            Some(_) => return Ok(Listen::Public),
            None if draft.outbound_at.is_some() => return Ok(Listen::Never),
            None if self.is_member && port.is_local() && self.file.address.is_none() => {
                return Ok(Listen::Home);
            }
            None => {}
        }
        let own = &self.address().host;
        let host = match role {
            Role::Link(_) => self.file.bind.as_ref().unwrap_or(own).clone(),
            _ if own.is_loopback() => own.clone(),
            _ => Host::LOOPBACK,
        };
        let endpoint = Endpoint { host, port: self.tcp_port(port)? };
        Ok(if self.shares_port(port) { Listen::Shared(endpoint) } else { Listen::Own(endpoint) })
    }

    /// Where a neighbour dials to reach `port`.
    pub(super) fn reached_at(&self, port: Port) -> Result<Endpoint, Fault> {
        let (host, draft) = (self.address().host.clone(), &self.ports[&port]);
        Ok(match &draft.listen {
            Some(Endpoint { host: Host::Ip(ip), port }) if ip.is_unspecified() => {
                Endpoint { host, port: *port }
            }
            Some(listen) => listen.clone(),
            None if draft.outbound_at.is_some() => self.address().clone(),
            None => Endpoint { host, port: self.tcp_port(port)? },
        })
    }
}

/// The machine that a node runs on, as far as the file shows.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) enum Machine {
    Loopback,
    At(Host),
    /// That of a node with no `address`.
    Of(Name),
}

/// Finds two ports that would listen on one address. Nodes on different machines may.
pub(super) fn check_listeners(drafts: &[Draft<'_>], nodes: &[NodeSpec]) -> Result<(), Fault> {
    let machines: Vec<_> = drafts.iter().map(Draft::machine).collect();
    let mut taken = HashMap::<_, Vec<(&Host, &Name, Entrance)>>::default();
    let (mut exact, mut wide) = (HashSet::default(), HashSet::default());
    for ((draft, node), machine) in drafts.iter().zip(nodes).zip(&machines) {
        for (entrance, listen) in node.listeners() {
            let place = (machine, listen.port);
            let rivals = taken.entry(place).or_default();
            // Distinct hosts overlap only if one is wide, and that saves trying every pair.
            if listen.host.is_wide() {
                wide.insert(place);
            }
            if (!exact.insert((place, &listen.host)) || wide.contains(&place))
                && let Some((_, rival, its_entrance)) =
                    rivals.iter().find(|(host, ..)| host.overlaps(&listen.host))
            {
                let name = &node.name;
                let cause = format!(
                    "{entrance} of {name} and {its_entrance} of {rival} would both listen on {listen}"
                );
                let forward = node.forwards.iter().rfind(|forward| forward.listen == *listen);
                return Err(fault(
                    forward.map_or(draft.ports[&entrance.port()].at, |forward| forward.at),
                    cause,
                ));
            }
            rivals.push((&listen.host, &node.name, entrance));
        }
    }
    Ok(())
}

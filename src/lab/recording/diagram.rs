//! The records of a replay as a sequence diagram, hop by hop.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
};

use crate::{
    Network,
    protocol::{Code, Name},
    telemetry::{Happening, Record},
    view::{Lifeline, Sequence},
};

pub(super) struct Diagram {
    network: Arc<Network>,
    sequence: Sequence,
    /// By connection: for each command that has no reply yet, whether it was drawn.
    drawn: HashMap<(Name, u64), VecDeque<bool>>,
    records: usize,
}

impl Diagram {
    pub(super) fn new(network: Arc<Network>) -> Self {
        Self { network, sequence: Sequence::default(), drawn: HashMap::new(), records: 0 }
    }

    /// Leaves out what nodes say to each other before a `TO`. Tells whether more is worth adding.
    pub(super) fn add(
        &mut self,
        Record { node, port, connection, is_forwarder, is_outgoing, what, .. }: &Record,
        is_client: bool,
    ) -> bool {
        const ENOUGH: usize = 10_000;
        let of_node = |name: &Name| Lifeline {
            rank: 1 + self.network.position(name.as_str()).unwrap_or(0),
            name: name.to_string(),
        };
        let neighbour =
            self.network.node(node.as_str()).ok().and_then(|spec| spec.neighbour(*port));
        let caller = match neighbour.filter(|_| !is_client) {
            Some(far) => of_node(&far.node),
            None if *is_forwarder => Lifeline { rank: 0, name: format!("store of {node}") },
            None => Lifeline { rank: 0, name: format!("at {node}:{port}") },
        };
        let id = (node.clone(), *connection);
        match what {
            _ if *is_outgoing => {}
            Happening::Command { line, body, .. } => {
                let is_drawn =
                    is_client || !(line.starts_with(b"VIA:") || line.starts_with(b"WITH:"));
                self.drawn.entry(id).or_default().push_back(is_drawn);
                let start = body.as_ref().map_or(&[][..], |body| {
                    body.start[..body.start.len().min(256)].trim_ascii_end()
                });
                if is_drawn {
                    self.sequence.arrow(
                        caller,
                        of_node(node),
                        [line, &b" "[..], start].concat().trim_ascii_end(),
                        None,
                    );
                }
            }
            Happening::Reply { line, .. } => {
                let code = Code::ALL
                    .into_iter()
                    .find(|code| line.as_bytes().starts_with(&code.line()[..3]));
                if let Some(code) = code.filter(|_| {
                    self.drawn.get_mut(&id).and_then(VecDeque::pop_front) != Some(false)
                }) {
                    self.sequence.arrow(
                        of_node(node),
                        caller,
                        format!("{code} {}", code.meaning()).as_bytes(),
                        Some(code),
                    );
                }
            }
            Happening::Closed => _ = self.drawn.remove(&id),
            Happening::Receiver | Happening::Raw | Happening::Fault(_) => {}
        }
        self.records += 1;
        self.records < ENOUGH
    }

    pub(super) fn finish(self) -> Sequence {
        self.sequence
    }
}

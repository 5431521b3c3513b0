//! The `faults` list: links that are slowed or broken on purpose.

use std::{collections::BTreeMap, fmt, time::Duration};

use bytesize::ByteSize;
use serde::{Deserialize, Deserializer, Serialize, de::Error as _};
use toml::Spanned;

use super::{
    build::{Drafts, at},
    fault::{Fault, fault},
    file::LinkEnd,
    limits::{duration_in, size},
    model::Network,
    rate::{AT_LEAST_A_BYTE, Rate, loss},
};
use crate::protocol::{Name, Port};

const LONGEST_DELAY: Duration = Duration::from_secs(3600);

/// What happens to every connection of one link, in both directions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct LinkFault {
    pub(crate) delay: Duration,
    /// The most that a delay is longer or shorter.
    pub(crate) jitter: Duration,
    /// Bytes a second each way, for all its connections together.
    pub(crate) rate: Option<u64>,
    /// The packets in a million that have to be sent again.
    pub(crate) loss: u32,
    pub(crate) is_cut: bool,
    pub(crate) is_silent: bool,
    /// The bytes, both ways together, after which a connection is reset.
    pub(crate) break_after: Option<u64>,
    /// Where it stands in the file.
    #[serde(skip)]
    pub(crate) at: usize,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a fault, such as { link = \"RED:1\", cut = true }")]
pub(super) struct FaultFile {
    link: Spanned<LinkEnd>,
    #[serde(default, deserialize_with = "delay")]
    delay: Duration,
    #[serde(default, deserialize_with = "delay")]
    jitter: Duration,
    rate: Option<Rate>,
    #[serde(default, deserialize_with = "loss")]
    loss: u32,
    #[serde(default)]
    cut: bool,
    #[serde(default)]
    silent: bool,
    #[serde(default, deserialize_with = "bytes")]
    break_after: Option<u64>,
}

fn delay<'de, D: Deserializer<'de>>(value: D) -> Result<Duration, D::Error> {
    let expected = "a time of up to an hour, in quotes, such as \"200ms\"";
    duration_in(value, Duration::ZERO..=LONGEST_DELAY, expected)
}

fn bytes<'de, D: Deserializer<'de>>(value: D) -> Result<Option<u64>, D::Error> {
    match size(value)? {
        0 => Err(D::Error::custom(AT_LEAST_A_BYTE)),
        bytes => Ok(Some(bytes)),
    }
}

/// A warning for each rate whose unit could be bits.
pub(super) fn ambiguous_rates(written: &[FaultFile]) -> impl Iterator<Item = Fault> {
    written.iter().filter_map(|FaultFile { link, rate, .. }| {
        let bytes = rate.filter(|rate| rate.is_ambiguous)?.bytes;
        Some(fault(at(link), format!("this `rate` is read as {bytes} bytes a second; write `B` for bytes, or `bit` for bits")))
    })
}

impl Drafts<'_> {
    /// For each node, the faults that name its end of a link.
    pub(super) fn link_faults(
        &self,
        written: &[FaultFile],
    ) -> Result<Vec<BTreeMap<Port, LinkFault>>, Fault> {
        let mut faults = vec![BTreeMap::new(); self.nodes.len()];
        for &FaultFile { ref link, delay, jitter, rate, loss, cut, silent, break_after } in written
        {
            let (LinkEnd { node, port }, refuse) =
                (link.get_ref(), |cause| Err(fault(at(link), cause)));
            let is_absent = |&position: &usize| self.nodes[position].lacks_member(*port);
            if self.owner.is_some() && self.positions.get(node).is_none_or(is_absent) {
                continue;
            }
            let Some(&position) = self.positions.get(node) else {
                return refuse(format!("this fault names {node}, but there is no [nodes.{node}]"));
            };
            let ports = &self.nodes[position].ports;
            let Some(end) =
                ports.get(port).filter(|end| end.neighbour.is_some() || end.peer.is_some())
            else {
                return refuse(format!("{node}:{port} is no link, so it cannot have a fault"));
            };
            let far = end.neighbour.as_ref().map(|far| (self.positions[&far.node], far.port));
            if far
                .into_iter()
                .chain([(position, *port)])
                .any(|(node, port)| faults[node].contains_key(&port))
            {
                return refuse(format!(
                    "the link at {node}:{port} has a fault already; one covers both directions"
                ));
            }
            if cut && silent {
                return refuse("a link cannot be both `cut` and `silent`".into());
            }
            let found = LinkFault {
                delay,
                jitter,
                rate: rate.map(|rate| rate.bytes),
                loss,
                is_cut: cut,
                is_silent: silent,
                break_after,
                at: 0,
            };
            // `cut = false` is a way to lift one.
            if found != LinkFault::default() {
                faults[position].insert(*port, LinkFault { at: at(link), ..found });
            }
        }
        Ok(faults)
    }
}

impl Network {
    /// Each fault in words, with its offset in the file. `runs` tells whether a node runs here.
    pub(crate) fn describe_faults(
        &self,
        runs: impl Fn(&Name) -> bool,
    ) -> impl Iterator<Item = (usize, String)> {
        self.nodes.iter().flat_map(move |node| {
            let name = &node.name;
            let caveat = if runs(name) {
                String::new()
            } else {
                format!("; only {name} applies it, and that does not run here")
            };
            node.faults.iter().map(move |(&port, fault)| {
                let far = node.leads_to(port);
                (
                    fault.at,
                    format!("the link from {name}:{port} to {far} has a fault: {fault}{caveat}"),
                )
            })
        })
    }
}

impl LinkFault {
    /// Within what a network file allows, for one out of a recording.
    pub(crate) fn bounded(self) -> Self {
        let [delay, jitter] = [self.delay, self.jitter].map(|time| time.min(LONGEST_DELAY));
        Self { delay, jitter, rate: self.rate.map(|rate| rate.max(1)), ..self }
    }
}

impl fmt::Display for LinkFault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let time = |what, time: Duration| {
            (!time.is_zero()).then(|| format!("{what} {}", humantime::format_duration(time)))
        };
        let parts = [
            self.is_cut.then(|| "cut".into()),
            self.is_silent.then(|| "silent".into()),
            time("delay", self.delay),
            time("jitter", self.jitter),
            self.rate.map(|rate| format!("rate {}/s", ByteSize(rate))),
            (self.loss > 0).then(|| format!("loss {}%", f64::from(self.loss) / 10_000.0)),
            self.break_after.map(|bytes| format!("breaks after {}", ByteSize(bytes))),
        ];
        f.write_str(&parts.into_iter().flatten().collect::<Vec<_>>().join(", "))
    }
}

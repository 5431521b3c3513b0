//! What a node says about itself after `WITH:status`: one fact on each line, and then `end`.

use std::{
    collections::BTreeMap,
    fmt,
    time::{Duration, UNIX_EPOCH},
};

use super::name::{Name, Port};
use crate::text::printable;

/// A node's own account of itself.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Report {
    pub(crate) name: String,
    pub(crate) version: String,
    /// A digest of its network file.
    pub(crate) file: String,
    /// When its certificate expires, in seconds since 1970.
    pub(crate) certificate: Option<u64>,
    /// `None` for a node with no store.
    pub(crate) queue: Option<QueueSummary>,
    /// `None` for a node that does not demand the seal.
    pub(crate) seals: Option<SealSummary>,
    pub(crate) links: Vec<LinkReport>,
    /// What does not work, or has lost something.
    pub(crate) alarms: Vec<String>,
    /// What works for now, but needs an operator.
    pub(crate) warnings: Vec<String>,
    /// Every node of its file. Only the node that the client is connected to lists them.
    pub(crate) members: Vec<Name>,
    /// With the members: each group, and who is in it.
    pub(crate) groups: BTreeMap<Name, Vec<Name>>,
    /// With the members: each exit that the asker may use, and what it reaches.
    pub(crate) exits: Vec<(String, String)>,
    /// Of its fleet.
    pub(crate) owner: Option<Name>,
    /// From the owner: the members that are not known to run their newest view, and why.
    pub(crate) behind: BTreeMap<Name, String>,
    /// From the owner: those that have a token, and have yet to use it.
    pub(crate) invited: Vec<Name>,
}

/// What a store holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct QueueSummary {
    pub(crate) waiting: u64,
    pub(crate) undeliverable: u64,
    pub(crate) reports: u64,
    /// All that counts against the `queue` limit.
    pub(crate) bytes: u64,
    /// How long the oldest waiting message has been queued, in seconds.
    pub(crate) age: u64,
    /// `None` outside a fleet, unless a queued call has been answered.
    pub(crate) far: Option<FarSummary>,
}

/// What a store knows of its messages beyond its own node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct FarSummary {
    /// Those of the waiting ones that a relay has in an envelope.
    pub(crate) carried: u64,
    /// All that their destinations have confirmed so far.
    pub(crate) confirmed: u64,
    /// The answers to queued calls that it holds.
    pub(crate) answers: u64,
}

impl QueueSummary {
    #[cfg(feature = "cli")]
    pub(crate) fn to_json(self) -> serde_json::Value {
        let Self { waiting, undeliverable, reports, bytes, age, far } = self;
        let mut object = serde_json::json!({
            "waiting": waiting,
            "undeliverable": undeliverable,
            "reports": reports,
            "bytes": bytes,
            "age_seconds": age,
        });
        if let Some(FarSummary { carried, confirmed, answers }) = far {
            object["carried"] = carried.into();
            object["confirmed"] = confirmed.into();
            object["answers"] = answers.into();
        }
        object
    }

    fn parse(text: &str) -> Option<Self> {
        let mut numbers = text.split(' ').map(|number| number.parse().ok());
        let mut next = || numbers.next().flatten();
        Some(Self {
            waiting: next()?,
            undeliverable: next()?,
            reports: next()?,
            bytes: next()?,
            age: next()?,
            far: next().zip(next()).zip(next()).map(|((carried, confirmed), answers)| FarSummary {
                carried,
                confirmed,
                answers,
            }),
        })
    }
}

/// The seals that begin or end at a node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct SealSummary {
    /// Idle ones too.
    pub(crate) open: u64,
    /// Those of them that wait for a new path.
    pub(crate) waiting: u64,
    /// How often one has moved to a new path, since the node started.
    pub(crate) moves: u64,
}

impl SealSummary {
    #[cfg(feature = "cli")]
    pub(crate) fn to_json(self) -> serde_json::Value {
        serde_json::json!({ "open": self.open, "waiting": self.waiting, "moves": self.moves })
    }

    fn parse(text: &str) -> Option<Self> {
        let mut numbers = text.split(' ').map(|number| number.parse().ok());
        let mut next = || numbers.next().flatten();
        Some(Self { open: next()?, waiting: next()?, moves: next()? })
    }
}

/// One of a node's links to another node of the file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct LinkReport {
    pub(crate) port: Port,
    pub(crate) neighbour: Name,
    /// `None` if nothing is known. The error says why it is down.
    pub(crate) state: Option<Result<(), String>>,
}

impl Report {
    /// No report is longer.
    pub(crate) const LARGEST: usize = 16 * 1024 * 1024;

    /// In RFC 3339's form, which ends with the year 9999.
    pub(crate) fn certificate_expiry(&self) -> Option<String> {
        let time = UNIX_EPOCH + Duration::from_secs(self.certificate?.min(253_402_300_799));
        Some(humantime::format_rfc3339_seconds(time).to_string())
    }

    /// `None` unless it is whole. Lines from a later version are ignored, and all text is made safe.
    pub(crate) fn parse(text: &[u8]) -> Option<Self> {
        let mut report = Self::default();
        for line in str::from_utf8(text).ok()?.strip_suffix("\nend\n")?.lines() {
            let (key, value) = line.split_once(' ').unwrap_or((line, ""));
            match key {
                "name" => report.name = safe(value),
                "version" => report.version = safe(value),
                "file" => report.file = safe(value),
                "certificate" => report.certificate = Some(value.parse().ok()?),
                "queue" => report.queue = Some(QueueSummary::parse(value)?),
                "seals" => report.seals = Some(SealSummary::parse(value)?),
                "link" => report.links.push(LinkReport::parse(value)?),
                "alarm" => report.alarms.push(safe(value)),
                "warning" => report.warnings.push(safe(value)),
                "member" => report.members.push(Name::parse(value.as_bytes())?),
                "group" => {
                    let mut names = value.split(' ').map(|name| Name::parse(name.as_bytes()));
                    report.groups.insert(names.next()??, names.collect::<Option<_>>()?);
                }
                "exit" => {
                    let (destination, reach) = value.split_once(' ')?;
                    report.exits.push((safe(destination), reach.into()));
                }
                "owner" => report.owner = Some(Name::parse(value.as_bytes())?),
                "behind" => {
                    let (name, why) = value.split_once(' ')?;
                    report.behind.insert(Name::parse(name.as_bytes())?, safe(why));
                }
                "invited" => report.invited.push(Name::parse(value.as_bytes())?),
                _ => {}
            }
        }
        Some(report)
    }
}

fn safe(text: &str) -> String {
    printable(text.as_bytes(), 200)
}

impl LinkReport {
    /// Why it is down.
    pub(crate) fn outage(&self) -> Option<&str> {
        self.state.as_ref()?.as_ref().err().map(String::as_str)
    }
    fn parse(text: &str) -> Option<Self> {
        let mut words = text.splitn(4, ' ');
        let port = Port::parse(words.next()?.as_bytes())?;
        let neighbour = Name::parse(words.next()?.as_bytes())?;
        let state = match words.next()? {
            "up" => Some(Ok(())),
            "down" => Some(Err(safe(words.next().unwrap_or_default()))),
            _ => None,
        };
        Some(Self { port, neighbour, state })
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "name {}\nversion {}\nfile {}", self.name, self.version, self.file)?;
        self.certificate.iter().try_for_each(|expiry| writeln!(f, "certificate {expiry}"))?;
        if let Some(QueueSummary { waiting, undeliverable, reports, bytes, age, far }) = self.queue
        {
            write!(f, "queue {waiting} {undeliverable} {reports} {bytes} {age}")?;
            if let Some(FarSummary { carried, confirmed, answers }) = far {
                write!(f, " {carried} {confirmed} {answers}")?;
            }
            writeln!(f)?;
        }
        if let Some(SealSummary { open, waiting, moves }) = self.seals {
            writeln!(f, "seals {open} {waiting} {moves}")?;
        }
        for LinkReport { port, neighbour, state } in &self.links {
            match state {
                Some(Ok(())) => writeln!(f, "link {port} {neighbour} up"),
                Some(Err(why)) => writeln!(f, "link {port} {neighbour} down {}", safe(why)),
                None => writeln!(f, "link {port} {neighbour} unknown"),
            }?;
        }
        self.alarms.iter().try_for_each(|alarm| writeln!(f, "alarm {}", safe(alarm)))?;
        self.warnings.iter().try_for_each(|warning| writeln!(f, "warning {}", safe(warning)))?;
        self.members.iter().try_for_each(|name| writeln!(f, "member {name}"))?;
        for (group, members) in &self.groups {
            write!(f, "group {group}")?;
            members.iter().try_for_each(|name| write!(f, " {name}"))?;
            writeln!(f)?;
        }
        for (destination, reach) in &self.exits {
            writeln!(f, "exit {destination} {reach}")?;
        }
        if let Some(owner) = &self.owner {
            writeln!(f, "owner {owner}")?;
        }
        self.behind
            .iter()
            .try_for_each(|(name, why)| writeln!(f, "behind {name} {}", safe(why)))?;
        self.invited.iter().try_for_each(|name| writeln!(f, "invited {name}"))?;
        f.write_str("end\n")
    }
}

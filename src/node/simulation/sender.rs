//! A client that pipelines and changes destination, and the promise as that client can check it.

use std::{collections::HashMap, fmt, sync::Arc};

use bytes::BytesMut;
use fastrand::Rng;
use tokio::io::{AsyncReadExt, AsyncWriteExt, split};

use super::{
    Tally,
    world::{Arrival, End, World},
};
use crate::protocol::{Capabilities, Reply, escape};

#[derive(Debug)]
enum Step {
    Via,
    /// A destination, or a name that leads to none.
    To(Result<End, &'static str>),
    Data {
        body: String,
        crlf: bool,
    },
    Quit,
    Nonsense,
}

#[derive(Debug, Default)]
pub(super) struct Conversation {
    steps: Vec<Step>,
    replies: Vec<Reply>,
    /// Whether a fault hit the client's own connection or its own node.
    harmed: bool,
    /// The node that it talked to.
    entry: usize,
}

impl Conversation {
    /// Every body starts with `name` and its own number, and is full of what looks like commands.
    pub(super) fn random(name: &str, random: &mut Rng) -> Self {
        let pieces = ["text ", ".\n", "\\", "\nQUIT\n", "\nTO:N0\n", "\nDATA\n", ".\r\n", "100\n"];
        let step = |number| match if number == 0 { 0 } else { random.u8(..30) } {
            0..4 => Step::To(Ok(End::random(random))),
            4 => Step::To(Err(if random.bool() { "LOOP" } else { "NOBODY" })),
            5 => Step::Quit,
            6 => Step::Via,
            7 => Step::Nonsense,
            _ => {
                let length =
                    if random.u8(..10) == 0 { random.usize(..400) } else { random.usize(..12) };
                let text: String = (0..length).map(|_| random.choice(pieces).unwrap()).collect();
                Step::Data { body: format!("{name}/{number} {text}"), crlf: random.u8(..8) == 0 }
            }
        };
        Self { steps: (0..30).map(step).collect(), ..Self::default() }
    }

    /// It starts with `VIA`, so that a failure says why.
    pub(super) fn to_every_node() -> Self {
        let visit =
            |end| [Step::To(Ok(end)), Step::Data { body: format!("last {end}"), crlf: false }];
        let steps = [Step::Via].into_iter().chain(End::all().flat_map(visit));
        Self { steps: steps.collect(), ..Self::default() }
    }

    pub(super) async fn hold(mut self, world: &Arc<World>, node: usize) -> Self {
        let Some((stream, harmed)) = world.call(node) else { return Self::default() };
        let (mut wire, mut heard) = (BytesMut::new(), Vec::new());
        self.steps.iter().for_each(|step| step.encode(&mut wire));
        let (mut reader, mut writer) = split(stream);
        let write = async { writer.write_all(&wire).await.and(writer.shutdown().await) };
        _ = tokio::join!(biased; write, reader.read_to_end(&mut heard));
        let mut rest = &heard[..];
        self.replies =
            std::iter::from_fn(|| Capabilities::VIA.decode(&mut rest, 1000).unwrap()).collect();
        Self { harmed: harmed.is_cancelled(), entry: node, ..self }
    }

    pub(super) fn is_all_confirmed(&self) -> bool {
        self.replies.iter().filter(|reply| reply.code.is_accepted()).count() == self.steps.len()
    }

    /// Checks each reply against its command and against what arrived. Gives the number of
    /// arrivals that were this conversation's.
    pub(super) fn verify(&self, arrivals: &[Arrival], tally: &mut Tally) -> usize {
        let (asked, answered) = (self.steps.len(), self.replies.len());
        assert!(
            answered == asked || (answered < asked && self.harmed),
            "{answered} replies to {self}"
        );
        let (mut session, mut last_confirmed, mut explained) = (None, HashMap::new(), 0);
        for (index, step) in self.steps.iter().enumerate() {
            let code = self.replies.get(index).map(|reply| reply.code.number());
            let fitting: &[u16] = match (step, session) {
                (Step::Via, _) => &[100],
                (Step::Nonsense, _) => &[300],
                (Step::To(Ok(_)), _) => &[100, 101, 400],
                (Step::To(Err(_)), _) => &[301, 304, 400],
                (Step::Quit | Step::Data { .. }, None) => &[302],
                (Step::Quit, Some(_)) => &[200],
                (Step::Data { .. }, Some(_)) => &[100, 101, 400, 401, 402, 403],
            };
            assert!(code.is_none_or(|code| fitting.contains(&code)), "step {index} of {self}");
            match (step, code) {
                (Step::To(Ok(node)), Some(100 | 101)) => session = Some(*node),
                (Step::To(_), Some(400)) | (Step::Quit, Some(_)) => session = None,
                (Step::Data { body, .. }, _) => {
                    let found: Vec<_> = (0..arrivals.len())
                        .filter(|&at| arrivals[at].1 == body.as_bytes())
                        .collect();
                    let allowed = match code {
                        Some(100 | 101) => 1..=1,
                        Some(401) | None => 0..=1,
                        Some(_) => 0..=0,
                    };
                    assert!(
                        allowed.contains(&found.len()),
                        "step {index} arrived {} times: {self}",
                        found.len()
                    );
                    assert!(
                        code.is_none() || found.iter().all(|&at| Some(arrivals[at].0) == session),
                        "step {index} went astray"
                    );
                    if let (Some(100 | 101), Some(end)) = (code, session) {
                        *tally.entry(format!("confirmed at {}", end.kind())).or_default() += 1;
                        // What is only written is read later, so it has an order of its own.
                        let order = match end {
                            End::Application(_) => None,
                            End::Plain(node) if node != self.entry => Some((end, index)),
                            End::Terminal(_) | End::Plain(_) => Some((end, 0)),
                        };
                        assert!(
                            last_confirmed.insert(order, found[0]) < Some(found[0]),
                            "step {index} overtook another at {end}: {self}"
                        );
                    }
                    explained += found.len();
                    let outcome = code.map_or("none".into(), |code| code.to_string());
                    *tally.entry(format!("DATA answered {outcome}")).or_default() += 1;
                }
                _ => {}
            }
        }
        explained
    }
}

impl fmt::Display for Conversation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "a conversation at N{}:", self.entry)?;
        self.steps.iter().enumerate().try_for_each(|(index, step)| {
            let reply = self.replies.get(index).map(Reply::to_string).unwrap_or_default();
            writeln!(f, "{index:2} {:60.60} {reply}", format!("{step:?}"))
        })
    }
}

impl Step {
    fn encode(&self, wire: &mut BytesMut) {
        let line = match self {
            Self::Via => "VIA:\n".into(),
            Self::To(Ok(node)) => format!("TO:{node}\n"),
            Self::To(Err(name)) => format!("TO:{name}\n"),
            Self::Quit => "QUIT\n".into(),
            Self::Nonsense => "what?\n".into(),
            Self::Data { body, crlf } => {
                let end = if *crlf { "\r\n" } else { "\n" };
                wire.extend_from_slice(format!("DATA{end}").as_bytes());
                escape(body.as_bytes(), wire);
                format!(".{end}")
            }
        };
        wire.extend_from_slice(line.as_bytes());
    }
}

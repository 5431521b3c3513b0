//! The rules that real nodes and clients rely on, which one orderly client cannot show.

use std::time::Duration;

use tokio::{
    io::AsyncWriteExt,
    time::{Instant, sleep},
};

use super::{
    Symptom,
    events::SETTLING,
    neighbours::Manner,
    stage::{ACCEPTED, ANY, Codes, REFUSED, Route, Stage, Step, message},
};
use crate::{lab::neighbour::Answer, protocol::Code};

/// Longer than the short timeouts after which a server might take silence for an answer.
const PAUSE: Duration = Duration::from_millis(1200);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Scene {
    IdleClient,
    OwnSessions,
    SharedPort,
    AnyBytes,
    LongBody,
    StrangeLines,
    HalfClose,
    CutBody,
    NextHopDown,
    Refusals,
    SilentNextHop,
    Crowd,
    Crlf,
}

/// The routes that scenes use. They leave by different ports.
pub(super) struct Cast {
    pub(super) on: Route,
    pub(super) other: Option<Route>,
    /// The server need not wait for replies on the port of `on`.
    pub(super) is_plain: bool,
}

impl Cast {
    /// On a plain link, nothing tells that a write was lost.
    fn for_a_lost_body(&self) -> Codes {
        if self.is_plain { ANY } else { REFUSED }
    }
}

impl Scene {
    pub(super) const ALL: [(&str, Self); 13] = [
        ("a client that is idle or slow holds up no other", Self::IdleClient),
        ("each connection has its own session", Self::OwnSessions),
        ("two sessions out of one port stay apart", Self::SharedPort),
        ("a body may hold any bytes", Self::AnyBytes),
        ("a body may have megabytes, and no line end", Self::LongBody),
        ("a line of the nodes, or any other, gets one reply", Self::StrangeLines),
        ("a client that has finished sending gets its replies", Self::HalfClose),
        ("a body that is cut off is not delivered", Self::CutBody),
        ("a next hop may be down, and come back", Self::NextHopDown),
        ("what the next hop has not taken is not answered 100", Self::Refusals),
        ("a silent next hop holds up no other", Self::SilentNextHop),
        ("many clients may come at once, and leave nothing open", Self::Crowd),
        ("lines may end in CRLF", Self::Crlf),
    ];

    /// The statement does not ask for it, and no node needs it.
    pub(super) fn is_optional(self) -> bool {
        self == Self::Crlf
    }

    pub(super) fn can_be_played(self, cast: &Cast) -> bool {
        match self {
            Self::SilentNextHop => cast.other.is_some(),
            Self::Refusals => !cast.is_plain,
            _ => true,
        }
    }

    pub(super) async fn play(self, stage: &mut Stage<'_>, cast: &Cast) -> Step {
        let (on, other) = (&cast.on, cast.other.as_ref().unwrap_or(&cast.on));
        match self {
            Self::IdleClient => idle_client(stage, on, other).await,
            Self::OwnSessions => own_sessions(stage, on, other).await,
            Self::SharedPort => shared_port(stage, on).await,
            Self::AnyBytes => {
                let all: Vec<_> = (0..=255).filter(|byte| !b".\\".contains(byte)).collect();
                deliver_each(stage, on, &[&all, b"a\r\n\\.\r\n \t\n\n", "é\u{2028}".as_bytes()])
                    .await
            }
            Self::LongBody => {
                // It is the work of many commands.
                stage.wait *= 2;
                let piece = [&b"0123456789".repeat(100)[..], b"\\."].concat();
                deliver_each(stage, on, &[&piece.repeat(3000)]).await
            }
            Self::StrangeLines => strange_lines(stage, on).await,
            Self::HalfClose => half_close(stage, on).await,
            Self::CutBody => cut_body(stage, on).await,
            Self::NextHopDown => next_hop_down(stage, cast).await,
            Self::Refusals => refusals(stage, cast).await,
            Self::SilentNextHop => silent_next_hop(stage, cast, other).await,
            Self::Crowd => crowd(stage, on).await,
            Self::Crlf => {
                let mut client = stage.client().await?;
                stage.ask(&mut client, format!("TO:{}\r\n", on.0).as_bytes(), ACCEPTED).await?;
                stage.ask(&mut client, b"QUIT\r\n", 200..=200).await.map(drop)
            }
        }
    }
}

async fn deliver_each(stage: &mut Stage<'_>, route: &Route, bodies: &[&[u8]]) -> Step {
    let mut client = stage.session(route).await?;
    for body in bodies {
        stage.deliver(&mut client, route, body).await?;
    }
    stage.ask(&mut client, b"QUIT\n", 200..=200).await.map(drop)
}

async fn idle_client(stage: &mut Stage<'_>, on: &Route, other: &Route) -> Step {
    let mut first = stage.client().await?;
    stage.ask(&mut first, b"HELLO\n", 300..=300).await?;
    deliver_each(stage, other, &[b"one"]).await?;
    stage.to(&mut first, on, ACCEPTED).await?;
    stage.say(&mut first, b"DATA\nhalf").await;
    sleep(SETTLING).await;
    let mut second = stage.client().await?;
    stage.ask(&mut second, b"HELLO\n", 300..=300).await?;
    sleep(PAUSE).await;
    stage.ask(&mut first, b" and half.\n", ACCEPTED).await?;
    stage.arrive(vec![(on, b"half and half")]).await
}

async fn own_sessions(stage: &mut Stage<'_>, on: &Route, other: &Route) -> Step {
    let (mut first, mut second) = (stage.session(on).await?, stage.client().await?);
    stage.ask(&mut second, &message(b"no session"), 302..=302).await?;
    stage.to(&mut second, other, ACCEPTED).await?;
    stage.deliver(&mut first, on, b"first").await?;
    stage.deliver(&mut second, other, b"second").await?;
    stage.note("client 2 leaves");
    drop(second);
    sleep(SETTLING).await;
    let mut third = stage.client().await?;
    stage.ask(&mut third, b"QUIT\n", 302..=302).await?;
    stage.deliver(&mut first, on, b"last").await
}

async fn shared_port(stage: &mut Stage<'_>, on: &Route) -> Step {
    let (mut first, mut second) = (stage.session(on).await?, stage.session(on).await?);
    stage.say(&mut first, b"DATA\nfirst\n").await;
    sleep(SETTLING).await;
    stage.say(&mut second, &message(b"second\n")).await;
    sleep(SETTLING).await;
    stage.ask(&mut first, b"goes on.\n", ACCEPTED).await?;
    stage.reply(&mut second, ACCEPTED).await?;
    stage.arrive(vec![(on, b"first\ngoes on"), (on, b"second\n")]).await?;
    stage.ask(&mut first, b"QUIT\n", 200..=200).await?;
    stage.deliver(&mut second, on, b"last").await
}

async fn strange_lines(stage: &mut Stage<'_>, on: &Route) -> Step {
    // A node that hears 100 to either of these expects more than the statement has.
    for line in ["LINK:NOBODY:1 control 1000\n", "WITH:nonsense\n"] {
        let mut client = stage.client().await?;
        stage.ask(&mut client, line.as_bytes(), REFUSED).await?;
    }
    let mut client = stage.client().await?;
    let code = stage.ask(&mut client, b"VIA:NOBODY\n", ANY).await?;
    if code != 100 && code != 300 {
        let detail = "a node gives up after that reply to VIA".into();
        return Err(stage.fault(Symptom::WrongOutput, detail, ["300", &code.to_string()]));
    }
    stage.to(&mut client, on, ACCEPTED).await?;
    let long = [&[b'x'; 900][..], b"\n"].concat();
    for line in [&b"\n"[..], b"\xc3\x28\x00\n", b"TO:\xc3\x28\n", &long] {
        stage.ask(&mut client, line, 300..=301).await?;
    }
    stage.deliver(&mut client, on, b"still here").await
}

async fn half_close(stage: &mut Stage<'_>, on: &Route) -> Step {
    let mut client = stage.client().await?;
    stage.say(&mut client, format!("TO:{}\nDATA\nall.\nQUIT\n", on.0).as_bytes()).await;
    stage.note("client 1 shuts down its sending side");
    _ = client.stream.shutdown().await;
    for codes in [ACCEPTED, ACCEPTED, 200..=200] {
        stage.reply(&mut client, codes).await?;
    }
    stage.arrive(vec![(on, b"all")]).await
}

async fn cut_body(stage: &mut Stage<'_>, on: &Route) -> Step {
    for is_reset in [false, true] {
        let mut client = stage.session(on).await?;
        stage.say(&mut client, b"DATA\nonly\nhalf").await;
        sleep(SETTLING).await;
        stage.note(if is_reset { "it resets its connection" } else { "it closes its connection" });
        _ = socket2::SockRef::from(client.stream.get_ref())
            .set_linger(is_reset.then_some(Duration::ZERO));
        drop(client);
        stage.nothing_arrives().await?;
        deliver_each(stage, on, &[b"whole"]).await?;
    }
    Ok(())
}

async fn next_hop_down(stage: &mut Stage<'_>, cast: &Cast) -> Step {
    let Cast { on, other, .. } = cast;
    let (mut earlier, mut idle) = (stage.session(on).await?, stage.session(on).await?);
    stage.ask(&mut idle, b"QUIT\n", 200..=200).await?;
    stage.stop(on).await;
    stage.ask(&mut earlier, &message(b"lost"), cast.for_a_lost_body()).await?;
    let mut client = stage.client().await?;
    if let Some(other) = other {
        stage.to(&mut client, other, ACCEPTED).await?;
    }
    // After a 3xx the old session goes on. After any other, a pipelined body must not reach it.
    if !(300..400).contains(&stage.to(&mut client, on, REFUSED).await?) {
        stage.ask(&mut client, &message(b"astray"), REFUSED).await?;
        stage.nothing_arrives().await?;
    }
    stage.recover(on).await?;
    // A connection that was kept for this client is dead.
    stage.to(&mut idle, on, ACCEPTED).await?;
    stage.deliver(&mut idle, on, b"back").await
}

async fn refusals(stage: &mut Stage<'_>, Cast { on, .. }: &Cast) -> Step {
    let usual = Manner::default();
    for (what, manner) in [
        ("answers TO with 301", Manner { to: Answer::With(Code::NoRoute), ..usual }),
        (
            "answers a body with 402",
            Manner { data: Answer::With(Code::ApplicationFailed), ..usual },
        ),
        ("answers a body with 401", Manner { data: Answer::With(Code::Unconfirmed), ..usual }),
        ("answers a body with 403", Manner { data: Answer::With(Code::OverLimit), ..usual }),
        ("hangs up after a body", Manner { data: Answer::HangUp, ..usual }),
    ] {
        stage.note(&format!("the next hop for {} {what}", on.0));
        stage.neighbours.set_manner(on.1, manner);
        let mut client = stage.client().await?;
        stage
            .to(&mut client, on, if manner.to == Answer::Usual { ACCEPTED } else { REFUSED })
            .await?;
        stage.ask(&mut client, &message(b"not taken"), REFUSED).await?;
        stage.next_body(SETTLING).await;
        // Only the sender can know whether a second copy would do harm.
        stage.nothing_arrives().await?;
    }
    stage.recover(on).await
}

async fn silent_next_hop(stage: &mut Stage<'_>, cast: &Cast, other: &Route) -> Step {
    let on = &cast.on;
    let mut waiting = stage.session(on).await?;
    stage.note(&format!("the next hop for {} falls silent", on.0));
    stage.neighbours.set_manner(on.1, Manner { data: Answer::Silence, ..Manner::default() });
    stage.say(&mut waiting, &message(b"waits")).await;
    stage.arrive(vec![(on, b"waits")]).await?;
    deliver_each(stage, other, &[b"passes"]).await?;
    sleep(PAUSE).await;
    stage.stop(on).await;
    stage.reply(&mut waiting, cast.for_a_lost_body()).await?;
    stage.recover(on).await
}

async fn crowd(stage: &mut Stage<'_>, on: &Route) -> Step {
    const CLIENTS: usize = 40;
    let (before, mut clients) = (stage.neighbours.connections(), Vec::new());
    for _ in 0..CLIENTS {
        clients.push(stage.session(on).await?);
    }
    stage.note("they all leave with no QUIT");
    drop(clients);
    // A server may keep some for later sessions.
    let deadline = Instant::now() + stage.wait;
    while stage.neighbours.connections() > before + CLIENTS * 4 / 5 {
        if Instant::now() > deadline {
            let detail = "the connections to the next hop are still open".into();
            return Err(stage.fault(Symptom::WrongOutput, detail, ["", ""]));
        }
        sleep(SETTLING).await;
    }
    deliver_each(stage, on, &[b"after"]).await
}

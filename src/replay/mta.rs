//! The mta format: scenarios of X.400 routing tables, then messages to route by them.

use std::io::{self, Write};

use super::{
    Case, EXAMPLES, Mode, Playback, ReplayError,
    diagram::draw_message,
    mesh::{LiveMesh, Mesh},
    parts::{Items, play_in_parts},
    scenario::{Message, Messages, Scenario},
};
use crate::{
    engine::{Verdict, walk},
    protocol::Reply,
    routing::Destination,
    text::{FileError, Source, Unexpected},
};

/// Every hop is sent the names of all before it, so on sockets a path costs its length squared.
const LONGEST_LIVE_PATH: usize = 1000;

pub(super) async fn play(
    source: &Source,
    mode: Mode,
    playback: &mut Playback<'_>,
) -> Result<(), ReplayError> {
    let (mut messages, mut case) = (Messages::new(source), 0);
    playback.note = note_on_pasted(source);
    while let Some(scenario) = &messages.next_scenario()? {
        case += 1;
        writeln!(playback.transcript, "Scenario # {case}")?;
        playback.diagram.iter_mut().for_each(|diagram| diagram.heading(format!("Scenario {case}")));
        playback.reached(source, case, messages.reader.mark);
        match mode {
            Mode::Sockets => {
                Verdicts { source, playback, case, scenario }.over_sockets(&mut messages).await?
            }
            Mode::Offline => play_in_parts(&mut messages, playback, |part, playback| {
                Verdicts { source, playback, case, scenario }.offline(part)
            })?,
        }

        playback.transcript.push(b'\n');
        playback.reached(source, case, messages.reader.mark);
    }
    Ok(())
}

/// Writes the verdicts of one scenario.
struct Verdicts<'a, 'p> {
    source: &'a Source,
    playback: &'a mut Playback<'p>,
    case: usize,
    scenario: &'a Scenario<'a>,
}

impl Verdicts<'_, '_> {
    fn offline(&mut self, messages: &mut Messages<'_>) -> Result<(), ReplayError> {
        let mut escaped = String::new();
        while let Some(message) = messages.next(self.scenario, &mut escaped)? {
            self.write(&message, &route_offline(&self.scenario.mesh, &message))?;
        }
        Ok(())
    }

    async fn over_sockets(&mut self, messages: &mut Messages<'_>) -> Result<(), ReplayError> {
        let (mut live, mut escaped) = (LiveMesh::start(&self.scenario.mesh).await?, String::new());
        while messages.left() > 0 {
            let count = messages.left().min(live.most_at_once());
            let (mut ahead, mut asked) = (messages.part(0, count), Vec::new());
            while let Some(message) = ahead.next(self.scenario, &mut escaped)? {
                let ask = || (message.start, message.address.to_string());
                asked.push(fits_sockets(&self.scenario.mesh, &message).then(ask));
            }
            for reply in live.trace_all(&asked).await? {
                let message =
                    messages.next(self.scenario, &mut escaped)?.expect("a copy has just read it");
                let reply = reply.unwrap_or_else(|| {
                    self.playback.note.get_or_insert_with(|| {
                        let what = format!("this message passes over {LONGEST_LIVE_PATH} MTAs, so it was routed offline");
                        self.source.note(message.offset, what)
                    });
                    route_offline(&self.scenario.mesh, &message)
                });
                self.write(&message, &reply)?;
            }
        }
        Ok(())
    }

    #[inline]
    fn write(&mut self, message: &Message<'_>, reply: &Reply) -> io::Result<()> {
        let text = &mut self.playback.transcript;
        text.extend_from_slice(itoa::Buffer::new().format(message.number).as_bytes());
        text.extend_from_slice(b" -- ");
        write!(text, "{}", Verdict(reply))?;
        text.push(b'\n');
        if let Some(diagram) = &mut self.playback.diagram {
            draw_message(diagram, &self.scenario.mesh, message, reply);
        }
        self.playback.reached(self.source, self.case, message.offset);
        Ok(())
    }
}

fn route_offline(mesh: &Mesh, message: &Message<'_>) -> Reply {
    walk(mesh, message.start, Some(Destination::X400(message.address)))
}

fn fits_sockets(mesh: &Mesh, message: &Message<'_>) -> bool {
    mesh.0.len() < LONGEST_LIVE_PATH
        || route_offline(mesh, message).path().len() <= LONGEST_LIVE_PATH
}

pub(super) fn read_cases(source: &Source, take: &mut dyn FnMut(Case)) -> Result<(), FileError> {
    let (mut all, mut escaped) = (Messages::new(source), String::new());
    while let Some(scenario) = all.next_scenario()? {
        let mut messages = Vec::new();
        while let Some(Message { number, start, address, .. }) =
            all.next(&scenario, &mut escaped)?
        {
            messages.extend((number <= EXAMPLES).then(|| (start, address.to_string())));
        }
        take(Case::Mta { mtas: scenario.mesh.0, messages });
    }
    Ok(())
}

/// Any byte may stand in a value, so a pasted character changes verdicts and causes no error.
fn note_on_pasted(source: &Source) -> Option<String> {
    let text = Some(source.bytes()).filter(|text| !text.is_ascii())?;
    let (at, found) = Unexpected::all_in(text).next()?;
    Some(source.note(at, format_args!("this line has {found}, which counts as part of a value")))
}

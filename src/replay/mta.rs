//! The mta format: scenarios of X.400 routing tables, then messages to route by them.

use std::{
    borrow::Cow,
    collections::hash_map::Entry,
    fmt::Write as _,
    io::{self, Write},
    str,
};

use foldhash::HashMap;

use super::{
    Case, EXAMPLES, Mode, Playback, ReplayError,
    diagram::draw_message,
    mesh::{LiveMesh, Mesh},
    reader::Reader,
};
use crate::{
    engine::{Verdict, walk},
    protocol::{Name, Port, Reply},
    routing::{Destination, Pattern, RouteSource, Table, X400Address, X400Pattern},
    text::{FileError, Pasted, Source, quoted},
};

/// Keeps a `VIA` through every MTA, and an escaped address, within a line.
const LONGEST_FIELD: usize = 255;

/// Every hop is sent the names of all before it, so on sockets a path costs its length squared.
const LONGEST_LIVE_PATH: usize = 1000;

pub(super) async fn play(
    source: &Source,
    mode: Mode,
    playback: &mut Playback<'_>,
) -> Result<(), ReplayError> {
    let (mut reader, mut number) = (Reader::new(source), 0);
    playback.note = note_on_pasted(source);
    while !reader.is_at_end() {
        let (mesh, mut messages) = read_scenario(source, &mut reader)?;
        number += 1;
        writeln!(playback.transcript, "Scenario # {number}")?;
        playback
            .diagram
            .iter_mut()
            .for_each(|diagram| diagram.heading(format!("Scenario {number}")));
        playback.reached(source, number, messages.reader.mark);
        let drawn = playback.diagram.is_some().then(|| mesh.clone());
        let mut tracer = Tracer::start(mesh, mode).await?;
        while let Some((start, values)) = messages.next()? {
            let address = X400Address(values.each_ref().map(|value| &**value));
            let (reply, used) = tracer.trace(start, address).await?;
            if used != mode {
                playback.note.get_or_insert_with(|| {
                    let what = format!("this message passes over {LONGEST_LIVE_PATH} MTAs, so it was routed offline");
                    source.note(messages.reader.mark, what)
                });
            }
            writeln!(playback.transcript, "{} -- {}", messages.taken, Verdict(&reply))?;
            if let Some((diagram, mesh)) = playback.diagram.as_mut().zip(drawn.as_ref()) {
                draw_message(diagram, mesh, (messages.taken, start, address), &reply);
            }
            playback.reached(source, number, messages.reader.mark);
        }
        playback.transcript.push(b'\n');
        playback.reached(source, number, messages.reader.mark);
    }
    Ok(())
}

pub(super) fn read_cases(source: &Source, take: &mut dyn FnMut(Case)) -> Result<(), FileError> {
    let mut reader = Reader::new(source);
    while !reader.is_at_end() {
        let ((Mesh(mtas), mut all), mut messages) =
            (read_scenario(source, &mut reader)?, Vec::new());
        while let Some((start, values)) = all.next()? {
            let address =
                || (start, X400Address(values.each_ref().map(|value| &**value)).to_string());
            messages.extend((all.taken <= EXAMPLES).then(address));
        }
        take(Case::Mta { mtas, messages });
    }
    Ok(())
}

/// Any byte may stand in a value, so a pasted character changes verdicts and causes no error.
fn note_on_pasted(source: &Source) -> Option<String> {
    let text = Some(source.bytes()).filter(|text| !text.is_ascii())?;
    let (at, pasted) = Pasted::all_in(text).next()?;
    Some(source.note(at, format_args!("this line has {pasted}, which counts as part of a value")))
}

enum Tracer {
    Offline(Mesh),
    /// With a copy of the tables, if a path through them could be too long for sockets.
    Live(LiveMesh, Option<Mesh>),
}

impl Tracer {
    async fn start(mesh: Mesh, mode: Mode) -> io::Result<Self> {
        if mode == Mode::Offline {
            return Ok(Self::Offline(mesh));
        }
        let copy = (mesh.0.len() >= LONGEST_LIVE_PATH).then(|| mesh.clone());
        Ok(Self::Live(LiveMesh::start(mesh).await?, copy))
    }

    /// The reply, and how it was found.
    async fn trace(&mut self, start: usize, to: X400Address<'_>) -> io::Result<(Reply, Mode)> {
        let offline = |mesh: &Mesh| walk(mesh, start, Some(Destination::X400(to)));
        match self {
            Self::Offline(mesh) => Ok((offline(mesh), Mode::Offline)),
            Self::Live(live, copy) => match copy.as_ref().map(offline) {
                Some(reply) if reply.path().len() > LONGEST_LIVE_PATH => Ok((reply, Mode::Offline)),
                _ => Ok((live.trace(start, to).await?, Mode::Sockets)),
            },
        }
    }
}

/// Whether the file starts with the tables of a scenario.
pub(super) fn starts(source: &Source) -> bool {
    read_scenario(source, &mut Reader::new(source)).is_ok()
}

fn read_scenario<'r, 'a>(
    source: &Source,
    reader: &'r mut Reader<'a>,
) -> Result<(Mesh, Messages<'r, 'a>), FileError> {
    let (mesh, positions) = read_tables(source, reader)?;
    let count = reader.count("the number of messages")?;
    Ok((mesh, Messages { reader, positions, count, taken: 0 }))
}

type Positions<'a> = HashMap<&'a [u8], usize>;

fn read_tables<'a>(
    source: &Source,
    reader: &mut Reader<'a>,
) -> Result<(Mesh, Positions<'a>), FileError> {
    let (mut mtas, mut positions) = (Vec::new(), Positions::default());
    let count = reader.count("the number of MTAs")?;
    for number in 1..=count {
        let [field, entries] =
            reader.record(format_args!("MTA {number} of {count} (NAME ENTRIES)"))?;
        let name = Name::parse_alphanumeric(field)
            .filter(|_| field.len() <= LONGEST_FIELD)
            .ok_or_else(|| {
                reader.error(format_args!(
                    "{} is no MTA name: a name is up to {LONGEST_FIELD} letters and digits",
                    quoted(field)
                ))
            })?;
        match positions.entry(field) {
            Entry::Occupied(_) => {
                return Err(reader.error(format_args!("the MTA {name} is described twice")));
            }
            Entry::Vacant(_) if Port::new(number).is_none() => {
                return Err(
                    reader.error(format_args!("a scenario may have at most {} MTAs", Port::MAX))
                );
            }
            Entry::Vacant(free) => _ = free.insert(mtas.len()),
        }
        let (entries, mut rows) = (reader.number(entries, "the number of entries")?, Vec::new());
        for entry in 1..=entries {
            let [next, fields @ ..] = reader.record::<5>(format_args!(
                "entry {entry} of {entries} for {name} (MTA C ADMD PRMD O)"
            ))?;
            let values = values(reader, fields)?;
            rows.push((
                next,
                X400Pattern::new(X400Address(values.each_ref().map(|value| &**value))),
                reader.mark,
            ));
        }
        mtas.push((name, rows));
    }

    let mut mesh = Mesh(Vec::new());
    for (own, (name, rows)) in mtas.into_iter().enumerate() {
        let mut table = Table::default();
        for (next, pattern, offset) in rows {
            let next = *positions.get(next).ok_or_else(|| source.error(offset, unknown(next)))?;
            let port = if next == own { Port::LOCAL } else { Mesh::port_to(next) };
            table.push(Pattern::X400(pattern), port, RouteSource::Written(offset));
        }
        mesh.0.push((name, table));
    }
    Ok((mesh, positions))
}

fn unknown(name: &[u8]) -> String {
    format!("there is no MTA {} in this scenario", quoted(name))
}

struct Messages<'r, 'a> {
    reader: &'r mut Reader<'a>,
    positions: Positions<'a>,
    count: usize,
    taken: usize,
}

type Values<'a> = [Cow<'a, str>; 4];

impl<'a> Messages<'_, 'a> {
    /// The MTA where the next message starts, and its address.
    fn next(&mut self) -> Result<Option<(usize, Values<'a>)>, FileError> {
        let Self { reader, positions, count, taken } = self;
        if taken == count {
            return Ok(None);
        }
        *taken += 1;
        let [start, fields @ ..] =
            reader.record::<5>(format_args!("message {taken} of {count} (MTA C ADMD PRMD O)"))?;
        let start = *positions.get(start).ok_or_else(|| reader.error(unknown(start)))?;
        Ok(Some((start, values(reader, fields)?)))
    }
}

fn values<'a>(reader: &Reader<'_>, fields: [&'a [u8]; 4]) -> Result<Values<'a>, FileError> {
    match fields.iter().find(|field| field.len() > LONGEST_FIELD) {
        Some(long) => {
            Err(reader.error(format_args!("{} is longer than {LONGEST_FIELD} bytes", quoted(long))))
        }
        None => Ok(fields.map(fit_for_address)),
    }
}

/// A field may hold bytes that would split an address. Distinct fields stay distinct.
fn fit_for_address(field: &[u8]) -> Cow<'_, str> {
    let is_fit = |byte: &u8| byte.is_ascii_alphanumeric() || *byte == b'*';
    match str::from_utf8(field) {
        Ok(text) if field.iter().all(is_fit) => text.into(),
        _ => field
            .iter()
            .fold(String::new(), |mut text, byte| {
                match is_fit(byte) {
                    true => text.push(char::from(*byte)),
                    false => write!(text, "%{byte:02X}").expect("writing to a String cannot fail"),
                }
                text
            })
            .into(),
    }
}

//! The outernet format: a routing table, then protocol bytes under `#port` headers.

use std::{collections::BTreeSet, io};

use bytesize::ByteSize;

use super::{
    Case, Mode, Playback, ReplayError,
    diagram::{begin_case, draw_onward, draw_reply, draw_request},
    driver::{Observer, Offline, Request, Script, Transcriber},
    harness::Harness,
    loopback::LONGEST_LINE,
    reader::Reader,
};
use crate::{
    protocol::{Code, Codec, Command, Frame, Name, Port},
    routing::{Destination, Pattern, RouteSource, Table},
    text::{FileError, Source, Unexpected, quoted},
};

pub(super) async fn play(
    source: &Source,
    mode: Mode,
    playback: &mut Playback<'_>,
) -> Result<(), ReplayError> {
    let (mut script, mut case) = (Commands::new(source), 0);
    while let Some(table) = script.next_case()? {
        case += 1;
        playback.diagram.iter_mut().for_each(|diagram| begin_case(diagram, case));

        let mut output = Output { source, playback, case, shown: None };
        match mode {
            Mode::Sockets => Harness::start(table).await?.play(&mut script, &mut output).await?,
            Mode::Offline => Offline::new(&table).play(&mut script, &mut output)?,
        }
        playback.transcript.extend_from_slice(b"#-1\n");
        playback.reached(source, case, script.reader.mark);
    }
    Ok(())
}

pub(super) fn read_cases(source: &Source, take: &mut dyn FnMut(Case)) -> Result<(), FileError> {
    let mut script = Commands::new(source);
    while let Some(table) = script.next_case()? {
        let (mut inputs, mut last) = (BTreeSet::new(), None);
        while let Some((Request { port, .. }, _)) = script.next()? {
            inputs.extend(Some(port).filter(|_| last.replace(port) != Some(port)));
        }
        take(Case::Outernet { table, inputs: inputs.into_iter().collect() });
    }
    Ok(())
}

/// Whether a line ends in a blank, is empty, or has more than ASCII.
#[inline]
fn may_need_note(Request { command, wire, .. }: &Request<'_>) -> bool {
    !matches!(command, Command::Data | Command::Quit)
        && (matches!(wire, [b'\n'] | [.., b' ' | b'\t', b'\n']) || !wire.is_ascii())
}

/// For a command that looks right and is not.
#[cold]
fn note_on_command(source: &Source, offset: usize, wire: &[u8]) -> Option<String> {
    let what = match wire {
        _ if wire.trim_ascii().is_empty() => "is blank".into(),
        [.., b' ' | b'\t', b'\n'] => "ends in a blank".into(),
        _ => format!("has {}", Unexpected::all_in(wire).next()?.1),
    };
    Some(
        source.note(
            offset,
            format_args!("this line {what}; inside a case it goes to the node as it is"),
        ),
    )
}

fn read_table(reader: &mut Reader<'_>, routes: usize) -> Result<Table, FileError> {
    let (mut table, count_at, source) = (Table::default(), reader.mark, reader.source);
    for found in 0..routes {
        if !reader.is_at_end() && reader.rest.starts_with(b"#") {
            let header = source.line_of(reader.offset());
            let cause = format!(
                "this promises {routes} routes, but only {found} come before the header on line {header}"
            );
            return Err(source.error(count_at, cause));
        }
        let [name, port] =
            reader.record(format_args!("route {} of {routes} (NAME PORT)", found + 1))?;
        let name = Name::parse_alphanumeric(name).ok_or_else(|| {
            reader.error(format_args!("{} is no name: a name is letters and digits", quoted(name)))
        })?;
        let port = Port::parse(port).ok_or_else(|| {
            reader.error(format_args!(
                "{} is no port: ports run from 0 to {}",
                quoted(port),
                Port::MAX
            ))
        })?;
        if let Some((_, RouteSource::Written(first))) =
            table.lookup(Destination::Name(name.as_str()))
        {
            let (name, first) = (quoted(name.as_str()), source.line_of(first));
            return Err(reader.error(format_args!(
                "{name} is in the table twice; the first is on line {first}"
            )));
        }
        table.push(Pattern::Name(name), port, RouteSource::Written(reader.mark));
    }
    Ok(table)
}

/// Reads a file case by case. As a script, it is the current case from its first header to `#-1`.
#[derive(Clone, Copy)]
struct Commands<'a> {
    reader: Reader<'a>,
    port: Option<Port>,
}

impl<'a> Commands<'a> {
    fn new(source: &'a Source) -> Self {
        Self { reader: Reader::new(source), port: None }
    }

    /// Gives the next case's table. All the commands before it must have been taken.
    fn next_case(&mut self) -> Result<Option<Table>, FileError> {
        let reader = &mut self.reader;
        let routes = if reader.is_at_end() { 0 } else { reader.count("the number of routes")? };
        let table = (routes > 0).then(|| read_table(reader, routes)).transpose()?;
        self.port = None;
        match reader.is_at_end() || table.is_some() {
            true => Ok(table),
            false => Err(reader.error("0 ends the file, but more text follows it")),
        }
    }
}

impl Script for Commands<'_> {
    #[inline(always)]
    fn next(&mut self) -> Result<Option<(Request<'_>, usize)>, FileError> {
        let reader = &mut self.reader;
        while reader.rest.starts_with(b"#") {
            let header = reader.line().trim_ascii_end();
            if header == b"#-1" {
                return Ok(None);
            }
            let port = Port::parse(&header[1..]).filter(|port| !port.is_local());
            self.port = Some(port.ok_or_else(|| {
                reader.error(format_args!(
                    "{} is no header: write #1 to #{}, or #-1",
                    quoted(header),
                    Port::MAX
                ))
            })?);
        }
        reader.mark = reader.offset();
        let (start, mut codec) = (reader.rest, Codec::new(LONGEST_LINE));
        let command = match codec.next(&mut reader.rest) {
            Some(Frame::Command(Command::TooLong(_))) => {
                return Err(reader.error(format_args!(
                    "this line is over the limit of {}",
                    ByteSize(LONGEST_LINE as u64)
                )));
            }
            Some(Frame::Command(command)) => command,
            _ => return Err(reader.ends_early("the #-1 that ends the case")),
        };
        let port = self.port.ok_or_else(|| {
            reader.error(
                "expected a header such as #1 after the table; is the number of routes too small?",
            )
        })?;
        let body = match (command == Command::Data).then(|| codec.next(&mut reader.rest)) {
            None => &[],
            Some(Some(Frame::Body { chunk, last: true })) => chunk,
            Some(_) => {
                return Err(
                    reader.error("this body never ends: no line after it ends in an unescaped dot")
                );
            }
        };
        let wire = &start[..start.len() - reader.rest.len()];
        Ok(Some((Request { port, command, body, wire }, reader.mark)))
    }
}

/// Writes a header wherever the output port changes.
struct Output<'a, 'p> {
    source: &'a Source,
    playback: &'a mut Playback<'p>,
    case: usize,
    shown: Option<Port>,
}

impl Output<'_, '_> {
    #[inline(always)]
    fn under(&mut self, port: Port) -> &mut Vec<u8> {
        let text = &mut self.playback.transcript;
        if self.shown.replace(port) != Some(port) {
            let digit = |place: u16| b'0' + (port.number() / place % 10) as u8;
            // Copies of a fixed length need no call.
            match port.number() {
                0..10 => text.extend_from_slice(&[b'#', digit(1), b'\n']),
                10..100 => text.extend_from_slice(&[b'#', digit(10), digit(1), b'\n']),
                number => {
                    text.push(b'#');
                    text.extend(itoa::Buffer::new().format(number).bytes().chain([b'\n']));
                }
            }
        }
        text
    }
}

impl Observer for Output<'_, '_> {
    #[inline(always)]
    fn sent_on(&mut self, port: Port, command: &[u8]) {
        self.playback.diagram.iter_mut().for_each(|diagram| draw_onward(diagram, port, command));
        self.under(port).extend_from_slice(command);
    }

    #[inline(always)]
    fn replied(&mut self, port: Port, code: Code) {
        self.playback.diagram.iter_mut().for_each(|diagram| draw_reply(diagram, port, code));
        self.under(port).extend_from_slice(&code.line());
    }
}

impl Transcriber for Output<'_, '_> {
    #[inline(always)]
    fn asked(&mut self, request: &Request<'_>, offset: usize) {
        if self.playback.note.is_none() && may_need_note(request) {
            self.playback.note = note_on_command(self.source, offset, request.wire);
        }
        self.playback.diagram.iter_mut().for_each(|diagram| draw_request(diagram, *request));
    }

    #[inline(always)]
    fn answered(&mut self, _: &Request<'_>, offset: usize) -> io::Result<()> {
        self.playback.reached(self.source, self.case, offset);
        Ok(())
    }
}

//! The outernet format: a routing table, then protocol bytes under `#port` headers.

use std::collections::BTreeSet;

use bytesize::ByteSize;

use super::{
    Case, Playback, ReplayError,
    diagram::{Drawn, begin_case},
    driver::{Driver, Observer, Request},
    loopback::LONGEST_LINE,
    reader::Reader,
    write_numbers,
};
use crate::{
    protocol::{Codec, Command, Frame, Name, Port, Reply},
    routing::{Destination, Pattern, RouteSource, Table},
    text::{FileError, Pasted, Source, quoted},
};

pub(super) async fn play<S: Driver>(
    source: &Source,
    playback: &mut Playback<'_>,
) -> Result<(), ReplayError> {
    let (mut reader, mut number) = (Reader::new(source), 0);
    while let Some(table) = next_table(source, &mut reader)? {
        number += 1;
        let (mut driver, mut shown) = (S::start(table).await?, None);
        playback.diagram.iter_mut().for_each(|diagram| begin_case(diagram, number));
        let mut script = Script { reader: &mut reader, port: None };
        while let Some(request) = script.next()? {
            if playback.note.is_none() {
                playback.note = note_on_command(source, script.reader.mark, &request);
            }
            let observer = Transcriber { text: &mut playback.transcript, shown: &mut shown };
            let mut observer = Drawn { observer, diagram: playback.diagram.as_mut() };
            observer.asked(&request);
            driver.ask(request, &mut observer).await?;
            playback.reached(source, number, script.reader.mark);
        }
        driver.finish().await?;
        playback.transcript.extend_from_slice(b"#-1\n");
        playback.reached(source, number, reader.mark);
    }
    Ok(())
}

pub(super) fn read_cases(source: &Source, take: &mut dyn FnMut(Case)) -> Result<(), FileError> {
    let mut reader = Reader::new(source);
    while let Some(table) = next_table(source, &mut reader)? {
        let (mut script, mut inputs) =
            (Script { reader: &mut reader, port: None }, BTreeSet::new());
        while let Some(request) = script.next()? {
            inputs.insert(request.port);
        }
        take(Case::Outernet { table, inputs: inputs.into_iter().collect() });
    }
    Ok(())
}

/// The table of the next case, with `reader` at its first header.
fn next_table(source: &Source, reader: &mut Reader<'_>) -> Result<Option<Table>, FileError> {
    let routes = if reader.is_at_end() { 0 } else { reader.count("the number of routes")? };
    let table = (routes > 0).then(|| read_table(source, reader, routes)).transpose()?;
    match reader.is_at_end() || table.is_some() {
        true => Ok(table),
        false => Err(reader.error("0 ends the file, but more text follows it")),
    }
}

/// For a command that looks right and is not.
fn note_on_command(
    source: &Source,
    offset: usize,
    Request { command, wire, .. }: &Request<'_>,
) -> Option<String> {
    let what = match wire {
        _ if *command == Command::Data => return None,
        [b'\n'] | [.., b' ' | b'\t', b'\n'] if wire.trim_ascii().is_empty() => "is blank".into(),
        [.., b' ' | b'\t', b'\n'] => "ends in a blank".into(),
        _ if wire.is_ascii() => return None,
        _ => format!("has {}", Pasted::all_in(wire).next()?.1),
    };
    Some(
        source.note(
            offset,
            format_args!("this line {what}; inside a case it goes to the node as it is"),
        ),
    )
}

fn read_table(source: &Source, reader: &mut Reader<'_>, routes: usize) -> Result<Table, FileError> {
    let (mut table, count_at) = (Table::default(), reader.mark);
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

/// The part of a case from its first header to `#-1`.
struct Script<'r, 'a> {
    reader: &'r mut Reader<'a>,
    port: Option<Port>,
}

impl<'a> Script<'_, 'a> {
    /// The next command; `None` at `#-1`.
    fn next(&mut self) -> Result<Option<Request<'a>>, FileError> {
        let reader = &mut *self.reader;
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
        Ok(Some(Request { port, command, body, wire: &start[..start.len() - reader.rest.len()] }))
    }
}

/// Writes a header wherever the output port changes.
struct Transcriber<'a> {
    text: &'a mut Vec<u8>,
    shown: &'a mut Option<Port>,
}

impl Transcriber<'_> {
    #[inline]
    fn under(&mut self, port: Port) -> &mut Vec<u8> {
        let text = &mut *self.text;
        if self.shown.replace(port) != Some(port) {
            text.push(b'#');
            write_numbers(text, &[port.number()], b' ');
        }
        text
    }
}

impl Observer for Transcriber<'_> {
    fn sent_on(&mut self, port: Port, command: &[u8]) {
        self.under(port).extend_from_slice(command);
    }

    fn replied(&mut self, port: Port, reply: &Reply) {
        self.under(port).extend_from_slice(&reply.code.line());
    }
}

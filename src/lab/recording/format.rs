//! A recording's file: a header, and then one JSON object on each line.

use std::{collections::HashMap, fmt::Write, mem, time::SystemTime};

use serde::{Deserialize, Serialize};

use crate::{
    network::LinkFault,
    protocol::{Name, Port},
    telemetry::{BODY_LIMIT, Body, Happening, Record},
    text::{FileError, Source, harmless_json, printable},
};

const FORMAT: &str = "outernet recording";
const VERSION: u64 = 1;

#[derive(Serialize, Deserialize)]
struct Header {
    format: String,
    version: u64,
    #[serde(default)]
    body_limit: usize,
    /// Those that the process ran at its start.
    #[serde(default)]
    nodes: Vec<String>,
}

/// Any line after the header. A later version may add fields.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Line {
    time: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    node: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    port: Option<u16>,
    #[serde(skip_serializing_if = "Option::is_none")]
    connection: Option<u64>,
    #[serde(skip_serializing_if = "is_false")]
    forwarder: bool,
    #[serde(skip_serializing_if = "is_false")]
    outgoing: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    command: Option<Text>,
    #[serde(skip_serializing_if = "is_false")]
    too_long: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    size: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    body: Option<Text>,
    /// The body is only the start of `size` bytes.
    #[serde(skip_serializing_if = "is_false")]
    truncated: bool,
    #[serde(skip_serializing_if = "is_false")]
    unfinished: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    reply: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    path: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    event: Option<Event>,
    #[serde(skip_serializing_if = "Option::is_none")]
    left_out: Option<u64>,
    /// Before and after.
    #[serde(skip_serializing_if = "Option::is_none")]
    faults: Option<Box<[Option<LinkFault>; 2]>>,
}

fn is_false(flag: &bool) -> bool {
    !flag
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Event {
    Receiver,
    RestLeftOut,
    Closed,
    Reload,
    /// Of the whole recording.
    End,
}

/// Any bytes: a string if they are UTF-8.
#[derive(Serialize, Deserialize)]
#[serde(untagged, expecting = "expected a string, or {\"hex\": \"...\"}")]
enum Text {
    Plain(String),
    Binary { hex: String },
}

impl From<Vec<u8>> for Text {
    fn from(bytes: Vec<u8>) -> Self {
        String::from_utf8(bytes).map(Self::Plain).unwrap_or_else(|error| {
            let mut hex = String::new();
            error
                .as_bytes()
                .iter()
                .for_each(|byte| write!(hex, "{byte:02x}").expect("a String has room"));
            Self::Binary { hex }
        })
    }
}

impl Text {
    fn into_bytes(self) -> Result<Vec<u8>, String> {
        let digit = |byte: &u8| char::from(*byte).to_digit(16);
        let byte = |pair: &[u8]| Some((digit(&pair[0])? * 16 + digit(pair.get(1)?)?) as u8);
        match self {
            Self::Plain(text) => Ok(text.into()),
            Self::Binary { hex } => hex
                .as_bytes()
                .chunks(2)
                .map(byte)
                .collect::<Option<_>>()
                .ok_or("`hex` needs pairs of hexadecimal digits".into()),
        }
    }
}

/// What a [`Writer`](super::Writer) writes after the header.
pub(super) enum Entry {
    Record(Record),
    /// So many records came faster than they could be written.
    LeftOut(u64),
    End,
}

fn json(line: &impl Serialize) -> String {
    harmless_json(&serde_json::to_string(line).expect("every field has a JSON form")) + "\n"
}

pub(super) fn header(nodes: Vec<String>) -> String {
    json(&Header { format: FORMAT.into(), version: VERSION, body_limit: BODY_LIMIT, nodes })
}

impl Entry {
    pub(super) fn time(&self) -> String {
        let time = if let Self::Record(record) = self { record.time } else { SystemTime::now() };
        humantime::format_rfc3339_micros(time.max(SystemTime::UNIX_EPOCH)).to_string()
    }

    pub(super) fn into_json(self) -> String {
        let mut line = Line { time: self.time(), ..Line::default() };
        let Record { node, port, connection, is_forwarder, is_outgoing, what, .. } = match self {
            Self::Record(record) => record,
            Self::LeftOut(count) => return json(&Line { left_out: Some(count), ..line }),
            Self::End => return json(&Line { event: Some(Event::End), ..line }),
        };
        (line.node, line.port, line.connection) =
            (Some(node.to_string()), Some(port.number()), Some(connection));
        (line.forwarder, line.outgoing) = (is_forwarder, is_outgoing);
        match what {
            Happening::Command { line: command, is_too_long, body } => {
                (line.command, line.too_long) = (Some(command.into()), is_too_long);
                if let Some(Body { start, size, is_finished }) = body {
                    (line.truncated, line.unfinished) = (size > start.len() as u64, !is_finished);
                    (line.size, line.body) = (Some(size), Some(start.into()));
                }
            }
            Happening::Reply { line: reply, path } => (line.reply, line.path) = (Some(reply), path),
            Happening::Receiver => line.event = Some(Event::Receiver),
            Happening::Raw => line.event = Some(Event::RestLeftOut),
            Happening::Closed => line.event = Some(Event::Closed),
            Happening::Fault(change) => {
                (line.event, line.faults) = (Some(Event::Reload), Some(change))
            }
        }
        json(&line)
    }

    fn parse(text: &[u8]) -> Result<Self, String> {
        let line: Line = from_json(text)?;
        let what = match (line.command, line.reply, line.event, line.left_out) {
            (None, None, None, Some(count)) => return Ok(Self::LeftOut(count)),
            (None, None, Some(Event::End), None) => return Ok(Self::End),
            (None, None, Some(Event::Receiver), None) => Happening::Receiver,
            (None, None, Some(Event::RestLeftOut), None) => Happening::Raw,
            (None, None, Some(Event::Closed), None) => Happening::Closed,
            (None, None, Some(Event::Reload), None) => {
                Happening::Fault(line.faults.ok_or("a reload needs `faults`")?)
            }
            (None, Some(reply), None, None)
                if line.outgoing
                    || reply.bytes().take(3).filter(u8::is_ascii_digit).count() == 3 =>
            {
                Happening::Reply { line: reply, path: line.path }
            }
            (None, Some(_), None, None) => return Err("a `reply` starts with three digits".into()),
            (Some(command), None, None, None) => {
                let (command, start) =
                    (command.into_bytes()?, line.body.map(Text::into_bytes).transpose()?);
                if command.contains(&b'\n') || (command == b"DATA" && start.is_none()) {
                    return Err("a `command` is one line, and DATA needs a `body`".into());
                }
                let body = start.map(|start| Body {
                    size: line.size.unwrap_or(0).max(start.len() as u64),
                    start,
                    is_finished: !line.unfinished,
                });
                Happening::Command { line: command, is_too_long: line.too_long, body }
            }
            _ => {
                return Err(
                    "a line needs exactly one of `command`, `reply`, `event` and `left_out`".into(),
                );
            }
        };
        Ok(Self::Record(Record {
            time: humantime::parse_rfc3339(&line.time)
                .map_err(|_| "`time` needs a time in UTC, as RFC 3339 writes it")?,
            node: line
                .node
                .and_then(|node| Name::parse(node.as_bytes()))
                .ok_or("`node` needs a node's name")?,
            port: line.port.and_then(Port::new).ok_or("`port` needs a number from 0 to 32767")?,
            connection: line.connection.ok_or("`connection` needs a number")?,
            is_forwarder: line.forwarder,
            is_outgoing: line.outgoing,
            what,
        }))
    }
}

/// The error names the column, and leaves the line to the caller.
fn from_json<T: for<'de> Deserialize<'de>>(text: &[u8]) -> Result<T, String> {
    serde_json::from_slice(text).map_err(|error| match error.is_eof() {
        true => "this line is cut off, as when its process was killed; remove it to play the rest"
            .into(),
        false => printable(error.to_string().replace(" at line 1 ", ", at ").as_bytes(), 300),
    })
}

/// A file whose every line is sound.
pub(crate) struct Recording {
    pub(super) source: Source,
    pub(super) nodes: Vec<String>,
    /// Its process has stopped in order.
    pub(super) has_end: bool,
}

impl Recording {
    pub(crate) fn read(source: Source) -> Result<Self, FileError> {
        let (offset, first) = lines(&source).next().unwrap_or_default();
        let nodes = match from_json::<Header>(first) {
            Ok(Header { format, version: VERSION, nodes, .. }) if format == FORMAT => Ok(nodes),
            Ok(Header { format, version, .. }) if format == FORMAT => Err(format!(
                "this recording has format version {version}, and this outernet reads version {VERSION}"
            )),
            _ => Err("this is not the first line of a recording; `outernet up --record` makes one"
                .into()),
        };
        let (nodes, mut has_end) = (nodes.map_err(|cause| source.error(offset, cause))?, false);
        let mut unanswered = HashMap::<_, i64>::new();
        for (offset, line) in lines(&source).skip(1) {
            match Entry::parse(line).map_err(|cause| source.error(offset, cause))? {
                Entry::Record(Record { is_outgoing: true, .. }) => {}
                Entry::Record(Record { node, connection, what: Happening::Closed, .. }) => {
                    unanswered.remove(&(node, connection));
                }
                Entry::Record(Record { node, connection, what, .. }) => {
                    let count = unanswered.entry((node, connection)).or_default();
                    *count += i64::from(matches!(what, Happening::Command { .. }))
                        - i64::from(matches!(what, Happening::Reply { .. }));
                    // One refusal can come before the end of its body, and so before its command's line.
                    if *count < -1 {
                        return Err(source.error(offset, "this reply has no command before it"));
                    }
                }
                Entry::End => has_end = true,
                Entry::LeftOut(count) => {
                    return Err(source.error(
                        offset,
                        format_args!(
                            "{count} records were left out here, so what follows cannot be played"
                        ),
                    ));
                }
            }
        }
        Ok(Self { source, nodes, has_end })
    }

    pub(crate) fn name(&self) -> &str {
        self.source.name()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.records().next().is_none()
    }

    /// Those that a replay plays, each with the offset of its line.
    pub(super) fn records(&self) -> impl Iterator<Item = (usize, Record)> {
        lines(&self.source).skip(1).filter_map(|(offset, line)| match Entry::parse(line) {
            Ok(Entry::Record(record)) if !record.is_outgoing => Some((offset, record)),
            _ => None,
        })
    }
}

/// Those that are not blank, each with its offset.
fn lines(source: &Source) -> impl Iterator<Item = (usize, &[u8])> {
    let with_offset =
        |offset: &mut usize, line| Some((mem::replace(offset, *offset + <[u8]>::len(line)), line));
    let all = source.bytes().split_inclusive(|&byte| byte == b'\n').scan(0, with_offset);
    all.map(|(offset, line)| (offset, line.trim_ascii())).filter(|(_, line)| !line.is_empty())
}

//! Reading the scenarios of the mta format.

use std::collections::hash_map::Entry;

use foldhash::HashMap;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};

use super::{mesh::Mesh, parts::Items, reader::Reader};
use crate::{
    protocol::{Name, Port},
    routing::{Pattern, RouteSource, Table, X400Address, X400Pattern},
    text::{FileError, Source, quoted},
};

/// Keeps a `VIA` through every MTA, and an escaped address, within a line.
const LONGEST_FIELD: usize = 255;

/// Whether the file starts with the tables of a scenario.
pub(super) fn starts(source: &Source) -> bool {
    matches!(Messages::new(source).next_scenario(), Ok(Some(_)))
}

/// The MTAs that a scenario's messages pass.
pub(super) struct Scenario<'a> {
    pub(super) mesh: Mesh,
    /// Of each MTA in the mesh, by its name.
    positions: HashMap<&'a [u8], usize>,
}

fn read_tables<'a>(reader: &mut Reader<'a>) -> Result<Scenario<'a>, FileError> {
    let (mut mtas, mut positions, mut escaped) = (Vec::new(), HashMap::default(), String::new());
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
            rows.push((
                next,
                X400Pattern::new(address(reader, fields, &mut escaped)?),
                reader.mark,
            ));
        }
        mtas.push((name, rows));
    }

    let mut mesh = Mesh(Vec::new());
    for (own, (name, rows)) in mtas.into_iter().enumerate() {
        let mut table = Table::default();
        for (next, pattern, offset) in rows {
            let next =
                *positions.get(next).ok_or_else(|| reader.source.error(offset, unknown(next)))?;
            let port = if next == own { Port::LOCAL } else { Mesh::port_to(next) };
            table.push(Pattern::X400(pattern), port, RouteSource::Written(offset));
        }
        mesh.0.push((name, table));
    }
    Ok(Scenario { mesh, positions })
}

fn unknown(name: &[u8]) -> String {
    format!("there is no MTA {} in this scenario", quoted(name))
}

pub(super) struct Message<'a> {
    /// Counted from 1.
    pub(super) number: usize,
    pub(super) offset: usize,
    /// Its first MTA.
    pub(super) start: usize,
    pub(super) address: X400Address<'a>,
}

/// Reads a file scenario by scenario, and gives the messages of the current one.
#[derive(Clone, Copy)]
pub(super) struct Messages<'a> {
    pub(super) reader: Reader<'a>,
    count: usize,
    taken: usize,
    /// The number of the last one to take.
    last: usize,
}

impl<'a> Messages<'a> {
    pub(super) fn new(source: &'a Source) -> Self {
        Self { reader: Reader::new(source), count: 0, taken: 0, last: 0 }
    }

    /// All the messages before it must have been taken.
    pub(super) fn next_scenario(&mut self) -> Result<Option<Scenario<'a>>, FileError> {
        if self.reader.is_at_end() {
            return Ok(None);
        }
        let scenario = read_tables(&mut self.reader)?;
        let count = self.reader.count("the number of messages")?;
        *self = Self { reader: self.reader, count, taken: 0, last: count };
        Ok(Some(scenario))
    }

    /// `escaped` holds the values of an address that cannot stand as it is.
    #[inline(always)]
    pub(super) fn next<'v>(
        &mut self,
        Scenario { positions, .. }: &Scenario<'_>,
        escaped: &'v mut String,
    ) -> Result<Option<Message<'v>>, FileError>
    where
        'a: 'v,
    {
        let Self { reader, count, taken, last } = self;
        if taken == last {
            return Ok(None);
        }
        *taken += 1;
        let [start, fields @ ..] =
            reader.record::<5>(format_args!("message {taken} of {count} (MTA C ADMD PRMD O)"))?;
        let start = *positions.get(start).ok_or_else(|| reader.error(unknown(start)))?;
        let address = address(reader, fields, escaped)?;
        Ok(Some(Message { number: *taken, offset: reader.mark, start, address }))
    }
}

impl Items for Messages<'_> {
    fn left(&self) -> usize {
        self.last - self.taken
    }

    fn part(mut self, skipped: usize, count: usize) -> Self {
        (0..skipped)
            .map_while(|_| (!self.reader.is_at_end()).then(|| self.reader.line()))
            .for_each(drop);
        Self { taken: self.taken + skipped, last: self.taken + skipped + count, ..self }
    }
}

/// The `fields` of the line that `reader` has just read. One may hold bytes that would split an
/// address, and is then written to `escaped`. Distinct fields stay distinct.
#[inline(always)]
fn address<'a>(
    reader: &Reader<'a>,
    fields: [&'a [u8]; 4],
    escaped: &'a mut String,
) -> Result<X400Address<'a>, FileError> {
    let line = reader.since_mark();
    let is_fit = |byte: u8| byte.is_ascii_alphanumeric() | matches!(byte, b'*' | b' ' | b'\n');
    // With no early exit, this is a few vector instructions.
    let is_usual =
        line.len() <= LONGEST_FIELD && line.iter().fold(true, |all, &byte| all & is_fit(byte));
    let Some(text) = str::from_utf8(line).ok().filter(|_| is_usual) else {
        return escape(reader, fields, escaped);
    };
    let value = |field: &[u8]| &text[field.as_ptr().addr() - line.as_ptr().addr()..][..field.len()];
    let [c, a, p, o] = fields;
    Ok(X400Address([value(c), value(a), value(p), value(o)]))
}

fn escape<'a>(
    reader: &Reader<'_>,
    fields: [&[u8]; 4],
    escaped: &'a mut String,
) -> Result<X400Address<'a>, FileError> {
    const UNFIT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'*');
    if let Some(long) = fields.iter().find(|field| field.len() > LONGEST_FIELD) {
        let long = quoted(long);
        return Err(reader.error(format_args!("{long} is longer than {LONGEST_FIELD} bytes")));
    }
    escaped.clear();
    let [c, a, p, o] = fields.map(|field| {
        escaped.extend(percent_encode(field, UNFIT));
        escaped.len()
    });
    Ok(X400Address([&escaped[..c], &escaped[c..a], &escaped[a..p], &escaped[p..o]]))
}

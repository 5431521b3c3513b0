//! The portal format: an IPv4 routing table, then addresses to route by it.
//!
//! Row `n` is port `n` of one node, and a query's answer is the port that its `TO` came out of.

use std::{io, net::Ipv4Addr};

use super::{
    Case, EXAMPLES, Mode, Playback, ReplayError,
    diagram::{begin_case, draw_query},
    driver::{Observer, Offline, Request, Script, Transcriber},
    harness::Harness,
    numbers::{Line, Numbers},
    parts::{Items, play_in_parts},
    reader::Reader,
};
use crate::{
    protocol::{Code, Command, Port},
    routing::{Pattern, RouteSource, Subnet, Table},
    text::{FileError, Source, quoted},
};

/// One case, up to its queries.
struct Portal {
    table: Table,
    /// The next hop of each row.
    hops: Vec<Ipv4Addr>,
}

pub(super) async fn play(
    source: &Source,
    mode: Mode,
    playback: &mut Playback<'_>,
) -> Result<(), ReplayError> {
    let mut script = Queries::new(source)?;
    while let Some(Portal { table, hops }) = script.next_case()? {
        let case = script.case;
        playback.diagram.iter_mut().for_each(|diagram| begin_case(diagram, case));
        let hops: Vec<_> =
            hops.into_iter().map(|hop| *Line::default().set(b"", hop, b' ')).collect();

        match mode {
            Mode::Sockets => {
                let mut answers = Answers::new(source, playback, case, &hops);
                Harness::start(table).await?.play(&mut script, &mut answers).await?;
            }
            Mode::Offline => play_in_parts(&mut script, playback, |part, playback| {
                Offline::new(&table).play(part, &mut Answers::new(source, playback, case, &hops))
            })?,
        }
    }
    Ok(())
}

pub(super) fn read_cases(source: &Source, take: &mut dyn FnMut(Case)) -> Result<(), FileError> {
    let mut script = Queries::new(source)?;
    while let Some(Portal { table, hops }) = script.next_case()? {
        let mut queries = Vec::new();
        while let Some(address) = script.next_address()? {
            queries.extend((queries.len() < EXAMPLES).then_some(address));
        }
        take(Case::Portal { table, hops, queries });
    }
    Ok(())
}

/// Reads a file case by case. As a script, it is the queries of the current case.
#[derive(Clone, Copy)]
struct Queries<'a> {
    numbers: Numbers<'a>,
    cases: usize,
    /// Counted from 1.
    case: usize,
    left: usize,
    line: Line,
}

impl<'a> Queries<'a> {
    fn new(source: &'a Source) -> Result<Self, FileError> {
        let mut numbers = Numbers(Reader::new(source));
        let cases = numbers.next("the number of cases")?;
        Ok(Self { numbers, cases, case: 0, left: 0, line: Line::default() })
    }

    /// All the queries before it must have been taken.
    fn next_case(&mut self) -> Result<Option<Portal>, FileError> {
        if self.case == self.cases {
            return self.numbers.expect_end(self.cases).map(|()| None);
        }
        let portal = read_portal(&mut self.numbers)?;
        (self.case, self.left) = (self.case + 1, self.numbers.next("the number of queries")?);
        Ok(Some(portal))
    }

    #[inline(always)]
    fn next_address(&mut self) -> Result<Option<Ipv4Addr>, FileError> {
        let Some(left) = self.left.checked_sub(1) else { return Ok(None) };
        self.left = left;
        self.numbers.address("a query").map(Some)
    }
}

impl Script for Queries<'_> {
    #[inline(always)]
    fn next(&mut self) -> Result<Option<(Request<'_>, usize)>, FileError> {
        let Some(address) = self.next_address()? else { return Ok(None) };
        let wire = self.line.set(b"TO:", address, b'.').bytes();
        let command = Command::To(&wire["TO:".len()..wire.len() - 1]);
        Ok(Some((Request { port: Port::LOCAL, command, body: &[], wire }, self.numbers.0.mark)))
    }
}

impl Items for Queries<'_> {
    fn left(&self) -> usize {
        self.left
    }

    fn part(mut self, skipped: usize, count: usize) -> Self {
        _ = (0..skipped).try_for_each(|_| self.next_address().map(drop));
        Self { left: count, ..self }
    }
}

struct Answers<'a, 'p> {
    source: &'a Source,
    playback: &'a mut Playback<'p>,
    case: usize,
    hops: &'a [Line],
    /// A `TO` is the last thing to go out before its reply.
    last_port: Option<Port>,
    code: Option<Code>,
}

impl<'a, 'p> Answers<'a, 'p> {
    fn new(
        source: &'a Source,
        playback: &'a mut Playback<'p>,
        case: usize,
        hops: &'a [Line],
    ) -> Self {
        Self { source, playback, case, hops, last_port: None, code: None }
    }
}

impl Observer for Answers<'_, '_> {
    fn sent_on(&mut self, port: Port, _: &[u8]) {
        self.last_port = Some(port);
    }

    fn replied(&mut self, _: Port, code: Code) {
        self.code = Some(code);
    }
}

impl Transcriber for Answers<'_, '_> {
    fn asked(&mut self, _: &Request<'_>, _: usize) {
        (self.last_port, self.code) = (None, None);
    }

    #[inline(always)]
    fn answered(&mut self, request: &Request<'_>, offset: usize) -> io::Result<()> {
        let Self { source, playback, case, hops, last_port, code } = self;
        let hop = last_port.and_then(|port| hops.get(usize::from(port.number()) - 1));
        let (start, text) = (playback.transcript.len(), &mut playback.transcript);
        let to = || request.wire.trim_ascii_end();
        match (*code, hop) {
            (Some(Code::Delivered), _) => text.extend_from_slice(b"direct delivery\n"),
            (Some(Code::NoRoute), _) => text.extend_from_slice(b"null\n"),
            (Some(Code::Forwarded), Some(hop)) => text.extend_from_slice(hop.bytes()),
            _ => {
                return Err(io::Error::other(format!(
                    "the node gave no verdict for {}",
                    quoted(to())
                )));
            }
        }
        if let Some((diagram, code)) = playback.diagram.as_mut().zip(*code) {
            let row = last_port.filter(|_| code == Code::Forwarded);
            draw_query(diagram, to(), row, code, text[start..].trim_ascii_end());
        }
        playback.reached(source, *case, offset);
        Ok(())
    }
}

fn read_portal(numbers: &mut Numbers<'_>) -> Result<Portal, FileError> {
    let mut table = Table::default();
    let own = Subnet::new(
        numbers.address("the portal's own address")?,
        numbers.address("the portal's own mask")?,
    );
    own.into_iter().for_each(|own| {
        table.push(Pattern::Ipv4(own), Port::LOCAL, RouteSource::OwnSubnet(numbers.0.mark))
    });

    let (mut hops, mut default) = (Vec::new(), None);
    for row in 1..=numbers.next("the number of rows")? {
        let (target, mask) = (numbers.address("a row's target")?, numbers.address("a row's mask")?);
        hops.push(numbers.address("a row's next hop")?);
        let port = Port::new(row).ok_or_else(|| {
            numbers.0.error(format_args!("a table may have at most {} rows", Port::MAX))
        })?;
        let origin = RouteSource::Written(numbers.0.mark);
        if (target, mask) == (Ipv4Addr::UNSPECIFIED, Ipv4Addr::BROADCAST) {
            default.get_or_insert((port, origin));
        } else if let Some(subnet) = Subnet::new(target, mask) {
            table.push(Pattern::Ipv4(subnet), port, origin);
        }
    }
    // Last, so that even a row with an empty mask comes before it.
    default
        .into_iter()
        .for_each(|(port, origin)| table.push(Pattern::Ipv4(Subnet::EVERYTHING), port, origin));

    Ok(Portal { table, hops })
}

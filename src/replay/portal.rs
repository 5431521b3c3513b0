//! The portal format: an IPv4 routing table, then addresses to route by it.
//!
//! Row `n` is port `n` of one node, and a query's answer is the port that its `TO` came out of.

use std::{fmt, io, net::Ipv4Addr};

use super::{
    Case, EXAMPLES, Playback, ReplayError,
    diagram::{begin_case, draw_query},
    driver::{Driver, Observer, Request},
    reader::Reader,
    write_numbers,
};
use crate::{
    protocol::{Code, Command, Port, Reply},
    routing::{Pattern, RouteSource, Subnet, Table},
    text::{FileError, Source, counted},
};

struct Portal {
    table: Table,
    /// The next hop of each row.
    hops: Vec<Ipv4Addr>,
    /// With their offsets in the file.
    queries: Vec<(Ipv4Addr, usize)>,
}

pub(super) async fn play<S: Driver>(
    source: &Source,
    playback: &mut Playback<'_>,
) -> Result<(), ReplayError> {
    let mut wire = b"TO:".to_vec();
    for (Portal { table, hops, queries }, number) in parse(source)?.into_iter().zip(1..) {
        let mut driver = S::start(table).await?;
        playback.diagram.iter_mut().for_each(|diagram| begin_case(diagram, number));
        for (address, offset) in queries {
            wire.truncate(3);
            write_numbers(&mut wire, &address.octets(), b'.');
            let command = Command::To(&wire[3..wire.len() - 1]);
            let request = Request { port: Port::LOCAL, command, body: &[], wire: &wire };
            let mut seen = Seen::default();
            driver.ask(request, &mut seen).await?;
            let hop = seen.last_port.and_then(|port| hops.get(usize::from(port.number()) - 1));
            let (start, text) = (playback.transcript.len(), &mut playback.transcript);
            match (seen.code, hop.map(Ipv4Addr::octets)) {
                (Some(Code::Delivered), _) => text.extend_from_slice(b"direct delivery\n"),
                (Some(Code::NoRoute), _) => text.extend_from_slice(b"null\n"),
                (Some(Code::Forwarded), Some(octets)) => write_numbers(text, &octets, b' '),
                _ => {
                    return Err(io::Error::other(format!(
                        "the node gave no verdict for {address}"
                    ))
                    .into());
                }
            }
            if let Some((diagram, code)) = playback.diagram.as_mut().zip(seen.code) {
                let row = seen.last_port.filter(|_| code == Code::Forwarded);
                draw_query(diagram, address, row, code, text[start..].trim_ascii_end());
            }
            playback.reached(source, number, offset);
        }
        driver.finish().await?;
    }
    Ok(())
}

pub(super) fn read_cases(source: &Source, take: &mut dyn FnMut(Case)) -> Result<(), FileError> {
    for Portal { table, hops, queries } in parse(source)? {
        take(Case::Portal {
            table,
            hops,
            queries: queries.iter().take(EXAMPLES).map(|query| query.0).collect(),
        });
    }
    Ok(())
}

/// A `TO` is the last thing to go out before its reply.
#[derive(Default)]
struct Seen {
    last_port: Option<Port>,
    code: Option<Code>,
}

impl Observer for Seen {
    fn sent_on(&mut self, port: Port, _: &[u8]) {
        self.last_port = Some(port);
    }

    fn replied(&mut self, _: Port, reply: &Reply) {
        self.code = Some(reply.code);
    }
}

fn parse(source: &Source) -> Result<Vec<Portal>, FileError> {
    let mut numbers = Numbers(Reader::new(source));
    let count = numbers.next("the number of cases")?;
    let cases = (0..count).map(|_| read_case(&mut numbers)).collect::<Result<_, _>>()?;
    match numbers.word() {
        None => Ok(cases),
        Some(_) => Err(numbers
            .0
            .error(format_args!("the file promises {}, but more follows", counted(count, "case")))),
    }
}

fn read_case(numbers: &mut Numbers<'_>) -> Result<Portal, FileError> {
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

    let count = numbers.next("the number of queries")?;
    let queries = (0..count).map(|_| Ok((numbers.address("a query")?, numbers.0.mark)));
    Ok(Portal { table, hops, queries: queries.collect::<Result<_, FileError>>()? })
}

/// Numbers split by any blanks, line ends or dots.
struct Numbers<'a>(Reader<'a>);

impl<'a> Numbers<'a> {
    #[inline]
    fn word(&mut self) -> Option<&'a [u8]> {
        let splits = |byte: &u8| byte.is_ascii_whitespace() || *byte == b'.';
        let Self(reader) = self;
        reader.rest = &reader.rest[reader.rest.iter().position(|byte| !splits(byte))?..];
        reader.mark = reader.offset();
        let (word, rest) =
            reader.rest.split_at(reader.rest.iter().position(splits).unwrap_or(reader.rest.len()));
        reader.rest = rest;
        Some(word)
    }

    #[inline]
    fn next(&mut self, wanted: impl fmt::Display) -> Result<usize, FileError> {
        let word = self.word().ok_or_else(|| self.0.ends_early(&wanted))?;
        self.0.number(word, wanted)
    }

    /// The quick way for an octet of up to three digits, with one separator on each side.
    #[inline]
    fn usual_octet(&mut self) -> Option<u8> {
        let (Self(reader), digit) = (self, |byte: u8| u16::from(byte - b'0'));
        let [b' ' | b'\n' | b'.', digits @ ..] = reader.rest else { return None };
        let (number, length) = match *digits {
            [a @ b'0'..=b'9', b' ' | b'\n' | b'.', ..] => (digit(a), 1),
            [a @ b'0'..=b'9', b @ b'0'..=b'9', b' ' | b'\n' | b'.', ..] => {
                (10 * digit(a) + digit(b), 2)
            }
            [a @ b'0'..=b'9', b @ b'0'..=b'9', c @ b'0'..=b'9', b' ' | b'\n' | b'.', ..] => {
                (100 * digit(a) + 10 * digit(b) + digit(c), 3)
            }
            _ => return None,
        };
        let octet = number.try_into().ok()?;
        (reader.mark, reader.rest) = (reader.offset() + 1, &digits[length..]);
        Some(octet)
    }

    fn address(&mut self, what: &str) -> Result<Ipv4Addr, FileError> {
        let mut octets = [0; 4];
        for octet in &mut octets {
            if let Some(number) = self.usual_octet() {
                *octet = number;
                continue;
            }
            let number = self.next(format_args!("an octet of {what}"))?;
            let too_large = |_| {
                self.0.error(format_args!("{number} in {what} is no octet: they run from 0 to 255"))
            };
            *octet = number.try_into().map_err(too_large)?;
        }
        Ok(octets.into())
    }
}

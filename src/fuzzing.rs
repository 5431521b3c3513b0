//! What the fuzz targets check. It is built only for them and for tests, so it is no public API.

#![cfg_attr(not(fuzzing), allow(unreachable_pub))]

use std::fmt::{Debug, Display};

use bytes::{Bytes, BytesMut};
use tokio_util::codec::Decoder;

use crate::{
    Batch, Network, ReplayError,
    network::check,
    protocol::{
        CallAnswer, Caller, Capabilities, Codec, Command, ControlLine, EnvelopeReceipt, Frame,
        Greeting, Label, MessageKind, Selector, With, escape, from_postcard, to_postcard, unescape,
    },
    replay::Format,
    text::{Source, is_control},
};
#[cfg(feature = "cli")]
use crate::{
    fleet::{Home, Membership, Token, View},
    identity::SecretKey,
    network::Members,
    protocol::Name,
};

/// No envelope opens that its origin has not signed, and no body of a receipt or an answer does harm.
pub fn envelope(input: &[u8]) {
    crate::seal::envelope::exercise_envelope(input);
    if let Some(receipt) = from_postcard::<EnvelopeReceipt>(input) {
        assert_eq!(from_postcard(&to_postcard(&receipt)), Some(receipt));
    }
    if let Some(answer) = from_postcard::<CallAnswer>(input) {
        assert_eq!(to_postcard(&answer.output)[0], answer.output.status);
    }
}

/// The codec gives the same frames however `input` is cut, and `input` survives escaping.
pub fn codec(input: &[u8]) {
    let [limit, size, wire @ ..] = input else { return };
    let (limit, size) = (usize::from(*limit) + 16, usize::from(*size) + 1);
    assert_eq!(decode(limit, wire.chunks(size)), decode(limit, [wire]));

    let mut message = BytesMut::from("DATA\n");
    escape(wire, &mut message);
    message.extend_from_slice(b".\n");
    assert_eq!(bodies(&decode(limit, message.chunks(size))), [wire]);

    // A peer's reply is passed back, so it must stay one line.
    for capabilities in [Capabilities::STATEMENT, Capabilities::ALL] {
        if let Ok(Some(reply)) = capabilities.decode(&mut &*wire, limit) {
            assert!(!reply.to_string().contains(['\r', '\n']));
        }
    }

    // The scan takes whole blocks that start with `DATA`, which few inputs do by themselves.
    short_messages(&[b"DATA\n", wire, &[b' '; 64]].concat(), limit as u64);
}

/// Skipping short messages in one scan is the same as decoding them. Gives their number.
pub(crate) fn short_messages(wire: &[u8], limit: u64) -> usize {
    let (mut quick, mut skipped, mut ends) = (Codec::new(16), wire, Vec::new());
    quick.skip_short_messages(&mut skipped, limit, |end| ends.push(end));
    let (mut slow, mut rest) = (Codec::new(16), wire);
    for &end in &ends {
        assert_eq!(slow.next(&mut rest), Some(Frame::Command(Command::Data)));
        let is_whole = matches!(slow.next(&mut rest), Some(Frame::Body { last: true, .. }));
        assert!(is_whole && slow.body_size() <= limit && wire.len() - rest.len() == end);
    }
    assert_eq!((quick.next(&mut skipped), skipped), (slow.next(&mut rest), rest));
    ends.len()
}

/// Two ends of a seal deliver whole streams or both see a reset, and stay within their budgets.
pub fn resume(script: &[u8]) {
    crate::engine::exercise_resumable(script);
}

/// No name in a folder's list leads anywhere but one step down.
pub fn list(input: &[u8]) {
    crate::folder::exercise_list(input);
}

/// The next node reads the words of `WITH` as this one did, and a client sets none of the nodes' own.
pub fn with(words: &[u8]) {
    for caller in [Caller::Client, Caller::Neighbour] {
        let with = match With::parse(words, caller) {
            Ok(with) => with,
            Err(error) => {
                assert_harmless(error);
                continue;
            }
        };
        let (custody, written) = (with.custody(), with.to_string());
        if caller == Caller::Client {
            assert!(with.origin.is_none() && with.within.is_none() && with.down.is_empty());
            assert!(custody.end.is_none() && custody.holder.is_none());
            assert!(matches!(custody.kind, MessageKind::Message | MessageKind::Call));
        }
        assert_harmless(&written);
        // A time to hold is passed on in whole milliseconds, so the words are compared.
        let passed_on = With::parse(written.as_bytes(), Caller::Neighbour).unwrap();
        assert_eq!(passed_on.to_string(), written);
        assert_eq!((passed_on.mode, passed_on.origin), (with.mode, with.origin));
    }
}

/// The words after `DATA` come back from how they are written, or have an error fit for a reply.
pub fn label(words: &[u8]) {
    match Label::parse(words) {
        Ok(label) => {
            let written = label.to_string();
            assert!(written.is_ascii() && Label::is_text(written.as_bytes()));
            assert_eq!(Label::parse(written.as_bytes()), Ok(label));
        }
        Err(error) => assert_harmless(error),
    }
}

/// Each kind of line that keeps up a link has a bound, and comes back from how it is written.
pub fn control(input: &[u8]) {
    lines(input, |input| Some(ControlLine::decode(input)?.map(Some)));
    lines(input, |input| Some(Selector::decode(input)?.map(Some)));
    lines(input, Greeting::decode);
    if let Some(Ok(Some(refusal))) = Greeting::decode_answer(&mut &*input) {
        assert!(!refusal.to_string().contains(['\r', '\n']));
    }
}

/// `decode` gives `None` to ask for more bytes, and `Ok(None)` for another kind of line.
fn lines<T: Debug + Display + PartialEq, E: Debug + Display>(
    mut input: &[u8],
    decode: impl Fn(&mut &[u8]) -> Option<Result<Option<T>, E>>,
) {
    const LONGEST_LINE: usize = 256;
    loop {
        let before = input.len();
        match decode(&mut input) {
            None => return assert!(input.len() == before && before < LONGEST_LINE),
            Some(Ok(None)) => return assert_eq!(input.len(), before),
            Some(Err(error)) => return assert_harmless(error),
            Some(Ok(Some(line))) => {
                assert!((1..=LONGEST_LINE).contains(&(before - input.len())));
                let written = format!("{line}\n");
                assert_eq!(decode(&mut written.as_bytes()).unwrap().unwrap(), Some(line));
            }
        }
    }
}

/// A network file loads and can be checked, or has an error with a line.
pub fn network(input: &[u8]) {
    let Ok(source) = Source::new("input", input.into()) else { return };
    match Network::from_source(source) {
        Ok(network) => check(&network).findings.iter().for_each(|found| {
            found.message.lines().for_each(assert_harmless);
        }),
        Err(error) => {
            assert!(error.line().is_some(), "{error}");
            error.to_string().lines().for_each(assert_harmless);
        }
    }
}

/// A token is refused, or is the one that it spells. Its checksum is mended first, as its maker would.
#[cfg(feature = "cli")]
pub fn token(input: &[u8]) {
    _ = String::from_utf8_lossy(input).parse::<Token>();
    let whole = [input, &crc32fast::hash(input).to_be_bytes()].concat();
    let text = format!("outernet1_{}", data_encoding::BASE32_DNSSEC.encode(&whole));
    if let Ok(token) = text.parse::<Token>() {
        let spelt = token.to_string();
        assert_eq!(spelt.parse::<Token>().map(|again| again.to_string()), Ok(spelt));
    }
}

/// Nothing unsigned is a view, and whatever the owner signs gives a network or a harmless reason.
#[cfg(feature = "cli")]
pub fn view(input: &[u8]) {
    let (text, name) = (String::from_utf8_lossy(input), Name::parse(b"A").expect("it is a name"));
    let owner = SecretKey::from_seed([1; 32]);
    assert!(View::open(text.to_string(), owner.public(), &name).is_err());
    let signed = View::sign(&owner, 1, &name, &Default::default(), &text);
    let view = View::open(signed, owner.public(), &name).expect("the owner has signed it");
    let membership = Membership::new(name, owner.public(), None);
    let home = Home::at("/nowhere".into());
    if let Err(why) = view.content().and_then(|content| content.network(&home, &membership)) {
        assert_harmless(why);
    }
    let mut members = Members::default();
    members.merge(&view);
}

/// A members file is refused harmlessly, or is written as it was read and makes a fleet.
#[cfg(feature = "cli")]
pub fn members(input: &[u8]) {
    let read = |bytes: &[u8]| Members::from_source(&Source::new("input", bytes.into())?);
    let members = match read(input) {
        Ok(members) => members,
        Err(error) => return error.to_string().lines().for_each(assert_harmless),
    };
    let written = toml::to_string(&members).expect("it can be written");
    assert_eq!(read(written.as_bytes()).ok().as_ref(), Some(&members));
    let file =
        "owner = 'HQ'\nnodes = { HQ.dials = ['R'], R.public = 'r:1' }\ngroups.g.dials = ['R']";
    let source = Source::new("network", file.into()).expect("it is text");
    _ = Network::rehearse(source, "/nowhere".as_ref(), &members).map(|network| check(&network));
}

/// `text` is one line, with nothing that a terminal would obey.
fn assert_harmless(text: impl Display) {
    let text = text.to_string();
    assert!(!text.contains(is_control), "{text:?}");
}

/// The outernet reader gives a transcript, or an error with a line.
pub fn outernet(input: &[u8]) {
    batch(Format::Outernet, input);
}

/// The same for the mta reader.
pub fn mta(input: &[u8]) {
    batch(Format::Mta, input);
}

/// The same for the portal reader.
pub fn portal(input: &[u8]) {
    batch(Format::Portal, input);
}

fn batch(format: Format, input: &[u8]) {
    for format in [Some(format), None] {
        let Ok(batch) =
            Source::new("input", input.into()).and_then(|source| Batch::new(source, format))
        else {
            return;
        };
        match batch.replay_offline() {
            Ok(transcript) => assert!(transcript.last().is_none_or(|&last| last == b'\n')),
            Err(ReplayError::File(error)) => assert!(error.line().is_some(), "{error}"),
            Err(error) => panic!("{error}"),
        }
    }
}

/// The frames of `pieces`, with the chunks of each body joined, and only whole bodies kept.
pub(crate) fn decode<'a>(
    limit: usize,
    pieces: impl IntoIterator<Item = &'a [u8]>,
) -> Vec<Frame<Bytes>> {
    let (mut codec, mut buffer) = (Codec::new(limit), BytesMut::new());
    let (mut frames, mut body, mut plain) = (Vec::new(), BytesMut::new(), Vec::new());
    for piece in pieces {
        buffer.extend_from_slice(piece);
        while let Some(frame) = codec.decode(&mut buffer).unwrap() {
            let Frame::Body { chunk, last } = frame else {
                frames.push(frame);
                continue;
            };
            body.extend_from_slice(&chunk);
            unescape(&chunk, &mut plain);
            assert_eq!(codec.body_size(), plain.len() as u64);
            if last {
                let chunk = body.split().freeze();
                assert_eq!(std::mem::take(&mut plain), unescaped(&chunk), "cut inside an escape");
                frames.push(Frame::Body { chunk, last });
            }
        }
        assert!(buffer.len() <= limit + 2, "the codec holds on to {} bytes", buffer.len());
    }
    frames
}

fn unescaped(wire: &[u8]) -> Vec<u8> {
    let mut plain = Vec::new();
    unescape(wire, &mut plain);
    plain
}

pub(crate) fn bodies(frames: &[Frame<Bytes>]) -> Vec<Vec<u8>> {
    let body = |frame: &Frame<Bytes>| match frame {
        Frame::Body { chunk, .. } => Some(unescaped(chunk)),
        Frame::Command(_) => None,
    };
    frames.iter().filter_map(body).collect()
}

#[test]
fn a_file_cut_at_any_byte_passes_the_checks() {
    let samples: [&[u8]; 3] = [
        include_bytes!("../config/samples/outernet.in"),
        include_bytes!("../config/samples/mta.in"),
        include_bytes!("../config/samples/portal.in"),
    ];
    for (check, sample) in [outernet, mta, portal].into_iter().zip(samples) {
        (0..=sample.len()).for_each(|cut| check(&sample[..cut]));
        (0..=sample.len()).for_each(|cut| codec(&sample[cut..]));
    }
}

/// Runs `check` on `sample` cut at each byte, and with each byte replaced by a few others.
#[cfg(test)]
fn check_damaged(check: fn(&[u8]), sample: &[u8]) {
    for at in 0..sample.len() {
        check(&sample[..=at]);
        for byte in *b" 9=\x1b\xff" {
            check(&[&sample[..at], &[byte], &sample[at + 1..]].concat());
        }
    }
}

#[test]
fn a_line_that_is_damaged_at_any_byte_passes_the_checks() {
    check_damaged(with, b"once hold=3d end=B holder=A for=store within=900 from=A:2 down=A:1,B:2");
    let hash = blake3::hash(b"");
    let words = format!("id=a%20b name=c/d offset=5 hash={hash} held=A,1,2 age=7 again ask");
    check_damaged(label, words.as_bytes());
    for lines in [
        "BEAT\nSPARE 12\r\nBYE\n",
        "PORT:3\n",
        "LINK:edge:1 control 1000 run=00ff\nLINK:edge:1 spare\n",
        "405 A:1 -- no\n",
    ] {
        check_damaged(control, lines.as_bytes());
    }
}

#[test]
fn the_longest_times_to_hold_can_be_passed_on() {
    for words in ["hold=584y", "hold=585y", "hold=2211004d4d", "hold=18446744073709551615s"] {
        with(words.as_bytes());
    }
}

#[test]
fn a_network_file_that_is_damaged_at_any_byte_passes_the_checks() {
    check_damaged(network, include_bytes!("../config/queue.toml"));
    check_damaged(network, include_bytes!("../config/ring.toml"));
}

#[test]
fn the_check_of_the_short_message_scan_reaches_it() {
    assert_eq!(short_messages(&[b"DATA\na.\nDATA\nb.\n", &[b' '; 64][..]].concat(), 9), 2);
}

#[test]
fn a_seal_that_is_told_anything_passes_the_checks() {
    check_damaged(
        resume,
        b"\x00\x42\x68\x00\xfe\x1eA\0\0\0\0\0\0\0\x01\0\0\0\0\0\x02\0\0\0D\0\0\0\x02abBIPFZ",
    );
}

#[test]
#[cfg(feature = "cli")]
fn what_a_fleet_keeps_and_sends_passes_the_checks_when_damaged_at_any_byte() {
    check_damaged(token, &[&[7; 64][..], b"A HQ [::]:443 R=r.example:443 S=10.0.0.1:1"].concat());
    let [a, b, c] = [1, 2, 3].map(|byte| crate::protocol::PublicKey([byte; 32]));
    let file = format!(
        "version = 1\nserial = 3\nremoved = ['{c}']\nmembers.HQ = {{ key = '{a}', port = 101 }}\n\
         members.A = {{ key = '{b}', port = 102, groups = ['g'], knows = [{{ name = 'R', address = 'r:1' }}] }}\n\
         invitations.{c} = {{ name = 'R', port = 103, expires = 9, state = 'open' }}"
    );
    assert!(Members::from_source(&Source::new("input", file.clone().into()).unwrap()).is_ok());
    check_damaged(members, file.as_bytes());
    let content = serde_json::json!({
        "version": 1, "network": "owner = 'HQ'\nnodes = { HQ.public = 'h:1', A.dials = ['HQ'] }",
        "members": { "HQ": { "key": a, "port": 101 }, "A": { "key": b, "port": 102 } },
        "offers": { "HQ": ["files"] }, "relays": [], "invitations": {}, "removals": 0,
    });
    check_damaged(view, content.to_string().as_bytes());
}

#[test]
fn a_list_that_is_damaged_at_any_byte_passes_the_checks() {
    check_damaged(
        list,
        b"(\x02a.\x01\x02\x03f\x01b\x01\x02\x03\x04\x00l\x02.c\x01\x02\x03\x01/x\x01d\x02no\x01))",
    );
}

#[test]
fn an_envelope_that_is_damaged_at_any_byte_passes_the_checks() {
    let manifest = to_postcard(&crate::seal::envelope::tests::manifest_for(b"body"));
    check_damaged(envelope, &[&manifest[..], b"body"].concat());
}

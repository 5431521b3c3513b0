//! What the fuzz targets check. It is built only for them and for tests, so it is no public API.

#![cfg_attr(not(fuzzing), allow(unreachable_pub))]

use bytes::{Bytes, BytesMut};
use tokio_util::codec::Decoder;

use crate::{
    Batch, ReplayError,
    protocol::{Codec, Command, Frame, Vocabulary, escape, unescape},
    replay::Format,
    text::Source,
};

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
    for vocabulary in [Vocabulary::Statement, Vocabulary::With] {
        if let Ok(Some(reply)) = vocabulary.decode(&mut &*wire, limit) {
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

#[test]
fn the_check_of_the_short_message_scan_reaches_it() {
    assert_eq!(short_messages(&[b"DATA\na.\nDATA\nb.\n", &[b' '; 64][..]].concat(), 9), 2);
}

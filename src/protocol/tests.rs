use bytes::BytesMut;
use proptest::{collection::vec, prelude::*, sample::select};
use tokio_util::codec::Encoder;

use super::*;
use crate::{
    fuzzing::{bodies, decode, short_messages},
    testing::seeded,
};

#[test]
fn bodies_end_and_unescape_as_specified_wherever_they_are_cut() {
    let table: [(&[u8], &[u8]); 10] = [
        (b"DATA\nHELLO\n.\n", b"HELLO\n"),
        (b"DATA\nHELLO.\n", b"HELLO"),
        (b"DATA\n.\n", b""),
        (b"DATA\na.b\\.\n.\n", b"a.b.\n"),
        (b"DATA\na\\\\.\n", b"a\\"),
        (b"DATA\nC:\\temp\n.\n", b"C:\\temp\n"),
        (b"DATA\r\nHELLO\r\n.\r\n", b"HELLO\r\n"),
        (b"DATA\r\na\\.\r\nb.\n", b"a.\r\nb"),
        (b"DATA\na.\r\nb.\n", b"a.\r\nb"),
        (b"DATA\nQUIT\n\\\\\\.\n..\n", b"QUIT\n\\.\n."),
    ];
    for (wire, plain) in table {
        for cut in 0..=wire.len() {
            let frames = decode(64, [&wire[..cut], &wire[cut..]]);
            assert_eq!(
                (frames.len(), bodies(&frames)),
                (2, vec![plain.to_vec()]),
                "{wire:?} at {cut}"
            );
        }
    }
}

#[test]
fn a_body_cut_off_at_its_last_dot_is_not_complete() {
    assert_eq!(decode(64, [&b"DATA\nHELLO\n."[..]]), [Frame::Command(Command::Data)]);
}

#[test]
fn commands_are_exact() {
    let unknown = Command::Unknown(None);
    for line in ["", "Quit", "TO", "DATAx", "QUIT ", " TO:A", "1000"] {
        assert_eq!(
            decode(64, [line.as_bytes(), b"\n"]),
            [Frame::Command(unknown.clone())],
            "{line}"
        );
    }
    assert_eq!(decode(64, [&b"TO:A \r\n"[..]]), [Frame::Command(Command::To("A ".into()))]);
}

#[test]
fn a_long_line_is_one_item_and_the_next_line_is_read() {
    let frames = decode(8, [&b"TO:12345\r\nTO:123456 QUIT\nQUIT\n"[..]]);
    let due = [Command::To("12345".into()), Command::TooLong("TO:12345".into()), Command::Quit];
    assert_eq!(frames, due.map(Frame::Command));
}

#[test]
fn replies_read_back_as_written_and_garbage_is_refused() {
    for line in ["100", "301 RED:2 GREEN", "400 RED:2 GREEN:2 -- refused -- twice", "403 -- big"] {
        let wire = format!("{line}\n");
        assert_eq!(
            Capabilities::VIA.decode(&mut wire.as_bytes(), 99).unwrap().unwrap().to_string(),
            line
        );
    }
    for garbage in ["HTT", "1000\n", "199\n", "100 \n", "100 A:99999\n", "100 <b>\n", "\n"] {
        assert!(Capabilities::VIA.decode(&mut garbage.as_bytes(), 99).is_err(), "{garbage}");
    }
    assert_eq!(Capabilities::VIA.decode(&mut &b"100 RE"[..], 99), Ok(None));
}

fn tricky_bytes() -> impl Strategy<Value = Vec<u8>> {
    let pieces = [
        "DATA\n",
        "DATA\r\n",
        "TO:",
        "VIA:",
        "QUIT",
        "\n",
        "\r",
        ".",
        ".\n",
        "\\",
        "A",
        "100",
        "0123456789",
    ];
    vec(select(pieces.to_vec()), 0..60).prop_map(|pieces| pieces.concat().into_bytes())
}

proptest! {
    #![proptest_config(seeded(2000))]

    #[test]
    fn the_frames_do_not_depend_on_how_input_is_cut(wire in tricky_bytes(), sizes in vec(1..9_usize, 400)) {
        let mut rest = &wire[..];
        let pieces = sizes.iter().filter_map(|&size| rest.split_off(..size.min(rest.len())));
        let pieces: Vec<_> = pieces.collect();
        let whole = decode(16, [&wire[..]]);
        prop_assert_eq!(decode(16, pieces.into_iter().chain([rest])), whole.clone());
        prop_assert_eq!(decode(16, wire.chunks(1)), whole);
    }

    #[test]
    fn skipping_short_messages_is_the_same_as_decoding_them(bodies in vec(tricky_bytes(), 1..6), limit in 0..300_u64) {
        let wire: Vec<_> = bodies.iter().flat_map(|body| [DATA_LINE, body, b" .\n"].concat()).collect();
        short_messages(&wire, limit);
    }

    #[test]
    fn escaping_round_trips_any_bytes(plain in prop_oneof![tricky_bytes(), vec(any::<u8>(), 0..600)], size in 1..200_usize) {
        let (mut chunk, mut wire) = (BytesMut::new(), BytesMut::new());
        escape(&plain, &mut chunk);
        for frame in [Frame::Command(Command::Data), Frame::Body { chunk, last: true }] {
            FrameEncoder.encode(frame, &mut wire).unwrap();
        }
        prop_assert_eq!(bodies(&decode(16, wire.chunks(size))), [plain]);
    }
}
